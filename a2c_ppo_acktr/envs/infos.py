"""Reduces the logged keys of an episode's infos to one float64 each, and reads those back."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from a2c_ppo_acktr.config.sections import split_info_key
from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import GroupSpec, InfoKey, State

ABSENT, NOT_A_NUMBER = math.nan, math.inf  # in place of a key's value
_PATIENCE = 100  # episodes without a key, before it is named


def info_keys(config: EnvConfig) -> tuple[InfoKey, ...]:
    asked = dict(map(split_info_key, config.log_info))
    return tuple(InfoKey(name, how, name in asked) for name, how in config.info_keys.items())


def with_infos(spec: GroupSpec, config: EnvConfig) -> GroupSpec:
    """Return the spec with the keys that ``--log-info`` and ``--step-info`` ask for."""
    step_info = tuple(dict.fromkeys(config.step_info))
    return dataclasses.replace(spec, info_keys=info_keys(config), step_info=step_info)


def step_numbers(info: Any, keys: Sequence[str]) -> list[float]:
    """Return the row of ``Packet.step_info`` for one step's info."""
    return [_look_up(info, key) for key in keys]


def as_number(value: Any) -> float:
    """Convert a number, a flag, or an array or tensor of one of those. None counts as absent."""
    if value is None:
        return ABSENT
    try:
        value = value.item() if hasattr(value, "item") else value
        number = NOT_A_NUMBER if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return NOT_A_NUMBER
    return number if math.isfinite(number) else NOT_A_NUMBER


def recorded_score(info: Any, total: float) -> float:
    """Return ``info["episode"]["r"]``, or else ``total``, the sum of the game's rewards.

    An environment that records its own score may have rescaled the rewards since.
    """
    episode = info.get("episode") if isinstance(info, Mapping) else None
    score = as_number(episode.get("r")) if isinstance(episode, Mapping) else ABSENT
    return score if math.isfinite(score) else total


class InfoTotals:
    """Combines one episode's infos. If ``is_running``, call ``add`` at every step."""

    def __init__(self, keys: Sequence[InfoKey]) -> None:
        self._keys = keys
        self._running = [key for key in keys if key.reduction != "last"]
        self.is_running = bool(self._running)
        self._totals: dict[InfoKey, tuple[float, int]] = {}  # and the steps that had the key

    def add(self, info: Any) -> None:
        for key in self._running:
            if not math.isnan(value := _look_up(info, key.name)):
                total, count = self._totals.get(key, (value, 0))
                if count:
                    total = max(total, value) if key.reduction == "max" else total + value
                self._totals[key] = total, count + 1

    def values(self, last_info: Any) -> list[float]:
        """Return each key's value, for an episode that ended with this info."""
        found = []
        for key in self._keys:
            if key.reduction == "last":
                found.append(_look_up(last_info, key.name))
            else:
                total, count = self._totals.get(key, (ABSENT, 1))
                found.append(total / count if key.reduction == "mean" else total)
        return found

    def clear(self) -> None:
        self._totals.clear()

    def state_dict(self) -> State:
        return {saved_name(key): list(self._totals.get(key, ())) for key in self._running}

    def load_state_dict(self, state: State) -> None:
        """A key that was not logged then keeps what a replay of the episode has added."""
        for key in self._running:
            if saved := state.get(saved_name(key)):
                self._totals[key] = saved[0], saved[1]
            elif saved is not None:
                self._totals.pop(key, None)


def mean_over_agents(rows: Iterable[Sequence[float]]) -> list[float]:
    """Return each key's mean over the agents that have it, from a row for each agent."""
    columns = ([x for x in column if not math.isnan(x)] for column in zip(*rows, strict=True))
    return [sum(column) / len(column) if column else ABSENT for column in columns]


class InfoReader:
    """Turns an episode's row into its ``infos``, and names each key that gives no numbers."""

    def __init__(self, keys: Sequence[InfoKey]) -> None:
        self._keys, self._episodes = keys, 0
        self._unseen = {key.name: key for key in keys if key.asked}
        self._named: set[str] = set()

    def read(self, row: np.ndarray) -> dict[str, float]:
        infos = {}
        for key, value in zip(self._keys, row.tolist(), strict=True):
            if math.isnan(value):
                continue
            self._unseen.pop(key.name, None)
            if math.isfinite(value):
                infos[key.name] = value
            elif key.name not in self._named:
                self._named.add(key.name)
                warn(
                    f"info[{key.name!r}] is not always one finite number, and is not logged for "
                    "the episodes in which it is not. Make it a float or a bool."
                )
        self._episodes += 1
        if self._episodes == _PATIENCE:
            self.close()
        return infos

    def close(self) -> None:
        while self._episodes and self._unseen:
            name, reduction, _ = self._unseen.pop(next(iter(self._unseen)))
            where = "at any step. Check its spelling"
            if ":" in name:
                where = "at its end. After a colon, only sum, mean and max say how to combine it"
            elif reduction == "last":
                where = f"at its end. Check the spelling; for any step, write {name}:sum or :max"
            warn(f"--log-info: no episode so far has had {name!r} in its info {where}.")


def _look_up(info: Any, name: str) -> float:
    is_mapping = type(info) is dict or isinstance(info, Mapping)
    return as_number(info.get(name)) if is_mapping else ABSENT


def saved_name(key: InfoKey) -> str:
    """Return the name under which a checkpoint holds the key's running total."""
    return f"{key.name}:{key.reduction}"
