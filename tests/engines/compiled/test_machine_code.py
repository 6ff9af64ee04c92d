"""The one test that runs the C++ compiler: a user's loss on an LSTM, from an empty cache."""

import shutil
import signal
from pathlib import Path

import pytest

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.engines.compiled import cache
from tests.support.engines import assert_engines_agree
from tests.support.runs import ENVS, read_json, start_command, tiny_flags, tiny_run

OWN = """
import os, signal, torch, a2c_ppo_acktr as a2c

class Own(a2c.PPO):
    def __init__(self, *args, weight=1e-3):
        super().__init__(*args)
        self.weight = weight

    def loss(self, batch):
        loss, metrics = super().loss(batch._replace(returns=batch.returns + torch.randn(1)))
        decay = sum(p.square().sum() for p in self.policy.parameters())
        return loss + (self.weight * decay).sqrt(), metrics | {"decay": decay}

    def update(self, progress):
        if progress > 0.5 and os.path.exists("doomed"):
            os.remove("doomed")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().update(progress)
"""
SETTINGS = {
    "algo": "own_compiled_loss:Own",
    "env_name": f"{ENVS}:vectors",
    "env_kwargs": {"masked": True},
    "recurrent_policy": True,
    "recurrent_cell": "lstm",
    "recurrent_size": 8,
    "num_env_steps": 512,
    "save_interval": 2,
    "lr_schedule": "linear",
}


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_agrees_with_torch_and_gives_one_hash_however_it_is_run(monkeypatch):
    monkeypatch.setenv("A2C_PPO_CACHE_DIR", str(Path("cache").resolve()))
    Path("own_compiled_loss.py").write_text(OWN)
    settings = SETTINGS | {"engine": "compiled"}

    def start(folder, workers):
        return start_command("train", *tiny_flags(**settings, num_workers=workers, log_dir=folder))

    cold = [start("cold-0", 0), start("cold-3", 3)]
    for process in cold:
        _, notices = process.communicate()
        assert process.returncode == 0, notices
        assert "Compiling acting, the update step" in notices
    Path("doomed").touch()
    with start("killed", 1) as process:
        assert "Compiling acting" not in process.communicate()[1]
    assert process.returncode == -signal.SIGKILL
    hashes = {read_json(f"cold-{n}/summary.json")["weights_sha256"] for n in (0, 3)}
    assert hashes == {a2c.resume("killed", num_workers=2).weights_sha256}

    assert_engines_agree(**SETTINGS, seed=3, max_grad_norm=0.1, algo_kwargs={"weight": 0.1})
    with pytest.raises(a2c.RunError, match=r"NaN or infinite in update 1: .*grad_norm is nan"):
        tiny_run("nan", **settings, algo_kwargs={"weight": -1.0})
    assert len(list(cache.cache_folder().glob("*/graph.so"))) == 2
