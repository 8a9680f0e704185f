import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special, stats

from benchmarks.calibration import copulas as exact
from epiknot._core.selection import evaluate_rows
from epiknot.additive.selection.problem import Likelihood
from epiknot.distributions.copulas import COPULAS, get_copula
from epiknot.distributions.families import FAMILIES, get_family
from epiknot.errors import ConvergenceError
from epiknot.reference import selection as reference
from epiknot.reference.gamlss import derivatives

EDGE = 27.64  # the log odds of 1 - 1e-12


def get_moderate_copula(name):
    copula = get_copula(name)
    return copula, float(
        copula.predictor(0.45 * sum(copula.tau_range) if copula.one_sided else 0.5 * copula.tau_range[0])
    )


@pytest.mark.parametrize("name", exact.CLOSED)
def test_closed_forms_match_high_precision_at_the_extremes(name):
    weakest, *_, strongest = exact.get_predictor_values(name)
    corners = [(-EDGE, -EDGE), (EDGE, EDGE), (-EDGE, EDGE), (5.0, -6.0)]
    for point in [*((a, b, s) for a, b in corners for s in (weakest, strongest)), (0.3, 0.2, 0.5)]:
        assert max(exact.compute_errors(name, point)) < 1e-6, point


@pytest.mark.parametrize("name", exact.ELLIPTICAL)
@pytest.mark.parametrize("point", [(-EDGE, -EDGE, 4.15), (EDGE, -EDGE, -4.15), (0.3, -6.0, -0.9)])
def test_elliptical_copulas_match_high_precision_at_the_extremes(name, point):
    assert max(exact.compute_errors(name, point)) < 1e-6


@pytest.mark.parametrize("name", [*COPULAS, "hougaard"])
def test_tau_is_that_of_the_copula(name):
    copula, s = get_moderate_copula(name)
    nodes, weights = np.polynomial.legendre.leggauss(200)
    a, b = (grid.ravel() for grid in np.meshgrid(14 * nodes, 14 * nodes))
    mass = 14 * weights * special.expit(14 * nodes) * special.expit(-14 * nodes)
    # tau = 4 E[C] - 1, and the density is the slope of the conditional probability.
    points, kernel = [a, b, np.full(len(a), s)], copula.kernel()
    conditional = kernel.evaluate_conditional(*points, u_above=False, derivatives=True)
    density = np.exp(conditional.value) * conditional.gradient[0] / (special.expit(a) * special.expit(-a))
    expected = (
        4
        * np.outer(mass, mass).ravel()
        @ (density * np.exp(kernel.evaluate_corner(*points, u_above=False, v_above=False).value))
        - 1
    )
    assert copula.tau(s) == pytest.approx(expected, abs=2e-5)
    assert copula.predictor(copula.tau(s)) == pytest.approx(s, abs=1e-9)


def assert_likelihood_equals_reference(name, family, link):
    copula, s = get_moderate_copula(name)
    rng, margin = np.random.default_rng(1), get_family(family, link if family == "binomial" else None)
    levels = [0.3, 0.6, -0.2, 0.8][: 1 + len(margin.parameters)]
    eta = np.array([*levels, s])[:, None] + rng.uniform(-0.2, 0.2, (len(levels) + 1, 12))
    y = (
        rng.integers(0, 2 if family == "binomial" else 4, 9) * 1.0
        if margin.discrete
        else rng.uniform(0.4, 0.9, 9)
    )
    weights, kernel = rng.uniform(0.5, 2, 12), copula.kernel(binary=family == "binomial")
    selection = get_family("binomial", link).kernel
    model = Likelihood(selection, margin.kernel, margin.discrete, kernel, y, 9, weights, None, copula.limits)
    loglik = reference.row_loglik(np.r_[y, [np.nan] * 3], link, margin, name, copula.theta, weights)
    gradient, hessian = derivatives(loglik, eta, step=4e-3)
    jets = evaluate_rows(model, list(eta))
    expected, actual = (
        np.vstack([loglik(eta), gradient, hessian[np.tril_indices(len(eta))]]),
        np.vstack([jets.value, jets.gradient, jets.hessian]),
    )
    np.testing.assert_allclose(actual[:, :9], expected[:, :9], atol=2e-6, rtol=2e-6)
    selection_lanes = [0, 1, 1 + len(eta)]
    np.testing.assert_allclose(actual[selection_lanes, 9:], expected[selection_lanes, 9:], atol=1e-7)


@pytest.mark.parametrize("family", ["gumbel_min", "poisson", "binomial"])
@pytest.mark.parametrize("name", [name for name in [*COPULAS, "hougaard"] if name not in exact.ELLIPTICAL])
def test_likelihood_and_derivatives_equal_the_reference_for_every_copula(name, family):
    assert_likelihood_equals_reference(name, family, "logit")


