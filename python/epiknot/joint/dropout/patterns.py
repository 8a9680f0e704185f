"""Who dropped out and when, and the patterns that group them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, SizeError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.cohort import Cohort, has_column
from epiknot.joint.data.specification import Terms
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import call_interruptibly
from epiknot.joint.model.time_design import TimeDesign
from epiknot.joint.state import JointState

MIN_PATTERN_SIZE = 10
MAX_PATTERNS = 100
# The maximum mean leverage of a pattern's trend at its missed visits. Estimation error in the trend inflates the
# between-person variance, so derived patterns have a lower limit than those passed in pattern=.
MAX_LEVERAGE_EXPLICIT, MAX_LEVERAGE_DERIVED = 1.0, 0.1
_ENTRY_FRACTION = 0.999


@dataclass(frozen=True)
class Dropout:
    """``missed`` indexes the cohort's visits to impute. ``skipped`` counts the other blank visits by reason."""

    last_seen: FloatArray
    missed: IndexArray
    skipped: dict[str, int]


def find_dropout(fit: JointState) -> Dropout:
    """The planned visits after each person's last measurement and within their follow-up."""
    people, visits = fit.posterior.cohort.people, fit.posterior.cohort.visits
    last_seen = np.full(len(people), np.nan)
    np.fmax.at(last_seen, visits.person[visits.attended], visits.time[visits.attended])
    since = last_seen[visits.person]
    exit = people.exit[visits.person]
    reasons = {
        "the person has no measurement": np.isnan(since),
        "a later visit was attended": ~is_after(visits.time, since),
        "the visit is at the event": ~is_after(exit, visits.time) & (people.cause[visits.person] > 0),
    }
    is_imputed = ~visits.attended
    skipped = {}
    for reason, mask in reasons.items():
        skipped[reason] = int((is_imputed & mask).sum())
        is_imputed &= ~mask
    filled = frames.find_complete_rows(
        fit.request.visits, fit.model.spec.get_response_columns(fit.request.visits)
    )[0]
    times = frames.get_column(fit.request.visits, fit.model.spec.time)
    problem = (
        "leaves a missed visit with no time. Give its planned time, or drop such rows and use planned_visits"
    )
    frames.raise_if_any(~filled & times.isna().to_numpy(), times, fit.model.spec.time, problem)
    skipped["the visit is after exit or not in the fit"] = int((~filled).sum() - (~visits.attended).sum())
    if not is_imputed.any():
        raise DataError(
            f"No planned visit was missed after anyone's last {fit.model.spec.response}, so there is nothing to "
            "impute. Add those visits as rows with a blank marker, as epiknot.planned_visits does, and fit again."
        )
    return Dropout(
        last_seen, np.flatnonzero(is_imputed), {reason: count for reason, count in skipped.items() if count}
    )


def assign_patterns(fit: JointState, dropout: Dropout, column: Any) -> pd.Series:
    """Each person's pattern: from a column, or else from the number of planned visits up to their last."""
    people, visits = fit.posterior.cohort.people, fit.posterior.cohort.visits
    if column is None:
        last_seen = dropout.last_seen[visits.person]
        is_reached = ~np.isnan(last_seen) & ~is_after(visits.time, last_seen)
        reached = np.bincount(visits.person[is_reached], minlength=len(people))
        dropped_out = np.isin(np.arange(len(people)), visits.person[dropout.missed]) | (reached == 0)
        codes, counts = pd.factorize(np.where(dropped_out, np.maximum(reached, 1), np.inf), sort=True)
        names = [f"after visit {count:.0f}" if np.isfinite(count) else "stayed" for count in counts]
        return pd.Series(pd.Categorical.from_codes(codes, names))
    fit.request.check_column(column, "subjects", "visits")
    subjects = fit.request.read_table("subjects", [column])
    if has_column(subjects, column) or not has_column(
        visit_table := fit.request.read_table("visits", [column]), column
    ):
        labels = frames.get_column(subjects, column).iloc[people.rows]
    else:
        visit_labels = frames.get_column(visit_table, column).iloc[visits.rows]
        grouped = visit_labels.groupby(visits.person)
        changing = (grouped.transform("nunique") > 1).to_numpy()
        frames.raise_if_any(
            changing, visit_labels, column, "is not that person's only pattern. Give each person one"
        )
        labels = grouped.first().reindex(range(len(people))).set_axis(people.ids)
    frames.raise_if_any(labels.isna().to_numpy(), labels, column, "is no pattern. Give everyone one")
    if (count := labels.nunique()) > MAX_PATTERNS:
        raise SizeError(
            f"Column {column!r} has {count:,} patterns, past the limit of {MAX_PATTERNS}. Group them."
        )
    return pd.Series(pd.Categorical(labels.array).remove_unused_categories())


