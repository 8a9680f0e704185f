"""Every job at each size: CPU time, cores in use, added memory, and growth from typical to tenfold."""

import argparse
import ctypes
import gc
import sys
import time
import warnings
from pathlib import Path

import matplotlib

import epiknot as ek

from .jobs import SIZES, jobs
from .measure import measure_seconds, print_table

_ENOUGH_SECONDS, _LONG_SECONDS = 0.3, 2


def _megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def added_memory(call):
    """Runs the call, and returns how far the process grew at its peak, in MB. Only Linux can say."""
    if sys.platform != "linux":
        call()
        return float("nan")
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS")
    call()
    return _megabytes("VmHWM") - before


def measure(call):
    """CPU and elapsed seconds of the quickest run, and the first run's added memory. A long call runs once."""
    runs = []

    def timed():
        started = time.process_time(), time.perf_counter()
        call()
        runs.append((time.process_time() - started[0], time.perf_counter() - started[1]))

    memory = added_memory(timed)
    # The first run also pays for fresh pages of memory.
    if runs[0][1] < _LONG_SECONDS:
        timed()
    while len(runs) < 5 and sum(elapsed for _, elapsed in runs) < _ENOUGH_SECONDS:
        timed()
    return (*min(runs), memory)


def survey(name, job, sizes):
    job.prepare(job.small)()
    results = {size: measure(job.prepare(job.size(size))) for size in sizes}
    row = {"job": name, "small, typical": f"{job.small:,}, {job.typical:,} {job.unit}"}
    row |= {f"{size} ms": 1000 * results[size][0] for size in sizes}
    cpu, elapsed, memory = results[sizes[-1]]
    row |= {"cores": round(cpu / elapsed, 1), "MB": round(memory)}
    if "tenfold" in results:
        row["growth / need"] = round(cpu / results["typical"][0] / job.growth, 2)
    return row


def thread_gain(name, job):
    row, call = {"job": name}, job.prepare(job.typical)
    for label, count in {"1 thread, ms": 1, "all threads, ms": ek.get_threads()}.items():
        with ek.threads(count):
            row[label] = 1000 * measure_seconds(call, repeat=5, clock=time.perf_counter)[0]
    return row | {"gain": row["1 thread, ms"] / row["all threads, ms"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of jobs, such as an area")
    parser.add_argument("--skip-slow", action="store_true", help="leave out the tenfold size")
    parser.add_argument(
        "--threads", action="store_true", help="give the gain from threads at the typical size instead"
    )
    options = parser.parse_args()
    matplotlib.use("Agg")
    warnings.simplefilter("ignore", ek.EpiknotWarning)
    selected = {name: job for name, job in jobs().items() if any(part in name for part in options.only)}
    if options.threads:
        print_table([thread_gain(name, job) for name, job in selected.items()])
        return
    rows = []
    for name, job in selected.items():
        rows.append(survey(name, job, SIZES[:2] if options.skip_slow else SIZES))
        print(*rows[-1].values(), file=sys.stderr)
    print_table(sorted(rows, key=lambda row: -row["typical ms"]))


if __name__ == "__main__":
    main()
