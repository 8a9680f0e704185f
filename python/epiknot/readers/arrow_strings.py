"""Operations on Arrow string arrays. A scan of the byte buffer lets most columns skip per-cell work."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiknot.frames import BoolArray, IndexArray

type StringArray = Any
"""A pyarrow array of strings, with no nulls."""
type CellArray = Any
"""``Texts``, or a pyarrow array of the numbers or timestamps that a file stores, with nulls for blanks."""
type ByteArray = NDArray[np.uint8]

STORED_NUMBER = "\x01"
"""The prefix of a cell that the file stores as a number, whose decimal mark is therefore unambiguous."""
_PADDING = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"
_MAX_SLICE_COUNT = 32
_BLOCK_LENGTH = 1 << 16


def is_text(cells: CellArray) -> bool:
    return bool(pa.types.is_string(cells.type))


def to_strings(cells: CellArray) -> StringArray:
    if is_text(cells):
        return cells
    return pc.binary_join_element_wise(STORED_NUMBER, cells.cast(pa.string()), "").fill_null("")


def _get_buffer_offsets(texts: StringArray) -> NDArray[np.int32]:
    if len(texts) == 0:
        return np.zeros(1, np.int32)
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)


def get_bytes(texts: StringArray) -> ByteArray:
    """Return the concatenated bytes of all cells, without copying."""
    first, last = _get_buffer_offsets(texts)[[0, -1]].tolist()
    return np.frombuffer(texts.buffers()[2] if last else b"", np.uint8, last - first, first)


def get_offsets(texts: StringArray) -> NDArray[np.int32]:
    """Return each cell's start offset in ``get_bytes(texts)``, followed by the total length."""
    offsets = _get_buffer_offsets(texts)
    return offsets - offsets[0]


def replace_bytes(texts: StringArray, data: ByteArray) -> StringArray:
    """Return an array with the offsets of ``texts`` and the byte buffer ``data``."""
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(get_offsets(texts)), pa.py_buffer(data))


def contains_any(cells: CellArray, characters: str) -> bool:
    """Return True if any cell contains one of the ASCII ``characters``."""
    return is_text(cells) and any((get_bytes(cells) == ord(character)).any() for character in characters)


def has_letters(cells: CellArray) -> bool:
    return is_text(cells) and bool(get_bytes(cells).max(initial=0) > ord("9"))


def is_within_range(data: ByteArray, minimum: str, maximum: str) -> bool:
    return len(data) == 0 or bool(ord(minimum) <= data.min() and data.max() <= ord(maximum))


def is_blank(cells: CellArray) -> BoolArray:
    if not is_text(cells):
        return np.asarray(cells.is_null())
    offsets = _get_buffer_offsets(cells)
    return offsets[1:] == offsets[:-1]


def trim_whitespace(texts: StringArray) -> StringArray:
    data = get_bytes(texts)
    if is_within_range(data, "!", "~"):
        return texts
    offsets = get_offsets(texts)
    if all(is_within_range(data.take(indices, mode="clip"), "!", "~") for indices in (offsets, offsets - 1)):
        return texts
    return pc.utf8_trim(texts, _PADDING)


def replace_character(texts: StringArray, old: str, new: str) -> StringArray:
    """Replace the ASCII character ``old`` with ``new`` in every cell."""
    data = get_bytes(texts)
    return replace_bytes(texts, data ^ (data == ord(old)) * np.uint8(ord(old) ^ ord(new)))


def mask_digits(texts: StringArray) -> StringArray:
    """Return each cell's shape: every digit becomes 1, except a leading 0.

    A million numbers have only a few distinct shapes, so a regular expression runs only a few times.
    """
    data = get_bytes(texts)
    digits = data - np.uint8(ord("0"))
    is_digit = digits < 10
    follows_digit = np.zeros(len(data) + 1, dtype=bool)
    follows_digit[1:] = is_digit
    follows_digit[get_offsets(texts)] = False
    return replace_bytes(
        texts, data - (is_digit & (follows_digit[:-1] | (digits > 0))) * (digits - np.uint8(1))
    )


class DistinctStrings:
    """A dictionary-encoded column: its distinct ``texts``, and each cell's index into them (``codes``)."""

    def __init__(self, texts: StringArray) -> None:
        encoded = texts.dictionary_encode()
        self.texts: list[str] = []
        # In blocks, since to_pylist holds the interpreter lock.
        values = encoded.dictionary
        for start in range(0, len(values), _BLOCK_LENGTH):
            self.texts += values[start : start + _BLOCK_LENGTH].to_pylist()
        self.codes: IndexArray = np.asarray(encoded.indices).astype(np.int64)

    def match_pattern(self, pattern: str) -> BoolArray:
        """Return a mask of the cells that fully match ``pattern``, ignoring case."""
        fullmatch = re.compile(pattern, re.ASCII | re.IGNORECASE | re.DOTALL).fullmatch
        is_match = [fullmatch(text) is not None for text in self.texts]
        return (
            np.array(is_match)[self.codes]
            if len(set(is_match)) > 1
            else np.full(len(self.codes), any(is_match))
        )

    def map_values(self, function: Callable[[str], str]) -> StringArray:
        return pa.array(map(function, self.texts), pa.string()).take(self.codes)


def match_pattern(texts: StringArray, pattern: str) -> BoolArray:
    return DistinctStrings(texts).match_pattern(pattern)


def build_row_selector(indices: IndexArray) -> Callable[[CellArray], CellArray]:
    """Return a function that takes ``indices`` from a column, by slicing if they form few contiguous runs."""
    breaks = np.flatnonzero(np.diff(indices) != 1) + 1
    if len(indices) == 0 or len(breaks) >= _MAX_SLICE_COUNT:
        return lambda cells: cells.take(indices)
    runs = [slice(run[0], run[-1] + 1) for run in np.split(indices, breaks)]
    return lambda cells: cells[runs[0]] if len(runs) == 1 else pa.concat_arrays([cells[run] for run in runs])


def combine_chunks(chunks: Any) -> Any:
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
