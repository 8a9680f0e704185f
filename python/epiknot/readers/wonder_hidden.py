"""Restoration of the rows that CDC WONDER leaves out of an export, which are those with the fewest events."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.special import pdtr

from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.readers.arrow_strings import CellArray, is_text, match_pattern, to_strings
from epiknot.readers.sheet import validate_shape
from epiknot.readers.suppression import UNKNOWN_BOUNDS
from epiknot.readers.table import Table

_HIDDEN_MARKER = "Hidden"
_UNBOUNDED_MARKER = "*"
# A row may also be absent because it was deleted. It is bounded only if, at the mean of its series' smallest known
# count, a hidden count has at least this Poisson probability: for a bound of 9, up to a count of 32.
_MIN_HIDDEN_PROBABILITY = 1e-6


def find_hidden_bounds(table: Table, parameters: Mapping[str, str]) -> tuple[float, float] | None:
    """Return the bounds of a hidden row's count, or None if the export hides nothing.

    Without the query's ``parameters``, the export may hide whichever of zero and suppressed counts it does not show.
    """
    lower, upper = table.count_bounds["suppressed"]
    counts, shows_suppressed = np.empty(0), False
    if table.roles.count:
        counts = _read_plain_numbers(table, table.roles.count)
        # National counts under 10 are not suppressed in some databases.
        shows_suppressed = bool(((counts > 0) & (counts <= upper)).any()) or bool(
            np.isnan(counts).any() and match_pattern(table[table.roles.count], "suppressed").any()
        )
    is_unstated = "Show Suppressed" not in parameters and "Show Zero Values" not in parameters
    hides_suppressed = not shows_suppressed and (is_unstated or parameters.get("Show Suppressed") == "False")
    hides_zeros = not (counts == 0).any() and (is_unstated or parameters.get("Show Zero Values") == "False")
    if not (hides_suppressed or hides_zeros):
        return None
    return 0.0 if hides_zeros else lower, upper if hides_suppressed else 0.0


def restore_hidden_rows(
    table: Table, times: list[str], bounds: tuple[float, float], *, is_stated: bool
) -> None:
    """Append a row for each period that a series lacks. ``is_stated`` is whether the notes say that rows are hidden."""
    x = table.parse_values(times[0])
    periods, is_declared, is_common = _list_periods(table, x)
    series = table.factorize_rows([f"{name} Code" for name in table.roles.groups])
    series_count = int(series.max()) + 1
    validate_shape(series_count * len(periods), 1)
    is_present = np.zeros((series_count, len(periods)), dtype=bool)
    is_present[series, periods.searchsorted(x)] = True
    if is_present.all():
        return
    is_inside = np.logical_or.accumulate(is_present, axis=1)
    is_inside &= np.logical_or.accumulate(is_present[:, ::-1], axis=1)[:, ::-1]
    is_small = _find_small_series(table, series, series_count, bounds[1])
    is_expected = (is_inside | is_declared) & is_stated | (is_inside | is_declared | is_common) & is_small[
        :, None
    ]
    new_series, new_periods = np.nonzero(is_expected & ~is_present)
    if len(new_series) == 0:
        return
    validate_shape(len(x) + len(new_series), len(table.body.columns))
    table.count_bounds |= {_HIDDEN_MARKER.lower(): bounds, _UNBOUNDED_MARKER.lower(): UNKNOWN_BOUNDS}
    markers = pc.if_else(is_small[new_series], _HIDDEN_MARKER, _UNBOUNDED_MARKER)
    cells: dict[str, CellArray] = dict.fromkeys(table.number_names, markers)
    series_rows = np.unique(series, return_index=True)[1][new_series]
    for name in table.label_names:
        cells[name] = table[name].take(series_rows)
    cells |= _build_time_cells(table, times, x, periods[new_periods])
    note = f"The export lacks {len(new_series):,} rows, as WONDER hides those with the fewest events. They were added"
    if population := table.find_column_name("Population"):
        times_as_floats = (values.astype(np.float64) for values in (x, periods[new_periods]))
        estimates = _interpolate_populations(
            _read_plain_numbers(table, population), series, new_series, *times_as_floats
        )
        cells[population] = pa.array(estimates, mask=np.isnan(estimates))
        note += " with interpolated populations"
    _append_rows(table, cells, len(new_series))
    table.notes.append(f"{note}. Export with zero and suppressed values displayed to avoid this.")


def _read_plain_numbers(table: Table, name: str) -> FloatArray:
    """Return the integers of the column ``name``, and NaN for other cells: no row may yet cause an error."""
    texts = pc.replace_substring_regex(table[name], r"^\x01|[,.](\d{3})\b", r"\1")
    is_integer = pc.match_substring_regex(texts, r"^\d{1,15}(\.0)?$")
    return np.asarray(pc.if_else(is_integer, texts, None).cast(pa.float64()).to_numpy(zero_copy_only=False))


def _find_small_series(table: Table, series: IndexArray, series_count: int, upper: float) -> BoolArray:
    """Return which series have counts small enough that another could be ``upper`` or less."""
    if not table.roles.count:
        return np.zeros(series_count, dtype=bool)
    smallest = np.full(series_count, np.inf)
    np.minimum.at(smallest, series, np.nan_to_num(_read_plain_numbers(table, table.roles.count)))
    return np.asarray(pdtr(upper, smallest) > _MIN_HIDDEN_PROBABILITY)


def _list_periods(table: Table, x: NDArray[Any]) -> tuple[NDArray[Any], BoolArray, BoolArray]:
    """Return the query's periods, and masks of those that are final by its notes and by the exported rows."""
    listed_years, final_years, partial_years = _read_declared_years(table.source)
    distinct_x = np.unique(x)
    years = [*final_years, *_get_years(distinct_x[[0, -1]]).tolist()]
    if x.dtype.kind == "M":
        days = np.arange(np.datetime64(f"{min(years)}-01-01"), np.datetime64(f"{max(years) + 1}-01-01"))
        if (distinct_x.astype("datetime64[M]") == distinct_x).all():
            periods = days[days.astype("datetime64[M]") == days]
        else:
            periods = days[(days - distinct_x[0].astype(days.dtype)).astype(np.int64) % 7 == 0]
    else:
        periods = np.arange(min(years), max(years) + 1)
    period_years = _get_years(periods)
    is_selected = (np.isin(period_years, listed_years) | (not listed_years)) & ~np.isin(
        period_years, partial_years
    )
    periods = np.union1d(periods[is_selected].astype(x.dtype), distinct_x)
    final_x = x[~match_pattern(table["Provisional"], "yes")] if table.has_column("Provisional") else x
    return periods, np.isin(_get_years(periods), final_years), np.isin(periods, final_x)


