"""The kernels against their dense, numerically differentiated references, and against mpmath in the tails."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import epiknot as ek
from epiknot._core.additive import evaluate_log_density, evaluate_log_tails
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.families import FAMILIES, get_family
from epiknot.reference import gamlss as reference

EVERY_FAMILY = [*FAMILIES.values(), get_family("binomial", "probit"), get_family("binomial", "cloglog")]
CENTRES = {
    "weibull": [1, 0.8],
    "fisk": [1, 1.5],
    "student_t": [1, -1, 1.5],
    "bccg": [3, -1.4, 0.6],
    "dagum": [1, 1.5, -0.5],
    "singh_maddala": [1, 1.2, 0.3],
    "beta": [-0.5, -0.7],
    "binomial": [-0.4],
    "poisson": [1.5],
}
each_family = pytest.mark.parametrize("family", EVERY_FAMILY, ids=lambda family: family.kernel)


def simulate(family, rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, rows)
    eta = np.array(CENTRES.get(family.name, [1.5, -1.0]))[:, None] + 0.2 * x
    trials = rng.integers(4, 12, rows).astype(float) if family.name == "binomial" else None
    return x, eta, trials, reference.distribution(family, eta, trials).ppf(rng.uniform(size=rows))


@each_family
def test_densities_and_tails_with_their_derivatives(family):
    _, eta, trials, y = simulate(family, 300)
    y = np.minimum(y, np.inf if trials is None else trials - 1)
    tails = evaluate_log_tails(family.kernel, y, list(eta), trials, derivatives=True)
    actual = [
        evaluate_log_density(family.kernel, y, list(eta), trials, derivatives=True),
        tails.lower,
        tails.upper,
    ]
    reference_functions = [
        reference.row_loglik(family, y, trials=trials),
        lambda eta: np.log(reference.distribution(family, eta, trials).cdf(y)),
        lambda eta: np.log(reference.distribution(family, eta, trials).sf(y)),
    ]
    for jets, expected in zip(actual, reference_functions, strict=True):
        gradient, hessian = reference.derivatives(expected, eta)
        assert_allclose(jets.value, expected(eta), rtol=1e-10, atol=1e-12)
        assert_allclose(jets.gradient, gradient, rtol=1e-5, atol=1e-6)
        assert_allclose(jets.hessian, hessian[np.tril_indices(len(eta))], rtol=1e-5, atol=1e-6)


def compute_exact_tail(name, y, mu, sigma, nu, upper):
    y, mu, sigma, nu = map(mpmath.mpf, (y, mu, sigma, nu))
    if name == "gamma":
        x = y / (mu * sigma**2)
        return mpmath.gammainc(sigma**-2, *((x, mpmath.inf) if upper else (0, x)), regularized=True)
    if name == "student_t":
        return mpmath.betainc(nu / 2, 0.5, 0, nu / (nu + ((y - mu) / sigma) ** 2), regularized=True) / 2
    if name == "inverse_gaussian":
        a, b = ((y / mu + side) / (sigma * mpmath.sqrt(y)) for side in (-1, 1))
        reflected = mpmath.exp(2 / (mu * sigma**2)) * mpmath.ncdf(-b)
        return mpmath.ncdf(-a) - reflected if upper else mpmath.ncdf(a) + reflected
    if name == "dagum":
        below = -nu * mpmath.log1p((y / mu) ** -sigma)
        return -mpmath.expm1(below) if upper else mpmath.exp(below)
    if name == "weibull":
        return mpmath.exp(-((y / mu) ** sigma)) if upper else -mpmath.expm1(-((y / mu) ** sigma))
    return mpmath.ncdf(-abs(y - mu) / sigma)


@pytest.mark.parametrize(
    ("name", "parameters", "low", "high"),
    [
        ("normal", (50, 5), -1e4, 900),
        ("weibull", (51.6, 13), 1e-40, 120),
        ("gamma", (50, 0.1), 1e-3, 2000),
        ("gamma", (2, 3), 1e-200, 1e5),
        ("student_t", (0, 1, 3), -1e60, 1e3),
        ("student_t", (0, 1, 1e6), -45, 9),
        ("inverse_gaussian", (50, 0.02), 0.5, 5000),
        ("dagum", (50, 20, 0.4), 1e-30, 1e30),
    ],
)
def test_far_tails_are_accurate(name, parameters, low, high):
    family = FAMILIES[name]
    eta = [
        np.full(2, np.log(p) if link == "log" else float(p))
        for p, link in zip(parameters, family.links, strict=True)
    ]
    result = evaluate_log_tails(name, np.array([low, high], dtype=float), eta, None, derivatives=True)
    tails = result.lower, result.upper
    assert all(np.isfinite([tail.value, *tail.gradient, *tail.hessian]).all() for tail in tails)
    with mpmath.workdps(60):
        for side, y in enumerate((low, high)):
            exact = mpmath.log(compute_exact_tail(name, y, *(*parameters, 0)[:3], upper=side))
            assert tails[side].value[side] == pytest.approx(float(exact), rel=1e-10)


@each_family
def test_means_and_quantiles(family):
    _, eta, trials, _ = simulate(family, 3)
    actual, expected = Distribution(family, list(eta), trials), reference.distribution(family, eta, trials)
    for probability in (0.001, 0.3, 0.99):
        assert_allclose(actual.quantile(probability), expected.ppf(probability), rtol=1e-8)
    if family.name != "bccg":
        assert_allclose(actual.mean(), expected.mean(), rtol=1e-10)


@pytest.mark.parametrize(
    ("sigma", "nu"), [(0.1, 3), (0.1, -0.5), (0.3, 0), (0.8, 0.5), (0.6, 4), (0.3, -2.5)]
)
def test_the_box_cox_mean(sigma, nu):
    eta = np.array([[5.0], [np.log(sigma)], [nu]])
    expected = reference.distribution(FAMILIES["bccg"], eta[:, 0])
    exact = sum(
        integrate.quad(expected.sf, *limits)[0] for limits in ((0, 10), (10, np.inf if nu < -1 else 500))
    )
    assert Distribution(FAMILIES["bccg"], list(eta)).mean()[0] == pytest.approx(exact, rel=1e-5)


def test_counts_far_beyond_their_bound_are_drawn_exactly():
    actual = Distribution(FAMILIES["poisson"], [np.full(1000, np.log(30.0))])
    draws = actual.quantile((np.arange(1000) + 0.5) / 1000, lower=599)
    probabilities = np.exp(stats.poisson.logpmf(np.arange(600, 640), 30) - stats.poisson.logpmf(600, 30))
    assert_allclose(
        np.bincount(draws.astype(int) - 600, minlength=40), 1000 * probabilities / probabilities.sum(), atol=1
    )


@each_family
def test_weighted_censored_truncated_fits(family):
    x, eta, trials, y = simulate(family, 700, seed=1)
    rng, (floor, low, high) = np.random.default_rng(2), np.quantile(y, [0.02, 0.3, 0.7], method="lower")
    is_retained = y >= floor
    x, eta, y, trials = (
        x[is_retained],
        eta[:, is_retained],
        y[is_retained],
        None if trials is None else trials[is_retained],
    )
    is_censored, weights = rng.random(len(y)) < 0.3, rng.integers(1, 4, len(y))
    lower = np.select([y > high, y > low], [high + family.discrete, low + family.discrete], floor)
    upper = np.select([y > high, y > low], [np.inf, high], low)
    data = pd.DataFrame({"x": x, "y": np.where(is_censored, np.nan, y)})
    fit = ek.gamlss(
        "y ~ x",
        data,
        family=family.name,
        link=family.links[0],
        sigma="~ x" if len(eta) > 1 else "~ 1",
        weights=weights,
        trials=trials,
        lower=np.where(y > low, lower, -np.inf),
        upper=upper,
        truncate_lower=floor,
    )
    loglik = reference.row_loglik(
        family,
        data.y.to_numpy(),
        trials=trials,
        weights=weights,
        bounds=(lower, upper),
        truncation=(floor, np.inf),
    )
    line = np.column_stack([np.ones_like(x), x])
    expected = reference.fit(
        loglik, [[reference.Term(m)] for m in (line, line, line[:, :1])[: len(eta)]], eta
    )
    table = fit.tidy()
    assert fit.loglik == pytest.approx(expected.loglik, rel=1e-10)
    assert np.abs((table.estimate - expected.coefficients) / table.se).max() < 1e-4
    assert_allclose(
        fit.vcov() / np.outer(table.se, table.se),
        expected.covariance / np.outer(table.se, table.se),
        atol=1e-4,
    )


def simulate_additive_data(rows, tied):
    rng, areas = np.random.default_rng(3), 30
    x, z = rng.uniform(-2, 2, (2, rows)).round(1 if tied else 12)
    area, group, sex = rng.integers(0, areas, rows), rng.integers(0, 25, rows), rng.integers(0, 2, rows)
    mu = np.sin(2 * x) * (1 + sex) + 0.3 * np.sin(area / 4) + 0.2 * rng.normal(size=25)[group] + 0.5 * z
    sigma = 0.4 * np.cos(2 * z) + 0.15 * np.cos(area / 5)
    y = mu + np.exp(sigma) * rng.logistic(size=rows)
    data = pd.DataFrame(
        {"y": y, "x": x, "z": z, "area": area, "group": group, "sex": np.array(["f", "m"])[sex]}
    )
    edges = [(a, b) for a in range(areas) for b in (a + 1, a + 5) if b < areas]
    adjacency = np.zeros((areas, areas))
    adjacency[tuple(np.transpose(edges))] = 1
    field = reference.field(area, adjacency + adjacency.T)
    line = reference.Term(np.column_stack([np.ones(rows), z, sex]))
    curves = [reference.spline(x, 12, rows=sex == level) for level in (0, 1)]
    one = reference.Term(np.ones((rows, 1)))
    terms = [[line, *curves, field, reference.intercepts(group)], [one, reference.spline(z), field]]
    return data, edges, terms, np.array([mu, sigma])


@pytest.mark.parametrize("tied", [True, False])
def test_smooth_fits_with_their_smoothing_and_bands(tied):
    data, edges, terms, eta = simulate_additive_data(5000, tied)
    formula = "y ~ z + sex + s(x, by=sex, k=12) + mrf(area) + re(group)"
    fit = ek.gamlss(formula, data, family="logistic", sigma="~ s(z) + mrf(area)", neighbours=edges)
    expected = reference.fit(reference.row_loglik(FAMILIES["logistic"], data.y.to_numpy()), terms, eta)
    assert_allclose(fit.terms().penalty.dropna(), expected.smoothing, rtol=0.01)
    assert fit.edf == pytest.approx(expected.edf, abs=0.02)
    for part, estimate, se in zip(("mu", "sigma"), expected.eta, expected.eta_se, strict=True):
        actual = fit.predict(what=part, link=True)
        assert np.abs((actual.estimate - estimate) / se).max() < 0.005
        assert_allclose(actual.se, se, rtol=0.002)
    table = fit.tidy()
    assert_allclose(table.se[:3], np.sqrt(np.diag(expected.covariance))[:3], rtol=0.002)
    assert_allclose(table.estimate[:3], expected.coefficients[:3], atol=1e-4)
    area = fit.effect("mrf(area)").set_index("area").loc[data.area]
    columns = slice(25, 25 + 29)
    assert_allclose(area.estimate, terms[0][3].matrix @ expected.coefficients[columns], atol=1e-3)
    variance = np.einsum(
        "rc,rc->r", terms[0][3].matrix @ expected.covariance[columns, columns], terms[0][3].matrix
    )
    assert_allclose(area.se, np.sqrt(variance), rtol=0.005)


def test_a_fixed_penalty_equals_the_reference():
    data, _, _, eta = simulate_additive_data(400, tied=False)
    fit = ek.gamlss("y ~ s(x, penalty=3)", data, family="gumbel_min")
    one = reference.Term(np.ones((400, 1)))
    loglik = reference.row_loglik(FAMILIES["gumbel_min"], data.y.to_numpy())
    expected = reference.fit(
        loglik, [[one, reference.spline(data.x.to_numpy())], [one]], eta + 1, smoothing=[3.0]
    )
    assert (fit.loglik, fit.edf) == pytest.approx((expected.loglik, expected.edf), rel=1e-6)
    slopes = np.zeros((400, len(expected.coefficients)))
    sigma = np.exp(expected.eta[1])
    slopes[:, :-1] = np.hstack([one.matrix, reference.spline(data.x.to_numpy()).matrix])
    slopes[:, -1] = sigma * np.log(-np.log(0.1))
    actual = fit.predict(q=0.9)
    assert_allclose(actual.estimate, expected.eta[0] + slopes[:, -1], atol=1e-5)
    assert_allclose(
        actual.se, np.sqrt(np.einsum("rc,rc->r", slopes @ expected.covariance, slopes)), rtol=1e-5
    )
