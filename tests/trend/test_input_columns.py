"""Trend fits read only their own columns, whatever those are called, and cast new rows. The data are synthetic."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import epiknot as ek
from epiknot.formulas.parsing import quote

METHODS = [ek.joinpoint, ek.segmented]


@pytest.mark.parametrize("method", METHODS)
def test_unused_columns_are_neither_read_nor_kept(rates, method):
    frame = pl.from_pandas(rates).with_columns(pair=pl.struct("year", "rate"), patient=pl.lit("identifier"))
    fit = method("rate ~ year", frame)
    pd.testing.assert_frame_equal(fit.predict(frame), method("rate ~ year", rates).predict(rates))
    assert b"identifier" not in pickle.dumps(fit)
    assert b"patient" not in pickle.dumps(fit)


@pytest.mark.parametrize("method", METHODS)
def test_an_instant_has_one_prediction_in_every_time_zone(method):
    time = pd.date_range("2020-01-01", periods=100, freq="h", tz="Asia/Tokyo")
    data = pd.DataFrame({"time": time, "y": 10 + np.arange(100) + np.random.default_rng(0).normal(size=100)})
    fit = method("y ~ time", data, n_knots=0)
    instant = time[50].tz_convert("UTC")
    for rows in ([instant], [instant.isoformat()], [time[50].tz_localize(None)]):
        assert fit.predict(rows).estimate[0] == pytest.approx(fit.predict().estimate[50])
    assert fit.aapc(start=instant, ci="parametric").start[0] == time[50].tz_localize(None)


@pytest.mark.parametrize("name", ["self", "estimate", "lower", "expected", "start", "CD4+", "class", 0])
def test_any_name_works_as_x_and_as_a_key(rates, name):
    data = pd.concat([rates.assign(area=area) for area in (1, 2)], ignore_index=True)
    data = data.assign(year=pd.to_datetime(data.year.astype(str), format="%Y"), z=np.sin(np.arange(50)))
    expected = ek.segmented("rate ~ year + z", data, by="area").predict(data).to_numpy()
    as_x = data.rename(columns={"year": name})
    fits = ek.segmented(f"rate ~ {quote(name)} + z", as_x, by="area")
    assert (fits.predict(as_x).to_numpy() == expected).all()
    as_key = data.rename(columns={"area": name}).assign(**{f"by_{name}": 7})
    table = ek.segmented("rate ~ year + z", as_key, by=[name, f"by_{name}"]).predict(as_key)
    assert (table.drop(columns=f"by_{name}").to_numpy() == expected).all()


def test_a_prediction_is_independent_of_other_rows_and_dtypes(rates):
    data = pd.concat([rates.assign(area=area, rate=rates.rate * area) for area in (1, 2)], ignore_index=True)
    data["code"] = pd.Categorical(np.arange(50) % 3)
    fits = ek.segmented("rate ~ year + code", data, by="area")
    expected = fits.predict(data).estimate
    for index in (1, 29):
        row = {"year": data.year[index], "code": float(data.code[index]), "area": str(data.area[index])}
        assert fits.predict(row).estimate[0] == pytest.approx(expected[index])


@pytest.mark.parametrize("method", METHODS)
def test_text_in_one_series_fails_only_that_series(rates, method):
    data = pd.concat([rates.assign(area=area) for area in "ab"], ignore_index=True).astype({"rate": object})
    data.loc[30, "rate"] = "Suppressed"
    with pytest.warns(ek.DataWarning, match="'Suppressed' in row 30"):
        fits = method("rate ~ year", data, by="area")
    assert fits["a"].deviance == method("rate ~ year", rates).deviance


def test_a_stateful_transform_raises_in_a_batch(rates):
    data = rates.assign(area=np.arange(25) % 2, age=np.random.default_rng(0).uniform(20, 80, 25))
    with pytest.raises(ek.FormulaError, match="all series together"):
        ek.segmented("rate ~ year + ns(age, df=2)", data, by="area")
    formula = "rate ~ year + ns(age, knots=[50], boundary=[20, 80])"
    alone = ek.segmented(formula, data.query("area == 1"))
    assert ek.segmented(formula, data, by="area")[1].deviance == pytest.approx(alone.deviance)


@pytest.mark.parametrize("formula", ["y ~ year + age", "y ~ year * age", "y ~ year + C(age):z"])
def test_a_series_that_lacks_levels_is_fitted_as_it_is_alone(formula):
    rng, ages = np.random.default_rng(1), {"all": "abc", "no reference": "bc", "no last": "ab"}
    rows = [(area, age, year) for area in ages for age in ages[area] for year in range(15)]
    data = pd.DataFrame(rows, columns=["area", "age", "year"])
    data["z"] = rng.normal(size=len(data))
    data["y"] = np.abs(data.year - 7) + (data.age == "b") + rng.normal(size=len(data))
    fits = ek.segmented(formula, data, by="area", resamples=99)
    for area, area_rows in data.groupby("area"):
        alone = ek.segmented(formula, area_rows, resamples=99)
        pd.testing.assert_frame_equal(fits[area].tidy(), alone.tidy())
        pd.testing.assert_frame_equal(fits[area].predict(area_rows), alone.predict(area_rows))
        assert fits[area].aic == pytest.approx(alone.aic)
    with pytest.raises(ek.DataError, match="series never saw"):
        fits.predict({"area": "no reference", "age": "a", "year": 3, "z": 0})
