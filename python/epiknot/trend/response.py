"""Reads the response, weights, covariates and groups of a segmented or OKLS model."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from epiknot import formulas, frames, validation
from epiknot.distributions import families
from epiknot.errors import DataError, DataWarning, FormulaError, OptionError, SizeError, warn
from epiknot.formulas.row_independence import validate_row_independence
from epiknot.frames import FloatArray, IndexArray
from epiknot.trend.censored_counts import read_censored_counts
from epiknot.trend.series import NumericColumn, SeriesRows, SeriesValidator, TrendResponse, take_rows
from epiknot.trend.trend_terms import validate_computed_columns, validate_formula_terms

FAMILIES = ("normal", "poisson", "quasipoisson", "negative_binomial", "binomial")
MAX_ROWS = 100_000_000
MAX_COVARIATES = 500


def resolve_family_name(family: Any) -> str:
    if isinstance(family, str):
        if family.replace("_", "").replace("-", "") == "quasipoisson":
            return "quasipoisson"
        try:
            if (name := families.get_family(family).name) in FAMILIES:
                return name
        except OptionError:
            pass
    return validation.validate_choice("family", family, FAMILIES)


def find_trend_term(formula: formulas.Formula, along: Any, frame: pd.DataFrame) -> str:
    """Return the term whose slope may change: ``along``, or else the first that is not categorical."""
    main_effects = [term[0] for term in formula.terms if len(term) == 1]
    if () not in formula.terms or not main_effects:
        raise FormulaError(f"The formula {formula.text!r} needs an intercept and an x, as in 'rate ~ year'.")
    if along is None:
        return next((term for term in main_effects[:-1] if not _is_category(term, frame)), main_effects[-1])
    for expression in main_effects:
        if str(along) == formulas.as_column(expression):
            return expression
    for expression in main_effects:
        if str(along).replace(" ", "") in (
            expression.replace(" ", ""),
            str(formulas.as_column(expression)).replace(" ", ""),
        ):
            return expression
    raise FormulaError(
        f"along={along!r} is not a term of {formula.text!r}. Use one of {', '.join(map(repr, main_effects))}."
    )


def _is_category(expression: str, frame: pd.DataFrame) -> bool:
    if (name := formulas.as_column(expression)) is None:
        return expression.startswith(("C(", "factor("))
    values = frames.get_column(frame, name)
    if values.dtype.kind in "fiuM":
        # Two values, such as 0 and 1, cannot hold a knot.
        return len(set(values.array[:100].dropna().tolist())) <= 2 and values.nunique() <= 2
    # Numbers and dates may be kept as text.
    return not any(
        re.fullmatch(r"[-+]?[\d.]+|\d{4}-\d\d.*", str(value)) for value in values.dropna().head(20)
    )


def _validate_stateless_terms(expressions: list[str], frame: pd.DataFrame) -> None:
    """Raise ``FormulaError`` for a stateful transform, which would let one series of a batch change another's fit."""
    for expression in dict.fromkeys(expressions):
        try:
            validate_row_independence([expression], frame, remembered=False)
        except FormulaError:
            raise FormulaError(
                f"With by=, {expression} would take its knots, centre or scale from all series together. Write "
                "them as numbers, as in ns(age, knots=[50], boundary=[20, 80]) or I(age - 50)."
            ) from None


def _raise_if_text_labels(values: pd.Series, name: str) -> None:
    if labels := frames.get_binary_labels(values):
        raise DataError(
            f"Column {name!r} holds {labels[0]!r} and {labels[1]!r}. Code the event as 1 and the other as 0."
        )


