"""``knots=``, and the terms in x that it replaces. All series are synthetic."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import epiknot as ek

INDEPENDENT = {"rho": 0, "resamples": 50_000}


@pytest.fixture
def data():
    rng, year = np.random.default_rng(0), np.arange(2000, 2021)
    hinge = np.maximum(year - 2010, 0)
    mean = np.exp(3 - 0.02 * (year - 2000) + 0.06 * hinge)
    columns = {"year": year, "rate": mean * rng.lognormal(0, 0.005, 21), "deaths": rng.poisson(20 * mean)}
    return pd.DataFrame(columns | {"hinge": hinge, "post": 1 * (year > 2010), "other": rng.normal(size=21)})


def assert_band_is_least_squares(fit, expected):
    """The tolerance is 4 Monte Carlo errors of a quantile of 50,000 draws."""
    prediction = expected.get_prediction()
    errors = np.log(fit.predict()[["lower", "upper"]].to_numpy()) - prediction.conf_int()
    np.testing.assert_allclose(errors / prediction.se_mean[:, None], 0, atol=0.06)


def add_hinges(knots):
    return "year" + "".join(f" + np.maximum(year - {knot}, 0)" for knot in knots)


@pytest.mark.parametrize("method", [ek.joinpoint, ek.segmented])
@pytest.mark.parametrize("knots", [[2010], [2014.25, 2003], [2001, 2002, 2019]])
def test_fixed_knots_equal_least_squares(data, method, knots):
    fit, knots = method("log(rate) ~ year", data, knots=knots), sorted(knots)
    expected = smf.ols(f"np.log(rate) ~ {add_hinges(knots)}", data).fit()
    tidy = fit.tidy(ci="parametric").query("term.str.match('Intercept|slope1|change')")
    np.testing.assert_allclose(tidy[["lower", "upper"]], expected.conf_int(), rtol=1e-6)
    assert (fit.loglik, fit.edf) == pytest.approx((expected.llf, len(knots) + 3))
    average = expected.t_test([0, 1, *((2020 - np.array(knots)) / 20)]).conf_int()
    np.testing.assert_allclose(fit.aapc(ci="parametric")[["lower", "upper"]], 100 * np.expm1(average), 1e-6)
    for ci in (None, "empirical", "parametric"):
        assert fit.knot_intervals(ci=ci).iloc[:, :3].to_numpy().tolist() == [[knot] * 3 for knot in knots]
    drawn, exact = fit.segments(ci="empirical"), fit.segments(ci="parametric")
    np.testing.assert_allclose(drawn.upper - drawn.lower, exact.upper - exact.lower, rtol=0.2)
    if method is ek.joinpoint:
        assert_band_is_least_squares(method("rate ~ year", data, knots=knots, **INDEPENDENT), expected)
    else:
        band = np.log(fit.predict()[["lower", "upper"]])
        np.testing.assert_allclose(band, expected.get_prediction().conf_int(), rtol=1e-7)
    assert f"fixed at {knots[0]}" in repr(fit)
    np.testing.assert_allclose(fit.plot(band=True).axes[0].lines[-1].get_xdata(), knots)


def test_fixed_knots_with_a_jump_equal_least_squares(data):
    fit = ek.joinpoint("rate ~ year", data, knots=[2004, 2012], jump=2010.5, **INDEPENDENT)
    expected = smf.ols(f"np.log(rate) ~ {add_hinges([2004, 2012])} + post", data).fit()
    assert fit.comparability_ratio().jump_se[0] == pytest.approx(expected.bse["post"])
    assert_band_is_least_squares(fit, expected)


@pytest.mark.parametrize("copies", [1, 30])
def test_fixed_knots_equal_a_poisson_glm(data, copies):
    data = pd.concat([data] * copies)
    fit = ek.segmented("deaths ~ year + other", data, family="poisson", knots=[2010])
    expected = smf.glm("deaths ~ year + hinge + other", data, family=sm.families.Poisson()).fit()
    tidy = fit.tidy(ci="parametric").set_index("term").loc[["Intercept", "slope1", "change1", "other"]]
    np.testing.assert_allclose(tidy[["estimate", "se"]].T, [expected.params, expected.bse], rtol=1e-5)
    assert fit.aic == pytest.approx(expected.aic)
    drawn, exact = fit.segments(ci="empirical"), fit.segments(ci="parametric")
    np.testing.assert_allclose(drawn.upper - drawn.lower, exact.upper - exact.lower, rtol=0.15)


@pytest.mark.parametrize("method", [ek.joinpoint, ek.segmented])
def test_a_series_that_ends_before_a_dated_knot_fails_alone(data, method):
    data["date"] = pd.to_datetime(data.year.astype(str), format="%Y")
    both = pd.concat([data.assign(area="long"), data.head(8).assign(area="short")])
    with pytest.warns(ek.DataWarning, match="knots= needs 2 values of 'date'"):
        fits = method("log(rate) ~ date", both, by="area", knots=["2010-01-01"])
    assert list(fits) == ["long"]
    assert fits["long"].knots[0] == np.datetime64("2010-01-01")
    assert fits.aapc().aapc[0] == pytest.approx(1.0, abs=0.05)


@pytest.mark.parametrize("method", [ek.joinpoint, ek.segmented])
@pytest.mark.parametrize(
    "options",
    [{"knots": knots} for knots in (2, "2010", [2010, 2010], [2000], [2030], [np.nan], [2010.2, 2010.4])]
    + [{"knots": [2010], "n_knots": 2}],
    ids=str,
)
def test_invalid_knots_raise(data, method, options):
    with pytest.raises(ek.EpiknotError, match="knots="):
        method("rate ~ year", data, **options)


@pytest.mark.parametrize("method", [ek.segmented, ek.okls])
@pytest.mark.parametrize(
    "term",
    [
        "I(np.maximum(year - 2010, 0))",
        "I(year^2)",
        "log(year)",
        "ns(year, df=3)",
        "offset(0.01 * year)",
        "offset(year)",
        "year:I(year > 2010)",
        "year * post",
        "year * C(post)",
        "hinge",
        "hinge:other",
        "late_hinge",
        "square",
        "cubic",
    ],
)
def test_a_second_trend_in_x_raises(data, method, term):
    data = data.assign(late_hinge=np.maximum(data.year - 2016.5, 0), square=data.year**2, cubic=data.hinge**3)
    with pytest.raises(ek.EpiknotError, match="knots="):
        method(f"log(rate) ~ year + {term}", data, along="year", n_knots=0)


@pytest.mark.parametrize(
    "term", ["post", "I(year > 2010)", "other", "np.sin(year)", "year:other", "pandemic"]
)
def test_level_shifts_harmonics_and_covariates_are_fitted(data, term):
    data["pandemic"] = [0] * 18 + [350, 460, 240]
    fit = ek.segmented(f"rate ~ year + {term}", data, along="year", n_knots=0)
    expected = smf.ols(f"rate ~ year + {term}", data).fit().params["year"]
    assert fit.aapc(ci="parametric").slope[0] == pytest.approx(expected)


def test_noisy_covariates_are_not_taken_for_functions_of_x():
    rng = np.random.default_rng(1)
    series, year = np.divmod(np.arange(500 * 20), 20)
    columns = {"count": rng.poisson(3, len(year)), "walk": rng.normal(size=len(year)).cumsum().round(1)}
    data = {"series": series, "year": year, "y": rng.normal(size=len(year))} | columns
    assert ek.segmented("y ~ year + count + walk", data, by="series", n_knots=0).failures == {}
