"""Vector environments for the tests. Workers import this file, so it must not import torch."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from tests.support import envs

for _name, _maker in [("Counting", envs.Counting), ("Faulty", envs.Faulty)]:
    gymnasium.register(f"Batched{_name}-v0", _maker)


class Opaque(VectorWrapper):
    """Changes nothing, but hides that a next-step batch could be reset row by row."""


def batch(num_envs, of="Counting", mode="NextStep", hidden=False, forked=False, **kwargs):
    """``of`` names an environment here or in ``envs``."""
    maker = globals().get(of) or getattr(envs, of)
    makers = [lambda: maker(**kwargs)] * num_envs
    if forked:
        env = AsyncVectorEnv(makers, autoreset_mode=mode, context="fork")
    else:
        env = SyncVectorEnv(makers, autoreset_mode=mode)
    return Opaque(env) if hidden else env


def third_is_faulty(num_envs, fault, mode="NextStep", forked=False):
    makers = [lambda i=i: envs.Faulty(fault if i == 2 else None, after=3) for i in range(num_envs)]
    if forked:
        return AsyncVectorEnv(makers, autoreset_mode=mode, context="fork")
    return SyncVectorEnv(makers, autoreset_mode=mode)


def always_four(num_envs):
    return batch(4)


def single(num_envs):
    return envs.Counting()


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class PlusOne(gymnasium.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards + 1


class MaskMethod(envs.Counting):
    """Forbids the action ``steps % 3``, and everything once the episode is over."""

    def action_masks(self):
        return (np.arange(3) != self.steps % 3) & (
            self.steps < self.length(self.identity, self.episode)
        )


class MaskInfo(envs.Counting):
    """The same masks, nested like a Dict action space."""

    action_space = spaces.Dict(gear=spaces.Discrete(3))

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info()

    def step(self, action):
        return *super().step(action["gear"])[:4], self.info()

    def info(self):
        return {"action_mask": {"gear": MaskMethod.action_masks(self)}}


class Arrays(VectorEnv):
    """Same-step, with dense final observations. Every third step ends every row, in both ways
    for row 0 and by time for the others. At its second step, the last row commits ``fault``."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Dict(clock=spaces.Box(0, 9, (1,)), die=spaces.Discrete(6))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, fault=None):
        self.num_envs, self.fault = num_envs, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {"action_mask": np.ones((self.num_envs, 2), bool)}

    def step(self, actions):
        self.steps += 1
        observations, rewards = self.observe(), np.ones(self.num_envs)
        truncated = np.full(self.num_envs, self.steps == 3)
        terminated = truncated & (np.arange(self.num_envs) == 0)
        info = {"action_mask": np.ones((self.num_envs, 2), bool)}
        match self.fault if self.steps == 2 else None:
            case "raise":
                raise ZeroDivisionError("the gearbox jammed")
            case "empty-mask":
                info["action_mask"][-1] = False
            case "lost-mask":
                del info["action_mask"]
            case "outside":
                observations["die"][-1] = 6
            case "shape":
                observations["clock"] = np.zeros((self.num_envs, 2))
            case "short-batch":
                observations["clock"] = observations["clock"][1:]
            case "reward-shape":
                rewards = rewards[:, None]
        if self.steps == 3:
            if self.fault != "no-final":
                info["final_obs"] = observations
            observations, _ = self.reset()
        return observations, rewards, terminated, truncated, info

    def observe(self):
        clock = np.full((self.num_envs, 1), self.steps, np.float32)
        return {"clock": clock, "die": self.np_random.integers(6, size=self.num_envs)}
