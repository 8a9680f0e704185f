"""From a text file's bytes to UTF-8.

Nothing is guessed from letter frequencies: a table has too few letters for that.
"""

import codecs
import io
import re

import numpy as np

from epiknot.errors import DataError, OptionError

_BLOCK_SIZE = 1 << 22
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# NUL, and the marker of a stored number.
_REMOVED_BYTES = b"\x00\x01"


def convert_to_utf8(data: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Return ``data`` in UTF-8, and a warning if it had to be read as Windows-1252 by assumption.

    A byte-order mark takes precedence over ``encoding``.
    """
    if encoding is not None:
        try:
            "".encode(encoding)
        except (LookupError, TypeError, ValueError) as error:
            raise OptionError(f"encoding={encoding!r} is not known. Use a name such as 'cp1251'.") from error
    declared = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), encoding)
    if declared is None and data.isascii() and not any(byte in data for byte in _REMOVED_BYTES):
        return data, ""
    for candidate in [declared] if declared else ["utf-8", "cp1252"]:
        try:
            converted = _transcode(data, candidate)
        except UnicodeError:
            continue
        return converted, _describe_assumption(data) if candidate == "cp1252" and not declared else ""
    raise DataError(
        f"The file is not text in {declared or 'UTF-8 or Windows-1252'}, a workbook or a Parquet file. "
        "Save it as one of those, or name its encoding, as in encoding='cp1251'."
    )


def _transcode(data: bytes, encoding: str) -> bytes:
    """Decode in blocks, so that Ctrl-C is handled between them."""
    source, target = io.TextIOWrapper(io.BytesIO(data), encoding, newline=""), io.BytesIO()
    while text := source.read(_BLOCK_SIZE):
        target.write(text.encode().translate(None, _REMOVED_BYTES))
    return target.getvalue()


def _describe_assumption(data: bytes) -> str:
    index = int((np.frombuffer(data, np.uint8) > 127).argmax())
    cells = re.split(r'[,;|"\x00-\x1f]', data[max(index - 30, 0) : index + 30].decode("cp1252"))
    example = next(cell for cell in cells if not cell.isascii())
    return (
        "The file is not in UTF-8 and does not declare its encoding. It was read as Windows-1252, which gives "
        f"{example!r}. Confirm that with encoding='cp1252', or name another, such as encoding='cp1250' "
        "(Central European) or encoding='cp1251' (Cyrillic)."
    )
