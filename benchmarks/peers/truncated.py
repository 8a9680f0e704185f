"""Truncated draws beside scipy.stats, the Python reference and a hand-vectorised NumPy inverse CDF.

Run as ``python -m benchmarks.peers.truncated``. Each job is 20 draws for each of 65,765 rows, with a
location and a lower bound for each row. Peers that need seconds are timed on the first rows, and scaled.
"""

import argparse
import time

import numpy as np
from scipy import special, stats

import epiknot as ek
from benchmarks.measure import measure_seconds, print_table
from benchmarks.truncated_data import DRAWS, PARAMETERS, ROWS, cohort
from epiknot.reference.truncated import distribution, truncated_quantile

SLOW_ROWS = 3000
SLOW = ("gamma", "inverse_gaussian", "student_t", "beta")


def by_hand(family, u, lower, mu, sigma, nu=None):
    """The shortest NumPy expression for the value with a share u of the upper tail beyond it."""
    log, exp, ndtr, ndtri = np.log, np.exp, special.ndtr, special.ndtri

    def beta():
        a, b = mu * (sigma**-2 - 1), (1 - mu) * (sigma**-2 - 1)
        return 1 - special.betaincinv(b, a, u * special.betainc(b, a, 1 - lower))

    def gamma():
        a, scale = sigma**-2, mu * sigma**2
        return scale * special.gammainccinv(a, u * special.gammaincc(a, lower / scale))

    def box_cox():
        z = -ndtri(u * ndtr((1 - (lower / mu) ** nu) / (nu * sigma)))
        return mu * (1 + nu * sigma * z) ** (1 / nu)

    def wald():
        response_distribution = distribution(family, mu, sigma)
        return response_distribution.isf(u * response_distribution.sf(lower))

    return {
        "normal": lambda: mu - sigma * ndtri(u * ndtr((mu - lower) / sigma)),
        "lognormal": lambda: exp(mu - sigma * ndtri(u * ndtr((mu - log(lower)) / sigma))),
        "logistic": lambda: mu + sigma * log((1 + exp((lower - mu) / sigma)) / u - 1),
        "gumbel_min": lambda: mu + sigma * log(exp((lower - mu) / sigma) - log(u)),
        "gumbel_max": lambda: mu - sigma * log(-np.log1p(u * np.expm1(-exp((mu - lower) / sigma)))),
        "weibull": lambda: mu * ((lower / mu) ** sigma - log(u)) ** (1 / sigma),
        "gamma": gamma,
        "inverse_gaussian": wald,
        "student_t": lambda: mu - sigma * special.stdtrit(nu, u * special.stdtr(nu, (mu - lower) / sigma)),
        "bccg": box_cox,
        "fisk": lambda: mu * ((1 + (lower / mu) ** sigma) / u - 1) ** (1 / sigma),
        "dagum": lambda: (
            mu * ((1 - u * (1 - (1 + (mu / lower) ** sigma) ** -nu)) ** (-1 / nu) - 1) ** (-1 / sigma)
        ),
        "singh_maddala": lambda: mu * ((1 + (lower / mu) ** sigma) * u ** (-1 / nu) - 1) ** (1 / sigma),
        "beta": beta,
    }[family]()


def with_scipy(family, size, lower, mu, sigma, nu=None):
    """SciPy's truncated distribution where it has one, and else its survival function and inverse."""
    rng = np.random.default_rng(1)
    if family == "normal":
        return stats.truncnorm.rvs((lower - mu) / sigma, np.inf, mu, sigma, size=size, random_state=rng)
    if family == "weibull":
        return stats.truncweibull_min.rvs(sigma, lower / mu, np.inf, 0, mu, size=size, random_state=rng)
    response_distribution = distribution(family, mu, sigma, nu)
    return response_distribution.isf(rng.random(size) * response_distribution.sf(lower))


def compare(family, shape_varies):
    arguments = cohort(family, shape_varies=shape_varies)
    rows = len(arguments["lower"])
    some = SLOW_ROWS if family in SLOW else rows
    first = {name: values[:some] if np.ndim(values) else values for name, values in arguments.items()}
    repeat = 1 if family in SLOW else 9
    ours, _ = measure_seconds(
        lambda: ek.sample_truncated(family, **arguments, size=(DRAWS, rows), rng=1), repeat=9
    )
    hand, _ = measure_seconds(
        lambda: by_hand(family, np.random.default_rng(1).random((DRAWS, some)), **first), repeat=repeat
    )
    u = np.random.default_rng(2).uniform(1e-3, 1 - 1e-3, some)
    np.testing.assert_allclose(
        ek.truncated_quantile(family, 1 - u, **first), by_hand(family, u, **first), rtol=1e-7
    )
    row = {"family": family, "ours (ms)": 1e3 * ours, "NumPy / ours (target 1)": hand * rows / some / ours}
    few = {name: values[:SLOW_ROWS] if np.ndim(values) else values for name, values in first.items()}
    probabilities = np.random.default_rng(3).uniform(1e-3, 1 - 1e-3, (2, SLOW_ROWS))
    slow, expected = measure_seconds(lambda: truncated_quantile(family, probabilities, **few), repeat=1)
    np.testing.assert_allclose(ek.truncated_quantile(family, probabilities, **few), expected, rtol=1e-7)
    row["reference / ours"] = slow * DRAWS * rows / probabilities.size / ours
    if family == "bccg":
        return row | {"scipy.stats / ours (target 2)": "has none"}
    peer, _ = measure_seconds(lambda: with_scipy(family, (DRAWS, some), **first), repeat=repeat)
    return row | {"scipy.stats / ours (target 2)": peer * rows / some / ours}


def two_threads(family):
    arguments, times, draws = cohort(family, 10 * ROWS), [], []
    for count in (1, 2):
        with ek.threads(count):
            took, results = measure_seconds(
                lambda: ek.sample_truncated(family, **arguments, size=(DRAWS, 10 * ROWS), rng=1),
                repeat=3,
                clock=time.perf_counter,
            )
        times.append(took)
        draws.append(results)
    np.testing.assert_array_equal(*draws)
    return {"family": family, "one thread (ms)": 1e3 * times[0], "gain from two": times[0] / times[1]}


def main():
    argparse.ArgumentParser(description=__doc__).parse_known_args()
    with ek.threads(1):
        print_table([compare(family, False) for family in PARAMETERS])
        print("With a shape of its own in every row, so that no table can be shared:")
        print_table([compare(family, True) for family in ("gamma", "student_t")])
    print("Ten times the rows, in elapsed time:")
    print_table([two_threads(family) for family in ("weibull", "beta")])


if __name__ == "__main__":
    main()
