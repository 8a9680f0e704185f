"""The public readers, and the loading steps that they share with the command line."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from epiknot import validation
from epiknot.errors import DataError, DataWarning, OptionError, warn
from epiknot.readers import gbd, seerstat, wonder
from epiknot.readers.formats import read_sheets
from epiknot.readers.frame_building import build_frame
from epiknot.readers.header import find_header
from epiknot.readers.interrupts import LARGE_FILE_SIZE, run_interruptibly
from epiknot.readers.table import Table

type FilePath = str | os.PathLike[str]
type Names = str | Sequence[str]


def read_table(
    path: FilePath,
    *,
    numbers: Names = (),
    labels: Names = (),
    sheet: str | None = None,
    decimal: str | None = None,
    missing: Names = (),
    encoding: str | None = None,
    delimiter: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel, OpenDocument or Parquet file as people save it.

    Exports of CDC WONDER, SEER*Stat and GBD are recognised, and read as their own readers would.

    Parameters
    ----------
    path
        The file, which may be compressed as ``.gz``.
    numbers, labels
        The columns to read as numbers (or dates), and as text. They locate the header, whatever their letter
        case and spacing, and they alone are returned. Without them, every named column is. A column with
        suppressed cells, such as ``<5``, also gets ``<name> Censored Min`` and ``<name> Censored Max``.
    sheet
        The name of a workbook's sheet, if more than one could hold the table.
    decimal
        ``"."`` or ``","``, if the file does not show which.
    missing
        More words or codes that stand for a missing number, such as ``"-"`` or ``"-99"``.
    encoding
        Needed unless the file is in UTF-8 or has a byte-order mark. Windows-1252 is assumed, with a warning.
    delimiter
        Needed unless it is a comma, semicolon, tab or bar.
    """
    numbers, labels = _to_name_list(numbers), _to_name_list(labels)
    settings: dict[str, Any] = {
        "sheet": sheet,
        "decimal": decimal,
        "encoding": encoding,
        "delimiter": delimiter,
    }
    return _convert_and_warn(
        load_table(path, [*numbers, *labels], missing=missing, **settings), numbers, labels
    )


def read_wonder(path: FilePath, *, keep_partial: bool = False, **settings: Any) -> pd.DataFrame:
    """Read an export of CDC WONDER, without its totals and notes.

    Years are numbers; months and MMWR weeks are dates. "Unreliable" rates are recomputed from the rest of their
    rows where that is possible. Others, and "Suppressed" values, are missing, and a warning counts them.
    Their bounds are in columns such as ``Deaths Censored Min`` and ``Deaths Censored Max``, which the trend models
    read. Rows that WONDER hid are added, and marked in the same way.
    ``attrs["source"]`` holds the query and the citation.

    Parameters
    ----------
    path
        The export, as TSV, CSV or a workbook.
    keep_partial
        Whether to keep a period that is not over, or is inside the 24-week lag for injury deaths.
    settings
        Those of :func:`read_table`, from ``sheet`` on.
    """
    table = load_table(
        path, [], keep_partial=validation.validate_bool("keep_partial", keep_partial), **settings
    )
    return _convert_and_warn(
        _validate_kind(table, wonder.KIND, "columns such as 'Notes', 'Year' and 'Year Code'")
    )


def read_seerstat(path: FilePath, *, dictionary: FilePath | None = None, **settings: Any) -> pd.DataFrame:
    """Read an export of SEER*Stat, given its data file or its dictionary.

    Statistics that are not shown are missing, with their bounds in columns such as ``Count Censored Min`` and
    ``Count Censored Max``. Totals over several years are left out.

    Parameters
    ----------
    path
        The data file or the dictionary.
    dictionary
        The .dic file that names the columns and labels the codes. By default, the one of the same name.
    settings
        Those of :func:`read_table`, from ``sheet`` on.
    """
    table = load_table(path, [], dictionary=dictionary, **settings)
    return _convert_and_warn(
        _validate_kind(table, seerstat.KIND, "a dictionary=, or columns for a rate, 'Count' and 'Population'")
    )


def read_gbd(path: FilePath, **settings: Any) -> pd.DataFrame:
    """Read results of the Global Burden of Disease study, and add ``se`` from the 95% uncertainty intervals.

    Parameters
    ----------
    path
        The CSV file from the results tool, with names, IDs or both.
    settings
        Those of :func:`read_table`, from ``sheet`` on.
    """
    table = load_table(path, [], **settings)
    return _convert_and_warn(
        _validate_kind(table, gbd.KIND, "the columns 'measure', 'val', 'upper' and 'lower'")
    )


