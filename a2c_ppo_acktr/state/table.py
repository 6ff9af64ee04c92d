"""Describes all that some objects hold, with one row of JSON for each object that can change.

A row is named by the path that first led to its object, such as ``Maze.levels[0]``, and refers to
other rows by name. An object that was in the table at the start keeps its name wherever it moves.
So two tables are equal if their objects hold equal values and share them in the same way.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.digests import digest_array, digest_pickle
from a2c_ppo_acktr.state.kinds import SCALARS, loaded
from a2c_ppo_acktr.state.nodes import Describer, Node, NotPlain

MOST_VALUES, MOST_BYTES = 2**22, 2**31  # in one attribute of a root
TOO_LARGE = f"more than {MOST_VALUES:,} values or {MOST_BYTES // 2**30} GB"
_MOST_VALUES_AT_START = 20_000  # more are taken for a constant, and digested until they change
_LONG = 256  # items
_MOST_STOCK_VALUES, _DEEPEST_STOCK_OBJECT = 4096, 2
_MOST_BYTES_IN_A_ROW = 4096
_OURS = "a2c_ppo_acktr"  # the state_dict that a plug-in inherits answers for nothing
_IMMUTABLE = (tuple, frozenset, bytes, complex, range, slice, np.generic, Enum, PurePath)
_MUJOCO_STATE = (
    *("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "qacc_warmstart"),
    *("mocap_pos", "mocap_quat", "eq_active", "userdata"),
)


@dataclass
class Rules:
    """How to walk some objects. A class says the rest with its attribute ``never_saved``.

    That is True for objects that are left out wherever they stand, or names of its attributes.
    """

    outside: Mapping[str, Any] = field(default_factory=dict)  # only referred to, by these names
    code: Collection[Any] = ()  # the user's classes and functions, and those that they name
    weights: Collection[int] = ()  # the ids of tensors whose values are saved elsewhere
    device: str = "cpu"
    skipped: Callable[[Any], Collection[str]] = lambda _: ()  # attributes that are not state
    # A stock root is walked only a little way, since a replay brings back the rest.
    is_stock: Callable[[Any], bool] = lambda _: False
    # The roots are wrappers, outermost first: one with a ``state_dict`` answers for the rest.
    # Otherwise they are plug-ins, and an object of a library is saved whole or not at all.
    are_layers: bool = False
    is_shared: bool = False  # it travels to workers, which lays out its arrays anew
    # Only then may a restore make objects of any class, since anybody's stock run is opened.
    has_user_code: bool = False
    own_packages: Collection[str] = ()  # of the user's code, which anybody's state may name


class _TooLarge(Exception):
    pass


class _Place(NamedTuple):
    """Where a walk stands."""

    row: str = ""
    path: str = ""  # of the value, which may lie within the row
    depth: int = 0  # the number of objects around it
    is_vouched_for: bool = False  # by a ``state_dict`` of the user's


class Table(Describer):
    """``roots`` are the objects to describe, and ``start`` is their first table.

    ``with_states``, the row of an object that has a ``state_dict`` also holds what that gives.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        rules: Rules,
        start: "Table | None" = None,
        with_states: bool = False,
    ) -> None:
        self.rows: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self.buffers: dict[str, dict[str, np.ndarray]] = defaultdict(dict)  # by row, then digest
        self.holders: dict[str, set[str]] = defaultdict(set)  # the rows that refer to each row
        self.gaps: dict[str, Node] = {}  # what no restore can build, and no state_dict answers for
        self.stock: set[str] = set()  # the rows under stock roots
        self.covered: set[str] = set()  # the rows that a layer's ``state_dict`` answers for
        self.spans: dict[str, slice] = {}  # the rows that each attribute of a root has added
        self.code: dict[int, Any] = {}  # the classes and functions that it met
        self.device, self._rules, self._start = rules.device, rules, start
        self.names = {id(value): name for name, value in rules.outside.items()}
        self._outside, self._with_states = set(self.names), with_states
        self._digested: set[str] = set()  # the rows that were too large to describe
        self._at, self._is_stock, self._is_covered = _Place(), False, False
        self._handles = self._values_left = self._bytes_left = 0
        self.roots = [self._add_row(type(root).__name__, root) for root in roots]
        for name, root in zip(self.roots, roots, strict=True):
            self._is_covered |= rules.are_layers and kinds.saves_itself(type(root))
            self._is_stock, self._at = rules.is_stock(root), _Place(is_vouched_for=self._is_covered)
            self._fill_row(name, root)

    def is_within(self, path: str, rows: Collection[str]) -> bool:
        """Return whether a path is one of these rows, or a part of one."""
        while path and path not in self.rows:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        return path in rows

    def child(self, label: str, value: Any) -> Node:
        """Describe a scalar or an immutable value where it stands, and any other in a row."""
        at, kind = self._at, type(value)
        if kind is int and kinds.is_raw_handle(label, value):
            return self._gap(at.path + label, ["handle", "a handle"])
        if kind in SCALARS:
            return value
        name = self.names.get(id(value))
        if name is None and kinds.is_never_saved(value):
            return ["fixed", kind.__name__]
        if name is None and (isinstance(value, _IMMUTABLE) or kinds.is_code(value)):
            self._note_code(value)
            self._at = _Place(at.row, at.path + label, *at[2:])
            node, self._at = self.node(value), at
            return node
        if name is None:
            self._fill_row(name := self._add_row(at.path + label, value), value)
        self.holders[name].add(at.row)
        return ["ref", name]

    def data(self, array: np.ndarray) -> Node:
        """Keep a large array beside the rows, which then hold its digest."""
        self._spend(size=array.nbytes)
        return _describe_bytes(array, self.buffers[self._at.row])

    def object(self, value: Any) -> Node:
        at, kind, saves_itself = self._at, type(value), kinds.saves_itself(type(value))
        if self._is_stock and at.depth > _DEEPEST_STOCK_OBJECT + _is_space(value):
            return self._gap(at.path, ["unread", f"a {kind.__name__}"])
        if self._rules.is_shared and kinds.is_environment(value):
            return ["fixed", kind.__name__]  # an environment's state is its own, whoever lists it
        if self._start and self._start.gaps.get(at.row, [""])[0] == "handle":
            return self._gap(at.row, self._start.gaps[at.row])
        state = self._own_state(value) if saves_itself and self._with_states else []
        rows, gaps, handles = len(self.rows), len(self.gaps), self._handles
        vouches = saves_itself and kinds.package_of(kind.state_dict) != _OURS
        self._at = _Place(at.row, at.path, at.depth + 1, at.is_vouched_for or vouches)
        fields = {} if saves_itself and self._is_stock else self.fields(value)
        self._at = at
        has_handles, has_gaps = self._handles > handles, len(self.gaps) > gaps
        may_be_split = self._rules.are_layers or saves_itself or not at.depth
        if (has_handles or has_gaps) and not may_be_split and _is_of_a_library(kind):
            self._take_back(rows, gaps)
            return self._gap(at.path, ["handle" if has_handles else "unread", f"a {kind.__name__}"])
        return ["object", kinds.code_name(kind), fields, *state]

    def fields(self, value: Any) -> dict[str, Node]:
        if _is_space(value) and not self._is_stock:
            repr(value)  # a Box keeps the text that this makes, which is no change of state
        found = kinds.attributes(value)
        for name in (*self._rules.skipped(value), *kinds.never_saved_names(type(value))):
            found.pop(name, None)
        if isinstance(value, loaded("torch.nn", "Module")):  # its many empty tables of hooks
            first = self._start.names if self._start else ()
            found = {k: x for k, x in found.items() if "_hooks" not in k or x or id(x) in first}
        is_root = self._at.depth == 1 and self._at.row in self.roots
        if not is_root:
            self._spend(values=len(found))
        for name, each in list(found.items()):
            if type(each) in SCALARS:
                found[name] = self.child(f".{name}", each) if type(each) is int else each
            elif kinds.is_never_saved(each) and id(each) not in self._outside:
                del found[name]
            else:
                found[name] = (self._within_limits if is_root else self.child)(f".{name}", each)
        return found

    def array(self, value: Any) -> Node:
        base = value.base
        is_view = type(base) is np.ndarray and (value.flags.writeable or id(base) in self.names)
        if (
            is_view
            and self._may_be_viewed(base)
            and not (base.dtype.hasobject or value.dtype.names)
        ):
            place = value.shape, value.strides, value.ctypes.data - base.ctypes.data
            return ["view", self.child(".base", base), *place, value.dtype.str]
        return super().array(value)

    def tensor(self, value: Any, with_data: bool = True) -> Node:
        base, is_weight = value._base, id(value) in self._rules.weights
        is_view = base is not None and base.dtype == value.dtype and not value.requires_grad
        if is_view and self._may_be_viewed(base) and not is_weight:
            place = list(value.shape), value.stride(), value.storage_offset()
            return ["view", self.child(".base", base), *place, None]
        return super().tensor(value, with_data=not is_weight)

    def other(self, value: Any) -> Node:
        """Describe what cannot be built. The kind of its node says what a restore can do.

        fixed: it holds no state.  file: its position is set.  opaque: its digest is compared.
        unread, handle: nothing.
        """
        kind = type(value)
        text = f"a {kind.__name__}"
        if isinstance(value, np.memmap) and not value.flags.writeable:
            return ["fixed", f"{value.filename} {value.shape} {digest_array(value.flat[:256])}"]
        if kind.__name__ == "MjData":  # the rest follows from these, or counts the solver's time
            parts = [np.ravel(getattr(value, name, 0)) for name in _MUJOCO_STATE]
            return self._gap(self._at.path, ["opaque", text, digest_array(np.concatenate(parts))])
        if kind.__name__ == "MjModel" and self._is_stock:
            return ["fixed", text]
        if not kinds.is_handle_class(kind):
            return self._gap(self._at.path, self._summary(value, text))
        if isinstance(value, kinds.FILES):
            with suppress(OSError):  # a pipe, or text that is being iterated over
                is_output = value.closed or (value.seekable() and not value.readable())
                if is_output or value.fileno() < 3:
                    self._handles += 1
                    return ["fixed", "a file that is not read"]
                if not value.writable():
                    return ["file", text, value.tell()]
        return self._gap(self._at.path, ["handle", text])

    def _items(self, items: Iterable[Any]) -> list[Node]:
        items = list(items)
        self._spend(values=len(items))
        return super()._items(items)

    def _add_row(self, path: str, value: Any) -> str:
        start = self._start
        name = start.names.get(id(value)) if start else None
        if name is None:
            name = path
            while name in self.rows or (start and name in start.rows):
                name += "'"
        self.names[id(value)], self.objects[name], self.rows[name] = name, value, ""
        return name

    def _fill_row(self, name: str, value: Any, node: Node = None) -> None:
        at, self._at = self._at, _Place(name, name, *self._at[2:])
        self.code[id(type(value))] = type(value)
        if self._is_stock:
            self.stock.add(name)
        if self._is_covered:
            self.covered.add(name)
        if name in self.roots:
            node = self.object(value)
            if not kinds.is_plain_class(type(value)):  # it has only its attributes to show
                self._gap(name, ["unread", f"a native {type(value).__name__}"])
        self.rows[name] = json.dumps(node or self.node(value))
        self._at = at

    def _within_limits(self, label: str, value: Any) -> Node:
        """Describe an attribute of a root. One that is too large only gets a digest."""
        at, start, rows, gaps = self._at, self._start, len(self.rows), len(self.gaps)
        # A plug-in's objects keep their rows, since an optimiser or an engine may hold them too.
        is_long = isinstance(value, list | tuple | dict | set) and len(value) > _LONG
        may_be_constant = not start and (is_long or self._rules.are_layers)
        self._values_left = _MOST_VALUES_AT_START if may_be_constant else MOST_VALUES
        self._values_left = _MOST_STOCK_VALUES if self._is_stock else self._values_left
        self._bytes_left = MOST_BYTES
        if start and start.names.get(id(value)) in start._digested and id(value) not in self.names:
            name, summary = start.names[id(value)], self._summary(value, TOO_LARGE)
            if start.rows[name] == json.dumps(summary) and (self._is_stock or len(summary) > 2):
                return self._digest_row(label, value, summary, is_gap=name in start.gaps)
        try:
            node = self.child(label, value)
        except (_TooLarge, RecursionError):
            self._at = at
            self._take_back(rows, gaps)
            is_gap = self._is_stock or not (may_be_constant and self._values_left < 0)
            node = self._digest_row(label, value, self._summary(value, TOO_LARGE), is_gap)
        self.spans[label] = slice(rows, len(self.rows))
        return node

    def _digest_row(self, label: str, value: Any, summary: Node, is_gap: bool) -> Node:
        name = self._add_row(self._at.path + label, value)
        self._fill_row(name, value, self._gap(name, summary) if is_gap else summary)
        self._digested.add(name)
        self.holders[name].add(self._at.row)
        return ["ref", name]

    def _summary(self, value: Any, text: str) -> Node:
        digest = None if self._is_stock else digest_pickle(value)
        return ["opaque", text, digest] if digest else ["unread", text]

    def _own_state(self, value: Any) -> list[Node]:
        """Describe what ``state_dict`` gives, as a copy that shares nothing with the object."""
        try:
            return [
                _OwnState(self.device, self.buffers[self._at.row]).child("", value.state_dict())
            ]
        except (NotPlain, RecursionError) as error:
            self.gaps[f"{self._at.path}.state_dict()"] = ["unread", f"{error!s:.60}"]
            return []

    def _gap(self, path: str, node: Node) -> Node:
        self._handles += node[0] == "handle"
        if not self._at.is_vouched_for:
            self.gaps[path] = node
            if self._is_stock:
                self.stock.add(path)
        return node

    def _take_back(self, rows: int, gaps: int) -> None:
        while len(self.rows) > rows:
            name, _ = self.rows.popitem()
            del self.names[id(self.objects.pop(name))]
            self.buffers.pop(name, None)
        while len(self.gaps) > gaps:
            self.gaps.popitem()

    def _spend(self, values: int = 0, size: int = 0) -> None:
        self._values_left -= values
        self._bytes_left -= size
        if self._values_left < 0 or self._bytes_left < 0:
            raise _TooLarge

    def _note_code(self, value: Any) -> None:
        code = value if kinds.is_code(value) else type(value)
        self.code[id(code)] = code

    def _may_be_viewed(self, base: Any) -> bool:
        return not self._rules.is_shared and id(base) not in self._outside


@dataclass
class _OwnState(Describer):
    """Describes the result of a ``state_dict``, and leaves its large arrays in ``buffers``."""

    device: str
    buffers: dict[str, np.ndarray] = field(default_factory=dict)

    def data(self, array: np.ndarray) -> Node:
        return _describe_bytes(array, self.buffers)


def _describe_bytes(array: np.ndarray, buffers: dict[str, np.ndarray]) -> Node:
    if array.nbytes <= _MOST_BYTES_IN_A_ROW:
        return Describer().data(array)
    buffers[digest := digest_array(array)] = array
    return ["buffer", digest]


def _is_of_a_library(kind: type) -> bool:
    """Return whether it is installed, and not one of those whose objects only hold the user's."""
    package = kinds.package_of(kind)
    return kinds.is_installed(package) and package not in ("torch", "types", "gymnasium")


def _is_space(value: Any) -> bool:
    return isinstance(value, loaded("gymnasium", "Space"))
