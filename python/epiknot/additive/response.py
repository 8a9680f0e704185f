"""Validation of a response with its weights, censoring bounds and truncation limits."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.distributions.families import Family
from epiknot.errors import DataError, OptionError
from epiknot.frames import BoolArray, FloatArray, IndexArray

Intervals = tuple[FloatArray, FloatArray]
Bound = tuple[str, Any, FloatArray]
"""An argument's name, the value passed for it, and its value in each row."""
_MAX_MAGNITUDE = 1e150


def read_row_values(frame: pd.DataFrame, value: Any, argument: str, *, infinite: bool = False) -> FloatArray:
    """Return a value for each row from a scalar, a column name, or an array."""
    return frames.as_numbers(
        _as_series(frame, value, argument), _get_display_name(value, argument), infinite=infinite
    )


def may_name_column(value: Any) -> bool:
    """Return whether ``value`` is looked up among the column labels. An integer that is a label is rejected."""
    return isinstance(value, str | Integral)


def _get_display_name(value: Any, argument: str) -> str:
    return value if isinstance(value, str) else argument


def _as_series(frame: pd.DataFrame, value: Any, argument: str) -> pd.Series:
    if isinstance(value, str):
        return frames.get_column(frame, value)
    if isinstance(value, Real) and not isinstance(value, bool):
        if isinstance(value, Integral) and value in frame.columns:
            raise OptionError(
                f"{argument}={value} could be a number or the column of that name. Write {float(value)} for the "
                f"number, or '{value}' for the column."
            )
        return pd.Series(np.full(len(frame), float(value)), index=frame.index)
    if isinstance(value, pd.Series) and not value.index.equals(frame.index):
        raise DataError(f"{argument} is a Series whose index differs from the data's. Pass a column's name.")
    if np.shape(value) != (len(frame),):
        raise OptionError(
            f"{argument} must be a number, the name of a column, or one value for each of the "
            f"{len(frame):,} rows."
        )
    return value if isinstance(value, pd.Series) else pd.Series(np.asarray(value), index=frame.index)


def _raise_if_invalid(
    is_invalid: BoolArray, frame: pd.DataFrame, value: Any, argument: str, problem: str
) -> None:
    if is_invalid.any():
        frames.raise_if_any(
            is_invalid, _as_series(frame, value, argument), _get_display_name(value, argument), problem
        )


def read_values(
    expression: str, frame: pd.DataFrame, family: Family | None
) -> tuple[FloatArray, tuple[Any, ...] | None]:
    """Return the response with NaN where it is missing, and the labels of 0 and 1 if it is categorical."""
    series, name = formulas.evaluate_column(expression, frame), formulas.as_column(expression) or expression
    if series.dtype.kind not in "fiu" and (family is None or family.name == "binomial"):
        is_category = isinstance(series.dtype, pd.CategoricalDtype)
        levels = list(series.cat.categories if is_category else sorted(series.dropna().unique(), key=str))
        if is_category and len(levels) > 2:
            levels = list(series.cat.remove_unused_categories().cat.categories)
        if series.dtype.kind == "b" or (levels and all(isinstance(x, bool | np.bool_) for x in levels)):
            levels = [False, True]
        if blank := [level for level in levels if isinstance(level, str) and not level.strip()]:
            problem = "is blank. Make it missing (NaN), if that is what it means"
            frames.raise_if_any(series.isin(blank).to_numpy(dtype=bool), series, name, problem)
            levels = [level for level in levels if level not in blank]
        if len(levels) == 2:
            codes = pd.Index(levels, dtype=object).get_indexer(series.astype(object))
            return np.where(codes < 0, np.nan, codes), tuple(map(frames.to_python_scalar, levels))
        if len(levels) > 2 and pd.to_numeric(pd.Series(levels, dtype=object), errors="coerce").isna().all():
            raise DataError(
                f"Column {name!r} has {len(levels):,} labels, such as {frames.to_python_scalar(levels[0])!r}, "
                "but no family is "
                "for more than two categories. Merge them into two, or impute them with ek.impute, without family= "
                "and bounds."
            )
    elif labels := frames.get_binary_labels(series):
        raise DataError(
            f"Column {name!r} has the labels {labels[0]!r} and {labels[1]!r}. Use family='binomial'."
        )
    values = frames.as_numbers(series, name)
    frames.raise_if_any(
        np.abs(values) > _MAX_MAGNITUDE,
        series,
        name,
        "is too large to square. Correct it, or change the units",
    )
    if name == expression and formulas.as_column(expression) is None:
        present = frames.find_complete_rows(frame, formulas.find_columns([expression], frame))[0]
        frames.raise_if_any(
            np.isnan(values) & present, series, name, "is undefined. Correct or leave out that row"
        )
        values = np.where(present, values, np.nan)
    return values, None


