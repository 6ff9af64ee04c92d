"""``--device auto``, on GPUs that torch is made to report."""

from pathlib import Path

import pytest
import torch

from a2c_ppo_acktr import Config, UsageError
from a2c_ppo_acktr.experiments import work
from a2c_ppo_acktr.experiments.grid import Cell
from a2c_ppo_acktr.experiments.jobs import JobResult
from a2c_ppo_acktr.experiments.launcher import Launcher
from a2c_ppo_acktr.training.devices import pick_device
from a2c_ppo_acktr.training.plan import plan

PONG = "PongNoFrameskip-v4"


@pytest.fixture(autouse=True)
def _two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_100"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({}, "cpu"),
        ({"engine": "compiled", "env_name": PONG}, "cuda"),
        ({"cuda": False, "env_name": PONG}, "cpu"),
        ({"env_name": PONG}, "cuda"),
        ({"hidden_sizes": (512, 256, 128)}, "cuda"),
    ],
)
def test_a_gpu_is_taken_only_where_it_should_win(settings, device):
    config = Config(**{"env_name": "CartPole-v1", "num_workers": 0} | settings)
    assert plan(config).config.device == device


@pytest.mark.parametrize(
    ("capability", "device"),
    [((7, 0), "cpu"), ((9, 0), "cpu"), ((8, 9), "cuda"), ((12, 0), "cuda")],
)
def test_a_gpu_without_kernels_is_not_taken(capability, device, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert pick_device(Config(env_backend="tensor")).type == device
    assert ("has no kernels" in caplog.text) == (device == "cpu")
    if device == "cpu":
        with pytest.raises(UsageError, match="no kernels for GPU 1"):
            pick_device(Config(device="cuda:1"))


def test_a_suite_deals_out_the_gpus_to_the_runs_that_take_one(monkeypatch):
    monkeypatch.setattr(work, "_refusal", lambda *_: None)
    monkeypatch.setattr("a2c_ppo_acktr.experiments.launcher.usable_cores", lambda: 8)
    started = []

    class Job:
        def __init__(self, spec):
            started.append(spec)
            if spec.task == "check":
                work.perform(spec.task, spec.arguments)

        def poll(self):
            return JobResult(0, None)

        stop = kill = poll

    names = [PONG, "CartPole-v1", PONG]
    cells = [Cell("", Config(env_name=name), Path(str(n)), {}) for n, name in enumerate(names)]
    launcher = Launcher(Job, Path("marker"), True, None)
    launcher.marker.touch()
    launcher.check({cell.config.env_name: [cell.config] for cell in cells})
    assert (launcher.capacity(cells), launcher.capacity(cells[1:2])) == (2, 8)
    waiting = ((cell, None) for cell in cells)
    launcher.run(lambda: next(waiting, None), lambda *_: None, jobs=3)
    assert [(spec.gpus, spec.gpu_number) for spec in started[1:]] == [(1, 0), (0, None), (1, 1)]
