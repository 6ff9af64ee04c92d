"""Environments, shared out among worker processes and this one."""

import atexit
import math
import mmap
from functools import reduce
from itertools import accumulate
from typing import Any

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.base import EnvBatch, even_slices
from a2c_ppo_acktr.envs.calls import Failure, Request
from a2c_ppo_acktr.envs.faults import Heartbeat, Watchdog
from a2c_ppo_acktr.envs.instance.snapshot import Restored
from a2c_ppo_acktr.envs.pool.layout import WorkerLayout, share_out
from a2c_ppo_acktr.envs.pool.shard import LanePlan, PoolSpec, Shard, ShardPlan, first
from a2c_ppo_acktr.envs.pool.worker import CONTROL_BYTES, Worker
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.transport.packet import round_up
from a2c_ppo_acktr.transport.shared import SharedBlock, no_shared_memory
from a2c_ppo_acktr.transport.signals import Crowding, Signal

_CHECK_EVERY = 64  # steps
_LASTING_PAUSE = 1.0  # seconds


class Pool(EnvBatch):
    """Steps environments in worker processes. With no workers, it steps them in this one."""

    def __init__(
        self,
        work: PoolSpec,
        *,
        seed: int,
        layout: WorkerLayout,
        lanes: int = 1,
        timeout: float = 0.0,
    ) -> None:
        self.workers = layout.workers
        self._name, self._repeatability = work.factory.name, work.factory.repeatability
        self._unrepeatable, self._has_warned = self._repeatability.why_unrepeatable, False
        columns = even_slices(work.count, lanes)
        counts = [lane.stop - lane.start for lane in columns]
        *offsets, size = accumulate(
            map(work.bytes_needed, counts),
            initial=round_up(Crowding.BYTES + self.workers * CONTROL_BYTES, mmap.PAGESIZE),
        )
        plans = [
            ShardPlan(work, seed, list(map(LanePlan, offsets, columns, owned)))
            for owned in share_out(columns, self.workers + layout.learner_steps)
        ]
        self._workers: list[Worker] = []
        self._own: Shard | None = None
        self._stand_ins: list[Shard] = []  # for the workers, in this process
        self._workers_rest = False
        self._heartbeat = Heartbeat()
        self._watchdog: Watchdog | None = None
        self._healthy = False
        try:
            memory = self._start_workers(plans[: self.workers], size, timeout)
            self._buffers = [
                work.buffers(n, memory, at) for n, at in zip(counts, offsets, strict=True)
            ]
            super().__init__(work.groups, [buffers.packets for buffers in self._buffers])
            if layout.learner_steps:
                self._own = Shard(plans[-1], memory, self._heartbeat)
                self._own.build()
                self._watchdog = Watchdog(self._heartbeat, timeout, work.factory.name, work.noun)
            for worker in self._workers:
                worker.send_plan()
            for worker in self._workers:
                worker.wait_until_built()
        except BaseException:
            self._close()
            raise
        self._healthy = True
        self._own_steppers = self._own.steppers if self._own else {}
        self._plans, self._memory, self._crowding = plans[: self.workers], memory, Crowding(memory)
        may_move = self.workers and layout.learner_steps and self._repeatability.is_stock
        self._until_check = _CHECK_EVERY if may_move else math.inf
        self._assign_lanes()
        atexit.register(self.close)  # Python would otherwise wait for the workers for ever

    def why_unrepeatable(self) -> str | None:
        if not (self._unrepeatable or self._closed):
            self._require_idle("why_unrepeatable")
            self._unrepeatable = first(self._call_all("why_unrepeatable"))
        if self._unrepeatable and not self._has_warned:
            self._has_warned = True
            warn(self._unrepeatable)
        return self._unrepeatable

    def _start_workers(self, plans: list[ShardPlan], size: int, timeout: float) -> mmap.mmap:
        if not plans:
            return mmap.mmap(-1, size)
        spin = len(plans) < usable_cores()
        try:
            signals = [[Signal() for _ in range(1 + len(plan.lanes))] for plan in plans]
            block = SharedBlock(size)
        except OSError as error:  # each signal takes a page there too
            pages = sum(1 + len(plan.lanes) for plan in plans)
            raise no_shared_memory(size + pages * mmap.PAGESIZE, error) from None
        try:
            for index, plan in enumerate(plans):
                self._workers.append(Worker(index, plan, block, signals[index], spin, timeout))
        finally:
            block.seal()
        return block.memory

    def _reset(self) -> None:
        self._call_all("reset")

    def _start_step(self, lane: int) -> None:
        self._until_check -= 1
        if self._until_check < 0 and sum(self._in_flight.values()) == 1:
            self._until_check = _CHECK_EVERY
            if (self._crowding.pause() >= _LASTING_PAUSE) != self._workers_rest:
                self._move()
        for worker in self._lane_workers[lane]:
            worker.order(lane)

    def _finish_step(self, lane: int) -> None:
        for stepper in self._lane_steppers[lane]:
            stepper.step()
        for worker in self._lane_workers[lane]:
            worker.wait_for_step(lane)

    def _local_shards(self) -> list[Shard]:
        return [*filter(None, [self._own]), *(self._stand_ins if self._workers_rest else ())]

    def _assign_lanes(self) -> None:
        lanes, shards = range(len(self.lanes)), self._local_shards()
        busy = [] if self._workers_rest else list(zip(self._workers, self._plans, strict=True))
        self._lane_workers = [[w for w, plan in busy if plan.lanes[n].owned] for n in lanes]
        self._lane_steppers = [[s.steppers[n] for s in shards if n in s.steppers] for n in lanes]

    def _move(self) -> None:
        """Take over the workers' environments, or hand them back.

        On a crowded machine, waking a worker costs more than a simple environment's step. Only
        those whose whole state is plain data move, and only if they arrive as they left.
        """
        states = self._on_workers_share(self._workers_rest, "save")
        slots = {slot: state for shard in states for slot, state in shard.items()}
        if not all(map(_can_move, slots.values())) or self.calls.why_incomplete():
            self._until_check = math.inf
            return
        for plan in self._plans[len(self._stand_ins) :]:
            self._stand_ins.append(Shard(plan, self._memory, self._heartbeat))
            self._stand_ins[-1].build()
        packets = [packet for each in self.lane_packets for packet in each.values()]
        before = [(packet.records.copy(), packet.actions.copy()) for packet in packets]
        is_here = not self._workers_rest
        results = self._on_workers_share(is_here, "restore", slots, self.calls)
        if (
            any(each.failure for each in results)
            or self._on_workers_share(is_here, "save") != states
        ):
            self._until_check = math.inf
        else:
            self._workers_rest = is_here
            self._assign_lanes()
        for packet, (records, actions) in zip(packets, before, strict=True):
            packet.records[...], packet.actions[...] = records, actions  # the replay wrote to them

    def _save(self) -> State:
        states, unrepeatable = _in_order(self._call_all("save")), self.why_unrepeatable()
        # Where the tables hold all the state, they hold all that earlier calls have done.
        is_whole = not unrepeatable and all(each["snapshot"]["is_whole"] for each in states)
        self.calls.compact(max(len(each["calls_at"]) for each in states), only_sets=is_whole)
        return {"slots": states, "unrepeatable": unrepeatable}

    def _restore(self, state: State) -> str | None:
        results = self._call_all("restore", dict(enumerate(state["slots"])), self.calls)
        failure, self.doubts = reduce(Restored.__or__, results)
        self._unrepeatable = self._unrepeatable or state["unrepeatable"]
        if self._unrepeatable:
            self.doubts += (f"{self._name} does not repeat",)
        return failure

    def _check(self, request: Request) -> None:
        request.require_copyable()
        super()._check(request)

    def _ask(self, request: Request) -> list[Any]:
        answers = _in_order(self._call_all("ask", request))
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.error
        return answers

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        workers = [] if self._workers_rest else self._workers
        return _call(workers, self._local_shards(), method, arguments)

    def _on_workers_share(self, is_here: bool, method: str, *arguments: Any) -> list[Any]:
        workers, shards = ([], self._stand_ins) if is_here else (self._workers, [])
        return _call(workers, shards, method, arguments)

    def _close(self) -> None:
        atexit.unregister(self.close)
        if self._watchdog:
            self._watchdog.close()
        for worker in self._workers:
            worker.begin_close()
        for shard in filter(None, (self._own, *self._stand_ins)):
            shard.close()
        for worker in self._workers:
            worker.finish_close(patient=self._healthy and not any(self._in_flight.values()))


class EnvPool(Pool):
    """Gymnasium environments: one group, with a slot for each."""

    def __init__(self, factory: EnvFactory, spec: GroupSpec, **options: Any) -> None:
        super().__init__(PoolSpec(factory, {MAIN_GROUP: spec}, spec.slots), **options)


def _call(workers: list[Worker], shards: list[Shard], method: str, arguments: Any) -> list[Any]:
    for worker in workers:
        worker.call(method, *arguments)
    local = [getattr(shard, method)(*arguments) for shard in shards]
    return [worker.reply() for worker in workers] + local


def _can_move(state: State) -> bool:
    return state["snapshot"]["is_whole"] and state["actions"] is not None


def _in_order(shards: list[dict[int, Any]]) -> list[Any]:
    by_slot = {slot: value for shard in shards for slot, value in shard.items()}
    return [by_slot[slot] for slot in sorted(by_slot)]
