import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import epiknot as ek
from benchmarks.additive_data import SLOPE, simulate
from epiknot.distributions.families import FAMILIES, get_family
from epiknot.reference import gamlss as dense
from epiknot.reference import selection as reference


def fit_selection(data, formula="y ~ x", selection="~ x + z", **options):
    return ek.copula_selection(formula, data, selection=selection, **options)


def estimate_mean(frame):
    return frame.y.mean(), frame.y.sem()


@pytest.fixture(scope="module")
def data():
    return simulate(2000, 0)


@pytest.fixture(scope="module")
def fit(data):
    return fit_selection(data)


def test_a_penalised_fit_equals_the_reference():
    data = simulate(600, 2, tau=0.6, copula="frank", link="logit")
    data["y"] += np.sin(2 * data.x)
    actual = fit_selection(data, "y ~ s(x)", copula="frank", link="logit")
    x, is_observed, ones = data.x.to_numpy(), data.y.notna().to_numpy(), dense.Term(np.ones((600, 1)))
    curve = dense.spline(np.where(is_observed, x, x[is_observed].mean()), rows=is_observed)
    predictors = [[ones, dense.Term(data[["x", "z"]].to_numpy())], [ones, curve], [ones], [ones]]
    loglik = reference.row_loglik(data.y.to_numpy(), "logit", get_family("normal"), "frank", lambda s: s)
    expected = dense.fit(loglik, predictors, np.array([0.5 + 0 * x, 1 + np.sin(2 * x), 0 * x, 3 + 0 * x]))
    predicted = actual.predict(what="mu")[is_observed]
    assert (actual.loglik, actual.edf) == pytest.approx((expected.loglik, expected.edf), abs=1e-3)
    np.testing.assert_allclose(
        predicted[["estimate", "se"]].T,
        [expected.eta[1][is_observed], expected.eta_se[1][is_observed]],
        atol=1e-4,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_margin_recovers_the_truth_and_imputes_like_the_missing_values(family):
    data = simulate(4000, 1, family=family, copula="clayton90", tau=-0.4)
    fit = fit_selection(data, family=family, copula="clayton90")
    slope, tau = fit.tidy().set_index(["part", "term"]).loc["mu", "x"], fit.dependence().iloc[1]
    assert abs(slope.estimate - SLOPE) < 3.5 * slope.se
    assert abs(tau.estimate + 0.4) < 3.5 * tau.se
    assert stats.kstest(fit.residuals().dropna(), "norm").pvalue > 0.01
    imputed = fit.impute(20, rng=1)
    assert get_family(family).is_in_support(imputed.values).all()
    true = data.full.to_numpy()[imputed.rows]
    proportions = (imputed.values <= np.quantile(true, 0.3)).mean(axis=1)
    assert abs(proportions.mean() - (true <= np.quantile(true, 0.3)).mean()) < 4 * proportions.std()


def test_bounded_draws_are_the_unbounded_ones_that_fall_within_the_bounds():
    data = simulate(30_000, 3, copula="joe270", tau=-0.6).assign(x=0.0).assign(z=lambda d: d.z > 0)
    fit = fit_selection(data, "y ~ 1", "~ z", copula="joe270", tau=-0.6)
    group = data.z.to_numpy()[data.y.isna()]
    free, bounded = (
        fit.impute(1, rng=4, **bounds).values[0, group] for bounds in ({}, {"lower": 1.0, "upper": 2.0})
    )
    assert ((bounded > 1) & (bounded < 2)).all()
    assert stats.ks_2samp(free[(free > 1) & (free < 2)], bounded).pvalue > 0.01


@pytest.mark.parametrize(
    ("family", "lower", "upper"), [("normal", 60, None), ("normal", 2, 2), ("poisson", 29.5, 31)]
)
def test_imputations_respect_far_and_narrow_bounds(family, lower, upper):
    imputed = fit_selection(simulate(600, 4, family=family), family=family).impute(
        3, lower=lower, upper=upper, rng=1
    )
    assert ((imputed.values >= lower) & (imputed.values <= (upper or 61))).all()
    assert upper or len(np.unique(imputed.values)) == imputed.values.size


def test_parameters_are_drawn_once_for_each_data_set(fit):
    values = fit.impute(200, rng=1).values
    within = values.var(axis=0).mean() / values.shape[1]
    assert values.mean(axis=1).var() > 3 * within


def test_results_do_not_depend_on_threads_row_order_units_or_library(data, fit):
    with ek.threads(1):
        single_threaded = fit_selection(data)
        assert single_threaded.loglik == fit.loglik
        first = single_threaded.impute(2, rng=1).values
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).impute(2, data=data, rng=1).values, first)
    assert fit_selection(data.sample(frac=1, random_state=1)).tau == pytest.approx(fit.tau, abs=1e-6)
    assert fit_selection(data.assign(y=1e7 + 1e5 * data.y, z=1e-6 * data.z)).tau == pytest.approx(
        fit.tau, abs=1e-5
    )
    assert isinstance(fit_selection(pl.from_pandas(data)).impute(1)[0], pl.DataFrame)


