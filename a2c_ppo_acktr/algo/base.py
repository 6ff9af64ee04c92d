"""What the algorithms share: valuing a rollout, and stepping on each minibatch's loss."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.optimiser import Optimiser, TorchOptimiser, trainable
from a2c_ppo_acktr.algo.plugin import Plugin
from a2c_ppo_acktr.config.algorithms import Traits
from a2c_ppo_acktr.config.views import AlgorithmConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.types import Metrics
from a2c_ppo_acktr.engines.jit import Jit, with_last_repeated
from a2c_ppo_acktr.engines.sources import is_users
from a2c_ppo_acktr.maths.moments import standardise
from a2c_ppo_acktr.maths.schedules import scheduled
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.columns import Columns, require_rows
from a2c_ppo_acktr.rollout.storage import Minibatch, RolloutStorage, RowFunction

Loss = tuple[Tensor, dict[str, Tensor]]  # the total, and metrics


class Algorithm(Plugin, Traits, ABC):
    """Learns from a rollout of T steps of N slots. A subclass needs only a ``loss``.

    ``update`` estimates the advantages and runs some epochs, and an ``epoch`` calls ``step`` on
    each minibatch. The engine records ``step`` and ``estimate_advantages``, and replays them.
    """

    updates_statistics = True  # whether this rollout's observations join the policy's statistics
    never_saved = ("optimiser",)  # the run saves its ``state_dict``

    def __init__(
        self,
        policy: ActorCritic,
        storage: RolloutStorage,
        config: AlgorithmConfig,
        generator: torch.Generator,
    ) -> None:
        super().__init__(policy, storage, config, generator)
        self.lr, self.clip_param = config.lr, config.clip_param
        self.value_loss_coef, self.entropy_coef = config.value_loss_coef, config.entropy_coef
        jit, pad = storage.engine.jit, _padded if storage.spec.sparse_live else None
        # It looks the method up at each call, so that a later patch of the class counts.
        step = jit(lambda *rows: type(self).step(self, *rows), "the update step", self, pad=pad)
        if self.optimiser_kind != "kfac":  # which decides in Python when to invert its factors
            self.step = step  # type: ignore[method-assign,assignment]
        self._estimate = jit(self._estimate_advantages, "the advantages", self, is_quiet=True)

    @property
    def columns(self) -> Columns:
        """Assign a ``[T, N, ...]`` tensor here, and its rows come in ``batch.columns``."""
        return self.storage.columns

    @abstractmethod
    def loss(self, batch: Minibatch) -> Loss:
        """Return the total loss of a minibatch, and metrics. It must change nothing."""

    def update(self, progress: float) -> Metrics:
        """Learn from the rollout. ``progress`` runs from 0 to 1 over the run."""
        self.schedule(progress)
        self._estimate(False, self.storage.pad_finals())
        epochs = [self.epoch() for _ in range(self.epochs(self.config))]
        return {**average(epochs), "lr": self.lr}

    def schedule(self, progress: float) -> None:
        """Set the coefficients for this update."""
        self.lr = scheduled(self.config.lr, self.config.lr_schedule, progress)
        self.clip_param = scheduled(self.config.clip_param, self.config.clip_schedule, progress)

    @torch.no_grad()
    def estimate_advantages(self, revalue: bool = False) -> None:
        """Fill the storage's ``advantages`` and ``returns``.

        The values are those from acting. With ``revalue``, the critic computes them all again.
        """
        storage, config = self.storage, self.config
        for rows in storage.rows_to_value(revalue):
            storage.values.view(-1)[rows] = self.policy.value(storage.inputs(rows))
        if config.use_proper_time_limits and (finals := storage.final_inputs()):
            storage.final_values.view(-1)[finals[0]] = self.policy.value(finals[1])
        storage.compute_returns(config.gamma, config.effective_gae_lambda)
        if config.advantage_norm == "rollout":
            live, pool = storage.live[:-1].float(), distributed.all_reduce_sum
            storage.advantages.copy_(standardise(storage.advantages, live, pool))

    def _estimate_advantages(self, revalue: bool, finals: int) -> None:
        """Call ``estimate_advantages``, for the engine to record.

        ``finals`` is the padded number of final observations. It is an argument only so that
        each number gets a recording of its own.
        """
        self.estimate_advantages(revalue=True) if revalue else self.estimate_advantages()

    @torch.no_grad()
    def over_rollout(self, function: RowFunction, following: bool = False) -> Tensor:
        """Return ``function(inputs)``, which gives ``[B, ...]``, for every step: ``[T, N, ...]``.

        With ``following``, the inputs are those that came after each step. At a time limit that
        is the final observation. Nothing follows a termination, so the result there is zero.
        """
        if following:
            return self.storage.map_following(function)
        return self.storage.map_steps(function, slice(-1))

    @torch.no_grad()
    def gae(
        self,
        rewards: Tensor,
        value: RowFunction,
        gamma: float | None = None,
        gae_lambda: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the advantages and the returns of ``[T, N]`` or ``[T, N, K]`` rewards.

        ``value(inputs)`` gives ``[B]`` or ``[B, K]``. The advantages are not normalised.
        ``gamma`` and ``gae_lambda`` default to the run's.
        """
        storage, config = self.storage, self.config
        require_rows("The rewards of gae", rewards, (storage.steps, storage.slots))
        values = storage.map_steps(value, slice(None))
        if values.shape[2:] != rewards.shape[2:]:
            raise RunError(
                f"gae has rewards of shape {list(rewards.shape)}, so its value function must give "
                f"{['B', *rewards.shape[2:]]}, not {['B', *values.shape[2:]]}.".replace("'", "")
            )
        final_values = torch.zeros_like(values[1:])
        if config.use_proper_time_limits:
            storage.map_finals(value, final_values)
        gamma = config.gamma if gamma is None else gamma
        gae_lambda = config.effective_gae_lambda if gae_lambda is None else gae_lambda
        advantages = storage.gae(rewards, values, final_values, gamma, gae_lambda)
        return advantages, advantages + values[:-1]

    def epoch(self) -> Metrics:
        """Call ``step`` on each minibatch of one pass, and return the means of their metrics."""
        if isinstance(self.step, Jit) and not self._overrides("minibatch_indices"):
            steps = [self.step.each(*stack) for stack in self._minibatch_stacks()]
        else:
            steps = [self.step(sequences, real) for sequences, real in self.minibatch_indices()]
        return {name: _mean(values) for name, values in _by_name(steps).items()}

    def batches(self) -> Iterator[Minibatch]:
        """Yield the minibatches of one pass. They are copies, so a method may keep them."""
        return (self.minibatch(sequences, real) for sequences, real in self.minibatch_indices())

    def minibatch_indices(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each minibatch's ``[L, B]`` row numbers, and flags that are false for padding."""
        return (each for stack in self._minibatch_stacks() for each in zip(*stack, strict=True))

    def _minibatch_stacks(self) -> list[tuple[Tensor, Tensor]]:
        count, length = self.minibatches(self.config), self.config.chunk_length or 1
        return self.storage.minibatch_stacks(count, self.generator, length)

    def step(self, sequences: Tensor, real: Tensor) -> dict[str, Tensor]:
        """Gather a minibatch and optimise its loss, without waiting for the device."""
        result = self.loss(self.minibatch(sequences, real))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise RunError(
                f"{type(self).__name__}.loss must return the total and a dict of metrics, not a "
                f"{type(result).__name__}. End it with: return loss, metrics"
            )
        return self.optimise(*result)

    def minibatch(self, sequences: Tensor, real: Tensor) -> Minibatch:
        """Gather these rows, and normalise their advantages if the settings ask for that."""
        batch = self.storage.minibatch(sequences, real)
        if self.config.advantage_norm != "minibatch":
            return batch
        advantages = standardise(batch.advantages, batch.weights, distributed.all_reduce_sum)
        return batch._replace(advantages=advantages)

    def optimise(self, loss: Tensor, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Differentiate, clip and step. Return the metrics, with the gradient's norm added."""
        if isinstance(self.optimiser, torch.optim.Optimizer):
            raise RunError(
                f"{type(self).__name__}.optimiser is the run's, which --optimiser chooses. Give "
                "yours another name, and step it yourself."
            )
        norm = self.optimiser.step(loss, self.lr)
        metrics = {name: _as_metric(value, norm) for name, value in metrics.items()}
        distributed.average_in_place(list(metrics.values()))
        return metrics | {"grad_norm": norm}

    @cached_property
    def optimiser(self) -> Optimiser:
        """The optimiser of the policy and of this object's modules, built at its first use."""
        config, parameters = self.config, trainable(self.policy) | self.own_parameters()
        kind = config.optimiser or self.optimiser_kind
        return TorchOptimiser(
            parameters, kind, config.eps, config.max_grad_norm, config.alpha, config.weight_decay
        )

    @classmethod
    def bytes_needed(cls, policy: ActorCritic) -> int:
        """Return the bytes that this algorithm needs beyond the policy and the storage."""
        return 0

    def has_own_loops(self) -> bool:
        """Say whether the user's code may run between two steps of an update."""
        between_epochs = ["estimate_advantages"] * self.config.recompute_advantages
        return self._overrides("update", "epoch", "minibatch_indices", "step", *between_epochs)

    def has_unrecorded_code(self) -> bool:
        """Say whether any of the user's methods may run outside a recording."""
        if not isinstance(self.step, Jit) and (
            is_users(type(self).__module__) or self._overrides("loss", "minibatch", "optimise")
        ):
            return True
        return self.has_own_loops() or self._overrides(
            "schedule", "estimate_advantages", "state_dict"
        )

    def _overrides(self, *names: str) -> bool:
        """Say whether the user has replaced any of these methods, in a subclass or by a patch."""
        methods = (getattr(self, name) for name in names)
        scopes = (getattr(each, "__globals__", {}) for each in methods if type(each) is not Jit)
        return any(is_users(scope.get("__name__", "__main__")) for scope in scopes)


def _padded(sequences: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Add rows of weight 0 to a minibatch, since the number of agents changes all the time."""
    sequences = with_last_repeated(sequences)
    return sequences, nn.functional.pad(real, (0, sequences.shape[1] - real.shape[1]))


def _mean(values: list[Any]) -> Any:
    """Return the mean of some tensors. On the CPU the sum is exact, so all processors agree."""
    joined = values[0] if len(values) == 1 else torch.cat([each.view(-1) for each in values])
    return statistics.fmean(joined.view(-1).tolist()) if joined.is_cpu else joined.mean()


def _as_metric(value: Tensor | float, like: Tensor) -> Tensor:
    """Return the value's mean as a new float tensor, on the device of ``like``."""
    if not isinstance(value, Tensor):
        return like.new_full((), value)
    return value.detach().float().mean() if value.dim() else value.detach().float().clone()


def average(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return each metric's mean over the reports that have it."""
    if len(reports) == 1:
        return dict(reports[0])
    return {name: sum(values) / len(values) for name, values in _by_name(reports).items()}


def _by_name(reports: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """List each metric's values. A report may lack some metrics."""
    values: dict[str, list[Any]] = {}
    for report in reports:
        for name, value in report.items():
            values.setdefault(name, []).append(value)
    return values
