"""Find coefficients by their labels, or by the formula term that they encode."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from epiknot.errors import OptionError
from epiknot.pooling.state import PooledState

_MAX_LISTED_COUNT = 12
# A level may contain brackets and colons, as in age[T.(40, 50]], so it ends only where a factor can end.
_LEVEL = re.compile(r"\[.*?\](?=:|$)", re.DOTALL)


def get_labels(state: PooledState) -> list[Any]:
    """Return each quantity's ``term``, or else its last identifying column, or else its index."""
    if not state.names:
        return list(range(state.estimates.shape[1]))
    return list(state.names.get("term", list(state.names.values())[-1]))


def split_factors(label: str) -> list[str]:
    """Return the factors of a term or coefficient without levels: C(a) and x from ``C(a)[T.2]:x``."""
    factors = [""]
    depth = position = 0
    while position < len(label):
        character = label[position]
        if depth == 0 and (level := _LEVEL.match(label, position)):
            position = level.end()
            continue
        if depth == 0 and character == ":":
            factors.append("")
        else:
            depth += (character == "(") - (character == ")")
            factors[-1] += character
        position += 1
    return factors


def normalise_term(term: str) -> tuple[str, ...]:
    """Return a key of ``term`` that ignores spaces, quoting and the order of an interaction's factors."""
    return tuple(sorted(re.sub(r"[\s`]", "", factor).replace("'", '"') for factor in split_factors(term)))


def select_part(state: PooledState, part: str | None) -> dict[int, Any]:
    """Return the label of each quantity in ``part``, by index. None selects every part."""
    labels = dict(enumerate(get_labels(state)))
    if part is None:
        return labels
    parts = list(state.names.get("part", ()))
    if not isinstance(part, str) or part not in parts:
        raise OptionError(f"part={part!r} is not one of the parts {list(dict.fromkeys(parts))}.")
    return {index: label for index, label in labels.items() if parts[index] == part}


def find_term_indices(labels: Mapping[int, Any], term: str) -> list[int]:
    """Return the indices of the coefficients labelled ``term``, or else of all those that encode it."""
    if indices := [index for index, label in labels.items() if str(label) == term]:
        return indices
    # A name with a level denotes one coefficient, and never the other levels of its term.
    if ":".join(split_factors(term)) == term:
        key = normalise_term(term)
        if indices := [index for index, label in labels.items() if normalise_term(str(label)) == key]:
            return indices
    terms = [":".join(split_factors(str(label))) for label in labels.values()]
    raise OptionError(f"{term!r} is not a term or coefficient. The terms are {_format_names(terms)}.")


def find_coefficient_index(state: PooledState, labels: Mapping[int, Any], name: Any) -> int:
    """Return the index of the one coefficient called ``name``, which is a label or a row of ``vcov()``'s index."""
    indices = [index for index, label in labels.items() if label == name]
    if not indices and isinstance(name, tuple):
        indices = np.flatnonzero([key == name for key in zip(*state.names.values(), strict=True)]).tolist()
    if not indices:
        raise OptionError(f"{name!r} is not one of the coefficients {_format_names(list(labels.values()))}.")
    if len(indices) > 1:
        example = tuple(column[indices[0]] for column in state.names.values())
        raise OptionError(f"{len(indices)} coefficients are called {name!r}. Name one as in {example!r}.")
    return indices[0]


def _format_names(names: list[Any]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(map(repr, distinct[:_MAX_LISTED_COUNT])) + ", ..." * (len(distinct) > _MAX_LISTED_COUNT)