def _get_years(periods: NDArray[Any]) -> NDArray[np.int64]:
    if periods.dtype.kind == "M":
        return periods.astype("datetime64[Y]").astype(np.int64) + 1970
    return periods.astype(np.int64)


def _read_declared_years(source: Mapping[str, str]) -> tuple[list[int], list[int], list[int]]:
    """Return the query's listed years, its (or else the dataset's) whole and final years, and its partial ones."""
    if match := re.search(r"(?<![\w-])Year(?:/Month|/Week)?: (.*?)(?:\. [A-Z]|$)", source.get("Query", "")):
        entries = [entry.strip() for entry in match[1].split(";")]
        listed_years = [int(year) for year in re.findall(r"\b[12]\d{3}\b", match[1])]
        whole_years = [int(entry[:4]) for entry in entries if re.fullmatch(r"[12]\d{3}( \(.*)?", entry)]
        final_years = [int(entry) for entry in entries if re.fullmatch(r"[12]\d{3}", entry)]
        return listed_years, final_years, sorted(set(listed_years) - set(whole_years))
    if match := re.search(r"\b([12]\d{3}) ?- ?([12]\d{3})\b", source.get("Dataset", "")):
        return [], list(range(int(match[1]), int(match[2]) + 1)), []
    return [], [], []


def _build_time_cells(
    table: Table, times: list[str], x: NDArray[Any], new_x: NDArray[Any]
) -> dict[str, CellArray]:
    """Return the time columns of the new rows: those of a row of the same period, or else what the period implies."""
    distinct_x, first_rows = np.unique(x, return_index=True)
    indices = distinct_x.searchsorted(new_x).clip(max=len(distinct_x) - 1)
    donors = pa.array(first_rows[indices], mask=distinct_x[indices] != new_x)
    names = [*times, *(table.resolve_name(f"{name} Code") for name in times)]
    names += ["Provisional"] if table.has_column("Provisional") else []
    cells = {name: table.get_column(name).raw_cells.take(donors) for name in names}
    for name in times:
        is_year = pa.types.is_integer(cells[name].type)
        if is_year or name == times[0]:
            implied = pa.array(_get_years(new_x) if is_year else new_x)
            cells[name] = pc.coalesce(cells[name], implied.cast(cells[name].type))
            code = table.resolve_name(f"{name} Code")
            if is_year:
                cells[code] = pc.coalesce(cells[code], implied.cast(cells[code].type))
    return cells


def _interpolate_populations(
    populations: FloatArray, series: IndexArray, new_series: IndexArray, x: FloatArray, new_x: FloatArray
) -> FloatArray:
    """Interpolate each series' log population in time, and extrapolate it at the series' average growth."""
    known = pd.DataFrame({"series": series, "x": x, "value": populations})[populations > 0].sort_values("x")
    known = known.assign(value=np.log(known.value), known_x=known.x)
    new_rows = pd.DataFrame({"series": new_series, "x": new_x}).sort_values("x")
    before, after = (
        pd.merge_asof(new_rows, known, on="x", by="series", direction=direction)
        .set_index(new_rows.index)
        .sort_index()
        for direction in ("backward", "forward")
    )
    groups = known.groupby("series")
    spans = groups.last() - groups.first()
    average_growth = (spans.value / spans.x).fillna(0).reindex(new_series).to_numpy()
    growth = ((after.value - before.value) / (after.known_x - before.known_x)).to_numpy()
    nearest = before.fillna(after)
    values = nearest.value + np.where(np.isnan(growth), average_growth, growth) * (new_x - nearest.known_x)
    with np.errstate(over="ignore"):
        estimates = np.exp(values.to_numpy()).round()
    return np.where(estimates < 1e15, estimates, np.nan)


def _append_rows(table: Table, cells: Mapping[str, CellArray], row_count: int) -> None:
    """Append ``row_count`` rows, numbered from the last, which are blank except for ``cells``."""
    body = table.body
    columns = []
    for name, column in zip(table.names, body.columns, strict=True):
        added = cells.get(name, pa.nulls(row_count, column.type))
        if added.type != column.type:
            column, added = to_strings(column), to_strings(added)
        columns.append(pa.concat_arrays([column, added.fill_null("") if is_text(added) else added]))
    rows = np.r_[body.rows, body.rows[-1] + 1 + np.arange(row_count)]
    table.replace_body(
        replace(body, columns=columns, rows=rows, widths=np.r_[body.widths, np.full(row_count, len(columns))])
    )
