"""Converts between the policy's actions, from -1 to 1, and the environment's own units."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec

_LARGEST_BOUND = 1e9  # some spaces say "no bound" with the largest float


class ActionScale:
    """Stretches ``[..., width]`` rows over the bounds. The indices of choices pass through.

    Without ``enabled``, or where the bounds are -1 and 1 already, it computes nothing.
    """

    def __init__(self, spec: GroupSpec, enabled: bool, device: torch.device | str = "cpu") -> None:
        centre, radius = np.zeros(spec.actions.width), np.ones(spec.actions.width)
        if enabled:
            first = len(spec.actions.choices)
            centre[first:], radius[first:] = _centre_and_radius(spec)
        self._is_identity = not centre.any() and bool((radius == 1).all())
        self._centre, self._radius = (torch.tensor(x).float().to(device) for x in (centre, radius))

    def to_env(self, rows: Tensor) -> Tensor:
        return rows if self._is_identity else self._centre + self._radius * rows

    def to_policy(self, rows: Tensor) -> Tensor:
        return rows if self._is_identity else (rows - self._centre) / self._radius


def distribution_bounds(spec: GroupSpec, distribution: str, is_scaled: bool) -> Tensor:
    """Return the ``[2, C]`` centres and radii of a bounded distribution, in the policy's units."""
    if not np.isfinite(_bounds(spec)).all():
        raise UsageError(
            f"--distribution {distribution} needs bounds on every continuous action, and "
            f"{spec.action_space} is unbounded. Bound it, or use --distribution gaussian."
        )
    centre, radius = _centre_and_radius(spec)
    if is_scaled:
        centre, radius = np.zeros_like(centre), np.ones_like(radius)
    return torch.from_numpy(np.stack([centre, radius])).float()


def _centre_and_radius(spec: GroupSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``[C]`` centres and half-widths of the continuous actions' ranges.

    A value that lacks a bound keeps its size, and is centred on the allowed value nearest 0.
    """
    low, high = _bounds(spec)
    nearest = np.clip(0, low, high)
    is_range = np.isfinite(high - low) & (high > low)
    low, high = np.where(is_range, low, nearest - 1), np.where(is_range, high, nearest + 1)
    return (low + high) / 2, (high - low) / 2


def _bounds(spec: GroupSpec) -> np.ndarray:
    """Return the lowest and the highest of each continuous value, as ``[2, C]``."""
    ends = [[box.low.ravel(), box.high.ravel()] for box in _boxes(spec.action_space)]
    bounds = np.concatenate([np.zeros((2, 0)), *ends], 1, dtype=float)
    return np.where(np.abs(bounds) > _LARGEST_BOUND, [[-np.inf], [np.inf]], bounds)


def _boxes(space: spaces.Space[Any]) -> Iterator[spaces.Box]:
    if isinstance(space, spaces.Box):
        yield space
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for child in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _boxes(child)
