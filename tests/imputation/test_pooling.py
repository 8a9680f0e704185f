import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import epiknot as ek
from epiknot.reference import pooling as reference

MICE = json.loads((Path(__file__).parent / "data/mice_pool.json").read_text())["cases"]
PAIRS = st.lists(
    st.tuples(st.floats(-5, 5), st.floats(0.1, 3)), min_size=2, max_size=9, unique_by=lambda p: round(p[0], 2)
)


@pytest.mark.parametrize("name", MICE)
def test_rubins_rules_equal_mice(name):
    case = MICE[name]
    pooled = ek.pool(
        zip(case["estimates"], case["std_errors"], strict=True), df_complete=float(case["dfcom"])
    )
    row = pooled.tidy().iloc[0].to_dict() | pooled.variances().iloc[0].to_dict()
    names = {"se": "std.error", "p_value": "p.value", "lower": "conf.low", "upper": "conf.high"}
    names |= {"within": "ubar", "between": "b", "total": "t"}
    for ours in ("estimate", "df", "fmi", "riv", "lambda", *names):
        assert row[ours] == pytest.approx(float(case[names.get(ours, ours)]), rel=1e-9), ours
    assert row["mc_error"] == pytest.approx(np.sqrt(case["b"] / case["m"]))


@given(PAIRS, st.sampled_from([30.0, 500.0, np.inf]))
def test_both_methods_equal_the_reference(pairs, df):
    estimates, errors = zip(*pairs, strict=True)
    row = ek.pool(pairs, df_complete=df).tidy().iloc[0]
    for name, value in reference.rubin(estimates, errors, df).items():
        assert row[name] == pytest.approx(value, rel=1e-7, abs=1e-9)
    mixed = ek.pool(pairs, method="mix").tidy(0.9).iloc[0]
    limits = [reference.mixture_quantile(estimates, errors, p) for p in (0.05, 0.95)]
    assert [mixed.lower, mixed.upper] == pytest.approx(limits, abs=1e-9)


class SampledFit:
    def __init__(self, draws):
        self.draws = draws

    def tidy(self):
        columns = {
            "estimate": self.draws.mean(axis=0),
            "se": self.draws.std(axis=0),
            "ess": 400.0,
            "rhat": 1.01,
        }
        return pd.DataFrame({"part": "hazard", "term": ["a", "b"]} | columns)

    def coefficient_draws(self):
        return self.draws


def test_draws_are_stacked_with_equal_weight_for_each_data_set():
    rng = np.random.default_rng(0)
    fits = [SampledFit(rng.exponential(size=(4000, 2)) + shift) for shift in (0, 1, 5)]
    pooled, stacked = ek.pool(fits, method="mix"), np.concatenate([fit.draws for fit in fits])
    table = pooled.tidy()
    np.testing.assert_allclose(
        table[["lower", "upper"]].T, np.quantile(stacked, [0.025, 0.975], axis=0, method="hazen")
    )
    np.testing.assert_allclose(table.se, stacked.std(axis=0))
    np.testing.assert_array_equal(pooled.coefficient_draws(), stacked)
    assert table.ess.tolist() == [1200, 1200]
    longer = ek.pool([*fits[:2], SampledFit(np.tile(fits[2].draws, (3, 1)))], method="mix").tidy()
    np.testing.assert_allclose(longer.estimate, table.estimate)


def test_draws_by_default_get_rubins_width_and_keep_their_skew():
    shares = (np.arange(20_000)[:, None] + [0.5, 0.5]) / 20_000
    normal = [SampledFit(stats.norm.ppf(shares) + shift) for shift in (0, 0.5, 2)]
    actual, rubin = ek.pool(normal).tidy(), ek.pool(normal, method="rubin").tidy()
    columns = ["estimate", "se", "lower", "upper"]
    np.testing.assert_allclose(actual[columns], rubin[columns], atol=1e-3)
    assert (actual.upper > ek.pool(normal, method="mix").tidy().upper + 1).all()
    skewed = ek.pool([SampledFit(stats.expon.ppf(shares))] * 3).tidy()
    np.testing.assert_allclose(skewed[["lower", "upper"]], [stats.expon.interval(0.95)] * 2, atol=1e-4)


