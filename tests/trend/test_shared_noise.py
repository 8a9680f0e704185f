"""Tables with several rows at each x, groups with random slopes, and covariates that change the slope."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

SERIES = 200
SLACK = 3 * np.sqrt(0.05 * 0.95 / SERIES)


@pytest.fixture(scope="module")
def by_age():
    """Straight trends by year and age, where each year's rows share a shock of 2%."""
    rng = np.random.default_rng(0)
    series, year, age = np.indices((SERIES, 25, 6)).reshape(3, -1)
    shock = rng.normal(0, 0.02, (SERIES, 25))[series, year]
    deaths = rng.poisson(2000 * np.exp(0.1 * age - 0.02 * year + shock))
    return pd.DataFrame({"series": series, "year": year, "age": age, "deaths": deaths})


@pytest.mark.parametrize(("method", "options"), [(ek.okls, {"permutations": 99}), (ek.segmented, {})])
def test_a_shock_shared_by_a_year_makes_no_knots_and_widens_the_intervals(by_age, method, options):
    fits = method(
        "deaths ~ year + C(age)", by_age, family="quasipoisson", by="series", resamples=199, **options
    )
    assert (fits.overview().n_knots > 0).mean() < 0.05 + SLACK
    average, truth = fits.aapc(), 100 * np.expm1(-0.02)
    assert ((average.lower <= truth) & (truth <= average.upper)).mean() > 0.95 - SLACK
    band, truth = fits.predict(), 2000 * np.exp(0.1 * by_age.age - 0.02 * by_age.year)
    assert ((band.lower <= truth) & (truth <= band.upper)).mean() > 0.95 - SLACK


@pytest.mark.parametrize("method", [ek.okls, ek.segmented])
def test_a_true_knot_is_detected_despite_shared_shocks(by_age, method):
    data = by_age.query("series < 30")
    data = data.assign(deaths=np.round(data.deaths * np.exp(0.03 * np.maximum(data.year - 12, 0))))
    fits = method("deaths ~ year + C(age)", data, family="quasipoisson", by="series")
    assert (fits.overview().n_knots == 1).mean() >= 0.9


def simulate_years(year_count, shared_sd, slope_change):
    rng = np.random.default_rng(year_count)
    series, year, age = np.indices((SERIES, year_count, 6)).reshape(3, -1)
    eta = slope_change * np.maximum(year - (year_count - 1) / 2, 0)
    eta += rng.normal(0, shared_sd, (SERIES, year_count))[series, year]
    return {"series": series, "year": year, "age": age, "deaths": rng.poisson(3000 * np.exp(eta))}


@pytest.mark.parametrize("year_count", [5, 7, 9])
def test_shared_noise_is_allowed_for_in_short_series(year_count):
    data = simulate_years(year_count, shared_sd=0.03, slope_change=0)
    options = {"family": "quasipoisson", "by": "series", "resamples": 199}
    for method in (ek.segmented, partial(ek.okls, permutations=99)):
        fits = method("deaths ~ year + C(age)", data, **options)
        assert (fits.overview().n_knots > 0).mean() < 0.05 + SLACK
    average = fits.aapc()
    assert ((average.lower <= 0) & (average.upper >= 0)).mean() > 0.95 - SLACK


def test_a_short_series_without_shared_noise_keeps_its_power():
    data = simulate_years(7, shared_sd=0, slope_change=0.05)
    fits = ek.okls("deaths ~ year + C(age)", data, family="quasipoisson", by="series", permutations=99)
    assert (fits.overview().n_knots == 1).mean() > 0.9


@pytest.mark.parametrize("people", [20, 60])
def test_the_average_slope_is_covered_under_random_slopes(people):
    rng = np.random.default_rng(1)
    series, person, time = np.indices((SERIES, people, 10)).reshape(3, -1)
    level, slope = rng.normal(size=(2, SERIES, people))[:, series, person]
    y = 2 * level + 0.3 * slope * time + rng.normal(0, 0.5, len(time))
    data = pd.DataFrame({"series": series, "person": person, "time": time, "y": y})
    fits = ek.segmented("y ~ time", data, groups="person", by="series", resamples=399)
    for table in (fits.aapc(), fits.predict([9])):
        assert 0.95 - SLACK < ((table.lower <= 0) & (table.upper >= 0)).mean() < 1


def test_events_by_person_choose_the_knots_of_their_sums():
    rng, year = np.random.default_rng(2), np.arange(25)
    events = rng.binomial(80, 1 / (1 + np.exp(2 - 0.08 * year + 0.14 * np.maximum(year - 12, 0))), (20, 25))
    sums = pd.DataFrame(
        {"series": np.arange(500) // 25, "year": np.tile(year, 20), "y": events.ravel(), "n": 80}
    )
    rows = sums.loc[sums.index.repeat(80)]
    rows = rows.assign(y=1 * (np.tile(np.arange(80), 500) < rows.y))
    options = {"family": "binomial", "by": "series", "max_knots": 4}
    summed, single = (
        ek.segmented("y ~ year", sums, trials="n", **options),
        ek.segmented("y ~ year", rows, **options),
    )
    pd.testing.assert_frame_equal(single.knots, summed.knots, atol=1e-3)


def test_an_interaction_is_plotted_at_the_reference_level():
    year, male = np.divmod(np.arange(50), 2)
    deaths = np.random.default_rng(3).poisson(5000 * np.exp(year * np.where(male, 0.03, -0.03)))
    data = pd.DataFrame({"year": year, "sex": np.where(male, "m", "f"), "deaths": deaths})
    fit = ek.segmented("deaths ~ year * sex", data, family="poisson", n_knots=0)
    panel = fit.plot().axes[0]
    assert "reference level (or 0) of sex" in repr(fit)
    assert "reference level (or 0) of sex" in panel.get_ylabel()
    for line in panel.lines[:2]:
        np.testing.assert_allclose(line.get_ydata(), 5000 * np.exp(-0.03 * line.get_xdata()), rtol=0.07)


def test_a_population_cannot_be_applied_twice():
    data = pd.DataFrame({"year": range(12), "y": 5.5 + np.arange(12) % 3, "pop": 1000})
    with pytest.warns(ek.DataWarning, match="already a rate"):
        ek.segmented("y ~ year", data, family="quasipoisson", exposure="pop")
    with pytest.raises(ek.OptionError, match="Keep one"):
        ek.segmented("y ~ year + offset(log(pop))", data, family="quasipoisson", exposure="pop")


def test_numeric_date_codes_raise():
    data = pd.DataFrame({"month": 201801 + np.arange(24) % 12 + np.arange(24) // 12 * 100, "rate": 5.0})
    with pytest.raises(ek.DataError, match="%Y%m"):
        ek.joinpoint("rate ~ month", data)
