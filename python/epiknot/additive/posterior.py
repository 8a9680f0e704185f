"""The result of a penalised fit, and the normal approximation to the coefficients' posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from epiknot._core.additive import Posterior, compute_row_covariances
from epiknot.additive.terms.design import Basis
from epiknot.frames import FloatArray, IndexArray

if TYPE_CHECKING:
    from epiknot._core.additive import FitOutput

# The next Newton step is negligible at a maximum, and stays near 1 for a coefficient that diverges.
DIVERGENCE_STEP = 0.02
# Adding this to a coefficient's precision fixes it at its estimate.
_FIXING_PRECISION = 1e100


class PrecisionMatrix(NamedTuple):
    """The penalised information in arrowhead storage: a sparse skyline part with a dense border."""

    permutation: IndexArray
    """Each coefficient's storage position."""
    first_columns: IndexArray
    """The first stored column in each row of the skyline."""
    values: FloatArray


def get_covariance_block(posterior: Posterior, rows: IndexArray, columns: IndexArray) -> FloatArray:
    pairs = np.repeat(rows, len(columns)), np.tile(columns, len(rows))
    return posterior.get_covariances(*pairs).reshape(len(rows), len(columns))


@dataclass(frozen=True, eq=False)
class PenalisedEstimates:
    """The engine's coefficients, by predictor and then by term, on the scale of the blocks."""

    coefficients: FloatArray
    log_smoothing: FloatArray
    penalised_edf: FloatArray
    next_step: FloatArray
    loglik: float
    penalised_loglik: float
    score: float
    edf: float
    converged: bool
    iterations: int
    precision: PrecisionMatrix

    @classmethod
    def from_kernel(cls, output: FitOutput) -> Self:
        values: dict[str, Any] = {**output, "precision": PrecisionMatrix(**output["precision"])}
        return cls(**values)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def posterior(self) -> Posterior:
        return Posterior(self.precision)

    def condition_on(self, indices: IndexArray) -> Posterior:
        """Return the posterior given that the coefficients at ``indices`` equal their estimates."""
        if len(indices) == 0:
            return self.posterior
        return self.posterior.add_precision(indices, indices, np.full(len(indices), _FIXING_PRECISION))

    def get_covariance(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        """Return a block of the covariance matrix."""
        return get_covariance_block(self.posterior, rows, columns)

    def get_variances(self, indices: IndexArray) -> FloatArray:
        return self.posterior.get_covariances(indices, indices)

    def compute_row_covariances(
        self, bases: Sequence[Basis], first_coefficients: Sequence[int]
    ) -> FloatArray:
        """Return the covariance of the predictors with ``bases`` i and j in each row, at [i, j, row]."""
        return compute_row_covariances(bases, first_coefficients, self.posterior)
