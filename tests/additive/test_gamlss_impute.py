"""Imputation from a GAMLSS, the comparison of families, and the synthetic cohort."""

import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import stats

import epiknot as ek
from benchmarks.calibration.gamlss import PAPER, cohort

FORMULA = "menopause ~ anov + s(birth)"


@pytest.fixture(scope="module")
def data():
    return ek.datasets.screening_cohort(20_000).data


@pytest.fixture(scope="module")
def fit(data):
    return ek.gamlss(FORMULA, data, family="gumbel_min", lower="sage")


def pool_birth_trend(imputed):
    return imputed.analyse(lambda d: ek.gamlss("menopause ~ birth + anov", d)).tidy().iloc[1]


def test_completed_frames_keep_what_was_observed(data):
    incomplete = data.head(2000).set_axis(np.arange(2000)[::-1] // 2).astype({"muni": "category"})
    imputed = ek.gamlss(FORMULA, incomplete, family="gumbel_min", lower="sage").impute(3, rng=1)
    missing = incomplete.menopause.isna().to_numpy()
    assert imputed.values.shape == (3, missing.sum())
    assert (imputed.values > incomplete.sage[missing].to_numpy()).all()
    assert_frame_equal(imputed[2].assign(menopause=imputed[2].menopause.mask(missing)), incomplete)
    assert_array_equal(imputed[2].menopause[missing], imputed.values[2])


def test_seeds(fit):
    fresh = fit.impute(2)
    assert_array_equal(fit.impute(3, rng=fresh.seed).values[:2], fresh.values)
    assert not np.array_equal(fit.impute(2).values, fresh.values)


def test_censored_likelihood_removes_the_bias_of_complete_cases(fit, data):
    truth = ek.gamlss("menopause_true ~ birth + anov", data).tidy().estimate[1]
    repaired = pool_birth_trend(fit.impute(10, rng=1))
    assert abs(repaired.estimate - truth) < repaired.se
    unbounded = ek.gamlss(FORMULA, data, family="gumbel_min")
    assert_allclose(unbounded.impute(2, lower="sage", rng=1).values, fit.impute(2, rng=1).values)
    paper = unbounded.impute(5, lower="sage", likelihood="complete_cases", rng=1)
    assert pool_birth_trend(paper).upper < 0
    assert "complete cases" in repr(paper)
    named = ek.gamlss(FORMULA, data, family="gumbel_min", lower="sage", likelihood="complete_cases")
    assert_array_equal(named.impute(5, rng=1).values, paper.values)


def test_imputed_ages_are_distributed_like_the_true_ones(fit, data):
    imputed = fit.impute(1, upper=69, rng=2)
    assert stats.ks_2samp(imputed.values[0], data.menopause_true.iloc[imputed.rows]).pvalue > 0.01
    assert (imputed.values > data.sage.to_numpy()[imputed.rows]).all()


@pytest.mark.parametrize("method", ["posterior", "bootstrap"])
def test_each_data_set_has_one_draw_of_the_parameters(method):
    """The mean of many values imputed in one group varies as that group's mean does, with or without data."""
    rng = np.random.default_rng(0)
    observed = pd.DataFrame({"g": np.repeat(np.arange(12), 150)})
    observed["y"] = rng.normal(size=12)[observed.g] + rng.normal(size=len(observed))
    missing_rows = pd.DataFrame({"g": np.repeat([0, 99], 1500), "y": np.nan})
    fit = ek.gamlss("y ~ re(g)", pd.concat([observed, missing_rows]))
    means = fit.impute(300, method=method, rng=1).values.reshape(300, 2, 1500).mean(axis=2)
    expected = fit.predict(pd.DataFrame({"g": [0, 99]}))
    assert_allclose(means.std(axis=0), np.sqrt(expected.se**2 + 1 / 1500), rtol=0.13)
    assert (np.abs(means.mean(axis=0) - expected.estimate) < 0.2 * expected.se).all()


@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
@pytest.mark.parametrize("family", ["student_t", "dagum", "singh_maddala"])
def test_weakly_identified_shape_gives_no_outliers(family):
    for seed in range(6):
        y = np.random.default_rng(seed).normal(50, 4, 500)
        fit = ek.gamlss("y ~ 1", {"y": np.where(np.arange(500) < 200, y, np.nan)}, family=family)
        values = fit.impute(20, rng=seed).values
        assert np.abs(np.median(values, axis=1) - 50).max() < 2
        assert values.std(axis=1).max() < 6.5


def test_impute_selects_and_reports_the_family(data):
    imputed = ek.impute(FORMULA, data.head(8000), lower="sage", m=2, rng=1)
    assert (imputed.model.family, imputed.model.formulas["sigma"]) == ("gumbel_min", "~ 1")
    assert "2 from gumbel_min" in repr(imputed)
    assert len(imputed.model.comparison) == 13
    assert_array_equal(imputed.model.impute(2, rng=1).values, imputed.values)


def test_impute_lets_sigma_vary():
    rng = np.random.default_rng(1)
    x = rng.uniform(-1, 1, 1500)
    frame = pd.DataFrame({"x": x, "y": np.where(rng.random(1500) < 0.7, rng.normal(x, np.exp(x)), np.nan)})
    imputed = ek.impute("y ~ x", frame, family="normal", m=2, rng=1)
    assert imputed.model.formulas["sigma"] == "~ x"
    assert np.std((imputed.values - x[imputed.rows]) / np.exp(x[imputed.rows])) == pytest.approx(1, abs=0.1)


def test_counts_and_labels_are_imputed_as_such():
    rng = np.random.default_rng(2)
    x = rng.normal(size=1500)
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(1 + x / 2)))
    smokes = np.where(x + rng.logistic(size=1500) > 0, "yes", "no")
    frame = pd.DataFrame(
        {
            "x": x,
            "n": pd.Series(counts, dtype="Int64").mask(counts >= 6),
            "smokes": pd.Series(smokes).mask(rng.random(1500) < 0.3),
        }
    )
    imputed = ek.impute("n ~ x", frame, lower=6, m=5, rng=1)
    assert "negative_binomial" in set(imputed.model.comparison.query("delta_aic < 4").family)
    assert imputed.values.min() == 6
    assert imputed.values.mean() == pytest.approx(counts[counts >= 6].mean(), rel=0.1)
    completed = ek.impute("smokes ~ x", frame, m=1, rng=1)[0]
    assert set(completed.smokes) == {"yes", "no"}
    assert (completed.smokes == smokes)[frame.smokes.isna()].mean() > 0.52


