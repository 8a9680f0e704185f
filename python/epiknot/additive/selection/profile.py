"""The profile likelihood of a constant theta, for when the normal approximation is inaccurate.

Given theta, the other coefficients are well determined. So fits on a grid of theta propagate a flat, skewed
or multimodal profile into every interval and into the imputations.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from epiknot._core.selection import fit_constrained
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.sandwich import SandwichEstimates, add_sandwich, get_model_based
from epiknot.additive.selection.problem import SelectionData
from epiknot.additive.selection.state import SelectionState
from epiknot.additive.terms.design import is_constant
from epiknot.distributions.copulas import build_tau_table
from epiknot.errors import ConvergenceError, ConvergenceWarning, warn
from epiknot.frames import FloatArray

# The root deviance is the distance from the maximum in standard errors, if the profile is quadratic.
_MAX_ROOT_DEVIANCE = 3.6
_ROOT_DEVIANCE_STEP = 0.5
_QUADRATIC_TOLERANCE = 0.12
_MAX_TAU_STEP = 0.06
_MAX_STEP_COUNT = 80
_FIT_TOLERANCE = 2e-3
_PROBE_TOLERANCE = 0.05
_MIN_SHIFT_IN_SE = 0.2
_CONTOUR_ANGLES = np.radians(np.arange(15, 91, 15))
_SUBDIVISION_COUNT = 16


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """Fits with theta fixed, in order of tau, and the root deviance of each.

    A quadratic profile whose maximum is not at the estimate is represented by one fit with theta free.
    """

    taus: FloatArray
    root_deviances: FloatArray
    fits: tuple[PenalisedEstimates, ...]

    @property
    def probabilities(self) -> FloatArray:
        """Each fit's posterior probability, under a uniform prior on tau."""
        if len(self.fits) == 1:
            return np.ones(1)
        edges = np.concatenate([self.taus[:1], (self.taus[1:] + self.taus[:-1]) / 2, self.taus[-1:]])
        weights = np.exp(-(self.root_deviances**2) / 2) * np.diff(edges)
        return weights / weights.sum()

    def iterate_region(self, critical_value: float) -> Iterator[tuple[PenalisedEstimates, float]]:
        """Yield fits that span the region with root deviance up to ``critical_value``, with their root deviances."""
        roots = self.root_deviances
        padded = np.pad(roots, 1, constant_values=np.inf)
        is_endpoint = np.isinf(padded[:-2] + padded[2:])
        is_local_maximum = roots <= np.minimum(padded[:-2], padded[2:])
        for index in np.flatnonzero((is_endpoint | is_local_maximum) & (roots < critical_value)):
            yield self.fits[index], roots[index]
        for contour in critical_value * np.sin(_CONTOUR_ANGLES):
            for index in np.flatnonzero((roots[:-1] < contour) != (roots[1:] < contour)):
                fraction = (contour - roots[index]) / (roots[index + 1] - roots[index])
                yield _interpolate_fits(self.fits[index], self.fits[index + 1], fraction), contour

    def compute_test_statistics(self, estimates: FloatArray, errors: FloatArray) -> FloatArray:
        """Return the root likelihood-ratio statistic for H0: coefficient = 0, profiled over theta.

        ``estimates`` and ``errors`` have a row for each fit and a column for each coefficient.
        """
        if len(self.fits) == 1:
            return np.abs(estimates[0] / errors[0])
        indices = np.arange(len(self.fits))
        grid = np.linspace(0, indices[-1], _SUBDIVISION_COUNT * indices[-1] + 1)
        weights = np.maximum(1 - np.abs(grid[:, None] - indices), 0)
        values, se, roots = (
            np.einsum("fp,p...->f...", weights, array) for array in (estimates, errors, self.root_deviances)
        )
        # Theta has no standard error in these fits, and crosses zero between two grid points.
        distances = np.maximum(np.abs(values) - np.abs(np.gradient(values, axis=0)) / 2, 0)
        return np.hypot(roots[:, None], distances / se).min(axis=0)


