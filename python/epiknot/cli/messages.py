"""Translation of the library's errors and warnings into the command's option names and exit statuses."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from epiknot.errors import EpiknotError, EpiknotWarning, FormulaError, OptionError
from epiknot.printable import escape_unprintable

# The fitting function's argument name for each option that is passed to it.
FIT_ARGUMENTS = {
    name: name
    for name in (
        *("se", "per", "by", "weights", "trials", "groups", "variance", "family", "rho", "jump"),
        *("upper", "preset", "knots"),
        *("n_knots", "min_knots", "max_knots", "selection", "test", "alpha", "permutations", "resamples"),
        *("min_from_end", "min_between", "grid_points", "min_points"),
    )
} | {"population": "exposure", "seed": "rng"}
_PHRASES = {
    "log=False": "--linear",
    "leave out log()": "use --linear",
    "Convert it with pandas.to_datetime(column, format='%Y%m')": "Write the dates like 2020-03",
    "Convert it with pandas.to_datetime(column, format='%Y%m%d')": "Write the dates like 2020-03-31",
    "keep_partial=True": "--keep-partial",
    "use aapc(start, end)": "use --aapc-range",
    "use segmented(family='poisson')": "use --method segmented --family poisson",
    "use segmented": "use --method segmented",
    "Use segmented": "Use --method segmented",
    "a period in which nothing is suppressed": "a period in which nothing is suppressed (--start and --end)",
    "; see .failures": "",
    "make it missing (NaN)": "leave it blank",
    "combine the frames with pandas.concat": "run the command on each",
    "The range must": "The range of --aapc-range or --aapc-last must",
}
# A phrase, a quoted value of the user's, a keyword argument, or an argument's name such as max_knots.
_MESSAGE_PART = re.compile(
    "|".join(map(re.escape, _PHRASES))
    + r"""|(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\b(?P<keyword>[a-z_]+)=|\b(?P<identifier>[a-z]+_[a-z_]+)\b"""
)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def translate_message(context: click.Context, message: str) -> str:
    """Return ``message`` with options for argument names (by= becomes --by). Quoted text is unchanged."""
    flags = {str(param.name): param.opts[0] for param in context.command.params}
    flags |= {argument: format_flag(name) for name, argument in FIT_ARGUMENTS.items()}

    def replace_match(match: re.Match[str]) -> str:
        if match["keyword"] in flags:
            return flags[match["keyword"]] + (" " if re.match(r"[\w'\"\[-]", message[match.end() :]) else "")
        if match["identifier"] in flags:
            return flags[match["identifier"]]
        return _PHRASES.get(match[0], match[0])

    return escape_unprintable(_MESSAGE_PART.sub(replace_match, message))


@contextmanager
def translate_exceptions(context: click.Context, notes: list[str]) -> Iterator[None]:
    """Raise epiknot's errors as click's, and print each distinct warning once and append it to ``notes``."""

    def record_warning(message: Any, category: type[Warning], *location: Any) -> None:
        text = translate_message(context, str(message))
        if "missing from font" in text:
            text = "The PNG figures' font lacks some letters of the labels. The report and the SVG figures have them."
        if text not in notes:
            notes.append(text)
            click.echo(f"Note: {text}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", EpiknotWarning)
        warnings.showwarning = record_warning  # type: ignore[assignment]
        try:
            yield
        except (OptionError, FormulaError) as error:
            raise click.UsageError(translate_message(context, str(error)), context) from error
        except EpiknotError as error:
            raise click.ClickException(translate_message(context, str(error))) from error
        except MemoryError as error:
            raise click.ClickException(
                "The job ran out of memory. Split the file, or fit fewer series."
            ) from error
