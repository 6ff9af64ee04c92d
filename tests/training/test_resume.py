import errno
import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from a2c_ppo_acktr import RunError, UsageError, resume
from a2c_ppo_acktr.runs.checkpoints import read_checkpoint, serialise
from tests.cli.test_check_env import Secretive  # noqa: F401 - named in an --env-name below
from tests.support.envs import Faulty
from tests.support.runs import (
    ENVS,
    episodes,
    progress,
    read_json,
    start_command,
    tiny_flags,
    tiny_run,
    wait_until,
)

LONG = {"num_env_steps": 384, "save_interval": 2, "log_interval": 1, "use_linear_lr_decay": True}
NEWEST = Path("run/checkpoints/update-000000000006.pt")


class Tangled(Faulty):
    """State that outlasts episodes, in a view, a shared list and a constant, beside odd names."""

    LEVELS = [np.full(3, float(level)) for level in range(3)]

    def __init__(self):
        super().__init__()
        self.env, self.folder = np.zeros((3, 3)), Path("levels")
        self.position, self.games = self.env[0], []
        self.same_games = self.games

    def reset(self, **options):
        self.games.append(len(self.games))
        self.level = self.LEVELS[len(self.games) % 3]
        return super().reset(**options)

    def step(self, action):
        self.position += action[0]
        observation, *rest = super().step(action)
        return observation + self.env[0] + self.level + len(self.same_games), *rest


def outcome(folder):
    summary = read_json(Path(folder, "summary.json"))
    rows = [{k: v for k, v in row.items() if "second" not in k} for row in progress(folder)]
    return (
        summary["status"],
        summary["weights_sha256"],
        summary["mean_return"],
        episodes(folder),
        rows,
    )


def crash(newest=NEWEST):
    """Leave the folder as a kill just before the last checkpoint would have."""
    newest.unlink()
    Path("run/summary.json").unlink()
    with Path("run/0.monitor.csv").open("a") as monitor:
        monitor.write("12.0,1")


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        *(
            (engine, {"env_name": name})
            for engine in ("compiled", "torch")
            for name in ("CartPole-v1", "Hopper-v5", "Ant-v5")
        ),
        ("compiled", {"algo": "a2c", "frame_stack": 20, "env_name": f"{ENVS}:Counting"}),
        (
            "torch",
            {"algo": "a2c", "recurrent_policy": True, "recurrent_cell": "lstm", "num_lanes": 2},
        ),
        (
            "torch",
            {
                "recurrent_policy": True,
                "env_name": f"{ENVS}:pixels",
                "env_kwargs": {"masked": True},
            },
        ),
        ("torch", {"env_name": "PongNoFrameskip-v4", "num_threads": 2}),
        ("torch", {"algo": "acktr", "env_name": "Hopper-v5", "kfac_interval": 3}),
        ("compiled", {"env_name": "Taxi"}),
        ("compiled", {"wrapper": "gymnasium.wrappers:NormalizeObservation"}),
        (
            "compiled",
            {"wrapper": "gymnasium.wrappers:NormalizeObservation", "env_name": "Hopper-v5"},
        ),
        ("compiled", {"env_name": f"{__name__}:Tangled"}),
        ("compiled", {"eval_interval": 3, "eval_deterministic": False}),
    ],
    ids=str,
)
def test_a_resumed_run_ends_as_an_unbroken_one_with_another_worker_count(engine, settings):
    tiny_run("run", engine=engine, **LONG, **settings)
    expected = outcome("run")
    crash()
    resume("run", num_workers=1)
    assert outcome("run") == expected
    (record,) = read_json("run/run.json")["resumes"]
    assert (record["env_steps"], record["exact"], record["workers"]) == (256, True, 1)


