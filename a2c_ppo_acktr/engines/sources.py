"""Tells the user's code from libraries', and finds the line that a notice should name."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "gymnasium", "_pytest", "pluggy"}
_PACKAGE = __name__.partition(".")[0]


class Unrecordable(BaseException):
    """Says what the code does that a tape cannot hold. The code's own ``except`` lets it pass."""


def is_library(module: str | None) -> bool:
    """The engine counts as one, since it is never the code that is recorded."""
    if not module or module.startswith((__package__, "namedtuple_")):  # a NamedTuple's __new__
        return True
    return module.partition(".")[0] in _LIBRARIES


def is_users(module: str | None) -> bool:
    return not is_library(module) and str(module).partition(".")[0] != _PACKAGE


@contextmanager
def tracing(trace: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    """Within the block, ``trace`` is this thread's function for ``sys.settrace``."""
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def with_running_line(cause: str) -> str:
    """Add the innermost line that is running now, and that is not a library's."""
    return with_line(cause, traceback.walk_stack(sys._getframe()))


def with_raising_line(cause: str, error: BaseException) -> str:
    return with_line(cause, reversed(list(traceback.walk_tb(error.__traceback__))))


def with_line(cause: str, lines: Iterable[tuple[FrameType, int]]) -> str:
    for frame, number in lines:
        if not is_library(frame.f_globals.get("__name__")):
            file = Path(frame.f_code.co_filename)
            text = linecache.getline(str(file), number).strip()
            shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
            return f"{cause}, at {shown}:{number}" + (f" (`{text}`)" if text else "")
    return cause
