"""The auxiliary phase of Phasic Policy Gradient (Cobbe et al. 2021).

a2c-ppo train --preset cartpole --algo examples.ppg:Phasic --algo-kwargs '{"interval": 8}'
"""

from typing import Any

import torch

import a2c_ppo_acktr as a2c


class Phasic(a2c.PPO):
    """Now and then the actor's features learn the returns, while its actions are held in place."""

    def __init__(self, *args: Any, interval: int = 8, passes: int = 2, clone: float = 1.0) -> None:
        super().__init__(*args)
        self.interval, self.passes, self.clone = interval, passes, clone
        self.head = torch.nn.Linear(self.policy.feature_size, 1)
        self.rollouts: list[Any] = []  # like the head, saved with every checkpoint

    def update(self, progress: float) -> Any:
        metrics = dict(super().update(progress))
        self.rollouts.append(list(self.batches()))
        if len(self.rollouts) == self.interval:
            metrics |= self.auxiliary_phase([batch for each in self.rollouts for batch in each])
            self.rollouts = []
        return metrics

    def auxiliary_phase(self, batches: list[Any]) -> Any:
        with torch.no_grad():
            before = [self.policy.evaluate(b.inputs, b.actions).distribution for b in batches]
        for _ in range(self.passes):
            for index in torch.randperm(len(batches)).tolist():
                batch = batches[index]
                now = self.policy.evaluate(batch.inputs, batch.actions)
                means = batch.means(
                    aux_loss=0.5 * (self.head(now.features)[:, 0] - batch.returns).square(),
                    aux_value_loss=0.5 * (now.values - batch.returns).square(),
                    aux_kl=before[index].kl(now.distribution),
                )
                loss = means["aux_loss"] + means["aux_value_loss"] + self.clone * means["aux_kl"]
                self.optimise(loss, means)
        return means
