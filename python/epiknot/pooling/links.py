"""The scales on which bounded quantities are pooled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from epiknot.distributions.families import apply_inverse_link
from epiknot.frames import FloatArray

# Every inverse link returns its bound exactly at this value, which therefore stands in for infinity.
_SATURATED = 800.0


@dataclass(frozen=True)
class Link:
    """A monotone transformation. ``inverse`` maps to the natural scale, and must be picklable."""

    name: str
    inverse: Callable[[FloatArray], FloatArray]
    forward: Callable[[FloatArray], FloatArray] | None = None

    def transform(self, values: FloatArray) -> FloatArray:
        """Return natural ``values`` on the link scale. A value on a bound of the range stays finite."""
        assert self.forward is not None
        with np.errstate(divide="ignore", invalid="ignore"):
            linked = self.forward(values)
        return np.where(np.isinf(linked) & np.isfinite(values), np.copysign(_SATURATED, linked), linked)

    def transform_errors(self, linked: FloatArray, errors: FloatArray) -> FloatArray:
        """Return natural standard ``errors`` on the link scale, by the delta method at the values ``linked``."""
        slope = self.get_slope(linked)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(slope == 0, 0 * errors, errors / slope)

    def get_slope(self, linked: FloatArray) -> FloatArray:
        """Return the absolute derivative of ``inverse``."""
        if self.name == "identity":
            return np.ones_like(linked)
        step = 1e-5 * np.where(linked == 0, 1, np.clip(np.abs(linked), 1e-3, 1))
        with np.errstate(over="ignore", invalid="ignore"):
            return np.abs(self.inverse(linked + step) - self.inverse(linked - step)) / (2 * step)


def _compute_cloglog(probabilities: FloatArray) -> FloatArray:
    return np.log(-np.log1p(-probabilities))


_FORWARD: dict[str, Callable[[FloatArray], FloatArray]] = {
    "identity": np.asarray,
    "log": np.log,
    "logit": special.logit,
    "probit": special.ndtri,
    "cloglog": _compute_cloglog,
}
LINKS = {name: Link(name, partial(apply_inverse_link, name), forward) for name, forward in _FORWARD.items()}
IDENTITY = LINKS["identity"]
