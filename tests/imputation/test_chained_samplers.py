"""The categorical and GAMLSS samplers of the chain, against statsmodels and the Python reference."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import epiknot as ek
from epiknot.reference import imputation as reference


def draw_column(design, response, method, m, iterations=1, **options):
    """Return the (m, missing rows) draws for `response`, which holds level codes if `method` is categorical."""
    frame = pd.DataFrame(design).add_prefix("x").assign(y=response)
    if method in ("logistic", "multinomial", "ordinal"):
        frame["y"] = pd.Categorical(response, np.arange(np.nanmax(response) + 1), ordered=method == "ordinal")
    formula = "~ " + " + ".join(frame.columns[:-1])
    imputed = ek.impute_chained(
        frame, m=m, iterations=iterations, methods={"y": method}, formulas={"y": formula}, rng=1, **options
    )
    return imputed.to_long().y.to_numpy(float).reshape(m, -1)[:, np.isnan(response)]


def simulate_levels(method, row_count, missing_count):
    rng = np.random.default_rng(0)
    design = np.column_stack([rng.normal(size=row_count), rng.random(row_count) < 0.3])
    level_count = 2 if method == "logistic" else 4
    slopes = np.array([1.2, -0.8]) if method == "ordinal" else rng.normal(size=(2, level_count))
    probabilities = reference.compute_probabilities(design, np.linspace(0, -1, level_count), slopes)
    response = (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1).astype(float)
    response[:missing_count] = np.nan
    return design * [50, 1] + [1e4, 0], response


def count_levels(draws, level_count):
    return (draws[..., None] == np.arange(level_count)).sum(axis=1)


@pytest.mark.parametrize("method", ["logistic", "multinomial", "ordinal"])
def test_large_sample_frequencies_equal_statsmodels_probabilities(method):
    design, response = simulate_levels(method, 3030, 30)
    standardised = stats.zscore(design)
    if method == "ordinal":
        fit = OrderedModel(response[30:], standardised[30:], distr="logit").fit(method="bfgs", disp=False)
        expected = fit.predict(standardised[:30])
    else:
        fit = sm.MNLogit(response[30:], sm.add_constant(standardised[30:])).fit(disp=False)
        expected = fit.predict(sm.add_constant(standardised[:30]))
    counts = count_levels(draw_column(design, response, method, 400).T, expected.shape[1])
    statistic = np.sum((counts - 400 * expected) ** 2 / (400 * expected))
    assert stats.chi2.sf(statistic, expected.size - 30) > 0.001


@pytest.mark.parametrize("method", ["logistic", "multinomial", "ordinal"])
def test_small_sample_draws_have_the_distribution_of_the_reference(method):
    """With 25 observed rows and 300 missing, the counts vary mainly with the coefficients and depend on the prior."""
    design, response = simulate_levels(method, 325, 300)
    design[:300, 0] += 75
    rng = np.random.default_rng(1)
    expected = np.array(
        [
            rng.multinomial(1, reference.draw_level_probabilities(design, response, method == "ordinal", rng))
            for _ in range(150)
        ]
    ).sum(axis=1)
    counts = count_levels(draw_column(design, response, method, 600, iterations=2), expected.shape[1])
    assert stats.ttest_ind(counts, expected).pvalue.min() > 0.001
    assert min(stats.levene(*pair).pvalue for pair in zip(counts.T, expected.T, strict=True)) > 0.001


@pytest.mark.parametrize("method", ["logistic", "multinomial", "ordinal"])
def test_a_rare_level_stays_rare_with_many_predictors(method):
    design = np.random.default_rng(0).normal(size=(600, 15))
    response = np.r_[np.full(300, np.nan), np.ones(6), np.zeros(294)]
    assert 0.01 < draw_column(design, response, method, 100).mean() < 0.04


@pytest.mark.parametrize("method", ["logistic", "multinomial", "ordinal"])
def test_separated_levels_are_imputed_consistently_with_the_predictor(method):
    design = np.random.default_rng(0).normal(size=(600, 2))
    truth = np.digitize(design[:, 0], [0] if method == "logistic" else [-0.5, 0.5]).astype(float)
    draws = draw_column(design, np.r_[np.full(200, np.nan), truth[200:]], method, 20)
    assert (draws == truth[:200]).mean() > 0.95


@pytest.mark.parametrize("method", ["multinomial", "ordinal"])
def test_an_unobserved_level_is_never_drawn_and_a_singleton_is(method):
    design = np.random.default_rng(0).normal(size=(200, 2))
    response = np.r_[np.full(99, np.nan), 3, np.tile([1, 4], 50)]
    assert set(draw_column(design, response, method, 50).ravel()) == {1, 3, 4}


def test_censored_draws_have_the_distribution_of_a_gibbs_sampler():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(120, 3))
    log_response = design @ [0.6, -0.3, 0] + rng.normal(size=120)
    log_response[log_response < -0.3] = np.nan
    upper = np.full(np.isnan(log_response).sum(), -0.3)
    expected = reference.draw_censored_normal(design, log_response, upper - np.inf, upper, 1500, rng)[::5]
    draws = np.log(draw_column(design, np.exp(log_response), "lognormal", 300, upper={"y": np.exp(-0.3)}))
    assert draws.max() <= -0.3
    for compute_statistic in (np.mean, np.std):
        samples = compute_statistic(draws, axis=1), compute_statistic(expected, axis=1)
        assert stats.ks_2samp(*samples).pvalue > 0.001


def test_top_coded_counts_follow_the_truncated_poisson_distribution():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(3000, 1))
    means = np.exp(1 + 0.5 * design[:, 0])
    counts = rng.poisson(means)
    draws = draw_column(design, np.where(counts < 5, counts, np.nan), "poisson", 20, lower={"y": 5})
    means = means[counts >= 5]
    assert draws.min() == 5
    assert (draws == draws.round()).all()
    expected = means * stats.poisson.sf(3, means) / stats.poisson.sf(4, means)
    assert draws.mean() == pytest.approx(expected.mean(), abs=3 * draws.mean(axis=1).std())
