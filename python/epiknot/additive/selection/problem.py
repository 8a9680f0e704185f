"""The validated rows and bases of a selection model, which any margin and copula can be fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot._core import selection as kernels
from epiknot._core.additive import Model
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.problem import AdditiveData, AdditiveSpec, count_unpenalised_coefficients, read_formulas
from epiknot.additive.response import Outcome, read_values, read_weights
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis, Predictor
from epiknot.additive.weighting import normalise_sampling_weights, reject_random_effects
from epiknot.distributions import families
from epiknot.distributions.copulas import Copula, build_tau_grid
from epiknot.distributions.families import BINARY_LINKS, Family
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray, IndexArray
from epiknot.summary import describe_omitted_rows
from epiknot.validation import validate_choice


class LocalMaximum(NamedTuple):
    """The end point of one local maximisation."""

    mean_dependence: float
    """The mean of the copula's predictor over the observed rows."""
    loglik: float
    edf: float
    converged: bool


def get_margin(family: Any, link: str, outcome_link: str | None) -> Family:
    """Return the outcome's family. A binary one uses the selection ``link`` unless ``outcome_link`` is given."""
    validate_choice("link", link, BINARY_LINKS)
    if isinstance(family, str) and family in BINARY_LINKS:
        family, outcome_link = "binomial", outcome_link or family
    margin = families.get_family(family)
    if margin.name == "binomial":
        return families.get_family(
            "binomial", validate_choice("outcome_link", outcome_link or link, BINARY_LINKS)
        )
    if outcome_link is not None:
        raise OptionError(f"outcome_link= is for the binomial family, not {margin.name}. Leave it out.")
    return margin


@dataclass(frozen=True, kw_only=True)
class SelectionSpec(AdditiveSpec):
    """The arguments that the fits in a comparison share."""

    selection: str
    theta: str = "~ 1"
    link: str = "probit"

    def get_formula(self, part: str) -> str:
        return self.formula if part == "mu" else getattr(self, part)


@dataclass(frozen=True)
class Candidate:
    """A margin and a copula. ``tau`` fixes Kendall's tau; ``start_tau`` replaces the global search by a local one."""

    family: Family
    copula: Copula
    tau: float | None = None
    start_tau: float | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        parts = ("selection", *self.family.parameters)
        return (*parts, "theta") if self.tau is None else parts

    @cached_property
    def fixed_predictor(self) -> float | None:
        """The copula's predictor, if ``tau`` is fixed."""
        return None if self.tau is None else self.copula.solve_predictor(self.tau)

    def build_kernel(self) -> kernels.Copula:
        return self.copula.kernel(binary=self.family.name == "binomial")


@dataclass(frozen=True)
class Likelihood:
    """The model as the kernel reads it."""

    link: str
    family: str
    discrete: bool
    copula: kernels.Copula
    y: FloatArray
    observed: int
    weights: FloatArray | None
    fixed: float | None
    limits: tuple[float, float]


@dataclass(kw_only=True)
class SelectionData(AdditiveData):
    """The rows of a selection model, in the order: observed, partial, missing."""

    spec: SelectionSpec
    observed_count: int
    partial_count: int
    """The number of observed rows that lack a covariate of the outcome."""

    def get_rows(self, part: str) -> IndexArray:
        return self.rows if part == "selection" else self.rows[: self.observed_count]

    def _get_design(self, part: str) -> tuple[Predictor, Basis]:
        """Return the predictor of ``part``, with knots and centring from its rows, and its basis on them."""
        if part not in self._designs:
            formula = design.parse(self.spec.get_formula(part), response=part == "mu")
            rows = self.get_rows(part)
            frame = design.take_rows(self.frame, design.find_used_columns([formula], self.frame), rows)
            unfitted_groups = None
            if grouping := [call.arguments[0] for call in formula.specials if call.function != "s"]:
                # Groups with no observed outcome need effects too, if their rows are to be imputed.
                missing_rows = np.flatnonzero(np.isnan(self.outcome.y))
                unfitted_groups = design.take_rows(
                    self.frame, formulas.find_columns(grouping, self.frame), missing_rows
                ).dropna()
            weights = None if self.outcome.weights is None else self.outcome.weights[rows]
            self._designs[part] = Predictor.from_frame(
                formula, frame, self.spec.neighbours, unfitted_groups, weights
            )
        return self._designs[part]

    def reuse_predictors(self, predictors: Mapping[str, Predictor]) -> None:
        """Cache the predictors of a fit to the same rows, so that ``neighbours`` is not read again."""
        for part, predictor in predictors.items():
            names = design.find_used_columns([predictor.formula], self.frame)
            self._designs[part] = (
                predictor,
                predictor.build_basis(design.take_rows(self.frame, names, self.get_rows(part))),
            )

    def get_predictors(self, parts: tuple[str, ...]) -> dict[str, Predictor]:
        return {part: self._get_design(part)[0] for part in parts}

    def get_basis(self, part: str) -> Basis:
        return self._get_design(part)[1]

    def get_bases(self, predictors: Mapping[str, Predictor]) -> dict[str, Basis]:
        return {part: self.get_basis(part) for part in predictors}

    def compute_row_scores(self, candidate: Candidate, eta: Sequence[FloatArray]) -> FloatArray:
        """Return each row's weighted score, with shape (predictor count, row count)."""
        return kernels.evaluate_rows(self.build_likelihood(candidate), eta).gradient

    def get_model(self, parts: tuple[str, ...]) -> Model:
        """Return the kernel model of ``parts``, of which the first is selection."""
        if parts not in self._models:
            unpenalised_count = count_unpenalised_coefficients(list(self.get_predictors(parts).values())[1:])
            if self.observed_count <= unpenalised_count:
                raise DataError(
                    f"The outcome has {unpenalised_count:,} unpenalised coefficients, but is observed in only "
                    f"{self.observed_count:,} rows that can be used. Use fewer terms, or more data."
                )
            self._models[parts] = design.build_model(
                self.get_predictors(parts), list(map(self.get_basis, parts))
            )
        return self._models[parts]

    def build_likelihood(self, candidate: Candidate) -> Likelihood:
        family = candidate.family
        y = self.outcome.y[self.get_rows("mu")]
        is_binary = len(y) > 4 and bool(np.all((y == y.min()) | (y == y.max())))
        if (is_binary and not family.discrete) or (
            family.name == "binomial" and not family.is_in_support(y).all()
        ):
            raise DataError(
                f"{self.outcome.name} has {'only the values' if is_binary else 'values from'} {y.min():g} "
                f"{'and' if is_binary else 'to'} {y.max():g}, which the {family.name} family cannot fit here. "
                "Code a binary outcome as 0 and 1, with family='binomial'."
            )
        return Likelihood(
            families.get_family("binomial", self.spec.link).kernel,
            family.kernel,
            family.discrete,
            candidate.build_kernel(),
            self.outcome.build_response(family, self.get_rows("mu")).y,
            self.observed_count + self.partial_count,
            self.weights,
            candidate.fixed_predictor,
            candidate.copula.limits,
        )


