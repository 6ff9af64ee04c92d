"""``Trainer`` collects rollouts and learns from them. ``loop.py`` has the loop that calls it."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.plugin import Plugin, naming_hidden_methods
from a2c_ppo_acktr.algo.rewards import ReturnScaling, RewardSign, Transform, apply_transform
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import group_lock
from a2c_ppo_acktr.core.errors import DivergenceError, RunError, UsageError, warn
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP, RolloutStats, State, UpdateResult
from a2c_ppo_acktr.engines.jit import Engine, unchanged
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.envs.parts import wrong_bounds
from a2c_ppo_acktr.envs.wrapper_statistics import read_statistics
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.collector import Collector
from a2c_ppo_acktr.rollout.player import Player, RolloutPlayer
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.runs.logs import PROGRESS_COLUMNS
from a2c_ppo_acktr.training.plugins import user_generators
from a2c_ppo_acktr.training.policy_mapping import pool_challenger
from a2c_ppo_acktr.training.user_state import UserState

_MOST_IDLE_ROUNDS = 1000
_OF_THE_RUN = {
    *PROGRESS_COLUMNS[: PROGRESS_COLUMNS.index("value_loss")],
    *("explained_variance", "collect_seconds", "update_seconds"),
}


@dataclass
class Learner:
    """All that one policy needs to play and to learn."""

    policy: ActorCritic
    player: RolloutPlayer
    rewards: list[Transform]
    algorithm: Algorithm
    generators: list[torch.Generator]
    pretrain: Callable[[], None] | None = None
    data_sha256: str | None = None  # of what it learns from, beside the environments
    groups: tuple[str, ...] = (MAIN_GROUP,)  # that it plays
    initialise: Callable[[str], None] | None = None  # from another run's policy for this group
    updates_statistics: bool = True
    plugin_seed: int | None = None  # where the user's code takes part in an update
    doubts: list[str] = field(default_factory=list)  # about the latest restore

    @property
    def device(self) -> torch.device:
        return self.player.device

    @property
    def engine(self) -> Engine:
        return self.player.storage.engine

    def finish_building(self) -> None:
        """Note the first state of the policy and the plug-ins, or refuse what cannot be saved."""
        policy, algorithm, storage = self.policy, self.algorithm, self.player.storage
        outside: dict[str, Any] = {
            f"storage.{k}": x for k, x in vars(storage).items() if torch.is_tensor(x)
        }
        outside |= {f"{k}.base": x._base for k, x in outside.items() if x._base is not None}
        outside |= {f"generator {index}": each for index, each in enumerate(self.generators)}
        plugins = [each for each in (algorithm, *self.rewards) if isinstance(each, Plugin)]
        configs = {f"config {index}": each.config for index, each in enumerate(plugins)}
        others = {
            "storage": storage,
            "spec": policy.spec,
            "config": policy.config,
            "optimiser": algorithm.optimiser,
        }
        self.state = UserState([policy, *plugins], outside | configs | others, policy, plugins)
        self._generators = user_generators(self.device)

    def update(self, progress: float, number: int = 0) -> dict[str, float]:
        """Transform the rollout's rewards and learn from it. ``number`` counts the updates."""
        metrics: dict[str, SupportsFloat] = {}
        storage = self.player.storage
        if not storage.spec.sparse_live or storage.live[:-1].any():
            if storage.infos:
                storage.infos.settle(storage.live[:-1], storage.game_over)
            if self.plugin_seed is None:
                self._learn(metrics, progress)
            else:
                seed = derive_seed(self.plugin_seed, Stream.UPDATE, number)
                with group_lock.alone(), naming_hidden_methods(self.algorithm):
                    self._generators.call_seeded(seed, self._learn, metrics, progress)
        if self.updates_statistics and self.algorithm.updates_statistics:
            self.player.actor.refresh_statistics()
        storage.after_update()
        return {name: _number(name, value) for name, value in metrics.items()}

    def _learn(self, metrics: dict[str, SupportsFloat], progress: float) -> None:
        """Update, and add the metrics. A name that is taken gets ``_2`` after it."""
        of_rewards = [apply_transform(transform) for transform in self.rewards]
        has_own_loops = self.algorithm.has_own_loops()
        if has_own_loops or not all(type(x) in (RewardSign, ReturnScaling) for x in self.rewards):
            self.engine.is_portable = False  # some of their arithmetic is torch's
        with nullcontext() if has_own_loops else unchanged():
            of_update = self.algorithm.update(progress) or {}
        for more in (of_update, *of_rewards):
            for name, value in more.items():
                while name in metrics or name in _OF_THE_RUN:
                    name += "_2"
                metrics[name] = value

    def state_dict(self) -> State:
        """Return the learner's state. A checkpoint holds the policy's weights separately."""
        return {
            "data_sha256": self.data_sha256,
            "storage": self.player.state_dict(),
            "rewards": [{} if isinstance(x, Plugin) else x.state_dict() for x in self.rewards],
            "updater": self.algorithm.optimiser.state_dict(),
            "engine": self.engine.state_dict(),
            "table": self.state.state_dict(),
            "generators": [{each.device.type: each.get_state()} for each in self.generators],
        }

    def load_state_dict(self, state: State) -> None:
        if state["data_sha256"] != self.data_sha256:
            raise UsageError("The demonstrations have changed since the run began. Put them back.")
        self.player.load_state_dict(state["storage"])
        for transform, saved in zip(self.rewards, state["rewards"], strict=True):
            if not isinstance(transform, Plugin):
                transform.load_state_dict(saved)
        self.algorithm.optimiser.load_state_dict(state["updater"])
        self.engine.load_state_dict(state["engine"])
        self.doubts = self.state.load_state_dict(state["table"])
        for generator, saved in zip(self.generators, state["generators"], strict=True):
            if generator.device.type in saved:  # another kind of device has another generator
                generator.set_state(saved[generator.device.type])


