"""PPO-Lagrangian (Ray et al. 2019): the most reward, while the mean cost of a step keeps a limit.

a2c-ppo train --preset classic --env-name examples.lagrangian:Car --step-info cost \
    --algo examples.lagrangian:Lagrangian --algo-kwargs '{"limit": 0.25}'
"""

from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import a2c_ppo_acktr as a2c


class Car(gymnasium.Env[np.ndarray, np.ndarray]):
    """The speed is the reward and its square is the cost, so a limit of 0.25 allows half speed."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.speed, self.steps = self.np_random.random(), 0
        return np.array([self.speed], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        self.speed += 0.2 * ((1 + float(action[0])) / 2 - self.speed)
        self.steps += 1
        observation = np.array([self.speed], np.float32)
        return observation, self.speed, False, self.steps == 100, {"cost": self.speed**2}


class Lagrangian(a2c.PPO):
    """A multiplier weighs the cost against the reward. It grows while the cost is too high."""

    def __init__(self, *args: Any, limit: float = 0.25, rate: float = 3.0) -> None:
        super().__init__(*args)
        self.limit, self.rate = limit, rate
        inputs = self.policy.encoded_size
        self.cost_critic = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 1))
        self.excess = torch.zeros(())  # the sum of every rollout's cost over the limit

    def cost_value(self, inputs: Any) -> Tensor:
        values: Tensor = self.cost_critic(self.policy.encode(inputs)[0].detach())
        return values[:, 0]

    def estimate_advantages(self, revalue: bool = False) -> None:
        super().estimate_advantages(revalue)
        costs, live = self.storage.infos["cost"], self.storage.live[:-1]
        error = costs.sum() / live.sum() / self.limit - 1
        if not revalue:
            self.excess.copy_((self.excess + 0.1 * error).clamp(min=0))
        # The present error damps the swings that the sum alone would cause (Stooke et al. 2020).
        multiplier = self.rate * (self.excess + error).clamp(min=0)

        # Scaled like this, a value is the mean cost of the coming steps, which a critic can reach.
        risks, returns = self.gae(costs * (1 - self.config.gamma), self.cost_value)
        self.columns["cost_returns"] = returns
        risks = (risks - risks.mean()) / (risks.std() + 1e-8)
        self.storage.advantages.sub_(multiplier * risks).div_(1 + multiplier)

    def loss(self, batch: Any) -> Any:
        loss, metrics = super().loss(batch)
        errors = self.cost_value(batch.inputs) - batch.columns["cost_returns"]
        metrics |= batch.means(cost_value_loss=errors.square())
        return loss + metrics["cost_value_loss"], metrics
