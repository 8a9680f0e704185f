import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import epiknot as ek

DATA = Path(__file__).parent / "data"
GJRM = json.loads((DATA / "gjrm.json").read_text())
COHORT = "pregnancy + anov + breastf + s(birth) + s(ipccap) + s(menarche) + mrf(muni)"


def build_options(case):
    return {"family": case["margin"], "copula": case["copula"], "link": case["link"], "df": case.get("dof")}


def refit(case, data, **changes):
    formulas = {part: "~ " + " + ".join(["1", *list(terms)[1:]]) for part, terms in case["coef"].items()}
    formula = case["y"] + formulas.pop("mu")
    return ek.copula_selection(
        formula, data, **formulas, **build_options(case), weights=case.get("weights"), **changes
    )


def assert_same_optimum(fit, case):
    estimates, standard_errors = (
        np.array([x for part in case[key].values() for x in part.values()]) for key in ("coef", "se")
    )
    assert fit.loglik == pytest.approx(case["loglik"], rel=1e-6)
    np.testing.assert_allclose((fit.tidy().estimate - estimates) / standard_errors, 0, atol=1e-3)
    np.testing.assert_allclose(fit.tidy().se, standard_errors, rtol=1e-3)


@pytest.fixture(scope="module")
def data():
    return pd.read_csv(DATA / "selection.csv")


@pytest.mark.parametrize("name", [name for name in GJRM["parametric"] if name != "wrong_sign"])
def test_parametric_fits_equal_gjrm(name, data):
    case = GJRM["parametric"][name]
    fit = refit(case, data)
    assert_same_optimum(fit, case)
    assert fit.aic == pytest.approx(case["aic"], rel=1e-6)
    if np.ndim(case["theta"]) == 0:
        assert fit.theta == pytest.approx(case["theta"], rel=1e-4)
        # GJRM approximates tau for these two; test_tau_is_that_of_the_copula checks ours.
        assert fit.tau == pytest.approx(case["tau"], abs=1e-3 if case["copula"] in ("F", "PL") else 1e-5)
    else:
        taus = np.unique(fit.parameters().tau.round(9))
        np.testing.assert_allclose(taus, sorted(case["tau"]), atol=1e-5)


def test_a_copula_of_the_wrong_sign_warns_of_independence(data):
    case = GJRM["parametric"]["wrong_sign"]
    with pytest.warns(ek.StatisticalWarning, match="independence.*joe270"):
        fit = refit(case, data)
    assert fit.loglik == pytest.approx(case["loglik"], rel=1e-6)
    assert fit.boundary == "independence"
    tau = fit.dependence().iloc[1]
    assert np.isnan(tau.se)
    assert 0 <= tau.lower < 1e-6 < tau.upper < 0.01
    independent = refit(case, data, tau=0)
    assert independent.loglik == pytest.approx(fit.loglik, abs=1e-6)
    assert fit.impute(30, rng=1).values.mean() == pytest.approx(
        independent.impute(30, rng=1).values.mean(), abs=0.1
    )


@pytest.mark.parametrize(
    ("name", "selection", "mu"),
    [
        ("J270_logit_GU", "anov + s(birth) + s(menarche) + mrf(muni)", "anov + s(birth) + mrf(muni)"),
        ("N_probit_N", COHORT, COHORT.replace(" + s(menarche)", "")),
    ],
)
def test_smooth_fits_lie_well_inside_their_bands(name, selection, mu):
    case, recorded = GJRM["smooth"][name], pd.read_csv(DATA / "smooth.csv")
    cohort = ek.datasets.screening_cohort(3000, rng=7)
    data = cohort.data.assign(y=recorded.y_copula)
    fit = ek.copula_selection(
        f"y ~ {mu}", data, selection=f"~ {selection}", neighbours=cohort.neighbours, **build_options(case)
    )
    for part in ("selection", "mu"):
        actual = fit.predict(what=part, link=True)
        distance = ((actual.estimate - recorded[f"{name}_{part}"]) / actual.se).abs().dropna()
        assert distance.mean() < 0.5, part
        assert (distance < 1.96).mean() > 0.99, part
    tau = fit.dependence().iloc[1]
    assert tau.lower < case["tau"] < tau.upper


def test_heckmans_log_wage_model(reference_data):
    expected = json.loads((reference_data / "impute/expected.json").read_text())
    case = expected["selection"]["mroz_log_wage"]
    fit = refit(case, pd.read_csv(reference_data / "impute/mroz87.csv"))
    assert round(fit.loglik, 3) == -832.885
    assert_same_optimum(fit, case)


def test_both_maxima_of_the_mroz_wage_model(reference_data):
    expected = json.loads((reference_data / "impute/expected.json").read_text())
    case, data = expected["selection"]["mroz_wage"], pd.read_csv(reference_data / "impute/mroz87.csv")
    higher, textbook = (expected["heckman_mroz"][key] for key in ("higher_maximum", "textbook_local_maximum"))
    fit = refit(case, data)
    assert_same_optimum(fit, higher)
    np.testing.assert_allclose(fit.maxima.loglik, [higher["loglik"], textbook["loglik"]], rtol=1e-6)
    assert "Maxima" in repr(fit)
    assert_same_optimum(refit(case, data, start_tau=0), textbook)


@pytest.mark.parametrize(
    ("n", "areas", "seed"), [(10_000, 78, 1), (10_000, 78, 2), (50_000, 78, 3), (3000, 500, 1)]
)
def test_the_papers_model_reaches_strong_negative_dependence(n, areas, seed):
    cohort = ek.datasets.screening_cohort(n, areas=areas, rng=seed)
    model = {"family": "gumbel_min", "link": "logit", "copula": "joe270", "neighbours": cohort.neighbours}
    fit = ek.copula_selection(f"menopause ~ {COHORT}", cohort.data, selection=f"~ {COHORT}", **model)
    assert fit.tau < -0.85
    imputed = fit.impute(3, lower="sage", rng=1)
    assert (imputed.values > cohort.data.sage.to_numpy()[imputed.rows]).all()
