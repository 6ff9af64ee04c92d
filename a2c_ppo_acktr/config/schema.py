"""``Config``: a run's settings, checked one by one and against each other."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from a2c_ppo_acktr.config.algorithms import TRAITS, Traits
from a2c_ppo_acktr.config.fields import Automatic, check_fields, flag
from a2c_ppo_acktr.config.sections import Settings
from a2c_ppo_acktr.core.errors import UsageError

_WITH_WORKERS = ("gymnasium", "pettingzoo", "mujoco-batch")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The settings of a run: one field per flag. An invalid one raises ``UsageError``.

    The fields, ``rollout_size`` and ``total_steps`` are public. The other properties are internal.
    """

    def __post_init__(self) -> None:
        check_fields(self)
        if self.lr is None:
            object.__setattr__(self, "lr", Automatic(self.traits.defaults["lr"]))
        if problems := list(self._contradictions()):
            raise UsageError("\n".join(problems))

    @property
    def rollout_size(self) -> int:
        return self.num_steps * self.num_processes

    @property
    def total_steps(self) -> int:
        return self.num_env_steps // self.rollout_size * self.rollout_size

    @property
    def minibatches(self) -> int:
        return self.traits.minibatches(self)

    @property
    def traits(self) -> type[Traits]:
        return TRAITS[self.algo]

    def _contradictions(self) -> Iterator[str]:
        rollout = (
            f"one rollout of {self.rollout_size} steps "
            f"(--num-steps {self.num_steps} x --num-processes {self.num_processes})"
        )
        yield from self.traits.refusals(self)
        if not self.gail and (self.gail_experts or self.gail_bc_epochs):
            yield "--gail-experts and --gail-bc-epochs need --gail. Add it, or leave them out."
        if self.num_env_steps < self.rollout_size:
            yield f"--num-env-steps {self.num_env_steps} is less than {rollout}. Raise it."
        if self.minibatches > self.rollout_size and not self.multi_agent:
            yield f"--num-mini-batch {self.minibatches} is more than {rollout} can fill. Lower it."
        for name in ("num_workers", "num_lanes"):
            if (getattr(self, name) or 0) > self.num_processes:
                yield (
                    f"{flag(name)} {getattr(self, name)} is more than --num-processes "
                    f"{self.num_processes}, and each needs an environment. Lower it."
                )
        if self.use_linear_lr_decay and self.lr_schedule not in (None, "linear"):
            yield f"--use-linear-lr-decay contradicts --lr-schedule {self.lr_schedule}. Drop one."
        for name in ("target_kl", "recompute_advantages"):
            if getattr(self, name) and name not in self.traits.own_settings:
                yield f"{flag(name)} applies only to PPO. Add --algo ppo, or leave it out."
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            yield f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}."
        if self.device.startswith("cuda") and not self.cuda:
            yield f"--no-cuda contradicts --device {self.device}. Drop one."
        if self.resume and self.overwrite:
            yield "--resume contradicts --overwrite. Drop one."
        if self.resume and not self.log_dir:
            yield "--resume needs --log-dir, to know where to look for the run."
        if self.num_workers and self.env_backend not in _WITH_WORKERS:
            yield f"--env-backend {self.env_backend} runs no workers. Leave out --num-workers."
        if self.num_lanes == 2 and self.on_device:
            yield f"--env-backend {self.env_backend} steps as one batch. Leave out --num-lanes."
        yield from self._recurrent_contradictions()
        yield from self._agent_contradictions()

    def _agent_contradictions(self) -> Iterator[str]:
        if self.critic_state and self.env_backend != "pettingzoo":
            yield "--critic-state needs --env-backend pettingzoo. For a Dict, use --critic-keys."
        if self.multi_agent:
            if self.gail:
                yield f"--gail imitates one agent, and --env-backend {self.env_backend} has many."
            return
        for name in ("train_groups", "share_policy", "group_policy", "group_epsilon"):
            if getattr(self, name) not in (None, ()):
                yield f"{flag(name)} needs --env-backend magent or pettingzoo, or else must go."

    def _recurrent_contradictions(self) -> Iterator[str]:
        if not self.recurrent_policy:
            if self.recurrent_cell != "gru" or self.recurrent_size or self.chunk_length:
                yield (
                    "--recurrent-cell, --recurrent-size and --chunk-length need "
                    "--recurrent-policy. Add it, or leave them out."
                )
        elif self.chunk_length:
            chunks = -(-self.num_steps // self.chunk_length) * self.num_processes
            if self.chunk_length > self.num_steps:
                yield (
                    f"--chunk-length {self.chunk_length} is more than "
                    f"--num-steps {self.num_steps}. Lower it."
                )
            elif chunks < self.minibatches and not self.multi_agent:
                yield (
                    f"--chunk-length {self.chunk_length} cuts a rollout into {chunks} sequences, "
                    f"too few for --num-mini-batch {self.minibatches}. Lower either."
                )


def for_one_of(config: Config, ranks: int) -> Config:
    """Return the settings of one rank's share of a data-parallel run."""
    if config.num_processes % ranks:
        raise UsageError(
            f"--num-processes {config.num_processes} cannot be shared evenly among {ranks} "
            f"ranks. Make it a multiple of {ranks}."
        )
    try:
        return replace(config, num_processes=config.num_processes // ranks)
    except UsageError as error:
        raise UsageError(f"Each of the {ranks} ranks has only its share: {error}") from None
