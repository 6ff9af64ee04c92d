"""Whole runs on the native backends: train, evaluate and resume."""

import pytest

from a2c_ppo_acktr.training.evaluation import saved_evaluator
from a2c_ppo_acktr.training.run import resume
from tests.support.runs import episodes, read_json, tiny_run


def evaluate(run, count):
    with saved_evaluator(run, False, {"eval_episodes": count}) as evaluator:
        return evaluator.run()


@pytest.mark.parametrize("backend", ["vector", "envpool"])
def test_cartpole_logs_and_scores_no_filler(backend):
    summary = tiny_run("run", env_backend=backend, num_lanes=2)
    assert summary.status == "finished" and summary.env_steps >= 256
    logged = episodes("run")
    assert logged and all(score == length for score, length in logged)
    assert sum(length for _, length in logged) <= summary.env_steps
    scored = evaluate("run", 3)
    assert len(scored) == 3 and all(each.score == each.length >= 8 for each in scored)


@pytest.mark.parametrize(
    ("backend", "limit"),
    [("ale", {"max_num_frames_per_episode": 240}), ("envpool", {"max_episode_steps": 60})],
)
def test_atari_logs_whole_games_and_restarts_them_on_resume(backend, limit, caplog):
    task = {"env_backend": backend, "env_name": "BreakoutNoFrameskip-v4", "env_kwargs": limit}
    tiny_run("run", num_processes=1, num_env_steps=64, ppo_epoch=1, num_threads=1, **task)
    assert [length for _, length in episodes("run")] == [60]  # a life lasts about 25 steps
    assert [each.length for each in evaluate("run", 1)] == [60]
    assert resume("run", num_env_steps=80).env_steps == 80
    assert "cannot be restored" in caplog.text
    assert not read_json("run/run.json")["resumes"][0]["exact"]


def test_a_vector_run_with_fillers_resumes_exactly():
    unbroken = tiny_run("whole", env_backend="vector", num_env_steps=512)
    tiny_run("parts", env_backend="vector")
    assert resume("parts", num_env_steps=512).weights_sha256 == unbroken.weights_sha256
    assert episodes("parts") == episodes("whole")


def test_a_wrapperless_sync_batch_trains_to_the_pools_weights():
    ours = tiny_run("ours", env_backend="vector", env_kwargs={"vectorization_mode": "sync"})
    assert ours.weights_sha256 == tiny_run("pool").weights_sha256
