"""The statistics of Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice".

Scores come as one array per environment, with a value per run. A statistic reduces the last axis,
so it serves the scores themselves and a batch of resamples alike.
"""

from collections.abc import Callable, Sequence

import numpy as np

Strata = Sequence[np.ndarray]

_RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)
_AT_ONCE = 250


def mean(strata: Strata) -> np.ndarray:
    """Return the mean, in which each environment counts the same however many runs it has."""
    return np.asarray(np.mean([scores.mean(-1) for scores in strata], 0))


def iqm(strata: Strata) -> np.ndarray:
    """Return the mean of all runs but the best and the worst quarter, rounded down."""
    scores = np.sort(np.concatenate(strata, -1), -1)
    count = scores.shape[-1]
    return np.asarray(scores[..., count // 4 : count - count // 4].mean(-1))


def improvement(strata: Strata) -> np.ndarray:
    """Return the chance that a run of X beats one of Y; a tie is half. X's strata come first."""
    half = len(strata) // 2
    chances = [
        (1 + np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1))) / 2
        for x, y in zip(strata[:half], strata[half:], strict=True)
    ]
    return np.asarray(np.mean(chances, 0))


def profile(strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """Return the share of runs above each threshold, averaged over the environments."""
    return mean([scores[..., None, :] > thresholds[:, None] for scores in strata])


def interval(statistic: Callable[[Strata], np.ndarray], strata: Strata) -> np.ndarray | None:
    """Return the 95% percentile interval, resampling the runs of each environment on their own.

    There is none if an environment has one run, which says nothing of the spread.
    """
    if any(len(scores) < 2 for scores in strata):
        return None
    ordered = [np.sort(scores) for scores in strata]  # so that folder names do not matter
    generator = np.random.default_rng(0)
    values = [
        statistic([generator.choice(scores, (_AT_ONCE, len(scores))) for scores in ordered])
        for _ in range(_RESAMPLES // _AT_ONCE)
    ]
    return np.percentile(np.concatenate(values), _PERCENTILES, axis=0)


def band(curves: np.ndarray) -> np.ndarray | None:
    """Return that interval, ``[2, points]``, for the mean of ``[runs, points]`` curves."""
    count = len(curves)
    if count < 2:
        return None
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES // 5)
    return np.percentile(draws @ curves / count, _PERCENTILES, axis=0)
