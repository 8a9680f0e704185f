"""Exports of SEER*Stat: labels under a header, or numeric codes with a dictionary file."""

import configparser
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiknot.errors import DataError
from epiknot.frames import BoolArray
from epiknot.readers.arrow_strings import contains_any, is_blank, to_strings
from epiknot.readers.column_parsing import clean_label, fold_name
from epiknot.readers.decoding import convert_to_utf8
from epiknot.readers.formats import read_bytes
from epiknot.readers.sheet import Sheet
from epiknot.readers.suppression import UNKNOWN_BOUNDS, find_case_threshold
from epiknot.readers.table import ColumnRoles, Table

KIND = "SEER*Stat"
_DELIMITERS = {"tab": "\t", "comma": ",", "semi-colon": ";", "semicolon": ";", "space": " "}
_RATES = ("Age-Adjusted Rate", "Crude Rate", "Rate")
_MAX_FOOTNOTES = 20
_STATISTICS = (
    *_RATES,
    "Standard Error",
    "Lower Confidence Interval",
    "Upper Confidence Interval",
    "Count",
    "Population",
)


@dataclass(frozen=True)
class Dictionary:
    """The variable names, value labels and export options in a .dic file."""

    path: Path
    names: list[str]
    formats: dict[str, dict[str, str]]
    """For each grouping variable, the label of each code."""
    options: dict[str, str]
    system: dict[str, str]
    text: str
    """The whole file, whose footnotes may state the suppression threshold."""

    @classmethod
    def from_file(cls, path: Path, encoding: str | None) -> Dictionary:
        parser = configparser.ConfigParser(
            delimiters=["="], interpolation=None, strict=False, allow_no_value=True
        )
        try:
            lines = convert_to_utf8(read_bytes(path), encoding)[0].decode().splitlines()
            parser.read_file(map(str.strip, lines), path.name)
        except configparser.Error as error:
            raise DataError(f"{path.name} is not a SEER*Stat dictionary. Export it again.") from error
        sections = {
            name: {key: value or "" for key, value in parser[name].items()} for name in parser.sections()
        }
        variable_sections = [entries for entries in sections.values() if "var1name" in entries]
        if not variable_sections or "Export Options" not in sections:
            raise DataError(f"{path.name} lists no variables or no export options. Export it again.")
        names = [
            [name for key, name in entries.items() if re.fullmatch(r"var\d+name", key)]
            for entries in variable_sections
        ]
        if len(names) > 1:
            raise DataError(f"{path.name} describes {len(names)} kinds of page. Export one kind at a time.")
        formats = {name[7:]: codes for name, codes in sections.items() if name.startswith("Format=")}
        return cls(
            path, names[0], formats, sections["Export Options"], sections.get("System", {}), "\n".join(lines)
        )

    @property
    def delimiter(self) -> str | None:
        return _DELIMITERS.get(self.options.get("field delimiter", "").lower())

    def find_data_file(self) -> Path:
        """Return the data file in the dictionary's directory, with the same stem or the recorded name."""
        recorded = re.split(r"[\\/]", self.system.get("output filename", ""))[-1]
        for name in (*(self.path.stem + suffix for suffix in (".txt", ".TXT", ".gz", ".txt.gz")), recorded):
            if os.path.isfile(path := self.path.parent / name):
                return path
        raise DataError(
            f"The data of {self.path.name} are not beside it. Give the data file, and dictionary=."
        )

    def name_columns(self, sheet: Sheet) -> Sheet:
        width = int(np.median(sheet.widths)) if len(sheet.rows) else 0
        if width != len(self.names):
            raise DataError(
                f"{self.path.name} describes {len(self.names)} columns, but the data have {width}. "
                "Use the dictionary that was exported with them."
            )
        has_header = self.options.get("variable names included", "").lower() == "true"
        return replace(sheet.select_rows(slice(int(has_header), None)), header=self.names)


def find_dictionary(path: Path) -> Path | None:
    if path.suffix.lower() not in (".txt", ".gz"):
        return None
    stem = path.stem.removesuffix(".txt")
    return next(
        (
            candidate
            for suffix in (".dic", ".DIC")
            if os.path.isfile(candidate := path.parent / (stem + suffix))
        ),
        None,
    )


def is_export(table: Table) -> bool:
    last = [fold_name(name) for name in table.names if name][-2:]
    return last == ["count", "population"] and any(
        fold_name(name).endswith(("adjusted rate", "crude rate")) for name in table.names
    )


