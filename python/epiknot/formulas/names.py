"""Column names in formula text: quoting, finding and replacing them, without parsing the formula.

Python and formulaic each normalize or reject some names. So they see only safe names, which are ASCII
identifiers that encode the bytes of the real ones.
"""

import keyword
import re
from collections.abc import Callable
from typing import Any

STRING_LITERAL = r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """
"""A verbose regular expression."""
_NAME_CHARACTER = r"(?:\w|[^\s\x00-\x7f])"
_TOKEN = re.compile(
    rf"""
    `(?P<quoted>(?:[^`\\]|\\.)*)`
    | {STRING_LITERAL}
    | (?<=[)\]`"'])\.[\w.]*                                                     # an attribute of a value
    | (?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?!{_NAME_CHARACTER}|\.)         # a number
    | (?P<bare>\.?{_NAME_CHARACTER}(?:{_NAME_CHARACTER}|\.)*)(?P<suffix>\s*(?:\(|=(?!=)))?
    """,
    re.VERBOSE | re.DOTALL,
)
_RESERVED_WORDS = frozenset({"and", "or", "not", "in", "is", "if", "else", "True", "False", "None"})
_MODULES = frozenset({"np", "contr"})
_METHOD = re.compile(r"(?<=.)(?:\.str)?\.\w*$")
_ESCAPE = re.compile(r"\\([`\\])")
_SAFE_NAME = re.compile(r"_column_((?:[0-9a-f]{2})*)_")


def quote(name: Any) -> str:
    """Return a column name as it must be written in a formula."""
    text = str(name)
    return text if text.isascii() and _is_identifier(text) else add_backticks(text)


def add_backticks(name: str) -> str:
    """Return ``name`` in backticks, with its own backticks and backslashes escaped as in R."""
    escaped = name.replace("\\", "\\\\").replace("`", "\\`")
    return f"`{escaped}`"


def replace_names(text: str, replace: Callable[[str], str]) -> str:
    """Return ``text`` with ``replace(name)`` substituted for each column name, quoted or not.

    As in R, a dot is part of a name: ``surv.time`` is one column. Only a call, such as ``age.clip(0, 90)``,
    ends in a method. String literals, functions, keyword arguments and ``np.`` attributes are unchanged.
    """

    def replace_token(token: re.Match[str]) -> str:
        if token["quoted"] is not None:
            return replace(_ESCAPE.sub(r"\1", token["quoted"]))
        name, suffix = token["bare"], token["suffix"]
        if name is None or name in _RESERVED_WORDS or ("." in name and name.partition(".")[0] in _MODULES):
            return token[0]
        if suffix is None:
            return replace(name)
        if suffix.endswith("(") and (method := _METHOD.search(name)):
            return replace(name[: method.start()]) + method[0] + suffix
        return token[0]

    return _TOKEN.sub(replace_token, text)


def find_names(text: str) -> list[str]:
    """Return the distinct column names in ``text``, in order of appearance."""
    names: dict[str, str] = {}
    replace_names(text, lambda name: names.setdefault(name, ""))
    return list(names)


def encode_names(text: str) -> str:
    """Return ``text`` with a safe name for each column name."""
    return replace_names(text, lambda name: f"_column_{name.encode(errors='surrogatepass').hex()}_")


def decode_name(safe_name: str) -> str | None:
    """Return the column name that ``safe_name`` encodes, or None if it is any other identifier."""
    match = _SAFE_NAME.fullmatch(safe_name)
    return None if match is None else bytes.fromhex(match[1]).decode(errors="surrogatepass")


def decode_names(text: str) -> str:
    """Return ``text`` with the column name for each safe name, in backticks unless it is an identifier."""

    def decode_match(match: re.Match[str]) -> str:
        name = str(decode_name(match[0]))
        is_module = name in _MODULES and text.startswith(".", match.end())
        return name if _is_identifier(name) and not is_module else add_backticks(name)

    return _SAFE_NAME.sub(decode_match, text)


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
