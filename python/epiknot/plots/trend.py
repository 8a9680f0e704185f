"""Figures of fitted trends."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from epiknot.frames import FloatArray, IndexArray
from epiknot.plots.style import COLOURS, create_panels, escape_label
from epiknot.trend.censored_counts import compute_observed_bounds
from epiknot.trend.methods import get_method
from epiknot.trend.prediction import compute_band, compute_line
from epiknot.trend.settings import JoinpointSettings
from epiknot.trend.state import TrendState

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
_MAX_POINTS = 2000
_JUMP_LABEL: dict[str, Any] = {
    "ha": "center",
    "va": "top",
    "color": "0.4",
    "fontsize": "small",
    "backgroundcolor": "white",
}


def plot_trends(
    groups: Sequence[Sequence[tuple[str, TrendState]]],
    titles: Sequence[str],
    *,
    ax: Axes | None = None,
    band: bool,
    log_axis: bool,
) -> Figure:
    """A panel for each group of labelled single series."""
    from matplotlib import dates, ticker

    figure, axes = create_panels(len(groups), ax=ax, size=(7.0, 5.0) if len(groups) == 1 else (4.8, 4.2))
    labels = list(dict.fromkeys(label for group in groups for label, _ in group))
    for panel, group, title in zip(axes, groups, titles, strict=True):
        for label, state in group:
            _draw_series(
                panel, state, label, COLOURS[labels.index(label) % len(COLOURS)] if label else None, band
            )
        settings = group[0][1].settings
        response = f"{settings.response}\n{get_method(settings).describe_reference_covariates()}".strip()
        panel.set(
            xlabel=escape_label(settings.axis.name), ylabel=escape_label(response), title=escape_label(title)
        )
        if log_axis:
            panel.set_yscale("log")
            panel.yaxis.set(major_formatter=ticker.LogFormatter(), minor_formatter=ticker.LogFormatter())
        if settings.axis.dated:
            panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(panel.xaxis.get_major_locator()))
        else:
            panel.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        _add_legend(panel, group, "small" if len(axes) == 1 else "x-small")
    return figure


def _add_legend(panel: Axes, group: Sequence[tuple[str, TrendState]], size: str) -> None:
    """Below the axes, where it hides no data; two series get a column each."""
    from matplotlib.transforms import ScaledTranslation

    handles = panel.get_legend_handles_labels()[0]
    if len(group) == 2:
        first, second = (int(state.n_knots[0]) + 1 for _, state in group)
        blanks = [panel.plot([], [], alpha=0, label=" ")[0]] * abs(first - second)
        handles = handles + blanks if first > second else handles[:first] + blanks + handles[first:]
    below = panel.transAxes + ScaledTranslation(0, -0.45, panel.figure.dpi_scale_trans)
    anchor: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    columns = 1 if group[0][1].settings.axis.dated and size == "x-small" else 2
    panel.legend(handles=handles, ncols=columns, frameon=False, fontsize=size, columnspacing=1, **anchor)


def _draw_series(panel: Axes, state: TrendState, label: str, colour: str | None, band: bool) -> None:
    settings = state.settings
    restore_dtype = settings.axis.restore_dtype
    jump = settings.jump if isinstance(settings, JoinpointSettings) else None
    _draw_points(panel, state, colour or "0.35")
    edges = state.edges[0, : state.n_knots[0] + 2]
    for segment, slope in enumerate(state.slopes[0, : len(edges) - 1]):
        start, end = edges[segment : segment + 2]
        x = np.linspace(np.nextafter(start, end), end, 200)
        fitted = _predict_at_reference(state, x)
        if jump is not None and start <= jump < end:
            fitted[min(int(np.searchsorted(x, jump)), len(x) - 1)] = np.nan
            panel.axvline(restore_dtype(np.array([jump]))[0], color="0.6", linewidth=0.8, linestyle=":")
            panel.annotate(
                "jump",
                (restore_dtype(np.array([jump]))[0], 1),
                xycoords=("data", "axes fraction"),
                **_JUMP_LABEL,
            )
        change = f"APC {100 * np.expm1(slope):+.2f}%" if settings.link == "log" else f"slope {slope:+.3g}"
        dash = " to " if settings.axis.dated or start < 0 else "\N{EN DASH}"
        text = f"{label} {settings.axis.format_value(start)}{dash}{settings.axis.format_value(end)}: {change}".strip()
        line_colour = colour or COLOURS[segment % len(COLOURS)]
        style = _DASHES[segment % len(_DASHES)] if colour else "-"
        panel.plot(
            restore_dtype(x),
            fitted,
            color=line_colour,
            linestyle=style,
            linewidth=2,
            label=escape_label(text),
        )
        if band:
            _, _, lower, upper = compute_band(state, *_build_reference_rows(state, x), 0.95)
            panel.fill_between(restore_dtype(x), lower, upper, color=line_colour, alpha=0.15, linewidth=0)
    knots = edges[1:-1]
    panel.plot(
        restore_dtype(knots),
        _predict_at_reference(state, knots),
        "D",
        color="white",
        markeredgecolor=colour or "black",
        ms=6,
    )


def _predict_at_reference(state: TrendState, x: FloatArray) -> FloatArray:
    """Return the fitted line at the reference covariates and the mean offset."""
    return compute_line(state, *_build_reference_rows(state, x))


def _build_reference_rows(
    state: TrendState, x: FloatArray
) -> tuple[IndexArray, FloatArray, FloatArray, float]:
    """Return the series, x, covariates and offset at which the line is drawn."""
    series = np.zeros(len(x), dtype=np.int64)
    offset = 0.0 if state.rows.offset is None else float(state.rows.offset.mean())
    return series, x, get_method(state.settings).build_covariates(None, state, series, x), offset


def _draw_points(panel: Axes, state: TrendState, colour: str) -> None:
    """Draw the observations, adjusted to the reference covariates. Binary or numerous ones are averaged in bins."""
    rows = state.rows
    settings = state.settings
    x, y = rows.x, rows.observed
    effect = np.zeros(len(x)) if rows.offset is None else rows.offset - rows.offset.mean()
    if rows.covariates is not None:
        reference = get_method(settings).build_covariates(None, state, np.zeros(1, dtype=np.int64), x[:1])
        effect += (rows.covariates - reference) @ state.covariate_coefficients[0]
    if (bounds := compute_observed_bounds(rows)) is not None:
        is_censored = rows.is_censored
        bounds = bounds * np.exp(-effect)[:, None]
        _draw_bounds(panel, settings.axis.restore_dtype(x[is_censored]), bounds[is_censored], colour)
        x, y, effect = (values[~is_censored] for values in (x, y, effect))
    if settings.link == "logit" and effect.any():
        # Proportions of 0 and 1 have no logit, so they move by as much as their fitted values do.
        reference_probability = _predict_at_reference(state, x)
        y = y + reference_probability - expit(logit(reference_probability) + effect)
    else:
        y = y * np.exp(-effect) if settings.link == "log" else y - effect
    is_binary = settings.link == "logit" and rows.exposure is None
    if is_binary or len(x) > _MAX_POINTS:
        bin_count = max(1, min(len(x) // 20, 50)) if is_binary else _MAX_POINTS // 4
        starts = np.linspace(0, len(x), bin_count, endpoint=False).astype(np.int64)
        x, y = (np.add.reduceat(values, starts) / np.diff(starts, append=len(x)) for values in (x, y))
    panel.plot(
        settings.axis.restore_dtype(x),
        y,
        "o",
        color=colour,
        markersize=4 if len(x) < 150 else 2,
        alpha=0.75,
        mew=0,
    )


def _draw_bounds(panel: Axes, x: Any, bounds: FloatArray, colour: str) -> None:
    """Draw each censored count as a vertical line between its bounds, under an open triangle."""
    step = -(-len(x) // _MAX_POINTS)
    x, (lower, upper) = x[::step], bounds[::step].T
    panel.vlines(x, lower, upper, color=colour, linewidth=0.8, alpha=0.5)
    panel.plot(x, upper, "v", color=colour, markerfacecolor="white", markersize=4, alpha=0.75)


def plot_study(table: pd.DataFrame) -> Figure:
    """Plot each measure of ``TrendStudy.tidy()`` by scenario and method, with 95% Monte Carlo intervals."""
    titles = {"right": "Share with the right number of knots", "knot_rmse": "RMSE of the knots"}
    titles |= {"coefficient_rmse": "RMSE of the coefficients", "forecast_rmse": "RMSE of the forecasts"}
    titles |= {"seconds": "CPU seconds per series"}
    figure, axes = create_panels(len(titles), size=(6.0, 3.6))
    scenarios, methods = table.drop_duplicates("scenario"), table.groupby("method", sort=False)
    for panel, (name, title) in zip(axes, titles.items(), strict=True):
        for index, (method, rows) in enumerate(methods):
            x = rows.scenario + 0.7 * ((index + 0.5) / len(methods) - 0.5)
            style: dict[str, Any] = {
                "fmt": "osD^vP"[index % 6],
                "ms": 4,
                "color": COLOURS[index % len(COLOURS)],
            }
            panel.errorbar(
                x, rows[name], 1.96 * rows.get(f"{name}_se", 0), label=escape_label(method), **style
            )
        labels = [f"n {row.n}\nk {row.knots}\nR² {row.r2:g}" for row in scenarios.itertuples()]
        panel.set_xticks(scenarios.scenario, labels, fontsize="small")
        panel.set(
            title=title, xlim=(0.5, len(scenarios) + 0.5), yscale="log" if name == "seconds" else "linear"
        )
    axes[0].set_ylim(0, 1.02)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure
