"""Whole runs on tensor environments, and the verbs that follow them."""

import json

import pytest

from a2c_ppo_acktr import resume, train
from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.envs.tensor import backend
from a2c_ppo_acktr.transport.device import DevicePacket
from tests.envs.tensor.envs import Unsaved
from tests.support.batches import TENSORS
from tests.support.runs import episodes, progress, read_json, tiny_run

SHORT = {"env_kwargs": {"max_episode_steps": 11}}
CUDA = {"device": "cuda", "cuda_deterministic": True}


def tensor_run(folder, **settings):
    return tiny_run(folder, env_backend="tensor", save_interval=2, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        SHORT | {"env_name": "CartPole-v1", "engine": "compiled"},
        SHORT | {"env_name": "Pendulum-v1", "engine": "torch", "frame_stack": 2},
        SHORT | {"env_name": "Acrobot-v1", "recurrent_policy": True},
        {"env_name": "examples.tensor_env:ReachTheGoal", "algo": "acktr"},
        pytest.param(SHORT | CUDA | {"env_name": "CartPole-v1"}, marks=pytest.mark.cuda),
    ],
)
def test_a_resumed_run_has_the_same_bits(tmp_path, settings):
    expected = tensor_run("run", **settings).weights_sha256
    logged = episodes("run")
    for name in ("checkpoints/update-000000000004.pt", "summary.json"):
        (tmp_path / "run" / name).unlink()
    assert resume("run").weights_sha256 == expected
    assert logged and episodes("run") == logged
    assert read_json("run/run.json")["resumes"][0]["env_steps"] == 128


@pytest.mark.parametrize(
    "settings",
    [
        SHORT | {"env_name": "Pendulum-v1"},
        {"env_name": f"{TENSORS}:Mixed", "critic_keys": "secret", "frame_stack": 2},
    ],
)
def test_the_torch_calls_of_a_gpu_write_what_numpy_does(monkeypatch, settings):
    monkeypatch.setattr(backend, "DevicePacket", lambda *args: DevicePacket(*args[:3], False))
    expected = tensor_run("numpy", **settings).weights_sha256
    monkeypatch.setattr(backend, "DevicePacket", lambda *args: DevicePacket(*args[:3], True))
    assert tensor_run("torch", **settings).weights_sha256 == expected
    assert episodes("torch") and episodes("torch") == episodes("numpy")


def test_without_a_state_a_resume_starts_the_episodes_again_and_says_so(caplog):
    tensor_run("run", env_name=f"{TENSORS}:Mixed", critic_keys="secret", frame_stack=2)
    assert resume("run", num_env_steps=384).env_steps == 384
    assert "has no state_dict()" in caplog.text
    assert "has no state_dict()" in read_json("run/run.json")["resumes"][0]["episodes_restarted"]


class Staged(Unsaved):
    """Like mjlab, it saves no state, and counts its steps for a curriculum."""

    curriculum_attributes, stage = ("stage",), 0

    def step(self, actions):
        self.stage += 1
        return super().step(actions)

    def counters(self):
        return {"stage": self.stage}


def test_a_curriculum_outlasts_episodes_that_start_again():
    tensor_run("run", env_name=f"{__name__}:Staged", warmup_steps=0)
    resume("run", num_env_steps=384)
    assert float(progress("run")[-1]["stage"]) == 384 / 4


def test_evaluating_changes_nothing_and_counters_are_logged():
    evaluated = tensor_run("evaluated", eval_interval=2, **SHORT)
    assert evaluated.weights_sha256 == tensor_run("plain", **SHORT).weights_sha256
    assert 8 <= float(progress("evaluated")[-1]["eval_return"]) <= 11
    tensor_run("counted", env_name=f"{TENSORS}:Faulty")
    assert float(progress("counted")[-1]["steps_taken"]) == 64


def test_cartpole_is_learned_and_the_policy_plays_in_gymnasium(cli):
    sizes = {
        "num_processes": 64,
        "num_steps": 32,
        "num_env_steps": 100 * 64 * 32,
        "engine": "compiled",
    }
    tensor_run("run", **sizes, num_mini_batch=8, ppo_epoch=4, lr=1e-3, lr_schedule="linear")
    for kind in ("tensor", "gymnasium"):
        status, out, _ = cli("eval", "run", "--env-backend", kind, "--json", "--num-workers", 0)
        assert status == 0 and json.loads(out)["mean_return"] >= 400
    assert cli("record", "run", "--episodes", 2, "--out", "demos.pt")[0] == 0
    imitation = {"gail": True, "gail_experts": "demos.pt", "gail_trajectories": 2}
    tensor_run("imitator", **imitation, gail_warmup_epoch=1, gail_batch_size=16)
    assert progress("imitator")[-1]["imitation_reward"]


def test_the_standard_workload_logs_every_episode():
    summary = train(WORKLOADS["W6"].config(1, log_dir="run", save_dir="", warmup_steps=0))
    logged = episodes("run")
    assert summary.env_steps == 4096 * 32 and len(logged) > 2048
    assert all(score == length for score, length in logged)
    assert int(progress("run")[-1]["episodes"]) == len(logged)
