"""Fast, reproducible PPO, A2C, ACKTR and GAIL. ``__all__`` is the whole public API."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from a2c_ppo_acktr.algo.a2c import A2C
    from a2c_ppo_acktr.algo.base import Algorithm
    from a2c_ppo_acktr.algo.ppo import PPO
    from a2c_ppo_acktr.algo.rewards import RewardTransform
    from a2c_ppo_acktr.analysis.results import load_results
    from a2c_ppo_acktr.config.files import load_config
    from a2c_ppo_acktr.config.schema import Config
    from a2c_ppo_acktr.core.errors import RunError, UsageError
    from a2c_ppo_acktr.deploy.evaluate import evaluate
    from a2c_ppo_acktr.deploy.learn import learn
    from a2c_ppo_acktr.deploy.policy import Policy, load_policy
    from a2c_ppo_acktr.policy.actor_critic import ActorCritic
    from a2c_ppo_acktr.training.run import Run, resume, train
    from a2c_ppo_acktr.training.summary import Summary

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "PPO",
    "ActorCritic",
    "Algorithm",
    "Config",
    "Policy",
    "RewardTransform",
    "Run",
    "RunError",
    "Summary",
    "UsageError",
    "evaluate",
    "learn",
    "load_config",
    "load_policy",
    "load_results",
    "resume",
    "train",
]

# By default torch's idle threads spin for milliseconds, on cores that the environments need.
# OpenMP reads this once, when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Every worker process imports this file, so nothing is loaded until it is asked for.
_MODULES = {
    "A2C": "algo.a2c",
    "ActorCritic": "policy.actor_critic",
    "Algorithm": "algo.base",
    "Config": "config.schema",
    "PPO": "algo.ppo",
    "Policy": "deploy.policy",
    "RewardTransform": "algo.rewards",
    "Run": "training.run",
    "RunError": "core.errors",
    "Summary": "training.summary",
    "UsageError": "core.errors",
    "evaluate": "deploy.evaluate",
    "learn": "deploy.learn",
    "load_config": "config.files",
    "load_results": "analysis.results",
    "load_policy": "deploy.policy",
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
