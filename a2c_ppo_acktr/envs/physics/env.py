"""A task over a bridge, as a tensor environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.batched.physics import Task
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.physics.bridge import Bridge
from a2c_ppo_acktr.envs.physics.simulator import BridgeError
from a2c_ppo_acktr.envs.physics.tasks import TASKS
from a2c_ppo_acktr.envs.tensor.protocol import Info
from a2c_ppo_acktr.state.rebuild import NotRestored


class PhysicsEnv:
    """Runs a ``Task`` on a simulator, as a tensor environment.

    A step sends the controls to the host and the state to the device, and fetches the terminations
    if the task has any. One more pair of transfers follows only when episodes end.
    """

    def __init__(self, task: Task, bridge: Bridge, with_infos: bool = True) -> None:
        self.task, self.bridge, self.num_envs = task, bridge, bridge.count
        self._with_infos = with_infos
        self._generator = torch.Generator(bridge.device if bridge.device.type == "cuda" else "cpu")
        self._no_row = torch.zeros(self.num_envs, dtype=torch.bool, device=bridge.device)
        task.prepare(bridge.state)
        sample = task.observe(bridge.state)
        if not isinstance(sample, Tensor) or sample.ndim != 2 or len(sample) != self.num_envs:
            found = tuple(sample.shape) if isinstance(sample, Tensor) else type(sample).__name__
            raise UsageError(
                f"{type(task).__name__}.observe must return a tensor of shape "
                f"({self.num_envs}, size), not {found}."
            )
        mj = bridge.model.mj
        limited = mj.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, mj.actuator_ctrlrange, [-np.inf, np.inf]).astype(np.float32).T
        self.single_action_space: spaces.Space[Any] = spaces.Box(low, high)
        self.single_observation_space: spaces.Space[Any] = spaces.Box(
            -np.inf, np.inf, (sample.shape[1],), np.float64
        )

    def reset(self, *, seed: int) -> tuple[Tensor, Info]:
        self._generator.manual_seed(seed)
        return self._restart(np.arange(self.num_envs)), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Info]:
        task, bridge = self.task, self.bridge
        before = bridge.state
        bridge.write_controls(actions)
        after = bridge.step()
        with torch.inference_mode():  # spares each small call autograd's bookkeeping
            result = task.outcome(before, after, actions)
            observations = task.observe(after)
            info = dict(task.info(before, after, actions)) if self._with_infos else {}
        info["final_obs"] = observations
        if not isinstance(result, tuple) or len(result) != 2:
            raise BridgeError(f"{type(task).__name__}.outcome must return (rewards, terminated).")
        rewards, terminated = result
        ended = bridge.steps >= task.max_episode_steps
        is_late = np.count_nonzero(ended)  # several times quicker than any()
        truncated = after.steps >= task.max_episode_steps if is_late else self._no_row
        if terminated is None:
            terminated = self._no_row
        else:
            ended |= bridge.read_flags("The task's terminations", terminated)
        if np.count_nonzero(ended):
            # A task may return views of the state, which the reset overwrites.
            info = {key: x.clone() if isinstance(x, Tensor) else x for key, x in info.items()}
            rewards = rewards.clone()
            observations = self._restart(np.flatnonzero(ended))
        return observations, rewards, terminated, truncated, info

    def answer_request(self, request: Request) -> list[Any]:
        if request.verb == "set" and request.name in ("xml_file", "plan", "frame_skip"):
            raise UsageError(f"{request}: the simulator was built from it, so it cannot change.")
        value = request.answer([self.task])
        if request.verb == "set" and type(self.task) in TASKS.values():
            self.task.prepare(self.bridge.state)  # their constants need only its shapes
        return [value]

    def counters(self) -> dict[str, float]:
        return dict(self.bridge.transfers.totals)

    def state_dict(self) -> dict[str, Any]:
        generator = {self._generator.device.type: self._generator.get_state()}
        return {"bridge": self.bridge.state_dict(), "generator": generator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bridge.load_state_dict(state["bridge"])
        if self._generator.device.type not in state["generator"]:
            raise NotRestored("was saved on another kind of device")
        self._generator.set_state(state["generator"][self._generator.device.type].cpu())

    def close(self) -> None:
        self.bridge.close()

    def _restart(self, rows: np.ndarray) -> Tensor:
        start = self.task.start(self.bridge.rest(len(rows)), self._generator)
        return self.task.observe(self.bridge.reset(rows, start))
