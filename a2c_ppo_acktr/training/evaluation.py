"""Plays rounds among groups of agents, each by a fixed policy, and says who won."""

import dataclasses
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Self

import torch

from a2c_ppo_acktr.config.files import override, override_for_play
from a2c_ppo_acktr.config.schema import Config, for_environments
from a2c_ppo_acktr.core.errors import RunError, UsageError, warn
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP, Episode, GroupSpec, MultiAgentEpisode
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import even_slices
from a2c_ppo_acktr.envs.spaces import require_same_spaces
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.collector import Collector
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.runs.manifest import stored_config
from a2c_ppo_acktr.runs.policies import read_policies, rebuild_policy, saved_policy
from a2c_ppo_acktr.training.build import group_seeds, repeatable_arithmetic
from a2c_ppo_acktr.training.plan import pick_device
from a2c_ppo_acktr.training.players import (
    build_opponent,
    build_player,
    frozen_opponent,
    seeded_generator,
)
from a2c_ppo_acktr.training.policy_mapping import RANDOM, group_policies, require_groups

_MOST_SLOTS = 16
_STEPS_AT_ONCE = 32


class Evaluator:
    """Every evaluation plays the same seeds, so two of them differ only by the policy."""

    def __init__(
        self,
        config: Config,
        policy: ActorCritic,
        trained_on: GroupSpec,
        stream: Stream = Stream.EVALUATION,
    ) -> None:
        self.config = config
        slots = min(config.eval_episodes, _MOST_SLOTS)
        source = make_envs(for_environments(config, slots), str(policy.log_std.device))
        require_same_spaces(trained_on, source.spec, source.name)
        self._seed = derive_seed(config.seed, stream)
        self._longest = config.eval_max_steps
        # A quota per slot: taking the first episodes to end would favour short ones.
        self._quotas = [cut.stop - cut.start for cut in even_slices(config.eval_episodes, slots)]
        noise = None if config.eval_deterministic else seeded_generator(0, policy.log_std.device)
        self.spec = dataclasses.replace(trained_on, slots=slots)
        self._player = build_player(policy, self.spec, config, _STEPS_AT_ONCE, noise)
        self._collector = Collector(source.open(self._seed, 1), {MAIN_GROUP: self._player})

    def run(self, watch: Callable[[RolloutStorage], None] | None = None) -> list[Episode]:
        """Return the episodes, slot by slot. ``watch`` sees the storage each time it is full."""
        storage, owed = self._player.storage, list(self._quotas)
        if self._player.noise is not None:
            self._player.noise.manual_seed(self._seed)
        self._collector.reset()
        episodes = []
        while any(owed):
            for episode in self._collector.collect(_STEPS_AT_ONCE).episodes:
                if owed[episode.slot]:
                    owed[episode.slot] -= 1
                    episodes.append(episode)
            if watch:
                watch(storage)
            storage.after_update()
            under_way = storage.live[0] & ~storage.first[0]
            for slot, length in enumerate((storage.lengths[0] * under_way).tolist()):
                if owed[slot] and length >= self._longest:
                    warn(f"An evaluation episode was cut after {length} steps (--eval-max-steps).")
                    owed[slot] = 0
                    episodes.append(Episode(storage.scores[0, slot].item(), length, slot))
        return sorted(episodes, key=lambda episode: episode.slot)

    def close(self) -> None:
        self._collector.close()


@contextmanager
def saved_evaluator(
    run: str | os.PathLike[str],
    best: bool,
    settings: Mapping[str, Any],
    stream: Stream = Stream.EVALUATION,
) -> Iterator[Evaluator]:
    """For a saved policy, by default on the CPU and in the environment that it trained in."""
    state = read_policies(run, best)
    if stored_config(state, str(run)).multi_agent:
        raise UsageError(f"{run} trained groups of agents, and this works only for a single agent.")
    saved = saved_policy(state, str(run))
    config = override_for_play(playing_config(saved.config), settings)
    policy = rebuild_policy(saved).to(pick_device(config))
    with (
        closing(Evaluator(config, policy, saved.spec, stream)) as evaluator,
        repeatable_arithmetic(config),
    ):
        yield evaluator


def playing_config(trained: Config) -> Config:
    """Drop what belonged to the machine and the size of the training run."""
    return dataclasses.replace(
        trained,
        device="cpu",
        cuda=True,
        engine="torch",
        num_workers=None,
        num_lanes=1,
        num_processes=_MOST_SLOTS,
        num_steps=_STEPS_AT_ONCE,
        num_env_steps=_MOST_SLOTS * _STEPS_AT_ONCE,
        num_mini_batch=1,
        chunk_length=None,
        num_threads=1,
    )


class Matchup(NamedTuple):
    """Changes to the way that a run's groups played in training."""

    group: str | None = None  # the one that is scored; by default the first that learned
    against: str | None = None  # plays every other group
    policies: tuple[str, ...] = ()  # GROUP=POLICY
    epsilon: float | None = None  # of the runs that those two name


