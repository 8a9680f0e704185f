"""Fits of several families and sigma formulas to the same rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from epiknot.additive.gamlss.problem import GamlssData, maximise_likelihood
from epiknot.additive.gamlss.state import GamlssState, build_gamlss_state
from epiknot.additive.posterior import DIVERGENCE_STEP, PenalisedEstimates
from epiknot.additive.ranking import Ranking, build_states, rank_by_aic
from epiknot.additive.source import SourceData
from epiknot.additive.terms.design import is_constant
from epiknot.distributions.families import FAMILIES, Family
from epiknot.errors import ConvergenceError, DataError, EpiknotError
from epiknot.parallel import map_chunks, map_tasks

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class _FamilyTask:
    family: Family
    sigmas: Sequence[str]
    is_requested: bool


def rank_families(
    data: GamlssData,
    families: Sequence[Family],
    sigmas: Sequence[str],
    source: SourceData,
    executor: Executor | None,
    is_candidate: Callable[[Family, str], bool] = lambda family, sigma: True,
) -> Ranking[GamlssState]:
    """Fit each family with each of ``sigmas``. If ``families`` is empty, fit the admissible ones.

    ``is_candidate`` selects among those pairs of a family and a formula for sigma.
    """
    # An error in the formula of mu is raised here, not reported as a failure of each family.
    data.get_model(FAMILIES["poisson"])
    tasks = []
    for family in families or _list_admissible_families(data):
        family_sigmas = sigmas if "sigma" in family.parameters else [""]
        if selected := [sigma for sigma in family_sigmas if is_candidate(family, sigma)]:
            tasks.append(_FamilyTask(family, selected, bool(families)))
    candidates = [(task.family, sigma) for task in tasks for sigma in task.sigmas]
    results = build_states(
        candidates,
        [result for results in map_chunks(_fit_families, data, tasks, executor) for result in results],
        lambda candidate, estimates: build_gamlss_state(data, candidate[0], source, candidate[1], estimates),
    )
    return rank_by_aic(
        [{"family": family.name, "sigma": sigma} for family, sigma in candidates],
        results,
        lambda state: "A coefficient is infinite at the maximum." if len(state.divergent_indices) else "",
    )


def _list_admissible_families(data: GamlssData) -> list[Family]:
    """Return the families whose support contains the observed values."""
    outcome = data.outcome
    observed_rows, censored_rows = np.split(data.rows, [len(data.rows) - data.censored_count])
    observed = outcome.y[observed_rows]
    has_bound_above_one = outcome.bounds is not None and (outcome.bounds[0][censored_rows] > 1).any()
    is_binary = len(observed) and np.all((observed == 0) | (observed == 1)) and not has_bound_above_one
    if outcome.trials is not None or is_binary:
        return [FAMILIES["binomial"]]
    extremes = np.array([observed.min(), observed.max()]) if len(observed) else observed
    is_count = bool(len(observed) and FAMILIES["poisson"].is_in_support(observed).all())
    floor, ceiling = outcome.point_masses
    # Without a floor, a density cannot represent the probability of a zero.
    is_discrete_only = is_count and extremes[0] == 0 and floor < 0
    continuous = [] if is_discrete_only else [family for family in FAMILIES.values() if not family.discrete]
    # A count's bound is inclusive, so it is a candidate only if the overlap rounds to 0 among 0, 0.5 and 1.
    is_count &= not (continuous and outcome.overlaps and round(2 * np.max(outcome.overlaps)))
    discrete = [
        family
        for family in FAMILIES.values()
        if is_count and family.discrete and (np.isfinite(ceiling) or family.name != "binomial")
    ]
    return [family for family in continuous if family.is_in_support(extremes).all()] + discrete


def _fit_families(
    data: GamlssData, tasks: Sequence[_FamilyTask]
) -> list[list[PenalisedEstimates | EpiknotError]]:
    return map_tasks(partial(_fit_family, data), tasks, "Comparing families")


def _fit_family(data: GamlssData, task: _FamilyTask) -> list[PenalisedEstimates | EpiknotError]:
    """Fit each of ``task.sigmas``. If the first is constant, its estimates warm-start the others."""
    first = _try_fit(data, task.family, task.sigmas[0], None)
    start = (
        first
        if isinstance(first, PenalisedEstimates) and first.converged and is_constant(task.sigmas[0])
        else None
    )
    if start is not None and len(task.sigmas) > 1:
        mu_size = data.get_predictors(task.family, task.sigmas[0])["mu"].size
        if np.abs(start.next_step[mu_size:]).max() > DIVERGENCE_STEP:
            # Such a fit converges slowly towards a simpler family, which is also a candidate.
            if not task.is_requested:
                message = "Not fitted, since with a constant sigma the family is at a limiting case."
                return [first, *(DataError(message) for _ in task.sigmas[1:])]
            start = None
    return [first, *(_try_fit(data, task.family, sigma, start) for sigma in task.sigmas[1:])]


def _try_fit(
    data: GamlssData, family: Family, sigma: str, start: PenalisedEstimates | None
) -> PenalisedEstimates | EpiknotError:
    try:
        return maximise_likelihood(data, family, sigma, start)
    except (DataError, ConvergenceError) as error:
        return error
