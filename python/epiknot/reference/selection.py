"""The selection model as the textbooks state it, with no care taken in the tails."""

from typing import Any

import numpy as np
from scipy import integrate, optimize, stats

from epiknot.distributions.families import Family, apply_inverse_link
from epiknot.frames import FloatArray
from epiknot.reference.gamlss import RowLoglik, distribution


def closed_form(form: str, u: Any, v: Any, t: Any, maths: Any = np) -> Any:
    """An unrotated copula. ``maths`` supplies exp, log and sqrt, so that mpmath can stand in for NumPy."""
    exp, log = maths.exp, maths.log

    def plackett() -> Any:
        total = 1 + (t - 1) * (u + v)
        return (total - maths.sqrt(total**2 - 4 * t * (t - 1) * u * v)) / (2 * (t - 1))

    return {
        "clayton": lambda: (u**-t + v**-t - 1) ** (-1 / t),
        "joe": lambda: 1 - ((1 - u) ** t + (1 - v) ** t - ((1 - u) * (1 - v)) ** t) ** (1 / t),
        "gumbel": lambda: exp(-(((-log(u)) ** t + (-log(v)) ** t) ** (1 / t))),
        "galambos": lambda: u * v * exp(((-log(u)) ** -t + (-log(v)) ** -t) ** (-1 / t)),
        "frank": lambda: -log(1 + (exp(-t * u) - 1) * (exp(-t * v) - 1) / (exp(-t) - 1)) / t,
        "amh": lambda: u * v / (1 - t * (1 - u) * (1 - v)),
        "fgm": lambda: u * v * (1 + t * (1 - u) * (1 - v)),
        "plackett": plackett,
    }[form]()


def cdf(name: str, u: Any, v: Any, theta: Any, df: float = 3) -> Any:
    """C(u, v) for a copula such as ``"joe270"``, whose theta is then negative."""
    if name in ("gaussian", "student_t"):
        return integrate.quad_vec(lambda w: v * conditional(name, u, v * w, theta, df), 0, 1, epsabs=1e-13)[0]
    if name == "hougaard":
        return closed_form("gumbel", u, v, 1 / theta)
    form = name.rstrip("0123456789")
    return {
        "": lambda: closed_form(form, u, v, theta),
        "90": lambda: v - closed_form(form, 1 - u, v, -theta),
        "180": lambda: u + v - 1 + closed_form(form, 1 - u, 1 - v, theta),
        "270": lambda: u - closed_form(form, u, 1 - v, -theta),
    }[name.removeprefix(form)]()


def conditional(name: str, u: Any, v: Any, theta: Any, df: float = 3) -> FloatArray:
    """dC/dv: the chance of being missing, given the outcome."""
    if name == "gaussian":
        return stats.norm.cdf(stats.norm.ppf(u), theta * stats.norm.ppf(v), np.sqrt(1 - theta**2))
    if name == "student_t":
        x, y = stats.t.ppf(u, df), stats.t.ppf(v, df)
        return stats.t.cdf(x, df + 1, theta * y, np.sqrt((df + y * y) * (1 - theta**2) / (df + 1)))
    return np.imag(cdf(name, u, v + 1e-30j, theta)) / 1e-30


def row_loglik(
    y: FloatArray, link: str, family: Family, name: str, theta: Any, weights: Any = 1.0
) -> RowLoglik:
    """Each row's log-likelihood in the predictors of selection, the family, and ``theta``'s argument."""
    missing = np.isnan(y)
    y = np.where(missing, np.nanmax(y), y)

    def loglik(eta: FloatArray) -> FloatArray:
        selection_probability, margin, t = (
            apply_inverse_link(link, eta[0]),
            distribution(family, eta[1:-1]),
            theta(eta[-1]),
        )
        if family.name == "binomial":
            both = cdf(name, selection_probability, margin.mean(), t)
            probability = np.where(y == 1, both, selection_probability - both)
        elif family.discrete:
            before = np.where(
                y == 0, 0, cdf(name, 1 - selection_probability, margin.cdf(np.maximum(y - 1, 0)), t)
            )
            probability = margin.pmf(y) - cdf(name, 1 - selection_probability, margin.cdf(y), t) + before
        else:
            probability = np.exp(margin.logpdf(y)) * (
                1 - conditional(name, 1 - selection_probability, margin.cdf(y), t)
            )
        return weights * np.log(np.where(missing, 1 - selection_probability, probability))

    return loglik


def missing_quantile(name: str, u: float, theta: float, lower: float, upper: float, p: float) -> float:
    """The v between two others at which C(u, v) has gone the share p of its way."""

    def joint(v: float) -> float:
        return u * v if v in (0, 1) else float(cdf(name, u, v, theta))

    target = joint(lower) + p * (joint(upper) - joint(lower))
    return optimize.brentq(lambda v: joint(v) - target, lower, upper, xtol=1e-14)
