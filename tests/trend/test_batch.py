"""Fits with by=."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import epiknot as ek


@pytest.fixture
def data():
    return ek.datasets.us_mortality().query("age in ['0', '25-34', '45-54']").sample(frac=1, random_state=0)


@pytest.fixture(params=["joinpoint", "segmented", "okls"])
def method(request):
    return partial(getattr(ek, request.param), "log(rate) ~ year", resamples=99)


def test_batch_fit_equals_separate_fits(data, method):
    fits = method(data, by=["age", "sex"])
    assert list(fits) == sorted(set(zip(data.age, data.sex, strict=True)))
    stacked = [
        fits.segments(),
        fits.aapc(last=8),
        fits.tidy(),
        fits.knot_intervals(),
        fits.selection,
        fits.predict(),
    ]
    for (age, sex), rows in data.groupby(["age", "sex"]):
        for fit in (method(rows), fits[age, sex]):
            single_tables = [
                fit.segments(),
                fit.aapc(last=8),
                fit.tidy(),
                fit.knot_intervals(),
                fit.selection,
                fit.predict(),
            ]
            for table, alone in zip(stacked, single_tables, strict=True):
                part = table[(table.age == age) & (table.sex == sex)].drop(columns=["age", "sex"])
                assert_frame_equal(
                    part.reset_index(drop=True), alone.reset_index(drop=True), check_dtype=False
                )


def test_a_failed_series_is_reported_and_isolated(rates, method):
    parts = {
        "good": rates,
        "zero": rates.assign(rate=0.0),
        "short": rates.head(3),
        "empty": rates.assign(rate=np.nan),
    }
    data = pd.concat(
        [part.assign(site=name) for name, part in parts.items()] + [rates.head(1)], ignore_index=True
    )
    with pytest.warns(ek.DataWarning, match="3 of 4 series"):
        fits = method(data, by=["site"], n_knots=1)
    assert list(fits) == ["good"]
    assert fits["good"].deviance == fits[("good",)].deviance == method(rates, n_knots=1).deviance
    assert "'rate' has 0.0 in row 25 (and 24 more)" in fits.failures["zero"]
    assert "room for 0" in fits.failures["short"]
    assert fits.omitted == {"a by column is missing": 1}
    with pytest.raises(KeyError, match="could not be fitted"):
        fits["empty"]
    with pytest.raises(ek.DataError, match="None of the 3 series"):
        method(data[data.site != "good"], by="site", n_knots=1)


@pytest.mark.filterwarnings("ignore::epiknot.errors.DataWarning")
def test_results_are_invariant_to_executor_and_pickling(data, method):
    data = pd.concat([data, data.head(3).assign(age="1", sex="male", year=[1, 2, 3])])
    local = method(data, by=["age", "sex"], min_knots=1)
    with ThreadPoolExecutor(2) as executor:
        spread = method(data, by=["age", "sex"], min_knots=1, executor=executor)
        assert_frame_equal(
            spread.tidy(ci="empirical", executor=executor), local.tidy(ci="empirical"), check_exact=True
        )
    for other in (spread, pickle.loads(pickle.dumps(local))):
        assert other.failures == local.failures != {}
        assert_frame_equal(other.tidy(), local.tidy(), check_exact=True)
        assert_frame_equal(other.selection, local.selection, check_exact=True)


def test_predict_matches_new_rows_to_their_series(data):
    fits = ek.joinpoint("rate ~ year", data, by=["age", "sex"])
    np.testing.assert_allclose(fits.predict(data).estimate, fits.predict().estimate)
    assert fits.predict([2025]).estimate.tolist() == [
        fit.predict([2025]).estimate[0] for fit in fits.values()
    ]
    with pytest.raises(ek.DataError, match="not among the fitted series"):
        fits.predict(data.assign(sex="all"))


def test_a_series_that_does_not_cover_a_range_has_no_average_over_it(rates):
    fits = ek.joinpoint(
        "rate ~ year", pd.concat([rates.assign(site=1), rates.head(12).assign(site=2)]), by="site"
    )
    with pytest.warns(ek.DataWarning, match="1 series do not cover"):
        assert fits.aapc(2000, 2010).aapc.isna().tolist() == [False, True]


def test_panels_and_overlays(data):
    fits = ek.joinpoint("rate ~ year", data, by=["age", "sex"])
    assert len(fits.plot().axes) == 6
    assert [axes.get_title() for axes in fits.plot(overlay="sex").axes] == [
        "age: 0",
        "age: 25-34",
        "age: 45-54",
    ]
