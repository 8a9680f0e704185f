"""Refits of the joint model to each completed data set, warm-started from the fit to the observed data.

Only the marker's sufficient statistics change between data sets, so all share the packed hazards, the basis and the
priors. Each needs few draws, because the stopping rule applies to the pooled draws.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from epiknot._core.joint import Density
from epiknot.errors import ConvergenceError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.dropout.delta_imputation import REFITS
from epiknot.joint.inference.adaptation import MAX_RHAT, Chains, matrix_power
from epiknot.joint.inference.diagnostics import diagnose
from epiknot.joint.inference.estimation import InferenceResult, find_mode, is_surrogate_rejected
from epiknot.joint.inference.initial_values import WhiteningTransform, initialise_posterior
from epiknot.joint.inference.surrogate import build_surrogate
from epiknot.joint.interruptible import call_interruptibly
from epiknot.joint.model.posterior import JointPosterior, Measurements
from epiknot.joint.model.priors import JointPriors
from epiknot.joint.state import JointState, build_state
from epiknot.parallel import get_threads, map_chunks, map_tasks, threads
from epiknot.seeds import create_generator, resolve_draw_seed

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MAX_BURN_IN_ROUNDS = 4
_BURN_IN = 8
# With fewer draws, Monte Carlo error would inflate the between-imputation variance.
_MIN_DRAWS = 160


@dataclass(frozen=True)
class Scenario:
    """One scenario's refits, with the bulk ESS and R-hat of their pooled draws, centred at each fit's mean."""

    fits: tuple[JointState, ...]
    ess: FloatArray | None
    rhat: FloatArray | None


@dataclass(frozen=True)
class _Task:
    values: FloatArray
    seed: int
    draws: int
    previous: InferenceResult | None = None


@dataclass(frozen=True)
class Refitter:
    """``posterior`` holds the observed and the missed visits, the latter at ``missing_indices``."""

    posterior: JointPosterior
    missing_indices: IndexArray
    initial: InferenceResult

    @classmethod
    def from_fit(cls, fit: JointState, missed: IndexArray) -> Refitter:
        """Return a refitter for data sets that impute the cohort's visits at the indices ``missed``."""
        posterior = fit.posterior
        measurements = Measurements.from_cohort(
            posterior.model,
            posterior.cohort,
            call_interruptibly(np.sort, np.append(posterior.measurements.indices, missed)),
        )
        gram_factor = np.ascontiguousarray(call_interruptibly(np.linalg.qr, measurements.fixed, mode="r"))
        missing_indices = np.searchsorted(measurements.indices, missed)
        return cls(
            replace(posterior, measurements=measurements, gram_factor=gram_factor, _packed={}),
            missing_indices,
            fit.estimate,
        )

    def fill_missing(self, values: FloatArray) -> JointPosterior:
        """Return the posterior with ``values`` at the missed visits."""
        filled = self.posterior.measurements.values.copy()
        filled[self.missing_indices] = values
        return replace(self.posterior, measurements=replace(self.posterior.measurements, values=filled))

    def _find_mode(self, posterior: JointPosterior) -> InferenceResult:
        """Start from the original fit's mode, or, if that does not converge, from the data set's starting values."""
        try:
            return find_mode(posterior, self.initial.mode, self.initial.orders, warm=True)
        except ConvergenceError:
            if self.initial.chains is not None:
                raise
        # Maximum likelihood's starting values do not depend on the priors.
        _, start = initialise_posterior(
            posterior.model, posterior.cohort, JointPriors(), False, posterior.measurements
        )
        return find_mode(posterior, start, self.initial.orders, warm=False)

    def advance(self, task: _Task) -> InferenceResult:
        """Fit one data set, or lengthen its chains."""
        posterior = self.fill_missing(task.values)
        estimate = task.previous
        if estimate is None:
            try:
                estimate = self._find_mode(posterior)
            except ConvergenceError as error:
                raise ConvergenceError(
                    f"A completed data set, with imputed values from {task.values.min():.4g} to "
                    f"{task.values.max():.4g}, cannot be fitted. Try a smaller delta, or floor= and ceiling=. "
                    f"The refit failed with: {error}"
                ) from error
        if self.initial.chains is None:
            return estimate
        density = posterior.build_density(estimate.orders)
        subsample = estimate.subsample
        if estimate.chains is None and self.initial.subsample is not None:
            subsample = build_surrogate(
                posterior, estimate.orders, estimate.mode, self.initial.subsample.weights
            )
        if subsample is not None:
            chains = self._extend_chains(
                estimate, task, posterior.build_density(estimate.orders, subsample=subsample), density
            )
            if not is_surrogate_rejected(chains):
                return replace(estimate, chains=chains, subsample=subsample)
        return replace(estimate, chains=self._extend_chains(estimate, task, density, None), subsample=None)

    def _extend_chains(
        self, estimate: InferenceResult, task: _Task, density: Density, exact_density: Density | None
    ) -> Chains:
        chains = estimate.chains
        if chains is None:
            chains = self._transfer_chains(estimate.mode, task.seed).extend(density, _BURN_IN)
            for _ in range(_MAX_BURN_IN_ROUNDS):
                if chains.get_acceptance_rate(_BURN_IN) > 0.6:
                    break
                chains = chains.adapt_step_size(_BURN_IN).extend(density, _BURN_IN)
            chains = chains.discard_draws()
        elif chains.get_acceptance_rate(chains.length) < 0.7:
            chains = chains.adapt_step_size(chains.length).adapt_mass_matrix()
        return chains.extend(density, task.draws, exact_density)

    def _transfer_chains(self, mode: WhiteningTransform, seed: int) -> Chains:
        """Return chains with the initial fit's step size, mass matrix and draws, mapped affinely to ``mode``."""
        old, chains = self.initial.mode, self.initial.chains
        assert chains is not None
        assert chains.positions is not None
        change = np.linalg.solve(old.factor, mode.factor)
        # The symmetric square root does not rotate the axes, so the adapted mass matrix remains valid.
        transform = WhiteningTransform(mode.centre, old.factor @ matrix_power(change @ change.T, 0.5))
        draw_indices = create_generator(seed).integers(chains.length, size=len(chains.current))
        points = np.vstack(
            [chains.whitening.centre, chains.positions[np.arange(len(draw_indices)), draw_indices]]
        )
        points = transform.unwhiten(old.whiten(points))
        factor = transform.factor @ np.linalg.solve(old.factor, chains.whitening.factor)
        return Chains(WhiteningTransform(points[0], factor), chains.step_size, points[1:], seed)


