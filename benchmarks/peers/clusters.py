"""Every call that takes `executor=`, here and on a two-worker Dask cluster, with and without a worker's death.

Run as `python -m benchmarks.peers.clusters`. The tests run the same jobs at a small size.
"""

import os
import tempfile
import time
import warnings
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import epiknot as ek

from ..joint_data import EVENT, MARKER, NAMES, trial
from ..measure import print_table
from ..trend_data import rates


@contextmanager
def two_workers():
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "threads_per_worker": 1}
    # With no dashboard the scheduler still serves its health page, by default on a fixed port.
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        # On a busy machine a dead worker's restart can outlast the default.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"}),
        LocalCluster(n_workers=2, silence_logs=50, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield client


class Deadly(Executor):
    """Ends the worker that first runs the second chunk, and writes its process id to `mark`."""

    def __init__(self, executor, mark):
        self.executor, self.mark, self.count = executor, mark, 0

    def submit(self, call, *arguments):
        self.count += 1
        mark = self.mark if self.count == 2 else None

        def run(*arguments):
            result = call(*arguments)
            if mark is not None and not mark.exists():
                mark.write_text(str(os.getpid()))
                os._exit(1)
            return result

        return self.executor.submit(run, *arguments)


def cohort(size):
    rng = np.random.default_rng(0)
    x, z, error, selection_noise = rng.normal(size=(4, 600 * size))
    is_observed = 0.7 + z + 0.5 * error + selection_noise > 0
    return pd.DataFrame({"x": x, "z": z, "y": np.where(is_observed, 10 + np.sin(x) + error, np.nan)})


def joinpoint(executor, size=1):
    data = rates(6 * size, 25, [12], [-0.02, 0.02])
    fits = ek.joinpoint("rate ~ year", data, by="series", resamples=99 * size, executor=executor)
    return fits.tidy(executor=executor)


def segmented(executor, size=1):
    data = rates(6 * size, 25, [12], [-0.02, 0.02])
    fits = ek.segmented("log(rate) ~ year", data, by="series", resamples=99, executor=executor)
    return fits.tidy(ci="empirical", executor=executor)


def okls(executor, size=1):
    data = rates(6 * size, 25, [12], [-0.02, 0.02])
    return ek.okls("log(rate) ~ year", data, by="series", executor=executor).tidy()


def study(executor, size=1):
    scenarios = [ek.TrendScenario(15, 0, 0.7), ek.TrendScenario(10, 1, 0.7)]
    table = ek.trend_study(scenarios, replicates=2 * size, executor=executor).replicates
    return table.drop(columns="seconds")


def compare_families(executor, size=1):
    families = ["normal", "weibull", "gumbel_min"]
    return ek.compare_families("y ~ s(x)", cohort(size), families, executor=executor).tidy()


def bootstrap(executor, size=1):
    imputed = ek.gamlss("y ~ s(x)", cohort(size)).impute(4, method="bootstrap", rng=1, executor=executor)
    return pd.DataFrame(imputed.values)


def analyse(executor, size=1):
    imputed = ek.gamlss("y ~ x", cohort(size)).impute(4, rng=1)
    return imputed.analyse(lambda data: ek.gamlss("y ~ x", data), executor=executor).tidy()


def compare_copulas(executor, size=1):
    copulas = ["gaussian", "frank"]
    return ek.compare_copulas(
        "y ~ s(x)", cohort(size), copulas, selection="~ x + z", executor=executor
    ).tidy()


def tau_sensitivity(executor, size=1):
    fit = ek.copula_selection("y ~ s(x)", cohort(size), selection="~ x + z", family="normal", copula="frank")
    return fit.sensitivity(
        lambda data: ek.gamlss("y ~ x", data), [0.1, 0.4], m=2, rng=1, executor=executor
    ).tidy()


def pattern_mixture(executor, size=1, method="ml"):
    visits, subjects = trial(150 * min(size, 4), 1, dropout=True)
    fit = ek.joint_model(MARKER, EVENT, visits, subjects, method=method, **NAMES)
    return ek.pattern_mixture(fit, [0, -0.2], m=2, rng=1, executor=executor).tidy()


def bayesian_pattern_mixture(executor, size=1):
    return pattern_mixture(executor, 1, "bayes")


JOBS = [joinpoint, segmented, okls, study, compare_families, bootstrap, analyse]
JOBS += [compare_copulas, tau_sensitivity, pattern_mixture]


def check(job, client, mark):
    row, tables = {"job": job.__name__}, []
    executors = {
        "here": None,
        "Dask": client.get_executor(),
        "a worker dies": Deadly(client.get_executor(), mark),
    }
    for name, executor in executors.items():
        client.wait_for_workers(2, timeout=600)
        started = time.perf_counter()
        tables.append(job(executor, 25))
        row[f"{name}, wall s"] = time.perf_counter() - started
    assert mark.exists()
    return row | {"identical": all(table.equals(tables[0]) for table in tables)}


if __name__ == "__main__":
    warnings.simplefilter("ignore", ek.EpiknotWarning)
    with two_workers() as cluster, tempfile.TemporaryDirectory() as directory:
        rows = [
            check(job, cluster, Path(directory, job.__name__)) for job in [*JOBS, bayesian_pattern_mixture]
        ]
    print_table(rows)
    assert all(row["identical"] for row in rows)
