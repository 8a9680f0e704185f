"""Unused columns, dtypes, ids and column names. The data are synthetic."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks.joint_data import EVENT, NAMES, trial
from epiknot.formulas.parsing import quote

PREDICT = {"landmark": 3, "horizons": [1, 2], "draws": 20}


@pytest.fixture(scope="module")
def tables():
    visits, subjects = trial(150, 1, dropout=True)
    visits["note"] = "SECRET-" + visits.index.astype(str)
    subjects["record"] = "SECRET-" + subjects.id.astype(str)
    subjects["stage"] = pd.Categorical(subjects.id % 3 + 1, categories=[3, 1, 2])
    subjects["urban"] = subjects.z > 0
    return visits, subjects


@pytest.fixture(scope="module")
def fit(fit_ml, tables):
    return fit_ml(*tables, "y ~ t + stage", f"{EVENT} + stage + strata(urban)", baseline="weibull")


@pytest.mark.parametrize(
    "convert", [lambda table: table, pl.from_pandas, lambda table: table.to_dict("list")]
)
def test_pickles_and_workers_get_no_unused_columns(fit_ml, tables, convert):
    messages = []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            messages.append(pickle.dumps(arguments))
            return super().submit(function, *arguments)

    fit = fit_ml(*map(convert, tables))
    with RecordingExecutor(1) as executor:
        deltas = {"a": lambda visits: -0.1 * visits.z}
        study = ek.pattern_mixture(fit, deltas, pattern="stays", m=2, executor=executor)
    assert list(study.imputed["a"][0].columns) == list(tables[0].columns)
    assert {"note", "record"} <= set(study.missed.columns)
    assert messages
    for message in (*messages, pickle.dumps(fit), pickle.dumps(study)):
        assert b"SECRET" not in message
        assert b"true_level" not in message
    restored = pickle.loads(pickle.dumps(study))
    assert_frame_equal(restored.tidy(), study.tidy())
    assert list(restored.imputed["a"][1].columns) == ["id", "t", "y"]
    np.testing.assert_array_equal(restored.imputed["a"][1].y, study.imputed["a"][1]["y"])


def test_pickles_hold_row_positions_instead_of_labels(fit_ml, tables):
    visits, subjects = tables[0].set_index("note"), tables[1].set_index("record")
    study = ek.pattern_mixture(fit_ml(visits, subjects), m=2)
    assert b"SECRET" not in pickle.dumps(study)
    restored = pickle.loads(pickle.dumps(study.fit))
    for kind, table in (("marker", visits), ("event", subjects)):
        assert_frame_equal(
            restored.residuals(kind).rename(index=table.index.__getitem__).rename_axis(table.index.name),
            study.fit.residuals(kind),
        )
    for result, attribute in ((study, "m"), (study.fit, "loglik")):
        with pytest.raises(AttributeError):
            setattr(result, attribute, 0)


def test_a_pickled_fit_has_only_the_columns_in_keep(fit_ml, tables):
    fit = fit_ml(tables[0], tables[1].assign(start=2.0), keep="stays")
    restored = pickle.loads(pickle.dumps(fit))
    assert_frame_equal(*(ek.pattern_mixture(each, pattern="stays", m=2).tidy() for each in (fit, restored)))
    assert_frame_equal(
        copy.deepcopy(fit).predict(landmark="start", draws=20).drop(columns="landmark"),
        restored.predict(landmark=2, draws=20),
    )
    with pytest.raises(ek.DataError, match=r"no column 'start'.*keep="):
        restored.predict(landmark="start")
    with pytest.raises(ek.OptionError, match="keep= names 'stay'"):
        fit_ml(*tables, keep=["stay"])


def test_unused_columns_of_a_lazy_frame_are_not_computed(fit_ml, tables):
    failing = pl.col("id").cast(pl.String).str.to_date("%Y-%m-%d").alias("unused")
    lazy = [pl.from_pandas(table).lazy().with_columns(failing) for table in tables]
    assert_frame_equal(fit_ml(*lazy).predict(*lazy, **PREDICT), fit_ml(*tables).predict(*tables, **PREDICT))


@pytest.mark.parametrize("dtype", ["int8", "float64", "Int64", "str", "category"])
@pytest.mark.parametrize("convert", [lambda table: table, pl.from_pandas, pa.Table.from_pandas])
def test_new_rows_are_cast_to_the_schema(fit, tables, dtype, convert):
    visits, subjects = (table[table.id < 40] for table in tables)
    codes = subjects.astype({"stage": int, "urban": int, "event": int})
    recoded = convert(codes.astype(dict.fromkeys(["stage", "urban", "event", "x"], dtype)))
    assert_frame_equal(fit.predict(visits, recoded, **PREDICT), fit.predict(visits, subjects, **PREDICT))
    assert_frame_equal(
        *(fit.accuracy(visits, table, landmark=2, horizon=2, draws=20) for table in (recoded, subjects))
    )


def test_accuracy_codes_events_as_the_fit_did(fit_ml):
    visits, subjects = trial(200, 1, competing=True)
    subjects["event"] += 2 * subjects.other
    fit = fit_ml(visits, subjects)
    options = {"landmark": 0, "horizon": 4, "draws": 20}
    subset = subjects[subjects.event != 1]
    table = fit.accuracy(visits[visits.id.isin(subset.id)], subset, **options)
    assert table.events.tolist() == [0, ((subset.event == 2) & (subset.exit <= 4)).sum()]
    with pytest.raises(ek.DataError, match=r"'event' has 9 .* the fit never saw"):
        fit.accuracy(visits, subjects.assign(event=subjects.event.replace(2, 9)), **options)


@pytest.mark.parametrize(
    ("visit_dtype", "subject_dtype"),
    [("str", "int32"), ("uint64", "float64"), ("float32", "str"), ("category", "object")],
)
def test_ids_and_seeds_do_not_depend_on_dtype(fit_ml, tables, visit_dtype, subject_dtype):
    visits, subjects = tables[0].astype({"id": visit_dtype}), tables[1].astype({"id": subject_dtype})
    expected = fit_ml(*tables)
    actual = fit_ml(visits, subjects)
    assert_frame_equal(*(each.predict(**PREDICT).drop(columns="id") for each in (actual, expected)))
    assert_frame_equal(*(ek.pattern_mixture(each, m=2).tidy() for each in (actual, expected)))
    assert (ek.compare_joint_models({"a": expected, "b": actual}).difference_se == 0).all()
    planned = ek.planned_visits(visits.dropna(), subjects, marker="y", schedule=range(6), **NAMES)
    assert (planned.groupby("id").size() == 6).all()


def test_long_ids_are_not_rounded(fit_ml, tables):
    visits, subjects = (table.assign(id=table.id + 2**60) for table in tables)
    assert_frame_equal(fit_ml(visits.astype({"id": "uint64"}), subjects).tidy(), fit_ml(*tables).tidy())
    with pytest.raises(ek.DataError, match="more digits than a float holds"):
        fit_ml(visits.astype({"id": float}), subjects)


def test_a_covariate_may_have_another_dtype_in_each_table(fit_ml, tables):
    visits, subjects = tables
    stage = visits.id.map(subjects.stage).mask(visits.t > 2)
    expected = fit_ml(visits, subjects, "y ~ t + stage")
    actual = fit_ml(visits.assign(stage=stage), subjects.astype({"stage": "str"}), "y ~ t + stage")
    assert_frame_equal(actual.tidy(), expected.tidy())


def test_new_covariates_are_read_from_the_table_that_had_them_at_the_fit(fit_ml, tables):
    visits, subjects = tables
    visits = visits.assign(dose=np.random.default_rng(0).normal(size=len(visits)))
    visits["dose"] = visits.dose.mask(visits.t == 2)
    fit = fit_ml(visits, subjects, event=f"{EVENT} + dose")
    with_baseline_dose = subjects.merge(visits.drop_duplicates("id")[["id", "dose"]])
    assert_frame_equal(
        fit.predict(visits.assign(x=0), with_baseline_dose, **PREDICT),
        fit.predict(visits, subjects, **PREDICT),
    )


@settings(max_examples=10)
@given(st.integers(0, 149))
def test_a_person_is_predicted_the_same_alone_as_in_a_batch(fit, tables, person):
    batch = fit.predict(*tables, **PREDICT)
    alone = fit.predict(*(table[table.id == person] for table in tables), **PREDICT)
    assert_frame_equal(alone, batch[batch.id == person].reset_index(drop=True), rtol=1e-9)


EDGE_CASE_NAMES = [
    *(
        "self",
        "value",
        "area(cm2)",
        "random()",
        "Intercept",
        "pattern",
        "dropout",
        "elapsed",
        "time",
        "landmark",
    ),
    *(
        "_stand_in_0_",
        "column_0",
        "CD4+",
        "CD4-",
        "surv.time",
        "a | b",
        "class",
        "ns",
        "âge",
        "a`b",
        "x > 3",
        "I",
    ),
]


def fit_under_names(fit_ml, tables, names):
    columns = dict(zip(["id", "t", "y", "x", "z", "exit", "event", "urban"], names, strict=True))
    visits, subjects = (
        table[table.columns.intersection(columns)].rename(columns=columns) for table in tables
    )
    id, t, y, x, z, exit, event, urban = map(quote, names)
    fit = fit_ml(
        visits,
        subjects,
        f"{y} ~ ns({t}, df=2) + {x} + {x}:I({t} > 2.5) + center({z})",
        f"Surv({exit}, {event}) ~ {x} * value() + {z} + strata({urban})",
        id=names[0],
        time=names[1],
        random=f"~ {t} | {id}",
        baseline="weibull",
    )
    return (
        ek.pattern_mixture(fit, -1, specific="~ 1", m=2).tidy().estimate,
        fit.predict(visits, subjects, **PREDICT).risk,
        fit.accuracy(visits, subjects, landmark=2, horizon=2, draws=20).brier,
    )


@pytest.fixture(scope="module")
def plain_name_results(fit_ml, tables):
    return fit_under_names(fit_ml, tables, list("abcdefgh"))


@pytest.mark.parametrize("offset", range(0, len(EDGE_CASE_NAMES), 3))
def test_renaming_columns_changes_nothing(fit_ml, tables, plain_name_results, offset):
    actual = fit_under_names(fit_ml, tables, (2 * EDGE_CASE_NAMES)[offset : offset + 8])
    np.testing.assert_allclose(pd.concat(actual), pd.concat(plain_name_results), rtol=1e-8)
