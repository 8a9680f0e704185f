"""Checks for inputs that can be fitted but probably do not mean what the options say."""

import re

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, DataWarning, warn
from epiknot.readers.column_parsing import fold_name

# The serial dates of spreadsheets for 1950 and 2050.
_SERIAL_DATE_RANGE = (18_264, 54_789)
_TIME_COLUMN_NAME = re.compile(r"dat[eau]|day|week|month|year|period|time|fecha|jahr|ann[eéo]|a[nñ]o\b", re.I)
_DATE_REMEDY = "Write the dates like 2020-03-31 or 2020-03"


def check_labels(frame: pd.DataFrame, name: str, x: str) -> None:
    """Raise DataError if two labels of column ``name`` look like spellings of one series; warn of blank labels.

    Labels such as "AA" and "Aa" that share an x value and have similar row counts are two series.
    """
    labels_by_key: dict[str, str] = {}
    for text in frame[name].cat.categories.tolist():
        other = labels_by_key.setdefault(fold_name(text).rstrip("."), text)
        if other != text:
            minority_rows, majority_rows = sorted(
                (frame.loc[frame[name] == label] for label in (text, other)), key=len
            )
            if (
                2 * len(minority_rows) < len(majority_rows)
                or not minority_rows[x].isin(majority_rows[x]).any()
            ):
                raise DataError(
                    f"Column {name!r} has {minority_rows[name].iloc[0]!r} in row {minority_rows.index[0]}, "
                    f"but {majority_rows[name].iloc[0]!r} in row {majority_rows.index[0]}. "
                    "Use one spelling if they are one group; if not, rename one."
                )
    if len(blank_rows := frame.index[frame[name].isna()]):
        warn(
            f"Column {name!r} is blank in {len(blank_rows):,} rows, from row {blank_rows[0]}. "
            "To use them, write the label in every row.",
            DataWarning,
        )


def check_x(x: pd.Series) -> None:
    """Raise DataError, or warn, if ``x`` looks like dates coded as numbers or like two-digit years."""
    if x.dtype.kind == "M" or len(x) == 0:
        return
    distinct_x = np.sort(x.unique())
    all_rows = np.ones(len(x), dtype=bool)
    has_time_name = _TIME_COLUMN_NAME.search(str(x.name))
    # As in 2020.03, 202003 and 20200331: the year, then a month, quarter or week, or a month and day.
    for scale, max_suffix in ((1, 53), (100, 53), (10_000, 1231)):
        years, suffixes = np.divmod(np.round(distinct_x * (100 if scale == 1 else 1), 6), max(scale, 100))
        is_coded = (
            1900 <= years[0] <= years[-1] < 2100 and np.isin(suffixes, np.arange(1, max_suffix + 1)).all()
        )
        if is_coded and (scale > 1 or (len(set(suffixes)) >= 4 and years[0] < years[-1])):
            frames.raise_if_any(
                all_rows, x, x.name, f"looks like a year with a month or week joined to it. {_DATE_REMEDY}"
            )
    if _SERIAL_DATE_RANGE[0] < distinct_x[0] <= distinct_x[-1] < _SERIAL_DATE_RANGE[1]:
        problem = f"looks like a spreadsheet's serial date. {_DATE_REMEDY}"
        if has_time_name:
            frames.raise_if_any(all_rows, x, x.name, problem)
        warn(f"Column {x.name!r} {problem}, if they are dates.", DataWarning)
    steps = np.diff(distinct_x)
    if len(steps) >= 4 and steps.max() > max(steps.sum() / 2, 10 * np.median(steps)):
        before, after = distinct_x[steps.argmax() :][:2]
        description = (
            f"Column {x.name!r} jumps from {before:g} to {after:g}, more than all its other steps combined."
        )
        has_two_digit_years = distinct_x[-1] == 99 and distinct_x[0] == 0
        if has_time_name and (
            has_two_digit_years or (1900 <= np.median(distinct_x) < 2100 and steps.max() > 300)
        ):
            raise DataError(f"{description} Write each year with its four digits.")
        warn(f"{description} Check for a typing error, or for years of two digits.", DataWarning)


def check_repeats(frame: pd.DataFrame, x: str, key_columns: list[str]) -> None:
    """Warn of duplicate x values, which segmented and okls pool and which may indicate a missing --by."""
    rows = frame[[x, *key_columns]].dropna()
    if (is_duplicate := rows.duplicated()).any():
        warn(
            f"{is_duplicate.sum():,} rows, from row {is_duplicate.idxmax()}, repeat a value of {x!r} and are "
            "fitted as part of one series. If they are other groups, ages or totals, "
            "give --by, --factor, --age or --where.",
            DataWarning,
        )


def check_counts(y: pd.Series) -> None:
    """Raise DataError if ``y`` is a rate, which --population would divide a second time."""
    if y.dtype.kind == "f" and "rate" in re.split(r"\W", fold_name(y.name)):
        problem = "is a rate, not a count. Name the events with --y, or leave out --population"
        frames.raise_if_any((y % 1 > 0).to_numpy(), y, y.name, problem)
