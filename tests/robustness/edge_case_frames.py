"""Awkward frames: other ways to store the same values, and damage to them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

ODD_NAMES = [
    *[
        "Crude Rate",
        "2020",
        "âge (ans)",
        "a:b",
        "x~y",
        "class",
        "log",
        "C",
        "I",
        "np",
        "50% +",
        "it's",
        '"q"',
    ],
    *[
        "{x}",
        "#n",
        " padded ",
        "a.b",
        "a-b",
        "死亡",
        "<b>",
        "$x$",
        "estimate",
        "lower",
        "Intercept",
        "index",
        0,
        1,
        7,
    ],
    *["CD4+", "CD4-", "kg/m\u00b2", "\u00b5g", "a`b", "a\\", "value(x)", "t > 2", "^a$", "*", "Treatment"],
]


def _make_strided(values):
    return pd.Series(np.repeat(values.to_numpy(), 2)[::2], copy=False)


def _read_only(values):
    array = values.to_numpy().copy()
    array.flags.writeable = False
    return pd.Series(array, copy=False)


def _convert_to_arrow(values):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, from_pandas=True)))


def _arrow_dictionary(values):
    """Encode with the levels sorted, as text is."""
    array = pa.array(values.astype("category"), from_pandas=True)
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def _unused_category(values):
    return values.astype(pd.CategoricalDtype([*sorted(values.dropna().unique()), "~never seen"]))


_ANY = {"as it is": lambda values: values, "nullable": pd.Series.convert_dtypes, "arrow": _convert_to_arrow}
_NUMBER = _ANY | {
    "strided": _make_strided,
    "read-only": _read_only,
    "object": lambda values: values.astype(object),
}
STORAGE = {
    "f": _NUMBER | {"float32": lambda values: values.astype("float32")},
    "i": _NUMBER
    | {
        "smallest": lambda values: pd.to_numeric(values, downcast="integer"),
        "float": lambda values: values.astype(float),
    },
    "b": _NUMBER,
    "O": _ANY
    | {
        "object": lambda values: values.astype(object),
        "categorical": lambda values: values.astype("category"),
        "dictionary": _arrow_dictionary,
        "unused category": _unused_category,
    },
}


def get_storage_variants(values):
    """The other types that hold a column's values exactly."""
    is_not_categorical = not isinstance(values.dtype, pd.CategoricalDtype)
    return STORAGE.get(values.dtype.kind if is_not_categorical else None, {"as it is": _ANY["as it is"]})


def _relabel(make):
    return lambda frame: frame.set_axis(make(len(frame)))


CONTAINERS = {
    "as it is": lambda frame: frame,
    "repeated labels": _relabel(lambda n: np.arange(n) % 3),
    "falling labels": _relabel(lambda n: np.arange(n)[::-1]),
    "two levels of labels": _relabel(lambda n: pd.MultiIndex.from_arrays([["a"] * n, np.arange(n) // 2])),
    "a view of every other row": lambda frame: frame.iloc[np.repeat(np.arange(len(frame)), 2)].iloc[::2],
    "unused columns": lambda frame: frame.assign(unused=np.nan, unread=[[]] * len(frame), endless=np.inf),
    "polars": lambda frame: pl.from_pandas(frame.rename(columns=str)),
    "lazy polars with a struct": lambda frame: (
        pl.from_pandas(frame.rename(columns=str)).lazy().with_columns(unused=pl.struct(pl.first()))
    ),
    "arrow": lambda frame: pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False),
    "mapping": lambda frame: dict(frame.items()),
}


def set_cells(frame, name, rows, value):
    """A copy with `value` in these rows of a column."""
    values = frame[name]
    numeric = values.dtype.kind in "fi" and not isinstance(value, str)
    values = values.astype(float if numeric else object)
    values.iloc[rows] = value
    return frame.assign(**{name: values})


def _select_numeric(frame):
    return list(frame.select_dtypes("number").columns)


def _make_collinear(frame, name, row):
    others = [other for other in _select_numeric(frame) if other != name] or [name]
    return frame.assign(**{name: 2 * frame[others[row % len(others)]]})


def _scale_by(factor):
    return lambda frame, name, _: frame.assign(
        **{name: frame[name] * factor} if name in _select_numeric(frame) else {}
    )


# Each takes a frame, one of its columns and one of its rows.
DAMAGE = {
    "one row": lambda frame, _, row: frame.iloc[[row]],
    "three rows": lambda frame, _, row: frame.iloc[max(row - 2, 0) : row + 1],
    "a dozen rows": lambda frame, _, row: frame.iloc[max(row - 11, 0) : row + 1],
    "one row many times": lambda frame, _, row: frame.iloc[[row] * len(frame)],
    "every row twice": lambda frame, *_: pd.concat([frame, frame]),
    "constant": lambda frame, name, row: frame.assign(**{name: frame[name].iloc[row]}),
    "all zero": lambda frame, name, _: frame.assign(**{name: 0.0}),
    "all missing": lambda frame, name, _: frame.assign(**{name: np.nan}),
    "collinear": _make_collinear,
    "negated": _scale_by(-1),
    "huge": _scale_by(1e300),
    "tiny": _scale_by(1e-300),
    "one zero": lambda frame, name, row: set_cells(frame, name, row, 0),
    "one wild value": lambda frame, name, row: set_cells(frame, name, row, 1e9),
    "one word": lambda frame, name, row: set_cells(frame, name, row, "n/a"),
    "lists": lambda frame, name, _: frame.assign(**{name: [[1, 2]] * len(frame)}),
    "dates": lambda frame, name, _: frame.assign(**{name: pd.date_range("2000-01-01", periods=len(frame))}),
    "complex": _scale_by(1j),
    "the column twice": lambda frame, name, _: pd.concat([frame, frame[[name]]], axis=1),
    "no such column": lambda frame, name, _: frame.drop(columns=name),
}
