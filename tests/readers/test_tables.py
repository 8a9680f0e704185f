"""Ordinary files, as people save them, against the clean file. All data here are synthetic."""

import datetime
import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import epiknot as ek

CLEAN = (
    "area,year,rate,people\nSão Paulo,2000,12.5,1234567\nSão Paulo,2001,13.25,1240000\nNA,2000,1500.5,98000\n"
)
EXPECTED = pd.DataFrame(
    {
        "area": ["São Paulo", "São Paulo", "NA"],
        "year": [2000, 2001, 2000],
        "rate": [12.5, 13.25, 1500.5],
        "people": [1234567, 1240000, 98000],
    }
)
NAMED = {"labels": "area", "numbers": ["year", "rate", "people"]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return ek.read_table(tmp_path / name, **options)

    return read_content


def format_column(*values, delimiter=";"):
    return f"year{delimiter}y\n" + "".join(
        f"{2000 + n}{delimiter}{value}\n" for n, value in enumerate(values)
    )


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decomposed accent": CLEAN.replace("ã", "a\u0303", 1),
    "no last line end": CLEAN.rstrip(),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234567", "1.234.567").replace("1500", "1.500"),
    "thousands spaces": EUROPEAN.replace("1234567", "1\u202f234\u202f567").replace("98000", "98 000"),
    "thousands commas": CLEAN.replace("98000", '"98,000"').replace("1500.5", '"1,500.5"'),
    "lakhs and apostrophes": CLEAN.replace("1234567", '"12,34,567"').replace("98000", "98'000"),
    "exponents": CLEAN.replace("12.5", "1.25E+01"),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("98000", '"98,000"').replace("12.5", '"12.5"'),
    "titles": "Deaths, by area\n\n# Exported: 2020-02-07\n" + CLEAN,
    "padded title": "Deaths;;;\n;;;\n" + EUROPEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\nNA", "\n\n,,,\n   \nNA") + ",,,\n\n",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "row names": "".join(f"{number or ''},{line}" for number, line in enumerate(CLEAN.splitlines(True))),
    "two files joined": CLEAN.replace("NA,", "area,year,rate,people\nNA,"),
}


@pytest.mark.parametrize("options", [NAMED, {}], ids=["named", "unnamed"])
@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_variant_gives_the_clean_frame(read_content, content, options):
    pd.testing.assert_frame_equal(read_content(content, **options), EXPECTED)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("area,year,rate,people", " AREA,Year ,Rate,PEOPLE "),
        "Place,Time,Deaths,Deaths\n" + CLEAN,
        CLEAN.replace("people", "people,remark").replace("98000", "98000,revised"),
    ],
)
def test_named_columns_find_the_header(read_content, content):
    pd.testing.assert_frame_equal(read_content(content, **NAMED), EXPECTED)


@pytest.mark.parametrize(
    ("tail", "note"),
    [
        ("Total,,1526.25,2572567\n", "row 5: totals"),
        ("TOTAL,6001,1526.25,2572567\n", "row 5: totals"),
        ("NA,Total,1500.5,98000\nSão Paulo,Total,1,1\n", "row 5 and 1 more: totals"),
        ("\nSource: a registry, 2020\n* Provisional\n", "row 6 and 1 more: text below"),
    ],
)
def test_totals_and_footnotes_are_dropped_and_reported(read_content, tail, note):
    with pytest.warns(ek.DataWarning, match=note):
        pd.testing.assert_frame_equal(read_content(CLEAN + tail, **NAMED), EXPECTED)


def test_a_series_called_total_is_kept(read_content):
    assert read_content("sex,year\nMale,2000\nTotal,2000\nTotal,2001\n").sex.tolist() == [
        "Male",
        "Total",
        "Total",
    ]


@pytest.mark.parametrize("word", ["Suppressed", "<5", "n/a", "*", "..", "#DIV/0!", "NaN"])
def test_a_suppressed_value_is_missing_and_reported(read_content, word):
    with pytest.warns(ek.DataWarning, match="missing, not zero: 1 in 'y'"):
        np.testing.assert_array_equal(read_content(format_column(7, word, 9), numbers="y").y, [7, np.nan, 9])


