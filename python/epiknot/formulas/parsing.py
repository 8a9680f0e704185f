"""Formulas, which formulaic parses and encodes, and the design matrices of their terms.

A formula is Python code that the caller wrote. Pass a column name from anywhere else through
:func:`quote` before it goes into one.
"""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from epiknot import frames
from epiknot.dtypes import convert_pandas_column
from epiknot.errors import DataError, EpiknotError, FormulaError, SizeError
from epiknot.formulas.expressions import (
    FACTOR_FUNCTIONS,
    FUNCTIONS,
    compile_expression,
    has_integers,
    parse_expression,
    unparse_expression,
)
from epiknot.formulas.names import (
    STRING_LITERAL,
    add_backticks,
    decode_name,
    decode_names,
    encode_names,
    find_names,
)
from epiknot.formulas.names import quote as quote
from epiknot.frames import FloatArray
from epiknot.schema import Schema, raise_if_unknown_levels

_STRING = re.compile(f"({STRING_LITERAL})", re.VERBOSE | re.DOTALL)
_PLACEHOLDER = re.compile(r"__factor_(\d+)__")


@dataclass(frozen=True)
class Call:
    """A term such as ``s(age, by=sex, k=8)`` that the caller builds itself; arguments are source text."""

    label: str
    function: str
    arguments: tuple[str, ...]
    keywords: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Each term is a product of expressions; the intercept is the empty product."""

    text: str
    response: str | None
    terms: tuple[tuple[str, ...], ...]
    offsets: tuple[str, ...]
    specials: tuple[Call, ...]

    def expressions(self) -> list[str]:
        """The expressions in the terms and offsets."""
        return list(dict.fromkeys([*(factor for term in self.terms for factor in term), *self.offsets]))


def parse_formula(text: Any, *, response: bool, specials: tuple[str, ...] = ()) -> Formula:
    """Read ``"y ~ x"``, or ``"~ x"`` without a response. Calls of ``specials`` are set apart."""
    if not isinstance(text, str):
        raise FormulaError(f"A formula is a string such as '{'y ' * response}~ x', but this is {text!r:.60}.")
    return _parse(text, response, specials)


@lru_cache(maxsize=256)
def _parse(text: str, wants_response: bool, specials: tuple[str, ...]) -> Formula:
    # R's I(x^2) would be Python's exclusive or.
    pieces = _STRING.split(encode_names(text))
    pieces[::2] = [piece.replace("^", "**") for piece in pieces[::2]]
    if "re" in specials and (bar := re.search(r"\(\s*1\s*\|([^()]*)\)", "".join(pieces[::2]))):
        raise FormulaError(
            decode_names(f"Write the random intercept {bar[0]} as re({bar[1].strip() or 'group'}).")
        )
    try:
        parsed = formulaic.Formula("".join(pieces))
    except (FormulaicError, SyntaxError, ValueError) as error:
        if "`.` operator" in str(error):
            raise FormulaError(f"The formula {text!r} has a '.'. Name each column instead.") from error
        reason = decode_names(str(error).splitlines()[0])
        raise FormulaError(f"Cannot read the formula {text!r}: {reason}") from error
    left, right = (parsed.lhs, parsed.rhs) if hasattr(parsed, "lhs") else ([], parsed)
    if isinstance(left, tuple) or isinstance(right, tuple) or not isinstance(right, formulaic.SimpleFormula):
        raise FormulaError(f"The formula {text!r} has parts split by '|'. Write a single part.")
    responses = [_get_factor_source(factor) for term in left for factor in term.factors]
    if len(responses) != wants_response:
        shape = "one response, as in 'y ~ x'" if wants_response else "no response, as in '~ x'"
        raise FormulaError(f"The formula {text!r} must have {shape}.")
    terms, offsets, calls = [], [], []
    for term in right:
        factors = tuple(_get_factor_source(factor) for factor in term.factors if factor.expr != "1")
        special_calls = [
            call for call in map(as_call, factors) if call and call.function in ("offset", *specials)
        ]
        if not special_calls:
            terms.append(factors)
        elif len(factors) > 1:
            raise FormulaError(
                f"{special_calls[0].label} cannot be part of an interaction. Make it a term of its own"
                + (", with by= for a curve in each group." if special_calls[0].function == "s" else ".")
            )
        elif special_calls[0].function != "offset":
            calls.append(special_calls[0])
        elif len(special_calls[0].arguments) == 1:
            offsets.append(special_calls[0].arguments[0])
        else:
            raise FormulaError(
                f"{special_calls[0].label} must hold one expression, as in offset(log(population))."
            )
    return Formula(text, responses[0] if responses else None, tuple(terms), tuple(offsets), tuple(calls))


def _get_factor_source(factor: Any) -> str:
    text = str(factor.expr)
    if factor.eval_method.value == "lookup":
        name = decode_name(text)
        return quote(text if name is None else name)
    return decode_names(text)


@lru_cache(maxsize=1024)
def as_call(expression: str) -> Call | None:
    """Return the expression's function and arguments if it is one call, or else None."""
    tree = parse_expression(expression)
    if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)):
        return None
    keywords = tuple((str(item.arg), unparse_expression(item.value)) for item in tree.keywords)
    return Call(expression, decode_names(tree.func.id), tuple(map(unparse_expression, tree.args)), keywords)


