"""Describes a value as JSON data: a scalar as itself, and any other as ``[kind, details...]``."""

import base64
import json
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.kinds import SCALARS, code_name, loaded

Node = Any
CONTAINERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (list, tuple, set, frozenset, deque, Counter, OrderedDict, defaultdict, dict)
}


class NotPlain(TypeError):
    """The value holds something that data cannot describe."""


def encode(value: Any) -> str:
    """Return JSON from which ``rebuild.decode`` makes a copy. Aliases become separate copies."""
    try:
        return json.dumps(Describer().child("", value))
    except RecursionError:
        raise NotPlain("a value that holds itself") from None


class Describer:
    """Describes a value as a tree. A subclass can describe the parts in another way."""

    device = "cpu"  # tensors here are restored to the device that the run then has

    def child(self, label: str, value: Any) -> Node:
        """Describe a part of a value. ``label`` is how Python reaches it: ``.name`` or ``[0]``."""
        return value if type(value) in SCALARS else self.node(value)

    def data(self, array: np.ndarray) -> Node:
        """Describe the bytes of an array."""
        return base64.b64encode(array.tobytes()).decode()

    def other(self, value: Any) -> Node:
        """Describe a value that cannot be built from data."""
        raise NotPlain(f"a {type(value).__name__}")

    def node(self, value: Any) -> Node:
        """Describe a value that is not a scalar."""
        kind = type(value)
        if CONTAINERS.get(kind.__name__) is kind:
            return self._container(value, kind)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self.array(value)
        if kind is weakref.ref:
            return ["weakref", self.child("()", value())]
        if kinds.is_stateless(value):
            return ["fixed", kind.__name__]
        if kind in (np.random.Generator, np.random.RandomState, random.Random):
            return _generator(value)
        if kinds.is_code(value):
            return ["code", code_name(value)]
        if isinstance(value, loaded("torch", "Tensor")):
            return self.tensor(value)
        for describe in (self._simple, self._callable, self._frame):
            if node := describe(value):
                return node
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return [
                "record",
                kinds.module_of(kind),
                kind.__qualname__,
                self._container(value, tuple),
            ]
        if base := next((each for each in CONTAINERS.values() if isinstance(value, each)), None):
            is_its_own_dict = getattr(value, "__dict__", None) is value
            items = self._container(value, base)
            return [
                "subclass",
                code_name(kind),
                None if is_its_own_dict else self.fields(value),
                items,
            ]
        return self.object(value) if kinds.is_plain_class(kind) else self.other(value)

    def object(self, value: Any) -> Node:
        """Describe an object by its class and its attributes."""
        return ["object", code_name(type(value)), self.fields(value)]

    def fields(self, value: Any) -> dict[str, Node]:
        return {
            name: self.child(f".{name}", each) for name, each in kinds.attributes(value).items()
        }

    def array(self, value: Any) -> Node:
        if value.dtype == object:
            return ["objects", list(value.shape), self._items(value.flat)]
        if value.dtype.hasobject or not value.itemsize:
            return self.other(value)
        if value.ndim and value.flags.fnc:  # the layout decides how sums are rounded
            return ["transposed", Describer.array(self, value.T)]
        shape = list(value.shape) if type(value) is np.ndarray else None
        dtype = Describer().child("", np.lib.format.dtype_to_descr(value.dtype))
        return ["array", dtype, shape, self.data(value)]

    def tensor(self, value: Any, with_data: bool = True) -> Node:
        torch, extras = sys.modules["torch"], dict[str, Node]()
        if value.layout != torch.strided:
            return self.other(value)
        if value.is_leaf and value.requires_grad:
            extras["requires_grad"] = True
        if value._backward_hooks:
            extras["hooks"] = self._items(value._backward_hooks.values())
        if not with_data or value.is_meta:
            return ["tensor", None, extras]
        if isinstance(value, torch.nn.Parameter):
            extras["is_parameter"] = True
        if value.is_leaf and value.grad is not None:
            extras["grad"] = self.child(".grad", value.grad)
        if value.device.type != self.device.partition(":")[0]:
            extras["device"] = str(value.device)
        if value.dtype == torch.bfloat16:  # which numpy lacks
            extras["is_bfloat16"], value = True, value.detach().view(torch.int16)
        return ["tensor", Describer.array(self, value.numpy(force=True)), extras]

    def _items(self, items: Iterable[Any]) -> list[Node]:
        items = list(items)
        if SCALARS.issuperset(map(type, items)):
            return items
        return [self.child(f"[{index}]", item) for index, item in enumerate(items)]

    def _container(self, value: Any, kind: type) -> Node:
        if issubclass(kind, dict):
            pairs, items = list[Node](), list(value.items())  # a thread may be changing it
            for key, (_, item) in zip(self._items(k for k, _ in items), items, strict=True):
                if type(item) is int or type(item) not in SCALARS:
                    label = json.dumps(key) if type(key) in SCALARS else f"#{len(pairs)}"
                    item = self.child(f"[{label}]", item)
                pairs.append([key, item])
            if kind is defaultdict:
                factory = self.child(".default_factory", value.default_factory)
                return ["defaultdict", factory, ["dict", pairs]]
            return [kind.__name__, pairs]
        if kind is deque:
            return ["deque", self._items(value), value.maxlen]
        if kind in (set, frozenset):  # in an order that does not depend on its past
            return [kind.__name__, sorted(self._items(value), key=json.dumps)]
        return [kind.__name__, self._items(value)]

    def _simple(self, value: Any) -> Node:
        kind = type(value)
        if isinstance(value, Enum):
            return ["enum", kinds.module_of(kind), kind.__qualname__, self.child("", value.value)]
        if kind is loaded("torch", "Generator"):
            return ["torch.Generator", str(value.device), Describer().node(value.get_state())]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind in (range, slice):
            return [kind.__name__, *self._items((value.start, value.stop, value.step))]
        if kind is type(Path()):
            return ["path", str(value)]
        if kind in (bytes, bytearray):
            return [kind.__name__, self.data(np.frombuffer(bytes(value), np.uint8))]
        return None

    def _callable(self, value: Any) -> Node:
        kind = type(value)
        if kind is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            captured = {name: self.child(f".{name}", cell) for name, cell in cells}
            defaults = self.child(".__defaults__", (value.__defaults__, value.__kwdefaults__))
            return ["function", code_name(value), captured, defaults]
        if kind is CellType:
            with suppress(ValueError):  # not yet assigned
                return ["cell", self.child("", value.cell_contents)]
            return ["cell"]
        if kind in (MethodType, type(len)):
            return ["method", value.__name__, self.child(".__self__", value.__self__)]
        if kind is partial:
            return ["partial", *self._items((value.func, value.args, value.keywords))]
        return None

    def _frame(self, value: Any) -> Node:
        """Describe pandas's tables by their columns. Their attributes are mostly caches."""
        if isinstance(value, loaded("pandas", "DataFrame")):
            columns = [self._column(column) for _, column in value.items()]
            return ["DataFrame", columns, self._frame(value.index), self._frame(value.columns)]
        if isinstance(value, loaded("pandas", "Series")):
            name = self.child(".name", value.name)
            return ["Series", self._column(value), self._frame(value.index), name]
        if isinstance(value, loaded("pandas", "Index")):
            return ["Index", self._column(value), self._items(value.names)]
        return None

    def _column(self, column: Any) -> Node:
        values = column.to_numpy()
        if values.dtype.hasobject:
            return [str(column.dtype), ["list", self._items(values)]]
        return [str(column.dtype), Describer.array(self, values)]


def _generator(value: Any) -> Node:
    node = [type(value).__name__, Describer().node(kinds.generator_state(value))]
    seeds: Any = getattr(getattr(value, "bit_generator", None), "seed_seq", None)
    if getattr(seeds, "n_children_spawned", 0):  # ``spawn`` counts apart from the state
        node.append(Describer().node(seeds.state))
    return node
