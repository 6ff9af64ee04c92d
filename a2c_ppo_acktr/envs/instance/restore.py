"""Makes live objects equal to a saved table, without running anything that the table names."""

import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from a2c_ppo_acktr.envs.instance.opaque import name_of
from a2c_ppo_acktr.envs.instance.table import ITEMS, Node, Table, attributes, bookkeeping
from a2c_ppo_acktr.envs.plain_data import (
    NotPlain,
    decode,
    generator_state,
    is_seeded_generator,
    is_tensor,
    set_generator_state,
    spawning_state,
)

_MISSING: Any = object()
_COMMON = (int, float, list, tuple, set, dict, deque, Counter, OrderedDict, defaultdict)


class Restorer:
    """What differs is built anew, since the object in its place may be a constant of a library.

    What cannot be built stays as it is; the caller's check then finds it.
    """

    def __init__(
        self,
        saved: Mapping[str, Node],
        bulk: Mapping[str, Any],
        now: Table,
        kept: Collection[str],
        definitions: Collection[Any],
    ) -> None:
        """``kept`` paths keep their present values."""
        self._saved, self._bulk, self._now, self._kept = saved, bulk, now, kept
        self._built = dict(now.outside)
        self._stale = self._find_stale()
        known = [*_COMMON, SimpleNamespace, *map(type, now.values.values()), *definitions]
        self._classes = {name_of(each): each for each in known if isinstance(each, type)}
        self._by_node = {Node("opaque", name_of(each)): each for each in known}
        self._by_node |= {
            node: now.values[path]
            for path, node in now.nodes.items()
            if node.kind in ("opaque", "bulk")
        }

    def fill_layer(self, path: str) -> None:
        layer = self._now.values[path]
        self._fill(layer, path, bookkeeping(layer))

    def _find_stale(self) -> set[str]:
        """The paths that differ, and all that hold or link to one of them."""
        users = defaultdict(list)
        for path, node in self._saved.items():
            if node.kind == "same":
                users[node.text].append(path)
            for label in node.labels:
                users[path + label].append(path)
        stale: set[str] = set()
        waiting = [path for path, node in self._saved.items() if self._now.nodes.get(path) != node]
        while waiting:
            path = waiting.pop()
            if path not in stale and path not in self._kept and path not in self._now.outside:
                stale.add(path)
                waiting += users[path]
        return stale

    def _build(self, path: str) -> Any:
        if path not in self._built:
            present = self._now.values.get(path, _MISSING)
            self._built[path] = present  # for a cycle, and for what cannot be built
            if path in self._stale:
                with suppress(LookupError, NotPlain, TypeError, ValueError, AttributeError):
                    self._built[path] = self._make(path, self._saved[path], present)
        return self._built[path]

    def _need(self, path: str) -> Any:
        if (value := self._build(path)) is _MISSING:
            raise KeyError(path)
        return value

    def _make(self, path: str, node: Node, present: Any) -> Any:
        now = self._now.nodes.get(path)
        own = present if now and now.kind != "same" else _MISSING
        match node.kind:
            case "same":
                return self._need(node.text)
            case "data":
                return _refill(own, decode(json.loads(node.text)))
            case "bulk" if path in self._bulk:
                return _refill(own, decode(self._bulk[path]))
            case "bulk" | "opaque":
                return self._by_node[node]
            case "file":
                own.seek(int(node.text))
            case "view":
                return _view(self._need(f"{path}.base"), *json.loads(node.text))
            case "method":
                return _method(self._need(f"{path}.__self__"), node.text, own)
            case "partial" if isinstance(own, partial):
                arguments, keywords = self._need(f"{path}.args"), self._need(f"{path}.keywords")
                return partial(self._need(f"{path}.func"), *arguments, **keywords)
            case "function" if now and now[:2] == node[:2]:
                for name, cell in zip(own.__code__.co_freevars, own.__closure__, strict=True):
                    if f".{name}" in node.labels:
                        cell.cell_contents = self._need(f"{path}.{name}")
            case "object":
                return self._object(path, node, own)
            case "list" | "dict" | "tuple":
                return self._container(path, node, own)
        return present

    def _object(self, path: str, node: Node, own: Any) -> Any:
        kind = self._class(node.text, own)
        if not hasattr(kind, "__del__"):
            made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        elif type(made := own) is not kind:
            raise KeyError(path)
        self._built[path] = made
        self._fill(made, path)
        return made

    def _container(self, path: str, node: Node, own: Any) -> Any:
        name, longest, is_its_own_dict = json.loads(node.text)
        kind = self._class(name, own)
        if node.kind == "tuple":
            return tuple.__new__(kind, self._items(path, node))
        base: Any = next(
            each for each in (deque, OrderedDict, dict, list) if issubclass(kind, each)
        )
        made = self._built[path] = kind.__new__(kind)
        base.__init__(made, *([(), longest] if base is deque else []))
        for item in self._items(path, node):
            base.__setitem__(made, *item) if node.kind == "dict" else base.append(made, item)
        self._fill(made, path)
        if is_its_own_dict:
            object.__setattr__(made, "__dict__", made)
        return made

    def _items(self, path: str, node: Node) -> list[Any]:
        if ITEMS in node.labels:
            return list(self._need(path + ITEMS))
        labels = [label for label in node.labels if label.startswith("[")]
        items = [self._need(path + label) for label in labels]
        if node.kind != "dict":
            return items
        return list(zip((decode(json.loads(label[1:-1])) for label in labels), items, strict=True))

    def _fill(self, target: Any, path: str, spared: Collection[str] = ()) -> None:
        """Give it the saved attributes in their order, and those that an edit has added."""
        before = attributes(target)
        labels = dict.fromkeys((*self._saved[path].labels, *self._added(path)))
        values = {label[1:]: self._build(path + label) for label in labels if label[0] == "."}
        for name in before.keys() - set(spared) - {"default_factory"}:
            if name in getattr(target, "__dict__", ()):
                del vars(target)[name]
            else:
                object.__delattr__(target, name)
        for name, value in values.items():
            if value is _MISSING:
                continue
            if type(getattr(type(target), name, None)).__name__ == "member_descriptor":
                object.__setattr__(target, name, value)
            else:
                vars(target)[name] = value

    def _added(self, path: str) -> list[str]:
        labels = self._now.nodes[path].labels if path in self._now.nodes else ()
        return [label for label in labels if path + label in self._kept]

    def _class(self, name: str, own: Any) -> Any:
        return type(own) if name_of(type(own)) == name else self._classes[name]


