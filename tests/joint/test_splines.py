import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epiknot as ek
from epiknot.formulas.natural_spline import evaluate_natural_basis, ns

CASES = json.loads((Path(__file__).parent / "data" / "ns_basis.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["r"])
def test_basis_equals_r(case):
    df = re.search(r"df = (\d)", case["r"])
    options = {"df": int(df[1])} if df else {"knots": case["knots"], "boundary": case["boundary_knots"]}
    basis = np.column_stack(list(ns(np.array(case["x"]), **options).values()))
    np.testing.assert_allclose(basis, case["basis"], atol=1e-13)


@given(st.lists(st.integers(-40, 40), min_size=2, max_size=7, unique=True))
def test_slope_is_the_derivative(knots):
    knots = np.sort(knots).astype(float)
    x = np.linspace(-50, 50, 101)
    change = (evaluate_natural_basis(x + 1e-6, knots) - evaluate_natural_basis(x - 1e-6, knots)) / 2e-6
    np.testing.assert_allclose(evaluate_natural_basis(x, knots, slope=True), change, atol=1e-6)


@pytest.mark.parametrize("options", [{"df": 3}, {"knots": [5]}, {"boundary": [1]}, {"df": 3, "knots": [0.5]}])
def test_invalid_knots_raise(options):
    with pytest.raises(ek.FormulaError):
        ns(np.array([0.0, 0, 0, 0, 1]), **options)
