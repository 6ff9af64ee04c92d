"""The IMPALA network learns from pictures, and state-std keeps exploring."""

import gymnasium
import numpy as np
import pytest
import torch

from a2c_ppo_acktr import load_policy
from a2c_ppo_acktr.migrations.v1_settings import convert_config
from tests.support.runs import tiny_run, tiny_trainer

PICTURES = np.zeros((2, 8, 8, 3), np.uint8)
PICTURES[0, :4], PICTURES[1, 4:] = 255, 255


class WhichHalf(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half = self.np_random.integers(2)
        return PICTURES[self.half], {}

    def step(self, action):
        return PICTURES[self.half], float(action == self.half), True, False, {}


def test_impala_learns_which_half_is_lit():
    settings = {"cnn": "impala", "num_env_steps": 512, "lr": 1e-3, "warmup_steps": 0}
    summary = tiny_run("run", env_name=f"{__name__}:WhichHalf", **settings)
    assert summary.mean_return > 0.7 and load_policy("run").act(PICTURES).tolist() == [0, 1]


@pytest.mark.parametrize(("stored", "offset"), [({}, 0.1), ({"distribution": "state-std"}, 1)])
def test_state_std_scales_its_offsets_except_in_runs_of_format_1(stored, offset):
    convert_config({"config": stored})
    settings = {"distribution": "state-std", "state_std_gain": stored["state_std_gain"]}
    with tiny_trainer(env_name="Pendulum-v1", **settings) as trainer:
        spread = trainer.policies["agent"].continuous(torch.ones(1, 2), None).log_std
    assert spread.item() == pytest.approx(offset)
