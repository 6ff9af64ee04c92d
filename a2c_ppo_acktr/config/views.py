"""The settings that each part is handed. ``view`` cuts one out of a ``Config``."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from a2c_ppo_acktr.config import sections
from a2c_ppo_acktr.config.fields import flag, names_of
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import require_trusted
from a2c_ppo_acktr.core.secrets import HIDDEN, find_secrets

_View = TypeVar("_View")


@dataclass(frozen=True, kw_only=True)
class EnvConfig(sections.EnvironmentSettings):
    num_workers: int | None
    env_timeout: float
    share_policy: tuple[str, ...]
    opponent_pool: int
    first_env_index: int = 0  # of these copies, among all that the run has open


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(sections.NetworkSettings):
    frame_stack: int
    normalize_obs: bool
    robust_stats: bool
    scale_actions: bool
    precision: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(sections.ACKTRSettings, sections.PPOSettings, sections.AlgorithmSettings):
    chunk_length: int | None


@dataclass(frozen=True, kw_only=True)
class GailConfig(sections.GailSettings):
    env_name: str
    frame_stack: int
    cnn: str
    eps: float


def view(config: sections.Settings, kind: type[_View], **changes: Any) -> _View:
    names = names_of(kind) & names_of(config)
    return kind(**{name: getattr(config, name) for name in names} | changes)


def require_secrets(config: sections.Settings, names: Iterable[str]) -> None:
    """Refuse these settings if a secret in them is only the placeholder that files hold."""
    for path, secret in find_secrets({name: getattr(config, name) for name in names}).items():
        if secret == HIDDEN:
            _, setting, *keys = path.split("/")
            raise UsageError(
                f"{keys[-1]} is a secret, which only the run folder's secrets.json holds. Give it "
                f"again in {flag(setting)}."
            )


def env_view(config: sections.Settings, count: int | None = None, **changes: Any) -> EnvConfig:
    """Return the settings for ``count`` of the run's environments, or for all of them."""
    require_trusted(config.env_name)
    require_secrets(config, ("env_kwargs", "wrapper"))
    count = count or config.num_processes
    workers = config.num_workers and min(config.num_workers, count)
    return view(config, EnvConfig, **{"num_processes": count, "num_workers": workers} | changes)
