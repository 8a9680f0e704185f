"""Rejects terms that give the model a second trend in x, which the slopes and the AAPC would omit.

Level shifts, harmonics and interactions of x with another variable are accepted.
"""

import re

import numpy as np
import pandas as pd

from epiknot import formulas
from epiknot.errors import FormulaError
from epiknot.formulas.names import encode_names
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.trend.series import SeriesRows, SeriesValidator

_HARMONIC = re.compile(r"\bnp\.(sin|cos)\(")
_MAX_SAMPLE_SIZE = 64
_ROUNDING_TOLERANCE = 1e-9


def _build_message(term: str, relation: str, validator: SeriesValidator) -> str:
    return (
        f"The term {term} {relation} {validator.axis.name!r}, so the slopes and the AAPC would omit part of the "
        "trend. Remove it. To fix where the slope changes, use knots=, as in knots=[2010]."
    )


def validate_formula_terms(formula: formulas.Formula, validator: SeriesValidator) -> None:
    """Raise ``FormulaError`` for an expression in x, other than x itself, a level shift or a harmonic."""
    x = validator.axis.expression
    x_columns = set(formulas.get_column_names(x))
    offsets = [(f"offset({offset})", (offset,)) for offset in formula.offsets]
    for label, term in [*((":".join(term), term) for term in formula.terms), *offsets]:
        is_offset = (label, term) in offsets
        for factor in term:
            if (factor == x and not is_offset) or not x_columns <= set(formulas.get_column_names(factor)):
                continue
            is_level = _HARMONIC.search(encode_names(factor)) or _is_level_shift(factor, validator)
            if not is_level or x in term:
                raise FormulaError(_build_message(label, "is a second function of", validator))


def _is_level_shift(expression: str, validator: SeriesValidator) -> bool:
    if formulas.strip_factor_call(expression) != expression:
        return True
    try:
        return formulas.evaluate_column(expression, validator.frame_with_numeric_x).nunique() <= 2
    except FormulaError:  # A basis has several columns.
        return False


def validate_computed_columns(
    formula: formulas.Formula, validator: SeriesValidator, rows: SeriesRows
) -> None:
    """Fail each series in which a column is a hinge, power or spline of x, or a period that interacts with x."""
    x = validator.axis.expression
    series = rows.series
    factors = dict.fromkeys(factor for term in formula.terms for factor in term if factor != x)
    is_tied = (series[1:] == series[:-1]) & (rows.x[1:] == rows.x[:-1])
    distinct_rows = np.flatnonzero(np.r_[True, ~is_tied])
    sample_indices = _sample_distinct_x(series[distinct_rows], validator.series_count)
    sample_rows = distinct_rows[sample_indices]

    def fail_flagged(flagged: BoolArray, values: np.ndarray, message: str) -> None:
        # A column that varies at one value of x is not a function of x.
        flagged[series[1:][is_tied & (values[1:] != values[:-1])]] = False
        for index in np.flatnonzero(flagged):
            validator.fail_series(int(index), message)

    for factor in factors:
        if _HARMONIC.search(encode_names(factor)):
            continue
        try:
            raw_values = formulas.evaluate_column(
                formulas.strip_factor_call(factor), validator.frame_with_numeric_x
            )
        except FormulaError:  # A basis has several columns.
            continue
        if any(x in term and factor in term for term in formula.terms):
            codes = pd.factorize(raw_values)[0][rows.positions]
            message = _build_message(f"{x}:{factor}", "changes the slope between periods of", validator)
            fail_flagged(
                _is_period(codes[distinct_rows], series[distinct_rows], validator.series_count),
                codes,
                message,
            )
        if raw_values.dtype.kind not in "fiu" or formulas.strip_factor_call(factor) != factor:
            continue
        sample = raw_values.to_numpy()[rows.positions[sample_rows]].astype(np.float64)
        flagged = np.zeros(validator.series_count, dtype=bool)
        # A column may have been computed from the period's number, as for months of unequal length.
        abscissae = [rows.x[sample_rows]]
        if np.diff(abscissae[0], 2)[series[sample_rows[2:]] == series[sample_rows[:-2]]].any():
            abscissae.append(sample_indices.astype(np.float64))
        for abscissa in abscissae:
            flagged |= _is_spline(sample, abscissa, series[sample_rows], validator.series_count)
        if flagged.any():
            message = _build_message(factor, "is a hinge, power or spline of", validator)
            fail_flagged(flagged, raw_values.to_numpy()[rows.positions], message)


