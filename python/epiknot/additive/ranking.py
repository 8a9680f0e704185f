"""Candidate models ranked by AIC, with the reason for each failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot.additive.state import AdditiveState
from epiknot.errors import ConvergenceError, EpiknotError

_CRITERIA = ("loglik", "edf", "aic", "bic")


@dataclass(frozen=True, eq=False)
class Ranking[State: AdditiveState]:
    """The converged fits in order of AIC, and a table with a row for each of them followed by the failures."""

    states: tuple[State, ...]
    table: pd.DataFrame


def build_states[Candidate, Maximum, State: AdditiveState](
    candidates: Sequence[Candidate],
    maxima: Sequence[Maximum | EpiknotError],
    build_state: Callable[[Candidate, Maximum], State],
) -> list[State | EpiknotError]:
    """Return each candidate's state or error. If every candidate failed, raise the first error."""
    results: list[State | EpiknotError] = []
    for candidate, maximum in zip(candidates, maxima, strict=True):
        try:
            results.append(maximum if isinstance(maximum, EpiknotError) else build_state(candidate, maximum))
        except ConvergenceError as error:
            results.append(error)
    errors = [result for result in results if isinstance(result, EpiknotError)]
    if len(errors) == len(results):
        prefix = "No model could be fitted. " if len(errors) > 1 else ""
        raise type(errors[0])(f"{prefix}{errors[0]}")
    return results


def rank_by_aic[State: AdditiveState](
    keys: Sequence[dict[str, Any]], results: Sequence[State | EpiknotError], get_note: Callable[[State], str]
) -> Ranking[State]:
    """Rank ``results``. ``keys`` has the columns that identify each candidate."""
    rows = [
        key
        | {name: getattr(result, name, np.nan) for name in _CRITERIA}
        | {"note": str(result) if isinstance(result, EpiknotError) else get_note(result)}
        for key, result in zip(keys, results, strict=True)
    ]
    table = pd.DataFrame(rows).sort_values("aic", kind="stable")
    table.insert(table.shape[1] - 1, "delta_aic", table["aic"] - table["aic"].min())
    states = [state for index in table.index if not isinstance(state := results[index], EpiknotError)]
    return Ranking(tuple(states), table.reset_index(drop=True))
