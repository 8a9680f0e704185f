"""Results compared with those recorded from JMbayes2, JM and nlme."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

SPLINE = "ns(year, knots=[3], boundary=[0, 14.5])"
AGEING = ek.datasets.ageing_cohort(1).model | {
    "marker": "score ~ ns(age, knots=[55, 70], boundary=[25, 100]) + male + education + first "
    "+ I(first * age) + birth_cohort"
}


@pytest.fixture(scope="module")
def load(reference_data):
    def read(case, name):
        directory = reference_data / "joint" / case
        tables = [pd.read_csv(directory / f"{table}.csv") for table in ("visits", "subjects")]
        return *tables, json.loads((directory / f"{name}.json").read_text())

    return read


def fit_pbc(visits, subjects, terms, trend="year", outcome="death", **options):
    event = f"Surv(years, {outcome}) ~ drug + age{terms}"
    return ek.joint_model(
        f"log(serBilir) ~ {trend}",
        event,
        visits,
        subjects,
        id="id",
        time="year",
        random=f"~ {trend}",
        **options,
    )


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("weibull", " + value()"),
        ("piecewise", " + value()"),
        ("weibull_value_slope", " + value() + slope()"),
        ("weibull_lag1", " + value(lag=1)"),
    ],
)
def test_maximum_likelihood_matches_jm(load, name, terms):
    visits, subjects, expected = load("pbc2", "expected_ml")
    peer = expected["joint"][name]
    fit = fit_pbc(
        visits, subjects, terms, method="ml", baseline=name.split("_")[0], knots=peer.get("cut_points")
    )
    event = {key: row for key, row in peer["event"].items() if not re.match(r"\(Int|log\(", key)}
    rows = pd.DataFrame([*peer["longitudinal"].values(), *event.values()])
    model = fit.state.model
    baseline = [row["estimate"] for key, row in peer["event"].items() if key not in event]
    if name != "piecewise":
        baseline = [sum(baseline), np.expm1(baseline[1])]
    inverse = np.linalg.inv(model.rotation)
    factor = np.linalg.cholesky(inverse @ peer["D"] @ inverse.T)[np.tril_indices(2)]
    at = np.r_[rows.estimate[:2], baseline, rows.estimate[2:], np.log(peer["sigma"]), factor]
    # The likelihood is the same function. JM stops short of its maximum, by as much as the estimates differ.
    peer_loglik = fit.state.posterior.build_likelihood(fit.state.estimate.orders).evaluate(at)[0]
    assert peer_loglik == pytest.approx(peer["loglik"], abs=0.01)
    assert 0 < fit.loglik - peer_loglik < 0.15
    actual = fit.tidy().iloc[: len(rows)]
    assert (np.abs(actual.estimate - rows.estimate) / rows.se).max() < 1.05 * np.sqrt(
        2 * (fit.loglik - peer_loglik)
    )
    np.testing.assert_allclose(actual.se, rows.se, rtol=0.03)
    np.testing.assert_allclose(fit.random_covariance, peer["D"], rtol=0.02)
    assert fit.sigma == pytest.approx(peer["sigma"], rel=1e-3)


@pytest.mark.parametrize(
    ("case", "name"), [("pbc2", "expected_ml"), ("pbc2", "expected_ml_spline"), ("ageing1000", "expected_ml")]
)
def test_with_no_association_the_marker_matches_nlme(load, case, name):
    visits, subjects, expected = load(case, name)
    options = {"method": "ml", "baseline": "piecewise", "knots": 0}
    peer = expected["lme"]
    if case == "pbc2":
        subjects = subjects.assign(event=subjects.death, span=subjects.years)
        trend = SPLINE if "spline" in name else "year"
        model = {"marker": f"log(serBilir) ~ {trend}", "random": f"~ {trend}", "id": "id", "time": "year"}
        fit = ek.joint_model(
            event="Surv(years, death) ~ 1", visits=visits, subjects=subjects, **model, **options
        )
    else:
        subjects = subjects.assign(event=subjects.dementia, span=subjects.exit_age - subjects.entry_age)
        model = AGEING | {"event": "Surv(entry_age, exit_age, dementia) ~ 1"}
        fit = ek.joint_model(visits=visits, subjects=subjects, **model, **options)
    events = subjects.event.sum()
    assert fit.loglik - events * (np.log(events / subjects.span.sum()) - 1) == pytest.approx(
        peer["loglik"], abs=1e-4
    )
    differences = (fit.tidy().estimate[: len(peer["se"])] - list(peer["estimate"].values())) / list(
        peer["se"].values()
    )
    assert np.abs(differences).max() < 0.01
    np.testing.assert_allclose(fit.random_covariance, peer["D"], rtol=0.01)


def assert_matches_posterior(fit, expected, order=None):
    posterior = expected["posterior"]
    table = fit.tidy()
    draws = fit.coefficient_draws()[:, : (table.part != "variance").sum() + 1]
    draws = draws if order is None else draws[:, order]
    compute_covariances = fit.state.model.compute_covariances(
        fit.state.parameter_draws.reshape(-1, fit.state.model.size)
    )
    draws = np.hstack([draws, compute_covariances[:, *np.triu_indices(fit.state.model.effect_count)]])
    peer = pd.DataFrame(
        {(part, name): row for part, group in posterior.items() for name, row in group.items()}
    ).T
    peer = peer.assign(our_mean=draws.mean(axis=0), our_sd=draws.std(axis=0)).query(
        "ess_bulk >= 50 and rhat < 1.06"
    )
    assert len(peer) >= 9
    assert ((peer.our_mean - peer["mean"]).abs() < 0.25 * peer.sd + 2 * peer.mcse_mean).all(), peer
    assert ((peer.our_sd - peer.sd).abs() < 0.15 * peer.sd + 2 * peer.mcse_sd).all(), peer


def assert_matches_predictions(fit, expected, landmark, shift=0, within=0.1):
    new = pd.DataFrame(expected["predictions"]["newdata"])
    people = new.groupby("id", as_index=False).last().assign(entry_age=lambda d: d.get("start", 0) + shift)
    for name, key, later in (("marker", "marker", 0), ("risk", "cumulative_incidence", shift)):
        peer = pd.DataFrame(expected["predictions_direct"][key]).assign(
            time=lambda d, later=later: d.time + later
        )
        # The tolerance has no term for our Monte Carlo error, which is large for the SD of a small risk.
        actual = fit.predict(new, people, landmark=landmark, times=peer.time.unique(), se=True, draws=20_000)
        both = peer.merge(actual).query("sd > 0")
        tolerance = within * both.sd + 2 * both.mcse_mean
        assert len(both) >= 10
        assert ((both[name] - both["mean"]).abs() <= tolerance).all(), both
        assert ((both[f"{name}_se"] - both.sd).abs() <= 0.05 * both.sd + tolerance + 1e-3).all(), both


@pytest.mark.parametrize(
    ("name", "terms", "trend"),
    [
        ("expected", " + value()", "year"),
        ("expected_value_slope", " + value() + slope()", SPLINE),
        ("expected_area", " + area()", "year"),
    ],
)
def test_posterior_and_predictions_match_jmbayes2(load, name, terms, trend):
    visits, subjects, expected = load("pbc2", name)
    fit = fit_pbc(visits, subjects, terms, trend, ess=6000)
    assert_matches_posterior(fit, expected)
    if "predictions_direct" in expected:
        assert_matches_predictions(fit, expected, 5)


def test_competing_risks_match_jmbayes2(load):
    visits, subjects, expected = load("pbc2", "expected_competing")
    fit = fit_pbc(visits, subjects, " + value()", outcome="status", ess=1000)
    assert fit.causes == ("dead", "transplanted")
    assert_matches_posterior(fit, expected, order=[0, 1, 4, 2, 5, 3, 7, 6, 8])


def test_ageing_cohort_matches_jmbayes2(load):
    visits, subjects, expected = load("ageing1000", "expected")
    fit = ek.joint_model(visits=visits, subjects=subjects, truncation="conditional", **AGEING)
    assert_matches_posterior(fit, expected)
    # These came from chains that had not converged in the slope, so they get the posterior's own allowance.
    assert_matches_predictions(fit, expected, None, shift=5, within=0.25)