class Trainer:
    """The environments and the learners of a run, with its counts of updates and steps."""

    def __init__(
        self,
        config: Config,
        collector: Collector,
        learners: dict[str, Learner],
        opponents: Mapping[str, Player],
        open_envs: Callable[[int], EnvBatch],
    ) -> None:
        self.config, self.collector, self.learners = config, collector, learners
        self._opponents, self._open_envs = opponents, open_envs
        self.updates = 0
        self.env_changes = 0  # how often ``run.envs`` has set or called something
        self.env_steps = 0
        self.warmup_env_steps: int | None = 0  # not in env_steps; None if a checkpoint lacks it
        self._idle_rounds = 0
        self._may_have_wrapper = True  # until it is known that none normalises observations
        self._collect_seconds = 0.0

    @property
    def policies(self) -> dict[str, ActorCritic]:
        """The policies that learn, by group. The run's return is that of the first."""
        return {group: each.policy for each in self.learners.values() for group in each.groups}

    def start(self) -> None:
        """Warm up the observation statistics, then start every environment from its seed."""
        learners, config = self.learners.values(), self.config
        for learner in learners:
            if learner.initialise:
                learner.initialise(learner.groups[0])
        self.collector.reset()
        for learner in learners:
            _check_images(learner.player.storage)
        has_statistics = any(each.policy.scaler.moments for each in learners)
        if config.warmup_steps and has_statistics and not config.init_from:
            steps = 0
            # Whole rollouts: after less, the first refresh moves the policy more than an update.
            for _ in range(math.ceil(self.config.warmup_steps / self.config.num_steps)):
                steps += self._collect().steps
                for learner in learners:
                    learner.player.actor.refresh_statistics()
                    learner.player.storage.after_update()
            self.collector.reset()
            self.warmup_env_steps = steps
            if steps > config.num_env_steps:
                warn(
                    f"The warm-up took {steps:,} steps, which is more than --num-env-steps and "
                    "is not counted in it. Lower --warmup-steps."
                )
        for learner in learners:
            if learner.pretrain:
                learner.pretrain()

    def collect(self) -> RolloutStats:
        """Play ``num_steps`` steps in every environment, into the learners' storage."""
        started = time.perf_counter()
        stats = self._collect()
        self._collect_seconds = time.perf_counter() - started
        return stats

    def learn(self, stats: RolloutStats) -> UpdateResult:
        """Update every learner from the rollout that was just collected."""
        total, learners = self.config.total_steps, list(self.learners.values())
        started = time.perf_counter()
        learned = self.collector.map_groups(
            lambda each: each.update(self.env_steps / total, self.updates), learners
        )
        metrics = learned[0]
        if self.config.multi_agent:
            metrics = metrics | _by_group(learners, learned)
            stats.episodes = [each.as_episode(list(self.policies)) for each in stats.rounds]
            self._require_players(stats)
        if self.config.opponent_pool:
            metrics |= _against_the_pool(stats, list(self.policies))
        _require_finite(metrics, self.updates + 1)
        self._read_wrapper()
        self.updates += 1
        self.env_steps += stats.steps
        metrics["collect_seconds"] = self._collect_seconds
        metrics["update_seconds"] = time.perf_counter() - started
        is_last = self.env_steps >= total
        return UpdateResult(
            self.updates, self.env_steps, is_last, stats.episodes, metrics, stats.rounds
        )

    def update(self) -> UpdateResult:
        """Collect one rollout and learn from it, with no logs or checkpoints."""
        return self.learn(self.collect())

    def ask_envs(self, method: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Return what a method of the environments gives, on each rank."""
        return [getattr(self.collector.envs, method)(*arguments, **keywords)]

    def why_unrepeatable(self) -> str | None:
        return next(filter(None, self.ask_envs("why_unrepeatable")), None)

    def why_inexact(self) -> list[str]:
        """Return why a restored run may go on otherwise than an unbroken one."""
        doubts = [doubt for learner in self.learners.values() for doubt in learner.doubts]
        return list(dict.fromkeys(filter(None, doubts + self.ask_envs("why_inexact"))))

    def restart_episodes(self) -> None:
        """Build the environments anew, on new seeds, so that no episode is played twice."""
        calls = self.collector.envs.calls
        self.collector.close()
        seed = derive_seed(self.config.seed, Stream.RESTART, self.updates)
        self.collector.envs = self._open_envs(seed)
        self.collector.envs.repeat_calls(calls)
        self.collector.reset()

    def state_dict(self) -> State:
        return {
            "updates": self.updates,
            "env_steps": self.env_steps,
            "warmup_env_steps": self.warmup_env_steps,
            "learners": {name: learner.state_dict() for name, learner in self.learners.items()},
            "opponents": {name: each.state_dict() for name, each in self._opponents.items()},
            "envs": self.collector.envs.state_dict(),
        }

    def load_state_dict(self, state: State) -> str | None:
        """Restore the state. Returns why the episodes must start again, if they must."""
        self.updates, self.env_steps = state["updates"], state["env_steps"]
        self.warmup_env_steps = state["warmup_env_steps"]
        for name, learner in self.learners.items():
            learner.load_state_dict(state["learners"][name])
        for name, opponent in self._opponents.items():
            opponent.load_state_dict(state["opponents"][name])
        self.collector.recount()
        return self.collector.envs.load_state_dict(state["envs"])

    def _read_wrapper(self) -> None:
        """Let the policies carry what a normalising wrapper has learned, if there is one."""
        if self._may_have_wrapper:
            statistics = read_statistics(self.collector.envs)
            self._may_have_wrapper = statistics is not None
            for policy in self.policies.values() if statistics else ():
                policy.wrapper_statistics = statistics

    def _require_players(self, stats: RolloutStats) -> None:
        """Fail if no learner ever plays: only their steps count, so the run would not end."""
        self._idle_rounds = 0 if stats.steps else self._idle_rounds + len(stats.rounds)
        if self._idle_rounds >= _MOST_IDLE_ROUNDS:
            raise RunError(
                f"No agent of {', '.join(self.policies)} has played in {self._idle_rounds} "
                "rounds. Check --train-groups, and that the game lets them join."
            )

    def _collect(self) -> RolloutStats:
        return self.collector.collect(self.config.num_steps)


class Envs:
    """A run's training environments, through their wrappers.

    Where this process has no training to do, there are none.
    """

    def __init__(self, trainer: Trainer | None) -> None:
        self._trainer = trainer

    def get_attr(self, name: str) -> list[Any]:
        """Return the attribute of each environment, in order."""
        return self._ask("get_attr", name)

    def set_attr(self, name: str, value: Any) -> None:
        """Set the attribute in every environment. A resumed run has it too."""
        self._ask("set_attr", name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, and return the results in order."""
        return self._ask("call", name, *args, **kwargs)

    def _ask(self, method: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        if self._trainer and method != "get_attr":
            self._trainer.env_changes += 1
        ranks = self._trainer.ask_envs(method, *arguments, **keywords) if self._trainer else []
        return [value for values in ranks for value in values or ()]


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise RunError(f"The metric {name} must be one number, not {value!r:.60}.") from None


def _check_images(storage: RolloutStorage) -> None:
    """Warn if the first observations do not fit the bounds by which they will be divided."""
    for part in storage.spec.parts:
        if part.scale and not storage.records.is_meta:
            largest = float(storage.obs[part.name][0].float().abs().max())
            if text := wrong_bounds(part, largest):
                warn(text)


def _by_group(learners: list[Learner], learned: list[dict[str, float]]) -> dict[str, float]:
    return {
        f"{group}/{name}": value
        for learner, metrics in zip(learners, learned, strict=True)
        for group in learner.groups
        for name, value in metrics.items()
    }


def _against_the_pool(stats: RolloutStats, learning: list[str]) -> dict[str, float]:
    """Return the present policies' mean return in the rollout's rounds against past ones."""
    sides = [(each, pool_challenger(each.world, learning)) for each in stats.rounds]
    returns = [each.returns[group] for each, group in sides if group]
    return {"return_vs_pool": math.fsum(returns) / len(returns)} if returns else {}


def _require_finite(metrics: dict[str, float], update: int) -> None:
    if not math.isfinite(sum(metrics.values())):
        found = ", ".join(f"{name} is {x}" for name, x in metrics.items() if not math.isfinite(x))
        raise DivergenceError(
            f"The loss became NaN or infinite in update {update}: {found}. Nothing was saved "
            "from it. Try a lower --lr, and check the scale of the rewards and observations."
        )