@pytest.mark.parametrize("name", exact.ELLIPTICAL)
def test_likelihood_and_derivatives_equal_the_reference_for_elliptical_copulas(name):
    assert_likelihood_equals_reference(name, "normal", "probit")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_likelihood_and_derivatives_equal_the_reference_for_every_margin(family, link):
    assert_likelihood_equals_reference("frank", family, link)


@pytest.mark.parametrize("name", COPULAS)
def test_inversion_equals_the_reference(name):
    copula, s = get_moderate_copula(name)
    cases = [(0.3, 0, 1, 0.1), (0.05, 0.6, 1, 0.9), (0.8, 0, 0.2, 0.5), (0.4, 0.3, 0.9, 0.97)]
    for u, lower, upper, p in cases[: 1 if name in exact.ELLIPTICAL else None]:
        a, start, end = (special.logit([x]) for x in (u, float(lower), float(upper)))
        (fraction,) = copula.kernel().compute_missing_quantiles(a, np.array([s]), start, end, np.array([p]))
        expected = reference.missing_quantile(name, u, float(copula.theta(s)), lower, upper, p)
        assert lower + fraction * (upper - lower) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", [*exact.ELLIPTICAL, "frank", "joe270", "clayton"])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0.5, np.inf), (-1.0, -0.4), (5.0, np.inf)])
@pytest.mark.parametrize("s", [-1.5, 0.6])
def test_direct_draws_are_distributed_as_the_inverted_ones(name, bounds, s):
    kernel, p = get_copula(name).kernel(), (np.arange(20_000) + 0.5) / 20_000
    rows = [*(np.full(len(p), value) for value in (0.2, s, *bounds)), np.random.default_rng(0).permutation(p)]
    drawn, quantiles = (
        kernel.compute_missing_quantiles(*rows, seed=1),
        np.sort(kernel.compute_missing_quantiles(*rows)),
    )
    assert stats.kstest(np.interp(drawn, quantiles, p), "uniform").pvalue > 0.01 / 40


@pytest.mark.parametrize("name", COPULAS)
def test_extreme_corners_are_accurate_at_independence(name):
    copula, a, b = get_copula(name), np.array([-27.0, 27, 27, -27]), np.array([-25.0, 25, -25, 25])
    if name != "student_t":
        s = np.full(4, -70.0 if copula.one_sided else 0.0)
        for u_above, v_above in itertools.product([False, True], repeat=2):
            product = special.log_expit(-a if u_above else a) + special.log_expit(-b if v_above else b)
            np.testing.assert_allclose(
                copula.kernel().evaluate_corner(a, b, s, u_above=u_above, v_above=v_above).value,
                product,
                atol=1e-9,
            )


@settings(max_examples=300)
@given(
    name=st.sampled_from(list(COPULAS)),
    strength=st.floats(-0.98, 0.98),
    a=st.floats(-30, 30),
    start=st.floats(-60, 60) | st.just(-np.inf),
    width=st.floats(1e-3, 30) | st.just(np.inf),
)
@example(name="gaussian", strength=0.96875, a=-13.0, start=-np.inf, width=np.inf)
def test_inversion_attains_its_probability_for_extreme_bounds(name, strength, a, start, width):
    copula = get_copula(name)
    tau = (
        abs(strength) * copula.tau_range[int(strength > 0)]
        if not copula.one_sided
        else abs(strength) * copula.direction
    )
    p, kernel = np.array([0.01, 0.5, 0.99]), copula.kernel()
    end = start + width if np.isfinite(start) else width
    a, s, start, end = (np.full(3, float(x)) for x in (a, copula.predictor(tau, 10), start, end))
    fractions = kernel.compute_missing_quantiles(a, s, start, end, p)
    assert ((fractions > 0) & (fractions < 1)).all()
    log_fraction, log_complement = np.log(fractions), np.log1p(-fractions)
    below = np.logaddexp(special.log_expit(start) + log_complement, special.log_expit(end) + log_fraction)
    quantile = below - np.logaddexp(
        special.log_expit(-start) + log_complement, special.log_expit(-end) + log_fraction
    )
    sides = [
        [kernel.evaluate_corner(a, b, s, u_above=False, v_above=above).value for b in (start, quantile, end)]
        for above in (False, True)
    ]
    first, middle, last = np.exp((logs := np.array(sides[int(sides[1][0][0] < sides[0][2][0])])) - logs.max())
    # A fraction near 1 loses its digits to rounding.
    resolved = fractions < 1 - 1e-9
    np.testing.assert_allclose(((middle - first) / (last - first))[resolved], p[resolved], atol=1e-5)


@pytest.mark.parametrize("name", COPULAS)
def test_the_search_for_a_fixed_tau_checks_its_residual(name):
    copula = COPULAS[name]
    for tau in np.outer(copula.tau_range, [1e-4, 0.5, 0.99]).ravel():
        assert copula.tau(copula.solve_predictor(tau)) == pytest.approx(tau, abs=1e-6)
    with pytest.raises(ConvergenceError, match="tau=2"):
        copula.solve_predictor(2)
