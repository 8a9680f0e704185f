"""Additive fits are frozen, pickle without index labels, and accept the names that they print."""

import pickle

import numpy as np
import pandas as pd
import pytest

import epiknot as ek


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    x, z, error = rng.normal(size=(3, 300))
    columns = {"x": x, "z": z, "y": x + error, "sex": rng.choice(["f", "m"], 300)}
    frame = pd.DataFrame(columns, index=[f"identifier{index}" for index in range(300)])
    return frame.assign(y=frame["y"].where(z + error / 2 + rng.normal(size=300) > -0.5))


FIT_FUNCTIONS = {
    "gamlss": lambda data, **options: ek.gamlss("y ~ x + re(sex)", data, **options),
    "selection": lambda data, **options: ek.copula_selection("y ~ x", data, selection="~ z", **options),
}


@pytest.mark.parametrize("model", FIT_FUNCTIONS)
def test_fit_is_immutable(data, model):
    fit = FIT_FUNCTIONS[model](data)
    for name in ("loglik", "state", "new_attribute"):
        with pytest.raises(AttributeError):
            setattr(fit, name, 0.0)
    fit.links.clear()
    assert fit.links["mu"] == "identity"


@pytest.mark.parametrize("model", FIT_FUNCTIONS)
def test_pickle_has_no_index_labels(data, model):
    fit = FIT_FUNCTIONS[model](data, weights=pd.Series(2, index=data.index))
    expected = fit.predict()
    assert expected.index.equals(data.index)
    assert b"identifier" not in pickle.dumps((fit, fit.state.restore_data()))
    restored = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(restored.predict(), expected.reset_index(drop=True))
    np.testing.assert_array_equal(restored.residuals(), fit.residuals())


def test_unpickled_fit_imputes_with_original_index(data):
    fit = ek.gamlss("y ~ x", data, lower=pd.Series(-9.0, index=data.index))
    imputed = pickle.loads(pickle.dumps(fit)).impute(2, data=data, rng=1)
    pd.testing.assert_frame_equal(imputed[0], fit.impute(2, rng=1)[0])


def test_effect_accepts_curve_names_from_terms(data):
    fit = ek.gamlss("y ~ s(x, by=sex)", data)
    both_curves = fit.effect("s(x, by=sex)")
    for name, level in zip(fit.terms()["term"][1:], "fm", strict=True):
        expected = both_curves[both_curves["sex"] == level].reset_index(drop=True)
        pd.testing.assert_frame_equal(fit.effect(name), expected)
        np.testing.assert_allclose(fit.plot(name).axes[0].lines[-1].get_ydata(), expected["estimate"])


@pytest.mark.parametrize(
    ("code", "expected"), [("N", "normal"), ("LN", "lognormal"), ("rGU", "gumbel_max"), ("P", "poisson")]
)
def test_gamlss_accepts_gjrm_family_codes(data, code, expected):
    counts = data.assign(y=np.ceil(data["y"].abs()))
    assert ek.gamlss("y ~ x", counts, family=code).family == expected
