"""Wake-up signals between two processes, which spin only while that pays."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

_SPIN_SECONDS = 1e-3
_LONG_YIELD = 5e-4  # seconds; with a core to itself, a yield returns in a microsecond
_WORST_YIELD = 4e-3  # what one may count for, since Ctrl-Z looks like a long one
_BEARABLE_SHARE, _BEARABLE_SECONDS = 0.2, 0.01  # of time lost to yields: for good, and at once
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
# There CPython waits for a semaphore with a time-out by sleeping, a millisecond or more at a time.
_HAS_TIMED_SEMAPHORES = sys.platform != "darwin"


class Crowding:
    """Whether other work wants our cores. Every process of a pool reads and writes it.

    On a crowded core a yield gives away a whole time slice, where a sleeper is woken at once. So
    after a few such yields nobody spins, for a pause that grows each time they come back.
    """

    BYTES = 64

    def __init__(self, memory: Any) -> None:
        # When the pause ends, and how long it is.
        self.cells: Any = memoryview(memory)[: self.BYTES].cast("d")
        self._lost = self._last = 0.0

    def pause(self) -> float:
        """Return the length of the pause that is under way, or 0."""
        return float(self.cells[1]) if monotonic() < self.cells[0] else 0.0

    def note_loss(self, seconds: float, now: float) -> None:
        forgiven = (now - self._last) * _BEARABLE_SHARE
        self._lost, self._last = max(self._lost - forgiven, 0) + min(seconds, _WORST_YIELD), now
        if self._lost > _BEARABLE_SECONDS and now > self.cells[0]:
            is_back = now < self.cells[0] + 2 * _FIRST_PAUSE
            self.cells[1] = min(4 * self.cells[1], _LONGEST_PAUSE) if is_back else _FIRST_PAUSE
            self.cells[0], self._lost = now + self.cells[1], 0.0


class Signal:
    """A counting semaphore between two processes. It also orders their writes to memory."""

    post: Callable[[], None]

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.__setstate__(context.Semaphore(0) if _HAS_TIMED_SEMAPHORES else _PipeSemaphore())

    def __getstate__(self) -> Any:
        return self._named

    def __setstate__(self, semaphore: Any) -> None:
        self._named = semaphore
        self._acquire = semaphore.acquire
        self.post = semaphore.release

    def seal(self) -> None:
        """Call once both processes have it. Dropping the wrapper unlinks its file."""
        self._named = None

    def wait(self, crowding: Crowding | None, timeout: float | None = None) -> bool:
        """Take one post; False on a time-out.

        Given ``crowding``, it first spins for a moment, which saves the cost of being woken.
        """
        acquire = self._acquire
        if acquire(False):
            return True
        if crowding and (now := monotonic()) >= crowding.cells[0]:
            deadline = now + _SPIN_SECONDS
            while now < deadline:
                os.sched_yield()  # another run may be waiting for this core
                before, now = now, monotonic()
                if acquire(False):
                    if now - before > _LONG_YIELD:
                        crowding.note_loss(now - before, now)
                    return True
        return acquire(True, timeout)


class _PipeSemaphore:
    """A byte for each post."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._reader.fileno(), False)

    def release(self) -> None:
        os.write(self._writer.fileno(), b"!")

    def acquire(self, block: bool, timeout: float | None = None) -> bool:
        if block:
            self._reader.poll(timeout)
        try:
            return bool(os.read(self._reader.fileno(), 1))
        except BlockingIOError:
            return False
