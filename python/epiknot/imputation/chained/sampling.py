"""Runs of the chains: for a given number of iterations, or until R-hat says that they have mixed."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epiknot._core.imputation import evaluate_program, run_chains
from epiknot.errors import DataError, EpiknotError
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.chained.model import ChainModel, ChainPlan, list_outputs
from epiknot.joint.inference.diagnostics import diagnose
from epiknot.parallel import map_chunks
from epiknot.seeds import create_generator, resolve_draw_seed

MAX_RHAT = 1.1
_CHECKPOINTS = (12, 20, 32, 48, 72, 108, 160, 240)
"""The iteration counts at which R-hat is checked."""
_MIN_RHAT_ITERATIONS = _CHECKPOINTS[0]


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainRun:
    """The chains after their last iteration."""

    values: Mapping[int, FloatArray]
    """For the index of each imputed or derived column: its NaN rows in each chain."""
    means: FloatArray
    sds: FloatArray
    """With ``means``, the statistics of the drawn values by chain, iteration and target."""
    rhat: FloatArray
    """For each target; NaN if there are too few iterations."""
    dropped: Sequence[tuple[str, int]]
    """The name of a target, and the index of a term that was constant or collinear in its model."""
    checkpoints: Sequence[int]


@dataclass(frozen=True, eq=False)
class _Stratum:
    description: str
    rows: IndexArray
    model: ChainModel
    seed: int


def run_plan(
    plan: ChainPlan,
    deltas: Mapping[str, float],
    m: int,
    seed: int,
    checkpoints: Sequence[int] | None,
    executor: Executor | None,
) -> ChainRun:
    """Run ``m`` chains to each of ``checkpoints`` in turn; if that is None, until they have mixed."""
    model = replace(
        plan.model, targets=[replace(item, delta=deltas.get(item.name, 0.0)) for item in plan.model.targets]
    )
    strata = _split_model(model, plan.strata, seed)
    schedule = checkpoints or _CHECKPOINTS
    if checkpoints is None and len(model.targets) == 1 and model.groups is None:
        # No predictor changes between iterations, so the first is an exact draw.
        schedule = (1,)
    draws: list[Any] = [None] * len(strata)
    means = sds = np.empty((m, 0, len(model.targets)))
    dropped = set()
    for stop in schedule:
        first = means.shape[1]
        for index, stratum in enumerate(strata):
            start = draws[index] and draws[index]["values"]
            draws[index] = _run_stratum(stratum, m, first, stop - first, start, executor)
            dropped |= {
                (stratum.model.targets[target].name, term) for target, term in draws[index]["dropped"]
            }
        new_means, new_sds = _combine_statistics(model, strata, draws, (m, stop - first))
        means, sds = np.concatenate([means, new_means], axis=1), np.concatenate([sds, new_sds], axis=1)
        rhat = compute_rhat(means)
        if checkpoints is None and not np.any(rhat > MAX_RHAT):
            break
    return ChainRun(
        values=_combine_values(model, strata, draws, m),
        means=means,
        sds=sds,
        rhat=rhat,
        dropped=sorted(dropped),
        checkpoints=[count for count in schedule if count <= means.shape[1]],
    )


def compute_rhat(means: FloatArray) -> FloatArray:
    """Return each target's R-hat over the second half of ``means``, which is by chain, iteration and target."""
    iteration_count = means.shape[1]
    if iteration_count < _MIN_RHAT_ITERATIONS:
        return np.full(means.shape[2], np.nan)
    # A mean is NaN in an iteration in which a condition is false in every missing row.
    retained = np.nan_to_num(means[:, iteration_count // 2 :])
    is_constant = np.isclose(retained, retained[:1, :1], rtol=1e-9, atol=0).all(axis=(0, 1))
    return np.where(is_constant, 1.0, diagnose(retained)[1])


def _split_model(model: ChainModel, strata: Mapping[str, IndexArray], seed: int) -> list[_Stratum]:
    """Return a model for each stratum that has missing values."""
    split = []
    for number, (description, rows) in enumerate(strata.items()):
        part, stratum_seed = model, seed
        if len(strata) > 1:
            groups = None if model.groups is None else np.unique(model.groups[rows], return_inverse=True)[1]
            part = replace(model, columns=[column[rows] for column in model.columns], groups=groups)
            stratum_seed = resolve_draw_seed(create_generator(seed, number))
        targets = [target for target in part.targets if np.isnan(part.columns[target.column]).any()]
        for target in targets:
            is_missing = np.isnan(part.columns[target.column])
            truth = 1.0 if target.condition is None else evaluate_program(part.columns, target.condition)
            has_data = (target.lower and target.upper) or np.any(~is_missing & (truth != 0))
            if np.any(is_missing & (truth != 0)) and not has_data:
                scopes = [description, "" if target.condition is None else "its condition holds"]
                raise DataError(
                    f"Column {target.name!r} has no observed values where {' and '.join(filter(None, scopes))}. "
                    "Change by= or where=, or list the column in exclude=."
                )
        if targets:
            split.append(_Stratum(description, rows, replace(part, targets=targets), stratum_seed))
    return split


def _run_stratum(
    stratum: _Stratum,
    m: int,
    first: int,
    count: int,
    start: Sequence[FloatArray] | None,
    executor: Executor | None,
) -> Any:
    try:
        if executor is None:
            return run_chains(stratum.model, range(m), stratum.seed, first, count, start)
        tasks = [(chain, start and [values[chain] for values in start]) for chain in range(m)]
        chunks = map_chunks(_run_chunk, (stratum.model, stratum.seed, first, count), tasks, executor)
    except EpiknotError as error:
        if stratum.description:
            error.add_note(f"This came from the rows where {stratum.description}.")
        raise
    return {
        "values": [
            np.concatenate(parts) for parts in zip(*(chunk["values"] for chunk in chunks), strict=True)
        ],
        "means": np.concatenate([chunk["means"] for chunk in chunks]),
        "sds": np.concatenate([chunk["sds"] for chunk in chunks]),
        "dropped": [pair for chunk in chunks for pair in chunk["dropped"]],
    }


def _run_chunk(shared: tuple[ChainModel, int, int, int], tasks: Sequence[tuple[int, Any]]) -> list[Any]:
    """Return the draws of all ``tasks`` as one item."""
    model, seed, first, count = shared
    chains, starts = zip(*tasks, strict=True)
    start = starts[0] and [np.stack(values) for values in zip(*starts, strict=True)]
    return [run_chains(model, chains, seed, first, count, start)]


def _combine_statistics(
    model: ChainModel, strata: Sequence[_Stratum], draws: Sequence[Any], shape: tuple[int, int]
) -> tuple[FloatArray, FloatArray]:
    """Return the means and SDs over all strata, which are weighted by their numbers of missing values."""
    positions = {target.name: position for position, target in enumerate(model.targets)}
    means, sds, weights = np.zeros((3, len(strata), *shape, len(positions)))
    for index, (stratum, result) in enumerate(zip(strata, draws, strict=True)):
        present = [positions[target.name] for target in stratum.model.targets]
        counts = [values.shape[1] for values in result["values"][: len(present)]]
        weights[index][..., present] = ~np.isnan(result["means"]) * counts
        means[index][..., present] = np.nan_to_num(result["means"])
        sds[index][..., present] = np.nan_to_num(result["sds"])
    with np.errstate(invalid="ignore", over="ignore"):
        weights /= weights.sum(axis=0)
        mean = (weights * means).sum(axis=0)
        return mean, np.sqrt((weights * (sds**2 + (means - mean) ** 2)).sum(axis=0))


def _combine_values(
    model: ChainModel, strata: Sequence[_Stratum], draws: Sequence[Any], m: int
) -> dict[int, FloatArray]:
    parts: dict[int, list[tuple[_Stratum, FloatArray]]] = {}
    for stratum, result in zip(strata, draws, strict=True):
        for item, values in zip(
            list_outputs(stratum.model.targets, model.derived), result["values"], strict=True
        ):
            parts.setdefault(item.column, []).append((stratum, values))
    combined = {}
    for item in list_outputs(model.targets, model.derived):
        rows = np.flatnonzero(np.isnan(model.columns[item.column]))
        pieces = parts.get(item.column, [])
        if len(pieces) == 1 and pieces[0][1].shape[1] == len(rows):
            combined[item.column] = pieces[0][1]
            continue
        combined[item.column] = np.full((m, len(rows)), np.nan)
        for stratum, values in pieces:
            stratum_rows = stratum.rows[np.isnan(stratum.model.columns[item.column])]
            combined[item.column][:, np.searchsorted(rows, stratum_rows)] = values
    return combined
