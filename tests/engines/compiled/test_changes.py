"""Python state that a trace froze, and code that cannot be traced."""

import inspect
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.engines.compiled import stand_in, support
from a2c_ppo_acktr.training.build import check
from tests.support.engines import assert_engines_agree, outcome
from tests.support.runs import tiny_config, tiny_run

pytestmark = pytest.mark.usefixtures("replayed")

FACTOR = 1.0
SMALL = {"hidden_sizes": (), "ppo_epoch": 1, "num_steps": 32, "num_processes": 2}


class Reading(a2c.PPO):
    shared = 1.0

    def __init__(self, *args):
        super().__init__(*args)
        self.power, self.is_on, self.unread = 2, False, 0
        self.table, self.array, self.scale = {"a": [1.0]}, np.ones(1), torch.ones(())

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        factor = FACTOR * self.shared * self.table["a"][0] * float(self.array[0]) * self.scale
        extra = self.policy.value(batch.inputs).pow(self.power).mean()
        return factor * loss + (-extra if self.is_on else extra), metrics


CHANGES = {
    "float": lambda each, _: setattr(each, "entropy_coef", 0.5),
    "int": lambda each, _: setattr(each, "power", 4),
    "bool": lambda each, _: setattr(each, "is_on", True),
    "class attribute": lambda _, patch: patch.setattr(Reading, "shared", 3.0),
    "hidden class attribute": lambda each, _: setattr(each, "shared", 3),
    "global": lambda _, patch: patch.setattr(sys.modules[__name__], "FACTOR", 3.0),
    "item": lambda each, _: each.table["a"].insert(0, 3.0),
    "array": lambda each, _: each.array.fill(3),
    "tensor": lambda each, _: setattr(each, "scale", torch.tensor(3.0)),
    "tensor in place": lambda each, _: each.scale.fill_(3),
    "data": lambda each, _: setattr(each.policy.actor[0].bias, "data", torch.tensor([2.0, 0])),
    "requires_grad": lambda each, _: each.policy.actor.requires_grad_(False),
    "layer": lambda each, _: each.policy.actor.append(nn.Softplus()),
    "hook": lambda each, _: each.policy.actor[0].register_forward_hook(lambda *x: 50 * x[2]),
    "method": lambda _, patch: patch.setattr(Reading, "surrogate", lambda _, r, a: r * a),
    "clipping": lambda each, _: setattr(each.optimiser, "max_norm", 0.01),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_updates_counts(name):
    def run(engine):
        with pytest.MonkeyPatch.context() as patch:
            return outcome(engine, 2, lambda x: CHANGES[name](x, patch), algo=Reading, **SMALL)[1]

    expected = run("torch")
    assert expected != outcome("torch", algo=Reading, **SMALL)[1]
    torch.testing.assert_close(run("compiled"), expected, rtol=1e-5, atol=1e-5)


def test_only_what_is_read_costs_a_trace(monkeypatch, caplog):
    traces, trace = [], stand_in.trace
    monkeypatch.setattr(stand_in, "trace", lambda *args: traces.append(1) or trace(*args))

    def count(algorithm):
        algorithm.unread += 1
        algorithm.value_loss_coef *= 0.9

    outcome("compiled", 4, count, algo=Reading, lr_schedule="linear", **SMALL)
    assert len(traces) == 4  # acting and the step, rehearsed and then in earnest
    monkeypatch.setattr(stand_in, "_MANY_TRACES", 2)
    outcome("compiled", 3, lambda each: each.array.__iadd__(1), algo=Reading, **SMALL)
    assert "Reading.array keeps changing" in caplog.text


def test_a_change_that_cannot_be_watched_is_found_and_reported(monkeypatch, caplog):
    class Environmental(a2c.PPO):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss * sys.getrecursionlimit(), metrics

    monkeypatch.setattr(stand_in, "_AUDIT_SECONDS", 0)
    outcome("compiled", algo=Environmental, **SMALL)
    assert "cannot watch" not in caplog.text
    limit = sys.getrecursionlimit()
    try:
        outcome("compiled", 2, lambda _: sys.setrecursionlimit(2 * limit), algo=Environmental)
    finally:
        sys.setrecursionlimit(limit)
    assert "cannot watch" in caplog.text


def branch(_, loss):
    return loss if loss > 0 else 2 * loss


def through_numpy(_, loss):
    return loss * loss.detach().numpy().item()


def through_a_list(_, loss):
    return loss * torch.tensor([loss.detach(), 1.0]).sum()


def boolean_index(algorithm, loss):
    return loss + algorithm.policy.critic[0].weight[algorithm.policy.critic[0].weight > 0].sum()


def printing(_, loss):
    return print("step") or loss


def counting(algorithm, loss):
    algorithm.calls += 1
    return loss * algorithm.calls


def decaying(algorithm, loss):
    algorithm.entropy_coef *= 0.5
    return loss


def remembering(algorithm, loss):
    algorithm.latest = loss.detach()
    return loss


def python_random(_, loss):
    return loss * (2 if random.random() < 0.01 else 1)


def needing_a_float(algorithm, loss):
    return loss * round(algorithm.lr, 5)


def sampling(_, loss):
    return loss * torch.poisson(loss.detach().abs() + 5)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (branch, "reads a tensor's value"),
        (through_numpy, "reads a tensor's value"),
        (through_a_list, "reads a tensor's value"),
        (boolean_index, "shape of a tensor depends"),
        (printing, "it prints"),
        (counting, "it changes Edited.calls"),
        (decaying, "it changes Edited.entropy_coef"),
        (remembering, "it changes Edited.latest"),
        (python_random, "random numbers outside torch"),
        (needing_a_float, "tracing it raised TypeError"),
        (sampling, "distribution that tensors describe"),
    ],
)
def test_untraceable_code_runs_on_torch_and_its_line_is_named(edit, cause, monkeypatch, caplog):
    class Edited(a2c.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            self.calls = 0

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return edit(self, loss), metrics

    monkeypatch.setattr(support, "_SECONDS_TO_COMPILE", 0)
    with pytest.raises(a2c.UsageError, match=f"--engine compiled cannot run.*{cause}") as refusal:
        outcome("compiled", algo=Edited, **SMALL)
    words = str(refusal.value).partition(": ")[2].partition(" Use --engine auto")[0]
    assert f"test_changes.py:{inspect.getsourcelines(edit)[1] + 1} " in words
    ours, expected = (outcome(engine, algo=Edited, **SMALL) for engine in ("auto", "torch"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert "Using the torch engine" in caplog.text
    assert words in caplog.text


def test_code_that_becomes_untraceable_goes_on_in_torch(caplog):
    class Later(a2c.PPO):
        is_on = False

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return (loss / abs(loss.item()) if self.is_on else loss), metrics

    assert_engines_agree(algo=Later, between=lambda each: setattr(each, "is_on", True), **SMALL)
    assert caplog.text.count("Running the update step on torch") == 1


def test_the_codes_own_exception_is_shown_as_on_torch():
    class Raising(a2c.PPO):
        def loss(self, batch):
            return 1 / 0

    with pytest.raises(a2c.RunError, match=r"(?s)return 1 / 0.*ZeroDivisionError") as raised:
        tiny_run("run", algo=Raising, engine="compiled", **SMALL)
    assert str(raised.value).count("ZeroDivisionError") == 1


def test_a_gradient_that_outlasts_the_step_is_not_lost():
    class Accumulating(a2c.PPO):
        def step(self, sequences, real):
            loss, metrics = self.loss(self.minibatch(sequences, real))
            loss.backward()
            return {name: value.detach() for name, value in metrics.items()}

    with pytest.raises(a2c.UsageError, match=r"leaves a gradient on Accumulating\.policy\.actor"):
        outcome("compiled", algo=Accumulating, **SMALL)


def test_auto_goes_by_the_budget_and_the_compiler(monkeypatch, caplog):
    def engine(**settings):
        config = a2c.load_config(preset="cartpole", recurrent_policy=True, **settings)
        return check(config).engine

    assert engine(num_env_steps=10_000) == "torch"
    assert "would not repay a compile" in caplog.text
    assert engine(num_env_steps=10**7) == "compiled"
    assert "Using the compiled engine. Not the compiled one: it has no recurrent" in caplog.text
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert engine(num_env_steps=10**7) == "torch"
    assert "needs a C++ compiler, and there is no no-such-compiler" in caplog.text
    with pytest.raises(a2c.UsageError, match=r"needs a C\+\+ compiler"):
        engine(engine="compiled")


def test_a_resumed_run_keeps_its_engine():
    tiny_run("run", engine="compiled", **SMALL)
    assert a2c.resume("run", num_env_steps=512).engine == "compiled"


class Prioritised(a2c.PPO):
    weight = torch.zeros(())

    def minibatch_indices(self):
        for number, indices in enumerate(super().minibatch_indices()):
            self.weight = torch.tensor(float(number))
            yield indices

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss * (1 + self.weight), metrics | {"weight": self.weight}


def test_what_a_sampler_sets_between_steps_counts():
    settings = SMALL | {"algo": Prioritised, "num_mini_batch": 4, "engine": "compiled"}
    with a2c.Run(tiny_config(log_dir="run", **settings)) as run:
        assert next(run).metrics["weight"] == 1.5
