"""Two series compared, and the three methods compared."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks import trend_data
from epiknot.reference.joinpoint import Series


def fit_pair(seed, *, factor=1.0, tilt=0.0, **options):
    data = trend_data.rates(2, 16, [8], [0.03, -0.02], weighted=True, seed=seed)
    scale = np.where(data.series == 1, factor * np.exp(tilt * (data.year - 1970)), 1)
    data = data.assign(rate=data.rate * scale, se=data.se * scale)
    return data, list(ek.joinpoint("rate ~ year", data, se="se", by="series", n_knots=1, **options).values())


@pytest.mark.parametrize("seed", range(5))
def test_the_statistics_equal_exhaustive_search(seed):
    data, fits = fit_pair(seed, factor=1.02)
    x, z, root = data.year.to_numpy(), np.log(data.rate.to_numpy()), (data.rate / data.se).to_numpy()

    def least_sse(*more):
        designs = [
            np.column_stack([x**0, x - 1970, np.maximum(x - knot, 0), *more])
            for (knot,) in Series(x[:16], z, root).placements(1)
        ]
        return min(np.linalg.lstsq(design * root[:, None], z * root, rcond=None)[1][0] for design in designs)

    expected = np.array([least_sse(), least_sse(data.series)]) / sum(fit.deviance for fit in fits)
    np.testing.assert_allclose(ek.compare_trends(*fits, permutations=19).tests.statistic, expected)


def test_permutation_tests_have_nominal_size_and_power():
    def rejections(count, **truth):
        return np.mean(
            [
                ek.compare_trends(*fit_pair(s, **truth)[1], permutations=99).tests.p_value <= 0.05
                for s in range(count)
            ],
            axis=0,
        )

    assert (rejections(300) < 0.05 + 3 * 0.0126).all()
    coincident, parallel = rejections(100, factor=1.5)
    assert (coincident, parallel < 0.12) == (1, True)
    assert (rejections(20, tilt=0.03) == 1).all()


def test_permutation_tests_have_nominal_size_under_unequal_variances():
    def p_values(seed):
        pair = [
            trend_data.rates(1, 16, [8], [0.03, -0.02], noise=noise, seed=[seed, n])
            for n, noise in enumerate((0.01, 0.08))
        ]
        fits = [ek.joinpoint("rate ~ year", data, se="se", n_knots=1) for data in pair]
        return ek.compare_trends(*fits, permutations=19).tests.p_value

    assert ((np.array([p_values(seed) for seed in range(600)]) <= 0.05).mean(axis=0) < 0.05 + 3 * 0.009).all()


def test_the_difference_in_aapc_uses_the_shared_range(rates):
    first, second = (
        ek.joinpoint("rate ~ year", rates),
        ek.joinpoint("rate ~ year", rates.iloc[3:].assign(rate=lambda d: d.rate**2)),
    )
    comparison = ek.compare_trends(first, second, permutations=99)
    table = comparison.aapc_difference().iloc[0]
    assert (table.start, table.end, comparison.omitted) == (1993, 2014, {"only one series has that x": 3})
    assert table.difference == pytest.approx(first.aapc(1993).aapc[0] - second.aapc().aapc[0])
    assert table.lower < table.difference < table.upper
    assert "coincident" in repr(comparison)
    assert len(comparison.plot().axes) == 1


def test_incompatible_fits_raise(rates):
    fit, smooth = ek.joinpoint("rate ~ year", rates), ek.segmented("log(rate) ~ year", rates)
    assert abs(ek.compare_trends(fit, smooth, permutations=0).aapc_difference().difference[0]) < 0.05
    others = {"permutations=0": smooth, "share a scale": ek.joinpoint("rate ~ year", rates, log=False)}
    others |= {
        "differ in variance": ek.joinpoint("rate ~ year", rates, se="se"),
        "two fits of one series": rates,
    }
    for message, other in others.items():
        with pytest.raises(ek.OptionError, match=message):
            ek.compare_trends(fit, other)


def test_a_scenario_has_the_r_squared_that_it_states():
    data = ek.TrendScenario(25, 3, 0.3).simulate(4000, 0)
    assert data.groupby("x").y.mean().var(ddof=0) / data.y.var() == pytest.approx(0.3, abs=0.01)


def test_the_study_recovers_the_true_knots_on_any_executor():
    scenarios = [ek.TrendScenario(20, [7], 0.999, slopes=[1, 3]), ek.TrendScenario(12, 0, 0.5)]
    options = {"methods": ["joinpoint, permutation", "segmented, BIC3", "OKLS"], "replicates": 60}
    study = ek.trend_study(scenarios, **options)
    table = study.tidy()
    assert (table.right > 0.7).all()
    assert (table.knot_rmse[:3] < 0.3).all()
    assert (table.forecast_rmse[:3] < 1).all()
    assert table.coefficient_rmse[3] == pytest.approx(table.coefficient_rmse[5])
    with ThreadPoolExecutor(2) as executor:
        spread = ek.trend_study(scenarios, **options, executor=executor).tidy()
    assert_frame_equal(spread.drop(columns="seconds"), table.drop(columns="seconds"), check_exact=True)
    assert len(study.plot().axes) == 5


def test_the_last_observations_are_the_last_shared_ones(rates):
    fits = [ek.joinpoint("rate ~ year", frame) for frame in (rates, rates.iloc[:-8])]
    comparison = ek.compare_trends(*fits, permutations=0)
    table = comparison.aapc_difference(last=10, ci="parametric").iloc[0]
    assert (table.start, table.end) == (1997, 2006)
    with pytest.raises(ek.OptionError, match="do not share last=20"):
        comparison.aapc_difference(last=20)
