"""Maximum likelihood and posterior sampling, each with a check on the quadrature."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from epiknot._core.joint import Density
from epiknot.errors import ConvergenceError
from epiknot.frames import FloatArray
from epiknot.joint.inference.adaptation import Chains, StoppingRule, run_chains, warm_up
from epiknot.joint.inference.initial_values import WhiteningTransform
from epiknot.joint.inference.surrogate import build_surrogate, choose_weights
from epiknot.joint.model.kernel_arguments import Shear, ShearTerm, Subsample
from epiknot.joint.model.posterior import JointPosterior, compute_parameters
from epiknot.joint.model.quadrature import QuadratureOrders

# The maximum quadrature error of an estimate, in standard errors. The Monte Carlo error is about 0.05.
ML_TOLERANCE, POSTERIOR_TOLERANCE = 0.01, 0.1
_ML_PRECISION, _POSTERIOR_PRECISION = 1e-4, 0.05
_CURVATURE_STEP = 0.02
_DRAWS_CHECKED = 16
_BURN_IN_DRAWS = 20
_MIN_SECOND_STAGE_ACCEPTANCE = 0.5
# A standard error this many times its initial approximation indicates a flat likelihood.
_MAX_SE_INFLATION = 1000


@dataclass(frozen=True)
class InferenceResult:
    """The mode and its curvature, the quadrature orders and error, and a Bayesian fit's chains and subsample."""

    mode: WhiteningTransform
    orders: QuadratureOrders
    quadrature_error: float
    chains: Chains | None = None
    subsample: Subsample | None = None
    is_mode_converged: bool = True


# A likelihood with no maximum overflows on the way to the error that says so.
@np.errstate(all="ignore")
def find_mode(
    posterior: JointPosterior, whitening: WhiteningTransform, orders: QuadratureOrders, *, warm: bool
) -> InferenceResult:
    """Find the mode, and raise the quadrature orders until the quadrature error is within tolerance."""
    bayes = posterior.variances is not None
    people = len(posterior.cohort.people)
    # Standard errors shrink as a cohort grows, so a large one is held only to the posterior's tolerance.
    tolerance = min(POSTERIOR_TOLERANCE / 2, np.inf if bayes else ML_TOLERANCE * max(1, people / 5000))
    if bayes and warm:  # the initial fit's draws have already checked the tails
        tolerance = POSTERIOR_TOLERANCE
    start = whitening
    failures = 0
    while True:
        precision = _POSTERIOR_PRECISION if bayes else _ML_PRECISION
        whitening, converged = whitening.find_mode(posterior.build_density(orders), precision, warm=warm)
        changes = _compute_refinement_changes(posterior, orders, whitening.centre[None])[:, 0]
        errors = np.linalg.norm(changes[:, 1:] @ whitening.factor, axis=1)
        if not bayes:  # the log-likelihood is reported too, and its error adds up over people
            errors = np.maximum(errors, np.abs(changes[:, 0]) / max(1, people / 1000))
        error = float(np.linalg.norm(errors))
        failures += not converged
        if (
            failures > 1
            or not error > tolerance
            or (finer := _refine_orders(posterior, orders, errors)) == orders
        ):
            break
        orders, warm = finer, converged
        whitening = whitening if converged else start
    if not bayes:
        _raise_if_unconverged(posterior, start, whitening, converged)
    return InferenceResult(whitening, orders, error, is_mode_converged=converged)


def _get_refinements(posterior: JointPosterior, orders: QuadratureOrders) -> dict[int, QuadratureOrders]:
    """Return, for each quadrature rule below its maximum order, the orders with that rule refined."""
    options = {rule: orders.refine(posterior.model.effect_count, rule) for rule in range(len(orders))}
    return {rule: finer for rule, finer in options.items() if finer != orders}


@np.errstate(invalid="ignore")
def _compute_refinement_changes(
    posterior: JointPosterior, orders: QuadratureOrders, positions: FloatArray
) -> FloatArray:
    """Return the change in the log density and its gradient from refining each rule, by rule and position."""
    used = posterior.evaluate(orders, positions)
    changes = np.zeros((len(orders), *used.shape))
    for rule, finer in _get_refinements(posterior, orders).items():
        changes[rule] = posterior.evaluate(finer, positions, once=finer.time != orders.time) - used
    return changes


def _refine_orders(
    posterior: JointPosterior, orders: QuadratureOrders, errors: FloatArray
) -> QuadratureOrders:
    """Refine the rules with the largest ``errors``. Each rule's maximum order is reserved for error estimation."""
    effects = posterior.model.effect_count
    rules = [rule for rule in range(len(orders)) if errors[rule] >= errors.max() / 2]
    return orders.refine(
        effects, *(r for r in rules if r in _get_refinements(posterior, orders.refine(effects, r)))
    )


def _raise_if_unconverged(
    posterior: JointPosterior, start: WhiteningTransform, mode: WhiteningTransform, converged: bool
) -> None:
    table = posterior.model.reported
    se_inflation = (np.linalg.norm(mode.factor, axis=1) / np.linalg.norm(start.factor, axis=1))[
        table["parameter_index"]
    ]
    if converged and se_inflation.max() < _MAX_SE_INFLATION:
        return
    # The baseline diverges with any diverging coefficient, so a coefficient is the likelier cause.
    worst = table.iloc[int(np.argmax(se_inflation * np.where(table["part"] == "baseline", 0.01, 1)))]
    model = posterior.model
    late_weibull = (
        model.causes[0].baseline.kind == "weibull" and posterior.cohort.people.entry.min() > model.end / 2
    )
    message = (
        f"The likelihood has no clear maximum: the optimiser did not converge, or the Hessian is nearly singular. "
        f"The standard error is most inflated for the {worst['part']} term {worst['term']}, though the cause may "
        "be another term. Check for a group with no events (separation), a random effect with zero variance, and "
        "outliers; simplify the model, or use method='bayes'."
    )
    if late_weibull:
        message += " A Weibull hazard counts from time 0, far from these times: shift them, or use a spline."
    raise ConvergenceError(message)


