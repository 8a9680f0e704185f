"""The fitted piecewise linear trends of many series, as arrays padded to the maximum knot count among them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from epiknot._core import trend as kernels
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.parallel import count_chunks
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import TrendSettings


class Intervals(NamedTuple):
    """Confidence limits and two-sided p-values, in arrays of one shape."""

    lower: FloatArray
    upper: FloatArray
    p_value: FloatArray

    def select(self, index: Any) -> Intervals:
        """Return the entries at ``index``, which is any NumPy index."""
        return Intervals(self.lower[index], self.upper[index], self.p_value[index])


class KnotIntervals(NamedTuple):
    """The standard error and the parametric confidence limits of each knot of each series."""

    se: FloatArray
    lower: FloatArray
    upper: FloatArray


@dataclass(frozen=True, eq=False)
class CandidateModels:
    """The best model for each knot count that was tried, sorted by series."""

    series: IndexArray
    knots: FloatArray
    """Padded with NaN."""
    deviance: FloatArray
    bic: FloatArray
    bic3: FloatArray
    weight: FloatArray
    """The weight of ``bic3`` in the weighted BIC; NaN unless the method is joinpoint."""

    @property
    def n_knots(self) -> IndexArray:
        return np.count_nonzero(~np.isnan(self.knots), axis=1)


@dataclass(frozen=True, eq=False)
class SelectionTests:
    """The hypothesis tests that selected the knot counts, sorted by series."""

    series: IndexArray
    null_knots: IndexArray
    alternative_knots: IndexArray
    statistic: FloatArray
    p_value: FloatArray
    level: FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class TrendState:
    """A fit of one or more series. Every field that is an array has one row for each series."""

    settings: TrendSettings
    rows: SeriesRows
    index: pd.Index
    """The row labels of the input frame. A pickle holds row positions instead, since labels may identify people."""
    keys: pd.DataFrame | None
    """The values of the ``by`` columns."""
    omitted: dict[str, IndexArray]
    """The number of omitted rows of each series, by reason."""
    unassigned_count: int
    """The number of rows that have a missing ``by`` value."""
    unconverged_count: int
    """The number of series that were dropped because their fit did not converge."""
    models: CandidateModels
    tests: SelectionTests
    knots: FloatArray
    """Padded with NaN."""
    estimates: FloatArray
    """Each segment's value at its start and its slope, padded with zeros, and then the covariate coefficients."""
    covariance: FloatArray
    """The covariance matrices of ``estimates``."""
    df: FloatArray
    deviance: FloatArray
    loglik: FloatArray
    dispersion: FloatArray
    nuisance: FloatArray
    """The parameter that ``settings.nuisance_name`` names."""
    overdispersion: FloatArray
    """The sigma of a count's variance ``mean + sigma * mean**2`` that ``rows.sqrt_weight`` allows for, or 0."""
    min_distinct_x: IndexArray
    """The minimum number of distinct x values that a segment with continuous knots was allowed."""
    shared_variance_ratio: FloatArray
    """The relative increase in the lines' variances from an error component shared by the rows at one x."""
    random_slope_variance: FloatArray
    """What variation in slope between groups adds to the variance of the common slope."""
    random_slope_covariance: FloatArray
    """What it adds to the covariance of that slope with the level at the mean x."""

    def __len__(self) -> int:
        return len(self.knots)

    def __getstate__(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"index": pd.RangeIndex(len(self.index))}

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A state is immutable, and a copy through __getstate__ would lose the labels.

    @cached_property
    def n_knots(self) -> IndexArray:
        return np.count_nonzero(~np.isnan(self.knots), axis=1)

    @cached_property
    def draw_cache(self) -> kernels.DrawCache:
        """The posterior draws behind averaged intervals, which are sampled on first use and never pickled."""
        return kernels.DrawCache()

    @property
    def max_segments(self) -> int:
        return self.knots.shape[1] + 1

    @cached_property
    def has_segment(self) -> BoolArray:
        return np.arange(self.max_segments) <= self.n_knots[:, None]

    @property
    def has_knot(self) -> BoolArray:
        return self.has_segment[:, 1:]

    @cached_property
    def edges(self) -> FloatArray:
        """The first x, the knots and the last x, which also pads the row."""
        first_x = self.rows.x[self.rows.starts[:-1], None]
        last_x = self.rows.x[self.rows.starts[1:] - 1, None]
        return np.hstack([first_x, np.fmin(self.knots, last_x), last_x])

    @property
    def ranges(self) -> FloatArray:
        """A new array of the first and last x."""
        return np.ascontiguousarray(self.edges[:, [0, -1]])

    @property
    def slope_indices(self) -> slice:
        return slice(1, 2 * self.max_segments, 2)

    @property
    def covariate_indices(self) -> slice:
        return slice(2 * self.max_segments, None)

    @property
    def slopes(self) -> FloatArray:
        return self.estimates[:, self.slope_indices]

    @property
    def covariate_coefficients(self) -> FloatArray:
        return self.estimates[:, self.covariate_indices]

    @property
    def has_covariate(self) -> BoolArray:
        """Whether each series estimates each covariate coefficient. The others are 0, with variance 0."""
        if self.rows.is_estimated is None:
            return np.ones(self.covariate_coefficients.shape, bool)
        return self.rows.is_estimated[self.rows.starts[:-1]]

    @property
    def variances(self) -> FloatArray:
        return np.diagonal(self.covariance, axis1=1, axis2=2)

    @property
    def slope_variances(self) -> FloatArray:
        return self.variances[:, self.slope_indices]


def split_series_range(series_count: int) -> list[tuple[int, int]]:
    """Return the start and stop of each chunk of series."""
    return list(pairwise(np.linspace(0, series_count, count_chunks(series_count) + 1).astype(int).tolist()))


def slice_state(state: TrendState, start: int, stop: int) -> TrendState:
    """Return the state of the series ``start:stop``, without their keys."""
    arrays: dict[str, Any] = {
        field.name: value[start:stop]
        for field in fields(state)
        if isinstance(value := getattr(state, field.name), np.ndarray)
    }
    return replace(
        state,
        rows=state.rows.take(np.arange(start, stop)),
        keys=None,
        omitted={reason: counts[start:stop] for reason, counts in state.omitted.items()},
        unassigned_count=0,
        unconverged_count=0,
        models=_slice_table(state.models, start, stop),
        tests=_slice_table(state.tests, start, stop),
        **arrays,
    )


def _slice_table[Table: (CandidateModels, SelectionTests)](table: Table, start: int, stop: int) -> Table:
    rows = slice(*np.searchsorted(table.series, [start, stop]))
    columns = {name: values[rows] for name, values in vars(table).items()}
    columns["series"] = columns["series"] - start
    return replace(table, **columns)
