"""``rho=`` with weights that are made from the response. All series are synthetic."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import epiknot as ek
from epiknot.trend.variances import remove_response_noise


def simulate_counts(first_mean, series_count=50, change=0.0):
    """Return independent Poisson counts whose APC is 2% for 11 years, and then changes by `change`."""
    series, year = np.divmod(np.arange(series_count * 22), 22)
    mean = first_mean * 1.02**year * (1 + change) ** np.maximum(year - 11, 0)
    deaths = np.random.default_rng(0).poisson(mean)
    columns = {"series": series, "year": year, "deaths": deaths, "population": 1e5, "mean": mean}
    return pd.DataFrame(columns | {"rate": 1.0 * deaths, "se": np.sqrt(deaths), "constant_se": 10.0})


@pytest.mark.parametrize("rho", ["estimate", 0.5, 0.9])
@pytest.mark.parametrize("first_mean", [30, 200])
@pytest.mark.parametrize(
    "options",
    [
        {"se": "se"},
        {"se": "constant_se"},
        {"exposure": "population"},
        {"variance": "nci_poisson"},
        {"se": "se", "log": False},
        {"variance": "poisson", "log": False},
    ],
    ids=str,
)
def test_weights_from_the_counts_leave_level_and_trend_unbiased(options, first_mean, rho):
    data = simulate_counts(first_mean)
    fits = ek.joinpoint("deaths ~ year", data, by="series", rho=rho, **options)
    assert (fits.predict().estimate / data["mean"]).median() == pytest.approx(1, abs=0.05)
    if options.get("log", True):
        changes = fits.aapc(ci="parametric").aapc
        assert changes.mean() == pytest.approx(2, abs=max(0.3, 3 * changes.sem()))


@pytest.mark.parametrize("options", [{"rho": 0.9}, {"rho": "estimate"}, {"rho": "estimate", "preset": "nci"}])
def test_a_straight_line_cannot_imitate_a_joinpoint_through_its_weights(options):
    data = simulate_counts(5000, change=-0.08)
    fits = ek.joinpoint("rate ~ year", data, se="se", by="series", **options)
    assert np.abs(fits.predict().estimate / data["mean"] - 1).quantile(0.95) < 0.05


def test_resampled_intervals_cover_the_aapc_of_counts():
    data = simulate_counts(200, series_count=100)
    table = ek.joinpoint("rate ~ year", data, se="se", by="series", rho="estimate", resamples=99).aapc()
    assert ((table.lower < 2) & (table.upper > 2)).mean() > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 100)


def test_an_estimated_rho_does_not_absorb_a_clear_joinpoint():
    series, year = np.divmod(np.arange(100 * 30), 30)
    noise = np.random.default_rng(0).normal(0, 0.02, len(year))
    rate = np.exp(0.01 * year - 0.03 * np.maximum(year - 15, 0) + noise)
    fits = ek.joinpoint(
        "rate ~ year", {"series": series, "year": year, "rate": rate}, by="series", rho="estimate"
    )
    assert (fits.overview().n_knots > 0).mean() >= 0.9


def test_an_imprecise_year_keeps_its_low_weight():
    data = simulate_counts(5000, series_count=1)
    data.loc[10, ["rate", "se"]] *= [1.3, 30]
    fit = ek.joinpoint("rate ~ year", data, se="se", rho=0.5)
    assert np.abs(fit.predict().estimate / data["mean"] - 1).max() < 0.02


@pytest.mark.parametrize("knots", [[], [7.5]])
def test_rho_maximises_the_restricted_likelihood_in_dense_algebra(knots):
    rng, x = np.random.default_rng(1), np.arange(30.0)
    z, se = 0.1 * x + np.convolve(rng.normal(size=32), np.ones(3), "valid"), rng.uniform(0.5, 2, 30)
    sd = 1 / remove_response_noise(1 / se, z, np.zeros(30, dtype=int))
    design = np.column_stack([np.ones(30), x, *(np.maximum(x - knot, 0) for knot in knots)])

    def fit_dense(rho):
        differences = np.eye(30) - rho * np.eye(30, k=-1)
        ar1 = np.outer(sd, sd) * rho ** np.abs(np.subtract.outer(range(30), range(30)))
        precision = differences.T / np.diag(differences @ ar1 @ differences.T) @ differences
        information = design.T @ precision @ design
        fitted = design @ np.linalg.solve(information, design.T @ precision @ z)
        sse = (z - fitted) @ precision @ (z - fitted)
        determinants = np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]
        loglik = stats.multivariate_normal(fitted, np.linalg.inv(precision) * sse / 30).logpdf(z)
        return (30 - design.shape[1]) * np.log(sse) + determinants, fitted, loglik

    rho = optimize.minimize_scalar(lambda rho: fit_dense(rho)[0], bounds=(-0.99, 0.99)).x
    fit = ek.joinpoint("z ~ x", {"x": x, "z": z, "se": se}, se="se", log=False, rho="estimate", knots=knots)
    assert fit.nuisance["rho"] == pytest.approx(rho, abs=1e-4)
    _, fitted, loglik = fit_dense(fit.nuisance["rho"])
    np.testing.assert_allclose(fit.predict().estimate, fitted, atol=1e-9)
    assert fit.loglik == pytest.approx(loglik)


def test_real_overdose_trends_keep_their_direction(reference_data):
    data = pd.read_csv(reference_data / "trend" / "us_state_overdose" / "data.csv")
    plain, correlated = (
        ek.joinpoint("y ~ x", data, se="se", by="series", rho=rho) for rho in (None, "estimate")
    )
    changes = [fits.aapc(ci="parametric").aapc for fits in (plain, correlated)]
    assert (np.sign(changes[0]) == np.sign(changes[1])).all()
    fitted = correlated.predict()
    assert (fitted.estimate / fitted.observed).median() == pytest.approx(1, abs=0.05)


def test_the_preset_sets_defaults_and_explicit_arguments_win():
    data = simulate_counts(10, series_count=1)

    def get_deviance(**options):
        return ek.joinpoint("deaths ~ year", data, exposure="population", **options).deviance

    assert get_deviance(preset="nci") == get_deviance(variance="nci_poisson") != get_deviance()
    assert get_deviance(preset="nci", variance="poisson") == get_deviance()
    with pytest.raises(ek.OptionError, match="preset"):
        get_deviance(preset="seer")
