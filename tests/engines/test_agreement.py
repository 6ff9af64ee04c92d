"""The compiled engine against the torch one, over whole updates."""

import argparse
import itertools
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.engines.choice import make_engine
from a2c_ppo_acktr.engines.cpu.machine import this_machine
from a2c_ppo_acktr.engines.recording import Recording
from tests.support.demonstrations import GAIL, padded
from tests.support.engines import assert_engines_agree, outcome
from tests.support.runs import ENVS, ROOT, tiny_run, tiny_trainer

FARM = {
    "env_backend": "pettingzoo",
    "env_name": "tests.support.games:Farm",
    "num_processes": 2,
    "num_steps": 5,
}
LSTM = {"recurrent_policy": True, "recurrent_cell": "lstm", "recurrent_size": 8}
COVERED = {
    "masks": {"env_name": f"{ENVS}:vectors", "env_kwargs": {"masked": True}, "frame_stack": 3},
    "hybrid": {"env_name": f"{ENVS}:nested", "critic_keys": ("secret",), "num_lanes": 2},
    "images": {"env_name": f"{ENVS}:pixels", "env_kwargs": {"shape": (8, 8, 3)}},
    "a2c": {"algo": "a2c", "env_name": "Pendulum-v1", "num_steps": 5, "lr_schedule": "linear"},
    "acktr": {"algo": "acktr", "lr": 0.01},
    "uneven": {"num_mini_batch": 3, "advantage_norm": "minibatch", "clip_schedule": "linear"},
    "adaptive": {"lr_schedule": "adaptive", "surrogate": "spo", "recompute_advantages": True},
    "muon": {"optimiser": "muon", "weight_decay": 0.1, "lr_schedule": "linear"},
    "layers": {"activation": "elu", "layer_norm": True, "critic_hidden_sizes": (5,)},
    **{
        name: {"env_name": "Pendulum-v1", "distribution": name, "hidden_sizes": (8,)}
        for name in ("state-std", "tanh", "beta", "gsde")
    },
    "own network": {"env_name": "tests.policy.envs:Hybrid", "network": "tests.policy.networks:Own"},
    "example: surrogate": {"algo": "examples.surrogate:Rollback", "lr": 0.003},
    "example: rnd": {"reward_transform": ["examples.rnd:RND"]},
    "example: ppg": {"algo": "examples.ppg:Phasic", "algo_kwargs": {"interval": 1}},
    "lstm": LSTM | {"chunk_length": 5},
    "gru": {"recurrent_policy": True, "recurrent_size": 8},
    "tensor": {"env_backend": "tensor"},
    "agents": FARM,
    "some agents, with memory": FARM | LSTM | {"learn_slots": 3},
    "gail": GAIL | {"gail_batch_size": 4, "gail_epoch": 1},
}


@pytest.mark.parametrize("name", COVERED)
def test_whole_updates_agree(name, caplog, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    torch.save(padded(), "demos.pt")
    assert_engines_agree(**COVERED[name])
    assert "on torch" not in caplog.text


STOCK = COVERED.keys() - {"acktr", "own network", "example: rnd", "example: ppg", "gail"}


@pytest.mark.parametrize("settings", [{}, {"env_backend": "tensor"}, LSTM], ids=str)
def test_a_run_without_the_users_code_does_not_run_its_python_again(settings):
    def comparisons(steps):
        compare = Recording._compare
        with patch.object(Recording, "_compare", autospec=True, side_effect=compare) as spy:
            tiny_run(f"run{steps}", engine="compiled", num_env_steps=steps, **settings)
        return spy.call_count

    assert 0 < comparisons(128) == comparisons(384)  # they belong to the recording alone


@pytest.mark.parametrize("name", sorted(STOCK - {"agents", "some agents, with memory"}))
def test_stock_runs_stay_native(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    with tiny_trainer(engine="compiled", **COVERED[name]) as trainer:
        trainer.start()
        trainer.update()
        assert [each.player.storage.engine.is_portable for each in trainer.learners.values()] == [
            True
        ]


def test_time_limits_in_short_rollouts_agree():
    time_limit = {"env_name": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 12}}
    assert_engines_agree(algo="a2c", num_steps=5, updates=4, **time_limit)


class Curious(a2c.PPO):
    """Has a head for the main optimiser, a network with its own, and a phase between updates."""

    def __init__(self, *args):
        super().__init__(*args)
        self.head = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 1))
        self.rare, self.model = nn.Linear(4, 1), nn.Linear(6, 1)
        self.own = torch.optim.AdamW(self.model.parameters(), 1e-2)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        errors = self.head(batch.inputs.obs["vector"][:, 0])[:, 0] - batch.returns
        likelihood = torch.distributions.Normal(errors, 2.0).log_prob(torch.tensor(0.5))
        return loss - likelihood.mean(), metrics | {"errors": errors, "version": 2}

    def step(self, sequences, real):
        batch = self.minibatch(sequences, real)
        chosen = nn.functional.one_hot(batch.actions[:, 0].long(), 2)
        self.own.zero_grad()
        inputs = torch.cat([batch.inputs.obs["vector"][:, 0], chosen], 1)
        self.model(inputs).square().mean().backward()
        self.own.step()
        return super().step(sequences, real)

    def update(self, progress):
        metrics = super().update(progress)
        inputs = self.storage.inputs(torch.arange(8))
        errors = self.policy.value(inputs) - self.rare(inputs.obs["vector"]).flatten()
        self.optimise(errors.square().mean(), {})
        self.own.param_groups[0]["lr"] /= 2
        return metrics


