"""Compilation of formula expressions into the kernel's postfix programs."""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from epiknot import formulas
from epiknot.errors import DataError, FormulaError
from epiknot.formulas.expressions import compile_expression, parse_expression, unparse_expression
from epiknot.formulas.names import decode_name
from epiknot.imputation.chained.variables import Variable, VariableTable
from epiknot.schema import match_levels

type Program = tuple[tuple[str, tuple[float, ...]], ...]

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.And: "and",
    ast.Or: "or",
    ast.USub: "negate",
    ast.Invert: "not",
    ast.Not: "not",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_OPERAND_COUNTS = {
    "abs": 1,
    "log": 1,
    "log1p": 1,
    "exp": 1,
    "sqrt": 1,
    "floor": 1,
    "minimum": 2,
    "maximum": 2,
    "power": 2,
}
_LOGARITHM_BASES = {"log2": 2.0, "log10": 10.0}


def apply_instruction(name: str, *operands: Program, parameters: Sequence[float] = ()) -> Program:
    """Return the program that applies the instruction ``name`` to the results of ``operands``."""
    return (*(step for operand in operands for step in operand), (name, tuple(map(float, parameters))))


def load_constant(value: float) -> Program:
    return apply_instruction("constant", parameters=[value])


def load_column(index: int) -> Program:
    return apply_instruction("column", parameters=[index])


def load_indicator(variable: Variable, codes: Sequence[int]) -> Program:
    """Return the program that is 1 where ``variable`` has one of the level ``codes``."""
    return apply_instruction("indicator", load_column(variable.index), parameters=codes)


def find_inputs(program: Program | None) -> set[int]:
    """Return the indices of the columns that ``program`` reads."""
    return {int(parameters[0]) for name, parameters in program or () if name == "column"}


def compile_program(text: Any, table: VariableTable, argument: str) -> Program:
    """Compile the expression ``text``, which is the value of ``argument``."""
    if not isinstance(text, str):
        raise FormulaError(f"{argument} must be an expression in a string, but it is {text!r:.60}.")
    # As a formula's term, so that ^ is a power.
    terms = formulas.parse_formula(f"~ 0 + I({text})", response=False).terms
    if len(terms) != 1 or len(terms[0]) != 1:
        raise FormulaError(f"{argument} must be one expression, but it is {text!r}.")
    compile_expression(terms[0][0])  # raises FormulaError for an unknown function or an ambiguous comparison
    return _Compiler(table, argument).compile(parse_expression(terms[0][0]))


