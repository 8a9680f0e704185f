"""Contradictory bounds and truncation limits raise errors that name the arguments at fault."""

import numpy as np
import pytest

import epiknot as ek

Y = np.r_[[np.nan] * 10, np.arange(90) % 5 + 2.0]


@pytest.mark.parametrize("call", [ek.gamlss, ek.compare_families, ek.impute])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncate_lower": 0.5, "upper": 0.0}, "truncate_lower=0.5 is above upper=0 in row 0"),
        ({"truncate_lower": 0.5, "upper": "zero"}, r"truncate_lower=0.5 is above upper='zero' \(0\)"),
        (
            {"truncate_lower": 1, "upper": 0, "likelihood": "complete_cases"},
            "truncate_lower=1 is above upper=0",
        ),
        ({"lower": 9, "truncate_upper": 8}, "^lower=9 is above truncate_upper=8"),
        ({"lower": 9, "upper": 8}, "^lower=9 is above upper=8"),
        ({"truncate_lower": 9, "truncate_upper": 8}, "truncate_lower=9 is above truncate_upper=8"),
        ({"truncate_lower": 3}, "below truncate_lower="),
        ({"truncate_upper": 3}, "above truncate_upper="),
        ({"lower": np.inf}, "as lower="),
        ({"truncate_upper": -np.inf}, "as truncate_upper="),
    ],
)
def test_contradictory_limits_are_named(call, options, message):
    with pytest.raises(ek.DataError, match=message):
        call("y ~ 1", {"y": Y, "zero": np.zeros(len(Y))}, **options)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gamma", {"upper": -1}, "satisfy upper=-1, but the gamma"),
        ("poisson", {"lower": 2.2, "upper": 2.8}, "lower=2.2 and upper=2.8"),
        ("poisson", {"lower": 6.2, "truncate_upper": 6.8}, "lower=6.2 and truncate_upper=6.8"),
        ("poisson", {"lower": 0, "truncate_lower": 1.2, "upper": 1.8}, "truncate_lower=1.2 and upper=1.8"),
    ],
)
def test_limits_outside_the_support_are_named(family, options, message):
    with pytest.raises(ek.DataError, match=message):
        ek.gamlss("y ~ 1", {"y": Y}, family=family, **options)


def test_imputation_bounds_are_checked_against_the_fit():
    with pytest.raises(ek.DataError, match="truncate_lower=1 is above upper=0"):
        ek.gamlss("y ~ 1", {"y": Y}, truncate_lower=1).impute(upper=0)
