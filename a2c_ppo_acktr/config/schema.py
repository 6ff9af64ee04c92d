"""``Config``: a run's settings, checked one by one and against each other."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import InitVar, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from a2c_ppo_acktr.config.algorithms import ALL_OWN_SETTINGS, TRAITS, Traits, load_traits
from a2c_ppo_acktr.config.defaults import (
    AUTOMATIC,
    asks_for_default,
    default_rollout,
    task_defaults,
)
from a2c_ppo_acktr.config.fields import check_fields, flag, is_json
from a2c_ppo_acktr.config.goals import goals
from a2c_ppo_acktr.config.sections import Settings, split_info_key
from a2c_ppo_acktr.core.errors import UsageError, naming
from a2c_ppo_acktr.core.fingerprints import data_fingerprint
from a2c_ppo_acktr.core.plugins import given_object, trusted
from a2c_ppo_acktr.core.secrets import find_secrets, hide_secrets

OBJECT = "<object>"  # the key that marks what a file could not hold
_WITH_WORKERS = ("gymnasium", "pettingzoo", "mujoco-batch")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The settings of a run: one field per flag. An invalid one raises ``UsageError``.

    The fields, ``rollout_size`` and ``total_steps`` are public. The other properties are internal.
    Until a run has seen its environment, a setting whose default depends on the task reads as it
    would for a task with vector observations.
    """

    # dataclasses.replace passes this on like a field, so a copy knows what it is a copy of.
    original: InitVar[Any] = property(lambda self: self)  # noqa: RUF009

    if TYPE_CHECKING:

        @property
        def given(self) -> frozenset[str]:
            """The settings that the user named, and did not leave to a preset or a default."""

        @property
        def automatic(self) -> frozenset[str]:
            """Those of ``defaults.AUTOMATIC`` that nobody chose."""

    def __new__(cls, **settings: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["given"] = frozenset(settings)  # __init__ cannot tell a default from a keyword
        return config

    def __post_init__(self, original: Any) -> None:
        is_copy = isinstance(original, Config)
        self._note_choices(original if is_copy else None)
        check_fields(self)
        find_secrets(settings_of(self))  # so that no message shows them
        if self.trust:
            vars(self).update({name: trusted(value) for name, value in settings_of(self).items()})
        module, _, name = self.algo.partition(":")
        if module.partition(".")[0] == "a2c_ppo_acktr" and name.lower() in TRAITS:
            object.__setattr__(self, "algo", name.lower())
        if self.algo not in TRAITS and not name:
            raise UsageError(
                f"--algo must be one of {', '.join(TRAITS)}, or module:Class, not {self.algo!r}."
            )
        if not is_copy or self._needs_other_defaults(original):
            self._fill_defaults()
        if problems := list(self._contradictions()):
            raise UsageError("\n".join(problems))

    def _note_choices(self, original: "Config | None") -> None:
        """Work out ``given`` and ``automatic``."""
        values = settings_of(self)
        unset = {name for name, value in values.items() if asks_for_default(name, value)}
        given, automatic = self.given, AUTOMATIC - self.given
        if original is not None:
            changed = {name for name in values if values[name] is not getattr(original, name)}
            given, automatic = original.given | changed, original.automatic - changed
        vars(self).update({name: getattr(Settings, name) for name in unset})
        vars(self).update(given=given - unset, automatic=automatic | unset)

    def _needs_other_defaults(self, original: "Config") -> bool:
        is_alike = (original.traits, original.gail) == (self.traits, self.gail)
        return not (is_alike and self.automatic <= original.automatic)

    def _fill_defaults(self) -> None:
        count = None if "num_processes" in self.automatic else self.num_processes
        values = {name: getattr(Settings, name) for name in self.automatic}
        values |= task_defaults(self.traits, "vectors", self.gail)
        values |= default_rollout(self.traits, count, self.num_env_steps)
        # The schedule waits for the plan, or a copy could not add use_linear_lr_decay.
        vars(self).update({name: values[name] for name in self.automatic - {"lr_schedule"}})
        if "num_mini_batch" in self.automatic:
            sequences = -(-self.num_steps // (self.chunk_length or 1)) * self.num_processes
            vars(self)["num_mini_batch"] = min(self.num_mini_batch, sequences)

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
        """The algorithm's traits, or plain ``Traits`` until a user's class is imported."""
        return load_traits(self.algo) if self._knows_algorithm else Traits

    @property
    def algo_name(self) -> str:
        """The algorithm's short name, for titles and labels."""
        return self.algo.upper() if self.algo in TRAITS else re.split("[:.]", self.algo)[-1]

    @property
    def takes_algo_kwargs(self) -> bool:
        return self.algo not in TRAITS or TRAITS[self.algo].has_keywords

    @property
    def _knows_algorithm(self) -> bool:
        return self.algo in TRAITS or given_object(self.algo) is not None

    @property
    def _least_minibatches(self) -> int:
        return self.minibatches if self._knows_algorithm and not self.minibatch_size else 1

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
        if self._least_minibatches > self.rollout_size and not self.multi_agent:
            yield f"--num-mini-batch {self.minibatches} is more than {rollout} can fill. Lower it."
        for name in ("num_workers", "num_lanes"):
            if (getattr(self, name) or 0) > self.num_processes:
                yield (
                    f"{flag(name)} {getattr(self, name)} is more than --num-processes "
                    f"{self.num_processes}, and each needs an environment. Lower it."
                )
        if self.use_linear_lr_decay and self.lr_schedule not in (None, "linear"):
            yield f"--use-linear-lr-decay contradicts --lr-schedule {self.lr_schedule}. Drop one."
        lacks = ALL_OWN_SETTINGS - self.traits.own_settings if self._knows_algorithm else ()
        for name in ("target_kl", "recompute_advantages"):
            if getattr(self, name) and name in lacks:
                yield f"{flag(name)} applies only to PPO. Add --algo ppo, or leave it out."
        if self.lr_schedule == "adaptive" and "desired_kl" in lacks:
            yield "--lr-schedule adaptive follows PPO's KL. Add --algo ppo, or choose another."
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            yield f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}."
        if self.device.startswith("cuda") and not self.cuda:
            yield f"--no-cuda contradicts --device {self.device}. Drop one."
        if hide_secrets(self.env_name) != self.env_name:
            yield "--env-name is shown in titles and file names. Give its secret in --env-kwargs."
        if self.resume and self.overwrite:
            yield "--resume contradicts --overwrite. Drop one."
        if self.resume and not self.log_dir:
            yield "--resume needs --log-dir, to know where to look for the run."
        if self.num_workers and self.env_backend not in _WITH_WORKERS:
            yield f"--env-backend {self.env_backend} runs no workers. Leave out --num-workers."
        if self.num_lanes == 2 and self.on_device:
            yield f"--env-backend {self.env_backend} steps as one batch. Leave out --num-lanes."
        yield from self._metric_contradictions()
        yield from self._recurrent_contradictions()
        yield from self._agent_contradictions()

    def _metric_contradictions(self) -> Iterator[str]:
        keys = [key for key, _ in map(split_info_key, dict.fromkeys(self.log_info))]
        for key in dict.fromkeys(keys):
            if keys.count(key) > 1:
                yield f"--log-info has {key} twice, and one column for it. Keep one."
            if key in ("r", "l", "t"):
                yield f"--log-info {key}: the Monitor file has such a column. Rename the key."
        for name, goal in goals(self).items():
            if goal.is_evaluated and not self.eval_interval:
                yield f"{flag(name)} {goal.metric} needs evaluations. Add --eval-interval."
        if self.freeze_obs_stats and self.gail_bc_epochs:
            yield "--gail-bc-epochs moves the statistics that --freeze-obs-stats keeps. Drop one."
        if self.env_index_kwarg in self.env_kwargs | self.eval_env_kwargs:
            yield f"--env-index-kwarg sets {self.env_index_kwarg}. Take it out of the arguments."

    def _agent_contradictions(self) -> Iterator[str]:
        if self.critic_state and self.env_backend != "pettingzoo":
            yield "--critic-state needs --env-backend pettingzoo. For a Dict, use --critic-keys."
        if self.step_info and self.env_backend == "magent":
            yield "--step-info needs infos, and MAgent2's games have none. Leave it out."
        if self.multi_agent:
            if self.gail:
                yield f"--gail imitates one agent, and --env-backend {self.env_backend} has many."
            return
        for name in (
            "train_groups",
            "share_policy",
            "group_policy",
            "group_epsilon",
            "opponent_pool",
        ):
            if getattr(self, name) != getattr(Settings, name):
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
            elif chunks < self._least_minibatches and not self.multi_agent:
                yield (
                    f"--chunk-length {self.chunk_length} cuts a rollout into {chunks} sequences, "
                    f"too few for --num-mini-batch {self.minibatches}. Lower either."
                )


# By every name that a flag or a file may use.
FIELDS = {name: each for each in fields(Config) for name in (each.name, *each.metadata["aliases"])}


def settings_of(config: Config) -> dict[str, Any]:
    """Return the settings by name. Unlike ``dataclasses.asdict``, it copies no object."""
    return {field.name: getattr(config, field.name) for field in fields(config)}


def chosen_settings(config: Config) -> dict[str, Any]:
    """Return the settings without the automatic ones, which a new ``Config`` chooses anew."""
    return {k: v for k, v in settings_of(config).items() if k not in config.automatic}


def with_given(config: Config, names: Iterable[str]) -> Config:
    """Mark only these settings of a new ``config`` as the user's own, and return it."""
    vars(config)["given"] = config.given.intersection(names)
    return config


def stored_settings(config: Config) -> dict[str, Any]:
    """Return the settings as files hold them, with a placeholder for each secret.

    A class is stored by its name, and any other object by its kind and a digest.
    """
    return {name: hide_secrets(_stored(value)) for name, value in settings_of(config).items()}


def _stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item
            if is_json(item)
            else {OBJECT: type(item).__name__, "digest": data_fingerprint(item)}
            for key, item in value.items()
        }
    if isinstance(value, tuple):
        return tuple(map(_stored, value))
    return str(value) if isinstance(value, str) else value


def for_one_of(config: Config, ranks: int) -> Config:
    """Return the settings of one rank's share of a data-parallel run."""
    if config.num_processes % ranks:
        raise UsageError(
            f"--num-processes {config.num_processes} cannot be shared evenly among {ranks} "
            f"ranks. Make it a multiple of {ranks}."
        )
    with naming(f"Each of the {ranks} ranks has only its share"):
        return replace(config, num_processes=config.num_processes // ranks)
