"""The kernel's model of a chained imputation: a target for each incomplete column, and its predictors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from epiknot import frames
from epiknot._core.imputation import evaluate_program
from epiknot.errors import DataError, DataWarning, FormulaError, OptionError, warn
from epiknot.formulas import get_column_names
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.chained import bounds, conditions, survival, terms, variables
from epiknot.imputation.chained.methods import select_censored_family, select_method
from epiknot.imputation.chained.programs import Program, compile_program, find_inputs
from epiknot.imputation.chained.request import CATEGORICAL_METHODS, ChainRequest
from epiknot.imputation.chained.terms import Term
from epiknot.imputation.chained.variables import Variable, VariableTable


@dataclass(frozen=True, kw_only=True)
class Target:
    """A column to impute; ``epiknot._core.imputation.Target`` describes the fields."""

    name: str
    column: int
    method: str
    level_count: int
    predictors: Sequence[int] = ()
    lower: Program | None
    upper: Program | None
    condition: Program | None
    otherwise: float
    delta: float = 0.0
    is_cluster_level: bool


@dataclass(frozen=True)
class DerivedColumn:
    """A column whose missing rows are computed from other columns."""

    name: str
    column: int
    program: Program


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainModel:
    """The argument of ``epiknot._core.imputation.run_chains``."""

    columns: Sequence[FloatArray]
    terms: Sequence[Program]
    smooth_terms: Sequence[int]
    targets: Sequence[Target]
    derived: Sequence[DerivedColumn]
    """In dependency order."""
    groups: IndexArray | None


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainPlan:
    """The model of all rows, and what is needed to split it by stratum and to report on it."""

    model: ChainModel
    variables: Mapping[str, Variable]
    term_labels: Sequence[str]
    strata: Mapping[str, IndexArray]
    """The row positions of each group of ``by=``, keyed by a description for messages."""
    notes: Sequence[str]

    @property
    def missing_count(self) -> int:
        """The number of cells that each data set fills."""
        names = [item.name for item in self.model.targets] + [item.name for item in self.model.derived]
        return sum(len(self.variables[name].missing_rows) for name in names)


def build_plan(request: ChainRequest) -> ChainPlan:
    """Choose the targets, their methods and their predictors."""
    table = _create_table(request)
    strata = _split_rows(request)
    groups = None if request.groups is None else _read_keys(request, [request.groups], "groups")[0]
    derived = _compile_derived(request, table)
    limit_names = bounds.find_limit_columns(request, table)
    unused = {*request.exclude, *request.by, request.groups, *limit_names}
    included = [table.get_variable(label) for label in request.frame.columns if str(label) not in unused]
    incomplete = [item for item in included if not item.is_complete and item.name not in request.derived]
    _check_incomplete(request, incomplete)
    outcome_terms, replaced = [], set[str]()
    for text in request.survival:
        new_terms, names = survival.build_survival_terms(text, table, list(strata.values()))
        outcome_terms += new_terms
        replaced |= names
    candidates = [item for item in included if item.name not in replaced]
    needs_defaults = any(item.name not in request.formulas for item in incomplete)
    default_terms, notes = _build_default_terms(candidates if needs_defaults else [])
    if limit_names:
        notes.append(f"Used only as bounds, and not imputed: {', '.join(sorted(limit_names))}.")
    notes += _describe_observed_derived(request, table)
    targets = [_build_target(item, request, table, groups) for item in incomplete]
    dependencies = _Dependencies(targets, derived)
    term_indices: dict[Term, int] = {}
    for position, (variable, target) in enumerate(zip(incomplete, targets, strict=True)):
        predictor_terms = [] if variable.is_constant else default_terms
        if variable.name in request.formulas:
            is_penalised = target.method == "residual"
            predictor_terms = terms.build_formula_terms(
                request.formulas[variable.name], variable, is_penalised, table
            )
        dependents = dependencies.find_dependents(target.column)
        predictor_terms = [
            term for term in (*predictor_terms, *outcome_terms) if not term.inputs & dependents
        ]
        indices = dict.fromkeys(term_indices.setdefault(term, len(term_indices)) for term in predictor_terms)
        method = target.method or _select_family(variable, target, predictor_terms, table)
        targets[position] = replace(target, predictors=list(indices), method=method)
    terms.check_term_count(len(term_indices))
    _check_inputs(table, targets, derived, term_indices)
    for variable, target in zip(incomplete, targets, strict=True):
        if target.condition is not None:
            conditions.deduce_levels(target.condition, target.otherwise, variable, table)
    model = ChainModel(
        columns=table.columns,
        terms=[term.program for term in term_indices],
        smooth_terms=[index for term, index in term_indices.items() if term.is_smooth],
        targets=sorted(targets, key=lambda target: len(table.variables[target.name].missing_rows)),
        derived=derived,
        groups=groups,
    )
    labels = [term.label for term in term_indices]
    return ChainPlan(model=model, variables=table.variables, term_labels=labels, strata=strata, notes=notes)


def _create_table(request: ChainRequest) -> VariableTable:
    categorical = {name for name, method in request.methods.items() if method in CATEGORICAL_METHODS}
    continuous = {*request.methods, *request.lower, *request.upper, *request.derived} - categorical
    return VariableTable(request.frame, frozenset(categorical), frozenset(continuous))


def _read_keys(request: ChainRequest, names: list[str], argument: str) -> tuple[IndexArray, Any]:
    labels = [frames.get_label(request.frame, name) for name in names]
    for label in labels:
        series = frames.get_column(request.frame, label)
        problem = f"{argument}= cannot use. Give every row a value, or leave out those rows"
        frames.raise_if_any(series.isna().to_numpy(), series, label, problem)
    return frames.factorize_groups(request.frame, labels)


def _split_rows(request: ChainRequest) -> dict[str, IndexArray]:
    if not request.by:
        return {"": np.arange(len(request.frame))}
    codes, keys = _read_keys(request, request.by, "by")
    row_groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return {
        " and ".join(f"{name} is {value!r}" for name, value in key.items()): rows
        for key, rows in zip(keys.to_dict("records"), row_groups, strict=True)
    }


def _compile_derived(request: ChainRequest, table: VariableTable) -> list[DerivedColumn]:
    """Return the incomplete derived columns in dependency order, and fill in their rows that need no imputation."""
    columns = {}
    for name, text in request.derived.items():
        variable = table.get_variable(name)
        if variable.levels is not None or variable.is_date:
            raise DataError(
                f"derived= computes numbers, but the column {name!r} has type {variable.series.dtype}. Convert it "
                "to numbers, or list it in exclude= and compute it in the analysis."
            )
        program = compile_program(text, table, f"derived[{name!r}]")
        if not variable.is_complete:
            columns[variable.index] = DerivedColumn(name, variable.index, program)
    graph = {index: find_inputs(column.program) & columns.keys() for index, column in columns.items()}
    try:
        ordered = [columns[index] for index in TopologicalSorter(graph).static_order()]
    except CycleError as error:
        cycle = " -> ".join(repr(columns[index].name) for index in error.args[1])
        raise FormulaError(f"derived= has a cycle: {cycle}. Impute one of these columns instead.") from None
    for column in ordered:
        observed = table.columns[column.column]
        computed = evaluate_program(table.columns, column.program)
        table.columns[column.column] = np.where(
            np.isnan(observed) & np.isfinite(computed), computed, observed
        )
    return ordered


def _describe_observed_derived(request: ChainRequest, table: VariableTable) -> list[str]:
    """Return a note for each derived column that is observed in rows where one of its inputs is imputed."""
    notes = []
    for name, text in request.derived.items():
        inputs = [table.columns[table.get_variable(source).index] for source in get_column_names(text)]
        is_observed = ~np.isnan(table.get_variable(name).values)
        if count := np.count_nonzero(is_observed & np.any([np.isnan(values) for values in inputs], axis=0)):
            notes.append(f"In {count:,} rows {name} keeps its observed value, which may differ from {text}.")
    return notes


def _check_incomplete(request: ChainRequest, incomplete: Sequence[Variable]) -> None:
    if not incomplete:
        raise DataError(
            "The data have no missing values to impute outside exclude= and derived=. "
            "If a code such as -99 stands for them, make it NaN."
        )
    if complete_names := sorted(request.deltas.keys() - {variable.name for variable in incomplete}):
        raise OptionError(f"deltas= names {complete_names[0]!r}, which has no missing values to shift.")
    for variable in incomplete:
        variables.check_imputable(
            variable, has_both_bounds=variable.name in request.lower and variable.name in request.upper
        )
        if variable.is_constant:
            value = frames.to_python_scalar(variable.series.dropna().iloc[0])
            warn(
                f"Every observed value of {variable.name!r} is {value!r}, so the model can impute no other. If a "
                "missing value stands for another answer, fill it in.",
                DataWarning,
            )


def _build_default_terms(candidates: Iterable[Variable]) -> tuple[list[Term], list[str]]:
    """Return the terms of every candidate that can predict, and a note that names the others."""
    default_terms, skipped = [], []
    for variable in candidates:
        if variable.is_constant:
            skipped.append(f"{variable.name} (constant)")
        elif variable.is_complete and variables.is_identifier(variable):
            skipped.append(f"{variable.name} (an identifier)")
        else:
            default_terms += terms.build_default_terms(variable)
    terms.check_term_count(len(default_terms))
    return default_terms, [f"Not used as predictors: {', '.join(skipped)}."] if skipped else []


def _build_target(
    variable: Variable, request: ChainRequest, table: VariableTable, groups: IndexArray | None
) -> Target:
    """Return the target without its predictors. Its method is empty if a censored family is to be selected."""
    name = variable.name
    lower, upper = bounds.read_bounds(request, variable, table)
    condition, otherwise = None, np.nan
    if name in request.where:
        condition, otherwise = conditions.read_condition(request.where[name], variable, table)
    is_censored = bounds.is_censored(request, variable)
    # A method for all columns would ignore the censoring unless it is a family.
    default = (
        None if is_censored and request.default_method in ("pmm", "residual") else request.default_method
    )
    method = select_method(variable, request.methods.get(name), default)
    return Target(
        name=name,
        column=variable.index,
        method=method or ("" if is_censored else "residual"),
        level_count=len(variable.levels or ()),
        lower=lower,
        upper=upper,
        condition=condition,
        otherwise=otherwise,
        is_cluster_level=groups is not None and _is_cluster_level(variable, groups),
    )


def _is_cluster_level(variable: Variable, groups: IndexArray) -> bool:
    """Return whether the observed values agree within every group, and some group has several."""
    is_observed = ~np.isnan(variable.values)
    values, codes = variable.values[is_observed], groups[is_observed]
    group_values = np.empty(groups.max() + 1)
    group_values[codes] = values
    return bool(np.bincount(codes).max() > 1 and np.array_equal(group_values[codes], values))


def _select_family(
    variable: Variable, target: Target, predictor_terms: Sequence[Term], table: VariableTable
) -> str:
    design = (evaluate_program(table.columns, term.program) for term in predictor_terms)
    lower, upper = bounds.evaluate_bounds(table.columns, target.lower, target.upper)
    rows: Any = (
        slice(None) if target.condition is None else evaluate_program(table.columns, target.condition) > 0
    )
    predictors = [values[rows] for values in design if np.isfinite(values).all()]
    return select_censored_family(variable.name, variable.values[rows], lower[rows], upper[rows], predictors)


def list_outputs(targets: Sequence[Target], derived: Sequence[DerivedColumn]) -> list[Target | DerivedColumn]:
    """Return the columns that a chain fills, in the order of the kernel's results."""
    return [*targets, *derived]


