"""``--step-info`` keeps a number of every step's info, an episode's last step included."""

import gymnasium
import numpy as np
import pytest
import torch

import a2c_ppo_acktr as a2c
from tests.support.runs import tiny_run, tiny_trainer


class Costly(gymnasium.Env):
    """A step's cost is its reward, and ``rare`` comes only with the last of three steps."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return np.zeros(1, "f4"), {"cost": -1.0}

    def step(self, action):
        self.clock += 1
        reward, over = self.clock + 0.5 * float(action), self.clock == 3
        info = {"cost": reward, "text": "1"} | ({"rare": True} if over else {})
        return np.full(1, self.clock, "f4"), reward, over and action == 0, over, info


def batch(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Costly] * num_envs, autoreset_mode=mode)


class CostlyTensors:
    single_observation_space = Costly.observation_space
    single_action_space = Costly.action_space

    def __init__(self, num_envs, device):
        self.num_envs, self.clock = num_envs, torch.zeros(num_envs, 1)

    def reset(self, seed=None):
        return self.clock.zero_(), {}

    def step(self, actions):
        last = self.clock + 1
        reward, over = last[:, 0] + 0.5 * actions, last[:, 0] == 3
        self.clock = last % 3
        info = {"cost": reward, "rare": over, "final_obs": last}
        return self.clock, reward, over & (actions == 0), over, info


class Penalised(a2c.RewardTransform):
    def apply(self):
        self.storage.rewards -= 2 * self.storage.infos["cost"]


COSTLY = {"env_name": f"{__name__}:Costly", "normalize_reward": False}
VECTOR = {"env_backend": "vector", "env_name": f"{__name__}:batch"}


def learned_from(**settings):
    with tiny_trainer(**COSTLY | settings, engine="torch") as trainer:
        trainer.start()
        trainer.learn(trainer.collect())
        return trainer.learners["agent"].player.storage


@pytest.mark.parametrize(
    "settings",
    [
        {"num_lanes": 2},
        VECTOR | {"env_kwargs": {"mode": "SameStep"}},
        VECTOR | {"env_kwargs": {"mode": "NextStep"}},
        {"env_backend": "tensor", "env_name": f"{__name__}:CostlyTensors"},
    ],
    ids=["gymnasium", "same step", "next step", "tensor"],
)
def test_every_step_has_its_own_info(settings):
    storage = learned_from(step_info=["cost", "rare"], **settings)
    assert storage.rewards.max() == 3.5 and storage.infos["cost"].equal(storage.rewards)
    assert storage.infos["rare"].equal((storage.rewards >= 3).float())


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"step_info": ["cots"]}, "no step so far has had 'cots'"),
        ({"step_info": ["text"]}, r"info\['text'\] is not always one finite number"),
        ({"reward_transform": [Penalised]}, "has no 'cost'. Add --step-info cost"),
    ],
)
def test_a_key_that_gives_no_numbers_is_named(settings, text):
    with pytest.raises(a2c.RunError, match=text):
        learned_from(**settings)


def test_a_run_that_learns_from_infos_resumes_to_the_unbroken_hash():
    settings = COSTLY | {"step_info": ["cost"], "reward_transform": [Penalised], "engine": "torch"}
    whole = tiny_run("whole", **settings)
    tiny_run("part", num_env_steps=64, **settings)
    assert a2c.resume("part", num_env_steps=256).weights_sha256 == whole.weights_sha256
