"""The unpenalised terms of a predictor: numbers, factors and their interactions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.additive.terms.blocks import Block, Codes, find_distinct_rows
from epiknot.additive.terms.cache import get_or_build
from epiknot.additive.terms.simple_blocks import LevelTable, build_intercept_block, read_numeric_block
from epiknot.errors import DataError, SizeError
from epiknot.frames import FloatArray

_MAX_VALUE_COUNT = 400_000_000
_MAX_COLUMN_COUNT = 1_000_000
Terms = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class LinearTerms:
    """The kernel's columns are the design's, in ``groups``, minus ``centres`` and divided by ``scales``."""

    design: formulas.Design
    groups: tuple[tuple[int, ...], ...]
    centres: FloatArray
    scales: FloatArray
    level_tables: Mapping[tuple[int, ...], LevelTable]
    """The contrasts of each group that is a single factor."""

    @classmethod
    def from_frame(cls, terms: Terms, frame: pd.DataFrame) -> tuple[LinearTerms, list[Block]]:
        codes, rows = _select_distinct_rows(terms, frame)
        design, matrix = _encode_terms(terms, rows)
        groups, blocks = [], []
        untied: list[int] = []
        level_tables = {}
        for term, columns in zip(terms, design.columns_of_term, strict=True):
            if not columns:
                raise DataError(
                    f"The term {':'.join(term)} has only one level in the rows that are used, so its effect "
                    "cannot be estimated. Leave it out."
                )
            build = partial(_build_block, matrix, columns, codes, constant=not term)
            # With merged rows, the order of a block's table depends on the other terms too.
            key = terms, term, design.names, isinstance(matrix, np.ndarray)
            block = get_or_build(key, term, frame, build) if codes is None else build()
            # Terms without ties gain nothing from separate tables, and are faster as one block.
            if _is_full(block) and len(block.starts) > max(1, len(frame) // 4):
                untied += columns
            else:
                groups.append(columns)
                blocks.append(block)
                if table := LevelTable.from_block(term, block, frame):
                    level_tables[columns] = table
        if untied:
            groups.append(tuple(untied))
            blocks.append(_build_block(matrix, groups[-1], codes))
        centres, scales = np.zeros(len(design.names)), np.ones(len(design.names))
        intercept = design.columns_of_term[terms.index(())] if () in terms else None
        for columns, block in zip(groups, blocks, strict=True):
            if _is_full(block) and columns != intercept:
                centres[list(columns)], scales[list(columns)] = _compute_centres_and_scales(
                    block, centred=() in terms
                )
        linear = cls(design, tuple(groups), centres, scales, level_tables)
        return linear, linear._standardise_blocks(blocks)

    @property
    def order(self) -> list[int]:
        """The design's column for each coefficient."""
        return [column for columns in self.groups for column in columns]

    @property
    def has_intercept(self) -> bool:
        """If so, it is the first coefficient."""
        return () in self.design.terms

    def build_blocks(self, frame: pd.DataFrame) -> list[Block]:
        """Return the standardised blocks on the rows of ``frame``."""
        blocks = self._build_simple_blocks(frame)
        if remaining_groups := [columns for columns in self.groups if columns not in blocks]:
            remaining_columns = {column for columns in remaining_groups for column in columns}
            term_columns = zip(self.design.terms, self.design.columns_of_term, strict=True)
            terms = tuple(term for term, columns in term_columns if columns[0] in remaining_columns)
            codes, rows = _select_distinct_rows(terms, frame)
            matrix = self.design.matrix(rows)
            is_shifted = (self.centres != 0) | (self.scales != 1)
            for columns in remaining_groups:
                blocks[columns] = _build_block(
                    matrix, columns, codes, full=bool(is_shifted[list(columns)].any())
                )
        return self._standardise_blocks([blocks[columns] for columns in self.groups])

    def _build_simple_blocks(self, frame: pd.DataFrame) -> dict[tuple[int, ...], Block]:
        """Return the blocks that need no design matrix, by group. The design reports any unknown level."""
        numeric_names = self._find_numeric_columns(frame)
        intercept = self.design.columns_of_term[self.design.terms.index(())] if self.has_intercept else None
        blocks = {}
        for columns in self.groups:
            if columns == intercept:
                blocks[columns] = build_intercept_block(len(frame))
            elif numeric_names.keys() >= set(columns):
                blocks[columns] = read_numeric_block(frame, [numeric_names[column] for column in columns])
            elif (table := self.level_tables.get(columns)) and (block := table.build_block(frame)):
                blocks[columns] = block
        return blocks

    def _find_numeric_columns(self, frame: pd.DataFrame) -> dict[int, str]:
        """Return, by design column, the names of the terms that are one numeric column in the fit and in ``frame``."""
        return {
            columns[0]: name
            for term, columns in zip(self.design.terms, self.design.columns_of_term, strict=True)
            if len(term) == 1
            and (name := formulas.as_column(term[0])) == self.design.names[columns[0]]
            and formulas.are_numeric_columns((term,), frame)
        }

    def _standardise_blocks(self, blocks: list[Block]) -> list[Block]:
        return [
            replace(block, values=(block.values - self.centres[list(columns)]) / self.scales[list(columns)])
            if _is_full(block)
            else block
            for columns, block in zip(self.groups, blocks, strict=True)
        ]


