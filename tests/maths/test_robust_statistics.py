"""Running statistics in any units, with glitches, dead features and real changes."""

import pytest
import torch

from a2c_ppo_acktr.maths.moments import RobustMeanStd, RobustReturnStatistics

ROWS = 80


def noise(seed, width=1):
    return torch.randn(ROWS, width, generator=torch.Generator().manual_seed(seed))


def fed(batches, kept=(False,)):
    moments = RobustMeanStd(torch.tensor(kept))
    for batch in batches:
        moments.add(batch, torch.ones(len(batch)))
    return moments


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_ordinary_values_get_their_exact_moments_in_any_units(unit):
    batches = [(noise(seed) + 300) * unit for seed in range(5)]
    moments, rows = fed(batches), torch.cat(batches).double()
    assert moments.mean.item() == pytest.approx(rows.mean().item(), rel=1e-12)
    assert moments.std().item() == pytest.approx(rows.std(correction=0).item(), rel=1e-9)


@pytest.mark.parametrize("glitchy", [[0], [7], [3, 12]])
def test_a_glitch_does_no_lasting_harm(glitchy):
    batches = [noise(seed) for seed in range(20)]
    for index in glitchy:
        batches[index][30:34] = -1e30
    assert 0.9 < fed(batches).std() < 1.5


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1, 1e6)])
def test_a_real_change_is_followed_at_once(scale, shift):
    batches = [noise(seed) for seed in range(9)] + [noise(9) * scale + shift]
    expected = torch.cat(batches).double().std(correction=0).item()
    assert fed(batches).std().item() == pytest.approx(expected)


def test_a_feature_that_never_varied_stays_small_when_it_moves():
    still = [torch.full((100_000, 1), 0.1)]
    assert not fed(still).standardise(noise(0)).any()
    assert fed([*still, noise(0) + 0.1]).standardise(noise(1) + 0.1).std() < 4


def test_a_rare_event_is_seen_once_it_recurs_even_after_a_glitch():
    event = (torch.arange(ROWS) == 5).float()[:, None]
    assert 1 < fed([1e9 * event, 0 * event, event]).standardise(torch.ones(1)) < 20


def test_flags_pass_through_and_dead_rows_do_not_count():
    moments, rows = fed([], kept=(True, False)), noise(0, 2)
    moments.add(rows, torch.zeros(ROWS))
    assert moments.standardise(rows).equal(rows)
    moments.add(torch.cat([rows * 1e9, rows]), torch.arange(2 * ROWS) >= ROWS)
    flags, numbers = moments.standardise(rows).T
    assert flags.equal(rows[:, 0]) and numbers.std(correction=0) == pytest.approx(1)


def scaled(statistics, rewards):
    """For episodes of one step, whose sums are their rewards."""
    sums = statistics.screen(rewards.double())
    statistics.add(sums.view(-1, 1), torch.ones(rewards.numel()))
    return statistics.scale(rewards)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_rewards_are_scaled_alike_in_any_units(unit):
    found, expected = (scaled(RobustReturnStatistics(), noise(0, 4) * x) for x in (unit, 1))
    torch.testing.assert_close(found, expected)


def test_one_wild_reward_keeps_its_rank_and_leaves_the_others_their_size():
    statistics, wild = RobustReturnStatistics(), noise(0, 4)
    wild[9, :2] = torch.tensor([-1e6, -2e6])
    first = scaled(statistics, wild)
    assert -30 < first[9, 1] < first[9, 0] < first[10:].min()
    assert 0.7 < scaled(statistics, noise(1, 4)).std() < 1.1


@pytest.mark.parametrize("usual", [0, 0.01])
def test_large_rare_rewards_keep_their_order_and_then_their_ratio(usual):
    statistics, rewards = RobustReturnStatistics(), torch.full((1000, 2), float(usual))
    rewards[-1] = torch.tensor([70, 100])
    low, high = scaled(statistics, rewards)[-1]
    assert 0 < low < high
    low, high = scaled(statistics, rewards)[-1]
    assert low / high == pytest.approx(0.7)
