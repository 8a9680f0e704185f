"""Writing a report."""

import codecs
import json
import os
from collections.abc import Iterable
from dataclasses import fields
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from epiknot import validation
from epiknot.api.trend_batch import TrendBatch
from epiknot.api.trend_fit import TrendFit
from epiknot.errors import OptionError
from epiknot.report import output_directory
from epiknot.report.content import ReportContent
from epiknot.report.figures import render_figures
from epiknot.report.html import render_page
from epiknot.report.tables import encode_csv
from epiknot.summary import describe_omitted_rows
from epiknot.trend.methods import get_method
from epiknot.trend.settings import TrendSettings
from epiknot.trend.summaries import describe_censored_rows


def write_report(
    fit: TrendFit | TrendBatch,
    folder: str | os.PathLike[str],
    *,
    ci: str | None = None,
    level: float = 0.95,
    figures: int | None = None,
) -> Path:
    """Write a trend's tables as CSV, its figures, and ``report.html``, whose path is returned.

    Parameters
    ----------
    fit
        The result of :func:`joinpoint`, :func:`segmented` or :func:`okls`, for one series or many.
    folder
        The output directory. An earlier report there is replaced; any other file is left alone.
    ci, level
        The kind of intervals and their level, as in the fit's ``segments()``.
    figures
        How many series to draw: by default all, or none if there are over 60.
    """
    if not isinstance(folder, str | os.PathLike) or not str(folder).strip() or "\0" in str(folder):
        raise OptionError(f"folder={folder!r} must be the path of a directory, such as 'results'.")
    if not isinstance(fit, TrendFit | TrendBatch):
        raise OptionError(f"fit is a {type(fit).__name__}. Pass the result of joinpoint, segmented or okls.")
    count = None if figures is None else validation.validate_int("figures", figures)
    return write_content(
        ReportContent(
            fit,
            get_method(fit.state.settings).resolve_ci(ci),
            level,
            notes=describe_omitted_rows(fit.omitted) + describe_censored_rows(fit.state),
        ),
        Path(folder).expanduser(),
        count,
        [],
    )


def write_content(
    content: ReportContent, directory: Path, figure_count: int | None, inputs: Iterable[Path]
) -> Path:
    # The byte-order mark makes Excel read the text as UTF-8.
    files = {f"{name}.csv": codecs.BOM_UTF8 + encode_csv(table) for name, table in content.tables.items()}
    rendered_figures = render_figures(content, figure_count)
    release = version("epiknot")
    settings = _collect_settings(content)
    for figure in rendered_figures:
        files |= {f"figures/{figure.stem}.png": figure.png, f"figures/{figure.stem}.svg": figure.svg}
    provenance = {"epiknot": release, "written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")}
    displayed_settings = {
        name: "not set" if value is None else value for name, value in (settings | provenance).items()
    }
    files["report.html"] = render_page(content, rendered_figures, displayed_settings, release).encode()
    checksums = {name: output_directory.compute_checksum(files[name]) for name in sorted(files)}
    record: dict[str, Any] = dict(provenance)
    record |= {"command": content.command, "data": content.source, "settings": settings}
    record |= {"notes": list(content.notes), "files": checksums}
    files[output_directory.RECORD_NAME] = json.dumps(record, indent=2, default=str).encode() + b"\n"
    output_directory.write_files(directory, files, list(inputs), checksums)
    return directory / "report.html"


def _collect_settings(content: ReportContent) -> dict[str, Any]:
    """Return every setting of the fit, including defaults."""
    settings = content.settings
    values: dict[str, Any] = {"method": settings.name, "formula": settings.formula, "link": settings.link}
    values |= dict(content.columns) | {"resamples": settings.resamples, "seed": settings.seed}
    if content.by:
        values["by"] = ", ".join(content.by)
    if settings.exposure is not None:
        values |= {"exposure": settings.exposure, "per": settings.per}
    if content.standard is not None:
        values |= {"standard": content.standard, "per": content.per}
    for item in fields(settings)[len(fields(TrendSettings)) :]:
        if isinstance(value := getattr(settings, item.name), str | int | float | None):
            values[item.name] = value
    if fixed_knots := getattr(settings, "fixed_knots", ()):
        values["knots"] = ", ".join(map(settings.axis.format_value, fixed_knots))
    if values.get("rho", 0) is None:
        values["rho"] = "estimate"
    return values | {"ci": content.ci, "level": content.level}