def load_table(
    path: FilePath,
    requested_names: Sequence[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    missing: Names = (),
    encoding: str | None = None,
    delimiter: str | None = None,
    dictionary: FilePath | None = None,
    keep_partial: bool = False,
    select_rows: Callable[[Table], None] | None = None,
    **unknown: Any,
) -> Table:
    """Return the file's table, with its header located by ``requested_names`` and its rows prepared for its kind.

    ``select_rows`` may drop rows once labels, times and ``roles`` are known (``roles.se`` may not be yet). It is called
    before any statistic is parsed, so the rows that it drops have no effect on the others.
    """
    for name in unknown:
        raise OptionError(
            f"{name}= is not a setting of this reader. Use sheet, decimal, missing, encoding or delimiter."
        )
    file = _validate_path(path)
    if decimal is not None:
        validation.validate_choice("decimal", decimal, (".", ","))
    default_dictionary = seerstat.find_dictionary(file) if dictionary is None else dictionary
    dictionary_path = file if file.suffix.lower() == ".dic" else default_dictionary
    seer_dictionary = (
        None
        if dictionary_path is None
        else seerstat.Dictionary.from_file(_validate_path(dictionary_path), encoding)
    )
    if seer_dictionary is not None and file == seer_dictionary.path:
        file = seer_dictionary.find_data_file()

    def read_file() -> Table:
        if seer_dictionary is None:
            body = find_header(read_sheets(file, encoding, sheet, delimiter), requested_names)
        else:
            body = seer_dictionary.name_columns(
                read_sheets(file, encoding, sheet, delimiter or seer_dictionary.delimiter)[0]
            )
        table = Table(body, decimal, _to_name_list(missing))
        table.files = [file] if seer_dictionary is None else [file, seer_dictionary.path]
        _prepare_rows(table, requested_names, seer_dictionary, keep_partial)
        if select_rows is not None:
            select_rows(table)
        if table.kind == wonder.KIND:
            wonder.derive_statistics(table)
        elif table.kind == gbd.KIND:
            gbd.derive_statistics(table)
        # WONDER and SEER*Stat write Windows-1252, so it is no assumption for their exports.
        if body.encoding_warning and table.kind not in (wonder.KIND, seerstat.KIND):
            table.notes.append(body.encoding_warning)
        return table

    is_large = os.path.isfile(file) and os.path.getsize(file) > LARGE_FILE_SIZE
    return run_interruptibly(read_file, is_large=is_large)


def _prepare_rows(
    table: Table, names: Sequence[str], seer_dictionary: seerstat.Dictionary | None, keep_partial: bool
) -> None:
    """Recognise the kind of export, keep its rows of data, and decode its labels and times."""
    if seer_dictionary is not None or seerstat.is_export(table):
        seerstat.prepare_rows(table, seer_dictionary)
    elif wonder.is_export(table):
        wonder.prepare_rows(table, keep_partial)
    elif gbd.is_export(table):
        gbd.prepare_rows(table)
    else:
        # Report a missing column first: a wrong header row is the likelier cause of uneven row widths.
        if names and not any(map(table.has_column, names)):
            table.resolve_name(names[0])
        table.keep_data_rows()


def _validate_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"Expected the path of a file, but got a {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def _to_name_list(names: Any) -> list[str]:
    return list(map(str, names if pd.api.types.is_list_like(names) else [] if names is None else [names]))


def _validate_kind(table: Table, kind: str, requirement: str) -> Table:
    if table.kind != kind:
        raise DataError(
            f"The file is not a {kind} export, which has {requirement}. Use read_table for other files."
        )
    return table


def _convert_and_warn(table: Table, numbers: Sequence[str] = (), labels: Sequence[str] = ()) -> pd.DataFrame:
    frame = run_interruptibly(lambda: _build_requested_frame(table, numbers, labels), is_large=table.is_large)
    frame.attrs["source"] = table.source
    for note in table.notes:
        warn(note, DataWarning)
    return frame


def _build_requested_frame(table: Table, numbers: Sequence[str], labels: Sequence[str]) -> pd.DataFrame:
    table.drop_totals(numbers)
    names = list(dict.fromkeys([*labels, *numbers])) or [name for name in table.names if name]
    if not numbers and not labels:
        numbers = list(numeric := dict.fromkeys(filter(table.is_numeric, names)))
        labels = [name for name in names if name not in numeric]
    frame = build_frame(table, numbers, labels, categorical=False)
    names = list(dict.fromkeys([*names, *frame]))
    return frame if list(frame) == names else frame[names]
