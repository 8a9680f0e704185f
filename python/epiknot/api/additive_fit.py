"""The methods that GAMLSS and selection fits share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from epiknot import frames
from epiknot.additive import coefficients, effects, prediction
from epiknot.additive.state import AdditiveState
from epiknot.errors import OptionError
from epiknot.parallel import limit_blas_threads
from epiknot.seeds import Rng
from epiknot.summary import Result
from epiknot.validation import validate_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class AdditiveFit[State: AdditiveState](Result):
    """A fit with an additive predictor for each part."""

    state: State

    @property
    def family(self) -> str:
        return self.state.family.name

    @property
    def links(self) -> dict[str, str]:
        return dict(self.state.links)

    @property
    def formulas(self) -> dict[str, str]:
        return self.state.formulas

    @property
    def converged(self) -> bool:
        return self.state.estimates.converged

    @property
    def iterations(self) -> int:
        return self.state.estimates.iterations

    @property
    def loglik(self) -> float:
        return self.state.loglik

    @property
    def edf(self) -> float:
        return self.state.edf

    @property
    def nobs(self) -> int:
        return self.state.nobs

    @property
    def omitted(self) -> dict[str, int]:
        return dict(self.state.omitted)

    @property
    def aic(self) -> float:
        """Akaike's criterion, with the effective degrees of freedom; design-based with sampling weights."""
        return self.state.aic

    @property
    def bic(self) -> float:
        """The Bayesian criterion, with the effective degrees of freedom and ``nobs``."""
        return self.state.bic

    @property
    def df_residual(self) -> float:
        """The sample size minus the effective degrees of freedom."""
        return self.state.df_residual

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """The linear coefficients of every part on its link scale, with intervals at ``level``."""
        return coefficients.build_coefficient_table(self.state, level)

    def vcov(self) -> pd.DataFrame:
        """The covariance of the coefficients in :meth:`tidy`."""
        return coefficients.build_covariance_table(self.state)

    def terms(self) -> pd.DataFrame:
        """Each term's effective degrees of freedom, an approximate test that it is zero, and its penalty."""
        return self._term_table.copy()

    @cached_property
    def _term_table(self) -> pd.DataFrame:
        return coefficients.build_term_table(self.state)

    def _build_summary_tables(self, level: float) -> dict[str, pd.DataFrame]:
        tables = {"Coefficients": self.tidy(level)}
        if any(predictor.smooths for predictor in self.state.predictors.values()):
            terms = self.terms().dropna(subset="penalty")
            tables["Penalised terms"] = terms.assign(penalty=terms["penalty"].map("{:.3g}".format))
        return tables

    def _describe_formulas(self) -> dict[str, str]:
        return {f"{part} ({self.links[part]})": text for part, text in self.formulas.items()}

    def _describe_criteria(self) -> dict[str, Any]:
        if self.state.has_sampling_weights:
            effective_size = self.state.mean_weight * self.nobs
            return {
                "Sampling weights": f"effective sample size {effective_size:,.0f}, sandwich errors",
                "Pseudo-log-likelihood": self.loglik,
                "Effective df": self.edf,
                "Design-based AIC": self.aic,
            }
        return {"Log-likelihood": self.loglik, "Effective df": self.edf, "AIC": self.aic, "BIC": self.bic}

    @limit_blas_threads()
    def effect(
        self, term: str, *, part: str = "mu", at: ArrayLike | None = None, level: float = 0.95
    ) -> pd.DataFrame:
        """A term's contribution to a predictor, with pointwise intervals.

        Parameters
        ----------
        term
            The term as :meth:`terms` names it, such as ``"s(birth)"``, or just its variable.
        part
            The predictor that holds the term.
        at
            The values of the variable. By default a grid over its range, or every level or area.
        level
            The intervals' confidence level.

        Curves and maps are centred on their mean over the rows, a number on its mean, and a factor on its first
        level.
        """
        return effects.compute_effect(self.state, term, validate_choice("part", part, self.links), at, level)

    @limit_blas_threads()
    def parameters(self, data: Any = None) -> pd.DataFrame:
        """Every part's parameter on its natural scale, for each row of ``data`` or of the fit's own data."""
        return prediction.predict_parameters(self.state, data)

    @limit_blas_threads()
    def predict(
        self,
        data: Any = None,
        what: str = "mean",
        *,
        q: ArrayLike | None = None,
        link: bool = False,
        exclude: Collection[str] = (),
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimates with standard errors and confidence intervals, indexed like the rows of ``data``.

        Parameters
        ----------
        data
            New rows; by default the fit's own data. A row with a missing covariate gives NaN.
        what
            ``"mean"``, ``"median"``, ``"quantile"``, or a part such as ``"mu"`` or ``"sigma"``.
        q
            The probability of the quantile, or several, which are stacked with a column ``q``. A count's
            quantile has an interval but no ``se``.
        link
            Give a part on its link scale.
        exclude
            Penalised terms to set to their average, as ``["re(clinic)"]`` for a typical clinic.
        level
            The intervals' confidence level.
        """
        return prediction.predict(self.state, data, what, q, link, exclude, level)

    @abstractmethod
    def residuals(self, *, rng: Rng = None) -> pd.Series:
        """Quantile residuals, which are standard normal if the model is right."""

    def plot(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        part: str | None = None,
        geometry: Any = None,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Figure:
        """Each term with its band; by default the penalised terms, or every term if there are none.

        Parameters
        ----------
        terms
            One or more terms as :meth:`terms` names them, or ``"all"``.
        part
            Show the terms of this predictor alone.
        geometry
            Turns a spatial effect into a map. It gives each area's shape: a mapping to arrays of corners or
            to shapely or GeoJSON shapes, a GeoPandas object indexed by area, or GeoJSON with ids.
        level, ax
            The bands' confidence level, and the axes for a single term.
        """
        from epiknot.plots.additive import plot_terms

        return plot_terms(
            self.state,
            lambda label, part: self.effect(label, part=part, level=level),
            terms,
            part,
            geometry,
            ax,
        )

    def plot_residuals(
        self,
        kind: str | None = None,
        *,
        by: Any = None,
        data: Any = None,
        rng: Rng = None,
        ax: Axes | None = None,
    ) -> Figure:
        """The ``"qq"`` plot and the ``"worm"`` plot of the quantile residuals, or one of them.

        ``kind`` picks one, which may be drawn on ``ax``. ``by`` names a column, and gives a worm plot for
        each of its quartiles or levels. ``rng`` is as in :meth:`residuals`. ``data`` is the fit's original
        frame, which a pickled fit needs if the model does not use the column ``by``.
        """
        from epiknot.plots.additive import plot_residuals

        groups = None
        if by is not None:
            groups = frames.get_column(self.state.source.replace_data(data).add_columns([by]).frame, by)
        if ax is not None and (kind is None or by is not None):
            raise OptionError("ax= holds one panel. Choose kind='qq' or kind='worm', and leave out by=.")
        kinds = ["qq", "worm"] if kind is None else [validate_choice("kind", kind, ("qq", "worm"))]
        return plot_residuals(self.residuals(rng=rng), kinds, groups, ax)
