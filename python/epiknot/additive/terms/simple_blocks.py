"""Blocks of the linear terms that need no encoding by formulaic: the intercept, numeric columns and single factors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.additive.terms.blocks import Block, Codes, find_distinct_rows
from epiknot.frames import FloatArray


@dataclass(frozen=True, eq=False)
class LevelTable:
    """The contrasts of one factor, as the fit encoded them."""

    name: str
    row_by_level: Mapping[Hashable, int]
    starts: Codes
    values: FloatArray
    column_count: int

    @classmethod
    def from_block(cls, term: tuple[str, ...], block: Block, frame: pd.DataFrame) -> Self | None:
        """Record the ``block`` of ``term`` on ``frame``, or return None unless the term is a single factor."""
        if len(term) != 1 or formulas.are_numeric_columns((term,), frame):
            return None
        if (name := formulas.as_column(formulas.strip_factor_call(term[0]))) is None:
            return None
        example_rows = np.empty(len(block.starts), dtype=np.intp)
        example_rows[block.codes] = np.arange(len(frame))
        levels = frames.get_column(frame, name).array.take(example_rows)
        row_by_level = {level: row for row, level in enumerate(levels)}
        return cls(name, row_by_level, block.starts, block.values, block.columns)

    def build_block(self, frame: pd.DataFrame) -> Block | None:
        """Return the block on ``frame``, or None if a value is missing or is not exactly one of the levels."""
        codes, levels = pd.factorize(frames.get_column(frame, self.name).array, use_na_sentinel=False)
        rows = [self.row_by_level.get(level, -1) for level in levels]
        if -1 in rows:
            return None
        return Block(codes.astype(np.uint32), self.starts[rows], self.values[rows], self.column_count)


def build_intercept_block(row_count: int) -> Block:
    codes = np.zeros(row_count, dtype=np.uint32)
    return Block(codes, np.zeros(1, dtype=np.uint32), np.ones((1, 1)), 1, known_counts=np.array([row_count]))


def read_numeric_block(frame: pd.DataFrame, names: Sequence[str]) -> Block:
    """Return the block whose columns are the numeric columns ``names`` of ``frame``."""
    columns = [frames.get_numbers(frame, name) for name in names]
    for name, values in zip(names, columns, strict=True):
        if (is_missing := np.isnan(values)).any():
            problem = "a model cannot use. Correct or leave out that row, or change the term"
            frames.raise_if_any(is_missing, frames.get_column(frame, name), name, problem)
    codes, first_rows, counts = find_distinct_rows(columns, len(frame))
    table = np.column_stack([values[first_rows] for values in columns])
    return Block(codes, np.zeros(len(table), dtype=np.uint32), table, len(names), known_counts=counts)
