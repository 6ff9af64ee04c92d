"""The ``EnvBatch`` of a tensor environment: one lane, whose packet lies on the device."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.base import EnvBatch, layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.faults import (
    Guard,
    Heartbeat,
    Watchdog,
    close_env,
)
from a2c_ppo_acktr.envs.tensor.codecs import action_decoder, checker, observation_writer, unpacked
from a2c_ppo_acktr.envs.tensor.protocol import TensorEnv
from a2c_ppo_acktr.envs.user_batch import UserBatch
from a2c_ppo_acktr.envs.writer import BatchWriter
from a2c_ppo_acktr.state.nodes import NotPlain
from a2c_ppo_acktr.state.rebuild import NotRestored
from a2c_ppo_acktr.transport.device import DevicePacket


class TensorBatch(EnvBatch):
    def __init__(
        self,
        env: TensorEnv,
        spec: GroupSpec,
        packet: DevicePacket,
        config: EnvConfig,
        seed: int,
        own: UserBatch | None,
    ) -> None:
        super().__init__(spec, [packet])
        self.env: Any = env
        self._packet = cast(Any, packet)  # its fields are tensors
        self._actions = packet.numpy_view.actions
        self._targets = [[(MAIN_GROUP, self._actions)]]
        self._takes_numpy = packet.numpy_view is not packet
        self._name, self._seed = packet.env_name, derive_seed(seed, Stream.ENVIRONMENT)
        self._fields, device = packet.numpy_view, self._packet.actions.device
        self._writer = BatchWriter(self._fields, np if self._takes_numpy else torch)
        self._decode = action_decoder(spec, device, self._takes_numpy)
        self._observe = observation_writer(spec, self._fields.obs)
        self._observe_final = observation_writer(spec, self._fields.final_obs, "final ")
        like = self._fields.records
        self._reward = checker("the reward", (spec.slots,), torch.float32, like)
        self._terminated = checker("terminated", (spec.slots,), torch.bool, like)
        self._truncated = checker("truncated", (spec.slots,), torch.bool, like)
        self._mask = checker("the action mask", tuple(packet.action_mask.shape), torch.bool, like)
        self.is_graphable = bool(getattr(env, "graphable", False))
        self._own = own
        self._openings: list[Tensor] = []  # the records after the first two resets
        self._why_unrepeatable: str | None = None
        heartbeat = Heartbeat()
        self._guard = Guard(heartbeat, self._name, range(spec.slots))
        self._watchdog = Watchdog(
            heartbeat, config.env_timeout, f"{self._name}, or another of its batch"
        )

    def counters(self) -> dict[str, float]:
        if not hasattr(self.env, "counters"):
            return {}
        with self._guard:
            return {key: float(total) for key, total in self.env.counters().items()}

    def why_unrepeatable(self) -> str | None:
        if (
            not self._why_unrepeatable
            and len(self._openings) == 2
            and not torch.equal(*self._openings)
        ):
            self._why_unrepeatable = (
                f"Two resets of {self._name} with the same seed gave other observations, so this "
                "run may not be repeatable. Let reset(seed=...) start everything again."
            )
            warn(self._why_unrepeatable)
        return self._why_unrepeatable

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._guard:
            return self.with_generators(function, *arguments)

    def with_generators(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function while the global generators are the environment's own."""
        return self._own.call(function, *arguments) if self._own else function(*arguments)

    def advance(self, actions: Tensor) -> DevicePacket:
        """Take a whole step. For a graphable environment this is plain tensor code."""
        self._packet.actions.copy_(actions)
        with self._guard:
            self._advance()
        return cast(DevicePacket, self._packet)

    def _seed_globals(self) -> None:
        if self._own:
            self._own.seed(self._seed)
            self._own.seed_torch(derive_seed(self._seed, Stream.ENVIRONMENT))

    def _put_actions(self, lane: int, rows: Any, target: Any) -> None:
        """Copy actions into the packet. On the CPU, a numpy array does as well as a tensor."""
        if self._takes_numpy and isinstance(rows, np.ndarray):
            super()._put_actions(lane, rows, target)
            return
        target = self._packet.actions
        rows = torch.from_numpy(rows) if isinstance(rows, np.ndarray) else rows
        if not isinstance(rows, Tensor) or rows.dtype != target.dtype:
            found = getattr(rows, "dtype", type(rows).__name__)
            raise TypeError(f"Actions must be a tensor of float32, not {found}.")
        if rows.shape != target.shape or rows.device != target.device:
            raise ValueError(
                f"Lane {lane} takes actions of shape {tuple(target.shape)} on {target.device}, "
                f"not {tuple(rows.shape)} on {rows.device}."
            )
        target.copy_(rows)

    def _reset(self) -> None:
        self._seed_globals()
        self._call(self._begin)
        if self._own and len(self._openings) < 2 and not self.calls.entries:
            self._openings.append(self._packet.records.clone())

    def _finish_step(self, lane: int) -> None:
        self._call(self._advance)

    def _begin(self) -> None:
        observations, info = unpacked(self.env.reset(seed=self._seed), "reset")
        self._writer.begin()
        self._show(observations, info)

    def _advance(self) -> None:
        """Step the environment from the packet's actions, and write the packet. It never waits."""
        packet, writer = self._packet, self._writer
        result = self.env.step(self._decode(self._actions))
        observations, reward, terminated, truncated, info = unpacked(result, "step")
        reward, terminated = self._reward(reward), self._terminated(terminated)
        truncated = self._truncated(truncated)
        packet.is_cut = writer.may_have(truncated)
        if packet.is_cut:
            finals = info.get("final_obs")
            packet.has_finals = finals is not None
            if finals is None:
                self._fields.final_records[...] = self._fields.records
            else:
                self._observe_final(finals)
        self._show(observations, info)
        writer.outcome(reward, terminated, truncated, info)
        packet.has_infos = writer.has_infos

    def _show(self, observations: Any, info: Mapping[str, Any]) -> None:
        self._observe(observations)
        if self.spec.actions.masked:
            mask = info.get("action_mask")
            if mask is None and (mask := self.spec.mask_in(self._packet.obs)) is None:
                raise BadValue("gave an action mask at first, but none now")
            flags = mask.bool() if isinstance(mask, Tensor) else mask
            self._fields.action_mask[...] = self._mask(flags)

    def _save(self) -> State:
        for name in getattr(self.env, "curriculum_attributes", ()):
            # New episodes are given the run's calls again, so these outlast an inexact resume.
            self.calls.record(Request("set", name, (self._ask(Request("get", name))[0],)))
        self.calls.compact(0)
        if not (hasattr(self.env, "state_dict") and hasattr(self.env, "load_state_dict")):
            return {"obstacle": f"{self._name} has no state_dict() and load_state_dict()"}
        state = {"records": self._packet.records.clone(), "infos": self._writer.state_dict()}
        if self._own:
            state["own"] = self._own.state_dict()
        saved = self._call(self.env.state_dict)
        try:
            return state | {"env": _plain_copy(saved)}
        except NotPlain as kind:
            reason = f"the state of {self._name} holds a {kind}, not just tensors and plain data"
            return {"obstacle": reason}

    def _restore(self, state: State) -> str | None:
        if "obstacle" in state:
            return state["obstacle"]
        self._seed_globals()
        if self.calls.entries:
            self._reset()  # which may be what makes the attributes
        self._repeat_logged_calls()
        if reason := self._call(self._load, state["env"]):
            return reason
        if self._own:
            doubts = self._own.load_state_dict(state["own"])
            self.doubts = tuple(f"{self._name} {each}" for each in doubts)
        self._packet.records.copy_(state["records"])
        self._writer.load_state_dict(state["infos"])
        return None

    def _load(self, state: State) -> str | None:
        try:
            self.env.load_state_dict(state)
        except NotRestored as reason:
            return f"{self._name} {reason}"
        return None

    def _ask(self, request: Request) -> list[Any]:
        """Return an answer for each row. The rows of one object all get that object's answer."""
        if hasattr(type(self.env), "answer_request"):
            values = self._call(self.env.answer_request, request)
        else:
            values = [self._call(request.answer, layers(self.env))]
        return [value for value in values for _ in range(self.spec.slots // len(values))]

    def _close(self) -> None:
        self._watchdog.close()
        close_env(self.env, self._name)


def _plain_copy(value: Any) -> Any:
    """Return what a checkpoint can hold, and what later steps cannot change."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {_plain_copy(key): _plain_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain_copy, value))
    if type(value) in (type(None), bool, int, float, str) or (type(value) is bytes and value):
        return value
    raise NotPlain(type(value).__name__)
