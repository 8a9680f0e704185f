"""Parsing of delimited text, such as CSV and TSV."""

import csv
import io
import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiknot.errors import DataError, OptionError
from epiknot.readers import arrow_strings
from epiknot.readers.arrow_strings import StringArray, trim_whitespace
from epiknot.readers.sheet import BLOCK_SIZE, MAX_CELLS, TOP_ROWS, Sheet, validate_shape


def parse_delimited(data: bytes, delimiter: str | None) -> Sheet:
    stream = io.TextIOWrapper(io.BytesIO(data), "utf-8")
    sample = "".join(stream.readlines(50_000)[:TOP_ROWS])
    delimiter = "\t" if str(delimiter) in ("tab", r"\t") else delimiter
    if delimiter is None:
        from clevercsv import Detector

        dialect = Detector().detect(sample[:50_000], delimiters=[",", ";", "\t", "|"])
        delimiter = dialect.delimiter if dialect and dialect.delimiter else ","
    elif (
        not (isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii())
        or delimiter in '"\r\n\0'
    ):
        raise OptionError(f"delimiter={delimiter!r} must be one character, such as ';'.")
    try:
        sheet = _parse_rows(data, delimiter, [len(row) for row in _split_rows(sample, delimiter)])
    except (csv.Error, pa.ArrowInvalid) as error:
        raise DataError(f"The file is not a table: {error}. Look for a quote that is not closed.") from error
    if b'"' in data:
        _raise_if_unclosed_quote(sheet)
    return sheet


def _split_rows(text: str, delimiter: str) -> list[list[str]]:
    return list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True))


def _parse_rows(data: bytes, delimiter: str, sample_widths: list[int]) -> Sheet:
    """Parse the rows of the modal width with Arrow, then merge in the irregular rows, such as titles and notes."""
    from pyarrow import csv as arrow

    modal_width = Counter([width for width in sample_widths if width > 1] or [1]).most_common(1)[0][0]
    max_width = max([modal_width, *sample_widths])
    names = list(map(str, range(modal_width)))
    irregular_rows = {}
    if len(data) * max_width > MAX_CELLS:
        validate_shape(max(_count_bytes(data, b"\n"), _count_bytes(data, b"\r")), max_width)
    validate_shape(1, max_width)

    def defer_row(row: Any) -> str:
        irregular_rows[row.number - 1] = row.text
        return "skip"

    data = data if data.endswith(b"\n") else data + b"\n"
    reader = arrow.open_csv(
        pa.BufferReader(data),
        arrow.ReadOptions(column_names=names, use_threads=False, block_size=max(BLOCK_SIZE, 200 * max_width)),
        arrow.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=defer_row,
        ),
        arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    # Batch by batch, so that an interrupted read ends between them.
    with reader:
        table = pa.Table.from_batches((batch for batch in reader), reader.schema)
    columns = list(map(arrow_strings.combine_chunks, table.columns))
    widths = np.full(len(table), modal_width)
    if irregular_rows:
        lines = [(_split_rows(line, delimiter) or [[]])[0] for line in irregular_rows.values()]
        widths = np.append(widths, [len(line) for line in lines])
        # One extra column collects the cells beyond max_width.
        lines = [
            [*line[:max_width], *[""] * (max_width - len(line)), "".join(line[max_width:])] for line in lines
        ]
        columns += [pa.repeat("", len(table))] * (max_width + 1 - modal_width)
        order = np.empty(len(widths), dtype=np.int64)
        is_regular = np.ones(len(widths), dtype=bool)
        is_regular[list(irregular_rows)] = False
        order[is_regular], order[list(irregular_rows)] = np.split(np.arange(len(widths)), [len(table)])
        select_rows = arrow_strings.build_row_selector(order)
        irregular_columns = map(pa.array, zip(*lines, strict=True))
        columns = [
            select_rows(pa.concat_arrays(pair)) for pair in zip(columns, irregular_columns, strict=True)
        ]
        widths = widths[order]
    return Sheet(list(map(_remove_quotes, columns)), np.arange(1, len(widths) + 1), widths, delimiter)


def _count_bytes(data: bytes, byte: bytes) -> int:
    """Count in blocks, since ``bytes.count`` holds the interpreter lock."""
    return sum(data.count(byte, start, start + BLOCK_SIZE) for start in range(0, len(data), BLOCK_SIZE))


def _remove_quotes(cells: StringArray) -> StringArray:
    """Remove the quotes that Arrow keeps on a cell with a leading space, and trim each cell."""
    return trim_whitespace(
        pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
        if arrow_strings.contains_any(cells, '"')
        else cells
    )


def _raise_if_unclosed_quote(sheet: Sheet) -> None:
    """Raise DataError if a multi-line cell encloses what appear to be rows of data."""
    for cells in (cells for cells in sheet.columns if arrow_strings.contains_any(cells, "\r\n")):
        separator_count = max(int(np.median(sheet.widths)) - 1, 1)
        for index in np.flatnonzero(pc.match_substring_regex(cells, "[\r\n]")):
            enclosed_lines = cells[index].as_py().splitlines()[1:]
            rows = [
                line.split(sheet.delimiter)
                for line in enclosed_lines
                if line.count(sheet.delimiter) >= separator_count
            ]
            if any(re.fullmatch(r" *-?(0|[1-9]\d*)([.,]\d+)? *", cell) for row in rows for cell in row):
                raise DataError(
                    f"Row {sheet.rows[index]} opens a quote that it does not close. Correct that row."
                )
