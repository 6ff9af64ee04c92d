"""Whatever changes between updates counts, and code that cannot be recorded runs on torch."""

import inspect
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.algo.acktr import ACKTR
from a2c_ppo_acktr.engines import jit
from a2c_ppo_acktr.maths import losses
from tests.support.engines import assert_engines_agree, outcome
from tests.support.runs import tiny_config, tiny_run

FACTOR = 1.0
SMALL = {"hidden_sizes": (), "ppo_epoch": 1, "num_steps": 32, "num_processes": 2}


class Reading(a2c.PPO):
    shared = 1.0

    def __init__(self, *args):
        super().__init__(*args)
        self.power, self.is_on, self.unread = 2, False, 0
        self.table, self.array, self.scale = {"a": [1.0]}, np.ones(5000), torch.ones(())

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        factor = FACTOR * self.shared * self.table["a"][0] * float(self.array[0]) * self.scale
        factor = (
            factor * float(os.environ.get("FACTOR", 1)) * torch.as_tensor(self.array)[-1].float()
        )
        extra = self.policy.value(batch.inputs).pow(self.power).mean()
        return factor * loss + (-extra if self.is_on else extra), metrics


def _twice(algorithm, *rows):
    a2c.PPO.step(algorithm, *rows)
    return a2c.PPO.step(algorithm, *rows)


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
    "end of an array": lambda each, _: each.array[-1:].fill(3),
    "environment variable": lambda _, patch: patch.setenv("FACTOR", "3"),
    "our own table": lambda _, patch: patch.setitem(
        losses.SURROGATES, "clip", losses.spo_surrogate
    ),
    "gradient hook": lambda each, _: each.policy.actor[0].weight.register_hook(torch.zeros_like),
    "backward hook": lambda each, _: each.policy.actor[0].register_full_backward_pre_hook(
        lambda _, slopes: (-slopes[0],)
    ),
    "step": lambda _, patch: patch.setattr(Reading, "step", _twice, raising=False),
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


def test_what_a_gradient_hook_reads_counts():
    def run(engine):
        strength = []

        def change(algorithm):
            if not strength:
                algorithm.policy.actor[0].weight.register_hook(lambda x: x * (-1) ** len(strength))
            strength.append(1)

        return outcome(engine, 4, change, **SMALL)

    torch.testing.assert_close(run("compiled"), run("torch"), rtol=1e-5, atol=1e-5)


def test_a_new_number_needs_no_new_recording(monkeypatch, caplog):
    names, record = [], jit.Jit._record
    monkeypatch.setattr(
        jit.Jit, "_record", lambda *args: names.append(args[0].name) or record(*args)
    )

    def change(algorithm):
        algorithm.unread += 1
        algorithm.value_loss_coef *= 0.9
        algorithm.table["a"][0] += 1

    outcome("compiled", 4, change, algo=Reading, lr_schedule="linear", **SMALL)
    assert names.count("the update step") == names.count("acting") == 1
    monkeypatch.setattr(jit, "_MANY_RECORDINGS", 2)
    outcome("compiled", 3, lambda x: setattr(x, "power", x.power + 1), algo=Reading, **SMALL)
    assert "Recording the update step again and again" in caplog.text
    assert "pow(self.power)" in caplog.text


def test_a_stock_run_sees_a_change_to_its_attributes(monkeypatch):
    """As an edit to our own source would make it, where none of the user's code runs."""
    schedule = a2c.PPO.schedule

    def annealing(self, progress):
        schedule(self, progress)
        self.entropy_coef = 10 * progress

    annealing.__module__ = a2c.PPO.__module__
    monkeypatch.setattr(a2c.PPO, "schedule", annealing)
    runs = [
        tiny_run(engine, engine=engine, log_interval=1, **SMALL) for engine in ("compiled", "torch")
    ]
    torch.testing.assert_close(
        *(
            torch.load(sorted((x.run_dir / "checkpoints").iterdir())[-1])["policies"]["agent"][
                "weights"
            ]
            for x in runs
        )
    )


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
    algorithm.latest = [loss.detach()]
    return loss


def python_random(_, loss):
    return loss * (2 if random.random() < 0.01 else 1)


