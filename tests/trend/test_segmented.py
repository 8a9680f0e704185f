"""The public behaviour of segmented regression and OKLS: options, edge cases and calibration."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks import trend_data


@pytest.mark.parametrize("selection", ["bic", "bic3", "davies", "score"])
def test_each_rule_finds_a_known_trend(rates, selection):
    fit = ek.segmented("log(rate) ~ year", rates, se="se", selection=selection, max_knots=2)
    assert fit.knots == pytest.approx([2002], abs=0.5)
    np.testing.assert_allclose(fit.segments().apc, 100 * np.expm1([0.03, -0.02]), atol=0.2)
    assert type(fit) is type(ek.joinpoint("rate ~ year", rates))


def test_an_apc_needs_a_log_scale(rates):
    segments = ek.segmented("rate ~ year", rates, n_knots=1).segments()
    assert segments.apc.isna().all()
    assert ((segments.lower < segments.slope) & (segments.slope < segments.upper)).all()


@pytest.mark.parametrize("method", [ek.segmented, ek.okls])
def test_knots_between_observations_are_found_exactly(method):
    x = np.arange(30.0)
    fit = method("y ~ x", {"x": x, "y": trend_data.broken_line(x, [8.3, 21.75], [1, -2, 0.5])})
    np.testing.assert_allclose(fit.knots, [8.3, 21.75])
    assert fit.deviance == 0


def test_a_long_series_is_fitted_to_full_precision():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 100_000)
    y = 1e6 + trend_data.broken_line(x, [0.02, 0.5, 0.53], [5, -2, 9, 0]) + rng.normal(0, 0.02, len(x))
    fit = ek.segmented("y ~ x", {"x": x, "y": y})
    assert (
        fit.knot_intervals(level=0.9999).assign(truth=[0.02, 0.5, 0.53]).eval("lower < truth < upper").all()
    )
    assert fit.deviance == pytest.approx(((y - fit.predict().estimate) ** 2).sum(), rel=1e-7)


def test_the_fit_is_independent_of_starting_values(rates):
    best = ek.segmented("log(rate) ~ year", rates, n_knots=2)
    assert ek.segmented("log(rate) ~ year", rates, start=[1990.5, 1990.6]).deviance <= best.deviance * (
        1 + 1e-12
    )


def test_x_that_is_mostly_one_value():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(2000) < 0.95, 0, rng.uniform(0, 10, 2000))
    fit = ek.segmented("y ~ x", {"x": x, "y": 2 * np.maximum(x - 4, 0) + rng.normal(0, 0.3, 2000)})
    assert fit.knots == pytest.approx([4], abs=0.2)


def test_heavy_ties_equal_weighted_means():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.integers(0, 6, 900)}).assign(
        y=lambda d: np.abs(d.x - 2.4) + rng.normal(size=900)
    )
    means = data.groupby("x").y.agg(["mean", "size"]).reset_index()
    expected = ek.segmented("mean ~ x", means, weights="size", n_knots=1).knots
    np.testing.assert_allclose(ek.segmented("y ~ x", data).knots, expected)


@pytest.mark.parametrize("family", ["normal", "poisson", "negative_binomial", "binomial"])
@pytest.mark.parametrize("seed", range(4))
def test_more_knots_than_the_data_hold_still_give_a_finite_fit(family, seed):
    rng = np.random.default_rng(seed)
    data = {
        "x": rng.uniform(0, 1, 150),
        "y": rng.binomial(1, 0.3, 150) if family == "binomial" else rng.poisson(1, 150),
    }
    fits = [ek.segmented("y ~ x", data, family=family, n_knots=count) for count in (0, 3)]
    assert fits[1].n_knots == 3
    assert fits[1].loglik > fits[0].loglik
    assert np.isfinite(fits[1].tidy().estimate).all()


def test_a_run_of_zero_counts_does_not_send_a_slope_to_infinity():
    data = {"week": range(16), "cases": [0, 0, 0, 0, 1, 3, 8, 20, 55, 140, 120, 95, 80, 66, 50, 44]}
    fit = ek.segmented("cases ~ week", data, family="poisson")
    assert fit.knots == pytest.approx([9], abs=0.3)
    assert np.abs(ek.segmented("cases ~ week", data, family="poisson", n_knots=2).segments().slope).max() < 5


@pytest.mark.parametrize("method", [ek.segmented, ek.okls])
def test_counts_that_fall_to_zero_mirror_counts_that_rise_from_it(method):
    cases = [9, 8, 10, 12, 9, 11, 10, 13, 9, 12, 11, 10] + [0] * 18
    falling, rising = (
        method("n ~ t", {"t": t, "n": cases}, family="poisson") for t in (range(30), range(29, -1, -1))
    )
    assert 8 <= falling.knots[-1] <= 10
    np.testing.assert_allclose(falling.knots, 29 - rising.knots[::-1])
    assert (falling.segments().slope_se < 1).all()


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial"])
def test_sparse_events_give_finite_fits(family):
    y = np.random.default_rng(0).poisson(0.7, 3000)
    data = {
        "series": np.arange(100).repeat(30),
        "x": np.tile(np.arange(30), 100),
        "y": y > 0 if family == "binomial" else y,
    }
    fits = ek.segmented("y ~ x", data, by="series", family=family, min_knots=1, max_knots=2)
    assert len(fits) == 100
    assert (fits.segments(ci="parametric").slope.abs() < 20).all()


def test_too_few_clusters_are_reported(counts):
    with pytest.raises(ek.DataError, match="2 clusters, but the test needs 6"):
        ek.okls("deaths ~ year", counts, family="poisson", groups="sex")
    with pytest.warns(ek.StatisticalWarning, match="only 2 groups"):
        ek.segmented("deaths ~ year", counts, family="poisson", groups="sex")


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"year": np.tile(np.arange(1990, 2020), 2), "sex": np.repeat(["f", "m"], 30), "pop": 2e5}
    )
    rate = 1e-3 * np.exp(
        trend_data.broken_line(data.year.to_numpy() - 1990, [14], [0.03, -0.03]) + 0.3 * (data.sex == "m")
    )
    return data.assign(deaths=rng.poisson(rate * data["pop"]))


def test_an_exposure_equals_an_offset(counts):
    exposed = ek.segmented("deaths ~ sex + year", counts, family="poisson", exposure="pop")
    offset = ek.segmented("deaths ~ year + sex + offset(log(pop))", counts, family="poisson")
    assert_frame_equal(exposed.tidy(), offset.tidy())
    np.testing.assert_allclose(exposed.predict().expected, offset.predict(counts).estimate)
    assert exposed.predict().expected.sum() == pytest.approx(counts.deaths.sum())
    assert exposed.plot(band=True).axes[0].get_ylabel() == "deaths per 100,000\nat the mean covariates"
    assert "sex[T.m]" in repr(exposed)


def test_an_interaction_with_x_or_dates_can_be_predicted(counts):
    dated = counts.assign(day=pd.to_datetime(counts.year.astype(str)))
    for x in ("year", "day"):
        fit = ek.segmented(f"deaths ~ {x} * sex", dated, family="poisson", n_knots=1)
        np.testing.assert_allclose(fit.predict(dated).estimate, fit.predict().estimate)


def test_results_do_not_depend_on_threads_row_order_or_units(counts):
    def tables(data, threads):
        with ek.threads(threads):
            fit = ek.okls("deaths ~ year + sex", data, family="quasipoisson", resamples=99)
            return pd.concat([fit.tests, fit.tidy(ci="empirical")])

    assert_frame_equal(tables(counts, 1), tables(counts, 3), check_exact=True)
    assert_frame_equal(tables(counts, 1), tables(counts.sample(frac=1, random_state=0), 1), rtol=1e-6)
    scaled = counts.assign(year=counts.year * 1e9 + 3e14, deaths=counts.deaths * 1e-20)
    fits = [ek.segmented("deaths ~ year + sex", data, n_knots=1) for data in (counts, scaled)]
    np.testing.assert_allclose(fits[1].segments().slope_se, fits[0].segments().slope_se * 1e-29)


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("n", [10, 25])
def test_okls_has_nominal_size_unlike_the_published_test(family, n):
    rng, x = np.random.default_rng(n), np.tile(np.arange(n), 400)
    y = rng.poisson(8 * np.exp(x / n)) if family == "poisson" else x + rng.normal(size=len(x))
    data = {"series": np.arange(400).repeat(n), "x": x, "y": y}
    false = {
        test: (
            ek.okls("y ~ x", data, by="series", family=family, test=test, permutations=39).overview().n_knots
            > 0
        ).mean()
        for test in ("permutation", "wald")
    }
    assert 0.01 < false["permutation"] < 0.05 + 3 * np.sqrt(0.05 * 0.95 / 400) < false["wald"]


def test_okls_keeps_its_path_and_its_power():
    fits = ek.okls("y ~ x", ek.TrendScenario(25, 3, 0.8).simulate(60, 0), by="replicate")
    assert (fits.overview().n_knots == 3).mean() > 0.85
    assert fits[0].selection.n_knots.tolist() == list(range(7))
    assert fits[0].tests.alternative_knots.tolist() == list(range(6, fits[0].n_knots - 1, -1))


def test_resampled_intervals_are_near_the_parametric_ones_for_a_clear_knot(counts):
    fit = ek.segmented("deaths ~ year + sex", counts, family="poisson", n_knots=1)
    widths = [fit.tidy(ci=ci).eval("upper - lower") for ci in ("empirical", "parametric")]
    np.testing.assert_allclose(widths[0], widths[1], rtol=0.2)


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("deaths ~ year", {}, {"n_knots": 20}, "room for 14 knots"),
        ("deaths ~ year + pop", {}, {}, "'pop' is constant"),
        (
            "deaths ~ year + twice",
            {"twice": lambda d: 2 * d.year},
            {},
            "'twice' is constant, or a linear combination",
        ),
        ("deaths ~ year", {"deaths": 0}, {"family": "poisson"}, "shows no trend"),
        ("deaths ~ year", {"deaths": 1.5}, {"family": "poisson"}, "1.5 in row 0.*quasipoisson"),
        (
            "deaths ~ year + sex",
            {"deaths": lambda d: d.deaths * (d.sex == "f")},
            {"family": "poisson"},
            "no finite",
        ),
        ("deaths ~ year", {}, {"family": "binomial"}, "trials="),
        ("deaths ~ year", {"pop": 10}, {"family": "binomial", "trials": "pop"}, "from 0 to 'pop'"),
        ("deaths ~ year", {"pop": 0}, {"family": "poisson", "exposure": "pop"}, "'pop' has 0 in row 0"),
        ("deaths ~ year", {"pop": -1}, {"weights": "pop"}, "'pop' has -1"),
        ("deaths ~ year", {}, {"groups": "pop"}, "1 groups"),
        ("deaths ~ year", {"year": 2000}, {}, "needs it to vary"),
        ("deaths ~ year", {"deaths": lambda d: d.year}, {"n_knots": 1}, "fit the series exactly"),
        ("deaths ~ sex", {}, {}, "'sex' has 'f'.*not a number"),
        ("deaths ~ year", {}, {"along": "age"}, "not a term"),
        ("deaths ~ I(year - year.mean())", {}, {}, "depends on the other rows"),
        ("deaths ~ year + I(year > year.median())", {}, {}, "depends on the other rows"),
        ("deaths ~ 0 + year", {}, {}, "needs an intercept"),
        ("log(deaths) ~ year", {}, {"family": "poisson"}, "without the log"),
        ("deaths ~ year", {}, {"family": "gamma"}, "'quasipoisson'"),
        ("deaths ~ year", {}, {"start": [1900]}, "between 1990 and 2019"),
    ],
)
def test_invalid_input_is_named_in_the_error(counts, formula, change, options, message):
    with pytest.raises(ek.EpiknotError, match=message):
        ek.segmented(formula, counts.assign(**change), **options)


def test_an_indicator_is_not_the_default_x():
    year = np.tile(np.arange(20), 2)
    data = {
        "male": np.repeat([0, 1], 20),
        "year": year,
        "y": np.random.default_rng(0).normal(abs(year - 9), 0.1),
    }
    assert ek.segmented("y ~ male + year", data, n_knots=1).knots[0] == pytest.approx(9, abs=0.1)
