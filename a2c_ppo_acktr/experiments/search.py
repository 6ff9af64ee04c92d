"""Runs a search's trials, stage by stage, and keeps ``search.json`` up to date."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import StoredRun, read_run
from a2c_ppo_acktr.analysis.scores import gist, require_metric, split_metric
from a2c_ppo_acktr.analysis.settings import show_setting
from a2c_ppo_acktr.core.errors import UsageError, eprint, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.secrets import hide_secrets
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Cell
from a2c_ppo_acktr.experiments.jobs import DIVERGED, JobResult
from a2c_ppo_acktr.experiments.launcher import Stretch
from a2c_ppo_acktr.experiments.runner import refuse_stale
from a2c_ppo_acktr.experiments.space import Space, is_point_of
from a2c_ppo_acktr.experiments.study import Scores, Study, Trial
from a2c_ppo_acktr.experiments.suite_file import SuiteFile
from a2c_ppo_acktr.migrations import FORMAT_VERSION, migrate
from a2c_ppo_acktr.runs.files import write_json

STATE = "search.json"


@dataclass(frozen=True)
class SearchPlan:
    """All that a search's scores depend on."""

    file: SuiteFile
    metric: str
    prune_at: Sequence[float]  # shares of the budget
    seed: int

    def as_json(self) -> dict[str, Any]:
        flags = {"--metric": self.metric, "--prune-at": self.prune_at, "--seed": self.seed}
        file = dataclasses.asdict(self.file)
        del file["has_former_defaults"]  # which is a fact of the folder
        return dict(json.loads(json.dumps(hide_secrets(file) | flags)))


