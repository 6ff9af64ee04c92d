"""Whole runs on a GPU, with each option, plug-in and backend."""

import pytest

from a2c_ppo_acktr import resume
from tests.support.runs import ENVS, episodes, read_json, tiny_run

pytestmark = pytest.mark.cuda

PENDULUM = {"env_name": "Pendulum-v1"}
PIXELS = {"env_name": f"{ENVS}:pixels"}
CASES = {
    **{
        name: PENDULUM | {"distribution": name}
        for name in ("gaussian", "state-std", "tanh", "beta", "gsde")
    },
    "muon": {"optimiser": "muon", "weight_decay": 0.1, "layer_norm": True, "target_kl": 0.03},
    "spo": {"surrogate": "spo", "lr_schedule": "adaptive", "recompute_advantages": True},
    "lstm": {"recurrent_policy": True, "recurrent_cell": "lstm"},
    "lstm-bf16": {"recurrent_policy": True, "recurrent_cell": "lstm", "precision": "bf16"},
    "impala": PIXELS | {"cnn": "impala"},
    "pixels-bf16": PIXELS | {"precision": "bf16"},
    "acktr": PENDULUM | {"algo": "acktr"},
    "evaluated": {"eval_interval": 1, "eval_episodes": 2},
    "vector": {"env_backend": "vector"},
    "rollback": {"algo": "examples.surrogate:Rollback"},
    "ppg": {"algo": "examples.ppg:Phasic", "algo_kwargs": {"interval": 2}},
    "rnd": {"reward_transform": "examples.rnd:RND"},
    "own-tensor": {"env_name": "examples.tensor_env:ReachTheGoal", "env_backend": "tensor"},
    "mujoco": {"env_name": "Hopper-v5", "env_backend": "mujoco-batch"},
    "ale_py": {"env_name": "PongNoFrameskip-v4"},
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_graphed_resumes_exactly_and_plays_on_the_cpu(tmp_path, case, caplog, cli):
    if case in ("mujoco", "ale_py"):
        pytest.importorskip(case)
    settings = {"device": "cuda", "cuda_deterministic": True, "save_interval": 2}
    expected = tiny_run("run", **settings | CASES[case]).weights_sha256
    logged = episodes("run")
    max((tmp_path / "run/checkpoints").glob("update-*")).unlink()
    (tmp_path / "run/summary.json").unlink()
    assert resume("run").weights_sha256 == expected
    assert episodes("run") == logged
    assert read_json("run/run.json")["resumes"][0]["env_steps"] < 256
    assert "Not using a CUDA graph" not in caplog.text
    assert cli("eval", "run", "--episodes", 1)[0] == 0
