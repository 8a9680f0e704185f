"""Bias, coverage and level of the joint model, of its predictions, and of pattern-mixture imputation.

python -m benchmarks.calibration.joint [--only entry dropout at_random ageing] [--replicates 200]
"""

import argparse
import warnings

import numpy as np
import pandas as pd

import epiknot as ek
from benchmarks.joint_data import BASELINE, EVENT, MARKER, NAMES, TRUTH, fit_ageing, trial, true_risk
from benchmarks.measure import format_proportion, print_table
from benchmarks.verdicts import format_bias, format_coverage, format_level

LAG, LANDMARK, AHEAD, NEWCOMERS = 2, 6, 9, 5
DELTA = -0.8
# The default, and the paper's number of imputations with the true patterns.
STUDIES = {
    "ML, m=20, derived patterns": ("ml", {}),
    "Bayes, m=5": ("bayes", {"m": 5, "pattern": "stays"}),
}


def find_covering_rows(rows):
    return ((rows.lower < rows.truth) & (rows.truth < rows.upper)).to_list()


def report(tables, comparisons=()):
    """A row a term, with the bias and coverage of each fit. The `comparisons` are not defaults, and get no verdict."""
    rows = []
    for (part, term), term_rows in pd.concat(tables).groupby(["part", "term"], sort=False):
        rows.append({"term": f"{part}: {term}"})
        for fit, fit_rows in term_rows.groupby("fit", sort=False):
            errors = fit_rows.estimate - fit_rows.truth
            if fit in comparisons:
                rows[-1][f"{fit}: coverage"] = format_proportion(find_covering_rows(fit_rows))
            else:
                rows[-1] |= {
                    f"{fit}: bias": format_bias(errors, 0),
                    f"{fit}: coverage": format_coverage(find_covering_rows(fit_rows)),
                }
    print_table(rows)


def predictions(fit, visits, subjects):
    """The marker and the risk of new people, beside those of their true random effects."""
    table = fit.predict(visits, subjects, landmark=LANDMARK, times=AHEAD)
    truths = {
        "marker": subjects.true_level + AHEAD * subjects.true_slope,
        "risk": true_risk(subjects, LANDMARK, AHEAD, LAG),
    }
    return [
        table[[name, f"{name}_lower", f"{name}_upper"]]
        .set_axis(["estimate", "lower", "upper"], axis=1)
        .assign(part="prediction", term=name, truth=truth.to_numpy())
        for name, truth in truths.items()
    ]


def entry(replicates):
    """A lag, entry spread over a time in which many have their event, and a covariate z with no effect."""
    truth = pd.Series(TRUTH).rename_axis(["part", "term"]).reset_index(name="truth")
    event, tables, rejected = EVENT.replace("value()", f"value(lag={LAG}) + z"), [], {"Bayes": [], "ML": []}
    for seed in range(replicates):
        data = trial(500, 2000 + seed, late=8, lag=LAG)
        visits, subjects = trial(100, 20_000 + seed, late=LANDMARK, lag=LAG)
        subjects = subjects[subjects.exit > LANDMARK][:NEWCOMERS]
        for name, rejections in rejected.items():
            fit = ek.joint_model(MARKER, event, *data, method=name.lower(), rng=seed, **NAMES)
            table = fit.tidy()
            # The hazard is on the log scale, where its error is symmetric.
            baseline = np.log(fit.baseline_hazard([LANDMARK])[["hazard", "lower", "upper"]])
            baseline = baseline.rename(columns={"hazard": "estimate"})
            results = [
                truth.merge(table),
                baseline.assign(part="baseline", term="log hazard", truth=BASELINE),
            ]
            results += predictions(fit, visits[visits.id.isin(subjects.id)], subjects)
            tables.append(pd.concat(results).assign(fit=name))
            rejections.append(not find_covering_rows(table[table.term == "z"].assign(truth=0))[0])
        fit = ek.joint_model(MARKER, event, *data, method="ml", truncation="conditional", **NAMES)
        tables.append(truth.merge(fit.tidy()).assign(fit="conditional"))
    print(
        f"Trial with late entry and a lag: {replicates} cohorts of 500, and {NEWCOMERS} new people for each\n"
    )
    report([table for table in tables if table.fit.iloc[0] != "conditional"])
    report([table for table in tables if table.fit.iloc[0] == "conditional"], ["conditional"])
    print_table(
        [
            {"fit": name, "level for a null covariate, %": format_level(rejections)}
            for name, rejections in rejected.items()
        ]
    )


