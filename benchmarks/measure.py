"""Timing, running R, and printing tables, for the peer and calibration scripts."""

import json
import math
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path


def measure_seconds(call, *, repeat=5, clock=time.process_time):
    """The median time of `call` after a warm-up, in CPU seconds over all threads, and its result."""
    result, times = call(), []
    for _ in range(repeat):
        started = clock()
        call()
        times.append(clock() - started)
    return statistics.median(times), result


@cache
def has_r(package):
    """Whether Rscript is on the PATH with this package; says so when it is not."""
    command = ["Rscript", "-e", f"library({package}); library(jsonlite)"]
    results = shutil.which("Rscript") and subprocess.run(command, capture_output=True).returncode == 0
    if not results:
        print(f"Skipped: R with the packages {package} and jsonlite is not installed.")
    return bool(results)


def run_r(code, **frames):
    """Run R on one thread with the frames as variables, and return what the code assigns to `result`.

    In the code, `cpu(expression)` gives the CPU seconds that an expression takes.
    """
    with tempfile.TemporaryDirectory() as directory:
        lines = ["cpu <- function(expression) sum(system.time(expression)[1:2])"]
        for name, frame in frames.items():
            frame.to_csv(Path(directory, f"{name}.csv"), index=False)
            lines.append(f"{name} <- read.csv('{name}.csv')")
        lines += [code, "jsonlite::write_json(result, 'result.json', auto_unbox=TRUE, digits=NA, na='null')"]
        Path(directory, "peer.R").write_text("\n".join(lines))
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            ["Rscript", "peer.R"], cwd=directory, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-2000:])
        return json.loads(Path(directory, "result.json").read_text())


def format_proportion(hits):
    """The share of true values, in percent, with its Monte Carlo error."""
    rate = statistics.fmean(hits)
    return f"{100 * rate:.1f} ± {100 * math.sqrt(rate * (1 - rate) / len(hits)):.1f}"


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table."""
    if not rows:
        return

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return str(value)

    lines = [
        list(rows[0]),
        ["---"] * len(rows[0]),
        *([cell(value) for value in row.values()] for row in rows),
    ]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
