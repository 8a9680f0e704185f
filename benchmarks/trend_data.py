"""Synthetic series for the trend benchmarks and simulations."""

import numpy as np
import pandas as pd

import epiknot as ek


def broken_line(x, knots, slopes):
    """A continuous line through the origin with these slopes."""
    return slopes[0] * x + np.maximum(np.subtract.outer(x, np.asarray(knots, dtype=float)), 0) @ np.diff(
        slopes
    )


def rates(series, n, knots=(), slopes=(-0.01,), *, noise=0.03, rho=0.0, weighted=False, tails=None, seed=0):
    """Rates by series and year, with AR(1) errors on the log scale; knots count from the first year."""
    rng = np.random.default_rng(seed)
    x = np.arange(n, dtype=float)
    errors = rng.normal(size=(series, n)) if tails is None else rng.standard_t(tails, size=(series, n))
    for year in range(1, n):
        errors[:, year] = rho * errors[:, year - 1] + np.sqrt(1 - rho**2) * errors[:, year]
    sd = noise * (rng.uniform(0.5, 1.5, (series, n)) if weighted else np.ones((series, n)))
    rate = 50 * np.exp(broken_line(x, knots, slopes) + sd * errors)
    columns = {"series": np.repeat(np.arange(series), n), "year": np.tile(1970 + x, series)}
    return pd.DataFrame(columns | {"rate": rate.ravel(), "se": (rate * sd).ravel()})


def study_series(n, knots):
    """Ten series of the study at each of its two strengths of signal."""
    parts = [ek.TrendScenario(n, knots, r2).simulate(10, seed) for seed, r2 in enumerate((0.3, 0.7))]
    return pd.concat([parts[0], parts[1].assign(replicate=parts[1].replicate + 10)], ignore_index=True)


def long_series(n, seed=0):
    """Unsorted rows with three knots: a normal `y`, and a `count` that also depends on covariates."""
    rng = np.random.default_rng(seed)
    x, z, sex = rng.uniform(0, 40, n), rng.normal(size=n), rng.choice(["female", "male"], n)
    line, pop = broken_line(x, [9, 21, 31], [0.05, -0.04, 0.03, -0.05]), rng.uniform(5, 40, n)
    site = rng.integers(0, max(2, n // 10), n)
    columns = {"x": x, "z": z, "sex": sex, "pop": pop, "site": site, "y": line + rng.normal(0, 0.2, n)}
    columns["count"] = rng.poisson(pop * np.exp(line + 0.1 * z + 0.3 * (sex == "male")))
    columns["repeated"] = columns["y"] + rng.normal(0, 0.3, site.max() + 1)[site]
    return pd.DataFrame(columns | {"event": rng.binomial(1, 1 / (1 + np.exp(1 - 4 * line)))})
