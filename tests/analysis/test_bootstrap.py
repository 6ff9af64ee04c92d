import numpy as np
import pytest
from scipy import stats

from a2c_ppo_acktr.analysis import bootstrap


def scores(*counts):
    generator = np.random.default_rng(0)
    return [generator.normal(index, 1 + index, count) for index, count in enumerate(counts)]


@pytest.mark.parametrize("counts", [(1,), (3,), (5,), (10,), (4, 7)])
def test_the_iqm_is_the_trimmed_mean(counts):
    strata = scores(*counts)
    assert bootstrap.iqm(strata) == pytest.approx(stats.trim_mean(np.concatenate(strata), 0.25))


def test_improvement_is_the_mann_whitney_statistic_averaged_over_environments():
    xs, ys = [np.round(s) for s in scores(9, 6)], [np.round(s) for s in scores(3, 4, 8)[1:]]
    chances = [
        stats.mannwhitneyu(x, y).statistic / x.size / y.size for x, y in zip(xs, ys, strict=True)
    ]
    assert bootstrap.improvement([*xs, *ys]) == pytest.approx(np.mean(chances))


def test_environments_count_equally_in_the_mean_and_the_profile():
    strata = [np.array([0.0, 1.0]), np.array([2.0, 2.0, 2.0, 2.0])]
    assert bootstrap.mean(strata) == 1.25
    assert bootstrap.profile(strata, np.array([-1, 0, 1, 2])).tolist() == [1, 0.75, 0.5, 0]


def test_the_interval_is_scipys_stratified_percentile_bootstrap():
    strata = scores(12, 20)
    theirs = stats.bootstrap(
        strata,
        lambda *both, axis: stats.trim_mean(np.concatenate(both, axis), 0.25, axis),
        method="percentile",
        random_state=1,
    ).confidence_interval
    ours = bootstrap.interval(bootstrap.iqm, strata)
    assert ours == pytest.approx(theirs, abs=0.03 * (theirs.high - theirs.low))
    assert (bootstrap.interval(bootstrap.iqm, [s[::-1] for s in strata]) == ours).all()


def test_runs_are_not_resampled_across_environments():
    assert bootstrap.interval(bootstrap.mean, [np.zeros(3), np.ones(3)]).tolist() == [0.5, 0.5]


def test_the_band_is_the_interval_at_each_point_and_one_run_has_neither():
    (final,) = scores(15)
    low, high = bootstrap.interval(bootstrap.mean, [final])
    band = bootstrap.band(np.outer(final, [0, 1]))
    np.testing.assert_allclose(band, [[0, low], [0, high]], atol=0.05 * (high - low))
    assert bootstrap.band(np.ones((1, 4))) is None
    assert bootstrap.interval(bootstrap.mean, scores(5, 1)) is None
