"""The options of ``epiknot trend``. The analysis is imported lazily, so that --help is fast."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COLUMN = {"metavar": "COLUMN"}
_COLUMNS = {"metavar": "COLUMN", "multiple": True}
_COUNT = {"type": int, "metavar": "N"}
_NUMBER = {"type": float, "metavar": "NUMBER"}


def _build_choice(*choices: str, metavar: str | None = None) -> dict[str, Any]:
    return {"type": click.Choice(choices, case_sensitive=False), "metavar": metavar}


def _parse_output_directory(context: click.Context, option: click.Parameter, text: str | None) -> Path | None:
    if text is not None and not text.strip():
        raise click.BadParameter("it is empty. Name a directory.")
    return None if text is None else Path(text)


# An option that is not given is not passed on, so the defaults are the library's own.
_SECTIONS: dict[str, list[tuple[str, dict[str, Any], str]]] = {
    "Columns and rows": [
        ("--x", _COLUMN, "The year or date."),
        ("--y", _COLUMN, "The rate, or the count."),
        ("--se", _COLUMN, "The rate's standard error."),
        ("--population --exposure", _COLUMN, "The population, if --y is a count."),
        ("--by", _COLUMNS, "Fit a trend for each value. Repeat it for more columns."),
        (
            "--where",
            {"metavar": "COLUMN=VALUE", "multiple": True},
            "Keep these rows; != leaves them out. May be repeated.",
        ),
        ("--start", {"metavar": "X"}, "The first year or date to use."),
        ("--end", {"metavar": "X"}, "The last year or date to use."),
        (
            "--upper",
            {"metavar": "N|COLUMN"},
            "The largest value that a missing count can have. [from the file]",
        ),
        (
            "--allow-suppressed",
            {"is_flag": True},
            "Leave out suppressed values as if they were missing, which biases the trend.",
        ),
    ],
    "Age standardisation": [
        ("--age", _COLUMN, "The age group. Needs --population and --standard."),
        (
            "--standard",
            {"metavar": "NAME|FILE"},
            "us2000, who, segi, european2013, or a file of age groups and weights.",
        ),
        ("--per", _NUMBER, "The unit of rates made from counts. [100000]"),
    ],
    "Model": [
        (
            "--method",
            _build_choice("joinpoint", "segmented", "okls", metavar="NAME"),
            "joinpoint, segmented or okls. [joinpoint]",
        ),
        ("--linear", {"is_flag": True}, "Model --y itself, not its log: slopes in place of APCs."),
        (
            "--knots",
            {"metavar": "X", "multiple": True},
            "A joinpoint that is known in advance; none is then searched for. Repeat it, or use commas. Not for okls.",
        ),
        ("--n-knots", _COUNT, "A fixed number of joinpoints (knots)."),
        ("--min-knots", _COUNT, "The minimum number to select. [0]"),
        ("--max-knots", _COUNT, "The maximum number to select. [by the series' length]"),
        (
            "--selection",
            {"metavar": "RULE"},
            "joinpoint: wbic, bic, bic3 or permutation [wbic]. segmented: bic3, bic, davies or score [bic3].",
        ),
        ("--alpha", _NUMBER, "The overall level of tests for knots. [0.05]"),
        ("--permutations", _COUNT, "The size of each permutation test."),
        ("--seed", _COUNT, "The seed of permutations and resamples. [0]"),
    ],
    "Joinpoint only": [
        (
            "--preset",
            _build_choice("nci", metavar="NAME"),
            "nci takes the default of NCI's program for every option that is not given.",
        ),
        (
            "--variance",
            _build_choice("constant", "se", "poisson", "nci_poisson", metavar="KIND"),
            "poisson, if --y is a count with no population. nci_poisson keeps NCI's bias in small counts.",
        ),
        ("--rho", {"metavar": "NUMBER|estimate"}, "The AR(1) correlation of the errors."),
        ("--jump", {"metavar": "X"}, "Where a change of coding shifts the level, as in 1998.5."),
        ("--min-from-end", _COUNT, "The minimum number of observations from a joinpoint to an end. [2]"),
        ("--min-between", _COUNT, "The minimum number of observations between joinpoints. [2]"),
        ("--grid-points", _COUNT, "Extra candidate joinpoints between observations. [0]"),
    ],
    "Segmented and OKLS only": [
        (
            "--family",
            {"metavar": "NAME"},
            "normal, poisson, quasipoisson, negative_binomial or binomial. [by the columns given]",
        ),
        ("--covariate", _COLUMNS, "A number to adjust for. May be repeated."),
        ("--factor", _COLUMNS, "A category to adjust for. May be repeated."),
        ("--weights", _COLUMN, "The rows' weights."),
        ("--trials", _COLUMN, "The number of trials behind a binomial --y."),
        ("--groups", _COLUMN, "The cluster identifier of repeated measures."),
        ("--min-points", _COUNT, "The minimum number of values of x in a segment. [2; OKLS 3]"),
        ("--test", {"metavar": "NAME"}, "OKLS: permutation, or the uncalibrated wald. [permutation]"),
    ],
    "Results": [
        (
            "--out",
            {
                "type": click.Path(file_okay=False),
                "callback": _parse_output_directory,
                "metavar": "DIRECTORY",
            },
            "Write report.html, the tables as CSV, and the figures here.",
        ),
        (
            "--ci",
            _build_choice("averaged", "empirical", "parametric", metavar="KIND"),
            "averaged (over joinpoint models), empirical (resampled) or parametric (instant). "
            "[averaged for joinpoint without --preset, else empirical]",
        ),
        ("--level", _NUMBER, "The level of the intervals. [0.95]"),
        ("--resamples", _COUNT, "The number of draws or resamples behind an interval."),
        ("--aapc-last", _COUNT, "Also average the change over the last N observations."),
        ("--aapc-range", {"nargs": 2, "multiple": True, "metavar": "X X"}, "Also average it between these."),
        (
            "--figures",
            _COUNT,
            "Draw the first N series. [all, or none if there are over 60]",
        ),
        ("--csv", {"is_flag": True}, "Print the segments as CSV, with every digit."),
        ("--threads", _COUNT, "How many cores to use. [all]"),
    ],
    "Reading the file": [
        ("--sheet", {"metavar": "NAME"}, "The workbook's sheet."),
        ("--decimal", _build_choice(".", ","), "The decimal mark, if the file does not show it."),
        (
            "--missing",
            {"metavar": "TEXT", "multiple": True},
            "One more code for a missing number, as in -99.",
        ),
        ("--encoding", {"metavar": "NAME"}, "Needed unless UTF-8, UTF-16 or Windows-1252."),
        ("--delimiter", {"metavar": "CHARACTER"}, "Needed unless a comma, semicolon, tab or bar."),
        ("--dictionary", {"type": _FILE}, "SEER*Stat's .dic file, if it has another name."),
        ("--keep-partial", {"is_flag": True}, "Keep a CDC WONDER year that is not over."),
    ],
}
_EXAMPLES = """\b
Examples:
  epiknot trend rates.csv --x year --y rate --se se --by sex --out results
  epiknot trend wonder.txt --out results
  epiknot trend deaths.xlsx --x year --y deaths --population pop \\
      --age age --standard who

The exit status is 0 on success, 1 for an error in the data or the output directory, and 2 for invalid options.
"""


class _SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {param.opts[0]: param.get_help_record(ctx) for param in self.params}
        for title, entries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([row for flags, *_ in entries if (row := records[flags.split()[0]])], 22)


def _add_options(command: Callable[..., None]) -> Callable[..., None]:
    for entries in reversed(_SECTIONS.values()):
        for flags, settings, text in reversed(entries):
            command = click.option(*flags.split(), help=text, **settings)(command)
    return command


@click.command(cls=_SectionedCommand, epilog=_EXAMPLES)
@click.argument("file", type=_FILE)
@_add_options
@click.pass_context
def trend(context: click.Context, /, **options: Any) -> None:
    """Estimate when the trend of the rates in FILE changed, and by how much.

    FILE is a CSV, TSV, Excel or Parquet table. For an export of CDC WONDER, SEER*Stat or GBD, the columns need not
    be named. Defaults are in brackets.
    """
    from epiknot.cli.trend_analysis import run_analysis

    arguments = {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }
    run_analysis(context, arguments)
