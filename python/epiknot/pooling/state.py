"""The aligned estimates of m analyses, from which every pooled table is computed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epiknot.errors import DataError
from epiknot.frames import BoolArray, FloatArray
from epiknot.pooling.estimates import PoolingInput, align_rows, check_settings
from epiknot.pooling.links import Link
from epiknot.pooling.row_counts import RowCounts
from epiknot.pooling.rules import apply_rubin_rules
from epiknot.pooling.tables import apply_table_limits

# The square of a smaller magnitude does not overflow.
_MAX_MAGNITUDE = 1e150


@dataclass(frozen=True, eq=False)
class PooledState:
    """Arrays are on the scale of ``link``, with a row for each data set and a column for each quantity."""

    names: dict[Any, Any]
    """The columns that identify each quantity."""
    link: Link
    estimates: FloatArray
    errors: FloatArray
    method: str
    df_complete: FloatArray | float
    """One value, or one for each quantity."""
    rubin: Mapping[str, FloatArray]
    """The result of :func:`apply_rubin_rules`."""
    bounds: tuple[FloatArray | float, FloatArray | float] | None
    is_untested: BoolArray | None
    limit_getters: tuple[tuple[Callable[[float], FloatArray], Any], ...]
    """Each fit's ``get_limits`` and row order; empty unless every fit has limits that are not Wald limits."""
    covariance_getters: tuple[tuple[Callable[[], Any], Any], ...]
    """Each fit's ``get_covariance`` and row order; empty unless every fit has a covariance matrix."""
    draws: tuple[FloatArray, ...]
    """Each fit's posterior draws; empty unless every fit has them."""
    diagnostics: Mapping[str, FloatArray]
    """The total ``ess`` and maximum ``rhat`` of ``draws``, if there are any."""
    row_counts: RowCounts


def build_pooled_state(
    inputs: Sequence[PoolingInput], method: str | None, df_complete: float | None, row_counts: RowCounts
) -> PooledState:
    """Put ``inputs`` on one scale, align their rows, and apply Rubin's rules."""
    inputs = apply_table_limits(inputs)
    check_settings(inputs)
    first = inputs[0]
    ordered = list(zip(inputs, align_rows(inputs), strict=True))
    estimates = np.array([fit.estimate[order] for fit, order in ordered])
    errors = np.array([fit.se[order] for fit, order in ordered])
    _validate_range(estimates, -_MAX_MAGNITUDE, "estimate", first.names)
    _validate_range(errors, 0, "standard error", first.names)
    limit_getters = tuple((fit.get_limits, order) for fit, order in ordered if fit.get_limits is not None)
    covariance_getters = tuple((fit.get_covariance, order) for fit, order in ordered if fit.get_covariance)
    draws = tuple(fit.draws[:, order] for fit, order in ordered if fit.draws is not None)
    has_draws = len(draws) == len(inputs)
    if method in (None, "adjusted_mix"):
        method = "adjusted_mix" if has_draws else "rubin"
    df = float(df_complete) if df_complete else _get_minimum_df(ordered)
    return PooledState(
        names=first.names,
        link=first.link,
        estimates=estimates,
        errors=errors,
        method=str(method),
        df_complete=df,
        rubin=apply_rubin_rules(estimates, errors, df),
        bounds=first.bounds,
        is_untested=first.is_untested,
        limit_getters=limit_getters if len(limit_getters) == len(inputs) else (),
        covariance_getters=covariance_getters if len(covariance_getters) == len(inputs) else (),
        draws=draws if has_draws else (),
        diagnostics=_combine_diagnostics(ordered) if has_draws else {},
        row_counts=row_counts,
    )


def format_row_label(names: Mapping[Any, Any], row: int) -> str:
    """Return the label of quantity ``row`` for a message."""
    return ", ".join(str(labels[row]) for labels in names.values()) or f"row {row}"


def _validate_range(values: FloatArray, minimum: float, statistic: str, names: Mapping[Any, Any]) -> None:
    is_valid = (values >= minimum) & (values < _MAX_MAGNITUDE)
    # A quantity that is NaN in every fit, such as the standard error of a fixed knot, stays NaN.
    if not is_valid.all() and (is_invalid := ~is_valid & ~np.isnan(values).all(axis=0)).any():
        fit, row = np.argwhere(is_invalid)[0].tolist()
        raise DataError(
            f"Fit {fit} has {values[fit, row]} as the {statistic} of {format_row_label(names, row)}, so it cannot "
            "be pooled. Check that the analysis converges on every data set, and the scale of its columns."
        )


def _combine_diagnostics(ordered: Sequence[tuple[PoolingInput, Any]]) -> dict[str, FloatArray]:
    return {
        "ess": np.sum([fit.diagnostics["ess"][order] for fit, order in ordered], axis=0),
        "rhat": np.max([fit.diagnostics["rhat"][order] for fit, order in ordered], axis=0),
    }


def _get_minimum_df(ordered: Sequence[tuple[PoolingInput, Any]]) -> FloatArray | float:
    """Return the minimum complete-data degrees of freedom over the fits: one value, or one for each quantity."""
    if not any(isinstance(fit.df_complete, np.ndarray) for fit, _ in ordered):
        return float(min(float(fit.df_complete) for fit, _ in ordered))
    return np.min([np.broadcast_to(fit.df_complete, fit.se.shape)[order] for fit, order in ordered], axis=0)
