"""The arithmetic of pooling. Arrays have a row for each data set and a column for each quantity."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from epiknot.errors import DataError
from epiknot.frames import FloatArray
from epiknot.validation import validate_choice, validate_float

METHODS = {
    "rubin": "Rubin's rules",
    "mix": "mixing draws",
    "adjusted_mix": "mixing draws, adjusted for the number of data sets",
}
_MAX_ITERATION_COUNT = 60


def check_pooling(m: int, method: str | None, df_complete: float | None) -> None:
    """Validate ``m``, ``method`` and ``df_complete``, before any analysis is run."""
    if m < 2:
        raise DataError(f"Pooling needs at least 2 data sets, but got {m}. Impute with m=20 or more.")
    if method is not None:
        validate_choice("method", method, METHODS)
    if df_complete is not None and not (isinstance(df_complete, float) and df_complete == math.inf):
        validate_float("df_complete", df_complete, above=0)


def apply_rubin_rules(
    estimates: FloatArray, errors: FloatArray, df_complete: FloatArray | float
) -> dict[str, FloatArray]:
    """Apply Rubin's (1987) rules, with the degrees of freedom of Barnard and Rubin (1999)."""
    m = len(estimates)
    # About the first estimate, so that equal estimates have a variance of exactly 0.
    within = np.mean(errors**2, axis=0)
    between = np.var(estimates - estimates[0], axis=0, ddof=1)
    added = (1 + 1 / m) * between
    total = within + added
    with np.errstate(divide="ignore", invalid="ignore"):
        missing_fraction = np.where(total == 0, 0.0, added / total)
        df_observed = np.where(
            np.isinf(df_complete), np.inf, get_maximum_df(df_complete) * (1 - missing_fraction)
        )
        df = 1 / (missing_fraction**2 / (m - 1) + 1 / df_observed)
        riv = missing_fraction / (1 - missing_fraction)
    return {
        "estimate": estimates.mean(axis=0),
        "se": np.sqrt(total),
        # With no variance within data sets the Barnard-Rubin value is 0, which is not usable.
        "df": np.where(df == 0, m - 1, df),
        "fmi": missing_fraction + (1 - missing_fraction) * 2 / (df + 3),
        "mc_error": np.sqrt(between / m),
        "within": within,
        "between": between,
        "total": total,
        "riv": riv,
        "lambda": missing_fraction,
    }


def get_maximum_df(df_complete: FloatArray | float) -> FloatArray:
    """Return the Barnard-Rubin degrees of freedom when no information is missing."""
    return np.asarray(df_complete * (1 - 2 / (df_complete + 3)))


def get_critical_value(level: float, df: FloatArray | float = math.inf) -> FloatArray:
    """Return the two-sided critical value of Student's t."""
    return -special.stdtrit(df, (1 - level) / 2)


def compute_t_limits(pooled: Mapping[str, FloatArray], level: float) -> dict[str, FloatArray]:
    """Return the limits and p-value for a result of :func:`apply_rubin_rules`."""
    estimate = pooled["estimate"]
    se = pooled["se"]
    df = pooled["df"]
    margin = get_critical_value(level, df) * se
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = 2 * special.stdtr(df, -np.abs(estimate / se))
    return {"lower": estimate - margin, "upper": estimate + margin, "p_value": p_value}


def pool_limits(
    estimates: FloatArray, limits: FloatArray, level: float, df_complete: FloatArray | float
) -> dict[str, FloatArray]:
    """Apply Rubin's rules to each side of the fits' own intervals, with the variance that the side implies.

    ``limits`` is indexed by data set, side (lower, upper) and quantity. Identical fits return their own limits. The
    p-value is under ``1 - level`` exactly when the interval excludes 0.
    """
    critical_value = get_critical_value(level, get_maximum_df(df_complete))
    mean = estimates.mean(axis=0)
    columns = {}
    tails = []
    for index, (name, sign) in enumerate([("lower", -1), ("upper", 1)]):
        distances = sign * (limits[:, index] - estimates)
        with np.errstate(divide="ignore", invalid="ignore"):
            side = apply_rubin_rules(estimates, np.abs(distances) / critical_value, df_complete)
            margin = get_critical_value(level, side["df"]) * side["se"]
            # A resampled interval can exclude its estimate. That limit is widened from where it lies.
            offset = np.where(distances.mean(axis=0) < 0, 2 * critical_value * np.sqrt(side["within"]), 0)
            columns[name] = mean + sign * np.where(np.isinf(side["within"]), np.inf, margin - offset)
            statistic = (sign * mean - offset) / side["se"]
            tails.append(np.where(np.isinf(side["within"]), 0.5, special.stdtr(side["df"], statistic)))
    return columns | {"p_value": np.minimum(2 * np.minimum(*tails), 1)}


