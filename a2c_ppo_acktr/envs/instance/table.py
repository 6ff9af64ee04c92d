"""Describes all that can be reached from some objects, as a flat table of text.

Two tables are equal if the objects hold equal values and share them in the same way. So a table
both saves a state and checks a restore.
"""

import copyreg
import json
import struct
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics

from a2c_ppo_acktr.envs.handles import is_raw_handle, package_of
from a2c_ppo_acktr.envs.instance import opaque
from a2c_ppo_acktr.envs.plain_data import NotPlain, encode, is_tensor

ITEMS = "[:]"  # the one child of a container that is described as a whole
# Gymnasium's notes on how an environment was built.
BOOKKEEPING = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
_SCALARS = frozenset({type(None), bool, int, float, str})
_MANY = 256  # items of a container, or 16 bytes each of other data, that only a digest describes
_MOST_NODES, _DEEPEST = 20_000, 60


class Node(NamedTuple):
    """``kind`` is one of these, and a child's path is its parent's with a label added.

    data, bulk: plain data, as JSON or as a digest.   same: the object at the path in ``text``.
    object, list, dict, tuple, function, method, view, partial: made of their children.
    opaque: can be compared, but not built.   file: a place in one.   unchecked: neither.
    """

    kind: str
    text: str
    labels: tuple[str, ...] = ()


class Table:
    def __init__(
        self,
        roots: Mapping[str, Any],
        shared: "Table | None" = None,
        layers: Mapping[str, Any] | None = None,
    ) -> None:
        """Roots that are among ``layers`` are walked, and the other layers only referred to."""
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Any] = {}
        self.spans: dict[str, slice] = {}  # each root's nodes
        self._is_shared, self._layers = layers is None, layers or {}
        self.outside = dict(self._layers)  # what links may reach beside the table's own paths
        if shared:
            self.outside |= {f"shared {path}": shared.values[path] for path in shared.seen.values()}
        self.seen: dict[int, str] = {id(value): path for path, value in self.outside.items()}
        self._shared_memory: set[int] = shared._shared_memory if shared else set()
        self._wholes: list[tuple[str, Any]] = []
        for name, value in roots.items():
            start = len(self.nodes)
            self._add(name, value, 0)
            self.spans[name] = slice(start, len(self.nodes))
        self._note_borrowed_items()

    def digests(self) -> dict[str, str]:
        nodes = list(self.nodes.values())
        return {name: opaque.digest_text(repr(nodes[span])) for name, span in self.spans.items()}

    def _add(self, path: str, value: Any, depth: int) -> None:
        self.values[path] = value
        if type(value) in _SCALARS:
            self.nodes[path] = _scalar(path, value)
        elif (owner := self.seen.get(id(value), path)) != path:
            self.nodes[path] = Node("same", owner)
        elif depth > _DEEPEST or len(self.nodes) > _MOST_NODES:
            self.nodes[path] = Node("unchecked", "too large to follow")
        elif node := _immutable(value):
            self.nodes[path] = node
        else:
            self.seen[id(value)] = path
            kind, text, children = self._describe(path, value)
            self.nodes[path] = Node(kind, text, tuple(children))
            for label, child in children.items():
                if label == ITEMS:
                    self.nodes[path + label], self.values[path + label] = child
                else:
                    self._add(path + label, child, depth + 1)

    def _describe(self, path: str, value: Any) -> tuple[str, str, dict[str, Any]]:
        kind, name = type(value), opaque.name_of(type(value))
        if found := opaque.describe_special(value):
            return *found, {}
        if kind is np.ndarray or is_tensor(value):
            return self._array(value)
        if isinstance(value, list | deque | tuple | dict):
            return self._container(path, value)
        if kind is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return "function", opaque.name_of(value), dict(_filled(cells))
        if kind in (MethodType, type(len)):
            return "method", value.__name__, {".__self__": value.__self__}
        if kind is partial:
            parts = ("func", "args", "keywords")
            return "partial", "", {f".{part}": getattr(value, part) for part in parts}
        if self._is_shared and _is_environment(value):
            return "opaque", name, {}  # an environment's state is its own, whoever lists it
        if _is_python_object(value):
            skipped = bookkeeping(value) if path in self._layers else ()
            found_items = attributes(value).items()
            return "object", name, {f".{k}": v for k, v in found_items if k not in skipped}
        return *_leaf(value)[:2], {}

    def _array(self, value: Any) -> tuple[str, str, dict[str, Any]]:
        """Shared data is laid out anew on its way to a worker, so there only its values count."""
        is_numpy = type(value) is np.ndarray
        base = value.base if is_numpy else value._base
        if self._is_shared:
            self._shared_memory |= {id(value), id(base)}
        if is_numpy and (value.dtype.hasobject or value.dtype.names):
            return *_leaf(value)[:2], {}
        if base is not None and id(base) not in self._shared_memory:
            if not is_numpy:
                place = [list(value.shape), list(value.stride()), value.storage_offset()]
                return "view", json.dumps(place), {".base": base}
            if type(base) is np.ndarray and (value.flags.writeable or id(base) in self.seen):
                offset = value.ctypes.data - base.ctypes.data
                place = [value.shape, value.strides, offset, value.dtype.str]
                return "view", json.dumps(place), {".base": base}
        if is_numpy and value.nbytes > 16 * _MANY:
            return "bulk", opaque.digest_array(value), {}
        return *_leaf(value)[:2], {}

    def _container(self, path: str, value: Any) -> tuple[str, str, dict[str, Any]]:
        is_dict = isinstance(value, dict)
        kind = "dict" if is_dict else "tuple" if isinstance(value, tuple) else "list"
        longest = value.maxlen if isinstance(value, deque) else None
        is_its_own_dict = getattr(value, "__dict__", None) is value
        text = json.dumps([opaque.name_of(type(value)), longest, is_its_own_dict])
        extras = {f".{name}": item for name, item in attributes(value).items()}
        extras = {} if is_its_own_dict else extras
        items = list(value.items() if is_dict else value)
        if len(items) > _MANY and (digest := opaque.digest_pickle(items)):
            self._wholes.append((path, value.values() if is_dict else items))
            return kind, text, {ITEMS: (Node("bulk", digest), items)} | extras
        if not is_dict and _SCALARS.issuperset(map(type, items)):
            return kind, text, {ITEMS: (Node("data", json.dumps(["list", items])), items)} | extras
        if not is_dict:
            return kind, text, {f"[{index}]": item for index, item in enumerate(items)} | extras
        try:
            return kind, text, {f"[{json.dumps(encode(k))}]": item for k, item in items} | extras
        except NotPlain:
            return *_leaf(value)[:2], {}

    def _note_borrowed_items(self) -> None:
        """A restore would part such an item from its other name, and the check must see that."""
        for path, items in self._wholes:
            ids = enumerate(map(id, items))
            if borrowed := [(at, self.seen[each]) for at, each in ids if each in self.seen]:
                node = self.nodes[path + ITEMS]
                self.nodes[path + ITEMS] = node._replace(text=f"{node.text} {borrowed}")


