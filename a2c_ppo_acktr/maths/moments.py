"""Weighted means and variances. A weight of 0 removes a row.

Where the rows are spread over several ranks, ``pool`` adds up a sum from each. The running
statistics change their buffers in place and read no value, so that they can be compiled.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.core import distributed

# Upstream's constants for normalising observations and rewards.
NORMALISED_LIMIT = 10.0
VARIANCE_EPSILON = 1e-8
ADVANTAGE_EPSILON = 1e-5
_Pool = Callable[[Tensor], Tensor]
_PRIOR_COUNT = 1e-4  # upstream starts from this much of a standard normal
_SEGMENTS = 4  # of a batch. A value is usual if every one of them reaches it.
_MARGIN = 3  # times what is usual, up to which a value counts in full
_CONSTANT_ROWS = 1024  # the most that a feature's past weighs while it has never varied
_LARGEST_GAIN = 1e30  # so that it fits into float32
_LARGEST_REWARD = 100.0  # of those that recur, after scaling


def _alone(own: Tensor) -> Tensor:
    return own


def weighted_mean(values: Tensor, weights: Tensor, pool: _Pool = _alone) -> Tensor:
    """Return the mean over all elements, or 0 if none has a weight."""
    return pool((values * weights).sum()) / pool(weights.sum()).clamp(min=1)


def _weighted_variance(values: Tensor, weights: Tensor, pool: _Pool = _alone) -> Tensor:
    """Return the sample variance. That of a single row is 0."""
    deviations = values - weighted_mean(values, weights, pool)
    return pool((deviations.square() * weights).sum()) / (pool(weights.sum()) - 1).clamp(min=1)


def standardise(values: Tensor, weights: Tensor, pool: _Pool = _alone) -> Tensor:
    """Return ``(x - mean) / (sample standard deviation + 1e-5)``.

    A single row has no spread and would become 0, so it is left as it is.
    """
    deviations = values - weighted_mean(values, weights, pool)
    scaled = deviations / (_weighted_variance(values, weights, pool).sqrt() + ADVANTAGE_EPSILON)
    return scaled.where(pool(weights.sum()) > 1, values)


def explained_variance(predictions: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return ``1 - Var(target - prediction) / Var(target)``, or 0 if the targets are all equal."""
    spread = _weighted_variance(targets, weights)
    return (1 - _weighted_variance(targets - predictions, weights) / spread).where(spread > 0, 0)


class RunningMeanStd(nn.Module):
    """The mean and variance of each of ``width`` features, as upstream and SB3 keep them."""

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

    def standardise(self, values: Tensor) -> Tensor:
        """Return ``[..., width]`` values in standard deviations from the mean."""
        return (values - self.mean.float()) / self.std().float()

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """Fold in ``[B, width]`` rows with ``[B]`` weights, in float64 (Chan et al. 1979)."""
        pool, rows, weights = distributed.all_reduce_sum, rows.double(), weights.double()[:, None]
        count = self.count + pool(weights.sum())
        divisor = count.clamp(min=_PRIOR_COUNT)
        mean = self.mean + pool(((rows - self.mean) * weights).sum(0)) / divisor
        old_squares = self.count * (self.variance + (self.mean - mean).square())
        new_squares = pool(((rows - mean).square() * weights).sum(0))
        self.variance.copy_((old_squares + new_squares) / divisor)
        self.mean.copy_(mean)
        self.count.copy_(count)


