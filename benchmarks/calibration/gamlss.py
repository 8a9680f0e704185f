"""Bias and coverage after imputation, the level of the tests of terms, and the coverage of bands.

python -m benchmarks.calibration.gamlss [--cohorts 200] [--only imputation|terms|groups|intervals|scores|far]
"""

import argparse
import warnings
from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.special import expit

import epiknot as ek
from benchmarks.additive_data import LEVELS, RHS, SLOPE, simulate
from benchmarks.measure import format_proportion, print_table
from benchmarks.verdicts import format_bias, format_coverage, format_level
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.families import get_family

PAPER = f"menopause ~ {RHS}"
ANALYSIS = "~ birth + pregnancy + anov + breastf + menarche + ipccap"


NOT_DEFAULTS = ("complete-case Weibull, truncated draws", "complete cases")


def format_mean(values, digits=4):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f}"


def cohort(n, errors, seed):
    """The synthetic cohort, whose mean age rises by 0.05 a year whatever the errors."""
    data, neighbours, truth, _ = ek.datasets.screening_cohort(
        n, whole_years=errors == "whole years", rng=seed
    )
    if errors in ("normal", "growing spread"):
        names, rng = (
            ["birth", "pregnancy", "anov", "breastf", "menarche", "ipccap"],
            np.random.default_rng([1, seed]),
        )
        centre = 48.75 + truth["muni"][data.muni].to_numpy()
        centre += sum(truth[name] * (data[name] - truth["centres"].get(name, 0)) for name in names)
        skewed = (
            3.9 * np.exp(0.008 * (data.birth - 1945)) * (np.log(rng.exponential(size=n)) + np.euler_gamma)
        )
        age = centre + (rng.normal(0, 5, n) if errors == "normal" else skewed)
        data = data.assign(menopause_true=age, menopause=age.where(age <= data.sage))
    if errors == "whole years, seen on birthdays":
        data = data.assign(menopause=np.floor(data.menopause), menopause_true=np.floor(data.menopause_true))
    return data, neighbours


def estimate_trends(data, neighbours, seed, every_method):
    def pooled(imputed):
        return imputed.analyse(lambda d: ek.gamlss(f"menopause {ANALYSIS}", d))

    options = {"neighbours": neighbours, "lower": "sage"}
    selected = ek.impute(PAPER, data, rng=seed, **options)
    results = {
        "nothing missing": ek.gamlss(f"menopause_true {ANALYSIS}", data),
        "ek.impute": pooled(selected),
    }
    if every_method:
        fit = ek.gamlss(PAPER, data, family="gumbel_min", **options)
        paper = ek.gamlss(PAPER, data, family="weibull", likelihood="complete_cases", **options)
        results["censored Gumbel, bootstrap"] = pooled(fit.impute(method="bootstrap", rng=seed))
        results["complete-case Weibull, truncated draws"] = pooled(paper.impute(rng=seed))
        results["complete cases"] = ek.gamlss(f"menopause {ANALYSIS}", data)
    picked = selected.model.family + ", sigma varying" * (
        selected.model.formulas.get("sigma", "~ 1") != "~ 1"
    )
    return {method: result.tidy().iloc[1] for method, result in results.items()}, picked


def imputation(cohorts):
    scenarios = [(10_000, "Gumbel"), (1000, "Gumbel"), (10_000, "whole years")]
    scenarios += [(5000, errors) for errors in ("whole years, seen on birthdays", "normal", "growing spread")]
    table = []
    for design, (n, errors) in enumerate(scenarios):
        results, picks = defaultdict(list), Counter()
        for seed in range(design * 10**6, design * 10**6 + cohorts):
            rows, picked = estimate_trends(*cohort(n, errors, seed), seed, every_method=design == 0)
            picks[picked] += 1
            for method, row in rows.items():
                results[method].append(row)
        print(f"{n:,}, {errors}: ek.impute picked {dict(picks.most_common(3))}")
        for method, rows in results.items():
            estimates, is_judged = pd.DataFrame(rows), method not in NOT_DEFAULTS
            hits = list((estimates.lower < 0.05) & (estimates.upper > 0.05))
            table.append(
                {
                    "cohort": f"{n:,}, {errors}",
                    "method": method,
                    "trend": format_mean(estimates.estimate),
                    "bias in SDs": format_bias(estimates.estimate, 0.05) if is_judged else "",
                    "95% cover": (format_coverage if is_judged else format_proportion)(hits),
                }
            )
    print(f"\n{cohorts} cohorts of each kind; the true trend is 0.05\n")
    print_table(table)


