"""The grid of cells that every file format is parsed into, and the limits on its size."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import SizeError
from epiknot.frames import IndexArray
from epiknot.readers import arrow_strings
from epiknot.readers.arrow_strings import CellArray, to_strings

TOP_ROWS = 100
MAX_BYTES = 1 << 30
MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000
BLOCK_SIZE = 1 << 20


@dataclass(frozen=True)
class Sheet:
    """Trimmed cells by column, padded with empty strings where a row is short."""

    columns: list[CellArray]
    rows: IndexArray
    """Each row's number, as a spreadsheet would show it."""
    widths: IndexArray
    """Each row's cell count in the file."""
    delimiter: str = ""
    name: str = ""
    header: Sequence[str] | None = None
    """The names of the columns, once they are known and no longer among the rows."""
    header_row: int = 0
    has_uncalculated_formulas: bool = False
    """Whether its workbook has formulas that were saved without their values."""
    encoding_warning: str = ""
    """The warning to issue if the encoding was assumed."""
    categories: dict[str, pd.CategoricalDtype] = field(default_factory=dict)
    """The type of each column that a Parquet file stores as categories."""

    def select_rows(self, selection: Any) -> Sheet:
        """Return the rows that a slice or boolean mask selects."""
        if isinstance(selection, slice):
            columns = [cells[selection] for cells in self.columns]
        else:
            columns = list(map(arrow_strings.build_row_selector(np.flatnonzero(selection)), self.columns))
        return replace(self, columns=columns, rows=self.rows[selection], widths=self.widths[selection])

    def get_rows(self, selection: slice) -> list[list[str]]:
        """Return the selected rows as lists of strings."""
        columns = (to_strings(cells[selection]).to_pylist() for cells in self.columns)
        return list(map(list, zip(*columns, strict=True)))

    def split_header(self, index: int) -> Sheet:
        """Return the rows after ``index``, with that row as their header."""
        header = self.get_rows(slice(index, index + 1))[0][: self.widths[index]]
        return replace(
            self.select_rows(slice(index + 1, None)), header=header, header_row=int(self.rows[index])
        )


def validate_shape(row_count: int, column_count: int, max_cells: int = MAX_CELLS) -> None:
    if column_count > MAX_COLUMNS:
        raise SizeError(
            f"The file has over {MAX_COLUMNS:,} columns. Put each observation in a row of its own."
        )
    if row_count * column_count > max_cells:
        raise SizeError(
            f"The file has {row_count:,} rows of {column_count:,} cells, past the limit of {max_cells:,} cells. "
            "Delete stray cells beyond the table, or split it."
        )


def validate_byte_count(count: int, path: Path) -> None:
    if count > MAX_BYTES:
        raise SizeError(
            f"{path} is over the limit of 1 GiB, unpacked. Split it, or read it with pandas or polars."
        )