class _Compiler:
    """Translates a syntax tree. What the kernel lacks is evaluated once in Python, if its columns are complete."""

    def __init__(self, table: VariableTable, argument: str) -> None:
        self.table = table
        self.argument = argument

    def compile(self, node: ast.expr) -> Program:
        if (variable := self._find_variable(node)) is not None:
            return self._load_numbers(variable)
        match node:
            case ast.Constant(int() | float() as value):
                return load_constant(float(value))
            case ast.Constant(value):
                raise FormulaError(
                    f"{self.argument} uses {value!r} as a number. Text can only be compared with a column of labels."
                )
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.compile(operand)
            case ast.UnaryOp(operator, operand):
                return apply_instruction(_OPERATORS[type(operator)], self.compile(operand))
            case ast.BinOp(left, ast.FloorDiv(), right):
                return apply_instruction("floor", self.compile(ast.BinOp(left, ast.Div(), right)))
            case ast.BinOp(left, ast.Mod(), right):
                multiple = ast.BinOp(ast.BinOp(left, ast.FloorDiv(), right), ast.Mult(), right)
                return self.compile(ast.BinOp(left, ast.Sub(), multiple))
            case ast.BinOp(left, binary, right) if type(binary) in _OPERATORS:
                return apply_instruction(_OPERATORS[type(binary)], self.compile(left), self.compile(right))
            case ast.BoolOp(logical, operands):
                return _fold(_OPERATORS[type(logical)], [self.compile(operand) for operand in operands])
            case ast.Compare(left, operators, others):
                triples = zip([left, *others], operators, others, strict=False)
                return _fold("and", [self._compile_comparison(*triple) for triple in triples])
            case ast.Call(function, arguments, []) if program := self._compile_call(function, arguments):
                return program
        return self._evaluate_once(node)

    def _find_variable(self, node: ast.expr) -> Variable | None:
        name = decode_name(node.id) if isinstance(node, ast.Name) else None
        return None if name is None else self.table.get_variable(name)

    def _load_numbers(self, variable: Variable) -> Program:
        if variable.levels is None and not variable.is_date:
            return load_column(variable.index)
        if not variable.has_numeric_levels:
            remedy = "Convert it to numbers" if variable.is_date else "Compare it with one of its levels"
            raise FormulaError(
                f"{self.argument} uses the column {variable.name!r} as a number, but it has type "
                f"{variable.series.dtype}. {remedy}."
            )
        parts = [
            apply_instruction("multiply", load_indicator(variable, [code]), load_constant(level))
            for code, level in enumerate(variable.levels or ())
        ]
        return _fold("add", parts)

    def _compile_comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Program:
        if isinstance(operator, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple | ast.Set):
            matches = _fold("or", [self._compile_comparison(left, ast.Eq(), item) for item in right.elts])
            matches = matches or load_constant(0)
            return matches if isinstance(operator, ast.In) else apply_instruction("not", matches)
        operands = [self._find_variable(left), self._find_variable(right)]
        if type(operator) not in _OPERATORS:
            return self._evaluate_once(ast.Compare(left, [operator], [right]))
        name = _OPERATORS[type(operator)]
        for variable, other, step in ((operands[0], right, 1), (operands[1], left, -1)):
            if variable is not None and variable.levels is not None and isinstance(other, ast.Constant):
                if variable.has_numeric_levels and not isinstance(other.value, str):
                    break
                code = self._find_code(variable, other.value, is_ordering=name not in ("equal", "not_equal"))
                return apply_instruction(name, *[load_column(variable.index), load_constant(code)][::step])
        return apply_instruction(name, self.compile(left), self.compile(right))

    def _find_code(self, variable: Variable, constant: Any, *, is_ordering: bool) -> int:
        levels = variable.levels or ()
        (level,) = match_levels([constant], levels, variable.name)
        if level not in levels:
            raise DataError(
                f"{self.argument} compares {variable.name!r} with {constant!r}, which no row has. "
                f"Use one of {', '.join(map(repr, levels[:12]))}."
            )
        if is_ordering and not variable.is_ordered:
            raise FormulaError(
                f"{self.argument} orders the levels of {variable.name!r}, which have no order. Use == or isin(), "
                "or make it an ordered categorical column."
            )
        return levels.index(level)

    def _compile_call(self, function: ast.expr, arguments: list[ast.expr]) -> Program | None:
        if isinstance(function, ast.Attribute) and self._find_variable(function.value) is not None:
            name, arguments = function.attr, [function.value, *arguments]
        else:
            name = ast.unparse(function).removeprefix("np.")
        match name, arguments:
            case "I", [operand]:
                return self.compile(operand)
            case "isin", [operand, constants]:
                return self._compile_comparison(operand, ast.In(), constants)
            case "where", [_, _, _]:
                return apply_instruction("select", *map(self.compile, arguments))
            case "clip", [operand, low, high]:
                floored = apply_instruction("maximum", self.compile(operand), self.compile(low))
                return apply_instruction("minimum", floored, self.compile(high))
            case "log2" | "log10", [operand]:
                logarithm = apply_instruction("log", self.compile(operand))
                return apply_instruction("divide", logarithm, load_constant(np.log(_LOGARITHM_BASES[name])))
        if _OPERAND_COUNTS.get(name) == len(arguments):
            return apply_instruction(name, *map(self.compile, arguments))
        return None

    def _evaluate_once(self, node: ast.expr) -> Program:
        source = unparse_expression(node)
        check_complete(source, self.table, self.argument)
        values = formulas.evaluate_column(source, self.table.frame)
        if values.dtype.kind not in "fiub":
            raise FormulaError(f"{source} in {self.argument} must give numbers, but it gives {values.dtype}.")
        return load_column(self.table.add_column(values.to_numpy(np.float64)))


def check_complete(source: str, table: VariableTable, argument: str) -> None:
    """Raise FormulaError if the expression ``source``, which the kernel cannot compute, reads an incomplete column."""
    for name in formulas.get_column_names(source):
        if not table.get_variable(name).is_complete:
            raise FormulaError(
                f"{source} in {argument} cannot be recomputed as {name!r} is imputed. For an incomplete column use "
                f"arithmetic, comparisons, isin, np.where, clip, {', '.join([*_LOGARITHM_BASES, *_OPERAND_COUNTS])}."
            )


def _fold(name: str, operands: Sequence[Program]) -> Program:
    """Return the program that combines ``operands`` from left to right with the binary instruction ``name``."""
    return tuple(
        step
        for index, operand in enumerate(operands)
        for step in (apply_instruction(name, operand) if index else operand)
    )
