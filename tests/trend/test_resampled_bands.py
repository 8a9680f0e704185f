"""The default range of knots, and the resampled bands and forecasts of segmented regression and OKLS."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import epiknot as ek

SERIES = 200
SLACK = 3 * np.sqrt(0.05 * 0.95 / SERIES)


def simulate_zigzag(row_count, knot_count):
    x = np.linspace(0, 10 * (knot_count + 1), row_count)
    return {"x": x, "y": np.abs(x % 20 - 10) + np.random.default_rng(0).normal(0, 0.3, row_count)}


@pytest.mark.parametrize(("row_count", "knot_count"), [(2000, 10), (200, 15)])
def test_the_default_search_continues_past_seven_knots(row_count, knot_count):
    data = simulate_zigzag(row_count, knot_count)
    np.testing.assert_allclose(ek.segmented("y ~ x", data).knots, 10 * np.arange(1, knot_count + 1), atol=0.5)
    assert ek.okls("y ~ x", data, permutations=19).n_knots == knot_count
    assert len(ek.segmented("y ~ x", data, max_knots=8).selection) == 9


def test_an_ordinary_series_is_searched_to_seven_knots():
    assert len(ek.segmented("y ~ x", simulate_zigzag(2000, 2)).selection) == 8


def test_a_band_does_not_depend_on_the_other_points():
    fit = ek.segmented("y ~ x", simulate_zigzag(40, 1))
    together = fit.predict([25, 3.3, -1, 10])
    apart = pd.concat([fit.predict([x]) for x in (25, 3.3, -1, 10)], ignore_index=True)
    pd.testing.assert_frame_equal(together, apart)
    assert ((together.lower < together.estimate) & (together.estimate < together.upper)).all()


def test_the_forecast_of_a_line_is_the_t_prediction_interval():
    data = simulate_zigzag(20, 0)
    fit = ek.segmented("y ~ x", data, n_knots=0, resamples=20_000)
    forecast = fit.forecast(3)
    trend = fit.predict(forecast.x)
    margin = stats.t.ppf(0.975, 18) * np.sqrt(trend.se**2 + fit.dispersion)
    np.testing.assert_allclose(forecast.estimate, trend.estimate)
    np.testing.assert_allclose((forecast.upper - forecast.lower) / 2, margin, rtol=0.04)


@pytest.mark.parametrize("family", ["normal", "poisson", "quasipoisson", "negative_binomial", "binomial"])
def test_bands_and_forecasts_cover(family):
    rng = np.random.default_rng(1)
    series, x = np.indices((SERIES, 28)).reshape(2, -1)
    eta = 0.05 * np.abs(x - 12.5) - 1
    options = {"family": family, "by": "series", "n_knots": 1, "resamples": 199}
    if family == "normal":
        mean, y = eta, rng.normal(eta, 0.1)
        observed = y
    elif family == "binomial":
        mean = 1 / (1 + np.exp(-eta))
        y = rng.binomial(500, mean)
        observed, options["trials"] = y / 500, "trials"
    else:
        mean = 300 * np.exp(eta)
        observed = y = rng.poisson(mean * (1 if family == "poisson" else rng.gamma(200, 1 / 200, len(x))))
    data = pd.DataFrame({"series": series, "x": x, "y": y, "trials": 500})
    fits = ek.segmented("y ~ x", data[x < 25], **options)
    for table, truth in ((fits.predict(), mean[x < 25]), (fits.forecast(3), observed[x >= 25])):
        assert 0.95 - SLACK < ((table.lower <= truth) & (truth <= table.upper)).mean() < 0.995


def test_the_band_covers_with_few_random_intercepts():
    rng = np.random.default_rng(2)
    series, site, x = np.indices((SERIES, 4, 8)).reshape(3, -1)
    y = rng.normal(size=(SERIES, 4))[series, site] + rng.normal(0, 0.1, len(x))
    data = {"series": series, "site": site, "x": x, "y": y}
    band = ek.segmented("y ~ x", data, groups="site", by="series", n_knots=0, resamples=199).predict([3])
    assert ((band.lower <= 0) & (band.upper >= 0)).mean() > 0.95 - SLACK
