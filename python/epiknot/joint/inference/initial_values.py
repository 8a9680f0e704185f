"""Starting values and scales, from least squares and then the mixed model alone."""

from dataclasses import dataclass, replace

import numpy as np

from epiknot._core.joint import Density, Hazards
from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.cohort import Cohort
from epiknot.joint.model.hazard_design import HazardDesignBuilder
from epiknot.joint.model.kernel_arguments import VariancePrior
from epiknot.joint.model.posterior import JointPosterior, Measurements
from epiknot.joint.model.priors import JointPriors, build_coefficient_prior, build_penalties
from epiknot.joint.model.quadrature import QuadratureOrders
from epiknot.joint.model.structure import ModelStructure, compute_gram_factor, validate_magnitudes

_INITIAL_TOLERANCE = 0.05
# The kernel's limit on the cumulative hazard before entry is 100.
_MAX_HAZARD_BEFORE_ENTRY = 90


@dataclass(frozen=True)
class WhiteningTransform:
    """Coordinates x in which a density is approximately standard normal: ``position = centre + factor @ x``."""

    centre: FloatArray
    factor: FloatArray

    def unwhiten(self, x: FloatArray) -> FloatArray:
        """Return the positions of the whitened points along the last axis of ``x``."""
        return self.centre + x @ self.factor.T

    def whiten(self, positions: FloatArray) -> FloatArray:
        """Return the whitened coordinates of the rows of ``positions``."""
        return np.ascontiguousarray(np.linalg.solve(self.factor, (positions - self.centre).T).T)

    def find_mode(self, density: Density, tolerance: float, *, warm: bool) -> tuple[WhiteningTransform, bool]:
        """Return the transform at the mode of ``density``, and whether it converged to ``tolerance`` SDs."""
        mode = density.find_mode(self.centre, self.factor, warm_start=warm, tolerance=tolerance)
        return WhiteningTransform(mode.centre, mode.factor), mode.converged


def initialise_posterior(
    model: ModelStructure,
    cohort: Cohort,
    priors: JointPriors,
    bayes: bool,
    measurements: Measurements | None = None,
) -> tuple[JointPosterior, WhiteningTransform]:
    """Return the posterior with its priors, and a whitening transform from separate marker and hazard fits."""
    measurements = Measurements.from_cohort(model, cohort) if measurements is None else measurements
    count, columns = measurements.fixed.shape
    validate_magnitudes(measurements.values[:, None], [model.spec.response])
    gram_factor = compute_gram_factor(measurements.fixed, model.fixed.names, "marker's term")
    reference_coefficients, level = (
        _solve_least_squares(measurements.fixed, gram_factor, y)
        for y in (measurements.values, np.ones(count))
    )
    marker_sd = float(measurements.values.std())
    residual_sd = float((measurements.values - measurements.fixed @ reference_coefficients).std())
    if not min(marker_sd, residual_sd) > 1e-12 * np.abs(measurements.values).max():
        raise DataError(
            f"{model.spec.response} is constant, or follows exactly from its terms, over its {count:,} values. "
            "A mixed model needs variation: check the column."
        )
    if np.bincount(measurements.person).max() < 2:
        raise DataError(
            f"Nobody has two values of {model.spec.response}, "
            f"so residual variance cannot be separated from that between "
            f"people. Check that {model.spec.id!r} names people and not visits."
        )
    variances = VariancePrior(
        priors.sd_shape, priors.sd_mean * marker_sd, priors.sd_mean * marker_sd, priors.correlation
    )
    # The mixed model keeps its prior in either method, so that no variance starts at zero.
    posterior = JointPosterior(
        model,
        cohort,
        measurements,
        reference_coefficients,
        gram_factor,
        (),
        variances if bayes else VariancePrior(2.0, marker_sd, marker_sd, 2.0),
    )
    mixed = posterior.build_density(QuadratureOrders(), Hazards(len(cohort.people), model.effect_count, []))
    whitening, _ = _build_marker_whitening(posterior, residual_sd).find_mode(
        mixed, _INITIAL_TOLERANCE, warm=False
    )
    parameters = mixed.compute_parameters(whitening.centre[None])[0]
    centre = whitening.centre.copy()
    factor = whitening.factor
    if not bayes:
        steps = mixed.compute_parameters(whitening.unwhiten(1e-4 * np.eye(factor.shape[1])))
        centre = parameters.copy()
        factor = (steps - parameters).T / 1e-4
    blocks = [
        (
            np.arange(columns),
            gram_factor / (np.sqrt(count) * marker_sd * priors.marker),
            level * measurements.values.mean(),
        )
    ]
    builder = HazardDesignBuilder(model, cohort)
    factors = [factor]
    for cause_index, cause in enumerate(model.causes):
        means, hazard_root = _summarise_hazard_columns(builder, cause_index, parameters)
        factors.append(_initialise_hazard(builder, cause_index, means, hazard_root, centre))
        blocks.append(
            (cause.get_coefficient_indices(), hazard_root / priors.hazard, np.zeros(len(hazard_root)))
        )
    linear = (
        *build_penalties(model, priors),
        *([build_coefficient_prior(model, priors, blocks)] if bayes else []),
    )
    return replace(posterior, linear=linear, variances=variances if bayes else None), WhiteningTransform(
        centre, np.hstack(factors)
    )