def reparameterise(posterior: JointPosterior, estimate: InferenceResult) -> JointPosterior:
    """Return the posterior under a quadratic shear that makes it closer to normal, with the same mode and Hessian.

    An association multiplies the marker's coefficients and variances, and the baseline and hazard coefficients
    compensate for the product. Their conditional mode is thus nonlinear; finite differences estimate its curvature.
    """
    table = posterior.model.reported
    mode = estimate.mode
    density = posterior.build_density(estimate.orders)
    association_indices, others, shifted_indices = (
        table["parameter_index"][table["part"].isin(parts)].to_list()
        for parts in (["association"], ["marker", "variance"], ["hazard", "baseline"])
    )
    order = association_indices + others + shifted_indices
    free = len(association_indices) + len(others)
    # Cholesky axes: a step in an earlier parameter shifts the later ones by their linear conditional mean.
    lower = np.transpose(np.linalg.qr(mode.factor[order].T, mode="r"))
    axes = lower[np.argsort(order)]
    conditional_covariance = lower[free:, free:] @ lower[free:, free:].T
    to_axes = np.zeros((free, len(order)))
    to_axes[:, order[:free]] = np.linalg.inv(lower[:free, :free])

    def compute_shift(*steps: int) -> FloatArray:
        position = mode.centre + _CURVATURE_STEP * axes[:, list(steps)].sum(axis=1)
        return np.asarray(
            conditional_covariance @ density.evaluate(position)[1][shifted_indices] / _CURVATURE_STEP**2
        )

    centre_shift = compute_shift()
    axis_shifts = np.array([compute_shift(axis) for axis in range(free if association_indices else 0)])
    terms = []
    for lead in range(len(association_indices)):
        curvature = (
            np.array([compute_shift(lead, axis) for axis in range(lead, free)])
            - axis_shifts[lead:]
            - axis_shifts[lead]
            + centre_shift
        )
        curvature[0] /= 2
        terms.append(ShearTerm(to_axes[lead], curvature.T @ to_axes[lead:]))
    return replace(posterior, shear=Shear(mode.centre, shifted_indices, terms))


def sample_posterior(
    posterior: JointPosterior, estimate: InferenceResult, stopping_rule: StoppingRule, seed: int
) -> InferenceResult:
    """Sample from the mode. Restart with higher quadrature orders if the error at the draws exceeds the tolerance."""
    orders = estimate.orders

    def check_quadrature(chains: Chains) -> tuple[float, QuadratureOrders]:
        errors = _compute_errors_at_draws(posterior, orders, chains)
        error = float(np.linalg.norm(errors))
        return error, _refine_orders(posterior, orders, errors) if error > POSTERIOR_TOLERANCE else orders

    def is_too_coarse(chains: Chains) -> bool:
        return check_quadrature(chains)[1] != orders

    weights = choose_weights(posterior, orders, estimate.mode, seed)
    chains = None
    while True:
        full_density = posterior.build_density(orders)
        subsample = None if weights is None else build_surrogate(posterior, orders, estimate.mode, weights)
        density = full_density if subsample is None else posterior.build_density(orders, subsample=subsample)
        if chains is None:
            chains = warm_up(density, estimate.mode, stopping_rule.chains, seed)
        else:  # higher orders barely change the posterior, so the adaptation remains valid
            chains = chains.discard_draws().extend(density, _BURN_IN_DRAWS)
        compute_reported = partial(_compute_reported, posterior, full_density)
        if subsample is not None:
            chains = run_chains(
                density,
                chains.discard_draws(),
                stopping_rule,
                compute_reported,
                is_surrogate_rejected,
                exact_density=full_density,
            )
            if is_surrogate_rejected(chains):
                weights = chains = None
                continue
        elif not is_too_coarse(chains):
            chains = run_chains(
                density, chains.discard_draws(), stopping_rule, compute_reported, is_too_coarse
            )
        error, finer = check_quadrature(chains)
        if finer == orders:
            return replace(
                estimate, orders=orders, quadrature_error=error, chains=chains, subsample=subsample
            )
        orders = finer


def is_surrogate_rejected(chains: Chains) -> bool:
    """Return True if the second-stage acceptance rate of delayed acceptance is below 0.5 in any chain."""
    assert chains.statistics is not None
    moved = np.mean(np.diff(chains.statistics[:, :, 0]) != 0, axis=1)
    # A chain that never moved counts as rejected, even if the first stage accepted nothing.
    return not moved.min() > _MIN_SECOND_STAGE_ACCEPTANCE * chains.get_acceptance_rate(chains.length)


def _compute_reported(posterior: JointPosterior, density: Density, positions: FloatArray) -> FloatArray:
    return posterior.model.transform_to_reported(compute_parameters(density, positions))


def _compute_errors_at_draws(
    posterior: JointPosterior, orders: QuadratureOrders, chains: Chains
) -> FloatArray:
    """Return, for each rule, the SD of the log importance weights of the draws under the next order.

    To first order, that bounds the change in any posterior mean, in posterior SDs.
    """
    return np.asarray(
        _compute_refinement_changes(posterior, orders, chains.thin_draws(_DRAWS_CHECKED))[:, :, 0].std(
            axis=1, ddof=1
        )
    )
