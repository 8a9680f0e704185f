"""LinearTerms predictors: built from a formula, fitted by the kernel, and evaluated on any rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot._core.additive import Model
from epiknot.additive.terms import smooths
from epiknot.additive.terms.blocks import Block, Penalty
from epiknot.additive.terms.cache import get_or_build
from epiknot.additive.terms.linear import LinearTerms
from epiknot.additive.terms.smooths import MAX_DENSE_SIZE, GroupEffect, Spline
from epiknot.errors import DataError, FormulaError, SizeError
from epiknot.formulas.parsing import Formula
from epiknot.formulas.row_independence import validate_row_independence
from epiknot.frames import FloatArray
from epiknot.parallel import limit_blas_threads

_MAX_BLOCK_COUNT = 300
_MIN_SPARSE_SIZE = 24
_R_SMOOTHERS = {"pb": "s", "ps": "s", "random": "re", "gmrf": "mrf"}


def parse(text: Any, *, response: bool) -> Formula:
    """Parse a formula that may contain ``s()``, ``mrf()`` and ``re()``."""
    formula = formulas.parse_formula(text, response=response, specials=tuple(smooths.KEYWORDS))
    for call in filter(None, map(formulas.as_call, formula.expressions())):
        if replacement := _R_SMOOTHERS.get(call.function):
            raise FormulaError(f"Write {call.label} as {replacement}({''.join(call.arguments[:1])}).")
    return formula


def is_constant(text: Any) -> bool:
    """Return whether a one-sided formula has only an intercept."""
    parsed = parse(text, response=False)
    return parsed.terms == ((),) and not parsed.specials and not parsed.offsets


def find_used_columns(
    parsed: Sequence[Formula], frame: pd.DataFrame, exclude: Collection[str] = ()
) -> list[str]:
    """Return the columns that the right-hand sides read, ignoring the penalised terms in ``exclude``."""
    expressions = []
    for formula in parsed:
        expressions += formula.expressions()
        for call in formula.specials:
            read = smooths.get_expressions(call)
            expressions += read[1:] if call.label in exclude else read
    return formulas.find_columns(expressions, frame)


def take_rows(frame: pd.DataFrame, names: Sequence[Any], rows: Any) -> pd.DataFrame:
    """Return the columns ``names`` at the positions ``rows``."""
    labels = list(dict.fromkeys(frames.get_label(frame, name) for name in names))
    column_indices = [frame.columns.get_loc(label) for label in labels]
    return frame.take(column_indices, axis=1).take(rows)


@dataclass(frozen=True)
class Basis:
    """The design matrix of a predictor on particular rows, as one block for each term."""

    rows: int
    blocks: tuple[Block, ...]
    offset: FloatArray | None = None

    def iterate_spans(self) -> Iterator[tuple[Block, slice]]:
        """Yield each block with the slice of its coefficients."""
        start = 0
        for block in self.blocks:
            yield block, slice(start, start + block.size)
            start += block.size

    def apply(self, coefficients: FloatArray) -> FloatArray:
        """Return the linear predictor at ``coefficients``."""
        eta = np.zeros(self.rows) if self.offset is None else self.offset.copy()
        for block, span in self.iterate_spans():
            eta += block.apply(coefficients[span])
        return eta


@dataclass(frozen=True)
class Predictor:
    """The terms of one formula, with the levels, knots and centring of the rows that it was fitted to."""

    formula: Formula
    linear: LinearTerms
    smooths: tuple[Spline | GroupEffect, ...]

    @classmethod
    @limit_blas_threads()
    def from_frame(
        cls,
        formula: Formula,
        frame: pd.DataFrame,
        neighbours: Any = None,
        unfitted_groups: pd.DataFrame | None = None,
        weights: FloatArray | None = None,
    ) -> tuple[Predictor, Basis]:
        """Return the predictor and its basis on ``frame``, which has no missing covariates.

        Groups and areas that occur only in ``unfitted_groups``, such as rows to be imputed, get effects too.
        """
        _validate_expressions([factor for term in formula.terms for factor in term], frame, remembered=True)
        inner = [text for call in formula.specials for text in smooths.get_expressions(call)]
        _validate_expressions([*formula.offsets, *inner], frame, remembered=False)
        terms = list(formula.terms)
        for call in formula.specials:
            by = dict(call.keywords).get("by", "")
            # Each curve by a factor is centred, so the levels need a term of their own.
            if Spline.is_by_factor(call, frame) and not _has_term(terms, by):
                terms.append((by,))
        linear, linear_blocks = get_or_build(
            (LinearTerms, *terms),
            [factor for term in terms for factor in term],
            frame,
            partial(LinearTerms.from_frame, tuple(terms), frame),
        )
        blocks = list(linear_blocks)
        data_frames = (
            [frame] if unfitted_groups is None or len(unfitted_groups) == 0 else [frame, unfitted_groups]
        )
        main_effects = {
            c.arguments for c in formula.specials if c.function == "s" and "by" not in dict(c.keywords)
        }
        # With no intercept and no factor, the first spline is not centred, and absorbs the constant.
        needs_constant = () not in terms and formulas.are_numeric_columns(tuple(terms), frame)
        penalised: list[Spline | GroupEffect] = []
        for call in formula.specials:
            term: Spline | GroupEffect
            if call.function == "s":
                by, by_factor = dict(call.keywords).get("by", ""), Spline.is_by_factor(call, frame)
                centred, skipped = (
                    not by or _has_term(terms, by),
                    by_factor and call.arguments in main_effects,
                )
                if needs_constant and not by:
                    centred = needs_constant = False
                build = partial(
                    Spline.from_frame, call, frame, weights, centred=centred, skipped=int(skipped)
                )
                key = call, centred, skipped
                term, block = get_or_build(key, smooths.get_expressions(call), frame, build, weights)
            elif call.function == "mrf":
                term, block = GroupEffect.from_areas(
                    call, data_frames, neighbours, weights, intercept=linear.has_intercept
                )
            else:
                term, block = GroupEffect.from_groups(call, data_frames)
            penalised.append(term)
            blocks.append(block)
        predictor = cls(formula, linear, tuple(penalised))
        return predictor, Basis(len(frame), tuple(blocks), predictor._compute_offset(frame))

    def build_basis(self, frame: pd.DataFrame, exclude: Collection[str] = ()) -> Basis:
        """Return the basis on ``frame``, with the penalised terms in ``exclude`` at their mean."""
        blocks = self.linear.build_blocks(frame)
        for term in self.smooths:
            blocks.append(
                _build_mean_block(term, len(frame)) if term.label in exclude else term.build_block(frame)
            )
        return Basis(len(frame), tuple(blocks), self._compute_offset(frame))

    def _compute_offset(self, frame: pd.DataFrame) -> FloatArray | None:
        offsets = [smooths.evaluate_finite(expression, frame) for expression in self.formula.offsets]
        return np.sum(offsets, axis=0) if offsets else None

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.linear.order) + sum(term.size for term in self.smooths)

    @property
    def penalties(self) -> list[Penalty]:
        return [penalty for term in self.smooths for penalty in term.penalties]

    def iterate_spans(self) -> Iterator[tuple[Spline | GroupEffect, slice]]:
        """Yield each penalised term with the slice of its coefficients, which follow the linear ones."""
        start = len(self.linear.order)
        for term in self.smooths:
            yield term, slice(start, start + term.size)
            start += term.size

    def get_labels(self) -> list[str]:
        """Return each coefficient's name, or for a penalised coefficient its term's label."""
        names = [self.linear.design.names[column] for column in self.linear.order]
        return names + [term.label for term in self.smooths for _ in range(term.size)]


def _validate_expressions(expressions: Sequence[str], frame: pd.DataFrame, *, remembered: bool) -> None:
    for expression in expressions:
        if formulas.as_column(formulas.strip_factor_call(expression)) is None:
            validate = partial(validate_row_independence, [expression], frame, remembered=remembered)
            get_or_build((validate_row_independence, expression, remembered), [expression], frame, validate)


def _has_term(terms: Sequence[tuple[str, ...]], expression: str) -> bool:
    return formulas.strip_factor_call(expression) in [
        formulas.strip_factor_call(t[0]) for t in terms if len(t) == 1
    ]


def _build_mean_block(term: Spline | GroupEffect, rows: int) -> Block:
    """Return a block that gives every row the term's mean effect."""
    mean_weights = term.mean_weights if isinstance(term, GroupEffect) else None
    transform = np.zeros((1, term.size)) if mean_weights is None else mean_weights[None, :]
    return Block(np.zeros(rows, dtype=np.uint32), np.zeros(1, dtype=np.uint32), np.ones((1, 1)), 1, transform)


