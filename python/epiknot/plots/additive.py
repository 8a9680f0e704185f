"""Figures of an additive fit: its terms, its map and its residuals."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from epiknot.additive.effects import (
    PenalisedTerm,
    find_term_labels,
    get_penalised_terms,
    get_term_aliases,
    is_continuous_term,
)
from epiknot.additive.state import AdditiveState
from epiknot.additive.terms.adjacency import match_labels
from epiknot.additive.terms.smooths import GroupEffect
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.plots.style import COLOURS, create_panels, escape_label
from epiknot.validation import validate_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_MAX_LABEL_COUNT = 25
_MAX_POINT_COUNT = 1500
_MAX_DISCRETE_VALUE_COUNT = 9


def plot_terms(
    state: AdditiveState,
    compute_effect: Callable[[str, str], pd.DataFrame],
    terms: Any,
    part: str | None,
    geometry: Any,
    ax: Axes | None,
) -> Figure:
    """Draw a panel for each of ``terms``, from the table ``compute_effect(label, part)``."""
    parts = list(state.links) if part is None else [validate_choice("part", part, state.links)]
    selected = _select_terms(state, terms, parts)
    if not selected:
        raise OptionError("The fit has no terms to plot but intercepts. See plot_residuals().")
    if ax is not None and len(selected) > 1:
        raise OptionError(
            f"ax= holds one panel, not {len(selected)}. Name one term, and its part= if necessary."
        )
    figure, axes = create_panels(len(selected), ax=ax)
    for panel, (term_part, label) in zip(axes, selected, strict=True):
        _draw_term(panel, state, term_part, label, compute_effect(label, term_part), geometry)
    return figure


def _select_terms(state: AdditiveState, terms: Any, parts: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (part, label) pairs that the argument ``terms`` selects."""
    all_terms = [(part, label) for part in parts for label in get_term_aliases(state, part)]
    if terms is None:
        return [(part, term.label) for part in parts for term in state.predictors[part].smooths] or all_terms
    if isinstance(terms, str) and terms == "all":
        return all_terms
    selected = []
    for term in terms if np.iterable(terms) and not isinstance(terms, str) else [terms]:
        if not (
            matches := [(part, label) for part in parts for label in find_term_labels(state, term, part)]
        ):
            choices = ", ".join(dict.fromkeys(repr(label) for _, label in all_terms))
            raise OptionError(f"The fit has no term {term!r}. Use 'all', or one of {choices}.")
        selected += matches
    return selected


def _draw_term(
    panel: Axes, state: AdditiveState, part: str, label: str, table: pd.DataFrame, geometry: Any
) -> None:
    link = state.links[part]
    effect_label = f"Effect on {part}" if link == "identity" else f"Effect on {part} ({link} scale)"
    panel.set_title(escape_label(label), loc="left")
    match get_penalised_terms(state, part).get(label):
        case PenalisedTerm(GroupEffect(is_spatial=True)) if geometry is not None:
            _draw_map(panel, table, geometry, effect_label)
        case PenalisedTerm(GroupEffect()):
            _draw_points(panel, table.sort_values("estimate"), effect_label)
        case None if not is_continuous_term(state, part, label):
            _draw_points(panel, table, effect_label)
        case _:
            _draw_curves(panel, table, effect_label)


def _prepare_panel(panel: Axes, table: pd.DataFrame, effect_label: str) -> None:
    panel.axhline(0, color="0.7", linewidth=0.8, zorder=0)
    panel.set(xlabel=escape_label(table.columns[0]), ylabel=effect_label)


def _draw_curves(panel: Axes, table: pd.DataFrame, effect_label: str) -> None:
    _prepare_panel(panel, table, effect_label)
    by = table.columns[1] if table.columns[1] != "estimate" else None
    for index, (level, curve) in enumerate(table.groupby(by, sort=False) if by else [("", table)]):
        colour, x = COLOURS[index % len(COLOURS)], curve.iloc[:, 0]
        panel.fill_between(x, curve["lower"], curve["upper"], color=colour, alpha=0.2, linewidth=0)
        panel.plot(x, curve["estimate"], color=colour, label=escape_label(level))
    if by and index < len(COLOURS):
        panel.legend(title=escape_label(by), frameon=False)


