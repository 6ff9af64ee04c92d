"""A mirror loss (Yu et al. 2018): in a mirrored state, the policy should take the mirrored action.

a2c-ppo train --preset classic --env-name Pendulum-v1 --algo examples.symmetry:Symmetric \
    --algo-kwargs '{"observation": [1, -2, -3], "action": [-1]}'
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import a2c_ppo_acktr as a2c


def mirror_matrix(sources: Sequence[int]) -> Tensor:
    """Return the matrix that puts entry ``sources[i]`` at place i, counting from 1.

    A minus flips the sign: ``[2, 1, -3]`` swaps two legs and reverses a sideways speed.
    """
    numbers = torch.tensor(sources)
    return torch.eye(len(numbers))[:, numbers.abs() - 1] * numbers.sign()


class Symmetric(a2c.PPO):
    """For a policy without a memory, a vector observation and continuous actions."""

    def __init__(
        self, *args: Any, observation: Sequence[int], action: Sequence[int], weight: float = 1.0
    ) -> None:
        super().__init__(*args)
        self.observation_mirror, self.action_mirror = map(mirror_matrix, (observation, action))
        self.weight = weight

    def loss(self, batch: Any) -> Any:
        loss, metrics = super().loss(batch)
        inputs = batch.inputs  # these are raw, so the mirror comes before their normalisation
        mirrored = inputs.obs | {"vector": inputs.obs["vector"] @ self.observation_mirror}
        actions = self.policy(inputs).distribution.mode()
        in_the_mirror = self.policy(inputs._replace(obs=mirrored)).distribution.mode()
        errors = in_the_mirror - actions @ self.action_mirror
        metrics |= batch.means(mirror_loss=errors.square().mean(1))
        return loss + self.weight * metrics["mirror_loss"], metrics