def read_weights(
    frame: pd.DataFrame,
    frequencies: Any,
    sampling_weights: Any,
    is_selected: BoolArray,
    omitted: dict[str, int],
) -> FloatArray | None:
    """Return either kind of weights. Rows with a missing or zero weight are omitted, as by ``omit_rows``."""
    if frequencies is not None and sampling_weights is not None:
        raise OptionError(
            "weights= and sampling_weights= cannot be combined. Repeat each row by its frequency, and pass "
            "sampling_weights= alone."
        )
    argument, value = (
        ("sampling_weights", sampling_weights) if frequencies is None else ("weights", frequencies)
    )
    if value is None:
        return None
    weights = read_row_values(frame, value, argument)
    _raise_if_invalid(weights < 0, frame, value, argument, "is negative. A weight must be zero or more")
    if frequencies is not None:
        problem = (
            "is not an integer, so it cannot be a frequency for weights=. For survey or inverse-probability "
            "weights, use sampling_weights="
        )
        _raise_if_invalid(weights > np.floor(weights), frame, value, argument, problem)
    for mask, reason in ((np.isnan(weights), "is missing"), (weights == 0, "is zero")):
        omit_rows(is_selected, mask, f"{_get_display_name(value, 'the weight')} {reason}", omitted)
    return weights


def omit_rows(is_selected: BoolArray, mask: BoolArray, reason: str, omitted: dict[str, int]) -> None:
    """Clear ``is_selected`` in place where ``mask`` is set, and add their count to ``omitted[reason]``."""
    if count := int(np.count_nonzero(is_selected & mask)):
        omitted[reason] = omitted.get(reason, 0) + count
        is_selected &= ~mask


def read_bounds(
    frame: pd.DataFrame,
    lower: Any,
    upper: Any,
    is_required: BoolArray,
    names: tuple[str, str] = ("lower", "upper"),
) -> Intervals:
    """Return inclusive bounds for every row. Where ``is_required`` is set, they must be present and ordered."""
    bounds = []
    for value, argument, open_end in zip((lower, upper), names, (-np.inf, np.inf), strict=True):
        if value is None:
            bounds.append(np.broadcast_to(open_end, len(frame)))
            continue
        bounds.append(read_row_values(frame, value, argument, infinite=True))
        problem = (
            f"leaves {argument}= unknown there. Fill it in, with {open_end} if that row has no such bound"
        )
        _raise_if_invalid(is_required & np.isnan(bounds[-1]), frame, value, argument, problem)
        problem = f"no value can meet as {argument}=. Correct it"
        _raise_if_invalid(is_required & (bounds[-1] == -open_end), frame, value, argument, problem)
    if lower is not None and upper is not None:
        reject_crossed_bounds(frame, is_required, (names[0], lower, bounds[0]), (names[1], upper, bounds[1]))
    return bounds[0], bounds[1]


def reject_crossed_bounds(frame: pd.DataFrame, is_required: BoolArray, lower: Bound, upper: Bound) -> None:
    """Raise an error that names both arguments if ``lower`` exceeds ``upper`` where ``is_required`` is set."""
    if len(crossed := np.flatnonzero(is_required & (lower[2] > upper[2]))):
        first, second = (
            f"{argument}={value!r} ({values[crossed[0]]:g})"
            if isinstance(value, str)
            else f"{argument}={values[crossed[0]]:g}"
            for argument, value, values in (lower, upper)
        )
        others = f" (and {len(crossed) - 1:,} more)" if len(crossed) > 1 else ""
        row = frames.to_python_scalar(frame.index[crossed[0]])
        raise DataError(
            f"{first} is above {second} in row {row!r}{others}, so no value satisfies both. Correct one of the two."
        )


def to_half_open(family: Family, bounds: Intervals, trials: FloatArray | None) -> Intervals:
    """Convert inclusive bounds to (lower, upper], with an infinite end wherever the support is tighter."""
    (lower, upper), (minimum, maximum) = bounds, family.support
    if family.discrete:
        lower, upper, minimum = np.ceil(lower) - 1, np.floor(upper), -1.0
        maximum = (1.0 if trials is None else trials) if family.name == "binomial" else maximum  # type: ignore[assignment]
    return np.where(lower <= minimum, -np.inf, lower), np.where(upper >= maximum, np.inf, upper)