def listing(algorithm, loss):
    algorithm.history.append(1)
    return loss


def in_an_array(algorithm, loss):
    algorithm.counts[3] += 1
    return loss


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
        (python_random, "it changes the state of random"),
        (listing, "it changes Edited.history"),
        (in_an_array, "it changes Edited.counts"),
    ],
)
def test_unrecordable_code_runs_on_torch_and_its_line_is_named(edit, cause, caplog):
    class Edited(a2c.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            self.calls, self.history, self.counts = 0, [], np.zeros(9)

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            counts = self.calls + len(self.history) + self.counts.sum()
            return edit(self, loss), metrics | {"counts": counts}

    assert_engines_agree(algo=Edited, **SMALL)
    (notice,) = [line for line in caplog.text.splitlines() if "on torch" in line]
    assert "Running the update step on torch" in notice and cause in notice
    assert f"test_changes.py:{inspect.getsourcelines(edit)[1] + 1} " in notice


def test_code_that_becomes_unrecordable_goes_on_in_torch(caplog):
    class Later(a2c.PPO):
        is_on = False

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return (loss / abs(loss.item()) if self.is_on else loss), metrics

    assert_engines_agree(
        algo=Later, updates=3, between=lambda each: setattr(each, "is_on", True), **SMALL
    )
    assert caplog.text.count("Running the update step on torch") == 1


def test_the_codes_own_exception_is_shown_as_on_torch():
    class Raising(a2c.PPO):
        def loss(self, batch):
            return 1 / 0

    with pytest.raises(a2c.RunError, match=r"(?s)return 1 / 0.*ZeroDivisionError") as raised:
        tiny_run("run", algo=Raising, engine="compiled", **SMALL)
    assert str(raised.value).count("ZeroDivisionError") == 1


def test_an_index_out_of_range_raises_as_on_torch():
    class Looking(a2c.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            self.table, self.place = torch.ones(5), torch.zeros(1, dtype=torch.long)

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            self.place.add_(1)
            return loss * self.table[self.place].sum(), metrics

    with pytest.raises(
        a2c.RunError, match=r"(?s)self.table\[self.place\].*IndexError.*out of bounds"
    ):
        tiny_run("run", algo=Looking, engine="compiled", **SMALL)


def test_a_function_that_went_over_to_torch_stays_there_after_a_resume():
    def run(folder, updates):
        settings = SMALL | {"algo": Fickle, "engine": "compiled", "num_env_steps": 384}
        with a2c.Run(tiny_config(log_dir=folder, resume=Path(folder).exists(), **settings)) as run:
            for _ in range(updates):
                next(run)
        return run.summary.weights_sha256

    run("broken", 4)
    assert run("broken", 2) == run("whole", 6)


class Fickle(a2c.PPO):
    def schedule(self, progress):
        self.reads = 0.1 < progress < 0.45

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return (loss / abs(loss.item()) if self.reads else loss), metrics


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


class Diverging(a2c.PPO):
    def schedule(self, progress):
        super().schedule(progress)
        self.entropy_coef = float("nan") if progress > 0.4 else 0.0


def test_a_nan_is_named_and_reaches_no_checkpoint():
    settings = {"algo": Diverging, "engine": "compiled", "num_env_steps": 256, "save_interval": 1}
    with pytest.raises(a2c.RunError, match=r"NaN or infinite in update 3: .*grad_norm is nan"):
        tiny_run("run", **SMALL | settings)
    files = sorted(Path("run/checkpoints").glob("*.pt"))
    assert len(files) > 2
    for file in files:
        assert all(
            x.isfinite().all() for x in torch.load(file)["policies"]["agent"]["weights"].values()
        )


class Rewiring(ACKTR):
    def loss(self, batch):
        now = self.policy.evaluate(batch.inputs, batch.actions).log_probs.detach()
        torch.testing.assert_close(now, batch.log_probs)
        self.policy.actor[1] = nn.ReLU()
        return super().loss(batch)


def test_what_a_step_that_is_never_recorded_changes_counts_in_acting():
    settings = {"algo": Rewiring, "engine": "compiled", "normalize_obs": False, "actor_gain": 1.0}
    assert tiny_run("run", **settings).env_steps == 256
