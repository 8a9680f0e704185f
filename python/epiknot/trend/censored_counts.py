"""Decides which missing responses are censored counts, and refuses a series whose suppressed values are not.

Values are suppressed for being small, so a trend in the remaining ones is biased (Quick 2019).
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from epiknot import censoring, formulas, frames, validation
from epiknot.errors import OptionError
from epiknot.frames import BoolArray, FloatArray
from epiknot.trend.series import SeriesRows, SeriesValidator

MAX_COUNT_BOUND = 1000
CRUDE_RATE = "Crude Rate"
_COUNT_NAMES = ("Deaths", "Births", "Count")
_POPULATION = "Population"
_OTHER_REMEDIES = "use wider groups, or a period in which nothing is suppressed"


@dataclass(frozen=True)
class CensoredCounts:
    """The counts of the series that have suppressed values, in the row order of the input frame."""

    bounds: FloatArray
    """Each row's inclusive lower and upper bound, which are equal for a known count; NaN in other series."""
    is_censored: BoolArray
    scale: FloatArray | None
    """The count for each unit of the response, if that is a crude rate."""

    @property
    def is_affected(self) -> BoolArray:
        """Whether each row belongs to a series with suppressed values."""
        return np.asarray(~np.isnan(self.bounds[:, 0]))

    def attach_to_rows(self, rows: SeriesRows, per: float) -> SeriesRows:
        """Return ``rows`` with their bounds, and with no observed value where the count is censored."""
        bounds = self.bounds[rows.positions]
        if self.scale is not None:
            scale = self.scale[rows.positions]
        else:
            scale = np.ones(len(bounds)) if rows.exposure is None else rows.exposure / per
        observed = np.where(self.is_affected[rows.positions], bounds[:, 0] / scale, rows.observed)
        observed[self.is_censored[rows.positions]] = np.nan
        return replace(rows, observed=observed, count_bounds=bounds, count_scale=scale)


def list_censoring_columns(data: Any, upper: Any) -> list[Any]:
    """Return the columns of ``data`` that :func:`read_censored_counts` may read."""
    names = censoring.list_bound_names(data)
    if names or upper is not None:
        names += [*_COUNT_NAMES, _POPULATION]
    return [*names, upper] if isinstance(upper, str) else names


def find_crude_rate_columns(names: list[Any], response: Hashable | None) -> tuple[str, str] | None:
    """Return the count and population among ``names`` if ``response`` is an export's crude rate."""
    count = next((name for name in _COUNT_NAMES if name in names), None)
    return (count, _POPULATION) if response == CRUDE_RATE and count and _POPULATION in names else None


def read_censored_counts(
    validator: SeriesValidator,
    expression: str,
    *,
    upper: Any,
    se: Any,
    exposure: Any,
    is_count: bool,
    count_remedy: str,
    accepts_crude_rate: bool = False,
) -> CensoredCounts | None:
    """Return the censored counts of the response ``expression``, or None if there are none.

    Call it before the response is read: it fills the censored cells of ``validator.frame``, so that they are not
    omitted as missing. ``count_remedy`` names the arguments that model a count.
    """
    frame = validator.frame
    if upper is None and not censoring.list_bound_names(frame):
        return None
    column = formulas.as_column(expression)
    crude_columns = (
        find_crude_rate_columns(list(frame), column) if accepts_crude_rate and not is_count else None
    )
    count_name = crude_columns[0] if crude_columns else column if is_count else None
    if count_name is None and upper is not None:
        raise OptionError(
            f"upper= is the bound of a missing count, so it needs a column of counts and {count_remedy}."
        )
    is_suppressed = np.zeros(len(frame), dtype=bool)
    for name in [*formulas.find_columns([expression], frame), *([] if se is None else [se])]:
        is_suppressed |= censoring.find_suppressed_rows(frame, name)
    if count_name is None:
        remedy = f"Model the counts behind it with {count_remedy}, or {_OTHER_REMEDIES}"
        name = formulas.get_label(expression)
        _fail_rows(validator, is_suppressed, name, f"and a trend in the rest would be biased. {remedy}")
        return None

    counts = _read_leniently(frame, count_name)
    lower, maximum = censoring.read_bounds(frame, count_name)
    is_missing = frames.get_column(frame, count_name).isna().to_numpy()
    if upper is not None:
        stated = _read_upper(validator, upper)
        is_suppressed |= is_missing & ~np.isnan(stated)
        maximum = np.where(np.isnan(stated), maximum, stated)
    if not (is_suppressed := is_suppressed & validator.is_usable & ~np.isnan(validator.x)).any():
        return None
    is_censored = is_suppressed & is_missing
    maximum = np.floor(maximum)
    _validate_bounds(
        validator, is_censored, count_name, maximum, crude_columns[1] if crude_columns else exposure
    )
    is_censored &= (maximum >= 0) & (maximum <= MAX_COUNT_BOUND)
    # A series that shows a zero does not suppress its zeros.
    lower = np.fmax(np.ceil(lower), _spread_over_series(validator, counts == 0))
    bounds = np.where(
        is_censored[:, None], np.column_stack([np.minimum(lower, maximum), maximum]), counts[:, None]
    )
    is_affected = _spread_over_series(validator, is_suppressed)
    bounds[~is_affected] = np.nan

    validator.frame = frame.copy(deep=False)
    if crude_columns is None:
        _fill_column(validator, count_name, is_censored, maximum)
        return CensoredCounts(bounds, is_censored, None)
    scale = _compute_rate_scale(validator, counts, is_affected, *crude_columns)
    placeholders = np.maximum(bounds[:, 1], 0.5)
    _fill_column(validator, CRUDE_RATE, is_affected, placeholders / scale)
    if se is not None:
        _fill_column(validator, se, is_affected, np.sqrt(placeholders) / scale)
    return CensoredCounts(bounds, is_censored, scale)


