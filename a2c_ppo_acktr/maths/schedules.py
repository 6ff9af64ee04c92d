"""How a setting falls from its full value over a run."""

import math


def scheduled(value: float, schedule: str | None, progress: float) -> float:
    """``progress`` is the share of the run that was done before this update."""
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    return value
