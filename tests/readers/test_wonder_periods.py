"""Weeks, months and incomplete periods in synthetic exports with WONDER's layout."""

import datetime

import pandas as pd
import pytest

import epiknot as ek
from tests.readers.test_exports import read_with_notes

INJURY = "UCD - ICD-10 Codes: V01-Y89 (External causes of morbidity and mortality)"
# The lag starts 24 weeks earlier, after 17 August 2024.
DATA_END = "1. Deaths occurring through February 01, 2025 as of February 09, 2025."
YEARS = ["2023\t2023", "2024 (provisional)\t2024"]


@pytest.fixture
def read_export(tmp_path):
    def read_export(groups, rows, query=(), caveats=(DATA_END,), **options):
        header = "\t".join(["Notes", *(f"{name}\t{name} Code" for name in groups), "Deaths"])
        notes = [
            "---",
            "Dataset: Provisional Mortality Statistics",
            "Query Parameters:",
            *query,
            "---",
            *caveats,
        ]
        path = tmp_path / "export.txt"
        path.write_text(
            "\n".join([header, *(f"\t{row}\t50" for row in rows), *(f'"{note}"' for note in notes)])
        )
        return read_with_notes(ek.read_wonder, path, **options)

    return read_export


def format_week(end):
    wednesday = end - datetime.timedelta(days=3)
    year, week = wednesday.year, (wednesday.day_of_year + 6) // 7
    return f"{year} Week {week:02} ending {end:%B %d, %Y}\t{year}/{week:02}"


def test_mmwr_weeks_become_their_last_day(read_export):
    ends = pd.date_range("1999-01-09", "2025-02-01", freq="W-SAT")
    rows = [*map(format_week, ends), "2020 Week Not Available\t2020/99"]
    actual, notes = read_export(["MMWR Week"], rows)
    assert "2020/53" in actual["MMWR Week Code"].tolist()
    assert actual["MMWR Week"].tolist() == ends.tolist()
    assert "'MMWR Week' is not a date" in notes


def test_mmwr_years_stay_numbers_beside_weeks(read_export):
    rows = [f"2020\t2020\t{format_week(pd.Timestamp('2021-01-02'))}", "2021\t2021\t2021 Week 01\t2021/01"]
    actual, _ = read_export(["MMWR Year", "MMWR Week"], rows)
    assert actual["MMWR Year"].tolist() == [2020, 2021]


def test_periods_come_from_labels_if_a_spreadsheet_rewrote_the_codes(read_export):
    actual, _ = read_export(["Month"], ["Jan., 2021\tJan-21", "Sept., 2021 (provisional)\t2021-09-01"])
    assert actual.Month.tolist() == [pd.Timestamp("2021-01-01"), pd.Timestamp("2021-09-01")]
    actual, _ = read_export(["MMWR Week"], ["2018 Week 02 ending January 13, 2018\tFeb-18"])
    assert actual["MMWR Week"].tolist() == [pd.Timestamp("2018-01-13")]


@pytest.mark.parametrize(("query", "last_end"), [([], "2025-02-01"), ([INJURY], "2024-08-17")])
def test_weeks_end_with_the_data_or_before_the_lag(read_export, query, last_end):
    rows = list(map(format_week, pd.date_range("2024-07-06", "2025-03-01", freq="W-SAT")))
    assert read_export(["MMWR Week"], rows, query)[0]["MMWR Week"].max() == pd.Timestamp(last_end)
    assert len(read_export(["MMWR Week"], rows, query, keep_partial=True)[0]) == len(rows)


@pytest.mark.parametrize(("query", "last_month"), [([], "2025-01"), ([INJURY], "2024-07")])
def test_months_end_with_the_data_or_before_the_lag(read_export, query, last_month):
    rows = [
        f"{month:%b., %Y} (provisional)\t{month:%Y/%m}"
        for month in pd.date_range("2024-06", "2025-02", freq="MS")
    ]
    assert read_export(["Month"], rows, query)[0].Month.max() == pd.Timestamp(last_month)


@pytest.mark.parametrize(
    ("query", "is_lagged"),
    [
        ([INJURY], True),
        (["MCD - ICD-10 Codes: T40.4 (Other synthetic narcotics)"], True),
        (["UCD - ICD-10 Codes: R00-R99 (Symptoms and signs)"], True),
        (["UCD - ICD-10 Codes: C50 (Malignant neoplasm of breast);", "X72 (Intentional self-harm)"], True),
        (["UCD - ICD-10 113 Cause List: #Intentional self-harm (suicide) (*U03,X60-X84,Y87.0)"], True),
        (["UCD - Injury Mechanism & All Other Leading Causes: Firearm"], True),
        (["UCD - Drug/Alcohol Induced Causes: Drug-induced causes"], True),
        (["UCD - Injury Intent: Non-Injury, no intent classified"], False),
        (["UCD - ICD-10 Codes: C00-D48 (Neoplasms)", "Group By: Year; UCD - Injury Intent"], False),
        (["MCD - ICD-10 Codes: U07.1 (COVID-19)"], False),
        (["Sex: Male"], False),
    ],
)
def test_a_year_inside_the_lag_is_partial_only_for_lagged_causes(read_export, query, is_lagged):
    actual, notes = read_export(["Year"], YEARS, query)
    assert actual.Year.tolist() == ([2023] if is_lagged else [2023, 2024])
    assert ("after 2024-08-17, inside WONDER's 24-week lag" in notes) == is_lagged


@pytest.mark.parametrize(
    ("query", "expected"),
    [([], ["Neoplasms"]), ([f"{INJURY}; C00-D48"], ["Neoplasms"]), (["MCD - ICD-10 Codes: T40.4"], [])],
)
def test_the_lag_applies_per_cause(read_export, query, expected):
    rows = [
        f"{cause}\t{year}" for cause in ("Neoplasms\tC00-D48", "External causes\tV01-Y89") for year in YEARS
    ]
    actual, _ = read_export(["UCD - ICD Chapter", "Year"], rows, query)
    assert actual.loc[actual.Year == 2024, "UCD - ICD Chapter"].tolist() == expected
    assert (actual.Year == 2023).sum() == 2


@pytest.mark.parametrize(("date", "last_year"), [("Feb 9, 2025", 2023), ("Sep 9, 2025", 2024)])
def test_the_query_date_locates_the_lag_without_the_caveat(read_export, date, last_year):
    assert (
        read_export(["Year"], YEARS, [INJURY], [f"Query Date: {date} 1:00:00 PM"])[0].Year.max() == last_year
    )


def test_a_lag_that_cannot_be_located_is_reported(read_export):
    assert "do not say when its data end" in read_export(["Year"], YEARS, [INJURY], [])[1]
