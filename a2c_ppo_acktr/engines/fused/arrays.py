"""What the kernels are given. Every array is contiguous, so one compilation serves every run."""

from typing import NamedTuple

import numpy as np

ACTOR, CRITIC = 0, 1
BLOCK = 256  # rows that pass through a network at once, so that the work stays in the cache
METRICS = ("value_loss", "policy_loss", "entropy", "grad_norm", "approx_kl", "clip_fraction")
VALUE_LOSS, POLICY_LOSS, ENTROPY, GRAD_NORM, APPROX_KL, CLIP_FRACTION = range(len(METRICS))


class Network(NamedTuple):
    parameters: np.ndarray  # all of them; each bias follows its weights
    layers: np.ndarray  # [actor or critic, layer, (inputs, outputs, offset of the weights)]
    activations: np.ndarray  # [layer + 1, BLOCK * widest]; the first holds the input
    choices: np.ndarray
    log_std: int  # its offset
    continuous: int
    masked: bool
    relu: bool


class Rollout(NamedTuple):
    """Views of the storage, in which row ``t * slots + n`` is step t of slot n."""

    flags: np.ndarray  # the records, as bytes
    floats: np.ndarray  # the same records, as float32
    inputs: np.ndarray  # scaled observations, the actor's columns first
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    final_values: np.ndarray
    returns: np.ndarray
    advantages: np.ndarray
    slots: int


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    total: np.ndarray


class Descent(NamedTuple):
    gradients: np.ndarray  # [2, parameters]: the sum, and one block's share of it
    deltas: np.ndarray  # [2, BLOCK * widest]
    moments: np.ndarray  # [2 for Adam or 1 for RMSprop, parameters]
    steps: np.ndarray  # [1]
    shrink: np.ndarray  # [1]: the factor that clips the latest gradient


class Epoch(NamedTuple):
    order: np.ndarray  # of the rows
    minibatches: int
    lr: float
    clip: float
    metrics: np.ndarray  # a row for each tower; at the end the actor's holds the means of both
    board: np.ndarray  # see handover.py


class Objective(NamedTuple):
    ppo: bool
    clip_value_loss: bool
    standardise_minibatch: bool
    value_loss_coef: float
    entropy_coef: float
    max_grad_norm: float
    eps: float
    alpha: float
