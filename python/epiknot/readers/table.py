"""A table's header and unparsed rows, with column lookup, row filtering and number parsing."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from epiknot.errors import DataError, OptionError
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.readers import arrow_strings, column_parsing
from epiknot.readers.arrow_strings import CellArray, StringArray, is_blank
from epiknot.readers.column_parsing import CellColumn, fold_name
from epiknot.readers.interrupts import LARGE_CELL_COUNT
from epiknot.readers.sheet import Sheet

_TOTALS = [
    spelling + colon
    for word in ("total", "totals", "grand total", "subtotal", "sum", "all years")
    for spelling in {word, word.upper(), word.title(), word.capitalize()}
    for colon in ("", ":")
]
_FOOTNOTE = re.compile(r"(?i)(data )?(sources?|(foot)?notes?|abbreviations?) ?:|[*†‡#] ")
_MAX_FOOTNOTES = 200


@dataclass
class ColumnRoles:
    """The default columns of a trend analysis for a recognised export."""

    x: str | None = None
    y: str | None = None
    se: str | None = None
    groups: list[str] = field(default_factory=list)
    count: str | None = None


class Table:
    """The unparsed rows below a header. The reader of a recognised export rewrites them before they are typed."""

    def __init__(self, body: Sheet, decimal: str | None, missing: Collection[str]) -> None:
        if not body.columns:
            raise DataError("The file has no columns of numbers or text. Export it again.")
        self._header = list(body.header or ())
        self._header_row = body.header_row
        self._width = len(self._header)
        self._header += [""] * (len(body.columns) - self._width)
        self._decimal = decimal
        self._missing_markers = missing
        self._columns: dict[int, CellColumn] = {}
        self._decimal_marks: set[str] | None = None
        self.names = [column_parsing.clean_label(text) for text in self._header]
        self._indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            if name:
                self._indices_by_name.setdefault(fold_name(name), []).append(index)
        self.body = body
        self.files: list[Path] = []
        self.kind = "table"
        self.roles = ColumnRoles()
        self.label_names: set[str] = set()
        """Columns that are text even if they look like numbers."""
        self.number_names: set[str] = set()
        self.count_names: set[str] = set()
        """Count and population columns, in which 1,200 is unlikely to mean 1.2."""
        self.source: dict[str, str] = {"Sheet": body.name} if body.name else {}
        self.notes: list[str] = []
        """Warnings for the user about omitted values and rows."""
        self.count_bounds: dict[str, tuple[float, float]] = {}
        """The inclusive bounds that each marker, in lower case, stands for in the column ``roles.count``."""

    @property
    def is_large(self) -> bool:
        return len(self.body.rows) * len(self.body.columns) > LARGE_CELL_COUNT

    def has_column(self, name: str) -> bool:
        return fold_name(name) in self._indices_by_name

    def find_column_name(self, *names: str) -> str | None:
        """Return the file's spelling of the first of ``names`` that is present, or None."""
        return next((self.resolve_name(name) for name in names if self.has_column(name)), None)

    def resolve_name(self, name: str) -> str:
        """Return the file's spelling of the column ``name``."""
        return self.names[self._get_index(name)]

    def _get_index(self, name: str) -> int:
        folded_matches = self._indices_by_name.get(fold_name(name), [])
        matches = [index for index in folded_matches if self.names[index] == name] or folded_matches
        if len(matches) > 1:
            raise DataError(f"The file has {len(matches)} columns called {name!r}. Rename all but one.")
        if matches:
            return matches[0]
        names_by_key = {fold_name(candidate): candidate for candidate in self.names if candidate}
        suggestions = sorted(
            (candidate for candidate in names_by_key if fold_name(name) in candidate.split()), key=len
        )[:2]
        suggestions = suggestions or get_close_matches(fold_name(name), names_by_key, n=1, cutoff=0.7)
        hint = (
            f" Did you mean {' or '.join(repr(names_by_key[candidate]) for candidate in suggestions)}?"
            if suggestions
            else ""
        )
        if suggestions and len(names_by_key) == 1:
            hint = " If its columns are space-delimited, give delimiter=' '."
        preview = _format_preview([candidate[:80] for candidate in names_by_key.values()], 30)
        header = f"The header, in row {self._header_row}, has" if self._header_row else "It has"
        raise DataError(f"The file has no column {name!r}.{hint} {header} {preview or 'no names'}.")

    def __getitem__(self, name: str) -> StringArray:
        return self.get_column(name).cells

    def __setitem__(self, name: str, cells: CellArray) -> None:
        if not self.has_column(name):
            self._indices_by_name[fold_name(name)] = [len(self.names)]
            self.names.append(name)
            self.body.columns.append(cells)
        self.body.columns[self._get_index(name)] = cells
        self._columns.pop(self._get_index(name), None)

    def drop_column(self, name: str) -> None:
        """Exclude the column ``name`` from the result."""
        index = self._get_index(name)
        self.names[index] = ""
        self._indices_by_name[fold_name(name)].remove(index)
        self._indices_by_name = {key: indices for key, indices in self._indices_by_name.items() if indices}

    def drop_rows(self, mask: BoolArray, reason: str = "") -> None:
        """Drop the rows in ``mask``, and add a note if there is a ``reason``."""
        if count := np.count_nonzero(mask):
            if reason:
                first = self.body.rows[mask.argmax()]
                self.notes.append(
                    f"Left out row {first}{f' and {count - 1:,} more' if count > 1 else ''}: {reason}."
                )
            self.replace_body(self.body.select_rows(~mask))

    def replace_body(self, body: Sheet) -> None:
        self.body = body
        self._columns = {}

    def factorize_rows(self, names: Iterable[str]) -> IndexArray:
        """Return a code from 0 for each row's combination of labels in the columns ``names``."""
        codes = np.zeros(len(self.body.rows), dtype=np.int64)
        for name in names:
            distinct = self.get_column(name).distinct
            codes = np.unique(codes * len(distinct.texts) + distinct.codes, return_inverse=True)[1]
        return codes

    def keep_data_rows(self) -> None:
        """Drop blank rows, repeated headers and footnotes. Raise DataError if a row's cells may be misaligned."""
        self._drop_where_all(range(len(self.names)), lambda index: is_blank(self.body.columns[index]))
        named_indices = [index for index, name in enumerate(self.names) if name]
        if not named_indices:
            raise DataError(f"The file has no names of columns in row {self._header_row}. Add a header.")
        if all(map(arrow_strings.is_text, self.body.columns)):
            self._drop_where_all(named_indices, self._find_header_repeats)
        if len(named_indices) > 1 and any(map(_is_footnote, self.body.get_rows(slice(-1, None)))):
            last_lines = self.body.get_rows(slice(-_MAX_FOOTNOTES, None))[::-1]
            count = next(
                (index for index, line in enumerate(last_lines) if not _is_footnote(line)), len(last_lines)
            )
            self.drop_rows(np.arange(len(self.body.rows))[::-1] < count, "text below the table")
        if len(self.body.rows) == 0:
            raise DataError(f"The file has no rows of data below its header, in row {self._header_row}.")
        self._raise_if_shifted_cells()

    def _drop_where_all(self, indices: Iterable[int], predicate: Callable[[int], BoolArray]) -> None:
        mask = np.ones(len(self.body.rows), dtype=bool)
        for index in indices:
            mask &= predicate(index)
            if not mask.any():
                return
        self.drop_rows(mask)

    def _find_header_repeats(self, index: int) -> BoolArray:
        return np.asarray(pc.equal(self.body.columns[index], self._header[index]))

    def _raise_if_shifted_cells(self) -> None:
        widths = self.body.widths
        # Trailing delimiters beyond the header are allowed only if every row has them.
        min_width = int(widths.min())
        is_shifted = widths > max(self._width, min_width)
        for index, cells in enumerate(self.body.columns):
            if index >= self._width:
                is_shifted |= ~is_blank(cells)
            elif min_width <= index:
                # Rows may omit a trailing column of remarks, which is mostly empty and has no numbers.
                is_remark = not self.names[index] or is_blank(cells).mean() > 0.5
                is_shifted |= (
                    self._get_column_at(index).match_shape(r"[\d.]+") if is_remark else widths <= index
                )
        if is_shifted.any():
            index = int(is_shifted.argmax())
            expected = (
                f"others have {min_width}"
                if widths[index] == self._width
                else f"the header has {self._width}"
            )
            message = (
                f"Row {self.body.rows[index]} has {widths[index]} cells, but {expected}. Look for a title within the "
                f"table, a missing cell, or an unquoted value that contains {self.body.delimiter!r}."
            )
            if (widths == self._width + 1).all():
                message += " If the first cells name the rows, as from R, give them a heading or write row.names=FALSE."
            raise DataError(message)

    def drop_totals(self, numbers: Sequence[str]) -> None:
        """Drop a final row of totals, and rows of totals that have no value in the first of ``numbers``."""
        masks = {
            index: np.asarray(mask)
            for index, column in enumerate(self.body.columns)
            if arrow_strings.has_letters(column) and (mask := pc.is_in(column, pa.array(_TOTALS))).true_count
        }
        if not masks:
            return
        # A group called Total is a series like any other.
        is_total = np.logical_or.reduce(list(masks.values()))
        is_summary_row = np.logical_or.reduce(
            [mask & (np.count_nonzero(mask) == 1) & mask[-1] for mask in masks.values()]
        )
        for index in map(self._get_index, numbers[:1]):
            is_summary_row |= masks.get(index, False) | (is_total & is_blank(self.body.columns[index]))
        self.drop_rows(is_summary_row, "totals")

    def filter_rows(self, conditions: Mapping[tuple[str, bool], Sequence[str]]) -> None:
        """Keep the rows that have one of the labels of each (column, True) key, and none of each (column, False)."""
        is_excluded = np.zeros(len(self.body.rows), dtype=bool)
        for (name, is_equal), values in conditions.items():
            labels = column_parsing.to_categorical(self[name])
            selected = []
            levels = labels.categories.tolist()
            for value in values:
                matches = (
                    [value]
                    if value in levels
                    else [level for level in levels if fold_name(level) == fold_name(value)]
                )
                if not matches:
                    preview = _format_preview(levels, 20)
                    raise OptionError(f"Column {name!r} has no value {value!r}. It has {preview or 'none'}.")
                selected += matches
            is_excluded |= np.asarray(labels.isin(selected)) != is_equal
        self.drop_rows(is_excluded)

    def get_column(self, name: str) -> CellColumn:
        return self._get_column_at(self._get_index(name))

    def _get_column_at(self, index: int) -> CellColumn:
        if index not in self._columns:
            self._columns[index] = CellColumn(
                self.names[index], self.body.columns[index], self.body.rows, self._missing_markers
            )
        return self._columns[index]

    def parse_values(self, name: str) -> Any:
        """Return the column ``name`` as numbers or dates, with NaN or NaT for missing values."""
        column = self.get_column(name)
        if column.plain_values is not None and (
            None in (self._decimal, column.plain_values[1]) or self._decimal == column.plain_values[1]
        ):
            values = column.plain_values[0]
        elif column.date_pattern:
            return column.dates
        else:
            values = column.parse_numbers(
                self._decimal, self._resolve_decimal_mark, column.name in self.count_names
            )
        # The code 999 also stands for 999.0.
        codes = [
            float(code.replace(",", "."))
            for code in self._missing_markers
            if re.fullmatch(r"-?\d+([.,]\d+)?", code)
        ]
        return (
            np.where(np.isin(values, codes), np.nan, values) if codes and values.dtype.kind != "M" else values
        )

    def parse_numbers(self, name: str) -> FloatArray:
        """Return the column ``name`` as floats. Raise DataError if it contains dates."""
        if (values := self.parse_values(name)).dtype.kind == "M":
            self.get_column(name).raise_if_any(
                ~np.isnat(values), "is a date, not a number. Check the columns' names"
            )
        return values.astype(np.float64)

    def _resolve_decimal_mark(self, column: CellColumn, is_ambiguous: BoolArray) -> str:
        """Infer the decimal mark of an ambiguous column, such as 1.234, 2.345, from the rest of the file."""
        if self._decimal_marks is None:
            column_marks = (
                self._get_column_at(index).find_decimal_marks() for index in range(len(self.names))
            )
            self._decimal_marks = {marks[0] for marks in column_marks if len(marks) == 1}
        file_marks = set(self._decimal_marks)
        cell_mark = "," if "," in column.cells[is_ambiguous.argmax()].as_py() else "."
        # 985 and then 1.002 reads as thousands, whatever the other columns do.
        if file_marks == {cell_mark} and column.match_shape(r"[1-9]\d\d").any():
            raise column_parsing.build_ambiguous_mark_error(column, is_ambiguous)
        if len(file_marks) == 1:
            return file_marks.pop()
        default_mark = {",": ".", ";": ","}.get(self.body.delimiter, cell_mark)
        if not file_marks and column.name in self.count_names and cell_mark != default_mark:
            return default_mark
        # Programs print rates with a fixed three decimals; counts would rarely all have four to six digits.
        has_three_decimals = (
            column.match_shape(r".*\.\d{3}%?|0") | column.is_missing | column.is_stored
        ).all()
        if (
            not has_three_decimals
            or self.body.delimiter == ";"
            or (file_marks and self.body.delimiter != ",")
        ):
            raise column_parsing.build_ambiguous_mark_error(column, is_ambiguous)
        if self.body.delimiter != "," and self.kind == "table":
            example = column.cells[is_ambiguous.argmax()].as_py()
            self.notes.append(
                f"The point in {example!r}, in column {column.name!r}, was read as a decimal point. "
                "If it separates thousands, give decimal=','."
            )
        return "."

    def get_stored_dtype(self, name: str) -> pd.CategoricalDtype | None:
        """Return the categories of a Parquet column in their stored order, or None if it has none."""
        index = self._get_index(name)
        dtype = self.body.categories.get(self._header[index]) if index < len(self._header) else None
        if dtype is None:
            return None
        levels = dict.fromkeys(filter(None, map(column_parsing.clean_label, dtype.categories)))
        return pd.CategoricalDtype(list(levels), dtype.ordered)

    def is_numeric(self, name: str) -> bool:
        if name in self.label_names or name in self.number_names:
            return name in self.number_names
        return self.get_stored_dtype(name) is None and self.get_column(name).is_numeric()


def _format_preview(texts: Sequence[str], max_count: int) -> str:
    return ", ".join(map(repr, texts[:max_count])) + (", ..." if len(texts) > max_count else "")


def _is_footnote(line: list[str]) -> bool:
    texts = [text for text in line if text]
    return bool(_FOOTNOTE.match(texts[0])) or (len(texts) == 1 and not column_parsing.is_number(texts[0]))
