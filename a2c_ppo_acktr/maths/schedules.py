"""How a setting falls from its full value over a run."""

import math

_FACTOR = 1.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-5, 1e-2


def scheduled(value: float, schedule: str | None, progress: float) -> float:
    """Return a setting's value, once the share ``progress`` of the run has been done."""
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    return value


def adapted(lr: float, kl: float, desired_kl: float) -> float:
    """Return the next rate: lower if the KL was over twice the aim, higher if under half."""
    if kl > 2 * desired_kl:
        return max(lr / _FACTOR, min(lr, _LOWEST_RATE))
    if kl < desired_kl / 2:
        return min(lr * _FACTOR, max(lr, _HIGHEST_RATE))
    return lr
