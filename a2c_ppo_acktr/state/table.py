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
from typing import Any

import numpy as np

from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.digests import digest_array, digest_pickle
from a2c_ppo_acktr.state.kinds import SCALARS, loaded
from a2c_ppo_acktr.state.nodes import Describer, Node, NotPlain

MOST_VALUES, MOST_BYTES = 2**22, 2**31  # in one attribute of a root
TOO_LARGE = f"more than {MOST_VALUES:,} values or {MOST_BYTES // 2**30} GB"
_MOST_VALUES_AT_START = 20_000  # more are taken for a constant, and digested until they change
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


class _TooLarge(Exception):
    pass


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
        self._row = self._path = ""
        self._is_stock = self._is_covered = self._is_vouched_for = False
        self._depth = self._handles = self._values_left = self._bytes_left = 0
        self.roots = [self._add_row(type(root).__name__, root) for root in roots]
        for name, root in zip(self.roots, roots, strict=True):
            self._is_covered |= rules.are_layers and kinds.saves_itself(type(root))
            self._is_stock, self._is_vouched_for = rules.is_stock(root), self._is_covered
            self._fill_row(name, root)

    def is_within(self, path: str, rows: Collection[str]) -> bool:
        """Return whether a path is one of these rows, or a part of one."""
        while path and path not in self.rows:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        return path in rows

    def child(self, label: str, value: Any) -> Node:
        self._spend(values=1)
        if type(value) in SCALARS:
            if type(value) is int and kinds.is_raw_handle(label, value):
                return self._gap(self._path + label, ["handle", "a handle"])
            return value
        name = self.names.get(id(value))
        if name is None and kinds.is_never_saved(value):
            return ["fixed", type(value).__name__]
        if name is None and (isinstance(value, _IMMUTABLE) or kinds.is_code(value)):
            self._note_code(value)
            outer, self._path = self._path, self._path + label
            node, self._path = self.node(value), outer
            return node
        if name is None:
            self._fill_row(name := self._add_row(self._path + label, value), value)
        self.holders[name].add(self._row)
        return ["ref", name]

    def data(self, array: np.ndarray) -> Node:
        self._spend(size=array.nbytes)
        if array.nbytes <= _MOST_BYTES_IN_A_ROW:
            return super().data(array)
        self.buffers[self._row][digest := digest_array(array)] = array
        return ["buffer", digest]

    def object(self, value: Any) -> Node:
        kind, rules = type(value), self._rules
        saves_itself, is_root = kinds.saves_itself(kind), not self._depth
        if self._is_stock and self._depth > _DEEPEST_STOCK_OBJECT + _is_space(value):
            return self._gap(self._path, ["unread", f"a {kind.__name__}"])
        if rules.is_shared and not is_root and kinds.is_environment(value):
            return ["fixed", kind.__name__]  # an environment's state is its own, whoever lists it
        state = self._own_state(value) if saves_itself and self._with_states else []
        mark, was_vouched_for = (
            (len(self.rows), len(self.gaps), self._handles),
            self._is_vouched_for,
        )
        self._depth += 1
        self._is_vouched_for |= saves_itself and kinds.package_of(kind.state_dict) != _OURS
        fields = {} if saves_itself and self._is_stock else self.fields(value)
        self._depth, self._is_vouched_for = self._depth - 1, was_vouched_for
        has_handles, has_gaps = self._handles > mark[2], len(self.gaps) > mark[1]
        if (has_handles or has_gaps) and not (rules.are_layers or is_root or saves_itself):
            package = kinds.package_of(kind)
            if kinds.is_installed(package) and package not in ("torch", "types", "gymnasium"):
                self._take_back(*mark[:2])
                return self._gap(
                    self._path, ["handle" if has_handles else "unread", f"a {kind.__name__}"]
                )
        return ["object", kinds.code_name(kind), fields, *state]

    def fields(self, value: Any) -> dict[str, Node]:
        lists = (vars(kind).get("never_saved") for kind in type(value).__mro__)
        never_saved = (name for names in lists if isinstance(names, tuple | list) for name in names)
        skipped, found = {*self._rules.skipped(value), *never_saved}, {}
        is_root = self._depth == 1 and self._row in self.roots
        describe = self._within_limits if is_root else self.child
        is_module = isinstance(value, loaded("torch.nn", "Module"))
        if _is_space(value):
            repr(value)  # a Box keeps the text that this makes, which is no change of state
        for name, each in kinds.attributes(value).items():
            is_idle_hook = is_module and "_hooks" in name and not each and not self._was_there(each)
            if not (
                name in skipped
                or is_idle_hook
                or (kinds.is_never_saved(each) and id(each) not in self._outside)
            ):
                first = len(self.rows)
                found[name] = describe(f".{name}", each)
                if is_root:
                    self.spans[f".{name}"] = slice(first, len(self.rows))
        return found

    def array(self, value: Any) -> Node:
        base = value.base
        is_view = type(base) is np.ndarray and (value.flags.writeable or id(base) in self.names)
        if is_view and self._may_be_viewed(base) and not base.dtype.hasobject:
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
        """An opaque value can be compared by its digest. An unread one, or a handle, cannot."""
        kind = type(value)
        text = f"a {kind.__name__}"
        if isinstance(value, np.memmap) and not value.flags.writeable:
            return ["fixed", f"{value.filename} {value.shape} {digest_array(value.flat[:256])}"]
        if kind.__name__ == "MjData":  # the rest follows from these, or counts the solver's time
            parts = [np.ravel(getattr(value, name, 0)) for name in _MUJOCO_STATE]
            return self._gap(self._path, ["opaque", text, digest_array(np.concatenate(parts))])
        if kind.__name__ == "MjModel" and self._is_stock:
            return ["fixed", text]
        if not kinds.is_handle_class(kind):
            return self._gap(self._path, self._summary(value, text))
        if isinstance(value, kinds.FILES):
            with suppress(OSError):  # a pipe, or text that is being iterated over
                if (
                    value.closed
                    or (value.seekable() and not value.readable())
                    or value.fileno() < 3
                ):
                    self._handles += 1
                    return ["fixed", "a file that is not read"]
                if not value.writable():
                    return ["file", text, value.tell()]
        return self._gap(self._path, ["handle", text])

    def _items(self, items: Iterable[Any]) -> list[Node]:
        items = list(items)
        self._spend(values=len(items) // 2)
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
        outer, self._row, self._path = (self._row, self._path), name, name
        self._note_code(value)
        if self._is_stock:
            self.stock.add(name)
        if self._is_covered:
            self.covered.add(name)
        if name in self.roots:
            node = self.object(value)
            if not kinds.is_plain_class(type(value)):  # it has only its attributes to show
                self._gap(name, ["unread", f"a native {type(value).__name__}"])
        self.rows[name] = json.dumps(node or self.node(value))
        self._row, self._path = outer

    def _within_limits(self, label: str, value: Any) -> Node:
        """Describe an attribute of a root. One that is too large only gets a digest."""
        start, summary = self._start, None
        first = start.rows.get(start.names.get(id(value), "")) if start else None
        if first and TOO_LARGE in first[:80] and id(value) not in self.names:
            summary = self._summary(value, TOO_LARGE)
        if not (summary and first == json.dumps(summary) and (self._is_stock or len(summary) > 2)):
            mark = len(self.rows), len(self.gaps)
            place = self._row, self._path, self._depth, self._is_vouched_for
            self._values_left = MOST_VALUES if start else _MOST_VALUES_AT_START
            self._values_left = _MOST_STOCK_VALUES if self._is_stock else self._values_left
            self._bytes_left = MOST_BYTES
            try:
                return self.child(label, value)
            except (_TooLarge, RecursionError) as error:
                self._take_back(*mark)
                self._row, self._path, self._depth, self._is_vouched_for = place
                is_constant = not start and self._bytes_left >= 0 and type(error) is _TooLarge
        else:
            is_constant = start is not None and start.names[id(value)] not in start.gaps
        name, summary = (
            self._add_row(self._path + label, value),
            summary or self._summary(value, TOO_LARGE),
        )
        self._fill_row(name, value, summary)
        if self._is_stock or not is_constant:
            self._gap(name, summary)
        self.holders[name].add(self._row)
        return ["ref", name]

    def _summary(self, value: Any, text: str) -> Node:
        digest = None if self._is_stock else digest_pickle(value)
        return ["opaque", text, digest] if digest else ["unread", text]

    def _own_state(self, value: Any) -> list[Node]:
        """Describe what ``state_dict`` gives, as a copy that shares nothing with the object."""
        try:
            return [_OwnState(self).child("", value.state_dict())]
        except (NotPlain, RecursionError) as error:
            self.gaps[f"{self._path}.state_dict()"] = ["unread", f"{error!s:.60}"]
            return []

    def _gap(self, path: str, node: Node) -> Node:
        self._handles += node[0] == "handle"
        if not self._is_vouched_for:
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

    def _was_there(self, value: Any) -> bool:
        return self._start is not None and id(value) in self._start.names

    def _may_be_viewed(self, base: Any) -> bool:
        return not self._rules.is_shared and id(base) not in self._outside


class _OwnState(Describer):
    """Describes the result of a ``state_dict``, and leaves its large arrays with the table."""

    def __init__(self, table: Table) -> None:
        self.device, self._buffers = table.device, table.buffers[table._row]

    def data(self, array: np.ndarray) -> Node:
        if array.nbytes <= _MOST_BYTES_IN_A_ROW:
            return super().data(array)
        self._buffers[digest := digest_array(array)] = array
        return ["buffer", digest]


def _is_space(value: Any) -> bool:
    return isinstance(value, loaded("gymnasium", "Space"))
