"""Environments and processes that go wrong."""

import errno
import importlib
import os
import signal
import threading
from pathlib import Path

import gymnasium
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec

from a2c_ppo_acktr.runs.checkpoints import read_checkpoint
from tests.support.runs import (
    ENVS,
    read_json,
    run_python,
    start_command,
    tiny_flags,
    tiny_run,
    wait_until,
)


def faulty(workers, **kwargs):
    settings = {"env_name": f"{ENVS}:Faulty", "env_kwargs": kwargs, "num_env_steps": 10**6}
    return ["train", *tiny_flags(log_dir="run", num_workers=workers, save_interval=1, **settings)]


def workers_alive():
    return [
        p for p in psutil.Process().children(recursive=True) if "spawn_main" in str(p.cmdline())
    ]


@pytest.mark.parametrize(
    ("fault", "workers", "phrases"),
    [
        (
            "raise",
            2,
            ["Environment 0 (", "in worker 0", "envs.py", "ZeroDivisionError: the gearbox"],
        ),
        ("raise", 0, ["Environment 0 (", "envs.py", "ZeroDivisionError: the gearbox"]),
        ("exit", 2, ["Environment 0 (", "in worker 0", "exited with status 7"]),
        ("sys-exit", 0, ["Environment 0 (", "SystemExit: 3"]),
        ("segfault", 1, ["Environment 0 (", "in worker 0", "killed by SIGSEGV"]),
        ("hang", 0, ["Environment 0 (", "not answered for 1 s", "--env-timeout"]),
        ("hang-with-gil", 1, ["Environment 0 (", "in worker 0", "not answered for 1 s"]),
        ("nan-obs", 1, ["Environment 0 (", "observation: vector[1] is nan"]),
        ("inf-obs", 0, ["Environment 0 (", "observation: vector[2] is -inf"]),
        ("nan-reward", 0, ["Environment 0 (", "reward: nan"]),
        ("inf-reward", 0, ["Environment 0 (", "reward: inf"]),
        ("shape", 0, ["Environment 0 (", "shape (1,), but its space has shape (3,)"]),
    ],
)
def test_a_fault_ends_the_run_and_is_named(cli, fault, workers, phrases):
    timeout = ["--env-timeout", "1"] if "hang" in fault else []
    status, _, error = cli(*faulty(workers, fault=fault, after=75), *timeout)
    assert status == 1
    assert [phrase for phrase in phrases if phrase not in error] == []
    assert "a2c_ppo_acktr/" not in error  # our own traceback is for --debug
    assert read_json("run/summary.json")["status"] == "failed"
    assert not workers_alive()


def test_a_crash_in_the_learners_own_environment_shows_the_signal_and_the_place():
    with start_command(*faulty(0, fault="segfault")) as process:
        _, error = process.communicate()
    assert "Segmentation fault" in error and 'envs.py", line' in error


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_a_loss_that_overflows_stops_the_run_and_reaches_no_checkpoint(cli, engine):
    command = faulty(0, fault="huge-reward", after=53)  # warming up takes 16 steps
    status, _, error = cli(*command, "--no-normalize-reward", "--engine", engine)
    assert status == 1 and "in update 3" in error and "grad_norm is" in error
    checkpoints = sorted(Path("run/checkpoints").glob("update-*"))
    assert [read_checkpoint(path)["trainer"]["updates"] for path in checkpoints] == [1, 2]


def test_weights_that_overflow_are_never_saved(cli):
    status, _, error = cli(
        "train", *tiny_flags(log_dir="run", algo="a2c", lr=1e39, num_env_steps=64)
    )
    assert status == 1 and "NaN or infinite" in error
    assert not list(Path("run").rglob("*.pt"))


@pytest.mark.parametrize("workers", [0, 3])
def test_every_environment_is_closed(tmp_path, workers):
    settings = {"env_kwargs": {"notes": str(tmp_path)}, "eval_interval": 2, "eval_episodes": 1}
    tiny_run("run", env_name=f"{ENVS}:Faulty", num_workers=workers, **settings)
    made, closed = (sorted(Path(event).read_text().split()) for event in ("made", "closed"))
    assert made == closed and len(made) > 4


@pytest.mark.parametrize("whole_group", [False, True])
def test_nothing_outlives_a_killed_parent(tmp_path, whole_group):
    command = faulty(2, fault="hang-with-gil", after=40, notes=str(tmp_path))
    with start_command(*command, start_new_session=True) as process:
        wait_until(Path("hung").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        mapped = [m.path for m in psutil.Process(process.pid).memory_maps() if "/dev/shm" in m.path]
        inodes = {
            line.split()[4]
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            if "/dev/shm" in line
        }
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGKILL)
    assert len(children) >= 2 and mapped
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    assert not inodes & {str(entry.inode()) for entry in os.scandir("/dev/shm")}


@pytest.mark.parametrize("claim", ["os.posix_fallocate", "_multiprocessing.SemLock"])
def test_too_little_shared_memory_is_a_message(cli, monkeypatch, claim):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    importlib.import_module("multiprocessing.synchronize")  # it needs the real SemLock to load
    monkeypatch.setattr(claim, full)
    status, _, error = cli(*faulty(1))
    assert status == 2 and "/dev/shm" in error and "--shm-size" in error


def test_a_script_that_fails_when_a_worker_imports_it_is_a_message():
    Path("script.py").write_text(
        "import pathlib\npathlib.Path('once').mkdir()\nfrom tests.support.runs import *\n"
        "if __name__ == '__main__':\n    tiny_run('run', num_workers=1)"
    )
    result = run_python("script.py")
    assert result.returncode == 1 and 'if __name__ == "__main__"' in result.stderr


def test_an_environment_that_cannot_reach_a_worker_is_a_message(cli, monkeypatch):
    lock = threading.Lock()
    spec = EnvSpec("Locked-v0", lambda: lock and gymnasium.make("CartPole-v1").unwrapped)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    status, _, error = cli("train", *tiny_flags(log_dir="run", env_name=spec.id, num_workers=1))
    assert status == 2 and "cannot pickle '_thread.lock'" in error and "--num-workers 0" in error
    assert not workers_alive()
