"""The levels, coverage and optimality of segmented regression and OKLS; with --study, the comparison study."""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import epiknot as ek
from epiknot.api.trend_study import PAPER_SCENARIOS
from epiknot.reference.segmented import Series

from ..measure import format_proportion, print_table
from ..trend_data import broken_line, rates
from ..verdicts import format_coverage, format_level
from .joinpoint import Blocks, find_covering_rows, sample_one_row_per_series

MODELS = {
    "normal": ("y ~ x", {}),
    "Poisson, mean 3": ("few ~ x", {"family": "poisson"}),
    "Poisson, mean 100": ("many ~ x", {"family": "poisson"}),
    "quasi-Poisson": ("spread ~ x", {"family": "quasipoisson"}),
    "negative binomial": ("spread ~ x", {"family": "negative_binomial"}),
    "binomial, 40 trials": ("events ~ x", {"family": "binomial", "trials": "trials"}),
    "normal with a covariate": ("adjusted ~ x + z", {}),
    "random intercept": ("repeated ~ x", {"groups": "site"}),
    "random intercept, a site's covariate": ("exposed ~ x + u", {"groups": "site"}),
    "random intercept, slopes differ": ("tilted ~ x", {"groups": "site"}),
    "quasi-Poisson, noise shared at each x": ("shocked ~ x", {"family": "quasipoisson"}),
    "random intercept, noise shared at each x": ("panel ~ x", {"groups": "site"}),
    "clustered Poisson": ("clustered ~ x", {"family": "poisson", "groups": "site"}),
}


