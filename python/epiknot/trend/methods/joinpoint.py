"""Inference for joinpoint regression, whose knots lie on a grid."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import fdtri

from epiknot._core import trend as kernels
from epiknot.frames import FloatArray, IndexArray
from epiknot.trend.contrasts import compute_segment_fractions, find_segments
from epiknot.trend.methods.base import TrendMethod
from epiknot.trend.poisson_weights import SMALL_COUNT
from epiknot.trend.posterior import Quantity, summarise_posterior
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import JOINPOINT_SELECTIONS, POISSON_VARIANCES, JoinpointSettings
from epiknot.trend.state import Intervals, KnotIntervals, TrendState
from epiknot.validation import validate_choice

if TYPE_CHECKING:
    from epiknot._core.trend import BatchResult

_MAX_GRID_SIZE_IN_REPR = 200
# The kernel's bound on an estimate of rho, less the tolerance of its search.
_MAX_ABS_RHO = 0.99 - 1e-6
_VARIANCE_DESCRIPTIONS = {
    "constant": "constant variance",
    "se": "standard errors given",
    "poisson": "Poisson variance",
    "nci_poisson": "Poisson variance, as NCI's",
}


class JoinpointMethod(TrendMethod[JoinpointSettings]):
    """Weighted least squares with an exact grid search for the knots."""

    def fit_series(self, rows: SeriesRows) -> BatchResult:
        return kernels.fit_joinpoint(rows, self.settings)

    def resample_intervals(self, state: TrendState, ranges: FloatArray, level: float) -> Intervals:
        arrays = kernels.resample_joinpoint(
            state.rows, self.settings, knots=state.knots, rho=state.nuisance, ranges=ranges, level=level
        )
        return Intervals(**arrays)

    def resolve_ci(self, ci: str | None) -> str:
        if ci is None:
            return "empirical" if self.settings.preset == "nci" else "averaged"
        return validate_choice("ci", ci, ("averaged", "empirical", "parametric"))

    def compute_band_limits(
        self,
        state: TrendState,
        series: IndexArray,
        x: FloatArray,
        covariates: FloatArray,
        line: FloatArray,
        level: float,
    ) -> tuple[FloatArray, FloatArray]:
        posterior = summarise_posterior(state, series, Quantity.TREND, [x], level)
        return np.minimum(posterior.lower, line), np.maximum(posterior.upper, line)

    def compute_forecast(
        self, state: TrendState, series: IndexArray, x: FloatArray, step_counts: IndexArray, level: float
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        posterior = summarise_posterior(state, series, Quantity.FORECAST, [x, step_counts], level)
        return posterior.median, posterior.lower, posterior.upper

    def compute_knot_intervals(self, state: TrendState, level: float) -> KnotIntervals:
        """Invert the F test of the knots' locations. A knot on a grid has no standard error."""
        numerator_df = np.maximum(state.n_knots, 1)
        denominator_df = np.maximum(state.rows.counts - 2 * state.n_knots - 2, 1)
        unique_dfs, inverse = np.unique(numerator_df + 1j * denominator_df, return_inverse=True)
        ratios = 1 + numerator_df * fdtri(unique_dfs.real, unique_dfs.imag, level)[inverse] / denominator_df
        limits = kernels.profile_joinpoints(
            state.rows, self.settings, knots=state.knots, rho=state.nuisance, max_sse_ratios=ratios
        )
        return KnotIntervals(se=np.full(len(limits["lower"]), np.nan), **limits)

    def compute_average_slope_se(
        self, state: TrendState, ranges: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        fractions = compute_segment_fractions(state, ranges)
        if self.settings.fixed_knots:
            covariance = state.covariance[:, state.slope_indices, state.slope_indices]
            return np.sqrt(np.einsum("si,sij,sj->s", fractions, covariance, fractions)), state.df
        variance = (fractions**2 * state.slope_variances).sum(axis=1, where=fractions > 0)
        return np.sqrt(variance), np.where(np.count_nonzero(fractions, axis=1) == 1, state.df, np.inf)

    def build_covariates(
        self, frame: pd.DataFrame | None, state: TrendState, series: IndexArray, x: FloatArray
    ) -> FloatArray:
        if (jump := self.settings.jump) is None:
            return np.empty((len(x), 0))
        # The lines of the segments that start after the jump already include it.
        rows = state.rows
        first_x_after_jump = np.minimum.reduceat(np.where(rows.x > jump, rows.x, np.inf), rows.starts[:-1])
        segment_start = state.edges[series, find_segments(state, series, x)]
        return ((x > jump).astype(np.float64) - (segment_start >= first_x_after_jump[series]))[:, None]

    def get_min_count_dispersion(self) -> float | None:
        return 1.0 if self.settings.variance == "poisson" and self.settings.preset != "nci" else None

    def count_parameters(self, n_knots: int) -> int:
        settings = self.settings
        return (
            2 * n_knots - len(settings.fixed_knots) + 3 + (settings.jump is not None) + (settings.rho is None)
        )

    def is_resampling_fast(self, row_count: int) -> bool:
        grid_size = row_count * (1 + self.settings.grid_points)
        is_averaged = self.resolve_ci(None) == "averaged"
        return is_averaged or bool(self.settings.fixed_knots) or grid_size <= _MAX_GRID_SIZE_IN_REPR

    def describe_settings(self) -> dict[str, Any]:
        settings = self.settings
        errors = _VARIANCE_DESCRIPTIONS[settings.variance]
        if settings.rho != 0:
            errors += f", AR(1) {'estimated' if settings.rho is None else 'given'}"
        selection = (
            None if settings.min_knots == settings.max_knots else JOINPOINT_SELECTIONS[settings.selection]
        )
        description = {
            "model": "log-linear" if settings.link == "log" else "linear",
            "errors": errors,
            "joinpoints": self.describe_knots(selection),
        }
        if settings.preset is not None:
            description["preset"] = settings.preset
        if settings.jump is not None:
            description["jump at"] = settings.axis.format_value(settings.jump)
        return description

    def build_notes(self, state: TrendState) -> list[str]:
        notes = self._build_weight_notes(state)
        if self.settings.rho is None and abs(state.nuisance[0]) >= _MAX_ABS_RHO:
            notes.append(
                f"The estimate of rho is at its bound of {state.nuisance[0]:.2f}, so the errors have absorbed "
                "structure that the line omits. Compare the plot with that of a fit without rho=."
            )
        return notes

    def _build_weight_notes(self, state: TrendState) -> list[str]:
        settings = self.settings
        if settings.uses_nci_correlation and settings.rho != 0 and settings.variance != "constant":
            return ["With standard errors made from the response, NCI's AR(1) covariance biases the fit."]
        if (
            settings.variance not in POISSON_VARIANCES
            or (state.rows.count_bounds is not None and not np.isnan(state.rows.count_bounds).any())
            or compute_event_counts(state).min().round() >= SMALL_COUNT
        ):
            return []
        if settings.variance == "poisson":
            return [
                f"Some counts are under {SMALL_COUNT}, so the fit corrects the bias of weighting by them."
            ]
        return [f"With counts under {SMALL_COUNT}, NCI's weights bias the level and flatten the trend."]


def compute_event_counts(state: TrendState) -> FloatArray:
    """Return the counts behind the observed values of a fit with Poisson variance."""
    rows = state.rows
    return rows.observed if rows.exposure is None else rows.observed * rows.exposure / state.settings.per
