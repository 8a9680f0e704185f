"""The chain kernel against its NumPy reference and against known truths."""

from types import SimpleNamespace

import numpy as np
import pytest

import epiknot as ek
from epiknot._core.imputation import evaluate_program, run_chains
from epiknot.reference import chained as reference


def read_column(index):
    return [("column", [index])]


def build_model(columns, method="residual", *, smooth=True, derived=(), groups=None, overrides=None):
    """Return a model that imputes each incomplete column, unless it is derived, from all the others."""
    terms = list(range(len(columns)))
    defaults = {"method": method, "level_count": 0, "predictors": terms, "lower": None, "upper": None}
    defaults |= {"condition": None, "otherwise": np.nan, "delta": 0.0, "is_cluster_level": False}
    targets = [
        SimpleNamespace(name=f"x{index}", column=index, **defaults | (overrides or {}).get(index, {}))
        for index in terms
        if np.isnan(columns[index]).any() and index not in dict(derived)
    ]
    return SimpleNamespace(
        columns=[np.array(column, dtype=float) for column in columns],
        terms=[read_column(index) for index in terms],
        smooth_terms=terms if smooth else [],
        targets=targets,
        derived=[
            SimpleNamespace(name=f"x{index}", column=index, program=program) for index, program in derived
        ],
        groups=groups,
    )


def complete(model, m=10, iteration_count=1):
    """Return the completed data as (data sets, columns, rows)."""
    completed = np.tile(model.columns, (m, 1, 1))
    draws = run_chains(model, range(m), 1, 0, iteration_count, None)["values"]
    for output, values in zip([*model.targets, *model.derived], draws, strict=True):
        completed[:, output.column, np.isnan(model.columns[output.column])] = values
    return completed


def mask(values, rng, log_odds=-1.0):
    return np.where(rng.logistic(size=len(values)) < log_odds, np.nan, values)


def generate_columns(row_count=200):
    rng = np.random.default_rng(1)
    x, *others = rng.normal(size=row_count) + rng.normal(size=(3, row_count))
    return [x, *(mask(column, rng, x - 1) for column in others)]


@pytest.mark.parametrize("method", ["normal", "pmm", "residual"])
def test_completed_moments_agree_with_the_reference(method):
    columns, rng, m = generate_columns(), np.random.default_rng(2), 100
    expected = [reference.run_chain(np.column_stack(columns), method, 3, rng).T for _ in range(m)]
    actual = complete(build_model(columns, method, smooth=False), m, 3)
    actual, expected = (
        np.array([[*data[1:].mean(axis=1), *np.cov(data)[1:].ravel()] for data in completed])
        for completed in (actual, expected)
    )
    standard_errors = np.sqrt((actual.var(axis=0) + expected.var(axis=0)) / m)
    np.testing.assert_array_less(np.abs(actual.mean(axis=0) - expected.mean(axis=0)), 4 * standard_errors)
    # The log ratio of two SDs from 100 draws has a standard error of 0.1.
    np.testing.assert_allclose(np.log(actual.std(axis=0) / expected.std(axis=0)), 0, atol=0.4)


def test_draws_do_not_depend_on_threads_or_on_the_split_of_chains():
    model = build_model(generate_columns())
    with ek.threads(3):
        expected = run_chains(model, range(4), 7, 0, 3, None)
    with ek.threads(1):
        actual = run_chains(model, [3, 1], 7, 0, 3, None)
    np.testing.assert_array_equal(actual["values"][1], expected["values"][1][[3, 1]])
    np.testing.assert_allclose(actual["means"][:, -1, 1], actual["values"][1].mean(axis=1))
    np.testing.assert_allclose(actual["sds"][:, -1, 1], actual["values"][1].std(axis=1))


def test_a_continued_chain_equals_an_uninterrupted_one():
    """The continued chain computes the Gram matrix that the other has updated."""
    model = build_model(generate_columns(), "normal")
    start = run_chains(model, range(2), 7, 0, 4, None)["values"]
    actual, expected = run_chains(model, range(2), 7, 4, 2, start), run_chains(model, range(2), 7, 0, 6, None)
    np.testing.assert_allclose(actual["values"][0], expected["values"][0], atol=1e-10)


