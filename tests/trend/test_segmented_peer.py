"""Against R's segmented 2.2.1, and a separate multi-start search."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

SHIPPED = Path(__file__).parent / "data"
CASES = {
    "gaussian_1": ("y ~ x", {}),
    "gaussian_2": ("y ~ time", {}),
    "gaussian_3": ("Anomaly ~ Year", {}),
    "binomial_down": ("I(cases / births) ~ age", {"family": "binomial", "weights": "births"}),
    "poisson_offset": ("deaths ~ year", {"family": "poisson", "exposure": "pop"}),
    "covariates": ("y ~ x + z + g", {}),
    "weighted": ("y ~ x", {"weights": "w"}),
}


@pytest.fixture
def case(request, name):
    directory = SHIPPED / name
    if not directory.exists():
        directory = request.getfixturevalue("reference_data") / "trend" / "segmented" / name
    expected, data = (
        json.loads((directory / "expected.json").read_text()),
        pd.read_csv(directory / "data.csv"),
    )
    formula, options = CASES[name]
    return ek.segmented(formula, data, n_knots=len(expected["breakpoints"]), **options), expected


@pytest.mark.parametrize("name", CASES)
def test_the_deviance_is_no_larger(case):
    fit, expected = case
    assert fit.deviance <= min(expected["deviance"], expected["direct_search"]["deviance"]) * (1 + 1e-10)
    np.testing.assert_allclose(fit.knots, expected["direct_search"]["breakpoints"], rtol=1e-6)


@pytest.mark.parametrize("name", ["gaussian_1", "binomial_down", "poisson_offset"])
def test_the_same_optimum_has_the_same_inference(case):
    fit, expected = case
    tidy, segments = fit.tidy(ci="parametric").set_index("term"), fit.segments(ci="parametric")
    knots, slopes = pd.DataFrame(expected["breakpoints"]), pd.DataFrame(expected["slope"])
    coefficients = pd.DataFrame(expected["coefficients"])
    ours = tidy[tidy.index.str.match("Intercept|slope1|change")]
    np.testing.assert_allclose(ours[["estimate", "se"]], coefficients[["Estimate", "Std. Error"]], rtol=1e-5)
    np.testing.assert_allclose(tidy.se[tidy.part == "knot"], knots["St.Err"], rtol=1e-5)
    # R rounds its slopes and limits to five digits.
    ours = tidy[tidy.index.str.match("slope")][["estimate", "se", "lower", "upper"]]
    np.testing.assert_allclose(ours, slopes[["Est.", "St.Err.", "CI(95%).l", "CI(95%).u"]], rtol=1e-4)
    limits = pd.DataFrame(expected["confint_delta"])[["CI(95%).low", "CI(95%).up"]]
    np.testing.assert_allclose(fit.knot_intervals(ci="parametric")[["lower", "upper"]], limits, rtol=1e-5)
    assert (fit.loglik, fit.aic, fit.bic) == pytest.approx(
        [expected[key] for key in ("loglik", "aic", "bic")]
    )
    # R averages those rounded slopes.
    rounding, average = 5e-5 * slopes["Est."].abs().max(), fit.aapc(ci="parametric").iloc[0]
    if "apc" in expected:
        np.testing.assert_allclose(
            segments[["apc", "lower", "upper"]], pd.DataFrame(expected["apc"]).iloc[:, 1:], rtol=1e-4
        )
        np.testing.assert_allclose(
            average[["aapc", "lower", "upper"]] / 100, list(expected["aapc_exp"].values()), atol=rounding
        )
    else:
        assert average.slope == pytest.approx(expected["aapc"]["Est."], abs=rounding)
        assert average.slope_se == pytest.approx(expected["aapc"]["St.Err"], rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_the_davies_test(case):
    fit, expected = case
    assert fit.davies_test().at[0, "at"] == pytest.approx(expected["davies"]["statistic"])
    assert fit.davies_test().p_value[0] == pytest.approx(expected["davies"]["p"], rel=1e-6, abs=0)


@pytest.mark.parametrize("name", [name for name in CASES if name != "weighted"])
def test_the_score_test(case):
    """With weights R's statistic is not the score statistic; the reference implementation checks ours."""
    fit, expected = case
    assert fit.score_test().statistic[0] == pytest.approx(expected["pscore"]["statistic"], rel=1e-6)
    assert fit.score_test().p_value[0] == pytest.approx(expected["pscore"]["p"], rel=1e-4, abs=0)