def is_empty(family: Family, ranges: Intervals, trials: FloatArray | None) -> BoolArray:
    """Return which half-open intervals contain no value of ``family``. Equal continuous bounds contain one."""
    (lower, upper), (minimum, maximum) = ranges, family.support
    if not family.discrete:
        return (lower > upper) | (upper <= minimum) | (lower >= maximum)
    largest = (1.0 if trials is None else trials) if family.name == "binomial" else maximum
    return (lower >= upper) | (upper < 0) | (lower >= largest)


def _compute_rounding_intervals(
    bounds: Intervals, overlaps: Intervals | tuple[float, float] = (0, 0)
) -> Intervals:
    """Return the interval of real values that round to an integer within the inclusive ``bounds``."""
    return np.ceil(bounds[0]) - 0.5 + overlaps[0], np.floor(bounds[1]) + 0.5 - overlaps[1]


@dataclass(frozen=True)
class Outcome:
    """The response of every row of a frame, with its weights and bounds, independent of the family."""

    name: str
    y: FloatArray
    index: pd.Index
    levels: tuple[Any, ...] | None
    weights: FloatArray | None
    trials: FloatArray | None = None
    bounds: Intervals | None = None
    truncation: Intervals | None = None
    rounded: bool = False
    overlaps: Intervals | None = None
    """For an integer response, the fraction of each bound's unit interval that cannot hold the row's missing value."""
    point_masses: tuple[float, float] = (-np.inf, np.inf)
    """The floor and the ceiling: point masses that represent every latent value beyond them."""
    adjustments: frozenset[str] = frozenset()
    """The names of the transformations that the caller applied before the rows were selected."""

    def __getstate__(self) -> dict[str, Any]:
        # Index labels may be identifiers, so a pickle holds row positions only.
        return vars(self) | {"index": pd.RangeIndex(len(self.index))}

    def is_rounded(self, family: Family) -> bool:
        """Return whether ``family`` models the latent value before it was rounded to an integer."""
        return self.rounded and not family.discrete

    def get_trials(self, family: Family, rows: IndexArray) -> FloatArray | None:
        """Return the numbers of trials in ``rows``. For a bounded score, that is its ceiling."""
        if self.trials is None and family.name == "binomial" and np.isfinite(self.point_masses[1]):
            return np.full(len(rows), self.point_masses[1])
        return None if self.trials is None else self.trials[rows]

    def needs_rounding(self, family: Family) -> bool:
        """Return whether ``family`` is continuous, but its imputed values must be integers."""
        return (self.rounded or self.overlaps is not None) and not family.discrete

    def _convert_bounds(self, family: Family, bounds: Intervals, trials: FloatArray | None) -> Intervals:
        if self.is_rounded(family):
            bounds = _compute_rounding_intervals(bounds)
        return to_half_open(family, bounds, trials)

    def _raise_if_invalid(
        self, is_invalid: BoolArray, rows: IndexArray, values: FloatArray, name: str, problem: str
    ) -> None:
        if is_invalid.any():
            frames.raise_if_any(is_invalid, pd.Series(values, index=self.index[rows]), name, problem)

    def compute_intervals(self, family: Family, rows: IndexArray) -> Intervals:
        """Return the interval (lower, upper] that contains the missing value of each of ``rows``."""
        lower, upper = np.full(len(rows), -np.inf), np.full(len(rows), np.inf)
        for limits, overlaps in ((self.bounds, self.overlaps), (self.truncation, None)):
            if limits is not None:
                bounds = limits[0][rows], limits[1][rows]
                if overlaps is not None and not family.discrete:
                    bounds = _compute_rounding_intervals(bounds, (overlaps[0][rows], overlaps[1][rows]))
                elif self.is_rounded(family):
                    bounds = _compute_rounding_intervals(bounds)
                lower, upper = np.maximum(lower, bounds[0]), np.minimum(upper, bounds[1])
        trials = self.get_trials(family, rows)
        ranges = to_half_open(family, (lower, upper), trials)
        empty = is_empty(family, ranges, trials) | (self.is_rounded(family) & (ranges[0] == ranges[1]))
        if empty.any():
            row = rows[np.argmax(empty)]
            requirement = "integer values here" if self.is_rounded(family) else family.requirement
            raise DataError(
                f"The missing {self.name} in row {frames.to_python_scalar(self.index[row])!r} must satisfy "
                f"{self._describe_binding_limits(row)}, but the {family.name} family gives no such value: it has "
                f"{requirement}. Correct the bounds, or choose another family."
            )
        return ranges

    def _describe_binding_limits(self, row: int) -> str:
        """Return the tightest finite limit on each side of a row, as in "lower=2 and truncate_upper=3"."""
        descriptions = []
        for side, (argument, select) in enumerate((("lower", max), ("upper", min))):
            limits = [
                (bounds[side][row], prefix + argument)
                for prefix, bounds in (("", self.bounds), ("truncate_", self.truncation))
                if bounds is not None and np.isfinite(bounds[side][row])
            ]
            if limits:
                value, name = select(limits)
                descriptions.append(f"{name}={value:g}")
        return " and ".join(descriptions)

    def build_response(self, family: Family, rows: IndexArray) -> Response:
        """Return the kernel's response on ``rows``, of which the censored ones come last."""
        y, trials = self.y[rows], self.get_trials(family, rows)
        observed_count = len(rows) - int(np.count_nonzero(np.isnan(y)))
        hint = "Give trials=" if family.name == "binomial" and trials is None else "Correct it"
        problem = f"the {family.name} family cannot give: it has {family.requirement}. "
        problem += f"{hint}, or choose another family"
        is_in_support = family.is_in_support(
            y[:observed_count], 1.0 if trials is None else trials[:observed_count]
        )
        self._raise_if_invalid(~is_in_support, rows[:observed_count], y[:observed_count], self.name, problem)
        weights = None if self.weights is None else self.weights[rows]
        response = Response(family.kernel, y, trials, weights, None, None)
        if observed_count < len(rows):
            lower, upper = self.compute_intervals(family, rows[observed_count:])
            y[observed_count:] = np.where(lower == upper, lower, np.nan)
            ranges = (
                np.concatenate([np.full(observed_count, -np.inf), lower]),
                np.concatenate([np.full(observed_count, np.inf), upper]),
            )
            response = replace(response, censoring=ranges)
        if self.truncation is not None:
            lower, upper = self.truncation[0][rows], self.truncation[1][rows]
            for outside, limit in (
                (y < lower, "below truncate_lower="),
                (y > upper, "above truncate_upper="),
            ):
                problem = f"is {limit}, outside that row's truncation limits. Correct the value or the limit"
                self._raise_if_invalid(outside, rows, y, self.name, problem)
            if not family.discrete:
                problem = "equals truncate_upper, which leaves no range. Correct it, or leave out that row"
                self._raise_if_invalid(lower == upper, rows, lower, "truncate_lower", problem)
            response = replace(response, truncation=self._convert_bounds(family, (lower, upper), trials))
        if self.is_rounded(family):
            bounds = response.censoring or (y, y)
            rounding_intervals = self._convert_bounds(family, (y, y), None)
            lower, upper = (
                np.where(np.isnan(y), end, rounding_bound)
                for end, rounding_bound in zip(bounds, rounding_intervals, strict=True)
            )
            response = replace(response, y=np.full(len(y), np.nan), censoring=(lower, upper))
        return self._censor_point_masses(family, response, self.y[rows])

    def _censor_point_masses(self, family: Family, response: Response, y: FloatArray) -> Response:
        """Treat values at the floor or the ceiling as censored there."""
        low, high = (
            (y <= self.point_masses[0]) & (not family.discrete or self.point_masses[0] > 0),
            y >= self.point_masses[1],
        )
        if not (low | high).any():
            return response
        bounds = np.full(len(y), self.point_masses[1]), np.full(len(y), self.point_masses[0])
        start, end = to_half_open(
            family,
            _compute_rounding_intervals(bounds) if self.needs_rounding(family) else bounds,
            response.trials,
        )
        lower, upper = response.censoring or (np.full(len(y), -np.inf), np.full(len(y), np.inf))
        lower, upper = (
            np.select([low, high], [-np.inf, start], lower),
            np.select([low, high], [end, np.inf], upper),
        )
        return replace(response, y=np.where(low | high, np.nan, response.y), censoring=(lower, upper))


@dataclass(frozen=True)
class Response:
    """The response as the kernel reads it."""

    kernel: str
    y: FloatArray
    trials: FloatArray | None
    weights: FloatArray | None
    censoring: Intervals | None
    truncation: Intervals | None