@dataclass(frozen=True)
class PatternSelection:
    """The selection on survival that a dropout pattern implies, which would otherwise be attributed to the marker.

    Dropout at a visit requires survival until then (immortal time), so risk starts at a later ``entry``. An event
    also precludes dropout, so the patterns that ``dropped_out`` have fewer events than the others.
    """

    entry: FloatArray
    dropped_out: FloatArray

    @classmethod
    def from_patterns(cls, cohort: Cohort, dropout: Dropout, labels: pd.Series) -> PatternSelection:
        """Build from the unmerged patterns. Risk starts just before each pattern's minimum follow-up."""
        people = cohort.people
        codes = labels.cat.codes.to_numpy()
        shortest = pd.Series(people.exit - people.entry).groupby(codes).transform("min").to_numpy()
        dropped_out = np.isin(codes, codes[cohort.visits.person[dropout.missed]])
        return cls(people.entry + _ENTRY_FRACTION * shortest, dropped_out.astype(np.float64))


def merge_sparse_patterns(
    cohort: Cohort,
    dropout: Dropout,
    labels: pd.Series,
    specific: Terms,
    time: str,
    leverage: float,
    raise_if_sparse: bool,
) -> tuple[pd.Series, list[str]]:
    """Merge each sparse pattern, smallest first, with the one nearest in mean number of measurements."""
    visits = cohort.visits
    observed = ~np.isnan(cohort.visits.marker)
    design = TimeDesign.from_data(specific, visits.covariates[observed], time, visits.time[observed])
    used = np.append(np.flatnonzero(observed), dropout.missed)
    columns = design.bind(visits.covariates.iloc[used]).build_matrix(np.arange(len(used)), visits.time[used])
    columns = call_interruptibly(np.linalg.qr, columns)[0]
    measurement_counts = np.bincount(visits.person[observed], minlength=len(labels))
    codes = labels.cat.codes.to_numpy().copy()
    names = [str(name) for name in labels.cat.categories]
    notes = []
    while len(present := np.unique(codes)) > 1:
        reasons = {}
        for code in present:
            in_pattern = codes[visits.person[used]] == code
            count = int(((codes == code) & (measurement_counts > 0)).sum())
            if reason := _describe_sparsity(
                count, columns[in_pattern & observed[used]], columns[in_pattern & ~observed[used]], leverage
            ):
                reasons[int(code)] = (count, reason)
        if not reasons:
            break
        sparse_code = min(reasons, key=lambda code: reasons[code][0])
        if raise_if_sparse:
            raise DataError(
                f"Pattern {names[sparse_code]!r} {reasons[sparse_code][1]}. "
                f"Join it to another, name fewer terms in specific=, or "
                "use thin='merge'."
            )
        means = {int(code): measurement_counts[codes == code].mean() for code in present}
        nearest_code = min(
            means.keys() - {sparse_code},
            key=lambda code: (abs(means[code] - means[sparse_code]), -means[code], code),
        )
        notes.append(
            f"Pattern {names[sparse_code]!r} {reasons[sparse_code][1]}, so it was joined to {names[nearest_code]!r}."
        )
        names[nearest_code] = " + ".join(names[code] for code in sorted((sparse_code, nearest_code)))
        codes[codes == sparse_code] = nearest_code
    merged = pd.Categorical.from_codes(np.searchsorted(present, codes), [names[code] for code in present])
    return pd.Series(merged), notes


def _describe_sparsity(people: int, observed: FloatArray, missed: FloatArray, leverage: float) -> str:
    """Return why a pattern's specific terms cannot be estimated, or "" if they can."""
    if people < MIN_PATTERN_SIZE:
        return f"has {people} people with a measurement, fewer than {MIN_PATTERN_SIZE}"
    _, sizes, axes = call_interruptibly(np.linalg.svd, observed, full_matrices=False)
    if len(sizes) < observed.shape[1] or sizes[-1] < 1e-6 * sizes[0]:
        return "has too few distinct visits to identify its own terms"
    if len(missed) and np.sum((missed @ axes.T / sizes) ** 2) > leverage * len(missed):
        return f"would have too uncertain a trend at the missed visits (a mean leverage above {leverage:g})"
    return ""


def build_pattern_table(cohort: Cohort, dropout: Dropout, labels: pd.Series) -> pd.DataFrame:
    """Each pattern's size, its means at the start and end of observation, and its percentage with each event."""
    people, visits = cohort.people, cohort.visits
    by_pattern = pd.DataFrame(
        {
            "measurements": np.bincount(visits.person[~np.isnan(visits.marker)], minlength=len(people)),
            "imputed": np.bincount(visits.person[dropout.missed], minlength=len(people)),
            "mean entry": people.entry,
            "mean last seen": dropout.last_seen,
            "mean first marker": pd.Series(visits.marker).groupby(visits.person).first(),
            **{f"% {name}": 100.0 * (people.cause == code) for code, name in enumerate(cohort.causes, 1)},
        },
        index=range(len(people)),
    ).groupby(labels.rename("pattern"), observed=True)
    totals = by_pattern[["measurements", "imputed"]].sum()
    table = pd.concat([by_pattern.size().rename("people"), totals, by_pattern.mean().iloc[:, 2:]], axis=1)
    return table.set_axis(table.index.astype(str)).reset_index()
