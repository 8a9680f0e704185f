"""The interface that each trend method implements."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from epiknot.errors import OptionError
from epiknot.frames import FloatArray, IndexArray
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import TrendSettings
from epiknot.trend.state import Intervals, KnotIntervals, TrendState
from epiknot.validation import validate_choice

if TYPE_CHECKING:
    from epiknot._core.trend import BatchResult, KnotTestArrays

type KnotTestKind = Literal["davies", "score"]


class TrendMethod[Settings: TrendSettings](ABC):
    """The computations that differ between trend methods."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def fit_series(self, rows: SeriesRows) -> BatchResult:
        """Call the fitting kernel on every series of ``rows``."""

    @abstractmethod
    def resample_intervals(self, state: TrendState, ranges: FloatArray, level: float) -> Intervals:
        """Return the empirical-quantile intervals of each series' terms and average slope, concatenated."""

    @abstractmethod
    def compute_knot_intervals(self, state: TrendState, level: float) -> KnotIntervals:
        """Return the parametric intervals of knots that were estimated."""

    @abstractmethod
    def compute_average_slope_se(
        self, state: TrendState, ranges: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the standard error of the average slope over each range, and its degrees of freedom."""

    @abstractmethod
    def build_covariates(
        self, frame: pd.DataFrame | None, state: TrendState, series: IndexArray, x: FloatArray
    ) -> FloatArray:
        """Return the covariate matrix of ``frame``; without a frame, that of the reference covariates."""

    @abstractmethod
    def count_parameters(self, n_knots: int) -> int:
        """Return the number of estimated parameters of a model with ``n_knots`` knots."""

    @abstractmethod
    def describe_settings(self) -> dict[str, Any]:
        """Return the settings that a summary prints."""

    @abstractmethod
    def build_notes(self, state: TrendState) -> list[str]:
        """Return the summary's notes on the fit of one series."""

    def describe_knots(self, selection: str | None) -> str:
        """Return how the knots were determined. ``selection`` is ``None`` if their number was fixed."""
        if knots := self.settings.fixed_knots:
            return f"fixed at {', '.join(map(self.settings.axis.format_value, knots))}"
        return "fixed" if selection is None else f"chosen by {selection}"

    def describe_reference_covariates(self) -> str:
        """Return the covariate values at which a plot draws the line, or "" if there are no covariates."""
        return ""

    def resolve_ci(self, ci: str | None) -> str:
        """Validate the kind of interval ``ci``, and replace ``None`` by the method's default."""
        return "empirical" if ci is None else validate_choice("ci", ci, ("empirical", "parametric"))

    @abstractmethod
    def compute_band_limits(
        self,
        state: TrendState,
        series: IndexArray,
        x: FloatArray,
        covariates: FloatArray,
        line: FloatArray,
        level: float,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the band about the fitted ``line`` on the link scale."""

    @abstractmethod
    def compute_forecast(
        self, state: TrendState, series: IndexArray, x: FloatArray, step_counts: IndexArray, level: float
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the estimates and prediction limits on the link scale, ``step_counts`` rows after the last."""

    def is_resampling_fast(self, row_count: int) -> bool:
        """Return whether the default intervals are fast enough to compute in ``repr``."""
        return True

    def get_test_df(self, state: TrendState) -> FloatArray:
        """Return each series' degrees of freedom for the test of a slope or a coefficient."""
        return state.df

    def compute_small_sample_correction(self, state: TrendState) -> tuple[FloatArray, FloatArray]:
        """Return degrees of freedom and standard error multipliers, for each series' level and then its covariates."""
        df = np.repeat(self.get_test_df(state)[:, None], 1 + len(self.settings.covariate_names), axis=1)
        return df, np.ones(df.shape)

    def compute_pearson_residuals(self, state: TrendState, linear_predictor: FloatArray) -> FloatArray:
        """Return the Pearson residuals of ``state.rows``, which are not scaled by the dispersion."""
        return state.rows.sqrt_weight * (state.rows.response - linear_predictor)

    def get_min_count_dispersion(self) -> float | None:
        """Return the lower bound of the dispersion if the counts' variance function is estimated, else ``None``."""
        return None

    def read_offset(self, frame: pd.DataFrame) -> FloatArray | float:
        """Return the sum of the formula's offsets in the rows of ``frame``."""
        return 0.0

    def test_additional_knot(
        self, state: TrendState, knots: FloatArray, kind: KnotTestKind
    ) -> KnotTestArrays:
        """Test each series' model with ``knots`` against the model with one more knot."""
        raise OptionError(
            f"The {kind} test is for segmented and okls fits. Here, use selection='permutation'."
        )
