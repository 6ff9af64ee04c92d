"""Recognises what belongs to one process, and so must never be saved or restored."""

import io
import os
import re
import tempfile
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psutil

FILES = (io.IOBase, tempfile._TemporaryFileWrapper)
# Their objects stand for something outside this process, or for work in another thread.
_PACKAGES = frozenset(
    {"socket", "_socket", "ssl", "subprocess", "multiprocessing", "concurrent", "asyncio"}
    | {"selectors", "mmap", "ctypes", "_ctypes", "sqlite3", "psutil", "zmq", "grpc"}
    | {"pybullet_utils"}
)
_DESCRIPTOR = re.compile(r"(^|_)(fd|fileno|descriptor)$")
_PROCESS = re.compile(r"(^|_)pid$")


def package_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]  # SWIG's classes have no module


def is_handle(value: Any) -> bool:
    return _is_handle_class(type(value))  # type: ignore[arg-type]


def is_raw_handle(name: str, number: int) -> bool:
    """Whether a number is, by its name and in fact, an open descriptor or a child's id."""
    with suppress(OSError, OverflowError, ValueError, psutil.Error):
        if _DESCRIPTOR.search(name):
            return number > 2 and bool(os.fstat(number))
        if _PROCESS.search(name):
            return psutil.Process(number).ppid() == os.getpid()
    return name == "physicsClientId"  # PyBullet numbers its connections anew in every process


@lru_cache(maxsize=1024)
def _is_handle_class(kind: type) -> bool:
    if issubclass(kind, io.StringIO | io.BytesIO):
        return False
    packages = set(map(package_of, kind.__mro__))
    return issubclass(kind, (threading.Thread, *FILES)) or bool(packages & _PACKAGES)
