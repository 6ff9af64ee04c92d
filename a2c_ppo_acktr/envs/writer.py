"""Writes the outcome of a step into a packet, for every library that steps a whole batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.types import InfoKey, State
from a2c_ppo_acktr.envs.infos import ABSENT, NOT_A_NUMBER, as_number, saved_name
from a2c_ppo_acktr.transport.packet import Packet

_Info = Mapping[str, Any]


class BatchWriter:
    """Keeps a packet's rewards, flags, scores and logged infos. A codec writes its observations.

    ``arrays`` is numpy or torch, whichever the packet's fields belong to. With torch, no value is
    ever read, so a step never waits for a device and can be compiled.
    """

    def __init__(self, packet: Packet, arrays: Any = np) -> None:
        self._packet, self._arrays, self._on_host = packet, arrays, arrays is np
        # For a key that is combined over its episode: the total, and the steps that had the key.
        self._totals = {
            key: arrays.stack([arrays.zeros_like(packet.infos[:, column])] * 2)
            for column, key in enumerate(packet.info_keys)
            if key.reduction != "last"
        }
        self._step_info = list(enumerate(packet.layout.step_info_keys))
        # ``is_success`` is logged without being asked for, but only once it has turned up.
        self.has_infos = any(key.asked for key in packet.info_keys)
        packet.infos[...] = ABSENT

    def begin(self) -> None:
        """Start every row's first game. Call this before its observations are written."""
        packet = self._packet
        packet.records[...] = 0
        packet.first[...] = packet.live[...] = True
        packet.infos[...] = ABSENT
        for totals in self._totals.values():
            totals[...] = 0

    def outcome(
        self, reward: Any, terminated: Any, truncated: Any, info: _Info, life_lost: Any = None
    ) -> Any:
        """Record a step from ``[rows]`` arrays, and return a flag for each episode that it ended.

        ``life_lost`` marks the terminations after which the same game goes on.
        """
        packet, where = self._packet, self._arrays.where
        if self.may_have(packet.game_over):
            packet.score[...] = where(packet.game_over, 0, packet.score)
            packet.length[...] = where(packet.game_over, 0, packet.length)
        has_fillers = self._on_host and 0 in packet.live.tobytes()
        if has_fillers:
            reward = where(packet.live, reward, 0.0)
            terminated, truncated = terminated & packet.live, truncated & packet.live
        ended = terminated | truncated
        packet.score += reward
        packet.length += packet.live if has_fillers else 1
        packet.reward[...] = reward
        packet.terminated[...] = terminated
        packet.truncated[...] = ended ^ terminated
        packet.game_over[...] = ended if life_lost is None else truncated | (ended & ~life_lost)
        packet.first[...] = ended | ~packet.live if has_fillers else ended
        for column, name in self._step_info:
            values = self._step_values(info, name, ended)
            packet.step_info[:, column] = ABSENT if values is None else values
        if self._totals or self.may_have(packet.game_over):
            self._log_infos(info, ended, has_fillers)
            self._take_recorded_scores(info)
        if has_fillers:
            packet.live[...] = True
        return ended

    def may_have(self, flags: Any) -> bool:
        """Return whether a flag may be set. Numpy's are looked at, which spares most steps work."""
        return not self._on_host or 1 in flags.tobytes()

    def keep_finals(self) -> None:
        """Keep the packet's present observations as the last of the truncated rows' episodes."""
        packet = self._packet
        if 1 in packet.truncated.tobytes():
            packet.final_records[packet.truncated] = packet.records[packet.truncated]

    def make_fillers(self, rows: np.ndarray) -> None:
        """Mark the rows whose next step the library will spend on a reset, whatever the action."""
        self._packet.first[rows] = self._packet.live[rows] = False
        self._packet.action_mask[rows] = True

    def state_dict(self) -> State:
        """Return the running totals of the infos. The scores are in the packet's records."""
        return {saved_name(key): totals.tolist() for key, totals in self._totals.items()}

    def load_state_dict(self, state: State) -> None:
        """Restore the totals. A key that was not logged then starts in mid-episode."""
        for key, totals in self._totals.items():
            totals[...] = self._arrays.asarray(state.get(saved_name(key), 0), dtype=totals.dtype)

    def _take_recorded_scores(self, info: _Info) -> None:
        """Where a game is over and has an ``info["episode"]["r"]``, make that its score."""
        packet, arrays = self._packet, self._arrays
        for source in (info, info.get("final_info")):
            if not isinstance(source, Mapping):
                continue
            episode = source.get("episode")
            if isinstance(episode, Mapping) and (scores := self._column(episode, "r")) is not None:
                counts = packet.game_over & arrays.isfinite(scores) & source.get("_episode", True)
                packet.score[...] = arrays.where(counts, scores, packet.score)

    def _log_infos(self, info: _Info, ended: Any, has_fillers: bool) -> None:
        """Bring ``packet.infos``, ``[rows, keys]``, up to each episode's values so far."""
        packet = self._packet
        for column, key in enumerate(packet.info_keys):
            values = self._step_values(info, key.name, ended)
            if values is not None:
                self.has_infos = True
                values = self._arrays.where(packet.live, values, ABSENT) if has_fillers else values
            if key in self._totals:
                packet.infos[:, column] = self._accumulate(key, values)
            elif self.has_infos:
                packet.infos[:, column] = ABSENT if values is None else values

    def _accumulate(self, key: InfoKey, values: Any) -> Any:
        """Add a step's values to the key's totals, and return each episode's sum, mean or max."""
        arrays, (total, count) = self._arrays, self._totals[key]
        if values is not None:
            merged = arrays.maximum(total, values) if key.reduction == "max" else total + values
            present = ~arrays.isnan(values)
            total[...] = arrays.where(present, arrays.where(count > 0, merged, values), total)
            count += present
        shown = total / count.clip(min=1) if key.reduction == "mean" else total
        shown = arrays.where(count > 0, shown, ABSENT)
        count *= ~self._packet.game_over
        return shown

    def _step_values(self, info: _Info, name: str, ended: Any) -> Any:
        """Return this step's float64 for each row, or None if no row has the key.

        Where Gymnasium has reset a row already, its last step's info is under ``final_info``.
        """
        values, finals = self._column(info, name), info.get("final_info")
        if finals is None:
            return values
        if not isinstance(finals, Mapping):  # a dictionary for each row, as before Gymnasium 1.0
            finals = {name: [(each or {}).get(name) for each in finals]}
        last = self._column(finals, name)
        if last is None and values is None:
            return None
        return self._arrays.where(ended, *(ABSENT if x is None else x for x in (last, values)))

    def _column(self, info: _Info, name: str) -> Any:
        """Read one entry of an info. Gymnasium says under ``_name`` which rows have it."""
        if (values := info.get(name)) is None:
            return None
        numbers, given = self._as_numbers(values), info.get(f"_{name}")
        return numbers if given is None else self._arrays.where(given, numbers, ABSENT)

    def _as_numbers(self, values: Any) -> Any:
        """Return ``[rows]`` float64, from a value for each row or from one for them all."""
        arrays, like = self._arrays, self._packet.score
        shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
        if hasattr(values, "detach"):  # a torch tensor
            values = values.detach().double().to(like.device)
        elif isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            values = values.astype(float)
        elif shape[:1] == like.shape:
            return arrays.asarray(list(map(as_number, values)), dtype=float, device=like.device)
        else:
            return arrays.full_like(like, as_number(values))
        values = arrays.asarray(values, device=like.device).flatten()
        if len(values) not in (1, len(like)):
            return arrays.full_like(like, NOT_A_NUMBER)
        numbers = arrays.where(arrays.isfinite(values), values, NOT_A_NUMBER)
        return arrays.broadcast_to(numbers, like.shape)