def test_more_codes_for_missing_values(read_content):
    with pytest.warns(ek.DataWarning):
        actual = read_content(format_column(7, "-99,0", "-"), numbers="y", missing=["-", -99])
    np.testing.assert_array_equal(actual.y, [7, np.nan, np.nan])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (format_column("1.234", "2.345", delimiter=","), {}, [1.234, 2.345]),
        (format_column("1.234", "2.345"), {"decimal": ","}, [1234, 2345]),
        (format_column("1.234", "2.345"), {"decimal": "."}, [1.234, 2.345]),
        (format_column("1,234", "0,345"), {}, [1.234, 0.345]),
        ("y;rate\n1.234;1,5\n987;2,5\n", {}, [1234, 987]),
        ("y\trate\n1,234\t1.5\n987\t2.5\n", {}, [1234, 987]),
        ('y,"rate\n(per 100,000)"\n1,2\n', {}, [1]),
        (format_column("1.294E+03"), {}, [1294]),
        (format_column("12,5 %", "\N{MINUS SIGN}3 %"), {}, [12.5, -3]),
        (format_column("0.1234567890123456789"), {}, [0.1234567890123456789]),
    ],
)
def test_the_decimal_mark_comes_from_the_file_or_the_option(read_content, content, options, expected):
    assert read_content(content, numbers="y", **options).y.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_column("1.234", "2.345"), "'1.234' in row 2.*decimal="),
        (format_column("1.234", "987", delimiter=","), "'1.234' in row 2.*decimal="),
        (format_column('"1,234"', '"2,345"', delimiter=","), "'1,234' in row 2.*decimal="),
        (format_column("1.5", "2,5", "3.5"), "'2,5' in row 3.*decimals"),
        (format_column("1.5", "1,234", "3.5"), "'1,234' in row 3.*thousand times"),
        (format_column("1.5", "-"), "'-' in row 3.*missing="),
        (format_column("1.5", "12.5¹"), "in row 3.*not a number"),
        (format_column("2000Q1", "2000Q2"), "each quarter.*first day"),
        (format_column("1.5", "inf"), "'inf' in row 3"),
        (format_column("0.15", "16%"), "percent sign"),
        (format_column("01/02/2020"), "day or the month first"),
        (format_column("2020-02-30"), "not a date"),
        (format_column("2000-01", "2001-02"), "span of years"),
        (format_column("1,5", "2,5", delimiter=","), "Row 2 has 3 cells, but the header has 2"),
        ("y,a,b\n1,2,3\n4,6\n7,8,9\n", "Row 3 has 2 cells"),
        ("y,a,\n1,2,\n4,5,6,\n7,8,\n", "Row 3 has 4 cells"),
        ('y,a\n1,"b\n2,c\n3,d"\n4,e\n', "Row 2 opens a quote"),
        ("y,se,note\n987,5,\n1,203,6,\n990,5,\n", "Row 3 has 4 cells"),
        ("y,note\n970\n980\n1,012\n", "Row 4 has 2 cells, but others have 1"),
        ("y;se\n985;12.5\n1.002;12.5\n", "'1.002' in row 3.*decimal="),
        (format_column("1.5", "2024-05-12", "3"), "'2024-05-12' in row 3"),
        (format_column("Jan-20", "Feb-20"), "a date like 2020-03"),
        ("y,y\n1,2\n", "2 columns called 'y'"),
        ("a,b\n1,2\n", "no column 'y'.*'a', 'b'"),
        ("y,a\n", "no rows of data"),
        ("\n \n", "is empty"),
        (b"PK\x03\x04 broken", "not a workbook"),
        (b"PAR1 broken", "Parquet file cannot be read"),
        (b"\x89PNG\x81\x8d\x8f\x90\x9d\x00\xff" * 9, "not text|no column 'y'"),
    ],
)
def test_ambiguous_or_invalid_input_raises(read_content, content, message):
    with pytest.raises(ek.DataError, match=message):
        read_content(content, numbers="y")


