"""The readers beside pandas, start-up beside NumPy's, and the command beside a script that reads and fits.

Run as `python -m benchmarks.peers.files`. `--skip-slow` leaves out the resampled intervals.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow.csv
import pyarrow.parquet

import epiknot as ek

from ..files_data import COLUMNS, WRITERS, counties, run_command
from ..measure import measure_seconds, print_table

LAYOUTS = {
    "clean.csv": {},
    "european.csv": {"sep": ";", "decimal": ","},
    "wonder.txt": {"sep": "\t", "na_values": "Unreliable", "low_memory": False},
}
SCRIPT = """
import sys, pandas as pd, epiknot as ek
fits = ek.joinpoint("rate ~ year", pd.read_csv(sys.argv[1]), se="se", by="series")
if sys.argv[2:]:
    fits.segments(ci=sys.argv[2])
"""


def process_seconds(*arguments, repeat=7):
    def children():
        times = os.times()
        return times.children_user + times.children_system

    run = partial(
        subprocess.run, [sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    if repeat:
        return measure_seconds(run, repeat=repeat, clock=children)[0]
    started = children()
    run()
    return children() - started


def row(job, ours, baseline, theirs, target=""):
    ratio = {"ours / baseline": ours / theirs, "target": target}
    return {"job": job, "ours, s": ours, "baseline": baseline, "baseline, s": theirs} | ratio


def start_up():
    numpy = process_seconds("-c", "import numpy")
    jobs = {"import epiknot": ["-c", "import epiknot"], "epiknot --help": ["-m", "epiknot", "--help"]}
    return [
        row(job, process_seconds(*words), "import numpy", numpy, "about 1") for job, words in jobs.items()
    ]


def file_to_tables(directory, data, skip_slow):
    path, out = directory / "rates.csv", directory / "out"
    data.to_csv(path, index=False)
    command, quick = ["-m", "epiknot", "trend", path, *COLUMNS], ["--ci", "parametric"]
    script, name = process_seconds("-c", SCRIPT, path), "read_csv and fit"
    rows = [
        row("command, parametric", process_seconds(*command, *quick), name, script, "at most 2"),
        row(
            "the same with --out", process_seconds(*command, *quick, "--out", out), name, script, "at most 2"
        ),
    ]
    inside, fits = measure_seconds(
        lambda: ek.joinpoint("rate ~ year", pd.read_csv(path), se="se", by="series")
    )
    results = pd.read_csv(out / "segments.csv").sort_values(["series", "start"], ignore_index=True)
    pd.testing.assert_frame_equal(results, fits.segments(ci="parametric"), check_dtype=False)
    for job, more in (("command without start-up", []), ("the same with --out", ["--out", out])):
        rows.append(
            row(job, measure_seconds(partial(run_command, path, *COLUMNS, *quick, *more))[0], name, inside)
        )
    if not skip_slow:
        ours = process_seconds(*command, "--out", out, repeat=0)
        script = process_seconds("-c", SCRIPT, path, "empirical", repeat=0)
        rows.append(
            row("command, empirical, --out", ours, "read_csv, fit and segments()", script, "at most 2")
        )
    return rows


def with_arrow(path):
    """The parser under ours, told the layout, up to a frame."""
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path, use_threads=False).to_pandas(use_threads=False)
    layout = LAYOUTS[path.name]
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=layout.get("sep", ","), invalid_row_handler=lambda _: "skip"),
        pyarrow.csv.ConvertOptions(decimal_point=layout.get("decimal", "."), null_values=["", "Unreliable"]),
    ).to_pandas(use_threads=False)


def reading(directory, data, name):
    path, layout = directory / name, LAYOUTS.get(name)
    WRITERS[name](data, path)
    with warnings.catch_warnings(action="ignore", category=ek.DataWarning):
        ours, results = measure_seconds(partial(ek.read_table, path))
    peer = {".parquet": pd.read_parquet, ".xlsx": partial(pd.read_excel, engine="calamine")}.get(path.suffix)
    theirs, expected = measure_seconds(partial(peer or pd.read_csv, path, **layout or {}))
    expected = expected.iloc[: len(data), -2:]
    pd.testing.assert_frame_equal(
        results[list(expected)].where(expected.notna()), expected, check_dtype=False
    )
    timed = {
        "file": name,
        "rows": f"{len(data):,}",
        "ours, ms": 1000 * ours,
        "pandas / ours (target 2)": theirs / ours,
    }
    arrow = "" if path.suffix == ".xlsx" else theirs / measure_seconds(partial(with_arrow, path))[0]
    finding = ""
    if layout is not None and len(data) < 100_000:
        options = {key: value for key, value in layout.items() if key != "low_memory"} | {"sep": None}
        finding = measure_seconds(partial(pd.read_csv, path, engine="python", **options), repeat=1)[0] / ours
    return timed | {"pandas / Arrow alone": arrow, "pandas finding the delimiter / ours": finding}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-slow", action="store_true")
    skip_slow = parser.parse_known_args()[0].skip_slow
    print("CPU time; synthetic series of 25 years. pandas and Arrow are told the layout.\n")
    with tempfile.TemporaryDirectory() as temporary:
        directory, typical, large = Path(temporary), counties(3000), counties(30_000)
        rows = [
            reading(directory, data, name)
            for name in (*LAYOUTS, "table.parquet")
            for data in (typical, large)
        ]
        print_table([*rows, reading(directory, typical[:25_000], "table.xlsx")])
        print_table([*start_up(), *file_to_tables(directory, typical, skip_slow)])


if __name__ == "__main__":
    main()