def test_a_run_can_be_resumed_again_in_the_same_episode():
    tiny_run("run", env_name="Ant-v5", **LONG)
    expected = outcome("run")
    Path("run/checkpoints/update-000000000004.pt").unlink()
    for _ in range(2):
        crash()
        resume("run")
    assert outcome("run") == expected
    assert [each["env_steps"] for each in read_json("run/run.json")["resumes"]] == [128, 256]


def test_state_that_cannot_be_restored_restarts_the_episodes_and_says_so(caplog):
    tiny_run("run", env_name=f"{__name__}:Secretive", **LONG)
    crash()
    assert resume("run").env_steps == 384
    (record,) = read_json("run/run.json")["resumes"]
    assert not record["exact"] and "Secretive.counter" in record["episodes_restarted"]
    assert "episodes start again" in caplog.text


def test_the_same_command_with_resume_starts_goes_on_and_then_does_nothing(cli):
    command = ["train", *tiny_flags(log_dir="run", env_name="Hopper-v2", resume=True, **LONG)]
    assert cli(*command)[0] == 0
    expected = outcome("run")
    crash()
    assert cli(*command)[0] == 0
    status, _, notes = cli(*command)
    assert status == 0 and "has finished" in notes and outcome("run") == expected


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    tiny_run("run", **LONG)
    expected = outcome("run")
    shutil.rmtree("run/checkpoints")
    resume("run")
    assert outcome("run") == expected


def test_a_larger_budget_extends_the_run_and_its_schedule(cli):
    tiny_run("run", lr=0.008, **LONG)
    before = episodes("run")
    status, _, notes = cli("resume", "run", "--num-env-steps", "512")
    assert status == 0 and "schedules follow the new total" in notes
    assert [row["lr"] for row in progress("run")[-2:]] == ["0.002", "0.001"]
    assert episodes("run")[: len(before)] == before
    assert read_json("run/summary.json")["env_steps"] == 512


def test_an_edit_to_run_json_is_a_change_like_any_other():
    tiny_run("run", **LONG)
    manifest = read_json("run/run.json")
    manifest["config"]["lr"] = 0.1
    Path("run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match="--lr: 0.0007 -> 0.1"):
        resume("run")


def test_a_log_that_was_saved_again_is_cut_between_rows(caplog):
    tiny_run("run", **LONG)
    expected = outcome("run")
    crash()
    monitor = Path("run/0.monitor.csv")
    monitor.write_bytes(monitor.read_bytes().replace(b"\n", b"\r\n"))
    resume("run")
    assert outcome("run") == expected and "kept as 0.monitor.csv.edited-1" in caplog.text


def test_a_checkpoint_moves_between_engines(caplog):
    tiny_run("run", **LONG)
    expected = read_checkpoint(NEWEST)["policies"]["agent"]["weights"]
    for engine in ("torch", "compiled"):
        if engine == "torch":
            Path("run/checkpoints/update-000000000004.pt").unlink()
        crash()
        assert resume("run", engine=engine).engine == engine
        found = read_checkpoint(NEWEST)["policies"]["agent"]["weights"]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert "will differ from an unbroken run" in caplog.text


@pytest.mark.parametrize(
    "flags", ["--hidden-sizes 8", "--lr 0.1", "--num-env-steps 128", "--env-name Acrobot-v1"]
)
def test_changed_settings_are_listed_and_those_that_would_break_the_run_refused(cli, flags):
    tiny_run("run", **LONG)
    manifest = Path("run/run.json").read_text()
    status, _, error = cli("resume", "run", "--log-interval", "5", *flags.split())
    (refused,) = [line for line in error.splitlines() if line.endswith("(refused)")]
    assert status == 2 and flags.split()[0] in refused and "--log-interval: 1 -> 5" in error
    assert Path("run/run.json").read_text() == manifest


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:40_000] + bytes([data[40_000] ^ 1]) + data[40_001:],
    ],
    ids=["cut", "empty", "one bit"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, caplog):
    tiny_run("run", **LONG)
    expected = outcome("run")
    NEWEST.write_bytes(damage(NEWEST.read_bytes()))
    resume("run")
    assert outcome("run") == expected
    assert f"{NEWEST} is cut short or corrupt" in caplog.text


