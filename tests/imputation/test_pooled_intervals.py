"""Pooling on the link scale, and of intervals that are not Wald intervals."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import epiknot as ek
from benchmarks.additive_data import simulate
from benchmarks.joint_data import EVENT, MARKER, NAMES, trial
from epiknot.pooling import rules
from epiknot.reference import pooling as reference

LIMITS = ["estimate", "lower", "upper"]
NEW = pd.DataFrame({"x": [-3.0, 0.0, np.nan, 3.0]})
SAMPLERS = {
    "binomial": lambda rng, mean: rng.binomial(1, special.expit(np.log(mean) - 1.5)),
    "poisson": lambda rng, mean: rng.poisson(0.3 * mean),
    "weibull": lambda rng, mean: mean * rng.weibull(0.7, len(mean)),
    "lognormal": lambda rng, mean: mean * rng.lognormal(size=len(mean)),
    "beta": lambda rng, mean: rng.beta(mean + 1, 4),
}


def fit_samples(family, **options):
    fits = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1.5, 1.5, 80)
        fits.append(
            ek.gamlss("y ~ x", {"x": x, "y": SAMPLERS[family](rng, np.exp(x))}, family=family, **options)
        )
    return fits


def assert_same_limits(pooled, expected, **tolerances):
    np.testing.assert_allclose(pooled[LIMITS], expected[LIMITS], **{"rtol": 1e-7, "atol": 1e-12} | tolerances)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_risks_pool_on_the_link_scale(link):
    fits = fit_samples("binomial", link=link)
    pooled = ek.pool(fits)
    table = pooled.predict(NEW).tidy()
    rows = [fit.predict(NEW, "mu", link=True).iloc[0] for fit in fits]
    expected = reference.rubin([row.estimate for row in rows], [row.se for row in rows], 78)
    inverse = {"logit": special.expit, "probit": special.ndtr, "cloglog": stats.gumbel_l.cdf}[link]
    assert table[LIMITS].iloc[0].tolist() == pytest.approx([inverse(expected[name]) for name in LIMITS])
    assert table[LIMITS].iloc[2].isna().all()
    assert pooled.predict(NEW).link == link
    assert_same_limits(pooled.apply(lambda fit: fit.predict(NEW)).tidy(), table, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "maximum"),
    [
        ("poisson", {}, np.inf),
        ("weibull", {}, np.inf),
        ("weibull", {"what": "sigma"}, np.inf),
        ("weibull", {"q": [0.01, 0.9]}, np.inf),
        ("lognormal", {"what": "median"}, np.inf),
        ("beta", {}, 1),
        ("beta", {"q": 0.99}, 1),
    ],
)
def test_predictions_stay_in_the_support(family, options, maximum):
    fits = fit_samples(family)
    table = ek.pool(fits).predict(NEW, **options).tidy().dropna(subset="estimate")
    assert (table.lower > 0).all()
    assert (table.upper < maximum).all()
    df = np.inf if family == "poisson" else 1e9
    copies = ek.pool([fits[0]] * 2, df_complete=df).predict(NEW, **options)
    expected = fits[0].predict(NEW, **options)
    np.testing.assert_allclose(copies.tidy()[["estimate", "se"]], expected[["estimate", "se"]], rtol=1e-6)
    np.testing.assert_allclose(
        [copies.estimates[0], copies.errors[0]], expected[["estimate", "se"]].T, rtol=1e-6
    )


def test_quantiles_of_counts_keep_their_limits():
    fits = fit_samples("poisson")
    assert_same_limits(ek.pool([fits[0]] * 2).predict(NEW, q=0.9).tidy(), fits[0].predict(NEW, q=0.9))
    assert ek.pool(fits).predict(NEW, q=0.9).tidy().lower.min() == 0


def test_level_is_an_argument_of_tidy():
    with pytest.raises(ek.OptionError, match="tidy"):
        ek.pool(fit_samples("poisson")).predict(NEW, level=0.9)


def fit_grouped_trend():
    rng = np.random.default_rng(1)
    data = pd.MultiIndex.from_product([range(40), range(10)], names=["id", "x"]).to_frame(index=False)
    slopes = rng.normal(0.3, 0.3, 40)[data.id]
    data["y"] = rng.normal(size=40)[data.id] + slopes * data.x + rng.normal(0, 0.5, 400)
    return ek.segmented("y ~ x", data, groups="id", n_knots=0)


def fit_joinpoint(**options):
    year = np.tile(np.arange(20), 2)
    rate = np.exp(0.1 * abs(year - 9) + np.random.default_rng(0).normal(0, 0.1, 40))
    data = pd.DataFrame({"year": year, "rate": rate, "sex": np.repeat(["f", "m"], 20)})
    return ek.joinpoint("rate ~ year", data if options else data[:20], n_knots=1, **options)


@pytest.mark.parametrize("fit_trend", [fit_grouped_trend, fit_joinpoint, lambda: fit_joinpoint(by="sex")])
def test_identical_trends_reproduce_their_intervals(fit_trend):
    fit = fit_trend()
    pooled = pickle.loads(pickle.dumps(ek.pool([fit] * 5)))
    for level in (0.8, 0.95):
        assert_same_limits(pooled.tidy(level), fit.tidy(level))
        assert_same_limits(pooled.predict([2, 8.5]).tidy(level), fit.predict([2, 8.5], level=level))
    assert_same_limits(pooled.predict().tidy(), fit.predict())
    assert_same_limits(ek.pool([fit] * 5, method="mix").tidy(), fit.tidy())


def test_a_table_keeps_an_asymmetric_interval():
    table = fit_grouped_trend().tidy().iloc[1:]
    assert_same_limits(ek.pool([table] * 3).tidy(), table)


def test_identical_selection_fits_give_their_profile_intervals():
    with pytest.warns(ek.StatisticalWarning, match="weakly identified"):
        fit = ek.copula_selection("y ~ x", simulate(200, 1), selection="~ x")
    pooled, new = ek.pool([fit] * 3), {"x": [-1.0, 1.0]}
    pd.testing.assert_frame_equal(pooled.vcov(), fit.vcov())
    table = fit.tidy()
    assert ((table.upper - table.lower) / table.se).max() > 4.5
    assert_same_limits(pooled.tidy(), table)
    assert_same_limits(pooled.effect("x", at=[-1, 1]).tidy(0.9), fit.effect("x", at=[-1, 1], level=0.9))
    for what in ("mean", "sigma", "selection", "theta", "tau", "median"):
        assert_same_limits(pooled.predict(new, what=what).tidy(), fit.predict(new, what))


@pytest.mark.parametrize("method", ["ml", "bayes"])
def test_identical_joint_models_reproduce_their_intervals(method):
    visits, subjects = trial(120, 1)
    fit = ek.joint_model(MARKER, EVENT, visits, subjects, **NAMES, method=method)
    pooled, expected = ek.pool([fit] * 3), fit.tidy()
    np.testing.assert_allclose(pooled.vcov(), fit.vcov())
    # The quantiles of stacked draws interpolate between other pairs of draws.
    error = (pooled.tidy()[LIMITS] - expected[LIMITS]).abs().div(expected.se, axis=0)
    assert error.max(axis=None) < (0.05 if method == "bayes" else 1e-8)
    arguments = visits[visits.id < 3], subjects[subjects.id < 3]
    options = {"landmark": 2, "times": [2, 4], "draws": 100}
    predictions = fit.predict(*arguments, **options)
    for what in ("risk", "marker"):
        table = pooled.predict(*arguments, what=what, **options).tidy()
        np.testing.assert_allclose(
            table[LIMITS], predictions[[what, f"{what}_lower", f"{what}_upper"]], rtol=1e-7
        )


def test_posterior_intervals_are_not_widened_for_a_small_sample_again():
    draws = stats.t.ppf((np.arange(20_000)[:, None] + 0.5) / 20_000, 8)
    limits = rules.adjust_mixture([draws] * 3, np.zeros((3, 1)), np.full((3, 1), draws.std()), 0.95, 8.0)
    np.testing.assert_allclose(np.ravel(list(limits.values())), stats.t.interval(0.95, 8), atol=1e-3)


@given(st.integers(0, 2**32 - 1), st.sampled_from([5.0, 80.0, np.inf]), st.floats(0.5, 0.99))
def test_pooled_limits_follow_rubins_rules_and_agree_with_the_p_value(seed, df, level):
    rng = np.random.default_rng(seed)
    estimates, errors = rng.normal(2, 1, (4, 6)) * rng.choice([-1, 1], 6), rng.uniform(0.2, 2, (2, 4, 6))
    margins = rules.get_critical_value(level, rules.get_maximum_df(df)) * errors
    pooled = rules.pool_limits(
        estimates, np.stack([estimates - margins[0], estimates + margins[1]], 1), level, df
    )
    expected = reference.rubin(estimates[:, 0].tolist(), errors[1, :, 0].tolist(), df)
    assert pooled["upper"][0] == pytest.approx(
        stats.t.interval(level, expected["df"], expected["estimate"], expected["se"])[1]
    )
    np.testing.assert_array_equal(pooled["p_value"] < 1 - level, pooled["lower"] * pooled["upper"] > 0)


def test_a_limit_beyond_its_estimate_or_at_infinity_is_kept():
    limits = np.array([[[1.5, -np.inf], [3.0, 2.0]]] * 3)
    pooled = rules.pool_limits(np.ones((3, 2)), limits, 0.95, 20.0)
    np.testing.assert_allclose([pooled["lower"], pooled["upper"]], limits[0])


def test_rows_left_out_by_the_fits_and_by_the_analysis_are_counted():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, 3)), columns=["x", "y", "z"])
    data.loc[:1, "y"] = data.loc[50:, "z"] = np.nan
    imputed = ek.Imputed(data, "y", [0, 1], rng.normal(size=(3, 2)))
    pooled = imputed.analyse(lambda frame: ek.gamlss("y ~ x + z", frame))
    assert pooled.omitted == pooled.predict({"x": [0], "z": [0]}).omitted == {"z is missing": 10}
    assert "Rows left out: 10 where z is missing." in repr(pooled)
    assert list(imputed.analyse(lambda frame: ek.gamlss("y ~ x", frame.dropna())).omitted.values()) == [10]
    assert imputed.analyse(lambda frame: ek.gamlss("y ~ x", frame)).omitted == {}
