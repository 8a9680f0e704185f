"""From the file and the options of ``epiknot trend`` to the frame that is fitted."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from epiknot import censoring
from epiknot.cli import checks
from epiknot.errors import DataError, DataWarning, OptionError, warn
from epiknot.frames import factorize_groups
from epiknot.rates import age_groups
from epiknot.rates.standard_populations import STANDARDS
from epiknot.rates.standardisation import compute_rates
from epiknot.readers import column_parsing, gbd
from epiknot.readers.frame_building import build_frame
from epiknot.readers.loading import load_table, read_table
from epiknot.readers.table import Table
from epiknot.trend.censored_counts import find_crude_rate_columns

type Options = dict[str, Any]

_READER_OPTIONS = ("sheet", "decimal", "missing", "encoding", "delimiter", "dictionary", "keep_partial")
_NUMERIC_ROLES = ("x", "y", "se", "population", "weights", "trials", "covariate", "upper_column")
_LABEL_ROLES = ("by", "age", "factor", "groups")


@dataclass(frozen=True)
class TrendInputs:
    """The rows to fit, with the options that name columns spelled as the frame spells them."""

    frame: pd.DataFrame
    options: Options
    table: Table
    subject: dict[str, str]
    """The value of each of an export's grouping columns that has only one."""
    method_notes: list[str]
    """Sentences for the report's methods on how the rows were prepared."""


def select_options(options: Options, *names: str) -> Options:
    return {name: options[name] for name in names if name in options}


def _get_column_names(options: Options, *describe_roles: str) -> list[str]:
    values = select_options(options, *describe_roles).values()
    return [name for value in values for name in ([value] if isinstance(value, str) else value)]


def describe_roles(options: Options) -> dict[str, str]:
    """Return the comma-separated column names of each option that names columns."""
    return {
        role: ", ".join(_get_column_names(options, role))
        for role in (*_NUMERIC_ROLES, *_LABEL_ROLES)
        if role in options
    }


def _parse_upper(arguments: Options) -> Options:
    """Return the options with --upper as an integer or, if it is not a number, as ``upper_column``."""
    options = dict(arguments)
    if (text := options.pop("upper", None)) is None:
        return options
    if not column_parsing.is_number(text):
        return options | {"upper_column": text}
    if not re.fullmatch(r"\d{1,9}", text):
        raise OptionError(f"--upper {text!r} must be a count such as 9, or the name of a column.")
    return options | {"upper": int(text)}


def read_inputs(arguments: Options) -> TrendInputs:
    arguments = _parse_upper(arguments)
    table = load_table(
        arguments["file"],
        _get_column_names(arguments, *_NUMERIC_ROLES, *_LABEL_ROLES),
        select_rows=partial(_select_rows, arguments),
        **select_options(arguments, *_READER_OPTIONS),
    )
    options = _resolve_columns(table, arguments)
    if counts := _get_column_names(options, "population", "trials"):
        table.count_names = {options["y"], *counts}
    used = _get_column_names(options, *_NUMERIC_ROLES, *_LABEL_ROLES)
    levels = {
        name: column_parsing.to_categorical(table[name]).categories
        for name in table.roles.groups
        if name not in used
    }
    if "by" not in options and (varying := [name for name, labels in levels.items() if len(labels) > 1]):
        options["by"] = varying
    numbers = _get_column_names(options, *_NUMERIC_ROLES)
    if (crude_columns := find_crude_rate_columns(table.names, options["y"])) and table.get_column(
        options["y"]
    ).is_missing.any():
        numbers += crude_columns
    frame = build_frame(table, numbers, _get_column_names(options, *_LABEL_ROLES), categorical=True)
    if "allow_suppressed" in options:
        frame = frame.drop(columns=censoring.list_bound_names(frame))
    frame.index = pd.Index(table.body.rows)
    method_notes: list[str] = []
    if "se" in options and "se" not in arguments:
        frame, options, method_notes = _replace_zero_errors(frame, options)
    for note in table.notes:
        warn(note, DataWarning)
    for name in _get_column_names(options, "by", "factor", "groups"):
        checks.check_labels(frame, name, options["x"])
    checks.check_x(frame[options["x"]].dropna())
    if options.get("method", "joinpoint") != "joinpoint":
        checks.check_repeats(frame, options["x"], _get_column_names(options, *_LABEL_ROLES, "covariate"))
    if table.kind == gbd.KIND:
        for message in gbd.list_warnings(table):
            warn(message, DataWarning)
    if "population" in options:
        checks.check_counts(frame[options["y"]])
    subject = {name: labels[0] for name, labels in levels.items() if len(labels) == 1}
    return TrendInputs(frame, options, table, subject, method_notes)


