import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

import epiknot as ek

VALUES = np.array([[50.25, 52.75], [53.5, 49.125], [51.0, 55.5]])


def build_frame(dtype="float64"):
    age = pd.Series([48, None, 51, None], dtype="Int64")
    data = pd.DataFrame({"g": pd.Categorical(list("abab")), 7: age.astype(dtype), "x": [1, 2, 3, 4]})
    return data.set_axis(["p", "q", "q", "a"])


@pytest.mark.parametrize("dtype", ["float64", "Float64", "Float32", "double[pyarrow]", "object", "string"])
def test_completed_frames_keep_index_order_types_and_observed_values(dtype):
    data = build_frame(dtype)
    before = data.copy()
    imputed = ek.Imputed(data, "7", [1, 3], VALUES)
    for completed, values in zip(imputed, VALUES, strict=True):
        pd.testing.assert_frame_equal(completed.iloc[[0, 2]], before.iloc[[0, 2]])
        assert completed[7].iloc[[1, 3]].astype(float).tolist() == values.tolist()
        assert completed.index.equals(data.index)
    pd.testing.assert_frame_equal(data, before)
    assert imputed.index.tolist() == ["q", "a"]


def test_later_changes_to_either_frame_do_not_reach_the_container():
    data = build_frame()
    imputed = ek.Imputed(data, 7, [1, 3], VALUES)
    first = imputed[0]
    data.iloc[0, 2] = first.iloc[0, 2] = 99
    assert imputed[0]["x"].iloc[0] == 1
    with pytest.raises(ValueError, match="read-only"):
        imputed.values[0, 0] = 0


def test_rounding_to_the_columns_type_stays_within_bounds():
    imputed = ek.Imputed(build_frame("Int64"), 7, [1, 3], VALUES, lower=[50.1, 49])
    assert imputed.values.tolist() == [[51, 53], [54, 49], [51, 56]]
    assert imputed[0][7].dtype == "Int64"
    assert "rounded" in repr(imputed)
    single = ek.Imputed(build_frame().astype({7: "float32"}), 7, [1], [[50.1 + 1e-9]], lower=50.1)
    assert float(single[0][7].iloc[1]) == single.values[0, 0] >= 50.1
    with pytest.raises(ek.DataError, match="Convert it to floats"):
        ek.Imputed(build_frame("Int64"), 7, [1], [[50.5]], lower=50.2, upper=50.8)


@pytest.mark.parametrize(
    ("values", "dtype", "levels"),
    [
        ([True, None], "boolean", None),
        (["yes", None], "category", ("no", "yes")),
        (["yes", None], "str", ("no", "yes")),
    ],
)
def test_binary_columns_get_their_labels(values, dtype, levels):
    data = pd.DataFrame({"y": pd.Series(values, dtype="object").astype(dtype).mask([False, True])})
    imputed = ek.Imputed(data, "y", [1], [[1.0], [0.0]], levels=levels)
    assert imputed[0].y.tolist() == [values[0]] * 2
    assert imputed[0].y.dtype == data.y.dtype
    assert imputed[1].y.iloc[1] == (levels or [False])[0]


@pytest.mark.parametrize(("dtype", "expected"), [(pl.Float64, 50.25), (pl.Int32, 50)])
def test_polars_in_gives_polars_out(dtype, expected):
    data = pl.DataFrame({"y": pl.Series([48, None, 51, None], dtype=dtype), "g": list("abab")})
    completed = pickle.loads(pickle.dumps(ek.Imputed(data, "y", [1, 3], VALUES)))[0]
    assert completed.schema == data.schema
    assert completed["y"][1] == expected
    assert data["y"].null_count() == 2


def test_long_form_numbers_the_data_sets():
    long = ek.Imputed(build_frame(), 7, [1, 3], VALUES).to_long(original=True)
    assert long.groupby("imputation")[7].count().tolist() == [2, 4, 4, 4]


def test_analysis_is_pooled_and_the_same_on_an_executor():
    imputed = ek.Imputed(build_frame(), 7, [1, 3], VALUES)

    def estimate_mean(data):
        return data[7].mean(), data[7].sem()

    table = imputed.analyse(estimate_mean).tidy()
    assert table.estimate[0] == pytest.approx((99 + VALUES.sum(axis=1).mean()) / 4)
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(imputed.analyse(estimate_mean, executor=executor).tidy(), table)


@pytest.mark.parametrize("against", [None, "x", "g"])
def test_the_plot_shows_observed_and_imputed(against):
    figure = ek.Imputed(build_frame(), 7, [1, 3], VALUES).plot(against=against, truth="x")
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert labels[:2] == ["Observed", "Imputed, each data set"]


@pytest.mark.parametrize(
    ("rows", "values", "message"),
    [
        ([0, 1], VALUES, "is missing"),
        ([1, 1], VALUES, "distinct"),
        ([1], VALUES, "shape"),
        ([1], [[np.inf]], "finite"),
    ],
)
def test_observed_values_cannot_be_overwritten_nor_bad_ones_stored(rows, values, message):
    with pytest.raises(ek.DataError, match=message):
        ek.Imputed(build_frame(), 7, rows, values)


def test_column_coded_one_and_two_keeps_its_codes():
    data = pd.DataFrame({"y": [1, 2, np.nan, np.nan]})
    imputed = ek.Imputed(data, "y", [2, 3], [[0, 1], [1, 1]], levels=[1, 2])
    np.testing.assert_array_equal(imputed.values, [[1, 2], [2, 2]])
    np.testing.assert_array_equal(imputed.observed(), data.y)
    assert imputed[0].y.tolist() == [1, 2, 1, 2]


def test_means_against_dates_are_binned_along_a_date_axis():
    data = pd.DataFrame({"y": np.r_[np.nan, np.ones(999)], "day": pd.date_range("2020", periods=1000)})
    x = ek.Imputed(data, "y", [0], [[1.0], [2.0]]).plot(against="day").axes[0].lines[0].get_xdata()
    assert len(x) == 20
    assert x.mean() == pytest.approx((data.day.mean() - pd.Timestamp("1970")) / pd.Timedelta(days=1))


def test_pooling_rejects_anything_but_one_analysis_per_data_set():
    data = pd.DataFrame({"x": np.arange(9.0), "y": np.r_[np.nan, np.arange(8) % 3], "z": np.arange(9) % 4})
    with pytest.raises(ek.DataError, match="analyse"):
        ek.pool(ek.Imputed(data, "y", [0], [[1.0], [2.0]]))
    with pytest.raises(ek.DataError, match="different responses"):
        ek.pool([ek.gamlss("y ~ x", data), ek.gamlss("z ~ x", data)])


def test_results_are_immutable():
    imputed = ek.Imputed({"y": [np.nan, 1.0]}, "y", [0], [[1.0], [2.0]], omitted={"x is missing": 1})
    pooled = imputed.analyse(lambda completed: (completed.y.mean(), 1.0))
    for result, name in [(imputed, "values"), (imputed, "seed"), (pooled, "method"), (pooled, "fits")]:
        with pytest.raises(AttributeError):
            setattr(result, name, None)
    imputed.omitted.clear()
    pooled.estimates[:] = 0
    assert imputed.omitted == {"x is missing": 1}
    assert pooled.estimates.tolist() == [[1.0], [1.5]]
