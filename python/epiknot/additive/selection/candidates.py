"""Fits of several margins and copulas to the same rows."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.ranking import Ranking, build_states, rank_by_aic
from epiknot.additive.selection.diagnostics import list_warnings
from epiknot.additive.selection.problem import Candidate, LocalMaximum, SelectionData, maximise_likelihood
from epiknot.additive.selection.state import SelectionState, build_selection_state
from epiknot.additive.source import SourceData
from epiknot.errors import ConvergenceError, DataError, EpiknotError
from epiknot.parallel import get_threads, map_chunks, map_tasks

if TYPE_CHECKING:
    from concurrent.futures import Executor

type _FitResult = tuple[PenalisedEstimates, list[LocalMaximum]] | EpiknotError


def rank_copulas(
    data: SelectionData, candidates: Sequence[Candidate], source: SourceData, executor: Executor | None
) -> Ranking[SelectionState]:
    """Fit each candidate, and rank the fits by AIC."""
    # An error in a formula is raised here, not reported as a failure of each candidate.
    for parts in {candidate.parts for candidate in candidates}:
        data.get_model(parts)
    results = build_states(
        candidates,
        map_chunks(_fit_candidates, data, candidates, executor),
        lambda candidate, maxima: build_selection_state(data, candidate, source, *maxima),
    )
    keys = [
        {
            "copula": candidate.copula.name,
            "family": candidate.family.name,
            "tau": round(getattr(result, "tau", np.nan), 8) + 0.0,
        }
        for candidate, result in zip(candidates, results, strict=True)
    ]
    return rank_by_aic(keys, results, lambda state: " ".join(message for message, _ in list_warnings(state)))


def _fit_candidates(data: SelectionData, candidates: Sequence[Candidate]) -> list[_FitResult]:
    # Much of a fit is serial, so several fits run concurrently to keep the kernels' threads busy.
    return map_tasks(partial(_try_fit, data), candidates, "Comparing copulas", get_threads())


def _try_fit(data: SelectionData, candidate: Candidate) -> _FitResult:
    try:
        return maximise_likelihood(data, candidate)
    except (DataError, ConvergenceError) as error:
        return error
