"""Joinpoint beside exhaustive search and R's selgmented.

NCI's program runs on Windows only. In its place, pass `--exhaustive PROGRAM`, where `PROGRAM N K`
prints the seconds that one exhaustive search for K joinpoints among N observations takes.
"""

import argparse
import subprocess
import time
from functools import cache, partial

import numpy as np

import epiknot as ek
from epiknot.reference.joinpoint import Series

from ..measure import has_r, measure_seconds, print_table, run_r
from ..trend_data import rates

PERMUTATIONS = 4499


def select(data):
    return ek.joinpoint("rate ~ year", data, max_knots=5, selection="permutation", permutations=PERMUTATIONS)


def fit_batch(data):
    fits = ek.joinpoint("rate ~ year", data, by="series")
    fits.segments(ci="parametric"), fits.aapc(ci="parametric")
    return fits


def permutation_rows(program):
    @cache
    def search_seconds(n, knots):
        return float(subprocess.run([program, str(n), str(knots)], capture_output=True, check=True).stdout)

    for n, target in [(50, 100), (100, 1000)]:
        for trend, shape in [("none", ()), ("2 joinpoints", ([0.3 * n, 0.7 * n], [0.02, -0.01, 0.01]))]:
            ours, theirs = [], []
            for seed in range(10):
                data = rates(1, n, *shape, seed=seed)
                cost, fit = measure_seconds(partial(select, data), repeat=1)
                searches = fit.tests[["null_knots", "alternative_knots"]].to_numpy().ravel()
                ours.append(cost)
                theirs.append(PERMUTATIONS * sum(search_seconds(n, knots) for knots in searches))
            ratios = np.divide(theirs, ours)
            job = {"job": f"permutation selection, n = {n}, trend: {trend}", "epiknot s": np.median(ours)}
            yield job | {
                "peer s": np.median(theirs),
                "ratio": np.median(ratios),
                "worst": ratios.min(),
                "target": target,
            }


def batch_row(data):
    cost, fits = measure_seconds(lambda: fit_batch(data))
    peer = run_r(
        """suppressMessages(library(segmented)); found <- c(); d$z <- log(d$rate)
        time <- cpu(for (s in unique(d$series)) { g <- d[d$series == s, ]; set.seed(1)
          f <- try(selgmented(lm(z ~ year, g), ~year, Kmax=4, type="bic", msg=FALSE), silent=TRUE)
          found <- c(found, NROW(if (inherits(f, "segmented")) f$psi)) })
        result <- list(time=time, found=found)""",
        d=data[data.series < 100],
    )
    right = np.mean(fits.overview().n_knots[:100] == 1), np.mean(np.array(peer["found"]) == 1)
    print(
        "Share of 100 series with the true number of joinpoints: epiknot {:.2f}, selgmented {:.2f}".format(
            *right
        )
    )
    theirs = peer["time"] / 100 * len(fits)
    job = {"job": "10,000 series of 25 by WBIC, against selgmented", "epiknot s": cost, "peer s": theirs}
    return job | {"ratio": theirs / cost, "worst": "", "target": 500}


def check_against_reference():
    data = rates(1, 24, seed=3)
    series = Series(data.year.to_numpy(), np.log(data.rate.to_numpy()), np.ones(24))
    theirs, least = measure_seconds(
        lambda: [min(series.sse_by_placement(knots).values()) for knots in range(5)], repeat=1
    )
    cost, fit = measure_seconds(lambda: ek.joinpoint("rate ~ year", data))
    np.testing.assert_allclose(fit.selection.deviance, least, rtol=1e-9)
    job = {"job": "one series of 24, against the Python reference", "epiknot s": cost, "peer s": theirs}
    return job | {"ratio": theirs / cost, "worst": "", "target": ""}


def thread_rows(batch):
    jobs = {
        "permutation selection, n = 50": partial(select, rates(1, 50)),
        "permutation selection, n = 100": partial(select, rates(1, 100)),
        "10,000 series of 25": lambda: fit_batch(batch),
    }
    for name, job in jobs.items():
        times = []
        for count in (1, 2):
            with ek.threads(count):
                times.append(measure_seconds(job, repeat=9, clock=time.perf_counter)[0])
        yield {
            "job": name,
            "1 thread s": times[0],
            "2 threads s": times[1],
            "ratio": times[0] / times[1],
            "target": 1.8,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exhaustive", metavar="PROGRAM")
    program = parser.parse_known_args()[0].exhaustive
    batch = rates(10_000, 25, [12], [0.02, -0.01])
    rows = [check_against_reference(), *(permutation_rows(program) if program else [])]
    print_table([*rows, *([batch_row(batch)] if has_r("segmented") else [])])
    print_table(list(thread_rows(batch)))


if __name__ == "__main__":
    main()
