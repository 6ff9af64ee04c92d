"""Proximal policy optimisation (Schulman et al. 2017)."""

from torch import Tensor

from a2c_ppo_acktr.algo.base import Algorithm, Loss, average
from a2c_ppo_acktr.config.algorithms import PPOTraits
from a2c_ppo_acktr.core.types import Metrics
from a2c_ppo_acktr.maths.losses import SURROGATES, clipped_value_error, kl_estimate
from a2c_ppo_acktr.maths.schedules import adapted
from a2c_ppo_acktr.rollout.storage import Minibatch


class PPO(Algorithm, PPOTraits):
    """Makes several passes over a rollout, and gains nothing from moving a probability far."""

    next_lr: float | None = None  # what the adaptive schedule has chosen for the next update

    def loss(self, batch: Minibatch) -> Loss:
        now = self.policy.evaluate(batch.inputs, batch.actions)
        # A dead row's ratio could overflow, and infinity times a weight of 0 is NaN.
        log_ratios = (now.log_probs - batch.log_probs) * batch.weights
        ratios = log_ratios.exp()
        if self.config.clip_value_loss:
            errors = clipped_value_error(now.values, batch.values, batch.returns, self.clip_param)
        else:
            errors = (now.values - batch.returns).square()
        metrics = batch.means(
            value_loss=0.5 * errors,
            policy_loss=self.surrogate(ratios, batch.advantages),
            entropy=now.entropy,
            approx_kl=kl_estimate(log_ratios.detach()),
            clip_fraction=(ratios.detach() - 1).abs() > self.clip_param,
        )
        loss = (
            metrics["policy_loss"]
            + self.value_loss_coef * metrics["value_loss"]
            - self.entropy_coef * metrics["entropy"]
        )
        return loss, metrics

    def surrogate(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        """Return each row's policy loss, from ``[B]`` probability ratios and advantages."""
        return SURROGATES[self.config.surrogate](ratios, advantages, self.clip_param)

    def update(self, progress: float) -> Metrics:
        """Run the epochs, and stop early once the policy has moved by ``target_kl``."""
        config, epochs = self.config, []
        self.schedule(progress)
        for epoch in range(config.ppo_epoch):
            if epoch == 0 or config.recompute_advantages:
                self._estimate(epoch > 0, self.storage.pad_finals())
            epochs.append(self.epoch())
            if config.target_kl and float(epochs[-1]["approx_kl"]) > config.target_kl:
                break
        metrics = {**average(epochs), "lr": self.lr, "epochs": len(epochs)}
        if config.lr_schedule == "adaptive":
            self.next_lr = adapted(self.lr, float(epochs[-1]["approx_kl"]), config.desired_kl)
        return metrics

    def schedule(self, progress: float) -> None:
        super().schedule(progress)
        if self.next_lr is not None:
            self.lr = self.next_lr