def test_rows_with_missing_covariates_raise_or_are_counted(data):
    rows = data.head(2000).assign(anov=lambda d: d.anov.mask(d.index < 20))
    omitted_count = int(rows.menopause[:20].isna().sum())
    fit = ek.gamlss(FORMULA, rows, family="gumbel_min", lower="sage")
    with pytest.raises(ek.DataError, match=f"{omitted_count} where anov is missing.*incomplete='skip'"):
        fit.impute(2)
    imputed = fit.impute(2, incomplete="skip")
    assert imputed.omitted == {"anov is missing": omitted_count}
    assert imputed[0].menopause.isna().sum() == omitted_count


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("menopause_true ~ birth", {}, ek.DataError, "no missing values"),
        ("log(menopause) ~ birth", {}, ek.FormulaError, "Only a column"),
        ("menopause ~ birth", {"m": 0}, ek.OptionError, "m=0"),
        ("menopause ~ birth", {"m": 10**7}, ek.SizeError, "Lower m"),
        ("menopause ~ birth", {"method": "jackknife"}, ek.OptionError, "'bootstrap'"),
        ("menopause ~ birth + I(-birth)", {}, ek.DataError, "^In the formula for mu.*collinear"),
        ("menopause ~ birth", {"family": "beta"}, ek.DataError, "between 0 and 1"),
        (
            "menopause ~ C(menopause_true > sage)",
            {"lower": "sage", "family": "normal"},
            ek.DataError,
            "all censored",
        ),
    ],
)
def test_invalid_input_raises_with_a_remedy(data, formula, options, error, message):
    with pytest.raises(error, match=message):
        ek.impute(formula, data.head(1000), **options)


def test_comparison_ranks_and_explains(data):
    rows = data.head(3000).assign(x=lambda d: d.menarche.mask(d.index < 50))
    families = ["normal", "beta", "GU", "weibull"]
    comparison = ek.compare_families(FORMULA, rows, families, sigma=["~ 1", "~ x"], lower="sage")
    table = comparison.tidy()
    assert list(table.family.drop_duplicates()) == ["gumbel_min", "weibull", "normal", "beta"]
    assert "between 0 and 1" in table.note.iloc[-1]
    assert "between 0 and 1" in repr(comparison)
    single_fit = ek.gamlss(FORMULA, rows.iloc[50:], family="weibull", lower="sage")
    assert table.query("family == 'weibull' and sigma == '~ 1'").bic.item() == pytest.approx(single_fit.bic)
    assert all(fit.residuals().count() == 2950 for fit in comparison.fits)
    assert comparison["GU"] is comparison.best
    assert_allclose(comparison.plot().axes[0].lines[0].get_xdata(), table.delta_aic.dropna())


