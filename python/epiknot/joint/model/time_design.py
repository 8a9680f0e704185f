"""Formula terms as functions of time, with their slopes.

A column is a part that depends on the covariates alone, computed once for each state, times the
factors that hold the time variable, computed at each node.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas
from epiknot.errors import DataError, FormulaError
from epiknot.formulas.row_independence import validate_row_independence
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.expressions import get_branch_expressions, get_function_names
from epiknot.joint.data.specification import Terms
from epiknot.joint.model.breakpoints import locate_breakpoints

MAX_PARAMETERS = 500

# Through these a complex step gives the derivative exactly (Squire and Trapp 1998).
_ANALYTIC = {"I", "ns", "log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "square", "power"}
_ANALYTIC |= {"sin", "cos", "tanh", "maximum", "minimum", "where"}
_COMPLEX_STEP = 1e-200
_MAX_MAGNITUDE = 1e50
_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class _Factor:
    """An expression that holds the time variable, with the state of its transforms, such as knots."""

    expression: str
    time: str
    covariates: tuple[str, ...]
    state: dict[str, Any]
    step: float

    def evaluate(self, covariates: Mapping[str, Any], time: Any) -> dict[Any, Any]:
        if formulas.as_column(self.expression) is not None:
            return {None: time}
        is_stateful = bool(self.state)
        try:
            result = formulas.evaluate_expression(
                self.expression, {**covariates, self.time: time}, self.state
            )
        except FormulaError as error:
            if not is_stateful:
                raise
            raise FormulaError(
                f"{self.expression} cannot be evaluated from {time.real.min():g} to {time.real.max():g}, where the "
                "model needs it. Use ns(), which extrapolates linearly, or give it wider bounds."
            ) from error
        result = getattr(result, "__wrapped__", result)
        if isinstance(result, Mapping):
            return {
                key: np.asarray(column) for key, column in result.items() if not str(key).startswith("__")
            }
        values = np.asarray(result)
        if values.dtype.kind not in "fiubc" or len(values) != len(time):
            raise FormulaError(
                f"{self.expression} holds the time variable, so it must give a number for each row."
            )
        return {None: values} if values.ndim == 1 else dict(enumerate(values.T, 1))

    def compute_values(self, covariates: Mapping[str, Any], time: FloatArray) -> list[FloatArray]:
        return self._validate_finite(
            [np.asarray(column, dtype=float) for column in self.evaluate(covariates, time).values()], time
        )

    def compute_slopes(self, covariates: Mapping[str, Any], time: FloatArray) -> list[FloatArray]:
        if _ANALYTIC.issuperset(get_function_names(self.expression)):
            stepped = self.evaluate(covariates, time + 1j * _COMPLEX_STEP).values()
            return self._validate_finite(
                [np.imag(column) / _COMPLEX_STEP for column in stepped], time, "slope"
            )
        # The middle of three differences ignores a jump on either side.
        around = (self.compute_values(covariates, time + shift * self.step) for shift in (-3, -1, 1, 3))
        return [
            np.median(np.diff(column, axis=0), axis=0) / (2 * self.step)
            for column in zip(*around, strict=True)
        ]

    def find_changes(
        self, covariates: Mapping[str, Any], state_count: int, start: float, stop: float
    ) -> tuple[IndexArray, FloatArray]:
        """Return the states and times at which this piecewise constant expression changes."""

        def evaluate(state: IndexArray, time: FloatArray) -> list[FloatArray]:
            columns = self.evaluate({name: values[state] for name, values in covariates.items()}, time)
            return [np.asarray(values, dtype=float) for values in columns.values()]

        return locate_breakpoints(evaluate, state_count, start, stop)

    def _validate_finite(
        self, columns: list[FloatArray], time: FloatArray, what: str = "value"
    ) -> list[FloatArray]:
        for values in columns:
            if not np.abs(values).max(initial=0) < _MAX_MAGNITUDE:
                raise DataError(
                    f"{self.expression} has no finite {what} at {self.time} = "
                    f"{time[np.argmin(np.abs(values) < _MAX_MAGNITUDE)]:g}, where the model needs one. Use a term "
                    f"that is smooth there, such as log({self.time} + 1)."
                )
        return columns


@dataclass(frozen=True)
class ColumnSpec:
    """A design column: a static column times one component of each of its time-dependent factors.

    ``components`` pairs each such factor with an index. ``association`` is the marker feature that it multiplies.
    """

    name: str
    term_index: int
    association: str | None
    static_index: int
    components: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class TimeDesign:
    """The columns of a set of terms, as functions of the covariates and time."""

    columns: tuple[ColumnSpec, ...]
    factors: Mapping[str, _Factor]
    _static: formulas.Design
    _placeholders: tuple[str, ...]
    _branches: tuple[_Factor, ...]

    @classmethod
    def from_data(
        cls,
        terms: Terms,
        covariates: pd.DataFrame,
        time: str,
        times: FloatArray,
        association_labels: Mapping[str, str] | None = None,
    ) -> TimeDesign:
        """Fix factor levels and knots from these rows. A factor in ``association_labels`` evaluates to 1."""
        association_labels = association_labels or {}
        expressions = list(
            dict.fromkeys(factor for term in terms for factor in term if factor not in association_labels)
        )
        validate_row_independence(expressions, set_columns(covariates, {time: times}), remembered=True)
        header = pd.DataFrame(np.empty((0, covariates.shape[1] + 1)), columns=[*covariates, time])
        labels = {name: [label] for name, label in association_labels.items()}
        factors, branches = {}, {}
        for expression in expressions:
            if time in formulas.find_columns([expression], header):
                _raise_if_categorical(expression, time)
                factors[expression], labels[expression] = _build_factor(
                    expression, covariates, header, time, times
                )
                for branch in get_branch_expressions(expression, time):
                    branches[branch], _ = _build_factor(branch, covariates, header, time, times)
        # Formulaic encodes the static factors. The others enter its design as columns of ones.
        placeholders = _make_placeholders(labels, covariates.columns)
        static, _ = formulas.Design.from_frame(
            tuple(tuple(placeholders.get(factor, factor) for factor in term) for term in terms),
            set_columns(covariates, dict.fromkeys(placeholders.values(), 1.0)),
            max_columns=MAX_PARAMETERS,
        )
        columns = _expand_columns(terms, static, labels, placeholders, association_labels)
        return cls(tuple(columns), factors, static, tuple(placeholders.values()), tuple(branches.values()))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The column names."""
        return tuple(column.name for column in self.columns)

    def bind(self, covariates: pd.DataFrame) -> Trajectories:
        """The design, ready to be evaluated at any time in these states."""
        static = self._static.matrix(set_columns(covariates, dict.fromkeys(self._placeholders, 1.0)))
        inputs = {name: _get_covariate_arrays(factor, covariates) for name, factor in self.factors.items()}
        return Trajectories(self, np.ascontiguousarray(static.T), inputs)

    def get_knots(self) -> list[float]:
        """The knots of the splines in time."""
        states = (state for factor in self.factors.values() for state in factor.state.values())
        return [float(knot) for state in states for knot in state.get("knots", ())]

    def find_shared_breakpoints(self, start: float, stop: float) -> list[float]:
        """Return the times at which a term such as ``I(age / 10 > 6)`` has a jump or kink for everyone."""
        shared = (branch for branch in self._branches if not branch.covariates)
        return [time for branch in shared for time in _find_shared_changes(branch, start, stop)]

    def find_state_breakpoints(
        self, covariates: pd.DataFrame, start: float, stop: float
    ) -> list[tuple[IndexArray, FloatArray]]:
        """Return the rows of ``covariates`` and times at which a term such as ``I(age0 + year > 60)`` does so."""
        return [
            branch.find_changes(_get_covariate_arrays(branch, covariates), len(covariates), start, stop)
            for branch in self._branches
            if branch.covariates
        ]

    def is_trend(self, term: tuple[str, ...]) -> bool:
        """Whether the term is the intercept, or a function of time alone."""
        return all(factor in self.factors and not self.factors[factor].covariates for factor in term)