def _interpolate_fits(
    first: PenalisedEstimates, second: PenalisedEstimates, fraction: float
) -> PenalisedEstimates:
    values = (1 - fraction) * first.precision.values + fraction * second.precision.values
    if isinstance(first, SandwichEstimates) and isinstance(second, SandwichEstimates):
        first = replace(first, meat=(1 - fraction) * first.meat + fraction * second.meat)
    return replace(
        first,
        coefficients=(1 - fraction) * first.coefficients + fraction * second.coefficients,
        precision=first.precision._replace(values=values),
    )


class _ProfileLikelihood:
    """The likelihood maximised with theta's coefficient, which is the last, fixed.

    With sampling weights, it is divided by theta's design effect (Rao and Scott's correction).
    """

    def __init__(self, state: SelectionState, data: SelectionData) -> None:
        self._model = data.get_model(state.candidate.parts)
        self._likelihood = data.build_likelihood(state.candidate)
        self._log_smoothing = state.estimates.log_smoothing.tolist()
        self.theta_index = len(state.estimates.coefficients) - 1
        self.has_penalties = bool(self._log_smoothing)
        self.design_effect = 1.0
        # At a boundary the scores vanish, so only the scale of the weights calibrates the deviance.
        if state.has_sampling_weights and not state.dependence.at_boundary:
            variance = get_model_based(state.estimates).get_variances(np.array([self.theta_index]))[0]
            self.design_effect = state.dependence.se**2 / float(variance)

    def fit_at(
        self, s: float, start: FloatArray, tolerance: float = _FIT_TOLERANCE
    ) -> PenalisedEstimates | None:
        """Return the fit with the copula predictor fixed at ``s``, or ``None`` if it does not converge."""
        start = np.append(start[:-1], s)
        try:
            result = fit_constrained(
                self._model, self._likelihood, start, self._log_smoothing, [self.theta_index], tolerance
            )
        except ConvergenceError:
            return None
        return PenalisedEstimates.from_kernel(result) if result["converged"] else None

    def get_objective(self, fit: PenalisedEstimates) -> float:
        # Integrating out the penalised terms stops many small areas from mimicking perfect dependence.
        return (fit.score if self.has_penalties else fit.penalised_loglik) / self.design_effect


def compute_profile(state: SelectionState, data: SelectionData | None = None) -> Profile | None:
    """Return the profile of a constant, estimated theta, or ``None`` if the normal approximation applies."""
    if not is_constant(state.formulas.get("theta", "~ 0")):
        return None
    data = data or state.restore_data()
    likelihood = _ProfileLikelihood(state, data)
    dependence = state.dependence
    if (centre := likelihood.fit_at(dependence.s, state.estimates.coefficients)) is None:
        _warn_of_incomplete_profile(state.tau)
        return None
    competing_taus = _find_competing_taus(state, likelihood.design_effect)
    step = state.nobs**-0.5
    if not dependence.at_boundary:
        # The change in every coefficient when theta's changes by one standard error.
        unit = np.eye(1, likelihood.theta_index + 1, likelihood.theta_index)[0]
        direction = (
            get_model_based(state.estimates).posterior.solve(unit) * likelihood.design_effect / dependence.se
        )
        probes = [
            likelihood.fit_at(
                dependence.s + z * dependence.se, centre.coefficients + z * direction, _PROBE_TOLERANCE
            )
            for z in (-2, 2)
        ]
        if len(competing_taus) == 0 and _is_profile_quadratic(likelihood, centre, probes):
            return _build_quadratic_profile(state, likelihood, probes, direction)
        next_tau = state.candidate.copula.tau(dependence.s + _ROOT_DEVIANCE_STEP * dependence.se)
        step = abs(float(next_tau) - state.tau)
    step = min(_MAX_TAU_STEP, step)
    below, above = (
        list(_walk_profile(state, likelihood, centre, sign * step, competing_taus)) for sign in (-1, 1)
    )
    if not below and not above:
        return None
    taus, fits = zip(*below[::-1], (state.tau, centre), *above, strict=True)
    objectives = np.array([likelihood.get_objective(fit) for fit in fits])
    # The variational fit for small groups is offset from the penalised mode.
    offset = state.estimates.coefficients - centre.coefficients
    fits = tuple(replace(fit, coefficients=fit.coefficients + offset) for fit in fits)
    if state.has_sampling_weights:
        bases = list(data.get_bases(state.predictors).values())
        compute_scores = partial(data.compute_row_scores, state.candidate)
        divergent_indices = np.setdiff1d(state.divergent_indices, [likelihood.theta_index])
        fits = tuple(
            add_sandwich(fit, state.predictors, bases, compute_scores, divergent_indices) for fit in fits
        )
    return Profile(np.array(taus), np.sqrt(2 * (objectives.max() - objectives)), fits)


