"""Parsing of a column's cells as labels, dates, or numbers with either decimal mark."""

import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from epiknot import frames
from epiknot.dates import parse_local_dates
from epiknot.errors import DataError
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.readers import arrow_strings
from epiknot.readers.arrow_strings import STORED_NUMBER, CellArray, DistinctStrings, StringArray

FORMULA_ERROR_PATTERN = r"#(n/a|(div/0|value|num|ref|null|spill|calc)!|name\?)|err:\d{3}"
"""A spreadsheet's error values."""
SUPPRESSED_PATTERN = r"\*+|suppressed|unreliable|hidden|(<=?|≤) ?\d[\d.,]*"
"""The markers of small-cell suppression."""
# A dash is not among these: many statistical tables use it for zero.
_MISSING_PATTERN = (
    r"|\.+|…|:|n/?a|n\.a\.|nan|null|missing|not (applicable|available|calculated)"
    rf"|{FORMULA_ERROR_PATTERN}|{SUPPRESSED_PATTERN}"
)
_SAMPLE_SIZE = 200
_DIGITS = re.compile(r"(\d{1,18})")
_UNDER_PREFIX = re.compile(r"^(<|under) ?(?=\d)")
_GROUP_SEPARATORS = "[ '\u2019\xa0\u2009\u202f]"
# The candidate formats for each date pattern.
_DATE_FORMATS = {
    r"\d{4}[-/]\d\d([-/]\d\d([ T].*)?)?": ["ISO8601"],
    r"\d\d?/\d\d?/\d{4}": ["%d/%m/%Y", "%m/%d/%Y"],
    r"\d\d?-\d\d?-\d{4}": ["%d-%m-%Y", "%m-%d-%Y"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"(\d\d?[ -])?[A-Za-z]{3,9}( \d\d?,)?[ -]\d{4}": ["mixed"],
}


def _build_number_pattern(mark: str, separator: str) -> str:
    grouped = (
        rf"[1-9]\d?({separator}\d\d)+{separator}\d{{3}}"
        rf"|[1-9]\d{{0,2}}(({separator}\d{{3}})+|({_GROUP_SEPARATORS}\d{{3}})+)"
    )
    ungrouped = rf"(\d+({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"
    return rf"[+\-\u2212]?({ungrouped}|({grouped})({mark}\d*)?){_GROUP_SEPARATORS}?%?"


_NUMBER_PATTERNS = {".": _build_number_pattern(r"\.", ","), ",": _build_number_pattern(",", r"\.")}


def is_number(text: str) -> bool:
    return bool(re.fullmatch(rf"{STORED_NUMBER}.*|[+-]?[.,]*\d[\d.,]*", text))


def clean_label(text: str) -> str:
    """Return ``text`` in NFC, with control characters and runs of whitespace replaced by one space."""
    if not (text.isascii() and text.isprintable()):
        text = re.sub(r"[\x00-\x1f\x7f-\x9f\u200b]", " ", unicodedata.normalize("NFC", text))
    return " ".join(text.split())


def fold_name(text: Any) -> str:
    """Return a comparison key for ``text`` that ignores case, spacing and underscores."""
    return " ".join(
        unicodedata.normalize("NFKC", clean_label(str(text))).casefold().replace("_", " ").split()
    )


def clean_labels(cells: StringArray) -> StringArray:
    """Apply ``clean_label`` to each cell."""
    data = arrow_strings.get_bytes(cells)
    spaces = data == ord(" ")
    if arrow_strings.is_within_range(data, " ", "~") and not (spaces[1:] & spaces[:-1]).any():
        return cells
    return DistinctStrings(cells).map_values(clean_label)


def to_categorical(cells: StringArray) -> pd.Categorical:
    """Return ``cells`` as a categorical in natural sort order (2 before 10), with blanks as missing."""
    distinct = DistinctStrings(clean_labels(cells))
    levels = pd.Index(sorted(filter(None, distinct.texts), key=_get_natural_sort_key))
    return pd.Categorical.from_codes(levels.get_indexer(distinct.texts)[distinct.codes], levels)


def _get_natural_sort_key(text: str) -> tuple[list[Any], str]:
    parts: list[Any] = _DIGITS.split(_UNDER_PREFIX.sub("0 ", text.casefold()))
    parts[1::2] = map(int, parts[1::2])
    return parts, text


@dataclass(frozen=True)
class CellColumn:
    """A column's unparsed cells and their row numbers, with cached results of parsing them."""

    name: str
    raw_cells: CellArray
    rows: IndexArray
    missing_markers: Collection[str] = ()

    @cached_property
    def cells(self) -> StringArray:
        return arrow_strings.to_strings(self.raw_cells)

    @cached_property
    def distinct(self) -> DistinctStrings:
        return DistinctStrings(self.cells)

    @cached_property
    def _shapes(self) -> DistinctStrings:
        return DistinctStrings(arrow_strings.mask_digits(self.cells))

    def match_shape(self, pattern: str) -> BoolArray:
        """Return a mask of the cells that match ``pattern``, which may distinguish no digits except a leading 0."""
        return self._shapes.match_pattern(pattern)

    @cached_property
    def _head(self) -> CellColumn:
        return CellColumn(
            self.name, self.raw_cells[:_SAMPLE_SIZE], self.rows[:_SAMPLE_SIZE], self.missing_markers
        )

    @property
    def _sample(self) -> CellColumn:
        return self if len(self.rows) <= _SAMPLE_SIZE else self._head

    @cached_property
    def is_missing(self) -> BoolArray:
        if not self.missing_markers:
            return self.match_shape(_MISSING_PATTERN)
        is_marker = pc.is_in(
            pc.utf8_lower(pc.utf8_ltrim(self.cells, STORED_NUMBER)),
            pa.array([text.strip().lower() for text in self.missing_markers], pa.string()),
        )
        return self.match_shape(_MISSING_PATTERN) | np.asarray(is_marker)

    @property
    def time_zone(self) -> str | None:
        return getattr(self.raw_cells.type, "tz", None)

    @cached_property
    def rounding_errors(self) -> FloatArray:
        """Half a unit in each cell's last printed decimal; 0 for a number with an exponent."""
        matches = (re.fullmatch(r".*?\d(?:[.,](\d*))?", shape) for shape in self._shapes.texts)
        errors = [
            0.5 * 0.1 ** len(match[1] or "") if match and "e" not in match[0].lower() else 0.0
            for match in matches
        ]
        return np.array(errors)[self._shapes.codes]

    @cached_property
    def is_stored(self) -> BoolArray:
        return self.match_shape(f"{STORED_NUMBER}.*")

    @cached_property
    def parseable_masks(self) -> dict[str, BoolArray]:
        """For each decimal mark, a mask of the cells that parse with it."""
        is_exempt = self.is_missing | self.is_stored
        return {mark: self.match_shape(pattern) | is_exempt for mark, pattern in _NUMBER_PATTERNS.items()}

    def find_decimal_marks(self) -> list[str]:
        """Return the decimal marks with which every cell parses."""
        if not arrow_strings.is_text(self.raw_cells) or arrow_strings.is_within_range(
            arrow_strings.get_bytes(self.cells), "0", "9"
        ):
            return list(_NUMBER_PATTERNS)
        return (
            [mark for mark, mask in self.parseable_masks.items() if mask.all()]
            if self._sample.is_parseable
            else []
        )

    @property
    def is_parseable(self) -> bool:
        return bool((self.parseable_masks["."] | self.parseable_masks[","]).all())

    @cached_property
    def date_pattern(self) -> str | None:
        """The date pattern that most non-missing cells match, or None."""
        non_missing_count = np.count_nonzero(~self.is_missing)
        return next(
            (
                pattern
                for pattern in _DATE_FORMATS
                if 2 * np.count_nonzero(self.match_shape(pattern)) > non_missing_count
            ),
            None,
        )

    def is_numeric(self) -> bool:
        """Return True if the cells are numbers or dates, and not identifiers (leading zeros, or over 15 digits)."""
        if not arrow_strings.is_text(self.raw_cells):
            return True
        if self.plain_values is not None:
            data = arrow_strings.get_bytes(self.cells)
            offsets = arrow_strings.get_offsets(self.cells)
            zeros = offsets[:-1][(data.take(offsets[:-1], mode="clip") == ord("0")) & (np.diff(offsets) > 1)]
            if (data[zeros + 1] < ord("0")).all() and not (np.abs(self.plain_values[0]) >= 1e15).any():
                return True
        elif not (self._sample.is_parseable or self._sample.date_pattern):
            return False
        elif self.date_pattern is not None:
            try:
                return self.dates is not None
            except DataError:
                return False
        return self.is_parseable and not self.match_shape(r"0\d+|\d{16,}").any()

    def raise_if_any(self, is_invalid: BoolArray, problem: str) -> None:
        if is_invalid.any():
            preview = pc.utf8_slice_codeunits(pc.utf8_ltrim(self.cells, STORED_NUMBER), 0, 80)
            frames.raise_if_any(is_invalid, preview.to_pandas().set_axis(self.rows), self.name, problem)

    @cached_property
    def plain_values(self) -> tuple[Any, str | None] | None:
        """The fast path: the values and decimal mark if all cells are unformatted and unambiguous, or else None."""
        if not arrow_strings.is_text(self.raw_cells):
            values = pc.local_timestamp(self.raw_cells) if self.time_zone else self.raw_cells
            return values.to_numpy(zero_copy_only=False, writable=True), None
        cells = self.cells
        data = arrow_strings.get_bytes(cells)
        mark = None
        if len(data) == 0 or self.missing_markers or not (self._sample is self or self._sample.plain_values):
            return None
        is_blank = arrow_strings.is_blank(cells)
        stored_count = np.count_nonzero(data == ord(STORED_NUMBER))
        is_integer = arrow_strings.is_within_range(data, "0", "9")
        if arrow_strings.has_letters(cells) and (data[data > ord("9")] | 32 != ord("e")).any():
            return None
        if stored_count == np.count_nonzero(~is_blank):
            cells = pc.utf8_ltrim(cells, STORED_NUMBER)
        elif marks := [mark for mark in _NUMBER_PATTERNS if arrow_strings.contains_any(cells, mark)]:
            if len(marks) > 1 or self._sample.find_decimal_marks() != marks:
                return None
            mark = marks[0]
            cells = cells if mark == "." else arrow_strings.replace_character(cells, mark, ".")
        try:
            values = _cast_cells(cells, is_blank, pa.int64() if is_integer else pa.float64())
        except pa.ArrowInvalid:
            return None
        return None if np.isinf(values).any() else (values, mark)

    def parse_numbers(
        self, decimal: str | None, resolve_mark: Callable[[CellColumn, BoolArray], str], is_count: bool
    ) -> FloatArray:
        """Return the cells as floats. ``resolve_mark`` decides the decimal mark of ambiguous cells such as 1.234."""
        parses_with_point, parses_with_comma = self.parseable_masks["."], self.parseable_masks[","]
        is_text = ~self.is_missing & ~self.is_stored
        if (is_unparsed := ~(parses_with_point | parses_with_comma)).any():
            self.raise_if_any(
                is_unparsed, f"is not a number. {_suggest_remedy(self.cells[is_unparsed.argmax()].as_py())}"
            )
        if decimal is None:
            mark = "," if np.count_nonzero(parses_with_comma) > np.count_nonzero(parses_with_point) else "."
            self.raise_if_any(
                ~self.parseable_masks[mark],
                f"does not use {mark!r} for decimals, as other rows do. Correct it",
            )
            if (
                len(self.find_decimal_marks()) == 2
                and (is_ambiguous := self.match_shape(".*[.,].*") & is_text).any()
            ):
                mark = resolve_mark(self, is_ambiguous)
        else:
            mark = decimal
            self.raise_if_any(
                ~self.parseable_masks[mark],
                f"is not a number when {mark!r} marks the decimals. Check decimal=",
            )
        if not ((is_percent := self.match_shape(".*%")) | self.is_missing).all():
            self.raise_if_any(
                is_percent, "has a percent sign that other rows lack. Use it in all rows or in none"
            )
        separator = "," if mark == "." else "."
        text = self.cells
        for old, new in {
            "\u2212": "-",
            separator: "",
            "%": "",
            **dict.fromkeys(_GROUP_SEPARATORS[1:-1], ""),
            mark: ".",
        }.items():
            if old != new and (self.match_shape(f".*{re.escape(old)}.*") & is_text).any():
                text = pc.replace_substring(text, old, new)
        if self.is_stored.any():
            text = pc.if_else(self.is_stored, pc.utf8_ltrim(self.cells, STORED_NUMBER), text)
        values = _cast_cells(text, self.is_missing, pa.float64())
        self.raise_if_any(np.isinf(values) & is_text, "is too large for a number. Correct it")
        # Among values such as 1.2 and 1.5, a single 1,234 is more likely a mistyped decimal mark than a thousand.
        is_grouped = self.match_shape(f".*[{separator}].*") & parses_with_point & parses_with_comma & is_text
        if decimal is None and not is_count and is_grouped.any():
            ungrouped_values = np.abs(values[~is_grouped & ~self.is_missing])
            if len(ungrouped_values) > np.count_nonzero(is_grouped) and ungrouped_values.max() < 100:
                problem = "may be a thousand times too large. Correct it, or confirm it with decimal="
                self.raise_if_any(is_grouped, problem)
        return values

    @cached_property
    def dates(self) -> Any:
        if self._has_year_ranges():
            problem = "is a span of years, not a month. Give each period one number, such as its middle year"
            self.raise_if_any(~self.is_missing, problem)
        pattern = str(self.date_pattern)
        distinct = self.distinct
        text = pd.Series(distinct.texts, dtype="str")
        text = text.where(arrow_strings.match_pattern(pa.array(distinct.texts, pa.string()), pattern))
        parsed = (
            parse_local_dates(text)
            if date_format == "ISO8601"
            else pd.to_datetime(text, format=date_format, errors="coerce")
            for date_format in _DATE_FORMATS[pattern]
        )
        candidates = [candidate.to_numpy()[distinct.codes] for candidate in parsed]
        for candidate in candidates:
            candidate[self.is_missing] = np.datetime64("NaT", "s")
        dates, *others = sorted(candidates, key=lambda candidate: np.isnat(candidate).sum())
        self.raise_if_any(
            np.isnat(dates) & ~self.is_missing, "is not a date like the others. Write them like 2020-03-31"
        )
        for other in others:
            if (np.isnat(other) == self.is_missing).all():
                problem = "may have the day or the month first. Write the dates like 2020-03-31"
                self.raise_if_any((other != dates) & ~self.is_missing, problem)
        return dates

    def _has_year_ranges(self) -> bool:
        """Return True if the cells are year ranges of one length, such as 2000-01 and 2001-02."""
        if not (self.match_shape(r"\d{4}[-/]\d\d") | self.is_missing).all():
            return False
        labels = self.cells.filter(pa.array(~self.is_missing)).unique().to_pylist()
        return len(labels) > 1 and len({(int(text[5:]) - int(text[:4])) % 100 for text in labels}) == 1


def _cast_cells(cells: StringArray, is_missing: BoolArray, arrow_type: Any) -> Any:
    nullable_cells = pc.if_else(is_missing, None, cells) if is_missing.any() else cells
    return nullable_cells.cast(arrow_type).to_numpy(zero_copy_only=False, writable=True)


def _suggest_remedy(text: str) -> str:
    if re.fullmatch(r"(?i)\d{4}\W?[qhw]\d\d?|[qhw]\d\d?\W?\d{4}", text):
        return "Write each quarter, half-year or week as its first day, like 2020-04-01"
    if re.search(r"\b(19|20)\d\d\b|^[A-Za-z]{3}-\d\d$", text):
        return "Write a year or period as one number, and a date like 2020-03. Remove a row of totals"
    if re.search(r"\d", text):
        return "Remove any unit or footnote mark; if it is a code for a missing value, name it with missing="
    return (
        "Remove the row if it is a title, units or a summary; if the value is missing, name it with missing="
    )


def build_ambiguous_mark_error(column: CellColumn, is_ambiguous: BoolArray) -> DataError:
    index = int(is_ambiguous.argmax())
    return DataError(
        f"Column {column.name!r} has {column.cells[index].as_py()!r} in row {column.rows[index]}, and nothing in "
        "the file shows whether that mark separates decimals or thousands. Say which mark is the decimal one, "
        "with decimal='.' or decimal=','."
    )
