"""Defines operations by simpler ones, in ordinary tensor code.

Torch's own table serves for those that are not here. These are the ones that it lacks, or spells
out at greater length. Each function has the name and the arguments of the ATen operation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from a2c_ppo_acktr.engines.cpu.special import SPECIAL

_aten: Any = torch.ops.aten


def foreach(name: str, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Apply an operation to each tensor of some lists."""
    function = getattr(_aten, "linalg_vector_norm" if name == "norm" else name)
    if name.startswith("addc") and args[3:]:  # there, the factor may only be given by name
        return [function(*each[:3], value=each[3]) for each in _zipped(args)]
    return [function(*each, **kwargs) for each in _zipped(args)]


def _zipped(args: Sequence[Any]) -> Any:
    lists = (each if isinstance(each, list | tuple) else [each] * len(args[0]) for each in args)
    return zip(*lists, strict=True)


def _times(factor: Any, x: Tensor) -> Tensor:
    return x if factor == 1 else factor * x


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = parts[0].dtype
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    parts = [part for part in parts if part.numel()] or parts[:1]
    shape, sizes = list(parts[0].shape), [part.shape[dim] for part in parts]
    shape[dim] = sum(sizes)
    out = torch.empty(shape, dtype=dtype)
    for part, place in zip(parts, out.split_with_sizes(sizes, dim), strict=True):
        place.copy_(part)
    return out


def _placed(slopes: Tensor, shape: Sequence[int], view: Any, *where: Any) -> Tensor:
    """Return the gradient of a slice: zeros, with the slopes where the slice was."""
    out = slopes.new_zeros(shape)
    view(out, *where).copy_(slopes)
    return out


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each pass doubles the span that an entry has summed."""
    total = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64), copy=True)
    size, span = x.shape[dim], 1
    while span < size:
        later = total.narrow(dim, span, size - span)
        later.copy_(later + total.narrow(dim, 0, size - span))
        span *= 2
    return total


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else _aten.maximum(x, _beside(x, low))
    return x if high is None else _aten.minimum(x, _beside(x, high))


def _beside(x: Tensor, number: Any) -> Tensor:
    if isinstance(number, Tensor):
        return number
    return torch.scalar_tensor(number, dtype=torch.result_type(x, number))


def _pow(x: Any, exponent: Any) -> Tensor:
    """The usual exponents are products and roots. Any other is ``exp(y log|x|)``, in float64."""
    dtype = torch.result_type(x, exponent)
    if not isinstance(exponent, Tensor):
        x = x.to(dtype)
        if exponent in (0, 1, 2, 3, 4):
            return math.prod([x] * int(exponent), start=torch.ones_like(x))
        if exponent in (0.5, -0.5, -1, -2):
            return x.sqrt() if exponent == 0.5 else _pow(x, -exponent).reciprocal()
    if not dtype.is_floating_point:
        raise NotImplementedError
    base = _beside(exponent, x).to(dtype).double()
    power = _beside(x, exponent).to(dtype).double()
    size = torch.where((base.abs() == 1) | (power == 0), 1, (power * base.abs().log()).exp())
    is_odd, is_whole = power.fmod(2).abs() == 1, power.floor() == power
    signed = torch.where(is_odd & (base.reciprocal() + base < 0), -size, size)
    has_no_root = (base < 0) & (base > -math.inf) & ~is_whole
    return torch.where(has_no_root, math.nan, signed).to(dtype)


def _remainder(a: Any, b: Any) -> Tensor:
    rest = _aten.fmod(_beside(b, a), b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _rounded_quotient(a: Tensor, b: Any, rounding_mode: str = "floor") -> Tensor:
    b = _beside(a, b)
    if rounding_mode == "trunc":
        return torch.ops.prims.div(a, b).trunc()
    rest = a.fmod(b)
    whole = torch.ops.prims.div(a - rest, b).round()
    floor = torch.where((rest != 0) & ((rest < 0) != (b < 0)), whole - 1, whole)
    return torch.where(b == 0, a / b, floor) if floor.is_floating_point() else floor


def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    weight, gap = _beside(start, weight), end - start
    return torch.where(weight.abs() < 0.5, start + weight * gap, end - (1 - weight) * gap)


def _mean(x: Tensor, *where: Any, dtype: torch.dtype | None = None) -> Tensor:
    total = _aten.sum(x, *where, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _variance(
    x: Tensor, dims: Any = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    squares = (x - x.mean(dims, True)).square().sum(dims, keepdim)
    count = x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction)
    return squares / max(count, 0)


def _norm(
    x: Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if order == 2:
        return (x * x).sum(dims, keepdim).sqrt()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims or (), keepdim)
    if order == 0:
        return (x != 0).sum(dims, keepdim, dtype=x.dtype)
    return x.abs().pow(order).sum(dims, keepdim).pow(1 / order)


def _extreme(reduce: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Return the largest or the least value, and where it first stands. A NaN beats any other."""
    best, size = reduce(x, dim, True), x.shape[dim]
    places = torch.arange(size, dtype=torch.int32).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    first = torch.where((x == best) | (x != x), places, size).amin(dim, keepdim).long()
    return best.view(first.shape), first


def _max_or_min(reduce: Any) -> Callable[..., Any]:
    return lambda x, *where: _extreme(reduce, x, *where) if where else reduce(x)