def _advance_tasks(refitter: Refitter, tasks: Sequence[_Task]) -> list[InferenceResult]:
    """Run ``tasks``. Each fit uses one thread for each chain, and spare threads run further fits."""
    thread_count = get_threads()
    chain_count = 1 if refitter.initial.chains is None else len(refitter.initial.chains.current)

    def advance(task: _Task) -> InferenceResult:
        with threads(thread_count):
            return refitter.advance(task)

    # The first fit packs the hazards that the others share.
    first = advance(tasks[0])
    return [first, *map_tasks(advance, tasks[1:], "Refitting", max(1, thread_count // chain_count))]


def refit(
    fit: JointState, refitter: Refitter, scenarios: Sequence[FloatArray], seed: int, executor: Executor | None
) -> list[Scenario]:
    """Fit each scenario's imputations. Data set k has the same seed in every scenario."""
    stopping_rule = fit.request.stopping_rule
    m = len(scenarios[0])
    seeds = [resolve_draw_seed(create_generator(seed, REFITS, number)) for number in range(m)]
    initial_draws = max(
        math.ceil(1.2 * stopping_rule.get_initial_draw_count() / m),
        math.ceil(_MIN_DRAWS / stopping_rule.chains),
        10,
    )
    pending = {
        scenario_index: [_Task(*pair, initial_draws) for pair in zip(values, seeds, strict=True)]
        for scenario_index, values in enumerate(scenarios)
    }
    results: dict[int, Scenario] = {}
    while pending:
        tasks = [task for scenario_tasks in pending.values() for task in scenario_tasks]
        estimates = iter(map_chunks(_advance_tasks, refitter, tasks, executor))
        for scenario_index, scenario_tasks in list(pending.items()):
            fits = [
                build_state(fit.request, refitter.fill_missing(task.values), next(estimates))
                for task in scenario_tasks
            ]
            ess = rhat = None
            if fit.method == "bayes":
                centred = [state.reported_draws - state.reported_draws.mean(axis=(0, 1)) for state in fits]
                ess, rhat = diagnose(np.concatenate(centred, axis=1))
                length = centred[0].shape[1]
                if not stopping_rule.is_met(ess, rhat) and m * length < 2 * stopping_rule.max_draws:
                    extra_draws = math.ceil(length * stopping_rule.compute_growth(ess, rhat))
                    pending[scenario_index] = [
                        replace(task, draws=extra_draws, previous=state.estimate)
                        for task, state in zip(scenario_tasks, fits, strict=True)
                    ]
                    continue
            results[scenario_index] = Scenario(tuple(fits), ess, rhat)
            del pending[scenario_index]
    return [results[scenario_index] for scenario_index in range(len(scenarios))]


def describe_scenario_nonconvergence(name: str, scenario: Scenario) -> str:
    """Return a message with the pooled draws' minimum ESS and maximum R-hat, or "" if they converged."""
    stopping_rule, ess, rhat = scenario.fits[0].request.stopping_rule, scenario.ess, scenario.rhat
    if ess is None or rhat is None or stopping_rule.is_met(ess, rhat):
        return ""
    return (
        f"Scenario {name} has not converged: the minimum ESS is {ess.min():.0f} "
        f"for a target of {stopping_rule.ess}, and the "
        f"maximum R-hat is {rhat.max():.3f} for a target of {MAX_RHAT}. Do not rely on it. Raise the fit's max_draws."
    )
