"""The penalised terms: P-splines ``s()``, Markov random fields ``mrf()`` and random intercepts ``re()``."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot._core.additive import compute_column_norms, evaluate_splines
from epiknot.additive.terms.adjacency import AdjacencyGraph, match_labels, read_graph
from epiknot.additive.terms.blocks import Block, Codes, Penalty, find_distinct_rows
from epiknot.errors import DataError, FormulaError, OptionError, SizeError, StatisticalWarning, warn
from epiknot.formulas.parsing import Call
from epiknot.frames import FloatArray, IndexArray
from epiknot.schema import normalize_label
from epiknot.validation import validate_float, validate_int

KEYWORDS = {
    "s": ("by", "k", "order", "penalty"),
    "mrf": ("map", "penalty"),
    "re": ("penalty",),
}
MAX_DENSE_SIZE = 4000
_DEFAULT_BASIS_SIZE = 20
_MAX_BASIS_SIZE = 500


def get_expressions(call: Call) -> list[str]:
    """Return the expressions that the term reads from the data."""
    allowed = KEYWORDS[call.function]
    if len(call.arguments) != 1 or any(name not in allowed for name, _ in call.keywords):
        raise FormulaError(
            f"{call.label} must have one variable, and may have {', '.join(f'{name}=' for name in allowed)}."
        )
    return [call.arguments[0], *(value for name, value in call.keywords if name == "by")]


def _read_option(call: Call, name: str, default: Any) -> Any:
    text = dict(call.keywords).get(name)
    try:
        return default if text is None else ast.literal_eval(text)
    except ValueError, SyntaxError:
        raise FormulaError(f"{name}={text} in {call.label} must be written out, as in k=10.") from None


def _read_log_penalty(call: Call) -> float:
    penalty = _read_option(call, "penalty", None)
    return math.nan if penalty is None else math.log(validate_float("penalty", penalty, above=0))


def evaluate_finite(expression: str, frame: pd.DataFrame) -> FloatArray:
    series = formulas.evaluate_column(expression, frame)
    values = frames.as_numbers(series, expression)
    frames.raise_if_any(
        np.isnan(values), series, expression, "a model cannot use. Correct or leave out that row"
    )
    return values


def _evaluate_labels(expression: str, frame: pd.DataFrame) -> pd.Series:
    return formulas.evaluate_column(formulas.strip_factor_call(expression), frame)


def _collect_levels(*columns: pd.Series) -> pd.Index:
    labels = pd.concat([_factorize(values)[1] for values in columns]).drop_duplicates()
    if labels.dtype.kind == "f":
        labels = pd.Series([normalize_label(label) for label in labels.tolist()])
    try:
        return pd.Index(labels.sort_values().to_numpy())
    except TypeError:
        return pd.Index(sorted(labels, key=str), dtype=object)


def _factorize(values: pd.Series) -> tuple[Codes, pd.Series]:
    """Return each row's index into a subset of ``values`` that contains every distinct value, and that subset."""
    codes, first, _ = find_distinct_rows([values.array], len(values))
    return codes, values.iloc[first]


def _encode_levels(levels: pd.Index, values: pd.Series, name: str, remedy: str) -> Codes:
    codes, labels = _factorize(values)
    indices = match_labels(levels, labels)
    if (indices < 0).any():
        frames.raise_if_any(indices[codes] < 0, values, name, remedy)
    return indices.astype(np.uint32).take(codes)


