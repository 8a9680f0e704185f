"""Shifts and rescalings of units, BLAS threads, and arguments that are not frames, for the additive models."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import epiknot as ek
from tests.robustness.arguments import assert_takes_odd_values
from tests.robustness.calls_additive import AREAS, fit_heckman, simulate_people

pytestmark = pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
FORMULA = "y ~ sex + distance + s(age, k=8) + mrf(area)"
INTERVAL_COLUMNS = ["estimate", "lower", "upper"]


def fit_to(data, **options):
    return ek.gamlss(FORMULA, data, **{"lower": "limit", "neighbours": AREAS} | options)


@pytest.mark.parametrize(
    ("family", "shift"),
    [(name, 1e4) for name in ("normal", "gumbel_min", "student_t")]
    + [(name, 0) for name in ("weibull", "lognormal", "inverse_gaussian", "bccg")],
)
@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_fits_and_imputations_follow_the_units(family, shift, scale):
    data = simulate_people()
    moved = data.assign(
        y=(data.y + shift) * scale,
        limit=(data.limit + shift) * scale,
        age=(data.age + 2000) / scale,
        distance=(data.distance - 1e5) * scale,
    )
    before, after = fit_to(data, family=family), fit_to(moved, family=family)
    assert after.loglik + data.y.count() * np.log(scale) == pytest.approx(before.loglik, abs=0.01)
    assert_allclose(
        after.predict()[INTERVAL_COLUMNS] / scale - shift, before.predict()[INTERVAL_COLUMNS], atol=0.003
    )
    assert_allclose(after.terms().p_value, before.terms().p_value, atol=0.002)
    assert_allclose(after.impute(2, rng=1).values / scale - shift, before.impute(2, rng=1).values, atol=0.01)


@pytest.mark.parametrize("selection", ["~ age + distance", "~ age"])
@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_a_selection_model_follows_the_units(selection, scale):
    data = simulate_people()
    moved = data.assign(income=(data.income + 1e4) * scale, age=(data.age + 2000) / scale)
    before, after = (
        ek.copula_selection("income ~ age", frame, selection=selection) for frame in (data, moved)
    )
    assert_allclose(after.dependence()[INTERVAL_COLUMNS], before.dependence()[INTERVAL_COLUMNS], atol=1e-4)
    assert_allclose(
        after.predict()[INTERVAL_COLUMNS] / scale - 1e4, before.predict()[INTERVAL_COLUMNS], atol=1e-3
    )
    assert_allclose(after.impute(2, rng=1).values / scale - 1e4, before.impute(2, rng=1).values, atol=1e-3)


def test_blas_threads_change_no_bit():
    rng, n = np.random.default_rng(0), 33_000
    data = {"x": rng.normal(size=n), "z": rng.normal(size=n), "g": np.arange(n) // 3}
    data["y"] = np.where(rng.random(n) < 0.9, rng.normal(data["x"] + rng.normal(size=n)[data["g"]]), np.nan)
    results = []
    for count in (1, 2):
        with threadpool_limits(count):
            fit = ek.gamlss("y ~ z + s(x, k=100) + re(g)", data)
            tables = fit.tidy(), fit.vcov(), fit.terms(), fit.predict(), fit.effect("x")
        results.append(
            np.concatenate([table.select_dtypes("floating").to_numpy().ravel() for table in tables])
        )
    assert_array_equal(*results)


def test_the_calls_take_odd_arguments():
    linear = {"formula": "y ~ age", "data": simulate_people()}
    selecting = {"formula": "income ~ age", "data": simulate_people(), "selection": "~ age + distance"}
    assert_takes_odd_values(ek.gamlss, formula=FORMULA, data=simulate_people(), neighbours=AREAS)
    assert_takes_odd_values(ek.impute, **linear, family="normal", sigma="~ 1", m=1)
    assert_takes_odd_values(ek.compare_families, **linear, families="normal")
    assert_takes_odd_values(ek.copula_selection, **selecting)
    assert_takes_odd_values(ek.compare_copulas, **selecting, copulas="frank")
    assert_takes_odd_values(ek.datasets.screening_cohort, n=10)


@pytest.mark.parametrize("model", ["gamlss", "selection"])
def test_the_methods_take_odd_arguments(model):
    fit = fit_to(simulate_people()) if model == "gamlss" else fit_heckman()
    for method in (fit.tidy, fit.summary, fit.predict, fit.parameters, fit.residuals):
        assert_takes_odd_values(method)
    assert_takes_odd_values(fit.effect, term="age")
    assert_takes_odd_values(fit.impute, m=1)
    assert_takes_odd_values(fit.plot, terms="age", ax=Figure().subplots())
    assert_takes_odd_values(fit.plot_residuals, kind="qq", ax=Figure().subplots())
    if model == "selection":
        assert_takes_odd_values(fit.dependence)
        default_arguments = {"analysis": lambda frame: (frame.income.mean(), 1.0), "taus": [0], "m": 2}
        assert_takes_odd_values(fit.sensitivity, **default_arguments)
        assert_takes_odd_values(fit.sensitivity(**default_arguments).plot, ax=Figure().subplots())


def test_a_whole_number_that_also_names_a_column_is_refused():
    data = simulate_people().rename(columns={"limit": 21})
    with pytest.raises(ek.OptionError, match=r"Write 21\.0 for the number, or '21' for the column"):
        fit_to(data, lower=21)
    assert fit_to(data, lower="21").loglik == fit_to(simulate_people()).loglik
