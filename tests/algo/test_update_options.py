"""The adaptive rate, SPO, the minibatch's size, weight decay and Muon, against known answers."""

import pytest
import torch
from torch import nn

from a2c_ppo_acktr.algo.muon import muon_step, orthogonalised
from a2c_ppo_acktr.algo.optimiser import TorchOptimiser
from a2c_ppo_acktr.maths.losses import spo_surrogate
from a2c_ppo_acktr.maths.schedules import adapted
from tests.support.runs import progress, tiny_run


@pytest.mark.parametrize(
    ("lr", "kl", "then"),
    [(3e-3, 0.03, 2e-3), (2e-3, 0.004, 3e-3), (1e-3, 0.01, 1e-3), (9e-3, 0, 1e-2), (1e-5, 1, 1e-5)],
)
def test_the_rate_adapts_within_its_bounds(lr, kl, then):
    assert adapted(lr, kl, 0.01) == pytest.approx(then)


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_a_run_follows_the_adapted_rate(engine):
    tiny_run("run", lr=1e-4, lr_schedule="adaptive", desired_kl=1, log_interval=1, engine=engine)
    rates = [float(row["lr"]) for row in progress("run")]
    assert rates == pytest.approx([1e-4 * 1.5**power for power in range(4)])


def test_spo_pulls_each_ratio_to_the_edge_that_its_advantage_favours():
    ratios, advantages = (
        torch.tensor([1.2, 0.8, 1.0, 2.0], requires_grad=True),
        torch.tensor([3.0, -2, 3, 3]),
    )
    spo_surrogate(ratios, advantages, 0.2).sum().backward()
    torch.testing.assert_close(ratios.grad, torch.tensor([0.0, 0, -3, 12]))


@pytest.mark.parametrize(("size", "count"), [(16, 4), (20, 4), (1000, 1)])
def test_a_minibatchs_size_sets_their_number(size, count):
    by_size = tiny_run("size", minibatch_size=size).weights_sha256
    assert by_size == tiny_run("count", num_mini_batch=count).weights_sha256


def test_weight_decay_is_adamws_on_the_matrices():
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    optimiser = TorchOptimiser(ours, "adam", 1e-8, weight_decay=0.5)
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, 0.1, weight_decay=0.5)
    for _ in range(3):
        optimiser.step(ours(torch.eye(3)).square().sum(), 0.1)
        adamw.zero_grad()
        theirs(torch.eye(3)).square().sum().backward()
        adamw.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_muon_steps_as_torchs_does_but_for_its_rounding(shape):
    gradients = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(orthogonalised(gradients[0]))
    assert values.min() > 0.6 and values.max() < 1.25
    ours, theirs = (nn.Parameter(torch.zeros(shape)) for _ in range(2))
    momentum = torch.zeros(shape)
    torchs = torch.optim.Muon([theirs], 0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        theirs.grad = gradient.clone()
        muon_step(ours.detach(), gradient, momentum, torch.tensor(0.1))
        torchs.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
