"""``ExperienceBuffer``: a small, explicit interface to the rollout storage."""

from collections.abc import Iterator

import torch
from gymnasium.spaces import Box
from torch import Tensor

from a2c_ppo_acktr.core.types import ActionLayout, GroupSpec, ObservationPart
from a2c_ppo_acktr.rollout.storage import RolloutStorage


class ExperienceBuffer:
    """Holds a rollout as ``[time, n_process, width]`` views of the storage, and its masks."""

    def __init__(
        self,
        n_step_per_update: int,
        n_process: int,
        observ_dim: int,
        action_dim: int,
        device: torch.device | str = "cpu",
    ) -> None:
        if min(n_step_per_update, n_process, observ_dim, action_dim) < 1:
            raise ValueError("n_step_per_update, n_process, observ_dim and action_dim start at 1.")
        spec = GroupSpec(
            n_process,
            Box(-torch.inf, torch.inf, (observ_dim,)),
            Box(-torch.inf, torch.inf, (action_dim,)),
            (ObservationPart("vector", (observ_dim,)),),
            ActionLayout(continuous=action_dim),
        )
        storage = self._storage = RolloutStorage(spec, n_step_per_update, torch.device(device))
        storage.live.fill_(True)
        self.rewards = storage.rewards[..., None]
        self.action_log_probs = storage.log_probs[..., None]
        self.actions = storage.actions
        self.observations = storage.obs["vector"]
        self.returns = storage.returns[..., None]
        self.pred_state_values = storage.values[..., None]
        self.masks = torch.ones_like(self.returns)
        self.step_idx = 0

    @torch.no_grad()
    def insert(
        self,
        action: Tensor,
        action_log_prob: Tensor,
        state_value: Tensor,
        reward: Tensor,
        next_observ: Tensor,
        next_mask: Tensor,
    ) -> None:
        step = self.step_idx
        self.actions[step].copy_(action)
        self.action_log_probs[step].copy_(action_log_prob)
        self.pred_state_values[step].copy_(state_value)
        self.rewards[step].copy_(reward)
        self.observations[step + 1].copy_(next_observ)
        self.masks[step + 1].copy_(next_mask)
        self.step_idx = (step + 1) % self._storage.steps

    @torch.no_grad()
    def compute_returns(self, pred_next_state_value: Tensor, gamma: float) -> None:
        """``R[t] = r[t] + gamma * mask[t+1] * R[t+1]``, where ``R[T]`` is the given value."""
        self.pred_state_values[-1].copy_(pred_next_state_value)
        self._storage.terminated.copy_(self.masks[1:, :, 0] == 0)
        self._storage.compute_returns(gamma, gae_lambda=1.0)

    def feed_forward_generator(
        self, advantages: Tensor, n_minibatch: int
    ) -> Iterator[tuple[Tensor, ...]]:
        """Yield ``(observs, actions, action_log_probs, returns, advantages)``, each row once."""
        storage = self._storage
        if not 1 <= n_minibatch <= storage.advantages.numel():
            raise ValueError(
                f"n_minibatch must be from 1 to {storage.advantages.numel()}, the rows."
            )
        storage.advantages.copy_(advantages.detach().reshape(storage.advantages.shape))
        for batch in storage.minibatches(n_minibatch, generator=None):
            columns = (batch.log_probs, batch.returns, batch.advantages)
            yield batch.inputs.obs["vector"][:, 0], batch.actions, *(c[:, None] for c in columns)

    def after_update(self) -> None:
        self._storage.after_update()
        self.masks[0] = self.masks[-1]
