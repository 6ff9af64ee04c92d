import math

import pytest
import torch
from scipy import integrate, stats
from torch import distributions as theirs
from torch.testing import assert_close

from a2c_ppo_acktr.core.types import ActionLayout
from a2c_ppo_acktr.maths.continuous import Beta, Normal, SquashedNormal, StateDependentNoise
from a2c_ppo_acktr.maths.distributions import ActionDistribution, draw_noise

ROWS = 20_000
CENTRE, RADIUS = torch.tensor([0.0, 3.5]), torch.tensor([0.4, 1.5])


def rows(*values):
    return torch.tensor(values).expand(ROWS, -1)


def normals(width):
    return torch.randn(ROWS, width, generator=torch.Generator().manual_seed(0))


def squashed(shift):
    mean, log_std = rows(0.7 + shift, -1.0), torch.tensor([-1.0, 0.2 + shift])
    inner = theirs.Normal(mean.double(), log_std.exp().double())
    stretch = [theirs.TanhTransform(), theirs.AffineTransform(CENTRE, RADIUS)]
    reference = theirs.TransformedDistribution(inner, stretch)
    return SquashedNormal(mean, log_std, CENTRE, RADIUS), reference, inner, 2


def beta(shift):
    shapes = rows(1.0 + shift, 30.0), rows(1.3, 4.0 + shift)
    inner = theirs.Beta(*(each.double() for each in shapes))
    stretch = theirs.AffineTransform(CENTRE - RADIUS, 2 * RADIUS)
    reference = theirs.TransformedDistribution(inner, stretch)
    return Beta(*shapes, CENTRE, RADIUS), reference, inner, 2 * Beta.NORMALS


def state_std(shift):
    mean, log_std = rows(0.7 + shift, -1.0), rows(-1.0, 0.2 + shift)
    reference = theirs.Normal(mean.double(), log_std.exp().double())
    return Normal(mean, log_std), reference, reference, 2


def gsde(shift):
    mean, features = rows(0.7 + shift, -1.0), rows(0.5, -2.0, 1.0 + shift)
    scales = torch.tensor([[0.1, 0.4], [0.2, 0.5], [0.3, 0.6]])
    std = (features[:, :, None] * scales).norm(dim=1)
    reference = theirs.Normal(mean.double(), std.double())
    return StateDependentNoise(mean, features, scales.log()), reference, reference, 6


@pytest.mark.parametrize("make", [squashed, beta, state_std, gsde])
def test_it_agrees_with_torchs_and_samples_as_it_says(make):
    (ours, reference, inner, width), (other, _, other_inner, _) = make(0), make(0.3)
    values = ours.sample(normals(width))
    usual = slice(0, 300)  # the rarest draws lie at the edge of what float32 can tell
    expected = reference.log_prob(values.double()).float()
    assert_close(ours.log_prob(values)[usual], expected[usual], rtol=0, atol=2e-3)
    assert_close(ours.entropy()[0], -expected.mean(0), rtol=0, atol=0.03)
    # A one-to-one map leaves the divergence as it is.
    divergence = theirs.kl_divergence(inner, other_inner).float()
    assert_close(ours.kl(other), divergence, rtol=0, atol=1e-4)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        drawn = reference.sample()
    for column in range(2):
        assert stats.ks_2samp(values[:, column], drawn[:, column]).pvalue > 0.001
    middle = ours.sample(torch.zeros(ROWS, width))[0]
    assert_close(middle, values.median(0).values, rtol=0, atol=0.03)


