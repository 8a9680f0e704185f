"""The printed summaries of one trend and of a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from epiknot.summary import Summary, describe_omitted_rows
from epiknot.trend import tables
from epiknot.trend.averaged import AveragedIntervals
from epiknot.trend.censored_counts import count_censored_rows
from epiknot.trend.methods import get_method
from epiknot.trend.settings import has_jump
from epiknot.trend.state import TrendState

# The |t| above which a slope is clearly non-zero if its knots are taken as known.
_CLEAR_SLOPE_T = 4
MISFIT_NOTE = "The selected model misfits this period, so its average change is the median over all models."


def count_omitted_rows(state: TrendState) -> dict[str, int]:
    """Return the number of rows that were omitted from the fitted series or belong to no series, by reason."""
    counts = {reason: int(counts.sum()) for reason, counts in state.omitted.items()}
    counts["a by column is missing"] = state.unassigned_count
    return {reason: count for reason, count in counts.items() if count}


def describe_censored_rows(state: TrendState) -> list[str]:
    """Return a note with the number of censored counts, if there are any."""
    if count := count_censored_rows(state.rows):
        return [f"{count:,} of {len(state.rows.x):,} counts are suppressed, and were fitted as censored."]
    return []


def get_nuisance(state: TrendState) -> dict[str, float]:
    """Return the nuisance parameter of one series by its name, if the model has one."""
    name = state.settings.nuisance_name
    return {name: float(state.nuisance[0])} if name else {}


def summarise_series(state: TrendState, level: float, resample: tables.Resampler | None) -> Summary:
    """Return the summary of a state of one series."""
    settings = state.settings
    segments = tables.build_segment_table(state, level, resample)
    average = tables.build_aapc_table(state, state.ranges, level, resample)
    sections = {
        "Segments": segments,
        "Average change": average.drop(columns="is_averaged", errors="ignore"),
        f"{settings.knot_name}s".capitalize(): tables.build_knot_table(state, level, resample),
    }
    if has_jump(settings):
        sections["Jump"] = tables.build_jump_table(state, level, resample)
    elif covariate_count := np.count_nonzero(state.has_covariate):
        sections["Covariates"] = tables.build_coefficient_table(state, level, resample).iloc[
            -covariate_count:, 1:
        ]
    if len(models := tables.build_selection_table(state)) > 1:
        knots = [
            ", ".join(map(settings.axis.format_value, row[~np.isnan(row)])) for row in state.models.knots
        ]
        sections["Models compared"] = models.assign(
            knots=knots, selected=np.where(models.selected, "yes", "")
        )
    sections["Tests"] = tables.build_test_table(state)
    sections = {name: table.dropna(axis=1, how="all") for name, table in sections.items() if len(table)}
    metadata = get_method(settings).describe_settings() | get_nuisance(state)
    metadata |= {
        "observations": len(state.rows.x),
        "deviance": float(state.deviance[0]),
        "intervals": f"{100 * level:g}%, {_describe_intervals(resample)}",
    }
    notes = _build_notes(state, segments, level, resample)
    if "is_averaged" in average and average["is_averaged"].any():
        notes.append(MISFIT_NOTE)
    return Summary(f"{settings.name}: {settings.formula}", metadata, sections, notes)


def _describe_intervals(resample: tables.Resampler | None) -> str:
    if isinstance(resample, AveragedIntervals):
        return "averaged over models"
    return "parametric" if resample is None else "empirical quantile"


def _build_notes(
    state: TrendState, segments: pd.DataFrame, level: float, resample: tables.Resampler | None
) -> list[str]:
    settings = state.settings
    notes = describe_omitted_rows(count_omitted_rows(state)) + describe_censored_rows(state)
    if state.dispersion[0] == 0:
        notes.append("The line fits exactly, so there is no residual variance for intervals or tests.")
    elif np.isnan(segments.slope_se).any():
        notes.append("The data do not determine a parametric standard error for every segment.")
    is_wide = (segments.p_value > 1 - level) & (segments.slope.abs() > _CLEAR_SLOPE_T * segments.slope_se)
    if is_wide.any() and not isinstance(resample, AveragedIntervals):
        notes.append(
            f"A segment with a clear slope has a wide interval, because its {settings.knot_name}s could lie "
            "elsewhere. For the change over exactly that period, use aapc(start, end)."
        )
    if resample is not None and (segments.p_value <= 0.01).any():
        notes.append(f"Resampled p-values cannot go below {2 / (settings.resamples + 1):.2g}.")
    if sigma := state.overdispersion[0]:
        notes.append(
            "The counts' variance rises faster than their mean, so the weights take it as proportional to "
            f"mean + {sigma:.3g} * mean^2."
        )
    return notes + get_method(settings).build_notes(state)


def summarise_batch(state: TrendState, failures: Mapping[Any, str]) -> Summary:
    """Return the summary of a batch. ``failures`` maps the key of each series that was not fitted to its error."""
    settings = state.settings
    sections = {"Series": tables.build_overview_table(state)}
    if failures:
        sections["Not fitted"] = pd.DataFrame({"series": map(str, failures), "reason": failures.values()})
    notes = describe_omitted_rows(count_omitted_rows(state)) + describe_censored_rows(state)
    notes.append("segments() and aapc() give the trends of all series.")
    metadata = get_method(settings).describe_settings() | {
        "series": f"{len(state):,} fitted, {len(failures):,} not"
    }
    return Summary(f"{settings.name}: {settings.formula}", metadata, sections, notes)
