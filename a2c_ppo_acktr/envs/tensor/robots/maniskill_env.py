"""ManiSkill's tasks."""

from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from a2c_ppo_acktr.config.sections import SUCCESS
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.tensor.protocol import Info
from a2c_ppo_acktr.envs.tensor.robots.lookup import require_task


class ManiSkill:
    """A ManiSkill task as a tensor environment.

    One scene holds all the rows on a GPU. On the CPU, each row needs a scene of its own.
    """

    def __init__(self, task: str, num_envs: int, device: str, **kwargs: Any) -> None:
        import_module("mani_skill.envs")
        require_task(
            "ManiSkill", task, import_module("mani_skill.utils.registration").REGISTERED_ENVS
        )
        self.num_envs, self._rows = num_envs, 1 if device == "cpu" else num_envs
        options: dict[str, Any] = {"num_envs": self._rows, "sim_backend": f"physx_{device}"}
        if kwargs.setdefault("obs_mode", "state") in ("state", "state_dict"):
            options["render_backend"] = "none"  # nothing is drawn
        self.scenes: list[Any] = [
            gymnasium.make(task, **options | kwargs) for _ in range(num_envs // self._rows)
        ]
        self.single_observation_space = self.scenes[0].unwrapped.single_observation_space
        self.single_action_space = self.scenes[0].unwrapped.single_action_space

    def reset(self, *, seed: int) -> tuple[Any, Info]:
        seeds = np.random.default_rng(seed).integers(2**31, size=(len(self.scenes), self._rows))
        pairs = zip(self.scenes, seeds.tolist(), strict=True)
        return _joined([scene.reset(seed=own)[0] for scene, own in pairs]), {}

    def step(self, actions: Any) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
        results = []
        for index, scene in enumerate(self.scenes):
            rows = slice(index * self._rows, (index + 1) * self._rows)
            results.append(_step(scene, tree_map(lambda each, rows=rows: each[rows], actions)))
        return _joined(results)

    def answer_request(self, request: Request) -> list[Any]:
        return [request.answer(layers(scene)) for scene in self.scenes]

    def close(self) -> None:
        for scene in self.scenes:
            scene.close()


def _step(scene: Any, actions: Any) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
    observations, reward, terminated, truncated, info = scene.step(actions)
    info = {key: value.clone() for key, value in info.items() if isinstance(value, Tensor)}
    ended = terminated | truncated
    if "success" in info:
        # Its dense rewards are positive, so a success that ended the return would be avoided.
        info[SUCCESS] = info["success"]
        terminated = terminated & ~info["success"]
    info["final_obs"] = observations
    if len(rows := ended.nonzero()[:, 0]):
        info["final_obs"] = tree_map(torch.clone, observations)
        observations, _ = scene.reset(options={"env_idx": rows})
    return observations, reward, terminated, ended & ~terminated, info


def _joined(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tree_map(lambda *rows: torch.cat(rows), *results)
