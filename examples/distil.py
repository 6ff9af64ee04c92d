"""Distils a teacher that sees everything into a recurrent student that has only its sensors.

a2c-ppo train --preset cartpole --env-name examples.distil:cart_pole --log-dir runs/teacher
a2c-ppo train --preset cartpole --env-name examples.distil:cart_pole --critic-keys velocities \
    --recurrent-policy --algo examples.distil:Student --algo-kwargs '{"teacher": "runs/teacher"}'
"""

from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

import a2c_ppo_acktr as a2c


def cart_pole() -> gymnasium.Env[Any, Any]:
    """Return CartPole with its positions and its velocities under separate keys."""
    pair = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda state: {"positions": state[0::2], "velocities": state[1::2]},
        gymnasium.spaces.Dict(positions=pair, velocities=pair),
    )


class Student(a2c.Algorithm):
    """The student acts, and learns what the teacher would have done there (DAgger).

    ``--critic-keys`` hides the privileged entries from the student, and the rollout keeps them.
    """

    def __init__(self, *args: Any, teacher: str) -> None:
        super().__init__(*args)
        self.teacher = a2c.load_policy(teacher).module.requires_grad_(False)

    def advice(self, inputs: Any) -> Tensor:
        """Return the teacher's ``[B, width]`` actions."""
        # The teacher has one vector, in the order of the keys. Here the privileged key is last.
        whole = torch.cat([inputs.obs["vector"], inputs.obs["critic_vector"]], 2)
        actions: Tensor = self.teacher(inputs._replace(obs={"vector": whole})).distribution.mode()
        return actions

    def estimate_advantages(self, revalue: bool = False) -> None:
        self.columns["advice"] = self.over_rollout(self.advice)

    def loss(self, batch: Any) -> Any:
        now = self.policy.evaluate(batch.inputs, batch.columns["advice"])
        metrics = batch.means(imitation_loss=-now.log_probs, entropy=now.entropy)
        return metrics["imitation_loss"], metrics
