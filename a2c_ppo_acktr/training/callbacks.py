"""What the loop does after an update: evaluate, check the goals, and call the user's callbacks."""

import statistics
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

from a2c_ppo_acktr.algo.saved_values import loaded_value, saved_value
from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.goals import EVAL_PREFIX, Goal, goals
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import did_you_mean, warn
from a2c_ppo_acktr.core.fingerprints import data_fingerprint
from a2c_ppo_acktr.core.plugins import name_of
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.training.evaluation import Evaluator, info_means
from a2c_ppo_acktr.training.plugins import user_code

_LONGEST_GAME = 30_000  # steps; Atari's end at 27,000
_FEWEST_EPISODES = 10  # in a mean that may end a run


def evaluation_metrics(evaluator: Evaluator) -> dict[str, float]:
    """Play the evaluation episodes, and return their mean return and the means of their infos."""
    episodes = evaluator.run()
    infos = {EVAL_PREFIX + key: mean for key, mean in info_means(episodes).items()}
    return {"eval_return": statistics.fmean(each.score for each in episodes)} | infos


class TimeLimitHint:
    """Says so when no episode ends. A stock environment gets longer, since some games are long."""

    def __init__(self, config: Config) -> None:
        self._config, self._is_settled = config, config.multi_agent

    def check(self, update: UpdateResult) -> None:
        self._is_settled |= update.metrics["episodes"] > 0
        steps = update.env_steps // self._config.num_processes
        is_own = ":" in self._config.env_name
        if not self._is_settled and (steps > _LONGEST_GAME or (is_own and update.is_last)):
            self._is_settled = True
            warn(
                f"No episode has ended in {steps:,} steps, so there are no returns. If "
                f"{self._config.env_name} never ends, give it a time limit: --wrapper "
                """'gymnasium.wrappers:TimeLimit {"max_episode_steps": 1000}'"""
            )


class Goals:
    """Ends the run at ``--stop-at``, and says when a metric that was asked for is not there."""

    def __init__(self, config: Config) -> None:
        self._goals, self._seen = goals(config), set[str]()
        self._stop_at, self._text = self._goals.get("stop_at"), config.stop_at

    def is_reached(self, update: UpdateResult) -> bool:
        """Return whether ``--stop-at`` holds after this update."""
        self._seen.update(update.metrics)
        goal, metrics = self._stop_at, update.metrics
        if not (goal and goal.metric in metrics and goal.is_met(metrics[goal.metric])):
            return False
        if metrics["episodes"] < _FEWEST_EPISODES and _is_of_recent_episodes(goal):
            return False
        warn(f"{self._text} holds at {update.env_steps:,} steps, so the run ends.")
        return True

    def warn_of_missing_metrics(self) -> None:
        for name, goal in self._goals.items():
            if self._seen and goal.metric not in self._seen:
                warn(f"{no_metric(name, goal, self._seen)} So it had no effect.")


def no_metric(setting: str, goal: Goal, known: Collection[str]) -> str:
    hint = did_you_mean(goal.metric, known) or " See the columns of progress.csv."
    return f"{flag(setting)}: the run has no metric {goal.metric!r}.{hint}"


def _is_of_recent_episodes(goal: Goal) -> bool:
    recent = ("_return", "mean_length", "/survivors", "/win_rate")
    return not goal.is_evaluated and (
        goal.metric.endswith(recent) or goal.metric.startswith("info/")
    )


class UserCallbacks:
    def __init__(self, callbacks: Sequence[Any], seed: int) -> None:
        self.objects, self._seed = callbacks, seed
        self._as_built = [
            None if hasattr(each, "state_dict") else _outline(each) for each in callbacks
        ]
        self.names = [name_of(type(each)) for each in callbacks]
        self.are_running = False

    def on_update(self, run: Any, update: UpdateResult) -> None:
        if not self.objects:
            return
        self.are_running = True
        seed = derive_seed(self._seed, Stream.CALLBACK, update.update)
        with user_code(seed, run.policy.log_std.device):
            for each in self.objects:
                each.on_update(run, update)
        self.are_running = False

    def state_dict(self) -> list[State]:
        return [
            {"name": name, "numbers": _numbers(each)}
            | (
                {"state": saved_value(each.state_dict(), f"The state of {name}")}
                if hasattr(each, "state_dict")
                else {"has_changed": _outline(each) != as_built}
            )
            for name, each, as_built in zip(self.names, self.objects, self._as_built, strict=True)
        ]

    def load_state_dict(self, states: list[State]) -> list[str]:
        """Returns why the run may now differ from an unbroken one."""
        left, reasons = list(states), []
        for name, each in zip(self.names, self.objects, strict=True):
            saved = next((state for state in left if state["name"] == name), None)
            if saved is None:
                reasons.append(f"the callback {name} is new")
                continue
            left = [state for state in left if state is not saved]
            if "state" in saved and hasattr(each, "load_state_dict"):
                each.load_state_dict(loaded_value(None, saved["state"]))
            elif saved.get("has_changed", True):
                reasons.append(f"the callback {name} keeps state, but has no state_dict to save it")
                continue
            now = _numbers(each)
            reasons += [
                f"{key} of the callback {name} was {then}, and is now {now[key]}"
                for key, then in saved.get("numbers", {}).items()
                if now.get(key, then) != then
            ]
        return reasons + [f"the callback {each['name']} was not given again" for each in left]


def _outline(callback: Any) -> dict[str, str | None]:
    """Enough of its attributes to see that they change."""
    return {name: data_fingerprint(value) for name, value in _attributes(callback).items()}


def _numbers(callback: Any) -> dict[str, str]:
    """By these a resume sees other arguments, and what a ``state_dict`` left out."""
    attributes = _attributes(callback).items()
    return {name: str(value) for name, value in attributes if isinstance(value, Real)}


def _attributes(callback: Any) -> dict[str, Any]:
    names = (*getattr(callback, "__dict__", ()), *getattr(callback, "__slots__", ()))
    return {name: getattr(callback, name, None) for name in names}
