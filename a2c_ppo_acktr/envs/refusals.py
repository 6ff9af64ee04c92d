"""Settings that a backend of whole batches cannot honour."""

from collections.abc import Iterable

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import given_object


def refuse_index(config: EnvConfig, builder: str = "") -> None:
    if config.env_index_kwarg:
        raise UsageError(
            f"--env-index-kwarg needs each copy to be built on its own, but "
            f"{builder or f'--env-backend {config.env_backend}'} builds them all at once. "
            "Leave it out, or use --env-backend gymnasium."
        )


def refuse_kwargs(config: EnvConfig, reserved: Iterable[str]) -> None:
    if given := sorted(config.env_kwargs.keys() & set(reserved)):
        raise UsageError(
            f"--env-kwargs: --env-backend {config.env_backend} sets {', '.join(given)} itself. "
            "Leave that out."
        )


def refuse_user_code(config: EnvConfig) -> None:
    """Refuse what a library cannot do if it builds and steps only its own tasks, in C++."""
    if config.wrapper:
        raise UsageError(
            f"--env-backend {config.env_backend} steps its environments in C++, where --wrapper "
            "cannot reach them. Use --env-backend gymnasium or vector."
        )
    if given_object(config.env_name) is not None:
        raise UsageError(
            f"--env-backend {config.env_backend} runs its library's own tasks, by name, so it "
            f"cannot run {config.env_name}. Use --env-backend gymnasium."
        )
    refuse_index(config)
