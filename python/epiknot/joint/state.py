"""The immutable record of a fitted joint model, and of the call that produced it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import (
    DataError,
    OptionError,
)
from epiknot.frames import FloatArray
from epiknot.joint.data.cohort import has_column
from epiknot.joint.data.specification import JointSpec
from epiknot.joint.data.tables import KEEP_HINT, SourceTables, TableName, build_schemas
from epiknot.joint.inference.adaptation import MAX_RHAT, StoppingRule
from epiknot.joint.inference.diagnostics import diagnose
from epiknot.joint.inference.estimation import InferenceResult
from epiknot.joint.model.posterior import JointPosterior, compute_parameters
from epiknot.joint.model.priors import JointPriors
from epiknot.joint.model.structure import ModelStructure
from epiknot.schema import Schema
from epiknot.seeds import create_generator


@dataclass(frozen=True)
class FitRequest:
    """The validated arguments of ``joint_model``. The tables hold only the used columns and those of ``keep=``."""

    spec: JointSpec
    visits: pd.DataFrame
    subjects: pd.DataFrame
    bayes: bool
    baseline: str
    knots: Any
    marginal: bool
    origin: float | None
    hold: Mapping[str, Any] | None
    check_times: bool
    priors: JointPriors
    stopping_rule: StoppingRule
    seed: int
    source: SourceTables = field(default_factory=SourceTables)

    def __getstate__(self) -> dict[str, Any]:
        # Row labels may be identifiers, so a pickle holds row positions instead.
        return self.__dict__ | {
            name: getattr(self, name).reset_index(drop=True) for name in ("visits", "subjects")
        }

    def __deepcopy__(self, memo: Any) -> FitRequest:
        return self

    @cached_property
    def schemas(self) -> dict[TableName, Schema]:
        """For each table, the kinds to which the covariates of new rows are cast."""
        return build_schemas(self.spec, self.visits, self.subjects)

    def read_table(self, table_name: TableName, columns: Iterable[Any] | None = None) -> pd.DataFrame:
        """Return ``columns`` (or all) of the caller's table. After pickling, return the stored columns."""
        return self.source.read_table(table_name, getattr(self, table_name), self.spec.id, columns)

    def check_column(self, name: Any, *table_names: TableName) -> None:
        """Raise a ``DataError`` if ``name`` is in none of these tables of a fit that was pickled."""
        if self.source.subjects is None and not any(
            has_column(getattr(self, each), name) for each in table_names
        ):
            raise DataError(f"The fit has no column {name!r}. {KEEP_HINT}")


@dataclass(frozen=True, eq=False)
class JointState:
    """A fitted joint model. ``parameters`` is the maximum likelihood estimate or the posterior mean.

    ``parameter_draws`` is indexed by chain, draw and parameter, and is None for maximum likelihood.
    """

    request: FitRequest
    posterior: JointPosterior
    estimate: InferenceResult
    parameters: FloatArray
    parameter_draws: FloatArray | None
    loglik: float

    @property
    def model(self) -> ModelStructure:
        """The model structure."""
        return self.posterior.model

    @property
    def method(self) -> str:
        """``"bayes"`` or ``"ml"``."""
        return "bayes" if self.request.bayes else "ml"

    @property
    def seed(self) -> int:
        """The seed of the fit."""
        return self.request.seed

    @property
    def causes(self) -> tuple[Any, ...]:
        """The names of the events."""
        return self.posterior.cohort.causes

    @property
    def held(self) -> Mapping[str, Any]:
        """The values at which the hazard fixes covariates."""
        return self.posterior.cohort.held

    @property
    def quadrature_error(self) -> float:
        """The quadrature error, in standard errors."""
        return self.estimate.quadrature_error

    @property
    def stacked_draws(self) -> FloatArray:
        """The parameters with a row for each draw; for maximum likelihood, the estimate as the only row."""
        draws = self.parameters if self.parameter_draws is None else self.parameter_draws
        return draws.reshape(-1, self.model.size)

    @property
    def sigma(self) -> float:
        """The residual SD of the marker."""
        return float(np.exp(self.stacked_draws[:, self.model.sigma_index]).mean())

    @cached_property
    def reported_draws(self) -> FloatArray:
        """The parameters on their reported scales, by chain and draw."""
        if self.parameter_draws is None:
            raise OptionError("A maximum-likelihood fit has no posterior draws. Fit with method='bayes'.")
        return self.model.transform_to_reported(self.parameter_draws)

    @cached_property
    def diagnostics(self) -> tuple[FloatArray, FloatArray]:
        """The bulk ESS and R-hat of each reported parameter."""
        return diagnose(self.reported_draws)

    @property
    def converged(self) -> bool:
        """Whether the chains met the stopping rule. Maximum likelihood raises an error if it does not converge."""
        return self.method == "ml" or self.request.stopping_rule.is_met(*self.diagnostics)

    @cached_property
    def covariance_factor(self) -> FloatArray:
        """A factor of the reported parameters' covariance: from the draws, or by the delta method."""
        if self.method == "bayes":
            return compute_sample_factor(self.reported_draws.reshape(-1, self.model.size))
        mode = self.estimate.mode
        steps = 1e-6 * np.eye(self.model.size)
        return (
            self.model.transform_to_reported(mode.unwhiten(steps))
            - self.model.transform_to_reported(mode.unwhiten(-steps))
        ).T / 2e-6


def build_state(request: FitRequest, posterior: JointPosterior, estimate: InferenceResult) -> JointState:
    """Return the state with the point estimate, the parameter draws and the log-likelihood."""
    parameters = estimate.mode.centre
    draws = None
    if estimate.chains is not None and estimate.chains.positions is not None:
        draws = compute_parameters(posterior.build_density(estimate.orders), estimate.chains.positions)
        parameters = draws.mean(axis=(0, 1))
    loglik = posterior.build_likelihood(estimate.orders).evaluate(parameters)[0]
    return JointState(request, posterior, estimate, parameters, draws, loglik)


def compute_sample_factor(draws: FloatArray) -> FloatArray:
    """Return F such that ``F @ F.T`` is the sample covariance of the rows of ``draws``."""
    return np.asarray((draws - draws.mean(axis=0)).T / np.sqrt(len(draws) - 1))


def draw_parameters(state: JointState, count: int, seed: int, *, antithetic: bool = True) -> FloatArray:
    """Return ``count`` evenly thinned posterior draws, or draws from the normal approximation.

    ``antithetic`` pairs of the latter reduce the variance of their mean, but are not independent.
    """
    if state.method == "ml":
        normal = create_generator(seed).standard_normal((count, state.model.size))
        if antithetic:
            normal[1::2] = -normal[: count - 1 : 2]
        return state.estimate.mode.unwhiten(normal)
    draws = state.stacked_draws
    return draws[((np.arange(count) + 0.5) * len(draws) / count).astype(int)]


def describe_nonconvergence(state: JointState) -> str:
    """Return a message with the minimum ESS and maximum R-hat, or "" if the chains converged."""
    if state.converged:
        return ""
    ess, rhat = state.diagnostics
    terms = state.model.reported["term"]
    return (
        f"has not converged after {state.reported_draws.shape[1]:,} draws a chain: the minimum ESS is "
        f"{ess.min():.0f} ({terms[ess.argmin()]}) for a target of {state.request.stopping_rule.ess}, "
        f"and the maximum R-hat "
        f"is {rhat.max():.3f} ({terms[rhat.argmax()]}) for a target of {MAX_RHAT}. Do not rely on it. Raise max_draws, "
        "simplify the model, or tighten the priors."
    )
