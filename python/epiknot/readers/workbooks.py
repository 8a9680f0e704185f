"""Parsing of Excel and OpenDocument workbooks."""

import datetime
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epiknot.errors import DataError, EpiknotError, OptionError
from epiknot.readers.arrow_strings import STORED_NUMBER, StringArray, to_strings, trim_whitespace
from epiknot.readers.sheet import BLOCK_SIZE, TOP_ROWS, Sheet, validate_byte_count, validate_shape

# calamine allocates the dense range between the first and last used cells.
MAX_WORKBOOK_CELLS = 50_000_000
_UNCALCULATED_FORMULA = re.compile(rb'(?<!"str")><f>[^<]*</f>(<v ?/>|<v></v>)?</c>')
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def parse_workbook(data: bytes, requested_name: str | None, path: Path) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        has_uncalculated_formulas = data.startswith(b"PK") and _inspect_archive(
            zipfile.ZipFile(io.BytesIO(data)), path
        )
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [
            sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
        ]
        if requested_name is not None:
            names = [
                name
                for name in workbook.sheet_names
                if name.strip().lower() == str(requested_name).strip().lower()
            ]
            if not names:
                raise OptionError(
                    f"sheet={requested_name!r} is not in the workbook. Use one of {workbook.sheet_names}."
                )
        supports_merges = b"opendocument" not in data[:200]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=supports_merges) for name in names]
        grids = [
            _parse_worksheet(worksheet, worksheet.merged_cell_ranges if supports_merges else [])
            for worksheet in sheets
            if worksheet.height
        ]
        return [replace(grid, has_uncalculated_formulas=has_uncalculated_formulas) for grid in grids]
    except EpiknotError:
        raise
    except (CalamineError, *_ARCHIVE_ERRORS) as error:
        raise DataError(
            f"The file is not a workbook that can be opened ({error}). If it is a zip archive, unpack it first."
        ) from error


def _inspect_archive(archive: zipfile.ZipFile, path: Path) -> bool:
    """Return True if any formula has no cached value.

    Raise SizeError if a worksheet's declared dimension would exhaust the memory.
    """
    validate_byte_count(sum(member.file_size for member in archive.infolist()), path)
    has_uncalculated_formulas = False
    for name in filter(re.compile(r"xl/worksheets/[^/]*\.xml").fullmatch, archive.namelist()):
        xml = archive.read(name)
        if dimension := re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', xml[:4096]):
            columns = sum((letter - 64) * 26**power for power, letter in enumerate(dimension[1][::-1]))
            validate_shape(int(dimension[2]), columns, MAX_WORKBOOK_CELLS)
        # In overlapping blocks, since a search holds the interpreter lock. A formula has at most 8,192 characters.
        for start in range(0, len(xml), BLOCK_SIZE):
            end = start + BLOCK_SIZE + (1 << 16)
            if not has_uncalculated_formulas and xml.find(b"</f>", start, end) >= 0:
                has_uncalculated_formulas = _UNCALCULATED_FORMULA.search(xml, start, end) is not None
    return has_uncalculated_formulas


def _parse_worksheet(sheet: Any, merged_ranges: Sequence[Any]) -> Sheet:
    validate_shape(sheet.height, sheet.width, MAX_WORKBOOK_CELLS)
    first_row, first_column = sheet.start
    # Row by row, since to_python holds the interpreter lock throughout. The rows start at the sheet's first.
    lines = [line for index, line in enumerate(sheet.iter_rows(preserve_errors=True)) if index >= first_row]
    # A label merged down over several rows belongs to each of them. A merged number is still one number.
    for (first, column), (last, _) in merged_ranges:
        merged_lines = lines[first - first_row : last - first_row + 1] if first >= first_row else []
        if merged_lines and 0 <= column - first_column < len(merged_lines[0]):
            value = merged_lines[0][column - first_column]
            if isinstance(value, str) or column == first_column:
                for line in merged_lines:
                    line[column - first_column] = value
    columns = list(map(_convert_column, zip(*lines, strict=True)))
    return Sheet(
        columns, first_row + 1 + np.arange(len(lines)), np.full(len(lines), len(columns)), name=sheet.name
    )


def _convert_column(values: Sequence[Any]) -> StringArray:
    head = pa.array(map(_format_cell, values[:TOP_ROWS]), pa.string())
    tail = values[TOP_ROWS:]
    value_types = set(map(type, tail))
    if value_types == {float}:
        return pa.concat_arrays([trim_whitespace(head), to_strings(pa.array(tail, pa.float64()))])
    return trim_whitespace(pa.concat_arrays([head, pa.array(map(_format_cell, tail), pa.string())]))


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.replace(STORED_NUMBER, "")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return STORED_NUMBER + repr(value).removesuffix(".0")
    # A formula that failed has its code, such as #DIV/0!, as its value.
    return value.isoformat() if isinstance(value, datetime.date) else str(getattr(value, "value", value))