def test_executor_gives_identical_results(data):
    rows, options = (
        data.head(2000),
        {"lower": "sage", "family": ["GU", "WEI"], "m": 3, "method": "bootstrap", "rng": 1},
    )
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        remote = ek.impute(FORMULA, rows, executor=executor, **options)
    local = ek.impute(FORMULA, rows, **options)
    assert_array_equal(remote.values, local.values)
    assert_frame_equal(remote.model.comparison, local.model.comparison, check_exact=True)


def test_fit_recovers_the_cohort_parameters():
    data, neighbours, truth, geometry = ek.datasets.screening_cohort()
    assert (len(data), data.menopause.isna().sum()) == (278_282, 65_801)
    assert data.menopause.isna().equals(data.menopause_true > data.sage)
    names = ["birth", "pregnancy", "anov", "breastf", "menarche", "ipccap"]
    formula = f"menopause ~ {' + '.join(names)} + mrf(muni)"
    fit = ek.gamlss(
        formula, data, family="gumbel_min", lower="sage", neighbours=neighbours, truncate_lower=20
    )
    table = fit.tidy().iloc[1:-1]
    assert (np.abs(table.estimate - [truth[name] for name in names]) < 3 * table.se).all()
    assert np.corrcoef(fit.effect("muni").estimate, truth["muni"])[0, 1] > 0.95
    assert set(geometry) == set(neighbours.a) | set(neighbours.b)


def test_cohort_with_integer_ages_and_another_area_count():
    data, neighbours, *_ = ek.datasets.screening_cohort(5000, areas=200, whole_years=True)
    assert (data.menopause_true % 1 == 0).all()
    assert (data.menopause_true >= data.sage)[data.menopause.isna()].all()
    assert neighbours.to_numpy().max() == data.muni.max() == 200


def test_two_numeric_codes_stay_those_codes(data):
    frame = data.head(1000).assign(code=lambda d: (d.anov + 1.0).mask(d.index % 3 == 0))
    imputed = ek.impute("code ~ birth", frame, m=2, rng=1)
    assert imputed.model.method == "logistic"
    assert set(imputed[0].code) == set(imputed.model.impute(1)[0].code) == {1, 2}


