"""Pooled covariance matrices, contrasts and joint tests, against mice and the fits' own tests."""

import copy
import json
import pickle
from pathlib import Path

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import epiknot as ek
from benchmarks.calibration.joint_tests import simulate_p_values
from benchmarks.pooling_data import Sampled
from epiknot.pooling.term_names import split_factors

DATA_DIRECTORY = Path(__file__).parent / "data"
FRAMES = [frame for _, frame in pd.read_csv(DATA_DIRECTORY / "mice_joint_tests.csv").groupby(".imp")]
EXPECTED = json.loads((DATA_DIRECTORY / "mice_joint_tests.json").read_text())
LEVEL_2, LEVEL_3 = "C(stage)[T.2]", "C(stage)[T.3]"


def fit_linear(frame):
    return smf.ols("y ~ x + C(stage)", frame).fit()


def fit_cox(frame, **options):
    fit_options = {"precision": 1e-12, "r_precision": 1e-15}
    fitter = lifelines.CoxPHFitter()
    return fitter.fit(frame, "time", "event", formula="x + C(stage)", fit_options=fit_options, **options)


def fit_phreg(frame):
    return smf.phreg("time ~ x + C(stage)", frame, status="event").fit()


@pytest.fixture(scope="module")
def pooled():
    return ek.pool(map(fit_linear, FRAMES))


@pytest.mark.parametrize(
    ("case", "fit_model", "hypothesis"),
    [
        ("linear", fit_linear, "C(stage)"),
        ("two_terms", fit_linear, ["x", "C(stage)"]),
        ("interaction", lambda frame: smf.ols("y ~ x * C(stage)", frame).fit(), "C(stage) : x"),
        ("logistic", lambda frame: smf.logit("event ~ x + C(stage)", frame).fit(disp=0), "C(stage)"),
        ("logistic", lambda frame: ek.gamlss("event ~ x + C(stage)", frame, family="binomial"), "C(stage)"),
        ("cox", fit_cox, "C(stage)"),
        ("cox", fit_phreg, "C(stage)"),
    ],
)
def test_d1_and_d2_equal_mice(case, fit_model, hypothesis):
    fits = [fit_model(frame) for frame in FRAMES]
    results = {
        "D1": ek.pool(fits).test(hypothesis),
        "D1_large_sample": ek.pool(fits, df_complete=np.inf).test(hypothesis),
        "D1_20_df": ek.pool(fits, df_complete=20).test(hypothesis),
        "D2": ek.pool(fits).test(hypothesis, method="D2"),
    }
    for name, table in results.items():
        assert list(table) == ["statistic", "df", "df_resid", "p_value"]
        # The iterative fits stop at their own tolerances.
        np.testing.assert_allclose(table.iloc[0], EXPECTED[case][name], rtol=1e-5, err_msg=name)


def test_pool_chi2_equals_mice():
    statistics = [3 * fit_linear(frame).f_test(np.eye(5)[1:4]).fvalue for frame in FRAMES]
    np.testing.assert_allclose(ek.pool_chi2(statistics, 3).iloc[0], EXPECTED["linear"]["D2"], rtol=1e-9)
    assert ek.pool_chi2([7.0, 7.0], 3).p_value.item() == pytest.approx(stats.chi2.sf(7, 3))
    equivalent = ek.pool_chi2(stats.chi2.isf(0.02, [2, 5]), [2, 5])
    assert equivalent.p_value.item() == pytest.approx(0.02)


def test_level_is_held():
    p_values = simulate_p_values(40, 0.3, 5, 400, np.random.default_rng(1))
    # Three standard errors of a proportion of 5%.
    assert np.mean(p_values["D1"] < 0.05) == pytest.approx(0.05, abs=0.033)


def test_vcov_follows_rubin_rules_in_any_row_order(pooled):
    fits = pooled.fits
    expected = (
        sum(fit.cov_params() for fit in fits) / 5 + 1.2 * pd.DataFrame([fit.params for fit in fits]).cov()
    )
    np.testing.assert_allclose(pooled.vcov(), expected)
    np.testing.assert_allclose(np.diag(pooled.vcov()), pooled.tidy().se ** 2)
    assert pooled.vcov().index.tolist() == [("mu", term) for term in expected.index]
    pairs = [(fit.params[:: (-1) ** index], fit.cov_params()) for index, fit in enumerate(fits)]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(ek.pool(pairs))).vcov(), expected)


def test_contrast_forms_agree_with_t_test(pooled):
    vector = np.array([0, -1, 1, 0, 0])
    expected = pooled.apply(lambda fit: fit.t_test(vector)).tidy().select_dtypes(float)
    weights = {LEVEL_3: 1, LEVEL_2: -1}
    by_key = {("mu", LEVEL_3): 1, ("mu", LEVEL_2): -1}
    for form in (
        vector,
        [vector],
        weights,
        by_key,
        pd.Series(weights),
        pd.DataFrame([weights]),
        {"a": weights},
    ):
        pd.testing.assert_frame_equal(pooled.contrast(form).tidy().select_dtypes(float), expected)
    assert "3 against 2" in repr(pooled.contrast({"3 against 2": weights}))


