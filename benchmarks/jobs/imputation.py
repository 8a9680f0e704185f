"""Truncated draws, completed data sets and pooling."""

from functools import partial

import numpy as np
import pandas as pd

import epiknot as ek

from ..pooling_data import Sampled
from ..truncated_data import DRAWS, PARAMETERS, cohort
from . import drawn, job

frames = partial(job, 1000, 100_000)


def draws(family, rows, **changes):
    arguments = cohort(family, rows, shape_varies=family != "inverse_gaussian", seed=31) | changes
    return partial(ek.sample_truncated, family, **arguments, size=(DRAWS, rows), rng=1)


for _family in PARAMETERS:
    globals()[f"draws_{_family}"] = job(100, 20_000)(partial(draws, _family))
for _family in ("normal", "weibull", "gamma"):
    globals()[f"far_tail_{_family}"] = job(100, 5000)(partial(draws, _family, lower=400.0))


@job(100, 100_000)
def truncated_quantile(rows):
    return partial(
        ek.truncated_quantile, "student_t", 0.5, **cohort("student_t", rows, shape_varies=True, seed=32)
    )


def wrapper(rows):
    data = ek.datasets.screening_cohort(rows).data
    missing = np.flatnonzero(data.menopause.isna())
    return partial(
        ek.Imputed, data, "menopause", missing, np.random.default_rng(33).normal(55, 3, (20, len(missing)))
    )


imputed = frames()(wrapper)


@frames()
def analyse_a_mean(rows):
    return partial(wrapper(rows)().analyse, lambda frame: (frame.menopause.mean(), 1.0))


@job(1000, 20_000)
def to_long(rows):
    return wrapper(rows)().to_long


@frames()
def imputed_summary(rows):
    return wrapper(rows)().summary


@frames()
def imputed_plot(rows):
    return drawn(wrapper(rows)().plot)


@frames()
def imputed_plot_against(rows):
    return drawn(partial(wrapper(rows)().plot, against="birth"))


@job(1000, 20_000)
def impute_chained(rows):
    rng = np.random.default_rng(36)
    values = pd.DataFrame(rng.normal(size=(rows, 1)) + rng.normal(size=(rows, 8))).add_prefix("x")
    data = values.assign(x6=values.x6 > 0, x7=pd.cut(values.x7, 4)).mask(rng.random(values.shape) < 0.2)
    return partial(ek.impute_chained, data, m=5, iterations=5, rng=1)


def tables(quantities):
    rng, grid = np.random.default_rng(34), np.linspace(0, 1, quantities)
    return [pd.DataFrame({"x": grid, "estimate": rng.normal(size=quantities), "se": 1.0}) for _ in range(20)]


def pooling(fits, method=None):
    return lambda: ek.pool(fits, method=method).tidy()


@job(10, 2000, "quantities")
def pool_rubin(quantities):
    return pooling(tables(quantities))


@job(10, 2000, "quantities")
def pool_mix(quantities):
    return pooling(tables(quantities), "mix")


@job(2, 20, "quantities")
def pool_draws(quantities):
    rng = np.random.default_rng(35)
    return pooling([Sampled(rng.normal(size=(2000, quantities))) for _ in range(20)])


@job(5, 100, "data sets")
def pool_pairs(m):
    return pooling([(np.sin(number), 1.0) for number in range(m)])


@job(5, 100, "data sets")
def pool_chi2(m):
    return partial(ek.pool_chi2, 3 + np.sin(np.arange(m)), 3)


@job(3, 200, "quantities")
def pooled_test(quantities):
    rng = np.random.default_rng(36)
    pooled = ek.pool([(rng.normal(size=quantities), np.eye(quantities)) for _ in range(20)])
    return partial(pooled.test, np.eye(quantities))


@job(10, 200, "quantities")
def pooled_plot(quantities):
    return drawn(ek.pool(tables(quantities)).plot)
