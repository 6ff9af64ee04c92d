"""Tasks for trying distributions. Workers import this file, so it must not import torch."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Hybrid(gymnasium.Env):
    """A masked gear and two forces with uneven bounds. It refuses an action that is not allowed."""

    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, high=5.0):
        force = spaces.Box(np.float32([-1, 2]), np.float32([0.5, high]))
        self.action_space = spaces.Dict(force=force, gear=spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action) and self.mask[action["gear"]], action
        self.steps += 1
        observation, info = self.look()
        return observation, float(action["force"].sum()), False, self.steps == 7, info

    def look(self):
        self.mask = np.arange(3) != self.np_random.integers(3)
        return self.np_random.normal(size=3).astype(np.float32), {"action_mask": self.mask}
