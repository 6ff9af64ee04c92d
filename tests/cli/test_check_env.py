import json
import random

import gymnasium
import numpy as np
import pytest

from tests.support.envs import Faulty
from tests.support.runs import ENVS, ROOT, run_python


class Sloppy(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return 5.0 + np.array([random.SystemRandom().random()]), 0.0, False, False, {}


class Secretive(Faulty):
    """Keeps a count where neither its attributes nor a replay can find it."""

    def __init__(self):
        super().__init__()
        self.counter = iter(range(10**9))

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + next(self.counter), *rest


def test_a_sound_environment_passes_and_is_timed():
    result = run_python(ROOT / "envs.py", "--env-name", "examples.custom_env:ReachTheGoal")
    assert result.returncode == 0
    assert "steps/s" in result.stdout and "No problems found" in result.stdout


def test_every_warning_is_given(cli):
    status, out, _ = cli("check-env", "--env-name", f"{__name__}:Sloppy", "--steps", "50")
    assert status == 0
    for phrase in (
        "is float64",
        "outside the bounds",
        "same seed",
        "No episode",
    ):
        assert phrase in out


def test_state_that_cannot_be_restored_is_reported(cli):
    assert "Secretive.counter" in cli("check-env", "--env-name", f"{__name__}:Secretive")[1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "gearbox"),
        ("nan-obs", "vector[1] is nan"),
        ("shape", "(1,), but its space has shape (3,)"),
    ],
)
def test_what_would_stop_training_is_an_error(cli, fault, message):
    arguments = json.dumps({"fault": fault})
    status, out, _ = cli("check-env", "--env-name", f"{ENVS}:Faulty", "--env-kwargs", arguments)
    assert status == 1 and message in out


@pytest.mark.parametrize(
    ("backend", "library", "name", "message"),
    [
        ("vector", "gymnasium", "CartPole-v1", "No problems found"),
        ("envpool", "envpool", "CartPole-v1", "cannot save its environments"),
        ("ale", "ale_py", "PongNoFrameskip-v4", "cannot save its environments"),
        ("mujoco-batch", "mujoco", "Hopper-v5", "No problems found"),
        ("motrix", "motrixsim", "Hopper-v5", "in a batch of 2"),
        ("pettingzoo", "mpe2", "mpe2.simple_spread_v4:parallel_env", "No problems found"),
        ("magent", "magent2", "pursuit", "group         predator"),
    ],
)
def test_every_backend_is_stepped(cli, backend, library, name, message):
    pytest.importorskip(library)
    flags = ["--env-backend", backend, "--env-name", name, "--num-processes", 2, "--steps", 60]
    status, out, _ = cli("check-env", *flags)
    assert status == 0 and message in out and "steps/s" in out
    assert "cannot be repeated" not in out
