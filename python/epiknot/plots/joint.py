"""The figures of a joint model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from epiknot import frames
from epiknot.errors import OptionError, SizeError
from epiknot.frames import FloatArray
from epiknot.joint import pointwise, prediction
from epiknot.joint.model.hazard_design import HazardDesignBuilder
from epiknot.joint.state import JointState
from epiknot.plots.style import COLOURS, create_panels, escape_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type Panels = Axes | Sequence[Axes] | None

MAX_PLOTTED_PEOPLE = 8
_MAX_POINTS = 5000
_MAX_TRACES = 48
_CURVE_POINTS = 41
_CAUSE_STYLES = ("-", "--", ":", "-.")


def get_colour(index: int) -> str:
    """Return the colour of series ``index``. Black is reserved for the observed data."""
    choices = [colour for colour in COLOURS if colour != "#000000"]
    return choices[index % len(choices)]


def get_colours(names: Sequence[Any]) -> list[str]:
    """Return one colour for a single series, or black for the observed data and a colour for each scenario."""
    return [get_colour(0)] if len(names) == 1 else ["#000000", *map(get_colour, range(len(names) - 1))]


def draw_band(ax: Axes, x: Any, curves: Any, colour: str, **line: Any) -> None:
    """Draw a curve with its interval from the three columns of ``curves``: estimate, lower and upper."""
    middle, lower, upper = np.asarray(curves).T
    ax.fill_between(x, lower, upper, color=colour, alpha=0.12, linewidth=0)
    ax.plot(x, middle, color=colour, **line)


def add_shared_legend(figure: Figure, ax: Axes) -> None:
    """One legend above the panels, from this panel's labels."""
    handles, labels = ax.get_legend_handles_labels()
    if len(labels) > 1:
        figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 4), frameon=False)


