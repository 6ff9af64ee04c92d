"""Lowers matrix products and convolutions to one kind of statement, ``product``.

Its kernel multiplies single numbers of the first factor by vectors of the second, so the second
must be contiguous along the last axis. The first may lie anyhow. A convolution's windows are then
just a view of the image, and are never copied.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a2c_ppo_acktr.engines.cpu.statements import LANES
from a2c_ppo_acktr.engines.cpu.writer import StatementWriter, Unsupported, broadcast

_CYCLES_TO_MOVE = 0.6  # for each number that is transposed


def _product(
    writer: StatementWriter, out: Tensor, a: Tensor, b: Tensor, adds: bool = False
) -> None:
    """Sum ``a * b`` over the axes at which ``out`` has a size of 1."""
    if a.dtype != torch.float32:
        raise Unsupported(a.dtype)
    shape = broadcast(out, a, b)
    if 0 in shape and not adds:
        writer.fill(out, 0)
    factors = writer.ref(a, shape), writer.ref(b, shape)
    writer.emit("add_product" if adds else "product", out, *factors, shape=shape)


def _packed(writer: StatementWriter, x: Tensor) -> Tensor:
    """Return a contiguous copy. A recurrence asks for the same one at each step, and gets it."""
    if x.is_contiguous():
        return x
    if (key := writer.version(x)) not in writer.packed:
        writer.packed[key] = writer.copy(torch.empty(x.shape, dtype=x.dtype), x)
    return writer.packed[key]


def _has_rows(x: Tensor) -> bool:
    return x.shape[-1] == 1 or x.stride(-1) == 1


def _cycles(a: Tensor, b: Tensor) -> float:
    """Estimate the time of ``a @ b`` with vectors along the rows of ``b``."""
    packing = 0 if _has_rows(b) else _CYCLES_TO_MOVE * b.numel()
    return a.numel() * -(-b.shape[-1] // LANES) / 2 + packing


def _matmul(writer: StatementWriter, _: Any, a: Tensor, b: Tensor) -> Tensor:
    """``mm`` and ``bmm``. Where it is faster, the transposed product is worked out."""
    out = torch.empty((*a.shape[:-1], b.shape[-1]), dtype=a.dtype)
    is_vector = 1 in out.shape[-2:]
    turning = 0 if is_vector else _CYCLES_TO_MOVE * out.numel()
    target = out
    if is_turned := _cycles(b.mT, a.mT) + turning < _cycles(a, b):
        a, b = b.mT, a.mT
        target = out.mT if is_vector else torch.empty(out.mT.shape)
    b = b if _has_rows(b) else _packed(writer, b)
    _product(writer, target.unsqueeze(-2), a.unsqueeze(-1), b.unsqueeze(-3))
    return writer.copy(out, target.mT) if is_turned and not is_vector else out


class _Geometry(NamedTuple):
    """How a convolution's window moves. Images are ``[N, H, W, C]`` here."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def zeros_around(self, writer: StatementWriter, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return padded images of zeros, and the view of them that leaves the padding out."""
        (count, height, width, channels), (above, left) = shape, self.padding
        padded = writer.fill(torch.empty(count, height + 2 * above, width + 2 * left, channels), 0)
        return padded, padded[:, above : above + height, left : left + width]

    def windows_of(self, writer: StatementWriter, images: Tensor) -> Tensor:
        if not any(self.padding):
            return self.windows(_packed(writer, images))
        padded, inside = self.zeros_around(writer, images.shape)
        writer.copy(inside, images)
        return self.windows(padded)

    def windows(self, padded: Tensor) -> Tensor:
        """Return a view, ``[N, out_height, out_width, kernel_height, kernel_width, C]``."""
        for axis in (0, 1):
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            padded = padded.unfold(1 + axis, span, self.stride[axis])[..., :: self.dilation[axis]]
        return padded.permute(0, 1, 2, 4, 5, 3)


def _geometry(weight: Tensor, *options: Any) -> _Geometry:
    *moves, is_transposed, _, groups = options
    if weight.dim() != 4 or is_transposed or groups != 1 or weight.dtype != torch.float32:
        raise Unsupported("convolution")
    return _Geometry(weight.shape[2:], *((list(each) * 2)[:2] for each in moves))


def _convolution(
    writer: StatementWriter, _: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    windows = _geometry(weight, *options).windows_of(writer, x.permute(0, 2, 3, 1))
    filters = _packed(writer, weight.permute(2, 3, 1, 0))
    out = torch.empty(*windows.shape[:3], len(weight))
    _product(writer, out[:, :, :, None, None, None], windows[..., None], filters)
    if bias is not None:
        out = writer.emit("add", torch.empty_like(out), out, bias)
    return out.permute(0, 3, 1, 2)


def _convolution_backward(
    writer: StatementWriter, _: Any, slopes: Tensor, x: Tensor, weight: Tensor, __: Any, *rest: Any
) -> list[Tensor | None]:
    """Return the gradients of the input, the weight and the bias, where they are wanted."""
    *options, (for_input, for_weight, for_bias) = rest
    geometry, images = _geometry(weight, *options), x.permute(0, 2, 3, 1)
    slopes = _packed(writer, slopes.permute(0, 2, 3, 1))
    gradients: list[Tensor | None] = [None] * 3
    if for_input:
        padded, inside = geometry.zeros_around(writer, images.shape)
        windows, filters = geometry.windows(padded), _packed(writer, weight.permute(0, 2, 3, 1))
        # Windows overlap, so each cell of the kernel adds its share in a statement of its own.
        for row in range(weight.shape[2]):
            for column in range(weight.shape[3]):
                cell = windows[:, :, :, row, column, None]
                _product(writer, cell, slopes[..., None], filters[:, row, column], adds=True)
        gradients[0] = inside.permute(0, 3, 1, 2)
    if for_weight:
        out = torch.empty(*weight.shape[2:], weight.shape[1], len(weight))
        windows = geometry.windows_of(writer, images)
        _product(writer, out, windows[..., None], slopes[:, :, :, None, None, None])
        gradients[1] = out.permute(3, 2, 0, 1)
    if for_bias:
        total = writer.emit("copy", torch.empty(len(weight)), 0)
        gradients[2] = writer.emit("add", total, slopes, shape=slopes.shape, reduces=True)
    return gradients


PRODUCTS: dict[str, Callable[..., Any]] = {
    "mm": _matmul,
    "bmm": _matmul,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
