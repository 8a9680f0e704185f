"""Figures of imputed values and of pooled estimates."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from epiknot.errors import OptionError, SizeError
from epiknot.frames import FloatArray
from epiknot.imputation.completion import CompletedColumn, encode_series
from epiknot.plots.style import COLOURS, create_panels, escape_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_OBSERVED = COLOURS[0]
_IMPUTED = COLOURS[1]
_COMPLETED = COLOURS[2]
_TRUE = COLOURS[6]
_MAX_LINE_COUNT = 50
_MAX_GROUP_COUNT = 60
_MAX_PANEL_COUNT = 12
_MAX_COLUMN_COUNT = 64
_MAX_PATTERN_COUNT = 25
_RESULT_COLUMNS = ("estimate", "se", "lower", "upper", "p_value", "df", "ess", "rhat", "fmi", "mc_error")


def plot_imputed_values(
    columns: Sequence[CompletedColumn],
    covariate: pd.Series | None,
    true_values: FloatArray | None,
    ax: Axes | None,
) -> Figure:
    """Plot the observed and imputed values of each column: their distributions, or their means by ``covariate``."""
    _check_column_count(len(columns), _MAX_COLUMN_COUNT if ax is None else 1)
    figure, axes = create_panels(len(columns), ax=ax, size=(3.4, 2.6) if len(columns) > 3 else None)
    for panel, column in zip(axes, columns, strict=True):
        encoded = encode_series(column.series, column.levels)
        if covariate is None:
            _draw_histograms(panel, column, encoded, true_values)
        else:
            _draw_group_means(panel, column, encoded, covariate, true_values)
    if len(axes) == 1:
        axes[0].legend(frameon=False)
    else:
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
        )
    return figure


def _check_column_count(column_count: int, maximum: int) -> None:
    if column_count > maximum:
        raise OptionError(
            f"{column_count:,} columns need a panel each, but the limit is {maximum}. Choose fewer columns."
        )


def plot_missing_patterns(patterns: pd.DataFrame, ax: Axes | None) -> Figure:
    """Plot the first rows of ``patterns``, whose last column holds the row counts, as a grid."""
    from matplotlib.colors import ListedColormap

    is_missing = patterns.iloc[:, :-1].to_numpy()
    row_counts = patterns.iloc[:, -1].to_numpy()
    missing_counts = row_counts @ is_missing
    order = np.argsort(missing_counts, kind="stable")
    grid = is_missing[:_MAX_PATTERN_COUNT, order]
    size = (min(3.5 + 0.35 * len(order), 30), 2.2 + 0.25 * len(grid))
    figure, (panel,) = create_panels(ax=ax, size=size)
    colours = ListedColormap(["0.9", _IMPUTED])
    panel.pcolormesh(grid, cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=1)
    labels = [f"{escape_label(patterns.columns[index])} ({missing_counts[index]:,})" for index in order]
    panel.set_xticks(np.arange(len(order)) + 0.5, labels, rotation=90)
    panel.set_yticks(np.arange(len(grid)) + 0.5, [f"{count:,}" for count in row_counts[: len(grid)]])
    panel.set(xlabel="Column (missing values)", ylabel="Rows", ylim=(len(grid), 0))
    subject = "Patterns" if len(grid) == len(patterns) else f"{len(grid)} of {len(patterns):,} patterns"
    panel.set_title(f"{subject}; missing in colour", loc="left")
    return figure


def plot_traces(trace: pd.DataFrame) -> Figure:
    """Plot the mean of each column's imputed values against the iteration, with a line for each chain."""
    from matplotlib.ticker import MaxNLocator

    tables = trace[trace["chain"] < _MAX_LINE_COUNT].groupby("column", sort=False)
    _check_column_count(len(tables), _MAX_COLUMN_COUNT)
    figure, axes = create_panels(len(tables), size=(3.4, 2.6) if len(tables) > 3 else None)
    for panel, (label, table) in zip(axes, tables, strict=True):
        means = table.pivot(index="iteration", columns="chain", values="mean")
        panel.plot(means.index, means.to_numpy(), color=_IMPUTED, alpha=0.4, linewidth=0.8)
        panel.plot(means.index, means.mean(axis=1), color=_OBSERVED, marker=".")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.set(xlabel="Iteration", ylabel=f"Imputed mean of {escape_label(label)}")
    return figure


