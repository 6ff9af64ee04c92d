"""Scores policies on environments of their own, without changing them."""

import dataclasses
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from a2c_ppo_acktr.config.files import override, override_for_play
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import RunError, UsageError, eprint, warn
from a2c_ppo_acktr.core.plugins import name_of
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP, Episode, MultiAgentEpisode, State
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import even_slices
from a2c_ppo_acktr.envs.spaces import require_same_spaces
from a2c_ppo_acktr.envs.wrapper_statistics import freeze_statistics
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.collector import Collector
from a2c_ppo_acktr.runs.manifest import stored_config
from a2c_ppo_acktr.runs.policies import read_policies, rebuild_policy, saved_policy
from a2c_ppo_acktr.training.arithmetic import repeatable_arithmetic
from a2c_ppo_acktr.training.build import group_seeds
from a2c_ppo_acktr.training.devices import pick_device
from a2c_ppo_acktr.training.players import (
    build_opponent,
    build_player,
    frozen_opponent,
    seeded_generator,
)
from a2c_ppo_acktr.training.plugins import require_objects
from a2c_ppo_acktr.training.policy_mapping import RANDOM, group_policies, require_groups

_MOST_SLOTS = 16
_STEPS_AT_ONCE = 32
_SECONDS_BETWEEN_LINES = 5.0
_FOR_PLAY = {  # in place of the machine and the size of the training run
    **{"device": "cpu", "engine": "torch", "num_workers": None, "num_threads": 1, "num_lanes": 1},
    **{"num_steps": 1, "num_mini_batch": 1, "chunk_length": None, "num_env_steps": 2**62},
    **{"best_by": None, "stop_at": None},
}


class Matchup(NamedTuple):
    """Says which group is scored, and who plays the others in place of those of training."""

    group: str | None = None  # the one that is scored; by default the first that learned
    against: str | None = None  # plays every other group
    policies: tuple[str, ...] = ()  # GROUP=POLICY
    epsilon: float | None = None  # how often the runs that those two name act at random

    def require_sides(self, trained: Config, run: str | os.PathLike[str]) -> None:
        if any(self) and not trained.multi_agent:
            raise UsageError(
                f"{run} trained a single agent. Drop --group, --against and --group-policy."
            )


_AS_TRAINED = Matchup()


