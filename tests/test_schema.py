"""Canonical dtypes from every frame library, and the cast of new rows to a fit's schema."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import epiknot as ek
from epiknot import frames
from epiknot.schema import Schema

TOKYO_TIMES = pd.DatetimeIndex(["2020-01-01", None, "2021-01-01"], tz="Asia/Tokyo")
# For each kind of column: an Arrow array, and the canonical column.
COLUMNS = {
    "integers": (pa.array([1, 2, 3], pa.uint8()), [1, 2, 3]),
    "integers with nulls": (pa.array([1, None, 3]), [1.0, np.nan, 3.0]),
    "large integers with nulls": (pa.array([2**60 + 1, None, 1]), pd.array([2**60 + 1, None, 1])),
    "NaN and null": (pa.array([0.5, None, np.nan], pa.float32()), [0.5, np.nan, np.nan]),
    "booleans": (pa.array([True, False, True]), [True, False, True]),
    "booleans with nulls": (pa.array([True, None, False]), [1.0, np.nan, 0.0]),
    "decimals": (pa.array([Decimal("1.5"), None, Decimal("2.0")]), [1.5, np.nan, 2.0]),
    "decimal ids": (pa.array([Decimal(2**60 + 1), Decimal(2**60), Decimal(1)]), [2**60 + 1, 2**60, 1]),
    "only nulls": (pa.nulls(3), [np.nan] * 3),
    "text": (pa.array(["b", None, "a"]), ["b", None, "a"]),
    "dictionary": (pa.array(["a", None, "b"]).dictionary_encode(), pd.Categorical(["a", None, "b"])),
    "dates": (pa.array([dt.date(2020, 1, 1), None, dt.date(2021, 1, 1)]), TOKYO_TIMES.tz_localize(None)),
    "times in a zone": (pa.array(TOKYO_TIMES), TOKYO_TIMES),
}
LIBRARIES = {
    "arrow": lambda table: table,
    "polars": pl.from_arrow,
    "lazy polars": lambda table: pl.from_arrow(table).lazy(),
    "pandas": lambda table: table.to_pandas(integer_object_nulls=True),
    "arrow-backed pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "mapping of arrow": lambda table: dict(zip(table.column_names, table.columns, strict=True)),
    "mapping of polars": lambda table: pl.from_arrow(table).to_dict(),
    "mapping of pandas": lambda table: {"x": table["x"].to_pandas(integer_object_nulls=True), "unused": [{}]},
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_the_same_from_every_library(kind, library):
    array, expected = COLUMNS[kind]
    table = pa.table({"x": array, "struct": [{"a": 1}] * 3, "list": [[1], None, []]})
    frame = frames.as_frame(LIBRARIES[library](table), columns=["x", "absent", None])
    if frame.x.dtype.kind == "M":
        frame["x"] = frame.x.dt.as_unit(TOKYO_TIMES.unit)
    pd.testing.assert_frame_equal(frame, pd.DataFrame({"x": expected}))


def test_category_order_is_kept():
    expected = pd.Categorical(["high", None, "low"], ["low", "mid", "high"], ordered=True)
    enum = pl.Series(["high", None, "low"], dtype=pl.Enum(["low", "mid", "high"]))
    for data in (pa.table({"x": expected}), pl.DataFrame({"x": enum})):
        pd.testing.assert_extension_array_equal(frames.as_frame(data).x.array, expected)


def test_chunks_may_have_different_dictionaries():
    chunks = [
        pa.DictionaryArray.from_arrays([0, None, 1], ["b", None]),
        pa.DictionaryArray.from_arrays([0, 1, 2], ["a", "b", "a"]),
    ]
    values = frames.as_frame(pa.table({"x": pa.chunked_array(chunks)})).x.array
    pd.testing.assert_extension_array_equal(
        values, pd.Categorical(["b", None, None, "a", "b", "a"], ["b", "a"])
    )


@pytest.mark.parametrize("values", [[True, None, False], [2**60 + 1, None, 2**60], [0.5, None, 1.5]])
def test_a_dictionary_of_any_type_keeps_its_values_and_nulls(values):
    column = frames.as_frame(pa.record_batch({"x": pa.array(values).dictionary_encode()})).x
    assert (column.cat.categories.tolist(), column.cat.codes.tolist()) == (values[::2], [0, -1, 1])


def test_a_repeated_arrow_name_matters_only_if_it_is_used():
    table = pa.table([[1], [2], [3]], names=["a", "a", "y"])
    assert frames.as_frame(table, columns=["y"]).to_dict("list") == {"y": [3]}
    with pytest.raises(ek.DataError, match="2 columns called 'a'"):
        frames.get_column(frames.as_frame(table, columns=["a"]), "a")


def test_nested_columns_are_kept_when_every_column_is_read():
    data = pl.DataFrame({"x": [1, 2]}).with_columns(pair=pl.struct("x"), many=pl.concat_list("x", "x"))
    assert frames.as_frame(data).to_dict("list") == data.to_dict(as_series=False)


def test_unused_lazy_columns_are_not_computed():
    data = pl.LazyFrame({"^x$": [1], "text": ["a"]}).with_columns(invalid=pl.col("text").cast(pl.Int64))
    assert frames.as_frame(data, columns=["^x$"]).to_dict("list") == {"^x$": [1]}


def test_unused_names_are_suggested_but_not_pickled():
    frame = frames.as_frame({"x": [1], "postcode": ["a"]}, columns=["x", "post_code"])
    with pytest.raises(ek.DataError, match="Did you mean 'postcode'"):
        frames.get_column(frames.as_frame(frame.iloc[:1], columns=["post_code"]), "post_code")
    assert b"postcode" not in pickle.dumps(frame)


def cast(fitted, new):
    return Schema.from_frame(pd.DataFrame({"x": fitted}), ["x"]).cast({"x": new}).x


@pytest.mark.parametrize("new", [[1, 0], [1.0, 0.0], ["1", "0"], [True, False], pd.Categorical([1, 0])])
@pytest.mark.parametrize(
    "fitted", [pd.Categorical([0, 1]), pd.Categorical([False, True]), ["0", "1"], [0.0, 1.0]]
)
def test_a_code_matches_in_any_dtype(fitted, new):
    assert cast(fitted, new).tolist() == [fitted[1], fitted[0]]


def test_text_codes_match_exactly_and_numbers_unambiguously():
    assert cast(["01", "02"], [2, 1]).tolist() == ["02", "01"]
    assert cast(pd.Categorical(["01"]), ["1"]).tolist() == ["1"]
    with pytest.raises(ek.DataError, match="matches the levels '01' and '1'"):
        cast(["01", "1"], [1])


@pytest.mark.parametrize(
    "new",
    [
        TOKYO_TIMES.tz_convert("UTC"),
        TOKYO_TIMES.tz_localize(None),
        ["2019-12-31T15:00Z", None, "2020-12-31T16:00+01:00"],
        ["2020-01-01", None, "2021-01-01"],
    ],
)
def test_dates_are_cast_to_the_fitted_zone(new):
    assert pd.DatetimeIndex(cast(TOKYO_TIMES, new)).as_unit(TOKYO_TIMES.unit).equals(TOKYO_TIMES)


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        ([1.5], ["n/a"], "'n/a' in row 0, which is not a number"),
        (TOKYO_TIMES, [2020], "2020 in row 0, which is not a date"),
    ],
)
def test_a_value_of_another_kind_is_refused(fitted, new, message):
    with pytest.raises(ek.DataError, match=message):
        cast(fitted, new)


@pytest.mark.parametrize("codes", [[1, 2, 3], [1.0, 2.0, 3.0], ["1", "2", "3"]])
@pytest.mark.parametrize(
    ("term", "dtype"), [("stage", "category"), ("C(stage)", "str"), ("C(stage)", "int64")]
)
def test_predictions_for_codes_are_the_group_means(term, dtype, codes):
    stage = np.tile([1, 2, 3], 20)
    data = pd.DataFrame({"stage": stage, "y": np.array([0.0, 0, 3, -2])[stage] + np.sin(np.arange(60))})
    expected = data.groupby("stage").y.mean().to_numpy()
    fit = ek.gamlss(f"y ~ {term}", data.astype({"stage": dtype}))
    np.testing.assert_allclose(fit.predict({"stage": codes}).estimate, expected, atol=1e-6)
    np.testing.assert_allclose(fit.parameters({"stage": codes}).mu, expected, atol=1e-6)
    np.testing.assert_allclose(fit.effect("stage", at=codes).estimate, expected - expected[0], atol=1e-6)


def test_an_unseen_large_id_does_not_match_its_neighbour():
    group = np.arange(60) % 6
    fit = ek.gamlss("y ~ re(id)", {"id": 2**60 + 1024 * group, "y": group + np.sin(np.arange(60))})
    with pytest.raises(ek.DataError, match="never saw"):
        fit.predict({"id": [2**60 + 1]})
