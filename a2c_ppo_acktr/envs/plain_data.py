"""Writes Python and numpy values as JSON data and reads them back exactly, without pickle."""

import base64
import json
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

_AnyGenerator = np.random.Generator | np.random.RandomState | random.Random

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


class NotPlain(TypeError):
    """The value holds something that data cannot describe, or is over the size limit."""


class NotRestored(Exception):
    """From an environment's ``load_state_dict``: why it cannot go on exactly where it was."""


def is_seeded_generator(value: Any) -> bool:
    """The system's entropy passes for a generator, but has no state to save."""
    return isinstance(value, _AnyGenerator) and not isinstance(value, random.SystemRandom)


def is_tensor(value: Any) -> bool:
    """Without importing torch: if nobody has, there is no tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def generator_state(generator: _AnyGenerator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_generator_state(generator: _AnyGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def spawning_state(generator: _AnyGenerator) -> dict[str, Any] | None:
    """``spawn`` counts its children apart from the generator's state. None if it has had none."""
    seeds: Any = isinstance(generator, np.random.Generator) and generator.bit_generator.seed_seq
    return seeds.state if getattr(seeds, "n_children_spawned", 0) else None


def encode(value: Any, limit: float = float("inf")) -> Any:
    """Return JSON data. ``limit`` counts items, and 16 bytes of an array as one item."""
    if type(value) in _SCALARS:
        return value
    remaining = limit

    def visit(item: Any) -> Any:
        nonlocal remaining
        kind = type(item)
        remaining -= 1 + (item.nbytes / 16 if kind is np.ndarray else 0)
        if remaining < 0:
            raise NotPlain("too large")
        if kind in _SCALARS:
            return item
        if kind in (list, tuple):
            return [kind.__name__, list(map(visit, item))]
        if kind is deque:
            return ["deque", list(map(visit, item)), item.maxlen]
        if kind in (set, frozenset):  # in an order that does not depend on its past
            return [kind.__name__, sorted(map(visit, item), key=json.dumps)]
        if kind in (dict, Counter, OrderedDict):
            return [kind.__name__, [[visit(key), visit(entry)] for key, entry in item.items()]]
        if kind is defaultdict and item.default_factory in _DEFAULTS.values():
            return ["defaultdict", item.default_factory.__name__, visit(dict(item))]
        if isinstance(item, Enum):
            return ["enum", kind.__module__, kind.__qualname__, visit(item.value)]
        if isinstance(item, tuple) and hasattr(kind, "_fields"):
            return ["record", kind.__module__, kind.__qualname__, visit(tuple(item))]
        if kind is complex:
            return ["complex", item.real, item.imag]
        if kind is range:
            return ["range", item.start, item.stop, item.step]
        if kind is type(Path()):
            return ["path", str(item)]
        if kind in (bytes, bytearray):
            return [kind.__name__, base64.b64encode(item).decode()]
        if kind is np.ndarray and item.flags.fnc:  # the layout decides how sums are rounded
            return ["transposed", visit(item.T)]
        is_numpy = kind is np.ndarray or isinstance(item, np.generic)
        if is_numpy and item.dtype.kind in "biufcUSmM" and item.itemsize:
            shape = list(item.shape) if kind is np.ndarray else None
            return ["array", item.dtype.str, shape, base64.b64encode(item.tobytes()).decode()]
        if kind is np.random.Generator and type(item.bit_generator) in _BIT_GENERATORS.values():
            seeds = spawning_state(item)
            return ["Generator", visit(generator_state(item)), *([visit(seeds)] if seeds else [])]
        if kind in (np.random.RandomState, random.Random):
            return [kind.__name__, visit(generator_state(item))]
        if is_tensor(item):
            with suppress(TypeError, RuntimeError):  # numpy lacks its type or its layout
                return ["tensor", visit(item.detach().cpu().numpy())]
        if kind is getattr(sys.modules.get("torch"), "Generator", None):
            return ["torch.Generator", str(item.device), visit(item.get_state())]
        raise NotPlain(kind.__name__)

    try:
        return visit(value)
    except RecursionError:
        raise NotPlain("circular") from None


def decode(data: Any) -> Any:
    match data:
        case ["list" | "tuple" | "set" | "frozenset" as kind, items]:
            return _COLLECTIONS[kind](map(decode, items))
        case ["deque", items, longest]:
            return deque(map(decode, items), longest)
        case ["dict" | "Counter" | "OrderedDict" as kind, pairs]:
            return _MAPPINGS[kind]({decode(key): decode(entry) for key, entry in pairs})
        case ["defaultdict", default, entries]:
            return defaultdict(_DEFAULTS[default], decode(entries))
        case ["enum", module, name, value]:
            return _subclass(Enum, module, name)(decode(value))
        case ["record", module, name, items]:
            return tuple.__new__(_subclass(tuple, module, name), decode(items))
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["range", start, stop, step]:
            return range(start, stop, step)
        case ["bytearray", text]:
            return bytearray(base64.b64decode(text))
        case ["transposed", array]:
            return decode(array).T.copy(order="F")
        case ["tensor", array]:
            return import_module("torch").tensor(decode(array))
        case ["torch.Generator", device, state]:
            return import_module("torch").Generator(device).set_state(decode(state))
        case ["path", text]:
            return Path(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["array", dtype, shape, text]:
            flat = np.frombuffer(base64.b64decode(text), dtype)
            return flat[0] if shape is None else flat.reshape(shape).copy()
        case ["Generator" | "RandomState" | "Random" as kind, encoded, *spawning]:
            state = decode(encoded)
            generator: _AnyGenerator = random.Random()
            if kind != "Random":
                seeds = [np.random.SeedSequence(**decode(each)) for each in spawning]
                bits = _BIT_GENERATORS[state["bit_generator"]](*seeds)
                generator = getattr(np.random, kind)(bits)
            set_generator_state(generator, state)
            return generator
    return data


def _subclass(base: type, module: str, name: str) -> Any:
    """Among the classes that exist, so that nothing is imported. The latest definition counts."""
    found, waiting = None, [base]
    for kind in waiting:
        waiting += type.__subclasses__(kind)
        if kind.__qualname__ == name and kind.__module__ == module:
            found = kind
    if found is None:
        raise NotRestored(f"held a {name}, which {module} no longer defines")
    return found
