"""The examples that use the open rollout: each changes the result, and resumes exactly."""

import pytest
import torch

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.training.run import train_until
from examples.symmetry import mirror_matrix
from tests.support.runs import tiny_config, tiny_run

CART_POLE = {"env_name": "examples.distil:cart_pole"}
CASES = {  # the method, its keywords, and the task
    "lagrangian:Lagrangian": (
        {"limit": 0.01},
        {"env_name": "examples.lagrangian:Car", "step_info": ["cost"]},
    ),
    "reward_terms:MultiCritic": (
        {"weights": [1, 0.1]},
        {"env_name": "Hopper-v5", "step_info": ["reward_forward", "reward_ctrl"]},
    ),
    "symmetry:Symmetric": (
        {"observation": [1, -2, -3], "action": [-1]},
        {"env_name": "Pendulum-v1"},
    ),
    "distil:Student": (
        {"teacher": "teacher"},
        CART_POLE | {"critic_keys": ["velocities"], "recurrent_policy": True, "recurrent_size": 8},
    ),
}


@pytest.mark.parametrize("method", CASES)
def test_it_counts_and_resumes_to_the_unbroken_hash(method):
    keywords, task = CASES[method]
    if "teacher" in keywords:
        tiny_run("teacher", **CART_POLE, num_env_steps=64, engine="torch")
    task = task | {"num_env_steps": 128, "engine": "torch"}
    settings = task | {"algo": f"examples.{method}", "algo_kwargs": keywords}
    unbroken = tiny_run("whole", **settings).weights_sha256
    assert unbroken != tiny_run("plain", **task).weights_sha256
    train_until(tiny_config(log_dir="run", **settings), 64)
    assert a2c.resume("run").weights_sha256 == unbroken


def test_a_mirror_swaps_and_flips():
    assert (torch.tensor([5.0, 6, 7]) @ mirror_matrix([2, -3, 1])).tolist() == [6, -7, 5]