def test_codes_keep_their_zeros_and_dates_are_dates(read_content):
    actual = read_content("county,month\n01001,2020-01\n56045,2020-02\n")
    assert actual.county.tolist() == ["01001", "56045"]
    assert actual.month.tolist() == [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-02-01")]


@pytest.mark.parametrize(
    "date_format", ["%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"]
)
def test_unambiguous_date_formats(read_content, date_format):
    days = pd.to_datetime(["2020-01-02", "2020-03-14"])
    assert read_content(format_column(*days.strftime(date_format)), numbers="y").y.tolist() == days.tolist()


def test_another_encoding_and_compression(read_content):
    content = gzip.compress("area,y\nМосква,1\n".encode("cp1251"))  # noqa: RUF001
    with pytest.raises(ek.DataError, match="not text in utf-8"):
        read_content(content, "table.csv.gz", encoding="utf-8")
    assert read_content(content, "table.csv.gz", encoding="cp1251").area[0] == "Москва"


def test_a_file_over_the_size_limit_raises(read_content, monkeypatch):
    monkeypatch.setattr("epiknot.readers.sheet.MAX_BYTES", 200)
    for name, content in (("a.csv", CLEAN * 9), ("a.csv.gz", gzip.compress(CLEAN.encode() * 9))):
        with pytest.raises(ek.SizeError):
            read_content(content, name)


def test_a_workbook_with_notes_a_title_merged_labels_and_numbers_as_text(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About the year and the rate"])
    sheet = book.create_sheet("Rates")
    for row in (["Deaths"], [], list(EXPECTED), *EXPECTED.to_numpy().tolist()):
        sheet.append([None, *row])
    sheet.merge_cells("B4:B5")
    sheet["D5"] = "13,25"
    book.save(tmp_path / "book.xlsx")
    pd.testing.assert_frame_equal(ek.read_table(tmp_path / "book.xlsx", **NAMED), EXPECTED)
    book.copy_worksheet(sheet)
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(ek.DataError, match=r"'Rates', 'Rates Copy'\. Choose one with sheet="):
        ek.read_table(tmp_path / "book.xlsx", **NAMED)
    pd.testing.assert_frame_equal(ek.read_table(tmp_path / "book.xlsx", sheet="rates"), EXPECTED)


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet"])
def test_stored_numbers_and_dates_ignore_the_decimal_option(tmp_path, name):
    days = [datetime.datetime(2020, 1, 2), datetime.datetime(2020, 3, 4)]
    data = pd.DataFrame({"y": [1.234, 987], "gap": [np.nan, 1e-20], "day": days, "code": ["007", "1"]})
    (data.to_excel if name.endswith("xlsx") else data.to_parquet)(tmp_path / name, index=False)
    pd.testing.assert_frame_equal(ek.read_table(tmp_path / name, decimal=","), data)
    pd.testing.assert_frame_equal(ek.read_table(tmp_path / name), data)


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_each_kind_of_workbook_with_formulas_that_failed(kind):
    path = Path(__file__).parent / f"data/saved.{kind}"
    with pytest.warns(ek.DataWarning) as caught:
        actual = ek.read_table(path, labels=["area", "code"], numbers=["month", "rate", "ratio"])
    merged = np.nan if kind == "ods" else "São Paulo"
    expected = {"area": ["São Paulo", merged, np.nan, "Rio"], "code": ["007", "010", "011", "012"]}
    expected |= {"month": pd.date_range("2020-01", periods=4, freq="MS"), "rate": [1.234, 987, 13.25, 1e-7]}
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected | {"ratio": [np.nan, np.nan, 0.25, np.nan]}))
    notes = " ".join(str(warning.message) for warning in caught)
    assert "'#N/A' are missing, not zero: 1 in 'area', 1 in 'ratio'" in notes
    assert "'#DIV/0!' are missing" in notes


def test_formulas_that_were_never_calculated_are_reported(tmp_path):
    pd.DataFrame({"year": [2000, 2001], "y": [1.5, "=A2/2"]}).to_excel(tmp_path / "book.xlsx", index=False)
    with pytest.warns(ek.DataWarning, match="1 in 'y'.*formulas with no saved value"):
        np.testing.assert_array_equal(ek.read_table(tmp_path / "book.xlsx").y, [1.5, np.nan])