def compute_binned_means(x: FloatArray, y: FloatArray, edges: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The means of x and y in the bins that have at least five values, or any if none has."""
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    bins = np.searchsorted(edges[1:-1], x)
    counts = np.bincount(bins)
    is_retained = counts >= (5 if counts.max(initial=0) >= 5 else 1)
    return np.bincount(bins, x)[is_retained] / counts[is_retained], np.bincount(bins, y)[
        is_retained
    ] / counts[is_retained]


def resolve_panels(count: int, ax: Panels, **layout: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure and ``count`` panels: those in ``ax``, or new ones with this ``layout``."""
    if ax is None:
        return create_panels(count, **layout)
    axes = np.ravel(np.asarray(ax, dtype=object)).tolist()
    figures = [create_panels(ax=panel)[0] for panel in axes]
    if len(axes) != count:
        raise OptionError(
            f"ax= has {len(axes)} Axes, but this plot has {count} panels. Pass a list of {count}."
        )
    return figures[0], axes


def plot_estimates(table: pd.DataFrame, panels: Panels) -> Figure:
    """Plot each term's estimate and interval in a separate panel, or all in a single Axes."""
    if panels is not None and not np.iterable(panels):
        figure, (ax,) = resolve_panels(1, panels)
        ax.hlines(range(len(table)), table["lower"], table["upper"], color=get_colour(0))
        ax.plot(table["estimate"], range(len(table)), "o", color=get_colour(0), markersize=5)
        ax.axvline(0, color="0.6", linewidth=0.8)
        ax.set_yticks(
            range(len(table)), [escape_label(f"{row.part}: {row.term}") for row in table.itertuples()]
        )
        ax.set_ylim(len(table) - 0.4, -0.6)
        return figure
    figure, axes = resolve_panels(len(table), panels, columns=1 + len(table) // 10, size=(5.5, 0.8))
    for ax, row in zip(axes, table.itertuples(), strict=True):
        ax.plot([row.lower, row.upper], [0, 0], color=get_colour(0))
        ax.plot(row.estimate, 0, "o", color=get_colour(0), markersize=5)
        ax.axvline(0, color="0.6", linewidth=0.8)
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
        ax.set_title(escape_label(f"{row.part}: {row.term}"), loc="left", fontsize=9)
    return figure


def plot_trace(draws: FloatArray, table: pd.DataFrame, panels: Panels) -> Figure:
    """Plot each parameter's chains; in a large model, those with the lowest ESS."""
    table = table.nsmallest(_MAX_TRACES, "ess").sort_index()
    figure, axes = resolve_panels(len(table), panels, columns=min(4, len(table)), size=(3.6, 1.7))
    for ax, (index, row) in zip(axes, table.iterrows(), strict=True):
        for chain, values in enumerate(draws[:, :, index]):
            ax.plot(values, color=get_colour(chain), linewidth=0.4, alpha=0.8)
        title = f"{row['part']}: {row['term']}"
        title = title if len(title) < 44 else f"{title[:28]}...{title[-12:]}"
        ax.set_title(escape_label(f"{title}\nESS {row['ess']:.0f}, R-hat {row['rhat']:.3f}"), fontsize=9)
    return figure


def plot_residuals(fit: JointState, panels: Panels) -> Figure:
    """The marker's residuals against time and against normal quantiles, and the events' Cox-Snell residuals."""
    marker, event = (pointwise.compute_residuals(fit, kind, simulated=True) for kind in ("marker", "event"))
    spec = fit.model.spec
    figure, axes = resolve_panels(4, panels)
    plotted_indices = np.linspace(0, len(marker) - 1, min(len(marker), _MAX_POINTS)).astype(int)
    for ax, name, label in ((axes[0], "time", spec.time), (axes[1], "fitted", f"fitted {spec.response}")):
        x = marker[name].to_numpy()
        y = marker["residual"].to_numpy()
        ax.plot(x[plotted_indices], y[plotted_indices], ".", color=get_colour(0), markersize=2, alpha=0.4)
        ax.axhline(0, color="0.4", linewidth=0.8)
        ax.plot(*compute_binned_means(x, y, np.quantile(x, np.linspace(0, 1, 16))), color=get_colour(1))
        ax.set(xlabel=escape_label(label), ylabel="residual")
    ordered = np.sort(marker["residual"].to_numpy())
    axes[2].plot(
        special.ndtri((plotted_indices + 0.5) / len(marker)),
        ordered[plotted_indices],
        ".",
        color=get_colour(0),
        markersize=3,
    )
    axes[2].axline((0, 0), slope=float(ordered.std()), color="0.4", linewidth=0.8)
    axes[2].set(xlabel="normal quantile", ylabel="residual")
    event = event.sort_values("cox_snell")
    cumulative = np.cumsum(event["event"].to_numpy() / np.arange(len(event), 0, -1))
    axes[3].step(event["cox_snell"], cumulative, where="post", color=get_colour(0))
    axes[3].axline((0, 0), slope=1, color="0.4", linewidth=0.8)
    axes[3].set(xlabel="Cox-Snell residual", ylabel="its cumulative hazard")
    return figure


def plot_baseline(fit: JointState, level: float, panels: Panels) -> Figure:
    """The baseline hazard, with the covariates and the marker's features held at their means over events."""
    builder = HazardDesignBuilder(fit.model, fit.posterior.cohort)
    people = builder.cohort.people

    def compute_offsets(cause_index: int, draws: FloatArray) -> FloatArray:
        cause = fit.model.causes[cause_index]
        had_event = np.flatnonzero(people.cause == cause_index + 1)
        means = builder.build_coefficient_columns(cause_index, had_event, fit.parameters)[0].mean(axis=0)
        return np.asarray(draws[:, cause.get_coefficient_indices()] @ means)[:, None]

    table = prediction.compute_baseline_hazard(fit, None, level, compute_offsets)
    figure, axes = resolve_panels(len(fit.causes), panels)
    for ax, (cause, rows) in zip(axes, table.groupby("cause", sort=False), strict=True):
        for stratum_index, (stratum, stratum_rows) in enumerate(rows.groupby("stratum", sort=False)):
            draw_band(
                ax,
                stratum_rows["time"],
                stratum_rows[["hazard", "lower", "upper"]],
                get_colour(stratum_index),
                label=escape_label(stratum),
            )
        ax.set(xlabel=escape_label(fit.model.spec.time), ylabel="hazard at the means", yscale="log")
        ax.set_title(escape_label(cause))
        if stratum_index:
            ax.legend(frameon=False)
    return figure


def plot_predictions(
    fits: Mapping[Any, Sequence[JointState]],
    visits: Any,
    subjects: Any,
    options: prediction.PredictionOptions,
) -> Figure:
    """A column for each person, with their marker above and their cumulative incidence below."""
    fit = next(iter(fits.values()))[0]
    cohort = prediction.build_landmark_cohort(fit, visits, subjects, options.landmark)
    model = fit.model
    people, observed = cohort.people, cohort.visits
    if len(people) > MAX_PLOTTED_PEOPLE:
        raise SizeError(
            f"{len(people):,} people are past the limit of {MAX_PLOTTED_PEOPLE} a figure. Choose a few."
        )
    start = people.exit.copy()
    np.minimum.at(start, observed.person, observed.time)
    stop = np.maximum(prediction.build_prediction_times(model, people.exit, options)[:, -1], people.exit)
    past = np.linspace(start, people.exit, _CURVE_POINTS // 2, endpoint=False, axis=1)
    times = np.hstack([past, np.linspace(people.exit, stop, _CURVE_POINTS, axis=1)])
    figure, axes = create_panels(
        2 * len(people), columns=len(people), size=(3.4 if len(people) > 1 else 6.0, 2.8)
    )
    causes = prediction.get_cause_indices(fit.causes, options.cause)
    order = np.argsort(people.rows)
    for (name, states), colour in zip(fits.items(), get_colours(list(fits)), strict=True):
        summaries = prediction.simulate_paths(states, cohort, times, options)
        paths = np.stack([summaries.mean, summaries.lower, summaries.upper], axis=-1)
        for person, top, bottom in zip(order, axes, axes[len(people) :], strict=False):
            draw_band(top, times[person], paths[person, :, 0], colour)
            for cause in causes:
                parts = [name, fit.causes[cause]] if len(causes) > 1 else [name]
                label = escape_label(", ".join(filter(None, map(str, parts))))
                risk = paths[person, -_CURVE_POINTS:, 1 + cause]
                style = _CAUSE_STYLES[causes.index(cause) % len(_CAUSE_STYLES)]
                draw_band(bottom, times[person, -_CURVE_POINTS:], risk, colour, label=label, linestyle=style)
    for person, top, bottom in zip(order, axes, axes[len(people) :], strict=False):
        top.plot(
            observed.time[observed.person == person],
            observed.marker[observed.person == person],
            "ko",
            markersize=4,
        )
        top.set_title(escape_label(f"{model.spec.id} {frames.to_python_scalar(people.ids[person])}"))
        bottom.set(xlabel=escape_label(model.spec.time), ylim=(0, 1))
        bottom.sharex(top)
        top.sharey(axes[0])
        for ax in (top, bottom):
            ax.axvline(people.exit[person], color="0.6", linestyle=":", linewidth=1)
    axes[0].autoscale()
    axes[0].set_ylabel(escape_label(model.spec.response))
    axes[len(people)].set_ylabel("cumulative incidence")
    add_shared_legend(figure, axes[-1])
    return figure