def read_selection_data(spec: SelectionSpec, frame: pd.DataFrame, family: Family | None) -> SelectionData:
    """Select the rows that have the covariates of selection. Dropping only observed rows would bias that model."""
    parsed, name, covariates = read_formulas(
        spec.formula, (spec.selection, spec.sigma, spec.nu, spec.theta), frame
    )
    y, levels = read_values(str(parsed[0].response), frame, family)
    selection_covariates = design.find_used_columns(parsed[1:2], frame)
    is_usable, omitted = frames.find_complete_rows(frame, selection_covariates)
    weights = read_weights(frame, spec.weights, spec.sampling_weights, is_usable, omitted)
    outcome_covariates = [name for name in covariates if name not in selection_covariates]
    is_complete = frames.find_complete_rows(frame, outcome_covariates)[0]
    is_missing = np.isnan(y)
    observed, partial, missing = (
        np.flatnonzero(is_usable & mask)
        for mask in (~is_missing & is_complete, ~is_missing & ~is_complete, is_missing)
    )
    if len(observed) == 0 and len(partial):
        raise DataError(
            f"Every row in which {name} is observed lacks one of its covariates. Fill them in, or use fewer."
        )
    if len(observed) == 0 or len(missing) == 0:
        message = (
            f"{name} is {'observed' if len(observed) else 'missing'} in every row that can be used, but a "
            "selection model needs rows of both kinds. Keep the unselected rows, and make their outcome "
            "missing (NaN) where a code such as 0 or -99 stands for it."
        )
        raise DataError(" ".join([message, *describe_omitted_rows(omitted)]))
    if y[observed].min() == y[observed].max():
        raise DataError(
            f"{name} is {y[observed[0]]:g} wherever it is observed. Check the column and the filter."
        )
    rows = np.concatenate([observed, partial, missing])
    outcome = Outcome(name, y, frame.index, levels, weights)
    if spec.sampling_weights is not None:
        reject_random_effects(parsed)
        outcome = normalise_sampling_weights(outcome, rows)
    return SelectionData(
        spec=spec,
        frame=frame,
        outcome=outcome,
        covariates=covariates,
        rows=rows,
        omitted=omitted,
        observed_count=len(observed),
        partial_count=len(partial),
    )


def maximise_likelihood(
    data: SelectionData,
    candidate: Candidate,
    weights: FloatArray | None = None,
    log_smoothing: list[float] | None = None,
) -> tuple[PenalisedEstimates, list[LocalMaximum]]:
    """Return the best fit and the other local maxima. A bootstrap refit passes ``weights`` and ``log_smoothing``."""
    likelihood = data.build_likelihood(candidate)
    if weights is not None:
        likelihood = replace(likelihood, weights=weights)
    taus, grid = build_tau_grid(candidate.copula)
    origin = int(np.argmin(np.abs(taus)))
    target = candidate.start_tau if candidate.tau is None else candidate.tau
    if target is not None:
        # Strong dependence is approached by continuation: each fit starts from the previous one.
        path = sorted(
            (abs(tau), s) for tau, s in zip(taus, grid, strict=True) if 0 < tau * target < target**2
        )
        end = (
            candidate.copula.predictor(target or taus[origin])
            if candidate.tau is None
            else candidate.fixed_predictor
        )
        grid = (*(s for _, s in path), float(end or 0.0))
        origin = 0
    log_smoothing = log_smoothing or design.get_fixed_smoothing(data.get_predictors(candidate.parts))
    model = data.get_model(candidate.parts)
    result = kernels.fit_selection(
        model, likelihood, grid=grid, origin=origin, only_last=target is not None, log_smoothing=log_smoothing
    )
    return PenalisedEstimates.from_kernel(result["best"]), [
        LocalMaximum(**other) for other in result["other_maxima"]
    ]
