"""Tests of coincidence and parallelism of two series, and the difference of their AAPCs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from epiknot._core import trend as kernels
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.trend.censored_counts import count_censored_rows
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import JoinpointSettings
from epiknot.trend.state import TrendState
from epiknot.trend.tables import resolve_ranges
from epiknot.wald import compute_wald_interval

TEST_COLUMNS = ["hypothesis", "n_knots", "statistic", "p_value"]


def run_permutation_tests(
    first: TrendState, second: TrendState, n_knots: int | None, permutations: int, seed: int
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the table of both tests, and the number of rows that they omit by reason."""
    first_settings, second_settings = _validate_settings(first, second)
    rows = _intersect_rows(first.rows, second.rows)
    settings = replace(first_settings, selection="wbic", permutations=permutations, seed=seed)
    if n_knots is None:
        is_count_fixed = all(fit.min_knots == fit.max_knots for fit in (first_settings, second_settings))
        n_knots = (
            int(max(first.n_knots[0], second.n_knots[0]))
            if is_count_fixed
            else _select_knot_count(rows, settings)
        )
    tests = kernels.compare_joinpoint_series(rows, settings, n_knots=n_knots)
    table = pd.DataFrame({"hypothesis": ["coincident", "parallel"], "n_knots": n_knots, **tests})
    omitted_count = len(first.rows.x) + len(second.rows.x) - len(rows.x)
    return table, {"only one series has that x": omitted_count} if omitted_count else {}


def _validate_settings(
    first_state: TrendState, second_state: TrendState
) -> tuple[JoinpointSettings, JoinpointSettings]:
    first, second = first_state.settings, second_state.settings
    remedy = "Pass permutations=0 to compare AAPCs only."
    if not (
        isinstance(first, JoinpointSettings)
        and isinstance(second, JoinpointSettings)
        and first.rho == second.rho == 0
    ):
        raise OptionError(f"The tests need joinpoint fits without rho=. {remedy}")
    if any(count_censored_rows(state.rows) for state in (first_state, second_state)):
        raise OptionError(f"The tests permute residuals, which censored counts lack. {remedy}")
    if first.fixed_knots or second.fixed_knots:
        raise OptionError(f"The tests search for joinpoints, so they need fits without knots=. {remedy}")
    for name in ("variance", "per", "jump", "min_from_end", "min_between", "grid_points"):
        if getattr(first, name) != getattr(second, name):
            raise OptionError(f"The two fits differ in {name}. Fit both with the same settings.")
    return first, second


def _intersect_rows(first: SeriesRows, second: SeriesRows) -> SeriesRows:
    """Return both series at the values of x that they have in common."""
    x, first_indices, second_indices = np.intersect1d(first.x, second.x, return_indices=True)
    if len(x) < 3:
        raise DataError(
            f"The series share {len(x)} values of x, but the tests need 3. Compare series of one period."
        )
    columns = {
        name: np.r_[getattr(first, name)[first_indices], getattr(second, name)[second_indices]]
        for name in ("positions", "x", "response", "sqrt_weight", "observed")
    }
    return SeriesRows(starts=np.arange(3) * len(x), **columns)


def _select_knot_count(rows: SeriesRows, settings: JoinpointSettings) -> int:
    """Return one more than the knot count of the series' weighted mean. The separate fits' would inflate the size."""
    first, second = np.split(rows.response, 2)
    first_weights, second_weights = np.split(rows.sqrt_weight**2, 2)
    total_weights = first_weights + second_weights
    second = second - np.average(second - first, weights=first_weights * second_weights / total_weights)
    mean = replace(
        rows.take(np.array([0])),
        response=(first_weights * first + second_weights * second) / total_weights,
        sqrt_weight=np.sqrt(total_weights),
    )
    result = kernels.fit_joinpoint(mean, replace(settings, min_knots=0))
    if result["failures"]:
        raise DataError(result["failures"][0]["message"])
    return int(min(result["fits"]["knots"].shape[1] + 1, len(result["models"]["series"]) - 1))


def find_common_range(
    first: TrendState, second: TrendState, start: Any, end: Any, last: int | None
) -> FloatArray:
    """Return the start and end of the part of the requested range that both series cover."""
    ranges = np.vstack([resolve_ranges(state, start, end, last) for state in (first, second)])
    common_end = ranges[:, 1].min()
    if last is not None:
        distinct_x = [np.unique(x[x <= common_end]) for x in (first.rows.x, second.rows.x)]
        if min(map(len, distinct_x)) < last:
            raise OptionError(f"The series do not share last={last} observations. Use a smaller number.")
        ranges[:, 0] = [x[-last] for x in distinct_x]
    return np.array([ranges[:, 0].max(), common_end])


def subtract_averages(first: pd.DataFrame, second: pd.DataFrame, name: str, level: float) -> pd.DataFrame:
    """Return the difference in column ``name`` of two AAPC tables, with the MOVER interval of Zou and Donner (2008)."""
    difference = first[name] - second[name]
    lower_margin = np.hypot(first[name] - first.lower, second.upper - second[name])
    upper_margin = np.hypot(first.upper - first[name], second[name] - second.lower)
    # The p-value treats the margin on the side of zero as that of a normal interval.
    se = np.where(difference > 0, lower_margin, upper_margin) / ndtri((1 + level) / 2)
    return pd.DataFrame(
        {
            "start": first.start,
            "end": first.end,
            "first": first[name],
            "second": second[name],
            "difference": difference,
            "lower": difference - lower_margin,
            "upper": difference + upper_margin,
            "p_value": compute_wald_interval(difference, se, level)[2],
        }
    )


def build_comparison_table(tests: pd.DataFrame, difference: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return ``tests`` and the ``difference`` in the average ``name`` in the layout of ``tidy()``."""
    missing = [np.nan] * len(tests)
    return pd.DataFrame(
        {
            "part": ["test"] * len(tests) + ["difference"],
            "term": [*tests.hypothesis, name],
            "estimate": [*tests.statistic, *difference.difference],
            "se": np.nan,
            "lower": [*missing, *difference.lower],
            "upper": [*missing, *difference.upper],
            "p_value": [*tests.p_value, *difference.p_value],
        }
    )
