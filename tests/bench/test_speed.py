"""How ``bench speed`` treats its peers. Nothing here depends on how fast anything ran."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch

from a2c_ppo_acktr.bench import speed
from a2c_ppo_acktr.bench.peer import build_peer
from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.config.views import PolicyConfig, view
from a2c_ppo_acktr.policy.actor_critic import torch_threads
from a2c_ppo_acktr.policy.build import build_policy
from a2c_ppo_acktr.training.plan import plan
from tests.support.runs import read_json


@pytest.mark.parametrize(
    ("name", "threads"),
    [("W1", 1), ("W1-lstm", 1), ("W2", 1), ("W3-wide", 2), ("W4", 2), ("W5", 1)],
)
def test_the_peer_gets_a_network_of_the_same_size(name, threads):
    config = WORKLOADS[name].config(1, device="cpu", num_processes=1, num_workers=0)
    planned = plan(config)
    ours = build_policy(view(planned.config, PolicyConfig), planned.source.spec)
    settings = speed.peer_settings(config) | {"cores": 2}
    settings["num_steps"] *= WORKLOADS[name].settings["num_processes"]
    with torch_threads(1):
        theirs = build_peer(SimpleNamespace(**settings)).policy
        assert torch.get_num_threads() == threads
    sizes = [sorted(p.numel() for p in net.parameters() if p.numel()) for net in (ours, theirs)]
    assert sizes[0] == sizes[1]


def test_rows_take_turns_with_a_peer_that_they_share(cli, monkeypatch):
    runs, idle = [], set(psutil.Process().children())

    def run_trial(kind, config, seconds, python=None):
        is_busy = bool(set(psutil.Process().children()) - idle)
        runs.append((kind, config.layer_norm, config.seed, is_busy))
        return speed.Timing(float(len(runs)), "compiled", [5])

    monkeypatch.setattr(speed, "run_trial", run_trial)
    flags = "--workloads W1-busy W1-own W1 --peers sb3 no-workers --repeats 2 --no-limit --json"
    status, out, _ = cli("bench", "speed", *flags.split(), "--out", "speed.json")
    stock, own, busy = json.loads(out)
    assert status == 0 and read_json("speed.json")["rows"] == [stock, own, busy]
    assert runs[:3] == [
        ("ours", False, 1, False),
        ("sb3", False, 1, False),
        ("ours", True, 1, False),
    ]
    assert runs[-2:] == [("ours", False, 2, True), ("no-workers", False, 2, True)]
    assert stock["peer_rates"] == own["peer_rates"] == [2, 5] and own["ratio"] == 4.5 / 3.5
    assert busy["peer"] == "--num-workers 0" and set(psutil.Process().children()) <= idle


def test_an_interpreter_for_jax_that_is_missing_is_refused(cli):
    status, _, errors = cli("bench", "speed", "--workloads", "W6", "--jax-python", "no/python")
    assert status == 2 and "--jax-python" in errors
