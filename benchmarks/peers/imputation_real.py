"""The default ek.impute beside mice's predictive mean matching, on real columns masked at random given a covariate.

EPIKNOT_REFERENCE_DATA=DIRECTORY python -m benchmarks.peers.imputation_real [--replicates 60]

Each data set is the population. A replicate draws 300 rows from it with replacement, and masks about 30% of one column.
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import epiknot as ek
from benchmarks.measure import has_r, run_r

ROW_COUNT = 300
IMPUTATION_COUNT = 5
# For each file and covariate, the columns to mask.
COLUMNS = {
    ("pbc", "age"): ["bili", "chol", "albumin", "alk.phos", "platelet"],
    ("pbc", "albumin"): ["copper", "ast", "trig", "protime"],
    ("mgus2", "age"): ["hgb", "creat", "mspike"],
    ("gbsg", "age"): ["pgr", "er"],
    ("rotterdam", "age"): ["nodes"],
    ("gbsg", "nodes"): ["size"],
    ("lung", "age"): ["meal.cal", "wt.loss", "pat.karno"],
    ("boys", "age"): ["hgt", "wgt", "hc", "tv"],
    ("dbbmi", "age"): ["bmi"],
    ("paquid", "age"): ["MMSE", "CESD"],
}
# With one incomplete column, mice() makes this call once for each data set.
R_CODE = f"""
set.seed(1)
x <- matrix(samples$x, {ROW_COUNT}); y <- matrix(samples$y, {ROW_COUNT})
result <- unlist(lapply(seq_len(ncol(y)), function(i) replicate({IMPUTATION_COUNT},
  replace(y[, i], is.na(y[, i]), mice::mice.impute.pmm(y[, i], !is.na(y[, i]), matrix(x[, i]))))))
"""


def draw_samples(population, replicate_count, rng):
    """Return an array of (replicates, covariate and masked column, rows)."""
    samples = (
        population[rng.integers(len(population), size=(replicate_count, ROW_COUNT))].transpose(0, 2, 1).copy()
    )
    scores = stats.norm.ppf(stats.rankdata(samples[:, 0], axis=1) / (ROW_COUNT + 1))
    samples[:, 1][rng.logistic(size=scores.shape) < scores - 1] = np.nan
    return samples


def complete_with_epiknot(samples):
    completed = np.repeat(samples[:, None, 1], IMPUTATION_COUNT, axis=1)
    for seed, (x, y) in enumerate(samples):
        imputed = ek.impute("y ~ x", {"x": x, "y": y}, m=IMPUTATION_COUNT, rng=seed)
        completed[seed][:, imputed.rows] = imputed.values
    return completed


def complete_with_mice(samples):
    values = run_r(R_CODE, samples=pd.DataFrame({"x": samples[:, 0].ravel(), "y": samples[:, 1].ravel()}))
    return np.reshape(values, (len(samples), IMPUTATION_COUNT, ROW_COUNT))


def evaluate_estimates(population, x, completed):
    """Return the bias, in complete-data standard errors, and the coverage of the pooled mean and slope."""
    results = {}
    for name, (estimates, variances), (truth, population_variance) in zip(
        ("mean", "slope"),
        compute_estimates(x[:, None], completed),
        compute_estimates(*population.T),
        strict=True,
    ):
        between = (1 + 1 / IMPUTATION_COUNT) * estimates.var(axis=1, ddof=1)
        total = variances.mean(axis=1) + between
        df = 1 / ((between / total) ** 2 / (IMPUTATION_COUNT - 1) + 1 / ROW_COUNT)
        errors = estimates.mean(axis=1) - truth
        results[f"{name} bias"] = errors.mean() / np.sqrt(population_variance * len(population) / ROW_COUNT)
        results[f"{name} cover"] = 100 * np.mean(np.abs(errors) < stats.t.ppf(0.975, df) * np.sqrt(total))
    return results


def compute_estimates(x, y):
    """Return the mean and the slope along the last axis, each with its sandwich variance."""
    mean = y.mean(axis=-1)
    x, y = x - x.mean(axis=-1, keepdims=True), y - mean[..., None]
    x_squares = (x**2).sum(axis=-1)
    slope = (x * y).sum(axis=-1) / x_squares
    slope_variance = ((x * (y - slope[..., None] * x)) ** 2).sum(axis=-1) / x_squares**2
    return (mean, y.var(axis=-1) / y.shape[-1]), (slope, slope_variance)


def load_populations(directory):
    return {
        f"{file} {column}": pd.read_csv(Path(directory, f"{file}.csv"))[[covariate, column]]
        .dropna()
        .to_numpy(float)
        for (file, covariate), columns in COLUMNS.items()
        for column in columns
    }


def tabulate_results(populations, samples, completed):
    parts = zip(
        populations.items(),
        *(np.split(array, len(populations)) for array in (samples, completed)),
        strict=True,
    )
    table = pd.DataFrame(
        {
            name: evaluate_estimates(population, sample[:, 0], values)
            for (name, population), sample, values in parts
        }
    ).T
    table.loc["mean absolute value"] = table.abs().mean()
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=60)
    arguments, _ = parser.parse_known_args()
    if not (directory := os.environ.get("EPIKNOT_REFERENCE_DATA")):
        print("Skipped: EPIKNOT_REFERENCE_DATA is not set.")
        return
    if not has_r("mice"):
        return
    warnings.simplefilter("ignore", ek.StatisticalWarning)
    populations, rng = load_populations(Path(directory, "real")), np.random.default_rng(1)
    samples = np.concatenate(
        [draw_samples(values, arguments.replicates, rng) for values in populations.values()]
    )
    completed = {"epiknot": complete_with_epiknot(samples), "mice": complete_with_mice(samples)}
    tables = {name: tabulate_results(populations, samples, values) for name, values in completed.items()}
    print(pd.concat(tables, axis=1).round(2).to_string())


if __name__ == "__main__":
    main()
