"""The arguments of the joint model's kernels, which read these fields by name."""

from typing import NamedTuple

from epiknot.frames import FloatArray, IndexArray


class HazardColumn(NamedTuple):
    """``values`` times a ``slot``, added to the log hazard (``target=0``) or effect ``target - 1``'s loading."""

    target: int
    slot: int
    values: FloatArray


class HazardPart(NamedTuple):
    """One cause's nodes in one stage. Person i has the nodes ``starts[i]:starts[i + 1]``."""

    stage: int
    starts: IndexArray
    log_weights: FloatArray | None
    columns: list[HazardColumn]


class HazardBatch(NamedTuple):
    """Consecutive people. ``person_count`` is a multiple of ``PEOPLE_PER_BLOCK``, except in the last batch."""

    person_count: int
    parts: list[HazardPart]


class MarkerVisits(NamedTuple):
    """The designs X and Z, the residuals at ``reference_coefficients``, and a ``gram_factor`` R with R'R = X'X."""

    person: IndexArray
    fixed: FloatArray
    random: FloatArray
    residuals: FloatArray
    reference_coefficients: FloatArray
    gram_factor: FloatArray


class SymmetricRule(NamedTuple):
    """One point of each pair of opposite quadrature points, and its weight. The origin has the remaining weight."""

    points: FloatArray
    weights: FloatArray


class QuadratureRule(NamedTuple):
    """The rules over the random effects, and the number of passes that locate the integrand's mode."""

    principal: SymmetricRule
    orthogonal: SymmetricRule
    pass_count: int


class GammaPrior(NamedTuple):
    """A gamma prior on a precision."""

    shape: float
    rate: float


class LinearPrior(NamedTuple):
    """``rows @ parameters - means`` is standard normal, or normal with a gamma ``precision``."""

    rows: FloatArray
    means: FloatArray
    precision: GammaPrior | None


class VariancePrior(NamedTuple):
    """Gamma priors on sigma and the random effects' SDs, and an LKJ prior on their correlations."""

    shape: float
    sigma_mean: float
    sd_mean: float
    concentration: float


class ShearTerm(NamedTuple):
    """The shift ``(lead @ d) * (rows @ d)``, where ``d = position - centre``."""

    lead: FloatArray
    rows: FloatArray


class Shear(NamedTuple):
    """A volume-preserving reparameterisation that adds its ``terms`` to the parameters at ``shifted_indices``."""

    centre: FloatArray
    shifted_indices: list[int]
    terms: list[ShearTerm]


class Subsample(NamedTuple):
    """A weight for each block of people, mostly 0, and a quadratic in ``whitening @ (position - centre)``."""

    weights: FloatArray
    centre: FloatArray
    whitening: FloatArray
    slope: FloatArray
    curvature: FloatArray
