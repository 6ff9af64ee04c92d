"""The special functions that distributions and simulators need, in ordinary tensor code.

Each is worked out in float64, and is right to the last digits of a float32. A float64 argument
asks for more than that, and is left to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

# A least-squares fit of (1 + x/2) exp(x²) erfc(x), in powers of (2 - x) / (2 + x).
_ERFCX = (
    *(0.510791357, 0.343580319, 0.139735733, 0.0182216697, -0.0107516207, -0.0032434531),
    *(0.00152913965, 0.000430672289, -0.000299360198, -3.66027772e-05, 4.21511911e-05),
)
_SHIFT = 6  # Stirling's series needs an argument of at least this


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The coefficients start with the constant."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _erfcx(x: Tensor) -> Tensor:
    """``exp(x²) erfc(x)``, for ``x >= 0``."""
    share = 2 / (2 + x)
    return share * _polynomial(2 * share - 1, _ERFCX)


def _erfc(x: Tensor) -> Tensor:
    tail = (-x * x).exp() * _erfcx(x.abs())
    return torch.where(x < 0, 2 - tail, tail)


def _erf(x: Tensor) -> Tensor:
    near_zero = x * (2 / math.sqrt(math.pi)) * _polynomial(x * x, (1, -1 / 3, 1 / 10, -1 / 42))
    return torch.where(x.abs() < 0.2, near_zero, 1 - _erfc(x))


def _log_ndtr(x: Tensor) -> Tensor:
    scaled = x / math.sqrt(2)
    far_below = (_erfcx(scaled.abs()) / 2).log() - scaled * scaled
    return torch.where(x < 0, far_below, (-_erfc(scaled) / 2).log1p())


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``x`` or ``1 - x``, whichever is positive; that plus the shift; and ``sin(pi x)``."""
    positive = torch.where(x > 0, x, 1 - x)
    return positive, positive + _SHIFT, (math.pi * (x - x.round())).sin()


def _lgamma(x: Tensor) -> Tensor:
    small, large, sine = _reflected(x)
    series = _polynomial(1 / (large * large), (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)) / large
    stirling = (large - 0.5) * large.log() - large + 0.5 * math.log(2 * math.pi) + series
    result = stirling - math.prod((small + k for k in range(1, _SHIFT)), start=small).log()
    result = torch.where(x > 0, result, (math.pi / sine.abs()).log() - result)
    return torch.where(x.abs() == math.inf, math.inf, result)


def _digamma(x: Tensor) -> Tensor:
    small, large, sine = _reflected(x)
    series = _polynomial(1 / (large * large), (0, 1 / 12, -1 / 120, 1 / 252, -1 / 240))
    result = large.log() - 0.5 / large - series - sum(1 / (small + k) for k in range(_SHIFT))
    mirrored = result - math.pi * (math.pi * (x - x.round())).cos() / sine
    at_pole = torch.where(x == 0, -1 / x, math.nan)
    return torch.where(x > 0, result, torch.where(sine == 0, at_pole, mirrored))


def _trigamma(x: Tensor) -> Tensor:
    small, large, sine = _reflected(x)
    series = _polynomial(1 / large, (0, 1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42, 0, -1 / 30))
    result = series + sum((small + k) ** -2 for k in range(_SHIFT))
    return torch.where(x > 0, result, (math.pi / sine).square() - result)


def _polygamma(order: int, x: Tensor) -> Tensor:
    if order != 1:
        raise NotImplementedError
    return _in_float64(_trigamma, x)


def _atan(x: Tensor) -> Tensor:
    """Halve the angle three times, by ``tan(a/2) = t / (1 + sqrt(1 + t²))``, and sum the series."""
    x = x.clamp(-1e100, 1e100)
    for _ in range(3):
        x = x / (1 + (1 + x * x).sqrt())
    return 8 * x * _polynomial(-x * x, [1 / (2 * k + 1) for k in range(6)])


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y_sign, x_sign = ((1 / each + each).sign() for each in (y, x))  # zeros have signs too
    diagonal = torch.where(y == 0, 0, y_sign * x_sign)
    angle = _atan(torch.where(y.abs() == x.abs(), diagonal, y / x))
    return torch.where(x_sign < 0, angle + math.pi * y_sign, angle)


def _in_float64(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    if any(each.dtype != torch.float32 for each in operands):
        raise NotImplementedError
    return function(*(each.double() for each in operands)).float()


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "erf": _erf,
    "erfc": _erfc,
    "special_log_ndtr": _log_ndtr,
    "lgamma": _lgamma,
    "digamma": _digamma,
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda x: _atan(x / (1 - x * x).sqrt()),
    "acos": lambda x: 2 * _atan(((1 - x) / (1 + x)).sqrt()),
    "tan": lambda x: x.sin() / x.cos(),
    "atanh": lambda x: 0.5 * (x.log1p() - (-x).log1p()),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
}
SPECIAL: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_in_float64, function) for name, function in _FUNCTIONS.items()},
    "polygamma": _polygamma,
}
