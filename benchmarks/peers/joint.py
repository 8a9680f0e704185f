"""ek.joint_model beside JMbayes2, JM and the Python reference, in CPU time, and its cost in large cohorts.

python -m benchmarks.peers.joint [--skip-slow] [--only reference ml pbc2 ageing analysis sizes]

pbc2 is read from the installed peer. JMbayes2 on the ageing cohort takes five minutes and 5 GB.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd

import epiknot as ek
from benchmarks.joint_data import EVENT, MARKER, NAMES, fit_ageing, trial
from benchmarks.measure import has_r, measure_seconds, print_table, run_r
from epiknot.examples.dementia import DELTAS
from epiknot.reference import joint as python_reference

SEEDS = range(1, 6)
PBC = """
L <- with(pbc2, data.frame(id = as.integer(id), year, y = log(serBilir)))
S <- with(pbc2.id, data.frame(id = as.integer(id), years, death = status2, drug = 1 * (drug != 'placebo'), age))
"""
PBC_MIXED = "mixed <- lme(y ~ year, random = ~ year | id, data = L)\n"
PBC_COX = "cox <- coxph(Surv(years, death) ~ drug + age, data = S, x = TRUE)\n"
# JMbayes2 has no lag, so follow-up is moved five years back. Its default step for the slope is too wide.
AGEING = """
L <- merge(L[!is.na(L$score), ], S[c('id', 'male', 'education', 'birth_cohort')]); L <- L[order(L$id, L$age), ]
mixed <- lme(score ~ ns(age, knots = c(55, 70), Boundary.knots = c(25, 100)) + male + education + first +
  birth_cohort + I(first * age), random = ~ I(age - 63) | id, data = L, control = lmeControl(opt = 'optim'))
S$start <- S$entry_age - 5; S$stop <- S$exit_age - 5
cox <- coxph(Surv(start, stop, dementia) ~ male + education, data = S)
time <- cpu(fit <- jm(cox, mixed, time_var = 'age', data_Surv = S, n_iter = 5000, n_burnin = 1000, n_thin = 16,
  functional_forms = ~ value(score) + slope(score, eps = 1e-4), cores = 1))
"""
POSTERIOR = """
draws <- do.call(cbind, lapply(c('betas1', 'gammas', 'alphas', 'sigmas', 'D'), \\(n) do.call(rbind, fit$mcmc[[n]])))
ess <- apply(draws, 2, \\(x) posterior::ess_bulk(matrix(x, ncol = 3)))
result <- list(seconds = time, ess = unname(ess), mean = unname(colMeans(draws)), L = if (nrow(S) < 400) L, S = S)
"""
JM = """
time <- cpu(fit <- jointModel(mixed, cox, timeVar = 'year', method = '{}-PH-aGH'))
ids <- head(S$id[S$years > 5], 10); new <- merge(L[L$id %in% ids & L$year <= 5, ], S)
new <- new[order(new$id, new$year), ]
predicting <- cpu(curves <- survfitJM(fit, new, idVar = 'id', survTimes = 7, last.time = rep(5, 10), M = 200))
result <- list(seconds = time, loglik = fit$logLik, knots = as.list(fit$control$knots), L = L, S = S,
  ids = ids, predicting = predicting, risk = 1 - unname(sapply(curves$summaries, \\(x) x[1, 'Mean'])))
"""
ALONE = """
import json, re, time, epiknot as ek
cohort = ek.datasets.ageing_cohort({people}, rng=1)
call, started = ek.joint_model, time.process_time()
fit = call(visits=cohort.visits, subjects=cohort.subjects, method='{method}', **cohort.model)
seconds = time.process_time() - started
peak = int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) / 1024
print(json.dumps([seconds, peak, fit.converged]))
"""


def fit_pbc(theirs, **options):
    tables = pd.DataFrame(theirs["L"]), pd.DataFrame(theirs["S"])
    event = "Surv(years, death) ~ drug + age + value()"
    return partial(ek.joint_model, "y ~ year", event, *tables, id="id", time="year", **options)


def time_call(call, **options):
    started = time.process_time()
    result = call(**options)
    return time.process_time() - started, result


def sampling(job, call, theirs, target):
    """The worst parameter's bulk ESS a CPU second, our baseline included; ours is the median over seeds."""
    runs = [time_call(call, rng=seed) for seed in SEEDS]
    rate = statistics.median(fit.tidy(baseline=True).ess.min() / cost for cost, fit in runs)
    row = {"job": job, "ours, s": statistics.median(cost for cost, _ in runs), "our ESS/s": rate}
    if theirs is None:
        return row | dict.fromkeys(["JMbayes2, s", "its ESS/s", "ratio", "target", "largest gap, SDs"], "")
    table = call(truncation="conditional").tidy().query("part != 'variance' or term == 'sigma'")
    differences = np.abs(table.estimate - theirs["mean"][: len(table)]) / table.se
    difference, their_rate = (
        differences[np.array(theirs["ess"][: len(table)]) > 100].max(),
        min(theirs["ess"]) / theirs["seconds"],
    )
    row |= {"JMbayes2, s": theirs["seconds"], "its ESS/s": their_rate, "ratio": rate / their_rate}
    return row | {"target": target, "largest gap, SDs": difference}


