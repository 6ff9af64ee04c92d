"""Lets the groups of a multi-agent task act and learn side by side, each on a thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Protocol, TypeVar

import torch

from a2c_ppo_acktr.core import group_lock

_Result = TypeVar("_Result")


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


Member = TypeVar("Member", bound=_OnDevice)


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
            self._pool.submit(copy_context().run, self._do, task, index, each)
            for index, each in enumerate(members)
        ]
        wait(jobs)
        return [job.result() for job in jobs]

    def close(self) -> None:
        self._pool.shutdown()

    def _do(self, task: Callable[[Member], _Result], index: int, member: Member) -> _Result:
        device = member.device
        with group_lock.shared():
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
