"""Segmented regression and OKLS against the dense reference, and against statsmodels at the same knots."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import epiknot as ek
from epiknot.reference.segmented import Series


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(12, 24), st.integers(1, 2), st.integers(2, 3), st.booleans())
def test_no_worse_than_many_starts(seed, n, count, min_points, tied):
    rng = np.random.default_rng(seed)
    x = np.r_[np.arange(10.0), rng.integers(0, 3, n - 10)] if tied else rng.uniform(0, 10, n)
    z, weights = rng.normal(size=n) + x / 4, rng.uniform(0.3, 3, n)
    y = rng.uniform(0, 1) * np.abs(x - 6) + z + rng.normal(size=n)
    series = Series(x, y, weights, z[:, None], min_points)
    fit = ek.segmented(
        "y ~ x + z", {"x": x, "y": y, "z": z, "w": weights}, weights="w", n_knots=count, min_points=min_points
    )
    assert series.allows(fit.knots[None]).all()
    assert fit.deviance == pytest.approx(series.sse(fit.knots), rel=1e-9)
    assert fit.deviance <= series.multi_start(count, rng, starts=60)[1] * (1 + 1e-9)
    assert fit.score_test().statistic[0] == pytest.approx(series.score_statistic())


@pytest.mark.parametrize("seed", range(6))
def test_the_okls_path_equals_the_reference(seed):
    data = ek.TrendScenario(18, seed % 3, 0.7).simulate(1, seed)
    fit = ek.okls("y ~ x", data, test="wald")
    path = Series.plain(data.x.to_numpy(), data.y.to_numpy(), 3).okls_path(4, 0.05, np.random.default_rng(0))
    assert fit.tests.alternative_knots.tolist() == [len(knots) for knots, _ in path]
    np.testing.assert_allclose(fit.tests.p_value, [p_value for _, p_value in path], rtol=1e-3)
    np.testing.assert_allclose(fit.tests.level, 0.05 / fit.tests.alternative_knots)
    for knots, _ in path:
        np.testing.assert_allclose(fit.selection.knots[len(knots)], knots, atol=1e-3)


@pytest.fixture
def panel():
    """Synthetic outcomes of 30 sites, with a knot at 5.3."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.uniform(0, 10, 360), "z": rng.normal(size=360), "site": np.arange(360) % 30}
    )
    data["x"] = (data.x + data.site / 6) / 1.5
    eta = 0.3 * data.x - 0.6 * np.maximum(data.x - 5.3, 0) + 0.2 * data.z + rng.normal(0, 0.2, 30)[data.site]
    data["pop"] = rng.integers(5, 15, 360)
    data["count"] = rng.poisson(data["pop"] * np.exp(eta) * rng.gamma(20, 1 / 20, 360))
    data["events"] = rng.binomial(data["pop"], 1 / (1 + np.exp(1 - eta)))
    return data.assign(y=eta + rng.normal(0, 0.15, 360))


def build_design(data, knot, *, step=False):
    """With `step`, the last column is Muggeo's, whose coefficient is the knot's error times the change."""
    columns = [np.ones(len(data)), data.x, np.maximum(data.x - knot, 0), data.z]
    return np.column_stack([*columns, data.x >= knot] if step else columns).astype(float)


def assert_same_inference(fit, held, linearised, rtol=1e-5):
    tidy = fit.tidy().set_index("term")
    terms = tidy.loc[["Intercept", "slope1", "change1", "z"]]
    np.testing.assert_allclose(terms.estimate, held.params[:4], rtol=rtol)
    np.testing.assert_allclose(terms.se, linearised[:4], rtol=rtol)
    assert tidy.se["knot1"] == pytest.approx(linearised[4] / abs(held.params[2]), rel=rtol)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negative_binomial", "binomial"])
