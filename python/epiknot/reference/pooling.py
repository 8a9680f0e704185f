"""Pooling of one quantity, as the textbooks state it."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats


def rubin(estimates: Sequence[float], errors: Sequence[float], df_complete: float) -> dict[str, float]:
    """Rubin's rules with Barnard and Rubin's degrees of freedom; the estimates must differ."""
    m = len(estimates)
    within, between = statistics.fmean(se**2 for se in errors), statistics.variance(estimates)
    total = within + (1 + 1 / m) * between
    riv, missing_fraction = (1 + 1 / m) * between / within, (1 + 1 / m) * between / total
    df = (m - 1) / missing_fraction**2
    if math.isfinite(df_complete):
        observed = (df_complete + 1) / (df_complete + 3) * df_complete * (1 - missing_fraction)
        df = df * observed / (df + observed)
    mean, half = statistics.fmean(estimates), stats.t.ppf(0.975, df) * math.sqrt(total)
    fmi = (riv + 2 / (df + 3)) / (1 + riv)
    return {
        "estimate": mean,
        "se": math.sqrt(total),
        "lower": mean - half,
        "upper": mean + half,
        "df": df,
        "fmi": fmi,
    }


def mixture_quantile(estimates: Sequence[float], errors: Sequence[float], p: float) -> float:
    """A quantile of the equal mixture of normal distributions."""
    search_radius = 10 * max(errors)
    return optimize.brentq(
        lambda x: np.mean(stats.norm.cdf(x, estimates, errors)) - p,
        min(estimates) - search_radius,
        max(estimates) + search_radius,
    )
