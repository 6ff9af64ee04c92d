"""Makes values from their nodes. It imports nothing that a node names, and calls no constructor."""

import base64
import json
import random
import weakref
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from importlib import import_module
from pathlib import Path
from types import CellType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.kinds import code_name, loaded
from a2c_ppo_acktr.state.nodes import CONTAINERS, Node, NotPlain, encode

MISSING: Any = object()
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_COMMON = (int, float, bool, str, SimpleNamespace, *CONTAINERS.values())


class NotRestored(Exception):
    """Says why something cannot go on exactly where it was, as the end of a sentence about it."""


def decode(text: str) -> Any:
    """Return the value that ``nodes.encode`` described."""
    return Builder().child(json.loads(text))


class Builder:
    """Builds a tree of nodes.

    ``code`` holds the classes and functions that a node may name. With ``any_class``, a node may
    also name any plain class that exists already.
    """

    device = "cpu"

    def __init__(self, code: Iterable[Any] = (), any_class: bool = False) -> None:
        self._code = {code_name(each): each for each in (*_COMMON, *code)}
        self._code = {name.rpartition(":")[2]: x for name, x in self._code.items()} | self._code
        self._any_class = any_class
        self._inner = {  # the code of functions that others define, and those others
            code_name(inner): (inner, each)
            for each in self._code.values()
            if any_class and isinstance(each, FunctionType)
            for inner in kinds.inner_code(each.__code__)
        }

    def child(self, node: Node, present: Any = MISSING) -> Any:
        """Build a part of a value. ``present`` is what stands in its place now."""
        return self.build(node, present) if isinstance(node, list) else node

    def data(self, node: Node) -> bytes:
        return base64.b64decode(node)

    def may_bind(self, owner: Any, name: str) -> bool:
        """Return whether a node may name this method of this object."""
        return False

    def admit(self, code: Any, method: str = "") -> None:
        """Raise if a node may not name this class or its method, or what this function defines."""

    def build(
        self,
        node: Node,
        present: Any = MISSING,
        target: Any = MISSING,
        note: Callable[[Any], Any] = lambda made: made,
    ) -> Any:
        """Return the value of a node: ``target``, changed in place, if that can be done.

        ``note`` is given a new object before its parts are built, since they may refer to it.
        """
        match node:
            case [str(kind), *_] if kind in CONTAINERS:
                if type(target) is not CONTAINERS[kind] or _has_other_bound(target, node):
                    target = MISSING
                return self._container(node, CONTAINERS[kind], present, target, note)
            case ["subclass", name, fields, items]:
                kind = self._class(name, present, CONTAINERS[items[0]])
                target = (
                    target if type(target) is kind and not isinstance(target, tuple) else MISSING
                )
                made = self._container(items, kind, present, target, note)
                if fields is None:
                    object.__setattr__(made, "__dict__", made)
                self.set_fields(made, fields or {}, present)
                return made
            case ["over", inner]:
                return self._over(inner, present)
            case ["object", *_]:
                return self.object(node, present, target, note)
            case ["array" | "transposed" | "objects", *_]:
                made = self._array(node)
                if not (_is_like(target, made) and target.flags.writeable):
                    return made
                target[...] = made
                return target
            case ["tensor", array, *extras]:
                as_it_is = {"requires_grad": getattr(target, "requires_grad", False)}
                return self._tensor(array, extras[0] if extras else as_it_is, target)
            case ["view", base, shape, strides, offset, dtype]:
                base = self.child(base)
                if isinstance(base, loaded("torch", "Tensor")):
                    return base.as_strided(shape, strides, offset)
                if np.dtype(dtype).hasobject or base.dtype.hasobject:
                    raise NotRestored("holds a view of Python objects")
                return np.ndarray(shape, dtype, base, offset, strides)
            case ["Generator" | "RandomState" | "Random" | "torch.Generator", *_]:
                return self._generator(node, target)
            case ["DataFrame" | "Series" | "Index", *_]:
                made = self._frame(node)
                if type(target) is not type(made) or node[0] == "Index":
                    return made
                type(made).__init__(target, made)
                return target
            case ["code" | "function" | "cell" | "method" | "partial", *_]:
                return self._callable(node, present, target, note)
            case ["bytearray", data] if type(target) is bytearray:
                target[:] = self.data(data)
                return target
        return self._simple(node)

    def object(self, node: Node, present: Any, target: Any, note: Callable[[Any], Any]) -> Any:
        kind = self._class(node[1], present if target is MISSING else target, object)
        if type(target) is not kind:
            # Such an object may own what a file could not give it, or run code on what it holds.
            is_active = kinds.saves_itself(kind) and kinds.is_installed(kinds.package_of(kind))
            if hasattr(kind, "__del__") or is_active or not kinds.is_plain_class(kind):
                raise NotRestored(f"held a {kind.__name__}, which cannot be made again")
            target = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            if isinstance(target, module := loaded("torch.nn", "Module")):
                module.__init__(target)  # a table leaves out the hooks that it does not have
        self.set_fields(note(target), node[2], present)
        return target

    def set_fields(self, target: Any, fields: Mapping[str, Node], present: Any) -> None:
        """Set attributes in their saved order, past any property or ``__setattr__``."""
        before = kinds.attributes(present)
        for name, node in fields.items():
            value = self.field(name, node, before.get(name, MISSING))
            if value is MISSING:
                continue
            if isinstance(getattr(type(target), name, None), MemberDescriptorType):
                object.__setattr__(target, name, value)
            else:
                vars(target).pop(name, None)
                vars(target)[name] = value

    def field(self, name: str, node: Node, present: Any) -> Any:
        return self.child(node, present)

    def _over(self, node: Node, present: Any) -> Any:
        """Build a node over the present value, which stays if it is equal or is a handle."""
        with suppress(NotPlain):
            if kinds.is_handle_class(type(present)) or encode(present) == json.dumps(node):
                return present
        if isinstance(node, list) and node[0] not in ("array", "transposed", *CONTAINERS):
            return self.build(node, present, present)
        return self.child(node, present)

    def _class(self, name: str, present: Any, base: type) -> Any:
        """Find a class among those that exist. An empty name means that of ``present``."""
        if present is not MISSING and name in (
            "",
            type(present).__qualname__,
            code_name(type(present)),
        ):
            return type(present)
        if name not in self._code and (self._any_class or base in (Enum, tuple)):
            waiting = [base]
            for kind in waiting:
                waiting += type.__subclasses__(kind)
                if kind.__qualname__ == name.partition(":")[2] and code_name(kind) == name:
                    if base not in (Enum, tuple):
                        self.admit(kind)
                    self._code[name] = kind  # the latest definition counts
        found = self._code.get(name)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise NotRestored(f"held a {name}, which is no longer defined")
        return found

    def _items(self, nodes: list[Node], present: Any) -> list[Any]:
        olds = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        return [self.child(node, olds.get(index, MISSING)) for index, node in enumerate(nodes)]

    def _container(
        self, node: Node, kind: Any, present: Any, target: Any, note: Callable[[Any], Any]
    ) -> Any:
        base: Any = CONTAINERS[node[0]]
        if base in (tuple, frozenset):
            return base.__new__(kind, self._items(node[1], present))
        if target is MISSING:
            target = base.__new__(kind)
            if base is deque:
                deque.__init__(target, (), node[2])
        note(target)
        if not issubclass(base, dict):
            items = self._items(node[1], present)
            base.clear(target)
            (set.update if base is set else base.extend)(target, items)
            return target
        if base is defaultdict:
            factory = ["code", f"builtins:{node[1]}"] if isinstance(node[1], str) else node[1]
            target.default_factory = self.child(
                factory, getattr(present, "default_factory", MISSING)
            )
            node = node[2]
        olds = dict(present) if isinstance(present, dict) else {}
        keys = [self.child(key) for key, _ in node[1]]
        items = [
            self.child(pair[1], olds.get(k, MISSING)) for k, pair in zip(keys, node[1], strict=True)
        ]
        base = OrderedDict if base is OrderedDict else dict
        base.clear(target)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(target, key, item)
        return target

    def _array(self, node: Node) -> Any:
        if node[0] == "transposed":
            return self._array(node[1]).T.copy(order="F")
        if node[0] == "objects":
            return np.fromiter(self._items(node[2], ()), object).reshape(node[1])
        _, dtype, shape, data = node
        flat = np.frombuffer(self.data(data), np.lib.format.descr_to_dtype(self.child(dtype)))
        return flat[0] if shape is None else flat.reshape(shape).copy()

    def _tensor(self, array: Node, extras: Mapping[str, Node], target: Any) -> Any:
        torch = import_module("torch")
        if array is not None:
            made = torch.from_numpy(self._array(array)).clone()  # torch aligns its own memory
            made = made.view(torch.bfloat16) if extras.get("is_bfloat16") else made
            if not (isinstance(target, torch.Tensor) and target.is_leaf):
                target = made.to(extras.get("device", self.device))
                target = torch.nn.Parameter(target, False) if extras.get("is_parameter") else target
            elif _is_like(target, made):
                target.detach().copy_(made)
            else:
                target.data = made.to(target.device)
            target.grad = self.child(extras.get("grad"))
        target.requires_grad_(extras.get("requires_grad", False))
        for hook in extras.get("hooks", [])[len(target._backward_hooks or ()) :]:
            target.register_hook(self.child(hook))
        return target

    def _generator(self, node: Node, target: Any) -> Any:
        kind, *parts = node
        if kind == "torch.Generator":
            torch, state = import_module("torch"), Builder().child(parts[1])
            if not isinstance(target, torch.Generator):
                target = torch.Generator(parts[0] if torch.cuda.is_available() else "cpu")
            if target.device.type != torch.device(parts[0]).type:  # each kind has its own algorithm
                return target.manual_seed(zlib.crc32(state.numpy()))
            return target.set_state(state)
        state, *spawning = map(Builder().child, parts)
        made: Any = random.Random()
        if kind != "Random":
            bits = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
            seeds = [np.random.SeedSequence(**each) for each in spawning]
            made = getattr(np.random, kind)(getattr(np.random, bits)(*seeds))
        if type(target) is type(made):
            if spawning:
                seeds = target.bit_generator.seed_seq
                seeds.spawn(max(0, spawning[0]["n_children_spawned"] - seeds.n_children_spawned))
            made = target
        kinds.set_generator_state(made, state)
        return made

    def _callable(self, node: Node, present: Any, target: Any, note: Callable[[Any], Any]) -> Any:
        match node:
            case ["code", name]:
                is_there = present is not MISSING and kinds.is_code(present)
                return present if is_there and code_name(present) == name else self._code[name]
            case ["cell", *content]:
                target = note(target if type(target) is CellType else CellType())
                for each in content:
                    old = present.cell_contents if type(present) is CellType else MISSING
                    target.cell_contents = self.child(each, old)
                return target
            case ["function", name, captured, defaults]:
                model = (
                    present
                    if type(present) is FunctionType and name in ("", code_name(present))
                    else None
                )
                code, home = (model.__code__, model) if model else self._inner[name]
                if not model:
                    self.admit(home)
                olds = model.__closure__ if model else [MISSING] * len(code.co_freevars)
                cells = map(self.child, (captured[each] for each in code.co_freevars), olds or ())
                made = FunctionType(code, home.__globals__, closure=tuple(cells))
                made.__defaults__, made.__kwdefaults__ = self.child(defaults) or (
                    present.__defaults__,
                    present.__kwdefaults__,
                )
                return made
            case ["method", name, owner]:
                owner = self.child(owner, getattr(present, "__self__", MISSING))
                if name.startswith("__") or not self.may_bind(owner, name):
                    raise NotRestored(f"held the method {name}, which a resume does not bind")
                is_there = getattr(present, "__self__", MISSING) is owner
                if not (is_there and getattr(present, "__name__", "") == name):
                    self.admit(type(owner), name)
                return getattr(owner, name)
        parts = (present.func, present.args, present.keywords) if type(present) is partial else ()
        function, arguments, keywords = self._items(node[1:], parts)
        return partial(function, *arguments, **keywords)

    def _frame(self, node: Node) -> Any:
        pandas = import_module("pandas")

        def column(dtype: str, values: Node) -> Any:
            return pandas.Series(self.child(values), dtype=dtype)

        match node:
            case ["Index", values, names]:
                index = pandas.Index(column(*values) if len(names) == 1 else self.child(values[1]))
                return index.set_names(self._items(names, ()))
            case ["Series", values, index, name]:
                return column(*values).set_axis(self._frame(index)).rename(self.child(name))
        _, columns, index, labels = node
        made = pandas.DataFrame({at: column(*each) for at, each in enumerate(columns)})
        return made.set_axis(self._frame(index)).set_axis(self._frame(labels), axis=1)

    def _simple(self, node: Node) -> Any:
        match node:
            case ["enum", module, name, value]:
                return self._class(f"{module}:{name}", MISSING, Enum)(self.child(value))
            case ["record", module, name, items]:
                kind, values = self._class(f"{module}:{name}", MISSING, tuple), self.child(items)
                added = [kind._field_defaults[each] for each in kind._fields[len(values) :]]
                return tuple.__new__(kind, (*values, *added))
            case ["weakref", referent] if referent is not None:
                return weakref.ref(self.child(referent))
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["range" | "slice" as kind, *parts]:
                return (range if kind == "range" else slice)(*self._items(parts, ()))
            case ["path", text]:
                return Path(text)
            case ["bytes" | "bytearray" as kind, data]:
                return (bytes if kind == "bytes" else bytearray)(self.data(data))
        raise NotRestored(f"held {node[1]}, which cannot be made from data")


def _has_other_bound(container: Any, node: Node) -> bool:
    return isinstance(container, deque) and container.maxlen != node[2]


def _is_like(target: Any, made: Any) -> bool:
    is_same_kind = isinstance(target, type(made)) and not isinstance(made, np.generic)
    return is_same_kind and (target.shape, target.dtype) == (made.shape, made.dtype)
