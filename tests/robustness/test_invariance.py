"""Every model, with labels, codes and nulls: its results depend only on the values in the used columns."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import epiknot as ek
from epiknot.frames import as_frame
from tests.robustness.calls import Names, assert_same
from tests.robustness.calls_additive import simulate_people
from tests.robustness.calls_joint import simulate_cohort
from tests.robustness.calls_trend import deaths
from tests.robustness.edge_case_frames import ODD_NAMES

UNUSED_NAME, UNUSED_VALUE = "patient_surname", "Featherstonehaugh"


@dataclass(frozen=True)
class Model:
    make_data: Callable
    fit: Callable
    """`fit(names, data)` returns the fit."""
    predict: Callable = lambda fit, names, rows: fit.predict(rows)
    """`predict(fit, names, rows)` returns a table with one row for each of `rows`, in order."""


def add_covariates(data):
    """Add synthetic category codes, text and booleans, each with nulls."""
    rng, row_count = np.random.default_rng(3), len(data)
    columns = {
        "stage": pd.Categorical(rng.integers(1, 4, row_count), [3, 1, 2]),
        "grade": pd.array(rng.integers(1, 4, row_count)),
        "arm": rng.choice(["drug", "placebo"], row_count),
        "smoker": pd.array(rng.random(row_count) < 0.4),
    }
    data = data.reset_index(drop=True).assign(**columns)
    for index, name in enumerate(columns):
        data[name] = data[name].mask(data.index == 20 + index)
    return data


def fit_joint(names, subjects):
    marker = names.formula("{y} ~ {t} + {t}:{smoker} + {stage}")
    event = names.formula("Surv({entry}, {exit}, {event}) ~ {stage} + C({grade}) + {arm} + value()")
    options = {"id": names("id"), "time": names("t"), "random": "~ 1", "method": "ml", "baseline": "weibull"}
    return ek.joint_model(marker, event, get_visits().rename(columns=names.labels), subjects, **options)


def get_visits():
    return simulate_cohort()[0].dropna().assign(**{UNUSED_NAME: UNUSED_VALUE})


def predict_joint(fit, names, subjects):
    ids = as_frame(subjects).rename(columns=str)[str(names("id"))].astype(float)
    visits = get_visits().loc[lambda visits: visits.id.isin(ids)].rename(columns=names.labels)
    return fit.predict(visits, subjects, landmark=3, times=[5], draws=50)


COVARIATES = "{stage} + C({grade}) + {arm} + {smoker}"
MODELS = {
    "gamlss": Model(
        lambda: simulate_people()[["full", "age", "distance", "area"]],
        lambda names, data: ek.gamlss(
            names.formula("{full} ~ s({age}, k=6) + scale({distance}) + re({area}) + " + COVARIATES),
            data,
            sigma=names.formula("~ {stage}"),
        ),
    ),
    "copula_selection": Model(
        lambda: simulate_people()[["income", "age", "distance"]],
        lambda names, data: ek.copula_selection(
            names.formula("{income} ~ ns({age}, df=2) + " + COVARIATES),
            data,
            selection=names.formula("~ {age} + {distance} + {stage}"),
        ),
    ),
    "segmented": Model(
        lambda: deaths()[["rate", "year", "income"]],
        lambda names, data: ek.segmented(
            names.formula("{rate} ~ {year} + center({income}) + " + COVARIATES),
            data,
            along=names("year"),
            n_knots=1,
            resamples=39,
        ),
    ),
    "joinpoint": Model(
        lambda: deaths()[["rate", "year", "se"]].iloc[:16],
        lambda names, data: ek.joinpoint(
            names.formula("{rate} ~ {year}"), data, se=names("se"), resamples=39
        ),
    ),
    "joint_model": Model(
        lambda: simulate_cohort()[1][["id", "entry", "exit", "event"]], fit_joint, predict_joint
    ),
}
pytestmark = [
    pytest.mark.parametrize("name", MODELS),
    pytest.mark.filterwarnings("ignore::epiknot.EpiknotWarning"),
]


def to_arrow(data):
    return pa.Table.from_pandas(data, preserve_index=False)


def to_polars(data):
    """polars has categories only of text."""
    stage = pl.col("stage").cast(pl.String).cast(pl.Enum(["3", "1", "2"]))
    return pl.from_pandas(data.astype({"stage": "Int64"})).with_columns(stage, unused=pl.struct("arm"))


LIBRARIES = {
    "arrow": to_arrow,
    "arrow-backed pandas": lambda data: to_arrow(data).to_pandas(types_mapper=pd.ArrowDtype),
    "lazy polars": lambda data: to_polars(data).lazy(),
    "floats": lambda data: data.astype({"grade": float, "smoker": float, "arm": "category"}),
}


@cache
def get_baseline(name):
    """Return the data, their names, the fit, some complete rows and their predictions."""
    data = add_covariates(MODELS[name].make_data())
    names = Names({label: label for label in [*data, "t", "y"]})
    fit = MODELS[name].fit(names, data.assign(**{UNUSED_NAME: UNUSED_VALUE}))
    rows = data.iloc[:4]
    return data, names, fit, rows, MODELS[name].predict(fit, names, rows)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_library_does_not_change_a_fit(name, library):
    data, names, expected, rows, predictions = get_baseline(name)
    fit = MODELS[name].fit(names, LIBRARIES[library](data))
    assert fit.omitted == expected.omitted
    pd.testing.assert_frame_equal(fit.tidy(), expected.tidy(), rtol=1e-7)
    assert_same(MODELS[name].predict(fit, names, rows), predictions, 1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_column_names_do_not_change_a_fit(name, seed):
    data, names, expected, rows, predictions = get_baseline(name)
    order = np.random.default_rng(seed).permutation(len(ODD_NAMES))
    names = Names({label: ODD_NAMES[index] for label, index in zip(names.labels, order, strict=False)})
    fit = MODELS[name].fit(names, data.rename(columns=names.labels))
    assert_same(fit.tidy(), expected.tidy(), 1e-7)
    assert_same(MODELS[name].predict(fit, names, rows.rename(columns=names.labels)), predictions, 1e-7)


@pytest.mark.parametrize("dtype", ["int64", "float64", "str", "category"])
def test_new_rows_are_cast_to_the_fitted_kinds(name, dtype):
    _, names, fit, rows, expected = get_baseline(name)
    codes = dict.fromkeys(["stage", "grade", "smoker"], "int64")
    rows = rows.astype(codes).astype(dict.fromkeys(codes, dtype))
    assert_same(MODELS[name].predict(fit, names, rows), expected, 1e-10)


def test_a_row_is_predicted_the_same_alone_as_in_a_batch(name):
    _, names, fit, rows, expected = get_baseline(name)
    alone = [MODELS[name].predict(fit, names, rows.iloc[[index]]) for index in range(len(rows))]
    assert_same(pd.concat(alone), expected, 1e-10)


def test_a_pickled_fit_has_no_unused_column(name):
    _, names, fit, rows, expected = get_baseline(name)
    pickled = pickle.dumps(fit)
    assert UNUSED_NAME.encode() not in pickled
    assert UNUSED_VALUE.encode() not in pickled
    assert_same(MODELS[name].predict(pickle.loads(pickled), names, rows), expected, 1e-10)