def mix_limits(estimates: FloatArray, limits: FloatArray, level: float) -> dict[str, FloatArray]:
    """Return the limits of :func:`mix_normals`, with the variance that each side of the fits' intervals implies."""
    errors = np.abs(limits - estimates[:, None]) / get_critical_value(level)
    below, above = (mix_normals(estimates, errors[:, side], level) for side in (0, 1))
    p_value = np.where(below["estimate"] > 0, below["p_value"], above["p_value"])
    return {"lower": below["lower"], "upper": above["upper"], "p_value": p_value}


def adjust_mixture(
    draws: Sequence[FloatArray],
    estimates: FloatArray,
    errors: FloatArray,
    level: float,
    df_complete: FloatArray | float,
) -> dict[str, FloatArray]:
    """Return Rubin's limits, shifted by the draws' quantiles minus those of their normal approximations."""
    pooled = apply_rubin_rules(estimates, errors, df_complete)
    mixed = mix_draws(draws, level)
    normal = mix_normals(estimates, errors, level)
    # The draws already have the heavier tails of a small sample, so Student's t must not add them again.
    excess = get_critical_value(level, get_maximum_df(df_complete)) - get_critical_value(level)
    margin = get_critical_value(level, pooled["df"]) * pooled["se"] - excess * np.sqrt(pooled["within"])
    return {
        side: pooled["estimate"] + sign * margin + mixed[side] - normal[side]
        for side, sign in (("lower", -1), ("upper", 1))
    }


def mix_draws(draws: Sequence[FloatArray], level: float) -> dict[str, FloatArray]:
    """Summarise the stacked posterior draws, with equal weight for each data set."""
    stacked = np.concatenate([sample.T for sample in draws], axis=1)
    weights = np.concatenate([np.full(len(sample), 1 / (len(sample) * len(draws))) for sample in draws])
    mean = np.mean([sample.mean(axis=0) for sample in draws], axis=0)
    variance = np.mean([np.mean((sample - mean) ** 2, axis=0) for sample in draws], axis=0)
    tails = [(1 - level) / 2, (1 + level) / 2]
    limits = []
    for values in map(np.ascontiguousarray, stacked):
        rank = np.argsort(values)
        limits.append(np.interp(tails, np.cumsum(weights[rank]) - weights[rank] / 2, values[rank]))
    lower, upper = np.reshape(limits, (-1, 2)).T
    return {"estimate": mean, "se": np.sqrt(variance), "lower": lower, "upper": upper}


def mix_normals(estimates: FloatArray, errors: FloatArray, level: float) -> dict[str, FloatArray]:
    """Summarise the mixture of the fits' normal approximations: the limit of :func:`mix_draws` in the draw count."""
    mean = estimates.mean(axis=0)
    se = np.sqrt(np.mean(errors**2, axis=0) + estimates.var(axis=0))

    def standardise(point: FloatArray | float) -> FloatArray:
        difference = point - estimates
        return np.where(difference == 0, 0 * errors, difference / errors)

    def solve_quantile(p: float) -> FloatArray:
        """Return the ``p`` quantile by Newton's method, with bisection where a step leaves the bracket."""
        component_quantiles = estimates + special.ndtri(p) * errors
        low, high = component_quantiles.min(axis=0), component_quantiles.max(axis=0)
        point = np.clip(mean + special.ndtri(p) * se, low, high)
        for _ in range(_MAX_ITERATION_COUNT):
            z = standardise(point)
            residual = special.ndtr(z).mean(axis=0) - p
            low, high = np.where(residual < 0, point, low), np.where(residual < 0, high, point)
            trial = point - residual * math.sqrt(2 * math.pi) / np.mean(np.exp(-z * z / 2) / errors, axis=0)
            previous = point
            point = np.where((low <= trial) & (trial <= high), trial, (low + high) / 2)
            if not (np.abs(point - previous) > 1e-10 * se).any():
                break
        return point

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        null = standardise(0.0)
        limits = {"lower": solve_quantile((1 - level) / 2), "upper": solve_quantile((1 + level) / 2)}
    p_value = 2 * np.minimum(special.ndtr(null).mean(axis=0), special.ndtr(-null).mean(axis=0))
    return {"estimate": mean, "se": se, **limits, "p_value": p_value}
