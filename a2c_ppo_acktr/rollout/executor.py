"""Lets the groups of a multi-agent task act and learn side by side, each on a thread."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

_Result = TypeVar("_Result")


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


Member = TypeVar("Member", bound=_OnDevice)


class _SharedLock:
    """A lock that many threads may hold together, or one thread alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()  # threads
        self._is_taken = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Hold the lock together with the other groups."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_taken)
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
        with self._changed:
            own = self._working & {threading.get_ident()}
            self._working -= own
            self._changed.wait_for(lambda: not (self._working or self._is_taken))
            self._is_taken = True
        try:
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._working |= own
                self._changed.notify_all()


_LOCK = _SharedLock()
alone = _LOCK.alone  # a CUDA capture changes settings that every thread shares


class GroupExecutor:
    """Runs a task for every group at once, each with its own thread and CUDA stream.

    The groups share no tensor and no generator, so their timing cannot change a result.
    """

    def __init__(self, size: int, torch_threads: int) -> None:
        self._pool = ThreadPoolExecutor(size, "group", torch.set_num_threads, (torch_threads,))
        self._streams: dict[tuple[int, torch.device], torch.cuda.Stream] = {}

    def map(self, task: Callable[[Member], _Result], members: Sequence[Member]) -> list[_Result]:
        """Return ``task(member)`` for each member, once its device has finished too."""
        jobs = [
            self._pool.submit(self._do, task, index, each) for index, each in enumerate(members)
        ]
        wait(jobs)
        return [job.result() for job in jobs]

    def close(self) -> None:
        self._pool.shutdown()

    def _do(self, task: Callable[[Member], _Result], index: int, member: Member) -> _Result:
        device = member.device
        with _LOCK.shared():
            return self._do_on_gpu(task, index, member) if device.type == "cuda" else task(member)

    def _do_on_gpu(self, task: Callable[[Member], _Result], index: int, member: Member) -> _Result:
        device = member.device
        torch.cuda.set_device(device)  # each thread has its own, and starts on GPU 0
        if (index, device) not in self._streams:
            self._streams[index, device] = torch.cuda.Stream(device)
        stream = self._streams[index, device]
        stream.wait_stream(torch.cuda.default_stream(device))
        with torch.cuda.stream(stream):
            result = task(member)
        stream.synchronize()
        return result
