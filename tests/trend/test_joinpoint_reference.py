"""The kernels against exhaustive search and dense algebra."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import epiknot as ek
from epiknot.reference.joinpoint import Series


@st.composite
def problems(draw, *, ties=False):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind = draw(st.sampled_from(["plain", "spacing", "grid", "rho", "jump", "jump and rho", "jump and grid"]))
    n = draw(st.integers(8, 11 if kind == "spacing" or "grid" in kind else 18))
    x = np.cumsum(rng.uniform(0.2, 3, n) if draw(st.booleans()) else np.ones(n))
    z = (
        rng.integers(0, 3, n).astype(float)
        if ties
        else rng.normal(size=n) + draw(st.floats(0, 2)) * np.abs(x - x.mean())
    )
    weights = np.exp(rng.normal(size=n) * draw(st.sampled_from([0, 1, 3])))
    options = {}
    if kind == "spacing":
        options |= {"min_from_end": draw(st.integers(1, 3)), "min_between": draw(st.integers(0, 3))}
    if "grid" in kind:
        options["grid_points"] = draw(st.integers(1, 2))
    if "rho" in kind:
        options["rho"] = draw(st.floats(-0.9, 0.9))
    if "jump" in kind:
        options["jump"] = x[draw(st.integers(1, n - 3))] + 0.07
    series, count = Series(x, z, weights, **options), draw(st.integers(0, 3 if "grid" in kind else 4))
    assume(n > 2 * count + 3 and next(series.placements(count), None) is not None)
    return series, options, count


def fit_to(series, **options):
    data = {"x": series.x, "z": series.z, "se": series.weights**-0.5}
    preset = "nci" if options.get("rho") else None  # The reference has NCI's AR(1) covariance.
    return ek.joinpoint("z ~ x", data, se="se", log=False, preset=preset, **options)


@settings(max_examples=150)
@given(problems() | problems(ties=True))
def test_the_search_equals_exhaustive_search(problem):
    series, options, count = problem
    sse = series.sse_by_placement(count)
    assume(min(sse.values()) > 1e-9)
    fit = fit_to(series, n_knots=count, **options)
    assert fit.deviance == pytest.approx(min(sse.values()), rel=1e-8)
    assert series.fit(tuple(fit.knots))[1] == pytest.approx(fit.deviance, rel=1e-8)
    assert any(np.allclose(knots, fit.knots) for knots in sse)
    fitted = series.design(tuple(fit.knots)) @ series.fit(tuple(fit.knots))[0]
    np.testing.assert_allclose(fit.predict().estimate, fitted, atol=1e-7)


@settings(max_examples=80)
@given(problems())
def test_parametric_intervals_equal_dense_algebra(problem):
    series, options, count = problem
    fit = fit_to(series, n_knots=count, **options)
    if count:
        limits = fit.knot_intervals(ci="parametric")[["lower", "upper"]]
        np.testing.assert_allclose(limits, series.knot_limits(count))
    if series.jump is None and not series.rho and series.min_between >= 2:
        assert fit.selection.weight[0] == pytest.approx(series.criterion_weight(tuple(fit.knots)), abs=1e-9)
    beside_jump = series.jump is not None and np.any(
        np.abs(np.searchsorted(series.x, fit.knots) - np.searchsorted(series.x, series.jump)) <= 2
    )
    errors = fit.segments(ci="parametric").slope_se
    if not beside_jump and errors.notna().all() and not (series.rho and series.jump is not None):
        np.testing.assert_allclose(errors, series.slope_errors(tuple(fit.knots)), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"rho": 0.5}, {"jump": 6.5}, {"grid_points": 1}])
def test_permutation_p_values_equal_the_reference_within_monte_carlo_error(options):
    rng = np.random.default_rng(1)
    x = np.arange(14.0)
    series = Series(x, rng.normal(size=14) + 0.5 * np.abs(x - 9), rng.uniform(0.5, 2, 14), **options)
    tests = fit_to(series, max_knots=2, selection="permutation", permutations=9999, **options).tests
    assert len(tests) == 2
    for test in tests.itertuples():
        expected = series.permutation_p_value(test.null_knots, test.alternative_knots, 9999, rng)
        assert abs(test.p_value - expected) < 4 * np.sqrt(2 * expected * (1 - expected) / 9999)
