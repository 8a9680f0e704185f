"""Inference for segmented regression and OKLS, whose knots are continuous."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, expit, ndtri, stdtrit

from epiknot import formulas, frames
from epiknot._core import trend as kernels
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.trend.contrasts import (
    build_knot_contrasts,
    build_line_contrasts,
    compute_predictor_variance,
    evaluate_contrasts,
    evaluate_predictor,
    find_segments,
    subtract_contrasts,
)
from epiknot.trend.levels import raise_if_absent_levels
from epiknot.trend.methods.base import KnotTestKind, TrendMethod
from epiknot.trend.resampled_bands import compute_band_margins, resample_margins
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import OKLS_TESTS, SEGMENTED_SELECTIONS, SegmentedSettings
from epiknot.trend.state import Intervals, KnotIntervals, TrendState
from epiknot.wald import compute_wald_interval

if TYPE_CHECKING:
    from epiknot._core.trend import BatchResult, KnotTestArrays


class SegmentedMethod(TrendMethod[SegmentedSettings]):
    """Maximum likelihood for a generalised linear model with a piecewise linear term."""

    def fit_series(self, rows: SeriesRows) -> BatchResult:
        return kernels.fit_segmented(rows, self.settings)

    def resample_intervals(self, state: TrendState, ranges: FloatArray, level: float) -> Intervals:
        arrays = kernels.resample_segmented(
            state.rows,
            self.settings,
            knots=state.knots,
            min_distinct_x=state.min_distinct_x,
            ranges=ranges,
            level=level,
        )
        return Intervals(**arrays)

    def compute_band_limits(
        self,
        state: TrendState,
        series: IndexArray,
        x: FloatArray,
        covariates: FloatArray,
        line: FloatArray,
        level: float,
    ) -> tuple[FloatArray, FloatArray]:
        """Resample the band, unless the model is an ordinary regression, whose band is Student's."""
        is_resampled = self._mark_resampled_series(state)[series]
        margins = np.empty((2, len(x)))
        if (indices := np.flatnonzero(is_resampled)).size:
            points = series[indices], x[indices], covariates[indices]
            margins[:, indices] = compute_band_margins(state, self.settings, *points, level)
            margins[:, indices] *= self._compute_group_correction(state, level)[series[indices]]
        if (indices := np.flatnonzero(~is_resampled)).size:
            quantiles = -stdtrit(self.compute_small_sample_correction(state)[0][:, 0], (1 - level) / 2)
            variances = compute_predictor_variance(state, series[indices], x[indices], covariates[indices])
            margins[:, indices] = quantiles[series[indices]] * np.sqrt(variances)
        return line - margins[0], line + margins[1]

    def _compute_group_correction(self, state: TrendState, level: float) -> FloatArray:
        """Return the factor on each series' band for estimating the variance of a random intercept.

        The resamples hold that variance at its maximum likelihood estimate, so their level is normal and not t.
        """
        if not (self.settings.grouped and self.settings.family == "normal"):
            return np.ones(len(state))
        df, multiplier = self.compute_small_sample_correction(state)
        tail = (1 - level) / 2
        return np.asarray(multiplier[:, 0] * stdtrit(df[:, 0], tail) / ndtri(tail))

    def _mark_resampled_series(self, state: TrendState) -> BoolArray:
        """Return which series have an estimated knot, groups, or rows that may share noise."""
        settings = self.settings
        is_resampled = (state.n_knots > len(settings.fixed_knots)) | settings.grouped
        if settings.family not in ("poisson", "binomial"):
            series = state.rows.series
            is_resampled[series[1:][(np.diff(state.rows.x) == 0) & (np.diff(series) == 0)]] = True
        return is_resampled

    def compute_forecast(
        self, state: TrendState, series: IndexArray, x: FloatArray, step_counts: IndexArray, level: float
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Forecast at the reference covariates and the mean offset, as a plot draws the line."""
        rows = state.rows
        covariates = self.build_covariates(None, state, np.arange(len(state)), state.edges[:, -1])
        line = evaluate_predictor(state, series, x, covariates[series])
        if rows.offset is not None:
            line += (np.add.reduceat(rows.offset, rows.starts[:-1]) / rows.counts)[series]
        below, above = resample_margins(state, self.settings, series, x, covariates, level, is_forecast=True)
        return line, line - below, line + above

    def test_additional_knot(
        self, state: TrendState, knots: FloatArray, kind: KnotTestKind
    ) -> KnotTestArrays:
        return kernels.test_additional_knot(state.rows, self.settings, knots=knots, kind=kind)

    def compute_knot_intervals(self, state: TrendState, level: float) -> KnotIntervals:
        """Use the delta method, and clip the limits to the range of x."""
        contrasts, slope_changes = build_knot_contrasts(state)
        series = contrasts.series
        with np.errstate(divide="ignore", invalid="ignore"):
            se = evaluate_contrasts(state, contrasts)[1] / np.abs(slope_changes)
            lower, upper, _ = compute_wald_interval(state.knots[state.has_knot], se, level, state.df[series])
        return KnotIntervals(se, *np.clip([lower, upper], state.edges[series, 0], state.edges[series, -1]))

    def compute_average_slope_se(
        self, state: TrendState, ranges: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        series = np.arange(len(state))
        start = np.nextafter(ranges[:, 0], np.inf)
        end = ranges[:, 1]
        at_start, at_end = (
            build_line_contrasts(state, series, find_segments(state, series, x), x) for x in (start, end)
        )
        _, change_se = evaluate_contrasts(state, subtract_contrasts(at_end, at_start))
        return change_se / (end - start), self.get_test_df(state)

    def get_test_df(self, state: TrendState) -> FloatArray:
        is_variance_estimated = self.settings.grouped or self.settings.family in ("normal", "quasipoisson")
        return state.df if is_variance_estimated else np.full(len(state), np.inf)

    def compute_small_sample_correction(self, state: TrendState) -> tuple[FloatArray, FloatArray]:
        """Give the between-group degrees of freedom to the terms that vary mostly between groups."""
        df, multiplier = super().compute_small_sample_correction(state)
        rows = state.rows
        if self.settings.family == "negative_binomial" and not self.settings.grouped:
            # The maximum likelihood estimate of sigma is biased downward, and is treated as known.
            df[:, 0] = state.df
        if self.settings.family != "normal" or rows.groups is None:
            return df, multiplier
        row_groups, group_keys = pd.factorize(rows.series * (rows.groups.max() + 1) + rows.groups)
        group_series = group_keys // (rows.groups.max() + 1)
        is_between = np.ones(df.shape, dtype=bool)
        for column, values in enumerate([] if rows.covariates is None else rows.covariates.T, start=1):
            total_squares = _sum_within_squares(values, rows.series, np.arange(len(state)))
            is_between[:, column] = (
                _sum_within_squares(values, row_groups, group_series) < 0.5 * total_squares
            )
        is_between[:, 1:] &= state.has_covariate
        group_counts = np.bincount(group_series)[:, None]
        between_df = np.maximum(group_counts - is_between.sum(axis=1, keepdims=True), 1)
        # The standard errors already have the correction n / (n - p) for the rows, but not that for the groups.
        inflation = np.maximum(group_counts / between_df * (state.df / rows.counts)[:, None], 1)
        return np.where(is_between, between_df, df), np.where(is_between, np.sqrt(inflation), multiplier)

    def compute_pearson_residuals(self, state: TrendState, linear_predictor: FloatArray) -> FloatArray:
        family = self.settings.family
        if family == "normal":
            return super().compute_pearson_residuals(state, linear_predictor)
        rows = state.rows
        exposure = 1.0 if rows.exposure is None else rows.exposure
        if family == "binomial":
            mean = exposure * expit(linear_predictor)
            variance = mean * expit(-linear_predictor)
        else:
            mean = exposure * np.exp(linear_predictor)
            variance = mean + state.nuisance[rows.series] * mean**2 if family == "negative_binomial" else mean
        return np.asarray(rows.sqrt_weight * (rows.response - mean) / np.sqrt(variance))

    def build_covariates(
        self, frame: pd.DataFrame | None, state: TrendState, series: IndexArray, x: FloatArray
    ) -> FloatArray:
        settings = self.settings
        rows = state.rows
        if settings.design is None or rows.covariates is None:
            return np.empty((len(x), 0))
        if frame is None:
            means = np.add.reduceat(rows.covariates, rows.starts[:-1]) / rows.counts[:, None]
            return np.where(self._mark_modifier_columns(settings.design), 0.0, means)[series]
        frame = settings.axis.replace_column(frame, x)
        matrix = settings.design.matrix(frame)[:, settings.covariate_columns]
        raise_if_absent_levels(frame, series, rows, settings.factor_levels)
        return matrix

    @cached_property
    def _slope_modifiers(self) -> set[str]:
        """The expressions that interact with x."""
        x = self.settings.axis.expression
        terms = () if self.settings.design is None else self.settings.design.terms
        return {factor for term in terms if x in term for factor in term} - {x}

    def _mark_modifier_columns(self, design: formulas.Design) -> list[bool]:
        """Return which covariate columns contain a slope modifier. The reported slopes hold where they are 0."""
        terms = zip(design.terms, design.columns_of_term, strict=True)
        modifier_columns = {
            column for term, columns in terms if self._slope_modifiers & set(term) for column in columns
        }
        return [column in modifier_columns for column in self.settings.covariate_columns]

    def describe_reference_covariates(self) -> str:
        if self._slope_modifiers:
            return f"at the reference level (or 0) of {', '.join(sorted(self._slope_modifiers))}"
        return "at the mean covariates" if self.settings.covariate_names else ""

    def read_offset(self, frame: pd.DataFrame) -> FloatArray | float:
        total: FloatArray | float = 0.0
        for expression in self.settings.offsets:
            total = total + frames.as_numbers(formulas.evaluate_column(expression, frame), expression)
        return total

    def get_min_count_dispersion(self) -> float | None:
        # Cluster-robust inference holds with any weights. An estimated count may have any dispersion.
        return 0.0 if self.settings.family == "quasipoisson" and not self.settings.grouped else None

    def count_parameters(self, n_knots: int) -> int:
        settings = self.settings
        variance_count = (
            1 + settings.grouped if settings.family == "normal" else settings.family == "negative_binomial"
        )
        return 2 * n_knots - len(settings.fixed_knots) + 2 + len(settings.covariate_names) + variance_count

    def build_notes(self, state: TrendState) -> list[str]:
        notes = []
        if (min_distinct_x := state.min_distinct_x[0]) > self.settings.min_points:
            notes.append(
                f"Segments were held to {min_distinct_x} values of x or more, since shorter ones had no finite "
                "maximum likelihood estimate (separation)."
            )
        if self._is_overdispersed(state):
            remedy = (
                "family='quasipoisson' or 'negative_binomial'"
                if self.settings.family == "poisson"
                else "groups=, with each row its own group if need be"
            )
            notes.append(
                f"The counts vary {state.deviance[0] / state.df[0]:.1f} times as much as this family allows "
                f"(overdispersion), so the intervals are too narrow and knots may be spurious. Use {remedy}."
            )
        return notes

    def _is_overdispersed(self, state: TrendState) -> bool:
        family = self.settings.family
        if family not in ("poisson", "binomial") or self.settings.grouped:
            return False
        rows = state.rows
        trials = 1.0 if rows.exposure is None else rows.exposure
        rarer_counts = (
            rows.response if family == "poisson" else np.minimum(rows.response, trials - rows.response)
        )
        deviance = state.deviance[0]
        df = state.df[0]
        # The deviance is chi-squared only if the counts are not small.
        return bool(np.median(rarer_counts) >= 5 and deviance > 1.2 * df and chdtrc(df, deviance) < 0.001)

    def describe_settings(self) -> dict[str, Any]:
        settings = self.settings
        description = {"family": f"{settings.family}, {settings.link} scale"}
        if settings.covariate_names:
            description["along"] = settings.axis.name
            if self._slope_modifiers:
                description["along"] += f", {self.describe_reference_covariates()}"
        if settings.grouped:
            description["groups"] = (
                "random intercept" if settings.family == "normal" else "cluster-robust inference"
            )
        is_count_fixed = settings.min_knots == settings.max_knots
        selection = None if is_count_fixed else (SEGMENTED_SELECTIONS | OKLS_TESTS)[settings.selection]
        return description | {f"{settings.knot_name}s": self.describe_knots(selection)}


def _sum_within_squares(values: FloatArray, row_groups: IndexArray, group_series: IndexArray) -> FloatArray:
    """Return each series' sum of squares about the means of its groups."""
    means = np.bincount(row_groups, values) / np.bincount(row_groups)
    return np.asarray(np.bincount(group_series[row_groups], (values - means[row_groups]) ** 2))
