"""Follow-up times and causes, from the subjects' table."""

from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.errors import DataError, OptionError, SizeError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.specification import JointSpec
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import call_interruptibly
from epiknot.schema import match_levels

MAX_CAUSES = 8
# The maximum distance from the median, as a multiple of the range from the 5th to the 95th percentile.
_MAX_RANGE_MULTIPLE = 100
_SECOND_EVENT = "is a second event for that person. Keep only the first event"
_WORDS_FOR_CENSORED = {"censored", "censor", "alive", "none", "no", "0", "false"}


def evaluate_numbers(expression: str, frame: pd.DataFrame) -> FloatArray:
    """The expression as floats: NaN where a column that it reads is missing, and otherwise finite."""
    series = formulas.evaluate_column(expression, frame)
    values = frames.as_numbers(series, formulas.get_label(expression))
    if formulas.as_column(expression) is None:
        is_complete, _ = frames.find_complete_rows(frame, formulas.find_columns([expression], frame))
        frames.raise_if_any(
            np.isnan(values) & is_complete, series, expression, "a model cannot use. Correct that row"
        )
    return values


def raise_if_extreme(values: FloatArray, labels: pd.Index, name: str, remedy: str = "") -> None:
    """Raise ``DataError`` for an outlier so extreme that it would dominate the fit, such as a missing-value code."""
    if np.isnan(values).all():
        return
    low, middle, high = np.asarray(call_interruptibly(np.nanquantile, values, q=[0.05, 0.5, 0.95]))
    problem = (
        f"is far from the rest, mostly {low:.4g} to {high:.4g}. Correct it{remedy}, or make it missing (NaN)"
    )
    is_extreme = (high > low) & (np.abs(values - middle) / _MAX_RANGE_MULTIPLE > high - low)
    frames.raise_if_any(is_extreme, pd.Series(values, index=labels), name, problem)


def get_outcome_columns(spec: JointSpec, subjects: pd.DataFrame) -> list[str]:
    """The columns inside ``Surv()``."""
    inside = [each for event in spec.events for each in (event.entry, event.exit, event.status) if each]
    return formulas.find_columns(inside, subjects)


def read_follow_up(spec: JointSpec, subjects: pd.DataFrame, had_event: Any) -> tuple[FloatArray, FloatArray]:
    """The times of entry and exit. Someone censored may leave at entry; an event must come later."""
    event = spec.events[0]
    exit = evaluate_numbers(event.exit, subjects)
    entry = np.zeros(len(exit)) if event.entry is None else evaluate_numbers(event.entry, subjects)
    start = "time 0" if event.entry is None else f"the entry time in {event.entry!r}"
    problem = f"is not after {start}. Correct it, or leave that person out"
    is_invalid = is_after(entry, exit) | ((exit <= entry) & had_event)
    frames.raise_if_any(is_invalid, pd.Series(exit, index=subjects.index), event.exit, problem)
    return entry, np.maximum(exit, entry)


def encode_causes(spec: JointSpec, subjects: pd.DataFrame) -> tuple[IndexArray, tuple[Any, ...]]:
    """Each person's cause, counted from 1 with 0 for censoring, and the causes' names."""
    codes = np.zeros(len(subjects), dtype=np.int64)
    names = list[Any]()
    for event in spec.events:
        status = formulas.evaluate_column(event.status, subjects)
        label = formulas.get_label(event.status)
        event_codes, values = _encode_status(status, label, spec.censored)
        if len(spec.events) > 1 and len(values) > 1:
            raise DataError(
                f"Column {label!r} has several causes, {values}. With a formula for each cause, give each a 0/1 "
                f"column or a test such as {event.status} == {values[0]!r}."
            )
        frames.raise_if_any((event_codes > 0) & (codes > 0), status, label, _SECOND_EVENT)
        codes = np.where(event_codes > 0, event_codes + len(names), codes)
        names += values if len(values) > 1 else [label]
    return codes, tuple(names)


def encode_new_causes(
    spec: JointSpec, subjects: pd.DataFrame, fitted: pd.DataFrame, fitted_codes: IndexArray
) -> IndexArray:
    """Return new people's causes, coded as those of the ``fitted`` subjects were: ``fitted_codes``."""
    codes = np.zeros(len(subjects), dtype=np.int64)
    for index, event in enumerate(spec.events):
        fitted_event_codes = (
            fitted_codes if len(spec.events) == 1 else fitted_codes * (fitted_codes == index + 1)
        )
        status = formulas.evaluate_column(event.status, subjects)
        label = formulas.get_label(event.status)
        known = (
            pd.Series(fitted_event_codes)
            .groupby(formulas.evaluate_column(event.status, fitted).to_numpy())
            .first()
        )
        # The fit may have had no censored people.
        censored = spec.censored if isinstance(spec.censored, list | tuple | set) else [spec.censored]
        coding = dict.fromkeys([0 if each is None else each for each in censored], 0) | known.to_dict()
        positions, levels = pd.factorize(status)
        event_codes = np.array(
            [coding.get(level, -1) for level in match_levels(levels.tolist(), coding, label)]
        )
        event_codes = np.append(event_codes, -1)[positions]
        frames.raise_if_any(
            event_codes < 0, status, label, f"the fit never saw. Use one of {known.index.tolist()}"
        )
        frames.raise_if_any((event_codes > 0) & (codes > 0), status, label, _SECOND_EVENT)
        codes = np.maximum(codes, event_codes)
    return codes


def _encode_status(status: pd.Series, name: str, censored: Any) -> tuple[IndexArray, list[Any]]:
    codes, values = pd.factorize(status, sort=True)
    levels = [frames.to_python_scalar(level) for level in values]
    if len(levels) > MAX_CAUSES + 1:
        raise SizeError(
            f"Column {name!r} has {len(levels):,} values, but a model takes at most {MAX_CAUSES} causes. "
            "Check the order in Surv(entry, exit, event)."
        )
    if censored is None or status.dtype.kind == "b":
        censored = _infer_censoring_level(status, name, levels)
    censored_levels = list(censored) if isinstance(censored, list | tuple | set) and censored else [censored]
    if all(map(pd.api.types.is_scalar, censored_levels)):
        censored_levels = match_levels(censored_levels, levels, name)
    for each in censored_levels:
        if not pd.api.types.is_scalar(each) or each not in (*levels, 0):
            raise OptionError(f"censored={each!r} is not in column {name!r}. Use one of {levels}.")
    causes = [level for level in levels if level not in censored_levels]
    if not causes:
        raise DataError(f"Column {name!r} has no events: it is {censored!r} for everyone. Check its coding.")
    return np.array([0 if level in censored_levels else causes.index(level) + 1 for level in levels])[
        codes
    ], causes


def _infer_censoring_level(status: pd.Series, name: str, levels: list[Any]) -> Any:
    if all(isinstance(level, int | float) for level in levels):
        is_invalid = status.isin([level for level in levels if level < 0 or level % 1]).to_numpy()
        frames.raise_if_any(
            is_invalid, status, name, "is not a code. Use 0 for censoring and 1, 2, ... for the causes"
        )
        if 0 in levels or levels == [1]:
            return 0
    elif len(words := [level for level in levels if str(level).casefold() in _WORDS_FOR_CENSORED]) == 1:
        return words[0]
    raise DataError(
        f"Column {name!r} has the values {levels}. Say which of them is no event, with censored=."
    )
