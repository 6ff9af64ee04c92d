"""The losses of PPO and A2C, with their gradients written out by hand."""

import math

import numpy as np

from a2c_ppo_acktr.engines.fused.acting import log_softmax
from a2c_ppo_acktr.engines.fused.arrays import (
    ACTOR,
    APPROX_KL,
    BLOCK,
    CLIP_FRACTION,
    CRITIC,
    ENTROPY,
    POLICY_LOSS,
    VALUE_LOSS,
    Descent,
    Network,
    Objective,
    Rollout,
)
from a2c_ppo_acktr.engines.fused.constants import LOG_SQRT_TWO_PI
from a2c_ppo_acktr.engines.fused.jit import inlined_kernel, kernel, variable
from a2c_ppo_acktr.engines.fused.mlp import backward, forward, matrix
from a2c_ppo_acktr.engines.fused.statistics import standardisation


@kernel
def span(network: Network, tower: int) -> tuple[int, int]:
    """Where a tower's parameters lie. The log standard deviations are the actor's."""
    border = network.layers[CRITIC, 0, 2]
    return (0, border) if tower == ACTOR else (border, len(network.parameters))


@inlined_kernel
def tower_gradients(
    network: Network,
    rollout: Rollout,
    descent: Descent,
    objective: Objective,
    tower: int,
    rows: np.ndarray,
    clip: float,
    metrics: np.ndarray,
) -> None:
    """Put a tower's gradient over these live rows in ``descent.gradients[0]``; add its metrics."""
    shift, factor = 0.0, 1.0
    if objective.standardise_minibatch and tower == ACTOR:
        shift, factor = standardisation(rollout.advantages, rows)
    first, last = span(network, tower)
    total, weight = descent.gradients[0, first:last], 1 / max(len(rows), 1)
    if len(rows) == 0:
        total[:] = 0
    for start in range(0, len(rows), BLOCK):
        block, gradients = rows[start : start + BLOCK], descent.gradients[min(start, 1)]
        if tower == ACTOR:
            _actor_deltas(
                network, rollout, descent.deltas[0], gradients, objective,
                block, weight, shift, factor, clip, metrics,
            )  # fmt: skip
        else:
            metrics[VALUE_LOSS] += _critic_deltas(
                network, rollout, descent.deltas[0], objective, block, weight, clip
            )
        backward(network, tower, len(block), descent.deltas, gradients)
        if start > 0:
            share = gradients[first:last]
            for index in range(len(total)):
                total[index] += share[index]


@inlined_kernel
def _actor_deltas(
    network: Network,
    rollout: Rollout,
    flat_deltas: np.ndarray,
    gradients: np.ndarray,
    objective: Objective,
    rows: np.ndarray,
    weight: float,
    shift: float,
    factor: float,
    clip: float,
    metrics: np.ndarray,
) -> None:
    """Write the loss's gradient at the actor's outputs, and at the log standard deviations.

    For a categorical, d log p(a) / d z_i = [i = a] - p_i and d H / d z_i = -p_i (log p_i + H).
    For a Gaussian with score s, d log p / d mean = s / std and d log p / d log std = s² - 1.
    """
    outputs = forward(network, variable(ACTOR), rollout.inputs, rows)
    log_softmax(network, outputs, rollout.flags, rows)
    deltas = matrix(flat_deltas, 0, len(rows), outputs.shape[1])
    choices, axes = network.choices, network.continuous
    # In a loop of their own, the reads of scattered rows overlap.
    actions = np.empty((len(rows), rollout.actions.shape[1]), np.float32)
    advantages, old_log_probs = np.empty(len(rows), np.float32), np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        advantages[index], old_log_probs[index] = rollout.advantages[row], rollout.log_probs[row]
        for column in range(actions.shape[1]):
            actions[index, column] = rollout.actions[row, column]
    logits, bonus = outputs.shape[1] - axes, objective.entropy_coef * weight
    precisions, log_std_gradients, log_normaliser = np.empty(axes), np.zeros(axes), 0.0
    for axis in range(axes):
        log_std = np.float64(network.parameters[network.log_std + axis])
        precisions[axis] = math.exp(-log_std)
        log_normaliser += log_std + LOG_SQRT_TWO_PI

    for index in range(len(rows)):
        log_prob, first = -log_normaliser, 0
        for choice in range(len(choices)):
            log_prob += outputs[index, first + int(actions[index, choice])]
            first += choices[choice]
        for axis in range(axes):
            error = actions[index, len(choices) + axis] - outputs[index, logits + axis]
            outputs[index, logits + axis] = score = error * precisions[axis]
            log_prob -= 0.5 * score * score

        advantage = (advantages[index] - shift) * factor
        loss, slope = -advantage * log_prob, -advantage  # slope is d loss / d log p
        if objective.ppo:
            log_ratio = log_prob - old_log_probs[index]
            ratio = math.exp(log_ratio)
            clipped = min(max(ratio, 1 - clip), 1 + clip)
            loss = slope = -advantage * ratio
            if -advantage * clipped > loss:
                loss, slope = -advantage * clipped, 0.0
            metrics[APPROX_KL] += weight * (ratio - 1 - log_ratio)
            metrics[CLIP_FRACTION] += weight * (clipped != ratio)
        metrics[POLICY_LOSS] += weight * loss
        slope *= weight

        first = 0
        for choice in range(len(choices)):
            entropy = 0.0
            for option in range(first, first + choices[choice]):
                deltas[index, option] = math.exp(outputs[index, option])
                entropy -= deltas[index, option] * outputs[index, option]
            for option in range(first, first + choices[choice]):
                deltas[index, option] *= bonus * (outputs[index, option] + entropy) - slope
            deltas[index, first + int(actions[index, choice])] += slope
            metrics[ENTROPY] += weight * entropy
            first += choices[choice]
        for axis in range(axes):
            score = outputs[index, logits + axis]
            deltas[index, logits + axis] = slope * score * precisions[axis]
            log_std_gradients[axis] += slope * (score * score - 1) - bonus

    metrics[ENTROPY] += weight * len(rows) * (log_normaliser + 0.5 * axes)
    for axis in range(axes):
        gradients[network.log_std + axis] = log_std_gradients[axis]


@inlined_kernel
def _critic_deltas(
    network: Network,
    rollout: Rollout,
    deltas: np.ndarray,
    objective: Objective,
    rows: np.ndarray,
    weight: float,
    clip: float,
) -> float:
    """Write the loss's gradient at the critic's outputs, and return the loss."""
    values, total = forward(network, variable(CRITIC), rollout.inputs, rows), 0.0
    weight *= 0.5 if objective.ppo else 1.0  # upstream halves only PPO's
    for index in range(len(rows)):
        row, value = rows[index], np.float64(values[index, 0])
        error = value - rollout.returns[row]
        loss, slope = error * error, 2 * error
        if objective.ppo and objective.clip_value_loss:
            old = rollout.values[row]
            clipped_error = min(max(value, old - clip), old + clip) - rollout.returns[row]
            if abs(clipped_error) > abs(error):
                loss, slope = clipped_error * clipped_error, 0.0
        total += weight * loss
        deltas[index] = objective.value_loss_coef * weight * slope
    return total
