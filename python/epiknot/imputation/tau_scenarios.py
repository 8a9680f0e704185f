"""Imputations at fixed values of Kendall's tau, for an MNAR sensitivity analysis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from epiknot import frames
from epiknot.additive.selection.problem import SelectionData
from epiknot.additive.selection.state import SelectionState, refit_at_tau
from epiknot.distributions.copulas import MAX_ABS_TAU, Copula
from epiknot.errors import ConvergenceError, OptionError, SizeError
from epiknot.frames import FloatArray
from epiknot.imputation.selection_draws import ImputationRequest, draw_values
from epiknot.validation import validate_float

_MAX_TAU_COUNT = 200


@dataclass(frozen=True)
class TauFit:
    """The copula and criteria of a selection model at one fixed tau."""

    tau: float
    copula: str
    loglik: float
    aic: float


@dataclass(frozen=True, eq=False)
class TauScenario:
    """A fit at one fixed tau, and the values that it imputes."""

    fit: TauFit
    values: FloatArray


def build_tau_grid(copula: Copula, taus: Any) -> list[float]:
    """Return the distinct, validated ``taus`` in increasing order; for None, a grid over the copula's range."""
    if taus is None:
        fractions = np.arange(7) * 0.15 if copula.one_sided else np.arange(5) * 0.2
        taus = np.round(np.outer(copula.tau_range, fractions), 3) + 0.0
    requested = [
        round(validate_float("taus", frames.to_python_scalar(tau), -MAX_ABS_TAU, MAX_ABS_TAU), 12) + 0.0
        for tau in np.ravel(np.asarray(taus, dtype=object))
    ]
    grid = sorted({copula.orient_to_tau(tau).validate_tau("taus", tau) for tau in requested})
    if not grid:
        raise OptionError("taus is empty. Give one or more values of Kendall's tau.")
    if len(grid) > _MAX_TAU_COUNT:
        raise SizeError(
            f"{len(grid):,} values of tau are past the limit of {_MAX_TAU_COUNT}. Use a coarser grid."
        )
    return grid


def draw_scenario(
    state: SelectionState, data: SelectionData, request: ImputationRequest, tau: float
) -> TauScenario | ConvergenceError:
    """Refit at ``tau`` and impute with random numbers common to every tau, or return the refit's error."""
    try:
        refit = refit_at_tau(state, data, tau)
    except ConvergenceError as error:
        return error
    fit = TauFit(tau, refit.candidate.copula.name, refit.loglik, refit.aic)
    return TauScenario(fit, draw_values(refit, data, request, paired=True))
