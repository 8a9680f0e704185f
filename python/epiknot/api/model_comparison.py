"""The result class that the comparisons of families and of copulas share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from epiknot.api.additive_fit import AdditiveFit
from epiknot.summary import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class ModelComparison[Fit: AdditiveFit[Any]](Result):
    """The converged fits in order of AIC, and a table of every candidate."""

    _fits: tuple[Fit, ...]
    _table: pd.DataFrame

    @property
    def fits(self) -> list[Fit]:
        return list(self._fits)

    @property
    def best(self) -> Fit:
        return self._fits[0]

    @property
    def omitted(self) -> dict[str, int]:
        return self.best.omitted

    @abstractmethod
    def _get_labels(self) -> list[str]:
        """Return a short name for each row of the table."""

    def tidy(self) -> pd.DataFrame:
        """One row for each model, best first. A failure comes last, with its reason in ``note``."""
        return self._table.copy()

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Each model's AIC above the best, on ``ax`` if it is given."""
        from epiknot.plots.additive import plot_aic_differences

        return plot_aic_differences(self._table["delta_aic"].dropna().to_numpy(), self._get_labels(), ax)
