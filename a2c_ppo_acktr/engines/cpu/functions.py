"""The vector code of each elementwise statement.

``exp``, ``log``, ``sin`` and their kin are written out in additions, products and quotients. A
system's own library would be slower, and would round in its own way.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from a2c_ppo_acktr.engines.cpu.ir import Vector


class _Format(NamedTuple):
    whole: torch.dtype  # of the same width
    digits: int  # bits after the binary point
    bias: int  # of the exponent
    terms: int  # of the series of exp; the others need fewer


_FORMATS = {
    torch.float32: _Format(torch.int32, 23, 127, 7),
    torch.float64: _Format(torch.int64, 52, 1023, 13),
}
# Each constant is the sum of two numbers, so that a multiple of it can be taken off exactly.
_LOG_TWO = (0.693145751953125, 1.4286068203094173e-06)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17)


def _series(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The coefficients start with the constant."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _clamped(x: Vector, low: float, high: float) -> Vector:
    """A NaN stays one."""
    x = x.like(low).where(x.like(low) > x, x)
    return x.like(high).where(x.like(high) < x, x)


def _reduced(x: Vector, unit: tuple[float, float]) -> tuple[Vector, Vector]:
    """Return the whole number n and the small rest r for which ``x = n * unit + r``."""
    form = _FORMATS[x.dtype]
    magic = x.like(1.5 * 2**form.digits)  # adding this leaves a whole number in the low bits
    shifted = x.fma(1 / sum(unit), magic)
    n = shifted - magic
    count = shifted.cast("bitcast", form.whole) - magic.cast("bitcast", form.whole)
    return count, n.fma(-unit[1], n.fma(-unit[0], x))


def _two_to(n: Vector, dtype: torch.dtype) -> Vector:
    form = _FORMATS[dtype]
    return (n + form.bias).binary("shl", form.digits).cast("bitcast", dtype)


def _exp_parts(x: Vector, low: float, high: float) -> tuple[Vector, Vector]:
    """Return n and q for which ``exp(x) = 2^n (1 + q)``, with x held between two bounds."""
    n, r = _reduced(_clamped(x, low, high), _LOG_TWO)
    terms = range(1, _FORMATS[x.dtype].terms + 1)
    return n, r * _series(r, [1 / math.factorial(k) for k in terms])


def _overflow(x: Vector) -> float:
    """Return a number whose exp is just past the largest of this type."""
    return (_FORMATS[x.dtype].bias + 1.25) * math.log(2)


def exp(x: Vector) -> Vector:
    n, q = _exp_parts(x, -1.2 * _overflow(x), _overflow(x))
    half = n.binary("ashr", 1)  # in two factors, since 2^n itself may be out of range
    scale = _two_to(half, x.dtype)
    return q.fma(scale, scale) * _two_to(n - half, x.dtype)


def expm1(x: Vector) -> Vector:
    n, q = _exp_parts(x, -40, _overflow(x))
    half = _two_to(n - 1, x.dtype)
    return q.fma(half, half - 0.5) * 2


def tanh(x: Vector) -> Vector:
    """``(e - 1) / (e + 1)``, where ``e = exp(2x)``."""
    n, q = _exp_parts(x + x, -40, 40)
    scale = _two_to(n, x.dtype)
    less_one = q.fma(scale, scale - 1)
    return less_one / (less_one + 2)


def log(x: Vector) -> Vector:
    """``n log 2 + 2 atanh((m - 1) / (m + 1))``, where ``x = 2^n m`` and m is near 1."""
    form = _FORMATS[x.dtype]
    bits = x.cast("bitcast", form.whole)
    n = (bits - x.like(math.sqrt(0.5)).cast("bitcast", form.whole)).binary("ashr", form.digits)
    m = (bits - n.binary("shl", form.digits)).cast("bitcast", x.dtype)
    n = n.to(torch.int32).to(x.dtype)
    s = (m - 1) / (m + 1)
    atanh = s * _series(s * s, [2 / (2 * k + 1) for k in range(form.terms - 2)])
    result = n.fma(_LOG_TWO[0], n.fma(_LOG_TWO[1], atanh)).where(x < math.inf, x)
    return result.where(x > 0, x.like(-math.inf).where(x.compare("eq", 0), math.nan))


def log1p(x: Vector) -> Vector:
    """The second term puts back what rounding took from ``1 + x``."""
    total = x + 1
    lost = (x - (total - 1)) / total
    return log(total) + lost.where((total > 0) & (total < math.inf), 0)


def _sine(quarter_turns: int, x: Vector) -> Vector:
    """``sin(x + quarter_turns * pi/2)``. Accurate up to 1e15, and merely bounded beyond."""
    n, r = _reduced(x.to(torch.float64), _HALF_PI)
    n, r = n + quarter_turns, _clamped(r, -1, 1).to(x.dtype)
    terms, square = range(_FORMATS[x.dtype].terms // 2 + 3), -(r * r)
    sine = r * _series(square, [1 / math.factorial(2 * k + 1) for k in terms])
    cosine = _series(square, [1 / math.factorial(2 * k) for k in terms])
    result = cosine.where((n & 1).to(torch.bool), sine)
    return (-result).where((n & 2).to(torch.bool), result)


def _extreme(relation: str, a: Vector, b: Vector) -> Vector:
    """The larger or the smaller. As in torch, a NaN in either gives a NaN."""
    is_first = a.compare(relation, b)
    return a.where(is_first | a.compare("ne", a) if a.prefix == "f" else is_first, b)


def _dividing(instruction: str, a: Vector, b: Vector) -> Vector:
    """A quotient or a remainder. Whole numbers are checked, since the processor would trap."""
    if a.prefix != "f":
        is_safe = a.compare("ne", torch.iinfo(a.dtype).min) | b.compare("ne", -1)
        a.function.require(b.to(torch.bool) & (is_safe if a.prefix == "s" else 1))
    return a.binary(a.prefix + instruction, b)


def _index(index: Vector, size: Vector) -> Vector:
    index.function.require(index.compare("ge", 0) & (index < size))
    return index


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "copy": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": partial(_dividing, "div"),
    "fmod": partial(_dividing, "rem"),
    "abs": lambda x: x.call("fabs") if x.prefix == "f" else (-x).where(x < 0, x),
    "maximum": partial(_extreme, "gt"),
    "minimum": partial(_extreme, "lt"),
    "and": operator.and_,
    "or": operator.or_,
    "xor": lambda a, b: a.binary("xor", b),
    "not": lambda x: x.binary("xor", -1),
    "where": lambda flags, a, b: a.where(flags, b),
    **{x: lambda a, b, x=x: a.compare(x, b) for x in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{x: operator.methodcaller("call", x) for x in ("sqrt", "floor", "ceil", "trunc", "rint")},
    **{function.__name__: function for function in (exp, expm1, tanh, log, log1p)},
    "sin": partial(_sine, 0),
    "cos": partial(_sine, 1),
    "index": _index,
    "wrapped_index": lambda index, size: _index((index + size).where(index < 0, index), size),
}
