"""CUDA graphs: with a stand-in for the capture, and for real where there is a GPU."""

import json
import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from a2c_ppo_acktr import PPO, UsageError, load_policy, resume
from a2c_ppo_acktr.core.group_lock import alone
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.engines import cuda_graphs
from a2c_ppo_acktr.engines.choice import make_engine
from a2c_ppo_acktr.engines.jit import Engine
from a2c_ppo_acktr.rollout.executor import GroupExecutor
from a2c_ppo_acktr.state.nodes import encode
from a2c_ppo_acktr.state.rebuild import decode
from tests.support.engines import outcome
from tests.support.runs import ENVS, tiny_config, tiny_run, tiny_trainer


class Predicting(PPO):
    """It has a module, noise, a tensor that it replaces, and a whole number that it changes."""

    def __init__(self, *parts):
        super().__init__(*parts)
        self.head, self.average, self.power = torch.nn.Linear(1, 1), torch.zeros(()), 1

    def schedule(self, progress):
        super().schedule(progress)
        self.power = 1 + int(3 * progress)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        values = self.policy.value(batch.inputs)[:, None]
        noise = torch.randn(values.shape, generator=self.generator, device=values.device)
        error = (self.head(values) - noise - torch.rand_like(noise)).abs().pow(self.power).mean()
        self.average = 0.9 * self.average + error.detach()
        return loss + error * self.average, metrics | {"error": error}


REAL_CAPTURE = cuda_graphs.CudaGraphs.capture
FARM = {"env_backend": "pettingzoo", "env_name": "tests.support.games:Farm", "num_lanes": 1}
FARM |= {"num_processes": 3, "num_steps": 5, "num_env_steps": 300}
DECAYING = {"lr_schedule": "linear", "lr": 3e-3, "num_lanes": 2}
CASES = {
    "ppo": {"clip_schedule": "linear", "clip_param": 0.02, "num_mini_batch": 3},
    "a2c": {"algo": "a2c", "env_name": "Pendulum-v1", "frame_stack": 2},
    "pixels": {"env_name": f"{ENVS}:pixels", "recurrent_policy": True, "recurrent_size": 8},
    "own": {"algo": Predicting},
    "tensor": {"env_backend": "tensor", "num_lanes": 1},
    "agents": FARM,
    "subset": FARM | {"learn_slots": 5, "recurrent_policy": True, "recurrent_size": 8},
}


@pytest.fixture
def graphs(monkeypatch):
    """Puts stand-ins for torch's streams and graphs in place. Lists the graphs that are made."""
    made = []

    class Graph:
        def __init__(self):
            self.generators, self.replay = [], None
            self.register_generator_state = self.generators.append
            made.append(self)

        def pool(self):
            return "shared"

    def capturing(graph, pool, stream, **_):
        graph.stream, graph.shares_memory = stream, pool == "shared"
        return nullcontext()

    capture = cuda_graphs.CudaGraphs.capture

    def replayable(self, call, generators):
        """A real capture runs nothing, and a replay writes to the same tensors every time."""
        with cuda_graphs.Undo() as changes:
            _, results = capture(self, call, generators)
        changes.undo()
        return lambda: [kept.copy_(new) for kept, new in zip(results, call(), strict=True)], results

    def graphed(name, device, threads=1):
        return Engine(device, None if name == "torch" else cuda_graphs.CudaGraphs(device))

    stand_ins = {"CUDAGraph": Graph, "graph": capturing, "Stream": lambda _: object()}
    stand_ins |= {"stream": nullcontext, "get_sync_debug_mode": lambda: 0}
    stand_ins |= dict.fromkeys(["synchronize", "set_sync_debug_mode"], lambda _: None)
    monkeypatch.setattr(cuda_graphs.CudaGraphs, "capture", replayable)
    monkeypatch.setattr("a2c_ppo_acktr.training.players.make_engine", graphed)
    with patch.multiple(torch.cuda, **stand_ins):
        yield made


def require_same_training(device, settings):
    def anneal(algorithm):
        algorithm.entropy_coef *= 2

    settings = DECAYING | settings | {"device": device}
    ours, eager = (outcome(engine, 3, anneal, **settings) for engine in ("compiled", "torch"))
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_replays_follow_new_data_and_the_schedules(graphs, case, caplog):
    require_same_training("cpu", CASES[case])
    assert "on torch" not in caplog.text
    assert len(graphs) >= 4 and any(each.generators for each in graphs)


