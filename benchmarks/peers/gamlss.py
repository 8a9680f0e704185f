"""ek.gamlss beside R's gamlss, mgcv::bam, survreg and the Python reference, in CPU time for the whole call.

python -m benchmarks.peers.gamlss [--skip-slow]
"""

import argparse
import re
import subprocess
import sys
from functools import partial

import numpy as np

import epiknot as ek
from benchmarks.additive_data import RHS, cohort
from benchmarks.measure import has_r, measure_seconds, print_table, run_r
from epiknot.distributions.families import get_family
from epiknot.reference import gamlss as python_reference

ROWS = 278_282
COMPARED_ROW_COUNT = 2000
BAM = """
suppressMessages(library(mgcv))
ids <- sort(unique(c(e$a, e$b)))
nb <- setNames(lapply(ids, function(i) sort(c(e$b[e$a == i], e$a[e$b == i]))), ids)
d$muni <- factor(d$muni, levels = ids)
f <- {response} ~ pregnancy + anov + breastf + s(birth, bs='ps') + s(ipccap, bs='ps') +
  s(menarche, bs='ps') + s(muni, bs='mrf', xt=list(nb=nb))
times <- c()
for (i in 1:3) times[i] <- cpu(fit <- bam(f, {family}, data = d, discrete = TRUE, drop.unused.levels = FALSE))
predicting <- cpu(predict(fit, d, se.fit = TRUE))
result <- list(seconds = min(times), predicting = predicting, eta = unname(head(fit$linear.predictors, {row_count})))
"""
GAMLSS = """
suppressMessages(library(gamlss))
d$muni <- factor(d$muni)
f <- {response} ~ pregnancy + anov + breastf + pb(birth) + pb(ipccap) + pb(menarche) + random(muni)
time <- cpu(fit <- gamlss(f, family = '{family}', data = d, control = gamlss.control(trace = FALSE)))
result <- list(seconds = time, eta = unname(head(fit$mu.lp, {row_count})))
"""
SURVREG = """
f <- survival::Surv(ifelse(is.na(menopause), sage, menopause), !is.na(menopause)) ~ birth + anov + menarche
times <- c()
for (i in 1:3) times[i] <- cpu(for (j in 1:{runs}) fit <- survival::survreg(f, d)) / {runs}
result <- list(seconds = min(times), loglik = fit$loglik[2])
"""
# Our family, the peer and its family, the shape of the data, the target, whether the peer is slow, and the rows.
JOBS = [
    ("normal", "mgcv", "gaussian", "paper", 2, False),
    ("binomial", "mgcv", "binomial", "paper", 2, False),
    ("normal", "mgcv", "gaussian", "no ties", 2, False),
    ("binomial", "mgcv", "binomial", "no ties", 2, False),
    ("normal", "mgcv", "gaussian", "paper", 2, False, 3000),
    ("gumbel_min", "gamlss", "GU", "paper", 2, False, 3000),
    ("gumbel_min", "gamlss", "GU", "paper", 100, True),
    ("weibull", "gamlss", "WEI", "paper", 100, True),
]


def compare_with_peer(family, peer, their_family, shape, target, slow, rows=ROWS):
    data, neighbours = cohort(rows, shape)
    response = "observed" if family == "binomial" else "menopause"
    data = data.drop(columns="menopause") if family == "binomial" else data.dropna()
    ours, fit_result = measure_seconds(
        partial(ek.gamlss, f"{response} ~ {RHS}", data, family=family, neighbours=neighbours)
    )
    code = (BAM if peer == "mgcv" else GAMLSS).format(
        response=response, family=their_family, row_count=COMPARED_ROW_COUNT
    )
    theirs = run_r(code, d=data, e=neighbours)
    # Agreement is judged on the peer's own model: bam has 10 basis functions, and gamlss has no map.
    same = RHS.replace("mrf(", "re(") if peer == "gamlss" else re.sub(r"\bs\((\w+)", r"s(\1, k=10", RHS)
    fit = ek.gamlss(f"{response} ~ {same}", data, family=family, neighbours=neighbours)
    fitted = fit.predict(data.head(COMPARED_ROW_COUNT), "mu", link=True)
    difference = float(np.sqrt(np.mean(((fitted.estimate - theirs["eta"]) / fitted.se) ** 2)))
    assert difference < 0.5, (
        f"{family}, {shape}: the predictors differ from {peer}'s by {difference:.2f} standard errors."
    )
    job, name = f"{family}, {len(data):,} rows, {shape}", "bam" if peer == "mgcv" else peer
    table = [format_row(job, name, theirs["seconds"], ours, target, difference)]
    if family == "normal":
        table.append(
            format_row(
                "its predictions with SEs",
                name,
                theirs["predicting"],
                measure_seconds(fit_result.predict)[0],
                2,
                difference,
            )
        )
    return table