def terms(replicates):
    """Terms with no effect beside a real curve, in three families."""
    neighbours, table = ek.datasets.screening_cohort(1).neighbours, []
    for family, n in [("normal", 300), ("gumbel_min", 3000), ("binomial", 3000)]:
        rejected, covered = defaultdict(list), []
        for seed in range(replicates):
            rng = np.random.default_rng([2, seed])
            data = pd.DataFrame(rng.uniform(-1, 1, (n, 3)), columns=["x", "z", "w"])
            data = data.assign(
                area=rng.integers(1, 79, n), group=rng.integers(0, 30, n), level=rng.integers(0, 4, n)
            )
            curve = np.sin(3 * data.x)
            noise = {"normal": rng.normal(size=n), "gumbel_min": np.log(rng.exponential(size=n))}
            data["y"] = curve + noise[family] if family in noise else curve + rng.logistic(size=n) > 0
            sigma = "~ s(w)" if family in noise else "~ 1"
            formula = "y ~ C(level) + s(x) + s(z) + mrf(area) + re(group)"
            fit = ek.gamlss(formula, data, family=family, sigma=sigma, neighbours=neighbours)
            for row in fit.terms().query("term != 's(x)'").itertuples():
                rejected[row.term].append(row.p_value < 0.05)
            band = fit.effect("s(x)")
            truth = np.sin(3 * band.x) - curve.mean()
            covered.append(100 * ((band.lower < truth) & (truth < band.upper)).mean())
        levels = {
            term: format_level(rejected[term]) if rejected[term] else ""
            for term in ["C(level)", "s(z)", "s(w)", "mrf(area)", "re(group)"]
        }
        table.append({"family": family, "rows": n} | levels | {"band cover": format_mean(covered, 1)})
    print(f"Percent of {replicates} null tests with p < 0.05, and the average cover of a 95% band\n")
    print_table(table)


