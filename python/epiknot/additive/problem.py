"""The arguments and the validated rows that GAMLSS and selection models share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import pandas as pd

from epiknot import formulas
from epiknot._core.additive import Model
from epiknot.additive.response import Outcome, may_name_column
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis, Predictor
from epiknot.distributions.families import Family
from epiknot.errors import FormulaError, OptionError
from epiknot.formulas.parsing import Formula
from epiknot.frames import FloatArray, IndexArray

_FORMULA_ARGUMENTS = ("formula", "sigma", "nu", "selection", "theta")
_ROW_ARGUMENTS = (
    "weights",
    "sampling_weights",
    "trials",
    "lower",
    "upper",
    "truncate_lower",
    "truncate_upper",
)


@dataclass(frozen=True, kw_only=True)
class AdditiveSpec:
    """The arguments that every additive model has."""

    formula: str
    sigma: str = "~ 1"
    nu: str = "~ 1"
    neighbours: Any = None
    weights: Any = None
    sampling_weights: Any = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **overrides: Any) -> Self:
        """Build a specification from those of a public call's ``arguments`` that name a field."""
        values = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        return cls(**values | overrides)

    def __getstate__(self) -> dict[str, Any]:
        # The index of a Series may hold identifiers.
        return {
            name: value.to_numpy() if name in _ROW_ARGUMENTS and isinstance(value, pd.Series) else value
            for name, value in vars(self).items()
        }

    def get_column_names(self, other_formulas: Sequence[str] = ()) -> list[Any]:
        """Return the names of the columns that the formulas and the per-row arguments may read."""
        arguments = [(field.name, getattr(self, field.name)) for field in fields(self)]
        texts = [value for name, value in arguments if name in _FORMULA_ARGUMENTS]
        names = [value for name, value in arguments if name in _ROW_ARGUMENTS and may_name_column(value)]
        return [*formulas.get_column_names([*texts, *other_formulas]), *names]

    def copy(self, **overrides: Any) -> Self:
        """Return a copy that is isolated from later changes to the caller's arrays."""
        return replace(self, **{name: copy.copy(value) for name, value in vars(self).items()} | overrides)

    def validate_for_family(self, family: Family) -> None:
        """Raise ``OptionError`` if an argument does not apply to ``family``."""
        for part in ("mu", "sigma", "nu")[len(family.parameters) :]:
            if not design.is_constant(getattr(self, part)):
                raise OptionError(
                    f"The {family.name} family has no {part}. Leave out {part}=, or change the family."
                )


@dataclass(kw_only=True)
class AdditiveData(ABC):
    """The rows to fit, observed ones first, with a cache of the bases and kernel models built on them."""

    spec: AdditiveSpec
    frame: pd.DataFrame
    outcome: Outcome
    covariates: list[str]
    rows: IndexArray
    omitted: dict[str, int]
    _designs: dict[str, tuple[Predictor, Basis]] = field(default_factory=dict)
    _models: dict[tuple[str, ...], Model] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        # Index labels may be identifiers, so a pickle holds row positions only.
        return {
            name: value.reset_index(drop=True) if isinstance(value, pd.DataFrame) else value
            for name, value in vars(self).items()
        } | {"_models": {}}

    @property
    def weights(self) -> FloatArray | None:
        """The weights of the rows to fit."""
        return None if self.outcome.weights is None else self.outcome.weights[self.rows]

    @property
    def has_sampling_weights(self) -> bool:
        return self.spec.sampling_weights is not None

    @property
    def nobs(self) -> int:
        """The number of rows, each counted by its frequency."""
        weights = self.weights
        return len(self.rows) if weights is None or self.has_sampling_weights else int(weights.sum())

    @abstractmethod
    def get_rows(self, part: str) -> IndexArray:
        """Return the indices in ``frame`` of the rows that the predictor of ``part`` is fitted to."""

    @abstractmethod
    def get_bases(self, predictors: Mapping[str, Predictor]) -> dict[str, Basis]:
        """Return the cached basis of each predictor."""


def count_unpenalised_coefficients(predictors: Iterable[Predictor]) -> int:
    """Return the total dimension of the null spaces of the predictors' penalties."""
    return sum(
        predictor.size - sum(penalty.rank for penalty in predictor.penalties) for predictor in predictors
    )


def read_formulas(
    formula: str, others: Sequence[str], frame: pd.DataFrame
) -> tuple[list[Formula], str, list[str]]:
    """The parsed formulas, the response's name, and the columns on their right-hand sides."""
    parsed = [design.parse(formula, response=True), *(design.parse(text, response=False) for text in others)]
    expression, covariates = str(parsed[0].response), design.find_used_columns(parsed, frame)
    name = formulas.as_column(expression) or expression
    if formulas.as_column(expression) in covariates:
        raise FormulaError(
            f"{name} is the response, so it cannot be a covariate too. Leave it out on the right."
        )
    return parsed, name, covariates
