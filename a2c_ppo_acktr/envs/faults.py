"""Notices an environment that has stopped answering."""

import os
import signal
import threading
from typing import Any

from a2c_ppo_acktr.errors import EnvError, tell

POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0


class Cursor:
    """Says which slot a process is stepping. Another process can read it, even after a crash."""

    BYTES = 64  # a cache line of its own

    def __init__(self, memory: Any = None, offset: int = 0) -> None:
        memory = bytearray(self.BYTES) if memory is None else memory
        # The slot plus one, or 0 when idle; then a count of finished rounds.
        self.cells = memoryview(memory)[offset : offset + self.BYTES].cast("q")

    def enter(self, slot: int) -> None:
        self.cells[0] = slot + 1

    def leave(self) -> None:
        self.cells[0] = 0
        self.cells[1] += 1

    @property
    def slot(self) -> int | None:
        return self.cells[0] - 1 if self.cells[0] else None


class StallTimer:
    """Counts polls in which a cursor has not moved. A clock would also count Ctrl-Z."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._position: list[int] = []
        self._polls = 0

    def poll(self) -> float:
        """Call every ``POLL_SECONDS``; returns the seconds without progress."""
        position = self._cursor.cells[:2].tolist()
        self._polls = self._polls + 1 if position == self._position else 0
        self._position = position
        return self._polls * POLL_SECONDS


def timed_out(culprit: str, timeout: float) -> EnvError:
    return EnvError(
        f"{culprit} has not answered for {timeout:g} s. If it is only slow, raise --env-timeout."
    )


class Watchdog:
    """Applies the time-out to environments that run in the main thread of this process."""

    def __init__(
        self, cursor: Cursor, timeout: float, env_name: str, noun: str = "Environment"
    ) -> None:
        self._cursor, self._timeout, self._env_name, self._noun = cursor, timeout, env_name, noun
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._error: EnvError | None = None
        if timeout and threading.current_thread() is threading.main_thread():
            _watching.append(self)
            if len(_watching) == 1:
                _displaced.append(signal.signal(_INTERRUPT, _raise_pending))
            self._thread.start()

    def close(self) -> None:
        if self in _watching:
            self._closed.set()
            self._thread.join()
            _watching.remove(self)
            if not _watching:
                signal.signal(_INTERRUPT, _displaced.pop() or signal.SIG_DFL)

    def _watch(self) -> None:
        timer = StallTimer(self._cursor)
        while not self._closed.wait(POLL_SECONDS):
            stalled, slot = timer.poll(), self._cursor.slot
            if slot is None or stalled < self._timeout:
                continue
            error = timed_out(f"{self._noun} {slot} ({self._env_name})", self._timeout)
            if stalled >= self._timeout + _GRACE_SECONDS:
                # It is stuck in native code, where no exception can reach it.
                tell(f"error: {error}")
                os._exit(1)
            self._error = error
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)


# A real signal, because only that ends a sleep or a blocked read. Programs rarely use this one.
_INTERRUPT = signal.SIGURG
_watching: list[Watchdog] = []
_displaced: list[Any] = []


def _raise_pending(*_: Any) -> None:
    for watchdog in _watching:
        error, watchdog._error = watchdog._error, None
        if error:
            raise error
