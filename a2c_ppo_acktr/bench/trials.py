"""One timed run, in a fresh process: ``python -m a2c_ppo_acktr.bench.trials KIND CONFIG.toml``."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing

import gymnasium
import numpy as np

from a2c_ppo_acktr.config.files import load_config
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.backends import make_envs


def ours(config: Config) -> float:
    """A run as users get it, with its logs and checkpoints."""
    from a2c_ppo_acktr.training.run import train

    return train(config).steps_per_second


def stable_baselines3(config: Config) -> float:
    del os.environ["GOMP_SPINCOUNT"]  # ours; the peer runs as it would without this package
    from a2c_ppo_acktr.bench.peer import peer_rate

    return peer_rate(config)


def sbx(config: Config) -> float:
    del os.environ["GOMP_SPINCOUNT"]
    from a2c_ppo_acktr.bench.peer import peer_rate

    return peer_rate(config, jax=True)


def limit(config: Config) -> float:
    from a2c_ppo_acktr.bench.limit import limit

    return limit(config)


def pool(config: Config) -> float:
    with closing(make_envs(env_view(config)).open(config.seed, 1)) as envs:

        def step(actions: np.ndarray) -> None:
            envs.send(0, {MAIN_GROUP: actions})
            envs.recv(0)

        envs.reset()
        return _stepping_rate(step, config, envs.groups[MAIN_GROUP].actions.width)


def async_vector_env(config: Config) -> float:
    with closing(gymnasium.make_vec(config.env_name, config.num_processes, "async")) as envs:
        envs.reset(seed=config.seed)
        return _stepping_rate(envs.step, config, gymnasium.spaces.flatdim(envs.single_action_space))


def _stepping_rate(step: Callable[[np.ndarray], object], config: Config, width: int) -> float:
    shape = (config.total_steps // config.num_processes, config.num_processes, width)
    first, *rest = np.random.default_rng(config.seed).uniform(-1, 1, shape).astype(np.float32)
    step(first)
    start = time.perf_counter()
    for actions in rest:
        step(actions)
    return len(rest) * config.num_processes / (time.perf_counter() - start)


if __name__ == "__main__":
    trials = (ours, stable_baselines3, sbx, limit, pool, async_vector_env)
    kinds = {kind.__name__: kind for kind in trials}
    print(kinds[sys.argv[1]](load_config(file=sys.argv[2])))
