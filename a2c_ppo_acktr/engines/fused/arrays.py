"""What the kernels are given. Every array is contiguous, so one compilation serves every run."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.optimiser import trainable
from a2c_ppo_acktr.maths.moments import RunningMeanStd
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.transport.packet import HEADER, HEADER_OFFSETS

ACTOR, CRITIC = 0, 1
BLOCK = 256  # rows that pass through a network at once, so that the work stays in the cache
# Columns of ``Rollout.flags``, and of ``Rollout.floats``.
TERMINATED, TRUNCATED = HEADER_OFFSETS["terminated"], HEADER_OFFSETS["truncated"]
FIRST, LIVE, MASK = HEADER_OFFSETS["first"], HEADER_OFFSETS["live"], HEADER.size
REWARD = HEADER_OFFSETS["reward"] // 4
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


def aligned_zeros(*shape: int) -> np.ndarray:
    """Torch aligns to cache lines, so no kernel's path depends on where its array fell."""
    return torch.zeros(shape).numpy()


def named_views(flat: np.ndarray, policy: nn.Module) -> dict[str, Tensor]:
    """Cut an array with one entry per parameter into tensors shaped like the policy's."""
    parameters = trainable(policy)
    pieces = torch.from_numpy(flat).split([each.numel() for each in parameters.values()])
    return {
        name: piece.view_as(parameter)
        for (name, parameter), piece in zip(parameters.items(), pieces, strict=True)
    }


def bind_network(policy: ActorCritic) -> Network:
    """Move the policy's parameters into one flat array, of which they become views."""
    parameters = trainable(policy)
    flat = aligned_zeros(sum(each.numel() for each in parameters.values()))
    for name, view in named_views(flat, policy).items():
        parameters[name].data = view.copy_(parameters[name].data)
    layers = np.array(
        [
            [
                (layer.in_features, layer.out_features, layer.weight.storage_offset())
                for layer in tower
                if isinstance(layer, nn.Linear)
            ]
            for tower in (policy.actor, policy.critic)
        ],
        np.int64,
    )
    return Network(
        parameters=flat,
        layers=layers,
        activations=aligned_zeros(layers.shape[1] + 1, BLOCK * int(layers[..., :2].max())),
        choices=np.array(policy.layout.choices, np.int64),
        log_std=int(policy.log_std.storage_offset()),
        continuous=policy.layout.continuous,
        masked=policy.layout.masked,
        relu=any(isinstance(layer, nn.ReLU) for layer in policy.actor),
    )


def bind_rollout(storage: RolloutStorage, features: int) -> Rollout:
    def rows(tensor: Tensor) -> np.ndarray:
        return tensor.flatten(0, 1).numpy()

    records = rows(storage.records[storage.history :])
    return Rollout(
        flags=records,
        floats=records.view(np.float32),
        inputs=aligned_zeros(len(records), features),
        actions=rows(storage.actions),
        log_probs=rows(storage.log_probs),
        values=rows(storage.values),
        final_values=rows(storage.final_values),
        returns=rows(storage.returns),
        advantages=rows(storage.advantages),
        slots=storage.slots,
    )


def bind_moments(moments: RunningMeanStd) -> Moments:
    return Moments(moments.mean.numpy(), moments.variance.numpy(), moments.count.numpy())
