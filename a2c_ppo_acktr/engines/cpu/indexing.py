"""Lowers the operations whose addresses come from the data. Every index is checked first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from a2c_ppo_acktr.engines.cpu.writer import StatementWriter, Unsupported, broadcast, reach_of

_Indices = Sequence[Tensor | None]


class _Lookup:
    """The elements of ``x`` that some indices pick: ``base``, moved on by ``offsets`` elements."""

    def __init__(self, writer: StatementWriter, x: Tensor, base: Tensor, offsets: Tensor) -> None:
        self._writer, self._offsets, self._shape = writer, offsets, base.shape
        self._ref = writer.ref(base, base.shape, reach_of(x) - reach_of(base))

    def take(self) -> Tensor:
        out = torch.empty(self._shape, dtype=self._ref.dtype)
        offsets = self._writer.ref(self._offsets, self._shape)
        return self._writer.emit("take", out, self._ref, offsets)

    def put(self, values: Any, adds: bool) -> None:
        offsets = self._writer.ref(self._offsets, self._shape)
        op = "add_put" if adds else "put"
        self._writer.emit(op, self._ref, values, offsets, shape=self._shape)


def _offsets(writer: StatementWriter, x: Tensor, dim: int, index: Tensor, wraps: bool) -> Tensor:
    """Return how many elements into ``x`` each index leads. The kernel fails if one is outside."""
    if index.dtype not in (torch.int64, torch.int32) or not x.numel():
        raise Unsupported(index.dtype)
    checked, offsets = (writer.new(index.shape, torch.int64) for _ in range(2))
    writer.emit("wrapped_index" if wraps else "index", checked, index, x.shape[dim])
    return writer.emit("mul", offsets, checked, x.stride(dim))


def _by_axes(writer: StatementWriter, x: Tensor, indices: _Indices, wraps: bool) -> _Lookup:
    """Index as ``x[indices]`` does, where ``None`` stands for a whole axis."""
    used = {dim: index for dim, index in enumerate(indices) if index is not None}
    shape = broadcast(*used.values())
    offsets, *others = (_offsets(writer, x, dim, index, wraps) for dim, index in used.items())
    for other in others:
        offsets = writer.emit("add", writer.new(shape, torch.int64), offsets, other)
    whole = [(x.shape[dim], x.stride(dim)) for dim in range(x.dim()) if dim not in used]
    # The indices' axes stand where the indexed ones did, or first if those were apart.
    place = min(used) if max(used) - min(used) + 1 == len(used) else 0
    axes = [*whole[:place], *((size, 0) for size in shape), *whole[place:]]
    base = x.as_strided([size for size, _ in axes], [stride for _, stride in axes])
    return _Lookup(writer, x, base, offsets.view((*offsets.shape, *[1] * (len(whole) - place))))


def _by_axis(writer: StatementWriter, x: Tensor, dim: int, index: Tensor) -> _Lookup:
    """Index as ``index_select`` does."""
    return _by_axes(writer, x, [*[None] * (dim % x.dim()), index.view(-1)], wraps=False)


def _by_element(writer: StatementWriter, x: Tensor, dim: int, index: Tensor) -> _Lookup:
    """Index as ``gather`` does."""
    strides = [stride * (axis != dim % x.dim()) for axis, stride in enumerate(x.stride())]
    base = x.as_strided(index.shape, strides)
    return _Lookup(writer, x, base, _offsets(writer, x, dim, index, wraps=False))


def _index(writer: StatementWriter, _: Any, x: Tensor, indices: _Indices) -> Tensor:
    return _by_axes(writer, x, indices, wraps=True).take()


def _index_select(writer: StatementWriter, _: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _by_axis(writer, x, dim, index).take()


def _gather(writer: StatementWriter, _: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _by_element(writer, x, dim, index).take()


def _index_put(
    writer: StatementWriter,
    _: Any,
    x: Tensor,
    indices: _Indices,
    values: Tensor,
    adds: bool = False,
) -> Tensor:
    mask = indices[0]
    if mask is not None and mask.dtype == torch.bool and not (indices[1:] or values.dim() or adds):
        mask = mask.view((*mask.shape, *[1] * (x.dim() - mask.dim())))
        return writer.emit("where", x, writer.ref(mask, x.shape), values, x)
    _by_axes(writer, x, indices, wraps=True).put(values, adds)
    return x


def _index_copy(
    adds: bool, writer: StatementWriter, _: Any, x: Tensor, dim: int, index: Tensor, values: Tensor
) -> Tensor:
    _by_axis(writer, x, dim, index).put(values, adds)
    return x


def _scatter(
    adds: bool, writer: StatementWriter, _: Any, x: Tensor, dim: int, index: Tensor, values: Any
) -> Tensor:
    if isinstance(values, Tensor):
        values = values.as_strided(index.shape, values.stride())
    _by_element(writer, x, dim, index).put(values, adds)
    return x


def _on_a_copy(
    rule: Callable[..., Tensor], writer: StatementWriter, function: Any, x: Tensor, *args: Any
) -> Tensor:
    return rule(writer, function, writer.copy(torch.empty_like(x), x), *args)


_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "index_put_": _index_put,
    "index_copy_": partial(_index_copy, False),
    "index_add_": partial(_index_copy, True),
    "scatter_": partial(_scatter, False),
    "scatter_add_": partial(_scatter, True),
}
INDEXING: dict[str, Callable[..., Tensor]] = {
    "index": _index,
    "index_select": _index_select,
    "gather": _gather,
    **_IN_PLACE,
    **{name[:-1]: partial(_on_a_copy, rule) for name, rule in _IN_PLACE.items()},
}