@lru_cache(maxsize=1024)
def as_column(expression: str) -> str | None:
    """Return the column's name if the expression is a bare name, or else None."""
    tree = parse_expression(expression)
    return decode_name(tree.id) if isinstance(tree, ast.Name) else None


def get_label(expression: str) -> str:
    """Return the column's name if the expression is nothing more, and otherwise the expression."""
    name = as_column(expression)
    return expression if name is None else name


def strip_factor_call(expression: str) -> str:
    """``x`` from ``C(x)`` or ``factor(x)``; any other expression as it is."""
    call = as_call(expression)
    return call.arguments[0] if call and call.function in FACTOR_FUNCTIONS and call.arguments else expression


def get_column_names(source: str | Iterable[str | None]) -> list[str]:
    """Return the column names in a formula's text, or in several formulas or expressions.

    The text is not parsed, so this never fails; an item that is not a string is skipped.
    """
    texts = source if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    return list(dict.fromkeys(name for text in texts if isinstance(text, str) for name in find_names(text)))


def find_columns(expressions: Iterable[str], frame: pd.DataFrame) -> list[str]:
    """The columns that the expressions read; one that the frame lacks is an error."""
    names = [name for expression in expressions for name in compile_expression(expression).columns.values()]
    for name in names:
        frames.get_label(frame, name)
    return list(dict.fromkeys(names))


def evaluate_column(expression: str, frame: pd.DataFrame) -> pd.Series:
    """One value per row of the frame."""
    if (name := as_column(expression)) is not None:
        return convert_pandas_column(frames.get_column(frame, name))
    values = np.asarray(evaluate_expression(expression, prepare_columns([expression], frame), {}))
    if values.shape != (len(frame),):
        raise FormulaError(f"{expression!r} must give one value for each row of the data.")
    return pd.Series(values, index=frame.index, name=expression)


def evaluate_expression(
    expression: str, columns: pd.DataFrame | Mapping[str, Any], state: dict[str, Any]
) -> Any:
    """The expression's value. Transforms such as ``ns`` keep what they learn in ``state``."""
    try:
        with np.errstate(all="ignore"):
            return compile_expression(expression).evaluate(columns, state)
    except EpiknotError:
        raise
    except Exception as error:
        raise FormulaError(f"Cannot evaluate {expression!r}: {error}") from error


def prepare_columns(
    expressions: list[str], frame: pd.DataFrame, schema: Schema | None = None
) -> pd.DataFrame:
    """The columns that the expressions read, as finite numbers or labels, after any cast to ``schema``."""
    columns = {}
    for name in find_columns(expressions, frame):
        values = convert_pandas_column(frames.get_column(frame, name))
        if schema is not None:
            values = schema.get_column(name).cast(values)
        is_exact = values.dtype.kind != "b" and has_integers(values) and not values.hasnans
        columns[name] = values.array if is_exact or _has_labels(values) else frames.as_numbers(values, name)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)), copy=False)


def _has_labels(values: Any) -> bool:
    return values.dtype.kind in "OUT" and pd.api.types.infer_dtype(values) in (
        "string",
        "mixed",
        "categorical",
    )


