"""The pooled result of the analyses of m completed data sets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from epiknot.api.fit_adapters import FitAdapter, GamlssAdapter, find_fit_adapter, read_result
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.pooling import contrasts, covariance, inference, joint_tests, term_names
from epiknot.pooling.estimates import PoolingInput
from epiknot.pooling.registry import check_distinct_fitters
from epiknot.pooling.row_counts import RowCounts
from epiknot.pooling.rules import METHODS, check_pooling
from epiknot.pooling.state import PooledState, build_pooled_state
from epiknot.summary import Result, Summary
from epiknot.validation import validate_bool, validate_choice, validate_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def pool(fits: Iterable[Any], *, method: str | None = None, df_complete: float | None = None) -> Pooled:
    """Pool the same analysis of each completed data set.

    Parameters
    ----------
    fits
        For each data set, one of: a fit of epiknot, statsmodels or lifelines; a table with the columns
        ``estimate`` and ``se``; a pair ``(estimate, se)``, or a mapping from names to such pairs; or a pair
        ``(estimates, covariance matrix)``.
    method
        ``"rubin"`` for Rubin's rules, the default for fits without posterior draws. ``"adjusted_mix"``, the default
        for fits with them, gives Rubin's interval the skew of the draws. ``"mix"`` takes the quantiles of the stacked
        draws (or normal approximations) as they are, which is too narrow with few data sets.
    df_complete
        The degrees of freedom had nothing been missing. By default the fits' own, or infinity.
    """
    if isinstance(fits, pd.DataFrame | Mapping | str) or not isinstance(fits, Iterable):
        raise DataError(f"fits is one {type(fits).__name__}. Pass a list with a fit for each data set.")
    if hasattr(fits, "analyse"):
        raise DataError(
            "These are completed data sets, not fits. Call their analyse() with a function that fits one."
        )
    fits = tuple(fits)
    check_pooling(len(fits), method, df_complete)
    check_distinct_fitters(fits)
    inputs = [read_result(fit) for fit in fits]
    return Pooled(fits, build_pooled_state(inputs, method, df_complete, RowCounts.from_inputs(inputs)))


def pool_chi2(statistics: Iterable[float], df: ArrayLike) -> pd.DataFrame:
    """Pool a chi-square test of each completed data set, such as a log-rank or likelihood-ratio test, by D2.

    Returns one row with the columns ``statistic`` (an F statistic), ``df``, ``df_resid`` and ``p_value``. For
    coefficients, :meth:`Pooled.test` is more accurate.

    Parameters
    ----------
    statistics
        The chi-square statistic of each data set.
    df
        Their degrees of freedom: one number, or one for each data set.
    """
    values, dfs = joint_tests.read_statistics(statistics, df)
    check_pooling(len(values), None, None)
    return joint_tests.compute_d2(values, dfs)


@dataclass(frozen=True, repr=False, eq=False)
class Pooled(Result):
    """Pooled estimates, from :func:`pool` or :meth:`Imputed.analyse`.

    Attributes
    ----------
    fits
        The analysis of each data set.
    method, df_complete
        As they were used; see :func:`pool`. Where ``df_complete`` differs between quantities, it is the minimum.
    link
        The name of the scale on which the estimates were pooled, such as ``"logit"`` for risks.
    """

    fits: tuple[Any, ...]
    state: PooledState

    @property
    def method(self) -> str:
        """The pooling method that was used."""
        return self.state.method

    @property
    def df_complete(self) -> float:
        """The minimum complete-data degrees of freedom over the quantities."""
        return float(np.min(self.state.df_complete))

    @property
    def link(self) -> str:
        """The name of the scale on which the estimates were pooled."""
        return self.state.link.name

    @property
    def estimates(self) -> FloatArray:
        """The estimate from each data set, with a column for each row of :meth:`tidy`."""
        return self.state.link.inverse(self.state.estimates.copy())

    @property
    def errors(self) -> FloatArray:
        """The standard errors of ``estimates``."""
        return self.state.errors * self.state.link.get_slope(self.state.estimates)

    @property
    def omitted(self) -> dict[str, int]:
        """How many rows the analyses left out, by reason. Where data sets differ, it is the largest count."""
        return {reason: max(counts) for reason, counts in self.state.row_counts.count_omitted().items()}

    @property
    def m(self) -> int:
        """The number of data sets."""
        return len(self.fits)

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """The pooled estimates, with intervals at ``level``.

        ``fmi`` is each one's fraction of missing information, and ``mc_error`` its Monte Carlo error.
        ``exponentiate=True`` gives odds, rate or hazard ratios: ``se`` and ``mc_error`` are then by the delta method,
        and ``p_value`` tests a ratio of 1.
        """
        level = validate_probability("level", level)
        return inference.build_tidy_table(self.state, level, validate_bool("exponentiate", exponentiate))

    def vcov(self) -> pd.DataFrame:
        """The total covariance of the estimates in :meth:`tidy`, by Rubin's rules."""
        return covariance.build_covariance_table(self.state)

    def test(
        self, hypothesis: Any, *, method: str | None = None, part: str | None = None, null: ArrayLike = 0.0
    ) -> pd.DataFrame:
        """Test several coefficients jointly. Gives one row: an F ``statistic``, ``df``, ``df_resid`` and ``p_value``.

        Parameters
        ----------
        hypothesis
            A term as the formula names it, such as ``"C(stage)"``; a coefficient; a list of these; or weights, as
            for :meth:`contrast`. A term does not include its interactions.
        method
            ``"D1"``, the default, is the Wald test from the pooled covariance, with small-sample degrees of freedom.
            ``"D2"`` pools each fit's chi-square statistic, and is the only test of a penalised term such as ``s(x)``.
        part
            The part of the model, such as ``"sigma"``. By default a term is tested in every part that has it.
        null
            The values under the null hypothesis: one number, or one for each coefficient or contrast.
        """
        if method is not None:
            validate_choice("method", method, joint_tests.TEST_METHODS)
        if (terms := contrasts.as_term_list(hypothesis)) is None:
            tested = contrasts.read_contrasts(self.state, hypothesis, part)
        elif penalised := self._find_penalised_terms(terms):
            if len(terms) > 1 or method == "D1" or not np.array_equal(null, 0):
                raise OptionError(
                    f"{penalised[0]} is penalised, so its basis differs between fits. Test it alone, with "
                    "method='D2' and null=0."
                )
            return joint_tests.compute_penalised_test([fit.terms() for fit in self.fits], terms[0], part)
        else:
            tested = contrasts.select_terms(self.state, terms, part)
        return joint_tests.compute_wald_test(self.state, tested, null, method or "D1")

    def contrast(self, weights: Any, *, part: str | None = None) -> Pooled:
        """Pool linear combinations of the estimates, by Rubin's rules.

        ``weights`` maps coefficient names to numbers, as in ``{"C(stage)[T.3]": 1, "C(stage)[T.2]": -1}``. For
        several combinations, pass a mapping from names to such mappings, a frame whose columns are coefficients, or a
        matrix with a column for each row of :meth:`tidy`. ``part`` restricts the coefficients to one part of the model.
        """
        inputs = contrasts.build_contrast_inputs(
            self.state, contrasts.read_contrasts(self.state, weights, part)
        )
        return Pooled(self.fits, build_pooled_state(inputs, "rubin", None, self.state.row_counts))

    def _get_penalised_labels(self) -> list[str]:
        """Return the labels of the penalised terms, if these are the coefficients of additive fits."""
        is_additive = isinstance(find_fit_adapter(type(self.fits[0])), GamlssAdapter)
        if not is_additive or list(self.state.names) != ["part", "term"]:
            return []
        predictors = self.fits[0].state.predictors.values()
        return list(dict.fromkeys(term.label for predictor in predictors for term in predictor.smooths))

    def _find_penalised_terms(self, terms: Sequence[str]) -> list[str]:
        keys = set(map(term_names.normalise_term, self._get_penalised_labels()))
        return [term for term in terms if term_names.normalise_term(term) in keys]

    def variances(self) -> pd.DataFrame:
        """The variance within and between data sets, its total, its relative increase ``riv``, and ``lambda``.

        They are on the scale of ``link``.
        """
        return inference.build_variance_table(self.state)

    def coefficient_draws(self) -> FloatArray:
        """The fits' posterior draws, stacked, with a column for each row of :meth:`tidy`."""
        if not self.state.draws:
            raise OptionError("These fits have no posterior draws. Use tidy(), or fit by sampling.")
        return np.concatenate(self.state.draws)

    def apply(self, quantity: Callable[[Any], Any]) -> Pooled:
        """Pool something else that each fit gives, such as a contrast, a curve or a set of predictions.

        ``quantity(fit)`` returns anything that :func:`pool` accepts. It should be close to normal.
        """
        if not callable(quantity):
            raise OptionError(f"quantity={quantity!r} must be a function that takes a fit.")
        check_distinct_fitters(self.fits)
        return self._pool_quantities([read_result(quantity(fit)) for fit in self.fits])

    def _pool_quantities(self, inputs: Sequence[PoolingInput]) -> Pooled:
        state = build_pooled_state(inputs, self.method, self.df_complete, self.state.row_counts)
        return Pooled(self.fits, state)

    def effect(self, term: str, **options: Any) -> Pooled:
        """Pool a smooth curve, map or other ``term`` of additive fits, point by point.

        ``options`` are those of the fits' ``effect()``.
        """
        adapter = self._get_adapter("effect", options)
        if not isinstance(adapter, GamlssAdapter):
            raise OptionError(
                "effect() is for fits of gamlss() and copula_selection(). Use predict() instead."
            )
        if options.get("at") is None:
            # The range of an imputed variable differs between data sets, so use the intersection.
            grids = [fit.effect(term, **options).iloc[:, 0] for fit in self.fits]
            if grids[0].dtype.kind == "f" and not all(grid.equals(grids[0]) for grid in grids):
                low, high = max(grid.min() for grid in grids), min(grid.max() for grid in grids)
                options["at"] = np.linspace(low, high, grids[0].nunique())
        return self._pool_quantities([adapter.read_effect(fit, term, **options) for fit in self.fits])

    def predict(self, data: Any = None, *arguments: Any, **options: Any) -> Pooled:
        """Pool the predictions of epiknot fits for the rows of ``data``, on the link scale.

        ``arguments`` and ``options`` are those of the fits' ``predict()``. Joint models give risks, or with
        ``what="marker"`` the marker's mean.
        """
        adapter = self._get_adapter("predict", options)
        return self._pool_quantities(
            [adapter.read_predictions(fit, data, *arguments, **options) for fit in self.fits]
        )

    def _get_adapter(self, method: str, options: Mapping[str, Any]) -> FitAdapter:
        if "level" in options:
            raise OptionError(
                f"level= is not an option of {method}(). Pass it to the result's tidy() or plot()."
            )
        if (adapter := find_fit_adapter(type(self.fits[0]))) is None:
            raise OptionError(
                f"{method}() is for fits of epiknot. For others, give apply() a function that returns statsmodels' "
                "get_prediction(), or a table with the columns estimate and se."
            )
        return adapter

    def summary(self, level: float = 0.95) -> Summary:
        """The pooled table at ``level``, and whether more data sets would change it."""
        fields: dict[str, Any] = {"Data sets": self.m} | self.state.row_counts.get_summary_fields()
        if self.link != "identity":
            fields["Pooling scale"] = self.link
        if self.method == "rubin" and math.isfinite(self.df_complete):
            fields["Complete-data df"] = self.df_complete
        table = self.tidy(level)
        notes = inference.get_pooling_notes(self.state, table)
        if smooths := self._get_penalised_labels():
            notes.append(f"Pool {', '.join(smooths)} with effect().")
        return Summary(f"Pooled by {METHODS[self.method]}", fields, {"Estimates": table}, notes)

    def plot(self, *, level: float = 0.95, intercepts: bool = False, ax: Axes | None = None) -> Figure:
        """The pooled estimates with their intervals, over the estimate from each data set.

        ``level`` is the intervals', and ``ax`` the axes to draw on. Intercepts, which would dwarf the other terms, are
        left out unless they are alone or ``intercepts=True``.
        """
        from epiknot.plots.imputation import plot_pooled_estimates

        keys = list(self.state.names)
        return plot_pooled_estimates(self.tidy(level), self.estimates, keys, level, intercepts, ax)
