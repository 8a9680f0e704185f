"""Step size and mass matrix adaptation of Hamiltonian Monte Carlo, and sampling until convergence."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from epiknot._core.joint import Density
from epiknot.frames import FloatArray
from epiknot.joint.inference.diagnostics import diagnose
from epiknot.joint.inference.initial_values import WhiteningTransform
from epiknot.seeds import create_generator, resolve_draw_seed

MAX_RHAT = 1.01
_TARGET_ACCEPTANCE, _HIGH_TARGET_ACCEPTANCE = 0.85, 0.9
# At the maximum step size a trajectory has the kernel's minimum of two steps.
_INITIAL_STEP_SIZE, _MIN_STEP_SIZE, _MAX_STEP_SIZE = 0.6, 0.05, 0.95
# Maximum trajectory lengths by step size, in half periods. Beyond a quarter period successive draws are antithetic
# with correlated magnitudes, which slows the convergence of folded R-hat. A posterior that needs a small step size
# also has heavy tails, which need long trajectories.
_MAX_PATH_LENGTHS = {0.5: 0.8, _MAX_STEP_SIZE: 0.6}
_WARM_UP = (6, 12, 20, 30)
_MIN_ADAPTATION_DRAWS = 50
# Below this ratio of ESS to draws, the draws are used for adaptation and discarded.
_MIN_EFFICIENCY = 0.12
# The weight of the previous mass matrix in an update, in draws per parameter.
_PRIOR_DRAWS_PER_PARAMETER = 2
_DRAWS_PER_EFFECTIVE = 1.5


@dataclass(frozen=True)
class StoppingRule:
    """Stop at a bulk ESS of ``ess`` for every parameter, or else at ``max_draws`` draws per chain."""

    chains: int
    ess: int
    max_draws: int

    def is_met(self, ess: FloatArray, rhat: FloatArray) -> bool:
        """Whether every parameter has converged."""
        return bool(ess.min() >= self.ess and rhat.max() <= MAX_RHAT)

    def get_initial_draw_count(self) -> int:
        """Return the draws per chain of the first round. R-hat needs several hundred in total at any ``ess``."""
        return min(self.max_draws, max(50, math.ceil(max(2 * self.ess, 800) / self.chains)))

    def compute_growth(self, ess: FloatArray, rhat: FloatArray) -> float:
        """Return the fraction by which to extend unconverged chains."""
        return float(
            np.clip(max(1.1 * self.ess / ess.min(), (rhat.max() - 1) / (MAX_RHAT - 1)) - 1, 0.25, 0.6)
        )


@dataclass(frozen=True)
class Chains:
    """The sampler's state and its retained draws, by chain and draw. ``whitening`` encodes the mass matrix.

    ``statistics`` holds the log density, the acceptance probability, the divergence flag and the step count.
    """

    whitening: WhiteningTransform
    step_size: float
    current: FloatArray
    seed: int
    rounds: int = 0
    positions: FloatArray | None = None
    gradients: FloatArray | None = None
    statistics: FloatArray | None = None

    @property
    def length(self) -> int:
        """The draws kept in each chain."""
        return 0 if self.positions is None else self.positions.shape[1]

    def extend(self, density: Density, count: int, exact_density: Density | None = None) -> Chains:
        """Add ``count`` draws to each chain. With ``exact_density``, ``density`` is a delayed-acceptance surrogate."""
        whitening = self.whitening
        max_path_length = float(
            np.interp(self.step_size, list(_MAX_PATH_LENGTHS), list(_MAX_PATH_LENGTHS.values()))
        )
        draws = density.sample(
            whitening.whiten(self.current),
            centre=whitening.centre,
            factor=whitening.factor,
            step_size=self.step_size,
            max_path_length=max_path_length,
            draw_count=count,
            seed=resolve_draw_seed(create_generator(self.seed, self.rounds)),
            exact_density=exact_density,
        )
        new = [
            whitening.unwhiten(draws.coordinates),
            draws.gradients @ np.linalg.inv(whitening.factor),
            np.stack([draws.log_density, draws.acceptance, draws.diverged, draws.step_count], axis=-1),
        ]
        old = (self.positions, self.gradients, self.statistics)
        arrays = [
            appended if previous is None else np.concatenate([previous, appended], axis=1)
            for previous, appended in zip(old, new, strict=True)
        ]
        return Chains(whitening, self.step_size, arrays[0][:, -1], self.seed, self.rounds + 1, *arrays)

    def thin_draws(self, count: int) -> FloatArray:
        """Return ``count`` draws, evenly spaced over all chains."""
        assert self.positions is not None
        draws = self.positions.reshape(-1, self.positions.shape[2])
        return draws[np.linspace(0, len(draws) - 1, count).astype(int)]

    def discard_draws(self) -> Chains:
        """Return the chains at their current positions, with no retained draws."""
        return Chains(self.whitening, self.step_size, self.current, self.seed, self.rounds)

    def get_acceptance_rate(self, recent: int) -> float:
        """Return the mean acceptance probability over each chain's last ``recent`` draws."""
        assert self.statistics is not None
        return float(self.statistics[:, -recent:, 1].mean())

    def adapt_step_size(self, recent: int, target_acceptance: float = _TARGET_ACCEPTANCE) -> Chains:
        """Adapt the step size to the last ``recent`` draws. The SD of the energy error grows as its square."""
        observed_acceptance = np.clip(self.get_acceptance_rate(recent), 0.01, 0.995)
        change = np.clip(
            np.sqrt(special.ndtri(target_acceptance / 2) / special.ndtri(observed_acceptance / 2)), 0.3, 1.8
        )
        return replace(
            self, step_size=float(np.clip(self.step_size * change, _MIN_STEP_SIZE, _MAX_STEP_SIZE))
        )

    def adapt_mass_matrix(self) -> Chains:
        """Adapt the dense mass matrix from the covariances of the draws and of their gradients."""
        assert self.positions is not None
        assert self.gradients is not None
        whitening = self.whitening
        size = len(self.whitening.centre)
        x = whitening.whiten(self.positions.reshape(-1, size))
        gradients = self.gradients.reshape(-1, size) @ whitening.factor
        prior_count = _PRIOR_DRAWS_PER_PARAMETER * size
        draw_covariance, gradient_covariance = (
            len(x) * np.cov(values.T) + prior_count * np.eye(size) for values in (x, gradients)
        )
        half = matrix_power(draw_covariance, 0.5)
        covariance = half @ matrix_power(half @ gradient_covariance @ half, -0.5) @ half
        covariance_root = matrix_power(covariance, 0.5)
        centre = x.mean(axis=0) + covariance @ gradients.mean(axis=0)
        # Gradients underestimate heavy tails, so directions whose variance exceeds sampling noise are rescaled.
        eigenvalues, axes = np.linalg.eigh(np.cov(np.linalg.solve(covariance_root, x.T)))
        shrinkage, eigenvalues = _estimate_spikes(eigenvalues, _DRAWS_PER_EFFECTIVE * size / len(x))
        shrinkage *= len(x) / (len(x) + prior_count)
        centre += (
            covariance_root
            @ (axes * shrinkage)
            @ axes.T
            @ np.linalg.solve(covariance_root, x.mean(axis=0) - centre)
        )
        covariance_root = covariance_root @ (axes * np.sqrt(1 + shrinkage * (eigenvalues - 1))) @ axes.T
        return replace(
            self, whitening=WhiteningTransform(whitening.unwhiten(centre), whitening.factor @ covariance_root)
        )


