"""The ``EnvBatch`` of every vector backend: one instance of the library's batch for each lane."""

import atexit
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec, State
from a2c_ppo_acktr.envs.base import EnvBatch, even_slices
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.faults import Guard, Heartbeat, Watchdog, close_env
from a2c_ppo_acktr.envs.infos import with_infos
from a2c_ppo_acktr.envs.instance.snapshot import Restored
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.vector.codecs import ArrayCodec
from a2c_ppo_acktr.envs.writer import BatchWriter
from a2c_ppo_acktr.transport.packet import Packet


class LaneContext(NamedTuple):
    """What a driver is given to work with."""

    slots: range
    seeds: list[int]
    packet: Packet
    codec: ArrayCodec
    writer: BatchWriter
    heartbeat: Heartbeat


class VectorDriver(ABC):
    """Drives one batch of a library, and passes what it returns to the codec and the writer."""

    knows_slot = False  # whether the heartbeat follows each environment, not just the batch

    @abstractmethod
    def reset(self) -> None:
        """Start every slot again from its seed."""

    @abstractmethod
    def send(self) -> None:
        """Start a step, if the library can do so without waiting."""

    @abstractmethod
    def recv(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def save(self) -> State:
        """Return what ``restore`` needs, or under "obstacle" why nothing would do."""
        return {"obstacle": "this backend's library cannot save its environments"}

    def restore(self, state: State) -> Restored:
        """Restore a batch that has just been reset, and has had the run's calls again."""
        raise NotImplementedError

    def answer(self, request: Request) -> list[Any] | None:
        """Return a value for each slot, or None if the environments are out of reach."""
        return None


class VectorBackend(NamedTuple):
    """Environments that have been checked, and the way to open a lane of them."""

    factory: EnvFactory
    spec: GroupSpec
    open_driver: Callable[[LaneContext], VectorDriver]
    why_unrepeatable: str | None = None

    def logging(self, config: EnvConfig) -> "VectorBackend":
        return self._replace(spec=with_infos(self.spec, config))


class VectorBatch(EnvBatch):
    def __init__(self, backend: VectorBackend, seed: int, lanes: int, timeout: float) -> None:
        factory, spec, open_driver, self._why_unrepeatable = backend
        self._slots = [range(cut.start, cut.stop) for cut in even_slices(spec.slots, lanes)]
        super().__init__(spec, [Packet.over(spec, len(slots)) for slots in self._slots])
        self._name, self._heartbeat = factory.name, Heartbeat()
        self._guards = [Guard(self._heartbeat, self._name, slots) for slots in self._slots]
        self._drivers: list[VectorDriver] = []
        self._writers: list[BatchWriter] = []
        self._watchdog: Watchdog | None = None
        try:
            for lane, (slots, packet) in enumerate(zip(self._slots, self.packets, strict=True)):
                seeds = [derive_seed(seed, Stream.ENVIRONMENT, slot) for slot in slots]
                codec, writer = ArrayCodec(factory, spec, packet, slots), BatchWriter(packet)
                self._writers.append(writer)
                context = LaneContext(slots, seeds, packet, codec, writer, self._heartbeat)
                self._drivers.append(self._call(lane, open_driver, context))
        except BaseException:
            self._close()
            raise
        is_exact = self._drivers[0].knows_slot or spec.slots == lanes
        watched = self._name if is_exact else f"{self._name}, or another of its batch"
        self._watchdog = Watchdog(self._heartbeat, timeout, watched)
        atexit.register(self.close)  # Python would otherwise wait for their processes for ever

    def why_unrepeatable(self) -> str | None:
        return self._why_unrepeatable

    def _reset(self) -> None:
        for lane, driver in enumerate(self._drivers):
            self._call(lane, driver.reset)

    def _start_step(self, lane: int) -> None:
        self._call(lane, self._drivers[lane].send)

    def _finish_step(self, lane: int) -> None:
        self._call(lane, self._drivers[lane].recv)

    def _save(self) -> State:
        self.calls.compact(0)
        states = [self._call(lane, driver.save) for lane, driver in enumerate(self._drivers)]
        for state, packet, writer in zip(states, self.packets, self._writers, strict=True):
            if "obstacle" not in state:
                state |= {"records": packet.records.tobytes(), "infos": writer.state_dict()}
        return {"lanes": states}

    def _restore(self, state: State) -> str | None:
        states = state["lanes"]
        if reason := next((each["obstacle"] for each in states if "obstacle" in each), None):
            return reason
        if len(states) != len(self._drivers):
            return f"they were saved in {len(states)} lane(s), and now run in {len(self._drivers)}"
        self._reset()
        self._repeat_logged_calls()
        restored = Restored()
        for lane, saved in enumerate(states):
            restored |= self._call(lane, self._drivers[lane].restore, saved).of(self._name)
            self.packets[lane].records.reshape(-1).data[:] = saved["records"]
            self._writers[lane].load_state_dict(saved["infos"])
        self.doubts = restored.doubts
        return restored.failure

    def _ask(self, request: Request) -> list[Any]:
        values: list[Any] = []
        for lane, driver in enumerate(self._drivers):
            values += self._call(lane, driver.answer, request) or super()._ask(request)
        return values

    def _close(self) -> None:
        atexit.unregister(self.close)
        if self._watchdog:
            self._watchdog.close()
        while self._drivers:
            close_env(self._drivers.pop(), self._name)

    def _call(self, lane: int, method: Callable[..., Any], *arguments: Any) -> Any:
        with self._guards[lane]:
            return method(*arguments)
