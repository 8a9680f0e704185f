"""The validated rows and bases of a GAMLSS, which any family can be fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot._core.additive import Model, fit_gamlss
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.problem import AdditiveData, AdditiveSpec, count_unpenalised_coefficients, read_formulas
from epiknot.additive.response import (
    Intervals,
    Outcome,
    Response,
    omit_rows,
    read_bounds,
    read_row_values,
    read_values,
    read_weights,
    reject_crossed_bounds,
)
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis, Predictor
from epiknot.additive.terms.smooths import GroupEffect
from epiknot.additive.weighting import normalise_sampling_weights, reject_random_effects
from epiknot.distributions.families import Family
from epiknot.errors import DataError, FormulaError, OptionError
from epiknot.formulas.parsing import Formula
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.validation import validate_choice

LIKELIHOODS = ("censored", "complete_cases")


@dataclass(frozen=True, kw_only=True)
class GamlssSpec(AdditiveSpec):
    """The arguments of :func:`epiknot.gamlss` other than the data and the family."""

    trials: Any = None
    lower: Any = None
    upper: Any = None
    truncate_lower: Any = None
    truncate_upper: Any = None
    likelihood: str = "censored"
    # Columns that a row must have even if no formula reads them, so that compared fits share their rows.
    required: tuple[str, ...] = ()

    @property
    def has_bounds(self) -> bool:
        return self.lower is not None or self.upper is not None

    @property
    def has_truncation(self) -> bool:
        return self.truncate_lower is not None or self.truncate_upper is not None

    def get_column_names(self, other_formulas: Sequence[str] = ()) -> list[Any]:
        return [*super().get_column_names(other_formulas), *self.required]

    def validate_for_family(self, family: Family) -> None:
        super().validate_for_family(family)
        if self.trials is not None and family.name != "binomial":
            raise OptionError(f"trials= is for the binomial family, not {family.name}. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class GamlssResponse:
    """The validated response of every row of ``frame``, before the rows to fit are selected."""

    spec: GamlssSpec
    frame: pd.DataFrame
    formulas: list[Formula]
    covariates: list[str]
    outcome: Outcome
    is_complete: BoolArray
    """Whether the row has every covariate and its number of trials."""
    is_usable: BoolArray
    """Whether the row is complete and has a positive weight. Its response may be missing."""
    omitted: dict[str, int]


def read_response(
    spec: GamlssSpec, frame: pd.DataFrame, family: Family | None, sigmas: Sequence[str] = ()
) -> GamlssResponse:
    """Read the response, weights and bounds. Complete rows also have the covariates of the formulas ``sigmas``."""
    parsed, name, covariates = read_formulas(spec.formula, (spec.sigma, spec.nu, *sigmas), frame)
    covariates = list(dict.fromkeys([*spec.required, *covariates]))
    expression = str(parsed[0].response)
    if formulas.as_column(expression) is None and (spec.has_bounds or spec.has_truncation):
        raise FormulaError(
            f"It is unclear whether the bounds are on the scale of {expression}. Make the response and its "
            "bounds columns on one scale, or use a family such as 'lognormal'."
        )
    y, levels = read_values(expression, frame, family)
    is_complete, omitted = frames.find_complete_rows(frame, covariates)
    trials = None
    if spec.trials is not None:
        trials = _read_trials(frame, spec.trials)
        omit_rows(is_complete, np.isnan(trials), "the number of trials is missing", omitted)
    is_usable = is_complete.copy()
    weights = read_weights(frame, spec.weights, spec.sampling_weights, is_usable, omitted)
    is_missing = np.isnan(y)
    bounds, truncation = _read_bounds_and_truncation(spec, frame, is_complete, is_missing)
    if bounds is not None and not is_missing.any():
        _reject_censoring_times_in_response(name, y[is_usable], bounds[0][is_usable], bounds[1][is_usable])
    validate_choice("likelihood", spec.likelihood, LIKELIHOODS)
    return GamlssResponse(
        spec=spec,
        frame=frame,
        formulas=parsed,
        covariates=covariates,
        outcome=Outcome(name, y, frame.index, levels, weights, trials, bounds, truncation),
        is_complete=is_complete,
        is_usable=is_usable,
        omitted=omitted,
    )


def _read_trials(frame: pd.DataFrame, argument: Any) -> FloatArray:
    trials = read_row_values(frame, argument, "trials")
    is_invalid = (trials < 0) | (trials > np.floor(trials))
    problem = "is not a non-negative integer. Correct it"
    frames.raise_if_any(is_invalid, pd.Series(trials, frame.index), "trials", problem)
    return trials


def _read_bounds_and_truncation(
    spec: GamlssSpec, frame: pd.DataFrame, is_complete: BoolArray, is_missing: BoolArray
) -> tuple[Intervals | None, Intervals | None]:
    bounds = truncation = None
    if spec.has_bounds:
        bounds = read_bounds(frame, spec.lower, spec.upper, is_missing & is_complete)
    if spec.has_truncation:
        names = ("truncate_lower", "truncate_upper")
        truncation = read_bounds(frame, spec.truncate_lower, spec.truncate_upper, is_complete, names)
    if bounds is not None and truncation is not None:
        for lower, upper in (
            (("truncate_lower", spec.truncate_lower, truncation[0]), ("upper", spec.upper, bounds[1])),
            (("lower", spec.lower, bounds[0]), ("truncate_upper", spec.truncate_upper, truncation[1])),
        ):
            reject_crossed_bounds(frame, is_missing & is_complete, lower, upper)
    return bounds, truncation


def _reject_censoring_times_in_response(
    name: str, y: FloatArray, lower: FloatArray, upper: FloatArray
) -> None:
    """Detect the convention of survival packages, which store censoring times in the response."""
    for argument, bound, passed in (("lower", lower, y > lower), ("upper", upper, y < upper)):
        if (ties := np.count_nonzero(y == bound)) and not (passed & np.isfinite(bound)).any():
            raise DataError(
                f"{argument}= applies to missing responses, and {name} has none, but {ties:,} of its values equal "
                f"their bound. Make the censored values missing (NaN), or leave out {argument}=."
            )


def select_rows(response: GamlssResponse) -> GamlssData:
    """Select the usable rows whose response is observed or, under the censored likelihood, has a finite bound."""
    spec = response.spec
    outcome = response.outcome
    is_missing = np.isnan(outcome.y)
    is_censored = np.zeros_like(is_missing)
    if spec.likelihood == "censored" and outcome.bounds is not None:
        is_censored = is_missing & (np.isfinite(outcome.bounds[0]) | np.isfinite(outcome.bounds[1]))
    is_selected = response.is_usable.copy()
    omitted = dict(response.omitted)
    omit_rows(is_selected, is_missing & ~is_censored, f"{outcome.name} is missing", omitted)
    censored_rows = np.flatnonzero(is_selected & is_censored)
    rows = np.concatenate([np.flatnonzero(is_selected & ~is_missing), censored_rows])
    if len(rows) == 0:
        reasons = "; ".join(f"{count:,} where {reason}" for reason, count in omitted.items())
        raise DataError(f"No row is left to fit. Rows left out: {reasons}.")
    if spec.sampling_weights is not None:
        reject_random_effects(response.formulas)
        outcome = normalise_sampling_weights(outcome, rows)
    grouping = [
        call.arguments[0]
        for formula in response.formulas
        for call in formula.specials
        if call.function != "s"
    ]
    unfitted_groups = None
    if grouping:
        names = formulas.find_columns(grouping, response.frame)
        unfitted_groups = design.take_rows(
            response.frame, names, np.flatnonzero(response.is_complete & ~is_selected)
        )
    return GamlssData(
        spec=spec,
        frame=response.frame,
        outcome=outcome,
        covariates=response.covariates,
        rows=rows,
        omitted=omitted,
        censored_count=len(censored_rows),
        unfitted_groups=unfitted_groups,
    )


@dataclass(kw_only=True)
class GamlssData(AdditiveData):
    """The rows of a GAMLSS, of which the last ``censored_count`` are censored."""

    spec: GamlssSpec
    censored_count: int
    unfitted_groups: pd.DataFrame | None = None
    """The grouping columns of complete rows that are not fitted, whose groups need effects for imputation."""

    @cached_property
    def covariate_frame(self) -> pd.DataFrame:
        """The covariates of the rows to fit."""
        return design.take_rows(self.frame, self.covariates, self.rows)

    @cached_property
    def response_sd(self) -> float:
        """The standard deviation of the response, with each censored value replaced by its finite bounds."""
        values = self.outcome.y[self.rows]
        if self.censored_count and self.outcome.bounds is not None:
            bounds = [bound[self.rows[-self.censored_count :]] for bound in self.outcome.bounds]
            values = np.concatenate(
                [values[: -self.censored_count], *(bound[np.isfinite(bound)] for bound in bounds)]
            )
        with np.errstate(over="ignore"):
            return float((values - values[0]).std())

    def _get_formulas(self, family: Family, sigma: str) -> tuple[str, ...]:
        return (self.spec.formula, sigma or self.spec.sigma, self.spec.nu)[: len(family.parameters)]

    def get_rows(self, part: str) -> IndexArray:
        return self.rows

    def get_predictors(self, family: Family, sigma: str = "") -> dict[str, Predictor]:
        """Return the predictor of each parameter. A non-empty ``sigma`` overrides ``spec.sigma``."""
        texts = dict(zip(family.parameters, self._get_formulas(family, sigma), strict=True))
        for part, text in texts.items():
            if text not in self._designs:
                self._designs[text] = Predictor.from_frame(
                    design.parse(text, response=part == "mu"),
                    self.covariate_frame,
                    self.spec.neighbours,
                    self.unfitted_groups,
                    self.weights,
                )
        return {part: self._designs[text][0] for part, text in texts.items()}

    def reuse_predictors(self, predictors: Mapping[str, Predictor]) -> None:
        """Cache the predictors of a fit to the same rows, so that ``neighbours`` is not read again."""
        for predictor in predictors.values():
            if predictor.formula.text not in self._designs:
                self._designs[predictor.formula.text] = predictor, predictor.build_basis(self.covariate_frame)

    def get_bases(self, predictors: Mapping[str, Predictor]) -> dict[str, Basis]:
        return {part: self._designs[predictor.formula.text][1] for part, predictor in predictors.items()}

    def get_model(self, family: Family, sigma: str = "") -> Model:
        """Return the kernel model of ``get_predictors(family, sigma)``."""
        texts = self._get_formulas(family, sigma)
        if texts not in self._models:
            predictors = self.get_predictors(family, sigma)
            if len(self.rows) < (unpenalised_count := count_unpenalised_coefficients(predictors.values())):
                raise DataError(
                    f"The model has {unpenalised_count:,} unpenalised coefficients, but only {len(self.rows):,} rows "
                    "can be used. Use fewer terms, or more data."
                )
            self._models[texts] = design.build_model(predictors, list(self.get_bases(predictors).values()))
        return self._models[texts]


def maximise_likelihood(
    data: GamlssData,
    family: Family,
    sigma: str = "",
    constant_sigma_estimates: PenalisedEstimates | None = None,
) -> PenalisedEstimates:
    """Run the optimiser, warm-started from the family's ``constant_sigma_estimates`` if they are given."""
    response = data.outcome.build_response(family, data.rows)
    _validate_response_varies(data, family, response)
    predictors = data.get_predictors(family, sigma)
    if not family.discrete:
        _reject_singleton_groups(predictors["mu"], data.get_bases(predictors)["mu"])
    start = None
    if (
        constant_sigma_estimates
        and predictors["sigma"].linear.has_intercept
        and not predictors["sigma"].formula.offsets
    ):
        zeros = np.zeros(predictors["sigma"].size - 1)
        start = np.insert(constant_sigma_estimates.coefficients, predictors["mu"].size + 1, zeros).tolist()
    get_fixed_smoothing = design.get_fixed_smoothing(predictors)
    return PenalisedEstimates.from_kernel(
        fit_gamlss(data.get_model(family, sigma), response, get_fixed_smoothing, start)
    )


def _validate_response_varies(data: GamlssData, family: Family, response: Response) -> None:
    name = data.outcome.name
    if data.response_sd == 0 and not family.discrete:
        raise DataError(
            f"{name} has one value in all the rows that are used, so it has no "
            f"{family.name} fit. Check the column and the filter."
        )
    if (
        response.censoring is not None
        and np.isnan(response.y).all()
        and np.isinf(np.asarray(response.censoring)).all(axis=1).any()
    ):
        raise DataError(
            f"Every value of {name} is censored on the same side, so the likelihood has no finite maximum. "
            "Some must be observed, or bounded on the other side."
        )


def _reject_singleton_groups(predictor: Predictor, basis: Basis) -> None:
    for term, block in zip(predictor.smooths[::-1], basis.blocks[::-1], strict=False):
        if isinstance(term, GroupEffect) and not term.is_spatial and block.count_rows().max() == 1:
            raise DataError(
                f"Each group of {term.label} has one row, so its variance is not identifiable from sigma. "
                "Remove the term."
            )
