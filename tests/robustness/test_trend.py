"""A trend moves with the units of x, of the response and of its covariates, and takes only sound options."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epiknot as ek
from tests.robustness.arguments import assert_takes_odd_values
from tests.robustness.calls_trend import deaths

FITS = {
    "joinpoint": lambda data: ek.joinpoint("rate ~ year", data[:16], se="se", log=False, resamples=39),
    "segmented": lambda data: ek.segmented("rate ~ year + income", data, se="se", resamples=39),
    "groups": lambda data: ek.segmented("rate ~ year + income", data, groups="site", resamples=39),
    "okls": lambda data: ek.okls("rate ~ year + income", data, permutations=39, resamples=39),
}
SCALES = st.sampled_from([1e-9, 1 / 12, 1, 365.25, 1e9])
SHIFTS = st.sampled_from([-2000, 0, 0.5, 1e5])


@pytest.mark.parametrize("fitter", FITS.values(), ids=FITS)
@settings(max_examples=12)
@given(x=st.tuples(SHIFTS, SCALES), y=st.tuples(SHIFTS, SCALES), covariate=st.tuples(SHIFTS, SCALES))
def test_results_follow_the_units(fitter, x, y, covariate):
    def change_units(values, units):
        return (values + units[0]) * units[1]

    data = deaths()
    columns = {
        "year": change_units(data.year, x),
        "rate": change_units(data.rate, y),
        "income": change_units(data.income, covariate),
    }
    fit, other = fitter(data), fitter(data.assign(se=data.se * y[1], **columns))
    assert fit.n_knots == other.n_knots > 0
    np.testing.assert_allclose(other.knots / x[1] - x[0], fit.knots, atol=1e-5)
    slopes = ["slope", "slope_se", "lower", "upper"]
    np.testing.assert_allclose(other.segments()[slopes] * x[1] / y[1], fit.segments()[slopes], rtol=1e-5)
    band = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(other.predict()[band] / y[1] - y[0], fit.predict()[band], rtol=1e-5)


@pytest.mark.parametrize("method", [ek.joinpoint, ek.segmented, ek.okls])
def test_the_unit_of_exposure_moves_only_the_level(method):
    data, options = deaths()[:16], {} if method is ek.joinpoint else {"family": "poisson"}
    people, thousands = (
        method("deaths ~ year", data.assign(pop=data["pop"] / unit), exposure="pop", resamples=39, **options)
        for unit in (1, 1000)
    )
    np.testing.assert_allclose(thousands.segments(), people.segments(), rtol=1e-6)
    np.testing.assert_allclose(thousands.predict().estimate, 1000 * people.predict().estimate, rtol=1e-6)


@pytest.mark.parametrize("method", [ek.joinpoint, ek.segmented, ek.okls])
def test_odd_arguments_of_fits(method):
    assert_takes_odd_values(method, formula="rate ~ year", data=deaths()[:16], max_knots=1)


@pytest.mark.parametrize("by", [None, "site"])
def test_odd_arguments_of_results(by):
    fit = ek.segmented("log(rate) ~ year", deaths()[:32], by=by, n_knots=1, resamples=39)
    for table in (
        fit.segments,
        fit.aapc,
        fit.tidy,
        fit.knot_intervals,
        fit.predict,
        fit.davies_test,
        fit.summary,
    ):
        assert_takes_odd_values(table)


def test_odd_arguments_of_comparisons():
    first, second = ek.joinpoint("rate ~ year", deaths()[:32], by="site", resamples=39).values()
    assert_takes_odd_values(ek.compare_trends, first=first, second=second, permutations=19)
    assert_takes_odd_values(ek.compare_trends(first, second, permutations=0).aapc_difference)


def test_odd_arguments_of_studies():
    assert_takes_odd_values(ek.TrendScenario, n=12, knots=1, r2=0.7)
    assert_takes_odd_values(ek.TrendScenario(12, 1, 0.7).simulate, replicates=2)
    scenarios = [ek.TrendScenario(12, 1, 0.7)]
    assert_takes_odd_values(ek.trend_study, scenarios=scenarios, methods="joinpoint, WBIC", replicates=2)
