"""Truncated quantiles through SciPy's distributions, with no care taken in the far tails."""

from typing import Any

import numpy as np
from scipy import stats

from epiknot.frames import FloatArray


class BoxCox:
    """Cole and Green's distribution: a normal variable, truncated to where its transform exists."""

    def __init__(self, mu: Any, sigma: Any, nu: Any) -> None:
        self.mu, self.sigma, self.nu = mu, sigma, np.where(nu == 0, 1e-20, nu)
        edge = -1 / (sigma * self.nu)
        self.z = stats.truncnorm(np.where(self.nu > 0, edge, -np.inf), np.where(self.nu > 0, np.inf, edge))

    def cdf(self, y: Any) -> FloatArray:
        with np.errstate(divide="ignore"):
            return self.z.cdf(np.expm1(self.nu * np.log(np.maximum(y, 0) / self.mu)) / (self.nu * self.sigma))

    def ppf(self, p: Any) -> FloatArray:
        return self.mu * np.exp(np.log1p(self.nu * self.sigma * self.z.ppf(p)) / self.nu)


def distribution(family: str, mu: Any, sigma: Any, nu: Any = None) -> Any:
    """The family as an object with ``cdf`` and ``ppf``."""
    return {
        "normal": lambda: stats.norm(mu, sigma),
        "lognormal": lambda: stats.lognorm(sigma, scale=np.exp(mu)),
        "logistic": lambda: stats.logistic(mu, sigma),
        "gumbel_min": lambda: stats.gumbel_l(mu, sigma),
        "gumbel_max": lambda: stats.gumbel_r(mu, sigma),
        "weibull": lambda: stats.weibull_min(sigma, scale=mu),
        "gamma": lambda: stats.gamma(sigma**-2, scale=mu * sigma**2),
        "inverse_gaussian": lambda: stats.invgauss(mu * sigma**2, scale=sigma**-2),
        "student_t": lambda: stats.t(nu, mu, sigma),
        "bccg": lambda: BoxCox(mu, sigma, nu),
        "fisk": lambda: stats.fisk(sigma, scale=mu),
        "dagum": lambda: stats.burr(sigma, nu, scale=mu),
        "singh_maddala": lambda: stats.burr12(sigma, nu, scale=mu),
        "beta": lambda: stats.beta(mu * (sigma**-2 - 1), (1 - mu) * (sigma**-2 - 1)),
    }[family]()


def truncated_quantile(
    family: str, p: Any, lower: Any = -np.inf, upper: Any = np.inf, **parameters: Any
) -> FloatArray:
    """The quantile at ``F(lower) + p (F(upper) - F(lower))``."""
    untruncated = distribution(family, **parameters)
    below = untruncated.cdf(lower)
    return untruncated.ppf(below + p * (untruncated.cdf(upper) - below))
