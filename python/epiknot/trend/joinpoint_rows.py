"""Reads the response and the weights of a joinpoint model."""

from typing import Any

import numpy as np

from epiknot import frames
from epiknot.errors import DataWarning, SizeError, warn
from epiknot.trend import poisson_weights
from epiknot.trend.censored_counts import read_censored_counts
from epiknot.trend.fixed_knots import validate_segments
from epiknot.trend.series import NumericColumn, SeriesRows, SeriesValidator
from epiknot.trend.settings import POISSON_VARIANCES, JoinpointSettings
from epiknot.trend.variances import remove_response_noise

MAX_GRID_SIZE = 3000
_MAX_PRECISION_RATIO = 1e6


def read_joinpoint_rows(
    validator: SeriesValidator, settings: JoinpointSettings, expression: str, se: Any, upper: Any
) -> SeriesRows:
    """Return the rows, with the response ``expression`` on the link scale and its weights."""
    censored = read_censored_counts(
        validator,
        expression,
        upper=upper,
        se=se,
        exposure=settings.exposure,
        is_count=settings.variance in POISSON_VARIANCES,
        count_remedy="exposure= or variance='poisson'",
        accepts_crude_rate=True,
    )
    response = validator.read_numbers(expression, expression=True)
    is_logged = settings.link == "log"
    y = response.values
    exposure = errors = None
    as_nci = settings.variance == "nci_poisson"
    if settings.variance in POISSON_VARIANCES:
        if settings.exposure is not None:
            exposure = validator.read_numbers(settings.exposure).validate_exposure(y)
        poisson_weights.validate_counts(response, as_nci=as_nci)
    else:
        if is_logged:
            y = response.validate_positive(
                "Its log cannot be taken: use log=False, or model counts with variance='poisson'"
            )
        else:
            response.validate_scale()
        errors = (
            None
            if se is None
            else validator.read_numbers(se).validate_positive("Correct it, or leave out se= or that row")
        )
    order, starts = validator.sort_rows(distinct=True)
    y = y[order]
    errors, exposure = (None if values is None else values[order] for values in (errors, exposure))
    units = np.ones(len(y)) if exposure is None else exposure / settings.per
    smooths_variances = settings.rho != 0 and not settings.uses_nci_correlation and len(y) > 0
    series = validator.codes[order]
    if settings.variance == "poisson" and smooths_variances:
        y, errors = (
            values / units
            for values in poisson_weights.prepare_for_correlated_errors(y, units, series, is_logged=is_logged)
        )
    elif settings.variance in POISSON_VARIANCES:
        y, errors = (
            values / units
            for values in poisson_weights.prepare_for_least_squares(
                y, units, starts, is_logged=is_logged, as_nci=as_nci
            )
        )
    sqrt_weight = np.ones(len(y)) if errors is None else (y if is_logged else 1) / errors
    model_response = np.log(y if settings.per == 1 else y / settings.per) if is_logged else y
    if settings.variance in ("se", "nci_poisson") and smooths_variances:
        sqrt_weight = remove_response_noise(sqrt_weight, model_response, series)
    rows = SeriesRows(
        starts,
        order,
        validator.x[order],
        model_response,
        sqrt_weight,
        response.values[order] / units,
        exposure,
    )
    _validate_rows(validator, settings, rows, response.name if se is None else se)
    validate_segments(validator, rows, settings.fixed_knots)
    if settings.variance not in POISSON_VARIANCES:
        _warn_if_rounded(rows, response)
    if censored is None:
        return rows
    if settings.rho != 0:
        for index in np.unique(series[censored.is_affected[order]]):
            validator.fail_series(
                int(index), "The likelihood of censored counts has independent errors. Leave out rho=."
            )
    return censored.attach_to_rows(rows, settings.per)


def _warn_if_rounded(rows: SeriesRows, response: NumericColumn) -> None:
    """Warn if rounding hides the change between neighbouring rows, which makes a smooth trend a step function."""
    is_tied = (rows.observed[1:] == rows.observed[:-1]) & (rows.x[1:] > rows.x[:-1])
    if not is_tied.any():
        return
    ties = np.bincount(rows.series[1:][is_tied], minlength=len(rows.counts))
    rounded = np.bincount(rows.series, rows.observed % 1 > 0, len(ties)) > 0
    if (is_stepped := rounded & (ties >= np.maximum(rows.counts / 2, 5)) & (ties < rows.counts - 1)).any():
        problem = (
            "is so rounded that most neighbours are equal. The steps may pass for joinpoints: give more decimals, "
            "or the counts with exposure="
        )
        first = rows.positions[rows.starts[[is_stepped.argmax()]]]
        warn(frames.describe_rows(first, response.raw_values, response.name, problem), DataWarning)


def _validate_rows(
    validator: SeriesValidator, settings: JoinpointSettings, rows: SeriesRows, weighted_by: Any
) -> None:
    sizes = rows.counts
    for series in (sizes + (sizes - 1) * settings.grid_points > MAX_GRID_SIZE).nonzero()[0]:
        message = f"{sizes[series]:,} observations and their grid points exceed joinpoint's limit of {MAX_GRID_SIZE:,}."
        validator.fail_series(
            int(series), f"{message} Use segmented, which takes millions of rows.", SizeError
        )
    if len(rows.sqrt_weight) and rows.sqrt_weight.max() > _MAX_PRECISION_RATIO * rows.sqrt_weight.min():
        largest = np.zeros(len(sizes))
        largest[sizes > 0] = np.maximum.reduceat(rows.sqrt_weight, rows.starts[:-1][sizes > 0])
        for series in np.unique(rows.series[rows.sqrt_weight * _MAX_PRECISION_RATIO < largest[rows.series]]):
            message = f"Column {weighted_by!r} makes one row over {_MAX_PRECISION_RATIO:,.0f} times"
            validator.fail_series(
                int(series),
                f"{message} as precise as another. Check its units, and look for a value typed in place of zero.",
            )
    if settings.jump is not None:
        at_jump = np.zeros(len(validator.x), dtype=bool)
        at_jump[rows.positions[rows.x == settings.jump]] = True
        problem = "is where jump= lies, so it is on neither side. Put the jump between two observations, as in 1998.5"
        validator.fail_if_any(at_jump, validator.raw_x, validator.axis.name, problem)
