"""Coverage of age_standardise's intervals with few events, and of trends in series with suppressed values."""

import argparse
import warnings

import numpy as np
import pandas as pd

import epiknot as ek

from ..files_data import AGES
from ..measure import format_proportion, print_table
from ..verdicts import format_bias, format_coverage

AGE = np.arange(len(AGES))
POPULATIONS = {
    "like the standard": np.exp(-0.04 * AGE),
    "much younger": np.exp(-0.3 * AGE),
    "one tiny group": np.where(AGE == 6, 0.01, 1),
}
YEARS = np.arange(22)
# The mean deaths in the first, the middle and the last year, and the variance of a gamma multiplier on each mean.
SUPPRESSION_DESIGNS = {
    "falling, 40 to 8": ((40, (40 * 8) ** 0.5, 8), 0),
    "falling, 22 to 4": ((22, (22 * 4) ** 0.5, 4), 0),
    "level at 9.7": ((9.7, 9.7, 9.7), 0),
    "6 to 9, then to 60": ((6, 9, 60), 0),
    "22 to 4, overdispersed": ((22, (22 * 4) ** 0.5, 4), 0.1),
}
SUPPRESSION_MODELS = {
    "joinpoint": (ek.joinpoint, {"variance": "poisson", "upper": 9}),
    "segmented": (ek.segmented, {"family": "negative_binomial", "upper": 9, "resamples": 199}),
    "okls": (ek.okls, {"family": "quasipoisson", "upper": 9, "resamples": 199, "permutations": 99}),
    "joinpoint, rows left out": (ek.joinpoint, {"variance": "poisson"}),
}


def standardised(population, events, replicates, rng):
    people, risk = 1e5 * POPULATIONS[population], np.exp(0.25 * AGE)
    risk *= events / (people @ risk)
    weights = pd.Series(POPULATIONS["like the standard"], AGES)
    data = pd.DataFrame({"set": np.repeat(np.arange(replicates), len(AGES)), "age": AGES * replicates})
    data = data.assign(pop=np.tile(people, replicates), n=rng.poisson(np.tile(people * risk, replicates)))
    rates = ek.age_standardise(data, count="n", population="pop", age="age", standard=weights, by="set")
    truth = 1e5 * np.average(risk, weights=weights)
    return {
        "population": population,
        "expected events": events,
        "bias": format_bias(rates.rate, truth),
        "coverage": format_coverage(((rates.lower <= truth) & (truth <= rates.upper)).to_numpy()),
        "rate ± 1.96 se": format_proportion((abs(rates.rate - truth) <= 1.96 * rates.se).to_numpy()),
    }


def simulate_suppression(design, model, replicates):
    """Return the bias and coverage of the default AAPC when counts under 10 are suppressed."""
    (means, sigma), (fit_model, options) = SUPPRESSION_DESIGNS[design], SUPPRESSION_MODELS[model]
    rng, shape = np.random.default_rng(1), (replicates, len(YEARS))
    log_means = np.interp(YEARS, np.linspace(0, YEARS[-1], 3), np.log(means))
    deaths = rng.poisson(
        np.exp(log_means) * (rng.gamma(1 / sigma, sigma, shape) if sigma else np.ones(shape))
    ).ravel()
    data = pd.DataFrame({"set": np.arange(replicates).repeat(len(YEARS)), "year": np.tile(YEARS, replicates)})
    data["deaths"] = np.where(deaths < 10, np.nan, deaths)
    with warnings.catch_warnings(action="ignore", category=ek.DataWarning):
        table = fit_model("deaths ~ year", data, by="set", **options).aapc()
    truth = 100 * np.expm1((log_means[-1] - log_means[0]) / YEARS[-1])
    return {
        "mean deaths": design,
        "suppressed": f"{np.mean(deaths < 10):.0%}",
        "model": model,
        "fitted": len(table),
        "true AAPC": f"{truth:.2f}",
        "mean AAPC": f"{table.aapc.mean():.2f} ± {table.aapc.sem():.2f}",
        "coverage": format_proportion(((table.lower < truth) & (truth < table.upper)).to_numpy()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate-replicates", type=int, default=10_000)
    parser.add_argument("--series-replicates", type=int, default=300)
    arguments = parser.parse_known_args()[0]
    replicates, rng = arguments.rate_replicates, np.random.default_rng(1)
    print_table(
        [standardised(name, events, replicates, rng) for name in POPULATIONS for events in (2, 10, 50, 1000)]
    )
    print_table(
        [
            simulate_suppression(design, model, arguments.series_replicates)
            for design in SUPPRESSION_DESIGNS
            for model in SUPPRESSION_MODELS
        ]
    )


if __name__ == "__main__":
    main()