def _draw_points(panel: Axes, table: pd.DataFrame, effect_label: str) -> None:
    _prepare_panel(panel, table, effect_label)
    positions = np.arange(len(table))
    is_labelled = len(table) <= _MAX_LABEL_COUNT
    panel.vlines(
        positions,
        table["lower"],
        table["upper"],
        color=COLOURS[0],
        alpha=1 if is_labelled else 0.3,
        linewidth=1.2,
    )
    panel.plot(positions, table["estimate"], "o", color=COLOURS[0], markersize=5 if is_labelled else 2)
    if is_labelled:
        labels = [escape_label(label) for label in table.iloc[:, 0]]
        panel.set_xticks(positions, labels, rotation=90 if sum(map(len, labels)) > 40 else 0)
        panel.set_xlim(-0.5, len(table) - 0.5)
    else:
        panel.set(xticks=[], xlabel=escape_label(f"{table.columns[0]}, in order of effect"))


def _read_shapes(geometry: Any) -> dict[Any, Any]:
    if isinstance(geometry, Mapping) and geometry.get("type") == "FeatureCollection":
        return {feature.get("id"): feature["geometry"] for feature in geometry["features"]}
    shapes = getattr(geometry, "geometry", geometry)
    if not hasattr(shapes, "items"):
        raise OptionError(
            "geometry must map each area to its shape, as a dict or a GeoSeries indexed by area."
        )
    return dict(shapes.items())


def _iterate_rings(shape: Any) -> Iterator[FloatArray]:
    """Yield a shape's rings, with exteriors oriented anticlockwise and holes clockwise."""
    shape = getattr(shape, "__geo_interface__", shape)
    if not isinstance(shape, Mapping):
        polygons = [[shape]] if np.ndim(shape[0]) == 1 else [[ring] for ring in shape]
    else:
        polygons = [shape["coordinates"]] if shape["type"] == "Polygon" else shape["coordinates"]
    for polygon in polygons:
        for index, corners in enumerate(polygon):
            ring = np.asarray(corners, dtype=np.float64)[:, :2]
            area = np.sum(ring[:, 0] * np.roll(ring[:, 1], -1) - ring[:, 1] * np.roll(ring[:, 0], -1))
            yield ring if (area > 0) == (index == 0) else ring[::-1]


def _draw_map(panel: Axes, table: pd.DataFrame, geometry: Any, effect_label: str) -> None:
    from matplotlib import colormaps
    from matplotlib.collections import PathCollection
    from matplotlib.path import Path

    shapes = _read_shapes(geometry)
    indices = match_labels(pd.Index(table.iloc[:, 0]), np.array(list(shapes), dtype=object))
    if len(unmatched := np.setdiff1d(np.arange(len(table)), indices)):
        raise DataError(
            f"geometry has no shape for {len(unmatched):,} areas, such as {table.iloc[:, 0].tolist()[unmatched[0]]!r}. "
            "Index it by the labels of the areas."
        )
    outlines = []
    for area, shape in shapes.items():
        try:
            rings = [Path(np.vstack([ring, ring[:1]]), closed=True) for ring in _iterate_rings(shape)]
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise DataError(
                f"geometry[{area!r}] is not a polygon. Give its corners as an n by 2 array."
            ) from error
        outlines.append(Path.make_compound_path(*rings))
    effects = np.where(indices < 0, np.nan, table["estimate"].to_numpy()[indices])
    colours = colormaps["RdBu_r"].with_extremes(bad="0.85")
    patches = PathCollection(
        outlines, array=effects, cmap=colours, edgecolor="0.5", linewidth=min(0.4, 40 / len(shapes))
    )
    max_effect = max(np.nanmax(np.abs(effects)), 1e-12)
    patches.set_clim(-max_effect, max_effect)
    panel.add_collection(patches)
    panel.autoscale_view()
    panel.set_aspect("equal")
    panel.set_axis_off()
    panel.figure.colorbar(patches, ax=panel, label=effect_label, shrink=0.7)