@pytest.mark.parametrize("options", [{}, {"formula": "y ~ s(x)", "selection": "~ x + s(z)", "theta": "~ x"}])
def test_integer_weights_equal_repeated_rows(data, options):
    weights = 1 + 3 * (data.x > 0) * (np.arange(len(data)) % 3)
    weighted, repeated = (
        fit_selection(data, weights=weights, **options),
        fit_selection(data.loc[data.index.repeat(weights)], **options),
    )
    pd.testing.assert_frame_equal(weighted.tidy(), repeated.tidy(), atol=1e-4 if options else 1e-6)
    pd.testing.assert_frame_equal(weighted.dependence(), repeated.dependence(), atol=1e-4)
    assert weighted.bic == pytest.approx(repeated.bic)


@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
@pytest.mark.parametrize("seed", range(3))
def test_intervals_use_the_profile_likelihood_without_an_exclusion_restriction(seed):
    data = simulate(600, seed)
    fit = fit_selection(data, selection="~ x")
    table, tau = fit.tidy().set_index(["part", "term"]), fit.dependence().iloc[1]
    taus, critical_value = np.arange(-0.9, 0.91, 0.025), stats.t.ppf(0.975, fit.df_residual) ** 2
    fixed_tau_fits = [fit_selection(data, selection="~ x", tau=value) for value in taus]
    slack = critical_value - 2 * (fit.loglik - np.array([fixed_fit.loglik for fixed_fit in fixed_tau_fits]))
    assert tau.lower < taus[slack > 0].min() + 0.01 < taus[slack > 0].max() - 0.01 < tau.upper
    estimate, se = np.array(
        [fixed_fit.tidy().iloc[2][["estimate", "se"]] for fixed_fit in fixed_tau_fits], dtype=float
    )[slack > 0].T
    actual, half_width = table.loc["mu", "Intercept"], se * np.sqrt(slack[slack > 0])
    wald = actual.estimate + np.array([-1, 1]) * np.sqrt(critical_value) * actual.se
    exact = min((estimate - half_width).min(), wald[0]), max((estimate + half_width).max(), wald[1])
    assert (actual.lower, actual.upper) == pytest.approx(exact, abs=0.02)
    at_zero = fit.predict(pd.DataFrame({"x": [0.0]})).iloc[0]
    assert (at_zero.lower, at_zero.upper) == pytest.approx((actual.lower, actual.upper), abs=1e-6)
    ratio = 2 * (fit.loglik - fit_selection(data, selection="~ x", tau=0).loglik)
    assert table.p_value["theta", "Intercept"] > 0.9 * stats.chi2.sf(ratio, 1)


@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
def test_imputations_cover_under_a_flat_or_bimodal_profile():
    pooled = [
        fit_selection(simulate(500, seed), selection="~ x")
        .impute(20, rng=seed)
        .analyse(estimate_mean)
        .tidy()
        .iloc[0]
        for seed in range(20)
    ]
    # Draws from the normal approximation cover a half to two thirds of the time.
    assert sum(row.lower < 1 < row.upper for row in pooled) >= 17


def test_imputation_rejects_an_outlying_covariate(data):
    job = pd.Series(np.arange(len(data)) % 5).mask(data.index == data.y.isna().idxmax(), 999)
    with pytest.raises(ek.DataError, match="job is 999"):
        fit_selection(data.assign(job=job), "y ~ x + job").impute(2)


def test_unselected_rows_need_only_the_covariates_of_selection(data):
    job = np.random.default_rng(9).normal(size=len(data))
    complete, incomplete = data.assign(job=job), data.assign(job=np.where(data.y.isna(), np.nan, job))
    incomplete.loc[:2, "z"] = complete.loc[:2, "z"] = np.nan
    fit = fit_selection(incomplete, "y ~ x + job")
    assert fit.loglik == fit_selection(complete, "y ~ x + job").loglik
    assert fit.omitted == {"z is missing": 3}
    with pytest.raises(ek.DataError, match="job is missing"):
        fit.impute()


