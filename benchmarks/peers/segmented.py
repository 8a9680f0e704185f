"""Segmented regression and OKLS beside R's segmented, pwlf and the Python reference."""

import argparse
import importlib.util
import time
from functools import partial

import numpy as np
import pandas as pd

import epiknot as ek
from epiknot.reference.segmented import Series

from ..measure import has_r, measure_seconds, print_table, run_r
from ..trend_data import long_series, study_series

SIZES = [(10, 1), (25, 3), (50, 5)]
R_LOOP_OVER_SERIES = """suppressMessages(library(segmented)); time <- c(); sse <- c()
for (g in c(list(d[d$replicate == 0, ])[nrow(d) < 1e5], split(d, d$replicate))) {{ set.seed(1)
  time <- c(time, cpu(f <- suppressWarnings(try({call}, silent=TRUE))))
  sse <- c(sse, if (inherits(f, "try-error")) NA else deviance(f)) }}
count <- length(unique(d$replicate)); result <- list(time=I(tail(time, count)), sse=I(tail(sse, count)))"""


def in_r(call, data):
    result = run_r(R_LOOP_OVER_SERIES.format(call=call), d=data)
    return np.array(result["time"]), np.array(result["sse"], dtype=float)


def fit_all_series(fit, data):
    """The seconds and the deviance of a function of one series."""
    return np.array(
        [measure_seconds(partial(fit, rows), repeat=3) for _, rows in data.groupby("replicate")]
    ).T


def row(job, peer, ours, theirs, target="", *, same_model=True):
    (our_time, our_sse), (their_time, their_sse) = ours, theirs
    accuracy = ""
    if same_model:
        assert not (our_sse > their_sse * (1 + 1e-8)).any() or peer != "segmented", f"R fits better: {job}"
        worse, better = np.sum(~(their_sse <= our_sse * 1.01)), np.sum(our_sse > their_sse * (1 + 1e-8))
        accuracy = f"{worse} / {better} of {len(our_sse)}"
    times = {"epiknot s": np.median(our_time), "peer s": np.median(their_time)}
    ratio = {"ratio": times["peer s"] / times["epiknot s"], "target": target}
    return {"job": job, "peer": peer} | times | ratio | {"peer over 1% worse / better": accuracy}


def with_pwlf(method, knots, rows):
    import pwlf

    np.random.seed(0)  # noqa: NPY002
    model, started = pwlf.PiecewiseLinFit(rows.x.to_numpy(), rows.y.to_numpy()), time.process_time()
    getattr(model, method)(knots + 1)
    return time.process_time() - started, model.ssr


def small_rows():
    for n, knots in SIZES:
        data, job = study_series(n, knots), f"n = {n}, {knots} knots"
        ours = fit_all_series(
            lambda rows, knots=knots: ek.segmented("y ~ x", rows, n_knots=knots).deviance, data
        )
        if has_r("segmented"):
            yield row(job, "segmented", ours, in_r(f"segmented(lm(y ~ x, g), ~x, npsi={knots})", data), 30)
        for method in ("fitfast", "fit") if importlib.util.find_spec("pwlf") else ():
            theirs = np.array([with_pwlf(method, knots, rows) for _, rows in data.groupby("replicate")]).T
            yield row(job, f"pwlf {method}", ours, theirs)


def large_rows(skip_slow):
    for n, target in [(10_000, ""), (1_000_000, 100)][: 1 if skip_slow else 2]:
        data = long_series(n).assign(replicate=0)
        ours = fit_all_series(lambda rows: ek.segmented("y ~ x", rows, n_knots=3).deviance, data)
        theirs = in_r("segmented(lm(y ~ x, g), ~x, npsi=3)", data[["replicate", "x", "y"]])
        yield row(f"n = {n:,}, 3 knots", "segmented", ours, theirs, target)
    for n, count in [(200, 10), (10_000, 3)]:
        data = pd.concat([long_series(n, seed).assign(replicate=seed) for seed in range(count)])
        model = {"family": "poisson", "exposure": "pop", "n_knots": 3}
        ours = fit_all_series(
            lambda rows, model=model: ek.segmented("count ~ x + z + sex", rows, **model).deviance, data
        )
        call = "segmented(glm(count ~ x + z + sex + offset(log(pop)), poisson, g), ~x, npsi=3)"
        yield row(f"Poisson with covariates, n = {n:,}, 3 knots", "segmented", ours, in_r(call, data), 20)


def selection_rows():
    data = study_series(50, 5)
    if has_r("segmented"):
        ours = fit_all_series(lambda rows: ek.okls("y ~ x", rows, test="wald").deviance, data)
        theirs = in_r("selgmented(lm(y ~ x, g), ~x, Kmax=7, type='bic', msg=FALSE)", data)
        yield row("OKLS with Wald tests, n = 50", "selgmented", ours, theirs, 10, same_model=False)
    for trend, data in [("5 knots", study_series(50, 5)), ("a line", study_series(50, 0))]:
        ours = fit_all_series(lambda rows: ek.okls("y ~ x", rows).deviance, data)
        options = {"log": False, "selection": "permutation", "max_knots": 5}
        theirs = fit_all_series(
            lambda rows, options=options: ek.joinpoint("y ~ x", rows, **options).deviance, data
        )
        yield row(
            f"default OKLS, n = 50, {trend}", "our joinpoint, up to 5", ours, theirs, 1, same_model=False
        )


def reference_row():
    data = study_series(25, 3).query("replicate < 4")
    ours = fit_all_series(lambda rows: ek.segmented("y ~ x", rows, n_knots=3).deviance, data)

    def python_reference(rows):
        return Series.plain(rows.x.to_numpy(), rows.y.to_numpy()).multi_start(3, np.random.default_rng(0))[1]

    return row("n = 25, 3 knots", "Python reference", ours, fit_all_series(python_reference, data))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-slow", action="store_true")
    skip_slow = parser.parse_known_args()[0].skip_slow
    large = large_rows(skip_slow) if has_r("segmented") else []
    print_table([*small_rows(), *large, *selection_rows(), reference_row()])


if __name__ == "__main__":
    main()
