"""The environments that one process steps, whether it is a worker or the learner."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.calls import Request, RequestLog
from a2c_ppo_acktr.envs.faults import Heartbeat
from a2c_ppo_acktr.envs.instance.snapshot import Restored
from a2c_ppo_acktr.envs.single.base_stepper import BaseStepper
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.stepper import Stepper
from a2c_ppo_acktr.state.generators import global_states, sources_used_since
from a2c_ppo_acktr.transport.packet import Packet, round_up


class LaneBuffers(NamedTuple):
    """The memory of some consecutive environments."""

    packets: dict[str, Packet]
    episode_stats: np.ndarray  # a row for each environment, for what belongs to none of its slots

    def part(self, start: int, stop: int) -> "LaneBuffers":
        packets = {}
        for name, packet in self.packets.items():
            each = len(packet.actions) // len(self.episode_stats)
            packets[name] = packet.rows(slice(start * each, stop * each))
        return LaneBuffers(packets, self.episode_stats[start:stop])


@dataclass(frozen=True)
class PoolSpec:
    """What a pool runs: ``count`` environments, each with an equal part of every group's slots."""

    factory: EnvFactory
    groups: dict[str, GroupSpec]
    count: int
    stats_width: int = 0
    noun: ClassVar[str] = Stepper.noun

    def stepper(
        self, buffers: LaneBuffers, owned: range, seed: int, heartbeat: Heartbeat, place: str
    ) -> BaseStepper:
        spec, packet = self.groups[MAIN_GROUP], buffers.packets[MAIN_GROUP]
        return Stepper(self.factory, spec, packet, owned, seed, heartbeat, place=place)

    def bytes_needed(self, count: int) -> int:
        packets = (Packet.bytes_needed(*each) for each in self._sizes(count).values())
        return self._stats_bytes(count) + sum(packets)

    def buffers(self, count: int, memory: Any, offset: int = 0) -> LaneBuffers:
        """Lay out ``count`` environments over a buffer."""
        episode_stats = np.ndarray((count, self.stats_width), np.float64, memory, offset)
        offset += self._stats_bytes(count)
        packets = {}
        for name, (spec, slots) in self._sizes(count).items():
            packets[name] = Packet.over(spec, slots, memory, offset)
            offset += Packet.bytes_needed(spec, slots)
        return LaneBuffers(packets, episode_stats)

    def _sizes(self, count: int) -> dict[str, tuple[GroupSpec, int]]:
        return {name: (s, s.slots // self.count * count) for name, s in self.groups.items()}

    def _stats_bytes(self, count: int) -> int:
        return round_up(8 * self.stats_width * count, mmap.PAGESIZE)


class LanePlan(NamedTuple):
    offset: int  # of the lane's buffers in the shared block
    members: slice  # all of the lane's environments
    owned: range  # those that this process steps


@dataclass(frozen=True)
class ShardPlan:
    work: PoolSpec
    seed: int
    lanes: list[LanePlan]


class Shard:
    """A stepper for each lane in which this process has environments."""

    def __init__(self, plan: ShardPlan, memory: Any, heartbeat: Heartbeat, place: str = "") -> None:
        self._name, self._is_alone = plan.work.factory.name, bool(place)  # in a worker
        self._generators: dict[str, Any] = {}
        self.steppers: dict[int, BaseStepper] = {}
        for lane, (offset, members, owned) in enumerate(plan.lanes):
            if owned:
                whole = plan.work.buffers(members.stop - members.start, memory, offset)
                buffers = whole.part(owned.start - members.start, owned.stop - members.start)
                self.steppers[lane] = plan.work.stepper(buffers, owned, plan.seed, heartbeat, place)

    def build(self) -> None:
        for stepper in self.steppers.values():
            stepper.build()

    def reset(self) -> None:
        for stepper in self.steppers.values():
            stepper.reset()
        self._note_generators()

    def save(self) -> dict[int, State]:
        return {
            slot: state
            for stepper in self.steppers.values()
            for slot, state in stepper.save().items()
        }

    def restore(self, states: dict[int, State], calls: RequestLog) -> Restored:
        requests, restored = calls.requests(), Restored()
        for stepper in self.steppers.values():
            restored |= stepper.restore(states, requests)
        self._note_generators()
        return restored

    def ask(self, request: Request) -> dict[int, Any]:
        return {
            slot: answer
            for stepper in self.steppers.values()
            for slot, answer in stepper.ask(request).items()
        }

    def why_unrepeatable(self) -> str | None:
        if self._generators and (used := sources_used_since(self._generators)):
            return (
                f"{self._name} draws from the global generator of {min(used)}, which did not show "
                "in its code or its first steps, so this run cannot be repeated. Draw from "
                "self.np_random."
            )
        return first(each.why_unrepeatable() for each in self.steppers.values())

    def close(self) -> None:
        for stepper in self.steppers.values():
            stepper.close()

    def _note_generators(self) -> None:
        """Note a worker's global generators. In the learner, the user's loop may use them."""
        if self._is_alone and not self._generators:
            self._generators = global_states()


def first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