def test_long_identifiers_keep_every_digit(read_content, tmp_path):
    codes = [2**60 + 1, 2**60 + 2]
    assert read_content(format_column(*codes, "")).y[:2].tolist() == list(map(str, codes))
    pd.DataFrame({"y": pd.array([*codes, None]), "z": 1}).to_parquet(tmp_path / "codes.parquet")
    assert ek.read_table(tmp_path / "codes.parquet").y[:2].tolist() == list(map(str, codes))


@pytest.mark.parametrize(
    ("bad_cell", "message"), [("1e999", "too large"), ("0x1F", "not a number"), ("2,5", "decimals")]
)
def test_an_invalid_cell_beyond_the_sample_raises(read_content, bad_cell, message):
    with pytest.raises(ek.DataError, match=f"in row 502.*{message}"):
        read_content(format_column(*[1.5] * 500, bad_cell), numbers="y")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_periods_and_time_zones_keep_their_dates(tmp_path, zone, suffix):
    months = pd.period_range("2015-01", periods=30, freq="M")
    stored_months = months if zone is None else months.to_timestamp().tz_localize(zone)
    getattr(pd.DataFrame({"month": stored_months, "rate": 1.5}), f"to_{suffix}")(
        tmp_path / f"months.{suffix}", index=False
    )
    expected = stored_months if zone and suffix == "parquet" else months.to_timestamp()
    assert ek.read_table(tmp_path / f"months.{suffix}").month.tolist() == expected.tolist()


def test_parquet_keeps_nulls_category_order_and_time_zones(tmp_path):
    # The clocks go back at 02:00, so two of these times differ only in their UTC offset.
    times = pd.date_range("2020-11-01", periods=3, freq="h", tz="America/New_York").insert(1, pd.NaT)
    data = pd.DataFrame(
        {
            "stage": pd.Categorical(["high", None, "low", "high"], ["low", "medium", "high"], ordered=True),
            "code": pd.Categorical(["2", "1", None, "2"], ["2", "1"]),
            "area": ["NA", None, "b", "c"],
            "time": times,
            "rate": [1.5, 2.5, np.nan, 3.5],
        }
    )
    data.to_parquet(tmp_path / "table.parquet", row_group_size=2)
    pd.testing.assert_frame_equal(ek.read_table(tmp_path / "table.parquet"), data)
    named = ek.read_table(tmp_path / "table.parquet", labels="stage", numbers=["time", "rate"])
    pd.testing.assert_frame_equal(named, data[["stage", "time", "rate"]])


@pytest.mark.parametrize(
    ("area", "encoding"),
    [("São Paulo", "cp1252"), ("Plzeňský kraj", "cp1250"), ("Łódź", "cp1250"), ("Москва", "cp1251")],
)
def test_an_undeclared_code_page_is_never_assumed_silently(read_content, area, encoding):
    content = f"area,y\n{area},1\n".encode(encoding)
    with pytest.warns(ek.DataWarning, match="read as Windows-1252.*encoding='cp1250'") as caught:
        assumed = read_content(content).area[0]
    assert assumed == area.encode(encoding).decode("cp1252")
    assert repr(assumed) in str(caught[0].message)
    assert read_content(content, encoding=encoding).area[0] == area


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_takes_precedence(read_content, encoding):
    pd.testing.assert_frame_equal(read_content(CLEAN.encode(encoding), encoding="cp1250"), EXPECTED)


def test_bytes_outside_windows_1252_need_an_encoding(read_content):
    with pytest.raises(ek.DataError, match="name its encoding"):
        read_content("area,y\nŤ,1\n".encode("cp1250"))
    with pytest.raises(ek.OptionError, match="encoding='hex' is not known"):
        read_content(CLEAN, encoding="hex")


def test_a_worksheet_that_starts_below_its_first_row(tmp_path):
    pd.DataFrame({"year": [2000, 2001], "y": [1.5, "x"]}).to_excel(
        tmp_path / "book.xlsx", index=False, startrow=3, startcol=2
    )
    assert ek.read_table(tmp_path / "book.xlsx").year.tolist() == [2000, 2001]
    with pytest.raises(ek.DataError, match="'x' in row 6"):
        ek.read_table(tmp_path / "book.xlsx", numbers="y")