def test_d1_is_invariant_to_the_contrast_basis(pooled):
    differences = np.diff(np.eye(5)[:4], axis=0) * [0, 1, 1, 1, 1] * [[1e-8], [1], [1e8]]
    pd.testing.assert_frame_equal(pooled.test(differences), pooled.test("C(stage)"))
    estimates = pooled.tidy().estimate[1:4]
    assert pooled.test("C(stage)", null=estimates).p_value.item() == pytest.approx(1)


def test_one_coefficient_has_the_square_of_its_t_statistic(pooled):
    row = pooled.tidy().set_index("term").loc[LEVEL_2]
    assert pooled.test(LEVEL_2).statistic.item() == pytest.approx((row.estimate / row.se) ** 2)


@pytest.mark.parametrize("m", [2, 5])
@pytest.mark.parametrize("df_complete", [1, 4, 6, 30])
def test_d1_df_is_positive_and_below_df_complete(pooled, m, df_complete):
    assert (
        0 < ek.pool(pooled.fits[:m], df_complete=df_complete).test("C(stage)").df_resid.item() < df_complete
    )


def test_exponentiated_table(pooled):
    table, ratios = pooled.tidy(0.9), pooled.tidy(0.9, exponentiate=True)
    columns = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(ratios[columns], np.exp(table[columns]))
    np.testing.assert_allclose(ratios.se, table.se * ratios.estimate)
    np.testing.assert_array_equal(ratios.p_value, table.p_value)


def test_parts_and_penalised_terms():
    fit = ek.gamlss("y ~ s(x, k=6) + C(stage)", FRAMES[0], sigma="~ C(stage)")
    pooled, expected = ek.pool([fit, fit], df_complete=np.inf), fit.terms().set_index(["part", "term"])
    assert pooled.test("C(stage)").df.item() == 6
    for part, term in expected.index:
        result = pooled.test(term, part=part)
        assert (result.statistic * result.df).item() == pytest.approx(expected.chi2[part, term])
    with pytest.raises(ek.OptionError, match="penalised"):
        pooled.test("s(x,k=6)", method="D1")
    with pytest.raises(ek.OptionError, match="2 coefficients are called"):
        pooled.contrast({LEVEL_2: 1})


def test_multinomial_term_is_tested_in_every_equation():
    fit = sm.MNLogit(FRAMES[0].stage, sm.add_constant(FRAMES[0][["x"]])).fit(disp=0)
    expected = fit.wald_test(np.eye(6)[1::2], scalar=True).pvalue
    assert ek.pool([fit, fit], df_complete=np.inf).test("x").p_value.item() == pytest.approx(expected)


def test_trend_and_sampled_fits_have_covariances():
    fit = ek.joinpoint("rate ~ year", {"year": range(20), "rate": 9 + np.sin(range(20))}, knots=[9])
    np.testing.assert_allclose(ek.pool([fit, fit]).vcov(), fit.vcov())
    sampled = Sampled(np.random.default_rng(1).normal(size=(50, 3)))
    np.testing.assert_allclose(
        ek.pool([sampled, sampled]).vcov(), np.cov(sampled.coefficient_draws().T, ddof=0)
    )


def test_robust_lifelines_fit_is_never_tested_with_the_model_based_covariance():
    fit = fit_cox(FRAMES[0], robust=True)
    pooled = ek.pool([fit, copy.copy(fit)])
    assert pooled.test("x").statistic.item() == pytest.approx(fit.summary.z["x"] ** 2)
    with pytest.raises(ek.DataError, match="no robust covariance"):
        pooled.test("C(stage)")


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("age[T.(40, 50]]:sex[T.f]", ["age", "sex"]),
        ("C(a, levels=[1, 2])[T.2]:x", ["C(a, levels=[1, 2])", "x"]),
        ("hour[T.10:30]", ["hour"]),
        ("age[T.[0, 10)]", ["age"]),
    ],
)
def test_levels_are_removed_from_labels(label, expected):
    assert split_factors(label) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pooled: pooled.test("stage"), r"The terms are 'Intercept', 'C\(stage\)', 'x'"),
        (lambda pooled: pooled.test("C(stage)[T.9]"), "not a term"),
        (lambda pooled: pooled.test("x", part="sigma"), "not one of the parts"),
        (lambda pooled: pooled.test("x", null=[1, 2]), "null="),
        (lambda pooled: pooled.test("x", method="D3"), "D3"),
        (lambda pooled: pooled.test([]), "5 columns"),
        (lambda pooled: pooled.test(None), "finite numbers"),
        (lambda pooled: pooled.test(np.ones((2, 5))), "not positive definite"),
        (lambda pooled: pooled.contrast({}), "empty"),
        (lambda pooled: pooled.contrast({"x": np.nan}), "finite numbers"),
        (lambda pooled: pooled.contrast({"z": 1}), "not one of the coefficients"),
        (lambda pooled: pooled.apply(lambda fit: (fit.params, fit.bse)).vcov(), "no covariance matrix"),
        (lambda _: ek.pool_chi2([1, -1], 2), "-1.0 for data set 1"),
        (lambda _: ek.pool_chi2([1], 2), "at least 2"),
        (lambda _: ek.pool_chi2([(1, 0.3), (2, 0.2)], 2), "one number for each"),
    ],
)
def test_invalid_arguments_are_refused(pooled, call, message):
    with pytest.raises(ek.EpiknotError, match=message):
        call(pooled)