def test_the_entropy_of_a_beta_is_torchs():
    ours, _, inner, _ = beta(0)
    expected = inner.entropy().float() + (2 * RADIUS).log()
    assert_close(ours.entropy(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("mean", "std"), [(0, 0.05), (0.7, 1), (-3, 2), (9, 0.3)])
def test_the_entropy_of_a_tanh_is_its_integral(mean, std):
    def term(u):
        log_density = stats.norm.logpdf(u, mean, std) + 2 * math.log(math.cosh(u)) - math.log(1.5)
        return -stats.norm.pdf(u, mean, std) * log_density

    ours = SquashedNormal(
        torch.tensor([[float(mean)]]), torch.tensor([math.log(std)]), CENTRE[1], RADIUS[1]
    )
    expected, _ = integrate.quad(term, mean - 10 * std, mean + 10 * std)
    assert ours.entropy().item() == pytest.approx(expected, abs=1e-4)


def test_a_saturated_tanh_has_the_mass_of_its_tail_and_finite_gradients():
    mean = torch.tensor([[20.0, -6.0, 0.0]], requires_grad=True)
    log_std = torch.tensor([-2.0, 0.0, -16.0], requires_grad=True)
    ours = SquashedNormal(mean, log_std, torch.zeros(3), torch.ones(3))
    found = ours.log_prob(torch.tensor([[1.0, -1.0, 0.0]]))
    tail = stats.norm.logcdf(6 - math.atanh(1 - 1e-5))
    assert found[0, :2].tolist() == pytest.approx([0, tail], abs=1e-3)
    found.sum().backward()
    assert mean.grad[0, 0] == 0 and torch.cat([mean.grad[0], log_std.grad]).isfinite().all()


def test_gsde_is_sb3s():
    sb3 = pytest.importorskip("stable_baselines3.common.distributions")
    ours, features = gsde(0)[0], rows(0.5, -2.0, 1.0)
    log_scales = torch.tensor([[0.1, 0.4], [0.2, 0.5], [0.3, 0.6]]).log()
    reference = sb3.StateDependentNoiseDistribution(2)
    reference.proba_distribution_net(3)
    reference.exploration_matrices = normals(6).view(-1, 3, 2) * log_scales.exp()
    values = reference.proba_distribution(ours.mean, log_scales, features).sample()
    assert_close(ours.sample(normals(6)), values)
    assert_close(ours.log_prob(values).sum(1), reference.log_prob(values))
    assert_close(ours.entropy().sum(1), reference.entropy())


def test_a_hybrid_masked_distribution_agrees_with_torchs_and_samples_as_it_says():
    layout, mask = ActionLayout((3, 2), 2, masked=True), rows(True, False, True, True, True)
    normal, reference, *_ = state_std(0)
    ours = ActionDistribution(layout, rows(0.5, 9.0, -0.5, 1.0, 0.0), mask, normal)
    noise = torch.empty(ROWS, 7)
    draw_noise(noise, layout, torch.Generator().manual_seed(0))
    actions = ours.sample(noise)

    first = theirs.Categorical(logits=torch.tensor([0.5, -math.inf, -0.5]))
    second = theirs.Categorical(logits=torch.tensor([1.0, 0.0]))
    expected = first.log_prob(actions[:, 0]) + second.log_prob(actions[:, 1])
    expected += reference.log_prob(actions[:, 2:]).sum(1)
    assert_close(ours.log_prob(actions), expected)
    entropy = first.entropy() + second.entropy() + reference.entropy()[0].sum().float()
    assert_close(ours.entropy()[0], entropy)
    shares = actions[:, 0].long().bincount() / ROWS
    assert shares[1] == 0
    assert_close(shares, first.probs, rtol=0, atol=0.01)
    assert_close(actions[:, 2:].std(0), reference.stddev[0].float(), rtol=0.02, atol=0)
    assert ours.sample(torch.zeros(ROWS, 7))[0].tolist() == pytest.approx([0, 0, 0.7, -1])

    other_normal, other_reference, *_ = state_std(0.3)
    other = ActionDistribution(layout, torch.zeros(ROWS, 5), mask, other_normal)
    divergence = 2 * math.log(2) - first.entropy() - second.entropy()  # from even odds
    divergence += theirs.kl_divergence(reference, other_reference)[0].sum()
    assert_close(ours.kl(other)[0], divergence)


def test_held_noise_changes_only_every_so_many_steps():
    layout, generator = ActionLayout((2,), 1, normals=3, hold=4), torch.Generator().manual_seed(0)
    rollout, stepwise = torch.zeros(10, 2, 5), torch.zeros(2, 5)
    draw_noise(rollout, layout, generator)
    steps = [draw_noise(stepwise, layout, generator, t) or stepwise.clone() for t in range(10)]
    for noise in (rollout, torch.stack(steps)):
        changed = noise[1:] != noise[:-1]
        assert changed[..., :2].all() and (noise[:, 0] != noise[:, 1]).all()
        assert changed[..., 2:].flatten(1).any(1).nonzero().flatten().tolist() == [3, 7]
