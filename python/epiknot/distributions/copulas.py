"""The copulas: names, parameters and Kendall's tau, in the conventions of R's GJRM."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from epiknot._core import selection as kernels
from epiknot._core.distributions import list_copulas
from epiknot.errors import ConvergenceError, OptionError
from epiknot.frames import FloatArray
from epiknot.validation import validate_choice, validate_float

# The values of |tau| at which the profile likelihood is traced.
_TAU_GRID = (0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.93)
# Above this |tau| the dependence counts as perfect. The kernel's barrier is at about 0.999.
MAX_ABS_TAU = 0.995
_TAU_TOLERANCE = 1e-6
_MAX_PROFILED_TAU = 0.98
_INDEPENDENCE_PREDICTOR = -40.0
_BATCH_ROWS = 4096


def _elliptical_tau(s: FloatArray) -> FloatArray:
    return 2 / np.pi * np.arctan(np.sinh(s))


def _frank_tau(s: FloatArray) -> FloatArray:
    magnitude = np.maximum(np.abs(s), 0.1)
    complement = -np.expm1(-magnitude)
    debye = (np.pi**2 / 6 + magnitude * np.log(complement) - special.spence(complement)) / magnitude
    return np.where(
        np.abs(s) < 0.1, s / 9 - s**3 / 900 + s**5 / 52920, np.sign(s) * (1 - 4 * (1 - debye) / magnitude)
    )


def _amh_tau(s: FloatArray) -> FloatArray:
    theta = np.tanh(s)
    exact = 1 - 2 * (theta + special.xlog1py((1 - theta) ** 2, -theta)) / (3 * theta**2)
    return np.where(np.abs(theta) < 1e-3, theta * (2 / 9 + theta * (1 / 18 + theta / 45)), exact)


def _joe_tau(s: FloatArray) -> FloatArray:
    ratio = 2 * special.expit(-s)
    slope = (special.digamma(1 + ratio) - special.digamma(2)) / (ratio - 1)
    return 1 - ratio * np.where(np.abs(ratio - 1) < 1e-5, special.zeta(2, 1.5 + ratio / 2), slope)


def _galambos_tau(s: FloatArray) -> FloatArray:
    """The integral of t (1 - t) A'' / A for Pickands' function A, by the trapezoid rule in logit t."""

    def integrate(theta: FloatArray) -> FloatArray:
        odds = np.abs(np.arange(-80, 81)) / 2 / (1 + theta)
        ratio = np.exp(-theta * odds)
        deficit = special.expit(-odds) * np.exp(-np.log1p(ratio) / theta)
        return np.sum(ratio / (1 + ratio) ** 2 * deficit / (1 - deficit), axis=1) / 2

    distinct, indices = np.unique(np.exp(s), return_inverse=True)
    batches = np.array_split(distinct[:, None], len(distinct) // _BATCH_ROWS + 1)
    return np.concatenate([integrate(batch) for batch in batches])[indices].reshape(s.shape)


@cache
def _fit_plackett_curve() -> np.polynomial.Chebyshev:
    """atanh tau against s, from tau = 1 - 4 E[h(U | V) h(V | U)] for independent U and V."""
    kernel = kernels.Copula("plackett", (1, 1, 1), 0)

    def integrate(s: float) -> float:
        # Nodes are densest on the diagonal, where strong dependence leaves a narrow ridge.
        width, orthogonal = math.exp(-s / 2), np.arange(0.06, math.asinh(50 * math.exp(s / 2)), 0.12)
        diagonal, difference = np.arange(0.25, 22, 0.5)[:, None], width * np.sinh(orthogonal)
        a, b = diagonal + difference / 2, diagonal - difference / 2
        logs = -np.logaddexp(0, [a, -a, b, -b]).sum(axis=0)
        total = np.zeros_like(logs)
        for above in (False, True):
            pairs = [[x.ravel(), y.ravel(), np.full(a.size, s)] for x, y in ((a, b), (b, a))]
            total += np.exp(
                logs
                + np.add(
                    *(kernel.evaluate_conditional(*pair, u_above=above).value for pair in pairs)
                ).reshape(a.shape)
            )
        return math.atanh(1 - 8 * 0.5 * 0.12 * width * np.sum(total * np.cosh(orthogonal)))

    return np.polynomial.Chebyshev.interpolate(np.vectorize(integrate), 28, domain=[0, 18])


def _plackett_tau(s: FloatArray) -> FloatArray:
    curve = _fit_plackett_curve()
    return np.sign(s) * np.tanh(curve(np.abs(s).clip(max=18.0)) - curve(0))


_THETA: dict[str, Callable[[FloatArray], FloatArray]] = {
    "atanh": np.tanh,
    "identity": lambda s: s,
    "log": np.exp,
    "log(theta - 1)": lambda s: 1 + np.exp(s),
    "logit": special.expit,
}
# Kendall's tau of each unrotated copula, as an increasing function of the predictor s.
_TAU: dict[str, Callable[[FloatArray], FloatArray]] = {
    "gaussian": _elliptical_tau,
    "student_t": _elliptical_tau,
    "frank": _frank_tau,
    "amh": _amh_tau,
    "fgm": lambda s: 2 / 9 * np.tanh(s),
    "plackett": _plackett_tau,
    "clayton": lambda s: special.expit(s - math.log(2)),
    "joe": _joe_tau,
    "gumbel": special.expit,
    "galambos": _galambos_tau,
}
_FORMS = {form.name: form for form in list_copulas()}
_ROTATIONS = {"": (1, 1), "90": (-1, 1), "180": (-1, -1), "270": (1, -1)}


@dataclass(frozen=True)
class Copula:
    """A form with the signs that reflect selection, the outcome and the predictor."""

    name: str
    form: str
    signs: tuple[int, int, int] = (1, 1, 1)
    df: float = 3.0

    @property
    def one_sided(self) -> bool:
        return _FORMS[self.form].is_one_sided

    @property
    def direction(self) -> int:
        """-1 for the rotations that make the dependence negative."""
        return self.signs[0] * self.signs[1]

    @property
    def link(self) -> str:
        return "logit" if self.signs[2] < 0 else _FORMS[self.form].link

    @property
    def limits(self) -> tuple[float, float]:
        """The predictor's values at nearly perfect dependence."""
        limit = _FORMS[self.form].max_predictor
        bounds = (-math.inf if self.one_sided else -limit, limit)
        return bounds if self.signs[2] > 0 else (-bounds[1], -bounds[0])

    @property
    def tau_range(self) -> tuple[float, float]:
        """The minimum and maximum of Kendall's tau."""
        low, high = sorted(
            np.clip(self.tau([-1e9, 1e9] if self.link == "identity" else [-35, 35]), -1, 1).tolist()
        )
        return (
            (low, high)
            if math.isinf(_FORMS[self.form].max_predictor)
            else (float(round(low)), float(round(high)))
        )

    def theta(self, s: ArrayLike) -> FloatArray:
        """The parameter, which is given a minus sign in the rotations by 90 and 270 degrees."""
        with np.errstate(over="ignore"):
            return self.direction * _THETA[self.link](np.asarray(s, dtype=np.float64))

    def tau(self, s: ArrayLike) -> FloatArray:
        """Kendall's tau."""
        unrotated = self.signs[2] * np.asarray(s, dtype=np.float64)
        with np.errstate(all="ignore"):
            tau = _TAU[self.form](unrotated if self.link == "identity" else np.clip(unrotated, -100, 100))
        return self.direction * (np.maximum(tau, 0) if self.one_sided else tau) + 0.0

    def predictor(self, tau: ArrayLike, steps: int = 52) -> FloatArray:
        """The s that gives each tau, by bisection."""
        target, slope_sign = np.asarray(tau, dtype=np.float64), self.direction * self.signs[2]
        middle, width = np.zeros_like(target), math.asinh(1e4)
        for _ in range(steps):
            width /= 2
            middle += width * slope_sign * np.sign(target - self.tau(np.sinh(middle)))
        return np.where(
            (target == 0) & self.one_sided, self.signs[2] * _INDEPENDENCE_PREDICTOR, np.sinh(middle)
        )

    def solve_predictor(self, tau: float) -> float:
        """Return the s that gives ``tau``, after checking the residual of the bisection."""
        s = float(self.predictor(tau))
        if not abs((attained := float(self.tau(s))) - tau) < _TAU_TOLERANCE:
            raise ConvergenceError(
                f"No parameter of the {self.name} copula was found for tau={tau:g}: the search ended at "
                f"tau={attained:g}. Change tau, or choose another copula."
            )
        return s

    def validate_tau(self, name: str, tau: Any) -> float:
        """Return ``tau``, or raise ``OptionError`` if it is outside this copula's range."""
        value, (low, high) = validate_float(name, tau, above=-MAX_ABS_TAU, below=MAX_ABS_TAU), self.tau_range
        if value != 0 and not low < value < high:
            raise OptionError(
                f"{name}={value:g} is outside the {self.name} copula's range of tau, from {low:.3g} to "
                f"{high:.3g}. Change it, or choose another copula."
            )
        return value

    def mirrored(self) -> Copula:
        """The rotation of a one-sided copula that reflects the outcome, and so has the other sign."""
        signs = (self.signs[0], -self.signs[1], 1)
        return next(other for other in COPULAS.values() if (other.form, other.signs) == (self.form, signs))

    def orient_to_tau(self, tau: float) -> Copula:
        """This copula, or its mirror image if only that has the sign of ``tau``."""
        return self.mirrored() if self.one_sided and tau * self.direction < 0 else self

    def kernel(self, *, binary: bool = False) -> kernels.Copula:
        """For a binary outcome the copula joins P(observed) and P(y = 1), which is a rotation by 180 degrees."""
        first, second, third = self.signs
        return kernels.Copula(self.form, (-first, -second, third) if binary else self.signs, self.df)


@cache
def build_tau_grid(copula: Copula) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return a coarse increasing grid of tau over the copula's range, with one value near 0, and its predictors."""
    low, high = copula.tau_range
    if high - low < 1:
        taus = [fraction * end for end in (low, high) for fraction in (0.45, 0.9)]
    else:
        taus = [level * end for end in (low, high) if end for level in _TAU_GRID]
    taus = sorted([*taus, 0.02 * copula.direction * copula.one_sided])
    return tuple(taus), tuple(copula.predictor(taus, steps=12).tolist())


@cache
def build_tau_table(copula: Copula) -> tuple[FloatArray, FloatArray]:
    """Return a fine increasing grid of tau with ``|tau| < 0.98``, and its predictors."""
    s = np.sinh(np.linspace(-1, 1, 801) * math.asinh(300 if copula.link == "identity" else 10))
    taus = copula.tau(s)
    indices = np.flatnonzero(np.abs(taus) < _MAX_PROFILED_TAU)
    order = indices[np.argsort(taus[indices])]
    return taus[order], s[order]


COPULAS = {
    name + angle: Copula(name + angle, name, (*signs, 1))
    for name, form in _FORMS.items()
    for angle, signs in _ROTATIONS.items()
    if form.is_one_sided or not angle
}
# Hougaard's copula is Gumbel's with the reciprocal of its parameter.
_ALL_COPULAS = COPULAS | {"hougaard": Copula("hougaard", "gumbel", (1, 1, -1))}
_ALIASES = (
    {"HO": "hougaard", "normal": "gaussian", "t": "student_t"}
    | {f"{name}0": name for name, form in _FORMS.items() if form.is_one_sided}
    | {
        _FORMS[copula.form].r_name
        + (name.removeprefix(copula.form) or ("0" if copula.one_sided else "")): name
        for name, copula in COPULAS.items()
    }
)


def get_copula(name: Any, df: float | None = None) -> Copula:
    """Return the copula called ``name`` here or in GJRM. Only Student's has ``df``."""
    copula = _ALL_COPULAS[
        validate_choice("copula", _ALIASES.get(name, name) if isinstance(name, str) else name, _ALL_COPULAS)
    ]
    if df is None:
        return copula
    if copula.form != "student_t":
        raise OptionError(f"df= is for the student_t copula, not {copula.name}. Leave it out.")
    return replace(copula, df=validate_float("df", df, above=0.5, below=1e6))