def format_row(job, peer, theirs, ours, target, difference=""):
    times = {"peer s": theirs, "ours s": ours, "ratio": theirs / ours}
    return {"job": job, "peer": peer} | times | {"target": target, "gap in SEs": difference}


def beside_survreg(rows):
    data, _ = cohort(rows)
    call = partial(ek.gamlss, "menopause ~ birth + anov + menarche", data, family="weibull", lower="sage")
    (ours, fit), theirs = measure_seconds(call), run_r(SURVREG.format(runs=1 + 30_000 // rows), d=data)
    np.testing.assert_allclose(fit.loglik, theirs["loglik"], rtol=1e-8)
    return format_row(f"censored weibull, {rows:,} rows, linear", "survreg", theirs["seconds"], ours, 2)


def beside_reference(rows=3000):
    data, _ = cohort(rows)
    ours, fit = measure_seconds(
        partial(ek.gamlss, "menopause ~ s(birth)", data, family="gumbel_min", lower="sage")
    )

    def dense():
        ones, bounds = python_reference.Term(np.ones((rows, 1))), (data.sage.to_numpy(), np.inf)
        loglik = python_reference.row_loglik(
            get_family("gumbel_min"), data.menopause.to_numpy(), bounds=bounds
        )
        start = np.outer([51, 1.4], np.ones(rows))
        return python_reference.fit(
            loglik, [[ones, python_reference.spline(data.birth.to_numpy(dtype=float))], [ones]], start
        )

    theirs, want = measure_seconds(dense, repeat=1)
    np.testing.assert_allclose(fit.aic, 2 * (want.edf - want.loglik), atol=0.05)
    return format_row(f"censored gumbel_min, {rows:,} rows, a spline", "Python reference", theirs, ours, "")


def peak_megabytes(rows, shape):
    """The peak of a whole process that makes the data and fits them."""
    code = (
        f"import epiknot as ek; from benchmarks.additive_data import RHS, cohort; d, e = cohort({rows}, {shape!r});"
        "ek.gamlss('menopause ~ ' + RHS, d, family='gumbel_min', lower='sage', neighbours=e);"
        "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return int(done.stdout) / 1024 if done.returncode == 0 else "needs Linux"


def growth(shape):
    row = {"censored Gumbel": shape}
    for rows in (ROWS, 10 * ROWS):
        data, neighbours = cohort(rows, shape)
        call = partial(
            ek.gamlss, f"menopause ~ {RHS}", data, family="gumbel_min", lower="sage", neighbours=neighbours
        )
        row |= {
            f"s at {rows:,}": measure_seconds(call, repeat=3)[0],
            f"MB at {rows:,}": peak_megabytes(rows, shape),
        }
    return row | {"growth (target 10)": row[f"s at {10 * ROWS:,}"] / row[f"s at {ROWS:,}"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-slow", action="store_true", help="leave out peer runs of over a minute")
    skip_slow = parser.parse_known_args()[0].skip_slow
    table = [
        row for job in JOBS if not (skip_slow and job[5]) and has_r(job[1]) for row in compare_with_peer(*job)
    ]
    table += [beside_survreg(rows) for rows in (3000, ROWS) if has_r("survival")]
    print_table([*table, beside_reference()])
    print("Memory is the whole process's peak; its target is 400 MB at 278,282 rows.\n")
    print_table([growth(shape) for shape in ("paper", "no ties", "3,000 areas")])


if __name__ == "__main__":
    main()
