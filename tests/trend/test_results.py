"""The interface that trend results share with other fits: vcov, residuals, standard errors, weights and pickling."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import epiknot as ek

KNOT = 17.5


@pytest.fixture
def data():
    """Synthetic overdispersed counts with one knot, in shuffled rows that have text labels."""
    rng = np.random.default_rng(3)
    x = rng.permutation(np.arange(0, 40, 0.5))
    z = rng.normal(size=len(x))
    population = rng.integers(2000, 4000, len(x))
    log_risk = -4 + 0.04 * x - 0.08 * np.maximum(x - KNOT, 0) + 0.1 * z + rng.normal(0, 0.2, len(x))
    y = rng.poisson(population * np.exp(log_risk))
    columns = {"x": x, "z": z, "population": population, "y": y, "w": rng.integers(1, 4, len(x))}
    return pd.DataFrame(columns, index=[f"SECRET{index}" for index in range(len(x))])


def build_design(data, knot=KNOT):
    return np.column_stack([np.ones(len(data)), data.x, np.maximum(data.x - knot, 0), data.z])


@pytest.mark.parametrize("family", ["normal", "poisson", "quasipoisson", "negative_binomial", "binomial"])
def test_fixed_knots_match_statsmodels(data, family):
    arguments = {"normal": {}, "binomial": {"trials": "population"}}.get(
        family, {"exposure": "population", "per": 1}
    )
    fit = ek.segmented("y ~ x + z", data, family=family, knots=[KNOT], weights="w", **arguments)
    design = build_design(data)
    if family == "normal":
        model = sm.GLM(data.y, design, var_weights=data.w)
    elif family == "binomial":
        model = sm.GLM(
            data.y / data.population, design, sm.families.Binomial(), var_weights=data.w * data.population
        )
    else:
        distribution = (
            sm.families.NegativeBinomial(alpha=fit.nuisance["sigma"])
            if fit.nuisance
            else sm.families.Poisson()
        )
        poisson = sm.GLM(data.y, design, sm.families.Poisson(), exposure=data.population, var_weights=data.w)
        factors = 1 + fit.state.overdispersion[0] * poisson.fit(tol=1e-12).mu
        weights = data.w * factors.min() / factors
        model = sm.GLM(data.y, design, distribution, exposure=data.population, var_weights=weights)
    expected = model.fit(scale=fit.dispersion, tol=1e-12)
    assert fit.converged
    assert_allclose(fit.residuals(), expected.resid_pearson, rtol=1e-5, atol=1e-6)
    terms = [("mu", term) for term in ("Intercept", "slope1", "change1", "z")]
    assert_allclose(fit.vcov().loc[terms, terms], expected.cov_params(), rtol=1e-4)
    predicted = fit.predict()
    expected_se = expected.get_prediction(design).se_mean
    assert_allclose(predicted.se, expected_se, rtol=1e-4)
    assert_series_equal(fit.residuals("response"), predicted.observed - predicted.estimate, check_names=False)


def test_vcov_of_an_estimated_knot_equals_nonlinear_least_squares(data):
    data["y"] = build_design(data, 17.25) @ [1, 1, -2, 1] + np.random.default_rng(0).normal(0, 0.1, len(data))
    fit = ek.segmented("y ~ x + z", data, n_knots=1)
    (knot,) = fit.knots
    assert knot not in data.x.to_numpy()
    change = fit.tidy(ci="parametric").set_index("term").estimate["change1"]
    jacobian = np.column_stack([build_design(data, knot), -change * (data.x > knot)])
    terms = [*(("mu", term) for term in ("Intercept", "slope1", "change1", "z")), ("knot", "knot1")]
    assert_allclose(
        fit.vcov().loc[terms, terms], fit.dispersion * np.linalg.inv(jacobian.T @ jacobian), rtol=1e-7
    )


@pytest.mark.parametrize(
    "options", [{"n_knots": 0}, {"n_knots": 2}, {"knots": [2002]}, {"n_knots": 1, "jump": 2007.5}]
)
def test_joinpoint_vcov_and_residuals_agree_with_the_tables(rates, options):
    fit = ek.joinpoint("rate ~ year", rates, se="se", **options)
    table = fit.tidy(ci="parametric").set_index(["part", "term"])
    assert fit.vcov().index.equals(table.index)
    assert_allclose(np.sqrt(np.diag(fit.vcov())), table.se, rtol=1e-9)
    assert (fit.residuals() ** 2).sum() == pytest.approx(fit.deviance)


def test_batch_residuals_equal_those_of_each_series(data):
    fits = ek.segmented("log(y) ~ x + z", data, by="w", n_knots=1)
    assert fits.converged
    assert_series_equal(fits.residuals(), pd.concat(fit.residuals() for fit in fits.values())[data.index])


def test_weights_may_be_a_name_a_number_or_an_array(data):
    def fit_table(frame, weights):
        return ek.segmented("y ~ x", frame, family="poisson", n_knots=1, weights=weights).tidy(
            ci="parametric"
        )

    for weights in (data.w, data.w.to_numpy(), data.w.tolist()):
        assert_frame_equal(fit_table(data, weights), fit_table(data, "w"))
    assert_frame_equal(fit_table(data, 2), fit_table(data.assign(w=2), "w"))
    assert_frame_equal(fit_table(data.rename(columns={"w": 2}), 2), fit_table(data, "w"))
    with pytest.raises(ek.OptionError, match="one value for each of the 80 rows"):
        fit_table(data, [1, 2])
    with pytest.raises(ek.DataError, match="index differs"):
        fit_table(data, data.w.reset_index(drop=True))


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial"])
def test_fractional_weights_need_groups_if_the_dispersion_is_fixed(data, family):
    data = data.assign(y=data.y % 2 if family == "binomial" else data.y, id=range(len(data)))
    with pytest.raises(ek.DataError, match=r"not an integer.*groups="):
        ek.segmented("y ~ x", data, family=family, weights=data.w / 7)
    if family != "negative_binomial":
        first, second = (
            ek.segmented("y ~ x", data, family=family, weights=data.w * scale, groups="id", n_knots=0).vcov()
            for scale in (1 / 7, 100)
        )
        assert_allclose(first, second, rtol=1e-5)


def test_a_pickle_holds_row_positions_instead_of_labels(data):
    for fit in (ek.joinpoint("y ~ x", data, n_knots=1), ek.segmented("y ~ x + z", data, by="w", n_knots=1)):
        predicted = fit.predict()
        assert predicted.index.equals(data.index)
        assert_frame_equal(copy.deepcopy(fit).predict(), predicted)
        assert b"SECRET" not in pickle.dumps(fit)
        assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(), predicted.reset_index(drop=True))


@pytest.mark.parametrize("permutations", [0, 99])
def test_tidy_comparison_has_the_tests_and_the_difference(rates, permutations):
    steeper = rates.assign(rate=rates.rate * 1.01 ** (rates.year - 1990))
    fits = (ek.joinpoint("rate ~ year", frame, n_knots=1) for frame in (rates, steeper))
    comparison = ek.compare_trends(*fits, permutations=permutations)
    table = comparison.tidy(0.9, ci="parametric").set_index("term")
    expected = comparison.aapc_difference(level=0.9, ci="parametric").rename(
        columns={"difference": "estimate"}
    )
    columns = ["estimate", "lower", "upper", "p_value"]
    assert table.loc["aapc", columns].tolist() == expected.loc[0, columns].tolist()
    assert table.p_value[table.part == "test"].tolist() == comparison.tests.p_value.tolist()


def test_public_signatures_can_be_inspected():
    for function in (ek.joinpoint, ek.segmented, ek.okls, ek.trend_study, ek.TrendFit.tidy):
        assert "executor" in inspect.signature(function).parameters
