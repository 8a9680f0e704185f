"""Generated and corrupt input to each parser gives the correct result or an EpiknotError.

`EPIKNOT_EXAMPLES=20 pytest tests/readers/test_fuzzing.py` tries twenty times as many examples.
"""

import contextlib
import csv
import io
import math
import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import epiknot as ek
from epiknot.cli import main
from epiknot.rates import age_groups
from tests.readers.test_exports import CODED, DICTIONARY, WONDER

pytestmark = pytest.mark.filterwarnings("ignore::epiknot.errors.DataWarning")
GBD = "measure,location,year,val,upper,lower\nDeaths,A,1990,10.5,13.9,6.1\nDeaths,A,1991,11.5,14.9,7.1\n"
LIMITS = "".join(f"\tAge Adjusted Rate {side} 95% Confidence Interval" for side in ("Lower", "Upper"))
ADJUSTED = f"Notes\tYear\tYear Code\tAge Adjusted Rate{LIMITS}\n\t2000\t2000\tUnreliable\t0.9\t3.2\n---\n"
TOKENS = [
    *',;\t"\n\r .-%\0\x01\\|=[]#^~é\u2212\xa0٣',
    *[
        "",
        "y",
        "0",
        "1",
        "23",
        "1e999",
        "9" * 30,
        "2020-01",
        "31/12/1999",
        "0000-00-00",
        "9999-12-31",
        "May 2020",
    ],
    *[
        "Total",
        "Notes",
        "Year",
        "Year Code",
        "---",
        "Unreliable",
        "Suppressed",
        "Count",
        "Population",
        "se",
        "inf",
    ],
]
token_strings = st.lists(st.sampled_from(TOKENS), max_size=3).map("".join)


def limit_examples(count):
    return settings(max_examples=count * int(os.environ.get("EPIKNOT_EXAMPLES", 1)))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


@st.composite
def corrupt_text(draw, text):
    """Replace or repeat up to three characters, cells or lines of the text."""
    for _ in range(draw(st.integers(1, 3))):
        separator = draw(st.sampled_from(["", "\n", *(mark for mark in "\t,=" if mark in text)]))
        parts = text.split(separator) if separator else list(text) or [""]
        index = draw(st.integers(0, len(parts) - 1))
        parts[index : index + draw(st.integers(0, 2))] = [draw(token_strings | st.sampled_from(parts))]
        text = separator.join(parts)
    return text


def assert_valid_or_rejected(path, **options):
    with contextlib.suppress(ek.EpiknotError):
        frame = ek.read_table(path, **options)
        assert len(frame) > 0
        assert frame.columns.is_unique


@limit_examples(120)
@given(
    rows=st.lists(
        st.tuples(st.text("ab ,;\"|é'", max_size=5), st.none() | st.integers(-(10**8), 10**8)),
        min_size=1,
        max_size=5,
    ),
    copies=st.sampled_from([1, 250]),
    decimals=st.integers(0, 4),
    marks=st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", " "), (".", "'")]),
    missing_marker=st.sampled_from(["", "NA", "Suppressed", "#DIV/0!"]),
    title=st.sampled_from(["", "Synthetic rates\n\n"]),
    layout=st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;\t|"),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
        }
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
)
def test_any_layout_is_parsed_correctly_or_rejected(
    directory, rows, copies, decimals, marks, missing_marker, title, layout, encoding
):
    # Copies of the first row put the others beyond the top of the file.
    rows = rows[:1] * copies + rows[1:]
    values = [math.nan if digits is None else digits / 10**decimals for _, digits in rows]
    spelling = {ord("."): marks[0], ord(","): marks[1]}
    cells = [
        missing_marker if math.isnan(value) else f"{value:,.{decimals}f}".translate(spelling)
        for value in values
    ]
    text = io.StringIO()
    lines = [[f"x{label}", 2000, cell] for (label, _), cell in zip(rows, cells, strict=True)]
    csv.writer(text, **layout).writerows([["area", "year", "y"], *lines])
    (directory / "table.csv").write_bytes((title + text.getvalue()).encode(encoding))

    def assert_parsed(**options):
        actual = ek.read_table(directory / "table.csv", labels="area", numbers=["year", "y"], **options)
        assert actual.area.tolist() == [" ".join(line[0].split()) for line in lines]
        np.testing.assert_array_equal(actual.y, values)

    assert_parsed(decimal=marks[0], delimiter=layout["delimiter"])
    # Points that all mark thousands look just like rates with three decimals, and are read as those.
    if marks != (",", ".") or decimals:
        with contextlib.suppress(ek.DataError):
            assert_parsed()


@limit_examples(150)
@given(st.sampled_from(["", "y,a\n", "Notes\tYear\tYear Code\ty\n"]), st.lists(token_strings, max_size=12))
def test_any_text(directory, header, parts):
    (directory / "text.csv").write_bytes((header + "".join(parts)).encode())
    for options in ({}, {"numbers": "y"}):
        assert_valid_or_rejected(directory / "text.csv", **options)


