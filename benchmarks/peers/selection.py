"""ek.copula_selection beside R's GJRM and the Python reference, in CPU time for the whole call.

python -m benchmarks.peers.selection [--skip-slow]

GJRM stops at independence on the paper's model, so agreement means a likelihood at least as high as its own.
"""

import argparse
import copy
import subprocess
import sys

import numpy as np

import epiknot as ek
from benchmarks.additive_data import paper_model, simulate
from benchmarks.measure import has_r, measure_seconds, print_table, run_r
from epiknot.distributions.families import get_family
from epiknot.reference import gamlss as dense
from epiknot.reference import selection as python_reference

GJRM = """
suppressMessages({library(mgcv); library(GJRM)})
ids <- sort(unique(c(e$a, e$b)))
nb <- setNames(lapply(ids, function(i) sort(c(e$b[e$a == i], e$a[e$b == i]))), ids)
d$muni <- factor(d$muni, levels = ids)
d$seen <- as.integer(!is.na(d$menopause))
terms <- paste("~ pregnancy + anov + breastf + s(birth, bs='ps') + s(ipccap, bs='ps') +",
               "s(menarche, bs='ps') + s(muni, bs='mrf', xt=list(nb=nb))")
f <- list(as.formula(paste("seen", terms)), as.formula(paste("menopause", terms)))
time <- cpu(fit <- gjrm(f, data = d, model = "BSS", margins = c("logit", "GU"), copula = "J270"))
result <- list(seconds = time, aic = AIC(fit), theta = mean(fit$theta))
"""
HECKMAN = """
suppressMessages(library(GJRM))
d$seen <- as.integer(!is.na(d$y))
times <- c()
for (i in 1:3) times[i] <- cpu(
  fit <- gjrm(list(seen ~ x + z, y ~ x), data = d, model = "BSS", margins = c("probit", "N")))
result <- list(seconds = min(times), loglik = as.numeric(logLik(fit)))
"""
PEAK = """
import epiknot as ek
from benchmarks.additive_data import paper_model
paper_model(ek.datasets.screening_cohort())
print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0])
"""


def compare_with_peer(rows, target, run_peer):
    cohort = ek.datasets.screening_cohort(rows)
    ours, fit = measure_seconds(lambda: paper_model(cohort))
    # The first imputation from a fit also checks theta's profile, so each run has a fresh copy.
    imputing, _ = measure_seconds(lambda: copy.copy(fit).impute(20, lower="sage", rng=1), repeat=3)
    row = {"rows": f"{rows:,}", "ours (s)": ours, "theta": fit.theta, "20 bounded imputations (s)": imputing}
    peer = dict.fromkeys(["GJRM (s)", "its theta", "its AIC above ours", "ratio"], "not run")
    if run_peer:
        theirs = run_r(GJRM, d=cohort.data, e=cohort.neighbours)
        assert fit.aic < theirs["aic"] + 10, (fit.aic, theirs)
        values = theirs["seconds"], float(theirs["theta"]), theirs["aic"] - fit.aic, theirs["seconds"] / ours
        peer = dict(zip(peer, values, strict=True))
    return row | peer | {"target": target}


def heckman(rows, has_gjrm):
    data = simulate(rows, 31)
    ours, fit = measure_seconds(lambda: ek.copula_selection("y ~ x", data, selection="~ x + z"))

    def reference():
        ones, columns = np.ones((rows, 1)), (data[["x", "z"]], data[["x"]], data[[]], data[[]])
        predictors = [[dense.Term(np.hstack([ones, column_block.to_numpy()]))] for column_block in columns]
        loglik = python_reference.row_loglik(
            data.y.to_numpy(), "probit", get_family("normal"), "gaussian", np.tanh
        )
        return dense.fit(loglik, predictors, np.outer([0.4, 1, -0.5, 0.5], ones))

    slow, want = measure_seconds(reference, repeat=1)
    peers = {"Python reference": {"seconds": slow, "loglik": want.loglik}}
    peers |= {"GJRM": run_r(HECKMAN, d=data)} if has_gjrm else {}
    np.testing.assert_allclose(
        [column_block["loglik"] for column_block in peers.values()], fit.loglik, rtol=1e-6
    )
    return [
        {
            "Heckman's model, rows": f"{rows:,}",
            "peer": name,
            "peer s": column_block["seconds"],
            "ours s": ours,
        }
        | {"ratio": column_block["seconds"] / ours}
        for name, column_block in peers.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-slow", action="store_true", help="leave out GJRM on the full cohort")
    slow, installed = not parser.parse_known_args()[0].skip_slow, has_r("GJRM")
    print_table(
        [compare_with_peer(10_000, 50, installed), compare_with_peer(278_282, 200, installed and slow)]
    )
    print_table([row for rows in (1000, 10_000) for row in heckman(rows, installed)])
    if sys.platform == "linux":
        peak = int(
            subprocess.run([sys.executable, "-c", PEAK], capture_output=True, text=True, check=True).stdout
        )
        print(
            f"Peak memory of a process that makes the full cohort and fits it: {peak / 1024:.0f} MB (target 500)"
        )


if __name__ == "__main__":
    main()
