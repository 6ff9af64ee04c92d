"""Lays a schedule out as the queues and tables that ``runtime.ll`` walks through."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from a2c_ppo_acktr.engines.cpu.helpers import MAILBOX_BYTES
from a2c_ppo_acktr.engines.cpu.machine import Machine
from a2c_ppo_acktr.engines.cpu.schedule import Assignment, Schedule
from a2c_ppo_acktr.engines.cpu.statements import Kernel

Word = tuple[int | str, int]  # an offset from a buffer, or from a place with one of these names
NUMBER, WORDS, BLOCK, COUNTERS, MAILBOXES, CALLBACK = [
    "number",
    "words",
    "block",
    "counters",
    "mailboxes",
    "callback",
]
_Entry = tuple[Word, Word]  # a function, and its table
_IDLE, _ASKED, _GO = 0, 1, 3  # states of a mailbox; see runtime.ll
_PATIENCE = 0.05  # the share of a run's time for which it waits for the helpers to answer


class Linker:
    """Its words hold no address until ``resolved`` is told where each buffer lies."""

    def __init__(self, machine: Machine, offsets: Mapping[int, int]) -> None:
        self._machine, self._offsets = machine, offsets
        self.words: list[Word] = []

    def table(self, *words: Word | int) -> Word:
        """Add some words, and return their address."""
        start = len(self.words)
        self.words += [(NUMBER, word) if isinstance(word, int) else word for word in words]
        return WORDS, 8 * start

    def entry(self, function: str, *words: Word | int) -> _Entry:
        return (NUMBER, self._machine.function(function)), self.table(*words)

    def queue(self, entries: Sequence[_Entry]) -> Word:
        return self.table(*itertools.chain(*entries), 0)

    def address(self, buffer: int, offset: int) -> Word:
        if buffer in self._offsets:
            return BLOCK, self._offsets[buffer] + offset
        return buffer, offset

    def calls(self, tasks: Sequence[Assignment]) -> list[_Entry]:
        """Compile the kernels. A call of torch's gets its task's number as its table."""
        works = [task.call.work for task in tasks]
        functions = self._machine.compile(each for each in works if isinstance(each, Kernel))
        return [
            (
                (NUMBER, functions[work]),
                self.table(*(self.address(*ref[:2]) for ref, _ in task.call.refs)),
            )
            if isinstance(work, Kernel)
            else ((CALLBACK, 0), (NUMBER, number))
            for number, (task, work) in enumerate(zip(tasks, works, strict=True))
        ]

    def shared(self, schedule: Schedule, calls: Sequence[_Entry], threads: int) -> _Entry:
        """Return the entry that runs the calls on several threads."""
        own, *theirs = map(self.queue, self._by_thread(schedule.tasks, calls, threads))
        helpers = range(1, threads)

        def set_to(place: Word, value: Word | int) -> _Entry:
            return self.entry("signal", place, value)

        def post(state: int) -> list[_Entry]:
            return [set_to(_mailbox(helper), state) for helper in helpers]

        patience = 4000 + int(_PATIENCE * schedule.cycles)
        ask = post(_ASKED) + [set_to(_counter(thread), 0) for thread in range(threads)]
        for helper, queue in zip(helpers, theirs, strict=True):
            ask += [
                set_to(_mailbox(helper, 1), queue),
                set_to(_mailbox(helper, 2), _counter(helper)),
            ]
        ask += [self.entry("hear", _mailbox(helper), patience) for helper in helpers]
        join = [self.entry("join", _counter(helper)) for helper in helpers]
        join += [self.entry("wait", _counter(helper), 0) for helper in helpers]  # for a failure
        queues = map(self.queue, (calls, ask, post(_GO), post(_IDLE), join))
        return self.entry("share", *queues, own, _counter(0))

    def _by_thread(
        self, tasks: Sequence[Assignment], calls: Sequence[_Entry], threads: int
    ) -> list[list[_Entry]]:
        """Each thread's calls, with a wait wherever one needs what another thread may not have."""
        waits, seen = defaultdict(list), np.full((threads, threads), -1)
        for number, task in enumerate(tasks):
            for other in sorted(task.after, reverse=True):
                thread = tasks[other].thread
                if thread != task.thread and seen[task.thread, thread] < other:
                    seen[task.thread, thread] = other
                    waits[number].append(other)
        awaited = set(itertools.chain(*waits.values()))
        queues: list[list[_Entry]] = [[] for _ in range(threads)]
        for number, task in enumerate(tasks):
            queue = queues[task.thread]
            queue += [self.entry("wait", _counter(tasks[x].thread), x + 1) for x in waits[number]]
            queue.append(calls[number])
            if number in awaited:
                queue.append(self.entry("signal", _counter(task.thread), number + 1))
        return queues

    def resolved(self, bases: Mapping[int | str, int]) -> np.ndarray:
        """Return the words, as addresses."""
        words = np.zeros(len(self.words), np.uint64)
        bases = {**bases, NUMBER: 0, WORDS: words.ctypes.data}
        words[:] = [bases[base] + offset for base, offset in self.words]
        return words


def _counter(thread: int) -> Word:
    return COUNTERS, MAILBOX_BYTES * thread


def _mailbox(thread: int, field: int = 0) -> Word:
    return MAILBOXES, MAILBOX_BYTES * thread + 8 * field
