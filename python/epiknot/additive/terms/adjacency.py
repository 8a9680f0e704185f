"""The adjacency graph of areas, from an edge table, a mapping, a GAL file or a libpysal weights object."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, DataWarning, warn
from epiknot.frames import IndexArray


@dataclass(frozen=True)
class AdjacencyGraph:
    """The area labels, and each undirected edge once, with the larger index first."""

    areas: pd.Index
    edges: IndexArray
    lists_islands: bool

    def align_labels(self, data_labels: pd.Index, variable: str) -> AdjacencyGraph:
        """Return the graph relabelled with ``data_labels``. Areas that an edge table lacks are added as islands."""
        indices = match_labels(self.areas, data_labels)
        absent = data_labels[indices < 0]
        preview = ", ".join(repr(frames.to_python_scalar(area)) for area in absent[:5])
        if len(absent) > 5:
            preview += ", ..."
        if len(absent) and (self.lists_islands or 2 * len(absent) > len(data_labels)):
            raise DataError(
                f"Column {variable!r} has {len(absent):,} areas that are not in neighbours ({preview}), whose "
                f"areas look like {frames.to_python_scalar(self.areas[0])!r}. Correct the labels, or list an island "
                "with no neighbours."
            )
        if len(absent):
            warn(
                f"Column {variable!r} has {len(absent):,} areas that are in no pair of neighbours ({preview}). "
                "They are taken to be islands. Pair an island with itself to confirm that.",
                DataWarning,
            )
        labels = self.areas.to_numpy(dtype=object, copy=True)
        labels[indices[indices >= 0]] = data_labels[indices >= 0]
        return replace(self, areas=pd.Index([*labels, *absent], tupleize_cols=False))

    def compute_component_sizes(self) -> IndexArray:
        """Return the size of each area's connected component."""
        roots = np.arange(len(self.areas))
        while not np.array_equal(*(edge_roots := roots[self.edges.T])):
            np.minimum.at(roots, edge_roots.max(axis=0), edge_roots.min(axis=0))
            while not np.array_equal(roots[roots], roots):
                roots = roots[roots]
        return np.bincount(roots)[roots]


def match_labels(levels: pd.Index, labels: Any) -> IndexArray:
    """Return the index of each label in ``levels``, or -1. Without an exact match, 7, 7.0 and "07" are equal."""
    labels = pd.Index(np.asarray(labels), tupleize_cols=False)
    indices = levels.get_indexer(labels).astype(np.int64)
    if (indices < 0).any():
        positions = pd.Series(np.arange(len(levels)), index=[_normalise_label(label) for label in levels])
        unique = positions[~positions.index.duplicated(keep=False)].to_dict()
        indices[indices < 0] = [unique.get(_normalise_label(label), -1) for label in labels[indices < 0]]
    return indices


def _normalise_label(label: Any) -> str:
    text = str(label).strip()
    if isinstance(label, Integral):
        return str(int(label))
    if isinstance(label, Real) and float(label).is_integer():
        return str(int(float(label)))
    return str(int(text)) if text.isdecimal() and len(text) < 100 else text


def read_graph(neighbours: Any) -> AdjacencyGraph:
    """Return the undirected graph of ``neighbours``. An edge may be listed in either direction or both."""
    if isinstance(neighbours, AdjacencyGraph):
        return neighbours
    if isinstance(neighbours, str | os.PathLike):
        neighbours = _read_gal(Path(neighbours))
    elif not hasattr(neighbours, "columns"):
        neighbours = getattr(neighbours, "neighbors", neighbours)
    if isinstance(neighbours, Mapping | pd.Series):
        pairs = [
            (area, other)
            for area, adjacent in neighbours.items()
            for other in (area, *_validate_neighbour_list(area, adjacent))
        ]
        table = pd.DataFrame(pairs, columns=["a", "b"], dtype=object)
    elif isinstance(neighbours, np.ndarray | list | tuple | set):
        table = pd.DataFrame(list(neighbours))
    else:
        table = frames.as_frame(neighbours, "neighbours")
    if table.shape[1] != 2 or table.isna().all(axis=None):
        raise DataError(
            f"neighbours has {table.shape[0]:,} rows and {table.shape[1]:,} columns. Give two columns, with "
            "a pair of adjacent areas in each row, or a mapping from each area to its neighbours."
        )
    endpoints = pd.concat([table.iloc[:, side].astype(object) for side in (0, 1)]).infer_objects()
    try:
        codes, areas = pd.factorize(endpoints, sort=True)
    except TypeError:
        raise DataError("neighbours must hold one label, such as a number or a name, in each cell.") from None
    endpoint_codes = codes.reshape(2, -1)
    larger, smaller = endpoint_codes.max(axis=0), endpoint_codes.min(axis=0)
    edge_keys = np.unique((larger * len(areas) + smaller)[(smaller >= 0) & (larger > smaller)])
    edges = np.column_stack(np.divmod(edge_keys, len(areas))).astype(np.int64)
    return AdjacencyGraph(pd.Index(areas), edges, lists_islands=isinstance(neighbours, Mapping | pd.Series))


def _validate_neighbour_list(area: Any, adjacent: Any) -> Iterable[Any]:
    if isinstance(adjacent, str | pd.DataFrame) or not isinstance(adjacent, Iterable):
        raise DataError(
            f"neighbours[{area!r}] is a {type(adjacent).__name__}. Give a list of that area's neighbours; "
            f"or, if it is a whole map, name it in the term, as in mrf(area, map={area!r})."
        )
    return adjacent


def _read_gal(path: Path) -> dict[str, list[str]]:
    """Parse a header with the number of areas, then each area's label, neighbour count and neighbours."""
    try:
        header, _, body = path.read_text(encoding="utf-8-sig").strip().partition("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read neighbours from {str(path)!r} as a UTF-8 GAL file: {error}.") from error
    tokens, fields, adjacent, index = body.split(), header.split(), {}, 0
    header_count = "".join(fields[1:2] or fields)
    while index + 1 < len(tokens) and tokens[index + 1].isdecimal() and len(tokens[index + 1]) < 10:
        end = index + 2 + int(tokens[index + 1])
        adjacent[tokens[index]], index = tokens[index + 2 : end], end
    if (
        index != len(tokens)
        or str(len(adjacent)) != header_count
        or not set().union(*adjacent.values()) <= set(adjacent)
    ):
        raise DataError(
            f"{str(path)!r} is not a complete GAL file: its header gives {header_count[:20]!r} areas, and "
            f"{len(adjacent):,} could be read. For a table of pairs, pass a data frame."
        )
    return adjacent
