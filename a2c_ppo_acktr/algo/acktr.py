"""Actor-critic using Kronecker-factored trust regions (Wu et al. 2017): A2C's loss, under K-FAC."""

from functools import cached_property

import torch

from a2c_ppo_acktr.algo.a2c import A2C
from a2c_ppo_acktr.algo.kfac import KFAC, factor_bytes
from a2c_ppo_acktr.config.algorithms import ACKTRTraits
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.maths.continuous import Normal, SquashedNormal
from a2c_ppo_acktr.policy.actor_critic import ActorCritic, Evaluation
from a2c_ppo_acktr.rollout.storage import Minibatch


class ACKTR(A2C, ACKTRTraits):
    """Takes one natural-gradient step on each whole rollout."""

    @classmethod
    def bytes_needed(cls, policy: ActorCritic) -> int:
        return factor_bytes(policy)

    @cached_property
    def optimiser(self) -> KFAC:
        kfac, rows = KFAC(self.policy, self.config), self.storage.row_numbers[:2].flatten()
        with kfac.watching(len(rows)), torch.no_grad():  # refuses an odd encoder before any work
            distribution = self.policy(self.storage.inputs(rows))[0]
        spread = self.policy.log_std
        is_stock = type(getattr(distribution, "continuous", None)) in (Normal, SquashedNormal)
        if spread.numel() and spread.requires_grad and not is_stock:
            raise UsageError(
                "ACKTR knows the curvature of log_std only in the stock distributions. Freeze it "
                "with requires_grad_(False), or use --algo a2c or ppo."
            )
        return kfac

    def evaluate(self, batch: Minibatch) -> Evaluation:
        with self.optimiser.watching(len(batch.weights)):
            result = super().evaluate(batch)
        # The Fisher matrix needs samples from the model. The actions are; the critic gets a
        # noisy copy of its own value as a target, scored by the same squared error as its loss.
        noise = torch.empty_like(result.values).normal_(generator=self.generator)
        value_errors = (result.values - (result.values + noise).detach()).square()
        self.optimiser.observe(result.log_probs - value_errors, batch.weights)
        return result
