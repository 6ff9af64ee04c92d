"""A curriculum: the goal shrinks each time that the policy has learned to reach it.

a2c-ppo train --preset classic --env-name examples.curriculum:Reach \
    --callback examples.curriculum:Curriculum --eval-interval 50
"""

from typing import Any

import gymnasium
import numpy as np

import a2c_ppo_acktr as a2c

RADII = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2)


class Reach(gymnasium.Env[np.ndarray, np.ndarray]):
    """Steer a point in six dimensions to the origin. Only arriving pays."""

    def __init__(self, radius: float = RADII[-1]) -> None:
        self.observation_space = gymnasium.spaces.Box(-1, 1, (6,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (6,), np.float32)
        self.radius = radius

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-1, 1, 6).astype(np.float32), 0
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        self.position, self.steps = np.clip(self.position + 0.1 * action, -1, 1), self.steps + 1
        arrived = bool(np.linalg.norm(self.position) < self.radius)
        return self.position, float(arrived), arrived, self.steps == 30, {"is_success": arrived}


class Curriculum:
    def __init__(self, threshold: float = 0.8) -> None:
        self.threshold, self.level = threshold, 0

    def on_update(self, run: a2c.Run, update: Any) -> None:
        if update.metrics.get("info/is_success", 0) > self.threshold:
            self.level = min(self.level + 1, len(RADII) - 1)
        run.envs.set_attr("radius", RADII[self.level])
        run.log({"level": self.level})

    def state_dict(self) -> dict[str, int]:
        return {"level": self.level}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.level = state["level"]