def _check_inputs(
    table: VariableTable, targets: Sequence[Target], derived: Sequence[DerivedColumn], used: Iterable[Term]
) -> None:
    """Raise DataError if a term, a condition or a derived column reads an incomplete column that is not imputed."""
    programs = [item.condition for item in targets]
    programs += [item.program for item in derived] + [term.program for term in used]
    outputs = {item.column for item in list_outputs(targets, derived)}
    inputs = set[int]().union(*map(find_inputs, programs)) - outputs
    for variable in table.variables.values():
        if variable.index in inputs and not variable.is_complete:
            raise DataError(
                f"Column {variable.name!r} is in a formula or a condition, but its {len(variable.missing_rows):,} "
                "missing values are not imputed. Remove it from exclude=, or from that expression."
            )


class _Dependencies:
    """Which columns are computed from, or conditional on, which others."""

    def __init__(self, targets: Sequence[Target], derived: Sequence[DerivedColumn]) -> None:
        self.inputs = {column.column: find_inputs(column.program) for column in derived}
        self.inputs |= {item.column: find_inputs(item.condition) for item in targets if item.condition}
        try:
            self.order = list(TopologicalSorter(self.inputs).static_order())
        except CycleError as error:
            names = [item.name for item in list_outputs(targets, derived) if item.column in error.args[1]]
            raise FormulaError(
                f"The conditions in where= of {names!r} depend on each other. Remove one."
            ) from None

    def find_dependents(self, column: int) -> set[int]:
        """Return ``column`` and those that depend on it. As its predictors they would feed its draws back."""
        dependents = {column}
        for index in self.order:
            if self.inputs.get(index, set()) & dependents:
                dependents.add(index)
        return dependents