class Evaluator:
    """Plays ``eval_episodes`` episodes. The seeds are always the same, so scores compare."""

    def __init__(
        self,
        config: Config,
        policies: Mapping[str, ActorCritic],
        matchup: Matchup = _AS_TRAINED,
        copies: int | None = None,
        stream: Stream = Stream.EVALUATION,
        first_index: int | None = None,
    ) -> None:
        most = config.num_processes if config.multi_agent else _MOST_SLOTS
        copies = copies or min(config.eval_episodes, most)
        self.config, self._stream = config, stream
        self._policy = next(iter(policies.values()))
        self._device = self._policy.log_std.device
        own = {"env_kwargs": config.env_kwargs | config.eval_env_kwargs}
        envs = env_view(config, copies, first_env_index=first_index or config.num_processes, **own)
        self.source = source = make_envs(envs, str(self._device))
        self.policies, self.group = policies, matchup.group or next(iter(policies))
        require_groups("--group", [self.group, *policies], source.groups)
        for group, policy in policies.items():
            require_same_spaces(policy.spec, source.groups[group], source.name)
        # A quota for each copy: taking the first episodes to end would favour short ones.
        self._quotas = [cut.stop - cut.start for cut in even_slices(config.eval_episodes, copies)]
        self.rounds: list[MultiAgentEpisode] = []  # of the latest evaluation, among many agents
        self.counts = [True] * copies  # whether each copy is in an episode that counts
        self._cut: list[Episode] = []
        self.as_trained: set[str] = set()  # the groups whose --group-policy still plays
        is_watched = config.multi_agent or config.eval_max_steps != Config.eval_max_steps
        self._steps, self._noise = 1 if is_watched else _STEPS_AT_ONCE, None
        self.players: dict[str, Any]
        if config.multi_agent:
            self.players = self._sides(policies, matchup)
        else:
            self._noise = None if config.eval_deterministic else seeded_generator(0, self._device)
            spec = dataclasses.replace(
                policies[MAIN_GROUP].spec, slots=copies, action_space=source.spec.action_space
            )
            player = build_player(policies[MAIN_GROUP], spec, config, self._steps, self._noise)
            self.players = {MAIN_GROUP: player}
        self._seed = derive_seed(config.seed, stream)  # that the environments were opened with
        self.collector = Collector(source.open(self._seed, 1), self.players)

    def rematch(self, matchup: Matchup) -> None:
        """Change who plays which group, in the same environments."""
        for player in self.players.values():
            player.close()
        self.group = matchup.group or self.group
        self.players = self._sides(self.policies, matchup)
        self.collector = Collector(self.collector.envs, self.players)

    def play(self, watch: Callable[[], None] | None = None) -> Iterator[Episode]:
        """Yield the episodes as they end, or are cut at ``eval_max_steps``.

        ``watch`` is called before each step of many agents, or when one agent's storage is full.
        """
        owed, self.rounds, self._cut = list(self._quotas), [], []
        for attempt in itertools.count():
            self._reset(derive_seed(self.config.seed, self._stream, attempt))
            yield from self._play_until_cut(owed, watch)
            if not any(owed):
                break
        if self._cut:
            warn(
                f"{len(self._cut)} of {sum(self._quotas)} evaluation episodes were cut at "
                f"--eval-max-steps {self.config.eval_max_steps}, and count with their score so far."
            )

    def run(self, watch: Callable[[], None] | None = None) -> list[Episode]:
        """Return a single agent's episodes slot by slot, and rounds as they ended."""
        episodes = list(self.play(watch))
        return episodes if self.rounds else sorted(episodes, key=lambda episode: episode.slot)

    def results(self, episodes: list[Episode]) -> dict[str, Any]:
        """Return what ``eval --json`` prints, for the episodes of the latest evaluation."""
        returns, cut = [each.score for each in episodes], set(map(id, self._cut))
        results: dict[str, Any] = {
            "mean_return": statistics.fmean(returns),
            "std_return": statistics.pstdev(returns),
            "returns": returns,
            "lengths": [each.length for each in episodes],
            "cut": [id(each) in cut for each in episodes],
            "deterministic": self.config.eval_deterministic,
        }
        results |= {f"info/{key}": mean for key, mean in info_means(episodes).items()}
        if table := _standings(self.rounds):
            results |= {
                "group": self.group,
                "win_rate": table[self.group]["win_rate"],
                "groups": table,
            }
        return results

    def close(self) -> None:
        self.collector.close()

    def _reset(self, seed: int) -> None:
        if seed != self._seed:
            self.collector.close()
            self._seed, self.collector.envs = seed, self.source.open(seed, 1)
        if self._noise is not None:
            self._noise.manual_seed(seed)
        freeze_statistics(self.collector.envs, self._policy.wrapper_statistics)
        self.collector.reset()

    def _play_until_cut(
        self, owed: list[int], watch: Callable[[], None] | None
    ) -> Iterator[Episode]:
        """Play what each copy owes. A copy whose episode is cut must wait for the next reset."""
        lengths, self.counts = [0] * len(owed), [debt > 0 for debt in owed]
        next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        while any(self.counts):
            if watch and self.config.multi_agent:
                watch()
            stats = self.collector.collect(self._steps)
            if watch and not self.config.multi_agent:
                watch()
            lengths = [length + self._steps for length in lengths]
            self.rounds += [each for each in stats.rounds if self.counts[each.world]]
            for episode in [each.of_group(self.group) for each in stats.rounds] or stats.episodes:
                lengths[episode.slot] = 0
                if self.counts[episode.slot]:
                    owed[episode.slot] -= 1
                    self.counts[episode.slot] = owed[episode.slot] > 0
                    yield episode
            for episode in self._too_long(lengths):
                owed[episode.slot] -= 1
                self.counts[episode.slot] = False
                self._cut.append(episode)
                yield episode
            if any(self.counts) and time.monotonic() > next_line and not self.config.quiet:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                self._show_progress(owed, lengths)

    def _show_progress(self, owed: list[int], lengths: list[int]) -> None:
        total, config = sum(self._quotas), self.config
        if total < sys.maxsize:  # or it is being watched
            longest = max(itertools.compress(lengths, self.counts))
            eprint(
                f"Evaluating: {total - sum(owed)} of {total} episodes done; one is at step "
                f"{longest:,}, of at most {config.eval_max_steps:,} (--eval-max-steps)"
            )

    def _too_long(self, lengths: list[int]) -> Iterator[Episode]:
        """Yield the episodes under way that have reached ``eval_max_steps``, as they stand."""
        longest = self.config.eval_max_steps
        if self.config.multi_agent:
            if max(itertools.compress(lengths, self.counts), default=0) >= longest:
                raise RunError(
                    f"A round had not ended after {longest:,} steps. Give the game a time "
                    "limit, or raise --eval-max-steps."
                )
            return
        storage = self.players[MAIN_GROUP].storage
        storage.after_update()
        under_way = storage.live[0] & ~storage.first[0]
        for slot, length in enumerate((storage.lengths[0] * under_way).tolist()):
            if self.counts[slot] and length >= longest:
                yield Episode(storage.scores[0, slot].item(), length, slot)

    def _sides(self, policies: Mapping[str, ActorCritic], matchup: Matchup) -> dict[str, Any]:
        config, source, players = self.config, self.source, {}
        others = [name for name in source.groups if name != self.group and matchup.against]
        as_trained = group_policies(config.group_policy, source.groups)
        entries = (*(f"{name}={matchup.against}" for name in others), *matchup.policies)
        replaced = group_policies(entries, source.groups)
        greedy = 0.0 if config.eval_deterministic else None
        for name, own_seed in group_seeds(config, source).items():
            seed = derive_seed(own_seed, self._stream)
            how, epsilon = as_trained.get(name, RANDOM), config.group_epsilon
            if name in replaced:  # a rival run plays as this one does
                how = replaced[name]
                epsilon = greedy if matchup.epsilon is None else matchup.epsilon
            if name in policies and name not in replaced:
                players[name] = frozen_opponent(
                    policies[name], source.groups[name], greedy, seed, config.engine
                )
            else:
                players[name] = build_opponent(
                    name, source, how, epsilon, seed, self._device, config.trust, config.engine
                )
        self.as_trained = as_trained.keys() - replaced.keys() - policies.keys()
        return players