def prepare_rows(table: Table, dictionary: Dictionary | None) -> None:
    table.kind = KIND
    footnotes = to_strings(table.body.columns[0][-_MAX_FOOTNOTES:]).to_pylist()
    notes = ". ".join([*footnotes, dictionary.text if dictionary else ""])
    table.count_bounds["suppressed"] = find_case_threshold(notes) or UNKNOWN_BOUNDS
    table.drop_rows(_find_flag_legends(table))
    table.keep_data_rows()
    names = [name for name in table.names if name]
    variables = set(map(clean_label, dictionary.formats)) if dictionary else set()
    # A rate session can name its rate in other ways, such as "Delay-Adjusted Rate".
    rates = [name for name in names if fold_name(name).endswith(" rate") and name not in variables]
    statistics = {table.resolve_name(name) for name in _STATISTICS if table.has_column(name)} | set(rates)
    groups = names[: min(map(names.index, statistics), default=0)]
    if dictionary is not None:
        if database := dictionary.system.get("database name"):
            table.source["Database"] = database
        formats = {
            clean_label(name): codes
            for name, codes in dictionary.formats.items()
            if clean_label(name) in names
        }
        groups = list(formats) or groups
        if dictionary.options.get("variable format", "").lower() == "numeric":
            for name, codes in formats.items():
                _decode_labels(table, name, codes)
    for name in [
        name
        for name in names
        if name not in groups and contains_any(table.get_column(name).raw_cells, "#*^~+")
    ]:
        # Footnote marks stand beside a statistic, or in place of one that is not shown.
        texts = pc.replace_substring_regex(table[name], r"^[#*^~]?(-?[\d.,]*\d%?) ?[#*^~]*$", r"\1")
        texts = pc.replace_substring_regex(texts, r"^\^$", "Suppressed")
        table[name] = pc.replace_substring_regex(texts, r"^[~+#]$", "Not calculated")
    year = next((name for name in groups if _read_years(table, name)), None)
    groups = [name for name in groups if name != year]
    table.label_names, table.number_names = set(groups), statistics | ({year} if year else set())
    table.count_names = {
        table.resolve_name(name) for name in ("Count", "Population") if table.has_column(name)
    }
    rate = table.find_column_name(*_RATES, *rates)
    error = table.find_column_name("Standard Error") if rate else None
    table.roles = ColumnRoles(year, rate, error, groups, table.find_column_name("Count"))
    _mark_unflagged_cells(table, [*rates, *filter(None, [rate, table.roles.count])])


def _find_flag_legends(table: Table) -> BoolArray:
    """Return the footnotes that explain the flag ^, which marks a suppressed statistic."""
    first_column = to_strings(table.body.columns[0])
    return np.asarray(pc.match_substring_regex(first_column, r"^\^ +[A-Za-z]"))


def _mark_unflagged_cells(table: Table, names: list[str]) -> None:
    """Mark as suppressed the blanks of the columns ``names`` in rows with a population.

    Without flags, SEER*Stat writes its missing character. Any statistic can be calculated from a positive population.
    """
    if not table.has_column("Population"):
        return
    has_population = table.get_column("Population").match_shape(r"\x01?[1-9].*")
    for name in dict.fromkeys(names):
        if (is_unflagged := table.get_column(name).match_shape(r"|\.|na") & has_population).any():
            table[name] = pc.if_else(is_unflagged, "Suppressed", table[name])


def _decode_labels(table: Table, name: str, codes: dict[str, str]) -> None:
    indices = pc.index_in(table[name], pa.array(list(codes), pa.string()))
    unknown = np.asarray(indices.is_null()) & ~is_blank(table[name])
    table.get_column(name).raise_if_any(
        unknown, "the dictionary does not list. Use the one that was exported with the data"
    )
    texts = pa.array([clean_label(text.strip('" ')) for text in codes.values()], pa.string())
    table[name] = texts.take(indices).fill_null("")


def _read_years(table: Table, name: str) -> bool:
    """Return True if ``name`` is a column of calendar years, and drop its totals, such as 1975-2020."""
    distinct = table.get_column(name).distinct
    is_year = distinct.match_pattern(r"\x01?(19|20)\d\d")
    is_span = distinct.match_pattern(r"\d{4} ?(- ?\d{2,4}|\+)|all( years)?")
    is_other = ~(is_year | is_span | is_blank(table[name]))
    # Labels such as "Unknown" do not disqualify a variable that is named as a year.
    if not is_year.any() or (is_other.any() and "year" not in fold_name(name)):
        return False
    # Periods such as 2010-2014 and 2015-2019, followed by 2020, are not totals of that year.
    spans = (re.fullmatch(r"(\d{4}) ?- ?(\d{4})", text) for text in distinct.texts)
    years = {distinct.texts[code][-4:] for code in np.unique(distinct.codes[is_year])}
    period_count = sum(not any(span[1] <= year <= span[2] for year in years) for span in spans if span)
    if period_count > len(years):
        return False
    for mask, reason in ((is_span, "totals over several years"), (is_other[~is_span], "no calendar year")):
        if mask.any():
            table.drop_rows(mask, f"{reason}, such as {table[name][mask.argmax()].as_py()!r}")
    return True