@limit_examples(200)
@given(st.one_of(*map(corrupt_text, (WONDER, ADJUSTED, GBD))))
def test_corrupt_exports(directory, text):
    (directory / "export.txt").write_bytes(text.encode())
    assert_valid_or_rejected(directory / "export.txt")


@limit_examples(120)
@given(
    st.tuples(corrupt_text(CODED), st.just(DICTIONARY)) | st.tuples(st.just(CODED), corrupt_text(DICTIONARY))
)
def test_corrupt_seerstat_files(directory, texts):
    for name, text in zip(("rates.txt", "rates.dic"), texts, strict=True):
        (directory / name).write_bytes(text.encode())
    for name in ("rates.txt", "rates.dic"):
        assert_valid_or_rejected(directory / name)


@limit_examples(40)
@pytest.mark.parametrize("kind", ["xlsx", "ods", "parquet"])
@given(changes=st.lists(st.tuples(st.integers(4, 10_000), st.binary(max_size=2)), min_size=1, max_size=3))
def test_corrupt_binary_files(directory, kind, changes):
    if kind == "parquet":
        data = bytearray(pd.DataFrame({"area": ["a", "é"], "rate": [1.5, 2.5]}).to_parquet(compression=None))
    else:
        data = bytearray((Path(__file__).parent / f"data/saved.{kind}").read_bytes())
    for index, new in changes:
        data[index % len(data) : index % len(data) + 1] = new
    (directory / f"damaged.{kind}").write_bytes(data)
    assert_valid_or_rejected(directory / f"damaged.{kind}", numbers="rate")


@limit_examples(150)
@given(
    st.sets(st.integers(1, 99), min_size=1, max_size=6),
    st.sampled_from(["{}-{}", "{} to {} years", "{:02}\u2013{:02}", "Y{}-{}", "Age {}_{}", "[{}, {}]"]),
    st.sampled_from(["{}+", "{} and over", "≥{}", "Y_GE{}", "{}+ years", "[{}, Inf)"]),
)
def test_age_labels_parse_to_their_ranges(cuts, closed, opened):
    age_ranges = list(pairwise([0, *sorted(cuts), math.inf]))
    labels = [closed.format(start, end - 1) for start, end in age_ranges[:-1]] + [opened.format(max(cuts))]
    assert [age_range for _, age_range in age_groups.partition_ages(labels[::-1], "ages")] == age_ranges


AGE_TOKENS = [*"0159-+<>=[](),. ٣²", "85", "999", "inf", "to", "under", "years", "over", "1e9"]
age_labels = (
    st.lists(st.sampled_from(AGE_TOKENS), max_size=6).map("".join) | st.floats() | st.integers() | st.none()
)


@limit_examples(150)
@given(st.lists(age_labels, min_size=1, max_size=3), st.sampled_from(["who", "segi", None]))
def test_any_age_labels(labels, standard):
    data = pd.DataFrame({"age": pd.Series(labels, dtype=object), "n": 5, "pop": 1000})
    with contextlib.suppress(ek.EpiknotError):
        weights = standard or dict.fromkeys(labels, 1)
        assert ek.age_standardise(data, count="n", population="pop", age="age", standard=weights).rate[
            0
        ] == pytest.approx(500)


VALUES = [
    *[
        "",
        " ",
        "-1",
        "0",
        "1",
        "2",
        "0.5",
        "nan",
        "inf",
        "1e999",
        "1e-320",
        "9" * 30,
        "2005",
        "2005.5",
        "2020-13",
    ],
    *[
        "year",
        "rate",
        "pop",
        "sex",
        "sex,year",
        "sex=F",
        "sex!=",
        "=",
        "`",
        "é",
        "x" * 300,
        "who",
        "estimate",
    ],
    *["poisson", "binomial", "permutation", "segmented", "okls", "rates.csv", "utf-16", "hex", ";", ","],
]
OPTIONS = [option for option in main.commands["trend"].params[1:] if option.name != "out"]


@limit_examples(100)
@given(st.lists(st.tuples(st.sampled_from(OPTIONS), *[st.sampled_from(VALUES)] * 2), min_size=1, max_size=3))
def test_any_values_on_the_command_line(directory, choices):
    year = np.tile(np.arange(2000, 2012), 2)
    data = {"sex": np.repeat(["F", "M"], 12), "year": year, "rate": 50 + year % 7, "pop": 1000}
    pd.DataFrame(data).to_csv(directory / "rates.csv", index=False)
    arguments = ["trend", "rates.csv", "--x", "year", "--y", "rate", "--by", "sex", "--ci", "parametric"]
    for option, *values in choices:
        arguments += [option.opts[0], *values[: 0 if option.is_flag else option.nargs]]
    with contextlib.chdir(directory):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert "Error: " in result.stderr if result.exit_code else "nan" not in result.stdout.split()
