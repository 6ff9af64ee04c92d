"""The built-in tensor tasks, against Gymnasium's own."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.tensor.classic import BUILT_IN
from tests.support.batches import open_batch

ROWS = 16
# Wide enough to reach the rails, the speed limits and the goal.
SPREADS = {
    "CartPole-v1": [2.4, 3, 0.2, 2],
    "Pendulum-v1": [np.pi, 8],
    "Acrobot-v1": [np.pi, np.pi, 4 * np.pi, 9 * np.pi],
}


@pytest.fixture(params=BUILT_IN)
def name(request):
    return request.param


def random_actions(space, rows):
    return torch.from_numpy(np.array([space.sample() for _ in range(rows)]))


def test_the_spec_and_the_time_limit_are_gymnasiums(name):
    ours, theirs = (
        make_envs(Config(env_name=name, env_backend=backend, num_workers=0))
        for backend in ("tensor", "gymnasium")
    )
    assert (ours.name, ours.spec) == (theirs.name, theirs.spec)
    assert BUILT_IN[name].time_limit == gymnasium.spec(name).max_episode_steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("wide", [False, True])
def test_every_step_is_gymnasiums_from_the_same_state(name, wide, device):
    ours, theirs = BUILT_IN[name](ROWS, device), gymnasium.make(name).unwrapped
    ours.reset(seed=0)
    theirs.action_space.seed(0)
    generator, endings = np.random.default_rng(0), 0
    for _ in range(50):
        if wide:
            starts = generator.uniform(-1, 1, (ROWS, len(SPREADS[name]))) * SPREADS[name]
            ours.state = torch.tensor(starts.T, dtype=torch.float32, device=device)
        states, actions = (
            ours.state.T.double().cpu().numpy(),
            random_actions(theirs.action_space, ROWS),
        )
        seen, reward, terminated, truncated, info = ours.step(actions.to(device))
        expected = []
        for state, action in zip(states, actions.numpy(), strict=True):
            theirs.state, theirs.steps_beyond_terminated = state, None
            expected.append(theirs.step(action)[:3])
        observations, rewards, terminations = map(np.array, zip(*expected, strict=True))
        # At its top speeds, Acrobot's integrator magnifies float32's rounding.
        tolerance = 5e-3 if wide and name == "Acrobot-v1" else 1e-5
        np.testing.assert_allclose(info["final_obs"].cpu(), observations, atol=tolerance)
        assert np.median(np.abs(info["final_obs"].cpu().numpy() - observations)) < 1e-6
        np.testing.assert_allclose(reward.cpu(), rewards, atol=1e-5)
        assert terminated.tolist() == terminations.tolist() and not truncated.any()
        assert seen[~terminated].equal(info["final_obs"][~terminated])
        assert (ours.state[:, terminated].abs() <= 0.1).all()
        endings += terminations.sum()
    assert endings or name == "Pendulum-v1" or not wide


def test_episodes_start_where_gymnasiums_do(name):
    ours, theirs = BUILT_IN[name](2000, "cpu"), gymnasium.make(name).unwrapped
    theirs.reset(seed=0)
    expected = np.array([theirs.reset()[0] for _ in range(2000)])
    found = ours.reset(seed=0)[0].numpy()
    levels, width = [0, 0.2, 0.8, 1], np.ptp(expected, axis=0)
    gaps = np.quantile(found, levels, axis=0) - np.quantile(expected, levels, axis=0)
    assert (np.abs(gaps) < 0.1 * width).all()


def test_the_time_limit_counts_from_each_rows_own_start():
    env = BUILT_IN["CartPole-v1"](2, "cpu", max_episode_steps=3)
    env.reset(seed=0)
    env.state[0, 1] = 3  # off the rail
    flags = [torch.stack(env.step(torch.ones(2, dtype=int))[2:4]).tolist() for _ in range(4)]
    assert [terminated for terminated, _ in flags] == [[False, True]] + [[False, False]] * 3
    assert [cut for _, cut in flags] == [[0, 0], [0, 0], [1, 0], [0, 1]]


def test_a_state_from_another_kind_of_device_is_not_claimed():
    with closing(open_batch("tensor", "CartPole")) as envs:
        envs.reset()
        state = envs.state_dict()
        state["env"]["generator"] = {"cuda": torch.zeros(16, dtype=torch.uint8)}
        assert envs.load_state_dict(state) == "CartPole-v1 was saved on another kind of device"
