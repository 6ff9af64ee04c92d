"""The adapters, on the real libraries. Each test is skipped where its library is not installed."""

from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.envs.tensor.robots import mjlab_env
from a2c_ppo_acktr.runs.checkpoints import load_plain, serialise
from tests.support.batches import open_batch, play, same_play

LIMIT = 5
# The library, settings that end an episode after LIMIT steps, and a term that it logs.
TASKS = {
    "brax/reacher": ("brax", {"episode_length": LIMIT}, "reward_dist"),
    "playground/CartpoleBalance": (
        "mujoco_playground",
        {"episode_length": LIMIT},
        "reward/upright",
    ),
    "mjlab/Mjlab-Cartpole-Balance": (
        "mjlab",
        {"episode_length_s": 0.05 * LIMIT},
        "Episode_Reward/smooth_reward",
    ),
    "maniskill/PushCube-v1": ("mani_skill", {"max_episode_steps": LIMIT}, "elapsed_steps"),
}


def needing(*names):
    def skip(name):
        return pytest.mark.skipif(not find_spec(TASKS[name][0]), reason=f"needs {TASKS[name][0]}")

    return [pytest.param(name, marks=skip(name)) for name in names]


@pytest.fixture(scope="module", params=needing(*TASKS))
def envs(request):
    _, kwargs, term = TASKS[request.param]
    private = ("critic",) if request.param.startswith("mjlab") else ()
    settings = {"log_info": (term,), "critic_keys": private}
    with closing(open_batch("tensor", request.param, 2, settings=settings, **kwargs)) as envs:
        yield envs


def test_a_time_out_keeps_its_final_observation_and_its_terms(envs):
    trace = play(envs, 2 * LIMIT)
    assert trace.truncated.all(1).nonzero()[0].tolist() == [LIMIT, 2 * LIMIT]
    assert not trace.terminated.any() and trace.reward[1:].all()
    seen, final = trace.obs["vector"], trace.final_obs["vector"][LIMIT]
    assert final.any() and not np.array_equal(final, seen[LIMIT - 1])
    starts = [*seen[0], *seen[LIMIT], *seen[2 * LIMIT], *final]
    assert len({each.tobytes() for each in starts}) == 8
    assert envs.packets[0].infos[:, -1].isfinite().all()


def test_a_seed_repeats_and_a_restore_is_exact_or_not_claimed(envs, tmp_path):
    before = play(envs, LIMIT + 2)
    (tmp_path / "saved.pt").write_bytes(serialise(envs.state_dict()))
    unbroken = play(envs, LIMIT, start=before.records[-1])
    assert same_play(play(envs, LIMIT + 2), before)
    envs.reset()
    if reason := envs.load_state_dict(load_plain(tmp_path / "saved.pt")):
        assert "has no state_dict()" in reason and "Jax" not in type(envs.env).__name__
    else:
        assert same_play(play(envs, LIMIT, start=before.records[-1]), unbroken)


@pytest.mark.parametrize("name", needing(*TASKS))
def test_a_mistyped_task_gets_the_nearest(name):
    with pytest.raises(UsageError, match=f"Did you mean .*{name.partition('/')[2]}"):
        open_batch("tensor", name[:-1])


def test_an_mjlab_that_resets_other_rows_too_is_refused(monkeypatch):
    monkeypatch.setattr(mjlab_env, "version", lambda name: "1.5.2")
    with pytest.raises(UsageError, match="mjlab>=1.6"):
        mjlab_env.Mjlab("Mjlab-Cartpole-Balance", 2, "cpu")


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr("a2c_ppo_acktr.envs.tensor.robots.lookup.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install mani-skill"):
        open_batch("tensor", "maniskill/PickCube-v1")
