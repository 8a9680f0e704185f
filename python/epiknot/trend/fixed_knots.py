"""Validates the number of knots, and the knots that ``knots=`` fixes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from epiknot import validation
from epiknot.errors import OptionError
from epiknot.trend.axis import Axis
from epiknot.trend.series import SeriesRows, SeriesValidator
from epiknot.trend.settings import MAX_KNOTS


def _validate_knot_counts(
    n_knots: int | None, min_knots: int, max_knots: int | None
) -> tuple[int, int | None]:
    """Return the minimum and maximum knot counts to try. A maximum of ``None`` selects the method's default."""
    if n_knots is not None:
        n_knots = validation.validate_int("n_knots", n_knots, 0, MAX_KNOTS)
    min_knots = validation.validate_int("min_knots", min_knots, 0, MAX_KNOTS)
    if max_knots is not None:
        max_knots = validation.validate_int("max_knots", max_knots, min_knots, MAX_KNOTS)
    if n_knots is None:
        return min_knots, max_knots
    if n_knots < min_knots or (max_knots is not None and n_knots > max_knots):
        raise OptionError(
            f"n_knots={n_knots} fixes the number of knots. Leave out min_knots= and max_knots=."
        )
    return n_knots, n_knots


def read_knots(
    knots: Sequence[Any] | None, axis: Axis, n_knots: int | None, min_knots: int, max_knots: int | None
) -> dict[str, Any]:
    """Return a method's ``fixed_knots``, ``min_knots`` and ``max_knots``."""
    if knots is None:
        min_count, max_count = _validate_knot_counts(n_knots, min_knots, max_knots)
        return {"fixed_knots": (), "min_knots": min_count, "max_knots": max_count}
    if np.ndim(knots) != 1:
        raise OptionError(
            f"knots={knots!r} must be a list of values of {axis.name!r}, as in knots=[2010]. "
            "For a number of knots, use n_knots=."
        )
    positions = sorted(axis.parse_value("knots", knot) for knot in knots)
    count = len(positions)
    if len(set(positions)) < count or count > MAX_KNOTS:
        raise OptionError(f"knots={knots!r} must hold at most {MAX_KNOTS} values, with none repeated.")
    if n_knots not in (None, count) or min_knots != 0 or max_knots is not None:
        raise OptionError("knots= fixes the knots. Leave out n_knots=, min_knots= and max_knots=.")
    return {"fixed_knots": tuple(positions), "min_knots": count, "max_knots": count}


def validate_segments(validator: SeriesValidator, rows: SeriesRows, knots: tuple[float, ...]) -> None:
    """Fail each series that has a segment with fewer than 2 distinct values of x, counting those on its ends."""
    if not knots:
        return
    series = rows.series
    is_distinct = (np.diff(series, prepend=-1) != 0) | (np.diff(rows.x, prepend=np.nan) != 0)
    series, x = series[is_distinct], rows.x[is_distinct]
    for start, end in zip([-np.inf, *knots], [*knots, np.inf], strict=True):
        counts = np.bincount(series[(x >= start) & (x <= end)], minlength=validator.series_count)
        for index in np.flatnonzero((counts < 2) & (rows.counts > 0)):
            bounds = [
                f"{preposition} {validator.axis.format_value(bound)}"
                for preposition, bound in [("from", start), ("up to", end)]
                if np.isfinite(bound)
            ]
            validator.fail_series(
                int(index),
                f"Each segment of knots= needs 2 values of {validator.axis.name!r}, but the series has "
                f"{counts[index]} {' '.join(bounds)}. Move or remove that knot.",
            )
