"""The level of the pooled joint tests.

A normal outcome depends on a covariate and not on a factor with four levels, which is tested. It is missing at random
given the covariate, and is imputed from its exact posterior.
"""

import argparse

import numpy as np

import epiknot as ek

from ..measure import format_proportion, print_table
from ..verdicts import format_level


def simulate_p_values(row_count, missing_fraction, m, replicate_count, rng):
    """Return the p-values of D1 and of D2 under the null hypothesis."""
    indicators = np.eye(4)[np.arange(row_count) % 4, 1:]
    missing_count, df_complete = round(missing_fraction * row_count), row_count - 5
    p_values = {"D1": [], "D2": []}
    for _ in range(replicate_count):
        x = rng.normal(size=row_count)
        design = np.column_stack([np.ones(row_count), x, indicators])
        is_missing = np.isin(
            np.arange(row_count), np.argsort(x + 2 * rng.normal(size=row_count))[:missing_count]
        )
        observed_design, outcomes = design[~is_missing], np.tile(x + rng.normal(size=row_count), (m, 1))
        centre, residual_sum = np.linalg.lstsq(observed_design, outcomes[0, ~is_missing])[:2]
        sd = np.sqrt(residual_sum / rng.chisquare(df_complete - missing_count, (m, 1)))
        root = np.linalg.cholesky(np.linalg.inv(observed_design.T @ observed_design))
        coefficients = centre + sd * (rng.normal(size=(m, 5)) @ root.T)
        outcomes[:, is_missing] = rng.normal(coefficients @ design[is_missing].T, sd)
        estimates, residual_sums = np.linalg.lstsq(design, outcomes.T)[:2]
        covariances = residual_sums[:, None, None] / df_complete * np.linalg.inv(design.T @ design)
        pooled = ek.pool(zip(estimates.T, covariances, strict=True), df_complete=df_complete)
        for method, values in p_values.items():
            values.append(pooled.test(np.eye(5)[2:], method=method)["p_value"].item())
    return {method: np.array(values) for method, values in p_values.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test-replicates", type=int, default=2000)
    replicate_count, rng = parser.parse_known_args()[0].test_replicates, np.random.default_rng(1)
    rows = []
    for row_count, missing_fraction, m in [(40, 0.3, 5), (40, 0.3, 20), (300, 0.2, 5), (300, 0.5, 20)]:
        p_values = simulate_p_values(row_count, missing_fraction, m, replicate_count, rng)
        row = {"rows": row_count, "missing": f"{missing_fraction:.0%}", "m": m}
        row["D1"] = format_level(p_values["D1"] < 0.05)
        row["D2 (not a default)"] = format_proportion(p_values["D2"] < 0.05)
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
