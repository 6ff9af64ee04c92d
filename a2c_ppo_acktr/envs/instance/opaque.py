"""Describes values that are not plain data, by digests that are the same in every process."""

import hashlib
import logging
import pickle
import random
import tempfile
import threading
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np

from a2c_ppo_acktr.envs.handles import FILES, is_handle
from a2c_ppo_acktr.envs.plain_data import is_tensor

_STATELESS = (
    *(logging.Logger, logging.Handler, logging.LoggerAdapter, tempfile.TemporaryDirectory),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition),
)
_GLOBAL_GENERATORS = (np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_MUJOCO_STATE = (
    *("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "qacc_warmstart"),
    *("mocap_pos", "mocap_quat", "eq_active", "userdata"),
)
_FROZEN = (np.generic, bytes, complex, range, frozenset, Enum, PurePath, str, int, float)
_MOST_PICKLED = 2**30  # bytes; a graph without a memo can grow without end


def name_of(value: Any) -> str:
    """Of a class, a function or a module. Lambdas are told apart by their code."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    if isinstance(value, FunctionType) and name.endswith("<lambda>"):
        code = value.__code__
        numbers = [each for each in code.co_consts if isinstance(each, int | float | str)]
        return f"{name} {digest_text(repr((code.co_code, code.co_names, numbers)))}"
    return str(name)


def is_frozen_data(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(item is None or is_frozen_data(item) for item in value)
    return isinstance(value, _FROZEN)


def describe_special(value: Any) -> tuple[str, str] | None:
    """Return the kind and the text of the node, for the types that need care."""
    name = name_of(type(value))
    if isinstance(value, _STATELESS) or any(value is each for each in _GLOBAL_GENERATORS):
        return "opaque", name
    if isinstance(value, np.memmap) and not value.flags.writeable:
        return "opaque", f"{name} {value.filename} {value.shape} {digest_array(value.flat[:256])}"
    if name == "MjData":  # the rest follows from these, or counts the solver's time
        parts = (np.ravel(getattr(value, field, 0)) for field in _MUJOCO_STATE)
        return "opaque", f"{name} {digest_array(np.concatenate([*parts], dtype=float))}"
    if not is_handle(value):
        return None
    if isinstance(value, FILES):
        with suppress(OSError):  # a pipe, or text that is being iterated over
            if value.closed or (value.seekable() and not value.readable()) or value.fileno() < 3:
                return "opaque", "a file that is not read"
            if not value.writable():
                return "file", str(value.tell())
    return "unchecked", f"a {name}"


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_array(array: Any) -> str:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def digest_pickle(value: Any) -> str | None:
    """None for what cannot be pickled. The pickle is never kept, and so never loaded."""
    sink = _Sink()
    pickler = _Pickler(sink, protocol=4)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same one
    try:
        pickler.dump(value)
    except Exception:
        return None
    return sink.digest.hexdigest()[:16]


class _Sink:
    def __init__(self) -> None:
        self.digest, self._size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        self._size += len(data)
        if self._size > _MOST_PICKLED:
            raise OverflowError
        self.digest.update(data)


class _Pickler(pickle.Pickler):
    """Its bytes are the same in every process, also for the classes of a script."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value is not str:
            cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
            return str, (name_of(value), *cells)
        if is_tensor(value):
            return str, (value.tolist(),)
        if is_handle(value):
            raise TypeError
        return NotImplemented
