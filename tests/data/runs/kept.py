"""The user's code behind the stored runs. They hold its fingerprint, so it must never change."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import a2c_ppo_acktr as a2c


class Slider(gymnasium.Env):
    """Pushes a point to zero, with forces whose bounds are neither equal nor centred."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(np.float32([0, -3]), np.float32([10, 0.5]))

    def __init__(self, length=7):
        self.length, self.drift = length, 0.0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2), 0
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place = self.place + 0.1 * action - self.drift
        self.time += 1
        reward = -float(np.abs(self.place).sum())
        return self.place.astype(np.float32), reward, False, self.time == self.length, {}


class Doors(gymnasium.Env):
    """Pays for choosing the open door. Its observation is a Dict with flags in it."""

    observation_space = spaces.Dict(
        open=spaces.MultiBinary(3),
        lit=spaces.Box(0, 1, (2,), np.bool_),
        room=spaces.Discrete(4),
        noise=spaces.Box(-np.inf, np.inf, (2,)),
    )
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = float(self.open[action]), self.time + 1
        return self.look(), reward, self.time == 5, False, {"is_success": reward > 0}

    def look(self):
        self.open = self.np_random.integers(2, size=3).astype(np.int8)
        return {
            "open": self.open,
            "lit": self.np_random.random(2) < 0.2,
            "room": self.time % 4,
            "noise": self.np_random.normal(size=2).astype(np.float32),
        }


class Match(ParallelEnv):
    """A cat earns a point for choosing what the mouse chose, and the mouse loses it."""

    metadata = {"name": "match"}
    possible_agents = ["cat_0", "mouse_0"]

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.generator, self.time = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        return self.each(self.look), self.each(dict)

    def step(self, actions):
        self.time += 1
        point, is_over = float(actions["cat_0"] == actions["mouse_0"]), self.time == 5
        self.agents = [] if is_over else self.agents
        rewards = {"cat_0": point, "mouse_0": -point}
        ends = self.each(lambda: is_over)
        return self.each(self.look), rewards, ends, self.each(bool), self.each(dict)

    def look(self):
        return self.generator.normal(size=2).astype(np.float32)

    def each(self, make):
        return {agent: make() for agent in self.possible_agents}


class Headed(a2c.PPO):
    """Keeps a module, an array, a counter and a generator, and all of them change its loss."""

    def __init__(self, *args, weight=0.1):
        super().__init__(*args)
        self.head, self.weight = torch.nn.Linear(1, 1), weight
        self.count, self.total, self.dice = 0, np.zeros(2), np.random.default_rng(0)

    def update(self, progress):
        self.count += 1
        self.total += self.dice.random(2)
        self.value_loss_coef = float(self.total.sum()) / self.count
        return super().update(progress)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        error = (self.head(self.policy.value(batch.inputs)[:, None]) - 1).square().mean()
        return loss + self.weight * error, metrics | {"head_error": error}


class Bonus(a2c.RewardTransform):
    def __init__(self, *args):
        super().__init__(*args)
        self.calls = 0

    def apply(self):
        self.calls += 1
        noise = torch.rand(self.storage.rewards.shape, generator=self.generator)
        self.storage.rewards += self.calls * noise
        return {"calls": self.calls}


class Windier:
    def __init__(self):
        self.drift = 0.0

    def on_update(self, run, update):
        self.drift += 0.05
        run.envs.set_attr("drift", self.drift)
        run.log({"drift": self.drift})

    def state_dict(self):
        return {"drift": self.drift}

    def load_state_dict(self, state):
        self.drift = state["drift"]
