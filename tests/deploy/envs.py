"""Environments that draw, and spaces that are awkward to export."""

import signal

import gymnasium
import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.envs.base import LIFE_LOST
from tests.support.envs import Spaces

RED, BLUE = (200, 30, 60), (20, 90, 220)


class Painter(gymnasium.Env):
    """A game of 3 lives of 2 steps, each paying 5. Its pictures are red, and blue at the end."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode=None, quirk=None):
        self.render_mode, self.quirk, self.steps = render_mode, quirk, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None or self.steps == 6:
            self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 4 and self.quirk == "raise":
            raise ZeroDivisionError("the brush broke")
        if self.steps == 4 and self.quirk in ("SIGINT", "SIGTERM"):
            signal.raise_signal(getattr(signal, self.quirk))
        if self.steps == 4 and self.quirk == "close":
            import pygame

            print("On screen:", tuple(pygame.display.get_surface().get_at((5, 5)))[:3])
            pygame.event.post(pygame.event.Event(pygame.QUIT))
        ended = self.steps % 2 == 0 and self.quirk != "endless"
        return np.ones(1, np.float32), 5.0, ended, False, {LIFE_LOST: self.steps < 6}

    def render(self):
        if self.quirk == "blank":
            return None
        size = (33 + self.steps, 47) if self.quirk == "growing" else (33, 47)
        picture = np.full((*size, 3), BLUE if self.steps == 6 else RED, np.uint8)
        return picture / 255 if self.quirk == "floats" else picture


class Picky(Painter):
    """Allows one action at each step, and says which by a method."""

    def action_masks(self):
        return np.arange(3) == self.steps % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Paying(Painter):
    """Pays the action."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


class Pushing(Paying):
    def __init__(self, render_mode=None, high=1.0):
        super().__init__(render_mode)
        self.action_space = spaces.Box(0, high, ())


def unseen():
    return Painter()


def forces():
    return Spaces(spaces.Box(-9, 9, (5,), np.float64), spaces.Box(-0.4, 0.6, (3,)))


def switches():
    return Spaces(spaces.Box(-3, 3, (5,)), spaces.MultiBinary(3))


def screens(high=255):
    return Spaces(spaces.Box(0, high, (36, 44, 1), np.uint8), spaces.Discrete(4))


def steering():
    return Spaces(spaces.Box(0, 1, (9, 11, 2)), spaces.Box(-50, 50, (2,)))


def cameras():
    """Two of the keys would make the same identifier."""
    observations = {
        "a b": spaces.Box(0, 255, (2, 36, 40), np.uint8),
        "a-b": spaces.Box(0, 1, (6, 7, 2), np.bool_),
        "grey": spaces.Box(0, 255, (6, 8), np.uint8),
        "mission": spaces.Text(5),
        "turn": spaces.Discrete(4, start=-2),
    }
    actions = spaces.Tuple([spaces.Box(-0.2, 0.2, (2,), np.float64), spaces.Discrete(3, start=7)])
    return Spaces(spaces.Dict(observations), actions)
