"""A surrogate of a large cohort's posterior, for delayed acceptance, at the cost of a few thousand people.

With many people the log-likelihood is nearly quadratic over the posterior. The full cohort gives that quadratic's
gradient and Hessian, and a weighted subsample estimates the remainder. Trajectories use the surrogate and the full
cohort accepts or rejects their endpoints, so a poor surrogate costs efficiency but causes no bias.
"""

import numpy as np
from scipy import special

from epiknot._core.joint import PEOPLE_PER_BLOCK, Density
from epiknot.frames import FloatArray
from epiknot.joint.inference.initial_values import WhiteningTransform
from epiknot.joint.model.kernel_arguments import Subsample
from epiknot.joint.model.posterior import JointPosterior, compute_parameters
from epiknot.joint.model.quadrature import QuadratureOrders
from epiknot.seeds import create_generator

MAX_PEOPLE_WITHOUT_SURROGATE = 5000
# Fewer blocks of one weight would represent the others poorly, and save little time.
_MIN_BLOCKS = 16
# The normal approximation is narrower than the posterior, so the pilot points are scaled up.
_PILOTS, _PILOT_SCALE = 6, 1.4
# The cost of a trajectory and of its endpoint's log density, in gradient evaluations of the full cohort.
_PATH_COST, _VALUE_COST = 2.5, 0.7
_DIFFERENCE = 1e-3
# Along a line, these cancel any quadratic and leave a cubic's value at the first point.
_POINTS = np.array([1, 1 / 3, -1 / 3, -1])
_MULTIPLES = np.array([1, -3, 3, -1]) * 9 / 16


def choose_weights(
    posterior: JointPosterior, orders: QuadratureOrders, mode: WhiteningTransform, seed: int
) -> FloatArray | None:
    """Return the block weights that minimise the cost of an effective draw, or None if the full cohort does.

    A block's inclusion probability is proportional to its remainder, so a rare group is retained in full.
    """
    if (people := len(posterior.cohort.people)) <= MAX_PEOPLE_WITHOUT_SURROGATE:
        return None
    pilots = mode.unwhiten(
        _PILOT_SCALE * create_generator(seed, 0, 0).standard_normal((_PILOTS, len(mode.centre)))
    )
    density = posterior.build_density(orders)
    remainders = np.array([_compute_remainders(density, people, mode.centre, pilot) for pilot in pilots])
    sizes = np.sqrt(np.mean(remainders**2, axis=0))
    if not 0 < sizes.mean() < np.inf:
        return None
    rarity = sizes.mean() / np.maximum(sizes, sizes.mean() / 4)
    best = None
    min_cost = _PATH_COST
    for fraction in np.geomspace(_MIN_BLOCKS / len(sizes), 0.5, 20):
        weights, variance = _thin_blocks(remainders, 2 ** np.maximum(np.round(np.log2(rarity / fraction)), 0))
        accepted = max(2 * special.ndtr(-np.sqrt(variance / 2)), 0.01)
        if (cost := (_VALUE_COST + _PATH_COST * np.mean(weights > 0)) * (2 / accepted - 1)) < min_cost:
            best, min_cost = weights, cost
    return best


def _compute_remainders(density: Density, people: int, centre: FloatArray, pilot: FloatArray) -> FloatArray:
    """Return each block's log-likelihood at ``pilot`` minus its quadratic approximation about ``centre``."""
    line = compute_parameters(density, centre + _POINTS[:, None] * (pilot - centre))
    person_remainders = _MULTIPLES @ density.evaluate_people(line).log_likelihood
    return np.add.reduceat(person_remainders, np.arange(0, people, PEOPLE_PER_BLOCK))


def _thin_blocks(remainders: FloatArray, strides: FloatArray) -> tuple[FloatArray, float]:
    """Sample the blocks of each stride systematically. Return their weights and the sampling variance."""
    weights = np.zeros(len(strides))
    variance = 0.0
    for stride in np.unique(strides):
        block_indices = np.flatnonzero(strides == stride)
        count = min(len(block_indices), max(_MIN_BLOCKS, round(len(block_indices) / stride)))
        weights[block_indices[((np.arange(count) + 0.5) * len(block_indices) / count).astype(int)]] = (
            len(block_indices) / count
        )
        variance += (
            len(block_indices)
            * (len(block_indices) / count - 1)
            * remainders[:, block_indices].var(axis=1).mean()
        )
    return weights, variance


def build_surrogate(
    posterior: JointPosterior, orders: QuadratureOrders, mode: WhiteningTransform, weights: FloatArray
) -> Subsample:
    """Return the subsample with the quadratic correction that matches the full gradient and Hessian at ``mode``."""
    size = len(mode.centre)
    whitening = np.asarray(np.linalg.inv(mode.factor), dtype=np.float64)
    uncorrected = Subsample(weights, mode.centre, whitening, np.zeros(size), np.zeros((size, size)))
    full_density = posterior.build_density(orders)
    subsample_density = posterior.build_density(orders, subsample=uncorrected)
    points = mode.unwhiten(_DIFFERENCE * np.eye(size + 1, size, -1))
    differences = (
        np.array([full_density.evaluate(point)[1] - subsample_density.evaluate(point)[1] for point in points])
        @ mode.factor
    )
    curvature = (differences[1:] - differences[0]) / _DIFFERENCE
    return uncorrected._replace(slope=differences[0], curvature=(curvature + curvature.T) / 2)
