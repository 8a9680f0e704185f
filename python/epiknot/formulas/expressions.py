"""Compilation of one formula expression, with R's arithmetic.

Integers and booleans become float64 before any operator or function sees them, so nothing overflows and a sum of
comparisons is a count. ``&``, ``|`` and ``~`` are logical. Comparisons and ``C()`` see integers exactly.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from pandas.api.types import infer_dtype

from epiknot.errors import FormulaError
from epiknot.formulas import logic
from epiknot.formulas.names import decode_name, decode_names, encode_names
from epiknot.formulas.natural_spline import ns
from epiknot.schema import normalize_labels

FACTOR_FUNCTIONS = ("C", "factor")
_EXACT_FUNCTIONS = (*FACTOR_FUNCTIONS, "I", "hashed")
_LOGICAL_OPERATORS = (ast.BitAnd, ast.BitOr)


def _make_factor(data: Any, *arguments: Any, **keywords: Any) -> Any:
    labels = normalize_labels(pd.Series(getattr(data, "__wrapped__", data)))
    return TRANSFORMS["C"](labels, *arguments, **keywords)


def has_integers(values: Any) -> bool:
    """Return whether an array holds booleans or integers, including Python integers past 64 bits."""
    return values.dtype.kind in "iub" or (values.dtype.kind == "O" and infer_dtype(values) == "integer")


def _to_float(values: Any) -> Any:
    return values.astype(np.float64) if hasattr(values, "dtype") and has_integers(values) else values


FUNCTIONS: Mapping[str, Any] = {
    **TRANSFORMS,
    **dict.fromkeys(FACTOR_FUNCTIONS, _make_factor),
    "ns": ns,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "log1p": np.log1p,
    "exp10": lambda exponent: np.power(10.0, exponent),  # formulaic's has its operands reversed.
}
_GLOBALS = {
    **FUNCTIONS,
    "_to_float": _to_float,
    "_and": logic.apply_and,
    "_or": logic.apply_or,
    "_not": logic.apply_not,
    "_compare": logic.compare,
    "_is_in": logic.is_in,
    "_where": logic.select_where,
}


@dataclass(frozen=True)
class CompiledExpression:
    """An expression's code, and the name of the column behind each safe name that it reads."""

    code: CodeType
    columns: Mapping[str, str]
    matched_columns: frozenset[str]
    """The columns that are tested for equality or membership."""

    def evaluate(self, columns: pd.DataFrame | Mapping[str, Any], state: dict[str, Any]) -> Any:
        """Return the value. Each transform, such as ``ns``, keeps what it learns in ``state``."""
        variables = {safe_name: columns[name] for safe_name, name in self.columns.items()}
        return eval(self.code, _GLOBALS, {**variables, "_get_state": lambda key: state.setdefault(key, {})})


def parse_expression(expression: str) -> ast.expr:
    """Return a new syntax tree, in which columns have safe names."""
    try:
        return ast.parse(encode_names(expression).strip(), mode="eval").body
    except SyntaxError as error:
        raise FormulaError(f"Cannot read {expression!r}: {decode_names(error.msg)}.") from error


def unparse_expression(tree: ast.expr) -> str:
    """Return the source text of a tree from :func:`parse_expression`."""
    return decode_names(ast.unparse(tree))


@lru_cache(maxsize=1024)
def compile_expression(expression: str) -> CompiledExpression:
    """Compile ``expression``. A function that formulas lack is an error."""
    rewriter = _Rewriter(expression)
    tree = ast.Expression(rewriter.visit(parse_expression(expression)))
    try:
        code = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
        return CompiledExpression(code, rewriter.columns, frozenset(rewriter.matched_columns))
    except SyntaxError as error:
        raise FormulaError(f"Cannot read {expression!r}: {decode_names(error.msg)}.") from error


def _build_call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    """Inserts the conversions and the transforms' state, and collects the columns."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self.columns: dict[str, str] = {}
        self.matched_columns: set[str] = set()

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if (name := decode_name(node.id)) is not None:
            self.columns[node.id] = name
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, _LOGICAL_OPERATORS):
            return _build_call("_and" if isinstance(node.op, ast.BitAnd) else "_or", left, right)
        return ast.BinOp(_build_call("_to_float", left), node.op, _build_call("_to_float", right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Invert):
            return _build_call("_not", self.visit(node.operand))
        return ast.UnaryOp(node.op, _build_call("_to_float", self.visit(node.operand)))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        for operand in (node.left, *node.comparators):
            # R applies these operators after the comparison, and Python before it.
            if isinstance(operand, ast.BinOp) and isinstance(operand.op, _LOGICAL_OPERATORS):
                raise FormulaError(
                    f"{self.expression} is ambiguous. Put each comparison in parentheses, as in (a > 0) & (b > 0)."
                )
        self.generic_visit(node)
        operator_name = type(node.ops[0]).__name__
        if len(node.ops) > 1 or not logic.is_supported_comparison(operator_name):
            return node
        if operator_name in ("Eq", "NotEq"):
            self._record_matched_columns(node.left, *node.comparators)
        return _build_call("_compare", ast.Constant(operator_name), node.left, *node.comparators)

    def _record_matched_columns(self, *operands: ast.expr) -> None:
        names = (decode_name(operand.id) for operand in operands if isinstance(operand, ast.Name))
        self.matched_columns.update(name for name in names if name is not None)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Attribute(ast.Name("np"), "isin"), [values, constants], []) | ast.Call(
                ast.Attribute(values, "isin"), [constants], []
            ):
                self._record_matched_columns(values)
                return _build_call("_is_in", self.visit(values), self.visit(constants))
            case ast.Call(ast.Attribute(ast.Name("np"), "where"), [condition, if_true, if_false], []):
                branches = (_build_call("_to_float", self.visit(branch)) for branch in (if_true, if_false))
                return _build_call("_where", self.visit(condition), *branches)
        source = unparse_expression(node)
        function = node.func.id if isinstance(node.func, ast.Name) else None
        if function is not None and function not in FUNCTIONS:
            raise FormulaError(
                f"{decode_names(function)}() in {self.expression!r} is not a function that this formula can use. "
                "Use NumPy's as np.name(), or compute the column beforehand."
            )
        if function in FACTOR_FUNCTIONS:
            self._restore_contrast_names(node)
        is_numpy = ast.unparse(node.func).startswith("np.")
        self.generic_visit(node)
        if function is None and not is_numpy:
            if isinstance(node.func, ast.Attribute) and decode_name(getattr(node.func.value, "id", "")):
                node.func.value = _build_call("_to_float", node.func.value)
        elif function not in _EXACT_FUNCTIONS:
            node.args = [
                arg if isinstance(arg, ast.Starred) else _build_call("_to_float", arg) for arg in node.args
            ]
        if getattr(FUNCTIONS.get(str(function)), "__is_stateful_transform__", False):
            node.keywords.append(ast.keyword("_state", _build_call("_get_state", ast.Constant(source))))
        return node

    @staticmethod
    def _restore_contrast_names(node: ast.Call) -> None:
        """In ``C(arm, Treatment)``, the second name is formulaic's class and not a column."""
        for argument in (*node.args[1:], *(item.value for item in node.keywords)):
            if isinstance(argument, ast.Name) and (name := decode_name(argument.id)) in FUNCTIONS:
                argument.id = str(name)
