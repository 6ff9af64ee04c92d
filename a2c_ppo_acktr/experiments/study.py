"""Holds a search's scores, and decides from them which trials to prune and what to try next.

Scores are scaled by all the runs so far, so a trial's value moves as the search goes on. The
raw scores are therefore what is stored, and Optuna gets a new study for every question.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import optuna
from optuna.trial import TrialState

from a2c_ppo_acktr.experiments.space import Space

Scores = dict[str, list[float]]  # by environment, one for each seed

_LEAST_RIVALS = 4  # before anything is pruned
_FLOOR = -1.0  # so that one ruinous run cannot outweigh everything else
_PER_STAGE = 10.0  # more than scaled scores span: to have come further is to be better
_ATTEMPTS = (3, 200)  # at a point that is new: by TPE, then at random


@dataclass
class Trial:
    """One choice of settings, which is run on every environment and seed."""

    number: int
    settings: dict[str, Any]
    state: Literal["running", "pruned", "complete", "failed"] = "running"
    stages: list[Scores | None] = field(default_factory=list)  # None while the metric has no value
    error: str | None = None
    is_unviable: bool = False  # it failed by its settings, which diverge or contradict each other

    @property
    def name(self) -> str:
        return f"trial-{self.number}"

    @property
    def has_crashed(self) -> bool:
        """Whether it failed for a reason that says nothing about its settings."""
        return self.state == "failed" and not self.is_unviable


def scaled_scores(
    scores: Mapping[int, Scores], sign: int, others: Iterable[Scores] = ()
) -> dict[int, float]:
    """Return each trial's mean over the tasks, on scales that these runs and the ``others`` set.

    On a task, 0 is the lower quartile of the runs, and 1 the best run.
    """
    everyone, by_task = [*scores.values(), *others], []
    for env_name in everyone[0] if scores else ():
        pool = np.sort(sign * np.concatenate([each[env_name] for each in everyone]))
        low, high = pool[len(pool) // 4], pool[-1]
        low = pool[0] if low == high else low  # most runs reach a ceiling
        means = sign * np.array([np.mean(each[env_name]) for each in scores.values()])
        by_task.append(np.maximum((means - low) / (high - low), _FLOOR) if high > low else means**0)
    return dict(zip(scores, np.mean(by_task, 0).tolist(), strict=True)) if scores else {}


@dataclass
class Study:
    space: Space
    sign: int  # -1 where less is better
    seed: int
    trials: list[Trial]

    def scores_at(self, stage: int) -> dict[int, Scores]:
        """Return the scores of all that have passed this stage, by their numbers."""
        return {
            each.number: scores
            for each in self.trials
            if each.state != "failed"
            and stage < len(each.stages)
            and (scores := each.stages[stage])
        }

    def scaled_at(self, stage: int) -> dict[int, float]:
        return scaled_scores(self.scores_at(stage), self.sign)

    def should_prune(self, trial: Trial) -> bool:
        """Return whether it is below the median of the others, at the stage that it just passed."""
        others = self.scaled_at(len(trial.stages) - 1)
        own = others.pop(trial.number, None)
        if own is None or len(others) < _LEAST_RIVALS:
            return False
        return bool(own < np.median(list(others.values())))

    def values(self) -> dict[int, float]:
        """Value those that have ended by how far they came, then how well. Failures are last."""
        stages = max((len(each.stages) for each in self.trials), default=0)
        scaled = [self.scaled_at(stage) for stage in range(stages)]
        values = {}
        for each in self.trials:
            if each.state == "failed":
                values[each.number] = -_PER_STAGE
            elif each.state != "running":
                last = len(each.stages) - 1
                values[each.number] = _PER_STAGE * last + scaled[last][each.number]
        return values

    def ranked(self) -> list[Trial]:
        values = self.values()
        ended = [each for each in self.trials if each.number in values]
        return sorted(ended, key=lambda each: -values[each.number])

    def suggest(self) -> dict[str, Any] | None:
        """Return settings that have not been tried, or None if none are left."""
        tried = [each.settings for each in self.trials]
        study = self._for_optuna()
        for attempt in range(sum(_ATTEMPTS)):
            seed = int(
                np.random.SeedSequence([self.seed, len(tried), attempt]).generate_state(1)[0]
            )
            if attempt < _ATTEMPTS[0]:
                study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
            else:
                study.sampler = optuna.samplers.RandomSampler(seed)
            asked = study.ask(self._distributions())
            settings = {key: self.space[key].setting(asked.params[key]) for key in self.space}
            if settings not in tried:
                return settings
        return None

    def importances(self) -> Mapping[str, float]:
        """Return each setting's importance in a random forest that predicts the ranks.

        Optuna's default, PED-ANOVA, credits any setting on which the sampler happened to settle.
        """
        study = self._for_optuna()
        values = np.sort([each.values[0] for each in study.trials if each.values])
        if len(set(values)) < 2:
            return {}
        return optuna.importance.get_param_importances(
            study,
            evaluator=optuna.importance.MeanDecreaseImpurityImportanceEvaluator(seed=0),
            target=lambda trial: float(values.searchsorted(trial.values[0])),
        )

    def as_json(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(each) for each in self.trials]

    def _distributions(self) -> dict[str, Any]:
        return {key: dimension.distribution for key, dimension in self.space.items()}

    def _for_optuna(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study, values = optuna.create_study(direction="maximize"), self.values()
        study.add_trials(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if each.number in values else TrialState.RUNNING,
                value=values.get(each.number),
                params={key: self.space[key].sampled(each.settings[key]) for key in self.space},
                distributions=self._distributions(),
            )
            for each in self.trials
            if not each.has_crashed
        )
        return study
