"""Pooling beside statsmodels, R's mice and the Python reference, and standardisation beside epitools and pandas."""

import argparse

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats
from statsmodels.imputation.mice import MICE

import epiknot as ek
from epiknot.reference import pooling as python_reference

from ..files_data import AGES, BY_AGE, deaths_by_age
from ..measure import has_r, measure_seconds, print_table, run_r

POOL = """
fits <- lapply(split(data[-1], data$set), function(one) lm(y ~ ., one))
pooled <- summary(mice::pool(fits))
took <- cpu(for (i in 1:5) summary(mice::pool(fits))) / 5
result <- list(seconds=took, se=pooled$std.error, df=pooled$df)
"""
STANDARDISE = """
one <- function(rows) epitools::ageadjust.direct(data$deaths[rows], data$pop[rows], stdpop=standard$weight)
each <- function() sapply(split(seq_len(nrow(data)), data$area * 10000 + data$year), one)
found <- 1e5 * each()
times <- ceiling(2000 / ncol(found))
took <- cpu(for (i in 1:times) each()) / times
result <- list(seconds=took, rate=found[2, ], lower=found[3, ], upper=found[4, ])
"""


def row(job, ours, peer, theirs):
    return {
        "job": job,
        "ours, ms": 1000 * ours,
        "peer": peer,
        "peer, ms": 1000 * theirs,
        "peer / ours": theirs / ours,
    }


def with_statsmodels(fits):
    pooler = MICE(None, None, None)
    pooler.results_list = fits
    pooler.endog_names, pooler.exog_names = fits[0].model.endog_names, fits[0].model.exog_names
    pooled = pooler.combine()
    return pooled.bse, pooled.conf_int(), pooled.pvalues


def pooling(m, terms):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200 * m, terms)), columns=["y", *(f"x{n}" for n in range(1, terms))])
    data.insert(0, "set", np.repeat(np.arange(m), 200))
    fits = [sm.OLS(one.y, sm.add_constant(one.iloc[:, 2:])).fit() for _, one in data.groupby("set")]
    job = f"pool {m} fits of {terms} terms"
    ours, table = measure_seconds(lambda: ek.pool(fits).tidy(), repeat=21)
    theirs, (se, *_) = measure_seconds(lambda: with_statsmodels(fits), repeat=21)
    np.testing.assert_allclose(table.se, se, rtol=1e-10)
    rows = [row(job, ours, "statsmodels", theirs)]
    estimates, errors = (
        np.transpose([getattr(fit, name) for fit in fits]).tolist() for name in ("params", "bse")
    )
    theirs, results = measure_seconds(
        lambda: [
            python_reference.rubin(*inputs, 200 - terms) for inputs in zip(estimates, errors, strict=True)
        ]
    )
    np.testing.assert_allclose(table.upper, [inputs["upper"] for inputs in results], rtol=1e-7)
    rows.append(row(job, ours, "reference", theirs))
    if has_r("mice"):
        results = run_r(POOL, data=data)
        np.testing.assert_allclose([table.se, table.df], [results["se"], results["df"]], rtol=1e-8)
        rows.append(row(job, ours, "mice::pool", results["seconds"]))
    return rows


def with_pandas(data, weights):
    step = 1e5 * data.age.map(weights / weights.sum()) / data["pop"]
    parts = data.assign(step=step, rate=step * data.deaths, variance=step**2 * data.deaths).groupby(
        BY_AGE["by"]
    )
    rate, variance, step = parts.rate.sum(), parts.variance.sum(), parts.step.max()
    lower = stats.gamma.ppf(0.025, rate**2 / variance, scale=variance / rate)
    mean, new_variance = rate + step, variance + step**2
    return {
        "rate": rate,
        "lower": lower,
        "upper": stats.gamma.ppf(0.975, mean**2 / new_variance, scale=new_variance / mean),
    }


def standardising(count):
    data, weights = deaths_by_age(count), pd.Series(np.linspace(9, 1, len(AGES)), AGES)
    ours, table = measure_seconds(lambda: ek.age_standardise(data, **BY_AGE, standard=weights))
    peers = {"pandas and SciPy, by hand": measure_seconds(lambda: with_pandas(data, weights))}
    if has_r("epitools"):
        results = run_r(STANDARDISE, data=data, standard=weights.to_frame("weight"))
        peers["epitools::ageadjust.direct"] = results["seconds"], results
    for _, results in peers.values():
        for name in ("rate", "lower", "upper"):
            np.testing.assert_allclose(table[name], results[name], rtol=1e-9)
    return [row(f"standardise {count:,} rates", ours, peer, theirs) for peer, (theirs, _) in peers.items()]


def main():
    argparse.ArgumentParser(description=__doc__).parse_known_args()
    print_table([*pooling(20, 10), *pooling(100, 50), *standardising(50), *standardising(75_000)])


if __name__ == "__main__":
    main()
