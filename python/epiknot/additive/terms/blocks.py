"""A term's basis in the kernel's format: a table of distinct rows, and each row's index into that table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from epiknot._core.additive import factorise_keys
from epiknot.frames import FloatArray, IndexArray

type Codes = NDArray[np.uint32]

_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class Penalty:
    """The lower triangle of a penalty matrix. The log smoothing parameter is chosen unless ``fixed``."""

    rows: IndexArray
    columns: IndexArray
    values: FloatArray
    rank: int
    fixed: float = math.nan


@dataclass(frozen=True)
class Block:
    """Row i of the basis has ``values[codes[i]]`` in a run of columns from ``starts[codes[i]]``.

    ``transform``, if there is one, takes the coefficients to those columns.
    """

    codes: Codes
    starts: Codes
    values: FloatArray
    columns: int
    transform: FloatArray | None = None
    penalties: tuple[Penalty, ...] = ()
    known_counts: IndexArray | None = None

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.columns if self.transform is None else self.transform.shape[1]

    @property
    def is_indicator(self) -> bool:
        """Whether each row picks out one coefficient."""
        return self.transform is None and self.values.shape[1] == 1

    def count_rows(self) -> IndexArray:
        """Return the number of data rows that use each row of the table."""
        known = self.known_counts
        return np.bincount(self.codes, minlength=len(self.starts)) if known is None else known

    def sum_weights(self, weights: FloatArray | None) -> FloatArray:
        """Return the total weight of the data rows that use each row of the table."""
        if weights is None:
            return self.count_rows().astype(np.float64)
        return np.bincount(self.codes, weights, len(self.starts)).astype(np.float64)

    def apply(self, coefficients: FloatArray) -> FloatArray:
        """Return the basis times ``coefficients``."""
        columns = coefficients if self.transform is None else self.transform @ coefficients
        starts = self.starts.astype(np.intp)
        table = self.values[:, 0] * columns[starts]
        for step in range(1, self.values.shape[1]):
            table += self.values[:, step] * columns[step:][starts]
        return table.take(self.codes)

    def to_dense(self, codes: NDArray[Any] | None = None) -> FloatArray:
        """Return the table's rows at ``codes`` as a dense matrix with a column for each coefficient."""
        codes = self.codes if codes is None else codes
        if len(codes) > 2 * len(self.starts):
            return self.to_dense(np.arange(len(self.starts))).take(codes, axis=0)
        matrix = np.zeros((len(codes), self.columns))
        indices = self.starts[codes, None] + np.arange(self.values.shape[1])
        np.put_along_axis(matrix, indices, self.values[codes], axis=1)
        return matrix if self.transform is None else matrix @ self.transform


def find_distinct_rows(columns: Iterable[Any], rows: int) -> tuple[Codes, IndexArray | slice, IndexArray]:
    """Return each row's code, and each code's first row and count. If ties are rare, rows are not merged."""
    combined = None
    for values in columns:
        sample = _compute_keys(values[:: max(1, rows // _SAMPLE_SIZE)])
        if len(factorise_keys(sample).first_rows) > 0.9 * len(sample):
            return np.arange(rows, dtype=np.uint32), slice(None), np.ones(rows, dtype=np.int64)
        keys = factorise_keys(_compute_keys(values))
        if combined is not None:
            keys = factorise_keys(combined.codes.astype(np.uint64) << np.uint64(32) | keys.codes)
        combined = keys
    if combined is None:
        return np.zeros(rows, dtype=np.uint32), np.zeros(1, dtype=np.int64), np.array([rows])
    return combined.codes, combined.first_rows, combined.counts


def _compute_keys(values: Any) -> NDArray[np.uint64]:
    """Return integers that are equal only where ``values`` are equal."""
    if isinstance(values, pd.arrays.NumpyExtensionArray):
        values = np.asarray(values)
    if not (isinstance(values, np.ndarray) and values.dtype.kind in "fiub"):
        values = pd.factorize(values)[0]
    return np.ascontiguousarray(values, dtype=np.float64 if values.dtype.kind == "f" else np.int64).view(
        np.uint64
    )
