"""The predictors of the imputation models: each design column is a program of the kernel."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from epiknot import formulas
from epiknot._core.imputation import evaluate_program
from epiknot.errors import FormulaError, SizeError
from epiknot.imputation.chained import programs
from epiknot.imputation.chained.programs import Program, apply_instruction, compile_program, load_constant
from epiknot.imputation.chained.variables import Variable, VariableTable, check_levels
from epiknot.schema import normalize_label

MAX_TERM_COUNT = 2000
_SPLINE_KNOT_QUANTILES = (0.05, 0.275, 0.5, 0.725, 0.95)
"""Harrell's five knots, for s() in a model that has no penalty."""


@dataclass(frozen=True)
class Term:
    """One design column."""

    program: Program
    is_smooth: bool = False
    """Whether the kernel adds a penalised spline of it to the mean of a ``residual`` target."""
    label: str = field(default="", compare=False)

    @cached_property
    def inputs(self) -> set[int]:
        """The indices of the columns that the term reads."""
        return programs.find_inputs(self.program)


def build_default_terms(variable: Variable) -> list[Term]:
    """Return a smooth term for a number, or an indicator for each level but the first."""
    if variable.levels is None:
        return [Term(programs.load_column(variable.index), True, variable.name)]
    return _build_indicators(variable)[1:]


def build_formula_terms(text: Any, target: Variable, is_penalised: bool, table: VariableTable) -> list[Term]:
    """Return the design columns of the formula ``text`` of ``target``. ``is_penalised`` says how to fit ``s()``."""
    argument = f"formulas[{target.name!r}]"
    has_response = isinstance(text, str) and "~" in text and not text.lstrip().startswith("~")
    formula = formulas.parse_formula(text, response=has_response, specials=("s", "te", "re", "mrf"))
    if formula.response is not None and formulas.as_column(formula.response) != target.name:
        raise FormulaError(f"{argument} has the response {formula.response}. Start the formula with '~'.")
    if formula.offsets or () not in formula.terms:
        raise FormulaError(f"{argument} is {text!r}, but an imputation model has an intercept and no offset.")
    terms: list[Term] = []
    for factors in filter(None, formula.terms):
        codings = [_build_factor(factor, factors, formula, table, argument) for factor in factors]
        check_term_count(len(terms) + math.prod(map(len, codings)))
        terms += [_multiply_terms(parts) for parts in itertools.product(*codings)]
    for call in formula.specials:
        if call.function != "s" or call.keywords or len(call.arguments) != 1:
            raise FormulaError(
                f"{argument} cannot have {call.label}. Use s(x) for a curve, ns(x, df=3):z for curves that differ "
                "by z, and groups= for a random intercept."
            )
        linear = Term(compile_program(call.arguments[0], table, argument), is_penalised, call.arguments[0])
        terms = [term for term in terms if term.program != linear.program]
        values = _get_finite_values(linear, table, argument)
        knots = np.unique(np.quantile(values, _SPLINE_KNOT_QUANTILES))
        terms += [linear] if is_penalised else _build_spline(linear, knots.tolist(), call.label)
    if any(target.index in term.inputs for term in terms):
        raise FormulaError(f"{argument} has {target.name!r} among its own predictors. Remove that term.")
    for term in terms:
        _check_defined(term, table, argument)
    return terms


def check_term_count(term_count: int) -> None:
    """Raise SizeError if the models have too many design columns."""
    if term_count > MAX_TERM_COUNT:
        raise SizeError(
            f"The imputation models have {term_count:,} design columns, past the limit of {MAX_TERM_COUNT:,}. "
            "List some columns in exclude=, or choose predictors with formulas=."
        )


def _build_indicators(variable: Variable) -> list[Term]:
    check_levels(variable)
    return [
        Term(programs.load_indicator(variable, [code]), label=f"{variable.name}[{normalize_label(level)}]")
        for code, level in enumerate(variable.levels or ())
    ]


