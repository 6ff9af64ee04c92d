"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from torch import Tensor

from a2c_ppo_acktr.algo.base import TorchAlgorithm
from a2c_ppo_acktr.core.types import Metrics
from a2c_ppo_acktr.maths.losses import Scalar
from a2c_ppo_acktr.maths.schedules import scheduled
from a2c_ppo_acktr.policy.actor_critic import Evaluation
from a2c_ppo_acktr.rollout.storage import Minibatch


class A2C(TorchAlgorithm):
    def update(self, progress: float) -> Metrics:
        lr = scheduled(self.config.lr, self.config.lr_schedule, progress)
        self.estimate_advantages()
        (metrics,) = self.epoch(lr)
        return {**metrics, "lr": lr}

    def learn(self, batch: Minibatch, *schedules: Scalar) -> dict[str, Tensor]:
        (lr,) = schedules
        log_probs, entropy, values = self.evaluate(batch)
        return self.descend(
            batch.weights,
            lr,
            value_loss=(values - batch.returns).square(),
            policy_loss=-self.advantages(batch) * log_probs,
            entropy=entropy,
        )

    def evaluate(self, batch: Minibatch) -> Evaluation:
        return self.policy.evaluate(batch.inputs, batch.actions)
