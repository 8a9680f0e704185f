"""The priors of a joint model, and the baseline's penalty."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epiknot.errors import OptionError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.model.kernel_arguments import GammaPrior, LinearPrior
from epiknot.joint.model.structure import ModelStructure
from epiknot.validation import validate_float

# Of the change in the log baseline over follow-up, or of a Weibull's shape. It only keeps the posterior proper.
_TREND_SD = 20.0


@dataclass(frozen=True, kw_only=True)
class JointPriors:
    """Weakly informative priors that do not depend on units, centring or the coding of a factor.

    Parameters
    ----------
    marker
        The SD of the marker's coefficients, in SDs of the marker, on orthonormal columns.
    hazard
        The SD of the log hazard ratios and associations, on columns made uncorrelated with an SD of 1.
    sd_shape, sd_mean
        The gamma prior of sigma and of each random effect's SD, on scaled columns. The mean is in SDs of the marker.
    correlation
        The concentration of the LKJ prior on the random effects' correlations; 1 is uniform.
    smoothing
        The precision of a spline baseline's second differences: a gamma (shape, rate), or a fixed number.
    coefficients
        Normal priors that replace the default, as ``{("association", "value"): (mean, sd)}``.
    """

    marker: float = 10.0
    hazard: float = 2.0
    sd_shape: float = 2.0
    sd_mean: float = 0.5
    correlation: float = 3.0
    smoothing: tuple[float, float] | float = (5.0, 0.5)
    coefficients: Mapping[tuple[str, str], tuple[float, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("marker", "hazard", "sd_shape", "sd_mean", "correlation"):
            validate_float(name, getattr(self, name), above=0)
        for value in self.smoothing if _is_pair(self.smoothing) else [self.smoothing]:  # type: ignore[union-attr]
            validate_float("smoothing", value, above=0)
        coefficients = self.coefficients
        if not isinstance(coefficients, Mapping) or not all(
            map(_is_pair, [*coefficients, *coefficients.values()])
        ):
            raise OptionError(f"coefficients={coefficients!r} must map (part, term) to (mean, sd).")
        for key, (mean, sd) in coefficients.items():
            validate_float(f"the mean of {key}", mean)
            validate_float(f"the sd of {key}", sd, above=0)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _embed_columns(rows: FloatArray, indices: IndexArray, size: int) -> FloatArray:
    wide = np.zeros((len(rows), size))
    wide[:, indices] = rows
    return wide


def build_penalties(model: ModelStructure, priors: JointPriors) -> list[LinearPrior]:
    """The roughness penalty of each spline baseline."""
    penalties: list[LinearPrior] = []
    for cause in model.causes:
        for stratum in range(len(cause.strata) if cause.baseline.kind == "spline" else 0):
            indices = cause.get_baseline_indices(stratum)
            rows = _embed_columns(np.diff(np.eye(len(indices)), 2, axis=0), indices, model.size)
            if isinstance(priors.smoothing, tuple | list):
                penalties.append(LinearPrior(rows, np.zeros(len(rows)), GammaPrior(*priors.smoothing)))
            else:
                penalties.append(LinearPrior(rows * np.sqrt(priors.smoothing), np.zeros(len(rows)), None))
    return penalties


def build_coefficient_prior(
    model: ModelStructure, priors: JointPriors, blocks: list[tuple[IndexArray, FloatArray, FloatArray]]
) -> LinearPrior:
    """Return the normal prior of all coefficients. Each block holds indices, a precision factor and a mean."""
    table = model.reported[model.reported["part"].isin(["marker", "hazard", "association"])]
    index_by_name = {(part, term): index for part, term, index in table.itertuples(index=False)}
    if unknown := [name for name in priors.coefficients if name not in index_by_name]:
        raise OptionError(
            f"The priors name {unknown[0]!r}, which is not in the model. Use one of {list(index_by_name)}."
        )
    overrides = {index_by_name[name]: prior for name, prior in priors.coefficients.items()}
    rows, means = [], []
    for indices, gram_factor, mean in blocks:
        default = ~np.isin(indices, list(overrides))
        rows.append(_embed_columns(gram_factor[:, default], indices[default], model.size))
        means.append(gram_factor[:, default] @ mean[default])
    for index, (centre, sd) in overrides.items():
        rows.append(_embed_columns(np.array([[1 / sd]]), np.array([index]), model.size))
        means.append(np.array([centre / sd]))
    for cause in model.causes:
        for stratum in range(len(cause.strata) if cause.baseline.kind != "piecewise" else 0):
            trend = np.array([[0.0 if cause.baseline.kind == "weibull" else -1.0, 1.0]]) / _TREND_SD
            rows.append(_embed_columns(trend, cause.get_baseline_indices(stratum)[[0, -1]], model.size))
            means.append(np.zeros(1))
    return LinearPrior(np.concatenate(rows), np.concatenate(means), None)
