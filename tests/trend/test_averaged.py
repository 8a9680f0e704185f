"""Averaged intervals and forecasts, against exact enumeration, least squares and simulated truths."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import epiknot as ek
from epiknot._core import trend as kernels
from epiknot.cli import main
from epiknot.reference.averaged import enumerate_posterior

SHORT_X = np.array([0.0, 1, 2, 4, 5, 6, 8, 9])


def simulate_rates(log_rate, series_count=1, *, noise=0.02, rho=0.0):
    errors = np.random.default_rng(1).standard_normal((series_count, len(log_rate)))
    for index in range(1, len(log_rate)):
        errors[:, index] = rho * errors[:, index - 1] + np.sqrt(1 - rho**2) * errors[:, index]
    index = pd.MultiIndex.from_product([range(series_count), range(len(log_rate))], names=["id", "year"])
    return index.to_frame(index=False).assign(rate=200 * np.exp(log_rate + noise * errors).ravel())


def compute_coverage(table, expected):
    return ((table.lower <= expected) & (expected <= table.upper)).mean()


def assert_contains_estimates(table, column):
    assert ((table.lower <= table[column]) & (table[column] <= table.upper)).all()


@pytest.fixture(scope="module")
def spike():
    year = np.arange(24)
    return simulate_rates(-0.01 * year + np.r_[np.zeros(20), 0.15, 0.18, 0.07, 0], noise=0.01)


@pytest.mark.parametrize(
    ("options", "se_scale"),
    [
        ({}, None),
        ({"rho": 0.4}, None),
        ({"jump": 4.5}, None),
        ({"n_knots": 1}, None),
        ({"n_knots": 1, "grid_points": 2}, None),
        ({}, 0.05),
        ({}, 0.5),
    ],
)
def test_quantiles_agree_with_exact_enumeration(options, se_scale):
    rng = np.random.default_rng(2)
    z = 0.3 * np.abs(SHORT_X - 4) + rng.normal(0, 0.15, 8)
    se = None if se_scale is None else se_scale * rng.uniform(0.6, 1.6, 8)
    data = pd.DataFrame({"x": SHORT_X, "z": z, "se": se})
    fit = ek.joinpoint("z ~ x", data, log=False, se=se_scale and "se", resamples=100_000, **options)
    stride = 1 + options.get("grid_points", 0)
    grid = np.interp(np.arange(stride, 6 * stride + 1) / stride, np.arange(8), SHORT_X)
    counts = [1] if "n_knots" in options else range(7)
    knot_sets = [knots for count in counts for knots in combinations(grid, count)]
    for contrast, table in [({5: -0.25, 9: 0.25}, fit.aapc(5, 9)), ({6.5: 1}, fit.predict([6.5]))]:
        posterior = enumerate_posterior(
            SHORT_X,
            z,
            contrast,
            knot_sets,
            se=se,
            rho=options.get("rho"),
            jump=options.get("jump"),
            candidate_count=len(grid),
        )
        # Four standard errors of a tail probability, at an effective sample size of 15,000.
        assert posterior.compute_cdf(table.lower[0]) == pytest.approx(0.025, abs=0.005)
        assert posterior.compute_cdf(table.upper[0]) == pytest.approx(0.975, abs=0.005)


def test_known_knots_and_independent_errors_give_least_squares_intervals():
    year = np.arange(20)
    data = simulate_rates(0.02 * np.abs(year - 8.5))
    fit = ek.joinpoint("rate ~ year", data, knots=[8.5, 14], rho=0, resamples=100_000)
    averaged, parametric = fit.tidy(), fit.tidy(ci="parametric")
    for limit in ("lower", "upper"):
        assert (np.abs(averaged[limit] - parametric[limit]) <= 0.05 * parametric.se).all()
    trend = fit.predict([20, 21, 22])
    margin = stats.t.ppf(0.975, 16) * np.sqrt((trend.se / trend.estimate) ** 2 + fit.dispersion)
    np.testing.assert_allclose(np.log(fit.forecast(3).upper / trend.estimate), margin, rtol=0.02)


def test_autocorrelated_line_is_covered():
    data = simulate_rates(-0.015 * np.arange(30), 200, rho=0.5)
    assert compute_coverage(ek.joinpoint("rate ~ year", data, by="id").aapc(), 100 * np.expm1(-0.015)) >= 0.9


def test_weak_recent_knot_is_covered():
    year = np.arange(25)
    log_rate = -0.015 * year + 0.008 * np.maximum(year - 18, 0)
    table = ek.joinpoint("rate ~ year", simulate_rates(log_rate, 200, noise=0.03), by="id").aapc(last=10)
    assert compute_coverage(table, 100 * np.expm1((log_rate[-1] - log_rate[-10]) / 9)) >= 0.82


def test_band_and_segments_cover_a_broken_line():
    log_rate = 0.035 * np.maximum(np.arange(30) - 15, 0)
    fits = ek.joinpoint("rate ~ year", simulate_rates(log_rate, 200, noise=0.1), by="id", resamples=999)
    assert compute_coverage(fits.predict(), np.tile(200 * np.exp(log_rate), 200)) >= 0.93
    table = fits.segments()
    start, end = table.start.astype(int), table.end.astype(int)
    assert compute_coverage(table, 100 * np.expm1((log_rate[end] - log_rate[start]) / (end - start))) >= 0.9


def test_stated_errors_bound_the_dispersion_of_a_smoothed_series():
    data = simulate_rates(0.001 * np.arange(30), noise=1e-4)
    row = ek.joinpoint("rate ~ year", data.assign(se=0.05 * data.rate), se="se").aapc().iloc[0]
    independent_width = 2 * 1.96 * 100 * 0.05 / np.sqrt(30 * np.var(np.arange(30)))
    assert row.upper - row.lower > independent_width


def test_misfitted_window_reports_the_averaged_estimate(spike):
    fit = ek.joinpoint("rate ~ year", spike)
    row = fit.aapc(15, 19).iloc[0]
    assert row.is_averaged
    assert row.lower < 100 * np.expm1(-0.01) < row.upper < fit.aapc(15, 19, ci="parametric").aapc[0]
    assert fit.aapc(15, 19, level=0.5).aapc[0] == row.aapc
    assert not fit.aapc(0, 10).is_averaged[0]


@pytest.mark.parametrize("level", [0.2, 0.95])
def test_every_interval_contains_its_estimate(spike, level):
    fit = ek.joinpoint("rate ~ year", spike, jump=9.5)
    assert_contains_estimates(fit.segments(level), "apc")
    assert_contains_estimates(fit.aapc(15, 19, level=level), "aapc")
    assert_contains_estimates(fit.knot_intervals(level), "knot")
    assert_contains_estimates(fit.comparability_ratio(level), "ratio")
    for table in (fit.tidy(level), fit.predict(level=level), fit.forecast(level=level)):
        assert_contains_estimates(table, "estimate")
    segments = fit.segments(level)
    assert ((segments.p_value <= 1 - level) == (segments.lower * segments.upper > 0)).all()


def test_support_separates_a_clear_knot_from_a_forced_one():
    clear = ek.joinpoint("rate ~ year", simulate_rates(0.03 * np.abs(np.arange(30) - 15))).knot_intervals()
    assert clear.support[0] > 0.99
    assert 12 <= clear.lower[0] <= 15 <= clear.upper[0] <= 18
    data = simulate_rates(np.zeros(30), 20)
    assert ek.joinpoint("rate ~ year", data, by="id", min_knots=1).knot_intervals().support.median() < 0.9


def test_series_of_a_batch_have_the_intervals_that_they_have_alone():
    data = simulate_rates(0.02 * np.abs(np.arange(20) - 9), 4).query("id > 0 or year > 3")
    # The cache then holds the draws of only the first three series.
    options = {"resamples": 300_000, "max_knots": 0}
    for settings in ({}, options):
        fits = ek.joinpoint("rate ~ year", data, by="id", **settings)
        alone = ek.joinpoint("rate ~ year", data.query("id == 3"), **settings)
        for method in ("tidy", "forecast"):
            stacked = getattr(fits, method)().query("id == 3")
            np.testing.assert_array_equal(stacked.upper, getattr(alone, method)().upper)


def test_executor_and_pickle_reproduce_the_intervals():
    fits = ek.joinpoint("rate ~ year", simulate_rates(0.02 * np.abs(np.arange(20) - 9), 5), by="id")
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(fits.tidy(executor=executor), fits.tidy())
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fits)).aapc(), fits.aapc())


def test_default_kind_of_interval(spike):
    fit, nci = (ek.joinpoint("rate ~ year", spike, preset=preset, resamples=199) for preset in (None, "nci"))
    pd.testing.assert_frame_equal(fit.aapc(), nci.aapc(ci="averaged"))
    pd.testing.assert_frame_equal(nci.aapc(), fit.aapc(ci="empirical"))
    with pytest.raises(ek.OptionError, match="ci"):
        ek.segmented("rate ~ year", spike).aapc(ci="averaged")


def test_forecasts_cover_new_observations():
    data = simulate_rates(-0.01 * np.arange(30), 100, rho=0.5)
    table = ek.joinpoint("rate ~ year", data.query("year < 25"), by="id").forecast(5)
    future = data.query("year >= 25")
    np.testing.assert_array_equal(table.year, future.year)
    assert 0.9 <= compute_coverage(table, future.rate.to_numpy()) < 1


def test_band_past_the_data_allows_for_new_knots():
    data = simulate_rates(0.03 * np.abs(np.arange(40) % 20 - 10), noise=0.01)
    free, known = (
        ek.joinpoint("rate ~ year", data, knots=knots).predict([49]) for knots in (None, [10, 20, 30])
    )
    assert np.log(free.upper / free.lower)[0] > 4 * np.log(known.upper / known.lower)[0]


@pytest.mark.parametrize("frequency", ["MS", "ME", "YS", "YE", "QS", "W", "D"])
def test_forecast_dates_continue_the_calendar(frequency):
    dates = pd.date_range("2001-01-01", periods=23, freq=frequency)
    data = simulate_rates(np.zeros(20)).assign(date=dates[:20])
    assert ek.joinpoint("rate ~ date", data).forecast(3).date.tolist() == dates[20:].tolist()


def test_long_series_locates_its_knot():
    year = np.arange(1000)
    fit = ek.joinpoint("rate ~ year", simulate_rates(1e-3 * np.abs(year - 600), rho=0.5), max_knots=1)
    assert compute_coverage(fit.segments(), 100 * np.expm1([-1e-3, 1e-3])) == 1
    knot = fit.knot_intervals().iloc[0]
    assert 580 < knot.lower <= 600 <= knot.upper < 620


def test_report_marks_an_averaged_estimate(spike, tmp_path):
    spike.to_csv(path := tmp_path / "rates.csv")
    arguments = [
        "trend",
        str(path),
        "--x",
        "year",
        "--y",
        "rate",
        "--aapc-range",
        "15",
        "19",
        "--figures",
        "0",
    ]
    result = CliRunner().invoke(main, [*arguments, "--out", str(tmp_path / "out")])
    assert "model average" in result.output
    assert "posterior median is reported" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_slow_mixing_gives_a_warning(spike, monkeypatch):
    summarise = kernels.summarise_posterior

    def summarise_poorly(*arguments, **options):
        return summarise(*arguments, **options) | {"effective_size": np.array([50.0])}

    monkeypatch.setattr(kernels, "summarise_posterior", summarise_poorly)
    with pytest.warns(ek.ConvergenceWarning, match="as low as 50"):
        ek.joinpoint("rate ~ year", spike).aapc()


def test_summary_notes_an_estimate_of_rho_at_its_bound():
    data = simulate_rates(np.sin(np.arange(40) / 8), noise=1e-3)
    assert "bound of 0.99" in str(ek.joinpoint("rate ~ year", data, rho="estimate", n_knots=0).summary())
