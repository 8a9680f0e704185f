"""The default imputation of one uncensored column, on synthetic data."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit

import epiknot as ek


def simulate_masked(simulate, row_count=1000, slope=0.0):
    """Return a frame whose `y` is `full`, missing with log odds `slope * x - 0.7`."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    full = pd.Series(simulate(rng, x))
    is_missing = rng.random(row_count) < expit(slope * x - 0.7)
    return pd.DataFrame({"x": x, "full": full, "y": full.mask(is_missing)})


def simulate_bimodal(rng, x):
    return 30 + 4 * x + 8 * (rng.random(len(x)) < 0.3) + rng.normal(0, 1.5, len(x))


def simulate_cigarettes(rng, x):
    rate = 14 * np.exp(0.25 * x) * rng.gamma(8, 1 / 8, len(x))
    return (rng.random(len(x)) < expit(-0.8 - 0.7 * x)) * (1.0 + rng.poisson(rate))


def simulate_costs(rng, x):
    return rng.lognormal(5 + 0.5 * x, 0.5) * (rng.random(len(x)) > 0.6)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
@pytest.mark.parametrize(
    ("simulate", "slope", "tolerance"), [(simulate_bimodal, 2, 0.2), (simulate_cigarettes, 1, 0.3)]
)
def test_the_complete_data_slope_is_recovered(formula, simulate, slope, tolerance):
    data = simulate_masked(simulate, 10_000, slope)
    actual = np.mean([np.polyfit(data.x, frame.y, 1)[0] for frame in ek.impute(formula, data, m=10, rng=1)])
    assert actual == pytest.approx(np.polyfit(data.x, data.full, 1)[0], abs=tolerance)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
def test_skewed_values_stay_positive_and_keep_their_mean(formula):
    data = simulate_masked(lambda rng, x: 0.3 + np.minimum(rng.lognormal(0.9 * x, 0.9 + 0.1 * x), 30), 400)
    imputed = ek.impute(formula, data, rng=1)
    assert 0 < imputed.values.min() < imputed.values.max() < 10 * data.y.max()
    assert np.mean([frame.y.mean() for frame in imputed]) == pytest.approx(data.full.mean(), rel=0.15)


def test_the_model_draws_again_by_the_same_method():
    data = simulate_masked(simulate_costs)
    imputed = ek.impute("y ~ x", data, rng=1)
    assert (imputed.model.method, imputed.model.formula) == ("residual", "y ~ x")
    assert np.mean(imputed.model.impute(rng=2).values == 0) == pytest.approx(0.6, abs=0.1)
    restored = pickle.loads(pickle.dumps(imputed.model))
    with ThreadPoolExecutor(2) as executor:
        assert_array_equal(restored.impute(data=data, rng=1, executor=executor).values, imputed.values)


def test_a_stated_range_does_not_select_a_gamlss():
    imputed = ek.impute("y ~ x", simulate_masked(simulate_costs), lower=0, rng=1)
    assert imputed.model.method == "residual"
    assert np.mean(imputed.values == 0) == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("options", [{"sigma": "~ 1"}, {"family": "normal"}, {"truncate_lower": 0}])
def test_the_arguments_of_a_family_select_a_gamlss(options):
    data = simulate_masked(simulate_bimodal, 200)
    assert isinstance(ek.impute("y ~ x", data, m=2, rng=1, **options).model, ek.GamlssFit)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
def test_ordered_categories_are_kept(formula):
    data = simulate_masked(
        lambda rng, x: pd.Categorical(np.rint(rng.normal(8 + x)).clip(5, 10) * 10, ordered=True)
    )
    imputed = ek.impute(formula, data, m=5, rng=1)
    assert imputed.model.method == "ordinal"
    assert imputed[0].y.dtype == data.y.dtype
    actual = np.mean([np.polyfit(data.x, frame.y.astype(float), 1)[0] for frame in imputed])
    assert actual == pytest.approx(np.polyfit(data.x, data.full.astype(float), 1)[0], rel=0.1)


@pytest.mark.parametrize("labels", [pd.Categorical([1, 2, 3]), pd.array(["a", "b", "c"], dtype="str")])
def test_unordered_categories_are_not_a_scale(labels):
    data = simulate_masked(
        lambda rng, x: labels[np.where(rng.logistic(2 * x) > 0, 1, 2 * rng.integers(2, size=len(x)))]
    )
    imputed = ek.impute("y ~ x", data, rng=1)
    assert (imputed.model.method, imputed[0].y.dtype) == ("multinomial", data.y.dtype)
    x = data.x.to_numpy()[imputed.rows]
    assert np.mean(imputed.values[:, x > 0] == 1) == pytest.approx(expit(2 * x[x > 0]).mean(), abs=0.06)
    with pytest.raises(ek.OptionError, match="unordered categories"):
        ek.impute("y ~ s(x)", data)


def test_an_identifier_is_not_imputed_as_categories():
    with pytest.raises(ek.SizeError, match="150 categories"):
        ek.impute("y ~ 1", {"y": [*(f"id{index}" for index in range(150)), None]})


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x", "y ~ s(x)"])
@pytest.mark.parametrize("value", [2.5, "a"])
def test_a_constant_column_keeps_its_value(formula, value):
    data = simulate_masked(lambda rng, x: [value] * len(x), 100)
    assert set(ek.impute(formula, data, m=2, rng=1)[0].y) == {value}


def test_random_intercepts_reach_the_draws():
    rng = np.random.default_rng(0)
    group = np.arange(2000) % 50
    effects = rng.normal(size=50)[group]
    y = np.where(rng.random(2000) < 0.3, np.nan, rng.normal(effects, 0.5))
    imputed = ek.impute("y ~ re(group)", {"y": y, "group": group}, rng=1)
    assert np.std(imputed.values - effects[imputed.rows]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("argument", ["weights", "sampling_weights"])
def test_weights_set_the_frequencies_of_categories(argument):
    data = {"y": ["a", "b", "c", None] * 300, "w": [7, 2, 1, 1] * 300}
    values = ek.impute("y ~ 1", data, rng=1, **{argument: "w"}).values
    assert np.bincount(values.astype(int).ravel()) / values.size == pytest.approx([0.7, 0.2, 0.1], abs=0.03)


@pytest.mark.parametrize("dtype", ["boolean", "Int8", "float64"])
def test_zeros_and_ones_use_logistic_regression(dtype):
    data = simulate_masked(lambda rng, x: pd.array(rng.logistic(x) > 0).astype(dtype))
    imputed = ek.impute("y ~ x", data, rng=1)
    assert (imputed.model.method, imputed[0].y.dtype) == ("logistic", data.y.dtype)
    x = data.x.to_numpy()[imputed.rows]
    assert imputed.values[:, x > 0].mean() == pytest.approx(expit(x[x > 0]).mean(), abs=0.06)
