"""A small synthetic trial with a linear marker, for the joint model's tests, benchmarks and simulations."""

import numpy as np
import pandas as pd

import epiknot as ek

MARKER = "y ~ t + x"
EVENT = "Surv(entry, exit, event) ~ x + value()"
NAMES = {"id": "id", "time": "t"}
TRUTH = {
    ("marker", "Intercept"): 10.0,
    ("marker", "t"): -0.5,
    ("marker", "x"): 1.0,
    ("hazard", "x"): 0.4,
    ("association", "value"): -0.35,
    ("variance", "sigma"): 1.0,
    ("variance", "sd(Intercept)"): 2.0,
    ("variance", "sd(t)"): 0.3,
    ("variance", "corr(Intercept, t)"): 0.2,
}
BASELINE = 0.3  # the log hazard
# For those who would leave after 3 or 4 of the 6 visits, or stay: the share, and the shift in level and slope.
PATTERNS = {3: (0.25, -1.5, -0.2), 4: (0.25, -0.7, -0.1), 6: (0.5, 0.0, 0.0)}


def fit_ageing(cohort, **options):
    return ek.joint_model(visits=cohort.visits, subjects=cohort.subjects, **(cohort.model | options))


def hazard_of(x, level, slope):
    """The hazard is `rate * exp(growth * max(t - lag, 0))`, so the time of the event has a closed form."""
    association = TRUTH["association", "value"]
    return np.exp(BASELINE + TRUTH["hazard", "x"] * x + association * level), association * slope


def true_risk(subjects, start, stop, lag):
    """Each person's chance of the event between two times after the lag."""
    rate, growth = hazard_of(subjects.x, subjects.true_level, subjects.true_slope)
    return -np.expm1(-rate * (np.exp(growth * (stop - lag)) - np.exp(growth * (start - lag))) / growth)


def trial(n, seed, *, late=0.0, lag=0.0, dropout=False, delta=0.0, competing=False):
    """Visits and subjects. Entry is uniform up to `late`, among those still event-free; visits are yearly.

    With `dropout`, a pattern-mixture model blanks the later visits, whose values gain `delta` a year.
    """
    random, size = np.random.default_rng(seed), 4 * n + 50
    probabilities, levels, slopes = np.array(list(PATTERNS.values())).T
    pattern = random.choice(3, size, p=probabilities) if dropout else np.full(size, 2)
    x, (first, second) = random.integers(2, size=size), random.normal(size=(2, size))
    level = 10 + x + 2 * first + levels[pattern]
    slope = -0.5 + 0.3 * (0.2 * first + np.sqrt(0.96) * second) + slopes[pattern]
    rate, growth = hazard_of(x, level, slope)
    budget = random.exponential(size=size) / rate
    reach = growth * (budget - lag)
    onset = np.where(reach > -1, np.log1p(np.maximum(reach, -1 + 1e-12)) / growth, np.inf)
    onset = np.where(budget < lag, budget, lag + onset)
    entry = random.uniform(0, late, size)
    other = entry + random.exponential(20, size) if competing else np.full(size, np.inf)
    exit = np.minimum.reduce([onset, other, entry + random.uniform(4, 8, size)])
    columns = {
        "x": x,
        "entry": entry,
        "exit": exit,
        "event": 1 * (exit == onset),
        "other": 1 * (exit == other),
    }
    columns |= {"z": random.normal(size=size), "stays": np.array(list(PATTERNS))[pattern]}
    columns |= {"true_level": level, "true_slope": slope}
    retained = np.flatnonzero(onset > entry)[:n]
    subjects = pd.DataFrame(
        {"id": np.arange(n)} | {name: values[retained] for name, values in columns.items()}
    )
    person, turn = np.nonzero(entry[retained, None] + np.arange(6) < exit[retained, None])
    t, since = entry[retained][person] + turn, np.maximum(turn + 1 - subjects["stays"].to_numpy()[person], 0)
    y = level[retained][person] + slope[retained][person] * t + random.normal(size=len(t)) + delta * since
    return pd.DataFrame({"id": person, "t": t, "y": np.where(since > 0, np.nan, y), "true_y": y}), subjects
