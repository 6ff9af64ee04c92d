"""Writes a packet from the batched arrays that a vector library returns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.casts import BadValue, as_numbers
from a2c_ppo_acktr.envs.faults import LARGEST_REWARD, env_error
from a2c_ppo_acktr.envs.infos import ABSENT
from a2c_ppo_acktr.envs.observations import Leaf, ObservationCodec, find_non_finite
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.spaces import assemble, leaves, pick
from a2c_ppo_acktr.envs.vector.infos import info_column
from a2c_ppo_acktr.envs.writer import BatchInfos
from a2c_ppo_acktr.transport.packet import Packet

Rows = np.ndarray | slice  # row numbers, or ALL
ALL = slice(None)


class BatchWriter:
    """Its state is ``infos``, and the packet's records, which hold each game's running score.

    Well-formed arrays are written whole. Anything else goes row by row, which names the culprit.
    """

    def __init__(self, factory: EnvFactory, spec: GroupSpec, packet: Packet, slots: range) -> None:
        self._name, self._packet, self._slots = factory.name, packet, slots
        self._space = spec.observation_space
        self._rows = np.arange(len(slots))
        codec = ObservationCodec(self._space, factory.critic_keys)
        self._leaves = codec.leaf_writers(packet.obs)
        self._write_row = codec.writer(packet.obs)
        self._write_final_row = codec.writer(packet.final_obs)
        self._actions = ActionCodec(spec.action_space, spec.actions.masked)
        self.infos = BatchInfos(spec.info_keys, packet.infos, np)

    def actions(self) -> Any:
        return self._actions.decode_batch(self._packet.actions)

    def begin(self, observations: Any) -> None:
        """Start every row's first game."""
        self._packet.records[...] = 0
        self.infos.clear()
        self._packet.first[...] = self._packet.live[...] = True
        self.observe(observations)

    def outcome(
        self,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
        life_lost: np.ndarray | None = None,
    ) -> np.ndarray:
        """Record a step, and return the rows whose episode it ended.

        ``life_lost`` marks the terminations after which the same game goes on.
        """
        packet = self._packet
        reward = self._column(reward, np.float64, "rewards")
        terminated = self._column(terminated, np.bool_, "terminations")
        truncated = self._column(truncated, np.bool_, "truncations")
        if 1 in packet.game_over.tobytes():
            packet.score[packet.game_over] = packet.length[packet.game_over] = 0
        fillers = ~packet.live if 0 in packet.live.tobytes() else None
        if fillers is not None:
            reward = np.where(fillers, 0.0, reward)
            terminated, truncated = terminated & ~fillers, truncated & ~fillers
        if not (usable := np.abs(reward) <= LARGEST_REWARD).all():
            with self._guarded(row := int(usable.argmin())):
                raise BadValue(f"returned a NaN or infinite reward: {reward[row]}")
        ended = terminated | truncated
        packet.score += reward
        packet.length += packet.live
        packet.reward[...] = reward
        packet.terminated[...] = terminated
        packet.truncated[...] = ended ^ terminated
        packet.game_over[...] = ended if life_lost is None else truncated | (ended & ~life_lost)
        packet.first[...] = ended
        if self.infos.is_running or 1 in packet.game_over.tobytes():

            def look_up(name: str) -> np.ndarray | None:
                values = info_column(info, ended, name)
                return None if values is None else np.where(packet.live, values, ABSENT)

            self.infos.add(look_up, packet.game_over)
        if fillers is not None:
            packet.first |= fillers
            packet.live[...] = True
        return ended.nonzero()[0]

    def make_fillers(self, rows: np.ndarray) -> None:
        """The library will spend these rows' next step on a reset, whatever the action."""
        self._packet.first[rows] = self._packet.live[rows] = False
        self._packet.action_mask[rows] = True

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

    def keep_finals(self) -> None:
        """The observations just written are the last of the truncated rows' episodes."""
        packet = self._packet
        if 1 in packet.truncated.tobytes():
            packet.final_records[packet.truncated] = packet.records[packet.truncated]

    def observe_final(self, row: int, observation: Any) -> None:
        with self._guarded(row):
            self._write_final_row(row, observation)
        self._check_finite(self._packet.final_obs)

    def mask(self, masks: Any, rows: Rows = ALL) -> None:
        """Write these rows, from one mask for every row."""
        target = self._packet.action_mask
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