def simulate_outcomes(replicates, n, seed, knots=(), slopes=(0.5,), sites=1):
    """Every model's response about one broken line on x from 0 to 1. Sites differ in level, slope or curvature."""
    rng, size = np.random.default_rng(seed), replicates * sites * n
    x, site = np.tile(np.linspace(0, 1, n), replicates * sites), np.arange(size) // n
    eta, z = broken_line(x, knots, slopes), rng.normal(size=size) + 2 * x**2
    y, (shift, slope_shift) = (
        eta + rng.normal(0, 0.1, size),
        rng.normal(size=(2, replicates * sites))[:, site],
    )
    columns = {"series": site // sites, "site": site, "x": x, "z": z, "y": y, "trials": 40}
    columns |= {"few": rng.poisson(2.4 * np.exp(eta)), "many": rng.poisson(80 * np.exp(eta))}
    columns |= {"spread": rng.poisson(80 * np.exp(eta) * rng.gamma(100, 0.01, size))}
    columns |= {
        "events": rng.binomial(40, 1 / (1 + np.exp(1 - eta))),
        "adjusted": y + z,
        "repeated": y + 0.3 * shift,
        "u": slope_shift,
        "exposed": y + 0.3 * shift + slope_shift,
    }
    columns["clustered"] = rng.poisson(20 * np.exp(eta + 0.3 * shift + 0.1 * slope_shift * np.sin(6 * x)))
    shock = np.repeat(rng.normal(0, 0.03, (replicates, 1, n)), sites, axis=1).ravel()
    columns |= {"shocked": rng.poisson(80 * np.exp(eta + shock)), "panel": y + 0.3 * shift + shock}
    return pd.DataFrame(columns | {"tilted": y + 0.3 * shift + 0.3 * slope_shift * x})


def is_repeated(formula, options):
    """Whether a model's series have several rows at each x."""
    return "groups" in options or formula.startswith("shocked")


def okls_level_rows(replicates):
    for seed, (name, (formula, options)) in enumerate(
        [*MODELS.items(), ("normal, Wald tests", ("y ~ x", {"test": "wald"}))]
    ):
        row, grouped = {"OKLS finds a knot in a line, %": name}, is_repeated(formula, options)
        for n in (10, 15, 25, 50):
            data = simulate_outcomes(
                replicates // (4 if grouped else 1), n, [seed, n], sites=12 if grouped else 1
            )
            fits = Blocks(ek.okls, formula, data, permutations=99, **options)
            row[f"n = {n}"] = (format_proportion if "test" in options else format_level)(
                fits.overview().n_knots > 0
            )
        yield row


def selection_rows(replicates):
    for seed, (name, (formula, options)) in enumerate(MODELS.items(), start=100):
        sites, count = (20, replicates // 4) if is_repeated(formula, options) else (1, replicates)
        line, row = simulate_outcomes(count, 30, seed, sites=sites), {"false knots, n = 30, %": name}
        # These two tests are R's, and take the rows as independent.
        test = format_proportion if "shared" in name else format_level
        for selection, cell in {
            "bic3": format_proportion,
            "bic": format_proportion,
            "davies": test,
            "score": test,
        }.items():
            fits = ek.segmented(formula, line, selection=selection, by="series", **options)
            row[selection] = cell(fits.overview().n_knots > 0)
        yield row


def coverage_rows(replicates, n, slope):
    """One knot, at 0.55, where the slope turns from `slope` to minus that."""
    for seed, (name, (formula, options)) in enumerate(MODELS.items(), start=200):
        sites, count = 20 if is_repeated(formula, options) else 1, replicates
        data = simulate_outcomes(count, max(n // sites, 20), seed, [0.55], [slope, -slope], sites)
        fits = Blocks(ek.segmented, formula, data, n_knots=1, resamples=199, **options)
        row = {"coverage, %": name, "rows": len(data) // count}
        for ci, cell in {"empirical": format_coverage, "parametric": format_proportion}.items():
            tidy, kind = fits.tidy(ci=ci), "" if ci == "empirical" else "parametric "
            slopes = tidy[tidy.term.str.startswith("slope")]
            row[f"{kind}slopes"] = cell(
                sample_one_row_per_series(find_covering_rows(slopes, [slope, -slope]), count)
            )
            row[f"{kind}knot"] = cell(find_covering_rows(tidy[tidy.term == "knot1"], 0.55))
            if not kind:
                row["covariate"] = (
                    format_coverage(find_covering_rows(covariate_rows, 1))
                    if len(covariate_rows := tidy[tidy.term.isin(["z", "u"])])
                    else ""
                )
                row["band"] = format_coverage(
                    sample_one_row_per_series(
                        find_covering_rows(fits.predict(), compute_true_means(data, formula, slope)), count
                    )
                )
        yield row


def compute_true_means(data, formula, slope):
    """The true mean of each row's response; a site's level and curvature are averaged over."""
    eta = broken_line(data.x.to_numpy(), [0.55], [slope, -slope])
    counts = {"few": 2.4, "many": 80, "spread": 80, "shocked": 80 * np.exp(0.03**2 / 2)}
    counts["clustered"] = 20 * np.exp((0.3**2 + (0.1 * np.sin(6 * data.x)) ** 2) / 2)
    truths = {name: size * np.exp(eta) for name, size in counts.items()}
    truths |= dict.fromkeys(["tilted", "panel"], eta)
    truths |= {
        "y": eta,
        "repeated": eta,
        "exposed": eta + data.u,
        "adjusted": eta + data.z,
        "events": 1 / (1 + np.exp(1 - eta)),
    }
    return np.asarray(truths[formula.split()[0]])


def generate_shared_noise_rows(replicates):
    """Eight age groups with 2,250 deaths each a year. A knot lies at the middle year."""
    designs = {"line, 3% shared noise": (0.03, 0), "line": (0, 0), "2% knot": (0, 0.02), "5% knot": (0, 0.05)}
    for year_count in (5, 7, 9, 10, 20):
        rng = np.random.default_rng([600, year_count])
        series, year, age = np.indices((replicates, year_count, 8)).reshape(3, -1)
        row = {"OKLS / BIC3 finds a knot, %": f"{year_count} years"}
        for name, (shared_sd, slope_change) in designs.items():
            eta = -0.01 * year + slope_change * np.maximum(year - (year_count - 1) / 2, 0)
            eta += rng.normal(0, shared_sd, (replicates, year_count))[series, year]
            data = {"series": series, "year": year, "age": age, "deaths": rng.poisson(2250 * np.exp(eta))}
            fits = [
                method("deaths ~ year + C(age)", data, family="quasipoisson", by="series", max_knots=3)
                for method in (partial(ek.okls, permutations=99), ek.segmented)
            ]
            row[name] = " / ".join(format_proportion(fit.overview().n_knots > 0) for fit in fits)
        yield row


def generate_overdispersion_rows(replicates):
    """Thirty counts on a line that rises 50-fold."""
    rng = np.random.default_rng(700)
    series, x = np.indices((replicates, 30)).reshape(2, -1)
    growth = 50 ** (x / 29)
    designs = {
        "Poisson, from 100": rng.poisson(100 * growth),
        "4 times the Poisson variance, from 100": 4 * rng.poisson(25 * growth),
        "7% relative noise, from 20": rng.poisson(20 * growth * rng.gamma(200, 1 / 200, len(x))),
        "10% relative noise, from 100": rng.poisson(100 * growth * rng.gamma(100, 1 / 100, len(x))),
    }
    methods = {
        "OKLS": partial(ek.okls, family="quasipoisson", permutations=99),
        "segmented": partial(ek.segmented, family="quasipoisson"),
        "joinpoint": partial(ek.joinpoint, variance="poisson"),
        "joinpoint, NCI's weights": partial(ek.joinpoint, variance="nci_poisson"),
    }
    for name, deaths in designs.items():
        data = {"series": series, "x": x, "deaths": deaths}
        yield {"false knots, %": name} | {
            label: format_proportion(method("deaths ~ x", data, by="series").overview().n_knots > 0)
            for label, method in methods.items()
        }


def comparison_row(replicates):
    tests = []
    for seed in range(replicates):
        data = rates(2, 20, [10], [0.02, -0.01], weighted=True, seed=seed)
        fits = ek.joinpoint("rate ~ year", data, se="se", by="series", resamples=199, rng=seed)
        comparison = ek.compare_trends(fits[0], fits[1], permutations=199, rng=seed)
        tests.append([*comparison.tests.p_value, comparison.aapc_difference().p_value[0]])
    names = ["coincident", "parallel", "equal AAPC"]
    return {"rejected, %": "two series of one trend"} | dict(
        zip(names, map(format_level, (np.array(tests) <= 0.05).T.tolist()), strict=True)
    )


def optimality_rows(replicates):
    for seed, scenario in enumerate(PAPER_SCENARIOS[2:], start=500):
        data, count = scenario.simulate(replicates, seed), len(scenario.places)
        ours = ek.segmented("y ~ x", data, by="replicate", n_knots=count).overview().deviance.to_numpy()
        references = (
            Series.plain(rows.x.to_numpy(), rows.y.to_numpy()) for _, rows in data.groupby("replicate")
        )
        theirs = np.array(
            [
                python_reference.multi_start(count, np.random.default_rng(seed))[1]
                for python_reference in references
            ]
        )
        about = {
            "against 300 starts": f"n = {scenario.n}, {count} knots, R² {scenario.r2}",
            "series": replicates,
        }
        yield about | {
            "worse": np.sum(ours > theirs * (1 + 1e-9)),
            "better": np.sum(ours < theirs * (1 - 1e-6)),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument(
        "--study", metavar="FIGURE", help="run the comparison study instead, and save its figure"
    )
    arguments = parser.parse_known_args()[0]
    if arguments.study:
        study = ek.trend_study(replicates=arguments.replicates)
        print_table(study.tidy().to_dict("records"))
        study.plot().savefig(arguments.study, dpi=90)
        return
    print_table(list(okls_level_rows(arguments.replicates)))
    print_table(list(selection_rows(arguments.replicates)))
    print_table(list(generate_shared_noise_rows(arguments.replicates)))
    print_table(list(generate_overdispersion_rows(arguments.replicates)))
    for n, slope in [(30, 1), (2000, 0.15)]:
        print_table(list(coverage_rows(arguments.replicates, n, slope)))
    print_table([comparison_row(arguments.replicates)])
    print_table(list(optimality_rows(arguments.replicates // 10)))


if __name__ == "__main__":
    main()
