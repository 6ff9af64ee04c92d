"""Environments, shared out among worker processes and this one."""

import atexit
import mmap
from itertools import accumulate
from typing import Any, NamedTuple

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec, State
from a2c_ppo_acktr.envs.base import CheckedBatch, even_slices
from a2c_ppo_acktr.envs.calls import Failure, Request
from a2c_ppo_acktr.envs.faults import Heartbeat, Watchdog
from a2c_ppo_acktr.envs.pool.shard import LanePlan, PoolSpec, Shard, ShardPlan, first
from a2c_ppo_acktr.envs.pool.spawning import CannotTravel, pack
from a2c_ppo_acktr.envs.pool.worker import CONTROL_BYTES, Worker
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.habits import Examination
from a2c_ppo_acktr.transport.packet import round_up
from a2c_ppo_acktr.transport.shared import SharedBlock, Signal, no_shared_memory

_WORTH_A_PROCESS = 30e-6  # seconds of stepping per round; less is lost in the hand-over
_FEW_CORES = 4


class WorkerLayout(NamedTuple):
    """Who steps the environments. It never changes a result."""

    workers: int
    learner_steps: bool

    @classmethod
    def exactly(cls, workers: int) -> "WorkerLayout":
        """Workers that the user asked for take every environment, which isolates crashes."""
        return cls(workers, learner_steps=workers == 0)

    @classmethod
    def automatic(cls, slots: int, step_seconds: float, cores: int) -> "WorkerLayout":
        useful = max(1, min(slots, cores, int(slots * step_seconds / _WORTH_A_PROCESS)))
        if useful == 1 or cores <= _FEW_CORES:
            return cls(useful - 1, learner_steps=True)
        busiest = -(-slots // min(useful, cores - 1))
        # The busiest worker sets the pace, so start no more than that pace needs.
        return cls(-(-slots // busiest), learner_steps=False)


def plan_workers(examination: Examination[Any, Any], config: EnvConfig) -> WorkerLayout:
    """Run the examination, which times the environment if the layout is left to us."""
    is_automatic = config.num_workers is None and config.num_processes > 1
    seconds = examination.run(is_automatic, config.num_workers)
    if seconds is None:
        return WorkerLayout.exactly(config.num_workers or 0)
    layout = WorkerLayout.automatic(config.num_processes, seconds, usable_cores())
    try:
        if layout.workers:
            pack(examination.factory, examination.factory.name)
    except CannotTravel as error:
        warn(f"Using no workers. {error}")
        return WorkerLayout.exactly(0)
    return layout


class Pool(CheckedBatch):
    """With no workers it is the in-process mode: the same steppers, over private memory."""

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
        self._name, self._habits = work.factory.name, work.factory.habits
        self._unrepeatable, self._has_warned = self._habits.why_unrepeatable, False
        self._doubts: list[str | None] = []  # about the latest restore
        columns = even_slices(work.count, lanes)
        counts = [lane.stop - lane.start for lane in columns]
        *offsets, size = accumulate(
            map(work.bytes_needed, counts),
            initial=round_up(self.workers * CONTROL_BYTES, mmap.PAGESIZE),
        )
        plans = [
            ShardPlan(work, seed, list(map(LanePlan, offsets, columns, owned)))
            for owned in _share_out(columns, self.workers + layout.learner_steps)
        ]
        self._workers: list[Worker] = []
        self._own: Shard | None = None
        self._watchdog: Watchdog | None = None
        self._healthy = False
        try:
            memory = self._start_workers(plans[: self.workers], size, timeout)
            self._buffers = [
                work.buffers(n, memory, at) for n, at in zip(counts, offsets, strict=True)
            ]
            super().__init__(work.groups, [buffers.packets for buffers in self._buffers])
            if layout.learner_steps:
                heartbeat = Heartbeat()
                self._own = Shard(plans[-1], memory, heartbeat)
                self._own.build()
                self._watchdog = Watchdog(heartbeat, timeout, work.factory.name, work.noun)
            for worker in self._workers:
                worker.send_plan()
            for worker in self._workers:
                worker.wait_until_built()
        except BaseException:
            self._close()
            raise
        self._healthy = True
        self._own_steppers = self._own.steppers if self._own else {}
        self._lane_workers = [
            [w for w, plan in zip(self._workers, plans, strict=False) if plan.lanes[lane].owned]
            for lane in range(lanes)
        ]
        atexit.register(self.close)  # Python would otherwise wait for the workers for ever

    def why_inexact(self) -> str | None:
        return "; ".join(filter(None, [super().why_inexact(), *self._doubts])) or None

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
        for worker in self._lane_workers[lane]:
            worker.order(lane)

    def _finish_step(self, lane: int) -> None:
        if lane in self._own_steppers:
            self._own_steppers[lane].step()
        for worker in self._lane_workers[lane]:
            worker.wait_for_step(lane)

    def _save(self) -> State:
        states = _in_order(self._call_all("save"))
        self.calls.compact(keep=max(len(state["calls_at"]) for state in states))
        return {
            "slots": states,
            "fingerprints": self._habits.fingerprints,
            "unrepeatable": self.why_unrepeatable(),
        }

    def _restore(self, state: State) -> str | None:
        self._doubts = []
        if reason := first(self._call_all("restore", dict(enumerate(state["slots"])), self.calls)):
            return reason
        now, then = self._habits.fingerprints, state.get("fingerprints", {})
        if edited := [name for name in then if now.get(name, then[name]) != then[name]]:
            self._doubts.append(f"{', '.join(edited[:3])} has changed since the run was saved")
        self._doubts.append(first(self._call_all("doubt")))
        self._unrepeatable = self._unrepeatable or state.get("unrepeatable")
        self._doubts.append(self._unrepeatable and f"{self._name} does not repeat")
        return None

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
        for worker in self._workers:
            worker.call(method, *arguments)
        own = [getattr(self._own, method)(*arguments)] if self._own else []
        return [worker.reply() for worker in self._workers] + own

    def _close(self) -> None:
        atexit.unregister(self.close)
        if self._watchdog:
            self._watchdog.close()
        for worker in self._workers:
            worker.begin_close()
        if self._own:
            self._own.close()
        for worker in self._workers:
            worker.finish_close(patient=self._healthy and not any(self._in_flight.values()))


class EnvPool(Pool):
    """Gymnasium environments: one group, with a slot for each."""

    def __init__(self, factory: EnvFactory, spec: GroupSpec, **options: Any) -> None:
        super().__init__(PoolSpec(factory, {MAIN_GROUP: spec}, spec.slots), **options)


def _in_order(shards: list[dict[int, Any]]) -> list[Any]:
    by_slot = {slot: value for shard in shards for slot, value in shard.items()}
    return [by_slot[slot] for slot in sorted(by_slot)]


def _share_out(lanes: list[slice], processes: int) -> list[list[range]]:
    """Give each process consecutive slots in each lane, evenly per lane and over all lanes."""
    shards: list[list[range]] = [[] for _ in range(processes)]
    for lane in lanes:
        start = lane.start
        for process, shard in enumerate(shards):
            count = sum(slot % processes == process for slot in range(lane.start, lane.stop))
            shard.append(range(start, start + count))
            start += count
    return shards
