import json
import shutil
from pathlib import Path

import pytest
import torch

from a2c_ppo_acktr import resume
from a2c_ppo_acktr.training.run import train_until
from tests.support.runs import read_json, tiny_config, tiny_run

# With a schedule, the budget matters at every step.
DECAY = {"lr_schedule": "linear", "save_interval": 1, "engine": "torch"}


def files():
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path().rglob("*") if p.is_file()}


def edit(change):
    manifest = read_json("run/run.json")
    change(manifest)
    Path("run/run.json").write_text(json.dumps(manifest))


def reproduced(cli, *flags):
    status, out, err = cli("reproduce", "run", "--json", *flags)
    assert status in (0, 1) and out, err
    assert json.loads(out)["match"] == (status == 0)
    return json.loads(out)


def test_a_run_matches_and_nothing_is_touched(cli):
    summary = tiny_run("run", save_dir="models", eval_interval=2, eval_episodes=1, **DECAY)
    before = files()
    status, out, _ = cli("reproduce", "run")
    assert status == 0 and "match after 256 steps" in out and summary.weights_sha256 in out
    assert "are the same" in out and files() == before


def test_a_mismatch_lists_what_differs(cli):
    tiny_run("run", **DECAY)

    def change(manifest):
        manifest["config"]["seed"] = 2
        manifest["versions"]["torch"] = "1.0"
        manifest["hardware"]["cpu"] = "Z80"
        manifest["hardware"]["cpu_instructions"] = "MMX"

    edit(change)
    result = reproduced(cli, "--out", "again")
    assert not result["match"]
    assert result["reproduced_sha256"] == read_json("again/summary.json")["weights_sha256"]
    assert {k: then for k, (then, _) in result["differences"].items()} == {
        "torch": "1.0",
        "cpu": "Z80",
        "cpu_instructions": "MMX",
    }
    assert result["differences"]["cpu_instructions"][1] == torch.backends.cpu.get_cpu_capability()


@pytest.mark.parametrize("killed", [False, True])
def test_a_cut_run_is_compared_where_it_stopped(cli, killed):
    train_until(tiny_config(log_dir="run", **DECAY), 128)
    if killed:
        Path("run/summary.json").unlink()
    result = reproduced(cli)
    assert result["match"] and result["env_steps"] == 128


def test_extensions_and_a_change_of_rounding_are_replayed(cli):
    train_until(tiny_config(log_dir="run", **DECAY), 64)
    resume("run")
    resume("run", num_env_steps=384)
    resume("run", num_env_steps=512, num_lanes=2)
    result = reproduced(cli)
    assert result["match"] and result["env_steps"] == 512
    assert result["original_sha256"] != tiny_run("plain", num_env_steps=512, **DECAY).weights_sha256


def test_a_resume_whose_work_was_lost_is_not_replayed(cli):
    tiny_run("run", **DECAY)
    shutil.copytree("run/checkpoints", "kept")
    for total in (384, 448):  # each is killed before its first checkpoint
        resume("run", num_env_steps=total)
        Path("run/summary.json").unlink()
        shutil.rmtree("run/checkpoints")
        shutil.copytree("kept", "run/checkpoints")
    assert reproduced(cli)["match"]
    resume("run", num_env_steps=320)
    assert reproduced(cli)["match"]


def test_it_says_when_a_match_cannot_be_expected(cli):
    tiny_run("run", **DECAY)
    edit(lambda manifest: manifest["config"].update(device="cuda"))
    other_device, nondeterministic = reproduced(cli, "--device", "cpu")["obstacles"]
    assert "was on cuda" in other_device and "--cuda-deterministic" in nondeterministic


def test_mistakes(cli):
    def refusal(*arguments):
        status, _, err = cli("reproduce", *arguments)
        assert status == 2
        return err

    tiny_run("run", **DECAY)
    assert "not a run folder" in refusal("nothing")
    assert "in the run itself" in refusal("run", "--out", "run/again")
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("checkpoints", "summary.json"))
    assert "already holds a run" in refusal("run", "--out", "bare")
    assert "nothing to compare with" in refusal("bare")
    edit(lambda manifest: manifest.update(ranks=4))
    assert "torchrun --nproc-per-node 4 -m a2c_ppo_acktr reproduce run" in refusal("run")
