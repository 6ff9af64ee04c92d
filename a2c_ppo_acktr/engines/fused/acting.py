"""Kernels that scale observations, choose actions and value states."""

import math
from typing import Any

import numpy as np

from a2c_ppo_acktr.engines.fused.arrays import ACTOR, BLOCK, CRITIC, Moments, Network
from a2c_ppo_acktr.engines.fused.constants import (
    LOG_SQRT_TWO_PI,
    MASK,
    MASKED_LOGIT,
    NORMALISED_LIMIT,
    VARIANCE_EPSILON,
)
from a2c_ppo_acktr.engines.fused.jit import kernel, variable
from a2c_ppo_acktr.engines.fused.mlp import ZERO, forward

_LIMIT = np.float32(NORMALISED_LIMIT)


@kernel
def scale_vectors(
    floats: np.ndarray, inputs: np.ndarray, moments: Moments, column: int, start: int, stop: int
) -> None:
    """Fill rows of ``inputs`` from the records' vector at ``column``. Empty moments only copy."""
    for feature in range(inputs.shape[1]):
        if len(moments.mean) == 0:
            for row in range(start, stop):
                inputs[row, feature] = floats[row, column + feature]
            continue
        mean = np.float32(moments.mean[feature])
        std = np.float32(math.sqrt(moments.variance[feature] + VARIANCE_EPSILON))
        for row in range(start, stop):
            score = (floats[row, column + feature] - mean) / std
            inputs[row, feature] = min(max(score, -_LIMIT), _LIMIT)


@kernel
def log_softmax(network: Network, outputs: np.ndarray, flags: np.ndarray, rows: np.ndarray) -> None:
    """Replace each choice's logits by log-probabilities, under the rows' masks."""
    for index in range(len(rows)):
        start = 0
        for options in network.choices:
            largest = np.float32(-np.inf)
            for option in range(start, start + options):
                if network.masked and not flags[rows[index], MASK + option]:
                    outputs[index, option] = MASKED_LOGIT
                largest = max(largest, outputs[index, option])
            total = ZERO
            for option in range(start, start + options):
                outputs[index, option] -= largest
                total += math.exp(outputs[index, option])
            log_total = math.log(total)
            for option in range(start, start + options):
                outputs[index, option] -= log_total
            start += options


@kernel
def act(bundled: Any, start: int, stop: int) -> None:
    """Store actions and their log-probabilities. A negative ``column`` means already scaled."""
    network, rollout, noise, moments, column = bundled[0]
    if column >= 0:
        scale_vectors(rollout.floats, rollout.inputs, moments, column, start, stop)
    actions, choices = rollout.actions, network.choices
    for block in range(start, stop, BLOCK):
        rows = np.arange(block, min(block + BLOCK, stop))
        outputs = forward(network, variable(ACTOR), rollout.inputs, rows)
        log_softmax(network, outputs, rollout.flags, rows)
        for index in range(len(rows)):
            row, log_prob, first = rows[index], 0.0, 0
            for choice in range(len(choices)):
                best = first
                for option in range(first + 1, first + choices[choice]):
                    if outputs[index, option] + noise[row, option] > (
                        outputs[index, best] + noise[row, best]
                    ):
                        best = option
                actions[row, choice] = best - first
                log_prob += outputs[index, best]
                first += choices[choice]
            for axis in range(network.continuous):
                log_std = network.parameters[network.log_std + axis]
                mean, std = outputs[index, first + axis], math.exp(log_std)
                action = mean + std * noise[row, first + axis]
                actions[row, len(choices) + axis] = action
                score = (action - mean) / std  # of the action as stored, after rounding
                log_prob -= 0.5 * score * score + log_std + LOG_SQRT_TWO_PI
            rollout.log_probs[row] = log_prob


@kernel
def value(network: Network, inputs: np.ndarray, values: np.ndarray) -> None:
    for block in range(0, len(inputs), BLOCK):
        rows = np.arange(block, min(block + BLOCK, len(inputs)))
        outputs = forward(network, variable(CRITIC), inputs, rows)
        for index in range(len(rows)):
            values[block + index] = outputs[index, 0]
