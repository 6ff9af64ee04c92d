"""Kernels for returns, running moments and reward scaling. ``maths`` has the equations."""

import math

import numpy as np

from a2c_ppo_acktr.engines.fused.arrays import Moments, Rollout
from a2c_ppo_acktr.engines.fused.constants import (
    ADVANTAGE_EPSILON,
    FIRST,
    LIVE,
    NORMALISED_LIMIT,
    REWARD,
    TERMINATED,
    TRUNCATED,
    VARIANCE_EPSILON,
)
from a2c_ppo_acktr.engines.fused.jit import kernel


@kernel
def live_rows(flags: np.ndarray, rows: np.ndarray) -> np.ndarray:
    kept, count = np.empty(len(rows), np.int64), 0
    for row in rows:
        kept[count] = row
        count += flags[row, LIVE]
    return kept[:count]


@kernel
def standardisation(values: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
    """Return the shift and the factor that standardise these rows."""
    if len(rows) < 2:
        return 0.0, 1.0
    mean = squares = 0.0
    for row in rows:
        mean += values[row]
    mean /= len(rows)
    for row in rows:
        squares += (values[row] - mean) * (values[row] - mean)
    return mean, 1 / (math.sqrt(squares / (len(rows) - 1)) + ADVANTAGE_EPSILON)


@kernel
def compute_returns(rollout: Rollout, gamma: float, gae_lambda: float, standardise: bool) -> None:
    flags, values, advantages = rollout.flags, rollout.values, rollout.advantages
    for row in range(len(values) - 1, -1, -1):
        after, advantage = row + rollout.slots, 0.0
        if row < len(advantages):
            if flags[row, LIVE]:
                advantage = rollout.floats[after, REWARD] - np.float64(values[row])
                if flags[after, TERMINATED] or flags[after, TRUNCATED]:
                    advantage += gamma * rollout.final_values[row]
                else:
                    later = advantages[after] if after < len(advantages) else 0.0
                    advantage += gamma * (values[after] + gae_lambda * later)
            advantages[row] = advantage
        rollout.returns[row] = values[row] + advantage
    if standardise:
        shift, factor = standardisation(advantages, live_rows(flags, np.arange(len(advantages))))
        for row in range(len(advantages)):
            advantages[row] = (advantages[row] - shift) * factor


@kernel
def _add_moments(moments: Moments, table: np.ndarray, column: int, rows: np.ndarray) -> None:
    """Take in these rows of the table's columns from ``column`` on."""
    width, total = len(moments.mean), moments.total[0] + len(rows)
    shifts, squares = np.zeros(width), np.zeros(width)
    for row in rows:
        for feature in range(width):
            shifts[feature] += table[row, column + feature] - moments.mean[feature]
    for feature in range(width):
        shift = shifts[feature] / total
        moments.mean[feature] += shift
        squares[feature] = moments.total[0] * (moments.variance[feature] + shift * shift)
    for row in rows:
        for feature in range(width):
            deviation = table[row, column + feature] - moments.mean[feature]
            squares[feature] += deviation * deviation
    for feature in range(width):
        moments.variance[feature] = squares[feature] / total
    moments.total[0] = total


@kernel
def observe(rollout: Rollout, moments: Moments, column: int) -> None:
    rows = live_rows(rollout.flags, np.arange(rollout.slots, len(rollout.flags)))
    _add_moments(moments, rollout.floats, column, rows)


@kernel
def scale_rewards(rollout: Rollout, moments: Moments, sums: np.ndarray, gamma: float) -> None:
    flags, floats, slots = rollout.flags, rollout.floats, rollout.slots
    history = np.empty((len(rollout.advantages), 1))
    for start in range(0, len(history), slots):
        for slot in range(slots):
            row = start + slot
            before = 0.0 if flags[row, FIRST] else gamma * sums[slot]
            sums[slot] = before + floats[row + slots, REWARD] if flags[row, LIVE] else 0.0
            history[row, 0] = sums[slot]
    _add_moments(moments, history, 0, live_rows(flags, np.arange(len(history))))
    std = np.float32(math.sqrt(moments.variance[0] + VARIANCE_EPSILON))
    for row in range(slots, len(floats)):
        floats[row, REWARD] = min(
            max(floats[row, REWARD] / std, -NORMALISED_LIMIT), NORMALISED_LIMIT
        )
