"""Reading of a file's bytes, and dispatch to the parser of its format."""

import gzip
import zlib
from dataclasses import replace
from pathlib import Path

from epiknot.errors import DataError, OptionError, SizeError
from epiknot.readers.decoding import convert_to_utf8
from epiknot.readers.delimited import parse_delimited
from epiknot.readers.parquet import parse_parquet
from epiknot.readers.sheet import BLOCK_SIZE, Sheet, validate_byte_count
from epiknot.readers.workbooks import parse_workbook


def read_bytes(path: Path) -> bytes:
    """Return the file's content, decompressed if its name ends in .gz."""
    try:
        validate_byte_count(size := path.stat().st_size, path)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            blocks: list[bytes] = []
            count = 0
            while block := file.read(BLOCK_SIZE if blocks else size + 1):
                blocks.append(block)
                validate_byte_count(count := count + len(block), path)
    except SizeError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    return b"".join(blocks)


def read_sheets(path: Path, encoding: str | None, sheet: str | None, delimiter: str | None) -> list[Sheet]:
    """Return one sheet, or for a workbook one for each visible, non-empty worksheet."""
    data = read_bytes(path)
    # Detect the format by magic bytes, since CDC WONDER names its text files .xls.
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        sheets = parse_workbook(data, sheet, path)
    elif sheet is not None:
        raise OptionError(f"{path.name} is not a workbook. Leave out sheet=.")
    elif data.startswith(b"PAR1"):
        sheets = [parse_parquet(data, path)]
    else:
        data, warning = convert_to_utf8(data, encoding)
        is_empty = not data or data.isspace()
        sheets = [] if is_empty else [replace(parse_delimited(data, delimiter), encoding_warning=warning)]
    if not sheets:
        raise DataError(f"{path.name} is empty. Export or save it again.")
    return sheets
