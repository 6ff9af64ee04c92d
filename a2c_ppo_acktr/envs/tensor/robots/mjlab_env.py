"""mjlab's manager-based tasks."""

import sys
from contextlib import redirect_stdout
from functools import reduce
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_map

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.envs.tensor.protocol import Info
from a2c_ppo_acktr.envs.tensor.robots.lookup import require_task


class Mjlab:
    """An mjlab task as a tensor environment.

    It resets the rows itself, since mjlab's own reset would lose their final observations.
    ``changes`` are fields of the task's configuration, nested ones as ``outer.inner``.
    """

    curriculum_attributes = ("common_step_counter",)  # all of its state that a resume keeps

    def __init__(self, task: str, num_envs: int, device: str, **changes: Any) -> None:
        if tuple(map(int, version("mjlab").split(".")[:2])) < (1, 6):
            raise UsageError(
                f"In mjlab {version('mjlab')}, resetting one environment disturbs the others. "
                'Run: pip install "mjlab>=1.6"'
            )
        with redirect_stdout(sys.stderr):  # it prints tables, and stdout is for results
            warp = import_module("warp")
            warp.config.log_level = warp.LOG_WARNING
            registry = import_module("mjlab.tasks.registry")
            require_task("mjlab", task, registry.list_tasks())
            config = registry.load_env_cfg(task)
            for path, value in changes.items():
                _change(config, path, value)
            # The seed is for what it randomises once, while it is built.
            config.scene.num_envs, config.auto_reset = num_envs, False
            config.seed = config.seed or 0
            device = "cuda:0" if device == "cuda" else device
            self.env = import_module("mjlab.envs").ManagerBasedRlEnv(config, device)
        self.num_envs = num_envs
        self.single_observation_space = _as_gymnasium(self.env.single_observation_space)
        self.single_action_space = _as_gymnasium(self.env.single_action_space)

    def reset(self, *, seed: int) -> tuple[Any, Info]:
        with redirect_stdout(sys.stderr):
            return self.env.reset(seed=seed % 2**31)[0], {}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
        observations, *outcome, extras = self.env.step(actions)
        reward, terminated, truncated = map(torch.clone, outcome)  # a reset clears some of them
        info = extras["log"] | {"final_obs": observations}
        ended = terminated | truncated
        if len(rows := ended.nonzero()[:, 0]):
            info["final_obs"] = tree_map(torch.clone, observations)
            observations, extras = self.env.reset(env_ids=rows)
            info |= extras["log"]
        if self.env.cfg.is_finite_horizon:  # nothing is worth anything after its time limit
            terminated = ended
        return observations, reward, terminated, truncated, info

    def close(self) -> None:
        self.env.close()


def _change(config: Any, path: str, value: Any) -> None:
    def fields(holder: Any) -> dict[str, Any]:
        return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})

    *outer, last = path.split(".")
    holder = reduce(lambda found, key: fields(found).get(key), outer, config)
    if last not in fields(holder):
        raise UsageError(f"--env-kwargs: the task's configuration has no field {path!r}.")
    fields(holder)[last] = tuple(value) if isinstance(fields(holder)[last], tuple) else value


def _as_gymnasium(space: Any) -> spaces.Space[Any]:
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _as_gymnasium(child) for key, child in space.spaces.items()})
    low, high = (np.full(space.shape, end, space.dtype) for end in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)