@dataclass(frozen=True)
class Design:
    """Turns rows into the columns of a set of terms, with the levels and knots that it first saw."""

    terms: tuple[tuple[str, ...], ...]
    names: tuple[str, ...]
    columns_of_term: tuple[tuple[int, ...], ...]
    _spec: Any = None
    _factors: tuple[str, ...] = ()
    _state: dict[str, Any] | None = None
    _schema: Schema | None = None

    @classmethod
    def from_frame(
        cls,
        terms: tuple[tuple[str, ...], ...],
        frame: pd.DataFrame,
        *,
        sparse: bool = False,
        max_columns: int | None = None,
    ) -> tuple[Design, Any]:
        """The design and its matrix. Leave out incomplete rows first: they would move the knots.

        With ``sparse``, this and later matrices are SciPy CSC ones, unless every term is a numeric column.
        Factors that would give more than ``max_columns`` are refused before anything is built.
        """
        factors = _get_factors(terms)
        if are_numeric_columns(terms, frame):
            names = _translate_labels(
                [_format_term(term, factors) if term else "Intercept" for term in terms], factors
            )
            design = cls(terms, names, tuple((index,) for index in range(len(terms))))
            return design, design.matrix(frame)
        columns, state = prepare_columns(list(factors), frame), dict[str, Any]()
        for factor in factors:
            _raise_if_numeric_text(factor, columns)
        values = {factor: _evaluate_factor(factor, columns, state) for factor in factors}
        if max_columns is not None:
            _validate_column_count(terms, values, max_columns)
        for factor in factors:
            if (call := as_call(factor)) and call.function in FACTOR_FUNCTIONS:
                levels_source = dict(call.keywords).get("levels")
                _check_levels(
                    factor,
                    values[factor],
                    frame,
                    levels_source and evaluate_expression(levels_source, columns, {}),
                )
        formula = formulaic.Formula([_format_term(term, factors) for term in terms], _ordering="none")
        matrix = _materialise(formula, factors, values, len(frame), "sparse" if sparse else "numpy")
        spec = matrix.model_spec
        design = cls(
            terms,
            _translate_labels(spec.column_names, factors),
            tuple(map(tuple, spec.term_indices.values())),
            spec,
            factors,
            state,
            Schema.from_frame(frame, columns),
        )
        return design, design._validate_finite(matrix, frame)

    def matrix(self, frame: pd.DataFrame) -> Any:
        """The matrix for other rows, cast to the first rows' kinds. A missing value or unseen level is an error."""
        if self._spec is None:
            matrix = np.ones((len(frame), len(self.terms)), order="F")
            for index, term in enumerate(self.terms):
                if term:
                    matrix[:, index] = frames.get_numbers(frame, as_column(term[0]))
            return self._validate_finite(matrix, frame)
        factors = _get_factors(self.terms)
        columns = prepare_columns(list(factors), frame, self._schema)
        values = {factor: _evaluate_factor(factor, columns, self._state or {}) for factor in factors}
        for factor in factors:
            self._check_matched_levels(factor, columns, frame)
            _, state = self._spec.encoder_state.get(_format_term((factor,), self._factors), (None, {}))
            if "categories" in state:
                _check_levels(factor, values[factor], frame, state["categories"])
        return self._validate_finite(
            _materialise(self._spec, self._factors, values, len(frame), self._spec.output), frame
        )

    def _check_matched_levels(self, factor: str, columns: pd.DataFrame, frame: pd.DataFrame) -> None:
        """Refuse an unknown level in a term such as ``I(sex == "f")``, where it would silently be false."""
        for name in compile_expression(factor).matched_columns:
            if self._schema is not None and (levels := self._schema.get_column(name).levels):
                labels = columns[name].set_axis(frame.index)
                raise_if_unknown_levels(
                    (labels.notna() & ~labels.isin(levels)).to_numpy(), labels, name, levels
                )

    def term_matrix(self, number: int, frame: pd.DataFrame) -> FloatArray:
        """One term's dense columns. The other terms need not make sense on these rows."""
        columns = list(self.columns_of_term[number])
        if self._spec is None:
            return np.asarray(self.matrix(frame)[:, columns])
        matrix = replace(
            self,
            terms=self.terms[number : number + 1],
            names=tuple(self.names[column] for column in columns),
            columns_of_term=(tuple(range(len(columns))),),
            _spec=self._spec.subset([self._spec.terms[number]]),
        ).matrix(frame)
        return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)

    def _validate_finite(self, matrix: Any, frame: pd.DataFrame) -> Any:
        sparse = hasattr(matrix, "tocsc")
        values: Any = matrix.tocsc().astype(np.float64) if sparse else np.asarray(matrix, dtype=np.float64)
        if not np.isfinite(values.data if sparse else values).all():
            for index, name in enumerate(self.names):
                column_values = pd.Series(
                    values[:, [index]].toarray()[:, 0] if sparse else values[:, index], frame.index
                )
                problem = "a model cannot use. Correct or leave out that row, or change the term"
                frames.raise_if_any(~np.isfinite(column_values.to_numpy()), column_values, name, problem)
        return values


def are_numeric_columns(terms: tuple[tuple[str, ...], ...], frame: pd.DataFrame) -> bool:
    """Whether each term is the intercept or one column of numbers."""
    return all(len(term) <= 1 and all(_is_numeric_column(factor, frame) for factor in term) for term in terms)


def _is_numeric_column(expression: str, frame: pd.DataFrame) -> bool:
    name = as_column(expression)
    return name is not None and convert_pandas_column(frames.get_column(frame, name)).dtype.kind in "fiub"


