"""What the loop does after an update: evaluate, check the goals, and call the user's callbacks."""

import statistics
from collections.abc import Collection, Sequence
from typing import Any

from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.goals import EVAL_PREFIX, Goal, goals
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import did_you_mean, warn
from a2c_ppo_acktr.core.plugins import name_of
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.training.evaluation import Evaluator, Matchup, info_means
from a2c_ppo_acktr.training.plugins import user_generators
from a2c_ppo_acktr.training.policy_mapping import RANDOM
from a2c_ppo_acktr.training.trainer import Learner
from a2c_ppo_acktr.training.user_state import UserState

_LONGEST_GAME = 30_000  # steps; Atari's end at 27,000
_FEWEST_EPISODES = 10  # in a mean that may end a run


def evaluation_metrics(evaluator: Evaluator) -> dict[str, float]:
    """Play the evaluation episodes, and return their mean return and the means of their infos."""
    metrics: dict[str, float] = {}
    if evaluator.config.opponent_pool:  # against itself, a policy shows no progress
        episodes = []
        for group in evaluator.policies:
            evaluator.rematch(Matchup(group, RANDOM))
            episodes += (played := evaluator.run())
            wins = [each.winner == group for each in evaluator.rounds]
            metrics[f"{group}/return_vs_random"] = statistics.fmean(each.score for each in played)
            metrics[f"{group}/win_rate_vs_random"] = statistics.fmean(wins)
    else:
        episodes = evaluator.run()
    infos = {EVAL_PREFIX + key: mean for key, mean in info_means(episodes).items()}
    return {"eval_return": statistics.fmean(each.score for each in episodes)} | infos | metrics


class TimeLimitHint:
    """Warns once if no episode ends. It waits longer on a stock game, since some are long."""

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
    """Return the message for a goal whose metric the run does not have."""
    hint = did_you_mean(goal.metric, known) or " See the columns of progress.csv."
    return f"{flag(setting)}: the run has no metric {goal.metric!r}.{hint}"


def _is_of_recent_episodes(goal: Goal) -> bool:
    recent = ("_return", "mean_length", "/survivors", "/win_rate")
    return not goal.is_evaluated and (
        goal.metric.endswith(recent) or goal.metric.startswith("info/")
    )


class UserCallbacks:
    """The user's callbacks, which are called in order, and their state."""

    def __init__(self, callbacks: Sequence[Any], seed: int, run: Any) -> None:
        self.objects, self._seed, self._run = callbacks, seed, run
        self.names = [name_of(type(each)) for each in callbacks]
        self.are_running = False

    def start(self, learners: Sequence[Learner]) -> None:
        """Note each callback's first state, or refuse one that cannot be saved."""
        for learner in learners:
            learner.state.meet(self.objects)
        policy = learners[0].policy
        parts = (*policy.named_modules(prefix="policy"), *policy.named_parameters("policy"))
        outside = dict(parts, run=self._run)  # which a callback may come to hold
        self._states = [UserState([each], outside, policy) for each in self.objects]
        self._generators = user_generators(policy.log_std.device)

    def on_update(self, update: UpdateResult) -> None:
        if self.objects:
            seed = derive_seed(self._seed, Stream.CALLBACK, update.update)
            self.are_running = True
            self._generators.call_seeded(seed, self._call_each, update)
            self.are_running = False

    def state_dict(self) -> list[State]:
        pairs = zip(self.names, self._states, strict=True)
        return [{"name": name, "table": state.state_dict()} for name, state in pairs]

    def load_state_dict(self, saved: list[State]) -> list[str]:
        """Restore each callback from the first state of its name. Returns the doubts."""
        left, doubts = list(saved), []
        for name, state in zip(self.names, self._states, strict=True):
            names = [each["name"] for each in left]
            if name in names:
                doubts += state.load_state_dict(left.pop(names.index(name))["table"])
            else:
                doubts.append(f"the callback {name} is new")
        return doubts + [f"the callback {each['name']} was not given again" for each in left]

    def _call_each(self, update: UpdateResult) -> None:
        for each in self.objects:
            each.on_update(self._run, update)
