"""Chooses, orders and renames the groups of a figure or a table."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from a2c_ppo_acktr.analysis.groups import Group, labels_in_order
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean


class Renaming:
    """Applies ``--rename``, and remembers each name that it sees so as to catch a misspelt one."""

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        self._new: dict[str, str] = {}
        self._seen: dict[str, None] = {}
        for old, new in pairs:
            if self._new.setdefault(old, new) != new:
                raise UsageError(f"--rename gives {old!r} two names. Keep one.")

    def __call__(self, name: str) -> str:
        self._seen[name] = None
        return self._new.get(name, name)

    def require_used(self) -> None:
        for old in self._new:
            if old not in self._seen:
                raise _unknown("--rename", old, list(self._seen))


def select(
    groups: Sequence[Group],
    series: Sequence[str] | None,
    environments: Sequence[str] | None,
    names: Renaming,
) -> list[Group]:
    """Return the groups that are asked for, by their old names or their new ones."""
    labels = _matching("--series", series, labels_in_order(groups), names)
    known = list(dict.fromkeys(group.env_name for group in groups))
    envs = _matching("--environments", environments, known, names)
    chosen = [
        dataclasses.replace(
            group,
            env_name=names(env_name),
            label=names(group.label),
            place=1 + labels.index(group.label) if series else 0,
        )
        for env_name in envs
        for group in groups
        if group.env_name == env_name and group.label in labels
    ]
    if not chosen:
        raise UsageError("None of these --series ran in these --environments. Widen either.")
    for title, count in Counter(group.title for group in chosen).items():
        if count > 1:
            raise UsageError(f"--rename makes two groups into {title}. Give each its own name.")
    return chosen


def _matching(
    flag: str, patterns: Sequence[str] | None, known: list[str], names: Renaming
) -> list[str]:
    spellings = {name: (name, names(name)) for name in known}
    found = []
    for pattern in patterns or ["*"]:
        matches = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL).fullmatch
        exact = [name for name in known if pattern in spellings[name] and patterns]
        if not (hits := exact or [name for name in known if any(map(matches, spellings[name]))]):
            raise _unknown(flag, pattern, known)
        found += hits
    return list(dict.fromkeys(found))


def _unknown(flag: str, name: str, known: list[str]) -> UsageError:
    hint = did_you_mean(name, known) if len(known) > 12 else ""
    hint = hint or f" There are {', '.join(map(repr, known))}."
    return UsageError(f"{flag}: nothing is called {name!r}.{hint}")
