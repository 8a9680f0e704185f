"""`analyse` reuses the unchanged part of a design, and gives the results of separate fits."""

import numpy as np
import pandas as pd
import pytest

import epiknot as ek
from epiknot.additive.terms.cache import TermCache, get_or_build
from epiknot.errors import warn

FORMULA = "y ~ x + s(age, k=6) + C(group) + ns(z, df=2)"


def impute_column(name):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(120, 4)), columns=["y", "x", "age", "z"])
    data["group"], data["weight"] = np.arange(120) % 3.0, rng.integers(1, 4, 120).astype(float)
    values = rng.choice(data[name], (2, 20))
    return ek.Imputed(data.assign(**{name: data[name].mask(data.index < 20)}), name, range(20), values)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        *((name, FORMULA) for name in ("y", "x", "age", "z", "group", "weight")),
        ("x", "y ~ x * C(group)"),
        ("x", "y ~ x + z"),
        ("weight", "y ~ weight + C(group)"),
    ],
)
def test_results_are_identical_to_separate_fits(name, formula):
    def fit_model(frame):
        return ek.gamlss(formula, frame, weights="weight")

    imputed = impute_column(name)
    actual, expected = imputed.analyse(fit_model).fits[1], fit_model(imputed[1])
    pd.testing.assert_frame_equal(actual.tidy(), expected.tidy(), check_exact=True)
    pd.testing.assert_frame_equal(actual.predict(imputed[0]), expected.predict(imputed[0]), check_exact=True)


def test_unchanged_terms_are_shared():
    fits = impute_column("x").analyse(lambda frame: ek.gamlss(FORMULA, frame)).fits
    first, second = (fit.state.predictors["mu"] for fit in fits)
    assert first.smooths[0] is second.smooths[0]
    assert first.linear.design is second.linear.design


def test_level_order_invalidates_an_entry_and_warnings_are_repeated():
    def build_value():
        warn("Test warning.", ek.StatisticalWarning)
        return object()

    cache, values = TermCache(), []
    for levels in ("ab", "ab", "ba"):
        frame = pd.DataFrame({"group": pd.Categorical.from_codes([0, 1], list(levels))})
        with cache.activate(), pytest.warns(ek.StatisticalWarning, match="Test warning"):
            values.append(get_or_build("key", ["group"], frame, build_value))
    assert values[0] is values[1]
    assert values[1] is not values[2]
