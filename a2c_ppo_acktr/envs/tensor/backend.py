"""The ``EnvBatch`` of a tensor environment: one lane, whose packet lies on the device."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import EnvError, UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.plugins import load_reference
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.base import CheckedBatch, EnvSource, layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.faults import (
    Guard,
    Heartbeat,
    Watchdog,
    close_env,
    explaining_failure,
    probing,
    refuse_kwargs,
)
from a2c_ppo_acktr.envs.infos import info_keys
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.plain_data import NotPlain, NotRestored
from a2c_ppo_acktr.envs.refusals import refuse_index
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.probe import describe
from a2c_ppo_acktr.envs.tensor.classic import BUILT_IN
from a2c_ppo_acktr.envs.tensor.codecs import action_decoder
from a2c_ppo_acktr.envs.tensor.protocol import TensorEnv
from a2c_ppo_acktr.envs.tensor.robots.lookup import PRIVILEGED, robot_entry_point
from a2c_ppo_acktr.envs.tensor.writer import TensorWriter, unpacked
from a2c_ppo_acktr.transport.device import DevicePacket

_LookUp = Callable[[EnvConfig], tuple[str, Callable[..., TensorEnv]]]  # a name, and its builder
_REQUIRED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


class TensorBatch(CheckedBatch):
    def __init__(
        self,
        env: TensorEnv,
        spec: GroupSpec,
        packet: DevicePacket,
        critic_keys: Sequence[str],
        seed: int,
        timeout: float,
    ) -> None:
        super().__init__(spec, [packet])
        self.env: Any = env
        self._packet = cast(Any, packet)  # its fields are tensors
        self._actions = packet.numpy_view.actions
        self._targets = [[(MAIN_GROUP, self._actions)]]
        self._takes_numpy = packet.numpy_view is not packet
        self._name, self._seed = packet.env_name, derive_seed(seed, Stream.ENVIRONMENT)
        self._writer = TensorWriter(spec, critic_keys, packet)
        self._decode = action_decoder(spec, self._packet.actions.device)
        self.advance: Callable[[], None] = self._advance  # a CUDA graph may stand in
        self.holders = env, self._writer, packet  # of the tensors that a step changes
        heartbeat = Heartbeat()
        self._guard = Guard(heartbeat, self._name, range(spec.slots))
        self._watchdog = Watchdog(heartbeat, timeout, f"{self._name}, or another of its batch")

    def counters(self) -> dict[str, float]:
        if not hasattr(self.env, "counters"):
            return {}
        with self._guard:
            return {key: float(total) for key, total in self.env.counters().items()}

    def _put_actions(self, lane: int, rows: Any, target: Any) -> None:
        """On the CPU, a numpy array does as well as a tensor."""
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
        with self._guard:
            self._writer.begin(self.env.reset(seed=self._seed))

    def _start_step(self, lane: int) -> None:
        """With one lane there is nothing to overlap, so the whole step is left to ``recv``."""

    def _finish_step(self, lane: int) -> None:
        with self._guard:
            self.advance()

    def _advance(self) -> None:
        self._writer.advance(self.env.step(self._decode(self._actions)))

    def _save(self) -> State:
        self.calls.compact(0)
        if not (hasattr(self.env, "state_dict") and hasattr(self.env, "load_state_dict")):
            return {"obstacle": f"{self._name} has no state_dict() and load_state_dict()"}
        with self._guard:
            state = self.env.state_dict()
        try:
            own = {
                "records": self._packet.records.clone(),
                "infos": self._writer.infos.state_dict(),
            }
            return {"env": _plain_copy(state)} | own
        except NotPlain as kind:
            reason = f"the state of {self._name} holds a {kind}, not just tensors and plain data"
            return {"obstacle": reason}

    def _restore(self, state: State) -> str | None:
        if "obstacle" in state:
            return state["obstacle"]
        if self.calls.entries:
            self._reset()  # which may be what makes the attributes
        for request in filter(None, self.calls.requests()):
            with suppress(UsageError, EnvError):  # the caller heard of it the first time
                self._ask(request)
        with self._guard:
            try:
                self.env.load_state_dict(state["env"])
            except NotRestored as reason:
                return f"{self._name} {reason}"
        self._packet.records.copy_(state["records"])
        self._writer.infos.load_state_dict(state.get("infos", {}))
        return None

    def _ask(self, request: Request) -> list[Any]:
        """One object stands for many rows, and its answer is each one's."""
        with self._guard:
            own = getattr(type(self.env), "answer_request", None)
            values = own(self.env, request) if own else [request.answer(layers(self.env))]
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