def groups(replicates):
    """Random intercepts with a standard deviation of 1, in groups of few rows."""
    table = []
    for family, size in [("normal", 3), ("poisson", 3), ("binomial", 3), ("binomial", 10)]:
        slopes, group_sds = [], []
        for seed in range(replicates):
            rng, n = np.random.default_rng([3, seed]), 500 * size
            data = pd.DataFrame({"id": np.arange(n) // size, "x": rng.normal(size=n)})
            eta = 0.5 * data.x + rng.normal(size=500)[data.id]
            draws = {
                "normal": rng.normal(eta),
                "poisson": rng.poisson(np.exp(eta)),
                "binomial": rng.logistic(eta) > 0,
            }
            fit = ek.gamlss("y ~ x + re(id)", data.assign(y=draws[family]), family=family)
            slopes.append(fit.tidy().iloc[1])
            group_sds.append(fit.terms().penalty[1] ** -0.5)
        t = pd.DataFrame(slopes)
        cover = format_coverage(list((t.lower < 0.5) & (t.upper > 0.5)))
        table.append(
            {
                "family": family,
                "rows a group": size,
                "slope (0.5)": format_mean(t.estimate, 3),
                "bias in SDs": format_bias(t.estimate, 0.5),
                "95% cover": cover,
                "sd (1)": format_mean(group_sds, 3),
            }
        )
    print(f"500 groups, {replicates} replicates\n")
    print_table(table)


def intervals(replicates, n=200):
    """The slope of mu, and the mean and 90th centile at x = 1, in small samples."""
    table, new = [], pd.DataFrame({"x": [1.0]})
    for number, family in enumerate(
        ["normal", "weibull", "gamma", "student_t", "bccg", "dagum", "singh_maddala"]
    ):
        mu, *others = LEVELS.get(family, (1.0, -0.5))
        response_distribution = Distribution(
            get_family(family), [np.array([eta]) for eta in (mu + SLOPE, *others)]
        )
        truths, hits, failed = (
            [SLOPE, response_distribution.mean()[0], response_distribution.quantile(0.9)[0]],
            [],
            0,
        )
        for seed in range(replicates):
            try:
                fit = ek.gamlss("full ~ x", simulate(n, [4, number, seed], family=family), family=family)
                rows = fit.tidy().iloc[1], fit.predict(new).iloc[0], fit.predict(new, q=0.9).iloc[0]
            except ek.EpiknotError:
                failed += 1
                continue
            hits.append([row.lower < truth < row.upper for row, truth in zip(rows, truths, strict=True)])
        cells = dict(
            zip(("slope", "mean", "90th centile"), map(format_coverage, np.transpose(hits)), strict=True)
        )
        table.append({"family": family, "failed": failed} | cells)
    print(f"Percent of {replicates} 95% intervals that cover, on {n} rows\n")
    print_table(table)


SCORES = {
    "a score with a floor at 0": (lambda rng, x: np.rint(rng.normal(12 + 5 * x, 3)).clip(0), {}),
    "a Likert item": (lambda rng, x: np.rint(rng.normal(3 + x)).clip(1, 5), {}),
    "0 to 10, with those bounds": (lambda rng, x: rng.binomial(10, expit(1 + x)), {"lower": 0, "upper": 10}),
    "counts": (lambda rng, x: rng.poisson(np.exp(x / 2)), {}),
    "amounts, 40% zero": (lambda rng, x: rng.lognormal(x / 2) * (rng.random(len(x)) > 0.4), {}),
}


def scores(replicates, n=1000):
    """Responses with a floor, a ceiling or zeros, of which a third are missing, mostly where x is large."""
    table = []
    for number, (name, (make, bounds)) in enumerate(SCORES.items()):
        rng, rows = np.random.default_rng([5, number]), []
        truth = make(rng, rng.normal(size=4_000_000)).mean()
        for seed in range(replicates):
            x = rng.normal(size=n)
            data = {"x": x, "y": np.where(rng.logistic(size=n) < x - 0.7, np.nan, make(rng, x))}
            with suppress(ek.DataError):
                imputed = ek.impute("y ~ x", data, m=10, rng=seed, **bounds)
                rows.append(imputed.analyse(lambda d: (d.y.mean(), d.y.sem())).tidy().iloc[0])
        estimates = pd.DataFrame(rows)
        hits = list((estimates.lower < truth) & (truth < estimates.upper))
        cells = {"bias in SDs": format_bias(estimates.estimate, truth), "95% cover": format_coverage(hits)}
        table.append({"response": name, "refused": replicates - len(rows)} | cells)
    print(f"The pooled mean after ek.impute, in {replicates} data sets of {n:,}\n")
    print_table(table)


FAR = {
    "normal": (400, lambda rng, x: rng.normal(10 + 1.5 * x, 0.7)),
    "normal, few rows": (60, lambda rng, x: rng.normal(10 + 1.5 * x, 0.7)),
    "rounded": (200, lambda rng, x: np.rint(rng.normal(10 + 1.5 * x, 0.7))),
    "growing spread": (200, lambda rng, x: rng.normal(10 + 1.5 * x, np.exp(0.4 * x))),
    "lognormal": (100, lambda rng, x: rng.lognormal(2.3 + 0.15 * x, 0.07)),
}


def far(replicates):
    """Nearly every value is missing where x is large, so the mean is extrapolated.

    The observed rows barely tell a line from an exponential curve. No estimate is unbiased under both, so only
    coverage has a verdict.
    """

    def slope(frame):
        x = frame.x - frame.x.mean()
        estimate = x @ frame.y / (x @ x)
        return estimate, np.linalg.norm(x * (frame.y - frame.y.mean() - estimate * x)) / (x @ x)

    table = []
    for number, (name, (n, make)) in enumerate(FAR.items()):
        rng, rows = np.random.default_rng([6, number]), []
        many = np.random.default_rng([7, number]).normal(size=4_000_000)
        truth = np.polyfit(many, make(np.random.default_rng([8, number]), many), 1)[0]
        for seed in range(replicates):
            x = rng.normal(size=n)
            data = {"x": x, "y": np.where(rng.logistic(size=n) < 3 * x - 1.5, np.nan, make(rng, x))}
            with suppress(ek.DataError):
                imputed = ek.impute("y ~ x", data, rng=seed)
                rows.append(imputed.analyse(slope).tidy().iloc[0])
        hits = [row.lower < truth < row.upper for row in rows]
        errors = np.array([row.estimate for row in rows]) - truth
        cells = {
            "bias in SDs": format_mean(errors / errors.std(ddof=1), 2),
            "95% cover": format_coverage(hits),
        }
        table.append({"response": name, "rows": n, "refused": replicates - len(rows)} | cells)
    print(f"The pooled slope after ek.impute, in {replicates} data sets\n")
    print_table(table)


def main():
    studies = {terms: 10, groups: 1, intervals: 4, scores: 1, far: 1, imputation: 1}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200)
    parser.add_argument("--only", choices=[study.__name__ for study in studies])
    arguments, _ = parser.parse_known_args()
    warnings.simplefilter("ignore", ek.StatisticalWarning)
    for study, times in studies.items():
        if arguments.only in (None, study.__name__):
            study(times * arguments.cohorts)


if __name__ == "__main__":
    main()