def _build_factor(
    factor: str, factors: Sequence[str], formula: formulas.Formula, table: VariableTable, argument: str
) -> list[Term]:
    """Return the columns of one ``factor`` of the term that is the product of ``factors``."""
    source = formulas.strip_factor_call(factor)
    name = formulas.as_column(source)
    variable = None if name is None else table.get_variable(name)
    if variable is not None and variable.is_date and source == factor:
        return [Term(programs.load_column(variable.index), label=variable.name)]
    is_labelled = (
        variable is not None and variable.levels is not None and variable.series.dtype.kind not in "fiub"
    )
    if source == factor and not is_labelled:
        return _build_numeric_factor(factor, table, argument)
    if variable is not None and variable.levels is not None:
        indicators = _build_indicators(variable)
    else:
        term = Term(compile_program(source, table, argument), label=source)
        levels = np.unique(_get_finite_values(term, table, argument))
        check_term_count(len(levels))
        indicators = [
            Term(
                apply_instruction("indicator", term.program, parameters=[level]),
                label=f"{source}[{normalize_label(level)}]",
            )
            for level in levels.tolist()
        ]
    has_margin = set(factors) - {factor} in [set(term) for term in formula.terms]
    return indicators[1:] if has_margin else indicators


def _build_numeric_factor(factor: str, table: VariableTable, argument: str) -> list[Term]:
    call = formulas.as_call(factor)
    if call is not None and call.function in ("bs", "cr", "cc", "cs"):
        programs.check_complete(factor, table, argument)
        design, matrix = formulas.Design.from_frame(((), (factor,)), table.frame)
        return [
            Term(programs.load_column(table.add_column(matrix[:, index])), label=design.names[index])
            for index in design.columns_of_term[1]
        ]
    if call is None or not call.arguments or call.function not in ("ns", "poly", "center", "scale"):
        return [Term(compile_program(factor, table, argument), label=formulas.get_label(factor))]
    linear = Term(compile_program(call.arguments[0], table, argument), label=call.arguments[0])
    if call.function == "ns":
        state: dict[str, Any] = {}
        formulas.evaluate_expression(factor, formulas.prepare_columns([factor], table.frame), state)
        knots = next(learned["knots"] for source, learned in state.items() if source.startswith("ns("))
        return _build_spline(linear, knots.tolist(), factor)
    # The kernel scales each design column, so centring is all that these transforms need.
    mean = float(_get_finite_values(linear, table, argument).mean())
    centred = apply_instruction("subtract", linear.program, load_constant(mean))
    degree = dict(call.keywords).get("degree", (*call.arguments, "1")[1]) if call.function == "poly" else "1"
    if not degree.isdecimal() or not 1 <= int(degree) <= 10:
        raise FormulaError(f"{factor} in {argument} must have one variable and a degree from 1 to 10.")
    return [
        Term(apply_instruction("power", centred, load_constant(power)), label=f"{factor}[{power}]")
        for power in range(1, int(degree) + 1)
    ]


def _build_spline(linear: Term, knots: Sequence[float], label: str) -> list[Term]:
    """Return the columns of the natural cubic spline of ``linear`` with ``knots``, boundary knots included."""
    return [linear] + [
        Term(
            apply_instruction("natural_spline", linear.program, parameters=[knot, *knots[-2:]]),
            label=f"{label}[{number}]",
        )
        for number, knot in enumerate(knots[:-2], 2)
    ]


def _multiply_terms(parts: Sequence[Term]) -> Term:
    product = parts[0]
    for part in parts[1:]:
        program = apply_instruction("multiply", product.program, part.program)
        product = replace(product, program=program, label=f"{product.label}:{part.label}")
    return product


def _get_finite_values(term: Term, table: VariableTable, argument: str) -> Any:
    values = evaluate_program(table.columns, term.program)
    if not np.isfinite(values).any():
        raise FormulaError(f"{term.label} in {argument} has no observed value. Remove that term.")
    return values[np.isfinite(values)]


def _check_defined(term: Term, table: VariableTable, argument: str) -> None:
    """Raise FormulaError if ``term`` is not finite in a row where its columns are observed, as log(0) is."""
    is_undefined = ~np.isfinite(evaluate_program(table.columns, term.program))
    for index in term.inputs:
        is_undefined &= ~np.isnan(table.columns[index])
    if is_undefined.any():
        row = table.frame.index[[int(is_undefined.argmax())]].tolist()[0]
        raise FormulaError(f"{term.label} in {argument} is not finite in row {row!r}. Change the term.")
