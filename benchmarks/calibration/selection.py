"""Bias and coverage of the selection model and of its pooled analyses, and the optimum that it reaches.

python -m benchmarks.calibration.selection [--replicates 400] [--only instrument|shapes|optimum]
"""

import argparse
import warnings
from contextlib import suppress

import numpy as np

import epiknot as ek
from benchmarks.additive_data import LEVELS, SLOPE, paper_model, simulate
from benchmarks.measure import format_proportion, print_table
from benchmarks.verdicts import format_bias, format_coverage
from epiknot.additive.selection.problem import get_margin
from epiknot.distributions.conditional import Distribution

ROWS = 2000
# The copula, tau, the margin, the link, and whether each missing value has known bounds.
DESIGNS = [
    ("gaussian", 0.4, "normal", "probit", False),
    ("gaussian", 0.0, "normal", "probit", False),
    ("joe270", -0.8, "gumbel_min", "logit", False),
    ("joe270", -0.5, "gumbel_min", "logit", True),
    ("clayton", 0.15, "weibull", "cloglog", False),
    ("student_t", -0.3, "lognormal", "probit", False),
    ("frank", 0.3, "poisson", "logit", False),
    ("gaussian", 0.3, "binomial", "probit", False),
]


def population_mean(family, link):
    """By quadrature over x."""
    x, weights = np.polynomial.hermite_e.hermegauss(40)
    mu, *others = LEVELS.get(family, (1.0, -0.5))
    response_distribution = Distribution(
        get_margin(family, link, None), [mu + SLOPE * x, *(np.full(len(x), eta) for eta in others)]
    )
    return np.average(response_distribution.mean(), weights=weights)


def mean_of(frame):
    y = frame["y"].to_numpy()
    return y.mean(), y.std(ddof=1) / len(y) ** 0.5


def estimates(fit, seed, **bounds):
    """The rows of the slope of mu, tau, the pooled mean and the intercept of mu."""
    pooled, mu = fit.impute(20, **bounds, rng=seed).analyse(mean_of), fit.tidy().query("part == 'mu'")
    results = mu.iloc[1], fit.dependence().iloc[1], pooled.tidy().iloc[0], mu.iloc[0]
    return [[row.estimate, row.se, row.lower, row.upper] for row in results]


def with_instrument(design, replicates):
    copula, tau, family, link, bounded = DESIGNS[design]
    model, rows = {"family": family, "copula": copula, "link": link}, []
    for seed in range(replicates):
        data = simulate(ROWS, [design, seed], tau=tau, **model)
        # The bounds are the whole numbers on either side of the value.
        start = np.floor(data.full)
        bounds = {"lower": start, "upper": start + 1} if bounded else {}
        with suppress(ek.ConvergenceError):
            rows.append(
                estimates(ek.copula_selection("y ~ x", data, selection="~ x + z", **model), seed, **bounds)
            )
    table = {
        "copula": copula,
        "tau": tau,
        "margin": family + ", bounded" * bounded,
        "failed": replicates - len(rows),
    }
    truths = {"slope": SLOPE, "tau": tau, "pooled mean": population_mean(family, link)}
    for (name, truth), (estimate, _, lower, upper) in zip(
        truths.items(), np.transpose(rows, (1, 2, 0)), strict=False
    ):
        table |= {
            f"{name}: bias": format_bias(estimate, truth),
            f"{name}: cover": format_coverage((lower < truth) & (truth < upper)),
        }
    return table


def by_shapes_alone(n, tau, replicates):
    """Leaving z out of selection still gives Heckman's model, with a smaller rho and no instrument."""
    samples = ((seed, simulate(n, [n, round(10 * tau), seed], tau=tau)) for seed in range(replicates))
    rows = [estimates(ek.copula_selection("y ~ x", data, selection="~ x"), seed) for seed, data in samples]
    left = 2 / np.pi * np.arcsin(np.sin(np.pi * tau / 2) / np.hypot(1, 0.8))
    truths, table = (
        {"slope": SLOPE, "tau": left, "pooled mean": 1, "intercept": 1},
        {"rows": f"{n:,}", "true tau": f"{left:.2f}"},
    )
    results = dict(zip(truths, np.transpose(rows, (1, 2, 0)), strict=True))
    for name, (_, _, lower, upper) in results.items():
        table[name] = format_coverage((lower < truths[name]) & (truths[name] < upper))
    (intercept, se, *_), pooled = results["intercept"], results["pooled mean"]
    table["intercept by Wald alone"] = format_proportion(np.abs(intercept - 1) < 1.96 * se)
    return table | {"pooled mean's error": np.mean(pooled[0]) - 1, "its SE": np.mean(pooled[1])}


def optimum(rows, seeds=5):
    fits = [paper_model(ek.datasets.screening_cohort(rows, rng=seed)) for seed in range(1, seeds + 1)]
    gains = [fit.loglik - fit.maxima.loglik[1:].max() for fit in fits]
    return {
        "rows": f"{rows:,}",
        "tau, by seed": ", ".join(f"{fit.tau:.3f}" for fit in fits),
        "least gain in log-likelihood over the next maximum": float(np.nanmin(gains)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--only", choices=["instrument", "shapes", "optimum"])
    arguments, _ = parser.parse_known_args()
    warnings.simplefilter("ignore", ek.StatisticalWarning)
    if arguments.only in (None, "optimum"):
        print_table([optimum(rows) for rows in (10_000, 50_000, 278_282)])
    if arguments.only in (None, "instrument"):
        print("Bias in standard deviations, and the percent of 95% intervals that cover\n")
        print_table([with_instrument(design, arguments.replicates) for design in range(len(DESIGNS))])
    if arguments.only in (None, "shapes"):
        print("With no covariate for selection alone: the percent of 95% intervals that cover\n")
        designs = [(500, 0.0), (500, 0.4), (500, 0.7), (3000, 0.4)]
        print_table([by_shapes_alone(*design, arguments.replicates) for design in designs])


if __name__ == "__main__":
    main()
