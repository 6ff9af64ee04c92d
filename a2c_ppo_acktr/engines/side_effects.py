"""Finds what a call does to Python's own objects, which a replay of its tape would not do."""

import argparse
import gc
import io
import itertools
import operator
import pickle
import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from a2c_ppo_acktr.engines.sources import (
    Unrecordable,
    is_library,
    is_users,
    tracing,
    with_line,
    with_running_line,
)

_OPENED = (nn.Module, torch.optim.Optimizer, SimpleNamespace, argparse.Namespace)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
_PLAIN = (int, float, str)
_WARNINGS = "__warningregistry__"  # a global that Python adds to a module at its first warning


class Change(NamedTuple):
    path: str
    container: Any
    key: Any  # of a dictionary's item; otherwise None
    before: Any


class PythonState:
    """A shallow copy of each container that some objects and their code can reach."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        self.iterator: str | None = None  # the path of one, since none can be copied
        self._owners = owners
        queue = [(type(owner).__name__, owner) for owner in owners]
        queue.append(("the state of random", random.random.__self__))  # type: ignore[attr-defined]
        queue.append(("the state of np.random", np.random.random.__self__))  # type: ignore[attr-defined]
        seen = {}
        for path, value in queue:
            if id(value) not in seen and not isinstance(value, str | int | float | None):
                seen[id(value)] = value
                self._save(path, value)
                queue += self._reached_from(path, value)

    def changes(self) -> list[Change]:
        return [change for each in self._saved.values() for change in _changes(*each)]

    def containers(self) -> list[Any]:
        return [
            each for _, each, _ in self._saved.values() if isinstance(each, dict | list | deque)
        ]

    def restore(self) -> None:
        for path, container, contents in self._saved.values():
            if _changes(path, container, contents):
                _put_back(container, contents)

    def blame(self, change: Change, call: Callable[[], Any]) -> str:
        """Make the call again, line by line, and name the line that makes the change."""
        saved, lines = self._saved[id(change.container)], list[tuple[FrameType, int]]()

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if is_library(frame.f_globals.get("__name__")):
                return None
            if event == "line" and all(each.key is not change.key for each in _changes(*saved)):
                lines[:] = [(frame, frame.f_lineno)]
            return trace

        with tracing(trace):
            call()
        return with_line(f"it changes {change.path}", lines)

    def _save(self, path: str, value: Any) -> None:
        if id(value) not in self._saved and (contents := _contents(value)) is not None:
            self._saved[id(value)] = path, value, contents

    def _reached_from(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Our own objects are not opened, but for the owners and the networks."""
        if isinstance(value, Tensor):
            yield from ((path, hook) for hook in (value._backward_hooks or {}).values())
        elif isinstance(value, dict):
            yield from ((_item_path(path, key), each) for key, each in value.items())
        elif isinstance(value, list | tuple | deque):
            yield from ((path, each) for each in value)
        elif isinstance(value, CellType):
            yield from ((path, each) for each in _contents(value))
        elif isinstance(value, np.random.Generator):
            yield path, value.bit_generator
        elif isinstance(value, MethodType):
            yield from ((path, value.__func__), (path, value.__self__))
        elif isinstance(value, staticmethod | classmethod | property):
            yield path, value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, FunctionType) and is_users(value.__module__):
            yield from self._globals(value.__globals__, _names(value.__code__))
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield path, value.__defaults__
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterator = path
        elif isinstance(value, type):
            for kind in (each for each in value.__mro__ if not is_library(each.__module__)):
                yield kind.__name__, kind
                yield from ((f"{kind.__name__}.{name}", x) for name, x in vars(kind).items())
        elif isinstance(value, partial):
            yield from ((path, each) for each in (value.func, value.args, value.keywords))
        elif self._is_opened(value):
            yield from ((path, type(value)), (path, getattr(value, "__dict__", None)))
            yield from ((f"{path}.{name}", each) for name, each in _slots(value).items())

    def _globals(self, scope: dict[str, Any], names: set[str]) -> Iterator[tuple[str, Any]]:
        """Yield those with these names. An installed package's own caches are no side effect."""
        module = scope.get("__name__")
        if is_users(module) and not str(scope.get("__file__")).startswith(_INSTALLED):
            self._save(str(module), scope)
            for name in sorted(names & scope.keys()):
                if isinstance(scope[name], ModuleType):
                    yield from self._globals(vars(scope[name]), names - {name})
                else:
                    yield name, scope[name]

    def _is_opened(self, value: Any) -> bool:
        is_owner = any(value is owner for owner in self._owners)
        return is_owner or isinstance(value, _OPENED) or is_users(type(value).__module__)


