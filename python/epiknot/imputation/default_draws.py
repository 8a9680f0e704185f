"""The draws of the default method: one iteration of the chain kernel, whose only target is the response."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from epiknot._core.imputation import run_chains
from epiknot.additive.gamlss.problem import GamlssData
from epiknot.additive.gamlss.state import fit_gamlss
from epiknot.additive.source import SourceData
from epiknot.additive.terms.design import Basis
from epiknot.distributions.families import FAMILIES
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.chained.model import ChainModel, Target
from epiknot.imputation.gamlss_draws import DrawOptions, build_bases, draw_coefficients
from epiknot.imputation.rounding import has_interior_value
from epiknot.parallel import limit_blas_threads, map_chunks
from epiknot.seeds import create_generator

_NORMAL = FAMILIES["normal"]
# Larger designs come from factors with many levels, which the additive engine stores sparsely.
_MAX_DENSE_COLUMN_COUNT = 300
_MAX_RESAMPLED_VALUE_COUNT = 10_000_000


@dataclass(frozen=True, eq=False)
class _Problem:
    """The data of every chain. ``bases`` are those of the observed rows and of the rows to impute."""

    target: Target
    observed: FloatArray
    bases: tuple[Basis, Basis]
    weights: FloatArray | None
    has_sampling_weights: bool
    coefficient_draws: Sequence[FloatArray] | None
    seed: int


def can_build_dense_design(data: GamlssData) -> bool:
    """Return whether the design is small enough for the chain kernel."""
    return data.get_predictors(_NORMAL)["mu"].size <= _MAX_DENSE_COLUMN_COUNT


def count_levels(data: GamlssData) -> int:
    """Return the number of categories of the response: 2 if its values are 0 and 1, and 0 for other numbers."""
    if data.outcome.levels is not None:
        return len(data.outcome.levels)
    return 2 if np.isin(data.outcome.y[data.rows], (0, 1)).all() else 0


@limit_blas_threads()
def draw_default_values(
    data: GamlssData,
    rows: IndexArray,
    method: str,
    limits: tuple[float, float],
    additive_source: SourceData | None,
    options: DrawOptions,
) -> FloatArray:
    """Return a value within ``limits`` for each data set and each of ``rows``.

    The kernel's predictors are the design's columns. With ``additive_source``, its only predictor is the mean of a
    penalised least-squares fit, at a new draw of the coefficients for each data set.
    """
    data.get_model(
        FAMILIES["poisson"]
    )  # raises DataError for collinear terms or too few rows, with mu as the only part
    predictors = data.get_predictors(_NORMAL)
    bases = data.get_bases(predictors)["mu"], build_bases(predictors, data, rows)["mu"]
    observed = data.outcome.y[data.rows]
    if np.ptp(observed) == 0:
        return np.full((options.m, len(rows)), observed[0])
    coefficient_draws = None
    if additive_source is not None:
        state = fit_gamlss(data, _NORMAL, additive_source)
        coefficient_draws = [draw[state.spans["mu"]] for draw in draw_coefficients(state, data, options)]
    lower, upper = ((("constant", (limit,)),) if np.isfinite(limit) else None for limit in limits)
    target = Target(
        name=data.outcome.name,
        column=0,
        method=method,
        level_count=count_levels(data),
        lower=lower,
        upper=upper,
        condition=None,
        otherwise=np.nan,
        is_cluster_level=False,
    )
    problem = _Problem(
        target, observed, bases, data.weights, data.has_sampling_weights, coefficient_draws, options.seed
    )
    return np.array(map_chunks(_draw_chains, problem, range(options.m), options.executor))


def _draw_chains(problem: _Problem, chains: Sequence[int]) -> list[FloatArray]:
    observed_count = len(problem.observed)
    response = np.append(problem.observed, np.full(problem.bases[1].rows, np.nan))
    columns = [response]
    if problem.coefficient_draws is None:
        for blocks in zip(*(basis.blocks for basis in problem.bases), strict=True):
            matrix = np.vstack([block.to_dense() for block in blocks])
            columns += [np.ascontiguousarray(column) for column in matrix.T if np.ptp(column) > 0]
        if problem.weights is None:
            return _run_kernel(problem, columns, chains)
    draws = []
    for chain in chains:
        if problem.coefficient_draws is not None:
            means = [basis.apply(problem.coefficient_draws[chain]) for basis in problem.bases]
            columns = [response, _compress_means(np.concatenate(means), problem.observed)]
        indices: IndexArray | slice = slice(None)
        if problem.weights is not None:
            resampled = _resample_rows(problem, problem.weights, len(columns), chain)
            indices = np.append(resampled, np.arange(observed_count, len(response)))
        draws += _run_kernel(problem, [column[indices] for column in columns], [chain])
    return draws


def _compress_means(means: FloatArray, observed: FloatArray) -> FloatArray:
    """Return ``means`` on a scale that is logarithmic for large values, if the response is positive.

    The kernel may model such a response's logarithm, which would otherwise exponentiate an extrapolated mean.
    """
    return np.arcsinh(means / observed.mean()) if observed.min() > 0 else means


def _resample_rows(problem: _Problem, weights: FloatArray, column_count: int, chain: int) -> IndexArray:
    """Return a systematic sample of the observed rows in proportion to ``weights``, of the effective sample size.

    With frequency weights, that repeats each row by its frequency.
    """
    total = weights.sum()
    effective_size = total**2 / (weights**2).sum() if problem.has_sampling_weights else total
    size = round(min(float(effective_size), max(len(weights), _MAX_RESAMPLED_VALUE_COUNT / column_count)))
    generator = create_generator(problem.seed, 2, chain)
    order = generator.permutation(len(weights))
    positions = (generator.random() + np.arange(size)) * (total / size)
    return order[np.searchsorted(np.cumsum(weights[order])[:-1], positions, side="right")]


def _run_kernel(problem: _Problem, columns: Sequence[FloatArray], chains: Sequence[int]) -> list[FloatArray]:
    """Return the draws of ``chains`` for the first of ``columns``, with the others as predictors."""
    terms = list(range(len(columns) - 1))
    model = ChainModel(
        columns=columns,
        terms=[(("column", (term + 1,)),) for term in terms],
        smooth_terms=[term for term in terms if has_interior_value(columns[term + 1])],
        targets=[replace(problem.target, predictors=terms)],
        derived=[],
        groups=None,
    )
    return list(run_chains(model, list(chains), problem.seed, 0, 1, None)["values"][0])