def _refill(own: Any, value: Any) -> Any:
    """Keep the objects that native code or a library may be holding on to."""
    if is_seeded_generator(value) and type(own) is type(value) and not spawning_state(value):
        with suppress(ValueError):  # it draws on another kind of bit generator
            set_generator_state(own, generator_state(value))
            return own
    elif is_tensor(value) and is_tensor(own) and own.is_leaf and own._base is None:
        if type(own) is not type(value) or own.requires_grad or own.device != value.device:
            own.data = value.to(own.device)
            return own
    elif type(value) is np.ndarray and type(own) is np.ndarray and own.shape == value.shape:
        is_foreign = own.base is not None and type(own.base) is not np.ndarray
        if is_foreign and own.flags.writeable and own.dtype == value.dtype:
            own[...] = value
            return own
    return value


def _view(base: Any, shape: Any, strides: Any, offset: int, dtype: str = "") -> Any:
    if is_tensor(base):
        return sys.modules["torch"].as_strided(base, shape, strides, offset)
    if np.dtype(dtype).hasobject:
        raise TypeError(dtype)
    return np.ndarray(shape, dtype, base, offset, strides)


def _method(owner: Any, name: str, own: Any) -> Any:
    if getattr(own, "__self__", None) is owner and own.__name__ == name:
        return own
    if name.startswith("__") or not callable(getattr(type(owner), name)):
        raise AttributeError(name)
    return getattr(owner, name)