def make_batched(config: EnvConfig, device: str, look_up: _LookUp) -> EnvSource:
    """The instance that is checked is the first to be opened: simulators are slow to build."""
    if config.wrapper:
        raise UsageError(
            f"--env-backend {config.env_backend} steps one batch of tensors, and a --wrapper takes "
            "one Gymnasium environment. Leave it out, or use --env-backend gymnasium."
        )
    refuse_kwargs(config, ("num_envs", "device"))
    refuse_index(config)
    name, entry_point = look_up(config)

    def build() -> TensorEnv:
        with explaining_failure(config.env_name, config.env_kwargs, config.env_backend):
            return entry_point(num_envs=config.num_processes, device=device)

    def open_batch(seed: int, lanes: int) -> TensorBatch:
        if lanes != 1:
            raise UsageError(f"{name} steps as one batch. Leave out --num-lanes.")
        packet = DevicePacket(spec, torch.device(device), name)
        env = unopened.pop() if close_unopened.detach() else build()
        return TensorBatch(env, spec, packet, config.critic_keys, seed, config.env_timeout)

    unopened = [build()]
    close_unopened = weakref.finalize(open_batch, close_env, unopened[0], name)
    factory = EnvFactory(
        name, entry_point, critic_keys=config.critic_keys, use_masks=config.action_masks
    )
    try:
        spec = _describe(unopened[0], factory, config)
    except BaseException:
        close_unopened()
        raise
    return EnvSource(name, {MAIN_GROUP: spec}, open_batch)


def tensor_entry_point(config: EnvConfig) -> tuple[str, Callable[..., TensorEnv]]:
    name = config.env_name
    if robot := robot_entry_point(name):
        return name, partial(robot, **config.env_kwargs)
    if ":" in name:
        return name, partial(load_reference(name, "--env-name"), **config.env_kwargs)
    for env_id, entry_point in BUILT_IN.items():
        if name in (env_id, env_id.rpartition("-v")[0]):
            return env_id, partial(entry_point, **config.env_kwargs)
    raise UsageError(
        f"--env-name: --env-backend tensor has {', '.join(BUILT_IN)}, but no {name!r}."
        f"{did_you_mean(name, BUILT_IN)} For your own, write module:factory; for a robot "
        "simulator's, mjlab/TASK, maniskill/TASK, brax/TASK or playground/TASK."
    )


def _describe(env: Any, factory: EnvFactory, config: EnvConfig) -> GroupSpec:
    name, slots = factory.name, config.num_processes
    if missing := [attribute for attribute in _REQUIRED if not hasattr(env, attribute)]:
        raise UsageError(f"{name} is not a tensor environment: it has no {', '.join(missing)}.")
    if env.num_envs != slots:
        raise UsageError(f"{name} was asked for num_envs={slots}, but made {env.num_envs}.")
    with probing(name, config.env_timeout, slots):
        has_mask = "action_mask" in unpacked(env.reset(seed=0), "reset")[1]
    spec = describe(factory, env.single_observation_space, env.single_action_space, slots, has_mask)
    for leaf in ObservationCodec(spec.observation_space, factory.critic_keys).leaves:
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            raise UsageError(
                f"The {leaf.name} of {name} is a {type(leaf.space).__name__} space, which a tensor "
                "environment cannot have. Return it one-hot, as a Box."
            )
        if leaf.path == (PRIVILEGED,) and not factory.critic_keys and not config.first_env_index:
            warn(
                f"The actor sees the {leaf.name} of {name}, which a real robot could not. "
                f"To keep it for the critic, add --critic-keys {PRIVILEGED}."
            )
    return dataclasses.replace(spec, info_keys=info_keys(config))
