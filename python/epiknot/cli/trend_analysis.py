"""The steps of ``epiknot trend``: validate the options, read, fit, print and write the report."""

import hashlib
import inspect
import io
import shlex
import sys
import warnings
from annotationlib import Format
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from epiknot import joinpoint, okls, segmented, validation
from epiknot.cli import inputs
from epiknot.cli.inputs import Options, TrendInputs, select_options
from epiknot.cli.messages import FIT_ARGUMENTS, format_flag, translate_exceptions, translate_message
from epiknot.errors import EpiknotWarning, OptionError
from epiknot.formulas.parsing import quote
from epiknot.parallel import threads
from epiknot.printable import escape_unprintable
from epiknot.rates.standard_populations import STANDARDS
from epiknot.report import output_directory, tables
from epiknot.report.content import ReportContent
from epiknot.report.write import write_content
from epiknot.summary import describe_omitted_rows
from epiknot.trend.methods import get_method
from epiknot.trend.summaries import describe_censored_rows

_FIT_FUNCTIONS: dict[str, Callable[..., Any]] = {"joinpoint": joinpoint, "segmented": segmented, "okls": okls}
_MAX_PRINTED_AVERAGES = 60


def run_analysis(context: click.Context, arguments: Options) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    notes: list[str] = []
    with translate_exceptions(context, notes), ExitStack() as stack:
        _validate_options(arguments)
        if "threads" in arguments:
            stack.enter_context(threads(arguments["threads"]))
        if "out" in arguments:
            output_directory.validate_directory(
                arguments["out"],
                ["report.html", "segments.csv", output_directory.RECORD_NAME],
                [arguments["file"]],
            )
        data = inputs.read_inputs(arguments)
        content = _fit_trend(
            inputs.standardise_inputs(data) if "age" in arguments else data, arguments, notes
        )
        content = replace(
            content,
            columns=inputs.describe_roles(data.options),
            subject=data.subject,
            format_message=partial(translate_message, context),
        )
        if "out" in arguments:
            content = replace(
                content, command=_format_command(context, arguments), source=_describe_source(data)
            )
            report_path = write_content(content, arguments["out"], arguments.get("figures"), data.table.files)
        if "csv" not in arguments:
            click.echo(escape_unprintable(_format_results(content)), nl=False)
        elif sys.stdout.isatty():
            click.echo(escape_unprintable(tables.encode_csv(content.segments).decode()), nl=False)
        else:
            click.echo(tables.encode_csv(content.segments), nl=False)
        if "out" in arguments:
            click.echo(
                f"\nThe report is {escape_unprintable(click.format_filename(report_path))}",
                err="csv" in arguments,
            )


def _validate_options(arguments: Options) -> None:
    """Raise OptionError for options that conflict or would have no effect, before any reading or fitting."""
    method = arguments.get("method", "joinpoint")
    parameters = inspect.signature(_FIT_FUNCTIONS[method], annotation_format=Format.FORWARDREF).parameters
    unused = [
        name for name, argument in FIT_ARGUMENTS.items() if name in arguments and argument not in parameters
    ]
    unused += [name for name in ("covariate", "factor") if name in arguments and "along" not in parameters]
    if unused:
        raise OptionError(
            f"{format_flag(unused[0])} does not apply to --method {method}. Change one of them."
        )
    dependencies = {
        "age": ("population", "standard"),
        "standard": ("age",),
        "per": ("population",),
        "figures": ("out",),
    }
    for name, others in dependencies.items():
        if name in arguments and (absent := [other for other in others if other not in arguments]):
            raise OptionError(f"{format_flag(name)} needs {' and '.join(map(format_flag, absent))}.")
    for name in ("se", "variance", "family", "weights", "trials", "groups", "covariate", "factor", "upper"):
        if "age" in arguments and name in arguments:
            raise OptionError(
                f"--age makes rates with standard errors, so {format_flag(name)} does not apply."
            )
    for name in ("n_knots", "min_knots", "max_knots", "selection", "alpha", "permutations", "grid_points"):
        if name in arguments and "knots" in arguments:
            raise OptionError(
                f"--knots fixes the knots, so {format_flag(name)} does not apply. Leave out one of them."
            )
    if "upper" in arguments and "allow_suppressed" in arguments:
        raise OptionError(
            "--upper censors the values that --allow-suppressed leaves out. Give only one of them."
        )
    for name in ("alpha", "permutations"):
        if name in arguments and method == "joinpoint" and arguments.get("selection") != "permutation":
            raise OptionError(f"{format_flag(name)} needs --selection permutation.")
    for name in ("aapc_last", "aapc_range"):
        if name in arguments and "csv" in arguments and "out" not in arguments:
            raise OptionError(f"--csv prints only the segments, so with it {format_flag(name)} needs --out.")
    validation.validate_probability("level", arguments.get("level", 0.95))
    for name, minimum, maximum in (("figures", 0, None), ("threads", 1, 1024), ("aapc_last", 2, None)):
        validation.validate_int(name, arguments.get(name, minimum), minimum, maximum)


