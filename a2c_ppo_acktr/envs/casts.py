"""Turns what an environment returns into arrays, without losing what it meant."""

from typing import Any

import numpy as np

_FEW_LEVELS = 8  # fractions that all lie below this were not meant to be rounded
_OVERSHOOT = 0.25  # of a type's range; a bicubic resize overshoots it at sharp edges


class BadValue(ValueError):
    """An environment returned something unusable. The caller adds which environment."""


def as_numbers(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        try:
            found = np.asarray(value, np.float64)
        except (RuntimeError, TypeError):  # torch's, for a gradient, a GPU or bfloat16
            found = np.asarray(_detached(value), np.float64)
    except (TypeError, ValueError):
        found = None
    if found is None or value is None:
        raise BadValue(f"returned a {type(value).__name__} as {name}, not numbers")
    return found


def _detached(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_detached, value))
    return value.detach().cpu().double() if hasattr(value, "detach") else value


class IntegerCast:
    """Casts to a space's integer or bool type. Numpy's own cast would wrap, and hide a NaN."""

    def __init__(self, dtype: np.dtype[Any], name: str) -> None:
        self._dtype, self._name = dtype, name
        self._has_seen_scale = False  # only the first picture tells: a later one may fade to black

    def __call__(self, value: np.ndarray) -> np.ndarray:
        if np.can_cast(value.dtype, self._dtype) or not value.size:
            return value
        low, high = float(value.min()), float(value.max())
        if not np.isfinite(high - low):
            raise BadValue(f"returned a NaN or infinite {self._name}")
        if not self._has_seen_scale and (low or high):
            if max(-low, high) < _FEW_LEVELS and (value % 1).any():
                raise self._refusal("fractions", low, high, "would round them away")
            self._has_seen_scale = True
        if self._dtype.kind != "b":
            least, most = np.iinfo(self._dtype).min, np.iinfo(self._dtype).max
            if (beyond := max(least - low, high - most)) > _OVERSHOOT * (most - least):
                raise self._refusal("values", low, high, f"holds only {least} to {most}")
            value = value.astype(float).clip(least, most) if beyond > 0 else value
        return value.astype(self._dtype)

    def _refusal(self, what: str, low: float, high: float, loss: str) -> BadValue:
        return BadValue(
            f"returned {self._name} as {what} from {low:.3g} to {high:.3g}, but its space is "
            f"{self._dtype}, which {loss}. Scale them to that space, or declare a float32 Box"
        )
