"""The imputation functions below the public interface."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import epiknot as ek
from epiknot.additive.gamlss.problem import GamlssSpec
from epiknot.imputation import model_averaging
from epiknot.imputation.gamlss_draws import DrawOptions, draw_values
from epiknot.imputation.support_limits import BoundKind, Side, classify_bound
from epiknot.imputation.univariate import impute_column

FAMILIES = ["normal", "logistic"]


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    return {"x": x, "y": np.where(np.arange(100) < 20, np.nan, rng.normal(x))}


def impute_by_averaging(arrays):
    options = DrawOptions(m=20, method="posterior", seed=1)
    return impute_column(GamlssSpec(formula="y ~ x"), arrays, FAMILIES, "~ 1", "error", options)


def test_a_column_is_drawn_from_arrays_as_by_the_public_call(arrays):
    column = impute_by_averaging(arrays).column
    expected = ek.impute("y ~ x", arrays, family=FAMILIES, sigma="~ 1", rng=1)
    assert_array_equal(column.rows, np.arange(20))
    assert_array_equal(column.values, expected.values)


@pytest.mark.parametrize("side", Side)
@pytest.mark.parametrize(
    ("bound", "observed", "expected"),
    [
        ([0, 0], [1, 2, 3], BoundKind.POINT_MASS),
        ([0, 0], [0, 0, 1.5], BoundKind.POINT_MASS),
        ([0, 0], [0, 0.5, 1.5], BoundKind.TRUNCATION),
        ([0.5, 0.5], [1, 2, 3], BoundKind.TRUNCATION),
        ([2, 2], [1, 2, 3], BoundKind.CENSORING),
        ([0, -1], [1, 2, 3], BoundKind.CENSORING),
        ([-np.inf, -np.inf], [1, 2, 3], BoundKind.CENSORING),
    ],
)
def test_bounds_are_classified_symmetrically(bound, observed, expected, side):
    sign = 1.0 if side is Side.LOWER else -1.0
    assert classify_bound(sign * np.array(bound), sign * np.array(observed), side) is expected


@pytest.mark.parametrize(
    ("faults", "family", "note"),
    [
        ({"normal": "error"}, "logistic", "The best model, normal, was not used. No draws from normal."),
        ({"logistic": "error"}, "normal", "Not used, since they cannot impute every row: logistic."),
        ({"normal": "error", "logistic": "error"}, None, "No draws from normal."),
    ],
)
@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
def test_model_averaging_reallocates_the_data_sets_of_a_rejected_model(
    arrays, monkeypatch, faults, family, note
):
    def draw_with_faults(state, *arguments):
        fault = faults.get(state.family.name)
        if fault == "error":
            raise ek.DataError(f"No draws from {state.family.name}.")
        return draw_values(state, *arguments)

    monkeypatch.setattr(model_averaging, "draw_values", draw_with_faults)
    if family is None:
        with pytest.raises(ek.DataError, match=note):
            impute_by_averaging(arrays)
        return
    result = impute_by_averaging(arrays)
    notes = " ".join(result.column.notes)
    assert result.state.family.name == family
    assert f"20 from {family}" in notes
    assert note in notes