def _sample_distinct_x(series: IndexArray, series_count: int) -> IndexArray:
    """Return the indices of at most ``_MAX_SAMPLE_SIZE`` evenly spaced distinct x values in each series."""
    counts = np.bincount(series, minlength=series_count)
    strides = -(-counts // _MAX_SAMPLE_SIZE)
    firsts = np.cumsum(counts) - counts
    sizes = -(-counts // np.maximum(strides, 1))
    ranks = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.repeat(firsts, sizes) + ranks * np.repeat(strides, sizes)


def _is_period(codes: IndexArray, series: IndexArray, series_count: int) -> BoolArray:
    """Return whether, in each series, ``codes`` splits x into runs and no code recurs in a later run."""
    starts_run = (np.diff(codes, prepend=-1) != 0) | (np.diff(series, prepend=-1) != 0)
    run_counts = np.bincount(series[starts_run], minlength=series_count)
    pairs = pd.unique(series[starts_run] * (codes.max() + 2) + codes[starts_run] + 1)
    code_counts = np.bincount(pairs // (codes.max() + 2), minlength=series_count)
    distinct_counts = np.bincount(series, minlength=series_count)
    return (run_counts == code_counts) & (run_counts > 1) & (2 * run_counts <= distinct_counts)


def _is_spline(values: FloatArray, x: FloatArray, series: IndexArray, series_count: int) -> BoolArray:
    """Return whether, in each series, ``values`` is a non-constant polynomial in ``x`` to rounding error, piecewise.

    A divided difference of order d + 1 is zero exactly where d + 2 points lie on a polynomial of degree d.
    """
    if len(values) < 5:
        return np.zeros(series_count, dtype=bool)
    differences = values
    sizes = np.abs(values)
    is_zero, is_inside = {}, {}
    with np.errstate(all="ignore"):
        for order in range(1, 5):
            is_inside[order] = series[order:] == series[:-order]
            widths = np.abs(x[order:] - x[:-order])
            differences, sizes = np.diff(differences) / widths, (sizes[1:] + sizes[:-1]) / widths
            is_zero[order] = np.abs(differences) <= _ROUNDING_TOLERANCE * sizes
    if not (is_zero[2].any() or is_zero[4].any()):
        return np.zeros(series_count, dtype=bool)

    def count_windows(order: int, holds: BoolArray) -> FloatArray:
        return np.bincount(series[order:], is_inside[order] & holds, series_count)

    is_sloped = ~is_zero[1]
    is_straight = is_zero[2] & is_inside[2]
    # A step changes between two x values only; a hinge keeps its slope over the next interval too.
    keeps_slope = is_sloped & (np.r_[is_straight, False] | np.r_[False, is_straight])
    is_hinge = (2 * count_windows(1, keeps_slope) > count_windows(1, is_sloped)) & (
        count_windows(2, is_straight) >= 3 * count_windows(2, ~is_straight)
    )
    is_curved = ~(is_straight[:-2] | is_straight[1:-1] | is_straight[2:])
    cubic_counts = count_windows(4, is_curved & is_zero[4])
    is_cubic = (cubic_counts >= 3) & (cubic_counts > count_windows(4, is_curved & ~is_zero[4]))
    # A straight line is collinear with x, which the fit reports itself.
    return (is_hinge & (count_windows(2, ~is_straight) > 0)) | is_cubic
