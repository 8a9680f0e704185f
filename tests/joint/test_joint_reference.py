"""The kernel against direct integration, on models whose hazards are written out by hand here."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import BSpline

from benchmarks.joint_data import trial
from epiknot import JointPriors
from epiknot.formulas.natural_spline import evaluate_natural_basis
from epiknot.joint.data.cohort import read_cohort
from epiknot.joint.data.specification import parse_spec
from epiknot.joint.inference.estimation import InferenceResult, compute_parameters, reparameterise
from epiknot.joint.inference.initial_values import WhiteningTransform, initialise_posterior
from epiknot.joint.model.quadrature import QuadratureOrders
from epiknot.joint.model.structure import build_structure
from epiknot.reference import joint as reference

KNOTS = np.array([0.0, 2, 4, 6, 9])
SPLINE = "ns(t, knots=[2, 4, 6], boundary=[0, 9])"


def apply_lag(t, lag):
    return np.maximum(t - lag, 0)


def build_linear_design(t):
    return np.column_stack([np.ones(len(t)), t])


# Each case: fixed and random formulas, their columns, the hazard's terms, its features, and options.
CASES = {
    "lone intercept": (
        "t",
        "1",
        lambda t, dose: (build_linear_design(t), build_linear_design(t)[:, :1]),
        "value()",
        lambda p, t, m, b: [m(t)],
        {},
    ),
    "lags, conditional": (
        "t + I(t**2)",
        "t",
        lambda t, dose: (np.column_stack([build_linear_design(t), t**2]), build_linear_design(t)),
        "value(lag=1.5) + slope(lag=0.5)",
        lambda p, t, m, b: [m(apply_lag(t, 1.5)), reference.slope(m, apply_lag(t, 0.5))],
        {"marginal": False, "baseline": "piecewise"},
    ),
    "step covariate": (
        "t + dose + dose:t",
        "t",
        lambda t, dose: (np.column_stack([build_linear_design(t), dose, dose * t]), build_linear_design(t)),
        "value(lag=0.5) + area(window=2) + value(lag=0.5):x",
        lambda p, t, m, b: [
            m(apply_lag(t, 0.5)),
            reference.area(m, apply_lag(t, 2), t, p.breaks),
            m(apply_lag(t, 0.5)) * p.covariates.x,
        ],
        {},
    ),
    "three effects, weibull": (
        "log(t + 1) + np.arctan(t)",
        "t + I(t**2)",
        lambda t, dose: (
            np.column_stack([np.ones(len(t)), np.log(t + 1), np.arctan(t)]),
            np.column_stack([build_linear_design(t), t**2]),
        ),
        "slope() + area()",
        lambda p, t, m, b: [reference.slope(m, t), reference.area(m, 0 * t, t, [])],
        {"baseline": "weibull"},
    ),
    "five effects": (
        SPLINE,
        SPLINE,
        lambda t, dose: (np.column_stack([np.ones(len(t)), evaluate_natural_basis(t, KNOTS)]),) * 2,
        "value()",
        lambda p, t, m, b: [m(t)],
        {"marginal": False, "people": 16},
    ),
    "competing, strata, random effects": (
        "t",
        "t",
        lambda t, dose: (build_linear_design(t), build_linear_design(t)),
        "random() + strata(x)",
        lambda p, t, m, b: [b[:, :1], b[:, 1:]],
        {"competing": True},
    ),
}


def build_case(name):
    fixed, random, columns, terms, features, options = CASES[name]
    visits, subjects = trial(options.get("people", 27), 3, late=2, competing=True)
    subjects["status"] = subjects.event + 2 * (1 - subjects.event) * (subjects.id % 3 == 0) * (
        "competing" in options
    )
    visits["dose"] = np.random.default_rng(0).integers(3, size=len(visits))
    if "dose" not in fixed:
        visits = visits[visits.id != 4]
    spec = parse_spec(
        f"y ~ {fixed}", f"Surv(entry, exit, status) ~ z + {terms}", f"~ {random}", "id", "t", None
    )
    cohort = read_cohort(spec, visits, subjects, None)
    model = build_structure(
        spec, cohort, options.get("baseline", "spline"), None, options.get("marginal", True), None
    )
    posterior, whitening = initialise_posterior(model, cohort, JointPriors(), bayes=True)
    position = whitening.unwhiten(0.3 * np.random.default_rng(1).normal(size=model.size))
    people = [build_person(row, visits[visits.id == row.id], columns, model) for row in subjects.itertuples()]
    return posterior, position, people, features


def build_person(row, visits, columns, model):
    times, doses = visits.t.to_numpy(), visits.dose.to_numpy()

    def design(t):
        return columns(t, doses[np.maximum(np.searchsorted(times, t) - 1, 0)] if len(times) else 0)

    steps = (
        [time + lag for time in (0, *times) for lag in (0, 0.5, 1.5, 2, 2.5)]
        if "dose" in model.fixed.names
        else []
    )
    breaks = [*model.causes[0].baseline.edges, *KNOTS, 0.5, 1.5, *steps]
    if model.causes[0].baseline.kind == "weibull":
        breaks += list(0.2 ** np.arange(1, 9))
    return reference.Person(
        visits.y.to_numpy(), *columns(times, doses), design, row.entry, row.exit, row.status, row, breaks
    )


def build_reference_parameters(model, values, features):
    def log_hazard(cause):
        edges, kind = cause.baseline.edges, cause.baseline.kind
        slopes = values[cause.get_coefficient_indices()]

        def at(p, t, m, b):
            coefficients = values[cause.get_baseline_indices(p.covariates.x if cause.formula.strata else 0)]
            if kind == "spline":
                base = BSpline(
                    edges[0] + (edges[1] - edges[0]) * np.arange(-3, len(edges) + 3), coefficients, 3
                )(t)
            else:
                base = (
                    coefficients[0] + coefficients[1] * np.log(t)
                    if kind == "weibull"
                    else coefficients[np.searchsorted(edges[1:-1], t)]
                )
            return base + sum(
                s * each for s, each in zip(slopes, [p.covariates.z, *features(p, t, m, b)], strict=True)
            )

        return at

    beta = values[: len(model.fixed.names)]
    sigma = np.exp(values[model.sigma_index])
    return reference.Parameters(
        beta, sigma, model.compute_covariances(values), [log_hazard(cause) for cause in model.causes]
    )


@pytest.mark.parametrize("name", CASES)
def test_likelihood_and_gradient_equal_direct_integration(name):
    posterior, position, people, features = build_case(name)
    model = posterior.model
    values = compute_parameters(posterior.build_density(QuadratureOrders()), position)
    size = {1: 40, 2: 24, 3: 12, 5: 5}[model.effect_count]

    def integrate_directly(at):
        parameters = build_reference_parameters(model, at, features)
        origin = model.origin if model.marginal else None
        return sum(reference.log_likelihood(each, parameters, origin, size) for each in people)

    value, gradient = posterior.build_likelihood(QuadratureOrders(4, 3, 2)).evaluate(values)
    # Five nodes a dimension are all that the direct sum can afford with five effects.
    tolerance = 2e-3 if model.effect_count == 5 else 2e-5
    assert value == pytest.approx(integrate_directly(values), abs=tolerance)
    direction = np.random.default_rng(2).normal(size=model.size) / np.maximum(np.abs(gradient), 1)
    change = (
        integrate_directly(values + 1e-5 * direction) - integrate_directly(values - 1e-5 * direction)
    ) / 2e-5
    assert gradient @ direction == pytest.approx(change, abs=10 * tolerance)
    assert posterior.build_likelihood(QuadratureOrders()).evaluate(values)[0] == pytest.approx(
        value, abs=0.05
    )


@pytest.mark.parametrize("name", CASES)
def test_every_partial_derivative_of_the_posterior(name):
    posterior, position, _, _ = build_case(name)
    posterior = reparameterise(
        posterior,
        InferenceResult(
            WhiteningTransform(0.9 * position, 0.1 * np.eye(len(position))), QuadratureOrders(), 0
        ),
    )
    density = posterior.build_density(QuadratureOrders(0, 4, 2))
    steps = 1e-5 * np.eye(len(position))
    changes = [
        (density.evaluate(position + step)[0] - density.evaluate(position - step)[0]) / 2e-5 for step in steps
    ]
    np.testing.assert_allclose(density.evaluate(position)[1], changes, atol=2e-4, rtol=1e-5)


def test_variance_prior_is_gamma_and_lkj():
    posterior, position, _, _ = build_case("three effects, weibull")
    posterior, model, orders = replace(posterior, linear=()), posterior.model, QuadratureOrders()
    density = posterior.build_density(orders)
    shape, sigma_mean, sd_mean, eta = posterior.variances

    def unpack_variances(at):
        values = compute_parameters(density, at)
        covariance = model.unpack_factors(values) @ model.unpack_factors(values).T
        sds = np.sqrt(np.diag(covariance))
        return np.exp(values[model.sigma_index]), sds, covariance / np.outer(sds, sds)

    def flatten_variances(at):
        sigma, sds, correlation = unpack_variances(at)
        return np.r_[sigma, sds, correlation[np.tril_indices(3, -1)]]

    def compute_prior_difference(at):
        sigma, sds, correlation = unpack_variances(at)
        jacobian = [
            (flatten_variances(at + step) - flatten_variances(at - step)) / 2e-6
            for step in 1e-6 * np.eye(model.size)[-7:]
        ]
        stated = (shape - 1) * np.log([sigma, *sds]).sum() - shape * (
            sigma / sigma_mean + sds.sum() / sd_mean
        )
        stated += (eta - 1) * np.linalg.slogdet(correlation)[1] + np.linalg.slogdet(jacobian)[1]
        return (
            density.evaluate(at)[0]
            - posterior.build_likelihood(orders).evaluate(compute_parameters(density, at))[0]
            - stated
        )

    assert compute_prior_difference(position) == pytest.approx(
        compute_prior_difference(position + np.r_[np.zeros(model.size - 7), 0.1 * np.arange(-3, 4)]), abs=1e-6
    )


@pytest.mark.parametrize("truncation", ["marginal", "conditional"])
def test_prediction_equals_direct_integration(fit_ml, monkeypatch, truncation):
    visits, subjects = trial(300, 5, late=2, competing=True)
    subjects["status"] = subjects.event + 2 * subjects.other
    fit = fit_ml(
        visits, subjects, "y ~ t", "Surv(entry, exit, status) ~ z + value(lag=1.5)", truncation=truncation
    )
    monkeypatch.setattr(
        "epiknot.joint.prediction.draw_parameters",
        lambda state, count, seed: np.tile(fit.state.parameters, (count, 1)),
    )
    few = subjects.iloc[:4]
    model = fit.state.model
    observed = visits[visits.id.isin(few.id) & (visits.id != 2)].assign(dose=0)
    actual = fit.predict(observed, few, landmark=3, times=[4, 8], draws=40_000, se=True).set_index(
        ["id", "time", "cause"]
    )
    parameters = build_reference_parameters(
        model, fit.state.parameters, lambda p, t, m, b: [m(apply_lag(t, 1.5))]
    )
    for row in few.itertuples():
        person_rows = build_person(
            row,
            observed[(observed.id == row.id) & (observed.t <= 3)],
            lambda t, dose: (build_linear_design(t), build_linear_design(t)),
            model,
        )
        for time in (4, 8):
            origin = model.origin if model.marginal else None
            marker, risks = reference.predict(
                replace(person_rows, exit=3, cause=0), parameters, origin, time, 20
            )
            rows = actual.loc[row.id].loc[time]
            assert (np.abs(rows.marker - marker) < 4 * rows.marker_se / 200).all()
            assert (np.abs(rows.risk - risks) < 4 * rows.risk_se / 200 + 1e-4).all()
