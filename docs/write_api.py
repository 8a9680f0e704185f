"""Writes api.md from the public signatures and docstrings: ``python docs/write_api.py``."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import epiknot as ek

_GLUE = "\0"
"""Stands for a space at which no line may break."""
PAGE = Path(__file__).with_name("api.md")
AREAS = {
    "Trends": r"trend|joinpoint|segmented|rates",
    "GAMLSS and selection models": r"gamlss|copula|families|impute$|univariate|tau_sensitivity",
    "Draws and pooling": r"imputed|impute_chained|pooled|truncated",
    "Joint models": r"joint|pattern_mixture|sensitivity_study|tipping_point",
    "Files": r"readers",
    "Reports": r"report",
    "Data sets": r"datasets",
    "Threads and clusters": r"parallel",
}
"""Each section's title, and a pattern for the modules that define its names."""
INTRODUCTION = """# API reference

Every name is an attribute of `epiknot`, but for those of `epiknot.datasets`. [Conventions](conventions.md) covers what
all calls share, and the errors. `python docs/write_api.py` writes this page from the docstrings."""


def convert_to_markdown(docstring: str) -> str:
    """A NumPy-style docstring, with its parameters as a list."""
    text = re.sub(r":\w+:`", "`", docstring).replace("``", "`")
    body, *sections = re.split(r"^(\w+)\n-{3,}\n", text, flags=re.M)
    blocks = [body.strip()]
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        entries = re.findall(r"^(\S.*)\n((?: {4}.*\n?)+)", section, flags=re.M)
        if title in ("Parameters", "Attributes"):
            blocks.append(
                "\n".join(
                    format_item(", ".join(f"`{n}`" for n in names.split(", ")), description)
                    for names, description in entries
                )
            )
        else:
            blocks.append(textwrap.fill(f"{title}: {' '.join(section.split())}", 120))
    return "\n\n".join(blocks)


def format_item(name: str, description: str) -> str:
    line = f"- {name}: {description}" if description else f"- {name}"
    return textwrap.fill(" ".join(line.split()), 120, subsequent_indent="  ", break_on_hyphens=False)


def format_signature(name: str, function: Any) -> str:
    """The call as it is written, without types."""
    parts: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        text = str(parameter.replace(annotation=parameter.empty))
        parts.append(
            text.replace(" ", _GLUE) if len(text) < 50 and "<" not in text else f"{parameter.name}=..."
        )
    return f"{name}({', '.join(part for part in parts if part != 'self')})"


def get_field_docstrings(kind: type) -> dict[str, str]:
    """The strings that follow a class's fields in its source."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
    return {
        field.target.id: note.value.value
        for field, note in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr)
    }


def format_members(kind: type) -> Iterator[str]:
    """A class's public fields, properties and methods, its bases' among them."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("epiknot")]
    notes = {name: note for base in reversed(bases) for name, note in get_field_docstrings(base).items()}
    headings = re.findall(r"^([\w, ]+)\n {4}", inspect.getdoc(kind) or "", flags=re.M)
    listed = {name for heading in headings for name in heading.split(", ")}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if not field.name.startswith("_") and field.name in notes.keys() - listed:
            yield format_item(f"`{field.name}`", convert_to_markdown(notes[field.name]))
    names = dict.fromkeys(name for base in bases for name in vars(base) if not name.startswith("_"))
    members_by_name = {name: inspect.getattr_static(kind, name) for name in names}
    for name, member in members_by_name.items():
        if isinstance(member, property | cached_property) and name not in listed:
            yield format_item(f"`{name}`", convert_to_markdown(inspect.getdoc(member) or ""))
    for name, member in members_by_name.items():
        if inspect.isfunction(member) or isinstance(member, classmethod):
            first, *rest = convert_to_markdown(inspect.getdoc(getattr(kind, name)) or "").split("\n\n")
            yield format_item(f"`{format_signature(name, getattr(kind, name))}`", first)
            yield from ("\n" + textwrap.indent(block, "  ") + "\n" for block in rest)


def format_entry(name: str, value: Any) -> str:
    blocks = [f"### {name}"]
    is_result = inspect.isclass(value) and hasattr(value, "summary") and name != "Imputed"
    if not is_result:
        blocks.append(
            f"```text\n{textwrap.fill(format_signature(name, value), 110, subsequent_indent='    ')}\n```"
        )
    blocks.append(convert_to_markdown(inspect.getdoc(value) or ""))
    if inspect.isclass(value):
        blocks.append("\n".join(format_members(value)))
    return "\n\n".join(filter(None, blocks))


def format_page() -> str:
    contents, sections = [], []
    public = {name: getattr(module, name) for module in (ek, ek.datasets) for name in module.__all__}
    for title, pattern in AREAS.items():
        values_by_name = {
            name: value
            for name, value in public.items()
            if re.search(pattern, getattr(value, "__module__", ""))
        }
        names = sorted(values_by_name, key=lambda name: (inspect.isclass(values_by_name[name]), name))
        contents.append(format_item(title, ", ".join(f"[{name}](#{name.lower()})" for name in names)))
        sections += [f"## {title}", *(format_entry(name, values_by_name[name]) for name in names)]
    return re.sub(
        r"\n{3,}", "\n\n", "\n\n".join([INTRODUCTION, "\n".join(contents), *sections]) + "\n"
    ).replace(_GLUE, " ")


if __name__ == "__main__":
    PAGE.write_text(format_page(), encoding="utf-8")
