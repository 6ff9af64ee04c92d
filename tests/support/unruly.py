"""Environments as researchers write them. Workers import this file, so it must not import torch."""

import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from random import gauss

import gymnasium
import numpy as np
from gymnasium import spaces

UNRULY = __name__
LAYOUTS = {}
EPISODES = []


class Walk(gymnasium.Env):
    """Observes its noise, and is paid its stride for each step to the right."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, stride=1.0):
        self.stride = stride

    def noise(self):
        return self.np_random.normal()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([self.noise()]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.noise()]), self.stride * int(action), self.steps == 7, False, {}


class Dial(Walk):
    """Its position is in an iterator, which only a replay with the right strides brings back."""

    def reset(self, **options):
        self.position = iter(range(10**6))
        return super().reset(**options)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, [next(self.position) for _ in range(int(self.stride))][-1], *rest

    def lengthen(self, by=1):
        self.stride += by
        return self.stride

    def jam(self):
        raise ZeroDivisionError("the dial is stuck")

    def process(self):
        return os.getpid()


def wrapped_dial():
    return gymnasium.wrappers.TimeLimit(Dial(), 100)


class Numbered(Walk):
    def __init__(self, rank=0):
        super().__init__()
        self.rank, self.claim = rank, Path(f"claim-{rank}")
        self.claim.touch(exist_ok=False)

    def close(self):
        self.claim.unlink()


class Client(Walk):
    def __init__(self):
        super().__init__()
        self.ends = socket.socketpair()
        self.server = subprocess.Popen(
            [sys.executable, "-Sc", "import os; os.read(0, 1)"], stdin=subprocess.PIPE
        )
        self.log_fd = os.open(os.devnull, os.O_WRONLY)

    def reset(self, **options):
        before, self.log_fd = self.log_fd, os.open(os.devnull, os.O_WRONLY)
        os.close(before)
        return super().reset(**options)

    def close(self):
        os.close(self.log_fd)
        self.server.communicate()
        for end in self.ends:
            end.close()


class Configured(Walk):
    def __init__(self):
        self.settings = {"stride": float(os.environ.get("STRIDE", "1")), "games": 0}

    def reset(self, **options):
        self.settings["games"] += 1
        self.stride = self.settings["stride"]
        return super().reset(**options)


class UsesGlobals(Walk):
    def __init__(self):
        super().__init__(stride=random.uniform(1, 2))

    def noise(self):
        return np.random.randn() + gauss(0, 1)


class ReseedsGlobals(Walk):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset()

    def noise(self):
        return random.random()


class DropsTheSeed(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class ForgetsTheSeed(Walk):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return super().reset()


class ComputesWithTorch(Walk):
    def noise(self):
        import torch

        return float(torch.randn(70_000).sum()) + torch.get_num_threads()


class CountsCopies(Walk):
    made = 0

    def __init__(self):
        CountsCopies.made += 1
        super().__init__(stride=CountsCopies.made)


class ListsEpisodes(Walk):
    def step(self, action):
        if self.steps == 6:
            EPISODES.append(action)
        return super().step(action)


class LoadsOnce(Walk):
    def __init__(self):
        self.layout = LAYOUTS.setdefault("maze", np.arange(9.0))
        super().__init__()


class ReadsTheClock(Walk):
    def noise(self):
        return time.perf_counter_ns() % 9973


class OldReset(Walk):
    def reset(self):
        return super().reset()


class NoOptions(Walk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class Window(Walk):
    def __init__(self, prices, table):
        super().__init__()
        self.prices, self.closes = prices, table["close"].to_numpy()

    def noise(self):
        start = self.np_random.integers(500)
        self.window, self.latest = self.prices[start : start + 4], self.closes[start:]
        return self.window.sum() + self.latest[0]


gymnasium.register("OldReset-v0", OldReset, max_episode_steps=50)
gymnasium.register("NoOptions-v0", f"{__name__}:NoOptions", max_episode_steps=50)
