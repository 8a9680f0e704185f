"""Each class of statsmodels and lifelines result, against its own summary."""

import copy
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.discrete import conditional_models, truncated_model
from statsmodels.gam.api import BSplines, GLMGam
from statsmodels.genmod.qif import QIF
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel
from statsmodels.sandbox.regression.gmm import IV2SLS

import epiknot as ek
from epiknot.pooling import statsmodels_results

# The peers' own warnings are not under test.
pytestmark = pytest.mark.filterwarnings("ignore")
ROW_COUNT, GROUP_COUNT = 240, 12


def simulate(seed=0):
    rng = np.random.default_rng(seed)
    group, x = np.arange(ROW_COUNT) % GROUP_COUNT, rng.normal(size=ROW_COUNT)
    effects = rng.normal(size=(2, GROUP_COUNT))[:, group]
    columns = {
        "group": group,
        "arm": group % 2,
        "x": x,
        "y": 3 * effects[0] + (1 + effects[1]) * x + 2 * rng.normal(size=ROW_COUNT),
        "event": (rng.random(ROW_COUNT) < stats.norm.cdf(0.5 + 0.5 * x)).astype(int),
        "count": rng.poisson(rng.gamma(3, np.exp(0.3 * x))) * (rng.random(ROW_COUNT) < 0.7),
        "grade": np.digitize(x + 2 * rng.normal(size=ROW_COUNT), [-1, 1]),
        "fraction": rng.beta(2, 3, ROW_COUNT),
        "time": rng.weibull(2, ROW_COUNT) * np.exp(-0.3 * x),
    }
    return pd.DataFrame(columns)


