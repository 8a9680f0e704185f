"""Segmented regression and OKLS: broken lines with continuous knots, in generalised linear models."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from numbers import Integral
from typing import Any, overload

import numpy as np
import pandas as pd

from epiknot import formulas, seeds, validation
from epiknot.api.trend_batch import TrendBatch, build_result
from epiknot.api.trend_fit import TrendFit
from epiknot.errors import OptionError, StatisticalWarning, warn
from epiknot.schema import Schema
from epiknot.trend.censored_counts import list_censoring_columns
from epiknot.trend.fitting import fit_state
from epiknot.trend.fixed_knots import read_knots, validate_segments
from epiknot.trend.levels import mark_estimated_columns
from epiknot.trend.response import OutcomeSpec, find_trend_term, resolve_family_name
from epiknot.trend.series import (
    Names,
    SeriesRows,
    SeriesValidator,
    get_formula_columns,
    read_frame,
    take_rows,
)
from epiknot.trend.settings import OKLS_TESTS, SEGMENTED_SELECTIONS, FactorLevels, SegmentedSettings

_MIN_RELIABLE_CLUSTERS = 10


@overload
def segmented(formula: str, data: Any, *, by: None = None, **options: Any) -> TrendFit: ...
@overload
def segmented(formula: str, data: Any, *, by: Names, **options: Any) -> TrendBatch: ...
def segmented(  # type: ignore[misc]
    formula: str,
    data: Any,
    *,
    along: Any = None,
    family: str = "normal",
    se: Any = None,
    weights: Any = None,
    exposure: Any = None,
    per: float = 100_000,
    upper: int | str | None = None,
    trials: Any = None,
    groups: Any = None,
    by: Names | None = None,
    knots: Sequence[Any] | None = None,
    n_knots: int | None = None,
    start: Sequence[Any] | None = None,
    min_knots: int = 0,
    max_knots: int | None = None,
    selection: str = "bic3",
    alpha: float = 0.05,
    min_points: int = 2,
    resamples: int = 999,
    rng: seeds.Rng = None,
    executor: Executor | None = None,
) -> TrendFit | TrendBatch:
    """Fit a broken line by maximum likelihood, with no need of starting values.

    Parameters
    ----------
    formula
        ``"deaths ~ year + sex"``. Write ``"log(rate) ~ year"`` for a normal model with APCs.
    data
        A pandas or polars frame. Rows with a missing value are left out, and counted in ``omitted``.
    along
        The term whose slope changes; by default the first that is not a category and has over two values.
    family
        ``"normal"``, ``"poisson"``, ``"quasipoisson"``, ``"negative_binomial"`` or ``"binomial"``.
    se
        The column of a normal response's standard errors.
    weights
        A column name, a number, or one value for each row. With a fixed dispersion (Poisson, negative binomial and
        binomial) and no ``groups`` they are frequencies, and must be integers.
    exposure, per
        The column of populations or person-time; rates are reported per ``per``.
    upper
        The largest value that a missing count can have, or the column that holds it. Such counts are censored, as
        are those that a reader marked as suppressed. It needs a Poisson, quasi-Poisson or negative binomial family.
    trials
        The column of trials behind a binomial count.
    groups
        The column that identifies clusters of repeated measures: a random intercept for a normal response, and
        cluster-robust inference otherwise.
    by
        One column or a list of them that split the data into series.
    knots
        The breakpoints, if they are known, as in ``[2010]``. Nothing is then searched for.
    n_knots, min_knots, max_knots
        A fixed number of breakpoints, or the range to choose from. The maximum defaults to
        ``(n - 2) // 5`` within 1 to 30, and is lowered to what a series has room for. Past 7, the default search
        continues only while the data need more knots.
    start
        Breakpoints to try besides the search's own. They fix the number, not the locations.
    selection, alpha
        ``"bic3"`` or ``"bic"``; or sequential ``"davies"`` or ``"score"`` tests, each at level ``alpha``.
    min_points
        The minimum number of distinct values of x in a segment.
    resamples, rng
        The number and seed of the resamples behind each empirical-quantile interval.
    executor
        Spreads the series of ``by`` over other processes or machines.

    Returns
    -------
    TrendFit, or with ``by`` a TrendBatch.
    """
    if knots is not None and start is not None:
        raise OptionError("knots= fixes the breakpoints, and start= begins a search. Give only one of them.")
    start_knots = [] if start is None else list(np.atleast_1d(np.asarray(start, dtype=object)))
    if start is not None and n_knots not in (None, len(start_knots)):
        raise OptionError(f"start= has {len(start_knots)} values, but n_knots={n_knots!r}. Make them agree.")
    return _fit_model(
        _build_outcome_spec(formula, family, se, weights, exposure, per, trials, groups, upper),
        data,
        along,
        by,
        executor,
        start=start_knots,
        knots=knots,
        counts=(n_knots if start is None else len(start_knots), min_knots, max_knots),
        name="Segmented regression",
        knot_name="breakpoint",
        selection=validation.validate_choice("selection", selection, SEGMENTED_SELECTIONS),
        permutations=0,
        **_validate_options(alpha, min_points, resamples, rng),
    )


@overload
def okls(formula: str, data: Any, *, by: None = None, **options: Any) -> TrendFit: ...
@overload
def okls(formula: str, data: Any, *, by: Names, **options: Any) -> TrendBatch: ...
def okls(  # type: ignore[misc]
    formula: str,
    data: Any,
    *,
    along: Any = None,
    family: str = "normal",
    se: Any = None,
    weights: Any = None,
    exposure: Any = None,
    per: float = 100_000,
    upper: int | str | None = None,
    trials: Any = None,
    groups: Any = None,
    by: Names | None = None,
    n_knots: int | None = None,
    min_knots: int = 0,
    max_knots: int | None = None,
    test: str = "permutation",
    permutations: int = 399,
    alpha: float = 0.05,
    min_points: int = 3,
    resamples: int = 999,
    rng: seeds.Rng = None,
    executor: Executor | None = None,
) -> TrendFit | TrendBatch:
    """Optimal knots for linear splines: from many knots, drop one and refit the rest until all are significant.

    The result's ``selection`` and ``tests`` keep the elimination path. Arguments not listed here are
    those of :func:`segmented`.

    Parameters
    ----------
    max_knots
        The number of knots to start from; by default ``n // 4`` within 1 to 7, and up to 30 if the data need more.
    test
        ``"permutation"`` has a type I error rate of at most ``alpha`` on straight lines. ``"wald"`` is the
        published procedure, which treats the knots as known and finds far more.
    permutations, rng
        The number and seed of the straight lines that calibrate the test.
    """
    options = _validate_options(alpha, min_points, resamples, rng)
    return _fit_model(
        _build_outcome_spec(formula, family, se, weights, exposure, per, trials, groups, upper),
        data,
        along,
        by,
        executor,
        start=[],
        knots=None,
        counts=(n_knots, min_knots, max_knots),
        name="OKLS regression",
        knot_name="knot",
        selection=validation.validate_choice("test", test, OKLS_TESTS),
        permutations=validation.validate_int(
            "permutations", permutations, int(np.ceil(1 / alpha)) - 1 if test != "wald" else 0, 10**7
        ),
        **options,
    )


def _validate_options(alpha: float, min_points: int, resamples: int, rng: seeds.Rng) -> dict[str, Any]:
    return {
        "alpha": validation.validate_probability("alpha", alpha),
        "min_points": validation.validate_int("min_points", min_points, 2, 10**8),
        "resamples": validation.validate_int("resamples", resamples, 39, 10**6),
        "seed": seeds.resolve_fit_seed(rng),
    }


def _build_outcome_spec(
    formula: str,
    family: str,
    se: Any,
    weights: Any,
    exposure: Any,
    per: float,
    trials: Any,
    groups: Any,
    upper: Any,
) -> OutcomeSpec:
    family = resolve_family_name(family)
    if trials is not None and (family != "binomial" or exposure is not None):
        raise OptionError("trials= is for family='binomial', and replaces exposure=.")
    per = 1.0 if exposure is None or family == "binomial" else validation.validate_float("per", per, above=0)
    exposure = exposure if trials is None else trials
    return OutcomeSpec(
        formulas.parse_formula(formula, response=True), family, se, weights, exposure, per, groups, upper
    )


def _fit_model(
    outcome: OutcomeSpec,
    data: Any,
    along: Any,
    by: Names | None,
    executor: Executor | None,
    *,
    start: list[Any],
    knots: Sequence[Any] | None,
    counts: tuple[int | None, int, int | None],
    **options: Any,
) -> TrendFit | TrendBatch:
    weights_column = outcome.weights if isinstance(outcome.weights, (str, Integral)) else None
    columns = (outcome.se, weights_column, outcome.exposure, outcome.groups)
    frame = read_frame(data, outcome.formula.text, by, *columns, *list_censoring_columns(data, outcome.upper))
    validator = SeriesValidator(frame, by, find_trend_term(outcome.formula, along, frame))
    options |= read_knots(knots, validator.axis, *counts)
    rows, design, covariate_columns = outcome.read_rows(validator)
    validate_segments(validator, rows, options["fixed_knots"])
    factor_levels: FactorLevels = {}
    if design is not None and validator.series_count > 1:
        ordered = take_rows(validator.frame_with_numeric_x, design.terms, rows.positions)
        rows, factor_levels = mark_estimated_columns(rows, ordered, design, covariate_columns)
    predictors = [
        name for expression in outcome.formula.expressions() for name in get_formula_columns(expression)
    ]
    start_knots = sorted(validator.axis.parse_value("start", value) for value in start)
    if start_knots and len(rows.x) and not rows.x.min() < start_knots[0] <= start_knots[-1] < rows.x.max():
        first, last = validator.axis.format_value(rows.x.min()), validator.axis.format_value(rows.x.max())
        raise OptionError(f"start={start!r} must lie inside the data, between {first} and {last}.")
    grouped = outcome.groups is not None
    name = outcome.response.name
    nuisance_names = {"negative_binomial": "sigma", "normal": "group_sd" if grouped else None}
    settings = SegmentedSettings(
        formula=outcome.formula.text,
        axis=validator.axis,
        response=name if outcome.per == 1 else f"{name} per {outcome.per:,.10g}",
        link=outcome.link,
        per=outcome.per,
        exposure=outcome.exposure,
        covariate_names=() if design is None else tuple(design.names[column] for column in covariate_columns),
        nuisance_name=nuisance_names.get(outcome.family),
        family=outcome.family,
        grouped=grouped,
        design=design,
        covariate_columns=covariate_columns,
        factor_levels=factor_levels,
        offsets=outcome.formula.offsets,
        schema=Schema.from_frame(frame, [name for name in predictors if name != validator.axis.name]),
        start=tuple(start_knots),
        **options,
    )
    if rows.groups is not None and outcome.family != "normal":
        _validate_clusters(validator, rows, settings)
    return build_result(fit_state(settings, validator, rows, executor), validator)


def _validate_clusters(validator: SeriesValidator, rows: SeriesRows, settings: SegmentedSettings) -> None:
    pairs = pd.DataFrame({"series": rows.series, "group": rows.groups}).drop_duplicates()
    counts = np.bincount(pairs.series, minlength=validator.series_count)
    # With G clusters, flipping signs cannot give a p-value below 2 / 2^G.
    min_clusters = math.ceil(1 - math.log2(settings.alpha))
    if settings.selection == "permutation" and settings.min_knots != settings.max_knots:
        for series in np.flatnonzero((counts > 1) & (counts < min_clusters)):
            message = f"groups= gives {counts[series]} clusters, but the test needs {min_clusters} to find any knot."
            validator.fail_series(
                int(series), f"{message} Put that column in the formula as a covariate instead."
            )
            counts[series] = 0
    if (small_counts := counts[(counts > 1) & (counts < _MIN_RELIABLE_CLUSTERS)]).size:
        warn(
            f"Cluster-robust intervals from only {small_counts.min()} groups are unreliable. "
            "With so few, put that column in the formula as a covariate instead.",
            StatisticalWarning,
        )