def _draw_histograms(
    panel: Axes, column: CompletedColumn, encoded: FloatArray, true_values: FloatArray | None
) -> None:
    observed = encoded[~np.isnan(encoded)]
    displayed = [values[~np.isnan(values)] for values in column.values[:_MAX_LINE_COUNT]]
    groups = [values for values in (observed, np.concatenate(displayed)) if values.size]
    low = min(np.quantile(values, 0.001, method="lower") for values in groups)
    high = max(np.quantile(values, 0.999, method="higher") for values in groups)
    bins = int(np.clip(np.sqrt(min(len(observed), len(column.rows)) or len(encoded)), 10, 60))
    if any(np.array_equal(values, np.rint(values)) for values in groups):
        # Bins that cut across integers would alternate in height.
        width = max(1, round((high - low) / bins))
        edges = np.arange(np.floor(low) - 0.5, high + width, width)
    else:
        edges = np.histogram_bin_edges([low, high], bins)

    def draw_histogram(values: FloatArray, label: str | None, **style: Any) -> None:
        if values.size:
            panel.stairs(
                np.histogram(values, edges)[0] / values.size / np.diff(edges), edges, label=label, **style
            )

    draw_histogram(observed, "Observed", color=_OBSERVED, fill=True, alpha=0.35)
    for index, values in enumerate(displayed):
        draw_histogram(
            values, None if index else "Imputed, each data set", color=_IMPUTED, alpha=0.4, linewidth=0.8
        )
    if true_values is not None:
        draw_histogram(
            true_values[~np.isnan(true_values)], "True values of the missing", color=_TRUE, linewidth=1.5
        )
    if column.levels is not None:
        panel.set_xticks(range(len(column.levels)), [escape_label(level) for level in column.levels])
    panel.set(xlabel=escape_label(column.label), ylabel="Density")


def _draw_group_means(
    panel: Axes,
    column: CompletedColumn,
    encoded: FloatArray,
    covariate: pd.Series,
    true_values: FloatArray | None,
) -> None:
    if covariate.dtype.kind == "M":
        from matplotlib.dates import date2num

        panel.xaxis_date()
        covariate = pd.Series(date2num(pd.DatetimeIndex(covariate).tz_localize(None)), name=covariate.name)
    is_numeric = covariate.dtype.kind in "fiu"
    if not is_numeric and covariate.nunique() > _MAX_GROUP_COUNT:
        raise SizeError(
            f"against={covariate.name!r} has over {_MAX_GROUP_COUNT} levels. Use a column with fewer."
        )
    grouped = (
        pd.qcut(covariate, 20, duplicates="drop")
        if is_numeric and covariate.nunique() > _MAX_GROUP_COUNT
        else covariate
    )
    codes, labels = pd.factorize(grouped, sort=True)

    def compute_means(values: FloatArray, rows: Any = slice(None)) -> FloatArray:
        is_valid = ~np.isnan(values) & (codes[rows] >= 0)
        group = codes[rows][is_valid]
        with np.errstate(invalid="ignore"):
            return np.bincount(group, values[is_valid], len(labels)) / np.bincount(
                group, minlength=len(labels)
            )

    x = (
        compute_means(covariate.to_numpy(np.float64, na_value=np.nan))
        if is_numeric
        else np.arange(len(labels))
    )
    style: dict[str, Any] = {"marker": ".", "linestyle": "-" if is_numeric else ""}
    panel.plot(x, compute_means(encoded), color=_OBSERVED, label="Observed", **style)
    for index, values in enumerate(column.values[:_MAX_LINE_COUNT]):
        label = None if index else "Imputed, each data set"
        panel.plot(
            x,
            compute_means(values, column.rows),
            color=_IMPUTED,
            alpha=0.3,
            ms=2,
            lw=0.8,
            label=label,
            **style,
        )
    completed = encoded.copy()
    completed[column.rows] = pd.DataFrame(column.values).mean()
    panel.plot(x, compute_means(completed), color=_COMPLETED, label="Observed and imputed", **style)
    if true_values is not None:
        panel.plot(
            x,
            compute_means(true_values, column.rows),
            color=_TRUE,
            label="True values of the missing",
            **style,
        )
    if not is_numeric:
        panel.set_xticks(x, [escape_label(label) for label in labels])
    panel.set(xlabel=escape_label(covariate.name), ylabel=f"Mean of {escape_label(column.label)}")