def _read_leniently(frame: pd.DataFrame, name: Any) -> FloatArray:
    """Return a column as floats, with NaN for text, which fails only its own series when the column is validated."""
    return frames.as_numbers(
        pd.to_numeric(frames.get_column(frame, name), errors="coerce"), name, infinite=True
    )


def _read_upper(validator: SeriesValidator, upper: Any) -> FloatArray:
    if isinstance(upper, Real):
        return np.full(
            len(validator.frame), float(validation.validate_int("upper", upper, 0, MAX_COUNT_BOUND))
        )
    if not isinstance(upper, str):
        raise OptionError(
            f"upper must be an integer or the name of a column, but got a {type(upper).__name__}."
        )
    return frames.get_numbers(validator.frame, upper)


def _spread_over_series(validator: SeriesValidator, mask: BoolArray) -> BoolArray:
    """Return the rows of each series that has a usable row in ``mask``."""
    return np.isin(validator.codes, validator.codes[mask & validator.is_usable])


def _fail_rows(validator: SeriesValidator, mask: BoolArray, name: Any, problem: str) -> None:
    """Fail each series with a usable row in ``mask``. The row is named by x, since it may not be in the file."""
    rows = np.flatnonzero(mask & validator.is_usable & ~np.isnan(validator.x))
    for series, first, count in zip(
        *np.unique(validator.codes[rows], return_index=True, return_counts=True), strict=True
    ):
        location = f"{validator.axis.name} {validator.axis.format_value(validator.x[rows[first]])}"
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        validator.fail_series(int(series), f"Column {name!r} is suppressed at {location}{others}, {problem}.")


def _validate_bounds(
    validator: SeriesValidator, is_censored: BoolArray, name: Any, maximum: FloatArray, exposure: Any
) -> None:
    problem = "with no known bound. Give the largest count that is suppressed, as in upper=9, or"
    _fail_rows(validator, is_censored & np.isnan(maximum), name, f"{problem} {_OTHER_REMEDIES}")
    problem = f"with a bound that is not from 0 to {MAX_COUNT_BOUND:,}. Correct the bound"
    _fail_rows(validator, is_censored & ((maximum < 0) | (maximum > MAX_COUNT_BOUND)), name, problem)
    is_known = frames.get_column(validator.frame, name).notna().to_numpy()
    problem = "and no count of its series is known. Use wider groups"
    _fail_rows(validator, is_censored & ~_spread_over_series(validator, is_known), name, problem)
    if exposure is not None:
        lacks_exposure = frames.get_column(validator.frame, exposure).isna().to_numpy()
        problem = f"where {exposure!r} is missing too. Fill in that column, or {_OTHER_REMEDIES}"
        _fail_rows(validator, is_censored & lacks_exposure, name, problem)


def _compute_rate_scale(
    validator: SeriesValidator, counts: FloatArray, is_affected: BoolArray, count: str, population: str
) -> FloatArray:
    """Return each population in the unit of the crude rate, a power of 10."""
    frame = validator.frame
    populations = _read_leniently(frame, population)
    problem = "is not a count. Correct it"
    is_invalid = (counts < 0) | np.isinf(counts) | (np.round(counts) < counts) | (np.round(counts) > counts)
    validator.fail_if_any(is_affected & is_invalid, frames.get_column(frame, count), count, problem)
    populations = np.where((populations > 0) & np.isfinite(populations), populations, np.nan)
    with np.errstate(all="ignore"):
        exponents = np.log10(_read_leniently(frame, CRUDE_RATE) * populations / counts)
    exponents = exponents[np.isfinite(exponents)]
    return np.asarray(populations / 10 ** (np.round(np.median(exponents)) if len(exponents) else 5))


def _fill_column(validator: SeriesValidator, name: Any, mask: BoolArray, values: FloatArray) -> None:
    column = frames.get_column(validator.frame, name)
    validator.frame[column.name] = column.astype(np.float64 if column.dtype.kind in "fiu" else object).mask(
        mask, values
    )


def count_censored_rows(rows: SeriesRows) -> int:
    return 0 if rows.count_bounds is None else int(np.count_nonzero(rows.is_censored))


def compute_observed_bounds(rows: SeriesRows) -> FloatArray | None:
    """Return the censored rows' bounds on the scale of ``observed``, with NaN for others; None if there are none."""
    if rows.count_bounds is None or rows.count_scale is None or not rows.is_censored.any():
        return None
    return np.where(rows.is_censored[:, None], rows.count_bounds / rows.count_scale[:, None], np.nan)


def store_working_rows(rows: SeriesRows, working_rows: Mapping[str, Any]) -> SeriesRows:
    """Return ``rows`` with the kernel's working response and weights in the series that have ``count_bounds``."""
    if rows.count_bounds is None or len(working_rows["response"]) == 0:
        return rows
    columns: dict[str, Any] = {
        "response": rows.response.copy(),
        "sqrt_weight": rows.sqrt_weight.copy(),
        "missing_information": np.zeros(len(rows.x)),
    }
    for name, values in columns.items():
        values[~np.isnan(rows.count_bounds[:, 0])] = working_rows[name]
    return replace(rows, **columns)
