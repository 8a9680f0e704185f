"""Exports of CDC WONDER: labels with their codes, rows of totals, and the query's notes below the data."""

import re

import numpy as np
import pyarrow as pa

from epiknot.errors import DataError
from epiknot.frames import BoolArray
from epiknot.readers.arrow_strings import StringArray, is_blank, match_pattern, to_strings
from epiknot.readers.column_parsing import clean_label, fold_name
from epiknot.readers.suppression import UNKNOWN_BOUNDS, find_case_threshold
from epiknot.readers.table import ColumnRoles, Table
from epiknot.readers.wonder_hidden import find_hidden_bounds, restore_hidden_rows
from epiknot.readers.wonder_periods import Metadata, find_date, read_periods
from epiknot.readers.wonder_rates import add_unreliable_column, restore_rates

KIND = "CDC WONDER"
_SOURCE_FIELDS = ("Dataset", "Query Date", "Suggested Citation")
_SHOW_OPTIONS = ("Show Suppressed", "Show Zero Values")
_STATISTIC = re.compile(r"(?i)(deaths|births|cases|count|population)$|.*\brate\b|% of total")


def is_export(table: Table) -> bool:
    coded_names = [name for name in table.names if name and table.has_column(f"{name} Code")]
    return bool(coded_names) and (fold_name(table.names[0]) == "notes" or table.has_column("Year Code"))


def prepare_rows(table: Table, keep_partial: bool) -> None:
    table.kind = KIND
    metadata = _read_notes(table)
    if table.has_column("Notes"):
        table.drop_rows(_match_sparse_column(table["Notes"], "total"))
        if is_blank(table["Notes"]).all():
            table.drop_column("Notes")
    table.keep_data_rows()
    groups = [name for name in table.names if name and table.has_column(f"{name} Code")]
    for name in groups:
        # If the Notes column was deleted, totals are identified by their blank labels.
        table.drop_rows(is_blank(table[name]) & is_blank(table[f"{name} Code"]), "totals")
    table.label_names = {*groups, *(table.resolve_name(f"{name} Code") for name in groups)}
    table.number_names = set(filter(_STATISTIC.match, table.names)) - table.label_names
    times = read_periods(table, groups, metadata, keep_partial)
    table.roles = ColumnRoles(
        x=times[0] if times else None,
        y=table.find_column_name("Age Adjusted Rate", "Age-Adjusted Rate", "Crude Rate"),
        groups=[name for name in groups if name not in times],
        count=table.find_column_name("Deaths", "Births", "Count"),
    )
    if times and len(table.body.rows) and (bounds := find_hidden_bounds(table, metadata.parameters)):
        restore_hidden_rows(table, times, bounds, is_stated=any(map(metadata.parameters.get, _SHOW_OPTIONS)))
    add_unreliable_column(table)


def derive_statistics(table: Table) -> None:
    """Restore the rates and standard errors of the selected rows, and report any that are provisional."""
    roles = table.roles
    if (
        roles.x
        and table.has_column("Provisional")
        and (is_provisional := match_pattern(table["Provisional"], "yes")).any()
    ):
        first_period = str(np.sort(table.parse_values(roles.x)[is_provisional])[0]).partition("T")[0]
        table.notes.append(f"The figures from {first_period} on are provisional, and may still change.")
    restore_rates(table, [f"{name} Code" for name in roles.groups])
    if table.has_column("Unreliable"):
        # Move the flags after the added standard error column.
        flags = table["Unreliable"]
        table.drop_column("Unreliable")
        table["Unreliable"] = flags
    roles.se = table.find_column_name(f"{roles.y} Standard Error")


def _match_sparse_column(notes: StringArray, pattern: str) -> BoolArray:
    """Return ``match_pattern(notes, pattern)``, faster for a column that is mostly blank."""
    mask = ~is_blank(notes)
    mask[mask] = match_pattern(notes.filter(pa.array(mask)), pattern)
    return mask


def _read_suppressed_bounds(table: Table, notes: str) -> tuple[float, float]:
    """Return the bounds of a suppressed count. WONDER suppresses 1 to 9 deaths or births, and at one time 0 too."""
    if bounds := find_case_threshold(notes):
        return bounds
    if not (table.has_column("Deaths") or table.has_column("Births")):
        return UNKNOWN_BOUNDS
    return 0.0 if re.search(r"(?i)zero to nine|\(0-9\)|\b0-9 (deaths|births|persons)", notes) else 1.0, 9.0


def _read_notes(table: Table) -> Metadata:
    """Drop the closing notes from ``table``, and return the query parameters and dates in them."""
    first_column = to_strings(table.body.columns[0])
    is_note = np.logical_or.accumulate(_match_sparse_column(first_column, "'?---"))
    lines = [clean_label(text) for text in first_column.filter(pa.array(is_note)).to_pylist()]
    if table.names[0] and table.names[0] in lines:
        raise DataError(
            f"Row {table.body.rows[is_note][lines.index(table.names[0])]} starts a second export, below the notes of "
            "the first. Read each export on its own, and combine the frames with pandas.concat."
        )
    table.drop_rows(is_note)
    if not is_note.any():
        table.notes.append("The export lacks WONDER's closing notes. Check that the file was not cut short.")
    parameters = {}
    for block in "\n".join(lines).split("---"):
        block, _, query = block.partition("Query Parameters:")
        name, _, text = " ".join(block.split()).partition(": ")
        if name in _SOURCE_FIELDS:
            table.source[name.capitalize()] = text
        if query:
            entries = [entry.replace("\n", " ") for entry in re.split(r"\n(?=[^\n:]*: )", query.strip())]
            table.source["Query"] = ". ".join(entries)
            parameters = dict(entry.partition(": ")[::2] for entry in entries)
    hidden_kinds = [
        description
        for description, option in (
            ("suppressed counts", "Show Suppressed"),
            ("no events", "Show Zero Values"),
        )
        if f"{option}: False" in lines
    ]
    parameters |= dict(
        line.split(": ", 1) for line in lines if line.startswith(tuple(f"{name}: " for name in _SHOW_OPTIONS))
    )
    if hidden_kinds:
        table.notes.append(
            f"The query hid any rows with {' or '.join(hidden_kinds)}, so a series may lack its lowest values. "
            "Export it with zero and suppressed values shown."
        )
    text = " ".join(lines)
    table.count_bounds["suppressed"] = _read_suppressed_bounds(table, text)
    is_provisional = "provisional" in table.source.get("Dataset", "").lower()
    query_date = find_date("Query Date:", text) if is_provisional else None
    return Metadata(parameters, find_date("Deaths occurring through", text), query_date)