def plot_pooled_estimates(
    table: pd.DataFrame,
    estimates: FloatArray,
    keys: Sequence[Any],
    level: float,
    intercepts: bool,
    ax: Axes | None,
) -> Figure:
    """Plot a pooled ``table`` over each data set's ``estimates``.

    The plot is a curve with its band if ``keys`` is one column of floats, and otherwise a forest plot.
    """
    if len(keys) == 1 and table[keys[0]].dtype.kind == "f":
        figure, (panel,) = create_panels(ax=ax)
        order = np.argsort(table[keys[0]].to_numpy())
        x = table[keys[0]].to_numpy()[order]
        table = table.iloc[order]
        panel.fill_between(x, table["lower"], table["upper"], color=_OBSERVED, alpha=0.2, linewidth=0)
        panel.plot(x, estimates[:_MAX_LINE_COUNT, order].T, color=_IMPUTED, alpha=0.3, linewidth=0.6)
        panel.plot(x, table["estimate"], color=_OBSERVED)
        panel.set(xlabel=escape_label(keys[0]), ylabel="Pooled estimate")
        return figure
    is_displayed = (
        ~table["term"].isin(["Intercept", "const"]).to_numpy()
        if "term" in keys
        else np.ones(len(table), bool)
    )
    is_displayed = is_displayed | (intercepts or not is_displayed.any())
    table = table[is_displayed]
    figure, (panel,) = create_panels(ax=ax, size=(7.0, min(1.5 + 0.3 * len(table), 30)))
    y = np.arange(len(table))
    panel.plot(estimates[:_MAX_LINE_COUNT, is_displayed].T, y, "|", color=_IMPUTED, alpha=0.4)
    panel.hlines(y, table["lower"], table["upper"], color=_OBSERVED)
    panel.plot(table["estimate"], y, "o", color=_OBSERVED)
    panel.set_yticks(y, [escape_label(" ".join(map(str, row))) for row in table[list(keys)].to_numpy()])
    panel.set(xlabel=f"Pooled estimate and {100 * level:g}% interval", ylim=(len(table) - 0.5, -0.5))
    return figure


def plot_tau_sensitivity(table: pd.DataFrame, fitted: pd.Series, ax: Axes | None) -> Figure:
    """Plot each pooled quantity of ``table`` against tau, and mark the ``fitted`` tau with its interval."""
    keys = [name for name in table.columns[1:] if name not in _RESULT_COLUMNS]
    title_keys = [name for name in keys if name != "part" or table[name].nunique() > 1]
    curves = [curve for _, curve in table.groupby(table.groupby("tau").cumcount())]
    if len(curves) > (_MAX_PANEL_COUNT if ax is None else 1):
        raise OptionError(
            f"That would be {len(curves):,} panels. Name fewer terms, and their part= if need be."
        )
    figure, axes = create_panels(len(curves), ax=ax)
    for panel, curve in zip(axes, curves, strict=True):
        panel.fill_between(curve["tau"], curve["lower"], curve["upper"], color=COLOURS[0], alpha=0.2, lw=0)
        panel.plot(curve["tau"], curve["estimate"], "o-", color=COLOURS[0], markersize=4)
        if curve["lower"].min() < 0 < curve["upper"].max():
            panel.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        panel.axvline(fitted["estimate"], color=COLOURS[1], linewidth=1, label=fitted.name)
        if np.isfinite(fitted["se"]):
            panel.axvspan(fitted["lower"], fitted["upper"], color=COLOURS[1], alpha=0.12, linewidth=0)
        panel.set_title(escape_label(" ".join(map(str, curve[title_keys].iloc[0]))), loc="left")
        panel.set(xlabel="Kendall's tau, held fixed", ylabel="Pooled estimate")
    axes[0].legend(frameon=False)
    return figure