class Noisy(a2c.PPO):
    def loss(self, batch):
        noise = torch.randn_like(batch.returns) + torch.rand(1, generator=self.generator)
        advantages = nn.functional.dropout(batch.advantages, 0.3)
        return super().loss(batch._replace(returns=batch.returns + noise, advantages=advantages))


class Branching(a2c.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.weight, self.average = 0.3, torch.zeros(())

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        self.average.lerp_(loss.detach(), 0.1)
        if self.weight > 0.2:
            loss = loss * torch.tensor([self.weight, 1.0]).sum()
        return loss, metrics

    def schedule(self, progress):
        super().schedule(progress)
        self.weight -= 0.06


class Averaging(a2c.PPO):
    """It gives an attribute a new tensor in each step."""

    def __init__(self, *args):
        super().__init__(*args)
        self.average = torch.ones(())

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        self.average = 0.9 * self.average + loss.detach().abs()
        return loss / self.average, metrics | {"average": self.average}


class Unlowered(a2c.PPO):
    """The compiler has neither sorting nor a draw whose parameters are tensors."""

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        worst = self.policy.value(batch.inputs).sort().values[:3].mean()
        return loss - worst * torch.poisson(batch.weights + 5).mean(), metrics


class Accumulating(a2c.PPO):
    """It adds up the gradients of an epoch, and steps once."""

    def step(self, sequences, real):
        loss, metrics = self.loss(self.minibatch(sequences, real))
        loss.backward()
        return {name: value.detach() for name, value in metrics.items()}

    @torch.no_grad()
    def descend(self):
        for parameter in self.policy.parameters():
            if parameter.grad is not None:
                parameter -= 0.01 * parameter.grad
                parameter.grad = None

    def epoch(self):
        metrics = super().epoch()
        self.descend()
        return metrics


@pytest.mark.parametrize("kind", [Curious, Noisy, Branching, Averaging, Unlowered, Accumulating])
def test_a_users_algorithm_agrees(kind, caplog):
    assert_engines_agree(algo=kind, updates=3)
    assert "on torch" not in caplog.text


class Unweighted(a2c.PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + self.policy.value(batch.inputs).square().mean(), metrics


def test_a_loss_that_ignores_the_weights_is_given_no_padding(caplog):
    assert_engines_agree(algo=Unweighted, **FARM)
    assert "cannot be padded" in caplog.text


class Weighted(a2c.PPO):
    def __init__(self, *args, weight=1.0):
        super().__init__(*args)
        self.weight = weight

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + self.weight * sum(p.sum() for p in self.policy.parameters()), metrics


def test_a_sweep_over_numbers_compiles_once():
    outcome("compiled", algo=Weighted, updates=1)
    kernels = len(this_machine().compile([]))
    numbers = {"seed": 5, "lr": 0.01, "entropy_coef": 0, "max_grad_norm": 3, "clip_param": 0.1}
    numbers |= {"eps": 1e-7, "gamma": 0.9, "lr_schedule": "cosine"}
    assert_engines_agree(algo=Weighted, algo_kwargs={"weight": 0.25}, **numbers)
    assert len(this_machine().compile([])) == kernels


def test_the_gradients_can_be_read_after_an_update():
    found = {"compiled": [], "torch": []}
    for engine, gradients in found.items():
        outcome(
            engine, 1, lambda x, kept=gradients: kept.append(x.policy.actor[0].weight.grad.clone())
        )
    torch.testing.assert_close(found["compiled"], found["torch"], rtol=1e-4, atol=1e-6)


def under_inference_mode(x, _):
    with torch.inference_mode():
        return (x > 0).float().sum() + x.t().reshape(-1)[3]


def checkpointed_dropout(x, held):
    outputs = checkpoint(lambda x: nn.functional.dropout(held.layer(x)), x, use_reentrant=False)
    return torch.autograd.grad(outputs.square().sum(), held.layer.weight)


def reseeded(x, held):
    return x + torch.randn(x.shape, generator=held.generator.manual_seed(3))


def fused_optimiser(x, held):
    held.layer(x).square().sum().backward()
    held.optimiser.step()
    held.optimiser.zero_grad()
    return held.layer.weight * 1


def numpy_in_a_hook(x, held):
    outputs = held.layer(x)
    outputs.register_hook(lambda slopes: slopes / float(np.abs(slopes.numpy()).sum()))
    return torch.autograd.grad(outputs.square().sum(), held.layer.weight)


def small_whole_numbers(x, _):
    flags = (x > 0).to(torch.uint8) * 200
    return 1.0 - flags, flags.sigmoid(), x.add(flags, alpha=2), x.addcmul(flags, flags, value=2)


def counting_in_a_namespace(x, held):
    held.arguments.calls += 1
    return x, held.arguments.calls


def counting_in_slots(x, held):
    held.slots.total = held.slots.total + x.sum()
    return held.slots.total


def appending_later(x, held):
    if held.is_on:
        held.history.append(x.sum())
    return x * 2


def split_by_values(x, _):
    return x.flatten().tensor_split((x[0, :1] > 0).long() + 1)[0].sum()


class Slots:
    __slots__ = ("total",)


@pytest.mark.parametrize(
    "function",
    [
        *(under_inference_mode, checkpointed_dropout, reseeded, fused_optimiser, numpy_in_a_hook),
        *(small_whole_numbers, counting_in_a_namespace, counting_in_slots, appending_later),
        *(split_by_values, lambda x, held: x * next(held.counter)),
    ],
)
def test_awkward_code_gives_what_torch_gives(function):
    def results(engine):
        torch.manual_seed(0)
        held = SimpleNamespace(layer=nn.Linear(4, 4), slots=Slots(), is_on=False, history=[])
        held.slots.total, held.arguments = torch.zeros(()), argparse.Namespace(calls=0)
        held.optimiser = torch.optim.AdamW(held.layer.parameters(), fused=True)
        held.generator = torch.Generator().manual_seed(3)
        if function.__name__ == "<lambda>":
            held.counter = itertools.count()
        fast, found = (
            make_engine(engine, torch.device("cpu")).jit(lambda x: function(x, held), "it"),
            [],
        )
        for call in range(5):
            held.is_on = call >= 2
            held.layer.bias.grad = torch.ones(4) if call == 3 else held.layer.bias.grad
            found.append(fast(torch.randn(3, 4)))
        return found, list(held.history), held.layer.bias

    torch.testing.assert_close(results("compiled"), results("torch"), rtol=1e-5, atol=1e-5)


def test_an_attribute_that_the_step_replaces_reaches_the_advantages():
    class Shifted(a2c.ActorCritic):
        def __init__(self, *args):
            super().__init__(*args)
            self.shift = torch.zeros(())

        def value(self, inputs):
            return super().value(inputs) + self.shift

    class Shifting(a2c.PPO):
        def loss(self, batch):
            self.policy.shift = 0.5 * self.policy.shift + batch.returns.mean()
            return super().loss(batch)

    assert_engines_agree(algo=Shifting, network=Shifted, recompute_advantages=True, ppo_epoch=3)


def test_a_check_that_returns_nothing_still_raises():
    fast = make_engine("compiled", torch.device("cpu")).jit(torch.linalg.cholesky, "a factor")
    fast(torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(2))