DATA = simulate()
DESIGN, POSITIVE = sm.add_constant(DATA[["x"]]), DATA[DATA["count"] > 0]
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": DATA.group}}
EVENT_COUNT, CLUSTER_DF = DATA.event.sum(), GROUP_COUNT - 1
QUIET = {"disp": 0, "maxiter": 200}
BINOMIAL = sm.families.Binomial()
# Each model, and its degrees of freedom if they are not its df_resid.
MODELS = {
    "ols": (lambda: smf.ols("y ~ x", DATA).fit(), None),
    "arrays": (lambda: sm.OLS(DATA.y.to_numpy(), DESIGN.to_numpy()).fit(), None),
    "ols_hc3": (lambda: smf.ols("y ~ x", DATA).fit(cov_type="HC3"), None),
    "ols_clustered": (lambda: smf.ols("y ~ x", DATA).fit(**CLUSTERED), CLUSTER_DF),
    "unwrapped": (
        lambda: smf.ols("y ~ x", DATA).fit().get_robustcov_results("cluster", groups=DATA.group),
        CLUSTER_DF,
    ),
    "wls": (lambda: smf.wls("y ~ x", DATA, weights=DATA.fraction).fit(), None),
    "gls": (lambda: smf.gls("y ~ x", DATA, sigma=DATA.fraction).fit(), None),
    "glsar": (lambda: smf.glsar("y ~ x", DATA, rho=1).iterative_fit(), None),
    "iv": (lambda: IV2SLS(DATA.y, DESIGN, DESIGN.assign(x=DATA.grade)).fit(), None),
    "quantile": (lambda: smf.quantreg("y ~ x", DATA).fit(0.25), None),
    "rlm": (lambda: smf.rlm("y ~ x", DATA).fit(), None),
    "glm": (lambda: smf.glm("event ~ x", DATA, family=BINOMIAL).fit(), None),
    "glm_clustered": (lambda: smf.glm("event ~ x", DATA, family=BINOMIAL).fit(**CLUSTERED), CLUSTER_DF),
    "gam": (lambda: GLMGam(DATA.y, DESIGN, BSplines(DATA[["time"]], [5], [3]), alpha=1).fit(), None),
    "logit": (lambda: smf.logit("event ~ x", DATA).fit(**QUIET), None),
    "logit_clustered": (lambda: smf.logit("event ~ x", DATA).fit(**QUIET, **CLUSTERED), CLUSTER_DF),
    "probit": (lambda: smf.probit("event ~ x", DATA).fit(**QUIET), None),
    "poisson": (lambda: smf.poisson("count ~ x", DATA).fit(**QUIET, cov_type="HC0"), None),
    "negative_binomial": (lambda: smf.negativebinomial("count ~ x", DATA).fit(**QUIET), None),
    "negative_binomial_p": (lambda: sm.NegativeBinomialP(DATA["count"], DESIGN).fit(**QUIET), None),
    "generalized_poisson": (lambda: sm.GeneralizedPoisson(DATA["count"], DESIGN).fit(**QUIET), None),
    "zip": (lambda: sm.ZeroInflatedPoisson(DATA["count"], DESIGN).fit(**QUIET), None),
    "zigp": (lambda: sm.ZeroInflatedGeneralizedPoisson(DATA["count"], DESIGN).fit(**QUIET), None),
    "zinb": (lambda: sm.ZeroInflatedNegativeBinomialP(DATA["count"], DESIGN).fit(**QUIET), None),
    "hurdle": (lambda: truncated_model.HurdleCountModel(DATA["count"], DESIGN).fit(**QUIET), None),
    "truncated_poisson": (
        lambda: truncated_model.TruncatedLFPoisson.from_formula("count ~ x", POSITIVE).fit(**QUIET),
        None,
    ),
    "truncated_negative_binomial": (
        lambda: truncated_model.TruncatedLFNegativeBinomialP.from_formula("count ~ x", POSITIVE).fit(**QUIET),
        None,
    ),
    "ordered": (lambda: OrderedModel(DATA.grade, DATA[["x"]], distr="logit").fit(**QUIET), None),
    "beta": (lambda: BetaModel.from_formula("fraction ~ x", DATA).fit(**QUIET), None),
    "generic": (lambda: TLinearModel(DATA.y, DESIGN, fix_df=5).fit(**QUIET), None),
    "conditional_logit": (
        lambda: conditional_models.ConditionalLogit(DATA.event, DATA[["x"]], groups=DATA.group).fit(),
        ROW_COUNT - GROUP_COUNT - 1,
    ),
    "gee": (lambda: smf.gee("y ~ x", "group", DATA).fit(), CLUSTER_DF),
    "gee_bias_reduced": (lambda: smf.gee("y ~ x", "group", DATA).fit(cov_type="bias_reduced"), CLUSTER_DF),
    "ordinal_gee": (
        lambda: smf.ordinal_gee(
            "grade ~ 0 + x", "group", DATA, cov_struct=sm.cov_struct.Independence()
        ).fit(),
        CLUSTER_DF,
    ),
    "nominal_gee": (lambda: smf.nominal_gee("grade ~ x", "group", DATA).fit(), CLUSTER_DF),
    "qif": (lambda: QIF.from_formula("y ~ x", "group", DATA).fit(), CLUSTER_DF),
    "arima": (lambda: sm.tsa.ARIMA(DATA.y, DATA[["x"]], order=(1, 0, 0)).fit(), np.inf),
    "sarimax": (lambda: sm.tsa.SARIMAX(DATA.y, DATA[["x"]]).fit(disp=0), np.inf),
}


def pool_copies(result):
    return ek.pool(
        [result, copy.copy(result) if isinstance(result, lifelines.fitters.BaseFitter) else result]
    )


