"""The settings of each trend method, as plain data. They hold no rows, and may be sent to another process."""

from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from epiknot import formulas
from epiknot.schema import Schema
from epiknot.trend.axis import Axis

type FactorLevels = dict[str, pd.Index]

MAX_KNOTS = 30
POISSON_VARIANCES = ("poisson", "nci_poisson")
JOINPOINT_SELECTIONS = {
    "wbic": "weighted BIC",
    "bic": "BIC",
    "bic3": "BIC3",
    "permutation": "permutation tests",
}
SEGMENTED_SELECTIONS = {
    "bic": "BIC",
    "bic3": "BIC3",
    "davies": "sequential Davies tests",
    "score": "sequential score tests",
}
OKLS_TESTS = {"permutation": "elimination with calibrated tests", "wald": "elimination with Wald tests"}


@dataclass(frozen=True, kw_only=True)
class TrendSettings:
    """The settings that every trend method has."""

    name: str
    knot_name: str
    formula: str
    axis: Axis
    response: str
    link: Literal["identity", "log", "logit"]
    per: float
    """Rates are reported per this many units of exposure."""
    exposure: Any
    covariate_names: tuple[str, ...]
    """The names of the coefficients other than the segments': the jump, or the covariate columns."""
    nuisance_name: str | None
    resamples: int
    seed: int
    fixed_knots: tuple[float, ...]
    """The values of ``knots=`` in increasing order; empty if the knots are estimated."""
    schema: Schema
    """The columns of the covariates and offsets. ``axis`` casts x."""


@dataclass(frozen=True, kw_only=True)
class JoinpointSettings(TrendSettings):
    """The settings of a joinpoint fit."""

    variance: str
    min_from_end: int
    min_between: int
    grid_points: int
    jump: float | None
    min_knots: int
    max_knots: int | None
    selection: str
    permutations: int
    alpha: float
    rho: float | None
    """``None`` if it is estimated."""
    preset: str | None

    @property
    def fixed_rho(self) -> float | None:
        """The number passed as ``rho=``. Without one, averaged intervals average over rho."""
        return self.rho if self.nuisance_name == "rho" else None

    @property
    def uses_nci_correlation(self) -> bool:
        """NCI's estimator of rho is unpublished, and a likelihood under its covariance can fit the weights' noise."""
        return self.preset == "nci" and self.rho is not None

    @property
    def slope_errors_omit_jump(self) -> bool:
        """Whether the standard errors of the slopes treat the jump as known, as NCI's do."""
        return self.preset == "nci"


@dataclass(frozen=True, kw_only=True)
class SegmentedSettings(TrendSettings):
    """The settings of a segmented or OKLS fit, whose knots are continuous."""

    family: str
    grouped: bool
    design: formulas.Design | None
    covariate_columns: tuple[int, ...]
    """The indices of the design's columns other than the intercept and x."""
    factor_levels: FactorLevels
    offsets: tuple[str, ...]
    min_points: int
    min_knots: int
    max_knots: int | None
    start: tuple[float, ...]
    selection: str
    alpha: float
    permutations: int


def has_jump(settings: TrendSettings) -> bool:
    """Return whether ``settings`` describes a joinpoint model with a jump."""
    return isinstance(settings, JoinpointSettings) and settings.jump is not None