@dataclass(frozen=True)
class OutcomeSpec:
    """The arguments that define the response and its distribution."""

    formula: formulas.Formula
    family: str
    se: Any
    weights: Any
    exposure: Any
    per: float
    groups: Any
    upper: Any

    def __post_init__(self) -> None:
        if self.se is not None and (
            self.family != "normal" or self.weights is not None or self.exposure is not None
        ):
            raise OptionError("se= is for a normal response, such as a rate, without weights= or exposure=.")
        if self.response.is_logged and self.family != "normal":
            raise FormulaError(
                f"family={self.family!r} has a link of its own. Write the response without the log."
            )

    @cached_property
    def response(self) -> TrendResponse:
        return TrendResponse.from_formula(self.formula)

    @property
    def link(self) -> Literal["identity", "log", "logit"]:
        if self.family == "normal":
            return "log" if self.response.is_logged else "identity"
        return "logit" if self.family == "binomial" else "log"

    def read_rows(
        self, validator: SeriesValidator
    ) -> tuple[SeriesRows, formulas.Design | None, tuple[int, ...]]:
        """Return the rows and, if the model has covariates, the design with the indices of their columns."""
        if len(validator.frame) > MAX_ROWS:
            raise SizeError(
                f"{len(validator.frame):,} rows exceed the limit of {MAX_ROWS:,}. Aggregate equal rows."
            )
        if self.family == "binomial":
            _raise_if_text_labels(
                formulas.evaluate_column(self.response.expression, validator.frame), self.response.name
            )
        censored = read_censored_counts(
            validator,
            self.response.expression,
            upper=self.upper,
            se=self.se,
            exposure=self.exposure,
            is_count=self.family not in ("normal", "binomial"),
            count_remedy="family='poisson' or 'negative_binomial'",
        )
        response = validator.read_numbers(self.response.expression, expression=True)
        weights = self._read_weights(validator)
        exposure = None if self.exposure is None else validator.read_numbers(self.exposure)
        if str(self.exposure) in formulas.find_columns(self.formula.offsets, validator.frame):
            raise OptionError(
                f"{self.exposure!r} is both in offset() and given as exposure=. Keep one of them."
            )
        validate_formula_terms(self.formula, validator)
        validate_row_independence(self.formula.offsets, validator.frame, remembered=False)
        offsets = [
            validator.read_numbers(expression, expression=True).values for expression in self.formula.offsets
        ]
        terms = [term for term in self.formula.terms if term not in ((), (validator.axis.expression,))]
        for name in formulas.find_columns([factor for term in terms for factor in term], validator.frame):
            if frames.get_column(validator.frame, name).dtype.kind == "f":
                validator.read_numbers(name).validate_scale()
            else:
                validator.omit_missing([name])
        validator.omit_missing([] if self.groups is None else [self.groups])
        read_response = {"normal": self._read_normal, "binomial": self._read_binomial}.get(
            self.family, self._read_counts
        )
        model_response, observed, sqrt_weight, exposures = read_response(
            validator, response, weights, exposure
        )

        order, starts = validator.sort_rows(distinct=False)
        design, covariate_columns, covariates = (
            self._build_covariates(validator, order) if terms and len(order) else (None, (), None)
        )
        groups = (
            None
            if self.groups is None
            else pd.factorize(frames.get_column(validator.frame, self.groups), sort=True)[0]
        )
        sorted_response = model_response[order]
        rows = SeriesRows(
            starts=starts,
            positions=order,
            x=validator.x[order],
            response=sorted_response,
            sqrt_weight=np.ones(len(order)) if sqrt_weight is None else sqrt_weight[order],
            observed=sorted_response if observed is model_response else observed[order],
            exposure=None if exposures is None else exposures[order],
            offset=np.sum(offsets, axis=0)[order] if offsets else None,
            covariates=covariates,
            groups=None if groups is None else groups[order],
        )
        if censored is not None:
            rows = censored.attach_to_rows(rows, self.per)
            rows = replace(
                rows, response=np.where(rows.is_censored, censored.bounds[order, 0], rows.response)
            )
        if design is not None:
            validate_computed_columns(self.formula, validator, rows)
        return rows, design, covariate_columns

    def _read_weights(self, validator: SeriesValidator) -> FloatArray | None:
        if self.weights is None:
            return None
        weights = validator.read_row_values("weights", self.weights)
        validator.omit_rows(weights.values == 0, f"{weights.name} is zero")
        values = weights.validate_positive("Correct it; a weight of 0 leaves a row out")
        if self.family not in ("normal", "quasipoisson") and self.groups is None:
            weights.fail_if_any(
                np.abs(values - np.round(values)) > 1e-6,
                f"is not an integer. family={self.family!r} has a fixed dispersion, so weights= are frequencies, and "
                "their scale sets the standard errors. For sampling weights, pass groups= (each row may be its own "
                "group), which gives cluster-robust standard errors",
            )
        return values

    def _read_normal(
        self,
        validator: SeriesValidator,
        response: NumericColumn,
        weights: FloatArray | None,
        exposure: NumericColumn | None,
    ) -> ResponseArrays:
        if is_logged := self.response.is_logged:
            y = response.validate_positive(
                "Its log cannot be taken: leave out log(), or model counts with family='poisson'"
            )
        else:
            response.validate_scale()
            y = response.values
        exposures = (
            None
            if exposure is None
            else exposure.validate_positive("An exposure must be; correct or leave out that row")
        )
        y = y if exposures is None else y / exposures * self.per
        sqrt_weight = None if weights is None else np.sqrt(weights)
        if self.se is not None:
            sqrt_weight = (y if is_logged else 1) / validator.read_numbers(self.se).validate_positive(
                "Correct it, or leave out se= or that row"
            )
        return np.log(y / self.per) if is_logged else y, y, sqrt_weight, exposures

    def _read_counts(
        self,
        validator: SeriesValidator,
        response: NumericColumn,
        weights: FloatArray | None,
        exposure: NumericColumn | None,
    ) -> ResponseArrays:
        y = response.values
        exposures = None
        response.fail_if_any(y < 0, "is not a count. Correct it, or use family='normal'")
        if self.family != "quasipoisson":
            response.fail_if_any(
                np.abs(y - np.round(y)) > 1e-6,
                "is not a count. Use family='normal' for a rate, or 'quasipoisson' for an estimated count",
            )
        elif exposure is not None and (fractions := np.flatnonzero(np.abs(y - np.round(y)) > 1e-6)).size:
            problem = (
                f"is not a whole number, but is taken as a count and divided by {exposure.name!r}. "
                "If it is already a rate, leave out the exposure"
            )
            warn(frames.describe_rows(fractions, response.raw_values, response.name, problem), DataWarning)
        if exposure is not None:
            exposures = exposure.validate_exposure(y)
        response.fail_if_all(y == 0, "like every count of its series shows no trend. Pool it with others")
        observed = y if exposures is None else y / exposures * self.per
        return y, observed, None if weights is None else np.sqrt(weights), exposures

    def _read_binomial(
        self,
        validator: SeriesValidator,
        response: NumericColumn,
        weights: FloatArray | None,
        trials: NumericColumn | None,
    ) -> ResponseArrays:
        y = response.values
        if trials is None:
            # As in R, the weights of a proportion are its trials.
            problem = "is not a proportion. For counts of events, name the trials with trials="
            response.fail_if_any((y < 0) | (y > 1), problem)
            if weights is None:
                response.fail_if_any(
                    (y > 0) & (y < 1), "is a proportion. Name the trials behind it with weights="
                )
            counts = np.ones(len(y)) if weights is None else weights
            sqrt_weight = None
            events = y * counts
        else:
            validator.omit_rows((trials.values == 0) & (y == 0), f"{trials.name} is zero")
            counts = trials.validate_positive("Correct or leave out that row")
            events = y
            sqrt_weight = None if weights is None else np.sqrt(weights)
            is_invalid = (y < 0) | (y > counts) | (np.abs(y - np.round(y)) > 1e-6)
            response.fail_if_any(
                is_invalid,
                f"is not a count from 0 to {trials.name!r}. For a proportion, use weights= instead",
            )
        for is_extreme in (events == 0, events == counts):
            response.fail_if_all(
                is_extreme, "like every row of its series shows no trend. Pool it with others"
            )
        return events, events / counts, sqrt_weight, None if trials is None and weights is None else counts

    def _build_covariates(
        self, validator: SeriesValidator, order: IndexArray
    ) -> tuple[formulas.Design, tuple[int, ...], FloatArray]:
        axis = validator.axis
        terms = self.formula.terms
        frame = take_rows(validator.frame_with_numeric_x, terms, order)
        validate_row_independence([factor for term in terms for factor in term], frame, remembered=True)
        if validator.series_count > 1:
            _validate_stateless_terms([factor for term in terms for factor in term], frame)
        try:
            design, matrix = formulas.Design.from_frame(terms, frame, max_columns=MAX_COVARIATES + 2)
        except SizeError as error:
            raise SizeError(f"{error} A column with many levels can be groups= or by= instead.") from None
        is_line_term = [term in ((), (axis.expression,)) for term in terms]
        covariate_columns = tuple(
            column
            for term, skip in zip(design.columns_of_term, is_line_term, strict=True)
            if not skip
            for column in term
        )
        if len(covariate_columns) > MAX_COVARIATES:
            raise SizeError(
                f"{len(covariate_columns):,} covariate columns exceed the limit of {MAX_COVARIATES}. Use fewer terms."
            )
        return design, covariate_columns, np.ascontiguousarray(matrix[:, covariate_columns])


# The response on the kernel's scale and on the reported scale, the square roots of the weights, and the exposures.
type ResponseArrays = tuple[FloatArray, FloatArray, FloatArray | None, FloatArray | None]
