"""The years, months and MMWR weeks of a CDC WONDER export, and which of them are incomplete."""

import datetime
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiknot.frames import BoolArray
from epiknot.readers.arrow_strings import STORED_NUMBER, has_letters
from epiknot.readers.column_parsing import fold_name
from epiknot.readers.table import Table
from epiknot.readers.wonder_lag import LAG, find_lagged_rows

Dates = NDArray[np.datetime64]

_UNITS = ("week", "month", "year")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
# Provisional data are released each Sunday, and end on the Saturday eight days earlier.
_MAX_RELEASE_DELAY = np.timedelta64(14, "D")


@dataclass(frozen=True)
class Metadata:
    """The query parameters and dates in an export's closing notes."""

    parameters: dict[str, str]
    data_end: np.datetime64 | None
    """The last day that provisional data cover, from "Deaths occurring through ..."."""
    query_date: np.datetime64 | None
    """The day of the query, if the database is provisional."""


def find_date(prefix: str, text: str) -> np.datetime64 | None:
    """Return the date, such as "Sep 24, 2024", that follows ``prefix`` in ``text``, in any locale."""
    match = re.search(rf"{prefix} ([a-z]{{3}})[a-z]*\.? (\d\d?), (\d{{4}})", text, re.IGNORECASE)
    if match is None:
        return None
    try:
        return np.datetime64(datetime.date(int(match[3]), _MONTHS.index(match[1].lower()) + 1, int(match[2])))
    except ValueError:
        return None


def read_periods(table: Table, groups: list[str], metadata: Metadata, keep_partial: bool) -> list[str]:
    """Convert the time columns to numbers or dates, and return their names with the shortest unit first."""
    units = {name: unit for unit in _UNITS for name in groups if unit in fold_name(name).split()}
    period_ends = {name: _parse_column(table, name, unit) for name, unit in units.items()}
    names = [name for name, ends in period_ends.items() if not np.isnat(ends).all()]
    if not names:
        return []
    shortest = names[0]
    ends = period_ends[names[0]]
    is_provisional = _find_remark(table, shortest, "provisional")
    exclusions = {f"{shortest!r} is not a date": np.isnat(ends)}
    if not keep_partial:
        exclusions |= _find_incomplete_rows(table, shortest, ends, groups, metadata, is_provisional)
    is_provisional &= ~np.logical_or.reduce(list(exclusions.values()))
    if is_provisional.any():
        table["Provisional"] = pc.if_else(is_provisional, "yes", "no")
    for name in names:
        table[name] = _convert_periods(period_ends[name], units[name])
        table.label_names.discard(name)
        table.number_names.add(name)
    is_kept = np.ones(len(ends), dtype=bool)
    for reason, is_excluded in exclusions.items():
        table.drop_rows(is_excluded[is_kept], reason)
        is_kept &= ~is_excluded
    return names


def _find_incomplete_rows(
    table: Table, name: str, ends: Dates, groups: list[str], metadata: Metadata, is_provisional: BoolArray
) -> dict[str, BoolArray]:
    """Return a row mask for each reason that a period lacks some of its deaths."""
    is_partial = _find_remark(table, name, "partial")
    data_end = metadata.data_end
    if data_end is not None:
        is_partial |= ends > data_end
    elif metadata.query_date is not None:
        data_end = metadata.query_date - _MAX_RELEASE_DELAY
    masks = {"a period that is not over, whose rate is too low; keep_partial=True keeps it": is_partial}
    if data_end is not None:
        reason = (
            f"a period that ends after {data_end - LAG}, inside WONDER's 24-week lag for injury and sudden "
            "deaths, whose rate is too low; keep_partial=True keeps it"
        )
        masks[reason] = (ends > data_end - LAG) & find_lagged_rows(table, groups, metadata.parameters)
    elif is_provisional.any() and find_lagged_rows(table, groups, metadata.parameters).any():
        table.notes.append(
            "WONDER withholds injury and sudden deaths for 24 weeks, and the export's notes do not say when its "
            "data end. Leave out any period that overlaps those weeks."
        )
    return masks


def _find_remark(table: Table, name: str, word: str) -> BoolArray:
    if has_letters(table[name]):
        return table.get_column(name).distinct.match_pattern(f".*{word}.*")
    return np.zeros(len(table.body.rows), dtype=bool)


def _parse_column(table: Table, name: str, unit: str) -> Dates:
    """Return each row's last day, from its code or, as Excel rewrites codes such as 2018/01, from its label."""
    is_mmwr = "mmwr" in fold_name(name)

    def parse_cells(column_name: str) -> Dates:
        distinct = table.get_column(column_name).distinct
        ends = [_parse_period_end(text.lstrip(STORED_NUMBER), unit, is_mmwr) for text in distinct.texts]
        return np.array(ends, dtype="datetime64[D]")[distinct.codes]

    ends = parse_cells(f"{name} Code")
    return np.where(np.isnat(ends), parse_cells(name), ends) if np.isnat(ends).any() else ends


def _parse_period_end(text: str, unit: str, is_mmwr: bool) -> np.datetime64 | None:
    """Return the last day of the period that a code or label names, or None if it names none."""
    if unit == "year":
        if match := re.fullmatch(r"([12]\d{3})(\.0)?( *\(.*)?", text, re.ASCII):
            next_year = int(match[1]) + 1
            return (
                _get_week_end(next_year, 0)
                if is_mmwr
                else np.datetime64(f"{next_year}-01-01") - _to_timedelta(1)
            )
    elif unit == "week":
        if match := re.fullmatch(r"([12]\d{3})(?:/| Week )(\d\d)( .*)?", text, re.ASCII):
            year, week = int(match[1]), int(match[2])
            # Week 99 holds the deaths whose day is not known.
            if week > 0 and (end := _get_week_end(year, week)) <= _get_week_end(year + 1, 0):
                return end
    elif match := re.fullmatch(r"([12]\d{3})/(0[1-9]|1[0-2])", text, re.ASCII):
        return _get_month_end(match[1], int(match[2]))
    elif match := re.fullmatch(rf"({'|'.join(_MONTHS)})[a-z.,]* ([12]\d{{3}})( .*)?", text.lower(), re.ASCII):
        return _get_month_end(match[2], _MONTHS.index(match[1]) + 1)
    return None


def _to_timedelta(count: int) -> np.timedelta64:
    return np.timedelta64(count, "D")


def _get_month_end(year: str, month: int) -> np.datetime64:
    return np.datetime64(f"{year}-01") + np.timedelta64(month, "M") - _to_timedelta(1)


def _get_week_end(year: int, week: int) -> np.datetime64:
    """MMWR weeks end on Saturday, and week 1 contains 4 January."""
    first_end = np.busday_offset(np.datetime64(f"{year}-01-04"), 0, roll="forward", weekmask="Sat")
    return first_end + _to_timedelta(7 * (week - 1))


def _convert_periods(ends: Dates, unit: str) -> pa.Array:
    """Return years as integers, months as their first day, and weeks as their last day, as WONDER labels them."""
    if unit == "year":
        # An MMWR year can end in the first days of January.
        years = pc.year(pa.array(ends - _to_timedelta(7)))
        return years.cast(pa.int64())
    return pa.array((ends.astype("datetime64[M]") if unit == "month" else ends).astype("datetime64[us]"))
