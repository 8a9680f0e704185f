"""The readers, standardisation, reports and the command."""

import tempfile
from functools import cache, partial
from pathlib import Path

import epiknot as ek

from ..files_data import BY_AGE, COLUMNS, WRITERS, counties, deaths_by_age, run_command
from . import job

READERS = {"wonder.txt": "read_wonder", "seerstat.txt": "read_seerstat", "gbd.csv": "read_gbd"}


@cache
def _scratch():
    return tempfile.TemporaryDirectory()


def write_input_file(name, rows):
    path = Path(_scratch().name, f"{rows}-{name}")
    if not path.exists():
        WRITERS[name](counties(rows // 25, seed=21), path)
    return path


def build_read_call(name, rows):
    return partial(getattr(ek, READERS.get(name, "read_table")), write_input_file(name, rows))


for _name in WRITERS:
    _typical_size = 5000 if _name.endswith("xlsx") else 50_000
    globals()[f"read_{_name.replace('.', '_')}"] = job(100, _typical_size)(partial(build_read_call, _name))


@job(10, 200, "columns")
def read_wide_csv(columns):
    path, data = Path(_scratch().name, "wide.csv"), counties(20, seed=22)
    data[["rate"] * columns].set_axis([f"rate {n}" for n in range(columns)], axis=1).to_csv(path, index=False)
    return partial(ek.read_table, path)


@job(25, 20_000, "rates")
def age_standardise(count):
    return partial(ek.age_standardise, deaths_by_age(count, seed=23), **BY_AGE, standard="us2000")


@job(1, 10, "calls")
def standard_population(calls):
    return lambda: [ek.standard_population("who") for _ in range(calls)]


@job(25, 50_000)
def command(rows):
    return partial(run_command, write_input_file("clean.csv", rows), *COLUMNS, "--ci", "parametric")


def report(series, figures):
    fit = ek.joinpoint("rate ~ year", counties(series, seed=24), se="se", by="series")
    return partial(ek.write_report, fit, Path(_scratch().name, "out"), ci="parametric", figures=figures)


@job(1, 1000, "series")
def report_tables(series):
    return report(series, 0)


@job(1, 2, "series")
def report_figures(series):
    return report(series, series)
