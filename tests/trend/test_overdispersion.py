"""The estimated variance function of counts that span a wide range."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

SERIES = 200
METHODS = {
    "joinpoint": partial(ek.joinpoint, variance="poisson"),
    "segmented": partial(ek.segmented, family="quasipoisson", max_knots=3),
    "okls": partial(ek.okls, family="quasipoisson", max_knots=3, permutations=59),
}


def simulate_counts(series_count, row_count, sigma):
    rng = np.random.default_rng(0)
    series, x = np.indices((series_count, row_count)).reshape(2, -1)
    means = 100 * 50 ** (x / (row_count - 1)) * rng.gamma(1 / sigma, sigma, len(x))
    return pd.DataFrame({"series": series, "x": x, "deaths": rng.poisson(means)})


@pytest.mark.parametrize("name", METHODS)
def test_relative_noise_makes_few_false_knots(name):
    fits = METHODS[name]("deaths ~ x", simulate_counts(SERIES, 30, 0.01), by="series")
    # Poisson weights give about 0.25.
    assert (fits.overview().n_knots > 0).mean() < 0.12


@pytest.mark.parametrize("name", ["joinpoint", "segmented"])
def test_the_variance_function_is_recovered(name):
    fit = METHODS[name]("deaths ~ x", simulate_counts(1, 2500, 0.005), n_knots=0)
    assert fit.state.overdispersion[0] == pytest.approx(0.005, rel=0.4)
    squares = fit.residuals().to_numpy() ** 2
    assert squares[:1250].mean() / squares[1250:].mean() == pytest.approx(1, abs=0.15)
    assert "mean^2" in repr(fit.summary(ci="parametric"))


def test_a_series_is_weighted_as_it_would_be_alone():
    data = simulate_counts(5, 30, 0.01)
    batch = METHODS["segmented"]("deaths ~ x", data, by="series")
    alone = METHODS["segmented"]("deaths ~ x", data[data.series == 3])
    assert alone.state.overdispersion[0] > 0
    pd.testing.assert_frame_equal(batch[3].tidy(ci="parametric"), alone.tidy(ci="parametric"))


def test_the_nci_preset_keeps_poisson_weights():
    fit = ek.joinpoint("deaths ~ x", simulate_counts(1, 30, 0.01), variance="poisson", preset="nci")
    assert fit.state.overdispersion[0] == 0


@pytest.mark.parametrize("name", ["joinpoint", "segmented"])
def test_a_censored_series_is_unchanged_by_the_refit_of_another(name):
    censored = pd.DataFrame({"series": 1, "x": range(30), "deaths": np.random.default_rng(1).poisson(12, 30)})
    censored["deaths"] = censored.deaths.where(censored.deaths > 9)
    data = pd.concat([simulate_counts(1, 30, 0.01), censored], ignore_index=True)
    batch = METHODS[name]("deaths ~ x", data, by="series", upper=9)
    alone = METHODS[name]("deaths ~ x", censored, upper=9)
    assert batch.state.overdispersion[0] > 0
    pd.testing.assert_frame_equal(batch[1].aapc(), alone.aapc())
