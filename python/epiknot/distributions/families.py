"""The families of a response: names, parameters, links and supports, as in R's gamlss and GJRM."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from epiknot._core.distributions import FamilyDefinition, list_families
from epiknot.errors import OptionError
from epiknot.frames import FloatArray
from epiknot.validation import validate_choice

# Beyond this many standard deviations of its normal score, the Box-Cox family's tail is left out of its mean.
_BOX_COX_MAX_SCORE = 6.0


@dataclass(frozen=True)
class Family:
    """A family. A continuous support excludes its limits; a discrete one includes them."""

    name: str
    r_name: str
    links: tuple[str, ...]
    support: tuple[float, float]
    discrete: bool
    kernel: str
    """The name by which the Rust core knows this family with its link."""

    def __reduce__(self) -> tuple[Any, ...]:
        return get_family, (self.name, self.links[0])

    @property
    def in_units(self) -> bool:
        """Whether mu's predictor is in the units of the response."""
        return self.links[0] == "identity" and self.name != "lognormal"

    @property
    def needs_positive_predictor(self) -> bool:
        return self.in_units and self.support[0] == 0

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("mu", "sigma", "nu")[: len(self.links)]

    @property
    def mean(self) -> Callable[..., FloatArray] | None:
        """The mean as a function of the parameters, or None if it is mu. It may return infinity or NaN."""
        return _MEANS.get(self.name)

    def is_in_support(self, y: FloatArray, trials: ArrayLike = 1.0) -> NDArray[np.bool_]:
        """Return a mask of the values of ``y`` that are in the support."""
        low, high = self.support
        if not self.discrete:
            return (y > low) & (y < high)
        return (
            (y >= 0) & (y <= (np.asarray(trials) if self.name == "binomial" else high)) & (y == np.floor(y))
        )

    @property
    def requirement(self) -> str:
        """The support in words, for messages."""
        if self.discrete:
            return "whole numbers from 0" + (" to the number of trials" if self.name == "binomial" else " up")
        low, high = self.support
        if np.isfinite(high):
            return f"values strictly between {low:g} and {high:g}"
        return f"values above {low:g}" if np.isfinite(low) else "finite values"


def _compute_weibull_mean(mu: FloatArray, sigma: FloatArray) -> FloatArray:
    from scipy.special import gamma

    return mu * gamma(1 + 1 / sigma)


def _compute_burr_mean(mu: FloatArray, power: FloatArray, nu: FloatArray | float) -> FloatArray:
    from scipy.special import gamma, poch

    return np.where((power < 1) & (nu + power > 0), mu * gamma(1 - power) * poch(nu, power), np.inf)


def _compute_box_cox_mean(mu: FloatArray, sigma: FloatArray, nu: FloatArray) -> FloatArray:
    from scipy.special import ndtr

    nu = np.where(np.abs(nu) < 1e-12, 1e-12, nu)
    limit = 1 / (sigma * np.abs(nu))
    # The score times the sign of nu runs from -limit up. Nodes are densest there, where the integrand may be steep.
    max_score = _BOX_COX_MAX_SCORE + 2 * sigma
    lower_width = np.where(limit < max_score + 1, limit, max_score)
    power = np.where(limit < max_score + 1, np.clip(2 / np.maximum(1 + 1 / nu, 1e-3), 2, 8), 1)
    total = np.zeros_like(mu)
    nodes, weights = np.polynomial.legendre.leggauss(64)
    for node, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
        offset = (lower_width + max_score + 1) * node**power
        log_ratio = (
            np.where(lower_width == limit, np.log(offset / limit), np.log1p((offset - lower_width) / limit))
            / nu
        )
        total += weight * power * offset / node * np.exp(log_ratio - (offset - lower_width) ** 2 / 2)
    mean = mu * total / (np.sqrt(2 * np.pi) * ndtr(limit))
    return np.where((nu < 0) & (nu >= -1) & (lower_width == limit), np.inf, mean)


_MEANS: dict[str, Callable[..., FloatArray]] = {
    "lognormal": lambda mu, sigma: np.exp(mu + sigma**2 / 2),
    "gumbel_min": lambda mu, sigma: mu - np.euler_gamma * sigma,
    "gumbel_max": lambda mu, sigma: mu + np.euler_gamma * sigma,
    "weibull": _compute_weibull_mean,
    "student_t": lambda mu, _, nu: np.where(nu > 1, mu, np.nan),
    "bccg": _compute_box_cox_mean,
    "fisk": lambda mu, sigma: _compute_burr_mean(mu, 1 / sigma, 1),
    "dagum": lambda mu, sigma, nu: _compute_burr_mean(mu, 1 / sigma, nu),
    "singh_maddala": lambda mu, sigma, nu: _compute_burr_mean(mu, -1 / sigma, nu),
}


def _group_by_link(definitions: list[FamilyDefinition]) -> dict[str, dict[str, Family]]:
    """Index the core's table by name and mu's link. Rows with one R code take the name of the first."""
    names: dict[str, str] = {}
    families: dict[str, dict[str, Family]] = {}
    for row in definitions:
        name = names.setdefault(row.r_name, row.name)
        family = Family(name, row.r_name, tuple(row.links), row.support, row.is_discrete, kernel=row.name)
        families.setdefault(name, {})[row.links[0]] = family
    return families


_FAMILIES_BY_LINK = _group_by_link(list_families())
FAMILIES = {name: next(iter(by_link.values())) for name, by_link in _FAMILIES_BY_LINK.items()}
BINARY_LINKS = tuple(_FAMILIES_BY_LINK["binomial"])
_ALIASES = {family.r_name: name for name, family in FAMILIES.items()} | {
    "gaussian": "normal",
    "log_normal": "lognormal",
    "t": "student_t",
    "box_cox": "bccg",
    "loglogistic": "fisk",
    "bernoulli": "binomial",
    "negbin": "negative_binomial",
    # The codes of GJRM that differ from those of gamlss.
    "N": "normal",
    "LN": "lognormal",
    "rGU": "gumbel_max",
    "P": "poisson",
}


def get_family(name: Any, link: str | None = None) -> Family:
    """Return the family called ``name`` here or in R's gamlss. Only the binomial has a choice of ``link``."""
    if isinstance(name, str) and name == "gumbel":
        raise OptionError(
            "family='gumbel' is ambiguous. Use 'gumbel_min' (skewed to the left, R's GU) "
            "or 'gumbel_max' (skewed to the right, R's RG)."
        )
    canonical_name = _ALIASES.get(name, name) if isinstance(name, str) else name
    family = FAMILIES[validate_choice("family", canonical_name, FAMILIES)]
    if link is None:
        return family
    by_link = _FAMILIES_BY_LINK[family.name]
    return by_link[validate_choice("link", link, by_link)]


def apply_inverse_link(link: str, eta: ArrayLike) -> FloatArray:
    """Return a parameter on its natural scale, from its linear predictor."""
    values = np.asarray(eta, dtype=np.float64)
    with np.errstate(over="ignore"):
        if link == "log":
            return np.exp(values)
        if link == "logit":
            return 1 / (1 + np.exp(-values))
        if link == "cloglog":
            return -np.expm1(-np.exp(values))
    if link == "probit":
        from scipy.special import ndtr

        return ndtr(values)
    return values