def maximum_likelihood(baseline):
    theirs = run_r("suppressMessages(library(JM))" + PBC + PBC_MIXED + PBC_COX + JM.format(baseline))
    ours, fit = measure_seconds(
        fit_pbc(theirs, method="ml", baseline=baseline, knots=theirs["knots"] or None)
    )
    gain = fit.loglik - theirs["loglik"]
    assert -0.02 < gain < 0.5, f"{baseline}: the log-likelihoods differ by {gain:.2f}"
    visits, subjects = (pd.DataFrame(theirs[name]).query(f"id in {theirs['ids']}") for name in "LS")
    predicting, table = measure_seconds(
        partial(fit.predict, visits, subjects, landmark=5, times=7, draws=200)
    )
    difference = np.abs(table.risk - theirs["risk"]).max()
    assert difference < 0.05, f"{baseline}: the risks differ by {difference:.2f}"
    return [
        format_row(f"pbc2, ML, {baseline}", ours, "JM", theirs["seconds"], gain),
        format_row(
            f"10 risks from 200 draws, {baseline}", predicting, "JM", theirs["predicting"], difference
        ),
    ]


def format_row(job, ours, peer, theirs, difference):
    return {
        "job": job,
        "ours, s": ours,
        "peer": peer,
        "its s": theirs,
        "ratio": theirs / ours,
        "gap": difference,
    }


def reference():
    """One log-likelihood of 200 people. Ours comes with its gradient."""
    visits, subjects = trial(200, 1, late=3)
    fit = ek.joint_model(MARKER, EVENT, visits, subjects, method="ml", baseline="piecewise", knots=0, **NAMES)
    values = fit.tidy(baseline=True).estimate.to_numpy()

    def person(row):
        def design(t):
            return np.column_stack([t**0, t, row.x * t**0]), np.column_stack([t**0, t])

        person_visits = visits[visits.id == row.id]
        return python_reference.Person(
            person_visits.y.to_numpy(),
            *design(person_visits.t.to_numpy()),
            design,
            row.entry,
            row.exit,
            row.event,
            row,
            [],
        )

    def log_hazard(person, times, path, effects):
        return values[-1] + values[3] * person.covariates.x + values[4] * path(times)

    people = [person(row) for row in subjects.itertuples()]
    parameters = python_reference.Parameters(
        values[:3], fit.sigma, fit.random_covariance.to_numpy(), [log_hazard]
    )
    theirs, total = measure_seconds(
        lambda: sum(
            python_reference.log_likelihood(reference_person, parameters, subjects.entry.min(), 11)
            for reference_person in people
        )
    )
    density = fit.state.posterior.build_likelihood(fit.state.estimate.orders)
    ours, _ = measure_seconds(lambda: [density.evaluate(fit.state.parameters) for _ in range(100)])
    assert abs(fit.loglik - total) < 0.02, f"the log-likelihoods differ by {fit.loglik - total:.3f}"
    return format_row(
        "one log-likelihood, 200 people", ours / 100, "Python reference", theirs, fit.loglik - total
    )


def time_full_analysis(cohort):
    """The paper's 17 fits, in units of the first."""
    rows = []
    for seed in SEEDS[:3]:
        one, fit = time_call(partial(fit_ageing, cohort), rng=seed)
        rest, study = time_call(
            partial(ek.pattern_mixture, fit, DELTAS), pattern="pattern", m=5, floor=0, rng=seed
        )
        row = {"seed": seed, "one fit, s": one, "17 fits, s": one + rest, "ratio": (one + rest) / one}
        rows.append(row | {"target, at most": 8, "least pooled ESS": study.tidy().ess.min()})
    return rows


def alone(people, method):
    """One fit in a fresh process, whose peak memory includes Python and the data."""
    code = ALONE.format(people=people, method=method)
    cost, peak, converged = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    row = {"people": people, "method": method, "CPU s": cost, "ms a person": 1000 * cost / people}
    return row | {"peak MB": peak, "converged": converged}


def show_sampling(row):
    print_table([row])
    assert (row["largest gap, SDs"] or 0) < 0.6, "the posterior means differ"


def main():
    jobs = ["reference", "ml", "pbc2", "ageing", "analysis", "sizes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-slow", action="store_true")
    parser.add_argument("--only", nargs="+", default=jobs)
    options, cohort = parser.parse_known_args()[0], ek.datasets.ageing_cohort(4331, rng=1)
    slow, library = not options.skip_slow, "suppressMessages(library(JMbayes2))"
    if "reference" in options.only:
        print_table([reference()])
    if "ml" in options.only and has_r("JM"):
        print_table([row for baseline in ("weibull", "piecewise") for row in maximum_likelihood(baseline)])
    if "pbc2" in options.only and has_r("JMbayes2") and has_r("posterior"):
        call = "time <- cpu(fit <- jm(cox, mixed, time_var = 'year', data_Surv = S, cores = 1))"
        theirs = run_r(library + PBC + PBC_MIXED + PBC_COX + call + POSTERIOR)
        show_sampling(sampling("pbc2", fit_pbc(theirs), theirs, 50))
    if "analysis" in options.only:
        print_table(time_full_analysis(cohort))
    if "sizes" in options.only and sys.platform == "linux":
        sizes = (4331, 30_000, 150_000) if slow else (4331, 30_000)
        print_table([alone(people, method) for method in ("bayes", "ml") for people in sizes])
    if "ageing" in options.only:
        runs_peer = slow and has_r("JMbayes2") and has_r("posterior")
        theirs = (
            run_r(library + AGEING + POSTERIOR, L=cohort.visits, S=cohort.subjects) if runs_peer else None
        )
        show_sampling(sampling("ageing, 4,331", partial(fit_ageing, cohort), theirs, 5000))


if __name__ == "__main__":
    main()
