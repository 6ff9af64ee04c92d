"""Lets the groups of agents work side by side, until one needs the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _SharedLock:
    """A lock that many threads may hold together, or one thread alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()  # threads
        self._holder: int | None = None  # the thread that holds it alone

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Hold the lock together with the other groups."""
        with self._changed:
            self._changed.wait_for(lambda: not self._holder)
            self._working.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(threading.get_ident())
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the lock alone, once every other group is done or is waiting here too."""
        if self._holder == threading.get_ident():
            yield
            return
        with self._changed:
            own = self._working & {threading.get_ident()}
            self._working -= own
            self._changed.wait_for(lambda: not (self._working or self._holder))
            self._holder = threading.get_ident()
        try:
            yield
        finally:
            with self._changed:
                self._holder = None
                self._working |= own
                self._changed.notify_all()


_LOCK = _SharedLock()
shared = _LOCK.shared
alone = _LOCK.alone  # a recording changes settings that every thread shares