def format_factor(expression: str) -> str:
    """The expression as one factor of a formula."""
    return expression if as_column(expression) is not None or as_call(expression) else f"{{{expression}}}"


def _get_factors(terms: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(factor for term in terms for factor in term))


def _format_term(term: tuple[str, ...], factors: tuple[str, ...]) -> str:
    """Return the term as formulaic sees it: a placeholder for each factor, which is evaluated beforehand."""
    return ":".join(f"__factor_{factors.index(factor)}__" for factor in term) or "1"


def _translate_labels(labels: Iterable[str], factors: tuple[str, ...]) -> tuple[str, ...]:
    """Replace the placeholders. Names get backticks only if two labels would otherwise be equal."""

    def translate(names: list[str]) -> tuple[str, ...]:
        return tuple(_PLACEHOLDER.sub(lambda match: names[int(match[1])], label) for label in labels)

    translated = translate([get_label(factor) for factor in factors])
    if len(set(translated)) == len(translated):
        return translated
    return translate([add_backticks(factor) if factor == "Intercept" else factor for factor in factors])


def _evaluate_factor(factor: str, columns: pd.DataFrame, state: dict[str, Any]) -> Any:
    """Return the factor's values, marked as categorical for formulaic if they are labels."""
    values = evaluate_expression(factor, columns, state)
    if isinstance(getattr(values, "__wrapped__", values), Mapping):
        return values
    if np.shape(values)[:1] != (len(columns),):
        raise FormulaError(f"{factor!r} must give one value for each row of the data.")
    if hasattr(values, "__wrapped__") or not isinstance(values, pd.Series | np.ndarray) or values.ndim > 1:
        return values
    if has_integers(values):
        return values.astype(np.float64)
    return FUNCTIONS["C"](values) if values.dtype.kind in "OUT" else values


def _check_levels(factor: str, values: Any, frame: pd.DataFrame, levels: Any) -> None:
    """formulaic would code a missing value, or one that is not in ``levels``, as the reference level."""
    labels, name = values.__wrapped__.set_axis(frame.index), get_label(factor)
    frames.raise_if_any(
        labels.isna().to_numpy(), labels, name, "is missing. Fill it in, or leave out that row"
    )
    if levels is not None:
        raise_if_unknown_levels(~labels.isin(levels).to_numpy(), labels, name, levels)


def _validate_column_count(
    terms: tuple[tuple[str, ...], ...], values: Mapping[str, Any], max_columns: int
) -> None:
    marked = {factor: getattr(value, "__wrapped__", None) for factor, value in values.items()}
    counts = {
        factor: labels.nunique()
        for factor, labels in marked.items()
        if isinstance(labels, pd.Series) and isinstance(labels.dtype, pd.CategoricalDtype)
    }
    widths = {term: math.prod(counts.get(factor, 1) for factor in term) for term in terms}
    if sum(widths.values()) > max_columns:
        widest = max(widths, key=widths.__getitem__)
        raise SizeError(
            f"The terms would have about {sum(widths.values()):,} columns, of which {':'.join(widest)} has "
            f"{widths[widest]:,}, past the limit of {max_columns:,} for these data. "
            "Merge some levels, or use fewer terms."
        )


def _raise_if_numeric_text(expression: str, frame: pd.DataFrame) -> None:
    """One stray word in a numeric column would otherwise make every value a level of its own."""
    name = as_column(expression)
    if name is None or (values := frames.get_column(frame, name)).dtype.kind in "fiub":
        return
    if isinstance(values.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(values) not in (
        "string",
        "mixed",
    ):
        return
    levels = pd.Series(values.dropna().unique(), dtype=object)
    numeric = pd.to_numeric(levels, errors="coerce").notna()
    if numeric.mean() > 0.75:
        example = levels[numeric.argmin()]
        raise DataError(
            f"Column {name!r} is text, such as {example!r}, but mostly holds numbers. Convert it with "
            f"pandas.to_numeric, or write C({expression}) if the values are categories."
        )


def _materialise(
    spec: Any, factors: tuple[str, ...], values: Mapping[str, Any], row_count: int, output: str
) -> Any:
    context = {_format_term((factor,), factors): value for factor, value in values.items()}
    rows = pd.DataFrame(index=pd.RangeIndex(row_count))
    try:
        with np.errstate(all="ignore"):
            return spec.get_model_matrix(rows, context=context, output=output, na_action="ignore")
    except (FormulaicError, ValueError, TypeError, IndexError, AttributeError) as error:
        (reason,) = _translate_labels([str(error)], factors)
        raise FormulaError(f"Cannot encode the terms {', '.join(values)}: {reason}") from error
