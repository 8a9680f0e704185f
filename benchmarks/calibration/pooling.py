"""Bias and coverage of pooled estimates, with few data sets and much missing information.

Normal values go missing at random, and are imputed from their exact posterior. The mean has a symmetric posterior, and
the standard deviation a skewed one.
"""

import argparse

import numpy as np
from scipy import stats

import epiknot as ek

from ..measure import format_proportion, print_table
from ..pooling_data import Sampled
from ..verdicts import format_bias, format_coverage

DRAWS = 400
TRUTH = {"mean": 0.0, "SD": 1.0}


def simulate_completed_data(rows, missing, m, replicates, rng):
    """The mean and the variance of each completed data set, as m by replicates."""
    observed = rng.normal(size=(replicates, rows - round(missing * rows)))
    count = observed.shape[1]
    sd = np.sqrt(observed.var(axis=1) * count / rng.chisquare(count - 1, (m, replicates)))
    centre = rng.normal(observed.mean(axis=1), sd / np.sqrt(count))
    drawn = rng.normal(centre[..., None], sd[..., None], (m, replicates, rows - count))
    values = np.concatenate([np.broadcast_to(observed, (m, *observed.shape)), drawn], axis=2)
    return values.mean(axis=2), values.var(axis=2, ddof=1)


def design(rows, missing, m, replicates, rng):
    """Each replicate is one quantity of one pooled table."""
    means, variances = simulate_completed_data(rows, missing, m, replicates, rng)
    errors, probabilities = np.sqrt(variances / rows), (np.arange(DRAWS)[:, None] + 0.5) / DRAWS
    t, ratio = stats.t.ppf(probabilities, rows - 1), (rows - 1) / stats.chi2.ppf(probabilities, rows - 1)

    def hits(table, name):
        return ((table.lower < TRUTH[name]) & (TRUTH[name] < table.upper)).to_numpy()

    rubin = ek.pool(zip(means, errors, strict=True), df_complete=rows - 1).tidy()
    row = {"rows": rows, "missing": f"{missing:.0%}", "m": m}
    row |= {"mean: bias": format_bias(rubin.estimate, 0), "mean: rubin": format_coverage(hits(rubin, "mean"))}
    posteriors = {
        "mean": (mean + error * t for mean, error in zip(means, errors, strict=True)),
        "SD": (np.sqrt(variance * ratio) for variance in variances),
    }
    for name, draws in posteriors.items():
        fits = [Sampled(sample, rows - 1) for sample in draws]
        row[f"{name}: adjusted_mix"] = format_coverage(hits(ek.pool(fits).tidy(), name))
        row[f"{name}: mix (not a default)"] = format_proportion(
            hits(ek.pool(fits, method="mix").tidy(), name)
        )
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool-replicates", type=int, default=4000)
    replicates, rng = parser.parse_known_args()[0].pool_replicates, np.random.default_rng(1)
    designs = [(rows, missing, m) for rows in (30, 300) for missing in (0.2, 0.6) for m in (5, 20)]
    print_table([design(*settings, replicates, rng) for settings in designs])


if __name__ == "__main__":
    main()