class RobustMeanStd(RunningMeanStd):
    """Statistics of observations that work in any units, and that a glitch cannot spoil.

    A feature that has never varied is standardised to 0, since nothing has been learned about it.
    ``kept`` is ``[width]``, and marks the features that pass through unchanged.
    """

    kept: Tensor
    spike: Tensor  # the size of a feature's latest departure from its usual range
    offset: Tensor
    gain: Tensor

    def __init__(self, kept: Tensor) -> None:
        super().__init__(len(kept))
        self.variance, self.count = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        self.register_buffer("kept", kept, persistent=False)
        self.register_buffer("spike", torch.zeros_like(self.mean))
        self.register_buffer("offset", torch.zeros(len(kept)))
        self.register_buffer("gain", torch.ones(len(kept)))

    def std(self) -> Tensor:
        return self.variance.sqrt()

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.offset) * self.gain

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """Fold in ``[B, width]`` rows, given in the order of time, with outliers clipped."""
        rows = rows.double()
        super().add(rows.clamp(*self._limits(rows, weights[:, None] > 0)), weights)
        has_varied, is_kept = self.variance > 0, self.kept | (self.count == 0)
        # Or a long constant past would make the first real movements look huge.
        self.count.copy_(self.count.where(has_varied, self.count.clamp(max=_CONSTANT_ROWS)))
        gain = (1 / self.std()).clamp(max=_LARGEST_GAIN) * has_varied
        self.gain.copy_(gain.masked_fill(is_kept, 1))
        self.offset.copy_(self.mean.masked_fill(is_kept, 0))

    def _limits(self, rows: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ``[width]`` bounds of the values that count in full.

        They take in what has been usual so far, and what lasts through this whole batch. So a real
        change of scale is followed at once, and a short burst is not.
        """
        highs = torch.stack([x.amax(0) for x in rows.where(live, -math.inf).chunk(_SEGMENTS)])
        lows = torch.stack([x.amin(0) for x in rows.where(live, math.inf).chunk(_SEGMENTS)])
        highs, lows = distributed.all_reduce_max(highs), -distributed.all_reduce_max(-lows)
        high = highs.where(highs > -math.inf, math.inf).amin(0)  # an empty segment has no say
        low = lows.where(lows < math.inf, -math.inf).amax(0)
        margin = torch.maximum(_MARGIN * (high - low).abs(), NORMALISED_LIMIT * self.std())
        # A feature that is constant but for rare events gets its scale from the second of them.
        spike = torch.maximum(highs.amax(0) - high, low - lows.amin(0)).clamp(min=0)
        margin = torch.maximum(margin, torch.minimum(spike, self.spike) * (self.variance == 0))
        self.spike.copy_(spike.where(spike > 0, self.spike))
        ends = torch.stack([low, high, self.mean.where(self.count > 0, high)])
        return ends.amin(0) - margin, ends.amax(0) + margin


class ReturnStatistics(RunningMeanStd):
    """The spread of discounted sums of rewards, and rewards scaled by it, as upstream has them."""

    def __init__(self) -> None:
        super().__init__(1)

    def screen(self, rewards: Tensor) -> Tensor:
        """Take note of ``[T, N]`` rewards, and return them as the sums should count them."""
        return rewards

    def scale(self, rewards: Tensor) -> Tensor:
        return (rewards / self.std().float()).clamp(-NORMALISED_LIMIT, NORMALISED_LIMIT)


class RobustReturnStatistics(ReturnStatistics):
    """Scales rewards of any units. A size of reward is believed once it has come at two steps.

    Rewards of a believed size keep their ratios. Larger ones keep their order, but are compressed,
    and add no more to the spread than a believed one could.
    """

    largest: Tensor  # the two largest magnitudes so far, from different steps

    def __init__(self) -> None:
        super().__init__()
        self.count.zero_()
        self.register_buffer("largest", torch.zeros(2, dtype=torch.float64))

    def screen(self, rewards: Tensor) -> Tensor:
        sizes = torch.cat([self.largest, distributed.all_reduce_max(rewards.abs().amax(1))])
        first = sizes.amax(0)
        is_first = sizes == first
        second = sizes.masked_fill(is_first & (is_first.sum() == 1), 0).amax(0)
        self.largest.copy_(torch.stack([first, second]))
        return rewards.clamp(-_MARGIN * second, _MARGIN * second)

    def scale(self, rewards: Tensor) -> Tensor:
        first, second = self.largest.unbind()
        # The spread alone is too small where the sums are nearly constant, or nearly always 0.
        spread = torch.maximum(self.variance.sqrt(), self.mean.abs() / NORMALISED_LIMIT)
        spread = torch.maximum(spread, second / _LARGEST_REWARD)
        # The very first reward has nothing to be compared with, so it is its own unit.
        spread = spread.where(second > 0, first.where(first > 0, 1))
        limit, sizes = _MARGIN * second.where(second > 0, first), rewards.double().abs()
        compressed = sizes.where(sizes <= limit, limit * (2 - (limit / sizes).sqrt()))
        return (compressed.where(rewards > 0, -compressed) / spread).float()
