"""Notes the Python state that a call can read, since a trace freezes all of it.

As each function is entered, and so before it can change anything, the names in its code are looked
up in its module and in every object reached so far. What they hold is noted, and reached in turn.
"""

import pickle
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter, getitem, is_
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from a2c_ppo_acktr.engines.compiled.sources import (
    Line,
    Passing,
    blame_caller,
    is_engine,
    is_library,
    is_users,
    names_in,
)

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_MOST_ITEMS = 4096  # of a longer list or array, only the length is noted
_REQUIRES_GRAD = attrgetter("requires_grad")
_UNSEEN = ("torch.utils", "torch._", "torch.autograd", "contextlib")
_EFFECTS: dict[Any, str] = {print: "it prints", open: "it opens a file"} | dict.fromkeys(
    (time.time, time.perf_counter, time.monotonic, time.process_time), "it reads the clock"
)


class _Summary(NamedTuple):
    """Of something that changes in place."""

    name: str
    read: Callable[[], Any]
    value: Any
    write: Callable[[Any], Any] | None


class Watch:
    def __init__(self, *roots: Any) -> None:
        self.effects: list[str] = []
        self._reached: dict[int, Any] = {}
        self._spaces: dict[int, Any] = {}  # the attributes of each object, by its id
        self._own_names: defaultdict[int, set[str]] = defaultdict(set)  # by owner
        self._copies: list[tuple[Any, Any, str]] = []  # each container, and what it held
        self._items: dict[tuple[int, Any], tuple[Any, Any, Any, str]] = {}
        self._summaries: list[_Summary] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._require_grad: list[bool] = []
        self._names: set[str] = set()
        self._entered: dict[tuple[CodeType, int], Any] = {}  # and each `self`, to hold its id
        self._lines: dict[str, tuple[bool, Line]] = {}
        self._import: FrameType | None = None
        self._columns: tuple[Any, ...] = ()
        for root in roots:
            self.reach(root, type(root).__name__)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the calls of this thread. Drawing from Python's generators is an effect."""
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        drawn = random.getstate(), _numpy_state(bits)
        try:
            with _profiling(self._on_event):
                yield
        finally:
            if (random.getstate(), _numpy_state(bits)) != drawn:
                self.effects.append(self.blame("it draws random numbers outside torch", "random"))
                random.setstate(drawn[0])
                _set_numpy_state(bits, drawn[1])

    def changed(self) -> str | None:
        """Return the name of something that is no longer as it was."""
        if not self._columns:  # this runs for every epoch, so its loops are left to C
            self._columns = (
                *([each[i] for each in self._items.values()] for i in range(4)),
                [holder for holder, _, _ in self._copies],
                [len(copy) for _, copy, _ in self._copies],
            )
        holders, keys, values, names, containers, lengths = self._columns
        if list(map(len, containers)) != lengths:
            holder, copy, name = next(x for x in self._copies if len(x[0]) != len(x[1]))
            added = holder.keys() - copy if isinstance(holder, dict) else ()
            return f"{name}.{min(map(str, added))}" if added else name
        try:
            now = list(map(getitem, holders, keys))
        except KeyError as error:
            return str(error)
        if not all(map(is_, now, values)):
            for new, old, name in zip(now, values, names, strict=True):
                if new is not old and not (type(new) is type(old) in _PLAIN and new == old):
                    return name
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return "a tensor's data"
        if list(map(_REQUIRES_GRAD, self._tensors)) != self._require_grad:
            return "requires_grad"
        return next((each.name for each in self._summaries if each.read() != each.value), None)

    def restore(self) -> None:
        """Put back what has changed."""
        for holder, copy, _ in self._copies:
            if isinstance(holder, dict) and not isinstance(copy, range):
                for key in holder.keys() - copy.keys():
                    del holder[key]
            elif isinstance(holder, list | deque) and not isinstance(copy, range):
                holder.clear()
                holder.extend(copy)
        owners = {id(space): self._reached[key] for key, space in self._spaces.items()}
        for holder, key, value, _ in self._items.values():
            if not isinstance(holder, MappingProxyType):
                holder[key] = value
            elif holder.get(key) is not value:  # a class's
                setattr(owners[id(holder)], key, value)
        for each in self._summaries:
            if each.write and each.read() != each.value:
                each.write(each.value)

    def forget(self, holder: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            self._items.pop((id(holder), key), None)
        self._columns = ()

    def name_of(self, tensor: Tensor) -> str:
        for _, _, value, name in self._items.values():
            inner = value.named_parameters(name) if isinstance(value, nn.Module) else ()
            for path, each in (*inner, (name, value)):
                if each is tensor:
                    return path
        return f"a tensor of shape {tuple(tensor.shape)}"

    def blame(self, cause: str, name: str) -> str:
        """Add the user's line that assigns this, or else one that names it."""
        found = self._lines.get(name.rpartition(".")[2])
        return found[1].blame(cause) if found else cause

    def reach(self, value: Any, name: str) -> None:
        if type(value) in _PLAIN or id(value) in self._reached:
            return
        self._reached[id(value)], self._columns = value, ()
        if isinstance(value, Tensor):
            if value.layout == torch.strided:
                self._tensors.append(value)
                self._addresses.append(value.data_ptr())
                self._require_grad.append(value.requires_grad)
        elif isinstance(value, dict | list | deque):
            self._reach_items(value, name)
        elif isinstance(value, tuple):
            for each in value[:_MOST_ITEMS]:
                self.reach(each, name)
        elif not self._summarise(value, name):
            self._reach_attributes(value, name)

    def _reach_items(self, holder: Any, name: str) -> None:
        if len(holder) > _MOST_ITEMS:
            self._copies.append((holder, range(len(holder)), name))
            return
        self._copies.append((holder, holder.copy(), name))
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            self._note(holder, key, name)

    def _summarise(self, value: Any, name: str) -> bool:
        read: Callable[[], Any]
        write: Callable[[Any], Any] | None = None
        if isinstance(value, np.ndarray):
            read = value.tobytes if value.size <= _MOST_ITEMS else value.__len__
        elif isinstance(value, set):
            read = value.copy
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            read, write = value.getstate, value.setstate
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            bits = value._bit_generator  # type: ignore[union-attr]
            read, write = partial(_numpy_state, bits), partial(_set_numpy_state, bits)
        else:
            return False
        self._summaries.append(_Summary(name, read, read(), write))
        return True

    def _reach_attributes(self, value: Any, name: str) -> None:
        if isinstance(value, MethodType):
            self.reach((value.__self__, value.__func__), name)
        elif isinstance(value, partial):
            self.reach((value.func, value.args, value.keywords), name)
        elif isinstance(value, FunctionType):
            if not is_library(value.__module__):
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                for variable, cell in cells:
                    self._note_slot(cell, "cell_contents", variable)
                self.reach((value.__defaults__, value.__kwdefaults__), name)
        elif isinstance(value, type | ModuleType):
            if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._add_space(value)
        elif not (isinstance(value, torch.optim.Optimizer) or is_engine(type(value).__module__)):
            self.reach(type(value).__mro__, name)  # an optimiser is reached when it steps
            if isinstance(getattr(value, "__dict__", None), dict):
                self._add_space(value)
            if not is_library(type(value).__module__):
                for slot in getattr(type(value), "__slots__", ()):
                    self._note_slot(value, slot, f"{type(value).__name__}.{slot}")

    def _add_space(self, owner: Any) -> None:
        self._spaces[id(owner)] = space = vars(owner)
        if not isinstance(owner, ModuleType):  # a new attribute may hide one of its class
            lasting = {name: x for name, x in space.items() if not isinstance(x, Passing)}
            self._copies.append((space, lasting, _title(owner)))
        self._look_up(owner, self._names | self._own_names[id(owner)])

    def _look_up(self, owner: Any, names: set[str] | frozenset[str]) -> None:
        space = self._spaces[id(owner)]
        for name in space.keys() & names:
            if not isinstance(space[name], Passing):
                self._note(space, name, f"{_title(owner)}.{name}")

    def _note(self, holder: Any, key: Any, name: str) -> None:
        if (id(holder), key) not in self._items:
            self._items[id(holder), key] = holder, key, holder[key], name
            self._columns = ()
            self.reach(holder[key], name)

    def _note_slot(self, owner: CellType | Any, slot: str, name: str) -> None:
        with suppress(AttributeError, ValueError):  # it is empty
            value = getattr(owner, slot)
            self._summaries.append(
                _Summary(
                    name,
                    lambda: getattr(owner, slot) is value,
                    True,
                    lambda _: setattr(owner, slot, value),
                )
            )
            self.reach(value, name)

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if self._import is not None:
            self._import = None if event == "return" and frame is self._import else self._import
        elif event == "call" and frame.f_code.co_name == "_find_and_load":  # it runs only once
            self._import = frame
        elif event == "call":
            module = frame.f_globals.get("__name__", "")
            if not (module.startswith(_UNSEEN) or is_engine(module)):
                self._enter(frame, module)
        elif event == "c_call" and called in _EFFECTS:
            module = frame.f_globals.get("__name__", "")
            if not is_library(module) or module == "logging":
                self.effects.append(blame_caller(_EFFECTS[called]))

    def _enter(self, frame: FrameType, module: str) -> None:
        code = frame.f_code
        owner = frame.f_locals.get("self")
        if (code, id(owner)) in self._entered:
            return
        self._entered[code, id(owner)] = owner
        is_known = owner is not None and id(owner) in self._reached
        if is_library(module) and not is_known:
            return
        names = names_in(code)
        if is_users(module):
            for name, (assigns, number) in names.lines.items():
                if name not in self._lines or assigns > self._lines[name][0]:
                    self._lines[name] = assigns, Line(code.co_filename, number)
        if new := names.of_anything - self._names:
            self._names |= new
            for key in list(self._spaces):
                self._look_up(self._reached[key], new)
        if not is_library(module):
            for name in frame.f_globals.keys() & names.of_module:
                self._note(frame.f_globals, name, name)
        if owner is not None and not isinstance(owner, torch.optim.Optimizer):
            for each in (owner, *type(owner).__mro__):
                self._own_names[id(each)] |= names.of_self
                if id(each) in self._spaces:
                    self._look_up(each, names.of_self)


@contextmanager
def _profiling(function: Any) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)
        before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # cProfile's


unwatched = partial(_profiling, None)


def _title(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__


def _numpy_state(bits: np.random.BitGenerator) -> bytes:
    return pickle.dumps(bits.state)


def _set_numpy_state(bits: np.random.BitGenerator, state: bytes) -> None:
    bits.state = pickle.loads(state)
