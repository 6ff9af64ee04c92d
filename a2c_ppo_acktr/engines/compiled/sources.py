"""About the code that is traced: whose it is, which names it uses, and which line to blame."""

import dis
import inspect
import linecache
import sys
import traceback
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "numba", "gymnasium", "_pytest", "pluggy"}
_PACKAGE = __name__.partition(".")[0]


class Untraceable(Exception):
    """Says what the code does that a graph cannot hold."""


class Passing(partial[Any]):
    """An attribute that lasts only as long as a trace, and so is not watched."""


class Line(NamedTuple):
    file: str
    number: int

    def blame(self, cause: str) -> str:
        text = linecache.getline(self.file, self.number).strip()
        file = Path(self.file)
        shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        return f"{cause}, at {shown}:{self.number}" + (f" (`{text}`)" if text else "")


class Names(NamedTuple):
    of_self: frozenset[str]  # attributes of its first argument
    of_module: frozenset[str]
    of_anything: frozenset[str]
    lines: dict[str, tuple[bool, int]]  # whether it is assigned, and where


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    own, shared, lines = set[str](), set[str](), dict[str, tuple[bool, int]]()
    anything = {each for each in code.co_consts if isinstance(each, str)}  # for getattr
    follows_self = False
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname:
            is_global = step.opname.endswith(("_GLOBAL", "_NAME"))
            (shared if is_global else own if follows_self else anything).add(step.argval)
            line = (
                step.opname.startswith("STORE"),
                (step.positions and step.positions.lineno) or 0,
            )
            lines[step.argval] = max(line, lines.get(step.argval, line))
        follows_self = step.opname.startswith("LOAD_FAST") and step.argval == "self"
    return Names(frozenset(own), frozenset(shared), frozenset(anything), lines)


def is_library(module: str | None) -> bool:
    """This engine counts as one: it watches code, and is not what is watched."""
    return module is None or module.partition(".")[0] in _LIBRARIES or is_engine(module)


def is_engine(module: str) -> bool:
    return module.startswith(f"{_PACKAGE}.engines.compiled")


def is_users(module: str | None) -> bool:
    return not is_library(module) and str(module).partition(".")[0] != _PACKAGE


def blame_caller(cause: str) -> str:
    """Add the innermost running line that is not a library's."""
    frame = inspect.currentframe()
    while frame and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno).blame(cause) if frame else cause


def blame_raiser(cause: str, error: BaseException) -> str:
    """Add the innermost line of its traceback that is not a library's."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame.f_globals.get("__name__")):
            return Line(frame.f_code.co_filename, number).blame(cause)
    return cause
