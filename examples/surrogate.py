"""A new surrogate loss: PPO with rollback (Wang et al., *Truly Proximal Policy Optimization*).

a2c-ppo train --preset cartpole --algo examples.surrogate:Rollback --algo-kwargs '{"slope": 0.3}'
"""

from typing import Any

import torch
from torch import Tensor

import a2c_ppo_acktr as a2c


class Rollback(a2c.PPO):
    """Past the clipping range PPO's objective is flat. This one slopes back toward the range."""

    def __init__(self, *args: Any, slope: float = 0.3) -> None:
        super().__init__(*args)
        self.slope = slope

    def surrogate(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        clipped = ratios.clamp(1 - self.clip_param, 1 + self.clip_param)
        rolled_back = clipped - self.slope * (ratios - clipped)
        return -torch.minimum(ratios * advantages, rolled_back * advantages)
