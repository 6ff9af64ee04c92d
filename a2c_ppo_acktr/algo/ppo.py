"""Proximal policy optimisation (Schulman et al. 2017)."""

import torch
from torch import Tensor

from a2c_ppo_acktr.algo.base import TorchAlgorithm
from a2c_ppo_acktr.core.types import Metrics
from a2c_ppo_acktr.maths.losses import Scalar, clipped_surrogate, clipped_value_error, kl_estimate
from a2c_ppo_acktr.maths.schedules import scheduled
from a2c_ppo_acktr.rollout.storage import Minibatch


class PPO(TorchAlgorithm):
    def update(self, progress: float) -> Metrics:
        config = self.config
        lr = scheduled(config.lr, config.lr_schedule, progress)
        clip = scheduled(config.clip_param, config.clip_schedule, progress)
        epochs = []
        for epoch in range(config.ppo_epoch):
            if epoch == 0 or config.recompute_advantages:
                self.estimate_advantages(revalue=epoch > 0)
            epochs.append(_average(self.epoch(lr, clip)))
            if config.target_kl and epochs[-1]["approx_kl"] > config.target_kl:
                break
        return {**_average(epochs), "lr": lr, "epochs": len(epochs)}

    def learn(self, batch: Minibatch, *schedules: Scalar) -> dict[str, Tensor]:
        lr, clip = schedules
        log_probs, entropy, values = self.policy.evaluate(batch.inputs, batch.actions)
        # A dead row's ratio could overflow, and infinity times a weight of 0 is NaN.
        log_ratios = (log_probs - batch.log_probs) * batch.weights
        ratios = log_ratios.exp()
        if self.config.clip_value_loss:
            value_errors = clipped_value_error(values, batch.values, batch.returns, clip)
        else:
            value_errors = (values - batch.returns).square()
        return self.descend(
            batch.weights,
            lr,
            value_loss=0.5 * value_errors,
            policy_loss=clipped_surrogate(ratios, self.advantages(batch), clip),
            entropy=entropy,
            approx_kl=kl_estimate(log_ratios.detach()),
            clip_fraction=(ratios.detach() - 1).abs() > clip,
        )


def _average(reports: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in reports]).mean() for name in reports[0]}