class Glance:
    """Sees in microseconds whether an item of some containers has been replaced.

    ``find`` returns the containers, and is called again whenever there may be new ones.
    """

    def __init__(self, find: Callable[[], list[Any]]) -> None:
        self._find = find
        self._find_again()

    def _find_again(self) -> None:
        self._containers = self._find()
        # From Python 3.13 on, the collector may not see into an object's ``__dict__``.
        self._views = [each.values() for each in self._containers if type(each) is dict]
        self._others = [each for each in self._containers if type(each) is not dict]
        self.look_again()

    def look_again(self) -> None:
        self._items = gc.get_referents(*self._others)
        self._items += itertools.chain.from_iterable(self._views)

    def keep(self) -> Callable[[], None]:
        """Return what puts the containers back as they are now."""
        copies = [(each, each.copy()) for each in self._containers]

        def put_back() -> None:
            for container, contents in copies:
                _put_back(container, contents)

        return put_back

    def sees_a_change(self) -> bool:
        """Say whether there has been one since the last call."""
        before = self._items
        self.look_again()
        pairs = zip(before, self._items, strict=False)
        replaced = list(itertools.compress(pairs, map(operator.is_not, before, self._items)))
        if len(before) != len(self._items) or any(type(x) not in _PLAIN for _, x in replaced):
            self._find_again()
            return True
        return not all(itertools.starmap(is_kept, replaced))


def _item_path(path: str, key: Any) -> str:
    return f"{path}.{key}" if type(key) is str else path


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _slots(value: Any) -> dict[str, Any]:
    members = (
        x
        for kind in type(value).__mro__
        for x in vars(kind).values()
        if type(x) is MemberDescriptorType
    )
    return {x.__name__: getattr(value, x.__name__) for x in members if hasattr(value, x.__name__)}


def _contents(value: Any) -> Any:
    """Return a shallow copy of what can change in a value, or None if nothing can."""
    match value:
        case dict():
            return dict(value)
        case type() if is_users(value.__module__):
            return dict(vars(value))
        case list() | deque() | set():
            return list(value)
        case CellType():
            with suppress(ValueError):
                return [value.cell_contents]
            return []
        case np.ndarray() if value.flags.writeable and not value.dtype.hasobject:
            return value.tobytes()
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
        case np.random.BitGenerator() | np.random.RandomState():
            return pickle.dumps(value.__getstate__())
        case _ if hasattr(type(value), "__slots__") and is_users(type(value).__module__):
            return _slots(value)
    return None


def _changes(path: str, container: Any, before: Any) -> list[Change]:
    now = _contents(container)
    if isinstance(before, dict):
        return [
            Change(_item_path(path, key), container, key, before.get(key))
            for key in before | now
            if not is_kept(before.get(key, ...), now.get(key, ...)) and key is not _WARNINGS
        ]
    if isinstance(before, list):
        is_same = len(now) == len(before) and all(map(is_kept, before, now))
    else:
        is_same = now == before
    return [] if is_same else [Change(path, container, None, before)]


def is_kept(before: Any, now: Any) -> bool:
    """Say whether a value is still the same object, or an equal number or text."""
    is_plain = type(before) is type(now) and type(now) in _PLAIN
    return now is before or (is_plain and now == before)


def _put_back(container: Any, contents: Any) -> None:
    match container:
        case dict():
            for key in container.keys() - contents.keys():
                del container[key]
            for key, value in contents.items():
                container[key] = value
        case type():
            for key in vars(container).keys() - contents.keys():
                delattr(container, key)
            for key in (key for key in contents if vars(container).get(key) is not contents[key]):
                setattr(container, key, contents[key])
        case list() | deque() | set():
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(contents)
        case CellType():
            container.cell_contents = next(iter(contents), None)
        case np.ndarray():
            container[...] = np.frombuffer(contents, container.dtype).reshape(container.shape)
        case random.Random():
            container.setstate(contents)
        case np.random.BitGenerator() | np.random.RandomState():
            container.__setstate__(pickle.loads(contents))  # type: ignore[union-attr]
        case _:
            for name, value in contents.items():
                object.__setattr__(container, name, value)


@contextmanager
def refusing_prints() -> Iterator[None]:
    """Within the block, a print from this thread raises ``Unrecordable``."""
    stdout, thread = sys.stdout, threading.get_ident()

    def write(text: str) -> int:
        if threading.get_ident() == thread:
            raise Unrecordable(with_running_line("it prints"))
        return stdout.write(text)

    with redirect_stdout(SimpleNamespace(write=write, flush=stdout.flush)):
        yield
