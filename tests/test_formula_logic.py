"""Comparisons in formulas give the same rows in every dtype, and never hide an undefined value."""

import numpy as np
import pandas as pd
import pytest

import epiknot as ek


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    columns = {
        "stage": rng.integers(1, 5, 200),
        "x": rng.integers(-5, 30, 200) / 10,
        "y": rng.normal(size=200),
    }
    return pd.DataFrame(columns | {"sex": rng.choice(["f", "m"], 200)}).query("x != 0")


def assert_term_equals(term, data, expected):
    slope = ek.gamlss(f"y ~ I({term})", data).tidy().estimate[1]
    assert slope == pytest.approx(np.polyfit(np.asarray(expected, float), data.y, 1)[0], rel=1e-8)


@pytest.mark.parametrize("dtype", [int, float, str, "category"])
@pytest.mark.parametrize(
    "term", ["(stage == 4) | (stage == 3)", "(stage == '4') + ('3' == stage)", "stage.isin([3, '4'])",
             "np.isin(stage, [3, 4])", "np.where((stage != 1) & (stage != 2), 1, 0)"]
)  # fmt: skip
def test_a_constant_matches_a_column_in_any_dtype(data, dtype, term):
    assert_term_equals(term, data.astype({"stage": dtype}), data.stage >= 3)


@pytest.mark.parametrize("term", ["x > 1.1", "x >= 0.7", "x == 1.1", "0.7 <= x"])
def test_single_precision_does_not_cross_a_threshold(data, term):
    assert_term_equals(term, data.astype({"x": "float32"}), data.eval(term))


def test_a_threshold_that_single_precision_cannot_hold_is_exact(data):
    assert_term_equals("x > 0.99999999", data, data.x >= 1)


@pytest.mark.parametrize("term", ["log(x) > 0", "~(log(x) > 0)", "np.where(log(x) > 0, 1, 0)"])
def test_an_undefined_comparison_is_an_error(data, term):
    with pytest.raises(ek.DataError, match="nan in row"):
        ek.gamlss(f"y ~ I({term})", data)


def test_a_defined_operand_decides_a_logical_operator(data):
    assert_term_equals("(x > 0) & (log(x) > 0)", data, data.x > 1)
    assert_term_equals("(x < 0) | (log(x) > 0)", data, (data.x < 0) | (data.x > 1))


def test_an_unknown_level_in_a_comparison_is_an_error(data):
    with pytest.raises(ek.DataError, match=r"'sex' has 'F' in row 1"):
        ek.gamlss("y ~ I(sex == 'f')", data).predict({"sex": ["f", "F"]})


def test_text_is_not_compared_with_a_numeric_column(data):
    with pytest.raises(ek.FormulaError, match="the text 'IV'"):
        ek.gamlss("y ~ I((stage == 'IV') | (x > 1))", data)
