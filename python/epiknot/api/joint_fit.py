"""A fitted joint model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from epiknot.frames import FloatArray
from epiknot.joint import accuracy, coefficients, pointwise, prediction
from epiknot.joint.state import JointState, describe_nonconvergence
from epiknot.seeds import Rng
from epiknot.summary import Result, Summary, describe_omitted_rows
from epiknot.validation import validate_bool, validate_choice, validate_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PLOTS = ("estimates", "trace", "residuals", "baseline")


@dataclass(frozen=True, repr=False, eq=False)
class JointFit(Result):
    """The result of :func:`joint_model`.

    Attributes
    ----------
    method
        ``"bayes"`` or ``"ml"``.
    causes, held, omitted
        The events' names; the covariates held fixed in the hazard; and the rows left out, by reason.
    nobs
        The number of people.
    seed
        Passing it back as ``rng=`` repeats the fit.
    quadrature_error
        How far finer rules would move any estimate, in standard errors.
    loglik
        The marginal log-likelihood at the estimate; for a Bayesian fit, at the posterior mean.
    """

    state: JointState

    @property
    def method(self) -> str:
        """The estimation method."""
        return self.state.method

    @property
    def seed(self) -> int:
        """The seed of the fit."""
        return self.state.seed

    @property
    def causes(self) -> tuple[Any, ...]:
        """The names of the events."""
        return self.state.causes

    @property
    def held(self) -> dict[str, Any]:
        """The covariates fixed in the hazard."""
        return dict(self.state.held)

    @property
    def omitted(self) -> dict[str, int]:
        """The counts of omitted rows."""
        return dict(self.state.posterior.cohort.omitted)

    @property
    def nobs(self) -> int:
        """The number of people."""
        return len(self.state.posterior.cohort.people)

    @property
    def quadrature_error(self) -> float:
        """The quadrature error, in standard errors."""
        return self.state.quadrature_error

    @property
    def loglik(self) -> float:
        """The marginal log-likelihood."""
        return self.state.loglik

    @property
    def converged(self) -> bool:
        """Whether every parameter, including the baseline's, reached the target ESS and an R-hat of at most 1.01."""
        return self.state.converged

    def shortfall(self) -> str:
        """Return a message with the minimum ESS and maximum R-hat, or "" if the chains converged."""
        return describe_nonconvergence(self.state)

    def tidy(self, level: float = 0.95, *, baseline: bool = False) -> pd.DataFrame:
        """Estimates with intervals at ``level``; hazards are on the log scale.

        A Bayesian fit gives the posterior mean, SD and quantiles. ``baseline=True`` adds the baseline's coefficients.
        """
        return coefficients.build_table(
            self.state, validate_probability("level", level), validate_bool("baseline", baseline)
        )

    def vcov(self) -> pd.DataFrame:
        """The covariance of the estimates in :meth:`tidy`."""
        return coefficients.compute_covariance(self.state)

    def coefficient_draws(self) -> FloatArray:
        """The posterior draws, chain after chain, with a column for each row of :meth:`tidy`."""
        return coefficients.get_draws(self.state)

    @property
    def sigma(self) -> float:
        """The residual SD of the marker."""
        return self.state.sigma

    @property
    def random_covariance(self) -> pd.DataFrame:
        """The covariance of the random effects."""
        return coefficients.compute_random_covariance(self.state)

    @cached_property
    def edf(self) -> float:
        """The effective degrees of freedom: the parameter count, reduced by the penalty or the priors.

        It uses the Hessian at the mode, or the draws if a Bayesian fit's mode search did not converge.
        """
        return coefficients.compute_edf(self.state)

    @property
    def df_residual(self) -> float:
        """``nobs - edf``, and at least 1. Pooling uses it as the complete-data degrees of freedom."""
        return max(self.nobs - self.edf, 1.0)

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return -2 * self.loglik + 2 * self.edf

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with people as the sample size."""
        return -2 * self.loglik + math.log(self.nobs) * self.edf

    def waic(self) -> pd.Series:
        """The marginal WAIC on the deviance scale, its standard error and its effective parameters."""
        return pointwise.summarise_waic(*pointwise.get_pointwise_waic(self.state))

    def draws(self, *, log_likelihood: bool = False) -> dict[str, dict[str, FloatArray]]:
        """The chains as ArviZ's groups, with arrays by chain and draw; :meth:`to_arviz` labels them.

        ``log_likelihood=True`` adds each person's marginal log-likelihood.
        """
        return pointwise.build_arviz_groups(self.state, validate_bool("log_likelihood", log_likelihood))

    def to_arviz(self, *, log_likelihood: bool = False) -> Any:
        """The draws for ArviZ. With each person's marginal ``log_likelihood``, ``arviz.loo`` works on them."""
        return pointwise.to_arviz(self.state, self.draws(log_likelihood=log_likelihood))

    def random_effects(self) -> pd.DataFrame:
        """Each person's mean random effects given their visits and outcome, at the estimate."""
        return pointwise.build_effects_table(self.state)

    def residuals(self, kind: str = "marker", *, simulated: bool = False) -> pd.DataFrame:
        """Residuals of one ``kind``: the ``"marker"`` at each visit, or the ``"event"`` for each person.

        They use each person's mean random effects, which are shrunk. With ``simulated=True`` they use one draw
        instead, and so have their nominal distribution if the model is right; the plots use those.
        """
        return pointwise.compute_residuals(
            self.state,
            validate_choice("kind", kind, ("marker", "event")),
            validate_bool("simulated", simulated),
        )

    def baseline_hazard(self, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """The hazard with every covariate and feature of the marker at 0, by cause and stratum.

        It is given at ``times`` (by default 200 over follow-up), with an interval at ``level``.
        """
        return prediction.compute_baseline_hazard(self.state, times, validate_probability("level", level))

    def predict(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        landmark: Any = None,
        times: ArrayLike | None = None,
        horizons: ArrayLike | None = None,
        horizon: ArrayLike | None = None,
        cause: Any = None,
        what: str | None = None,
        level: float = 0.95,
        se: bool = False,
        draws: int = 1000,
        rng: Rng = None,
    ) -> pd.DataFrame:
        """The marker's mean path and the cumulative incidence, for people event-free at ``landmark``.

        The columns are ``id``, ``time``, ``marker`` and ``risk``, the last two with ``_lower`` and ``_upper``.

        Parameters
        ----------
        visits, subjects
            The people to predict for; by default those of the fit who had no event by the landmark, with
            any who were censored before it.
            Visits after the landmark are not used.
        landmark
            A time, or a column of the subjects. By default each person's last measurement. Unless it is one
            time, the table has a ``landmark`` column. The risk up to the landmark is 0.
        times, horizons, horizon
            When to predict: at these times, or this long after the landmark. By default, at five times up to the
            end of follow-up. ``horizon`` is an alias of ``horizons``.
        what
            ``"risk"`` or ``"marker"`` repeats that quantity in the columns ``estimate``, ``lower`` and ``upper``.
        cause
            One of several causes. By default each gets its rows, and a ``cause`` column names it.
        level, se
            The intervals allow for the parameters and the person's random effects, but not for the noise of
            a measurement. ``se=True`` adds the SDs.
        draws, rng
            The size and seed of the simulation. The default seed is fixed.
        """
        horizons = prediction.resolve_alias("horizons", horizons, "horizon", horizon)
        options = prediction.PredictionOptions(landmark, times, horizons, cause, what, level, se, draws, rng)
        return prediction.predict_scenarios({"": [self.state]}, visits, subjects, options).drop(
            columns="scenario"
        )

    def accuracy(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        landmark: float | Sequence[float],
        horizon: float | Sequence[float] | None = None,
        horizons: float | Sequence[float] | None = None,
        cause: Any = None,
        draws: int = 200,
        rng: Rng = None,
    ) -> pd.DataFrame:
        """The time-dependent AUC and Brier score of the risk within ``horizon`` of ``landmark``.

        Parameters
        ----------
        visits, subjects
            The people to score, with their outcomes. By default the fitted people, whose scores are optimistic.
        landmark, horizon, horizons
            One or more times from which to predict, and lengths of the window. Scores are weighted for censoring.
            ``horizons`` is an alias of ``horizon``; one of them is required.
        cause
            One of several causes. By default each gets its rows.
        draws, rng
            The size and seed of the simulation. The default seed is fixed.
        """
        horizon = prediction.resolve_alias("horizon", horizon, "horizons", horizons)
        return accuracy.compute_accuracy(self.state, visits, subjects, landmark, horizon, cause, draws, rng)

    def summary(self, level: float = 0.95) -> Summary:
        """The data's size, the estimates by part with intervals at ``level``, and anything that limits them."""
        model, cohort = self.state.model, self.state.posterior.cohort
        counts = np.bincount(cohort.people.cause)[1:]
        fields: dict[str, Any] = {
            "People": f"{len(cohort.people):,}",
            "Measurements": f"{len(self.state.posterior.measurements.values):,}",
            "Events": ", ".join(f"{count:,} {name}" for count, name in zip(counts, self.causes, strict=True)),
            "Baseline": self.state.request.baseline,
        }
        if (cohort.people.entry > model.origin).any():
            fields["Delayed entry"] = f"marginal, from {model.origin:g}" if model.marginal else "conditional"
        if self.method == "ml":
            fields |= {
                "Log-likelihood": self.loglik,
                "Parameters": self.edf,
                "AIC": self.aic,
                "BIC": self.bic,
            }
        else:
            (ess, rhat), (chains, length, _) = self.state.diagnostics, self.state.reported_draws.shape
            fields["Draws"] = (
                f"{chains} chains of {length:,}; minimum ESS {ess.min():.0f}, maximum R-hat {rhat.max():.3f}"
            )
        fields["Quadrature error"] = f"{self.quadrature_error:.1g} standard errors"
        table = self.tidy(level)
        if self.method == "bayes":
            table = table.assign(ess=table["ess"].round().astype(int))
        tables = {
            str(part).capitalize(): rows.iloc[:, 1:] for part, rows in table.groupby("part", sort=False)
        }
        notes = [] if self.converged else [f"The fit {self.shortfall()}"]
        notes += [f"The hazard and predictions hold {name} at {value}." for name, value in self.held.items()]
        title = "Bayesian joint model" if self.method == "bayes" else "Joint model, by maximum likelihood,"
        return Summary(
            f"{title} of {model.spec.response}", fields, tables, notes + describe_omitted_rows(self.omitted)
        )

    def plot(
        self, kind: str = "estimates", *, level: float = 0.95, ax: Axes | Sequence[Axes] | None = None
    ) -> Figure:
        """A figure of one ``kind``, with any intervals at ``level``.

        The kinds are ``"estimates"``, the chains' ``"trace"``, ``"residuals"`` and the ``"baseline"`` hazard.
        ``ax`` takes one Axes for each panel. The estimates can also share a single Axes.
        """
        from epiknot.plots import joint as plots

        level = validate_probability("level", level)
        match validate_choice("kind", kind, _PLOTS):
            case "estimates":
                return plots.plot_estimates(self.tidy(level), ax)
            case "trace":
                return plots.plot_trace(self.state.reported_draws, self.tidy(level), ax)
            case "residuals":
                return plots.plot_residuals(self.state, ax)
            case _:
                return plots.plot_baseline(self.state, level, ax)

    def plot_predictions(self, visits: Any, subjects: Any, **options: Any) -> Figure:
        """A column for each of up to 8 ``subjects``: their ``visits`` and marker above, their risk below.

        The ``options`` are those of :meth:`predict`.
        """
        from epiknot.plots import joint as plots

        return plots.plot_predictions({"": [self.state]}, visits, subjects, prediction.parse_options(options))