def _solve_least_squares(columns: FloatArray, gram_factor: FloatArray, values: FloatArray) -> FloatArray:
    return np.linalg.solve(gram_factor, np.linalg.solve(gram_factor.T, columns.T @ values)).astype(np.float64)


def _build_marker_whitening(posterior: JointPosterior, residual_sd: float) -> WhiteningTransform:
    """Return a transform that spans only the marker's parameters."""
    model = posterior.model
    columns = len(posterior.reference_coefficients)
    centre = np.zeros(model.size)
    factor = np.eye(model.size) / np.sqrt(len(posterior.cohort.people))
    centre[:columns] = posterior.reference_coefficients
    factor[:columns, :columns] = residual_sd * np.linalg.inv(posterior.gram_factor)
    log_sds = np.diag(np.log(residual_sd * np.append(0.7, np.full(model.effect_count - 1, 0.3))))
    centre[model.sigma_index :] = [np.log(0.6 * residual_sd), *log_sds[np.tril_indices(model.effect_count)]]
    return WhiteningTransform(
        centre, np.ascontiguousarray(factor[:, np.r_[:columns, model.sigma_index : model.size]])
    )


def _summarise_hazard_columns(
    builder: HazardDesignBuilder, cause_index: int, parameters: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Each stratum's means of a hazard's columns at exit, and a root of their covariance within strata.

    The marker's features include the variance of the random effects as well as that of the fixed part.
    """
    model = builder.model
    people = builder.cohort.people
    cause = builder.model.causes[cause_index]
    columns = builder.build_coefficient_columns(cause_index, np.arange(len(people)), parameters)
    columns[1:] = np.tensordot(model.unpack_factors(parameters).T, columns[1:], axes=1)
    strata: IndexArray = builder.strata[cause_index]
    indicators = np.zeros((len(columns), len(people), len(cause.strata)))
    indicators[0, np.arange(len(people)), strata] = 1
    stacked = np.concatenate([indicators, columns], axis=2).reshape(len(columns) * len(people), -1)
    names = [
        *cause.strata,
        *(model.format_term(cause, coefficient.name) for coefficient in cause.coefficients),
    ]
    gram_factor = compute_gram_factor(stacked, names, "hazard's term")
    count = len(cause.strata)
    return gram_factor[:count, count:] / np.diag(gram_factor)[:count, None], gram_factor[
        count:, count:
    ] / np.sqrt(len(people))


def _initialise_hazard(
    builder: HazardDesignBuilder,
    cause_index: int,
    means: FloatArray,
    gram_factor: FloatArray,
    centre: FloatArray,
) -> FloatArray:
    """Return one cause's columns of the whitening factor, and set its baselines in ``centre`` to the crude rates."""
    people = builder.cohort.people
    cause = builder.model.causes[cause_index]
    had_event = people.cause == cause_index + 1
    factor = np.zeros((len(centre), len(centre)))
    indices = cause.get_coefficient_indices()
    inverse = np.linalg.inv(gram_factor) / np.sqrt(had_event.sum())
    factor[np.ix_(indices, indices)] = inverse
    for stratum, mean in enumerate(means):
        baseline_indices = cause.get_baseline_indices(stratum)
        in_stratum = builder.strata[cause_index] == stratum
        events = (had_event & in_stratum).sum()
        constant = cause.baseline.get_constant_coefficients()
        centre[baseline_indices] = constant * np.log(events / (people.exit - people.entry)[in_stratum].sum())
        before = np.exp(centre[baseline_indices[0]]) * (people.entry[in_stratum].max() - builder.model.origin)
        if builder.model.marginal and cause.formula.associations and before > _MAX_HAZARD_BEFORE_ENTRY:
            raise DataError(
                f"At these rates of {cause.name!r}, nobody would stay event-free from {builder.model.origin:g} until "
                f"an entry at {people.entry[in_stratum].max():g}. If the risk begins only at entry, use "
                "truncation='conditional'; otherwise give a later origin=."
            )
        factor[np.ix_(baseline_indices, indices)] = -np.outer(constant, mean @ inverse)
        block = np.eye(len(baseline_indices)) * np.sqrt(len(baseline_indices) / (events + 10))
        if cause.baseline.kind == "weibull":
            logs = cause.baseline.evaluate_basis(people.exit[had_event & in_stratum])[1]
            block[:, 1] = block[1, 1] * np.array([-logs.mean(), 1]) / (logs.std() or 1)
        factor[np.ix_(baseline_indices, baseline_indices)] = block
    return factor[:, cause.first : cause.first + len(means) * len(cause.baseline.get_names()) + len(indices)]
