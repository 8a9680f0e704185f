"""The estimated dependence of a selection model, and its diagnostics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.selection.problem import LocalMaximum
from epiknot.additive.terms.design import Basis
from epiknot.distributions.copulas import MAX_ABS_TAU, Copula
from epiknot.errors import ConvergenceWarning, EpiknotWarning, StatisticalWarning
from epiknot.frames import FloatArray
from epiknot.parallel import limit_blas_threads
from epiknot.wald import compute_wald_interval

_BOUNDARY_TOLERANCE = 1e-4
_MAX_INTERVAL_WIDTH = 0.6
# Without an exclusion restriction, the Wald interval is accurate only in large samples.
_MAX_WIDTH_WITHOUT_EXCLUSION = 0.15
# Another local maximum competes if its AIC is within this difference and its tau is beyond this distance.
_COMPETING_DELTA_AIC = 4.0
_COMPETING_TAU_DISTANCE = 0.1


def transform_estimates(
    transform: Callable[[FloatArray], FloatArray],
    s: FloatArray,
    se: FloatArray,
    interval: Sequence[FloatArray],
) -> dict[str, FloatArray]:
    """Return theta or tau from the predictor ``s``, with a delta-method SE and the transformed ``interval``."""
    step = 1e-5 * np.maximum(1, np.abs(s))
    first, second = map(transform, interval)
    with np.errstate(invalid="ignore"):
        transformed_se = se * np.abs(transform(s + step) - transform(s - step)) / (2 * step)
    limits = {"lower": np.minimum(first, second), "upper": np.maximum(first, second)}
    return {"estimate": transform(s), "se": transformed_se} | limits


def compute_mean_row(basis: Basis, factors: FloatArray | None = None) -> FloatArray:
    """Return the weights on the coefficients that give the row mean of the predictor times ``factors``."""
    means = []
    for block in basis.blocks:
        indices = block.starts[:, None] + np.arange(block.values.shape[1])
        counts = np.bincount(block.codes, factors, len(block.starts))
        sums = np.bincount(indices.ravel(), (counts[:, None] * block.values).ravel(), block.columns)
        means.append((sums if block.transform is None else sums @ block.transform) / basis.rows)
    return np.concatenate([[], *means])


@dataclass(frozen=True)
class Dependence:
    """The copula's predictor; where it varies, the one that gives the observed rows' mean tau."""

    copula: Copula
    s: float
    se: float  # NaN if tau is fixed
    extremes: tuple[float, float]  # the minimum and maximum of s over the rows
    maxima: pd.DataFrame

    @classmethod
    def from_fixed_predictor(cls, copula: Copula, s: float, estimates: PenalisedEstimates) -> Dependence:
        return cls(copula, s, math.nan, (s, s), _build_maxima_table(copula, s, estimates, []))

    @classmethod
    @limit_blas_threads()
    def from_estimates(
        cls,
        copula: Copula,
        basis: Basis,
        span: slice,
        estimates: PenalisedEstimates,
        others: Sequence[LocalMaximum],
        row_weights: FloatArray | None,
    ) -> Dependence:
        row_predictors, factors = basis.apply(estimates.coefficients[span]), None
        s = float(row_predictors[0])
        if row_predictors.min() < row_predictors.max():
            relative_weights = (
                np.ones(len(row_predictors)) if row_weights is None else row_weights / row_weights.mean()
            )
            s = float(copula.predictor((relative_weights * copula.tau(row_predictors)).mean()))
            slopes = [copula.tau(value + 1e-5) - copula.tau(value - 1e-5) for value in (row_predictors, s)]
            factors = relative_weights * slopes[0] / slopes[1] if slopes[1] else relative_weights
        weights = np.zeros(len(estimates.coefficients))
        weights[span] = compute_mean_row(basis, factors)
        se = math.sqrt(weights @ estimates.posterior.solve(weights))
        return cls(
            copula,
            s,
            se,
            (row_predictors.min(), row_predictors.max()),
            _build_maxima_table(copula, s, estimates, others),
        )

    def _classify_boundary(self, s: float) -> str | None:
        tau = float(self.copula.tau(s))
        if abs(tau) > MAX_ABS_TAU:
            return "perfect"
        if min(abs(tau - end) for end in self.copula.tau_range) < _BOUNDARY_TOLERANCE:
            return "independence" if self.copula.one_sided else "reach"
        return None

    @property
    def boundary(self) -> str | None:
        """Which end of its range theta has reached, in some rows or in all."""
        return (
            None
            if math.isnan(self.se)
            else self._classify_boundary(self.extremes[0]) or self._classify_boundary(self.extremes[1])
        )

    @property
    def at_boundary(self) -> bool:
        """Whether theta is at a boundary in every row, so that it has no Wald interval."""
        return not math.isnan(self.se) and all(self._classify_boundary(s) for s in (*self.extremes, self.s))

    @property
    def varies(self) -> bool:
        return bool(self.extremes[0] < self.extremes[1])

    def build_table(self, level: float, df: float, region: Sequence[float] = ()) -> pd.DataFrame:
        """Return theta and tau with Wald intervals, widened to contain every s in ``region``."""
        s, se = np.array(self.s), np.array(math.nan if self.at_boundary else self.se)
        interval = compute_wald_interval(s, se, level, df)[:2]
        if region:
            interval = np.fmin(interval[0], min(self.s, *region)), np.fmax(interval[1], max(self.s, *region))
        scales = {"theta": self.copula.theta, "tau": self.copula.tau}
        rows = [
            {name: float(value) for name, value in transform_estimates(f, s, se, interval).items()}
            for f in scales.values()
        ]
        table = pd.DataFrame(rows)
        table["estimate"] = table["estimate"].round(9) + 0.0
        if math.isnan(se):
            table[["se"] if region else ["se", "lower", "upper"]] = math.nan
        table.insert(0, "term", list(scales))
        return table

    def list_warnings(self, has_exclusion_restriction: bool) -> list[tuple[str, type[EpiknotWarning]]]:
        """Return the warnings on a boundary estimate, weak identification and a possible local maximum."""
        messages = self._list_boundary_messages() + self._list_identification_messages(
            has_exclusion_restriction
        )
        warnings: list[tuple[str, type[EpiknotWarning]]] = [
            (message, StatisticalWarning) for message in messages
        ]
        best, *others = self.maxima.itertuples()
        for maximum in others:
            if not maximum.converged and maximum.aic < best.aic:
                message = (
                    f"An optimiser start that did not converge reached a lower AIC, at tau = {maximum.tau:.3f}. "
                    "This fit may be a local maximum. Try other margins or another copula."
                )
                warnings.append((message, ConvergenceWarning))
        return warnings

    def _list_boundary_messages(self) -> list[str]:
        name = self.copula.name
        scope = "" if self.at_boundary else " in some rows"
        match self.boundary:
            case "independence" if scope:
                return [
                    f"Theta is at its boundary in some rows, which is independence: the {name} copula allows only "
                    "one sign. See predict(what='tau'), and try a copula that allows both."
                ]
            case "independence":
                sign = "positive" if self.copula.direction > 0 else "negative"
                return [
                    f"Theta is at its boundary, which is independence: the {name} copula allows only {sign} "
                    f"dependence, and the data show none. Try {self.copula.mirrored().name}, or a copula that "
                    "allows both signs."
                ]
            case "reach":
                return [
                    f"Theta is at its boundary{scope}: the {name} copula allows only weak dependence, and the "
                    "likelihood increases beyond it. Try the frank or gaussian copula."
                ]
            case "perfect":
                return [
                    f"Theta is at its boundary{scope}, which is perfect dependence, so the standard errors are "
                    "not valid. Try other margins, or fix tau= at several values."
                ]
        return []

    def _list_identification_messages(self, has_exclusion_restriction: bool) -> list[str]:
        if has_exclusion_restriction:
            max_width = _MAX_INTERVAL_WIDTH
            cause = ""
            remedy = "See sensitivity()."
        else:
            max_width = _MAX_WIDTH_WITHOUT_EXCLUSION
            cause = ", by functional form alone"
            remedy = "Add an exclusion restriction (a covariate that affects selection alone), or see sensitivity()."
        if self.varies:
            cause += ", and as it varies, its intervals may be too short"
        messages = []
        if not (self.at_boundary or math.isnan(self.se)):
            interval = compute_wald_interval(np.array(self.s), np.array(self.se), 0.95, math.inf)[:2]
            if abs(self.copula.tau(interval[1]) - self.copula.tau(interval[0])) > max_width:
                messages.append(f"Theta is weakly identified{cause}. {remedy}")
        best, *others = self.maxima.itertuples()
        return messages + [
            f"Theta is weakly identified: another maximum, at tau = {maximum.tau:.2f}, has a similar AIC. {remedy}"
            for maximum in others
            if maximum.converged
            and abs(maximum.tau - best.tau) > _COMPETING_TAU_DISTANCE
            and maximum.aic < best.aic + _COMPETING_DELTA_AIC
        ]


def _build_maxima_table(
    copula: Copula, s: float, estimates: PenalisedEstimates, others: Sequence[LocalMaximum]
) -> pd.DataFrame:
    maxima = [(s, estimates.loglik, estimates.edf, estimates.converged), *others]
    predictors, loglik, edf, converged = map(np.array, zip(*maxima, strict=True))
    columns = {
        "tau": copula.tau(predictors).round(8) + 0.0,
        "theta": copula.theta(predictors),
        "loglik": loglik,
        "edf": edf,
    }
    return pd.DataFrame(columns | {"aic": 2 * (edf - loglik), "converged": converged})