def _find_competing_taus(state: SelectionState, design_effect: float) -> FloatArray:
    """Return tau at the other local maxima that are within the profile's range of deviance."""
    maxima = state.dependence.maxima
    max_aic = maxima["aic"].iloc[0] + design_effect * _MAX_ROOT_DEVIANCE**2
    return maxima["tau"][(maxima["aic"] < max_aic) & maxima["converged"]].to_numpy()[1:]


def _is_profile_quadratic(
    likelihood: _ProfileLikelihood, centre: PenalisedEstimates, probes: list[PenalisedEstimates | None]
) -> bool:
    """Return whether the root deviance is close to 2 at both ``probes``, two standard errors from ``centre``."""
    deviances = [
        2 * (centre.penalised_loglik - probe.penalised_loglik) / likelihood.design_effect if probe else 0.0
        for probe in probes
    ]
    return all(abs(math.sqrt(max(deviance, 0)) - 2) < _QUADRATIC_TOLERANCE for deviance in deviances)


def _build_quadratic_profile(
    state: SelectionState,
    likelihood: _ProfileLikelihood,
    probes: list[PenalisedEstimates | None],
    direction: FloatArray,
) -> Profile | None:
    """Return the fit shifted to the maximum of the marginal likelihood, or ``None`` if the shift is negligible."""
    below, above = (likelihood.get_objective(probe) for probe in probes if probe)
    shift = (above - below) / 4 if likelihood.has_penalties else 0.0
    if not abs(shift) > _MIN_SHIFT_IN_SE:
        return None
    shifted = replace(state.estimates, coefficients=state.estimates.coefficients + shift * direction)
    return Profile(np.array([state.tau]), np.zeros(1), (shifted,))


def _warn_of_incomplete_profile(tau: float) -> None:
    warn(
        f"The profile likelihood of theta is incomplete: fits with tau fixed did not converge from {tau:.3f} "
        "outwards, so intervals may be too short. See sensitivity().",
        ConvergenceWarning,
    )


def _walk_profile(
    state: SelectionState,
    likelihood: _ProfileLikelihood,
    fit: PenalisedEstimates,
    step: float,
    competing_taus: FloatArray,
) -> Iterator[tuple[float, PenalisedEstimates]]:
    """Yield tau and the fit along ``step``, until the root deviance is large and no competing maximum lies ahead.

    With ``start_tau``, stop where the profile rises towards another mode.
    """
    is_local = state.candidate.start_tau is not None
    taus, predictors = build_tau_table(state.candidate.copula)
    tau = last_converged_tau = state.tau
    max_objective = likelihood.get_objective(fit)
    root_deviance = 0.0
    for _ in range(_MAX_STEP_COUNT):
        next_tau = float(np.clip(tau + step, taus[0], taus[-1]))
        if (next_tau - tau) * step <= 0:
            if tau == last_converged_tau:
                return
            break
        tau = next_tau
        growth = 2.0
        if next_fit := likelihood.fit_at(float(np.interp(tau, taus, predictors)), fit.coefficients):
            fit = next_fit
            last_converged_tau = tau
            previous_root_deviance = root_deviance
            max_objective = max(max_objective, likelihood.get_objective(fit))
            root_deviance = math.sqrt(2 * (max_objective - likelihood.get_objective(fit)))
            if is_local and root_deviance < previous_root_deviance:
                return
            yield tau, fit
            if root_deviance <= _MAX_ROOT_DEVIANCE:
                growth = np.clip(
                    _ROOT_DEVIANCE_STEP / max(abs(root_deviance - previous_root_deviance), 1e-9), 0.5, 2
                )
            elif is_local or not ((competing_taus - tau) * step > 0).any():
                return
        step = float(np.clip(step * growth, -_MAX_TAU_STEP, _MAX_TAU_STEP))
    if root_deviance < _MAX_ROOT_DEVIANCE:
        _warn_of_incomplete_profile(last_converged_tau)
