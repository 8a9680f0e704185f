"""Generalised additive models for location, scale and shape."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from epiknot.additive.diagnostics import list_basis_size_notes
from epiknot.additive.gamlss.diagnostics import compute_residuals, list_warnings
from epiknot.additive.gamlss.problem import GamlssSpec, read_response, select_rows
from epiknot.additive.gamlss.state import GamlssState, fit_gamlss
from epiknot.additive.source import SourceData
from epiknot.api.additive_fit import AdditiveFit
from epiknot.distributions.families import get_family
from epiknot.errors import StatisticalWarning, warn
from epiknot.seeds import Rng
from epiknot.summary import Summary, describe_omitted_rows

if TYPE_CHECKING:
    from epiknot.api.imputed import Imputed


def gamlss(
    formula: str,
    data: Any,
    *,
    family: str = "normal",
    sigma: str = "~ 1",
    nu: str = "~ 1",
    link: str | None = None,
    neighbours: Any = None,
    weights: Any = None,
    sampling_weights: Any = None,
    trials: Any = None,
    lower: Any = None,
    upper: Any = None,
    truncate_lower: Any = None,
    truncate_upper: Any = None,
    likelihood: str = "censored",
) -> GamlssFit:
    """Fit a family whose location, scale and shape each have an additive predictor.

    Parameters
    ----------
    formula
        The response and the predictor of mu, as in ``"y ~ sex + s(age) + mrf(area) + re(clinic)"``.
    data
        A pandas, polars or Arrow frame, or a mapping of columns.
    family
        A name such as ``"weibull"``, or its code in R's gamlss or GJRM.
    sigma, nu
        The predictors of the family's other parameters.
    link
        For the binomial family: ``"logit"``, ``"probit"`` or ``"cloglog"``.
    neighbours
        The graph of ``mrf()``: a table of adjacent pairs, a mapping from each area to its neighbours, the
        path of a GAL file, or an object with ``.neighbors``.
    weights, trials
        Frequency weights, and the binomial's number of trials: a column's name, a number or an array.
        Frequencies must be integers.
    sampling_weights
        Survey or inverse-probability weights, on any scale. The covariance is then the sandwich estimate for
        independently sampled rows, and AIC is design-based. They cannot be combined with ``re()`` or ``mrf()``.
    lower, upper
        Inclusive bounds on the missing responses, which are then right-, left- or interval-censored.
    truncate_lower, truncate_upper
        Left and right truncation: a row with a response outside these limits would not be in the data.
    likelihood
        ``"complete_cases"`` leaves censored rows out of the fit, and keeps the bounds only for imputing.
        That is biased whenever being missing depends on the response.
    """
    resolved_family = get_family(family, link)
    spec = GamlssSpec.from_arguments(locals())
    spec.validate_for_family(resolved_family)
    source = SourceData(data, spec.get_column_names())
    state = fit_gamlss(
        select_rows(read_response(spec, source.frame, resolved_family)), resolved_family, source
    )
    for message in list_warnings(state):
        warn(message, StatisticalWarning)
    return GamlssFit(state)


@dataclass(frozen=True, eq=False, repr=False)
class GamlssFit(AdditiveFit[GamlssState]):
    """A fitted GAMLSS, as :func:`epiknot.gamlss` returns it.

    Attributes
    ----------
    family, links, formulas
        The family's name, and each part's link and formula.
    converged, iterations
        Always true, since a fit that does not converge is an error; and the number of Newton steps.
    loglik, edf
        The log-likelihood without the penalties, and the effective degrees of freedom.
    nobs, censored, omitted
        The sample size, how many of its rows are censored, and how many rows were left out for each reason.
    comparison
        For a fit that :func:`epiknot.impute` chose, the table of every candidate model.
    """

    comparison: pd.DataFrame | None = None

    @property
    def censored(self) -> int:
        return self.state.censored_count

    def summary(self, level: float = 0.95) -> Summary:
        """The model, its fit, its coefficients and its penalised terms, with intervals at ``level``."""
        state = self.state
        fields: dict[str, Any] = {"Family": state.family_label}
        if state.outcome.levels is not None:
            fields["Event"] = f"{state.outcome.name} is {state.outcome.levels[1]!r}"
        fields |= self._describe_formulas()
        row_count = len(state.rows["mu"])
        fields["Rows"] = f"{row_count:,}"
        if self.censored:
            fields["Rows"] += f", of which {self.censored:,} censored"
        if self.nobs != row_count:
            fields["Sum of weights"] = f"{self.nobs:,}"
        notes = describe_omitted_rows(self.omitted) + list_warnings(state) + list_basis_size_notes(state)
        return Summary(
            f"GAMLSS of {state.outcome.name}",
            fields | self._describe_criteria(),
            self._build_summary_tables(level),
            notes,
        )

    def residuals(self, *, rng: Rng = None) -> pd.Series:
        """Quantile residuals, which are standard normal if the model is right; NaN in rows left out.

        Those of counts and censored values are randomised, from the seed ``rng``.
        """
        return compute_residuals(self.state, rng)

    def impute(
        self,
        m: int = 20,
        *,
        data: Any = None,
        lower: Any = None,
        upper: Any = None,
        method: str = "posterior",
        likelihood: str | None = None,
        incomplete: str = "error",
        rng: Rng = None,
        executor: Executor | None = None,
    ) -> Imputed:
        """Fill in the missing responses ``m`` times, with one draw of the parameters for each data set.

        Parameters
        ----------
        m
            The number of completed data sets.
        data
            The fit's original frame. It is needed only after pickling, which drops the columns that the model
            does not use.
        lower, upper
            The bounds of the missing values; by default the fit's own. New bounds are informative about the
            parameters too, so the model is fitted again with them.
        method
            ``"posterior"`` draws the parameters from their approximate posterior. ``"bootstrap"`` refits
            the model with Bayesian bootstrap weights for each data set, on ``executor`` if there is one.
        likelihood
            ``"complete_cases"`` uses the bounds for the draws alone, which is biased. By default, the fit's.
        incomplete
            For rows that lack a covariate too: ``"error"``, or ``"skip"`` to leave them missing.
        rng
            A seed or generator. By default the draws are fresh, and the result records their seed.
        """
        from epiknot.api.imputed import build_imputed
        from epiknot.imputation.gamlss_draws import DrawOptions
        from epiknot.imputation.univariate import impute_from_state

        source = self.state.source.replace_data(data)
        options = DrawOptions.from_arguments(m, method, rng, executor)
        overrides = {"lower": lower, "upper": upper, "likelihood": likelihood}
        result = impute_from_state(self.state, source, overrides, incomplete, options)
        model = self if result.state is self.state else GamlssFit(result.state)
        return build_imputed(result.source.data, result.column, model)