def test_a_response_known_only_by_its_bounds(data):
    frame = data.head(1500).assign(y=None, start=lambda d: d.menopause_true // 5 * 5)
    imputed = ek.impute(
        "y ~ birth", frame, lower="start", upper=frame.start + 5, family=["GU", "NO"], m=1, rng=1
    )
    assert imputed.model.family == "gumbel_min"
    assert_array_equal(imputed.values[0] // 5 * 5, frame.start)


@pytest.mark.parametrize("seed", range(3))
def test_low_cardinality_integers_are_imputed_as_integers(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 2, 1000)
    for y in (1.0 + rng.poisson(0.5 + x), 1.0 + rng.binomial(4, 0.4 + 0.25 * x)):
        imputed = ek.impute("y ~ x", {"x": x, "y": np.where(rng.random(1000) < 0.4, np.nan, y)}, m=5, rng=1)
        assert (imputed.values % 1 == 0).all()
        assert imputed.values.max() < 30
        assert imputed.analyse(lambda d: ek.gamlss("y ~ x", d)).tidy().estimate[1] == pytest.approx(
            1, abs=0.25
        )


def test_unidentified_or_extrapolated_values_raise(data):
    rows = data.head(1000)
    with pytest.raises(ek.DataError, match="censored on the same side"):
        ek.impute("menopause ~ birth", rows.assign(menopause=np.nan), lower="sage")
    with_outlier = rows.assign(menarche=rows.menarche.mask(rows.index == rows.menopause.isna().idxmax(), 999))
    with pytest.raises(ek.DataError, match=r"in 1 of the rows.*menarche is 999, but runs from 8 to 18"):
        ek.impute("menopause ~ menarche", with_outlier, family="normal", rng=1)
    bounded = ek.impute("menopause ~ menarche", with_outlier, family="normal", lower=20, upper=70, rng=1)
    assert bounded.values.max() <= 70


def test_spline_extrapolation_into_censored_rows_raises():
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 3, 3000)
    y, lower = rng.normal(50 + 4 * np.sin(8 * x), 3), np.where(x < 1, 55.0, 20)
    frame = pd.DataFrame({"x": x, "y": np.where(y < lower, y, np.nan), "lower": lower})
    with pytest.raises(ek.DataError, match=r"too little about .* mu.*x is 2.9.*both lower= and upper="):
        ek.impute("y ~ s(x)", frame, lower="lower", family=["normal", "logistic"], rng=1)
    assert ek.impute("y ~ x", frame, lower="lower", family="normal", rng=1).values.max() < 80


def test_precise_linear_term_is_extrapolated():
    x = np.linspace(0, 1, 400)
    y = np.random.default_rng(0).normal(10 * x, 0.1)
    imputed = ek.impute("y ~ x", {"x": x, "y": np.where(x < 0.5, y, np.nan)}, family="normal", rng=1)
    assert_allclose(imputed.values.mean(axis=0), 10 * x[imputed.rows], atol=0.4)


@pytest.mark.parametrize("followed_fraction", [0, 0.5, 1])
@pytest.mark.parametrize("call", ["impute", "fit.impute"])
def test_integer_ages_are_unbiased_for_any_follow_up_of_the_last_year(followed_fraction, call):
    rng = np.random.default_rng(4)
    age, last = 51 + 3.9 * np.log(rng.exponential(size=30_000)), rng.integers(45, 56, 30_000)
    followed = last + (rng.random(30_000) if followed_fraction == 0.5 else followed_fraction)
    frame = pd.DataFrame({"y": np.where(age < followed, np.floor(age), np.nan), "last": last})
    options = {"family": "gumbel_min", "lower": "last"}
    if call == "impute":
        imputed = ek.impute("y ~ 1", frame, m=5, rng=1, **options)
    else:
        imputed = ek.gamlss("y ~ 1", frame, **options).impute(5, rng=1)
    assert (imputed.values % 1 == 0).all()
    assert (imputed.values >= last[imputed.rows] + (followed_fraction == 1)).all()
    # Half a year out in the bounds would move this by 0.4.
    assert imputed.values.mean() == pytest.approx(np.floor(age)[imputed.rows].mean(), abs=0.12)


def test_messages_for_incomplete_rows_and_blank_labels(data):
    rows = data.head(500).assign(anov=lambda d: d.anov.where(d.menopause.notna()))
    with pytest.raises(ek.DataError, match=r"take them out of the formulas.$"):
        ek.impute("menopause ~ anov", rows, incomplete="skip")
    for labels in (["no", "yes", ""], ["yes", "yes", " "]):
        with pytest.raises(ek.DataError, match=r"in row 2 .*is blank. Make it missing"):
            ek.impute("y ~ 1", {"y": labels * 30})


def simulate_incomplete(simulate, n=3000):
    """Return a frame whose `y` is `full`, missing at random with a probability that increases in x."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    full = 1.0 * simulate(rng, x)
    return pd.DataFrame({"x": x, "full": full, "y": np.where(rng.logistic(size=n) < x - 0.7, np.nan, full)})


@pytest.mark.parametrize(
    ("simulate", "options", "bounds"),
    [
        (lambda rng, x: np.rint(rng.normal(12 + 5 * x, 3)).clip(0), {}, (0, 45)),
        (lambda rng, x: np.rint(rng.normal(3 + x)).clip(1, 5), {}, (1, 5)),
        (lambda rng, x: rng.binomial(10, 1 / (1 + np.exp(-1 - x))), {"lower": 0, "upper": 10}, (0, 10)),
        (lambda rng, x: rng.normal(80 + 10 * x, 10).clip(0, 100), {}, (0, 100)),
        (lambda rng, x: rng.lognormal(x / 2, 0.7) * (rng.random(len(x)) > 0.4), {}, (0, 200)),
        (
            lambda rng, x: np.rint(rng.lognormal(6 + x / 2, 0.7)) * (rng.logistic(x) > 0),
            {"lower": 0},
            (0, 1e5),
        ),
    ],
    ids=["score", "likert", "stated range", "percentage", "amount", "integer amount"],
)
def test_floors_ceilings_and_zeros_are_imputed_as_they_occur(simulate, options, bounds):
    frame = simulate_incomplete(simulate)
    imputed = ek.impute("y ~ x", frame, m=10, rng=1, **options)
    true = frame.full.to_numpy()[imputed.rows]
    assert bounds[0] <= imputed.values.min() < imputed.values.max() <= bounds[1]
    assert abs(imputed.values.mean() - true.mean()) < 0.12 * true.std()
    for bound in bounds:
        assert np.mean(imputed.values == bound) == pytest.approx(np.mean(true == bound), abs=0.05)


def test_bound_that_contains_every_value_truncates_the_fit():
    frame = simulate_incomplete(lambda rng, x: stats.truncnorm.rvs(-x, np.inf, x, random_state=rng))
    imputed = ek.gamlss("y ~ x", frame).impute(2, lower=0, rng=1)
    assert imputed.model.loglik == pytest.approx(ek.gamlss("y ~ x", frame, truncate_lower=0).loglik)
    assert imputed.values.min() > 0


def test_censoring_time_in_the_response_raises(data):
    with pytest.raises(ek.DataError, match="Make the censored values missing"):
        ek.gamlss("time ~ birth", data.assign(time=data.menopause.fillna(data.sage)), lower="sage")


def test_model_averaging_allocates_data_sets_by_akaike_weight():
    frame = simulate_incomplete(lambda rng, x: rng.normal(x), n=600)
    imputed = ek.impute("y ~ x", frame, family=["normal", "logistic"], m=200, rng=1)
    table = imputed.model.comparison
    weights = np.exp(-table.delta_aic / 2) / np.exp(-table.delta_aic / 2).sum()
    counts = [int(count) for count in re.findall(r"(\d+) from", repr(imputed))]
    assert 1 < len(counts) <= 4
    assert_allclose(counts, 200 * weights[: len(counts)], atol=4)
    fewer = ek.impute("y ~ x", frame, family=["normal", "logistic"], m=7, rng=1)
    assert_array_equal(fewer.values, imputed.values[:7])


@pytest.mark.parametrize("call", ["impute", "fit.impute"])
def test_named_family_treats_a_top_code_as_an_integer(call):
    full = np.rint(np.random.default_rng(0).normal(50, 3, 10_000))
    frame, options = {"y": np.where(full < 52, full, np.nan)}, {"family": "normal", "lower": 52}
    if call == "impute":
        imputed = ek.impute("y ~ 1", frame, m=5, rng=1, **options)
    else:
        imputed = ek.gamlss("y ~ 1", frame, **options).impute(5, rng=1)
    assert (imputed.values % 1 == 0).all()
    # Reading the bound as 52.0 would move this by 0.55.
    assert imputed.values.mean() == pytest.approx(full[full >= 52].mean(), abs=0.15)


def test_small_samples_give_neither_implausible_values_nor_an_error():
    for seed in range(15):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(rng.normal(size=(60, 4)), columns=list("abcd"))
        frame["y"] = (20 + 2 * frame.a + rng.lognormal(1, 0.8, 60)).mask(rng.logistic(size=60) < frame.a - 1)
        with warnings.catch_warnings(action="ignore", category=ek.StatisticalWarning):
            values = ek.impute("y ~ a + b + c + d", frame, m=10, rng=seed).values
        assert np.abs(values - frame.y.median()).max() < 11 * (frame.y.max() - frame.y.min())


def test_a_box_cox_mu_stays_positive_or_names_the_covariate():
    x = np.linspace(0, 1, 60)
    y = (1 + 5 * x) * np.random.default_rng(0).lognormal(0, 0.3, 60)
    fit = ek.gamlss("y ~ x", {"x": x, "y": y}, family="bccg")
    intercept, slope = fit.tidy().estimate[:2]
    edge = {"x": np.append(x, -0.95 * intercept / slope), "y": np.append(y, np.nan)}
    assert ek.gamlss("y ~ x", edge, family="bccg").impute(50, rng=1).values.min() > 0
    with pytest.raises(ek.DataError, match=r"mu must be positive.* where x is -3"):
        fit.predict({"x": [0.5, -3]}, q=0.5)


def test_divergent_shape_parameter_is_fixed_in_the_draws():
    data, neighbours = cohort(5000, "normal", 4_000_073)
    with pytest.warns(ek.StatisticalWarning, match="infinite"):
        fit = ek.gamlss(PAPER, data, family="student_t", neighbours=neighbours, lower="sage")
    assert fit.impute(40, rng=1).values.max() < 80


def test_values_under_a_limit_stay_positive_if_the_best_family_is():
    rng = np.random.default_rng(1)
    x = rng.normal(size=100)
    y = np.exp(1 + 0.4 * x + rng.normal(size=100))
    values = ek.impute("y ~ x", {"x": x, "y": np.where(y < 1.5, np.nan, y)}, upper=1.5, rng=1).values
    assert 0 < values.min() < values.max() <= 1.5


def test_small_sample_of_large_integers_is_imputed_as_integers():
    y = np.append(np.random.default_rng(0).lognormal(6, 0.3, 12).round(), np.nan)
    assert (ek.impute("y ~ 1", {"y": y}, family="lognormal", rng=1).values % 1 == 0).all()
