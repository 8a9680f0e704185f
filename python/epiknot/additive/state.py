"""The frozen record of an additive fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from epiknot.additive.posterior import DIVERGENCE_STEP, PenalisedEstimates
from epiknot.additive.problem import AdditiveData
from epiknot.additive.response import Outcome
from epiknot.additive.sandwich import SandwichEstimates, ScoreFunction, add_sandwich
from epiknot.additive.source import SourceData
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Predictor
from epiknot.distributions.families import Family, apply_inverse_link
from epiknot.frames import FloatArray, IndexArray
from epiknot.schema import Schema

# Above this standard error, the likelihood is too flat in nu for the Newton step to reveal divergence.
_MAX_SHAPE_SE = 30

type Refitter = Callable[[FloatArray], PenalisedEstimates]
"""Refits a model with the given row weights, at the smoothing parameters of the original fit."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AdditiveState(ABC):
    """The estimates and data of a fit. Mappings are keyed by part, in the kernel's order of predictors."""

    family: Family
    predictors: Mapping[str, Predictor]
    links: Mapping[str, str]
    rows: Mapping[str, IndexArray]
    """The indices in ``frame`` of the rows that each predictor was fitted to."""
    spans: Mapping[str, slice]
    """Each predictor's slice of ``estimates.coefficients``."""
    estimates: PenalisedEstimates
    divergent_indices: IndexArray
    """The coefficients whose maximum likelihood estimate is infinite."""
    source: SourceData
    outcome: Outcome
    covariates: list[str]
    nobs: int
    omitted: Mapping[str, int]
    has_sampling_weights: bool
    mean_weight: float
    """The mean of the kernel's sampling weights, or 1. Reported criteria are rescaled to a mean weight of 1."""
    trials: Any = None

    @property
    def frame(self) -> pd.DataFrame:
        """The columns that the model uses."""
        return self.source.frame

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_frame(self.frame, self.frame.columns)

    @property
    def formulas(self) -> dict[str, str]:
        return {part: predictor.formula.text for part, predictor in self.predictors.items()}

    @property
    def loglik(self) -> float:
        return self.estimates.loglik / self.mean_weight

    @property
    def edf(self) -> float:
        return self.estimates.edf

    @property
    def aic_penalty(self) -> float:
        """The effective degrees of freedom, times the mean design effect if there are sampling weights."""
        if isinstance(self.estimates, SandwichEstimates):
            return self.estimates.aic_penalty / self.mean_weight
        return self.edf

    @property
    def aic(self) -> float:
        return -2 * self.loglik + 2 * self.aic_penalty

    @property
    def bic(self) -> float:
        return -2 * self.loglik + math.log(self.nobs) * self.aic_penalty

    @property
    def df_residual(self) -> float:
        return self.nobs - self.edf

    @property
    def interval_df(self) -> float:
        """The degrees of freedom of intervals: finite where a scale or a sandwich covariance is estimated."""
        if self.family.discrete and not self.has_sampling_weights:
            return math.inf
        return max(self.df_residual, 1.0)

    @property
    def divergent_terms(self) -> list[tuple[str, str]]:
        """The distinct (part, label) pairs of ``divergent_indices``."""
        if len(self.divergent_indices) == 0:
            return []
        names = [
            (part, label) for part, predictor in self.predictors.items() for label in predictor.get_labels()
        ]
        return list(dict.fromkeys(names[index] for index in self.divergent_indices))

    def apply_inverse_link(self, part: str, eta: FloatArray) -> FloatArray:
        """Return the parameter ``part`` at the linear predictor ``eta``."""
        return apply_inverse_link(self.links[part], eta)

    def get_fitted_frame(self, part: str) -> pd.DataFrame:
        """Return the rows and columns that the predictor of ``part`` was fitted to."""
        names = design.find_used_columns([self.predictors[part].formula], self.frame)
        return design.take_rows(self.frame, names, self.rows[part])

    @abstractmethod
    def restore_data(self) -> AdditiveData:
        """Rebuild the rows and bases that the model was fitted to."""

    @abstractmethod
    def create_refitter(self) -> Refitter:
        """Return a function that refits the model with other row weights."""


def build_state_fields(
    data: AdditiveData,
    family: Family,
    predictors: Mapping[str, Predictor],
    estimates: PenalisedEstimates,
    *,
    response_sd: float,
    compute_scores: ScoreFunction,
    other_links: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return the fields of :class:`AdditiveState` other than ``source`` and ``trials``.

    ``other_links`` has the links of parts that are not parameters of ``family``. ``compute_scores`` is called
    only with sampling weights.
    """
    spans = {}
    start = 0
    for part, predictor in predictors.items():
        spans[part] = slice(start, start + predictor.size)
        start += predictor.size
    divergent_indices = _find_divergent_indices(estimates, spans, response_sd if family.in_units else 1.0)
    mean_weight = 1.0
    if data.has_sampling_weights and (weights := data.weights) is not None:
        mean_weight = float(weights.mean())
        if estimates.converged:
            bases = list(data.get_bases(predictors).values())
            estimates = add_sandwich(estimates, predictors, bases, compute_scores, divergent_indices)
    links = dict(zip(family.parameters, family.links, strict=True)) | dict(other_links or {})
    return {
        "family": family,
        "predictors": dict(predictors),
        "links": {part: links[part] for part in predictors},
        "rows": {part: data.get_rows(part) for part in predictors},
        "spans": spans,
        "estimates": estimates,
        "divergent_indices": divergent_indices,
        "outcome": data.outcome,
        "covariates": data.covariates,
        "nobs": data.nobs,
        "omitted": dict(data.omitted),
        "has_sampling_weights": data.has_sampling_weights,
        "mean_weight": mean_weight,
    }


def _find_divergent_indices(
    estimates: PenalisedEstimates, spans: Mapping[str, slice], mu_scale: float
) -> IndexArray:
    steps = np.abs(estimates.next_step)
    steps[spans["mu"]] /= mu_scale
    if "nu" in spans and estimates.converged:
        nu_indices = np.arange(len(steps))[spans["nu"]]
        steps[nu_indices[estimates.get_variances(nu_indices) > _MAX_SHAPE_SE**2]] = np.inf
    return np.flatnonzero(steps > DIVERGENCE_STEP)