def test_glms_equal_statsmodels_at_the_best_knot(panel, family, grouped):
    size = {"trials" if family == "binomial" else "exposure": "pop"}
    formula = f"{'events' if family == 'binomial' else 'count'} ~ x + z"
    fit = ek.segmented(formula, panel, family=family, n_knots=1, groups="site" if grouped else None, **size)

    def model(knot, **options):
        if family == "binomial":
            return sm.GLM(
                np.c_[panel.events, panel["pop"] - panel.events],
                build_design(panel, knot, **options),
                sm.families.Binomial(),
            )
        theirs = (
            sm.families.NegativeBinomial(alpha=fit.nuisance["sigma"])
            if fit.nuisance
            else sm.families.Poisson()
        )
        return sm.GLM(
            panel["count"].to_numpy(),
            build_design(panel, knot, **options),
            theirs,
            exposure=panel["pop"].to_numpy(),
            # These are 1 unless a quasi-Poisson fit estimated its variance function.
            var_weights=fit.state.rows.sqrt_weight[np.argsort(fit.state.rows.positions)] ** 2,
        )

    held, full = model(fit.knots[0]).fit(tol=1e-12), model(fit.knots[0], step=True)
    at = np.r_[held.params, 0]
    covariance = np.linalg.inv(-full.hessian(at, scale=1.0, observed=False))
    if grouped:
        scores = pd.DataFrame(full.score_obs(at, scale=1.0)).groupby(panel.site).sum().to_numpy()
        covariance = covariance @ scores.T @ scores @ covariance * (30 / 29) * (359 / 355)
    elif family == "quasipoisson":
        covariance *= held.pearson_chi2 / 355
    assert_same_inference(fit, held, np.sqrt(np.diag(covariance)), rtol=1e-4)
    assert fit.deviance == pytest.approx(held.deviance, rel=1e-8)
    assert (
        np.isnan(fit.loglik) if family == "quasipoisson" else fit.loglik == pytest.approx(held.llf, rel=1e-9)
    )
    assert all(fit.deviance < model(knot).fit().deviance + 1e-7 for knot in np.linspace(1.5, 9, 25))
    np.testing.assert_allclose(
        fit.predict(panel).expected, held.mu * (panel["pop"] if family == "binomial" else 1), rtol=1e-5
    )


def test_the_negative_binomials_sigma_is_the_maximum_likelihood_one(panel):
    fit = ek.segmented("count ~ x + z", panel, family="negative_binomial", exposure="pop", n_knots=1)
    theirs = sm.NegativeBinomial(
        panel["count"].to_numpy(), build_design(panel, fit.knots[0]), exposure=panel["pop"].to_numpy()
    )
    assert fit.nuisance["sigma"] == pytest.approx(theirs.fit(method="newton", disp=0).params[-1], rel=1e-5)


def test_a_random_intercept_equals_dense_maximum_likelihood(panel):
    fit = ek.segmented("y ~ x + z", panel, groups="site", n_knots=1)

    def mixed(knot):
        return sm.MixedLM(panel.y.to_numpy(), build_design(panel, knot), panel.site.to_numpy()).fit(
            reml=False, method="powell", ftol=1e-12
        )

    held = mixed(fit.knots[0])
    assert fit.loglik == pytest.approx(held.llf, abs=1e-6)
    assert fit.nuisance["group_sd"] == pytest.approx(np.sqrt(held.cov_re[0, 0]), rel=1e-4)
    assert all(fit.loglik > mixed(fit.knots[0] + shift).llf for shift in (-1, -0.02, 0.02, 1))
    covariance = held.scale * np.eye(360) + held.cov_re[0, 0] * np.equal.outer(*[panel.site.to_numpy()] * 2)
    full = build_design(panel, fit.knots[0], step=True)
    errors = np.sqrt(np.diag(np.linalg.inv(full.T @ np.linalg.solve(covariance, full))) * 360 / 355)
    assert_same_inference(fit, held, errors, rtol=1e-4)
