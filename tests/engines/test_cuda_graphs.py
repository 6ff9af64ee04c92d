"""CUDA graphs: on a stand-in that replays torch's operators, and for real where there is a GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from a2c_ppo_acktr import UsageError, load_policy, resume
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.engines import cuda_graphs
from tests.support.runs import ENVS, tiny_config, tiny_run, tiny_trainer

DECAYING = {"lr_schedule": "linear", "lr": 3e-3, "engine": "torch", "num_lanes": 2}
CASES = {
    "ppo": {"clip_schedule": "linear", "clip_param": 0.02, "num_mini_batch": 3},
    "a2c": {"algo": "a2c", "env_name": "Pendulum-v1", "frame_stack": 2},
    "pixels": {"env_name": f"{ENVS}:pixels", "recurrent_policy": True, "recurrent_size": 8},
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
    def record(call, device):
        with Tape() as tape:
            return tape.replay, call()

    monkeypatch.setattr(cuda_graphs, "record", record)
    monkeypatch.setattr(cuda_graphs, "side_stream", lambda device: nullcontext())
    for module in ("adam", "rmsprop"):
        optimiser = __import__(f"torch.optim.{module}", fromlist=["_"])
        monkeypatch.setattr(optimiser, "_get_capturable_supported_devices", lambda **_: ["cpu"])


def trained(device, case, graphed):
    with tiny_trainer(device, cuda_graphs=graphed, **DECAYING, **CASES[case]) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        optimiser = learner.algorithm.optimiser._optimisers[0]
        if device == "cpu" and case == "a2c":  # the form of RMSprop that a GPU gets
            optimiser.param_groups[0]["foreach"] = True
        if graphed and device == "cpu":
            cuda_graphs.use_graphs(learner.player, learner.algorithm)
        trainer.start()
        metrics = [report.metrics["value_loss"] for report in trainer.run()]
        if graphed:
            assert (
                not learner.player.actor.choose.fell_back and not learner.algorithm.step.fell_back
            )
        return metrics, learner.algorithm.state_dict()["steps"], learner.policy.state_dict()


def require_same_training(device, case):
    losses, steps, weights = trained(device, case, graphed=True)
    eager_losses, eager_steps, eager_weights = trained(device, case, graphed=False)
    assert steps == eager_steps > 0
    assert losses == pytest.approx(eager_losses, rel=1e-3)
    torch.testing.assert_close(weights, eager_weights, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_replays_follow_new_data_and_the_schedules(taped, case):
    require_same_training("cpu", case)


@pytest.mark.parametrize(
    ("fault", "reason"), [("syncs", "not permitted"), ("drifts", "differs from the eager")]
)
def test_a_bad_capture_falls_back_with_a_notice_and_leaves_no_trace(taped, caplog, fault, reason):
    total, calls = torch.zeros(1), []

    def add(amount):
        calls.append(None)
        if fault == "syncs":
            return total.add_(amount.item())
        return total.add_(amount * (2 if len(calls) == 4 else 1))  # the call that is captured

    graphed = cuda_graphs.Graphed("adding", add, lambda: [total])
    assert [graphed(torch.tensor(each)).item() for each in (1.0, 2.0)] == [1, 3]
    assert graphed.fell_back and "adding" in caplog.text and reason in caplog.text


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
def test_cuda_graphs_train_as_eager_execution_does(case):
    require_same_training("cuda", case)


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
    graphed = cuda_graphs.Graphed(
        "adding", lambda amount: total.add_(amount.item()), lambda: [total]
    )
    assert [graphed(torch.tensor(each, device="cuda")).item() for each in (1.0, 2.0)] == [1, 3]
    assert graphed.fell_back and torch.rand(1, device="cuda").item() < 1
