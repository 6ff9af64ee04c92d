"""Warns of values that are finite, and would still ruin learning.

It reads the storage, once a rollout, so it serves every backend and engine and costs no step.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import ObservationPart
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.device import numpy_view

_OUTLIER = 1e5  # times the usual size
_FAR_OUTSIDE = 4  # times the declared bound
_BYTE_LIKE = 100  # under such a bound, a picture from 0 to 1 looks black
_Look = Callable[[Any, float], str | None]  # from values and their largest magnitude to a warning


class ValueChecks:
    """Looks for outliers and wrongly declared bounds, and warns of each once.

    Call it on a full storage, before the rewards are changed.
    """

    def __init__(
        self, storage: RolloutStorage, normalised: Iterable[ObservationPart], scales_rewards: bool
    ) -> None:
        self._watched: list[tuple[Any, _Look]] = []
        if scales_rewards:
            self._watch(storage.rewards[..., None], _reward_outlier)
        for part in normalised:
            if part.dtype == "float32":
                self._watch(storage.obs[part.name][1:], partial(_observation_outlier, part.name))
        for part in storage.spec.parts:
            if part.scale is not None and part.dtype != "bool":
                self._watch(storage.obs[part.name][-1], partial(_misdeclared, part))

    def __call__(self, say: Callable[[str], None] = warn) -> None:
        watched = self._watched
        for entry, largest in zip(watched, _largest([each for each, _ in watched]), strict=True):
            if text := entry[1](entry[0], largest):
                say(text)
                self._watched = [each for each in self._watched if each is not entry]

    def _watch(self, values: torch.Tensor, look: _Look) -> None:
        # Numpy has no quick float16.
        self._watched.append((values if values.dtype is torch.half else numpy_view(values), look))


def _largest(arrays: list[Any]) -> list[float]:
    """Return each array's largest magnitude. From a device, they come in one download."""
    found = [abs(each).max() for each in arrays]
    if found and isinstance(found[0], torch.Tensor) and not found[0].is_cpu:
        stacked = torch.stack([each.float() for each in found])
        return torch.zeros(len(found)).copy_(stacked).tolist()
    return list(map(float, found))


def _outlier(values: Any, largest: float) -> tuple[int, str] | None:
    """Find an outlier in ``[T, N, ..., columns]``, and return its column and a description."""
    if not largest > _OUTLIER:
        return None
    values = values if isinstance(values, np.ndarray) else values.cpu().numpy()
    sizes = np.abs(values).reshape(-1, values.shape[-1])
    for column in np.flatnonzero(sizes.max(0) > _OUTLIER).tolist():
        seen = np.sort(sizes[sizes[:, column] > 0, column])
        usual = float(seen[(len(seen) - 1) // 2]) if len(seen) > 1 else 0.0
        # With nothing beside it, as a sparse reward may be, it must be very large indeed.
        if seen[-1] > _OUTLIER * (usual or _OUTLIER):
            place = np.unravel_index(sizes[:, column].argmax(), values.shape[:-1])
            found = values[(*place, column)]
            return column, f"{found:.3g} in slot {place[1]}, where most are about {usual:.3g}"
    return None


def _reward_outlier(values: Any, largest: float) -> str | None:
    found = _outlier(values, largest)
    return found and (
        f"A reward was {found[1]}. Rewards are divided by a running spread that never forgets "
        "it, so learning can stop for good. Bound the reward, in the environment or with "
        "gymnasium.wrappers.ClipReward, and train again."
    )


def _observation_outlier(name: str, values: Any, largest: float) -> str | None:
    found = _outlier(values, largest)
    return found and (
        f"The observation's {name}[{found[0]}] was {found[1]}. It is divided by a running spread "
        "that never forgets it, so the policy can go blind to it for good. Bound it in the "
        "environment, and train again."
    )


def _misdeclared(part: ObservationPart, _: Any, largest: float) -> str | None:
    assert part.scale is not None
    if largest > _FAR_OUTSIDE * part.scale:
        effect = "far too large for the network"
    elif 0 < largest <= 1 and part.scale >= _BYTE_LIKE:
        effect = "nearly black"
    else:
        return None
    return (
        f"The observation's {part.name} reaches {largest:.3g}, but its space says "
        f"{part.scale:g}. It is divided by the second, which leaves it {effect}. "
        "Give the space its real bounds, or scale the image to them."
    )