def _replace_zero_errors(frame: pd.DataFrame, options: Options) -> tuple[pd.DataFrame, Options, list[str]]:
    """Give constant variance to each series in which the export's standard error is 0 for a positive value."""
    se, y, by = options["se"], options["y"], options.get("by", [])
    is_zero = (frame[se] == 0) & (frame[y] > 0)
    if not is_zero.any():
        return frame, options, []
    series = factorize_groups(frame, by)[0]
    affected = np.unique(series[is_zero])
    is_affected = np.isin(series, affected)
    first = frame.loc[is_zero.idxmax(), by]
    scope = (
        f" for {len(affected):,} series, the first of which is {', '.join(map(str, first))!r}" if by else ""
    )
    warn(
        f"Column {se!r} is 0 or rounded to 0 in row {is_zero.idxmax()}, so it is not used{scope}. If it is rounded, "
        "export more decimals to weight by it.",
        DataWarning,
    )
    if is_affected.all():
        return frame, {name: value for name, value in options.items() if name != "se"}, []
    # On the log scale the weight is (y / se)^2, so se = y gives every row a weight of 1.
    frame = frame.copy(deep=False)
    frame[se] = frame[se].mask(is_affected, 1.0 if "linear" in options else frame[y])
    return (
        frame,
        options,
        [f"Series with a standard error of 0 ({len(affected):,}) were fitted without weights."],
    )


def _resolve_columns(table: Table, arguments: Options) -> Options:
    """Return the options with the file's spelling of each column, and the defaults of a recognised export."""
    export_roles = table.roles
    defaults = {"x": export_roles.x, "y": export_roles.count if "population" in arguments else export_roles.y}
    defaults["se"] = None if "y" in arguments or "population" in arguments else export_roles.se
    options = {role: name for role, name in defaults.items() if name} | arguments
    has_rows = len(table.body.rows) > 0
    if (
        has_rows
        and "y" not in arguments
        and export_roles.count
        and "y" in options
        and table.get_column(options["y"]).is_missing.all()
    ):
        raise OptionError(
            f"Column {options['y']!r} has no values. To model counts, give --y {export_roles.count} --variance poisson."
        )
    if missing_flags := [f"--{role}" for role in ("x", "y") if role not in options]:
        preview = ", ".join(repr(name[:80]) for name in table.names[:30] if name)
        raise OptionError(f"Give {' and '.join(missing_flags)}. The file's columns are {preview}.")
    for role, value in select_options(options, *_NUMERIC_ROLES, *_LABEL_ROLES).items():
        if isinstance(value, str):
            options[role] = table.resolve_name(value)
        else:
            parts = [
                part for name in value for part in ([name] if table.has_column(name) else name.split(","))
            ]
            options[role] = list(dict.fromkeys(map(table.resolve_name, parts)))
    # Repeated measures may also be split or adjusted by their group, and a population may be the weight.
    names = _get_column_names(
        options, "x", "y", "se", "population", "trials", "covariate", "by", "age", "factor"
    )
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"Column {duplicates[0]!r} is named by two options. Give each its own column.")
    return options


def _parse_conditions(table: Table, arguments: Options) -> dict[tuple[str, bool], list[str]]:
    """Return the values of --where by column and by whether they are kept. A column's name may contain "="."""
    conditions = defaultdict(list)
    for condition in arguments.get("where", ()):
        operators = list(re.finditer(r"!=|=", condition))
        column_operators = [match for match in operators if table.has_column(condition[: match.start()])]
        if not column_operators and not re.match(r"[^=]*[^<>!=]!?=", condition):
            raise OptionError(
                f"--where {condition!r} must be like 'sex=Male' or 'sex!=Both'. For years, use --start and --end."
            )
        operator = column_operators[-1] if column_operators else operators[0]
        name = table.resolve_name(condition[: operator.start()])
        conditions[name, operator[0] == "="].append(condition[operator.end() :])
    return conditions


