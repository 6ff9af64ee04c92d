"""Reads pickles and what ``torch.save`` wrote, without importing or running anything they name.

Every name but ``OrderedDict`` becomes a ``Stub``, which only keeps what it is given, and calling
one that is not on the allow-list refuses the file. Arrays are then decoded from the stubs here.
``torch.load`` is not used: with another unpickler it would still hand a TorchScript archive to the
TorchScript loader.
"""

import io
import pickle
import re
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": "f4",
    "DoubleStorage": "f8",
    "HalfStorage": "f2",
    "LongStorage": "i8",
    "ByteStorage": "u1",
}
_TENSORS_AND_ARRAYS = {
    "torch._utils": "_rebuild_tensor_v2 _rebuild_parameter",
    "torch.nn.parameter": "Parameter",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "numpy._core.numeric": "_frombuffer",
    "_codecs": "encode",
}

Allowed = Mapping[str, str]  # from a module to its names, with spaces between


class Forbidden(pickle.UnpicklingError):
    """Carries a name that is not on the allow-list."""


class Stub:
    """Stands for an object, or for the result of a call."""

    arguments: tuple[Any, ...]
    state: Any = None
    allowed = False

    def __new__(cls, *arguments: Any) -> "Stub":
        if not cls.allowed:
            raise Forbidden(full_name(cls))
        stub = super().__new__(cls)
        stub.arguments = arguments
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drop the item. Only the optimiser's state is filled this way, and it is not needed."""

    @property
    def kind(self) -> str:
        return type(self).__name__


class _Storage:
    def __init__(self, dtype: str) -> None:
        self.values = np.empty(0, dtype)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, allowed: Allowed, storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="latin1")
        self._allowed, self._storages = {**_TENSORS_AND_ARRAYS, **allowed}, storages

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        allowed = name in self._allowed.get(module, "").split()
        return type(name, (Stub,), {"__module__": module, "allowed": allowed})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the legacy format adds each class's source text
            return reference[1]
        _, kind, key, *_ = reference  # then the device, which does not matter
        if kind.__name__ not in _STORAGE_TYPES:
            raise Forbidden(full_name(kind))
        return self._storages.setdefault(key, _Storage(_STORAGE_TYPES[kind.__name__]))


def unpickle(data: bytes, allowed: Allowed) -> Any:
    """Read one plain pickle. Damage can raise anything."""
    return _Unpickler(io.BytesIO(data), allowed, {}).load()


def unpickle_torch(data: bytes, allowed: Allowed) -> Any:
    """Read torch's zip format, or the one from before torch 1.6."""
    file = io.BytesIO(data)
    if data.startswith(b"PK"):
        return _read_zip(zipfile.ZipFile(file), allowed)
    return _read_legacy(file, allowed)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def as_tensor(stub: Stub) -> Tensor:
    if stub.kind in ("_rebuild_parameter", "Parameter"):
        stub = stub.arguments[0]
    storage, offset, shape, strides, *_ = stub.arguments
    return torch.tensor(storage.values).as_strided(shape, strides, offset)  # checks the bounds


def as_dtype(stub: Stub) -> np.dtype[Any]:
    code = stub.state[1] + stub.arguments[0]
    if not re.fullmatch(r"[<>|=][biuf]\d", code):
        raise ValueError(f"an array holds {code}, not numbers")
    return np.dtype(code)


def as_array(value: Any) -> np.ndarray:
    """Decode a numpy array, a numpy scalar or plain numbers, as float64."""
    if not isinstance(value, Stub):
        return np.array(value, np.float64)
    shape, fortran = (), False
    if value.kind == "scalar":
        dtype, data = value.arguments
    elif value.kind == "_frombuffer":
        data, dtype, shape, order = value.arguments
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, data = value.state
    if isinstance(data, Stub):  # protocol 2 writes bytes as a call that encodes text
        data = data.arguments[0]
    data = data.encode("latin1") if isinstance(data, str) else data
    values = np.frombuffer(data, as_dtype(dtype)).astype(np.float64)
    return values.reshape(shape, order="F" if fortran else "C")


def _read_zip(archive: zipfile.ZipFile, allowed: Allowed) -> Any:
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    order = archive.read(members["byteorder"]).decode() if "byteorder" in members else "little"
    storages: dict[str, _Storage] = {}
    result = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), allowed, storages).load()
    for key, storage in storages.items():
        values = np.frombuffer(archive.read(members[f"data/{key}"]), storage.values.dtype)
        storage.values = values if order == sys.byteorder else values.byteswap()
    return result


def _read_legacy(file: BinaryIO, allowed: Allowed) -> Any:
    """Read torch's old format: five pickles, then each storage as its length and its values."""
    storages: dict[str, _Storage] = {}
    if _Unpickler(file, allowed, storages).load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _machine, result, keys = (
        _Unpickler(file, allowed, storages).load() for _ in range(4)
    )
    for key in keys:
        count, dtype = int.from_bytes(file.read(8), "little"), storages[key].values.dtype
        storages[key].values = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return result
