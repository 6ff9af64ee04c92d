"""The cores and memory that this process may really use."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from rich.filesize import decimal

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CPU_INFO = Path("/proc/cpuinfo")
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_usual_limits = [2**25, 2**26]  # in bytes; glibc's own rise as far as these


def usable_cores() -> int:
    """Return the CPU affinity, capped by the tightest cgroup quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.floor(quota[0] / quota[1]))
    return max(1, min(limits))


def usable_memory() -> int:
    """Return the bytes of memory available, capped by the tightest cgroup limit."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks rather than return them to the system at once.

    A CNN frees and allocates tens of megabytes per minibatch, and would otherwise spend about a
    sixth of its time on page faults.
    """
    _usual_limits[:] = 2**28, 2**30
    _set_malloc_limits(*_usual_limits)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Within the block, glibc gives each large allocation back to the system when it is freed.

    It cannot reuse the gaps that torch's aligned tensors leave between small, lasting objects. A
    recording makes many of both, and would keep hundreds of megabytes for good. Afterwards
    glibc's two limits stay where its own adjustment would end, unless the user has set them.
    """
    _set_malloc_limits(2**17, _usual_limits[1])
    try:
        yield
    finally:
        _set_malloc_limits(*_usual_limits)
        if _HAS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)


def _set_malloc_limits(map_from: int, trim_from: int) -> None:
    if _HAS_GLIBC and not {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & set(os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, map_from):
            mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that older versions take
        mallopt(_M_TRIM_THRESHOLD, trim_from)


def processor_name() -> str:
    return _processor_facts().get("model name") or platform.processor() or platform.machine()


def processor_model() -> str:
    """Return an x86 processor's family and model, or else the machine's architecture."""
    facts = _processor_facts()
    numbers = [f"{name} {facts[name]}" for name in ("cpu family", "model") if name in facts]
    return ", ".join(numbers).removeprefix("cpu ") or platform.machine()


def format_bytes(count: float) -> str:
    return decimal(round(count))


def _processor_facts() -> dict[str, str]:
    first = _read(_CPU_INFO).partition("\n\n")[0]
    lines = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, under version 1 and version 2."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            yield from (mount / folder for folder in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Return a file's integers; none if it is missing or says ``max``."""
    try:
        return [int(word) for word in _read(path).split()]
    except ValueError:
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