def test_vectors_are_matched_by_their_labels():
    errors = pd.Series({"b": 2.0, "a": 1.0})
    table = ek.pool([(pd.Series({"a": 5.0, "b": 7.0}), errors)] * 2).tidy()
    assert table[["term", "estimate", "se"]].to_numpy().tolist() == [["a", 5, 1], ["b", 7, 2]]
    with pytest.raises(ek.DataError, match="different labels"):
        ek.pool([(pd.Series({"a": 5.0, "c": 7.0}), errors)] * 2)


def test_trends_pool_their_slopes():
    year, rng = np.arange(20), np.random.default_rng(0)
    sets = [{"year": year, "rate": np.exp(0.1 * abs(year - 9) + rng.normal(0, 0.02, 20))} for _ in range(3)]
    fits = [ek.joinpoint("rate ~ year", data, n_knots=1) for data in sets]
    pooled = ek.pool(fits)
    assert pooled.tidy().set_index("term").estimate["slope2"] == pytest.approx(0.1, abs=0.01)
    knot = pooled.tidy().set_index("term").loc["knot1"]
    assert knot.lower <= 9 <= knot.upper
    assert np.isnan(knot.p_value)
    with pytest.raises(ek.DataError, match="For an AAPC"):
        ek.pool([fit.aapc(ci="parametric") for fit in fits])


def simulate_frames(count=3):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=120)
        time = rng.weibull(2, 120) * np.exp(-0.3 * x)
        yield pd.DataFrame(
            {"x": x, "time": time, "event": rng.random(120) < 0.7, "k": rng.integers(0, 3, 120)}
        )


@pytest.mark.parametrize("model", ["ols", "poisson", "mnlogit", "arrays", "phreg"])
def test_statsmodels_fits(model):
    import statsmodels.formula.api as smf
    from statsmodels.regression.linear_model import OLS

    fit = {
        "ols": lambda d: smf.ols("time ~ x", d).fit(),
        "poisson": lambda d: smf.poisson("k ~ x", d).fit(disp=0),
        "mnlogit": lambda d: smf.mnlogit("k ~ x", d).fit(disp=0),
        "arrays": lambda d: OLS(d.time.to_numpy(), d.x.to_numpy()).fit(),
        "phreg": lambda d: smf.phreg("time ~ x", d, status=d.event).fit(),
    }[model]
    fits = [fit(frame) for frame in simulate_frames()]
    row = ek.pool(fits).tidy().iloc[-1]
    last = [[np.ravel(values)[-1] for values in (fit.params, fit.bse)] for fit in fits]
    df = min(frame.event.sum() for frame in simulate_frames()) - 1 if model == "phreg" else fits[0].df_resid
    expected = reference.rubin(*zip(*last, strict=True), df)
    assert row.term in ("x", "x1")
    assert row[list(expected)].to_dict() == pytest.approx(expected)


def test_lifelines_fits():
    from lifelines import CoxPHFitter, WeibullAFTFitter

    fits = [CoxPHFitter().fit(frame, "time", "event", formula="x") for frame in simulate_frames()]
    df = min(fit.event_observed.sum() for fit in fits) - 1
    expected = reference.rubin(
        [fit.params_["x"] for fit in fits], [fit.standard_errors_["x"] for fit in fits], df
    )
    assert ek.pool(fits).tidy().iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    table = ek.pool(
        WeibullAFTFitter().fit(frame, "time", "event", formula="x") for frame in simulate_frames()
    ).tidy()
    assert list(zip(table.part, table.term, strict=True))[1:] == [("lambda", "x"), ("rho", "Intercept")]


def test_curves_are_pooled_point_by_point_whatever_their_order():
    grid = np.linspace(0, 1, 9)
    curves = [pd.DataFrame({"age": grid, "estimate": slope * grid, "se": 0.1}) for slope in (1, 2, 3)]
    curves[1] = curves[1].iloc[::-1]
    pooled = ek.pool(curves)
    np.testing.assert_allclose(pooled.tidy().estimate, 2 * grid)
    np.testing.assert_allclose(pooled.tidy().se, np.sqrt(0.01 + 4 / 3 * grid**2))
    assert pooled.plot().axes[0].get_xlabel() == "age"
    doubled = pooled.apply(lambda curve: curve.assign(estimate=2 * curve.estimate))
    np.testing.assert_allclose(doubled.tidy().estimate, 4 * grid)


