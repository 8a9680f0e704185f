"""Synthetic data for the additive models' tests and benchmarks."""

import numpy as np
import pandas as pd

import epiknot as ek
from epiknot.additive.selection.problem import get_margin
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.copulas import get_copula
from epiknot.distributions.families import apply_inverse_link
from epiknot.reference.selection import conditional

RHS = "pregnancy + anov + breastf + s(birth) + s(ipccap) + s(menarche) + mrf(muni)"
SLOPE = 0.3
# The intercept of mu, and the other parameters, on their link scales.
LEVELS = {
    "weibull": (1.0, 0.7),
    "inverse_gaussian": (0.0, -0.7),
    "student_t": (1.0, 0.0, 1.6),
    "bccg": (5.0, -1.6, 0.5),
    "fisk": (1.0, 1.2),
    "dagum": (1.0, 1.2, -0.3),
    "singh_maddala": (1.0, 1.2, 0.3),
    "beta": (0.0, -0.8),
    "binomial": (0.0,),
    "poisson": (1.0,),
}


def cohort(n, shape="paper", seed=1):
    """The data and map: as in the paper, with "no ties" in the splines' covariates, "3,000 areas" or "whole years"."""
    areas = 3000 if shape == "3,000 areas" else 78
    data, neighbours, *_ = ek.datasets.screening_cohort(
        n, areas=areas, whole_years=shape == "whole years", rng=seed
    )
    if shape == "no ties":
        jitter = np.random.default_rng(0).uniform(-0.5, 0.5, (n, 3))
        data[["birth", "ipccap", "menarche"]] = data[["birth", "ipccap", "menarche"]] + jitter
    return data.assign(observed=data.menopause.notna().astype(int)), neighbours


def paper_model(cohort, copula="joe270"):
    options = {"family": "gumbel_min", "link": "logit", "copula": copula, "neighbours": cohort.neighbours}
    return ek.copula_selection(f"menopause ~ {RHS}", cohort.data, selection=f"~ {RHS}", **options)


def simulate(n, seed, *, family="normal", copula="gaussian", tau=0.4, link="probit"):
    """y is `full` where it is observed. mu rises by SLOPE with x, and z affects selection alone."""
    rng = np.random.default_rng(seed)
    margin_family = get_margin(family, link, None)
    copula_model = get_copula(copula)
    x, z, v = rng.normal(size=n), rng.normal(size=n), rng.uniform(1e-9, 1 - 1e-9, n)
    mu, *others = LEVELS.get(family, (1.0, -0.5))
    full = Distribution(margin_family, [mu + SLOPE * x, *(np.full(n, level) for level in others)]).quantile(v)
    is_observed, theta = (
        apply_inverse_link(link, 0.4 + 0.4 * x + 0.8 * z).clip(1e-12, 1 - 1e-12),
        copula_model.theta(copula_model.predictor(tau)),
    )
    if family == "binomial":
        missing = rng.random(n) > conditional(copula, is_observed, 1 - v, theta)
    else:
        missing = rng.random(n) < conditional(copula, 1 - is_observed, v, theta)
    return pd.DataFrame({"x": x, "z": z, "y": np.where(missing, np.nan, full), "full": full})