class Search:
    """Tells the launcher which run is next, and scores or prunes a trial when its runs pause."""

    def __init__(self, plan: SearchPlan, space: Space, out: Path, count: int) -> None:
        self.plan, self.out, self._count = plan, out, count
        self.metric, sign = split_metric(plan.metric)
        self.study = Study(space, sign, plan.seed, self._stored(space))
        self._waiting: deque[Stretch] = deque()
        self._owed: dict[str, set[Path]] = {}  # the runs that each trial's stage still needs
        self._unused: set[str] = set()

    @property
    def has_work(self) -> bool:
        trials = self.study.trials
        return len(trials) < self._count or any(c.state == "running" for c in trials)

    def runs_of(self, trial: Trial) -> list[Cell]:
        variant = [(trial.name, trial.settings)]
        return grid.cells_of(self.plan.file, variant, self.plan.file.seeds, self.out / "trials")

    def reopen(self, same_code: bool) -> None:
        """Put the trials that crashed back in line, and refuse scores of code that has changed.

        After a crash, an edit may be its repair, so the trials that have not ended start again.
        """
        crashed = [each for each in self.study.trials if each.has_crashed]
        kept = [each for each in self.study.trials if each.state != "failed"]
        for cell in (cell for each in kept if same_code for cell in self.runs_of(each)):
            grid.accept_edits(cell)
        again = crashed + [each for each in kept if crashed and each.state == "running"]
        runs = [cell for each in kept if each not in again for cell in self.runs_of(each)]
        refuse_stale([cell for cell in runs if grid.edits(cell)], "or choose another --out")
        for each in again:
            each.state, each.error = "running", None
            if any(map(grid.edits, self.runs_of(each))):
                each.stages = []

    def next_stretch(self) -> Stretch | None:
        trials = self.study.trials
        while not self._waiting:
            cut = [c for c in trials if c.state == "running" and c.name not in self._owed]
            if cut:
                self._begin_stage(cut[0])
            elif len(trials) >= self._count:
                return None
            elif (settings := self.study.suggest()) is None:
                warn(f"The search has tried all {len(trials)} points that it could find.")
                self._count = len(trials)
            else:
                trials.append(Trial(len(trials) + 1, settings))
                self._save()
        return self._waiting.popleft()

    def conclude(self, cell: Cell, result: JobResult) -> None:
        trial = next(each for each in self.study.trials if each.name == cell.variant)
        if trial.state != "running":  # another of its runs has failed
            return
        if result.error is not None:
            trial.is_unviable = result.status == DIVERGED
            self._end(trial, "failed", f"{gist(result.error)} See {cell.folder / grid.OUTPUT}")
            return
        self._owed[trial.name].remove(cell.folder)
        if not self._owed[trial.name]:
            self._end_stage(trial)

    def scores_of(self, cells: Sequence[Cell]) -> Scores | None:
        """Return the runs' scores by environment, or None if one has no score."""
        scores: Scores = {}
        for cell in cells:
            run = read_run(cell.folder)
            score = run.score(self.metric) if run and run.status != "failed" else None
            if score is None or not math.isfinite(score):
                return None
            scores.setdefault(cell.config.env_name, []).append(score)
        return scores

    def _begin_stage(self, trial: Trial) -> None:
        try:
            cells = self.runs_of(trial)
        except UsageError as error:  # the sampled settings contradict each other
            trial.is_unviable = True
            self._end(trial, "failed", " ".join(str(error).split()))
            return
        share = [*self.plan.prune_at, None][len(trial.stages)]
        self._owed[trial.name] = {cell.folder for cell in cells}
        for cell in cells:
            until = math.ceil(share * cell.config.total_steps) if share else None
            self._waiting.append((cell, until))

    def _end_stage(self, trial: Trial) -> None:
        cells = self.runs_of(trial)
        runs = [run for cell in cells if (run := read_run(cell.folder))]
        self._notice_unused(trial, runs)
        scores = self.scores_of(cells)
        is_last = len(trial.stages) == len(self.plan.prune_at)
        if is_last and scores is None:
            if not any(any(each.stages) for each in self.study.trials):
                self._refuse_metric(runs)
            self._end(trial, "failed", f"A run has no value of {self.metric}.")
            return
        trial.stages.append(scores)
        del self._owed[trial.name]
        if is_last:
            self._end(trial, "complete")
        elif self.study.should_prune(trial):
            self._end(trial, "pruned")
        else:
            self._save()

    def _end(self, trial: Trial, state: Any, error: str | None = None) -> None:
        trial.state, trial.error = state, error
        self._waiting = deque(each for each in self._waiting if each[0].variant != trial.name)
        self._save()
        ended = sum(each.state != "running" for each in self.study.trials)
        settings = ", ".join(show_setting(*each) for each in trial.settings.items())
        scores = {} if error else trial.stages[-1] or {}
        means = ", ".join(f"{env} {sum(each) / len(each):.5g}" for env, each in scores.items())
        if state == "pruned":
            state = f"pruned at {self.plan.prune_at[len(trial.stages) - 1]:.0%}"
        total = max(self._count, ended)
        eprint(f"[{ended}/{total}] {trial.name} ({settings}): {state}. {error or means}")

    def _refuse_metric(self, runs: Sequence[StoredRun]) -> None:
        """Refuse a metric that the first trial lacks. A plug-in's are not known before that."""
        require_metric(runs, self.metric)
        if all(run.score(self.metric) is None for run in runs):
            raise UsageError(
                f"--metric {self.metric} has no value at the end of the first trial. Choose "
                "another, or give the runs the settings or the steps that it needs."
            )

    def _notice_unused(self, trial: Trial, runs: Sequence[StoredRun]) -> None:
        for key in trial.settings.keys() - self._unused:
            if all(key.partition(".")[0] in run.unused_settings for run in runs):
                self._unused.add(key)
                warn(f"[search] {key} has no effect in {trial.name}. Its output.log says why.")

    def _stored(self, space: Space) -> list[Trial]:
        path = self.out / STATE
        if not (state := read_json(path, missing_ok=True)):
            for name in ("best.toml", "trials", "final", "winner", "report.md", "trials.csv"):
                if (self.out / name).exists():
                    raise UsageError(f"{self.out} has {name}, but no search. Choose another --out.")
            return []
        state = migrate(state, "search", path)
        try:
            before = dict(state["plan"])
            trials = [Trial(**each) for each in state["trials"]]
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{path} is damaged. Restore it, or choose another --out.") from None
        changed = [name for name, value in self.plan.as_json().items() if before.get(name) != value]
        is_unscored = not any(any(each.stages) for each in trials)  # as after a misspelt metric
        if changed and not (changed == ["--metric"] and is_unscored):
            raise UsageError(
                f"The search in {self.out} had other {', '.join(changed)}, so its scores do not "
                "compare. Put those back, or choose another --out."
            )
        # Somebody else's file could otherwise name code for a trial to call.
        if stray := [each.name for each in trials if not is_point_of(space, each.settings)]:
            raise UsageError(
                f"In {path}, {stray[0]} has settings that [search] does not offer. Restore that "
                "file, or choose another --out."
            )
        return trials

    def _save(self) -> None:
        state = {"plan": self.plan.as_json(), "trials": self.study.as_json()}
        write_json(self.out / STATE, {"format_version": FORMAT_VERSION} | state)