@pytest.mark.parametrize("value", [{1, 2}, np.float64(1), {"a": [np.zeros(1)]}], ids=repr)
def test_what_could_not_be_loaded_is_never_saved(value):
    with pytest.raises(TypeError, match="cannot hold"):
        serialise({"state": value})


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_never_runs_code(cli):
    torch.save({"format_version": 1, "policies": Hostile()}, "policy.pt")
    status, _, error = cli("eval", "policy.pt")
    assert status == 2 and "more than tensors and plain data" in error and not Path("ran").exists()


def test_a_newer_format_says_to_upgrade():
    tiny_run("run", **LONG)
    torch.save({"format_version": 4, "policies": {}}, NEWEST)
    with pytest.raises(UsageError, match="format version 4.*upgrade"):
        resume("run")
    Path("run/run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UsageError, match="format version 3.*upgrade"):
        resume("run")


def test_a_full_disk_stops_the_run_and_spares_the_earlier_checkpoint(monkeypatch):
    tiny_run("whole", **LONG)
    sync = os.fsync

    def sync_until_full(descriptor):
        if "update-000000000004" in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        with pytest.raises(RunError, match="The disk is full"):
            tiny_run("run", **LONG)
    names = {path.name for path in NEWEST.parent.iterdir()}
    assert names == {"best.pt", "last.pt", "update-000000000002.pt"}
    resume("run")
    assert outcome("run") == outcome("whole")


class Fading(gymnasium.Wrapper):
    """Pays less as the run goes on, so that the best checkpoint is an early one."""

    steps = 0

    def step(self, action):
        self.steps += 1
        observation, _, *rest = self.env.step(action)
        return observation, -self.steps, *rest


def test_the_last_few_and_the_best_are_kept():
    settings = {"wrapper": f"{__name__}:Fading", "keep_checkpoints": 2, "save_interval": 1}
    tiny_run("run", env_name=f"{ENVS}:Counting", **LONG | settings)
    kept = {
        path.name: read_checkpoint(path)["trainer"]["updates"] for path in NEWEST.parent.iterdir()
    }
    assert kept == {"best.pt": 1, "update-000000000005.pt": 5, NEWEST.name: 6}


def slow_run(seconds, **kwargs):
    kwargs = {"seconds": seconds} | kwargs
    return {
        "env_name": f"{ENVS}:Faulty",
        "env_kwargs": kwargs,
        "num_env_steps": 1280,
        "log_interval": 1,
    }


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_leaves_a_checkpoint_to_go_on_from(number):
    flags = tiny_flags(log_dir="run", **slow_run(1e-3) | {"num_workers": 1})
    with start_command("train", *flags, start_new_session=True) as process:
        progress = Path("run/progress.csv")
        wait_until(lambda: progress.exists() and progress.read_text().count("\n") > 1)
        os.killpg(process.pid, number)
        _, error = process.communicate()
    assert process.returncode == 128 + number and "a2c-ppo resume run" in error
    assert "Traceback" not in error and read_json("run/summary.json")["status"] == "interrupted"
    resume("run", num_workers=0)
    assert read_json("run/run.json")["resumes"][0]["env_steps"] > 0
    tiny_run("whole", **slow_run(0))
    assert outcome("run") == outcome("whole")


def test_ctrl_c_leaves_a_checkpoint_when_it_also_ends_the_reader_of_stderr():
    with start_command("train", *tiny_flags(log_dir="run", **slow_run(1e-3))) as process:
        wait_until(Path("run/progress.csv").exists)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and list(NEWEST.parent.glob("update-*"))


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    flags = tiny_flags(**slow_run(0, fault="hang", after=30, notes=str(tmp_path)))
    with start_command("train", *flags) as process:
        wait_until(Path("hung").exists)
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
