"""Checks the numpy arrays of a vector library, and converts them to and from a packet."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.types import GroupSpec, Leaf
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.casts import BadValue, as_numbers
from a2c_ppo_acktr.envs.faults import LARGEST_REWARD, env_error
from a2c_ppo_acktr.envs.observations import ObservationCodec, find_non_finite
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.spaces import assemble, leaves, pick
from a2c_ppo_acktr.transport.packet import Packet

Rows = np.ndarray | slice  # row numbers, or ALL
ALL = slice(None)


class ArrayCodec:
    """Decodes a packet's actions, and writes its observations and masks.

    Well-formed arrays are written whole. Anything else goes row by row, which names the culprit.
    """

    def __init__(self, factory: EnvFactory, spec: GroupSpec, packet: Packet, slots: range) -> None:
        self._name, self._packet, self._slots = factory.name, packet, slots
        self._spec, self._space = spec, spec.observation_space
        self._rows = np.arange(len(slots))
        codec = ObservationCodec(self._space, spec.reading)
        self._leaves = codec.leaf_writers(packet.obs)
        self._write_row = codec.writer(packet.obs)
        self._write_final_row = codec.writer(packet.final_obs)
        self._actions = ActionCodec(spec.action_space, spec.actions.masked)

    def actions(self) -> Any:
        """Return the packet's actions as a batch of the action space."""
        return self._actions.decode_batch(self._packet.actions)

    def outcome(self, reward: Any, terminated: Any, truncated: Any) -> tuple[Any, Any, Any]:
        """Return a step's rewards and flags as checked ``[rows]`` arrays."""
        reward = self._column(reward, np.float64, "rewards")
        if not (usable := np.abs(reward) <= LARGEST_REWARD).all():
            for row in np.flatnonzero(~usable & self._packet.live).tolist():  # fillers are ignored
                with self._guarded(row):
                    raise BadValue(f"returned a NaN or infinite reward: {reward[row]}")
        terminated = self._column(terminated, np.bool_, "terminations")
        return reward, terminated, self._column(truncated, np.bool_, "truncations")

    def observe(self, batch: Any, rows: Rows = ALL, compact: bool = False) -> None:
        """Write these rows. The batch has an entry for every row or, if compact, for just these."""
        count = len(self._rows[rows] if compact else self._rows)
        picked = ALL if compact else rows
        for leaf, write in self._leaves:
            values = _leaf_batch(batch, leaf, count)
            try:
                write(rows, values[picked])
            except (BadValue, TypeError):  # the second if they are a list
                for row, index in zip(self._rows[rows], np.arange(count)[picked], strict=True):
                    with self._guarded(row):
                        self._write_row(int(row), self.unbatch(batch, index))
                break
        self._check_finite(self._packet.obs)

    def observe_final(self, row: int, observation: Any) -> None:
        with self._guarded(row):
            self._write_final_row(row, observation)
        self._check_finite(self._packet.final_obs)

    def mask(self, masks: Any, rows: Rows = ALL) -> None:
        """Write these rows, from one mask for every row, or else from their observations."""
        target = self._packet.action_mask
        if masks is None and (masks := self._spec.mask_in(self._packet.obs)) is None:
            masks = [None] * len(target)
        if isinstance(masks, np.ndarray) and masks.shape == target.shape and masks.dtype != object:
            flags = masks[rows].astype(bool)
            if np.logical_or.reduceat(flags, self._actions.first_options, axis=1).all():
                target[rows] = flags
                return
        if len(masks) != len(target):
            raise BadValue(f"gave {len(masks)} action masks for {len(target)} environments")
        for row in self._rows[rows]:
            with self._guarded(row):
                target[row] = self._actions.flat_mask(masks[row])

    def unbatch(self, batch: Any, index: int) -> Any:
        """Return one environment's observation out of a batch."""
        values = (
            pick(batch, path)[index] if any(path == leaf.path for leaf, _ in self._leaves) else None
            for path, _ in leaves(self._space)
        )
        return assemble(self._space, values)

    def _column(self, values: Any, dtype: type, what: str) -> np.ndarray:
        try:
            column: np.ndarray = np.asarray(as_numbers(values, what), dtype)
        except BadValue:
            raise BadValue(f"returned {what} that are not numbers: {values!r:.80}") from None
        if column.shape != self._rows.shape:
            raise BadValue(f"returned {what} with shape {column.shape}, not {self._rows.shape}")
        return column

    def _check_finite(self, arrays: dict[str, np.ndarray]) -> None:
        if found := find_non_finite(arrays):
            with self._guarded(found[0]):
                raise BadValue(found[1])

    @contextmanager
    def _guarded(self, row: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise env_error(error, self._name, self._slots[row]) from None


def _leaf_batch(batch: Any, leaf: Leaf, count: int) -> Any:
    try:
        values = pick(batch, leaf.path)
        found = len(values)
    except (KeyError, IndexError, TypeError):
        raise BadValue(f"returned no batch of {leaf.name}, which the space declares") from None
    if found != count:
        raise BadValue(f"returned a batch of {found} as {leaf.name}, not of {count}")
    return values
