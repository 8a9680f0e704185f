"""The iterations of segmented reach their optimum at any scale. The data are synthetic."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import epiknot as ek


@pytest.mark.parametrize("scale", [1e-15, 1e-9, 1e6])
def test_the_scale_of_the_weights_does_not_stop_scoring_early(scale):
    x = np.arange(30)
    counts = np.random.default_rng(0).poisson(3 * np.exp(0.15 * np.abs(x - 12)))
    data = pd.DataFrame({"x": x, "y": counts, "weight": scale})
    expected, fit = (
        ek.segmented("y ~ x", data, family="quasipoisson", n_knots=1, weights=weights).tidy(ci="parametric")
        for weights in (None, "weight")
    )
    np.testing.assert_allclose(fit.estimate, expected.estimate, rtol=1e-4)


@pytest.mark.parametrize("ratio", [0.01, 1, 100, 1e4, 1e6, 1e7, 5e8])
def test_the_variance_ratio_is_the_closed_form_of_a_balanced_design(ratio):
    rng, x = np.random.default_rng(1), np.arange(10.0) - 4.5
    y = 0.3 * x + np.sqrt(ratio) * rng.normal(size=(40, 1)) + rng.normal(size=(40, 10))
    data = {"x": np.tile(x, 40), "y": y.ravel(), "group": np.arange(400) // 10}
    within = y - y.mean(axis=1, keepdims=True) - x * (y @ x).mean() / (x @ x)
    variance = max(y.mean(axis=1).var() - (within**2).sum() / 360 / 10, 0)
    fit = ek.segmented("y ~ x", data, groups="group", n_knots=0)
    assert fit.nuisance["group_sd"] == pytest.approx(np.sqrt(variance), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("sigma", [0.01, 0.3, 5])
def test_no_nearby_point_has_a_higher_negative_binomial_likelihood(sigma):
    x = np.linspace(0, 1, 60)
    design = np.column_stack([np.ones(60), x, np.maximum(x - 0.5, 0)])
    y = np.random.default_rng(2).negative_binomial(1 / sigma, 1 / (1 + sigma * np.exp(design @ [6, 2, -4])))
    fit = ek.segmented("y ~ x", {"x": x, "y": y}, family="negative_binomial", knots=[0.5])

    def compute_loss(values):
        size, mean = np.exp(-values[3]), np.exp(design @ values[:3])
        return -stats.nbinom.logpmf(y, size, size / (size + mean)).sum()

    best = optimize.minimize(compute_loss, [6, 2, -4, np.log(sigma)])
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-6)


@pytest.mark.parametrize("ratio", [1e10, 1e14, np.inf])
def test_a_variance_ratio_past_numerical_precision_raises(ratio):
    rng, x = np.random.default_rng(1), np.arange(10.0)
    y = 0.3 * x + rng.normal(size=(40, 1)) + rng.normal(size=(40, 10)) / np.sqrt(ratio)
    data = {"x": np.tile(x, 40), "y": y.ravel(), "group": np.arange(400) // 10}
    with pytest.raises(ek.ConvergenceError, match="SD is over 31217 times the residual SD"):
        ek.segmented("y ~ x", data, groups="group", n_knots=0)