def complete_fit(visits, subjects):
    return ek.joint_model(
        MARKER, EVENT, visits.assign(y=visits.true_y), subjects, method="ml", **NAMES
    ).tidy()


def dropout(replicates):
    """Pooled estimates with the true delta. Their truth is the fit to a huge cohort with nothing deleted."""
    huge = complete_fit(*trial(100_000, 2999, dropout=True, delta=DELTA))
    truth, tables, inside = huge[["part", "term"]].assign(truth=huge.estimate), [], []
    for seed in range(replicates):
        visits, subjects = trial(500, 3000 + seed, dropout=True, delta=DELTA)
        tables.append(truth.merge(complete_fit(visits, subjects)).assign(fit="before deletion"))
        for name, (method, options) in STUDIES.items():
            fit = ek.joint_model(MARKER, EVENT, visits, subjects, method=method, rng=seed, **NAMES)
            study = ek.pattern_mixture(fit, {"true": DELTA}, rng=seed, **options)
            tables.append(truth.merge(study.tidy().query("scenario == 'true'")).assign(fit=name))
            if not options:
                values, deleted = study.imputed["true"].values, study.missed.true_y.to_numpy()
                inside.append((values[:, 0].min() < deleted[0]) & (deleted[0] < values[:, 0].max()))
        tables.append(truth.merge(fit.tidy()).assign(fit="observed only"))
    print(f"Pattern-mixture trial with the true delta: {replicates} cohorts of 500\n")
    report(tables, ["before deletion", "observed only"])
    print(
        f"A deleted value within the range of its 20 imputations (90.5% expected): {format_coverage(inside, 19 / 21)}\n"
    )


def at_random(replicates):
    """A fifth drop out at each visit, whatever their marker. Those seen once are merged with those seen twice."""
    truth, tables = pd.Series(TRUTH).rename_axis(["part", "term"]).reset_index(name="truth"), []
    for seed in range(replicates):
        visits, subjects = trial(500, 4000 + seed)
        leaves = (np.random.default_rng([1, seed]).random(len(visits)) < 0.2) & (visits.t > 0)
        visits["y"] = visits.y.mask(leaves.groupby(visits.id).cummax())
        fit = ek.joint_model(MARKER, EVENT, visits, subjects, method="ml", **NAMES)
        study = ek.pattern_mixture(fit, {"none": 0}, rng=seed)
        tables.append(truth.merge(study.tidy().query("scenario == 'none'")).assign(fit="ML, delta 0"))
    print(f"Dropout completely at random: {replicates} cohorts of 500\n")
    report(tables)


def ageing(replicates):
    """The default fit of the ageing cohort, with delayed entry and a lagged value and slope."""
    tables, converged = [], []
    for seed in range(replicates):
        cohort = ek.datasets.ageing_cohort(1000, rng=1000 + seed)
        fit = fit_ageing(cohort, rng=seed)
        tables.append(cohort.truth.merge(fit.tidy()).assign(fit="Bayes"))
        converged.append(fit.converged)
    print(f"Ageing cohort: {replicates} cohorts of 1,000; converged: {format_proportion(converged)}%\n")
    report(tables)


def main():
    studies = {study.__name__: study for study in (entry, dropout, at_random, ageing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(studies))
    parser.add_argument("--replicates", type=int, default=200)
    options, _ = parser.parse_known_args()
    warnings.simplefilter("default", ek.EpiknotWarning)
    for name, study in studies.items():
        if name in options.only:
            study(options.replicates)


if __name__ == "__main__":
    main()
