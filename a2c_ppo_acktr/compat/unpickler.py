"""Reads what ``torch.save`` made of upstream's objects, without running anything that it names.

Every name on the allow-list but ``OrderedDict`` becomes a ``Stub``, which only keeps what it is
given. Arrays are then decoded from the stubs here. ``torch.load`` is not used: with another
unpickler it would still hand a TorchScript archive to the TorchScript loader.
"""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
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
_UPSTREAM = {
    "model": "Policy MLPBase CNNBase Flatten",
    "distributions": "Categorical DiagGaussian Bernoulli",
    "utils": "AddBias",
    "algo.kfac": "KFACOptimizer SplitBias",  # ACKTR's hooks drag the optimiser into the file
}
_ALLOWED = {
    **_UPSTREAM,  # from before upstream was a package
    **{f"a2c_ppo_acktr.{module}": names for module, names in _UPSTREAM.items()},
    "stable_baselines3.common.running_mean_std": "RunningMeanStd",
    "baselines.common.running_mean_std": "RunningMeanStd",
    "torch": " ".join(_STORAGE_TYPES),
    "torch.cuda": " ".join(_STORAGE_TYPES),
    "torch._utils": "_rebuild_tensor_v2 _rebuild_parameter",
    "torch.nn.backends.thnn": "_get_thnn_function_backend",
    "torch.nn.modules.activation": "Tanh ReLU",
    "torch.nn.modules.container": "Sequential",
    "torch.nn.modules.conv": "Conv2d",
    "torch.nn.modules.flatten": "Flatten",
    "torch.nn.modules.linear": "Linear",
    "torch.nn.modules.rnn": "GRU GRUCell",
    "torch.nn.parameter": "Parameter",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "collections": "defaultdict",
    "_codecs": "encode",
    "__builtin__": "set dict getattr",
    "builtins": "set dict getattr",
}


class Forbidden(pickle.UnpicklingError):
    """Carries a name that is not on the allow-list."""


class Stub:
    """Stands for an object, or for the result of a call."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Stub":
        stub = super().__new__(cls)
        stub.arguments = arguments
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Only the optimiser's state is filled this way, and nobody reads it."""

    @property
    def kind(self) -> str:
        return type(self).__name__


class _Storage:
    def __init__(self, dtype: str) -> None:
        self.values = np.empty(0, dtype)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if name not in _ALLOWED.get(module, "").split():
            raise Forbidden(f"{module}.{name}")
        return type(name, (Stub,), {})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the legacy format adds each class's source text
            return reference[1]
        _, kind, key, *_ = reference  # then the device, which does not matter
        return self._storages.setdefault(key, _Storage(_STORAGE_TYPES[kind.__name__]))


def unpickle(data: bytes) -> Any:
    """Read the zip format, or the one from before torch 1.6. Damage can raise anything."""
    file = io.BytesIO(data)
    return _read_zip(zipfile.ZipFile(file)) if data.startswith(b"PK") else _read_legacy(file)


def as_tensor(stub: Stub) -> Tensor:
    if stub.kind in ("_rebuild_parameter", "Parameter"):
        stub = stub.arguments[0]
    storage, offset, shape, strides, *_ = stub.arguments
    return torch.tensor(storage.values).as_strided(shape, strides, offset)  # checks the bounds


def as_array(value: Any) -> np.ndarray:
    """Decode a numpy array of floats, a numpy scalar or a plain number."""
    if not isinstance(value, Stub):
        return np.array(float(value))
    if value.kind == "scalar":
        shape, (dtype, data) = (), value.arguments
    else:
        _, shape, dtype, _, data = value.state
    if isinstance(data, Stub):  # protocol 2 writes bytes as a call that encodes text
        data = data.arguments[0]
    kind = {"f4": "f4", "f8": "f8", "i8": "i8"}[dtype.arguments[0]]
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype.state[1] + kind).astype(np.float64).reshape(shape)


def _read_zip(archive: zipfile.ZipFile) -> Any:
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    order = archive.read(members["byteorder"]).decode() if "byteorder" in members else "little"
    storages: dict[str, _Storage] = {}
    result = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), storages).load()
    for key, storage in storages.items():
        values = np.frombuffer(archive.read(members[f"data/{key}"]), storage.values.dtype)
        storage.values = values if order == sys.byteorder else values.byteswap()
    return result


def _read_legacy(file: BinaryIO) -> Any:
    """Five pickles, then each storage as its length and its values."""
    storages: dict[str, _Storage] = {}
    if _Unpickler(file, storages).load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _machine, result, keys = (_Unpickler(file, storages).load() for _ in range(4))
    for key in keys:
        count, dtype = int.from_bytes(file.read(8), "little"), storages[key].values.dtype
        storages[key].values = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return result
