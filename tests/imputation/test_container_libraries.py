"""Completed data sets are the same from pandas, polars and Arrow."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import epiknot as ek

CONVERTERS = {
    "arrow": lambda table: table,
    "chunked": lambda table: pa.concat_tables([table[:2], table[2:]]),
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "pandas_arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
NUMBERS, CODES, LEVELS = [[50.1, 52.75], [1.0, 2.0]], [[0, 1], [1, 1]], ("no", "yes")
LABELS = ["yes", None, "yes", None]
# The incomplete column, the imputed values, their levels, and the first completed column.
COLUMNS = {
    "float64": (pa.array([48.0, None, 51.0, np.nan]), NUMBERS, None, [48, 50.1, 51, 52.75]),
    "float32": (
        pa.array([48, None, 51, None], pa.float32()),
        NUMBERS,
        None,
        [48, float(np.float32(50.1)), 51, 52.75],
    ),
    "uint8": (pa.array([48, None, 51, None], pa.uint8()), NUMBERS, None, [48, 50, 51, 53]),
    "int64": (pa.array([2**60 + 1, None, 51, None]), NUMBERS, None, [2**60 + 1, 50, 51, 53]),
    "decimal": (
        pa.array([Decimal("48.5"), None, Decimal(51), None], pa.decimal128(5, 1)),
        [[50.12, 52.78], [1, 2]],
        None,
        [Decimal(text) for text in ("48.5", "50.1", "51", "52.8")],
    ),
    "boolean": (pa.array([True, None, True, None]), CODES, None, [True, False, True, True]),
    "boolean_levels": (pa.array([True, None, True, None]), CODES, (False, True), [True, False, True, True]),
    "string": (pa.array(LABELS), CODES, LEVELS, ["yes", "no", "yes", "yes"]),
    "dictionary": (pa.array(LABELS).dictionary_encode(), CODES, LEVELS, ["yes", "no", "yes", "yes"]),
    "numeric_levels": (pa.array([2, None, 1, None], pa.int8()), CODES, (1, 2), [2, 1, 1, 2]),
}


def build_table(name, values):
    unused = {"nested": [{"a": [1]}, None, {"a": []}, {"a": [2]}], "id": [2**60 + 1, None, 2, 3]}
    return pa.table({"x": [1.0, 2.0, 3.0, 4.0], name: values} | unused)


def to_arrow(frame):
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    return pa.Table.from_pandas(frame) if isinstance(frame, pd.DataFrame) else pa.table(frame)


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("kind", COLUMNS)
def test_every_library_gives_equal_values_and_keeps_the_dtype(kind, library):
    column, values, levels, expected = COLUMNS[kind]
    data = CONVERTERS[library](build_table("y", column))
    imputed = ek.Imputed(data, "y", [3, 1], np.fliplr(values), levels=levels)
    before, completed = to_arrow(data), to_arrow(imputed[0])
    assert completed["y"].to_pylist() == expected
    assert completed.schema.types == before.schema.types
    assert completed.drop_columns("y").equals(before.drop_columns("y"))
    baseline = ek.Imputed(build_table("y", column), "y", [3, 1], np.fliplr(values), levels=levels)
    np.testing.assert_array_equal(imputed.values, baseline.values)
    assert repr(imputed) == repr(baseline)
    long = imputed.to_long(original=True)
    # In an Arrow-backed column, isna() does not count NaN.
    assert long["y"].astype(object).isna().tolist() == [False, True] * 2 + [False] * 8
    assert long["id"].iloc[0] == 2**60 + 1


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("name", ["*", "^x.*$", "", "CD4+ `%`", "0"])
def test_any_column_name_is_completed(name, library):
    if library in ("polars", "lazy"):
        data = pl.DataFrame({"x": [1.0, 2.0, 3.0, 4.0], name: [48.0, None, 51.0, None]})
        data = data.lazy() if library == "lazy" else data
    else:
        data = CONVERTERS[library](build_table(name, COLUMNS["float64"][0]))
    imputed = ek.Imputed(data, name, [1, 3], NUMBERS)
    completed = imputed[0]
    assert list(completed["x"].to_numpy()) == [1, 2, 3, 4]
    assert list(completed[name].to_numpy()) == [48, 50.1, 51, 52.75]
    assert len(imputed.plot(against="x").axes[0].lines) == 4


def test_enum_without_an_imputed_level_raises():
    data = pl.DataFrame({"y": pl.Series(LABELS, dtype=pl.Enum(["yes"]))})
    with pytest.raises(ek.DataError, match=r"'y'.*'no'"):
        ek.Imputed(data, "y", [1, 3], CODES, levels=LEVELS)
