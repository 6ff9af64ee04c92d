"""Collects statements, and numbers the buffers that they use."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from a2c_ppo_acktr.engines.cpu.ir import TYPES
from a2c_ppo_acktr.engines.cpu.statements import LANES, Ref, Statement, TorchCall

CONSTANTS = 0  # the buffer that holds numbers, so that a new one needs no new kernel
EFFECTS = 1  # stands for the generators and the other ranks, and holds nothing


class Unsupported(Exception):
    """The compiler lacks this operation, so torch will be called for it."""


class Mark(NamedTuple):
    statements: int
    buffers: int


class StatementWriter:
    """Its methods take tensors as places in memory, and never touch their values."""

    def __init__(self) -> None:
        self.statements: list[Statement | TorchCall] = []
        self.constants = bytearray()
        self.packed: dict[Any, Tensor] = {}  # copies in another layout, by their source's version
        self.sizes = [0, 0]  # of the buffers, in bytes
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._versions: dict[int, int] = {}  # the last statement that wrote to each buffer
        self._fills: dict[int, tuple[Any, torch.dtype]] = {}  # buffers that hold one number
        self._adopted: set[int] = set()

    def buffer(self, storage: UntypedStorage) -> int:
        if (number := self._numbers.setdefault(storage, len(self.sizes))) == len(self.sizes):
            self.sizes.append(storage.nbytes())
        return number

    def version(self, tensor: Tensor) -> tuple[Any, ...]:
        """Return a key that is the same for as long as the tensor's values are."""
        ref = self.ref(tensor, tensor.shape)
        return ref, tensor.shape, self._versions.get(ref.buffer)

    def mark(self) -> Mark:
        return Mark(len(self.statements), len(self.sizes))

    def rewind(self, mark: Mark) -> None:
        """Drop the statements since the mark, and whatever was known because of them."""
        del self.statements[mark.statements :]
        self._fills.clear()
        self.packed.clear()

    def adopt(self, storage: UntypedStorage, first_new: int) -> bool:
        """Claim a buffer for a result, if it is new and no other result has it."""
        number = self.buffer(storage)
        is_free = number >= first_new and number not in self._adopted
        self._adopted.add(number)
        return is_free

    def new(self, shape: Sequence[int], dtype: torch.dtype, like: Sequence[Any] = ()) -> Tensor:
        """Return a new tensor, with its axes in the order of the first of ``like`` that fits."""
        for each in like:
            if isinstance(each, Tensor) and each.dim() > 1 and each.shape == tuple(shape):
                return torch.empty_like(each, dtype=dtype)
        return torch.empty(shape, dtype=dtype)

    def ref(self, tensor: Tensor, shape: Sequence[int], reach: int = 0) -> Ref:
        """Return where a tensor lies when it is broadcast to ``shape``, less its axes of 1."""
        if tensor.dtype not in TYPES:
            raise Unsupported(tensor.dtype)
        size = tensor.element_size()
        own = zip(tensor.shape, tensor.stride(), strict=True)
        strides = [0] * (len(shape) - tensor.dim()) + [size * s * (n != 1) for n, s in own]
        kept = tuple(stride for stride, n in zip(strides, shape, strict=True) if n != 1)
        buffer, offset = self.buffer(tensor.untyped_storage()), int(tensor.storage_offset())
        return Ref(buffer, offset * size, kept, tensor.dtype, reach * size)

    def span(self, tensor: Tensor, is_written: bool) -> Ref:
        """Return all the memory from a tensor's first element to its last, for a call of torch."""
        size, buffer = tensor.element_size(), self.buffer(tensor.untyped_storage())
        if is_written:
            self._note_write(buffer)
        reach = size * reach_of(tensor) if tensor.numel() else 0
        return Ref(buffer, int(tensor.storage_offset()) * size, (), tensor.dtype, reach)

    def emit(
        self,
        op: str,
        out: Tensor | Ref,
        *ins: Any,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        reduces: bool = False,
    ) -> Any:
        """Add a statement, and return ``out``. The inputs are tensors, refs or numbers."""
        shape = out.shape if shape is None else shape  # type: ignore[union-attr]
        if 0 not in shape:
            dtype, axes = dtype or out.dtype, tuple(n for n in shape if n != 1)
            if dtype not in TYPES:
                raise Unsupported(dtype)
            sources = tuple(self._source(each, shape, dtype) for each in ins)
            target = out if isinstance(out, Ref) else self.ref(out, shape)
            self._note_write(target.buffer)
            self.statements.append(Statement(op, axes, target, sources, dtype, reduces))
        return out

    def fill(self, out: Tensor, number: Any) -> Tensor:
        """Set every element. If that is the whole buffer, its readers get the number instead."""
        self.emit("copy", out, number)
        storage = out.untyped_storage()
        if out.is_contiguous() and out.nbytes == storage.nbytes():
            self._fills[self.buffer(storage)] = _as_array(number, out.dtype).item(), out.dtype
        return out

    def copy(self, out: Tensor, source: Tensor) -> Tensor:
        """Copy and convert. Where the two lie along other axes, whole blocks are transposed."""
        if out.dtype == source.dtype == torch.float32 and out.numel():
            sizes = [n for n in out.shape if n != 1]
            ours, theirs = (self.ref(each, out.shape).strides for each in (out, source))
            if 4 in ours and 4 in theirs and 0 not in theirs:
                along, across = ours.index(4), theirs.index(4)
                if along != across and sizes[along] * sizes[across] >= 4 * LANES:
                    return self.emit("transpose", out, self.ref(source, out.shape))
        return self.emit("copy", out, source)

    def constant(self, values: Tensor) -> Tensor:
        """Return a new tensor with these real values."""
        start = self._add_constant(values.contiguous().numpy())
        out = torch.empty(values.shape, dtype=values.dtype)
        source = self.ref(out, out.shape)._replace(buffer=CONSTANTS, offset=start)
        return self.emit("copy", out, source)

    def _source(self, source: Any, shape: Sequence[int], dtype: torch.dtype) -> Ref | int:
        if isinstance(source, Ref):
            return source
        if isinstance(source, Tensor):
            ref = self.ref(source, shape)
            source, filled_as = self._fills.get(ref.buffer, (None, None))
            if filled_as != ref.dtype:
                return ref
        number = _as_array(source, dtype)
        if not dtype.is_floating_point:
            return int(number)
        strides = (0,) * sum(n != 1 for n in shape)
        return Ref(CONSTANTS, self._add_constant(number), strides, dtype)

    def _add_constant(self, values: np.ndarray) -> int:
        self.constants += bytes(-len(self.constants) % 8) + values.tobytes()
        return len(self.constants) - values.nbytes

    def _note_write(self, buffer: int) -> None:
        self._versions[buffer] = len(self.statements)
        self._fills.pop(buffer, None)


def reach_of(tensor: Tensor) -> int:
    """Return how many elements lie between a tensor's first and its last."""
    return sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def broadcast(*operands: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Tensor)))


def _as_array(number: Any, dtype: torch.dtype) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(number).astype(str(dtype).removeprefix("torch."))