def test_an_engine_captures_on_one_stream_and_keeps_every_graph(graphs):
    require_same_training("cpu", CASES["own"])
    assert len({id(each.stream) for each in graphs}) == 1
    assert [each.shares_memory for each in graphs] == [False] + [True] * (len(graphs) - 1)


def test_a_capture_that_fails_leaves_no_trace_and_falls_back(graphs, caplog, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    total, device = torch.zeros(1), torch.device("cpu")
    monkeypatch.setattr(cuda_graphs.CudaGraphs, "capture", REAL_CAPTURE)
    add = Engine(device, cuda_graphs.CudaGraphs(device)).jit(lambda x: total.add_(x), "adding")
    assert [add(torch.tensor(each)).item() for each in (1.0, 2.0, 3.0)] == [1, 3, 6]
    assert "Running adding on torch" in caplog.text and "not permitted" in caplog.text


def test_a_group_captures_while_no_other_works():
    working, seen, both = set(), [], threading.Barrier(2)

    def task(member):
        working.add(member.name)
        both.wait()
        working.remove(member.name) if member.name == "waits" else time.sleep(0.05)
        if member.name == "waits":
            with alone():
                seen.append(set(working))
        working.discard(member.name)

    members = [
        SimpleNamespace(name=name, device=torch.device("cpu")) for name in ("waits", "other")
    ]
    with closing(GroupExecutor(2, 1)) as executor:
        executor.map(task, members)
    assert seen == [set()]


def test_bf16_rounds_the_networks_and_keeps_the_weights_whole():
    outputs = {}
    for precision in ("float32", "bf16"):
        with tiny_trainer(precision=precision, engine="torch") as trainer:
            trainer.start()
            trainer.collector.collect(16)
            outputs[precision] = trainer.learners[MAIN_GROUP].player.storage.values[0]
    assert not outputs["bf16"].equal(outputs["float32"])
    torch.testing.assert_close(outputs["bf16"], outputs["float32"], atol=0.05, rtol=0.05)
    assert tiny_run("run", precision="bf16", engine="auto").engine == "compiled"
    assert load_policy("run")([0.0, 0, 0, 0]) in (0, 1)
    with pytest.raises(UsageError, match="bf16"):
        tiny_config(algo="acktr", precision="bf16")


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_cuda_graphs_train_as_eager_execution_does(case, caplog):
    if CASES[case].get("env_backend") == "pettingzoo":
        pytest.importorskip("pettingzoo")
    require_same_training("cuda", CASES[case])
    assert "on torch" not in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
def test_cuda_graphs_resume_exactly(tmp_path, precision, caplog):
    settings = {
        "device": "cuda",
        "cuda_deterministic": True,
        "engine": "auto",
        "precision": precision,
    }
    expected = tiny_run("run", save_interval=2, **settings).weights_sha256
    (tmp_path / "run/checkpoints/update-000000000004.pt").unlink()
    (tmp_path / "run/summary.json").unlink()
    assert resume("run").weights_sha256 == expected
    assert "on torch" not in caplog.text


@pytest.mark.cuda
def test_cuda_goes_on_eagerly_where_it_cannot_record(caplog):
    total = torch.zeros(1, device="cuda")
    add = make_engine("compiled", total.device).jit(lambda x: total.add_(x.item()), "adding")
    assert [add(torch.tensor(each, device="cuda")).item() for each in (1.0, 2.0)] == [1, 3]
    assert "on torch" in caplog.text and torch.rand(1, device="cuda").item() < 1


def test_a_plug_ins_tensors_move_to_the_device_wherever_it_holds_them():
    class Holding(PPO):
        def __init__(self, *parts):
            super().__init__(*parts)
            self.table = {"list": [torch.ones(2)], "pair": (torch.ones(2), 1)}
            self.box = SimpleNamespace(inner=torch.ones(2))

    with tiny_trainer("meta", algo=Holding) as trainer:
        held = trainer.learners[MAIN_GROUP].algorithm
        assert (
            held.table["list"][0].is_meta
            and held.table["pair"][0].is_meta
            and held.box.inner.is_meta
        )


def test_a_generator_that_was_saved_on_a_gpu_is_restored_on_a_cpu():
    node = json.loads(encode(torch.Generator()))
    node[1:] = "cuda:0", json.loads(encode(torch.arange(16, dtype=torch.uint8)))
    one, other = (torch.rand(3, generator=decode(json.dumps(node))) for _ in range(2))
    assert one.equal(other) and not one.equal(torch.rand(3, generator=torch.Generator()))
