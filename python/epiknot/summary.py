"""What every result shares: the tidy table, and one printer for text, HTML and LaTeX."""

import html
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

_MAX_DISPLAYED_ROWS = 80
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"}
)


def describe_omitted_rows(omitted: Mapping[str, int]) -> list[str]:
    """Return a summary's note on the omitted rows, or [] if there are none."""
    reasons = "; ".join(f"{count:,} where {reason}" for reason, count in omitted.items())
    return [f"Rows left out: {reasons}."] if reasons else []


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A title, facts, tables and notes; it prints as text in a terminal and as HTML in a notebook."""

    title: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        width = max(map(len, self.facts), default=0)
        blocks = [
            "\n".join(
                [
                    self.title,
                    *(f"  {name:<{width}}  {_format_cell(fact)}" for name, fact in self.facts.items()),
                ]
            )
        ]
        for name, table in self.tables.items():
            rows = _format_cells(table, _MAX_DISPLAYED_ROWS)
            widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
            pads = [str.rjust if dtype.kind in "fiu" else str.ljust for dtype in table.dtypes]
            lines = [
                "  ".join(pad(c, w) for pad, c, w in zip(pads, row, widths, strict=True)) for row in rows
            ]
            blocks.append("\n  ".join([name, *map(str.rstrip, lines)]))
        return "\n\n".join([*blocks, *(["\n".join(self.notes)] if self.notes else [])])

    def _repr_html_(self) -> str:
        return self.to_html(_MAX_DISPLAYED_ROWS)

    def to_html(self, max_rows: int | None = None) -> str:
        """An HTML fragment."""

        def format_row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        facts = "".join(format_row([name, _format_cell(fact)], "td") for name, fact in self.facts.items())
        parts = [f"<h3>{html.escape(self.title)}</h3>", f'<table class="facts">{facts}</table>']
        for name, table in self.tables.items():
            header, *body = _format_cells(table, max_rows)
            rows = "".join(format_row(cells, "td") for cells in body)
            parts.append(f"<h4>{html.escape(name)}</h4>")
            parts.append(f"<table><thead>{format_row(header, 'th')}</thead><tbody>{rows}</tbody></table>")
        parts += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return '<div class="epiknot tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"

    def to_latex(self) -> str:
        """The tables as LaTeX, for the booktabs package."""
        lines = []
        for name, table in self.tables.items():
            header, *body = (
                " & ".join(c.translate(_LATEX) for c in row) + r" \\" for row in _format_cells(table, None)
            )
            align = "".join("r" if dtype.kind in "fiu" else "l" for dtype in table.dtypes)
            lines += [
                r"\begin{table}",
                rf"\caption{{{name.translate(_LATEX)}}}",
                rf"\begin{{tabular}}{{{align}}}",
            ]
            lines += [
                r"\toprule",
                header,
                r"\midrule",
                *body,
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{table}",
            ]
        return "\n".join(lines)


def _format_cells(table: pd.DataFrame, max_rows: int | None) -> list[list[str]]:
    """Return the header and at most ``max_rows`` rows as text."""
    displayed = table.iloc[:max_rows]
    columns = [
        [str(name), *(_format_cell(value, str(name)) for value in values)]
        for name, values in displayed.items()
    ]
    rows = [list(cells) for cells in zip(*columns, strict=True)]
    if len(displayed) < len(table):
        rows.append(["..."] * table.shape[1])
    return rows


def _format_cell(value: Any, column: str = "") -> str:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return str(value.date())
    if not isinstance(value, float | np.floating):
        return str(value)
    if np.isnan(value):
        return ""
    if column == "p_value":
        return "<0.0001" if value < 1e-4 else f"{value:.4f}"
    return format_number(float(value))


def format_number(value: float) -> str:
    """Four significant digits, but from 100 up two decimals, so that a year keeps its fraction."""
    return f"{value:.2f}".rstrip("0").rstrip(".") if 100 <= abs(value) < 1e12 else f"{value:.4g}"


class Result(ABC):
    """A finished analysis, which prints as its summary."""

    @abstractmethod
    def summary(self) -> Summary:
        """The facts and tables that a reader needs first."""

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
