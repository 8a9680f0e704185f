"""Lets a series of a batch lack some levels of a factor, so that it is fitted as it would be alone."""

from dataclasses import replace

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.frames import IndexArray
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import FactorLevels


def mark_estimated_columns(
    rows: SeriesRows, frame: pd.DataFrame, design: formulas.Design, covariate_columns: tuple[int, ...]
) -> tuple[SeriesRows, FactorLevels]:
    """Return ``rows`` with ``is_estimated`` and ``level_codes``, and the levels of each factor that a series lacks.

    ``frame`` holds the columns of the design, in the order of ``rows``.
    """
    series = rows.series
    has_rows = rows.counts > 0
    levels, codes, presence = {}, [], []
    for factor in dict.fromkeys(factor for term in design.terms for factor in term):
        expression = formulas.strip_factor_call(factor)
        if formulas.as_column(expression) is None and expression == factor:
            continue
        values = formulas.evaluate_column(expression, frame)
        if expression == factor and values.dtype.kind in "fiub":
            continue
        factor_codes, factor_levels = pd.factorize(values)
        is_present = np.zeros((len(has_rows), len(factor_levels)), dtype=bool)
        is_present[series, factor_codes] = True
        if not is_present[has_rows].all():
            levels[expression] = factor_levels
            codes.append(factor_codes)
            presence.append(is_present)
    if not levels:
        return rows, levels
    _, examples, patterns = np.unique(np.hstack(presence), axis=0, return_index=True, return_inverse=True)
    is_estimated = np.ones((len(examples), len(covariate_columns)), dtype=bool)
    for pattern, example in enumerate(examples):
        if has_rows[example]:
            series_rows = frame.iloc[rows.starts[example] : rows.starts[example + 1]]
            names = formulas.Design.from_frame(design.terms, series_rows)[0].names
            is_estimated[pattern] = [design.names[column] in names for column in covariate_columns]
    return replace(
        rows, is_estimated=is_estimated[patterns[series]], level_codes=np.column_stack(codes)
    ), levels


def raise_if_absent_levels(
    frame: pd.DataFrame, series: IndexArray, rows: SeriesRows, levels: FactorLevels
) -> None:
    """Raise ``DataError`` if a row of ``frame`` has a level that the fitted rows of its ``series`` lack."""
    if rows.level_codes is None:
        return
    for (expression, factor_levels), codes in zip(levels.items(), rows.level_codes.T, strict=True):
        is_present = np.zeros((len(rows.counts), len(factor_levels)), dtype=bool)
        is_present[rows.series, codes] = True
        values = formulas.evaluate_column(expression, frame)
        is_absent = ~is_present[series, factor_levels.get_indexer(pd.Index(values))]
        problem = "the fit of that row's series never saw. Leave out that row"
        frames.raise_if_any(is_absent, values, formulas.get_label(expression), problem)