def assert_matches_printed_rows(table, rows):
    """Compare with the label, estimate and standard error that a summary prints, to its three decimals."""
    assert table.term.tolist() == [row[0].strip() for row in rows]
    expected = [[float(row[1]), float(row[2])] for row in rows]
    np.testing.assert_allclose(table[["estimate", "se"]], expected, atol=5.1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_statsmodels_result_matches_its_summary(name):
    fit_model, df = MODELS[name]
    result = fit_model()
    pooled = pool_copies(result)
    assert_matches_printed_rows(pooled.tidy(), result.summary().tables[1].data[1:])
    assert pooled.df_complete == (df or result.df_resid)
    np.testing.assert_allclose(np.diag(pooled.vcov()), pooled.tidy().se ** 2)
    assert pooled.omitted == {}


@pytest.mark.parametrize("labels", [[0, 1, 2], [10, 20, 30], ["mild", "none", "severe"]])
def test_multinomial_rows_carry_their_outcome_level(labels):
    result = sm.MNLogit(DATA.grade.map(dict(enumerate(labels))), DESIGN).fit(**QUIET)
    table, rows = pool_copies(result).tidy(), result.summary().tables[1].data
    assert table.part.tolist() == [rows[0][0].strip()] * 2 + [rows[3][0].strip()] * 2
    assert table.part.tolist()[::2] == [f"grade={label}" for label in labels[1:]]
    assert_matches_printed_rows(table, rows[1:3] + rows[4:])


@pytest.mark.parametrize(("groups", "df"), [(None, EVENT_COUNT - 1), (DATA.group, CLUSTER_DF)])
def test_phreg_counts_events_or_clusters(groups, df):
    result = smf.phreg("time ~ x", DATA, status="event").fit(groups=groups)
    pooled, expected = pool_copies(result), result.summary().tables[1]
    assert_matches_printed_rows(pooled.tidy(), expected.reset_index().to_numpy())
    assert pooled.df_complete == df


@pytest.mark.parametrize(
    ("options", "slope_df"),
    [({}, 227), ({"re_formula": "~ x"}, 11), ({"re_formula": "1", "vc_formula": {"g": "0 + C(grade)"}}, 227)],
)
def test_mixed_model_gives_variances_and_between_within_df(options, slope_df):
    result = smf.mixedlm("y ~ arm + x", DATA, groups="group", **options).fit()
    table, expected = pool_copies(result).tidy(), result.summary().tables[1]
    assert_matches_printed_rows(table[:3], expected.reset_index().to_numpy()[:3])
    assert table.term.tolist() == expected.index.tolist()
    np.testing.assert_allclose(table.estimate, expected["Coef."].astype(float), atol=5.1e-4)
    assert table.se[3:].isna().all()
    np.testing.assert_allclose(np.diag(pool_copies(result).vcov()), table.se**2)
    # arm has 12 groups less 2 coefficients; x has 240 rows less 12 groups and itself, or 11 with a random slope.
    df = np.array([10, slope_df])
    np.testing.assert_allclose(table.df[1:3], df * (df + 1) / (df + 3))


@pytest.mark.parametrize("name", ["ols", "ols_clustered", "logit"])
def test_contrasts_match_their_summary(name):
    result = MODELS[name][0]() if name != "ols_clustered" else MODELS["unwrapped"][0]()
    for contrast in (result.t_test("x = 0"), result.t_test("x + Intercept = 0, x = 0")):
        table = pool_copies(contrast).tidy().set_index("term")
        pd.testing.assert_frame_equal(
            table[["estimate", "se"]].rename_axis(None),
            contrast.summary_frame().iloc[:, :2].set_axis(["estimate", "se"], axis=1),
        )
    assert pool_copies(contrast).df_complete == {"ols": 238, "ols_clustered": 11, "logit": np.inf}[name]
    with pytest.raises(ek.DataError, match="t_test"):
        pool_copies(result.f_test("x = 0"))


@pytest.mark.parametrize("name", ["logit_clustered", "glm", "negative_binomial", "gee", "multinomial"])
def test_marginal_effects_match_their_summary(name):
    result = smf.mnlogit("grade ~ x", DATA).fit(**QUIET) if name == "multinomial" else MODELS[name][0]()
    margins = result.get_margeff()
    pooled, expected = pool_copies(margins), margins.summary_frame()
    np.testing.assert_allclose(pooled.tidy()[["estimate", "se"]], expected.iloc[:, :2])
    assert pooled.tidy().term.tolist() == expected.index.get_level_values(-1).tolist()
    assert pooled.df_complete == pool_copies(result).df_complete


@pytest.mark.parametrize("name", ["ols", "glm", "logit", "poisson", "zip"])
def test_predictions_match_their_summary(name):
    new = DESIGN.iloc[:2].assign(x=[-6.0, 1.0])
    options = {"exog_infl": np.ones((2, 1))} if name == "zip" else {}
    prediction = MODELS[name][0]().get_prediction(new, **options)
    table = ek.pool([prediction] * 2, df_complete=238 if name == "ols" else np.inf).tidy()
    expected = prediction.summary_frame().iloc[:, :4]
    np.testing.assert_allclose(table[["estimate", "se", "lower", "upper"]], expected, rtol=2e-4)


def test_every_statsmodels_adapter_names_an_existing_class():
    for name in statsmodels_results.ADAPTERS:
        module, _, class_name = name.rpartition(".")
        assert getattr(sys.modules[module], class_name).__module__ == module


def test_rows_that_statsmodels_drops_are_counted():
    frames = [DATA.assign(x=DATA.x.mask(DATA.index < count)) for count in (7, 9)]
    for fit_model in (
        lambda frame: smf.ols("y ~ x", frame).fit(),
        lambda frame: sm.OLS(frame.y, frame.x, missing="drop").fit(),
        lambda frame: smf.gee("y ~ x", "group", frame).fit(),
        lambda frame: smf.phreg("time ~ x", frame, status="event").fit(),
        lambda frame: smf.logit("event ~ x", frame).fit(**QUIET).get_margeff(),
    ):
        pooled = ek.pool(map(fit_model, frames))
        assert pooled.omitted == {"a value is missing": 9}
        assert "Rows left out: 7 to 9 where a value is missing." in repr(pooled)
        assert pooled.summary().facts["Rows fitted"] == "231 to 233"


def fit_regression(fitter, **options):
    return fitter.fit(DATA, "time", "event", formula="x", **options)


FITTERS = {
    "cox": lambda: fit_regression(lifelines.CoxPHFitter()),
    "cox_robust": lambda: fit_regression(lifelines.CoxPHFitter(), robust=True),
    "cox_stratified": lambda: fit_regression(lifelines.CoxPHFitter(), strata="arm"),
    "cox_spline": lambda: fit_regression(
        lifelines.CoxPHFitter(baseline_estimation_method="spline", n_baseline_knots=2)
    ),
    "cox_time_varying": lambda: lifelines.CoxTimeVaryingFitter().fit(
        DATA.assign(start=0), "event", stop_col="time", formula="x"
    ),
    "weibull_aft": lambda: fit_regression(lifelines.WeibullAFTFitter()),
    "lognormal_aft": lambda: fit_regression(lifelines.LogNormalAFTFitter(), robust=True),
    "loglogistic_aft": lambda: fit_regression(lifelines.LogLogisticAFTFitter()),
    "piecewise_regression": lambda: lifelines.PiecewiseExponentialRegressionFitter([0.7]).fit(
        DATA[["time", "event", "x"]], "time", "event"
    ),
    "weibull": lambda: lifelines.WeibullFitter().fit(DATA.time, DATA.event),
    "exponential": lambda: lifelines.ExponentialFitter().fit(DATA.time, DATA.event),
    "lognormal": lambda: lifelines.LogNormalFitter().fit(DATA.time, DATA.event),
}


@pytest.mark.parametrize("name", FITTERS)
def test_lifelines_fitter_matches_its_summary(name):
    fitter = FITTERS[name]()
    pooled, expected = pool_copies(fitter), fitter.summary
    table = pooled.tidy()
    np.testing.assert_allclose(table[["estimate", "se"]], expected[["coef", "se(coef)"]])
    assert table.term.tolist() == expected.index.get_level_values(-1).tolist()
    if not getattr(fitter, "robust", False):
        np.testing.assert_allclose(np.diag(pooled.vcov()), table.se**2)
    if expected.index.nlevels == 2:
        assert (table.part + "_").tolist() == expected.index.get_level_values(0).tolist()
    assert pooled.df_complete == EVENT_COUNT - len(expected)


def test_lifelines_df_follow_clusters_frequencies_and_censoring():
    assert pool_copies(fit_regression(lifelines.CoxPHFitter(), cluster_col="group")).df_complete == CLUSTER_DF
    doubled = lifelines.CoxPHFitter().fit(DATA.assign(w=2), "time", "event", weights_col="w", formula="x")
    assert pool_copies(doubled).df_complete == 2 * EVENT_COUNT - 1
    bounded = DATA.assign(upper=np.where(DATA.event, DATA.time + 0.2, np.inf))
    for fitter in (
        lifelines.WeibullFitter().fit_interval_censoring(bounded.time, bounded.upper),
        lifelines.WeibullAFTFitter().fit_interval_censoring(bounded, "time", "upper", formula="x"),
    ):
        assert pool_copies(fitter).df_complete == EVENT_COUNT - len(fitter.summary)


def test_rows_dropped_before_a_lifelines_fit_are_counted():
    data = DATA.assign(x=DATA.x.mask(DATA.index < 2), fraction=DATA.fraction.mask(DATA.index >= 230))
    pooled = ek.Imputed(data, "x", [0, 1], [[0, 1], [1, 0]]).analyse(
        lambda frame: lifelines.CoxPHFitter().fit(frame.dropna(), "time", "event", formula="x + fraction")
    )
    assert list(pooled.omitted.values()) == [10]


@pytest.mark.parametrize(
    ("build_result", "message"),
    [
        (lambda: stats.pearsonr(DATA.x, DATA.y), "PearsonRResult.*p-value is not a standard error"),
        (lambda: stats.ttest_1samp(DATA.x, 0), "TtestResult"),
        (lambda: stats.wilcoxon(DATA.x), "WilcoxonResult"),
        (lambda: {"r": stats.spearmanr(DATA.x, DATA.y)}, "pair of numbers"),
        (lambda: namedtuple("Interval", "lower upper")(1.0, 2.0), "Interval has no estimates"),
        (lambda: smf.ols("y ~ x", DATA), "Call its fit"),
        (lambda: smf.ols("y ~ x", DATA).fit_regularized(alpha=0.1), "RegularizedResults"),
        (lambda: smf.logit("event ~ x", DATA).fit_regularized(alpha=1, disp=0), "L1BinaryResults"),
        (lifelines.CoxPHFitter, "Call its fit"),
        (lifelines.WeibullFitter, "Call its fit"),
        (lifelines.WeibullAFTFitter, "Call its fit"),
        (lambda: lifelines.KaplanMeierFitter().fit(DATA.time), r"KaplanMeierFitter.*pair \(estimate, se\)"),
    ],
)
def test_unsupported_results_raise_with_a_remedy(build_result, message):
    with pytest.raises(ek.DataError, match=message):
        pool_copies(build_result())


def test_results_on_different_scales_raise():
    with pytest.raises(ek.DataError, match="Logit and Probit"):
        ek.pool([MODELS["logit"][0](), MODELS["probit"][0]()])
    with pytest.raises(ek.DataError, match=r"quantiles, 0\.25 and 0\.5"):
        ek.pool([smf.quantreg("y ~ x", DATA).fit(q) for q in (0.25, 0.5)])


def test_adapters_import_no_model_and_no_peer():
    prefixes = (
        "statsmodels",
        "lifelines",
        *(f"epiknot.{area}" for area in ("imputation", "additive", "trend", "joint")),
    )
    script = (
        "import sys; import epiknot; epiknot.pool([(1, 1), (2, 1)]).summary(); "
        f"print([name for name in sys.modules if name.startswith({prefixes})])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def build_imputed_survival():
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"time": rng.exponential(size=60), "event": 1, "x": rng.normal(size=60)})
    data.loc[:19, "x"] = np.nan
    return ek.Imputed(data, "x", range(20), rng.normal(size=(3, 20)))