def _encode_terms(terms: Terms, frame: pd.DataFrame) -> tuple[formulas.Design, Any]:
    """Return the design and its matrix. A cached design is reused if only numeric main effects have changed."""
    build = partial(formulas.Design.from_frame, terms, frame, sparse=True, max_columns=_MAX_COLUMN_COUNT)
    if formulas.are_numeric_columns(terms, frame):
        return build()
    numeric_names = {
        term: formulas.as_column(term[0])
        for term in terms
        if term and formulas.are_numeric_columns((term,), frame)
    }
    dtypes = tuple((name, frames.get_column(frame, name).dtype) for name in numeric_names.values())
    other_factors = [factor for term in terms if term not in numeric_names for factor in term]
    design, matrix, encoded_frame = get_or_build(
        (formulas.Design, terms, dtypes), other_factors, frame, lambda: (*build(), frame)
    )
    if encoded_frame is frame or not numeric_names:
        return design, matrix
    from scipy import sparse

    pieces = [
        sparse.csc_matrix(frames.get_numbers(frame, numeric_names[term])[:, None])
        if term in numeric_names
        else matrix[:, list(columns)]
        for term, columns in zip(terms, design.columns_of_term, strict=True)
    ]
    return design, sparse.hstack(pieces, format="csc")


def _is_full(block: Block) -> bool:
    return block.values.shape[1] == block.columns


def _compute_centres_and_scales(block: Block, *, centred: bool) -> tuple[FloatArray, FloatArray]:
    fractions, first = block.count_rows() / len(block.codes), block.values[0]
    # Measured from the first row, so that a constant column becomes exactly zero.
    centres = (
        first + np.einsum("r,rc->c", fractions, block.values - first) if centred else np.zeros_like(first)
    )
    deviations = block.values - centres
    max_deviations = np.maximum(np.abs(deviations).max(axis=0), 1e-300)
    scales = max_deviations * np.sqrt(np.einsum("r,rc->c", fractions, (deviations / max_deviations) ** 2))
    return centres, np.where(scales > 0, scales, 1.0)


def _select_distinct_rows(terms: Terms, frame: pd.DataFrame) -> tuple[Codes | None, pd.DataFrame]:
    """Return each row's code and the distinct rows, or ``None`` and ``frame`` if merging ties does not apply."""
    factors = [factor for term in terms for factor in term]
    are_columns = all(
        formulas.as_column(formulas.strip_factor_call(factor)) is not None for factor in factors
    )
    if formulas.are_numeric_columns(terms, frame) or not are_columns:
        return None, frame
    names = formulas.find_columns(factors, frame)
    codes, first, _ = find_distinct_rows((frames.get_column(frame, name).array for name in names), len(frame))
    return (None, frame) if isinstance(first, slice) else (codes, frame.iloc[first])


def _build_block(
    matrix: Any, columns: tuple[int, ...], codes: Codes | None, *, full: bool = False, constant: bool = False
) -> Block:
    """Return the block of ``columns`` of a dense or sparse ``matrix``, whose rows ``codes`` maps to the data's."""
    if isinstance(matrix, np.ndarray):
        values = matrix[:, list(columns)] if len(columns) > 1 else matrix[:, columns[0], None]
        starts = np.zeros(len(values), dtype=np.uint32)
    else:
        starts, values = _extract_band(matrix[:, list(columns)].tocsr(), full)
    keys = [] if constant else [*values.T, *([] if values.shape[1] == len(columns) else [starts])]
    block_codes, first, counts = find_distinct_rows(keys, len(values))
    block = Block(block_codes, starts[first], values[first], len(columns), known_counts=counts)
    return block if codes is None else replace(block, codes=block_codes[codes], known_counts=None)


def _extract_band(matrix: Any, full: bool) -> tuple[Codes, FloatArray]:
    """Return the first column of each row's band of non-zero values, and the values in that band."""
    matrix.eliminate_zeros()
    matrix.sort_indices()
    (rows, columns), lengths = matrix.shape, np.diff(matrix.indptr)
    starts, ends = np.zeros(rows, dtype=np.int64), np.ones(rows, dtype=np.int64)
    starts[lengths > 0] = matrix.indices[matrix.indptr[:-1][lengths > 0]]
    ends[lengths > 0] = matrix.indices[matrix.indptr[1:][lengths > 0] - 1] + 1
    width = columns if full else int((ends - starts).max(initial=1))
    if rows * width > _MAX_VALUE_COUNT:
        raise SizeError(
            f"A term has {rows:,} distinct rows of {width:,} columns, past the limit of {_MAX_VALUE_COUNT:,} "
            "values. Use fewer columns, or treatment contrasts."
        )
    starts = np.minimum(starts, columns - width)
    values, row = np.zeros((rows, width)), np.repeat(np.arange(rows), lengths)
    values[row, matrix.indices - starts[row]] = matrix.data
    return starts.astype(np.uint32), values