def _estimate_spikes(eigenvalues: FloatArray, ratio: float) -> tuple[FloatArray, FloatArray]:
    """Return each sample eigenvector's squared cosine with the population's, and the population eigenvalue.

    This is the spiked covariance model with ``ratio`` dimensions per draw. Without the correction, the largest sample
    eigenvalues would rescale the mass matrix along directions that are mostly noise.
    """
    surplus = np.maximum(eigenvalues - 1 - ratio, 2 * np.sqrt(ratio))
    excess = (surplus + np.sqrt(np.maximum(surplus**2 - 4 * ratio, 0))) / 2
    return np.maximum(1 - ratio / excess**2, 0) / (1 + ratio / excess), 1 + excess


def matrix_power(matrix: FloatArray, power: float) -> FloatArray:
    """A power of a positive definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-14 * values[-1]) ** power) @ vectors.T


def warm_up(density: Density, mode: WhiteningTransform, count: int, seed: int) -> Chains:
    """Tuned chains with their warm-up draws, started from the normal approximation at the mode."""
    starts = create_generator(seed).standard_normal((count, len(mode.centre)))
    mode_log_density = density.evaluate(mode.centre)[0]
    for start in starts:
        # Shrink a start at which the normal approximation is much too wide, or every proposal would be rejected.
        while not mode_log_density - density.evaluate(mode.unwhiten(start))[0] < start @ start + 3:
            start *= 0.7
    chains = Chains(mode, _INITIAL_STEP_SIZE, mode.unwhiten(starts), seed)
    for number, length in enumerate(_WARM_UP):
        chains = chains.extend(density, length).adapt_step_size(length)
        if number == 0:
            chains = chains.discard_draws()
        elif number < len(_WARM_UP) - 1:
            chains = chains.adapt_mass_matrix()
        if number == len(_WARM_UP) - 2 and chains.step_size == _MAX_STEP_SIZE:
            break
    return chains


def run_chains(
    density: Density,
    chains: Chains,
    stopping_rule: StoppingRule,
    compute_reported: Callable[[FloatArray], FloatArray],
    should_abort: Callable[[Chains], bool],
    exact_density: Density | None = None,
) -> Chains:
    """Sample until ``compute_reported(positions)`` meets ``stopping_rule``, or the chains reach ``max_draws``.

    If mixing is poor, ``should_abort`` may end the run. See :meth:`Chains.extend` for ``exact_density``.
    """
    restarted = False
    count = stopping_rule.get_initial_draw_count()
    target_acceptance = _TARGET_ACCEPTANCE
    while True:
        # Adaptation continues between rounds. It uses all draws, so it diminishes and preserves ergodicity.
        for part in (count // 2, count - count // 2):
            if part and chains.length >= _MIN_ADAPTATION_DRAWS:
                chains = chains.adapt_step_size(
                    min(chains.length, max(part, _MIN_ADAPTATION_DRAWS)), target_acceptance
                ).adapt_mass_matrix()
            chains = chains.extend(density, part, exact_density) if part else chains
        assert chains.positions is not None
        ess, rhat = diagnose(compute_reported(chains.positions))
        if stopping_rule.is_met(ess, rhat) or chains.length >= stopping_rule.max_draws:
            return chains
        count = min(
            stopping_rule.max_draws - chains.length,
            math.ceil(chains.length * stopping_rule.compute_growth(ess, rhat)),
        )
        if ess.min() < _MIN_EFFICIENCY * stopping_rule.chains * chains.length:
            # The step size is at its minimum, and at this efficiency max_draws precedes the target ESS.
            is_target_unreachable = (
                chains.step_size == _MIN_STEP_SIZE
                and ess.min() * stopping_rule.max_draws < stopping_rule.ess * chains.length
            )
            if is_target_unreachable or should_abort(chains):
                return chains
            target_acceptance = _HIGH_TARGET_ACCEPTANCE
            if not restarted:
                restarted = True
                count = min(stopping_rule.max_draws, 2 * stopping_rule.get_initial_draw_count())
                chains = (
                    chains.adapt_step_size(chains.length, target_acceptance)
                    .adapt_mass_matrix()
                    .discard_draws()
                )
