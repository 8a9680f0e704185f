"""The level of joinpoint's permutation test, and the coverage of its empirical intervals."""

import argparse
import warnings

import numpy as np
import pandas as pd

import epiknot as ek

from ..measure import format_proportion, print_table
from ..trend_data import broken_line, rates
from ..verdicts import format_bias, format_coverage, format_level

ONE = {"knots": [12], "slopes": [0.02, -0.01]}
TWO = {"knots": [12, 26], "slopes": [0.02, -0.015, 0.01]}
LEVEL_CASES = {
    "line, n = 15": (15, {}, {}),
    "line, n = 30, SEs given": (30, {"weighted": True}, {"se": "se"}),
    "line, n = 25, t(3) errors": (25, {"tails": 3}, {}),
    "line, n = 25, rho 0.5 given": (25, {"rho": 0.5}, {"rho": 0.5}),
    "line, n = 25, rho 0.5 estimated": (25, {"rho": 0.5}, {"rho": "estimate"}),
    "line, n = 25, jump model": (25, {}, {"jump": 1982.5}),
    "1 joinpoint, n = 25": (25, ONE, {}),
}
COVERAGE_CASES = {
    "line, n = 10": (10, {}, {}),
    "line, n = 25": (25, {}, {}),
    "line, n = 25, t(3) errors": (25, {"tails": 3}, {}),
    "1 joinpoint, n = 25": (25, ONE, {}),
    "1 joinpoint, n = 25, SEs given": (25, ONE | {"weighted": True}, {"se": "se"}),
    "1 weak joinpoint, n = 25": (25, ONE | {"noise": 0.06}, {}),
    "1 late joinpoint, n = 20": (20, {"knots": [15], "slopes": [-0.02, 0.03]}, {}),
    "2 joinpoints, n = 40": (40, TWO, {}),
    "3 joinpoints, n = 22": (22, {"knots": [5, 11, 16], "slopes": [0.05, -0.03, 0.04, -0.04]}, {}),
    "1 joinpoint, n = 25, jump model": (25, ONE, {"jump": 1976.5}),
    "1 joinpoint, n = 25, rho 0.5 given": (25, ONE | {"rho": 0.5}, {"rho": 0.5}),
    "line, n = 25, rho 0.5 estimated": (25, {"rho": 0.5}, {"rho": "estimate"}),
    "1 joinpoint, n = 25, rho 0.5 estimated": (25, ONE | {"rho": 0.5}, {"rho": "estimate"}),
}


class Blocks:
    """Fits series in blocks with seeds of their own: one call's series all share their resampling's luck."""

    def __init__(self, method, formula, data, **options):
        parts = data.groupby(data.series * 50 // (data.series.max() + 1))
        self.fits = [method(formula, part, by="series", rng=seed, **options) for seed, part in parts]

    def __getattr__(self, table):
        return lambda **options: pd.concat([getattr(fits, table)(**options) for fits in self.fits])


def level_rows(replicates):
    for seed, (case, (n, truth, options)) in enumerate(LEVEL_CASES.items()):
        data, row = rates(replicates, n, seed=seed, **truth), {"too many joinpoints, %": case}
        for selection in ("permutation", "wbic", "bic3", "bic"):
            fits = Blocks(ek.joinpoint, "rate ~ year", data, selection=selection, permutations=499, **options)
            cell = format_level if selection == "permutation" else format_proportion
            row[selection] = cell(fits.overview().n_knots > len(truth.get("knots", ())))
        yield row


def find_covering_rows(table, truth):
    """Whether each row's interval holds its true value; `truth` repeats for each series."""
    truth = np.resize(truth, len(table))
    return (table.lower <= truth + 1e-9) & (truth - 1e-9 <= table.upper)


def sample_one_row_per_series(hits, series):
    """One row of each series, by turns, so that the hits are independent and span the range of x."""
    hits = np.reshape(hits.to_numpy(), (series, -1))
    return hits[np.arange(series), np.arange(series) * hits.shape[1] // series]


def coverage_rows(replicates):
    for seed, (case, (n, truth, options)) in enumerate(COVERAGE_CASES.items(), start=100):
        data = rates(replicates, n, seed=seed, **truth)
        knots, slopes = np.array(truth.get("knots", [])), np.array(truth.get("slopes", [-0.01]))
        aapc = 100 * np.expm1(broken_line(n - 1.0, knots, slopes) / (n - 1))
        options = options | {"resamples": 999}
        fits = Blocks(ek.joinpoint, "rate ~ year", data, n_knots=len(knots), **options)
        selected = Blocks(ek.joinpoint, "rate ~ year", data, **options)
        yield {
            "coverage, %": case,
            "APC": format_coverage(find_covering_rows(fits.segments(ci="empirical"), 100 * np.expm1(slopes))),
            "AAPC": format_coverage(find_covering_rows(fits.aapc(ci="empirical"), aapc)),
            "joinpoint": format_coverage(
                find_covering_rows(fits.knot_intervals(ci="empirical"), 1970 + knots)
            )
            if len(knots)
            else "",
            "AAPC after WBIC": format_coverage(find_covering_rows(selected.aapc(ci="empirical"), aapc)),
            "parametric APC": format_proportion(
                find_covering_rows(fits.segments(ci="parametric"), 100 * np.expm1(slopes))
            ),
        }


def count_rows(replicates, n=25):
    """Poisson counts along a line, from their mean in the first year."""
    for seed, (first, slope) in enumerate([(2, -0.02), (8, -0.1), (5, 0), (50, -0.1), (30, 0.01)], start=200):
        year, truth = np.tile(np.arange(n), replicates), 100 * np.expm1(slope)
        data = pd.DataFrame({"series": np.arange(replicates).repeat(n), "year": year})
        data["deaths"] = np.random.default_rng(seed).poisson(first * np.exp(slope * year))

        def fitted(variance="poisson", data=data, **options):
            with warnings.catch_warnings(action="ignore", category=ek.DataWarning):
                return Blocks(
                    ek.joinpoint, "deaths ~ year", data, variance=variance, resamples=999, **options
                )

        line, nci = fitted(n_knots=0), fitted("nci_poisson", n_knots=0)
        curve = first * np.exp(slope * year[:n])
        tested, average = fitted(selection="permutation", permutations=499), line.aapc(ci="empirical")
        yield {
            "mean count": f"{curve[0]:.2g} to {curve[-1]:.2g}",
            "false joinpoints, permutation": format_level(tested.overview().n_knots > 0),
            "APC: bias in SDs": format_bias(average.aapc, truth),
            "APC": format_coverage(find_covering_rows(average, truth)),
            "AAPC after WBIC": format_coverage(find_covering_rows(fitted().aapc(ci="empirical"), truth)),
            "nci_poisson: APC": format_proportion(find_covering_rows(nci.aapc(ci="empirical"), truth)),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    replicates = parser.parse_known_args()[0].replicates
    print_table(list(level_rows(replicates)))
    print_table(list(coverage_rows(replicates)))
    print_table(list(count_rows(replicates)))


if __name__ == "__main__":
    main()
