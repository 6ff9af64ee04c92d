"""The settings that each part is handed. ``view`` cuts one out of a ``Config``."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from a2c_ppo_acktr.config import sections

_View = TypeVar("_View")


@dataclass(frozen=True, kw_only=True)
class EnvConfig(sections.EnvironmentSettings):
    num_workers: int | None
    env_timeout: float


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(sections.NetworkSettings):
    frame_stack: int
    normalize_obs: bool
    precision: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(sections.ACKTRSettings, sections.PPOSettings, sections.AlgorithmSettings):
    chunk_length: int | None


@dataclass(frozen=True, kw_only=True)
class GailConfig(sections.GailSettings):
    env_name: str
    critic_keys: tuple[str, ...]
    frame_stack: int
    cnn: str
    eps: float


def view(config: sections.Settings, kind: type[_View], **changes: Any) -> _View:
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(config, name) for name in names} | changes)


def env_view(config: sections.Settings, count: int | None = None, **changes: Any) -> EnvConfig:
    """For ``count`` of the run's environments, or for all."""
    count = count or config.num_processes
    workers = config.num_workers and min(config.num_workers, count)
    return view(config, EnvConfig, **{"num_processes": count, "num_workers": workers} | changes)