def test_a_covariate_missing_at_random_biases_neither_equation():
    data = simulate(20_000, 8, tau=0.6)
    job = pd.Series(np.random.default_rng(9).normal(size=len(data))).where(data.index % 2 == 0)
    fit = fit_selection(data.assign(job=job), "y ~ x + job")
    intercepts = fit.tidy().query("term == 'Intercept'").iloc[:2]
    assert (np.abs(intercepts.estimate - [0.4, 1]) < 3 * intercepts.se).all()
    assert (fit.omitted, fit.observed) == ({}, data.y.count())
    assert "inform selection alone" in repr(fit)


def test_a_varying_tau_is_reported_as_its_mean_even_if_some_rows_are_at_the_boundary():
    data = pd.concat(
        [simulate(1500, 1, copula="joe", tau=0.6).assign(g="a"), simulate(1500, 2, tau=-0.5).assign(g="b")]
    )
    with pytest.warns(ek.StatisticalWarning, match="in some rows"):
        fit = fit_selection(data, copula="joe", theta="~ g")
    assert fit.tau == pytest.approx(fit.parameters().tau[data.y.notna().to_numpy()].mean())
    assert 0.01 < fit.dependence().se[1] < 0.05
    assert "Tau runs from 0 to" in repr(fit)


def test_bootstrap_and_posterior_imputations_have_the_same_mean_and_sd(fit):
    posterior = fit.impute(1000, method="posterior", rng=1).values.mean(axis=1)
    bootstrap = fit.impute(200, method="bootstrap", rng=1).values.mean(axis=1)
    # Both tolerances are about three Monte Carlo standard errors.
    assert bootstrap.mean() == pytest.approx(posterior.mean(), abs=0.23 * posterior.std())
    assert bootstrap.std() == pytest.approx(posterior.std(), rel=0.15)


def test_overdispersed_counts_and_weighted_imputations_warn(data):
    with pytest.warns(ek.StatisticalWarning, match="negative_binomial"):
        fit_selection(data.assign(y=np.round(np.exp(data.y + 2))), family="poisson")
    with pytest.warns(ek.StatisticalWarning, match="one draw, whatever its weight"):
        fit_selection(data, weights=2).impute(1)


def test_imputation_restores_the_labels_of_a_binary_outcome():
    data = simulate(1500, 5, family="binomial")
    labelled = data.assign(y=data.y.map({0: "no", 1: "yes"}))
    fit = fit_selection(labelled, family="binomial")
    assert fit.loglik == fit_selection(data, family="probit").loglik
    assert set(fit.impute(1, rng=1)[0].y) == {"no", "yes"}


def test_every_part_may_have_smooth_terms():
    parts = [
        simulate(2500, seed, tau=tau).assign(age=age)
        for seed, (age, tau) in enumerate(enumerate([-0.4, 0, 0.3, 0.5, 0.6]))
    ]
    data = pd.concat(parts).assign(clinic=lambda d: d.index % 30)
    fit = fit_selection(data, "y ~ s(x) + re(clinic)", "~ s(x) + s(z)", sigma="~ s(x)", theta="~ s(age)")
    tau = fit.predict(pd.DataFrame({"age": [0, 4]}), "tau")
    assert (np.abs(tau.estimate - [-0.4, 0.6]) < 3 * tau.se).all()
    assert list(fit.parameters()) == ["selection", "mu", "sigma", "theta", "tau"]
    assert set(fit.terms().part) == {"selection", "mu", "sigma", "theta"}
    assert len(fit.plot().axes) == 6
    assert len(fit.plot_residuals().axes) == 2
    assert np.isfinite(fit.impute(2, rng=1).values).all()


def test_boundaries_and_weak_identification_are_reported():
    with pytest.warns(ek.StatisticalWarning, match="only weak dependence"):
        assert fit_selection(simulate(1500, 1, tau=0.7), copula="fgm").boundary == "reach"
    with pytest.warns(ek.StatisticalWarning, match="weakly identified"):
        assert "No covariate affects selection alone" in repr(
            fit_selection(simulate(300, 1, tau=0), selection="~ x")
        )
    truncated = simulate(500, 1).assign(y=lambda d: d.full.where(d.full - SLOPE * d.x > 1 - 0.3 * d.z))
    with pytest.warns(ek.StatisticalWarning, match="perfect dependence"):
        perfect = fit_selection(truncated)
    assert np.isfinite(perfect.impute(2, rng=1).values).all()


