"""Who learns and who only plays: the flags about groups, checked against the environment."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.types import GroupSpec

RANDOM, STILL = "random", "still"


class SharedPolicyGroups(NamedTuple):
    """The groups that learn one policy."""

    groups: tuple[str, ...]
    spec: GroupSpec  # with the slots of them all


class PolicyMapping(NamedTuple):
    teams: dict[
        str, SharedPolicyGroups
    ]  # the first group of the first is the one that a run's return is of
    opponents: dict[str, str]  # for each other group: random, still or a run


def map_policies(config: Config, groups: Mapping[str, GroupSpec]) -> PolicyMapping:
    given = group_policies(config.group_policy, groups)
    require_groups("--train-groups", config.train_groups, groups)
    if both := given.keys() & config.train_groups:
        raise UsageError(
            f"{', '.join(sorted(both))} is in --train-groups and has a --group-policy. Keep one."
        )
    learning = list(dict.fromkeys(config.train_groups)) or [g for g in groups if g not in given]
    if not learning:
        raise UsageError("Every group has a --group-policy, so none would learn. Drop one.")
    shared = [entry.split("+") for entry in config.share_policy]
    named = [name for names in shared for name in names]
    require_groups("--share-policy", named, groups)
    if len(set(named)) < len(named) or any(len(names) < 2 for names in shared):
        raise UsageError("--share-policy takes sets such as red+blue, and a group only once.")
    if idle := [name for name in named if name not in learning]:
        warn(f"--share-policy is only for groups that learn, and {', '.join(idle)} does not.")
    teams = {}
    for name in learning:
        partners = next((names for names in shared if name in names), [name])
        members = tuple(each for each in learning if each in partners)
        teams["+".join(members)] = _team(members, groups)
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
    """Make the run in ``GROUP=RUN`` one that can be found from any working folder."""
    name, _, policy = entry.partition("=")
    if policy in ("", RANDOM, STILL):
        return entry
    return f"{name}={Path(policy).expanduser().absolute()}"


def require_groups(flag: str, names: Iterable[str], groups: Iterable[str]) -> None:
    known = list(groups)
    for name in names:
        if name not in known:
            raise UsageError(
                f"{flag}: there is no group {name!r}.{did_you_mean(name, known)} "
                f"The groups are {', '.join(known)}."
            )


def _team(members: tuple[str, ...], groups: Mapping[str, GroupSpec]) -> SharedPolicyGroups:
    first, *others = (groups[name] for name in members)
    for name, other in zip(members[1:], others, strict=True):
        if (other.parts, other.actions) != (first.parts, first.actions):
            raise UsageError(
                f"--share-policy needs the same spaces, but {members[0]} sees "
                f"{first.observation_space} and acts in {first.action_space}, and {name} sees "
                f"{other.observation_space} and acts in {other.action_space}."
            )
    return SharedPolicyGroups(
        members, dataclasses.replace(first, slots=sum(groups[g].slots for g in members))
    )
