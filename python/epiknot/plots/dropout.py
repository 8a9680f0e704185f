"""The figures of a sensitivity analysis."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from epiknot.errors import OptionError
from epiknot.frames import FloatArray
from epiknot.joint.dropout.state import StudyState
from epiknot.plots.joint import (
    Panels,
    add_shared_legend,
    compute_binned_means,
    draw_band,
    get_colour,
    get_colours,
    resolve_panels,
)
from epiknot.plots.style import create_panels, escape_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BINS = 15


def plot_forest(table: pd.DataFrame, parts: list[str], panels: Panels) -> Figure:
    """A panel for each term, with a row for each scenario."""
    groups = table[table["part"].isin(parts)].groupby(["part", "term"], sort=False)
    if not len(groups):
        raise OptionError(f"parts={parts!r} has no terms. Use some of {list(table['part'].unique())}.")
    colours = get_colours(list(table["scenario"].unique()))
    figure, axes = resolve_panels(len(groups), panels, size=(4.6, 1.0 + 0.35 * len(colours)))
    for ax, ((part, term), rows) in zip(axes, groups, strict=True):
        ax.hlines(range(len(rows)), rows["lower"], rows["upper"], colors=colours)
        ax.scatter(rows["estimate"], range(len(rows)), color=colours, zorder=3)
        if part != "variance":
            ax.axvline(0, color="0.6", linewidth=0.8)
        ax.set_yticks(range(len(rows)), [escape_label(name) for name in rows["scenario"]])
        ax.set(ylim=(len(rows) - 0.4, -0.6), title=escape_label(f"{part}: {term}"))
    return figure


def _get_observed_visits(study: StudyState) -> tuple[FloatArray, FloatArray, Any, FloatArray]:
    """The visits' times, markers and patterns, and the edges of the bins in time."""
    visits = study.imputer.fit.posterior.cohort.visits
    edges = np.linspace(visits.time.min(), visits.time.max(), _BINS + 1)
    return visits.time, visits.marker, study.labels.cat.codes.to_numpy()[visits.person], edges


def _label_axes(ax: Axes, study: StudyState) -> None:
    spec = study.imputer.fit.model.spec
    ax.set(xlabel=escape_label(spec.time), ylabel=escape_label(f"mean {spec.response}"))


def plot_patterns(study: StudyState, panels: Panels) -> Figure:
    """The mean observed marker over time, by pattern."""
    time, marker, pattern, edges = _get_observed_visits(study)
    figure, (ax,) = resolve_panels(1, panels)
    for code, name in enumerate(study.labels.cat.categories):
        means = compute_binned_means(time[pattern == code], marker[pattern == code], edges)
        ax.plot(*means, "o-", color=get_colour(code), markersize=4, label=escape_label(name))
    _label_axes(ax, study)
    ax.legend(title="pattern", frameon=False)
    return figure


def plot_imputations(study: StudyState, panels: Panels) -> Figure:
    """For each pattern with missed visits, the observed means and each scenario's imputed means."""
    time, marker, pattern, edges = _get_observed_visits(study)
    missed = study.imputer.dropout.missed
    codes = np.unique(pattern[missed])
    figure, axes = resolve_panels(len(codes), panels)
    for ax, code in zip(axes, codes, strict=True):
        ax.plot(
            *compute_binned_means(time[pattern == code], marker[pattern == code], edges),
            "k-",
            label="observed",
        )
        in_pattern = pattern[missed] == code
        for index, (name, values) in enumerate(study.imputed_values.items()):
            means = compute_binned_means(time[missed[in_pattern]], values[:, in_pattern].mean(axis=0), edges)
            ax.plot(*means, "o--", color=get_colour(index), markersize=3, label=escape_label(name))
        ax.set_title(escape_label(f"pattern {study.labels.cat.categories[code]}"))
        _label_axes(ax, study)
        ax.sharey(axes[0])
    axes[0].autoscale()
    add_shared_legend(figure, axes[0])
    return figure


def plot_tipping_point(path: pd.DataFrame, delta: float | None, label: str, ax: Axes | None) -> Figure:
    """The estimate and its interval against delta, with the tipping point marked."""
    figure, (ax,) = create_panels(ax=ax)
    draw_band(ax, path["delta"], path[["estimate", "lower", "upper"]], get_colour(0), marker="o")
    ax.axhline(0, color="0.4", linewidth=0.8)
    if delta is not None:
        ax.axvline(delta, color=get_colour(1), linestyle="--", label=f"tipping point, {delta:.3g}")
        ax.legend(frameon=False)
    ax.set(xlabel="delta", ylabel=escape_label(label))
    ax.xaxis.set_inverted(bool(path["delta"].min() < 0))
    return figure
