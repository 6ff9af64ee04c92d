"""Writes a device packet from what a tensor environment returns, and never waits for a value."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.tensor.codecs import checked, observation_writer
from a2c_ppo_acktr.transport.device import DevicePacket

_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def unpacked(result: Any, method: str) -> tuple[Any, ...]:
    names = _RESULTS[method]
    if not isinstance(result, tuple) or len(result) != len(names):
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BadValue(f"must return ({', '.join(names)}) from {method}, not {found}")
    if not isinstance(result[-1], Mapping):
        raise BadValue(
            f"returned a {type(result[-1]).__name__} as the info of {method}, not a dict"
        )
    return result


class TensorWriter:
    """Keeps no state but the packet's records, which hold each game's running score.

    It writes through ``numpy_view``, so it uses only what numpy and torch have in common.
    """

    def __init__(self, spec: GroupSpec, critic_keys: Sequence[str], packet: DevicePacket) -> None:
        self._packet = cast(Any, packet)  # its fields are tensors
        self._device, self._column = self._packet.records.device, (spec.slots,)
        self._fields: Any = packet.numpy_view
        self._where: Any = torch.where if packet.numpy_view is packet else np.where
        self._is_masked = spec.actions.masked
        self._observe = observation_writer(spec, critic_keys, packet.obs)
        self._observe_finals = observation_writer(spec, critic_keys, packet.final_obs, "final ")

    def begin(self, result: Any) -> None:
        observations, info = unpacked(result, "reset")
        self._packet.records.zero_()
        self._packet.first.fill_(True)
        self._packet.live.fill_(True)
        self._observe(observations)
        self._mask(info)

    def advance(self, result: Any) -> None:
        fields, device, column = self._fields, self._device, self._column
        observations, reward, terminated, truncated, info = unpacked(result, "step")
        reward = checked(reward, "the reward", column, torch.float32, device)
        terminated = checked(terminated, "terminated", column, torch.bool, device)
        truncated = checked(truncated, "truncated", column, torch.bool, device)
        finals = info.get("final_obs")
        self._packet.has_finals = finals is not None
        if finals is None:
            fields.final_records[...] = fields.records
        self._observe(observations)
        if finals is not None:
            self._observe_finals(finals)
        self._mask(info)
        ended = terminated | truncated
        # New arrays, since torch takes views of different types for overlapping memory.
        fields.score[...] = self._where(fields.game_over, 0, fields.score) + reward
        fields.length[...] = self._where(fields.game_over, 0, fields.length) + 1
        fields.reward[...] = reward
        fields.terminated[...] = terminated
        fields.truncated[...] = ended ^ terminated
        fields.game_over[...] = fields.first[...] = ended

    def _mask(self, info: Mapping[str, Any]) -> None:
        if not self._is_masked:
            return
        mask = info.get("action_mask")
        if mask is None:
            raise BadValue("gave an action mask at first, but none now")
        target, flags = self._fields.action_mask, mask.bool() if isinstance(mask, Tensor) else mask
        shape = tuple(target.shape)
        target[...] = checked(flags, "the action mask", shape, torch.bool, self._device)
