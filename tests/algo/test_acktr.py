import copy
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from a2c_ppo_acktr import Config, UsageError
from a2c_ppo_acktr.algo import kfac
from a2c_ppo_acktr.algo.kfac import KFAC
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.maths.kronecker import decompose
from tests.support.runs import ENVS, tiny_run, tiny_trainer, updates_of

ROWS, DAMPING = 40, 0.05


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2, stride=2, padding=1).to(memory_format=torch.channels_last)
        self.linear = nn.Linear(3 * 3 * 3, 2)
        self.log_std = nn.Parameter(torch.tensor([0.1, -0.2]))

    def forward(self, images, actions):
        means = self.linear(self.conv(images).relu_().flatten(1))
        return torch.distributions.Normal(means, self.log_std.exp()).log_prob(actions).sum(1)


def explicit_natural_gradient(model, images, actions, gradients):
    """Each layer's (G ⊗ A + damping I)⁻¹ g, from factors summed one patch at a time."""
    before = model.conv(images)
    hidden = before.relu().flatten(1)
    means = model.linear(hidden)
    likelihood = torch.distributions.Normal(means, model.log_std.exp()).log_prob(actions).sum()
    conv_deltas, linear_deltas = torch.autograd.grad(likelihood, [before, means])
    padded, places = (
        nn.functional.pad(images, (1, 1, 1, 1)),
        [(y, x) for y in range(3) for x in range(3)],
    )
    layers = {
        "conv": (
            [padded[:, :, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2].flatten(1) for y, x in places],
            [conv_deltas[:, :, y, x] for y, x in places],
        ),
        "linear": ([hidden.detach()], [linear_deltas]),
    }
    natural = {"log_std": gradients["log_std"] / (2 + DAMPING)}
    for name, (inputs, deltas) in layers.items():
        inputs = [torch.cat([each, torch.ones(len(each), 1)], 1) for each in inputs]
        a = sum(each.T @ each for each in inputs) / len(images)
        g = sum(each.T @ each for each in deltas) / len(images) / len(deltas)
        weight = gradients[f"{name}.weight"]
        joined = torch.cat([weight.flatten(1), gradients[f"{name}.bias"][:, None]], 1)
        fisher = torch.kron(g, a).double() + DAMPING * torch.eye(joined.numel())
        solved = torch.linalg.solve(fisher, joined.flatten().double()).view_as(joined).float()
        natural |= {
            f"{name}.weight": solved[:, :-1].reshape(weight.shape),
            f"{name}.bias": solved[:, -1],
        }
    return natural


@pytest.mark.parametrize("rate", [0.25, 0.1], ids=["full rate", "decayed"])
@pytest.mark.parametrize("kl_clip", [1e9, 1e-3], ids=["free", "clipped"])
def test_a_step_equals_that_of_the_explicit_kronecker_product(kl_clip, rate):
    torch.manual_seed(0)
    model, images, actions = Tiny(), torch.randn(ROWS, 2, 4, 5), torch.randn(ROWS, 2)
    advantages, live = torch.randn(ROWS), torch.arange(ROWS) % 5 > 0
    before = copy.deepcopy(model)
    settings = {"kfac_damping": DAMPING, "kfac_kl_clip": kl_clip, "kfac_momentum": 0.9}
    kfac = KFAC(model, Config(algo="acktr", **settings))
    with kfac.watching(ROWS):
        log_probs = model(images, actions)
    kfac.observe(log_probs, live.float())
    kfac.step(-(advantages * log_probs)[live].mean(), rate)

    (-(advantages * before(images, actions))[live].mean()).backward()
    gradients = {name: parameter.grad for name, parameter in before.named_parameters()}
    natural = explicit_natural_gradient(before, images[live], actions[live], gradients)
    length = 0.25**2 * sum((natural[name] * gradients[name]).sum() for name in natural)
    assert length > 1e-3
    scale = rate * (1 - 0.9) * min(1, (kl_clip / length) ** 0.5)
    for name, parameter in model.named_parameters():
        moved = (before.get_parameter(name) - parameter) / scale
        torch.testing.assert_close(moved, natural[name], rtol=1e-3, atol=1e-4)


