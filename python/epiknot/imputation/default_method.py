"""The default imputation of one uncensored column: local residual draws, or a regression for categories."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.additive.gamlss.problem import GamlssData, GamlssSpec, read_response, select_rows
from epiknot.additive.source import SourceData
from epiknot.additive.terms import design
from epiknot.errors import OptionError, SizeError
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.imputation import default_draws
from epiknot.imputation.extrapolation import warn_of_outliers
from epiknot.imputation.gamlss_draws import DrawOptions
from epiknot.imputation.imputed_column import METHODS, ImputedColumn, describe_bounds, find_rows_to_impute
from epiknot.imputation.outcome import Adjustment, adjust_outcome
from epiknot.imputation.rounding import has_interior_value
from epiknot.imputation.support_limits import BoundKind, Side, classify_bound
from epiknot.validation import check_imputations

_MAX_LEVEL_COUNT = 100
_METHOD_DESCRIPTIONS = {
    "residual": "local residual draws",
    "logistic": "logistic regression",
    "multinomial": "multinomial regression",
    "ordinal": "proportional-odds regression",
}


@dataclass(frozen=True, eq=False)
class DefaultModel:
    """The observed rows of a column, and the method that imputes its other rows."""

    data: GamlssData
    source: SourceData
    method: str
    """A key of ``_METHOD_DESCRIPTIONS``."""
    parameter_method: str
    """A key of ``METHODS``."""
    has_additive_mean: bool
    """Whether the additive engine fits the mean, as for a formula with penalised terms."""
    rows: IndexArray
    omitted: Mapping[str, int]
    limits: tuple[float, float]


def prepare_default_model(
    spec: GamlssSpec, frame: Any, incomplete: str, parameter_method: str | None
) -> DefaultModel | None:
    """Return the default model, or None if the column needs a GAMLSS.

    That is so with censoring, with an argument that only a family defines, and for a binary column with penalised
    terms or the bootstrap.
    """
    formula = design.parse(spec.formula, response=True)
    if spec.trials is not None or spec.has_truncation or formula.offsets or not design.is_constant(spec.nu):
        return None
    source = SourceData(frame, spec.get_column_names())
    encoded, levels, is_ordered = _encode_categories(source.frame, formulas.as_column(str(formula.response)))
    response = read_response(spec, encoded, None)
    response = replace(response, outcome=replace(response.outcome, levels=levels or response.outcome.levels))
    if not spec.has_bounds:
        response = adjust_outcome(response, frozenset({Adjustment.BINARY}))
    outcome = response.outcome
    is_missing = np.isnan(outcome.y)
    limits = _find_support_limits(
        outcome.bounds, outcome.y[response.is_usable & ~is_missing], response.is_complete & is_missing
    )
    if limits is None or (spec.has_bounds and outcome.levels is not None):
        return None
    data = select_rows(replace(response, outcome=replace(outcome, bounds=None)))
    rows, omitted = find_rows_to_impute(data, incomplete)

    method = "residual"
    if (level_count := default_draws.count_levels(data)) > 1:
        method = "logistic" if level_count == 2 else "ordinal" if is_ordered else "multinomial"
    kernel_method = "bootstrap" if method == "residual" else "posterior"
    has_additive_mean = (
        bool(formula.specials)
        or parameter_method not in (None, kernel_method)
        or not default_draws.can_build_dense_design(data)
    )
    if has_additive_mean and method == "logistic":
        return None
    if has_additive_mean and method == "multinomial":
        raise OptionError(
            f"Column {outcome.name!r} has unordered categories, whose multinomial model takes no s(), re(), mrf(), "
            "method='bootstrap' or factor with hundreds of levels. Use ns() for a curve, and C() for a few groups."
        )
    return DefaultModel(
        data, source, method, parameter_method or kernel_method, has_additive_mean, rows, omitted, limits
    )


def draw_default_column(model: DefaultModel, options: DrawOptions) -> ImputedColumn:
    """Return ``options.m`` draws for each missing row."""
    data, rows = model.data, model.rows
    outcome = data.outcome
    check_imputations(options.m, len(rows))
    options = replace(options, method=model.parameter_method)
    additive_source = model.source if model.has_additive_mean else None
    values = default_draws.draw_default_values(
        data, rows, model.method, model.limits, additive_source, options
    )
    fields = {"Method": _METHOD_DESCRIPTIONS[model.method], "Parameters drawn": METHODS[options.method]}
    return ImputedColumn(
        name=outcome.name,
        rows=rows,
        values=values,
        lower=np.full(len(rows), model.limits[0]),
        upper=np.full(len(rows), model.limits[1]),
        levels=outcome.levels,
        seed=options.seed,
        summary_fields=fields | describe_bounds(data.spec.lower, data.spec.upper),
        notes=warn_of_outliers(outcome, rows, values, np.append(outcome.y, model.limits)),
        omitted=model.omitted,
    )


def _encode_categories(
    frame: pd.DataFrame, name: str | None
) -> tuple[pd.DataFrame, tuple[Any, ...] | None, bool]:
    """Replace a column of more than two categories by its codes; return also its levels and whether they are ordered.

    Other columns are unchanged, since ``read_response`` reads two labels, and numbers stored as text.
    """
    if name is None or (series := frames.get_column(frame, name)).dtype.kind != "O":
        return frame, None, False
    is_ordered = False
    if isinstance(series.dtype, pd.CategoricalDtype):
        levels = list(series.cat.remove_unused_categories().cat.categories)
        if len(series.cat.categories) == 2:
            return frame, None, False
        is_ordered = bool(series.cat.ordered)
    else:
        levels = sorted(series.dropna().unique(), key=str)
        if pd.to_numeric(pd.Series(levels, dtype=object), errors="coerce").notna().any():
            return frame, None, False
    if len(levels) in (0, 2) or any(isinstance(level, str) and not level.strip() for level in levels):
        return frame, None, False
    if len(levels) > _MAX_LEVEL_COUNT:
        raise SizeError(
            f"Column {name!r} has {len(levels):,} categories, past the limit of {_MAX_LEVEL_COUNT}. Merge rare ones, "
            "or convert the column to numbers."
        )
    codes = pd.Index(levels, dtype=object).get_indexer(series.astype(object))
    encoded = frame.copy(deep=False)
    encoded[frames.get_label(frame, name)] = np.where(codes < 0, np.nan, codes)
    return encoded, tuple(map(frames.to_python_scalar, levels)), is_ordered


def _find_support_limits(
    bounds: tuple[FloatArray, FloatArray] | None, observed: FloatArray, is_imputable: BoolArray
) -> tuple[float, float] | None:
    """Return the range of the variable that ``bounds`` state, or None if they censor a missing value."""
    if bounds is None or not is_imputable.any():
        return -np.inf, np.inf
    lower, upper = (bound[is_imputable] for bound in bounds)
    for side, bound in zip(Side, (lower, upper), strict=True):
        if np.isfinite(bound).any() and (
            not has_interior_value(observed) or classify_bound(bound, observed, side) is BoundKind.CENSORING
        ):
            return None
    return float(lower[0]), float(upper[0])
