"""The subsample that guides the sampler in a large cohort."""

from dataclasses import replace

import numpy as np
import pytest

import epiknot as ek
from benchmarks.joint_data import EVENT, MARKER, NAMES, trial
from epiknot.api.joint_fit import JointFit
from epiknot.joint.inference import estimation, surrogate
from epiknot.joint.state import build_state


@pytest.fixture
def force_surrogate(monkeypatch):
    monkeypatch.setattr(surrogate, "MAX_PEOPLE_WITHOUT_SURROGATE", 0)


def assert_same_posterior(actual, peer):
    error = peer.se * np.sqrt(1 / actual.ess + 1 / peer.ess)
    assert (np.abs(actual.estimate - peer.estimate) < 4 * error).all()
    assert (np.abs(actual.se - peer.se) < 4 * error).all()


def test_the_surrogate_matches_the_gradient_and_hessian(bayes):
    posterior, orders, mode = bayes.state.posterior, bayes.state.estimate.orders, bayes.state.estimate.mode
    subsample = surrogate.build_surrogate(posterior, orders, mode, 5.0 * (np.arange(25) % 5 == 0))
    full_density = posterior.build_density(orders)
    part = posterior.build_density(orders, subsample=subsample)
    differences = [
        np.linalg.norm((full_density.evaluate(point)[1] - part.evaluate(point)[1]) @ mode.factor)
        for point in mode.unwhiten(np.outer([0, 0.05, 0.1], np.ones(len(mode.centre))))
    ]
    assert differences[0] < 1e-8
    assert differences[2] / differences[1] == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize(
    ("weights", "is_subsample_used"),
    [(1.25 * (np.arange(25) % 5 > 0), True), (4000.0 * (np.arange(25) == 3), False)],
)
def test_a_poor_subsample_leaves_the_posterior_exact(bayes, monkeypatch, weights, is_subsample_used):
    monkeypatch.setattr(estimation, "choose_weights", lambda *_: weights)
    estimate = estimation.sample_posterior(
        bayes.state.posterior,
        replace(bayes.state.estimate, chains=None),
        bayes.state.request.stopping_rule,
        1,
    )
    fit = JointFit(build_state(bayes.state.request, bayes.state.posterior, estimate))
    assert fit.converged
    assert (estimate.subsample is not None) == is_subsample_used
    assert_same_posterior(fit.tidy(), bayes.tidy())
    exact_density = bayes.state.posterior.build_density(estimate.orders).evaluate(
        estimate.chains.positions[1, 7]
    )[0]
    assert fit.draws()["sample_stats"]["lp"][1, 7] == pytest.approx(exact_density, abs=1e-6)


def test_a_rare_group_stays_in_the_subsample(force_surrogate):
    visits, subjects = trial(3000, 3)
    subjects["rare"] = 1 * (subjects.id < 12)
    fit = ek.joint_model(MARKER, f"{EVENT} + rare", visits, subjects, **NAMES)
    weights, people = fit.state.estimate.subsample.weights, fit.state.posterior.cohort.people
    assert fit.converged
    assert np.mean(weights > 0) < 0.3
    assert np.mean(weights[np.flatnonzero(people.table.rare) // 8] > 0) > 0.7


def test_refits_use_the_subsample(force_surrogate):
    visits, subjects = trial(2000, 3, dropout=True)
    study = ek.pattern_mixture(ek.joint_model(MARKER, EVENT, visits, subjects, **NAMES), {"a": -1}, m=2)
    assert study.converged
    refit = study.pooled["a"].fits[0]
    assert refit.state.estimate.subsample is not None
    ml = ek.joint_model(MARKER, EVENT, study.imputed["a"][0], subjects, method="ml", **NAMES).tidy()
    assert ((refit.tidy().estimate - ml.estimate) / ml.se).abs().max() < 0.3
