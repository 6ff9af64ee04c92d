"""A critic for each term of the reward, so that a term's weight does not depend on its units.

a2c-ppo train --preset mujoco --env-name Hopper-v5 --algo examples.reward_terms:MultiCritic \
    --step-info reward_forward reward_survive reward_ctrl --algo-kwargs '{"weights": [1, 1, 0.1]}'
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import a2c_ppo_acktr as a2c


class MultiCritic(a2c.PPO):
    """Standardises each term's advantages on their own, and then adds them up by ``weights``."""

    def __init__(self, *args: Any, weights: Sequence[float] = ()) -> None:
        super().__init__(*args)
        terms, inputs = len(self.storage.infos), self.policy.encoded_size
        self.weights = torch.tensor(weights or [1] * terms).float()
        if not terms or len(self.weights) != terms:
            raise a2c.UsageError("Name the terms with --step-info, and give a weight for each.")
        self.critics = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 1)) for _ in range(terms)
        )

    def term_values(self, inputs: Any) -> Tensor:
        """Return ``[B, K]`` values, one for each of K terms."""
        encoded = self.policy.encode(inputs)[0].detach()
        return torch.cat([critic(encoded) for critic in self.critics], 1)

    def estimate_advantages(self, revalue: bool = False) -> None:
        super().estimate_advantages(revalue)
        terms = torch.stack(list(self.storage.infos.values()), 2)  # [T, N, K]
        # Scaled like this, a value is the mean term of the coming steps, which a critic can reach.
        advantages, returns = self.gae(terms * (1 - self.config.gamma), self.term_values)
        self.columns["term_returns"] = returns
        scores = (advantages - advantages.mean((0, 1))) / (advantages.std((0, 1)) + 1e-8)
        self.storage.advantages.copy_((scores * self.weights).sum(2) / self.weights.norm())

    def loss(self, batch: Any) -> Any:
        loss, metrics = super().loss(batch)
        errors = self.term_values(batch.inputs) - batch.columns["term_returns"]
        metrics |= batch.means(term_value_loss=errors.square().sum(1))
        return loss + metrics["term_value_loss"], metrics
