"""Escapes for characters that are invalid in XML or that a terminal would interpret."""

import re

# Control characters except the line feed, line separators, bidirectional overrides, surrogates and noncharacters.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: str) -> str:
    """Return ``text`` with each unprintable character as its Python escape sequence. Line feeds are kept."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
