"""The operations that become one statement each: fills, copies, elementwise ones and reductions.

Each rule takes the writer, torch's operation, and that operation's arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.engines.cpu.writer import StatementWriter, Unsupported, broadcast

_LONGEST_SINGLE_SUM = 2**16  # more terms than this would lose digits in float32


def _allocate(writer: StatementWriter, function: Any, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)


def _filled(
    number: Any, writer: StatementWriter, function: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """``zeros``, ``full_like`` and their kin. Without ``number``, it is the last argument."""
    return writer.fill(function(*args, **kwargs), args[-1] if number is None else number)


def _fill(writer: StatementWriter, _: Any, out: Tensor, value: Any = 0) -> Tensor:
    return writer.copy(out, value) if isinstance(value, Tensor) else writer.fill(out, value)


def _arange(writer: StatementWriter, function: Any, *bounds: Any, **kwargs: Any) -> Tensor:
    """Torch rounds a range of floats by the processor's vector width, so we do that here."""
    values = function(*bounds, **kwargs)
    if values.is_floating_point():
        start, step = (bounds[0] if bounds[1:] else 0), (bounds[2] if bounds[2:] else 1)
        values = (torch.arange(len(values)).double() * step + start).to(values.dtype)
    return writer.constant(values)


def _linspace(
    writer: StatementWriter, _: Any, start: float, end: float, steps: int, **kwargs: Any
) -> Tensor:
    """Torch's decomposition would import sympy, which takes half a second."""
    values = torch.from_numpy(np.linspace(float(start), float(end), steps))
    return writer.constant(values.to(kwargs.get("dtype") or torch.get_default_dtype()))


def _literal(writer: StatementWriter, _: Any, values: Tensor) -> Tensor:
    return writer.constant(values)


def _clone(writer: StatementWriter, _: Any, source: Tensor, **kwargs: Any) -> Tensor:
    kwargs.pop("non_blocking", None)
    return writer.copy(torch.empty_like(source, **kwargs), source)


def _copy(writer: StatementWriter, _: Any, out: Tensor, source: Tensor, *__: Any) -> Tensor:
    return writer.copy(out, source)


def _elementwise(
    op: str, kind: str, writer: StatementWriter, _: Any, *operands: Any, **options: Any
) -> Tensor:
    """``kind`` says whether the result has the operands' type, is a float, or is a flag."""
    if (alpha := options.pop("alpha", operands[2] if operands[2:] else 1)) != 1:
        operands = (
            operands[0],
            _scaled(writer, operands[1], alpha, torch.result_type(*operands[:2])),
        )
    operands = operands[:2]
    dtype = torch.result_type(*operands) if operands[1:] else operands[0].dtype
    if kind == "float" and not dtype.is_floating_point:
        dtype = torch.float32
    if dtype == torch.bool:
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(op, op)
    if op in ("floor", "ceil", "trunc", "rint") and not dtype.is_floating_point:
        op = "copy"
    if options:
        raise Unsupported(op)
    out = writer.new(broadcast(*operands), torch.bool if kind == "flag" else dtype, operands)
    return writer.emit(op, out, *operands, dtype=dtype)


def _scaled(writer: StatementWriter, operand: Any, factor: Any, dtype: torch.dtype) -> Any:
    if isinstance(operand, Tensor):
        return writer.emit("mul", writer.new(operand.shape, dtype, [operand]), operand, factor)
    return operand * factor


def _quotient(writer: StatementWriter, _: Any, a: Any, b: Any) -> Tensor:
    """``prims.div``: the exact quotient of floats, and that of whole numbers cut towards zero."""
    return _elementwise("div", "same", writer, None, a, b)


def _where(writer: StatementWriter, _: Any, flags: Tensor, a: Any, b: Any) -> Tensor:
    out = writer.new(broadcast(flags, a, b), torch.result_type(a, b), (a, b, flags))
    return writer.emit("where", out, writer.ref(flags, out.shape), a, b)


def _reduce(
    op: str,
    writer: StatementWriter,
    _: Any,
    x: Tensor,
    dims: Sequence[int] | int | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dims = [dims] if isinstance(dims, int) else dims
    axes = {dim % max(x.dim(), 1) for dim in dims} if dims else set(range(x.dim()))
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    accumulates = op in ("add", "mul")
    dtype = dtype or (torch.int64 if accumulates and not x.is_floating_point() else x.dtype)
    is_long = dtype == torch.float32 and x.numel() > _LONGEST_SINGLE_SUM * math.prod(kept)
    out = torch.empty(kept, dtype=torch.float64 if accumulates and is_long else dtype)
    if dtype == torch.bool:
        op = "or" if op in ("add", "maximum") else "and"
    writer.emit("copy", out, identity(op, out.dtype))
    writer.emit(op, out, x, shape=x.shape, reduces=True)
    if out.dtype != dtype:
        out = writer.copy(torch.empty(kept, dtype=dtype), out)
    return out if keepdim else out.view([n for axis, n in enumerate(kept) if axis not in axes])


def identity(op: str, dtype: torch.dtype) -> Any:
    """Return the number that a reduction starts from."""
    if op in ("add", "or", "mul", "and"):
        return int(op in ("mul", "and"))
    if dtype.is_floating_point:
        return math.inf if op == "minimum" else -math.inf
    return torch.iinfo(dtype).max if op == "minimum" else torch.iinfo(dtype).min


def _table(rule: Callable[..., Tensor], names: str, *arguments: Any) -> dict[str, Any]:
    """Each of ``names`` is torch's, followed by ``=ours`` if the statement's differs."""
    pairs = (name.partition("=") for name in names.split())
    return {theirs: partial(rule, ours or theirs, *arguments) for theirs, _, ours in pairs}


PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "empty_permuted"), _allocate),
    **dict.fromkeys(("new_empty", "new_empty_strided"), _allocate),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), partial(_filled, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1)),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), partial(_filled, None)),
    **dict.fromkeys(("fill_", "zero_"), _fill),
    **dict.fromkeys(("clone", "_to_copy"), _clone),
    "copy_": _copy,
    "arange": _arange,
    "linspace": _linspace,
    "lift_fresh": _literal,
    "where": _where,
    "prims::div": _quotient,
    **_table(_elementwise, "add sub mul neg abs maximum minimum fmod", "same"),
    **_table(_elementwise, "floor ceil trunc round=rint", "same"),
    **_table(_elementwise, "bitwise_and=and bitwise_or=or bitwise_xor=xor bitwise_not=not", "same"),
    **_table(_elementwise, "true_divide=div sqrt exp expm1 log log1p tanh sin cos", "float"),
    **_table(_elementwise, "lt le gt ge eq ne", "flag"),
    **_table(_reduce, "sum=add prod=mul amax=maximum amin=minimum"),
}
