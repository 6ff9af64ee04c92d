"""Kernels for gradient clipping, Adam and RMSprop, and a pass over the minibatches."""

import math

import numpy as np

from a2c_ppo_acktr.engines.fused import handover
from a2c_ppo_acktr.engines.fused.arrays import (
    ACTOR,
    CRITIC,
    GRAD_NORM,
    Descent,
    Epoch,
    Network,
    Objective,
    Rollout,
)
from a2c_ppo_acktr.engines.fused.constants import BETA1, BETA2
from a2c_ppo_acktr.engines.fused.gradients import span, tower_gradients
from a2c_ppo_acktr.engines.fused.jit import kernel, summing_kernel, variable
from a2c_ppo_acktr.engines.fused.mlp import ZERO
from a2c_ppo_acktr.engines.fused.statistics import live_rows

_NORM_EPSILON = 1e-6  # as in torch's clip_grad_norm_


@kernel
def learn_epoch(
    network: Network,
    rollout: Rollout,
    descent: Descent,
    objective: Objective,
    epoch: Epoch,
    is_helper: bool,
) -> None:
    """Step on each even piece of the order, and write the means of the metrics.

    The towers meet only in the gradient's norm, so a helper thread, with buffers of its own, may
    take the critic's share of any step. The arithmetic is the same whoever does it.
    """
    board, metrics = epoch.board, epoch.metrics
    if is_helper:
        offered = handover.await_offer(board, variable(-1))
        while offered >= 0:
            if handover.take(board, offered):
                _advance(network, rollout, descent, objective, epoch, variable(CRITIC), offered)
                handover.finish(board, offered)
            offered = handover.await_offer(board, offered)
        return
    metrics[:] = 0
    for job in range(epoch.minibatches + 1):
        handover.offer(board, job)
        _advance(network, rollout, descent, objective, epoch, variable(ACTOR), job)
        if handover.take(board, job):
            _advance(network, rollout, descent, objective, epoch, variable(CRITIC), job)
            handover.finish(board, job)
        handover.await_finish(board, job)
        if job < epoch.minibatches:
            norm = math.sqrt(_sum_of_squares(descent.gradients[0]))
            metrics[ACTOR, GRAD_NORM] += norm
            descent.shrink[0] = min(objective.max_grad_norm / (norm + _NORM_EPSILON), 1.0)
            descent.steps[0] += 1
    for index in range(metrics.shape[1]):
        metrics[ACTOR, index] = (metrics[ACTOR, index] + metrics[CRITIC, index]) / epoch.minibatches


@kernel
def _advance(
    network: Network,
    rollout: Rollout,
    descent: Descent,
    objective: Objective,
    epoch: Epoch,
    tower: int,
    minibatch: int,
) -> None:
    """Step a tower on the gradient of the minibatch before, then find that of this one."""
    if minibatch > 0:
        first, last = span(network, tower)
        parameters, gradients = network.parameters[first:last], descent.gradients[0, first:last]
        squares, shrink = descent.moments[-1, first:last], descent.shrink[0]
        if objective.ppo:
            means, steps = descent.moments[0, first:last], float(descent.steps[0])
            _adam(parameters, gradients, means, squares, steps, shrink, epoch.lr, objective.eps)
        else:
            _rmsprop(parameters, gradients, squares, shrink, epoch.lr, objective)
    if minibatch < epoch.minibatches:
        size, extra = divmod(len(epoch.order), epoch.minibatches)
        start = minibatch * size + min(minibatch, extra)
        rows = live_rows(rollout.flags, epoch.order[start : start + size + (minibatch < extra)])
        tower_gradients(
            network, rollout, descent, objective, tower, rows, epoch.clip, epoch.metrics[tower]
        )


@summing_kernel
def _sum_of_squares(values: np.ndarray) -> float:
    total = ZERO
    for index in range(len(values)):
        total += values[index] * values[index]
    return float(total)


@kernel
def _adam(
    parameters: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    steps: float,
    shrink: np.float32,
    lr: float,
    eps: float,
) -> None:
    """Kingma and Ba 2015, algorithm 1."""
    rate = np.float32(lr / (1 - BETA1**steps))
    correction, floor = np.float32(1 / math.sqrt(1 - BETA2**steps)), np.float32(eps)
    for index in range(len(parameters)):
        gradient = gradients[index] * shrink
        mean = means[index] + np.float32(1 - BETA1) * (gradient - means[index])
        square = np.float32(BETA2) * squares[index] + np.float32(1 - BETA2) * gradient * gradient
        means[index], squares[index] = mean, square
        parameters[index] -= rate * mean / (np.sqrt(square) * correction + floor)


@kernel
def _rmsprop(
    parameters: np.ndarray,
    gradients: np.ndarray,
    squares: np.ndarray,
    shrink: np.float32,
    lr: float,
    objective: Objective,
) -> None:
    rate, floor = np.float32(lr), np.float32(objective.eps)
    old_share, new_share = np.float32(objective.alpha), np.float32(1 - objective.alpha)
    for index in range(len(parameters)):
        gradient = gradients[index] * shrink
        squares[index] = square = old_share * squares[index] + new_share * gradient * gradient
        parameters[index] -= rate * gradient / (np.sqrt(square) + floor)
