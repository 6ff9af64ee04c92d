"""What the torch algorithms share: valuing a rollout, and a step on a minibatch's losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from a2c_ppo_acktr.algo.optimiser import OPTIMISERS, Optimiser, TorchOptimiser
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import (
    Metrics,
    State,
    Stateful,
)
from a2c_ppo_acktr.maths.losses import Scalar
from a2c_ppo_acktr.maths.moments import standardise
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.storage import Minibatch, RolloutStorage


class Algorithm(Stateful, Protocol):
    def update(self, progress: float) -> Metrics:
        """Learn from its full storage. ``progress`` runs from 0 to 1 over the run."""


class TorchAlgorithm(ABC):
    def __init__(
        self,
        policy: ActorCritic,
        storage: RolloutStorage,
        config: Config,
        generator: torch.Generator,
    ) -> None:
        self.policy, self.storage, self.config = policy, storage, config
        self.generator = generator
        self.optimiser = self.build_optimiser()
        self.step: Callable[..., dict[str, Tensor]] = self._step  # a CUDA graph may stand in

    @abstractmethod
    def learn(self, batch: Minibatch, *schedules: Scalar) -> dict[str, Tensor]:
        """Take one step, without a sync, and return its metrics."""

    def epoch(self, *schedules: float) -> list[dict[str, Tensor]]:
        """``learn`` from each minibatch of one pass over the rollout."""
        config = self.config
        dealt = self.storage.minibatch_indices(
            config.minibatches, self.generator, config.chunk_length or 1
        )
        return [self.step(sequences, real, *schedules) for sequences, real in dealt]

    def build_optimiser(self) -> Optimiser:
        config = self.config
        kind = OPTIMISERS[config.algo]
        return TorchOptimiser(self.policy, kind, config.eps, config.max_grad_norm, config.alpha)

    @torch.no_grad()
    def estimate_advantages(self, revalue: bool = False) -> None:
        """Acting valued every step but the extra slot; ``revalue`` values them all again."""
        storage, config = self.storage, self.config
        for rows in storage.rows_to_value(revalue):
            storage.values.view(-1)[rows] = self.policy.value(storage.inputs(rows))
        if config.use_proper_time_limits and (finals := storage.final_inputs()):
            storage.final_values.view(-1)[finals[0]] = self.policy.value(finals[1])
        storage.compute_returns(config.gamma, config.effective_gae_lambda)
        if config.advantage_norm == "rollout":
            live = storage.live[:-1].float()
            storage.advantages.copy_(
                standardise(storage.advantages, live, distributed.all_reduce_sum)
            )

    def advantages(self, batch: Minibatch) -> Tensor:
        if self.config.advantage_norm == "minibatch":
            return standardise(batch.advantages, batch.weights, distributed.all_reduce_sum)
        return batch.advantages

    def descend(self, weights: Tensor, lr: Scalar, **per_row: Tensor) -> dict[str, Tensor]:
        """Step on the three losses among ``per_row``, and return the mean of every entry."""
        # Over an average rank's rows, so that the ranks' mean gradient is that of all the rows.
        count = distributed.all_reduce_sum(weights.sum()).clamp(min=1) / distributed.world_size()
        means = {name: (rows * weights).sum() / count for name, rows in per_row.items()}
        loss = (
            means["policy_loss"]
            + self.config.value_loss_coef * means["value_loss"]
            - self.config.entropy_coef * means["entropy"]
        )
        norm = self.optimiser.step(loss, lr)
        metrics = {name: mean.detach() for name, mean in means.items()}
        distributed.average_in_place(list(metrics.values()))
        return metrics | {"grad_norm": norm}

    def state_dict(self) -> State:
        return self.optimiser.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.optimiser.load_state_dict(state)

    def _step(self, sequences: Tensor, real: Tensor, *schedules: Scalar) -> dict[str, Tensor]:
        return self.learn(self.storage.minibatch(sequences, real), *schedules)
