"""The fourth pass: puts the calls in order, and deals them out to threads.

It plays a run through with estimated times. Moving data between cores is slow, so calls that share
much of it stay on one thread.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from a2c_ppo_acktr.engines.cpu.statements import LANES, Call, Hazards, Kernel, Statement
from a2c_ppo_acktr.engines.cpu.tile import Tile

# All times are in cycles.
_HANDOVER = 1000  # for one thread to see that another has finished a call
_PER_BYTE_MOVED = 0.6  # between the caches of two cores
_FEWEST_TO_SHARE = 50_000
_WORTHWHILE = 0.85  # of the time on one thread
_LARGEST_SHARE = 1.1  # of the work, over an even one
_CALL = 20
_CALL_OF_TORCH = 20_000
_SLOW = {"exp": 8, "expm1": 8, "tanh": 14, "log": 14, "log1p": 20, "sin": 25, "cos": 25}
_SLOW |= {"div": 4, "sqrt": 5, "fmod": 200, "take": 4, "put": 8, "add_put": 12, "transpose": 6}


class Assignment(NamedTuple):
    call: Call
    thread: int
    after: list[int]  # the tasks that it has to wait for


class Schedule(NamedTuple):
    tasks: list[Assignment]  # in an order that one thread can follow alone
    cycles: float
    threads: int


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
    each = 0.5 * (arithmetic_cycles(statements) + len(call.refs))
    return _CALL + each * max(points / min(max(shape, default=1), LANES), 2)


def schedule(tiles: Sequence[Tile], threads: int) -> Schedule:
    """Return the fastest of three schedules: on one thread, by clusters, and by stripes of rows."""
    graph = _Graph(tiles)
    best = graph.play([0] * len(tiles), 1)
    if threads > 1 and best.cycles > _FEWEST_TO_SHARE:
        worthwhile = _WORTHWHILE * best.cycles
        stripes = [each.stripe and each.stripe % threads for each in tiles]
        for homes in (graph.clusters(threads), stripes):
            if (shared := graph.play(homes, threads)).cycles < min(worthwhile, best.cycles):
                best = shared
    return best


class _Graph:
    """Which calls must wait for which, and how many bytes they hand to each other."""

    def __init__(self, tiles: Sequence[Tile]) -> None:
        self._tiles, self._cycles = tiles, [cycles(call) for call, *_ in tiles]
        self._before: list[set[int]] = [set() for _ in tiles]
        self._following: list[list[int]] = [[] for _ in tiles]
        self._sources: list[Counter[int]] = [Counter() for _ in tiles]  # bytes, by their writers
        hazards = Hazards()
        # The second round shows what each run leaves for the next, such as the weights.
        for is_first, (number, (call, *_)) in itertools.product((True, False), enumerate(tiles)):
            uses = [(ref, ref.stop(call.shape), writes) for ref, writes in call.refs]
            for ref, stop, writes in uses:
                if is_first:
                    self._before[number].update(x for x, _ in hazards.conflicts(ref, stop, writes))
                for other, size in () if is_first else hazards.conflicts(ref, stop, False):
                    self._sources[number][other] += min(size, call.bytes_at(ref))
            for use in uses:
                hazards.add(*use, (number, call.bytes_at(use[0])))
        for number, others in enumerate(self._before):
            for other in others:
                self._following[other].append(number)

    def clusters(self, threads: int) -> list[int]:
        """Return a thread for each call. Those that exchange the most bytes are joined first.

        An actor and a critic then each keep their weights in one core's cache.
        """
        members = [[number] for number in range(len(self._tiles))]
        weights, most = dict(enumerate(self._cycles)), _LARGEST_SHARE * sum(self._cycles) / threads
        edges = ((-size, a, b) for a, row in enumerate(self._sources) for b, size in row.items())
        for _, a, b in sorted(edges):
            small, large = sorted((members[a], members[b]), key=len)
            if small is not large and weights[small[0]] + weights[large[0]] <= most:
                weights[large[0]] += weights.pop(small[0])
                large += small
                for number in small:
                    members[number] = large
        loads, homes = [0.0] * threads, {}
        for first in sorted(weights, key=weights.__getitem__, reverse=True):
            homes[first] = thread = loads.index(min(loads))
            loads[thread] += weights[first]
        return [homes[each[0]] for each in members]

    def play(self, homes: Sequence[int | None], threads: int) -> Schedule:
        """Play a run through. A call without a home goes wherever it would end first."""
        tiles, missing = self._tiles, list(map(len, self._before))
        ready = sorted(
            (tiles[number].begins, 0.0, number) for number, n in enumerate(missing) if not n
        )
        clocks, tasks, fetched = [0.0] * threads, list[Assignment](), set[tuple[int, int]]()
        places, ends = dict[int, int](), dict[int, float]()

        placed = {number: home for number, home in enumerate(homes) if home is not None}

        def end_on(thread: int, number: int) -> float:
            arrivals = (ends[x] + _HANDOVER * (placed[x] != thread) for x in self._before[number])
            moved = sum(
                size
                for other, size in self._sources[number].items()
                if placed.get(other, thread) != thread and (other, thread) not in fetched
            )
            return (
                max(clocks[thread], *arrivals, 0) + _PER_BYTE_MOVED * moved + self._cycles[number]
            )

        while ready:
            number = heapq.heappop(ready)[2]
            call = tiles[number].call
            choices = [placed[number]] if number in placed else range(threads)
            if not isinstance(call.work, Kernel):  # Python runs on the caller's thread
                choices = [0]
            ends[number], thread = min((end_on(each, number), each) for each in choices)
            clocks[thread], placed[number], places[number] = ends[number], thread, len(tasks)
            fetched.update((other, thread) for other in self._sources[number])
            tasks.append(
                Assignment(call, thread, [places[other] for other in self._before[number]])
            )
            for other in self._following[number]:
                missing[other] -= 1
                if not missing[other]:
                    start = max(ends[each] for each in self._before[other]) if threads > 1 else 0.0
                    heapq.heappush(ready, (tiles[other].begins, start, other))
        return Schedule(tasks, max(clocks), threads)
