"""Turns what a plug-in holds into what a checkpoint can, and back."""

import copy
import sys
from collections import deque
from enum import Enum
from io import IOBase
from itertools import zip_longest
from logging import Logger
from os import PathLike
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.types import PolicyInput
from a2c_ppo_acktr.rollout.storage import Minibatch, RolloutStorage

SCALARS = (type(None), bool, int, float, str)
_NOT_STATE = (
    torch.device,
    torch.dtype,
    np.dtype,
    PathLike,
    IOBase,
    Logger,
    Enum,
    Space,
    RolloutStorage,
)
_TUPLES = {kind.__name__: kind for kind in (Minibatch, PolicyInput)}


def saved_value(value: Any, name: str) -> Any:
    """Return tensors and plain data, from which ``loaded_value`` makes the value again."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if value.ndim else "number", torch.from_numpy(np.array(value))]
    if type(value) in SCALARS or isinstance(value, Tensor):
        return value.detach() if isinstance(value, Tensor) else value
    if isinstance(value, torch.Generator):
        return ["generator", value.get_state()]
    if isinstance(value, np.random.Generator):
        return ["numpy generator", saved_value(value.bit_generator.state, name)]
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return ["stateful", saved_value(value.state_dict(), name)]
    if isinstance(value, dict):
        return ["dict", [[saved_value(each, name) for each in pair] for pair in value.items()]]
    if isinstance(value, list | tuple | deque | set):
        return [type(value).__name__, [saved_value(each, name) for each in value]]
    if callable(value) or isinstance(value, _NOT_STATE):
        return ["kept", None]
    if hasattr(value, "__dict__") and type(value).__module__ not in sys.stdlib_module_names - {
        "types"
    }:
        return ["object", saved_value(vars(value), name)]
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
    kind, data = saved
    if kind in ("array", "number"):
        return data.numpy() if kind == "array" else data.numpy()[()]
    if kind in ("generator", "numpy generator", "stateful", "kept", "object") and now is None:
        raise RunError(
            "A plug-in made a module, optimiser or other object after its constructor, so a resume "
            "has nothing to load it into. Make it in __init__."
        )
    if kind == "generator":
        now.set_state(data)
    elif kind == "numpy generator":
        now.bit_generator.state = loaded_value(None, data)
    elif kind == "stateful":
        now.load_state_dict(loaded_value(None, data))
    elif kind == "object":
        vars(now).update(loaded_value(vars(now), data, device))
    elif kind == "dict":
        old = now if isinstance(now, dict) else {}
        pairs = [(loaded_value(None, key), item) for key, item in data]
        now = copy.copy(old)  # which keeps a Counter or a defaultdict what it is
        now.clear()
        for key, item in pairs:
            now[key] = loaded_value(old.get(key), item, device)
    elif kind != "kept":
        olds = list(now) if isinstance(now, list | tuple) and len(now) == len(data) else []
        items = [loaded_value(o, each, device) for o, each in zip_longest(olds, data)]
        if kind == "deque":
            return deque(items, getattr(now, "maxlen", None))
        if kind in _TUPLES or hasattr(now, "_make"):
            return _TUPLES.get(kind, type(now))(*items)
        return {"list": list, "set": set}.get(kind, tuple)(items)
    return now