def plot_residuals(
    residuals: pd.Series, kinds: Sequence[str], by: pd.Series | None, ax: Axes | None
) -> Figure:
    """Draw a panel for each of ``kinds``, or the last kind for each quartile or level of ``by``."""
    scores = residuals.to_numpy()
    if by is None:
        panels = [(kind, "Q-Q plot" if kind == "qq" else "Worm plot", scores) for kind in kinds]
    else:
        if by.dtype.kind in "fiu" and by.nunique() > _MAX_DISCRETE_VALUE_COUNT:
            quartiles = np.unique(by.astype(float).quantile([0, 0.25, 0.5, 0.75, 1]))
            labels = [
                f"{'over ' if low > quartiles[0] else ''}{low:.8g} to {high:.8g}"
                for low, high in pairwise(quartiles)
            ]
            by = pd.cut(by.astype(float), quartiles, labels=labels, include_lowest=True)
        codes, levels = pd.factorize(by.where(~np.isnan(scores)), sort=True)
        if len(levels) > _MAX_LABEL_COUNT:
            raise OptionError(
                f"by={by.name!r} has {len(levels):,} levels. Use a column with at most {_MAX_LABEL_COUNT}."
            )
        kind = kinds[-1]
        panels = [(kind, f"{by.name}: {level}", scores[codes == code]) for code, level in enumerate(levels)]
    figure, axes = create_panels(len(panels), ax=ax)
    for panel, (kind, title, values) in zip(axes, panels, strict=True):
        _draw_normal_plot(panel, np.sort(values[~np.isnan(values)]), worm=kind == "worm")
        panel.set_title(escape_label(title), loc="left")
    return figure


def _draw_normal_plot(panel: Axes, ordered: FloatArray, *, worm: bool) -> None:
    """Draw sorted residuals against normal quantiles, with the pointwise 95% band of the order statistics."""
    count = len(ordered)
    ranks = np.arange(count)
    if count > _MAX_POINT_COUNT:
        max_quantile = -special.ndtri(0.5 / count)
        ranks = np.unique(
            (special.ndtr(np.linspace(-max_quantile, max_quantile, _MAX_POINT_COUNT)) * count).astype(int)
        )
    expected = special.ndtri((ranks + 0.625) / (count + 0.25))
    baseline = expected * worm
    band = [special.ndtri(special.betaincinv(ranks + 1, count - ranks, p)) - baseline for p in (0.025, 0.975)]
    panel.fill_between(expected, band[0], band[1], color="0.88", linewidth=0)
    panel.plot(expected, expected - baseline, color="0.4", linewidth=0.8)
    panel.plot(expected, ordered[ranks] - baseline, ".", color=COLOURS[0], markersize=3)
    panel.set(
        xlabel="Normal quantile", ylabel="Residual minus normal quantile" if worm else "Quantile residual"
    )


def plot_aic_differences(delta_aic: FloatArray, labels: Sequence[str], ax: Axes | None) -> Figure:
    """Plot each model's AIC relative to the minimum. Labels beyond ``delta_aic`` are ignored."""
    figure, (panel,) = create_panels(ax=ax, size=(7.0, 1.2 + 0.25 * len(delta_aic)))
    positions = np.arange(len(delta_aic))
    labels = [escape_label(label if len(label) < 50 else label[:47] + "...") for label in labels]
    panel.hlines(positions, 0, delta_aic, color="0.8")
    panel.plot(delta_aic, positions, "o", color=COLOURS[0], clip_on=False)
    panel.set_xscale("symlog", linthresh=10)
    panel.set_yticks(positions, labels[: len(delta_aic)])
    panel.set(xlabel="AIC above the best", xlim=(0, None), ylim=(len(delta_aic) - 0.5, -0.5))
    return figure
