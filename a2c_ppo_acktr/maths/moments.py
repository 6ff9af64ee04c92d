"""Weighted means and variances. A weight of 0 removes a row.

Where the rows are spread over several processes, ``pool`` adds up a sum from each.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.core import distributed

# Upstream's constants for normalising observations and rewards.
NORMALISED_LIMIT = 10.0
VARIANCE_EPSILON = 1e-8
ADVANTAGE_EPSILON = 1e-5
_Pool = Callable[[Tensor], Tensor]
_PRIOR_COUNT = 1e-4  # a trace of N(0, 1), so that there is never a division by zero
_FAR, _BEYOND_A_BYTE = 16, 256  # from zero, for a feature that varies and for one that has not yet


def _alone(own: Tensor) -> Tensor:
    return own


def weighted_mean(values: Tensor, weights: Tensor, pool: _Pool = _alone) -> Tensor:
    return pool((values * weights).sum()) / pool(weights.sum()).clamp(min=1)


def _weighted_variance(values: Tensor, weights: Tensor, pool: _Pool = _alone) -> Tensor:
    """The sample variance; that of a single row is 0."""
    deviations = values - weighted_mean(values, weights, pool)
    return pool((deviations.square() * weights).sum()) / (pool(weights.sum()) - 1).clamp(min=1)


def standardise(values: Tensor, weights: Tensor, pool: _Pool = _alone) -> Tensor:
    """``(x - mean) / (sample standard deviation + 1e-5)``.

    A single row has no spread and would become 0, so it is left as it is.
    """
    deviations = values - weighted_mean(values, weights, pool)
    scaled = deviations / (_weighted_variance(values, weights, pool).sqrt() + ADVANTAGE_EPSILON)
    return scaled.where(pool(weights.sum()) > 1, values)


def explained_variance(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """``1 - Var(target - prediction) / Var(target)``, or 0 if the targets are all equal."""
    spread = _weighted_variance(targets, weights)
    return (1 - _weighted_variance(targets - predictions, weights) / spread).where(spread > 0, 0)


def merge_moments(
    mean: Tensor,
    variance: Tensor,
    count: Tensor,
    rows: Tensor,
    weights: Tensor,
    pool: _Pool = _alone,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fold ``[B, D]`` rows into a running mean and variance (Chan et al. 1979), in float64."""
    rows, weights = rows.double(), weights.double()[:, None]
    total = count + pool(weights.sum())
    new_mean = mean + pool(((rows - mean) * weights).sum(0)) / total
    old_squares = count * (variance + (mean - new_mean).square())
    new_squares = pool(((rows - new_mean).square() * weights).sum(0))
    return new_mean, (old_squares + new_squares) / total, total


class RunningMeanStd(nn.Module):
    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))
        self.register_buffer("count", torch.full((1,), _PRIOR_COUNT, dtype=torch.float64))

    def std(self) -> Tensor:
        return (self.variance + VARIANCE_EPSILON).sqrt()

    def centre(self, rows: Tensor, weights: Tensor) -> None:
        """Before the first ``add``, move the prior to features that lie far from zero.

        Its trace adds ``1e-4 * mean**2`` to the sum of squares, which would drown their spread.
        """
        pool = distributed.all_reduce_sum
        rows, weights = rows.double(), weights.double()[:, None]
        mean = pool((rows * weights).sum(0)) / pool(weights.sum()).clamp(min=1)
        squares = pool(((rows - mean).square() * weights).sum(0))
        is_far = mean.abs() > torch.where(squares > 0, _FAR, _BEYOND_A_BYTE)
        is_drowned = _PRIOR_COUNT * mean.square() > 10 * squares
        self.mean.copy_(mean.where(is_far & is_drowned & (self.count < 1), self.mean))

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """Take in ``[B, width]`` rows. The buffers change in place: engines hold views of them."""
        merged = merge_moments(
            self.mean, self.variance, self.count, rows, weights, distributed.all_reduce_sum
        )
        for buffer, value in zip((self.mean, self.variance, self.count), merged, strict=True):
            buffer.copy_(value)
