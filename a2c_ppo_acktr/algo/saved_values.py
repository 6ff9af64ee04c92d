"""Turns what a plug-in holds into what a checkpoint can, and back."""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from io import IOBase
from itertools import zip_longest
from logging import Logger
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.plugins import name_of
from a2c_ppo_acktr.rollout.storage import RolloutStorage

SCALARS = (type(None), bool, int, float, str)
_NOT_STATE = (torch.device, torch.dtype, np.dtype, PathLike, IOBase, Logger, Space, RolloutStorage)
_LIBRARIES = sys.stdlib_module_names | {"a2c_ppo_acktr", "numpy", "scipy", "torch"}
# A checkpoint names these, and so may call no others.
_DICTS = {name_of(kind): kind for kind in (Counter, OrderedDict)}
_FACTORIES = {name_of(kind): kind for kind in (int, float, list, set, dict, deque)}


def is_code(value: Any) -> bool:
    """A function or a class. An object of the user's may have both ``__call__`` and state."""
    if not callable(value) or isinstance(value, nn.Module):
        return False
    return isinstance(value, type) or type(value).__module__.partition(".")[0] in _LIBRARIES


def is_plain_object(value: Any) -> bool:
    module = type(value).__module__
    is_opaque = module in sys.stdlib_module_names and module not in ("types", "argparse")
    return hasattr(value, "__dict__") and not (
        is_opaque or is_code(value) or isinstance(value, _NOT_STATE)
    )


def saved_value(value: Any, name: str, holders: tuple[Any, ...] = ()) -> Any:
    """Return tensors and plain data, from which ``loaded_value`` makes the value again.

    ``holders`` are saved elsewhere, so it may refer back to them.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if value.ndim else "number", torch.from_numpy(np.array(value))]
    if type(value) in SCALARS or isinstance(value, Tensor):
        return value.detach() if isinstance(value, Tensor) else value
    if isinstance(value, Path):
        return ["path", str(value)]
    if is_code(value) or isinstance(value, _NOT_STATE) or any(value is each for each in holders):
        return ["kept", None]
    kind, holders = name_of(type(value)), (*holders, value)
    if isinstance(value, Enum):
        return ["enum", saved_value(value.value, name), kind]
    if isinstance(value, torch.Generator):
        return ["generator", value.get_state(), str(value.device)]
    if isinstance(value, np.random.Generator):
        return ["numpy generator", saved_value(value.bit_generator.state, name)]
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return ["stateful", saved_value(value.state_dict(), name, holders), kind]
    if isinstance(value, dict):
        pairs = [[saved_value(each, name, holders) for each in pair] for pair in value.items()]
        factory = getattr(value, "default_factory", None)
        return ["dict", pairs, kind, factory and name_of(factory)]
    if isinstance(value, list | tuple | deque | set):
        items = [saved_value(each, name, holders) for each in value]
        if isinstance(value, deque):
            return ["deque", items, value.maxlen]
        if hasattr(value, "_make"):
            return ["named tuple", items, kind]
        return [
            next(each.__name__ for each in (list, tuple, set) if isinstance(value, each)),
            items,
        ]
    if is_plain_object(value):
        return ["object", saved_value(vars(value), name, holders), kind]
    raise RunError(
        f"{name} holds a {type(value).__name__}, which a checkpoint cannot. Give that class, or "
        "the plug-in, state_dict and load_state_dict methods."
    )


def loaded_value(now: Any, saved: Any, device: torch.device | None = None) -> Any:
    """``now`` is what the constructor made. Others may hold it, so it is filled where it can be."""
    if isinstance(saved, Tensor):
        if isinstance(now, Tensor) and (now.shape, now.dtype) == (saved.shape, saved.dtype):
            now.detach().copy_(saved)
            return now
        return saved.to(device)
    if not isinstance(saved, list):
        return saved
    kind, data, *details = saved
    if kind in ("array", "number"):
        return data.numpy() if kind == "array" else data.numpy()[()]
    if kind == "enum":
        return _class(details[0], Enum, now)(loaded_value(None, data))
    if kind in ("list", "tuple", "set", "deque", "named tuple"):
        olds = list(now) if isinstance(now, list | tuple) and len(now) == len(data) else []
        items = [loaded_value(old, each, device) for old, each in zip_longest(olds, data)]
        if kind == "named tuple":
            return _class(details[0], tuple, now)._make(items)
        return {"list": list, "tuple": tuple, "set": set, "deque": deque}[kind](items, *details)
    old = now if isinstance(now, dict) else {}
    if now is None or (kind == "dict" and old is not now):
        now = _made_anew(kind, data, details)
    if kind == "generator":
        now.set_state(data)
    elif kind == "numpy generator":
        now.bit_generator.state = loaded_value(None, data)
    elif kind == "stateful":
        now.load_state_dict(loaded_value(None, data))
    elif kind == "object":
        vars(now).update(loaded_value(vars(now), data, device))
    elif kind == "dict":
        now = copy.copy(now)
        now.clear()
        for key, item in ((loaded_value(None, key), item) for key, item in data):
            now[key] = loaded_value(old.get(key), item, device)
    return now


def _made_anew(kind: str, data: Any, details: list[Any]) -> Any:
    """Something to fill, where the constructor made nothing."""
    if kind == "path":
        return Path(data)
    if kind == "generator":
        return torch.Generator(details[0])
    if kind == "numpy generator":
        return np.random.Generator(getattr(np.random, loaded_value(None, data)["bit_generator"])())
    if kind == "object":
        made = _class(details[0], object)
        return made.__new__(made)
    if kind == "dict":
        if details[1] in _FACTORIES:
            return defaultdict(_FACTORIES[details[1]])
        return _DICTS.get(details[0], dict)()
    raise _nothing_to_load_into(details[0] if details else "a function or a handle")


def _class(name: str, base: type, now: Any = None) -> Any:
    """Among the modules that are loaded: a checkpoint imports nothing."""
    if name_of(type(now)) == name:
        return type(now)
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise _nothing_to_load_into(name)
    return found


def _nothing_to_load_into(name: str) -> RunError:
    return RunError(
        f"The saved state of a plug-in holds {name}, which a resume cannot make again. Make it in "
        "__init__; and in a state_dict of your own, return its state in its place."
    )
