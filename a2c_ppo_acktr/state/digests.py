"""Digests of values, which are the same in every process."""

import hashlib
import pickle
from types import FunctionType
from typing import Any

import numpy as np

from a2c_ppo_acktr.state.kinds import code_name, is_handle_class, loaded

_MOST_PICKLED = 2**33  # bytes; a graph without a memo can grow without end

OUR_CODE = "a2c_ppo_acktr"  # the name of our own code among the fingerprints of a run


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_array(array: Any) -> str:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return hashlib.sha256(data).hexdigest()[:16]


def digest_pickle(value: Any) -> str | None:
    """Return None for what cannot be pickled. The pickle is never kept, and so never loaded."""
    sink = _Sink()
    pickler = _Pickler(sink, protocol=5)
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
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._size += len(data)
        if self._size > _MOST_PICKLED:
            raise OverflowError
        self.digest.update(data)


class _Pickler(pickle.Pickler):
    """Writes code by name, so that the classes of a script pickle alike in every process."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value is not str:
            cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
            return str, (code_name(value), *cells)
        if isinstance(value, loaded("torch", "Tensor")):
            value = value.numpy(force=True)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return str, (str(value.dtype), value.shape, digest_array(value))
        if is_handle_class(type(value)):
            raise TypeError
        return NotImplemented