@contextmanager
def evaluating(
    trained: Config,
    policies: Mapping[str, ActorCritic],
    settings: Mapping[str, Any],
    matchup: Matchup = _AS_TRAINED,
    is_chosen: bool = False,
    **options: Any,
) -> Iterator[Evaluator]:
    """Open an evaluator, by default on the CPU and in the environment that the run evaluated in.

    A policy that ``is_chosen`` may have been picked for its evaluations during training. Their
    seeds would flatter it, so it plays others.
    """
    if is_chosen and trained.eval_interval:
        options.setdefault("stream", Stream.HELD_OUT)
    size: dict[str, Any] = {} if trained.multi_agent else {"num_processes": _MOST_SLOTS}
    if "env_name" not in settings or settings["env_name"] == trained.env_name:
        size |= {"env_kwargs": trained.env_kwargs | trained.eval_env_kwargs}
    elif callable(settings["env_name"]):  # it says itself how it is built
        same = name_of(settings["env_name"]) == trained.env_name
        size |= {} if same else {"env_kwargs": {}}
    played = override(trained, _FOR_PLAY | size | {"eval_env_kwargs": {}})
    config = override_for_play(played, settings)
    require_objects(config, ["env_kwargs"])
    for policy in policies.values():
        policy.to(pick_device(config))
    evaluator = Evaluator(config, policies, matchup, first_index=trained.num_processes, **options)
    with closing(evaluator), repeatable_arithmetic(config):
        yield evaluator


@contextmanager
def saved_evaluator(
    run: str | os.PathLike[str],
    best: bool,
    settings: Mapping[str, Any],
    matchup: Matchup = _AS_TRAINED,
    **options: Any,
) -> Iterator[Evaluator]:
    """Open an evaluator for the policies of a run folder, a checkpoint or a policy file."""
    state = read_policies(run, best)
    trained = stored_config(state, str(run))
    matchup.require_sides(trained, run)
    policies = _saved_policies(state, str(run), matchup, settings.get("trust", False))
    if "trainer" in state:  # a checkpoint, unless it is simply the one that the run ended with
        is_chosen = best or Path(run).expanduser().is_file() or state["stopped"]
    else:
        is_chosen = bool(trained.stop_at or trained.callback)
    with evaluating(trained, policies, settings, matchup, is_chosen, **options) as evaluator:
        for group, then in state.get("trainer", {}).get("opponents", {}).items():
            now = evaluator.players[group].weights_sha256
            if group in evaluator.as_trained and now != then["weights_sha256"]:
                warn(f"The --group-policy of {group} has changed since {run} trained against it.")
        yield evaluator


def _saved_policies(
    state: State, run: str, matchup: Matchup, trust: bool
) -> dict[str, ActorCritic]:
    saved = {group: saved_policy(state, run, group, trust) for group in state["policies"]}
    is_replaced = any(entry.startswith(f"{matchup.group}=") for entry in matchup.policies)
    if matchup.group and not is_replaced and matchup.group not in saved:  # RUN changes sides
        lender = None if len(saved) == 1 else matchup.group
        saved[matchup.group] = saved_policy(state, run, lender, trust)
    return {group: rebuild_policy(each) for group, each in saved.items()}


def info_means(episodes: list[Episode]) -> dict[str, float]:
    """Return the mean of each logged info, over the episodes that had it."""
    values: dict[str, list[float]] = {}
    for episode in episodes:
        for key, value in episode.infos.items():
            values.setdefault(key, []).append(value)
    return {key: statistics.fmean(each) for key, each in values.items()}


def _standings(rounds: list[MultiAgentEpisode]) -> dict[str, dict[str, Any]]:
    """Return each group's figures. Where no round had a winner, there is no win rate."""
    has_winners = any(each.winner for each in rounds)
    return {
        group: {
            "mean_return": statistics.fmean(each.returns[group] for each in rounds),
            "returns": [each.returns[group] for each in rounds],
            "survivors": statistics.fmean(each.survivors[group] for each in rounds),
            "win_rate": statistics.fmean(e.winner == group for e in rounds)
            if has_winners
            else None,
        }
        for group in (rounds[0].returns if rounds else ())
    }
