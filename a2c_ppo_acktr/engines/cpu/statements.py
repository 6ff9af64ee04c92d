"""What the compiler's passes hand to each other: statements, kernels, and calls of kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from a2c_ppo_acktr.engines.tape import Operation

LANES = 16  # of every vector, on every processor
WHOLE = {"product", "add_product", "transpose", "put", "add_put", "torch"}  # never fused


class Ref(NamedTuple):
    """The memory that a statement walks over. All numbers count bytes."""

    buffer: int
    offset: int
    strides: tuple[int, ...]  # one for each axis of the statement
    dtype: torch.dtype
    reach: int = 0  # how much further an index from the data may lead

    def stop(self, shape: tuple[int, ...]) -> int:
        """Return the offset after its last byte."""
        walked = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return self.offset + walked + self.reach + self.dtype.itemsize


class Statement(NamedTuple):
    """``out = op(*ins)`` at each point of ``shape``, or ``out = op(out, ins[0])`` if it reduces.

    ``take`` reads ``ins[0]`` and ``put`` writes ``out`` at a further offset of ``ins[1]``
    elements. ``product`` sums ``ins[0] * ins[1]`` over the axes along which ``out`` stays put.
    """

    op: str
    shape: tuple[int, ...]
    out: Ref
    ins: tuple[Ref | int, ...]
    dtype: torch.dtype  # that the inputs are converted to
    reduces: bool = False

    def uses(self) -> Iterator[tuple[Ref, bool]]:
        """Yield each ``Ref``, and whether it is written."""
        yield from ((each, False) for each in self.ins if isinstance(each, Ref))
        yield self.out, True


class TorchCall(NamedTuple):
    """An operation that is left to torch. The buffers of its views number its ``refs``."""

    operation: Operation
    refs: tuple[tuple[Ref, bool], ...]  # and whether each is written
    op: str = "torch"
    shape: tuple[int, ...] = ()

    def uses(self) -> Iterator[tuple[Ref, bool]]:
        return iter(self.refs)


class Kernel(NamedTuple):
    """One nest of loops. Each ``Ref`` in it has a row of the caller's table as its buffer.

    So it holds no address, and equal kernels are compiled once. A ``Ref`` whose buffer is negative
    lives in a register alone.
    """

    shape: tuple[int, ...]
    statements: tuple[Statement, ...]


class Call(NamedTuple):
    """A kernel or an operation of torch's, and the memory for each row of its table."""

    work: Kernel | Operation
    refs: tuple[tuple[Ref, bool], ...]  # and whether each is written

    @property
    def shape(self) -> tuple[int, ...]:
        return self.work.shape if isinstance(self.work, Kernel) else ()

    def bytes_at(self, ref: Ref) -> int:
        """Return how many bytes it touches through one of its refs."""
        sizes = (size for size, stride in zip(self.shape, ref.strides, strict=True) if stride)
        return math.prod(sizes) * ref.dtype.itemsize


class Hazards:
    """Finds which earlier uses of memory a new one must stay in order with."""

    def __init__(self) -> None:
        self._reads: dict[int, list[tuple[int, int, Any]]] = defaultdict(list)
        self._writes: dict[int, list[tuple[int, int, Any]]] = defaultdict(list)

    def conflicts(self, ref: Ref, stop: int, writes: bool) -> list[Any]:
        """Return the labels of the uses that overlap this one, where either of the two writes."""
        others = self._writes[ref.buffer]
        if writes:
            others = others + self._reads[ref.buffer]
        return [label for start, end, label in others if start < stop and ref.offset < end]

    def add(self, ref: Ref, stop: int, writes: bool, label: Any) -> None:
        if writes:  # it is in order with the uses that it covers, so it can stand for them
            for uses in (self._reads[ref.buffer], self._writes[ref.buffer]):
                uses[:] = [use for use in uses if use[0] < ref.offset or stop < use[1]]
        (self._writes if writes else self._reads)[ref.buffer].append((ref.offset, stop, label))
