"""Brings rewards to a size that one learning rate suits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.algo.plugin import Plugin
from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.types import (
    Metrics,
    State,
    Stateful,
)
from a2c_ppo_acktr.maths.moments import ReturnStatistics, RobustReturnStatistics
from a2c_ppo_acktr.maths.returns import linear_scan
from a2c_ppo_acktr.rollout.storage import RolloutStorage


class Transform(Stateful, Protocol):
    def apply(self) -> Metrics:
        """Rewrite the rewards of its storage in place."""


class RewardTransform(Plugin, ABC):
    """The base of a user's transform. It runs after GAIL and clipping, and before scaling."""

    @abstractmethod
    def apply(self) -> Metrics:
        """Change ``self.storage.rewards``, ``[T, N]``, in place. Returns metrics."""

    @property
    def observation_size(self) -> int:
        scaler = self.policy.scaler
        return sum(math.prod(scaler.shape(part)) for part in scaler.parts)

    @torch.no_grad()
    def observations(self) -> Tensor:
        """Return the ``[T + 1, N, observation_size]`` observations, scaled as the policy saw them.

        Step t led to row t + 1, or where it ended an episode, the next one starts there.
        """
        rows = self.storage.row_numbers
        scaled = self.policy.scaler(self.storage.inputs(rows.flatten()).obs)
        return torch.cat([part.flatten(1) for part in scaled.values()], 1).unflatten(0, rows.shape)


def apply_transform(transform: Transform) -> Metrics:
    """Run a transform, and return its metrics.

    A user's may assign a new tensor to ``storage.rewards``. That is copied back, without its
    gradient, since the rewards have to stay a view of the records.
    """
    if not isinstance(transform, RewardTransform):
        return transform.apply()
    storage, name = transform.storage, type(transform).__name__
    rewards = storage.rewards
    storage.rewards = lent = rewards.detach()
    try:
        metrics, left = transform.apply(), storage.rewards
    finally:
        storage.rewards = rewards
    if not isinstance(metrics, Mapping | None):
        raise RunError(
            f"{name}.apply must change self.storage.rewards and return a dict of metrics, not a "
            f"{type(metrics).__name__}."
        )
    if left is not lent:
        if (shape := tuple(np.shape(left))) != rewards.shape:
            raise RunError(f"{name}.apply left rewards of {shape}, not {tuple(rewards.shape)}.")
        rewards.copy_(torch.as_tensor(left).detach().clone())
    return metrics or {}


class RewardSign:
    """Atari's clipping: every reward becomes -1, 0 or 1."""

    def __init__(self, storage: RolloutStorage) -> None:
        self._rewards = storage.rewards

    def apply(self) -> Metrics:
        self._rewards.sign_()
        return {}

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        """There is nothing to restore."""


class ReturnScaling:
    """Divides rewards by the standard deviation of each episode's discounted sum so far."""

    def __init__(self, storage: RolloutStorage, gamma: float, robust: bool = False) -> None:
        self.storage, self.gamma = storage, gamma
        self.moments = (RobustReturnStatistics if robust else ReturnStatistics)().to(storage.device)
        self.sums = self.moments.mean.new_zeros(storage.slots)
        self._scale = storage.engine.jit(self._scale_rewards, "the scaling", self, is_private=True)

    def apply(self) -> Metrics:
        self._scale()
        return {}

    def _scale_rewards(self) -> None:
        storage, live = self.storage, self.storage.live[:-1]
        # sum[t] = r[t] + gamma * sum[t-1], and an episode's first step has nothing before it.
        decays = (~storage.first[:-1]).double() * self.gamma
        decays.masked_fill_(~live, 1)  # a slot that waits for its turn keeps its sum
        rewards = self.moments.screen(storage.rewards.double() * live)
        rewards[0] += decays[0] * self.sums
        sums = linear_scan(rewards.flip(0), decays.flip(0)).flip(0)
        self.sums.copy_(sums[-1])
        self.moments.add(sums.view(-1, 1), live.flatten())
        storage.rewards.copy_(self.moments.scale(storage.rewards))

    def state_dict(self) -> State:
        return {"sums": self.sums, "moments": dict(self.moments.state_dict())}

    def load_state_dict(self, state: State) -> None:
        self.sums.copy_(state["sums"])
        self.moments.load_state_dict(state["moments"])