def test_our_fits_pool_their_coefficients_curves_and_predictions():
    fits = [
        ek.gamlss("time ~ k + s(x)", frame.assign(x=np.linspace(0, 1, 120))) for frame in simulate_frames()
    ]
    pooled, new = ek.pool(fits), pd.DataFrame({"k": [0, 2], "x": 0.5}, index=["low", "high"])
    views = {
        "coefficients": (pooled, lambda fit: fit.tidy()),
        "curve": (pooled.effect("s(x)"), lambda fit: fit.effect("s(x)")),
        "predictions": (pooled.predict(new), lambda fit: fit.predict(new)),
    }
    for name, (view, table) in views.items():
        rows = [table(fit).iloc[1] for fit in fits]
        expected = reference.rubin(
            [row.estimate for row in rows], [row.se for row in rows], min(f.df_residual for f in fits)
        )
        assert view.tidy().iloc[1][list(expected)].to_dict() == pytest.approx(expected), name
    assert pooled.predict(new).tidy().term.tolist() == ["low", "high"]
    assert pooled.predict(new, q=[0.1, 0.9]).tidy().row.tolist() == ["low", "high"] * 2
    assert "Pool s(x) with effect()" in repr(pooled)
    assert [label.get_text() for label in pooled.plot().axes[0].get_yticklabels()] == ["mu k"]


def test_a_curve_in_a_variable_that_differs_is_pooled_over_the_shared_range():
    curve = ek.pool(ek.gamlss("x ~ s(time)", frame) for frame in simulate_frames()).effect("time").tidy()
    assert curve.time.max() == pytest.approx(min(frame.time.max() for frame in simulate_frames()))


def test_fits_on_different_scales_raise_and_identical_fits_are_noted():
    fits = [ek.gamlss("time ~ x", next(simulate_frames()), family=family) for family in ("normal", "weibull")]
    with pytest.raises(ek.DataError, match="normal and weibull"):
        ek.pool(fits)
    assert "Every fit is the same" in repr(ek.pool([fits[0]] * 2))


def test_pairs_of_vectors_are_matched_by_their_labels():
    pairs = [(pd.Series({"a": 1.0, "b": 2.0}), pd.Series({"b": 0.2, "a": 0.1}))] * 2
    assert ek.pool(pairs).tidy().se.tolist() == pytest.approx([0.1, 0.2])


def test_a_fixed_quantity_stays_fixed_and_the_result_prints_and_pickles():
    pooled = ek.pool({"fixed": (2.0, 0.0), "blank": (1.0, np.nan), "free": (b, 0.1)} for b in (0.0, 1.0))
    table = pickle.loads(pickle.dumps(pooled)).tidy().set_index("term")
    assert table.loc["fixed", ["se", "lower", "upper"]].tolist() == [0, 2, 2]
    assert np.isnan(table.se["blank"])
    assert "About 99 data sets" in repr(pooled)
    assert len(pooled.plot().axes[0].get_yticklabels()) == 3


@pytest.mark.parametrize(
    ("fits", "message"),
    [
        ([(1, 1)], "at least 2"),
        ([{"a": (1, 1)}, {"b": (1, 1)}], "a is in only one"),
        ([pd.DataFrame({"estimate": [1], "se": 1, "sd": sd}) for sd in (1, 2)], "column 'sd'"),
        ([(1, 1), (np.nan, 1)], "Fit 1 has nan as the estimate"),
        ([(1, 1), (1, -1)], "standard error"),
        ([1.0, 2.0], "no estimates"),
        ([pd.DataFrame({"estimate": [1.0]})] * 2, "no column 'se'"),
    ],
)
def test_invalid_results_raise_with_a_remedy(fits, message):
    with pytest.raises(ek.DataError, match=message):
        ek.pool(fits)