def _parse_fit_keywords(options: Options, *, dated: bool) -> Options:
    """Return the keyword arguments of the fitting function."""
    keywords = {argument: options[name] for name, argument in FIT_ARGUMENTS.items() if name in options}
    if "upper_column" in options:
        keywords["upper"] = options["upper_column"]
    if "jump" in keywords:
        keywords["jump"] = inputs.parse_x_value("--jump", keywords["jump"], dated=dated)
    if "knots" in keywords:
        texts = [text.strip() for value in keywords["knots"] for text in value.split(",")]
        keywords["knots"] = [inputs.parse_x_value("--knots", text, dated=dated) for text in texts]
    if keywords.get("rho", "estimate") != "estimate":
        try:
            keywords["rho"] = float(keywords["rho"])
        except ValueError:
            raise OptionError(f"--rho {keywords['rho']!r} must be a number, or the word estimate.") from None
    if options.get("method", "joinpoint") == "joinpoint":
        return keywords | ({"log": False} if "linear" in options else {})
    default_family = (
        "binomial" if "trials" in keywords else "quasipoisson" if "exposure" in keywords else "normal"
    )
    if keywords.setdefault("family", default_family) != "normal" and "linear" in options:
        raise OptionError(f"--linear does not apply to the {keywords['family']} family. Leave it out.")
    return keywords | {"along": options["x"]}


def _parse_aapc_ranges(options: Options, *, dated: bool) -> list[Options]:
    """Return the arguments of ``aapc`` for --aapc-last and each --aapc-range."""
    ranges = [{"last": options["aapc_last"]}] if "aapc_last" in options else []
    for bounds in options.get("aapc_range", ()):
        start, end = (inputs.parse_x_value("--aapc-range", text, dated=dated) for text in bounds)
        ranges.append({"start": start, "end": end})
    return ranges


def _build_formula(options: Options, family: str | None) -> str:
    """Return the model formula. ``family`` is None for joinpoint, which takes the log itself."""
    response = quote(options["y"])
    if family == "normal" and "linear" not in options:
        response = f"log({response})"
    terms = [options["x"], *options.get("covariate", ()), *options.get("factor", ())]
    return f"{response} ~ {' + '.join(map(quote, terms))}"


def _fit_trend(data: TrendInputs, arguments: Options, notes: list[str]) -> ReportContent:
    options = data.options
    frame = data.frame
    dated = frame[options["x"]].dtype.kind == "M"
    keywords = _parse_fit_keywords(options, dated=dated)
    ranges = _parse_aapc_ranges(options, dated=dated)
    fit_model = _FIT_FUNCTIONS[options.get("method", "joinpoint")]
    fit = fit_model(_build_formula(options, keywords.get("family")), frame, **keywords)
    for note in describe_omitted_rows(fit.omitted) + describe_censored_rows(fit.state):
        warnings.warn(note, EpiknotWarning, stacklevel=1)
    content = ReportContent(
        fit,
        ranges=ranges,
        kind=data.table.kind,
        notes=notes,
        method_notes=data.method_notes,
        ci=get_method(fit.state.settings).resolve_ci(arguments.get("ci")),
        **select_options(arguments, "level", "per"),
    )
    if "age" not in arguments:
        return content
    name = STANDARDS.get(
        arguments["standard"].lower(), f"standard population in {Path(arguments['standard']).name}"
    )
    return replace(content, rates=data.frame, standard=f"the {name}")


def _format_results(content: ReportContent) -> str:
    settings = content.settings
    metadata = dict(content.columns)
    if content.subject:
        metadata["rows"] = content.subject_description
    if content.rates is not None:
        metadata["standard"] = f"{content.standard}, ages {content.age_ranges}"
    metadata |= get_method(settings).describe_settings() | {"intervals": content.ci}
    width = max(map(len, metadata))
    blocks = [
        "\n".join([settings.name, *(f"  {name:<{width}}  {value}" for name, value in metadata.items())])
    ]
    blocks.append("Segments\n" + tables.format_changes(content, content.segments).to_text())
    if content.ranges or content.series_count <= _MAX_PRINTED_AVERAGES:
        blocks.append("Average change\n" + tables.format_changes(content, content.averages).to_text())
    if (
        settings.nuisance_name in content.nuisance_descriptions
        and content.series_count <= _MAX_PRINTED_AVERAGES
    ):
        blocks.append("Nuisance parameters\n" + tables.format_nuisance(content, content.nuisance).to_text())
    return "\n\n".join(blocks) + "\n"


def _describe_source(data: TrendInputs) -> dict[str, str]:
    table = data.table
    source: dict[str, str] = {}
    for path in filter(Path.is_file, table.files):
        with path.open("rb") as file:
            source[f"File {len(source) + 1}" if source else "File"] = (
                f"{click.format_filename(path.name)} (SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()})"
            )
    return source | ({} if table.kind == "table" else {"Read as": table.kind}) | table.source


def _format_command(context: click.Context, arguments: Options) -> str:
    argv = ["epiknot", "trend", str(arguments["file"])]
    for param in context.command.params[1:]:
        if (value := arguments.get(str(param.name))) is not None:
            for item in value if param.multiple else [value]:
                argv += [
                    param.opts[0],
                    *map(str, () if item is True else item if param.nargs > 1 else [item]),
                ]
    return shlex.join(argv)
