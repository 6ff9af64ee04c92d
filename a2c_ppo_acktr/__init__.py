"""Fast, reproducible PPO, A2C, ACKTR and GAIL. ``__all__`` is the whole public API."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from a2c_ppo_acktr.config.files import load_config
    from a2c_ppo_acktr.config.schema import Config
    from a2c_ppo_acktr.core.errors import RunError, UsageError
    from a2c_ppo_acktr.deploy.policy import Policy, load_policy
    from a2c_ppo_acktr.training.run import Summary, resume, train

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Policy",
    "RunError",
    "Summary",
    "UsageError",
    "load_config",
    "load_policy",
    "resume",
    "train",
]

# By default torch's idle threads spin for milliseconds, on cores that the environments need.
# OpenMP reads this once, when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Every worker process imports this file, so nothing is loaded until it is asked for.
_MODULES = {
    "Config": "config.schema",
    "RunError": "core.errors",
    "UsageError": "core.errors",
    "load_config": "config.files",
    "Policy": "deploy.policy",
    "load_policy": "deploy.policy",
    "Summary": "training.run",
    "resume": "training.run",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """Or ``help`` and completion would see none of the API."""
    return [*globals(), *__all__]
