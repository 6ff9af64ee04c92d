"""Data-parallel training, on two gloo ranks under the real torchrun."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from a2c_ppo_acktr import UsageError, resume
from a2c_ppo_acktr.config.schema import for_one_of
from a2c_ppo_acktr.core.types import MAIN_GROUP
from tests.support.runs import (
    ENVS,
    ROOT,
    episodes,
    read_json,
    tiny_config,
    tiny_flags,
    tiny_run,
    tiny_trainer,
    wait_until,
)
from tests.training.on_two_ranks import CASES, COLUMNS, learn_from


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    return subprocess.Popen(
        [*launcher, *local, "-m", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(job):
    out, err = job.communicate(timeout=300)
    assert job.returncode == 0, err
    return out


def test_ranks_hold_the_same_weights_and_match_one_process_on_the_same_data():
    alone = {}
    for case, settings in CASES.items():
        with tiny_trainer(**settings) as trainer:
            trainer.collector.reset()
            trainer.collector.collect(16)
            learner = trainer.learners[MAIN_GROUP]
            learner.player.storage.live[3:9, 0] = False  # so that the ranks' rows are unequal
            rollout = {name: getattr(learner.player.storage, name).clone() for name in COLUMNS}
            torch.save(rollout, f"{case}.pt")
            alone[case] = learn_from(learner, rollout, slice(None))
    demos = {"states": torch.randn(1, 9, 3), "actions": torch.zeros(1, 9, 1)}
    torch.save(demos | {"rewards": torch.zeros(1, 9), "lengths": torch.tensor([9])}, "demos.pt")
    tiny_run("taken", engine="torch")
    finish(torchrun("tests.training.on_two_ranks"))
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    for case in first:
        torch.testing.assert_close(first[case][1], second[case][1], rtol=0, atol=0)
        if case in alone:
            torch.testing.assert_close(first[case][1], alone[case][1], rtol=0, atol=1e-5)
            assert first[case][0] == pytest.approx(alone[case][0], rel=1e-4, abs=1e-5)
        else:  # each stepped environments of its own, and counted the other's too
            assert first[case][0] == second[case][0] == [64, 128, 192, 256]
            assert not first[case][2].equal(second[case][2])


def test_a_dead_rank_ends_the_job_and_a_resume_gives_the_same_bits(tmp_path):
    def train(folder):
        flags = tiny_flags(log_dir=folder, num_env_steps=1920, save_interval=5, resume=True)
        return torchrun(
            "a2c_ppo_acktr", "train", *flags, "--eval-interval", "15", "--eval-episodes", "2"
        )

    assert finish(train("whole")).count("Weights:") == 1
    job = train("cut")
    wait_until(lambda: any(tmp_path.glob("cut/checkpoints/update-*.pt")) or job.poll() is not None)
    members = psutil.Process(job.pid).children()
    next(each for each in members if each.environ().get("RANK") == "1").send_signal(signal.SIGKILL)
    job.communicate(timeout=120)
    assert job.returncode != 0 and not any(each.is_running() for each in members)
    with pytest.raises(UsageError, match="has 2 rank.*under torchrun"):
        resume("cut")
    finish(train("cut"))
    hashes = [read_json(f"{name}/summary.json")["weights_sha256"] for name in ("whole", "cut")]
    assert hashes[0] == hashes[1] and episodes("whole") == episodes("cut")
    manifest = read_json("cut/run.json")
    assert manifest["ranks"] == 2 and 0 < manifest["resumes"][0]["env_steps"] < 1920


def test_environments_must_divide_among_the_ranks():
    with pytest.raises(UsageError, match="--num-processes 4 .* multiple of 3"):
        for_one_of(tiny_config(), 3)
    with pytest.raises(UsageError, match="its share: --num-mini-batch 40"):
        for_one_of(tiny_config(num_mini_batch=40), 2)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_trains_and_a_failed_environment_ends_the_job():
    finish(torchrun("a2c_ppo_acktr", "train", *tiny_flags(device="cuda", log_dir="run")))
    assert read_json("run/summary.json")["env_steps"] == 256
    faulty = {"env_name": f"{ENVS}:Faulty", "env_kwargs": {"fault": "raise", "after": 40}}
    job = torchrun("a2c_ppo_acktr", "train", *tiny_flags(device="cuda", log_dir="bad", **faulty))
    assert "raised an exception" in job.communicate(timeout=120)[1] and job.returncode


def test_a_loop_and_plug_ins_run_on_ranks_and_resume_to_the_unbroken_hash():
    finish(torchrun("tests.training.own_loop_on_two_ranks"))
    (whole, (same, gravities)), (half, _), (resumed, _) = read_json("rank0.json")
    assert resumed == whole != half and same == 1
    assert gravities == [gravities[0]] * 4 and gravities[0] > 9.8
    assert read_json("rank1.json") == [[whole, []], [half, []], [whole, []]]
