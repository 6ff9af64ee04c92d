"""Carries the statistics of a user's normalising wrapper from training to evaluation.

Such a wrapper keeps them as ``obs_rms``, with a ``mean``, a ``var``, a ``count`` and an ``update``
method, as Gymnasium's ``NormalizeObservation`` does.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import Env, EnvBatch, layers
from a2c_ppo_acktr.envs.calls import Request

_ATTRIBUTE = "obs_rms"


class FrozenStatistics:
    """Takes the place of a wrapper's ``obs_rms``, and learns nothing."""

    def __init__(self, statistics: State) -> None:
        self.mean, self.var = np.array(statistics["mean"]), np.array(statistics["var"])
        self.count = statistics["count"]

    def update(self, *_: Any) -> None:
        """Ignore the observations."""


def read_statistics(envs: EnvBatch) -> State | None:
    """Return those of all the copies together, as lists. None if there is no such wrapper."""
    try:
        found = envs.get_attr(_ATTRIBUTE)
        means, variances, counts = (
            np.array([getattr(each, name) for each in found], float)
            for name in ("mean", "var", "count")
        )
    except (UsageError, AttributeError, TypeError, ValueError):
        return None
    weights = counts.ravel() if counts.any() else None
    mean = np.average(means, 0, weights)
    variance = np.average(variances + (means - mean) ** 2, 0, weights)
    return {"mean": mean.tolist(), "var": variance.tolist(), "count": float(counts.sum())}


def freeze_statistics(envs: EnvBatch, statistics: State | None) -> None:
    """Give every copy's wrapper these statistics for good. Another task may have no wrapper."""
    if statistics:
        with suppress(UsageError):
            envs.set_attr(_ATTRIBUTE, FrozenStatistics(statistics))


def freeze_one(env: Env, statistics: State | None) -> None:
    """Do the same for a single environment in this process."""
    if statistics:
        with suppress(UsageError):
            Request("set", _ATTRIBUTE, (FrozenStatistics(statistics),)).answer(layers(env))
