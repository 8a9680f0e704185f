"""The search for the delta at which an interval first includes zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import ConvergenceError, OptionError
from epiknot.validation import validate_float

_GRID_SIZE = 7


@dataclass(frozen=True, eq=False)
class TippingSearch:
    """The tipping point or None, the range from the end nearer 0, and the estimates at each evaluated delta."""

    delta: float | None
    between: tuple[float, float]
    path: pd.DataFrame


def find_tipping_point(
    evaluate: Callable[[float], pd.Series],
    between: Any,
    tolerance: float | None,
) -> TippingSearch:
    """Step along a grid until the limit nearer zero crosses it, then bracket the crossing by Brent's method."""
    if not isinstance(between, Sequence | np.ndarray) or len(between) != 2 or between[0] == between[1]:
        raise OptionError(f"between={between!r} must be two different deltas, as in (0, -3).")
    start, stop = sorted((validate_float("between", end) for end in between), key=abs)
    if start * stop < 0:
        raise OptionError(f"between={between!r} spans 0. Search each side in turn, as in (0, {stop:g}).")
    tolerance = (
        abs(stop - start) / 100 if tolerance is None else validate_float("tolerance", tolerance, above=0)
    )
    path = {start: evaluate(start)}

    def get_margin(delta: float) -> float:
        if delta not in path:
            path[delta] = evaluate(delta)
        return float(path[delta]["lower"] if path[start]["estimate"] > 0 else -path[delta]["upper"])

    grid = np.linspace(start, stop, _GRID_SIZE).tolist()
    crossing_index = next((index for index, delta in enumerate(grid) if get_margin(delta) <= 0), None)
    tipping_point = None if crossing_index is None else start
    if crossing_index:
        from scipy.optimize import brentq

        tipping_point, result = brentq(
            get_margin,
            grid[crossing_index - 1],
            grid[crossing_index],
            xtol=tolerance,
            full_output=True,
            disp=False,
        )
        if not result.converged:
            raise ConvergenceError(
                f"The tipping point, near {tipping_point:.6g}, was not bracketed to tolerance={tolerance:g} in "
                f"{result.iterations} iterations. Raise tolerance."
            )
    table = pd.DataFrame(path).T.astype(float).sort_index(ascending=stop > start)
    return TippingSearch(tipping_point, (start, stop), table.rename_axis("delta").reset_index())
