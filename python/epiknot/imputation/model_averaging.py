"""Model averaging: data sets are allocated to the candidate models by Akaike weight.

One selected model would ignore the uncertainty about the family, and make pooled intervals too narrow.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from epiknot.additive.gamlss.problem import GamlssData
from epiknot.additive.gamlss.state import GamlssState
from epiknot.additive.terms.design import is_constant
from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.gamlss_draws import DrawOptions, draw_values
from epiknot.imputation.parameter_draws import sample_mixture_indices
from epiknot.seeds import create_generator, resolve_draw_seed


def draw_from_best(
    states: Sequence[GamlssState], data: GamlssData, rows: IndexArray, options: DrawOptions
) -> tuple[GamlssState, FloatArray, list[str]]:
    """Return the best fit that was used, the values, and notes.

    If a model cannot impute every row, the data sets are allocated again among the other models.
    """
    ranked = sorted(states, key=_compute_corrected_aic)
    aic = np.array([_compute_corrected_aic(state) for state in ranked])
    errors: dict[int, DataError] = {}
    values = np.empty((options.m, len(rows)))
    while ranks := [rank for rank in range(len(ranked)) if rank not in errors]:
        weights = np.exp((aic[ranks[0]] - aic[ranks]) / 2)
        allocation = np.array(ranks)[sample_mixture_indices(weights / weights.sum(), options.m, 0)]
        counts = Counter(sorted(allocation.tolist()))
        for rank, count in counts.items():
            seed = resolve_draw_seed(create_generator(options.seed, 4, rank)) if rank else options.seed
            try:
                draws = draw_values(ranked[rank], data, rows, replace(options, m=count, seed=seed))
                _validate_support(draws, ranked[0])
            except DataError as error:
                errors[rank] = error
                break
            values[allocation == rank] = draws
        else:
            return ranked[ranks[0]], values, _describe_averaging(ranked, counts, errors)
    raise errors[0]


def _compute_corrected_aic(state: GamlssState) -> float:
    """Return AIC with the small-sample correction, on the scale of the effective sample size."""
    residual_df = max(state.mean_weight * state.nobs - state.edf - 1, 1)
    return state.mean_weight * state.aic + 2 * state.edf * (state.edf + 1) / residual_df


def _validate_support(draws: FloatArray, best: GamlssState) -> None:
    if draws.min() < best.family.support[0]:
        raise DataError(f"It draws {draws.min():g}, outside the support of the {best.family.name} family.")


def _describe_averaging(
    ranked: Sequence[GamlssState], counts: Mapping[int, int], errors: Mapping[int, DataError]
) -> list[str]:
    notes = []
    if 0 in errors:
        notes.append(f"The best model, {_format_model(ranked[0])}, was not used. {errors[0]}")
    if others := sorted(errors.keys() - {0}):
        labels = ", ".join(_format_model(ranked[rank]) for rank in others)
        notes.append(f"Not used, since they cannot impute every row: {labels}.")
    if len(ranked) > 1:
        labels = ", ".join(f"{count} from {_format_model(ranked[rank])}" for rank, count in counts.items())
        notes.append(f"Data sets, by the AIC of {len(ranked)} models: {labels}. See model.comparison.")
    return notes


def _format_model(state: GamlssState) -> str:
    if is_constant(state.formulas.get("sigma", "~ 1")):
        return state.family.name
    return f"{state.family.name} with a varying sigma"
