"""One timed run of ours: ``python -m a2c_ppo_acktr.bench.trials KIND CONFIG.toml SECONDS``."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.config.files import load_config
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.backends import make_envs

_Result = dict[str, Any]  # the rate, and perhaps the engine


def ours(config: Config, seconds: float) -> _Result:
    """Time a run as ``a2c-ppo train`` makes it, with its logs and checkpoints."""
    from a2c_ppo_acktr.training.run import PlainRun

    with PlainRun(config) as run:
        deadline = None
        for _ in run:
            if deadline and time.perf_counter() > deadline:
                break
            deadline = deadline or time.perf_counter() + seconds
    return {"rate": run.summary.steps_per_second, "engine": run.summary.engine}


def no_workers(config: Config, seconds: float) -> _Result:
    return ours(dataclasses.replace(config, num_workers=0), seconds)


def limit(config: Config, seconds: float) -> _Result:
    from a2c_ppo_acktr.bench.limit import limit

    return {"rate": limit(config)}


def pool(config: Config, seconds: float) -> _Result:
    with closing(make_envs(env_view(config)).open(config.seed, 1)) as envs:

        def step(actions: np.ndarray) -> None:
            envs.send(0, {MAIN_GROUP: actions})
            envs.recv(0)

        envs.reset()
        return _stepping_rate(step, config, envs.groups[MAIN_GROUP].actions.width, seconds)


def async_vector_env(config: Config, seconds: float) -> _Result:
    with closing(gymnasium.make_vec(config.env_name, config.num_processes, "async")) as envs:
        envs.reset(seed=config.seed)
        width = gymnasium.spaces.flatdim(envs.single_action_space)
        return _stepping_rate(envs.step, config, width, seconds)


def _stepping_rate(
    step: Callable[[np.ndarray], object], config: Config, width: int, seconds: float
) -> _Result:
    shape = (1000, config.num_processes, width)
    actions = np.random.default_rng(config.seed).uniform(-1, 1, shape).astype(np.float32)
    step(actions[-1])
    steps, start = 0, time.perf_counter()
    while not steps or time.perf_counter() - start < seconds:
        step(actions[steps % len(actions)])
        steps += 1
    return {"rate": steps * config.num_processes / (time.perf_counter() - start)}


_KINDS = {
    "ours": ours,
    "no-workers": no_workers,
    "limit": limit,
    "pool": pool,
    "async": async_vector_env,
}

if __name__ == "__main__":
    print(json.dumps(_KINDS[sys.argv[1]](load_config(file=sys.argv[2]), float(sys.argv[3]))))