RESPONSES = {
    "bimodal": lambda rng, x: 30 + 4 * x + 8 * (rng.random(len(x)) < 0.3) + rng.normal(0, 1.5, len(x)),
    "zero_inflated": lambda rng, x: (
        (rng.logistic(size=len(x)) > 0.8 + 0.7 * x) * rng.poisson(14 * np.exp(0.25 * x))
    ),
    "lognormal": lambda rng, x: rng.lognormal(0.5 * x, 0.5),
    "quadratic": lambda rng, x: rng.normal(x**2),
    "rating": lambda rng, x: np.clip(np.rint(rng.normal(3 + 0.8 * x)), 1, 5),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_residual_draws_recover_the_slope_and_keep_the_support(name):
    rng = np.random.default_rng(1)
    x = rng.normal(size=10_000)
    y = RESPONSES[name](rng, x)
    completed = complete(build_model([x, mask(y, rng, x - 0.6)]))[:, 1]
    assert np.polyfit(x, completed.mean(axis=0), 1)[0] == pytest.approx(
        np.polyfit(x, y, 1)[0], abs=0.04 * y.std()
    )
    assert (completed.min() > 0) == (y.min() > 0)
    assert np.all(completed % 1 == 0) == np.all(y % 1 == 0)
    if name == "rating":
        assert set(completed.ravel()) == {1, 2, 3, 4, 5}


def test_a_rounded_measurement_is_extrapolated_in_its_step():
    rng = np.random.default_rng(1)
    x = rng.normal(size=400)
    y = 5 * np.rint(rng.normal(20 + 2 * x, 0.7))
    completed = complete(build_model([x, np.where(x > 0.8, np.nan, y)]), 20)[:, 1]
    assert np.all(completed % 5 == 0)
    assert completed[:, x > 1.5].mean() == pytest.approx(y[x > 1.5].mean(), abs=3)


def test_columns_that_determine_each_other_do_not_drift():
    rng = np.random.default_rng(1)
    age = rng.uniform(0, 20, 700)
    height = (50 + 30 * np.sqrt(age)) * rng.lognormal(0, 0.04, 700)
    bmi = (15 + 0.015 * age**2) * rng.lognormal(0, 0.12, 700)
    is_missing = (age < 3) & (rng.random(700) < 0.2)
    columns = [age, np.where(is_missing, np.nan, height), bmi * height**2, np.where(is_missing, np.nan, bmi)]
    completed = complete(build_model(columns), 5, 40)[:, 1, is_missing]
    assert np.abs(np.log(completed / height[is_missing])).mean() < 0.1


def test_an_outlying_predictor_is_not_exponentiated():
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    y = rng.lognormal(x, 0.3)
    draws = complete(build_model([[*x, 30, -30], [*y, np.nan, np.nan]]))[:, 1, -2:]
    assert np.all((y.max() < draws[:, 0]) & (draws[:, 0] < 100 * y.max()))
    assert np.all((draws[:, 1] > 0) & (draws[:, 1] < y.min()))


@pytest.mark.parametrize("method", ["pmm", "residual"])
def test_all_rows_with_tied_means_can_be_donors(method):
    rng = np.random.default_rng(1)
    arm = rng.integers(2, size=2000)
    y = mask(rng.normal(3 * arm), rng)
    draws = complete(build_model([arm, y], method), 1)[0, 1, np.isnan(y) & (arm == 1)]
    assert len(set(draws)) > len(draws) / 4


@pytest.mark.parametrize("method", ["normal", "pmm", "residual"])
def test_draws_satisfy_bounds_from_an_imputed_column(method):
    columns = generate_columns()
    completed = complete(build_model(columns, method, overrides={1: {"lower": read_column(2)}}), 3, 2)
    assert np.all((completed[:, 1] >= completed[:, 2])[:, np.isnan(columns[1])])


def test_deltas_use_common_random_numbers():
    columns = generate_columns()[:2]
    difference = complete(build_model(columns, overrides={1: {"delta": -5.0}})) - complete(
        build_model(columns)
    )
    np.testing.assert_allclose(difference[:, 1, np.isnan(columns[1])], -5)


def test_derived_columns_follow_their_inputs_without_feedback():
    x, y = generate_columns()[:2]
    double, square = (
        [*read_column(1), *read_column(1), ("add", [])],
        [*read_column(3), *read_column(3), ("multiply", [])],
    )
    completed = complete(
        build_model([x, y, 4 * y**2, 2 * y], "normal", derived=[(2, square), (3, double)]), 2, 3
    )
    np.testing.assert_allclose(completed[:, 2], 4 * completed[:, 1] ** 2)
    np.testing.assert_allclose(completed[:, :2], complete(build_model([x, y], "normal"), 2, 3), atol=1e-10)


def test_a_condition_on_a_later_target_holds_after_each_iteration():
    rng = np.random.default_rng(1)
    smoker = rng.integers(2, size=300)
    is_missing = rng.random(300) < 0.3
    columns = [
        np.where(is_missing, np.nan, column) for column in (smoker * (1 + rng.poisson(9, 300)), smoker)
    ]
    overrides = {
        0: {"condition": read_column(1), "otherwise": 0.0},
        1: {"method": "logistic", "level_count": 2},
    }
    completed = complete(build_model(columns, overrides=overrides), 3, 2)
    np.testing.assert_array_equal(completed[:, 0] > 0, completed[:, 1])


def test_constant_and_collinear_terms_are_dropped_and_reported():
    x, y = generate_columns()[:2]
    model = build_model([x, y, 1e9 + 3 * x, np.full(len(x), 0.1)], "normal")
    assert run_chains(model, [0], 1, 0, 1, None)["dropped"] == [(0, 2), (0, 3)]
    np.testing.assert_allclose(
        complete(model)[:, 1], complete(build_model([x, y], "normal"))[:, 1], atol=1e-10
    )


@pytest.mark.parametrize("method", ["normal", "pmm", "residual"])
@pytest.mark.parametrize("observed_count", [1, 2, 12])
def test_more_predictors_than_observed_rows_give_finite_draws(method, observed_count):
    columns = np.random.default_rng(1).lognormal(size=(30, 20))
    columns[0, observed_count:] = np.nan
    assert np.isfinite(complete(build_model(columns, method))).all()


@pytest.mark.parametrize("method", ["normal", "pmm", "residual", "logistic"])
def test_random_intercepts_keep_the_variance_between_groups(method):
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(300), 10)
    x = rng.normal(size=3000)
    y = rng.normal(0.5 * x + rng.normal(size=300)[groups])
    overrides = {1: {"level_count": 2}} if method == "logistic" else None
    y = 1.0 * (y > 0) if overrides else y
    completed = complete(build_model([x, mask(y, rng, 0)], method, groups=groups, overrides=overrides))[:, 1]
    actual = completed.reshape(10, 300, 10).mean(axis=2).var(axis=1).mean()
    assert actual == pytest.approx(y.reshape(300, 10).mean(axis=1).var(), rel=0.12)


