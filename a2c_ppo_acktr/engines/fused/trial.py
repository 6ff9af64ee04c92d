"""A copy of a learner, with made-up weights and a made-up rollout, for the proof to run on."""

import copy
import dataclasses
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.optimiser import MOMENTS, trainable
from a2c_ppo_acktr.algo.rewards import ReturnScaling
from a2c_ppo_acktr.core.types import Metrics, State
from a2c_ppo_acktr.maths.moments import RunningMeanStd
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.player import Actor, TorchActor
from a2c_ppo_acktr.rollout.storage import RolloutStorage

STEPS, SLOTS = 4, 8
_OUTLIER = 30  # standard deviations: past every limit


class Scene(NamedTuple):
    scale: float  # of observations, rewards and values
    max_grad_norm: float
    progress: float


# In the first, every clip and limit is at work. In the second, every epsilon is.
SCENES = (Scene(1.0, 0.25, 0.3), Scene(1e-4, 1e4, 0.7))


class Trial:
    """The same arguments give the same numbers. It runs the readable code until told otherwise.

    It keeps the run's network and switches. The coefficients are its own, so that no term of the
    loss is too small to be seen, and no step too large to be compared.
    """

    def __init__(self, original: Algorithm, scene: Scene, seed: int) -> None:
        self._generator, self._scale = torch.Generator().manual_seed(seed), scene.scale
        self.policy = policy = self._made_up_policy(original.policy)
        spec = dataclasses.replace(original.storage.spec, slots=SLOTS)
        self.storage = RolloutStorage(spec, STEPS, original.storage.device, policy.frame_stack)
        self._make_up_rollout(self.storage)
        self._share = 1 / math.sqrt(sum(each.numel() for each in policy.parameters()))
        config = dataclasses.replace(
            original.config,
            lr=0.6 * self._share / math.sqrt(policy.layout.width),
            eps=self._share,
            alpha=0.8,
            gamma=0.9,
            gae_lambda=0.7,
            entropy_coef=0.3,
            value_loss_coef=0.7,
            clip_param=0.08,
            max_grad_norm=scene.max_grad_norm,
            ppo_epoch=1 + original.config.recompute_advantages,
            num_mini_batch=3 - original.config.recompute_advantages,
            minibatch_size=None,
            target_kl=original.config.target_kl and 1e9,  # set, but never reached
        )
        self.algorithm = type(original)(policy, self.storage, config, self._generator)
        self.actor: Actor = TorchActor(policy, self.storage, Tensor.numpy)
        self.scaling = ReturnScaling(self.storage, config.gamma)

    def load_past(self) -> None:
        """Give the optimiser and the reward scaling the state of a run under way."""
        moments: State = {}
        for moment in MOMENTS[self.algorithm.optimiser_kind]:
            moments[moment] = {}
            for name, parameter in trainable(self.policy).items():
                mean = 0.3 * self._share * self._normal(*parameter.shape)
                moments[moment][name] = mean if moment == "exp_avg" else mean.square() / 100
        self.algorithm.load_state_dict({"steps": 3, "moments": moments})
        self.scaling.sums.copy_(self._normal(SLOTS) * self._scale)
        self._make_up_moments(self.scaling.moments)

    def drift(self) -> None:
        """Make it as if another policy had acted, so that ratios and values pass their clips."""
        storage, epoch = self.storage, self.algorithm.epoch
        shifts = 0.2 * self._normal(STEPS, SLOTS)
        shifts[2] -= 2.5 * self._scale
        shifts[3, :4] += 2.5 * self._scale
        storage.log_probs += shifts
        errors = 0.3 * self._normal(STEPS + 1, SLOTS)

        def drifted_epoch() -> Metrics:  # by now either engine has valued the steps
            storage.values += errors
            return epoch()

        vars(self.algorithm)["epoch"] = drifted_epoch

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _flags(self, like: Tensor, share: float) -> Tensor:
        return torch.rand(like.shape, generator=self._generator) < share

    def _make_up_moments(self, moments: RunningMeanStd) -> None:
        moments.mean.copy_(0.3 * self._normal(len(moments.mean)) * self._scale)
        moments.variance.copy_((0.2 * self._normal(len(moments.mean))).exp() * self._scale**2)
        moments.count.fill_(1000)

    @torch.no_grad()
    def _made_up_policy(self, original: ActorCritic) -> ActorCritic:
        policy = copy.deepcopy(original, {id(original.spec): original.spec})
        for parameter in policy.parameters():
            spread = parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 0.3
            parameter.copy_(spread * self._normal(*parameter.shape))
        for parameter in list(policy.critic.parameters())[-2:]:  # its last layer
            parameter.mul_(self._scale)
        for _, moments in policy.scaler.normalised_parts():
            self._make_up_moments(moments)
        return policy

    def _make_up_rollout(self, storage: RolloutStorage) -> None:
        frames, _ = storage.frames_with_history()
        for part in frames.values():
            part.copy_(self._normal(*part.shape) * self._scale)
            part[-2, 0, 0] = _OUTLIER * self._scale
            part[-3, 1, 0] = -_OUTLIER * self._scale
        storage.rewards.copy_((self._normal(STEPS, SLOTS) + 0.5) * self._scale)
        storage.rewards[1, :2] = torch.tensor([_OUTLIER, -_OUTLIER]) * self._scale
        storage.noise.copy_(self._normal(*storage.noise.shape))
        storage.live.fill_(True)
        storage.terminated[0, 2] = storage.terminated[-1, 3] = storage.truncated[1, 4] = True
        storage.first[1:] = storage.terminated | storage.truncated
        storage.first[0, 5] = True
        # An episode ends, and a filler row comes before the next.
        storage.terminated[0, 6], storage.live[1, 6], storage.first[2, 6] = True, False, True
        storage.add_finals(1, np.array([4]), storage.records[-1, :1].numpy().copy())
        if storage.spec.actions.masked:
            storage.action_mask.copy_(self._flags(storage.action_mask, 0.7))
            for choice in storage.action_mask.split(list(storage.spec.actions.choices), 2):
                choice[..., 0] |= ~choice.any(2)