def _place_of(reduce: Any) -> Callable[..., Tensor]:
    def place(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return _extreme(reduce, x.reshape(-1) if dim is None else x, dim or 0, keepdim)[1]

    return place


def _flags(reduce: Any) -> Callable[..., Tensor]:
    return lambda x, dims=None, keepdim=False: reduce(x != 0, () if dims is None else dims, keepdim)


def _softmax(x: Tensor, dim: int, _: bool = False) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers / powers.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, True)
    scale = ((x - mean).square().mean(dims, True) + eps).rsqrt()
    out = (x - mean) * scale
    out = out if weight is None else out * weight
    return out if bias is None else out + bias, mean, scale


def _layer_norm_backward(
    slopes: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    weight, dims, scores = rest[0], list(range(-len(shape), 0)), (x - mean) * scale
    inner = slopes if weight is None else slopes * weight
    for_weight, for_bias = ((slopes * scores).sum_to_size(shape), slopes.sum_to_size(shape))
    centre, tilt = inner.mean(dims, True), (inner * scores).mean(dims, True)
    return (inner - centre - scores * tilt) * scale, for_weight.clone(), for_bias.clone()


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return _times(scale, torch.where(x > 0, x, _times(alpha, _times(input_scale, x).expm1())))


def _elu_backward(
    slopes: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    depth = alpha * scale
    below = x + depth if is_result else _times(depth, _times(input_scale, x).exp())
    return slopes * torch.where(x <= 0, _times(input_scale, below), scale)


def _silu_backward(slopes: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return slopes * gate * (1 + x * (1 - gate))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = _times(beta, x)
    return torch.where(scaled > threshold, x, _times(1 / beta, scaled.exp().log1p()))


def _softplus_backward(slopes: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _times(beta, x)
    return torch.where(scaled > threshold, slopes, slopes * scaled.sigmoid())


def _fused_adam_(
    *lists: Sequence[Tensor], lr: Any, beta1: float, beta2: float, eps: float, **others: Any
) -> None:
    """Adam (Kingma and Ba 2015), as torch's one-call form has it."""
    if any(value is not None and value not in (0, False) for value in others.values()):
        raise NotImplementedError
    weights, gradients, means, squares, _, counts = lists
    for weight, gradient, mean, square, count in zip(
        weights, gradients, means, squares, counts, strict=True
    ):
        mean.add_((1 - beta1) * (gradient - mean))
        square.mul_(beta2).add_((1 - beta2) * gradient * gradient)
        first, second = (-(count * math.log(beta)).expm1() for beta in (beta1, beta2))
        weight.sub_((lr / first) * mean / (square.sqrt() * second.rsqrt() + eps))


def _accumulating(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def accumulating(c: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
        return c + combine(_times(value, a.to(torch.result_type(c, a))), b)

    return accumulating


def _added(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def added(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        result = _times(alpha, product(a, b))
        return result + _times(beta, c) if beta else result

    return added


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **SPECIAL,
    # Moving data
    "cat": _cat,
    "stack": lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim),
    "flip": _flip,
    "slice_backward": lambda slopes, shape, *where: _placed(slopes, shape, _aten.slice, *where),
    "select_backward": lambda slopes, shape, *where: _placed(slopes, shape, _aten.select, *where),
    "masked_fill": lambda x, mask, value: torch.where(mask, _beside(x, value).to(x.dtype), x),
    # Arithmetic
    "rsub": lambda a, b, alpha=1: torch.sub(_beside(a, b), a, alpha=alpha),
    "reciprocal": lambda x: torch.ones((), dtype=x.dtype) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "pow": _pow,
    "remainder": _remainder,
    "div": _rounded_quotient,
    "floor_divide": _rounded_quotient,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "lerp": _lerp,
    "addcmul": _accumulating(torch.mul),
    "addcdiv": _accumulating(torch.div),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "isnan": lambda x: x != x,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "logical_xor": lambda a, b: a.bool() ^ b.bool(),
    # Reductions
    "mean": _mean,
    "var": _variance,
    "cumsum": _cumsum,
    "linalg_vector_norm": _norm,
    "max": _max_or_min(torch.amax),
    "min": _max_or_min(torch.amin),
    "argmax": _place_of(torch.amax),
    "argmin": _place_of(torch.amin),
    "any": _flags(torch.amax),
    "all": _flags(torch.amin),
    # Layers
    "addmm": _added(torch.mm),
    "baddbmm": _added(torch.bmm),
    "_softmax": _softmax,
    "_softmax_backward_data": lambda slopes, y, dim, _: y * (slopes - (slopes * y).sum(dim, True)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda slopes, y, dim, _: (
        slopes - y.exp() * slopes.sum(dim, True)
    ),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "relu": lambda x: _clamp(x, 0),
    "threshold_backward": lambda slopes, x, threshold: torch.where(x <= threshold, 0, slopes),
    "sigmoid": lambda x: (1 + (x * -1.0).exp()).reciprocal(),
    "sigmoid_backward": lambda slopes, y: slopes * (1 - y) * y,
    "tanh_backward": lambda slopes, y: slopes * (1 - y * y),
    "silu": lambda x: x / (1 + (-x).exp()),
    "silu_backward": _silu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "_fused_adam_": _fused_adam_,
}
