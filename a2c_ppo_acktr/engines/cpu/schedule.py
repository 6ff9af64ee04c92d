"""The fourth pass: puts the calls in order, and deals them out to threads.

It plays the run through with estimated times, and gives each call to the thread that would finish
it first. Moving data between cores takes time too, so a chain of calls stays on one thread.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from a2c_ppo_acktr.engines.cpu.statements import LANES, Call, Hazards, Kernel, Statement
from a2c_ppo_acktr.engines.cpu.tile import Tile

# All times are in cycles.
_HANDOVER = 500  # for one thread to see that another has finished a call
_PER_BYTE_MOVED = 0.12  # between the caches of two cores
_CALL = 20
_CALL_OF_TORCH = 20_000
_SLOW = {"exp": 8, "expm1": 8, "tanh": 14, "log": 14, "log1p": 20, "sin": 25, "cos": 25}
_SLOW |= {"div": 4, "sqrt": 5, "fmod": 200, "take": 4, "put": 8, "add_put": 12, "transpose": 6}


class Task(NamedTuple):
    call: Call
    thread: int
    after: list[int]  # the tasks that it has to wait for


class Schedule(NamedTuple):
    tasks: list[Task]  # in an order that one thread can follow alone
    cycles: float


def arithmetic_cycles(statements: Sequence[Statement]) -> float:
    """Estimate how long the statements take for one vector."""
    return sum(_SLOW.get(statement.op, 0.5) for statement in statements)


def cycles(call: Call) -> float:
    """Estimate how long a call takes."""
    if not isinstance(call.work, Kernel):
        return _CALL_OF_TORCH
    shape, statements = call.work
    points = math.prod(shape)
    if statements[0].op.endswith("product"):
        return _CALL + points / min(shape[-1] if shape else 1, LANES) / 1.7
    each = arithmetic_cycles(statements) + len(call.refs)
    return _CALL + each * max(points / min(max(shape, default=1), LANES), 2)


def schedule(tiles: Sequence[Tile], threads: int) -> Schedule:
    hazards, before = Hazards(), []
    for number, (_, call) in enumerate(tiles):
        uses = [(ref, ref.stop(call.shape), writes) for ref, writes in call.refs]
        before.append({other for use in uses for other in hazards.conflicts(*use)})
        for use in uses:
            hazards.add(*use, number)
    homes: dict[tuple[int, int], int] = {}
    if threads > 1:  # a first pass shows in which core's cache each call leaves the weights
        _play(tiles, before, threads, homes)
    return _play(tiles, before, threads, homes)


def _play(
    tiles: Sequence[Tile], before: list[set[int]], threads: int, homes: dict[tuple[int, int], int]
) -> Schedule:
    """``homes`` has the thread that last wrote to each place."""
    following: list[list[int]] = [[] for _ in tiles]
    for number, others in enumerate(before):
        for other in others:
            following[other].append(number)
    missing = list(map(len, before))
    ready = [(tiles[number][0], 0.0, number) for number, count in enumerate(missing) if not count]
    heapq.heapify(ready)
    clocks, tasks = [0.0] * threads, list[Task]()
    done: dict[int, tuple[int, float]] = {}  # each call's place among the tasks, and its end
    while ready:
        number = heapq.heappop(ready)[2]
        call, awaited = tiles[number][1], [done[other] for other in before[number]]
        ends = []
        for thread in range(threads if isinstance(call.work, Kernel) else 1):
            arrivals = (end + _HANDOVER * (tasks[at].thread != thread) for at, end in awaited)
            moved = (ref for ref, _ in call.refs if homes.get(ref[:2], thread) != thread)
            moving = _PER_BYTE_MOVED * sum(map(call.bytes_at, moved))
            ends.append(max(clocks[thread], *arrivals, 0) + moving)
        thread = ends.index(min(ends))
        clocks[thread] = ends[thread] + cycles(call)
        homes.update((ref[:2], thread) for ref, writes in call.refs if writes)
        done[number] = len(tasks), clocks[thread]
        tasks.append(Task(call, thread, [at for at, _ in awaited]))
        for other in following[number]:
            missing[other] -= 1
            if not missing[other]:
                start = max(done[each][1] for each in before[other]) if threads > 1 else 0.0
                heapq.heappush(ready, (tiles[other][0], start, other))
    return Schedule(tasks, max(clocks))
