"""Unused columns stay out of pickles and executor tasks, and column names never change a fit."""

import copy
import pickle
from concurrent.futures import Executor, Future

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import epiknot as ek

LIBRARIES = {
    "pandas": pd.DataFrame,
    "polars": lambda columns: pl.DataFrame(columns, nan_to_null=True),
    "lazy": lambda columns: pl.DataFrame(columns, nan_to_null=True).lazy(),
    "arrow": pa.table,
    "mapping": dict,
}
each_library = pytest.mark.parametrize("library", LIBRARIES)


def simulate_columns(row_count=500):
    rng = np.random.default_rng(0)
    x, z, error, noise = rng.normal(size=(4, row_count))
    y = np.where(0.5 + 1.5 * z + noise > 0, 8 + x + error, np.nan)
    columns = {"y": y, "x": x, "z": z, "w": rng.uniform(1, 2, row_count), "bound": 7 + rng.random(row_count)}
    return columns | {"record": [f"RECORD-{index:05d}" for index in range(row_count)]}


def fit_gamlss(data):
    return ek.gamlss("y ~ x", data)


def fit_selection(data):
    return ek.copula_selection("y ~ x", data, selection="~ z")


def analyse_with_unused_column(completed):
    return ek.gamlss("y ~ w", completed)


class RecordingExecutor(Executor):
    """Runs each task from its pickle, and keeps the pickles."""

    def __init__(self):
        self.payloads = []

    def submit(self, function, *args):
        self.payloads.append(pickle.dumps(args))
        future = Future()
        future.set_result(function(*pickle.loads(self.payloads[-1])))
        return future


@each_library
def test_pickles_and_tasks_hold_no_unused_column(library):
    data, executor = LIBRARIES[library](simulate_columns()), RecordingExecutor()
    fits = [fit_gamlss(data), fit_selection(data)]
    results = [
        *fits,
        *(fit.impute(2, method="bootstrap", rng=1, executor=executor).model for fit in fits),
        ek.compare_families("y ~ x", data, ["normal", "gamma"], executor=executor),
        ek.compare_copulas("y ~ x", data, "frank", selection="~ z", executor=executor),
        ek.impute("y ~ x", data, m=2, family="normal", rng=1, executor=executor).model,
        fits[1].sensitivity(analyse_with_unused_column, [0.2], m=2, rng=1, executor=executor),
    ]
    assert executor.payloads
    for payload in [*executor.payloads, *map(pickle.dumps, results)]:
        assert b"RECORD-00007" not in payload


@pytest.mark.parametrize("names", [["y", "x", "z"], ["y", "x", "z", "record"]])
def test_sensitivity_does_not_depend_on_the_executor(names):
    fit = fit_selection(pd.DataFrame(simulate_columns())[names])
    local, remote = (
        fit.sensitivity(fit_gamlss, [0, 0.3], m=2, rng=1, executor=executor).tidy()
        for executor in (None, RecordingExecutor())
    )
    pd.testing.assert_frame_equal(remote, local)


@each_library
@pytest.mark.parametrize("fit_model", [fit_gamlss, fit_selection])
def test_completed_data_keep_all_columns_or_warn(library, fit_model):
    data = LIBRARIES[library](simulate_columns())
    fit = fit_model(data)
    expected, restored = fit.impute(2, lower="bound", rng=1), pickle.loads(pickle.dumps(fit))
    for imputed in (
        copy.deepcopy(fit).impute(2, lower="bound", rng=1),
        restored.impute(2, data=data, lower="bound", rng=1),
    ):
        assert_array_equal(imputed.values, expected.values)
        assert list(imputed.to_long().columns[1:]) == list(simulate_columns())
    with pytest.warns(ek.DataWarning, match="data="):
        assert_array_equal(restored.impute(2, rng=1).values, fit.impute(2, rng=1).values)
    with pytest.raises(ek.DataError, match=r"no column 'bound'.*data="):
        restored.impute(2, lower="bound")


def test_pickled_fit_without_unused_columns_keeps_library_and_dtypes():
    data = LIBRARIES["polars"](simulate_columns()).select(pl.col("y").cast(pl.Float32), "x")
    assert pickle.loads(pickle.dumps(fit_gamlss(data))).impute(1, rng=1)[0].schema == data.schema


def test_other_data_are_rejected():
    data = pd.DataFrame(simulate_columns())
    with pytest.raises(ek.DataError, match="differs from the fit's value"):
        fit_gamlss(data).impute(data=data[::-1])
    with pytest.raises(ek.DataError, match="499 rows, but the fit has 500"):
        fit_gamlss(data).impute(data=data[1:])


def test_residual_plot_groups_by_an_unused_column():
    data = pd.DataFrame(simulate_columns())
    fit = fit_gamlss(data)
    assert len(fit.plot_residuals("worm", by="z").axes) == 4
    assert len(pickle.loads(pickle.dumps(fit)).plot_residuals("worm", by="z", data=data).axes) == 4


def test_unused_nested_column_is_not_read():
    data = LIBRARIES["polars"](simulate_columns())
    assert fit_gamlss(data.with_columns(pair=pl.struct("x", "z"))).loglik == fit_gamlss(data).loglik


def collect_results(names):
    columns = simulate_columns(300)
    data = pd.DataFrame(dict(zip(names, columns.values(), strict=False)))
    amounts = data.copy()
    amounts[names[0]] = (data[names[0]] - 7.5).clip(lower=0)
    y, x, z = map(ek.formulas.quote, names[:3])
    options = {"m": 2, "sampling_weights": names[3], "rng": 1}
    selection = ek.copula_selection(
        f"{y} ~ {x}", data, selection=f"~ {z}", sampling_weights=names[3], tau=0.1
    )
    return [
        ek.impute(f"{y} ~ {x} + s({z}) + {x}:{z}", data, family="normal", lower=names[4], **options).values,
        ek.impute(f"{y} ~ {x}", amounts, **options).values,
        selection.impute(2, lower=names[4], rng=1).values,
        selection.residuals(),
        selection.parameters(data.head()),
    ]


NAMES = [
    "CD4+",
    "CD4-",
    "a b",
    "1",
    "0",
    "Intercept",
    "tau",
    "log",
    "log(y)",
    "âge",
    "a.b",
    "class",
    "a`b",
    "~ 1",
    "s",
]


@settings(max_examples=8)
@given(st.permutations(NAMES))
def test_renaming_columns_changes_nothing(names):
    for actual, expected in zip(collect_results(names[:5]), collect_results(list("yxzwb")), strict=True):
        assert_allclose(actual, expected, rtol=1e-8)
