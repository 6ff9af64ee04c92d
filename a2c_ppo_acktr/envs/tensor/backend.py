"""The ``EnvBatch`` of a tensor environment: one lane, whose packet lies on the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.batched.codecs import action_decoder
from a2c_ppo_acktr.batched.protocol import TensorEnv
from a2c_ppo_acktr.batched.writer import TensorWriter
from a2c_ppo_acktr.contracts import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.batch import CheckedBatch
from a2c_ppo_acktr.envs.native.batch import blame_batch
from a2c_ppo_acktr.envs.plain_data import NotPlain, NotRestored
from a2c_ppo_acktr.envs.stepper import close_env
from a2c_ppo_acktr.envs.watchdog import Cursor, Watchdog
from a2c_ppo_acktr.errors import RunError
from a2c_ppo_acktr.seeding import Stream, derive_seed
from a2c_ppo_acktr.transport.device_packet import DevicePacket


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
        self._targets = [[(MAIN_GROUP, packet.quickest.actions)]]
        self._takes_numpy = packet.quickest is not packet
        self._name, self._seed = packet.env_name, derive_seed(seed, Stream.ENVIRONMENT)
        self._writer = TensorWriter(spec, critic_keys, packet)
        self._decode = action_decoder(spec, self._packet.actions.device)
        self._cursor = Cursor()
        self._watchdog = Watchdog(self._cursor, timeout, f"{self._name}, or another of its batch")

    def send(self, lane: int, actions: Mapping[str, Any]) -> None:
        """On the CPU, a numpy array does as well as a tensor."""
        if self._takes_numpy and isinstance(actions.get(MAIN_GROUP), np.ndarray):
            super().send(lane, actions)
            return
        if self._is_in_flight(lane):
            raise RuntimeError(f"Lane {lane} is already stepping. Call recv before sending again.")
        rows, target = actions.get(MAIN_GROUP), self._packet.actions
        if rows is None or len(actions) != 1:
            raise ValueError(f"Expected actions for the group {MAIN_GROUP!r}, not {list(actions)}.")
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
        self._in_flight[lane] = True

    def counters(self) -> dict[str, float]:
        if not hasattr(self.env, "counters"):
            return {}
        return self._call(lambda: {key: float(x) for key, x in self.env.counters().items()})

    def _reset(self) -> None:
        self._call(lambda: self._writer.begin(self.env.reset(seed=self._seed)))

    def _start_step(self, lane: int) -> None:
        """With one lane there is nothing to overlap, so the whole step is left to ``recv``."""

    def _finish_step(self, lane: int) -> None:
        self._call(lambda: self._writer.advance(self.env.step(self._decode(self._packet.actions))))

    def _save(self) -> State:
        if not (hasattr(self.env, "state_dict") and hasattr(self.env, "load_state_dict")):
            return {"obstacle": f"{self._name} has no state_dict() and load_state_dict()"}
        state = self._call(self.env.state_dict)
        try:
            return {"env": _plain_copy(state), "records": self._packet.records.clone()}
        except NotPlain as kind:
            obstacle = f"the state of {self._name} holds a {kind}, not just tensors and plain data"
            return {"obstacle": obstacle}

    def _restore(self, state: State) -> str | None:
        def load() -> str | None:
            try:
                self.env.load_state_dict(state["env"])
            except NotRestored as reason:
                return f"{self._name} {reason}"
            self._packet.records.copy_(state["records"])
            return None

        return state.get("obstacle") or self._call(load)

    def _close(self) -> None:
        self._watchdog.close()
        close_env(self.env, self._name)

    def _call(self, work: Callable[[], Any]) -> Any:
        self._cursor.enter(0)
        try:
            return work()
        except RunError:
            raise
        except Exception as error:
            raise blame_batch(error, self._name, range(self.spec.slots)) from None
        finally:
            self._cursor.leave()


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
