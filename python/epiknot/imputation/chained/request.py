"""The arguments of a chained imputation, with their column names resolved."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.distributions.families import get_family
from epiknot.errors import DataError, OptionError, SizeError
from epiknot.formulas import get_column_names
from epiknot.imputation.completion import IncompleteData
from epiknot.validation import as_list, validate_float

DONOR_METHODS = ("residual", "pmm")
CATEGORICAL_METHODS = ("logistic", "multinomial", "ordinal")
_MAX_SCENARIO_COUNT = 1000


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainRequest:
    """What the caller asked for. Each mapping is keyed by a column's name as text."""

    data: IncompleteData
    """The caller's frame, with an empty column for each new derived column."""
    frame: pd.DataFrame
    """The columns that may be read, in canonical dtypes."""
    new_names: tuple[str, ...]
    default_method: str | None
    methods: Mapping[str, str]
    formulas: Mapping[str, Any]
    derived: Mapping[str, Any]
    lower: Mapping[str, Any]
    upper: Mapping[str, Any]
    where: Mapping[str, Any]
    deltas: Mapping[str, Any]
    survival: list[Any]
    groups: str | None
    by: list[str]
    exclude: list[str]


def read_request(data: Any, arguments: Mapping[str, Any]) -> ChainRequest:
    """Validate the column names and the methods in ``arguments``, the keyword arguments of ``impute_chained``."""
    snapshot = IncompleteData.from_data(data, [])
    labels = list((snapshot.frame if snapshot.native is None else snapshot.native).columns)
    header = pd.DataFrame(columns=pd.Index(labels, dtype=object, tupleize_cols=False))

    def resolve_names(value: Any) -> list[str]:
        names = [] if value is None else list(value) if pd.api.types.is_list_like(value) else [value]
        return [str(frames.get_label(header, name)) for name in names]

    derived = _read_mapping("derived", arguments["derived"])
    known_names = set(map(str, labels))
    new_names = tuple(name for name in derived if name not in known_names)
    default_method = arguments["methods"] if isinstance(arguments["methods"], str) else None
    mappings = {
        name: _read_mapping(
            name, None if name == "methods" and default_method is not None else arguments[name]
        )
        for name in ("methods", "formulas", "lower", "upper", "where", "deltas")
    }
    exclude, by, groups = (resolve_names(arguments[name]) for name in ("exclude", "by", "groups"))
    if len(groups) > 1:
        raise OptionError(f"groups={arguments['groups']!r} must be one column.")
    for argument, mapping in (mappings | {"derived": derived}).items():
        for name in mapping:
            if name not in new_names:
                frames.get_label(header, name)
            if name in (*exclude, *by, *groups) or (argument != "derived" and name in derived):
                role = "derived=" if argument != "derived" and name in derived else "exclude=, by= or groups="
                raise OptionError(f"Column {name!r} is in {argument}= and in {role}. Remove it from one.")
    mappings["methods"] = {name: _read_method(method) for name, method in mappings["methods"].items()}
    survival = [] if arguments["survival"] is None else as_list("survival", arguments["survival"])
    sources = [value for mapping in (derived, *mappings.values()) for value in mapping.values()]
    texts = [value[0] if isinstance(value, tuple) and value else value for value in (*sources, *survival)]
    named = {*by, *groups, *get_column_names(texts), *(text for text in texts if isinstance(text, str))}
    used = [label for label in labels if str(label) not in exclude or str(label) in named]
    if repeated := [name for name, count in Counter(map(str, used)).items() if count > 1]:
        raise DataError(f"The data have several columns called {repeated[0]!r}. Rename or drop all but one.")
    snapshot = snapshot.add_empty_columns(new_names)
    frame = frames.as_frame(snapshot.to_native(), columns=[*used, *new_names])
    return ChainRequest(
        data=snapshot if snapshot.native is None else IncompleteData(frame, snapshot.native),
        frame=frame,
        new_names=new_names,
        default_method=None if default_method is None else _read_method(default_method),
        derived=derived,
        survival=survival,
        groups=groups[0] if groups else None,
        by=by,
        exclude=exclude,
        **mappings,
    )


def list_scenarios(deltas: Mapping[str, Any]) -> dict[Any, dict[str, float]]:
    """Return each combination of the deltas that are lists, keyed by their values. The key is () if none is a list."""
    grids = {name: as_list(f"deltas[{name!r}]", value) for name, value in deltas.items()}
    if np.prod([float(len(grid)) for grid in grids.values()]) > _MAX_SCENARIO_COUNT:
        raise SizeError(f"deltas= has over {_MAX_SCENARIO_COUNT:,} combinations. Use a coarser grid.")
    numbers = [[validate_float(f"deltas[{name!r}]", value) for value in grid] for name, grid in grids.items()]
    varying = [name for name, value in deltas.items() if np.iterable(value)]
    scenarios = {}
    for values in itertools.product(*numbers):
        scenario = dict(zip(grids, values, strict=True))
        key = tuple(scenario[name] for name in varying)
        scenarios[key[0] if len(key) == 1 else key] = scenario
    return scenarios


def _read_mapping(argument: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise OptionError(f"{argument}={value!r:.60} must be a dict whose keys are column names.")
    return {str(name): item for name, item in value.items()}


def _read_method(method: Any) -> str:
    if isinstance(method, str) and method in (*DONOR_METHODS, *CATEGORICAL_METHODS):
        return method
    try:
        return get_family(method).name
    except OptionError as error:
        raise OptionError(
            f"The method {method!r} is not known. Use {', '.join((*DONOR_METHODS, *CATEGORICAL_METHODS))}, or a "
            "family of ek.gamlss such as normal or weibull."
        ) from error
