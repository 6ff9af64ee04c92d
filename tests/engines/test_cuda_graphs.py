"""CUDA graphs: on a stand-in that replays torch's operators, and for real where there is a GPU."""

import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import torch
from a2c_ppo_acktr.engines.graph_state import Held
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from a2c_ppo_acktr import PPO, UsageError, load_policy, resume
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.engines import cuda_graphs
from a2c_ppo_acktr.rollout.executor import GroupExecutor, alone
from tests.support.runs import ENVS, tiny_config, tiny_run, tiny_trainer, updates_of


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


FARM = {"env_backend": "pettingzoo", "env_name": "tests.support.games:Farm", "num_lanes": 1}
FARM |= {"num_processes": 3, "num_steps": 5, "num_env_steps": 300}
DECAYING = {"lr_schedule": "linear", "lr": 3e-3, "engine": "torch", "num_lanes": 2}
CASES = {
    "ppo": {"clip_schedule": "linear", "clip_param": 0.02, "num_mini_batch": 3},
    "a2c": {"algo": "a2c", "env_name": "Pendulum-v1", "frame_stack": 2},
    "pixels": {"env_name": f"{ENVS}:pixels", "recurrent_policy": True, "recurrent_size": 8},
    "own": {"algo": Predicting},
    "tensor": {"env_backend": "tensor", "num_lanes": 1},
    "agents": FARM,
    "subset": FARM | {"learn_slots": 5, "recurrent_policy": True, "recurrent_size": 8},
}


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it keeps the same tensors, freezes Python's numbers, and cannot sync."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if not operator.is_view and operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.fixture
def taped(monkeypatch):
    """Lists the captures that were started."""
    captures = []

    def record(call, device, generators):
        captures.append(generators)
        with Tape() as tape:
            return tape.replay, call()

    monkeypatch.setattr(cuda_graphs, "record", record)
    monkeypatch.setattr(cuda_graphs, "refusing_waits", Tape)
    monkeypatch.setattr(cuda_graphs, "side_stream", lambda device: nullcontext())
    for module in ("adam", "rmsprop"):
        optimiser = __import__(f"torch.optim.{module}", fromlist=["_"])
        monkeypatch.setattr(optimiser, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    return captures


def trained(device, settings, graphed):
    with tiny_trainer(device, cuda_graphs=graphed, **DECAYING | settings) as trainer:
        learners = list(trainer.learners.values())
        for learner in learners if device == "cpu" else ():
            if settings.get("algo") == "a2c":  # the form of RMSprop that a GPU gets
                learner.algorithm.optimiser._optimisers[0].param_groups[0]["foreach"] = True
            if graphed:
                cuda_graphs.use_graphs(learner.player, learner.algorithm)
        if graphed and device == "cpu":
            cuda_graphs.use_env_graph(trainer.collector.envs)
        trainer.start()
        losses = []
        for report in updates_of(trainer):
            losses += [report.metrics["value_loss"], len(report.episodes)]
            if trainer.config.env_backend == "tensor" and report.update == 2:
                trainer.collector.envs.env.time_limit = 5
        states = [each.algorithm.state_dict() for each in learners]
        own = [each.get("attributes", {}).get("average") for each in states]
        return losses, states[0]["steps"], [own, [each.policy.state_dict() for each in learners]]


def require_same_training(device, settings):
    losses, steps, weights = trained(device, settings, graphed=True)
    eager_losses, eager_steps, eager_weights = trained(device, settings, graphed=False)
    assert steps == eager_steps > 0
    assert losses == pytest.approx(eager_losses, rel=1e-3)
    torch.testing.assert_close(weights, eager_weights, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_replays_follow_new_data_and_the_schedules(taped, case, caplog, monkeypatch):
    if case == "tensor":  # as on a GPU, where nothing is a numpy array
        monkeypatch.setattr("a2c_ppo_acktr.transport.device._has_numpy_view", lambda _: False)
    require_same_training("cpu", CASES[case])
    assert "Not using a CUDA graph" not in caplog.text
    # Acting, the step, and those that follow a change or a new size.
    assert len(taped) >= {"own": 4, "tensor": 4, "agents": 5, "subset": 4}.get(case, 2)


class Counting(PPO):
    calls = 0

    def loss(self, batch):
        self.calls += 1
        loss, metrics = super().loss(batch)
        return loss / self.calls, metrics


class Annealing(PPO):
    def loss(self, batch):
        self.entropy_coef *= 2
        return super().loss(batch)


class TwoOptimisers(PPO):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.own = torch.optim.SGD(self.policy.critic.parameters(), 0.1)

    def optimise(self, loss, metrics):
        metrics = super().optimise(loss, metrics)
        self.own.step()
        return metrics


@pytest.mark.parametrize(
    ("algo", "reason"),
    [(Counting, "Counting.calls"), (Annealing, "entropy_coef"), (TwoOptimisers, "of its own")],
)
def test_a_step_that_a_replay_would_get_wrong_stays_eager(taped, caplog, algo, reason):
    require_same_training("cpu", {"algo": algo, "num_env_steps": 128})
    assert reason in caplog.text and len(taped) == 1  # acting's


@pytest.mark.parametrize(
    ("fault", "reason"), [("syncs", "not permitted"), ("drifts", "differs from the eager")]
)
def test_a_bad_capture_falls_back_with_a_notice_and_leaves_no_trace(taped, caplog, fault, reason):
    total, calls = torch.zeros(1), []

    def add(amount):
        if fault == "syncs":
            return total.add_(amount.item())
        calls.append(None)
        return total.add_(amount * (2 if len(calls) == 5 else 1))  # the call that is captured

    graphed = cuda_graphs.Graphed("adding", add, Held(more=lambda: [total]), total.device)
    assert [graphed(torch.tensor(each)).item() for each in (1.0, 2.0, 3.0)] == [1, 3, 6]
    assert graphed.fell_back and "adding" in caplog.text and reason in caplog.text
    assert len(taped) == (fault == "drifts")  # a capture that would fail is never started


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
    assert tiny_run("run", precision="bf16").engine == "torch"
    assert load_policy("run")([0.0, 0, 0, 0]) in (0, 1)
    with pytest.raises(UsageError, match="bf16"):
        tiny_config(algo="acktr", precision="bf16")


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_cuda_graphs_train_as_eager_execution_does(case, caplog):
    if CASES[case].get("env_backend") == "pettingzoo":
        pytest.importorskip("pettingzoo")
    require_same_training("cuda", CASES[case])
    assert "Not using a CUDA graph" not in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
def test_cuda_graphs_resume_exactly(tmp_path, precision, caplog):
    settings = {"device": "cuda", "cuda_deterministic": True, "precision": precision}
    expected = tiny_run("run", save_interval=2, **settings).weights_sha256
    (tmp_path / "run/checkpoints/update-000000000004.pt").unlink()
    (tmp_path / "run/summary.json").unlink()
    assert resume("run").weights_sha256 == expected
    assert "Not using a CUDA graph" not in caplog.text


@pytest.mark.cuda
def test_cuda_goes_on_eagerly_after_a_capture_that_fails(caplog):
    total = torch.zeros(1, device="cuda")
    held = Held(more=lambda: [total])
    graphed = cuda_graphs.Graphed("adding", lambda x: total.add_(x.item()), held, total.device)
    assert [graphed(torch.tensor(each, device="cuda")).item() for each in (1.0, 2.0)] == [1, 3]
    assert graphed.fell_back and torch.rand(1, device="cuda").item() < 1
