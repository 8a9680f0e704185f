"""Fit a joint model, and warn of numerical and data problems in the result."""

from dataclasses import replace

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import (
    ApproximationWarning,
    ConvergenceWarning,
    DataError,
    DataWarning,
    SizeError,
    StatisticalWarning,
    warn,
)
from epiknot.joint.data.cohort import Cohort, read_cohort
from epiknot.joint.inference.estimation import (
    ML_TOLERANCE,
    POSTERIOR_TOLERANCE,
    find_mode,
    reparameterise,
    sample_posterior,
)
from epiknot.joint.inference.initial_values import initialise_posterior
from epiknot.joint.model.quadrature import QuadratureOrders
from epiknot.joint.model.structure import build_structure
from epiknot.joint.state import FitRequest, JointState, build_state, describe_nonconvergence
from epiknot.summary import describe_omitted_rows

MAX_STORED_VALUES = 2 * 10**8
# An outlier exceeds this multiple of the 90th percentile of the absolute residuals: 10 SDs for normal errors.
_OUTLIER_MULTIPLE = 6


def fit_request(request: FitRequest) -> JointState:
    """Read the request's cohort and fit it. A ``DataError`` from the fit also lists the omitted rows."""
    cohort = read_request(request)
    try:
        return fit_cohort(request, cohort)
    except DataError as error:
        if not cohort.omitted:
            raise
        raise type(error)(
            f"{error} The cause may be this. {' '.join(describe_omitted_rows(cohort.omitted))}"
        ) from error


def read_request(request: FitRequest, grouping: tuple[str, ...] = ()) -> Cohort:
    """Return the request's cohort, sorted so that people with equal ``grouping`` columns are adjacent."""
    return read_cohort(
        request.spec, request.visits, request.subjects, request.hold, request.check_times, grouping
    )


def fit_cohort(request: FitRequest, cohort: Cohort) -> JointState:
    """Build the model structure, find the mode and, for ``method="bayes"``, sample the posterior."""
    model = build_structure(
        request.spec, cohort, request.baseline, request.knots, request.marginal, request.origin
    )
    if request.bayes:
        stopping_rule = request.stopping_rule
        max_stored_draws = MAX_STORED_VALUES // (request.stopping_rule.chains * model.size)
        if stopping_rule.get_initial_draw_count() > max_stored_draws:
            raise SizeError(
                f"ess={stopping_rule.ess:,} is past the limit of {MAX_STORED_VALUES:,} stored values. Lower it."
            )
        request = replace(
            request,
            stopping_rule=replace(stopping_rule, max_draws=min(stopping_rule.max_draws, max_stored_draws)),
        )
    posterior, whitening = initialise_posterior(model, cohort, request.priors, request.bayes)
    estimate = find_mode(
        posterior, whitening, QuadratureOrders() if request.bayes else QuadratureOrders(time=1), warm=False
    )
    if request.bayes:
        posterior = reparameterise(posterior, estimate)
        estimate = sample_posterior(posterior, estimate, request.stopping_rule, request.seed)
    fit = build_state(request, posterior, estimate)
    posterior.release()
    return fit


def warn_of_outliers(fit: JointState) -> None:
    """Warn of marker outliers, measured against a quantile of the residuals because they inflate sigma."""
    measurements = fit.posterior.measurements
    errors = measurements.values - measurements.fixed @ fit.parameters[: measurements.fixed.shape[1]]
    distances = np.abs(errors - np.median(errors))
    if len(outlier_indices := np.flatnonzero(distances > _OUTLIER_MULTIPLE * np.quantile(distances, 0.9))):
        values = pd.Series(
            measurements.values, fit.posterior.cohort.visits.covariates.index[measurements.indices]
        )
        problem = (
            "is far out for a normal marker: an influential outlier. If it codes a missing value, make it NaN"
        )
        warn(frames.describe_rows(outlier_indices, values, fit.model.spec.response, problem), DataWarning)


def warn_of_diagnostics(fit: JointState, subject: str) -> None:
    """Warn of unconverged chains, of quadrature error, and of a singular random effects covariance."""
    if not fit.converged:
        warn(f"{subject} {describe_nonconvergence(fit)}", ConvergenceWarning)
    warn_of_quadrature(fit, subject)
    if (
        fit.method == "ml"
        and np.linalg.svd(fit.model.unpack_factors(fit.parameters))[1][-1] < 1e-3 * fit.sigma
    ):
        warn(
            f"{subject} has a random effect with no variance of its own "
            f"(a singular covariance: an SD of 0 or a correlation of 1), so the "
            "intervals of the variances are approximate. Drop a term from random=, or use method='bayes'.",
            StatisticalWarning,
        )


def warn_of_quadrature(fit: JointState, subject: str) -> None:
    """Warn if the quadrature error exceeds the tolerance at the highest orders."""
    if not fit.quadrature_error <= (POSTERIOR_TOLERANCE if fit.method == "bayes" else 5 * ML_TOLERANCE):
        warn(
            f"{subject} may be off by {fit.quadrature_error:.2g} standard errors, even with the finest quadrature. "
            "Simplify the association or the random effects.",
            ApproximationWarning,
        )