def _raise_if_categorical(expression: str, time: str) -> None:
    if (call := formulas.as_call(expression)) and call.function in ("C", "factor"):
        raise FormulaError(
            f"{expression} has no value between visits. Use ns({time}, df=3), or steps such as I({time} > 2)."
        )


def _build_factor(
    expression: str, covariates: pd.DataFrame, header: pd.DataFrame, time: str, times: FloatArray
) -> tuple[_Factor, list[str]]:
    """Return the factor and the names of its components. ``header`` has the covariates' and time's labels."""
    names = tuple(name for name in formulas.find_columns([expression], header) if name != time)
    factor = _Factor(expression, time, names, {}, _DIFFERENCE_STEP * (float(np.ptp(times)) or 1.0))
    # The first evaluation stores the state of any stateful transform, such as the knots of ns().
    keys = factor.evaluate(_get_covariate_arrays(factor, covariates), times)
    label = formulas.as_column(expression) or expression
    return factor, [label if key is None else f"{label}[{key}]" for key in keys]


def _make_placeholders(expressions: Iterable[str], column_names: Collection[str]) -> dict[str, str]:
    """Return a column name for each expression that is no substring of any of ``column_names``."""
    prefix = "_placeholder_"
    while any(prefix in name for name in column_names):
        prefix += "_"
    return {expression: f"{prefix}{index}_" for index, expression in enumerate(expressions)}


