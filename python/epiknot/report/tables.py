"""Formatting of result tables for display, and their encoding as CSV."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from epiknot.printable import escape_unprintable
from epiknot.report.content import ReportContent

# The start of text that a spreadsheet would run as a formula; a negative number is not one.
_FORMULA = re.compile(r"(?!-\d[\d.]*\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")


@dataclass(frozen=True)
class FormattedTable:
    """Formatted columns with headings. The first ``key_count`` identify the series, and the rest are numeric."""

    columns: list[tuple[str, list[str]]]
    key_count: int

    def to_text(self) -> str:
        padded = []
        for index, (heading, cells) in enumerate(self.columns):
            texts = [heading, *cells]
            if index < self.key_count:
                escaped = {text: escape_unprintable(text).replace("\n", r"\n") for text in set(texts)}
                width = max(map(_get_display_width, escaped.values()))
                aligned = {
                    key: text + " " * (width - _get_display_width(text)) for key, text in escaped.items()
                }
                padded.append([aligned[text] for text in texts])
            else:
                width = max(map(len, texts))
                padded.append([text.rjust(width) for text in texts])
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _format_values(values: pd.Series, formatter: Callable[[float], str]) -> list[str]:
    return ["" if math.isnan(value) else formatter(value) for value in values.tolist()]


def _format_x_values(content: ReportContent, values: pd.Series) -> list[str]:
    codes, distinct = pd.factorize(values)
    dated = content.settings.axis.dated
    texts = [str(value.date()) if dated else content.settings.axis.format_value(value) for value in distinct]
    return np.array([*texts, ""], dtype=object)[codes].tolist()


def _format_p_values(content: ReportContent, values: pd.Series) -> list[str]:
    """Format p-values, showing the resampling minimum of 2 / (resamples + 1) as an upper bound."""
    settings: Any = content.settings
    min_p_value = 2 / (settings.resamples + 1) if content.ci != "parametric" else 0
    thousandths = math.floor(1000 * min_p_value) + 1
    threshold = max(0.001, min_p_value * (1 + 1e-9))
    return _format_values(
        values, lambda value: f"<{thousandths / 1000:.3f}" if value < threshold else f"{value:.3f}"
    )


def _format_significant(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def _format_interval(content: ReportContent, lower: list[str], upper: list[str]) -> tuple[str, list[str]]:
    limits = [f"{low} to {high}" if low else "" for low, high in zip(lower, upper, strict=True)]
    return f"{100 * content.level:g}% CI", limits


def _format_keys(content: ReportContent, table: pd.DataFrame) -> list[tuple[str, list[str]]]:
    return [(name, list(map(str, table.iloc[:, index].tolist()))) for index, name in enumerate(content.by)]


def _format_estimates(
    content: ReportContent, table: pd.DataFrame, heading: str, name: str
) -> list[tuple[str, list[str]]]:
    formatter = "{:.2f}".format if name in ("apc", "aapc") else _format_significant
    value, lower, upper = (_format_values(table[column], formatter) for column in (name, "lower", "upper"))
    return [
        (heading, value),
        _format_interval(content, lower, upper),
        ("p", _format_p_values(content, table.p_value)),
    ]


def format_changes(content: ReportContent, table: pd.DataFrame) -> FormattedTable:
    """Format the table of ``segments()`` or ``aapc()``."""
    name = next((name for name in ("apc", "aapc") if name in table.columns[len(content.by) :]), "slope")
    heading, name = (f"{name.upper()}, %", name) if content.settings.link == "log" else ("Slope", "slope")
    range_columns = [
        ("From", _format_x_values(content, table.start)),
        ("To", _format_x_values(content, table.end)),
    ]
    columns = [
        *_format_keys(content, table),
        *range_columns,
        *_format_estimates(content, table, heading, name),
    ]
    if "is_averaged" in table.columns[len(content.by) :] and table["is_averaged"].any():
        columns.append(
            ("Estimate from", np.where(table["is_averaged"], "model average", "fitted line").tolist())
        )
    return FormattedTable(columns, len(content.by))


def format_knots(content: ReportContent, table: pd.DataFrame) -> FormattedTable:
    knot, lower, upper = (_format_x_values(content, table[name]) for name in ("knot", "lower", "upper"))
    columns = [(content.settings.knot_name.capitalize(), knot), _format_interval(content, lower, upper)]
    if content.ci == "averaged":
        columns.append(("Support", _format_values(table["support"], "{:.2f}".format)))
    return FormattedTable([*_format_keys(content, table), *columns], len(content.by))


def format_jumps(content: ReportContent, table: pd.DataFrame) -> FormattedTable:
    heading, name = ("Comparability ratio", "ratio") if content.settings.link == "log" else ("Jump", "jump")
    return FormattedTable(
        [*_format_keys(content, table), *_format_estimates(content, table, heading, name)], len(content.by)
    )


def format_covariates(content: ReportContent, table: pd.DataFrame) -> FormattedTable:
    columns = [("Term", table.term.tolist()), *_format_estimates(content, table, "Coefficient", "estimate")]
    return FormattedTable([*_format_keys(content, table), *columns], len(content.by) + 1)


def format_nuisance(content: ReportContent, table: pd.DataFrame) -> FormattedTable:
    columns = [
        (name, _format_values(table[name], _format_significant)) for name in content.nuisance_descriptions
    ]
    return FormattedTable([*_format_keys(content, table), *columns], len(content.by))


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return ``table`` as UTF-8 CSV at full precision, with an apostrophe before text that is a spreadsheet formula."""
    names = _escape_formulas(table.columns).to_pylist()
    sink = pa.BufferOutputStream()
    csv.write_csv(pa.table([_to_arrow_column(values) for _, values in table.items()], names=names), sink)
    return bytes(sink.getvalue())


def _to_arrow_column(values: pd.Series) -> Any:
    if values.dtype.kind == "M":
        dates = pa.array(values.dt.tz_localize(None))
        return dates.cast(pa.date32()) if (values.dropna() == values.dropna().dt.normalize()).all() else dates
    if values.dtype.kind in "fiub":
        return pa.array(values)
    codes, distinct = pd.factorize(values)
    texts = _escape_formulas(distinct.tolist())
    return texts.take(pa.array(codes, mask=codes < 0))


def _escape_formulas(labels: Iterable[Any]) -> Any:
    texts = list(map(str, labels))
    if "".join([text[:1] for text in texts]).isalnum() and "".join(texts).isprintable():
        return pa.array(texts, pa.string())
    texts = [f"'{text}" if _FORMULA.match(text) else text for text in texts]
    # UTF-8 cannot hold a lone surrogate, and CSV readers end a field at NUL.
    return pa.array(
        [text.replace("\0", r"\x00").encode(errors="backslashreplace") for text in texts], pa.string()
    )