def test_factors_are_running_averages_and_steps_have_momentum():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    settings = {"kfac_decay": 0.6, "kfac_interval": 2, "kfac_kl_clip": 1e9, "kfac_damping": 1}
    kfac = KFAC(nn.Sequential(layer), Config(algo="acktr", kfac_momentum=0.5, **settings))
    weights = []
    for x in (1.0, 3.0, 3.0):
        with kfac.watching(1):
            output = layer(torch.tensor([[x]]))[:, 0]
        kfac.observe(output, torch.ones(1))
        kfac.step(output.sum(), 1.0)
        weights.append(layer.weight.item())
    # A is 1, 5, then 6.6, and is decomposed at the first and the third step.
    velocities = [0.5 * 1 / 2, 0.125 + 0.5 * 3 / 2, 0.4375 + 0.5 * 3 / 7.6]
    assert weights == pytest.approx((-torch.tensor(velocities).cumsum(0)).tolist())


def test_a_failed_eigendecomposition_is_tried_again_in_float64(monkeypatch):
    eigh = torch.linalg.eigh

    def only_float64(matrix):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError("did not converge")
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", only_float64)
    values, vectors = decompose(torch.tensor([[4.0, 0], [0, 0]]))
    assert vectors.dtype == torch.float32 and values.tolist() == pytest.approx([2e-6, 4 + 2e-6])
    assert decompose(torch.full((2, 2), torch.nan)) is None


def test_if_that_fails_too_the_old_factors_stay(monkeypatch, caplog):
    def never(_):
        raise torch.linalg.LinAlgError("did not converge")

    with tiny_trainer(algo="acktr", kfac_interval=1) as trainer:
        trainer.start()
        updates = updates_of(trainer)
        next(updates)
        block = trainer.learners[MAIN_GROUP].algorithm.optimiser.blocks[0]
        old = copy.deepcopy(block.spectra)
        monkeypatch.setattr(torch.linalg, "eigh", never)
        assert len(list(updates)) == 3
    torch.testing.assert_close(block.spectra, old, rtol=0, atol=0)
    assert "kept the old one" in caplog.text


def test_the_model_is_the_same_as_for_the_other_algorithms():
    def weights(algo):
        with tiny_trainer(algo=algo, env_name=f"{ENVS}:pixels", lr=0, num_env_steps=64) as trainer:
            trainer.start()
            trainer.update()
            return trainer.learners[MAIN_GROUP].policy.state_dict()

    torch.testing.assert_close(weights("acktr"), weights("a2c"), rtol=0, atol=0)


def test_its_default_rate_is_its_own():
    assert Config(algo="acktr").lr == 0.25 != Config().lr
    assert Config(algo="acktr", lr=0.1).lr == 0.1


def test_it_learns_cartpole():
    sizes = {"num_processes": 32, "num_steps": 20, "num_env_steps": 40_000}
    assert tiny_run("run", algo="acktr", **sizes).mean_return > 100  # random play scores 22


class Folding(nn.Sequential):
    def __init__(self, shapes):
        super().__init__(nn.Linear(2, 3))

    def forward(self, inputs):
        return super().forward(inputs["vector"].reshape(-1, 2)).view(-1, 6)


class Normed(nn.LayerNorm):
    def __init__(self, shapes):
        super().__init__(shapes["vector"])

    def forward(self, inputs):
        return super().forward(inputs["vector"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrent_policy": True}, "steps in time"),
        ({"encoder": f"{__name__}:Normed"}, "encoder.weight"),
        ({"encoder": f"{__name__}:Folding"}, "encoder.0 to be used once.*first axis"),
        (
            {
                "env_name": f"{ENVS}:pixels",
                "frame_stack": 1000,
                "env_kwargs": {"shape": [36, 36, 3]},
            },
            "ACKTR needs .* of memory",
        ),
    ],
)
def test_what_it_cannot_train_is_refused_with_the_reason(settings, message):
    with pytest.raises(UsageError, match=message):
        tiny_run("run", algo="acktr", **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize("shape", [{}, {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1)}])
def test_patches_are_those_of_torch_s_unfold(shape):
    layer, images = torch.nn.Conv2d(3, 2, (3, 4), **shape), torch.randn(5, 3, 11, 13)
    expected = torch.nn.functional.unfold(images, (3, 4), **shape).mT
    assert kfac._windows(images, layer).equal(expected)


def test_the_solver_is_loaded_before_any_group_s_thread_can_call_it(monkeypatch):
    threads, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda x: threads.append(threading.current_thread()) or eigh(x)
    )
    with tiny_trainer(algo="acktr"):
        assert threads == [threading.current_thread()]
