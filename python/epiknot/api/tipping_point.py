"""The result of a tipping-point analysis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from epiknot.summary import Result, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class TippingPoint(Result):
    """The result of :meth:`SensitivityStudy.tipping_point`.

    Attributes
    ----------
    delta
        Where the interval first includes zero, or None if it never does in the range.
    part, term, between, level
        The coefficient, the range and the interval's level.
    """

    part: str
    term: str
    delta: float | None
    between: tuple[float, float]
    level: float
    _path: pd.DataFrame

    def tidy(self) -> pd.DataFrame:
        """The estimate and interval at each delta that was tried."""
        return self._path.copy()

    def summary(self) -> Summary:
        """The answer in words, and the deltas that were tried."""
        start, stop = self.between
        interval = f"The {100 * self.level:g}% interval"
        if self.delta is None:
            answer = f"{interval} excludes zero at every delta tried from {start:g} to {stop:g}."
        elif self.delta == start:
            answer = f"{interval} includes zero already at the start, delta = {start:g}."
        else:
            answer = f"{interval} first includes zero at delta = {self.delta:.3g}."
        return Summary(
            f"Tipping point of the {self.part} term {self.term}", {}, {"Path": self._path}, [answer]
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """The estimate and its interval against delta, on ``ax`` or a new figure."""
        from epiknot.plots.dropout import plot_tipping_point

        return plot_tipping_point(self._path, self.delta, f"{self.part}: {self.term}", ax)
