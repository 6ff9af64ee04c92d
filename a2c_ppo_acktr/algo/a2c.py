"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from a2c_ppo_acktr.algo.base import Algorithm, Loss
from a2c_ppo_acktr.config.algorithms import A2CTraits
from a2c_ppo_acktr.policy.actor_critic import Evaluation
from a2c_ppo_acktr.rollout.storage import Minibatch


class A2C(Algorithm, A2CTraits):
    """Takes one gradient step on each whole rollout."""

    def loss(self, batch: Minibatch) -> Loss:
        now = self.evaluate(batch)
        metrics = batch.means(
            value_loss=(now.values - batch.returns).square(),
            policy_loss=-batch.advantages * now.log_probs,
            entropy=now.entropy,
        )
        loss = (
            metrics["policy_loss"]
            + self.value_loss_coef * metrics["value_loss"]
            - self.entropy_coef * metrics["entropy"]
        )
        return loss, metrics

    def evaluate(self, batch: Minibatch) -> Evaluation:
        """Run the policy on the batch. ACKTR overrides this to measure the curvature too."""
        return self.policy.evaluate(batch.inputs, batch.actions)
