"""Short ways to start runs, and to read what they wrote."""

import csv
import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from a2c_ppo_acktr import load_config, train
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.plan import plan

ROOT = Path(__file__).parents[2]
ENVS = "tests.support.envs"
TINY = {
    "preset": "upstream",
    "algo": "ppo",
    "env_name": "CartPole-v1",
    "num_processes": 4,
    "num_steps": 16,
    "num_env_steps": 256,
    "num_mini_batch": 2,
    "ppo_epoch": 2,
    "use_gae": True,
    "warmup_steps": 8,
    "num_workers": 0,
    "num_threads": 1,
    "save_dir": "",
    "device": "cpu",
    "engine": "torch",  # compiling would take longer than such a run
}


def tiny_config(**settings):
    return load_config(**TINY | settings)


def tiny_run(folder, **settings):
    return train(tiny_config(log_dir=folder, **settings))


def tiny_flags(**settings):
    """``TINY`` with these changes, as a command line."""
    flags = []
    for name, value in (TINY | settings).items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


@contextmanager
def tiny_trainer(device="cpu", **settings):
    """A trainer with no run folder, not yet started."""
    on_gpu = (
        {"device": device, "cuda_deterministic": True, "engine": "auto"} if device == "cuda" else {}
    )
    planned = plan(tiny_config(**on_gpu | settings))
    with (
        ExitStack() as stack,
        patch("a2c_ppo_acktr.training.build._device", lambda *_: torch.device(device)),
    ):
        if planned.config.on_device:
            planned = planned._replace(source=make_envs(planned.config, device))
        yield assemble(planned, stack)


def updates_of(trainer):
    """Yield each update of a started trainer, up to its budget."""
    while trainer.env_steps < trainer.config.total_steps:
        yield trainer.update()


def crash(folder="run", keep=1):
    """Leave a finished run as a kill after its ``keep``-th kept checkpoint would have."""
    later = sorted(Path(folder, "checkpoints").glob("update-*"))[keep:]
    for path in (*later, Path(folder, "summary.json")):
        path.unlink()


def last_resume(folder="run"):
    return read_json(f"{folder}/run.json")["resumes"][-1]


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "a2c_ppo_acktr", *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def read_json(path):
    return json.loads(Path(path).read_text())


def episodes(folder):
    """The Monitor file's returns and lengths."""
    rows = (Path(folder) / "0.monitor.csv").read_text().splitlines()[1:]
    return [(float(row["r"]), int(row["l"])) for row in csv.DictReader(rows)]


def progress(folder):
    return list(csv.DictReader((Path(folder) / "progress.csv").read_text().splitlines()))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
