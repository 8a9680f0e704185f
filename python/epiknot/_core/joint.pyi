from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.joint.model.kernel_arguments import (
    HazardBatch,
    LinearPrior,
    MarkerVisits,
    QuadratureRule,
    Shear,
    Subsample,
    VariancePrior,
)

MAX_EFFECTS: int
PEOPLE_PER_BLOCK: int

class Mode:
    centre: FloatArray
    factor: FloatArray  # factor @ factor.T is the inverse of the negative Hessian
    log_density: float
    converged: bool

# The axes are (chain, draw), then the whitened coordinate.
class ChainDraws:
    coordinates: FloatArray
    gradients: FloatArray
    log_density: FloatArray
    acceptance: FloatArray
    diverged: BoolArray
    step_count: IndexArray

# The axes are (draw, person), then the random effect.
class PersonTerms:
    log_likelihood: FloatArray  # minus the visits' log density with no random effects
    cumulative_hazard: FloatArray  # the conditional mean, while at risk
    effects: FloatArray  # the conditional means

class EffectDraws:
    effects: FloatArray  # (person, effect, draw)
    cumulative_hazard: FloatArray  # (person, draw), while at risk

# The axes are (person, time, outcome). The outcomes are the marker, then each cause's cumulative incidence.
class PathSummaries:
    mean: FloatArray
    sd: FloatArray
    lower: FloatArray
    upper: FloatArray

class Hazards:
    def __init__(self, person_count: int, effect_count: int, batches: Iterable[HazardBatch]) -> None: ...

# Matrices of visits, positions, starts and draws must be C-contiguous.
class Density:
    def __init__(
        self,
        hazards: Hazards,
        *,
        # The indices of two parameters to multiply; None stands for 1.
        slots: Sequence[tuple[int | None, int | None]],
        visits: MarkerVisits,
        rule: QuadratureRule,
        linear_priors: Sequence[LinearPrior],
        variance_prior: VariancePrior | None,
        shear: Shear | None,
        subsample: Subsample | None,
    ) -> None: ...
    # The log density and its gradient.
    def evaluate(self, position: FloatArray) -> tuple[float, FloatArray]: ...
    def compute_parameters(self, positions: FloatArray) -> FloatArray: ...
    def find_mode(
        self, centre: FloatArray, factor: FloatArray, *, warm_start: bool, tolerance: float
    ) -> Mode: ...
    # The position of whitened coordinates x is centre + factor @ x. With exact_density, this one is its surrogate.
    def sample(
        self,
        starts: FloatArray,
        *,
        centre: FloatArray,
        factor: FloatArray,
        step_size: float,
        max_path_length: float,
        draw_count: int,
        seed: int,
        exact_density: Density | None,
    ) -> ChainDraws: ...
    def evaluate_people(self, draws: FloatArray) -> PersonTerms: ...
    def draw_effects(self, draws: FloatArray, seeds: NDArray[np.uint64]) -> EffectDraws: ...
    def predict_paths(
        self, draws: FloatArray, seeds: NDArray[np.uint64], *, level: float, cause_count: int
    ) -> PathSummaries: ...
