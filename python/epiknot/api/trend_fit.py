"""The result of a trend regression on one series."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from epiknot.api.trend_tables import TrendTables
from epiknot.summary import Summary
from epiknot.trend import summaries
from epiknot.trend.methods import get_method
from epiknot.trend.prediction import predict_trend
from epiknot.trend.tables import build_covariance_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class TrendFit(TrendTables):
    """A broken line fitted by :func:`joinpoint`, :func:`segmented` or :func:`okls`.

    Its tables take the intervals' ``level``, an ``executor`` to resample on, and ``ci``: "averaged" (joinpoint's
    default), "empirical" (the default of the other methods and of ``preset="nci"``) or "parametric".
    """

    @property
    def knots(self) -> np.ndarray[Any, Any]:
        """Where the slope changes: numbers, or dates if x holds dates."""
        return self.state.settings.axis.restore_dtype(self.state.knots[0, : self.n_knots].copy())

    @property
    def n_knots(self) -> int:
        """The number of knots chosen or asked for."""
        return int(self.state.n_knots[0])

    @property
    def nobs(self) -> int:
        """The number of rows fitted."""
        return len(self.state.rows.x)

    @property
    def df_residual(self) -> float:
        """The degrees of freedom behind the standard errors."""
        return float(self.state.df[0])

    @property
    def omitted(self) -> dict[str, int]:
        """How many rows were left out, by reason."""
        return summaries.count_omitted_rows(self.state)

    @property
    def deviance(self) -> float:
        """The deviance; for a normal model, the weighted sum of squared errors."""
        return float(self.state.deviance[0])

    @property
    def dispersion(self) -> float:
        """The error variance at unit weight, or the factor on the family's variance."""
        return float(self.state.dispersion[0])

    @property
    def nuisance(self) -> dict[str, float]:
        """The model's ``rho``, negative binomial ``sigma`` or random intercept ``group_sd``, if it has one."""
        return summaries.get_nuisance(self.state)

    @property
    def loglik(self) -> float:
        """The log-likelihood; NaN for a quasi-Poisson model."""
        return float(self.state.loglik[0])

    @property
    def edf(self) -> int:
        """The number of parameters, counting the knots and any variance."""
        parameter_count = get_method(self.state.settings).count_parameters(self.n_knots)
        return parameter_count - int(np.count_nonzero(~self.state.has_covariate))

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.edf - 2 * self.loglik

    @property
    def bic(self) -> float:
        """Schwarz's criterion; ``selection`` has the forms that choose the knots."""
        return float(np.log(self.nobs)) * self.edf - 2 * self.loglik

    def vcov(self) -> pd.DataFrame:
        """The covariance of the terms of :meth:`tidy`, whose ``se`` is the square root of its diagonal.

        It is singular, since each change is a difference of two slopes. An estimated joinpoint's entries are NaN.
        """
        return build_covariance_table(self.state)

    def predict(self, data: Any = None, *, level: float = 0.95) -> pd.DataFrame:
        """The trend and its pointwise band, at the fitted rows, other rows, or values of x.

        ``estimate`` is on the response's own scale: a rate, not its log. With an exposure it is the rate
        per ``per``, and ``expected`` is the count where the rows give their exposure. ``se`` is on the scale of
        ``estimate`` and treats the knots as known; ``lower`` and ``upper`` also allow for their estimation.
        """
        return predict_trend(self.state, data, level)

    def plot(self, *, ax: Axes | None = None, band: bool = False, log_axis: bool = False) -> Figure:
        """The points, the fitted line and its knots, with each segment's APC in the legend."""
        from epiknot.plots.trend import plot_trends

        return plot_trends([[("", self.state)]], [""], ax=ax, band=band, log_axis=log_axis)

    def summary(self, level: float = 0.95, *, ci: str | None = None) -> Summary:
        """The settings, segments, average change, knots and models compared."""
        return summaries.summarise_series(self.state, level, self._create_resampler(ci, level, None))

    def _build_repr_summary(self) -> Summary:
        is_fast = get_method(self.state.settings).is_resampling_fast(self.nobs)
        return self.summary(ci=None if is_fast else "parametric")

    def __repr__(self) -> str:
        return repr(self._build_repr_summary())

    def _repr_html_(self) -> str:
        return self._build_repr_summary()._repr_html_()