def test_analyse_reads_a_reused_fitter_after_each_fit():
    imputed = build_imputed_survival()
    fitter = lifelines.CoxPHFitter()
    reused = imputed.analyse(lambda frame: fitter.fit(frame, "time", "event"))
    expected = imputed.analyse(lambda frame: lifelines.CoxPHFitter().fit(frame, "time", "event"))
    assert expected.variances()["between"].item() > 0
    pd.testing.assert_frame_equal(reused.tidy(), expected.tidy())
    with pytest.raises(ek.DataError, match="Fits 0 and 1 are the same CoxPHFitter"):
        reused.apply(lambda fit: fit)


def test_a_fitter_repeated_in_pool_or_shared_by_threads_is_rejected():
    imputed = build_imputed_survival()
    fitter = lifelines.CoxPHFitter()
    with pytest.raises(ek.DataError, match="same CoxPHFitter object"):
        ek.pool(fitter.fit(frame, "time", "event") for frame in imputed)
    with ThreadPoolExecutor(1) as executor, pytest.raises(ek.DataError, match="same CoxPHFitter object"):
        imputed.analyse(lambda frame: fitter.fit(frame, "time", "event"), executor=executor)
    fit = ek.gamlss("time ~ x", imputed[0])
    np.testing.assert_allclose(ek.pool([fit, fit]).tidy()["estimate"], fit.tidy()["estimate"])


def test_analyse_copies_reused_arrays():
    imputed = build_imputed_survival()
    buffer = np.empty(1)

    def estimate_mean(frame):
        buffer[0] = frame.x.mean()
        return buffer, np.ones(1)

    assert imputed.analyse(estimate_mean).estimates[:, 0].tolist() == [frame.x.mean() for frame in imputed]