@dataclass(frozen=True)
class Spline:
    """Cubic B-splines on even knots with a difference penalty, extrapolated linearly beyond the range of the data.

    By a factor there is a curve, with its own smoothing, for each of ``levels[skipped:]``.
    """

    label: str
    variable: str
    by: str | None
    levels: pd.Index | None
    skipped: int
    limits: tuple[float, float]
    basis_size: int
    transform: FloatArray | None = None
    penalties: tuple[Penalty, ...] = ()

    @staticmethod
    def is_by_factor(call: Call, frame: pd.DataFrame) -> bool:
        if (by := dict(call.keywords).get("by")) is None:
            return False
        return formulas.strip_factor_call(by) != by or _evaluate_labels(by, frame).dtype.kind not in "fiu"

    @classmethod
    def from_frame(
        cls, call: Call, frame: pd.DataFrame, weights: FloatArray | None, *, centred: bool, skipped: int
    ) -> tuple[Spline, Block]:
        variable, by = call.arguments[0], dict(call.keywords).get("by")
        x = evaluate_finite(variable, frame)
        sample_count = len(pd.unique(x[:1000]))
        distinct_count = sample_count if sample_count >= _DEFAULT_BASIS_SIZE else len(pd.unique(x))
        order = validate_int("order", _read_option(call, "order", 2), 1, 3)
        if distinct_count <= order:
            raise DataError(
                f"{call.label} needs at least {order + 1} distinct values, but {variable} has {distinct_count} in the "
                "rows that are used. Make it a linear term or a factor."
            )
        size = validate_int(
            "k", _read_option(call, "k", min(_DEFAULT_BASIS_SIZE, distinct_count + 2)), 4, _MAX_BASIS_SIZE
        )
        levels = _collect_levels(_evaluate_labels(str(by), frame)) if cls.is_by_factor(call, frame) else None
        spline = cls(call.label, variable, by, levels, skipped, (float(x.min()), float(x.max())), size)
        if size * len(spline.curves) > MAX_DENSE_SIZE:
            raise SizeError(
                f"{call.label} would have {size * len(spline.curves):,} coefficients, past the limit of "
                f"{MAX_DENSE_SIZE:,}. Lower k=, or use fewer levels."
            )
        block = spline.build_block(frame)
        totals = block.sum_weights(weights)
        if (
            distinct_count >= _DEFAULT_BASIS_SIZE
            and size >= 10
            and np.bincount(block.starts % size, totals).max() > 0.98 * totals.sum()
        ):
            warn(
                f"Nearly all rows of {call.label} lie between two of its evenly spaced knots, since {variable} runs "
                f"from {x.min():g} to {x.max():g}, so the spline is nearly one cubic there. Look for a wrong value, or "
                f"transform {variable}.",
                StatisticalWarning,
            )
        return spline._apply_constraints(block, totals, order, _read_log_penalty(call), centred)

    def _apply_constraints(
        self, block: Block, totals: FloatArray, order: int, fixed: float, centred: bool
    ) -> tuple[Spline, Block]:
        """Constrain each curve to sum to zero over its rows, in a basis that diagonalises the penalty."""
        size, sums = self.basis_size, compute_column_norms(block.starts, block.values, totals, block.columns)
        free_count = size - centred
        transform, penalties = np.zeros((block.columns, block.columns // size * free_count)), []
        for curve, column_sums in enumerate(sums.reshape(-1, size)):
            basis = np.linalg.qr(column_sums[:, None], mode="complete")[0][:, 1:] if centred else np.eye(size)
            _, singular_values, rotation = np.linalg.svd(np.diff(basis, order, axis=0))
            transform[curve * size : (curve + 1) * size, curve * free_count : (curve + 1) * free_count] = (
                basis @ rotation.T
            )
            indices = curve * free_count + np.arange(size - order)
            penalties.append(Penalty(indices, indices, singular_values**2, size - order, fixed))
        spline = replace(self, transform=transform, penalties=tuple(penalties))
        return spline, replace(block, transform=transform, penalties=spline.penalties)

    @property
    def curves(self) -> list[Any]:
        """The level of each curve; one None if it is not by a factor."""
        return [None] if self.levels is None else list(self.levels[self.skipped :])

    @property
    def size(self) -> int:
        return 0 if self.transform is None else self.transform.shape[1]

    def build_block(self, frame: pd.DataFrame) -> Block:
        x = evaluate_finite(self.variable, frame)
        if self.by is None:
            return self.evaluate(x)
        if self.levels is None:
            return self.evaluate(x, factor=evaluate_finite(self.by, frame))
        problem = "the fit never saw. Use one of its levels"
        curve = (
            _encode_levels(self.levels, _evaluate_labels(self.by, frame), self.by, problem).astype(np.int64)
            - self.skipped
        )
        return self.evaluate(
            x, np.maximum(curve, 0), (curve >= 0).astype(np.float64) if self.skipped else None
        )

    def evaluate(
        self, x: FloatArray, curve: IndexArray | None = None, factor: FloatArray | None = None
    ) -> Block:
        """Return the basis at ``x`` of each row's ``curve``, times its ``factor``."""
        codes, first, counts = find_distinct_rows(
            [key for key in (x, curve, factor) if key is not None], len(x)
        )
        low, high = self.limits
        margin = 0.001 * (high - low)
        splines = evaluate_splines(
            np.ascontiguousarray(x[first]), (low - margin, high + margin), self.basis_size - 3
        )
        starts, values = splines.starts, splines.values
        if factor is not None:
            values *= factor[first, None]
        if curve is not None:
            starts += (curve[first] * self.basis_size).astype(np.uint32)
        columns = self.basis_size * len(self.curves)
        return Block(codes, starts, values, columns, self.transform, self.penalties, counts)


@dataclass(frozen=True)
class GroupEffect:
    """An effect for each area or group. With ``mean_weights``, effects are centred on that weighted mean."""

    label: str
    variable: str
    levels: pd.Index
    penalties: tuple[Penalty, ...]
    is_spatial: bool
    mean_weights: FloatArray | None = None

    @classmethod
    def from_groups(cls, call: Call, data_frames: list[pd.DataFrame]) -> tuple[GroupEffect, Block]:
        variable = call.arguments[0]
        levels = _collect_levels(*(_evaluate_labels(variable, frame) for frame in data_frames))
        if len(levels) < 2:
            raise DataError(f"{call.label} needs at least 2 groups, but {variable} has one. Leave it out.")
        indices = np.arange(len(levels))
        penalty = Penalty(indices, indices, np.ones(len(levels)), len(levels), _read_log_penalty(call))
        term = cls(call.label, variable, levels, (penalty,), is_spatial=False)
        return term, term.build_block(data_frames[0])

    @classmethod
    def from_areas(
        cls,
        call: Call,
        data_frames: list[pd.DataFrame],
        neighbours: Any,
        weights: FloatArray | None,
        *,
        intercept: bool,
    ) -> tuple[GroupEffect, Block]:
        variable, name = call.arguments[0], _read_option(call, "map", None)
        if neighbours is None:
            raise OptionError(
                f"{call.label} needs a map. Pass neighbours=, such as a table of adjacent pairs."
            )
        if name is not None and not (isinstance(neighbours, Mapping) and name in neighbours):
            raise OptionError(f"{call.label} needs neighbours={{{name!r}: ...}}, with a map under each name.")
        graph: AdjacencyGraph = read_graph(neighbours if name is None else neighbours[name])
        graph = graph.align_labels(
            _collect_levels(*(_evaluate_labels(variable, frame) for frame in data_frames)), variable
        )
        block = cls(call.label, variable, graph.areas, (), is_spatial=True).build_block(data_frames[0])
        count, sizes = len(graph.areas), graph.compute_component_sizes()
        mean_weights = block.sum_weights(weights)
        mean_weights /= mean_weights.sum()
        # The intercept absorbs the mean of a connected graph, so a ridge on one area does not change the fit.
        # Otherwise each component's mean, and each island, has the prior variance of a difference of neighbours.
        has_reference_area = intercept and sizes[0] == count
        ridge = np.arange(count) == np.argmax(mean_weights) if has_reference_area else 1 / sizes
        degrees, indices = np.bincount(graph.edges.ravel(), minlength=count), np.arange(count)
        rows, columns = (np.concatenate([indices, endpoints]) for endpoints in graph.edges.T)
        values = np.concatenate([degrees + ridge, -np.ones(len(graph.edges))])
        penalties = (Penalty(rows, columns, values, count, _read_log_penalty(call)),)
        term = cls(call.label, variable, graph.areas, penalties, True, mean_weights if intercept else None)
        return term, replace(block, penalties=penalties)

    @property
    def curves(self) -> list[Any]:
        return [None]

    @property
    def size(self) -> int:
        return len(self.levels)

    def build_block(self, frame: pd.DataFrame) -> Block:
        remedy = (
            "is not on the map. Add it to neighbours= and fit again"
            if self.is_spatial
            else f"the fit never saw. Predict for a typical group with exclude=[{self.label!r}]"
        )
        codes = _encode_levels(self.levels, _evaluate_labels(self.variable, frame), self.variable, remedy)
        starts = np.arange(self.size, dtype=np.uint32)
        return Block(codes, starts, np.ones((self.size, 1)), self.size, None, self.penalties)
