"""Joinpoint regression, with the conventions and defaults of NCI's program."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, overload

from epiknot import formulas, seeds, validation
from epiknot.api.trend_batch import TrendBatch, build_result
from epiknot.api.trend_fit import TrendFit
from epiknot.errors import FormulaError, OptionError
from epiknot.schema import Schema
from epiknot.trend.censored_counts import list_censoring_columns
from epiknot.trend.fitting import fit_state
from epiknot.trend.fixed_knots import read_knots
from epiknot.trend.joinpoint_rows import MAX_GRID_SIZE, read_joinpoint_rows
from epiknot.trend.series import Names, SeriesValidator, TrendResponse, read_frame
from epiknot.trend.settings import JOINPOINT_SELECTIONS, POISSON_VARIANCES, JoinpointSettings


@overload
def joinpoint(formula: str, data: Any, *, by: None = None, **options: Any) -> TrendFit: ...
@overload
def joinpoint(formula: str, data: Any, *, by: Names, **options: Any) -> TrendBatch: ...
def joinpoint(  # type: ignore[misc]
    formula: str,
    data: Any,
    *,
    se: Any = None,
    variance: str | None = None,
    exposure: Any = None,
    per: float = 100_000,
    upper: int | str | None = None,
    log: bool = True,
    by: Names | None = None,
    preset: str | None = None,
    knots: Sequence[Any] | None = None,
    n_knots: int | None = None,
    min_knots: int = 0,
    max_knots: int | None = None,
    selection: str = "wbic",
    permutations: int = 4499,
    alpha: float = 0.05,
    rho: float | str | None = None,
    jump: Any = None,
    min_from_end: int = 2,
    min_between: int = 2,
    grid_points: int = 0,
    resamples: int = 5001,
    rng: seeds.Rng = None,
    executor: Executor | None = None,
) -> TrendFit | TrendBatch:
    """Fit a broken line to a series by exact search, and choose its number of joinpoints.

    Parameters
    ----------
    formula
        ``"rate ~ year"``. x may be uneven, unsorted or dates, but no value may repeat in a series.
    data
        A pandas or polars frame. Rows with a missing value are left out, and counted in ``omitted``.
    se
        The column of the response's standard errors. Without it the variance is constant.
    variance
        ``"poisson"`` if the response is a count. ``exposure`` implies it. ``"nci_poisson"`` does not correct
        the bias in a series with counts under 100, and takes a zero as 0.5, as NCI's program does.
    exposure, per
        The column of populations; the counts are then modelled as rates per ``per``.
    upper
        The largest value that a missing count can have, or the column that holds it. Such counts are censored, as
        are those that a reader marked as suppressed, and their series is fitted by maximum Poisson likelihood.
    log
        Model the log of the response, which gives annual percent changes.
    by
        One column or a list of them that split the data into series.
    preset
        ``"nci"`` takes NCI's default wherever this library's differs: Poisson weights, the covariance for a
        given ``rho``, slope errors under a ``jump`` and ``ci="empirical"``. Explicit arguments take precedence.
    knots
        The joinpoints, if they are known, as in ``[2010]``. Nothing is then searched for.
    n_knots, min_knots, max_knots
        A fixed number of joinpoints, or the range to choose from. The maximum defaults to
        ``min(7, (n - 2) // 5)``, and is lowered to what a series has room for.
    selection
        ``"wbic"`` (weighted BIC), ``"bic"``, ``"bic3"`` or ``"permutation"``.
    permutations, alpha
        The size of each permutation test, and their overall level.
    rho
        The correlation of neighbouring observations' errors, or ``"estimate"``. Unless it is a number, averaged
        intervals average over it.
    jump
        A value of x between two observations where the level shifts, as at a change of coding.
    min_from_end, min_between
        The minimum number of observations between a joinpoint and an end, and between two joinpoints.
    grid_points
        Additional candidate locations for a joinpoint between each pair of observations.
    resamples
        The number of posterior draws behind averaged intervals, and of resamples behind empirical ones.
    rng
        The seed of the permutations, draws and resamples; fixed by default.
    executor
        Spreads the series of ``by`` over other processes or machines.

    Returns
    -------
    TrendFit, or with ``by`` a TrendBatch.
    """
    parsed = formulas.parse_formula(formula, response=True)
    if len(parsed.terms) != 2 or parsed.terms[0] or len(parsed.terms[1]) != 1 or parsed.offsets:
        raise FormulaError(
            f"joinpoint takes a response and one x, as in 'rate ~ year', but got {formula!r}. "
            "Use by= for groups, exposure= for populations, or segmented for covariates."
        )
    response = TrendResponse.from_formula(parsed)
    log = validation.validate_bool("log", log) or response.is_logged
    preset = None if preset is None else validation.validate_choice("preset", preset, ("nci",))
    variance = _resolve_variance(variance, se, exposure, preset)
    per = 1.0 if exposure is None else validation.validate_float("per", per, above=0)
    frame = read_frame(data, formula, by, se, exposure, *list_censoring_columns(data, upper))
    validator = SeriesValidator(frame, by, parsed.terms[1][0])
    settings = JoinpointSettings(
        name="Joinpoint regression",
        knot_name="joinpoint",
        formula=formula,
        axis=validator.axis,
        response=response.name if exposure is None else f"{response.name} per {per:,.10g}",
        link="log" if log else "identity",
        per=per,
        exposure=exposure,
        covariate_names=() if jump is None else ("jump",),
        nuisance_name=None if rho is None else "rho",
        variance=variance,
        min_from_end=validation.validate_int("min_from_end", min_from_end, 1, MAX_GRID_SIZE),
        min_between=validation.validate_int("min_between", min_between, 0, MAX_GRID_SIZE),
        grid_points=validation.validate_int("grid_points", grid_points, 0, 99),
        jump=None if jump is None else validator.axis.parse_value("jump", jump),
        preset=preset,
        schema=Schema(()),
        **read_knots(knots, validator.axis, n_knots, min_knots, max_knots),
        selection=validation.validate_choice("selection", selection, JOINPOINT_SELECTIONS),
        permutations=validation.validate_int("permutations", permutations, 19, 10**7),
        alpha=validation.validate_probability("alpha", alpha),
        rho=_resolve_rho(rho),
        resamples=validation.validate_int("resamples", resamples, 39, 10**6),
        seed=seeds.resolve_fit_seed(rng),
    )
    _validate_settings(settings)
    rows = read_joinpoint_rows(validator, settings, response.expression, se, upper)
    return build_result(fit_state(settings, validator, rows, executor), validator)


def _validate_settings(settings: JoinpointSettings) -> None:
    if (settings.grid_points or settings.jump is not None) and min(
        settings.min_from_end, settings.min_between
    ) < 2:
        raise OptionError("With grid_points= or jump=, min_from_end and min_between must be at least 2.")
    if settings.grid_points and settings.rho != 0:
        raise OptionError("The exact search cannot combine grid_points= with rho=. Leave out one of them.")
    tests = (7 if settings.max_knots is None else settings.max_knots) - settings.min_knots
    if settings.selection == "permutation" and (settings.permutations + 1) * settings.alpha <= tests:
        raise OptionError(
            f"permutations={settings.permutations} is too few to reach the first test's level of "
            f"{settings.alpha / tests:.3g}. Use at least {int(tests / settings.alpha) + 1}, or lower max_knots."
        )


def _resolve_variance(variance: str | None, se: Any, exposure: Any, preset: str | None) -> str:
    poisson = "nci_poisson" if preset == "nci" else "poisson"
    implied = "se" if se is not None else "constant" if exposure is None else poisson
    resolved = (
        implied
        if variance is None
        else validation.validate_choice("variance", variance, ("constant", "se", *POISSON_VARIANCES))
    )
    if (resolved == "se") != (se is not None) or (exposure is not None and resolved not in POISSON_VARIANCES):
        raise OptionError(
            "Give se= for a rate with standard errors, or variance='poisson' (with any exposure=) for a count, "
            "or neither for constant variance."
        )
    return resolved


def _resolve_rho(rho: float | str | None) -> float | None:
    if isinstance(rho, str):
        validation.validate_choice("rho", rho, ("estimate",))
        return None
    return 0.0 if rho is None else validation.validate_float("rho", rho, above=-1, below=1)
