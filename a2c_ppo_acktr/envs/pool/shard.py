"""The environments that one process steps, whether it is a worker or the learner."""

import mmap
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.faults import Cursor
from a2c_ppo_acktr.envs.single.factory import EnvRecipe
from a2c_ppo_acktr.envs.single.stepper import BaseStepper, Stepper
from a2c_ppo_acktr.transport.packet import Packet, round_up


class Desk(NamedTuple):
    """The memory of some consecutive environments."""

    packets: dict[str, Packet]
    tallies: np.ndarray  # a row for each environment, for what belongs to none of its slots

    def part(self, start: int, stop: int) -> "Desk":
        packets = {}
        for name, packet in self.packets.items():
            each = len(packet.actions) // len(self.tallies)
            packets[name] = packet.rows(slice(start * each, stop * each))
        return Desk(packets, self.tallies[start:stop])


@dataclass(frozen=True)
class Workload:
    """What a pool runs: ``count`` environments, each with an equal part of every group's slots."""

    recipe: EnvRecipe
    groups: dict[str, GroupSpec]
    count: int
    tally_width: int = 0
    noun: ClassVar[str] = Stepper.noun

    def stepper(
        self, desk: Desk, owned: range, seed: int, cursor: Cursor, place: str
    ) -> BaseStepper:
        spec, packet = self.groups[MAIN_GROUP], desk.packets[MAIN_GROUP]
        return Stepper(self.recipe, spec, packet, owned, seed, cursor, place=place)

    def bytes_needed(self, count: int) -> int:
        packets = (Packet.bytes_needed(*each) for each in self._sizes(count).values())
        return self._tally_bytes(count) + sum(packets)

    def desk(self, count: int, memory: Any, offset: int = 0) -> Desk:
        """Lay out ``count`` environments over a buffer."""
        tallies = np.ndarray((count, self.tally_width), np.float64, memory, offset)
        offset += self._tally_bytes(count)
        packets = {}
        for name, (spec, slots) in self._sizes(count).items():
            packets[name] = Packet.over(spec, slots, memory, offset)
            offset += Packet.bytes_needed(spec, slots)
        return Desk(packets, tallies)

    def _sizes(self, count: int) -> dict[str, tuple[GroupSpec, int]]:
        return {name: (s, s.slots // self.count * count) for name, s in self.groups.items()}

    def _tally_bytes(self, count: int) -> int:
        return round_up(8 * self.tally_width * count, mmap.PAGESIZE)


class LanePlan(NamedTuple):
    offset: int  # of the lane's desk in the shared block
    members: slice  # all of the lane's environments
    owned: range  # those that this process steps


@dataclass(frozen=True)
class SharePlan:
    work: Workload
    seed: int
    lanes: list[LanePlan]


class Share:
    """A stepper for each lane in which this process has environments."""

    def __init__(self, plan: SharePlan, memory: Any, cursor: Cursor, place: str = "") -> None:
        self.steppers: dict[int, BaseStepper] = {}
        for lane, (offset, members, owned) in enumerate(plan.lanes):
            if owned:
                whole = plan.work.desk(members.stop - members.start, memory, offset)
                desk = whole.part(owned.start - members.start, owned.stop - members.start)
                self.steppers[lane] = plan.work.stepper(desk, owned, plan.seed, cursor, place)

    def build(self) -> None:
        for stepper in self.steppers.values():
            stepper.build()

    def reset(self) -> None:
        for stepper in self.steppers.values():
            stepper.reset()

    def save(self) -> dict[int, State]:
        return {
            slot: state
            for stepper in self.steppers.values()
            for slot, state in stepper.save().items()
        }

    def restore(self, states: dict[int, State]) -> str | None:
        return next(filter(None, (each.restore(states) for each in self.steppers.values())), None)

    def close(self) -> None:
        for stepper in self.steppers.values():
            stepper.close()
