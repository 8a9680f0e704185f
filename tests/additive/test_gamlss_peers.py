"""Agreement with R's gamlss and survreg, statsmodels and lifelines."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import epiknot as ek
from epiknot.distributions.families import FAMILIES
from epiknot.reference import gamlss as reference

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "gamlss_expected.json").read_text())
RHS = "t + pregnancy + anov + breastf + menarche"


@pytest.fixture(scope="module")
def simulated():
    return pd.read_csv(DATA / "gamlss.csv")


@pytest.fixture(scope="module")
def cohort():
    return ek.datasets.screening_cohort(3000, rng=7).data.assign(t=lambda d: d.birth - 1945)


def assert_matches(fit, case, peer_errors=None):
    assert_allclose([fit.loglik, fit.aic, fit.bic], [case["loglik"], case["aic"], case["bic"]], rtol=1e-9)
    assert (fit.edf, fit.nobs) == (case["edf"], case["n"])
    estimate, se = (
        [value for part in case[name].values() for value in part.values()] for name in ("coef", "se")
    )
    table = fit.tidy()
    assert np.abs((table.estimate - estimate) / se).max() < 1e-3
    assert_allclose(table.se if peer_errors is None else peer_errors, se, rtol=1e-3)


def compute_coarse_weibull_errors(fit, cohort, **limits):
    """gamlss differences its Hessian with steps of 0.001 in the coefficients, which is 1% out for a Weibull.

    The same differences of our likelihood give its errors, and finer ones give ours.
    """
    design = np.column_stack([np.ones(len(cohort)), cohort[RHS.split(" + ")]])
    rows = reference.row_loglik(FAMILIES["weibull"], cohort.menopause.to_numpy(), **limits)
    centre = fit.tidy().estimate.to_numpy()

    def loglik(beta):
        return rows([design @ beta[:-1], beta[-1]]).sum()

    def compute_errors(step):
        steps = step * np.eye(len(centre))
        corners = [
            [sum(s * t * loglik(centre + s * a + t * b) for s in (1, -1) for t in (1, -1)) for a in steps]
            for b in steps
        ]
        return np.sqrt(np.diag(np.linalg.inv(-np.array(corners) / (4 * step**2))))

    assert_allclose(fit.tidy().se, compute_errors(3e-5), rtol=1e-4)
    return compute_errors(1e-3)


def assert_within_band(fit, case, data):
    for part, eta in case["first_rows"].items():
        actual = fit.predict(data.head(len(eta)), part, link=True)
        assert np.abs((actual.estimate - eta) / actual.se).max() < 0.1
    assert abs(fit.edf - case["edf"]) < 1


@pytest.mark.parametrize("name", EXPECTED["gamlss"])
def test_gamlss(simulated, name):
    case, (family, kind) = EXPECTED["gamlss"][name], name.split("_")
    x1, sigma = {"linear": ("x1", "~ 1"), "sigma": ("x1", "~ x1"), "pb": ("s(x1)", "~ s(x1)")}[kind]
    fit = ek.gamlss(f"{family} ~ {x1} + x2", simulated, family=family, sigma=sigma)
    if name == "TF_pb":
        # gamlss's penalty on sigma is at its cap of 1e7, where ours leaves slight curvature that fits as well.
        assert abs(fit.aic - case["aic"]) < 1
        fit = ek.gamlss("TF ~ s(x1) + x2", simulated, family=family, sigma="~ s(x1, penalty=1e7)")
    assert_within_band(fit, case, simulated) if kind == "pb" else assert_matches(fit, case)


@pytest.mark.parametrize("name", EXPECTED["censored"])
def test_censored(cohort, name):
    case, sigma = EXPECTED["censored"][name], "~ t" if name == "GU_sigma" else "~ 1"
    rhs = "s(t) + anov" if name == "GU_pb" else RHS
    fit = ek.gamlss(f"menopause ~ {rhs}", cohort, family=case["family"], sigma=sigma, lower="sage")
    if name == "GU_pb":
        assert_within_band(fit, case, cohort)
    elif name == "WEI":
        assert_matches(fit, case, compute_coarse_weibull_errors(fit, cohort, bounds=(cohort.sage, np.inf)))
    else:
        assert_matches(fit, case)


@pytest.mark.parametrize("name", EXPECTED["truncated"])
def test_truncated(cohort, name):
    case = EXPECTED["truncated"][name]
    fit = ek.gamlss(f"menopause ~ {RHS}", cohort, family=case["family"], truncate_upper=cohort.sage + 0.001)
    observed = cohort.dropna()
    limits = {"truncation": (0, observed.sage + 0.001)}
    assert_matches(
        fit, case, compute_coarse_weibull_errors(fit, observed, **limits) if "WEI" in name else None
    )


@pytest.mark.parametrize("name", EXPECTED["survreg"])
def test_survreg(cohort, name):
    case = EXPECTED["survreg"][name]
    fit = ek.gamlss(
        f"menopause ~ {RHS}", cohort, family={"extreme": "gumbel_min"}.get(name, name), lower="sage"
    )
    estimate = [*case["coef"].values(), case["log_scale"] * (-1 if name == "weibull" else 1)]
    se, table = list(case["se"].values()), fit.tidy()
    assert fit.loglik == pytest.approx(case["loglik"], rel=1e-10)
    assert np.abs((table.estimate - estimate) / se).max() < 1e-4
    assert_allclose(table.se, se, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "logit"), ("binomial", "probit"), ("binomial", "cloglog"), ("poisson", None)],
)
def test_generalised_linear_models(cohort, family, link):
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    data = cohort.assign(y=cohort.anov + cohort.breastf)
    if family == "poisson":
        peer = smf.glm("y ~ t * C(pregnancy)", data, family=sm.families.Poisson(), exposure=data.sage)
        fit = ek.gamlss("y ~ t * C(pregnancy) + offset(log(sage))", data, family=family)
    else:
        links = {
            "logit": sm.families.links.Logit,
            "probit": sm.families.links.Probit,
            "cloglog": sm.families.links.CLogLog,
        }
        peer = smf.glm("anov ~ t * C(pregnancy)", data, family=sm.families.Binomial(links[link]()))
        fit = ek.gamlss("anov ~ t * C(pregnancy)", data, family=family, link=link)
    peer, table = peer.fit(method="newton", tol=1e-12), fit.tidy().set_index("term")
    assert fit.loglik == pytest.approx(peer.llf, rel=1e-10)
    assert np.abs((table.estimate - peer.params) / peer.bse).max(skipna=False) < 1e-4
    assert_allclose(table.se, peer.bse[table.index], rtol=1e-5)


def test_interval_censoring_agrees_with_lifelines(cohort):
    from lifelines import WeibullAFTFitter

    start = np.floor(cohort.menopause_true / 4) * 4
    data = pd.DataFrame({"start": start, "end": start + 4, "anov": cohort.anov})
    peer = WeibullAFTFitter().fit_interval_censoring(data, "start", "end")
    fit = ek.gamlss("y ~ anov", data.assign(y=np.nan), family="weibull", lower="start", upper="end")
    assert fit.loglik == pytest.approx(peer.log_likelihood_, rel=1e-7)
    assert_allclose(fit.tidy().se, peer.standard_errors_.iloc[[1, 0, 2]], rtol=1e-3)


def test_random_intercepts_of_small_groups_give_the_mixed_model():
    import statsmodels.formula.api as smf

    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(np.arange(300), 3), "x": rng.normal(size=900)})
    data["y"] = data.x + 1.5 * rng.normal(size=300)[data.id] + rng.normal(size=900)
    peer, fit = smf.mixedlm("y ~ x", data, groups="id").fit(), ek.gamlss("y ~ x + re(id)", data)
    table = fit.tidy()
    assert_allclose(table.estimate[:2], peer.fe_params, atol=1e-3)
    assert_allclose(table.se[:2], peer.bse_fe, rtol=0.01)
    assert np.exp(2 * table.estimate[2]) == pytest.approx(peer.scale, rel=0.01)
    assert 1 / fit.terms().penalty.iloc[-1] == pytest.approx(peer.cov_re.iloc[0, 0], rel=0.01)
