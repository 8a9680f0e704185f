"""Units, and arguments that are not frames, for truncated draws, completed data sets and pooling."""

import numpy as np
import pytest

import epiknot as ek
from tests.robustness.arguments import assert_takes_odd_values


@pytest.mark.parametrize("factor", [1e-30, 1e30])
@pytest.mark.parametrize("method", ["rubin", "mix"])
def test_pooling_follows_a_change_of_units(method, factor):
    pairs = np.random.default_rng(1).uniform(1, 2, (5, 2))
    table = ek.pool(map(tuple, pairs), method=method).tidy()
    moved = ek.pool(
        [((estimate + 100) * factor, se * factor) for estimate, se in pairs], method=method
    ).tidy()
    interval_columns = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(moved[interval_columns] / factor - 100, table[interval_columns], atol=1e-9)
    np.testing.assert_allclose([moved.se / factor, moved.fmi], [table.se, table.fmi], rtol=1e-10)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
@pytest.mark.parametrize("family", ["normal", "gumbel_max", "student_t", "weibull", "gamma", "fisk"])
def test_draws_follow_a_change_of_units(family, factor):
    located = family in ("normal", "gumbel_max", "student_t")
    shift, shape = 100 * located, {"nu": 4.0} if family == "student_t" else {}

    def draw(shift, factor):
        location_parameters = {"mu": 5.0, "lower": np.linspace(1, 9, 50), "upper": 12.0}
        moved = {name: (value + shift) * factor for name, value in location_parameters.items()}
        return ek.sample_truncated(family, **moved, sigma=2 * (factor if located else 1), **shape, rng=1)

    np.testing.assert_allclose(draw(shift, factor) / factor - shift, draw(0, 1), rtol=1e-9)


def test_odd_arguments():
    draw = {"family": "weibull", "mu": 50, "sigma": 13}
    assert_takes_odd_values(ek.sample_truncated, **draw)
    assert_takes_odd_values(ek.truncated_quantile, **draw, p=0.5)
    assert_takes_odd_values(ek.pool, fits=[(1, 1), (2, 1)])
    assert_takes_odd_values(lambda fit: ek.pool([fit, fit]).tidy())
    assert_takes_odd_values(lambda se: ek.pool([(1, se), (2, se)], method="mix").tidy())
    made = {"data": {"y": np.float32([1, np.nan])}, "name": "y", "rows": [1], "values": [[2.0], [3.0]]}
    assert_takes_odd_values(ek.Imputed, **made)
    incomplete = {"x": [1.0, 3, 2, 7, 5, np.nan], "y": [np.nan, 2.0, 4, 5, 8, 6]}
    assert_takes_odd_values(ek.impute_chained, data=incomplete, m=2, iterations=1)
    imputed, mean = ek.Imputed(**made), {"analysis": lambda frame: (frame.y.mean(), 1)}
    assert_takes_odd_values(imputed.analyse, **mean)
    pooled = imputed.analyse(**mean)
    for method in (imputed.to_long, pooled.tidy, pooled.summary, pooled.apply):
        assert_takes_odd_values(method)
