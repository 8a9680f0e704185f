"""Time-dependent AUC and Brier score, with inverse probability of censoring weights.

The definitions are those of Blanche and others (2015): a case has the cause within the window, and a
control is event-free at its end or had another cause within it.
"""

from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, OptionError
from epiknot.frames import BoolArray, FloatArray
from epiknot.joint import prediction
from epiknot.joint.data.cohort import check_visits, match_ids
from epiknot.joint.data.survival import encode_new_causes, get_outcome_columns, read_follow_up
from epiknot.joint.data.time_comparison import is_after, merge_ties, snap_times
from epiknot.joint.state import JointState
from epiknot.seeds import Rng


def compute_accuracy(
    fit: JointState, visits: Any, subjects: Any, landmark: Any, horizon: Any, cause: Any, draws: int, rng: Rng
) -> pd.DataFrame:
    """Return the scores with a row for each landmark, horizon and cause."""
    spec = fit.model.spec
    horizons = prediction.validate_times("horizon", horizon)
    if horizons[0] <= 0:
        raise OptionError(f"horizon={horizon!r} must be positive: it is the length of the window.")
    cause_indices = prediction.get_cause_indices(fit.causes, cause)
    visits, subjects = prediction.resolve_tables(fit, visits, subjects, outcomes=True)
    for name in get_outcome_columns(spec, subjects):
        values = frames.get_column(subjects, name)
        frames.raise_if_any(values.isna().to_numpy(), values, name, "cannot be scored. Leave that person out")
    fitted = fit.posterior.cohort.people
    codes = encode_new_causes(spec, subjects, fitted.table, fitted.cause)
    entry, exit = read_follow_up(spec, subjects, codes > 0)
    subject_rows = match_ids(spec.id, visits, subjects)[1]
    time_span = fit.model.end - fit.model.origin
    if fit.request.check_times and len(visits):
        check_visits(spec, visits, subject_rows, entry, exit, codes)
    rows = []
    for start in prediction.validate_times("landmark", landmark).tolist():
        at_risk = ~is_after(entry, start, time_span) & is_after(exit, start, time_span)
        if not at_risk.any():
            raise DataError(f"Nobody is at risk at landmark={start:g}. Choose a time within follow-up.")
        people = subjects[at_risk]
        cohort = prediction.build_landmark_cohort(fit, visits[at_risk[subject_rows]], people, start)
        times = np.tile(start + horizons, (len(people), 1))
        risks = prediction.simulate_paths(
            [fit], cohort, times, prediction.PredictionOptions(draws=draws, rng=rng)
        ).mean[:, :, 1:]
        exits = merge_ties(exit[at_risk][cohort.people.rows])
        causes = codes[at_risk][cohort.people.rows]
        for step, length in enumerate(horizons.tolist()):
            ends = snap_times(exits, np.array([start + length]), start, length)
            weights = compute_censoring_weights(ends, causes > 0, start + length)
            for cause_index in cause_indices:
                case = (causes == cause_index + 1) & (ends <= start + length)
                row = {
                    "landmark": start,
                    "horizon": length,
                    "cause": fit.causes[cause_index],
                    "at_risk": len(ends),
                }
                rows.append(
                    row
                    | {"events": int(case.sum())}
                    | compute_scores(risks[:, step, cause_index], case, weights)
                )
    return pd.DataFrame(rows)


def compute_censoring_weights(exit: FloatArray, had_event: BoolArray, end: float) -> FloatArray:
    """Return the inverse Kaplan-Meier probability of being uncensored, or 0 if censored before ``end``."""
    is_censored = ~had_event & (exit < end)
    times, counts = np.unique(exit[is_censored], return_counts=True)
    # At a tie the event comes first.
    at_risk_counts = len(exit) - np.searchsorted(np.sort(exit), times, side="right") + counts
    censoring_survival = np.append(1.0, np.cumprod(1 - counts / at_risk_counts))
    if censoring_survival[-1] == 0:
        raise DataError(f"Nobody is followed until {end:g}. Choose a shorter horizon.")
    return np.where(is_censored, 0, 1 / censoring_survival[np.searchsorted(times, np.minimum(exit, end))])


def compute_scores(risk: FloatArray, case: BoolArray, weights: FloatArray) -> dict[str, float]:
    """Return the AUC (NaN without both cases and controls), the Brier score and the null model's Brier score."""
    _, rank = np.unique(risk, return_inverse=True)
    cases = np.bincount(rank, weights * case)
    controls = np.bincount(rank, weights * ~case)
    pairs = cases.sum() * controls.sum()
    prevalence = cases.sum() / weights.sum()
    auc = cases @ (np.cumsum(controls) - controls / 2) / pairs if pairs else np.nan
    brier = weights @ (case - risk) ** 2 / weights.sum()
    return {"auc": float(auc), "brier": float(brier), "brier_null": float(prevalence * (1 - prevalence))}
