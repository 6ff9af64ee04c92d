"""Small tasks as people write them. Each round shows a bit, and pays for answering it."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

TASKS = __name__
ROUNDS = 8


class Echo(gymnasium.Env):
    """A policy that reads the bit scores ``ROUNDS``, and one that guesses half of that."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.deal(), {}

    def step(self, action):
        reward = self.reward(action)
        self.round += 1
        return self.deal(), reward, self.round == ROUNDS, False, {}

    def deal(self):
        self.bit = int(self.np_random.integers(2))
        return self.observation()

    def observation(self):
        return np.float32([self.bit])

    def reward(self, action):
        return float(action == self.bit)


class Dial(Echo):
    """Turn the dial to a quarter or three quarters. Each unit is a scale and a shift."""

    def __init__(self, action=(1, 0), observation=(1, 0), reward=(1, 0)):
        self.units = action, observation, reward
        radius, centre = action
        self.action_space = spaces.Box(centre - radius, centre + radius, (1,), np.float64)

    def step(self, action):
        (radius, centre), _, (scale, shift) = self.units
        score = 1 - abs((action[0] - centre) / radius - (self.bit - 0.5))
        observation, _, is_over, _, _ = super().step(0)
        return observation, scale * score + shift, is_over, False, {"score": score}

    def observation(self):
        scale, shift = self.units[1]
        return np.float32([scale * self.bit + shift])


class Doors(Echo):
    """Only the two doors of one floor are open, and the observation says which."""

    action_space = spaces.Discrete(6)

    def __init__(self, width=6):
        self.observation_space = spaces.Dict(
            action_mask=spaces.MultiBinary(width), bit=Echo.observation_space
        )

    def observation(self):
        self.open = np.int8(np.arange(6) // 2 == self.np_random.integers(3))
        return {"action_mask": self.open, "bit": super().observation()}

    def reward(self, action):
        assert self.open[action], "that door is shut"
        return super().reward(action % 2)


class Inbox(Echo):
    """The oldest letter holds the bit."""

    observation_space = spaces.Sequence(spaces.Dict(bit=spaces.Discrete(2, start=3)))

    def observation(self):
        later = self.np_random.integers(2, size=self.np_random.integers(4))
        return tuple({"bit": 3 + bit} for bit in (self.bit, *later))


class Words(Echo):
    """The parity of the one word that counts is the bit."""

    observation_space = spaces.Dict(
        words=spaces.Box(0, 9, (3,), np.int64), counts=spaces.MultiBinary(3)
    )

    def observation(self):
        words, place = self.np_random.integers(10, size=3), self.np_random.integers(3)
        words[place] += self.bit - words[place] % 2
        return {"words": words, "counts": np.int8(np.arange(3) == place)}


class WordEncoder(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.vectors = torch.nn.Embedding(10, 8)

    def forward(self, inputs):
        return (inputs.raw["counts"].unsqueeze(2) * self.vectors(inputs.raw["words"])).sum(1)