class Match:
    """Like an ``Evaluator``, it plays the same seeds every time, and a quota in each world."""

    def __init__(
        self, config: Config, policies: Mapping[str, ActorCritic], sides: Matchup, worlds: int
    ) -> None:
        self.source = source = make_envs(for_environments(config, worlds))
        self.group = sides.group or next(iter(policies))
        require_groups("--group", [self.group], source.groups)
        others = [name for name in source.groups if name != self.group and sides.against]
        as_trained = group_policies(config.group_policy, source.groups)
        entries = (*(f"{name}={sides.against}" for name in others), *sides.policies)
        replaced = group_policies(entries, source.groups)
        greedy = 0.0 if config.eval_deterministic else None
        device, self.players = torch.device(config.device), {}
        for name, own_seed in group_seeds(config, source).items():
            seed = derive_seed(own_seed, Stream.EVALUATION)
            if name in replaced:  # a rival run plays as this one does
                epsilon = greedy if sides.epsilon is None else sides.epsilon
                player = build_opponent(name, source, replaced[name], epsilon, seed, device)
            elif name in policies:
                player = frozen_opponent(policies[name], source.groups[name], config, greedy, seed)
            else:
                how = as_trained.get(name, RANDOM)
                player = build_opponent(name, source, how, config.group_epsilon, seed, device)
            self.players[name] = player
        self.as_trained = as_trained.keys() - replaced.keys() - policies.keys()
        self._quotas = [cut.stop - cut.start for cut in even_slices(config.eval_episodes, worlds)]
        self._longest = config.eval_max_steps
        self._collector = Collector(
            source.open(derive_seed(config.seed, Stream.EVALUATION), 1), self.players
        )

    @classmethod
    def during_training(cls, config: Config, policies: Mapping[str, ActorCritic]) -> Self:
        return cls(config, policies, Matchup(), min(config.eval_episodes, config.num_processes))

    def play(self, watch: Callable[[Any], None] | None = None) -> Iterator[MultiAgentEpisode]:
        """Yield the rounds as they end. ``watch`` sees the ``EnvBatch`` before each step."""
        owed, lengths = list(self._quotas), [0] * len(self._quotas)
        self._collector.reset()
        while any(owed):
            if watch:
                watch(self._collector.envs)
            lengths = [length + 1 for length in lengths]
            for played in self._collector.collect(1).rounds:
                lengths[played.world] = 0
                if owed[played.world]:
                    owed[played.world] -= 1
                    yield played
            if any(debt and n >= self._longest for debt, n in zip(owed, lengths, strict=True)):
                raise RunError(
                    f"A round had not ended after {self._longest:,} steps. Give the game a time "
                    "limit, or raise --eval-max-steps."
                )

    def run(self) -> list[Episode]:
        return [each.of_group(self.group) for each in self.play()]

    def close(self) -> None:
        self._collector.close()


@contextmanager
def saved_match(
    run: str | os.PathLike[str],
    best: bool,
    settings: Mapping[str, Any],
    sides: Matchup,
    worlds: int | None = None,
) -> Iterator[Match]:
    state = read_policies(run, best)
    trained = stored_config(state, str(run))
    config = override_for_play(playing_config(trained), settings)
    config = override(config, {"device": str(pick_device(config))})
    saved = {group: saved_policy(state, str(run), group) for group in state["policies"]}
    is_replaced = any(entry.startswith(f"{sides.group}=") for entry in sides.policies)
    if sides.group and not is_replaced and sides.group not in saved:  # RUN changes sides
        saved[sides.group] = saved_policy(state, str(run), None if len(saved) == 1 else sides.group)
    policies = {group: rebuild_policy(each).to(config.device) for group, each in saved.items()}
    worlds = worlds or min(config.eval_episodes, trained.num_processes)
    with closing(Match(config, policies, sides, worlds)) as match, repeatable_arithmetic(config):
        for group, each in saved.items():
            require_groups(str(run), [group], match.source.groups)
            require_same_spaces(each.spec, match.source.groups[group], match.source.name)
        for group, then in state.get("trainer", {}).get("opponents", {}).items():
            now = match.players[group].weights_sha256
            if group in match.as_trained and now != then["weights_sha256"]:
                warn(f"The --group-policy of {group} has changed since {run} trained against it.")
        yield match


def standings(rounds: list[MultiAgentEpisode]) -> dict[str, dict[str, Any]]:
    """By group. A draw is nobody's win."""
    return {
        group: {
            "mean_return": statistics.fmean(each.returns[group] for each in rounds),
            "returns": [each.returns[group] for each in rounds],
            "survivors": statistics.fmean(each.survivors[group] for each in rounds),
            "win_rate": statistics.fmean(each.winner == group for each in rounds),
        }
        for group in rounds[0].returns
    }
