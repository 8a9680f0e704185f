"""Sampling weights: agreement with R, invariance to their scale, and calibration under informative sampling."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import epiknot as ek

DATA_DIRECTORY = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA_DIRECTORY / "survey_expected.json").read_text())
SURVEY = pd.read_csv(DATA_DIRECTORY / "survey.csv")


def draw_informative_sample(seed, population_size=2000):
    """Return a Poisson sample whose inclusion probability depends on the error term. The slope is 0.5."""
    rng = np.random.default_rng(seed)
    x, z, error, noise = rng.normal(size=(4, population_size))
    probability = 0.1 + 0.8 * special.expit(-1.5 + 1.5 * error + x)
    y = 1 + 0.5 * x + error
    is_observed = 0.5 + z + 0.5 * error + 0.75**0.5 * noise > 0
    data = pd.DataFrame({"x": x, "z": z, "y": y, "partial": np.where(is_observed, y, np.nan)})
    return data.assign(w=1 / probability)[rng.random(population_size) < probability]


def assert_same_covariance(actual, expected, tolerance=1e-5):
    scales = np.outer(*[np.sqrt(np.diag(expected))] * 2)
    assert_allclose(actual / scales, expected / scales, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "response"), [("normal", "y"), ("binomial", "event"), ("poisson", "count")]
)
def test_matches_svyglm(family, response):
    fit, expected = (
        ek.gamlss(f"{response} ~ x + group", SURVEY, family=family, sampling_weights="w"),
        EXPECTED[family],
    )
    assert_allclose(fit.tidy().estimate[:4], expected["estimate"], atol=1e-5)
    assert_same_covariance(fit.vcov().to_numpy()[:4, :4], np.array(expected["vcov"]), 1e-4)
    assert fit.terms().set_index("term").chi2["group"] == pytest.approx(expected["group_chi2"], rel=1e-4)
    assert fit.nobs == len(SURVEY)


def test_aic_matches_svyglm():
    fit = ek.gamlss("event ~ x + group", SURVEY, family="binomial", sampling_weights="w")
    expected = EXPECTED["binomial"]
    naive, robust = np.array(expected["naive_vcov"]), np.array(expected["vcov"])
    trace = np.trace(np.linalg.solve(naive, robust))
    assert fit.aic == pytest.approx(expected["deviance"] + 2 * trace, rel=1e-6)
    # R's penalty omits the intercept. Ours counts every coefficient, so that families can be compared.
    slope_trace = np.trace(np.linalg.solve(naive[1:, 1:], robust[1:, 1:]))
    assert fit.aic - 2 * (trace - slope_trace) == pytest.approx(expected["aic"], rel=1e-6)


@pytest.mark.parametrize("family", ["weibull", "lognormal"])
def test_censored_fit_matches_robust_survreg(family):
    fit = ek.gamlss("time ~ x + group", SURVEY, family=family, lower="limit", sampling_weights="w")
    # The Weibull shape is the reciprocal of survreg's scale, and survreg omits the factor n / (n - 1).
    signs = np.array([1, 1, 1, 1, -1 if family == "weibull" else 1])
    assert_allclose(fit.tidy().estimate * signs, EXPECTED[family]["estimate"], atol=1e-5)
    covariance = fit.vcov().to_numpy() * np.outer(signs, signs) * (1 - 1 / len(SURVEY))
    assert_same_covariance(covariance, np.array(EXPECTED[family]["vcov"]), 1e-4)


def compute_numerical_sandwich(compute_row_logliks, estimate, step=1e-4):
    def differentiate(function, point):
        offsets = step * np.eye(len(point))
        return np.array(
            [(function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets]
        )

    scores = differentiate(compute_row_logliks, estimate)
    hessian = differentiate(lambda point: differentiate(compute_row_logliks, point).sum(axis=1), estimate)
    bread = np.linalg.inv(hessian)
    return bread @ (scores.shape[1] * np.cov(scores)) @ bread


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_censored_truncated_sandwich_matches_numerical_derivatives(family):
    values, limits = (SURVEY.y, (0.0, 3.5)) if family == "normal" else (SURVEY["count"], (1, 6))
    data = SURVEY.assign(y=values)[values.between(*limits)]
    is_censored = np.arange(len(data)) % 3 == 0
    lower, upper = np.where(data.y < 2, -np.inf, 2), np.where(data.y < 2, 2 - (family == "poisson"), np.inf)
    fit = ek.gamlss(
        "y ~ x",
        data.assign(y=data.y.mask(is_censored)),
        family=family,
        sampling_weights="w",
        lower=lower,
        upper=upper,
        truncate_lower=limits[0],
        truncate_upper=limits[1],
    )

    def compute_row_logliks(point):
        eta, shift = point[0] + point[1] * data.x.to_numpy(), int(family == "poisson")
        model = stats.poisson(np.exp(eta)) if shift else stats.norm(eta, np.exp(point[2]))
        density = model.pmf(data.y) if shift else model.pdf(data.y)
        interval = model.cdf(upper.clip(*limits)) - model.cdf(lower.clip(*limits) - shift)
        total = model.cdf(limits[1]) - model.cdf(limits[0] - shift)
        return data.w.to_numpy() * np.log(np.where(is_censored, interval, density) / total)

    expected = compute_numerical_sandwich(compute_row_logliks, fit.tidy().estimate.to_numpy())
    assert_same_covariance(fit.vcov().to_numpy(), expected, 1e-4)


def test_heckman_sandwich_matches_numerical_derivatives():
    data = draw_informative_sample(1)
    fit = ek.copula_selection("partial ~ x", data, selection="~ z", sampling_weights="w")

    def compute_row_logliks(point):
        index, sigma, rho = point[0] + point[1] * data.z, np.exp(point[4]), np.tanh(point[5])
        residual = (data.y - point[2] - point[3] * data.x) / sigma
        observed = stats.norm.logpdf(residual) - np.log(sigma)
        observed += stats.norm.logcdf((index + rho * residual) / np.sqrt(1 - rho**2))
        return data.w.to_numpy() * np.where(data.partial.isna(), stats.norm.logcdf(-index), observed)

    expected = compute_numerical_sandwich(compute_row_logliks, fit.tidy().estimate.to_numpy())
    assert_same_covariance(fit.vcov().to_numpy(), expected, 1e-4)
    assert fit.dependence().se[0] == pytest.approx(np.sqrt(expected[5, 5]) * (1 - fit.theta**2), rel=1e-3)
    assert_allclose(fit.maxima.loc[0, ["loglik", "aic"]].astype(float), [fit.loglik, fit.aic])


def collect_gamlss_results(data):
    options = {"sigma": "~ x", "lower": "limit", "sampling_weights": "w"}
    fit = ek.gamlss("time ~ s(x) + group", data, family="weibull", **options)
    comparison = ek.compare_families("time ~ x", data, ["weibull", "gamma", "lognormal"], **options)
    tables = [fit.tidy(), fit.terms(), fit.effect("s(x)"), fit.predict(data.head()), comparison.tidy()]
    return [
        *(table.select_dtypes("number") for table in tables),
        fit.impute(2, rng=1).values,
        fit.impute(2, method="bootstrap", rng=1).values,
        ek.impute("time ~ x", data, m=4, family=["gamma", "lognormal"], rng=1, **options).values,
    ]


@pytest.mark.filterwarnings("ignore:Imputed values of time")
@settings(max_examples=4)
@given(st.sampled_from([1e-200, 1e-3, 1000.0, 1e200]))
def test_gamlss_results_do_not_depend_on_the_scale(scale):
    scaled = collect_gamlss_results(SURVEY.assign(w=SURVEY.w * scale))
    for actual, expected in zip(scaled, collect_gamlss_results(SURVEY), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.filterwarnings("ignore::epiknot.StatisticalWarning")
def test_selection_results_do_not_depend_on_the_scale():
    def collect_results(data):
        options = {"selection": "~ z", "sampling_weights": "w"}
        fit = pickle.loads(
            pickle.dumps(ek.copula_selection("partial ~ x", data, copula="clayton", **options))
        )
        assert "profile likelihood" in str(fit)
        comparison = ek.compare_copulas("partial ~ x", data, ["gaussian", "frank"], **options)
        tables = [fit.tidy(), fit.terms(), fit.dependence(), fit.predict(data.head()), comparison.tidy()]
        draws = [fit.impute(2, method=method, rng=1).values for method in ("posterior", "bootstrap")]
        return [*(table.select_dtypes("number") for table in tables), *draws]

    data = draw_informative_sample(2, 1000).drop(columns="y")
    for actual, expected in zip(
        collect_results(data.assign(w=data.w * 1000)), collect_results(data), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_intervals_cover_under_informative_sampling():
    fits = [ek.gamlss("y ~ x", draw_informative_sample(seed), sampling_weights="w") for seed in range(200)]
    tables = pd.concat(fit.tidy().assign(truth=[1, 0.5, 0]) for fit in fits)
    coverage = tables.truth.between(tables.lower, tables.upper).groupby(level=0).mean()
    assert_allclose(coverage, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / len(fits)))


@pytest.mark.parametrize("method", ["posterior", "bootstrap"])
def test_parameter_draws_have_the_sandwich_variance(method):
    rng, draw_count = np.random.default_rng(0), 300
    # Rows with large weights are noisier, so the sandwich variance is about 2.3 times the model-based one.
    weights = rng.choice([1.0, 10.0], 300, p=[0.7, 0.3])
    y = rng.normal(size=300) * np.where(weights > 1, 1, 0.1)
    data = pd.DataFrame({"y": np.r_[y, [np.nan] * 4000], "w": np.r_[weights, [1] * 4000]})
    fit = ek.gamlss("y ~ 1", data, sampling_weights="w")
    values = fit.impute(draw_count, method=method, rng=1).values
    expected = np.sqrt(fit.tidy().se[0] ** 2 + values.var(axis=1).mean() / 4000)
    assert values.mean(axis=1).std() == pytest.approx(expected, rel=3 / np.sqrt(2 * draw_count))


def test_default_imputation_uses_the_weights():
    rng = np.random.default_rng(0)
    cost = np.r_[np.zeros(200), rng.lognormal(size=200), [np.nan] * 500]
    data = {"cost": cost, "w": np.where(cost == 0, 0.9, 0.1)}
    imputed = ek.impute("cost ~ 1", data, m=5, sampling_weights="w", rng=1)
    assert np.mean(imputed.values == 0) == pytest.approx(0.9, abs=0.03)


def test_separation_does_not_give_a_small_p_value():
    data = SURVEY.assign(event=SURVEY.event.mask(SURVEY.group == "c", 0))
    with pytest.warns(ek.StatisticalWarning, match="infinite"):
        table = ek.gamlss("event ~ x + group", data, family="binomial", sampling_weights="w").tidy()
    subset = ek.gamlss(
        "event ~ x + group", data.query("group != 'c'"), family="binomial", sampling_weights="w"
    )
    assert table.p_value[3] > 0.9
    assert_allclose(table.se[:3], subset.tidy().se, rtol=0.01)


def test_wald_test_of_many_levels_matches_the_dense_formula():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=2400), "site": np.arange(2400) % 120, "w": rng.uniform(1, 5, 2400)}
    fit = ek.gamlss("y ~ C(site)", data, sampling_weights="w")
    estimate, covariance = fit.tidy().estimate.to_numpy()[1:-1], fit.vcov().to_numpy()[1:-1, 1:-1]
    assert fit.terms().chi2[0] == pytest.approx(estimate @ np.linalg.solve(covariance, estimate), rel=1e-5)


CALLS = {
    "gamlss": ek.gamlss,
    "compare_families": ek.compare_families,
    "impute": ek.impute,
    "copula_selection": lambda *args, **options: ek.copula_selection(*args, selection="~ limit", **options),
    "compare_copulas": lambda *args, **options: ek.compare_copulas(*args, selection="~ limit", **options),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("time ~ x", {"weights": "w"}, ek.DataError, "'w' has .* not an integer.*sampling_weights="),
        ("time ~ x", {"weights": 2, "sampling_weights": "w"}, ek.OptionError, "cannot be combined"),
        ("time ~ x", {"sampling_weights": "x"}, ek.DataError, "is negative"),
        ("time ~ re(group)", {"sampling_weights": "w"}, ek.OptionError, r"sampling_weights=.*re\(group\)"),
        ("time ~ x", {"sampling_weights": "w", "sigma": "~ mrf(group)"}, ek.OptionError, r"C\(group\)"),
    ],
)
def test_invalid_weights_are_rejected(call, formula, options, error, message):
    with pytest.raises(error, match=message):
        CALLS[call](formula, SURVEY, **options)