def build_model(predictors: Mapping[str, Predictor], bases: Sequence[Basis]) -> Model:
    """Return the kernel model of ``predictors``, or raise ``DataError`` if terms are collinear."""
    blocks = [block for basis in bases for block in basis.blocks]
    dense_size = sum(b.size for b in blocks if not (b.is_indicator and b.size >= _MIN_SPARSE_SIZE))
    if dense_size > MAX_DENSE_SIZE or len(blocks) > _MAX_BLOCK_COUNT:
        raise SizeError(
            f"The model has {len(blocks):,} terms, with {dense_size:,} coefficients apart from those of areas and "
            f"groups. The limits are {_MAX_BLOCK_COUNT:,} and {MAX_DENSE_SIZE:,}. Use fewer terms."
        )
    model = Model(bases)
    if collinear := model.find_collinear():
        names = [(part, label) for part, predictor in predictors.items() for label in predictor.get_labels()]
        (part, last), others = (
            names[collinear[0]],
            list(dict.fromkeys(names[index][1] for index in collinear[1:])),
        )
        others = [label for label in others if label != last]
        if others:
            preview = ", ".join([*others[:6], "..."] if len(others) > 6 else others)
            hint = " A term s(x) already includes the linear term x." if last.startswith("s(") else ""
            raise DataError(
                f"In the formula for {part}, {last} is collinear with {preview} in the rows that are used, so "
                f"their effects are not identifiable. Leave one of them out.{hint}"
            )
        raise DataError(
            f"In the formula for {part}, {last} is constant, or has too few distinct values, in the rows "
            "that are used, so its effect cannot be estimated. Leave it out."
        )
    return model


def get_fixed_smoothing(predictors: Mapping[str, Predictor]) -> list[float]:
    """Return each penalty's log smoothing parameter if the formula fixes it, and otherwise NaN."""
    return [penalty.fixed for predictor in predictors.values() for penalty in predictor.penalties]