def _parse_limits(arguments: Options, *, dated: bool) -> dict[str, Any]:
    limits = {
        name: parse_x_value(f"--{name}", text, dated=dated)
        for name, text in select_options(arguments, "start", "end").items()
    }
    if len(limits) == 2 and limits["start"] > limits["end"]:
        raise OptionError("--start is after --end. Swap them.")
    return limits


def _select_rows(arguments: Options, table: Table) -> None:
    """Drop totals, and the rows that --where, --start and --end exclude."""
    if (x_name := arguments.get("x", table.roles.x)) is None:
        return
    x_name = table.resolve_name(x_name)
    table.drop_totals([x_name])
    table.filter_rows(_parse_conditions(table, arguments))
    if select_options(arguments, "start", "end") and len(table.body.rows):
        x = table.parse_values(x_name)
        limits = _parse_limits(arguments, dated=x.dtype.kind == "M")
        is_outside = (x < limits.get("start", x)) | (x > limits.get("end", x))
        is_present = ~pd.isna(x)
        if is_present.any() and is_outside[is_present].all():
            flags = " ".join(f"--{name} {arguments[name]}" for name in limits)
            first, last = (
                str(bound).split("T")[0].removesuffix(".0") for bound in np.sort(x[is_present])[[0, -1]]
            )
            raise OptionError(f"{flags} leaves no rows, as {x_name!r} runs from {first} to {last}.")
        table.drop_rows(is_outside)


def parse_x_value(flag: str, text: str, *, dated: bool) -> Any:
    """Parse the value ``text`` of the option ``flag`` as a number or, if ``dated``, as a date."""
    try:
        if dated and re.fullmatch(r"\d{4}-\d\d(-\d\d)?", text):
            return np.datetime64(text)
        if not dated and np.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise OptionError(
        f"{flag} {text!r} must be {'a date such as 2020-03-31' if dated else 'a number'}, as --x is."
    )


def _read_standard(path: Path, options: Options) -> pd.DataFrame:
    try:
        weights = read_table(path, **select_options(options, "decimal", "encoding"))
    except DataError as error:
        raise DataError(f"In {path.name}: {error}") from error
    if any(map(column_parsing.is_number, weights.columns[1:])):
        raise DataError(f"{path.name} starts with a weight. Add a first row of names, such as age,weight.")
    return weights


def standardise_inputs(inputs: TrendInputs) -> TrendInputs:
    """Return ``inputs`` with age-standardised rates and standard errors instead of counts by age."""
    options = inputs.options
    standard = options["standard"]
    if standard.lower() in STANDARDS:
        standard = standard.lower()
    elif os.path.isfile(standard):
        inputs.table.files.append(Path(standard))
        standard = _read_standard(Path(standard), options)
    else:
        raise OptionError(f"--standard {standard!r} is neither a file nor one of {', '.join(STANDARDS)}.")
    by = options.get("by", [])
    keys = [*by, options["x"]]
    columns = options["y"], options["population"], options["age"]
    rates = compute_rates(
        inputs.frame, *columns, standard, keys, series_columns=by, **select_options(options, "per", "level")
    )
    if len(age_ranges := rates["ages"].dropna().unique()) > 1:
        warn(
            f"The rates cover different ages ({', '.join(age_ranges)}), so their levels cannot be compared.",
            DataWarning,
        )
    method_notes = []
    if any(pd.isna(label) or age_groups.is_unknown(label) for label in inputs.frame[options["age"]].unique()):
        method_notes.append(
            "Each rate and its standard error were multiplied by the ratio of all its events to those of known age."
        )
    fit_options = {name: value for name, value in options.items() if name not in ("population", "per")}
    renamed = dict(zip(keys, rates, strict=False))
    fit_options |= {"x": renamed[options["x"]]} | (
        {"by": [*renamed.values()][:-1]} if "by" in options else {}
    )
    # Use the row numbers of rates.csv, whose header is row 1.
    rates.index += 2
    return replace(
        inputs,
        frame=rates,
        options=fit_options | {"y": "rate", "se": "se"},
        method_notes=method_notes,
    )
