"""Shared memory that leaves nothing behind, however the run ends."""

import mmap
import os
import shutil
import tempfile
from multiprocessing import reduction
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.machine import format_bytes

_SHARED_FOLDER = Path("/dev/shm")


def no_shared_memory(size: int, error: OSError) -> UsageError:
    total = shutil.disk_usage(_SHARED_FOLDER).total if _SHARED_FOLDER.is_dir() else 0
    return UsageError(
        f"The workers need {format_bytes(size)} in {_SHARED_FOLDER}, which has "
        f"{format_bytes(total)} in all ({error.strerror}). Enlarge it (docker run --shm-size), "
        "lower --num-processes, or use --num-workers 0."
    )


class SharedBlock:
    """Zeroed memory that a spawned process inherits. It has no name, so it cannot leak."""

    def __init__(self, size: int) -> None:
        folder = _SHARED_FOLDER if _SHARED_FOLDER.is_dir() else None
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                # Claim the pages now: a full /dev/shm would otherwise be a bus error later.
                os.posix_fallocate(file.fileno(), 0, size)
            self.__setstate__((size, os.dup(file.fileno())))

    def __getstate__(self) -> tuple[int, Any]:
        return len(self.memory), reduction.DupFd(self._descriptor)

    def __setstate__(self, state: tuple[int, Any]) -> None:
        size, handle = state
        self._descriptor = handle if isinstance(handle, int) else handle.detach()
        self.memory = mmap.mmap(self._descriptor, size)

    def seal(self) -> None:
        """Call once every process has it. The memory then lives as long as its views."""
        os.close(self._descriptor)
