"""The copula selection model, for an outcome that is missing not at random (MNAR)."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from epiknot.additive.bootstrap import draw_bootstrap_coefficients
from epiknot.additive.diagnostics import list_basis_size_notes
from epiknot.additive.effects import compute_effect
from epiknot.additive.selection import inference
from epiknot.additive.selection.diagnostics import compute_residuals, list_warnings
from epiknot.additive.selection.problem import Candidate, SelectionSpec, get_margin, read_selection_data
from epiknot.additive.selection.profile import Profile, compute_profile
from epiknot.additive.selection.state import SelectionState, fit_selection
from epiknot.additive.source import SourceData
from epiknot.additive.terms.design import is_constant
from epiknot.api.additive_fit import AdditiveFit
from epiknot.distributions.copulas import get_copula
from epiknot.errors import OptionError, warn
from epiknot.parallel import limit_blas_threads
from epiknot.seeds import Rng
from epiknot.summary import Summary, describe_omitted_rows
from epiknot.validation import validate_bool, validate_choice

if TYPE_CHECKING:
    from epiknot.api.imputed import Imputed
    from epiknot.api.tau_sensitivity import TauSensitivity


def copula_selection(
    formula: str,
    data: Any,
    *,
    selection: str,
    family: str = "normal",
    copula: str = "gaussian",
    link: str = "probit",
    sigma: str = "~ 1",
    nu: str = "~ 1",
    theta: str = "~ 1",
    neighbours: Any = None,
    weights: Any = None,
    sampling_weights: Any = None,
    df: float | None = None,
    outcome_link: str | None = None,
    tau: float | None = None,
    start_tau: float | None = None,
) -> SelectionFit:
    """Fit a joint model of whether an outcome is observed and of its value. The defaults are Heckman's model.

    Parameters
    ----------
    formula
        The outcome, which is NaN where it was not observed, and the predictor of mu.
    data
        A pandas, polars or Arrow frame, or a mapping of columns.
    selection
        The predictor of being observed, as in ``"~ sex + s(age) + distance"``. It should have a covariate
        that the outcome's formulas lack (an exclusion restriction).
    family
        Any continuous family, ``"poisson"``, ``"negative_binomial"``, or ``"binomial"`` for 0 and 1.
    copula
        ``"gaussian"``, ``"student_t"``, ``"frank"``, ``"amh"``, ``"fgm"``, ``"plackett"``, or ``"clayton"``,
        ``"joe"``, ``"gumbel"`` or ``"galambos"`` with an optional rotation, as in ``"joe270"``.
    link
        The link of selection: ``"probit"``, ``"logit"`` or ``"cloglog"``.
    sigma, nu, theta
        The predictors of the family's other parameters, and of the copula's.
    neighbours, weights, sampling_weights
        As in :func:`epiknot.gamlss`.
    df
        The degrees of freedom of the ``"student_t"`` copula, which are not estimated. The default is 3.
    outcome_link
        The link of a binary outcome; by default, that of selection.
    tau
        Fix Kendall's tau at this value. A positive tau means that large outcomes are more often observed.
    start_tau
        Start a local search at this tau, instead of searching for the global maximum.
    """
    margin = get_margin(family, link, outcome_link)
    resolved_copula = get_copula(copula, df)
    spec = SelectionSpec.from_arguments(locals())
    candidate = Candidate(
        margin,
        resolved_copula,
        None if tau is None else resolved_copula.validate_tau("tau", tau),
        None if start_tau is None else resolved_copula.validate_tau("start_tau", start_tau),
    )
    if tau is not None and (start_tau is not None or not is_constant(theta)):
        raise OptionError("tau= fixes the dependence. Leave it out, or leave out theta= and start_tau=.")
    spec.validate_for_family(margin)
    source = SourceData(data, spec.get_column_names())
    state = fit_selection(read_selection_data(spec, source.frame, margin), candidate, source)
    for message, category in list_warnings(state):
        warn(message, category)
    return SelectionFit(state)


@dataclass(frozen=True, eq=False, repr=False)
class SelectionFit(AdditiveFit[SelectionState]):
    """A fitted selection model, as :func:`epiknot.copula_selection` returns it.

    The outcome's parameters and predictions are those of the whole population, observed or not. Where the
    profile likelihood of a constant theta is not quadratic, intervals, tests and imputations follow it;
    ``se`` and :meth:`vcov` are always those of the normal approximation.

    Attributes
    ----------
    family, copula, links, formulas
        The names of the outcome's family and of the copula, and each part's link and formula.
    converged, iterations
        Always true, since a fit that does not converge is an error; and the number of Newton steps.
    theta, tau
        The copula's parameter and Kendall's tau; where they vary, the mean tau and its theta.
    boundary
        ``None``, or the end of its range that theta reached: ``"independence"``, ``"perfect"`` or ``"reach"``.
    maxima
        This maximum of the likelihood, and then every other that the search found.
    loglik, edf
        The log-likelihood without the penalties, and the effective degrees of freedom.
    nobs, observed, omitted
        The sample size, the number of rows with an outcome, and how many were left out for each reason.
    """

    @property
    def copula(self) -> str:
        return self.state.candidate.copula.name

    @property
    def theta(self) -> float:
        return self.state.theta

    @property
    def tau(self) -> float:
        return self.state.tau

    @property
    def boundary(self) -> str | None:
        return self.state.dependence.boundary

    @property
    def maxima(self) -> pd.DataFrame:
        return self.state.maxima

    @property
    def observed(self) -> int:
        return len(self.state.rows["mu"]) + self.state.partial_count

    @cached_property
    def profile(self) -> Profile | None:
        return compute_profile(self.state)

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """The linear coefficients of every part on its link scale, with intervals at ``level``."""
        return inference.build_coefficient_table(self.state, self.profile, level)

    @cached_property
    def _term_table(self) -> pd.DataFrame:
        return inference.build_term_table(self.state, self.profile)

    @limit_blas_threads()
    def effect(
        self, term: str, *, part: str = "mu", at: ArrayLike | None = None, level: float = 0.95
    ) -> pd.DataFrame:
        """A ``term``'s contribution to the predictor of ``part``, ``at`` some values, as for a GAMLSS."""
        validate_choice("part", part, self.links)
        return inference.widen_intervals(
            self.state, self.profile, lambda state, level: compute_effect(state, term, part, at, level), level
        )

    def dependence(self, level: float = 0.95) -> pd.DataFrame:
        """Theta and Kendall's tau with intervals at ``level``, which are NaN if tau is fixed."""
        return inference.build_dependence_table(self.state, self.profile, level)

    def summary(self, level: float = 0.95) -> Summary:
        """The model, its fit, the dependence, the coefficients and the penalised terms, at ``level``."""
        state = self.state
        fields: dict[str, Any] = {"Family": self.family, "Copula": self.copula}
        if state.candidate.copula.form == "student_t":
            fields["Copula"] += f", {state.candidate.copula.df:g} df"
        if "theta" not in self.links:
            fields["Copula"] += ", tau fixed"
        fields |= self._describe_formulas()
        if state.outcome.levels is not None:
            fields["Event"] = state.outcome.levels[1]
        row_count = len(state.rows["selection"])
        fields["Rows"] = f"{row_count:,}, of which {row_count - self.observed:,} missing"
        if self.nobs != row_count:
            fields["Sum of weights"] = f"{self.nobs:,}"
        tables = {"Dependence": self.dependence(level)} | self._build_summary_tables(level)
        if len(maxima := self.maxima) > 1:
            tables["Maxima, with this one first"] = maxima
        return Summary(
            f"Selection model of {state.outcome.name}",
            fields | self._describe_criteria(),
            tables,
            self._list_notes(),
        )

    def _list_notes(self) -> list[str]:
        state = self.state
        notes = describe_omitted_rows(self.omitted)
        notes += [message for message, _ in list_warnings(state)]
        notes += list_basis_size_notes(state)
        if state.partial_count:
            notes.append(
                f"{state.partial_count:,} observed rows lack a covariate of the outcome, and inform selection alone."
            )
        if state.dependence.varies:
            low, high = sorted(state.candidate.copula.tau(state.dependence.extremes).round(3) + 0.0)
            notes.append(f"Tau runs from {low:g} to {high:g} over the observed rows; the table has its mean.")
        if self.profile:
            notes.append(
                "Intervals and tests follow theta's profile likelihood, and may be wider than the se implies."
            )
        if "theta" in self.links and not state.has_exclusion_restriction:
            notes.append(
                "No covariate affects selection alone (no exclusion restriction), so tau is identified only by "
                "the functional form of the margins and copula."
            )
        return notes

    @limit_blas_threads()
    def parameters(self, data: Any = None) -> pd.DataFrame:
        """Each row's probability of being observed (``selection``), its outcome's parameters, theta and tau."""
        return inference.compute_parameters(self.state, data)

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
        """As for a GAMLSS. ``what`` may also be ``"selection"``, the selection probability, or ``"tau"``."""
        tau_choice = ["tau"] if "theta" in self.links else []
        validate_choice("what", what, ["mean", "median", "quantile", *self.links, *tau_choice])
        link = validate_bool("link", link)
        return inference.predict(self.state, self.profile, data, what, q, link, exclude, level)

    def residuals(self, *, rng: Rng = None) -> pd.Series:
        """Quantile residuals of the outcome given that it is observed; NaN in the other rows.

        They are standard normal if the margins and the copula are right. Those of counts are randomised,
        from the seed ``rng``.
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
        incomplete: str = "error",
        rng: Rng = None,
        executor: Executor | None = None,
    ) -> Imputed:
        """Draw each missing outcome, given that it is missing, with one draw of the parameters a data set.

        Parameters
        ----------
        m
            The number of completed data sets.
        data
            The fit's original frame. It is needed only after pickling, which drops the columns that the model
            does not use.
        lower, upper
            Inclusive bounds on the missing values, each a number or a column. They do not enter the fit.
        method
            ``"posterior"`` draws the parameters from their approximate posterior. ``"bootstrap"`` refits
            the model with Bayesian bootstrap weights for each data set, on ``executor`` if there is one.
        incomplete
            For rows that lack a covariate too: ``"error"``, or ``"skip"`` to leave them missing.
        rng
            A seed or generator. By default the draws are fresh, and the result records their seed.
        """
        from epiknot.api.imputed import build_imputed
        from epiknot.imputation.imputed_column import METHODS
        from epiknot.imputation.selection_draws import build_column, draw_values, read_request

        state = self.state
        source = state.source.replace_data(data)
        validate_choice("method", method, METHODS)
        fitted_data = state.restore_data()
        request = read_request(state, fitted_data, source, m, lower, upper, incomplete, rng)
        if method == "bootstrap":
            coefficients = draw_bootstrap_coefficients(state, request.m, request.seed, executor)
            values = draw_values(state, fitted_data, request, coefficient_draws=coefficients)
        else:
            values = draw_values(state, fitted_data, request, profile=self.profile)
        return build_imputed(source.data, build_column(state, request, values), self)

    def sensitivity(
        self,
        analysis: Callable[[Any], Any],
        taus: ArrayLike | None = None,
        *,
        m: int = 20,
        data: Any = None,
        lower: Any = None,
        upper: Any = None,
        incomplete: str = "error",
        rng: Rng = None,
        executor: Executor | None = None,
    ) -> TauSensitivity:
        """Fix tau at each of ``taus``, refit, impute, and pool ``analysis`` of the completed frames.

        By default ``taus`` spans the copula's range. A copula of one sign is mirrored for values of the
        other, and a formula for theta is ignored. Every tau uses the same random numbers.
        The other arguments are those of :meth:`impute`. Columns that the model does not use are never sent to
        ``executor``, so if there are any, it runs the fits and draws, and ``analysis`` runs in this process.
        """
        from epiknot.api.tau_sensitivity import run_tau_sensitivity
        from epiknot.imputation.selection_draws import read_request

        source = self.state.source.replace_data(data)
        request = read_request(
            self.state, self.state.restore_data(), source, m, lower, upper, incomplete, rng
        )
        return run_tau_sensitivity(self.state, source, request, analysis, taus, self.dependence, executor)