def bookkeeping(layer: Any) -> frozenset[str]:
    """The attributes that are not its state. In another layer, the clock's name is the user's."""
    has_clock = isinstance(layer, RecordEpisodeStatistics)
    return BOOKKEEPING | {"episode_start_time"} if has_clock else BOOKKEEPING


def attributes(value: Any) -> dict[str, Any]:
    """Those in its ``__dict__`` and in its slots."""
    found = dict(getattr(value, "__dict__", {}))
    names = ["default_factory"] if isinstance(value, dict) else []
    for name in names + _slots(type(value)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def _scalar(path: str, value: Any) -> Node:
    if type(value) is int and is_raw_handle(path.rpartition(".")[2], value):
        return Node("unchecked", "a handle")
    return _leaf(value) if type(value) is str else Node("data", json.dumps(value))


def _immutable(value: Any) -> Node | None:
    """Whether equal ones are the same object makes no difference."""
    kind = type(value)
    owner = getattr(value, "__self__", None) if kind is type(len) else value
    if isinstance(owner, type | ModuleType | None) or (
        kind is FunctionType and not value.__closure__
    ):
        return Node("opaque", opaque.name_of(value))
    if isinstance(value, np.dtype):
        return Node("opaque", repr(value))
    if opaque.is_frozen_data(value) and (node := _leaf(value)).kind in ("data", "bulk"):
        return node
    return None


def _leaf(value: Any) -> Node:
    try:
        text = json.dumps(encode(value))
    except NotPlain:
        digest = opaque.digest_pickle(value)
        name = opaque.name_of(type(value))
        return Node("opaque", f"{name} {digest}") if digest else Node("unchecked", f"a {name}")
    return Node("data", text) if len(text) < 64 * _MANY else Node("bulk", opaque.digest_text(text))


def _filled(cells: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
    for name, cell in cells:
        with suppress(ValueError):  # not yet assigned
            yield f".{name}", cell.cell_contents


def _is_environment(value: Any) -> bool:
    """A schedule or a simulator's client may have ``step`` and ``reset`` too."""
    names = {*dir(type(value)), *getattr(value, "__dict__", ())}
    return {"step", "reset", "action_space"} <= names


def _is_python_object(value: Any) -> bool:
    """Whether its attributes are all of its state. Those of a DataFrame are mostly caches."""
    kind: Any = type(value)
    if package_of(kind) in ("pandas", "polars"):
        return False
    if kind is SimpleNamespace:
        return True
    # A native class shows in a size that its slots do not account for.
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + pointers * struct.calcsize("P")
    return bool(kind.__new__ is object.__new__ and kind.__basicsize__ <= size)


def _slots(kind: type) -> list[str]:
    return copyreg._slotnames(kind) if hasattr(kind, "__slots__") else []  # type: ignore[attr-defined]
