"""``InfoTotals`` for a whole batch. It never looks at a value, so it never waits for a device."""

from collections.abc import Callable, Sequence
from typing import Any

from a2c_ppo_acktr.core.types import InfoKey, State
from a2c_ppo_acktr.envs.infos import ABSENT


class BatchInfos:
    """Keeps ``out``, ``[rows, keys]``, at each episode's values so far.

    ``arrays`` is numpy or torch, whichever ``out`` belongs to.
    """

    def __init__(self, keys: Sequence[InfoKey], out: Any, arrays: Any) -> None:
        self._keys, self._out, self._arrays = keys, out, arrays
        self._running = {  # a total, and a count of the steps that had the key
            key: arrays.stack([arrays.zeros_like(out[:, column])] * 2)
            for column, key in enumerate(keys)
            if key.reduction != "last"
        }
        self.is_running = bool(self._running)  # if not, only an episode's last step matters
        self.in_use = any(key.asked for key in keys)
        self.clear()

    def add(self, look_up: Callable[[str], Any], game_over: Any) -> None:
        """``look_up`` gives a float64 for each row, or None if no row has the key."""
        where = self._arrays.where
        for column, key in enumerate(self._keys):
            values = look_up(key.name)
            if values is not None:
                self.in_use = True
            elif not self.in_use:
                continue
            if key.reduction == "last":
                self._out[:, column] = ABSENT if values is None else values
                continue
            total, count = self._running[key]
            if values is not None:
                merge = self._arrays.maximum if key.reduction == "max" else self._arrays.add
                present = ~self._arrays.isnan(values)
                total[...] = where(present, where(count > 0, merge(total, values), values), total)
                count += present
            shown = total / count.clip(min=1) if key.reduction == "mean" else total
            self._out[:, column] = where(count > 0, shown, ABSENT)
            count *= ~game_over

    def clear(self) -> None:
        self._out[...] = ABSENT
        for totals in self._running.values():
            totals[...] = 0

    def state_dict(self) -> State:
        return {_label(key): totals.tolist() for key, totals in self._running.items()}

    def load_state_dict(self, state: State) -> None:
        """A key that was not logged then starts in the middle of its episodes."""
        for key, totals in self._running.items():
            totals[...] = self._arrays.asarray(state.get(_label(key), 0), dtype=totals.dtype)


def _label(key: InfoKey) -> str:
    return f"{key.name}:{key.reduction}"