def test_a_cluster_level_column_has_one_value_in_each_group():
    rng = np.random.default_rng(1)
    groups, size = np.repeat(np.arange(100), 8), rng.normal(size=100)
    observed = mask(mask(size, rng)[groups], rng)
    overrides = {1: {"is_cluster_level": True}}
    model = build_model([rng.normal(size[groups]), observed], groups=groups, overrides=overrides)
    completed = complete(model)[:, 1].reshape(10, 100, 8)
    assert np.ptp(completed, axis=2).max() == 0
    is_drawn = np.isnan(observed).reshape(100, 8).all(axis=1)
    assert np.corrcoef(completed[:, is_drawn, 0].mean(axis=0), size[is_drawn])[0, 1] > 0.8


def test_programs_propagate_only_the_missing_values_that_they_use():
    x = np.array([-1.0, 4.0, np.nan])
    is_positive = [*read_column(0), ("constant", [0]), ("greater", [])]
    program = [*is_positive, *read_column(0), ("sqrt", []), ("constant", [7]), ("select", [])]
    np.testing.assert_array_equal(evaluate_program([x], program), [7, 2, np.nan])
    with pytest.raises(ek.DataError, match="add"):
        evaluate_program([x], [*read_column(0), ("add", [])])


def test_crossed_bounds_name_the_column():
    overrides = {1: {"lower": [("constant", [2])], "upper": [("constant", [1])]}}
    with pytest.raises(ek.DataError, match=r"'x1'.*lower bound 2 exceeds its upper bound 1"):
        complete(build_model(generate_columns(), overrides=overrides))
