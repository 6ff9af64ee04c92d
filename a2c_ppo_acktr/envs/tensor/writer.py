"""Writes a device packet from what a tensor environment returns, and never waits for a value."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.config.sections import SUCCESS
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.infos import NOT_A_NUMBER, as_number
from a2c_ppo_acktr.envs.tensor.codecs import checker, observation_writer
from a2c_ppo_acktr.envs.writer import BatchInfos
from a2c_ppo_acktr.transport.device import DevicePacket, numpy_view

_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
_OUTCOMES = {"the reward": torch.float32, "terminated": torch.bool, "truncated": torch.bool}


def unpacked(result: Any, method: str) -> tuple[Any, ...]:
    names = _RESULTS[method]
    if not isinstance(result, tuple) or len(result) != len(names):
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BadValue(f"must return ({', '.join(names)}) from {method}, not {found}")
    if type(result[-1]) is not dict and not isinstance(result[-1], Mapping):
        raise BadValue(
            f"returned a {type(result[-1]).__name__} as the info of {method}, not a dict"
        )
    return result


class TensorWriter:
    """Its state is ``infos``, and the packet's records, which hold each game's running score.

    It writes through ``numpy_view``, so it uses what numpy and torch have in common. On the CPU
    a look at a flag is free, and spares most steps the work of an episode's end.
    """

    def __init__(self, spec: GroupSpec, critic_keys: Sequence[str], packet: DevicePacket) -> None:
        self._packet = cast(Any, packet)  # its fields are tensors
        self._device, self._slots = self._packet.records.device, spec.slots
        self._fields: Any = packet.numpy_view
        self._on_host = packet.numpy_view is not packet
        self._is_masked = spec.actions.masked
        self._observe = observation_writer(spec, critic_keys, packet.obs)
        self._observe_finals = observation_writer(spec, critic_keys, packet.final_obs, "final ")
        self._reward, self._terminated, self._truncated = (
            checker(name, (spec.slots,), dtype, self._device) for name, dtype in _OUTCOMES.items()
        )
        shape = tuple(packet.action_mask.shape)
        self._flags = checker("the action mask", shape, torch.bool, self._device)
        self.infos = BatchInfos(spec.info_keys, self._fields.infos, np if self._on_host else torch)

    def begin(self, result: Any) -> None:
        observations, info = unpacked(result, "reset")
        self._packet.records.zero_()
        self._packet.first.fill_(True)
        self._packet.live.fill_(True)
        self.infos.clear()
        self._observe(observations)
        if self._is_masked:
            self._mask(info)

    def advance(self, result: Any) -> None:
        fields, packet = self._fields, self._packet
        observations, reward, terminated, truncated, info = unpacked(result, "step")
        reward, terminated = self._reward(reward), self._terminated(terminated)
        truncated = self._truncated(truncated)
        packet.is_cut = not self._on_host or 1 in truncated.tobytes()
        if packet.is_cut:
            finals = info.get("final_obs")
            packet.has_finals = finals is not None
            if finals is None:
                fields.final_records[...] = fields.records
            else:
                self._observe_finals(finals)
        self._observe(observations)
        if self._is_masked:
            self._mask(info)
        ended = terminated | truncated if packet.is_cut else terminated
        self._count(reward)
        fields.reward[...] = reward
        fields.terminated[...] = terminated
        fields.truncated[...] = ended ^ terminated
        fields.game_over[...] = fields.first[...] = ended
        if self.infos.in_use or SUCCESS in info:
            self.infos.add(lambda name: self._info_column(info.get(name)), ended)
            packet.has_infos = self.infos.in_use

    def _count(self, reward: Any) -> None:
        score, length, over = self._fields.score, self._fields.length, self._fields.game_over
        if self._on_host:
            if 1 in over.tobytes():
                score[over] = length[over] = 0
            score += reward
            length += 1
        else:  # new tensors, since torch takes views of different types for overlapping memory
            score[...] = torch.where(over, 0, score) + reward
            length[...] = torch.where(over, 0, length) + 1

    def _info_column(self, value: Any) -> Any:
        """A number for each row, or one for them all."""
        if value is None:
            return None
        if not isinstance(value, Tensor | np.ndarray):
            value = torch.full((), as_number(value), dtype=torch.float64, device=self._device)
        elif math.prod(value.shape) not in (1, self._slots) or _is_text(value):
            value = torch.full((), NOT_A_NUMBER, dtype=torch.float64, device=self._device)
        else:
            value = torch.as_tensor(value).detach().to(self._device, torch.float64).flatten()
            value = value.nan_to_num(NOT_A_NUMBER, NOT_A_NUMBER, NOT_A_NUMBER)
        return numpy_view(value.expand(self._slots))

    def _mask(self, info: Mapping[str, Any]) -> None:
        mask = info.get("action_mask")
        if mask is None:
            raise BadValue("gave an action mask at first, but none now")
        self._fields.action_mask[...] = self._flags(
            mask.bool() if isinstance(mask, Tensor) else mask
        )


def _is_text(value: Tensor | np.ndarray) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"
