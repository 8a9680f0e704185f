"""Standardisation and the readers' limits."""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd

import epiknot as ek
from epiknot.frames import as_frame, get_label
from tests.robustness.calls import Call, Limit

AGES = ["<15", "15-44", "45-64", "65+"]


def deaths():
    """Synthetic deaths by sex, year and age."""
    rng = np.random.default_rng(7)
    data = pd.MultiIndex.from_product([["F", "M"], [2000, 2001, 2002], AGES], names=["sex", "year", "age"])
    return data.to_frame(index=False).assign(deaths=rng.poisson(30, 24), pop=rng.uniform(1e4, 9e4, 24))


def standardise(n, data, standard="who"):
    columns = {"count": n("deaths"), "population": n("pop"), "age": n("age"), "by": [n("sex"), n("year")]}
    return ek.age_standardise(data, **columns, standard=standard).iloc[:, 2:]


def with_weights():
    return {"data": deaths(), "standard": pd.DataFrame({"group": AGES, "weight": [18.0, 39, 26, 17]})}


def standardise_with_custom_standard(n, data, standard):
    table = as_frame(standard)
    return standardise(n, data, table[[get_label(table, n("group")), get_label(table, n("weight"))]])


CALLS = [
    Call(
        "age_standardise",
        lambda: {"data": deaths()},
        standardise,
        retained_when_missing=("deaths", "pop"),
        rtol=1e-12,
    ),
    Call(
        "own standard",
        with_weights,
        standardise_with_custom_standard,
        retained_when_missing=("deaths", "pop"),
        rtol=1e-12,
    ),
]


def read(name, write):
    def exceed():
        with tempfile.TemporaryDirectory() as directory:
            write(Path(directory, name))
            ek.read_table(Path(directory, name))

    return exceed


def write_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(2**30 + 1)


def far_corner(path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(path)


LIMITS = [
    Limit("bytes", read("large.csv", write_sparse_file)),
    Limit(
        "unpacked bytes",
        read("large.csv.gz", lambda path: path.write_bytes(gzip.compress(b"0" * 2**20) * 1025)),
    ),
    Limit("columns", read("wide.csv", lambda path: path.write_text("a," * 20_001 + "\n"))),
    Limit("cells", read("titled.csv", lambda path: path.write_text("a," * 9_999 + "\n" + "1,2\n" * 60_000))),
    Limit("workbook cells", read("stray.xlsx", far_corner)),
]
