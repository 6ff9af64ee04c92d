"""Tells kinds of values apart: code, plain objects, generators, and handles of this process."""

import copyreg
import io
import logging
import os
import random
import re
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import psutil

SCALARS = frozenset({type(None), bool, int, float, str})
FILES = (io.IOBase, tempfile._TemporaryFileWrapper)
AnyGenerator = np.random.Generator | np.random.RandomState | random.Random

# Their objects stand for something outside this process, or for work in another thread.
_HANDLE_PACKAGES = frozenset(
    {"socket", "_socket", "ssl", "subprocess", "multiprocessing", "concurrent", "asyncio"}
    | {"selectors", "mmap", "ctypes", "_ctypes", "sqlite3", "psutil", "zmq", "grpc"}
    | {"pybullet_utils"}
)
_STATELESS = (
    *(logging.Logger, logging.Handler, logging.LoggerAdapter, tempfile.TemporaryDirectory),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition),
    *(weakref.ref, re.Pattern, random.SystemRandom),
)
_GLOBAL_GENERATORS = (np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_DESCRIPTOR = re.compile(r"(^|[._])(fd|fileno|descriptor)$")
_PROCESS = re.compile(r"(^|[._])pid$")
_T = TypeVar("_T")


def _remembered(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return lru_cache(1024)(function)


def loaded(module: str, name: str) -> Any:
    """Return a class of a library for ``isinstance``, without importing the library."""
    return getattr(sys.modules.get(module), name, ())


def module_of(value: Any) -> str:
    """Return the module of a class or a function. A script has one name in every process."""
    module = str(getattr(value, "__module__", ""))  # SWIG's classes have none
    return "__main__" if module == "__mp_main__" else module


def package_of(value: Any) -> str:
    return module_of(value).partition(".")[0]


def is_installed(package: str) -> bool:
    """Return whether an imported package belongs to Python or to its site-packages."""
    module = sys.modules.get(package) if package != "__main__" else None
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return f"-packages{os.sep}" in file or package in sys.stdlib_module_names


def code_name(value: Any) -> str:
    """Name a class, a function or a module. Lambdas are told apart by their instructions."""
    code = value.__code__ if isinstance(value, FunctionType) else value
    if isinstance(code, CodeType):
        constants = [each for each in code.co_consts if type(each) in SCALARS]
        body = (code.co_code.hex(), code.co_names, constants) if code.co_name == "<lambda>" else ""
        return f"{code.co_qualname}{body}"
    if isinstance(value, type):
        return f"{module_of(value)}:{value.__qualname__}"
    return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or value)


def inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of the functions that are defined within some code, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from inner_code(constant)


def is_code(value: Any) -> bool:
    """Return whether a name is enough to stand for the value. An inner function has state."""
    if type(value) is FunctionType:
        return "<locals>" not in value.__code__.co_qualname
    if type(value) is type(len):
        return isinstance(getattr(value, "__self__", None), type | ModuleType | None)
    return _is_named_class(type(value))


@_remembered
def _is_named_class(kind: type) -> bool:
    of_torch = loaded("torch", "dtype"), loaded("torch", "device")
    return issubclass(kind, (type, ModuleType, np.dtype, np.ufunc, *of_torch))


def is_never_saved(value: Any) -> bool:
    """Return whether its class has ``never_saved = True``, and so is left out of every table."""
    return getattr(type(value), "never_saved", False) is True


@_remembered
def never_saved_names(kind: type) -> list[str]:
    """Return the attributes that the class and its bases list in ``never_saved``."""
    lists = (vars(each).get("never_saved") for each in kind.__mro__)
    return [name for names in lists if isinstance(names, tuple | list) for name in names]


def is_stateless(value: Any) -> bool:
    """Return whether a resume can do with the new process's own: a lock, a logger or the like."""
    return isinstance(value, _STATELESS) or any(value is each for each in _GLOBAL_GENERATORS)


@_remembered
def is_handle_class(kind: type) -> bool:
    """Return whether its objects belong to one process, and so are never saved or restored."""
    if issubclass(kind, io.StringIO | io.BytesIO):
        return False
    packages = set(map(package_of, kind.__mro__))
    return issubclass(kind, (threading.Thread, *FILES)) or bool(packages & _HANDLE_PACKAGES)


def is_raw_handle(name: str, number: int) -> bool:
    """Return whether a number is, by its name and in fact, an open descriptor or a child's id."""
    if not name.endswith(("d", "fileno", "descriptor")):
        return False
    with suppress(OSError, OverflowError, ValueError, psutil.Error):
        if _DESCRIPTOR.search(name):
            return number > 2 and bool(os.fstat(number))
        if _PROCESS.search(name):
            return psutil.Process(number).ppid() == os.getpid()
    return name == ".physicsClientId"  # PyBullet numbers its connections anew in every process


@_remembered
def is_plain_class(kind: Any) -> bool:
    """Return whether the attributes of its objects are all of their state."""
    if kind is SimpleNamespace:
        return True
    # A native class shows in a size that its slots do not account for.
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + pointers * struct.calcsize("P")
    return kind.__basicsize__ <= size and not kind.__itemsize__ and not is_handle_class(kind)


def is_environment(value: Any) -> bool:
    """A schedule or a simulator's client may have ``step`` and ``reset`` too, but no spaces."""
    if not (hasattr(type(value), "step") and hasattr(type(value), "reset")):
        return False
    return hasattr(type(value), "action_space") or "action_space" in getattr(value, "__dict__", ())


@_remembered
def saves_itself(kind: type) -> bool:
    """Return whether the class has ``state_dict`` and ``load_state_dict`` that are not torch's."""
    methods = (getattr(kind, name, None) for name in ("state_dict", "load_state_dict"))
    return all(each and package_of(each) != "torch" for each in methods)


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes in an object's ``__dict__`` and in its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for name in _slots(type(value)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def generator_state(generator: AnyGenerator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_generator_state(generator: AnyGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


@_remembered
def _slots(kind: type) -> list[str]:
    return copyreg._slotnames(kind) if hasattr(kind, "__slots__") else []  # type: ignore[attr-defined]
