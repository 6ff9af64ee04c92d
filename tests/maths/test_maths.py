import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from a2c_ppo_acktr.maths.losses import clipped_surrogate, clipped_value_error
from a2c_ppo_acktr.maths.moments import RunningMeanStd, explained_variance, standardise
from a2c_ppo_acktr.maths.schedules import scheduled


@given(st.integers(0, 10**6), st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_live_rows(seed, sizes):
    generator = np.random.default_rng(seed)
    moments, kept = RunningMeanStd(3), [np.zeros((0, 3))]
    for size in [40, *sizes]:
        rows, live = generator.normal(2, 3, (size, 3)), generator.random(size) < 0.7
        moments.add(torch.tensor(rows), torch.tensor(live))
        kept.append(rows[live])
    np.testing.assert_allclose(moments.mean, np.concatenate(kept).mean(0), atol=1e-4)
    np.testing.assert_allclose(moments.variance, np.concatenate(kept).var(0), rtol=1e-4)


def test_standardise_uses_the_sample_deviation_of_live_rows():
    result = standardise(torch.tensor([1.0, 99, 2, 3]), torch.tensor([1.0, 0, 1, 1]))
    torch.testing.assert_close(result[[0, 2, 3]], torch.tensor([-1.0, 0, 1]) / (1 + 1e-5))


def test_standardise_leaves_a_single_row_as_it_is():
    assert standardise(torch.tensor([3.0]), torch.ones(1)).tolist() == [3.0]


def test_explained_variance():
    targets, live = torch.tensor([1.0, 2, 3]), torch.ones(3)
    assert explained_variance(targets + 5, targets, live) == 1
    assert explained_variance(targets / 2, targets, live) == 0.75
    assert explained_variance(targets, torch.ones(3), live) == 0


def test_the_surrogate_takes_the_worse_of_its_two_terms():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert clipped_surrogate(ratios, advantages, 0.25).tolist() == [-2.5, 3, -1, 1.5]


def test_the_value_error_takes_the_larger_of_its_two_terms():
    values, returns = torch.tensor([1.0, -1]), torch.tensor([1.0, 1])
    assert clipped_value_error(values, torch.zeros(2), returns, 0.5).tolist() == [0.25, 4]


@pytest.mark.parametrize(
    ("schedule", "expected"), [("constant", 2), ("linear", 1.5), ("cosine", 1 + math.sqrt(0.5))]
)
def test_schedules_a_quarter_of_the_way(schedule, expected):
    assert scheduled(2, schedule, 0.25) == pytest.approx(expected)
