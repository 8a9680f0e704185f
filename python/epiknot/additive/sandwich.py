"""The sandwich covariance of a fit with sampling weights.

With H the weighted information, S the penalty matrix and J the covariance of the weighted score, it is
(H + S)^-1 (J + S) (H + S)^-1. S is in the meat so that bands allow for smoothing bias, as unweighted ones do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from epiknot._core.additive import Posterior, compute_row_covariances
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.terms.design import Basis, Predictor
from epiknot.additive.terms.smooths import MAX_DENSE_SIZE
from epiknot.errors import SizeError
from epiknot.frames import FloatArray, IndexArray
from epiknot.parallel import limit_blas_threads

ScoreFunction = Callable[[Sequence[FloatArray]], FloatArray]
"""Maps the linear predictors to the weighted scores, with shape (predictor count, row count)."""

_CHUNK_VALUE_COUNT = 2**20


@dataclass(frozen=True)
class DenseNormal:
    """A normal distribution with covariance ``root @ root.T``, and the interface of ``Posterior``."""

    root: FloatArray

    @cached_property
    @limit_blas_threads()
    def covariance_matrix(self) -> FloatArray:
        return self.root @ self.root.T

    def get_covariances(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        return self.covariance_matrix[rows, columns]

    def solve(self, vector: FloatArray) -> FloatArray:
        return self.covariance_matrix @ vector

    def unwhiten(self, white: FloatArray) -> FloatArray:
        return self.root @ white

    def add_precision(self, rows: IndexArray, columns: IndexArray, values: FloatArray) -> DenseNormal:
        """Return the distribution after adding ``values`` to the lower triangle of the precision."""
        added = _build_symmetric(len(self.root), rows, columns, values)
        factor = np.linalg.cholesky(np.eye(len(added)) + self.root.T @ added @ self.root)
        return DenseNormal(np.linalg.solve(factor, self.root.T).T)


@dataclass(frozen=True, eq=False, kw_only=True)
class SandwichEstimates(PenalisedEstimates):
    """PenalisedEstimates whose ``posterior`` has the sandwich covariance. ``precision`` remains H + S."""

    meat: FloatArray
    aic_penalty: float
    """The trace of (H + S)^-1 J: the effective degrees of freedom times the mean design effect."""

    @cached_property
    def model_based(self) -> PenalisedEstimates:
        return PenalisedEstimates(
            **{field.name: getattr(self, field.name) for field in fields(PenalisedEstimates)}
        )

    @cached_property
    def posterior(self) -> DenseNormal:  # type: ignore[override]
        return self._apply_meat(self.model_based.posterior)

    def condition_on(self, indices: IndexArray) -> DenseNormal:  # type: ignore[override]
        return self._apply_meat(self.model_based.condition_on(indices)) if len(indices) else self.posterior

    def compute_row_covariances(
        self, bases: Sequence[Basis], first_coefficients: Sequence[int]
    ) -> FloatArray:
        return compute_row_covariances(bases, first_coefficients, self.posterior.covariance_matrix)

    @limit_blas_threads()
    def _apply_meat(self, bread: Posterior) -> DenseNormal:
        # With the symmetric square root, one white vector gives nearly the same direction in both distributions.
        root = np.column_stack([bread.unwhiten(unit) for unit in np.eye(len(self.meat))])
        eigenvalues, eigenvectors = np.linalg.eigh(root.T @ self.meat @ root)
        return DenseNormal(root @ (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T)


def get_model_based(estimates: PenalisedEstimates) -> PenalisedEstimates:
    """Return the estimates with the inverse of the penalised information as their covariance."""
    return estimates.model_based if isinstance(estimates, SandwichEstimates) else estimates


@limit_blas_threads()
def add_sandwich(
    estimates: PenalisedEstimates,
    predictors: Mapping[str, Predictor],
    bases: Sequence[Basis],
    compute_scores: ScoreFunction,
    divergent_indices: IndexArray,
) -> SandwichEstimates:
    """Return ``estimates`` with the sandwich covariance. ``divergent_indices`` have an infinite maximum."""
    size = len(estimates.coefficients)
    if size > MAX_DENSE_SIZE:
        raise SizeError(
            f"The model has {size:,} coefficients, but the limit with sampling_weights= is {MAX_DENSE_SIZE:,}. "
            "Use fewer terms or levels."
        )
    splits = np.cumsum([predictor.size for predictor in predictors.values()])[:-1]
    # A predictor covers a prefix of the rows; the kernels ignore its values in the others.
    eta = [
        np.pad(basis.apply(coefficients), (0, bases[0].rows - basis.rows))
        for basis, coefficients in zip(bases, np.split(estimates.coefficients, splits), strict=True)
    ]
    score_covariance = _compute_score_covariance(bases, compute_scores(eta), size)
    meat = score_covariance + _build_penalty_matrix(predictors, estimates)
    if len(divergent_indices):
        # Under separation the scores vanish as fast as the information, which would leave a small standard
        # error on an infinite estimate. This restores the model-based variance of the flattest direction.
        meat[divergent_indices, divergent_indices] += 1 / estimates.get_variances(divergent_indices).max()
    bread = estimates.get_covariance(np.arange(size), np.arange(size))
    return SandwichEstimates(
        **{field.name: getattr(estimates, field.name) for field in fields(PenalisedEstimates)},
        meat=meat,
        aic_penalty=float(np.sum(bread * score_covariance)),
    )


def _compute_score_covariance(bases: Sequence[Basis], scores: FloatArray, size: int) -> FloatArray:
    """Estimate the covariance of the total score, for rows sampled independently with replacement."""
    row_count, chunk_size = bases[0].rows, max(256, _CHUNK_VALUE_COUNT // size)
    cross_product, total = np.zeros((size, size)), np.zeros(size)
    for start in range(0, row_count, chunk_size):
        chunk, column = np.zeros((min(chunk_size, row_count - start), size)), 0
        for basis, predictor_scores in zip(bases, scores, strict=True):
            rows = slice(start, min(start + chunk_size, basis.rows))
            for block in basis.blocks:
                values = block.to_dense(block.codes[rows]) * predictor_scores[rows, None]
                chunk[: len(values), column : column + block.size] = values
                column += block.size
        cross_product += chunk.T @ chunk
        total += chunk.sum(axis=0)
    return (cross_product - np.outer(total, total) / row_count) * (row_count / max(row_count - 1, 1))


def _build_penalty_matrix(predictors: Mapping[str, Predictor], estimates: PenalisedEstimates) -> FloatArray:
    size, start = len(estimates.coefficients), 0
    matrix, smoothing = np.zeros((size, size)), iter(np.exp(estimates.log_smoothing))
    for predictor in predictors.values():
        for term, span in predictor.iterate_spans():
            indices = slice(start + span.start, start + span.stop)
            for penalty in term.penalties:
                values = next(smoothing) * penalty.values
                matrix[indices, indices] += _build_symmetric(term.size, penalty.rows, penalty.columns, values)
        start += predictor.size
    return matrix


def _build_symmetric(size: int, rows: IndexArray, columns: IndexArray, values: FloatArray) -> FloatArray:
    """Return the symmetric matrix that has these entries in one triangle."""
    triangle = np.zeros((size, size))
    np.add.at(triangle, (rows, columns), values)
    return triangle + triangle.T - np.diag(triangle.diagonal())
