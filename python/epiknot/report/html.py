"""The report as one HTML page that loads nothing else."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from epiknot.printable import escape_unprintable
from epiknot.report import tables
from epiknot.report.content import ReportContent
from epiknot.report.figures import MAX_DEFAULT_FIGURES, RenderedFigure
from epiknot.report.methods_text import build_methods_paragraph, list_references
from epiknot.report.tables import FormattedTable

_MAX_ROWS = 1000


@dataclass(frozen=True)
class _Section:
    """A section's content as plain text, which the template escapes."""

    heading: str
    caption: str = ""
    table: FormattedTable | None = None
    images: Sequence[tuple[str, str]] = ()
    """The label and the base64-encoded SVG of each figure."""
    paragraph: str = ""
    items: Sequence[str] = ()
    command: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def anchor(self) -> str:
        return self.heading.lower().replace(" ", "-")


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    source, stylesheet = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("report.html.jinja", "style.css")
    )
    return environment.from_string(source, globals={"stylesheet": stylesheet, "render_rows": _render_rows})


def _render_rows(table: FormattedTable) -> str:
    """Return the escaped ``<tr>`` elements of ``table``, with each series' keys on its first row only.

    A template loop over the cells takes several times as long.
    """
    columns = [cells for _, cells in table.columns]
    key_columns = columns[: table.key_count]
    # Formatted numbers contain no line feed, so one call escapes a whole column.
    number_columns = [escape("\n".join(cells)).split("\n") for cells in columns[table.key_count :]]
    number_layout = '<td class="number">{}</td>' * len(number_columns) + "</tr>\n"
    first_layout = '<tr class="first">' + "<td>{}</td>" * table.key_count + number_layout
    later_layout = "<tr>" + "<td></td>" * table.key_count + number_layout
    lines = []
    previous_keys = None
    for row in zip(*key_columns, *number_columns, strict=True):
        keys, numbers = row[: table.key_count], row[table.key_count :]
        if keys == previous_keys:
            lines.append(later_layout.format(*numbers))
        else:
            lines.append(first_layout.format(*map(escape, keys), *numbers))
        previous_keys = keys
    return "".join(lines)


def render_page(
    content: ReportContent,
    figures: Sequence[RenderedFigure],
    displayed_settings: Mapping[str, Any],
    version: str,
) -> str:
    methods = build_methods_paragraph(content, version)
    sections = [
        _Section("Notes", items=content.notes) if content.notes else None,
        *_build_result_sections(content),
        _build_figure_section(content, figures),
        _Section("Methods", "To adapt for a paper.", paragraph=methods, items=list_references(methods)),
        _Section("Data", metadata=content.source) if content.source else None,
        _Section("Settings", command=content.command, metadata=displayed_settings),
    ]
    subtitle = f"{content.settings.name} of {content.series_count:,} series, with epiknot {version}"
    html = _load_template().render(
        title=f"Trend{'s' if content.series_count > 1 else ''}: {content.response}",
        subtitles=filter(None, [content.subject_description, subtitle]),
        sections=list(filter(None, sections)),
    )
    return html if html.replace("\n", "").isprintable() else escape_unprintable(html)


def _build_result_sections(content: ReportContent) -> list[_Section | None]:
    settings = content.settings
    all_tables = content.tables

    def build_section(
        heading: str,
        name: str,
        formatter: Callable[[ReportContent, pd.DataFrame], FormattedTable],
        caption: str,
        rows: pd.DataFrame | None = None,
    ) -> _Section | None:
        table = all_tables.get(name) if rows is None else rows
        if table is None or len(table) == 0:
            return None
        if len(table) > _MAX_ROWS:
            caption += f" These are the first {_MAX_ROWS:,} of the {len(table):,} rows in {name}.csv."
        else:
            caption += f" From {name}.csv."
        return _Section(heading, caption, formatter(content, table.iloc[:_MAX_ROWS]))

    if settings.link == "log":
        segment_caption = "APC is the annual percent change."
        average_caption = "AAPC is the average annual percent change."
    else:
        quantity = "the log odds" if settings.link == "logit" else content.response
        unit = "a year" if settings.axis.dated else f"for each unit of {settings.axis.name}"
        segment_caption = f"The slope is the change in {quantity} {unit}."
        average_caption = "The average slope over each period."
    coefficients = all_tables["coefficients"]
    covariate_rows = coefficients[
        coefficients.term.isin(settings.covariate_names) & ("jump" not in all_tables)
    ]
    nuisance_caption = " ".join(f"{name} is {text}." for name, text in content.nuisance_descriptions.items())
    return [
        build_section("Segments", "segments", tables.format_changes, segment_caption),
        build_section("Average change", "aapc", tables.format_changes, average_caption),
        build_section(
            f"{settings.knot_name}s".capitalize(), "knots", tables.format_knots, "Where the slope changes."
        ),
        build_section("Jump", "jump", tables.format_jumps, "The shift in level at the change of coding."),
        build_section(
            "Covariates", "coefficients", tables.format_covariates, "On the model's scale.", covariate_rows
        ),
        build_section("Nuisance parameters", "nuisance", tables.format_nuisance, nuisance_caption),
        build_section("Not fitted", "not_fitted", _format_failures, "These series have no result."),
    ]


def _format_failures(_: ReportContent, table: pd.DataFrame) -> FormattedTable:
    return FormattedTable([(name.capitalize(), values.tolist()) for name, values in table.items()], 2)


def _build_figure_section(content: ReportContent, figures: Sequence[RenderedFigure]) -> _Section | None:
    if not figures:
        caption = (
            f"With over {MAX_DEFAULT_FIGURES} series, none is drawn unless you ask for a number of figures."
        )
        return _Section("Figures", caption) if content.series_count > MAX_DEFAULT_FIGURES else None
    caption = (
        f"Points are observed, lines are fitted, and diamonds mark {content.settings.knot_name}s. "
        "The figures directory has each as PNG and SVG."
    )
    if len(figures) < content.series_count:
        caption = f"The first {len(figures):,} of {content.series_count:,} series. {caption}"
    images = [(figure.title, b64encode(figure.svg).decode()) for figure in figures]
    return _Section("Figures", caption, images=images)
