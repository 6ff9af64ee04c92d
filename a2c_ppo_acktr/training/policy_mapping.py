"""Who learns and who only plays: the flags about groups, checked against the environment."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.types import GroupSpec

RANDOM, STILL = "random", "still"


class SharedPolicyGroups(NamedTuple):
    """The groups that learn one policy."""

    groups: tuple[str, ...]
    spec: GroupSpec  # with the slots of them all
    past: np.ndarray  # ``[slots]`` flags of those that the opponent pool plays


class PolicyMapping(NamedTuple):
    """Which groups learn which policy, and who plays the other groups."""

    teams: dict[str, SharedPolicyGroups]  # a run's return is that of the very first group
    opponents: dict[str, str]  # for each other group: random, still or a run


def pool_challenger(world: int, learning: Sequence[str]) -> str | None:
    """Return the group that meets the opponent pool in this world, or None in plain self-play.

    Every other world is the pool's, and the groups take those in turn.
    """
    return None if world % 2 else learning[world // 2 % len(learning)]


def map_policies(config: Config, groups: Mapping[str, GroupSpec]) -> PolicyMapping:
    """Decide from the settings who plays each group, or refuse them."""
    given = group_policies(config.group_policy, groups)
    require_groups("--train-groups", config.train_groups, groups)
    if both := given.keys() & config.train_groups:
        raise UsageError(
            f"{', '.join(sorted(both))} is in --train-groups and has a --group-policy. Keep one."
        )
    learning = list(dict.fromkeys(config.train_groups)) or [g for g in groups if g not in given]
    if not learning:
        raise UsageError("Every group has a --group-policy, so none would learn. Drop one.")
    if config.opponent_pool and len(learning) < 2:
        raise UsageError(
            f"--opponent-pool needs two groups that learn, and only {learning[0]} does. Let its "
            "rival learn too, or give --opponent-pool 0."
        )
    shared = [entry.split("+") for entry in config.share_policy]
    if shared == [["all"]]:  # those that can
        spaces = {name: (groups[name].parts, groups[name].actions) for name in learning}
        alike = dict.fromkeys(
            tuple(n for n in learning if spaces[n] == each) for each in spaces.values()
        )
        shared = [list(names) for names in alike if len(names) > 1]
    named = [name for names in shared for name in names]
    require_groups("--share-policy", named, groups)
    if len(set(named)) < len(named) or any(len(names) < 2 for names in shared):
        raise UsageError(
            "--share-policy takes all, or sets such as red+blue that name a group once."
        )
    if idle := [name for name in named if name not in learning]:
        warn(f"--share-policy is only for groups that learn, and {', '.join(idle)} does not.")
    teams = {}
    for name in learning:
        partners = next((names for names in shared if name in names), [name])
        members = tuple(each for each in learning if each in partners)
        past = np.concatenate(
            [_past_slots(config, each, groups[each], learning) for each in members]
        )
        if past.all():
            raise UsageError(
                f"--opponent-pool leaves {name} no world to learn in. Raise --num-processes."
            )
        teams["+".join(members)] = SharedPolicyGroups(members, _joined(members, groups), past)
    return PolicyMapping(
        teams, {name: given.get(name, RANDOM) for name in groups if name not in learning}
    )


def group_policies(entries: Iterable[str], groups: Mapping[str, GroupSpec]) -> dict[str, str]:
    """Read ``GROUP=POLICY`` entries. The last for a group holds."""
    policies = {}
    for entry in entries:
        name, _, policy = entry.partition("=")
        if not policy:
            raise UsageError(
                f"--group-policy takes GROUP=random, GROUP=still or GROUP=RUN, not {entry!r}."
            )
        require_groups("--group-policy", [name], groups)
        if policy == STILL and groups[name].still_action is None:
            raise UsageError(f"No action is known to keep {name} still. Use {name}=random.")
        policies[name] = policy
    return policies


def anchored(entry: str) -> str:
    """Return ``GROUP=RUN`` with the run's absolute path, so that it is found from any folder."""
    name, _, policy = entry.partition("=")
    if policy in ("", RANDOM, STILL):
        return entry
    return f"{name}={Path(policy).expanduser().absolute()}"


def require_groups(flag: str, names: Iterable[str], groups: Iterable[str]) -> None:
    """Refuse a name that is not one of the environment's groups."""
    known = list(groups)
    for name in names:
        if name not in known:
            raise UsageError(
                f"{flag}: there is no group {name!r}.{did_you_mean(name, known)} "
                f"The groups are {', '.join(known)}."
            )


def _past_slots(config: Config, group: str, spec: GroupSpec, learning: list[str]) -> np.ndarray:
    """Return a flag for each slot of the group, which is set if the opponent pool plays it."""
    if not config.opponent_pool:
        return np.zeros(spec.slots, bool)
    worlds = range(config.num_processes)
    is_past = np.array([pool_challenger(world, learning) not in (None, group) for world in worlds])
    return is_past.repeat(spec.slots // len(worlds))


def _joined(members: tuple[str, ...], groups: Mapping[str, GroupSpec]) -> GroupSpec:
    first, *others = (groups[name] for name in members)
    for name, other in zip(members[1:], others, strict=True):
        if (other.parts, other.actions) != (first.parts, first.actions):
            raise UsageError(
                f"--share-policy needs the same spaces, but {members[0]} sees "
                f"{first.observation_space} and acts in {first.action_space}, and {name} sees "
                f"{other.observation_space} and acts in {other.action_space}."
            )
    return dataclasses.replace(first, slots=sum(groups[name].slots for name in members))