def _expand_columns(
    terms: Terms,
    static: formulas.Design,
    labels: Mapping[str, list[str]],
    placeholders: Mapping[str, str],
    associations: Collection[str],
) -> Iterator[ColumnSpec]:
    """Yield a column for each static column and each combination of the components listed in ``labels``."""
    for term_index, (term, static_indices) in enumerate(zip(terms, static.columns_of_term, strict=True)):
        association = next((factor for factor in term if factor in associations), None)
        choices = [
            [(factor, index) for index in range(len(labels[factor]))] for factor in term if factor in labels
        ]
        for static_index, components in itertools.product(static_indices, itertools.product(*choices)):
            name = static.names[static_index]
            for factor, index in components:
                name = name.replace(placeholders[factor], labels[factor][index])
            time_components = tuple((factor, index) for factor, index in components if factor != association)
            yield ColumnSpec(name, term_index, association, static_index, time_components)


@lru_cache(maxsize=64)
def _find_shared_changes(branch: _Factor, start: float, stop: float) -> tuple[float, ...]:
    return tuple(branch.find_changes({}, 1, start, stop)[1].tolist())


def set_columns(frame: pd.DataFrame, columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Return ``frame`` with these columns. Unlike ``DataFrame.assign``, it accepts a column called "self"."""
    frame = frame.copy(deep=False)
    for name, values in columns.items():
        frame[name] = values
    return frame


def _get_covariate_arrays(factor: _Factor, covariates: pd.DataFrame) -> dict[str, Any]:
    if not factor.covariates:
        return {}
    unshifted = formulas.prepare_columns([formulas.quote(name) for name in factor.covariates], covariates)
    return {str(name): values.to_numpy() for name, values in unshifted.items()}


@dataclass(frozen=True)
class Trajectories:
    """A design with the covariates of a set of states."""

    design: TimeDesign
    _static: FloatArray
    _inputs: Mapping[str, Mapping[str, Any]]

    def iter_columns(
        self, state: IndexArray, time: FloatArray, *, slope: bool = False
    ) -> Iterator[tuple[int, FloatArray]]:
        """Yield each column's index and values, or with ``slope`` the time derivatives of the non-constant ones."""
        cache: dict[tuple[str, bool], list[FloatArray]] = {}

        def evaluate_factor(name: str, differentiate: bool) -> list[FloatArray]:
            if (name, differentiate) not in cache:
                factor = self.design.factors[name]
                inputs = {column: values[state] for column, values in self._inputs[name].items()}
                evaluate = factor.compute_slopes if differentiate else factor.compute_values
                cache[name, differentiate] = evaluate(inputs, time)
            return cache[name, differentiate]

        for column_index, column in enumerate(self.design.columns):
            # The product rule has a summand for each differentiated factor.
            products = []
            for differentiated in range(len(column.components)) if slope else [-1]:
                product = self._static[column.static_index][state]
                for position, (name, index) in enumerate(column.components):
                    product *= evaluate_factor(name, position == differentiated)[index]
                products.append(product)
            if products:
                yield column_index, sum(products[1:], products[0])

    def build_matrix(self, state: IndexArray, time: FloatArray) -> FloatArray:
        """The columns side by side."""
        matrix = np.empty((len(time), len(self.design.names)))
        for number, values in self.iter_columns(state, time):
            matrix[:, number] = values
        return matrix