def test_a_rare_level_absent_from_the_subsample_does_not_change_tau():
    data = simulate(60_000, 6).assign(site="main")
    data.loc[data.groupby(data.y.isna()).head(1).index, "site"] = "rare"
    assert fit_selection(data, "y ~ x + site", "~ x + z + site").tau == pytest.approx(0.4, abs=0.03)


def test_comparison_ranks_the_true_copula_first_and_explains_failures():
    data = simulate(3000, 7, copula="joe270", tau=-0.5)
    arguments = {"selection": "~ x + z", "family": ["normal", "gamma"]}
    comparison = ek.compare_copulas("y ~ x", data, ["gaussian", "joe270", "joe"], **arguments)
    table = comparison.tidy().set_index(["copula", "family"])
    assert table.index[0] == ("joe270", "normal")
    assert (
        comparison["joe270"].loglik == comparison.best.loglik == fit_selection(data, copula="joe270").loglik
    )
    assert "independence" in table.note["joe", "normal"]
    assert "values above 0" in table.note["joe", "gamma"]
    assert repr(comparison).count("values above 0") == 1
    assert len(comparison.plot().axes[0].get_yticks()) == 3
    with ThreadPoolExecutor(2) as executor:
        parallel = ek.compare_copulas(
            "y ~ x", data, ["gaussian", "joe270", "joe"], **arguments, executor=executor
        )
    pd.testing.assert_frame_equal(parallel.tidy(), comparison.tidy())


def test_sensitivity_moves_the_estimate_with_tau_and_peaks_at_the_fit(data, fit):
    study = fit.sensitivity(estimate_mean, [0.6, 0, round(fit.tau, 6), -0.3], m=10, rng=1)
    table, profile = study.tidy(), study.profile()
    assert table.estimate.is_monotonic_decreasing
    assert table.lower[2] < data.full.mean() < table.upper[2] < table.lower[1]
    assert profile.loglik.idxmax() == 2
    assert profile.loglik[2] == pytest.approx(fit.loglik, abs=1e-6)
    assert len(study.plot().axes) == 1
    with ThreadPoolExecutor(2) as executor:
        parallel = fit.sensitivity(estimate_mean, table.tau, m=10, rng=1, executor=executor)
    pd.testing.assert_frame_equal(parallel.tidy(), table)
    mirrored = fit_selection(data, copula="clayton").sensitivity(estimate_mean, [-0.2, 0.2], m=2, rng=1)
    assert mirrored.profile().copula.tolist() == ["clayton270", "clayton"]


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda d: d.assign(y=d.full), {}, ek.DataError, "observed in every row"),
        (lambda d: d.assign(y=np.nan), {}, ek.DataError, "missing in every row"),
        (lambda d: d.assign(y=d.y * 0), {}, ek.DataError, "wherever it is observed"),
        (lambda d: d.assign(z=2 * d.x), {}, ek.DataError, "selection, z is collinear with x"),
        (lambda d: d.head(5), {}, ek.DataError, "unpenalised coefficients"),
        (lambda d: d.assign(y=np.sign(d.y - 1)), {}, ek.DataError, "as 0 and 1"),
        (lambda d: d, {"family": "poisson"}, ek.DataError, "whole numbers"),
        (lambda d: d, {"selection": "~ y"}, ek.FormulaError, "y is the response"),
        (lambda d: d, {"copula": "joe45"}, ek.OptionError, "joe270"),
        (lambda d: d, {"link": "log"}, ek.OptionError, "cloglog"),
        (lambda d: d, {"df": 4}, ek.OptionError, "student_t"),
        (lambda d: d, {"nu": "~ x"}, ek.OptionError, "has no nu"),
        (lambda d: d, {"copula": "fgm", "tau": 0.5}, ek.OptionError, "from -0.222 to 0.222"),
        (lambda d: d, {"theta": "~ x", "tau": 0.5}, ek.OptionError, "fixes the dependence"),
    ],
)
def test_bad_input_is_explained(data, change, options, error, message):
    with pytest.raises(error, match=message):
        fit_selection(change(data), **options)


def test_an_incomplete_profile_is_reported(data, monkeypatch):
    fit = fit_selection(data)

    def fail_to_converge(*arguments):
        return {"converged": False}

    monkeypatch.setattr("epiknot.additive.selection.profile.fit_constrained", fail_to_converge)
    with pytest.warns(ek.ConvergenceWarning, match="profile likelihood of theta is incomplete"):
        fit.dependence()
