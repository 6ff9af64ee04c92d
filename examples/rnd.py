"""Random Network Distillation (Burda et al. 2019): a bonus for observations that are still new.

a2c-ppo train --preset classic --env-name MountainCar-v0 --reward-transform examples.rnd:RND
"""

from typing import Any

import torch
from torch import Tensor, nn

import a2c_ppo_acktr as a2c


def network(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)
    )


class RND(a2c.RewardTransform):
    """A predictor learns to copy a fixed random network. Where it errs, it has seen little."""

    def __init__(self, *args: Any, weight: float = 1.0, lr: float = 1e-3) -> None:
        super().__init__(*args)
        self.weight = weight
        self.target = network(self.observation_size).requires_grad_(False)
        self.predictor = network(self.observation_size)
        self.adam = torch.optim.Adam(self.predictor.parameters(), lr)

    def apply(self) -> dict[str, Tensor]:
        reached = self.observations()[1:]
        errors = (self.predictor(reached) - self.target(reached)).square().mean(-1)
        # Centred, or the bonus would pay for putting off the end of the episode.
        bonus = ((errors - errors.mean()) / (errors.std() + 1e-8)).detach()
        self.storage.rewards += self.weight * bonus
        self.adam.zero_grad()
        errors.mean().backward()
        self.adam.step()
        return {"rnd_error": errors.mean()}
