"""Exports of CDC WONDER, SEER*Stat and GBD: synthetic ones in their layouts, and real samples."""

import csv
import gzip
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import epiknot as ek

WONDER = """\
"Notes"|"County"|"County Code"|"Year"|"Year Code"|Deaths|Population|Crude Rate
|"Doña County, XX"|"01001"|"2020 "|"2020"|Suppressed|50000|Suppressed
|"Doña County, XX"|"01001"|"2021"|"2021"|12|50000|Unreliable
|"Doña County, XX"|"01001"|"2022"|"2022"|15|50000|30.0 (Unreliable)
|"Doña County, XX"|"01001"|"2023 (provisional)"|"2023"|25|Not Applicable|50.0
|"Doña County, XX"|"01001"|"2024 (provisional and partial)"|"2024"|11|50000|22.0
"Total"|"Doña County, XX"|"01001"|||70|250000|28.0
"---"
"Dataset: Synthetic, 2020-2024"
"Query Parameters:"
"Show Suppressed: True"
"---"
Caveats:
"1. Synthetic, in WONDER's layout."
""".replace("|", "\t")
DICTIONARY = """\
[System]
Output filename=C:\\Exports\\elsewhere.gz
Database name=Synthetic 100%
[Export Options]
Variable format=numeric
Field delimiter=tab
Variable names included=false
[Variables]
Var1Name=Sex
Var2Name=Year of diagnosis
Var3Name=Age-Adjusted Rate
Var4Name=Standard Error
Var5Name=Count
Var6Name=Population
[Format=Sex]
0="Male and female"
1="  Male"
[Format=Year of diagnosis]
0=2000-2002
1=2000
2=2001
3=2002
"""
CODED = (
    "1|0|9.1|0.5|2,100|3,000,000\n1|1|8.2#|0.7|1,100|1,000,000\n1|2|^|^|^|1,000,000\n0|3|~|.|0|0\n".replace(
        "|", "\t"
    )
)


def read_with_notes(reader, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return reader(*arguments, **options), " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", ["export.txt", "export.xls", "export.csv", "export.xlsx"])
def test_wonder(tmp_path, name):
    path, rows = tmp_path / name, list(csv.reader(WONDER.splitlines(), delimiter="\t"))
    path.write_text(WONDER.replace("\t", ",") if name.endswith("csv") else WONDER, encoding="cp1252")
    if name.endswith("xlsx"):
        typed = [[int(cell) if cell.isdecimal() and cell[0] != "0" else cell for cell in row] for row in rows]
        pd.DataFrame([row + [None] * (8 - len(row)) for row in typed]).to_excel(
            path, header=False, index=False
        )
    actual, notes = read_with_notes(ek.read_wonder, path)
    expected = {"County": "Doña County, XX", "County Code": "01001", "Year": [2020, 2021, 2022, 2023]}
    expected |= {"Year Code": ["2020", "2021", "2022", "2023"], "Deaths": [np.nan, 12, 15, 25]}
    expected |= {"Population": [5e4, 5e4, 5e4, np.nan], "Crude Rate": [np.nan, 24, 30, 50]}
    expected |= {"Provisional": ["no", "no", "no", "yes"]}
    expected |= {"Crude Rate Standard Error": [np.nan, 2 * 12**0.5, 2 * 15**0.5, np.nan]}
    expected |= {"Unreliable": ["no", "yes", "yes", "no"]}
    expected |= {"Deaths Censored Min": [1.0, 12, 15, 25], "Deaths Censored Max": [9.0, 12, 15, 25]}
    expected |= {
        "Crude Rate Censored Min": [0.0, 24, 30, 50],
        "Crude Rate Censored Max": [np.nan, 24, 30, 50],
    }
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected))
    for note in (
        "'Suppressed' are missing, not zero: 1 in 'Deaths'",
        "'Unreliable'",
        "row 6: a period",
        "may still",
    ):
        assert note in notes
    assert actual.attrs["source"]["Dataset"] == "Synthetic, 2020-2024"
    assert read_with_notes(ek.read_wonder, path, keep_partial=True)[0].Year.max() == 2024


def test_wonder_totals_are_dropped_without_the_notes_column(tmp_path):
    (tmp_path / "cut.csv").write_text("Year,Year Code,Deaths\n2000,2000,30\n2001,2001,40\n,,70\n")
    actual, notes = read_with_notes(ek.read_wonder, tmp_path / "cut.csv")
    assert actual.Deaths.tolist() == [30, 40]
    assert "row 4: totals" in notes


def test_wonder_months_of_an_unfinished_year_and_hidden_rows(tmp_path):
    (tmp_path / "months.csv").write_text(
        "Notes,Year,Year Code,Month,Month Code,Deaths\n"
        ',2024 (provisional and partial),2024,"Jan., 2024 (provisional)",2024/01,50\n'
        ',2024 (provisional and partial),2024,"Feb., 2024 (provisional and partial)",2024/02,20\n'
        "---\nShow Suppressed: False\n"
    )
    actual, notes = read_with_notes(ek.read_wonder, tmp_path / "months.csv")
    assert actual.Month.tolist() == [pd.Timestamp("2024-01-01")]
    assert "hid any rows with suppressed counts" in notes


@pytest.mark.parametrize(
    ("data", "opened", "options"),
    [
        ("rates.txt", "rates.txt", {}),
        ("rates.txt", "rates.dic", {}),
        ("elsewhere.gz", "rates.dic", {}),
        ("other.txt", "other.txt", {"dictionary": "rates.dic"}),
    ],
)
def test_seerstat_with_its_dictionary(tmp_path, monkeypatch, data, opened, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rates.dic").write_text(DICTIONARY)
    (tmp_path / data).write_bytes(gzip.compress(CODED.encode()) if data.endswith("gz") else CODED.encode())
    actual, notes = read_with_notes(ek.read_seerstat, opened, **options)
    expected = {"Sex": ["Male", "Male", "Male and female"], "Year of diagnosis": [2000, 2001, 2002]}
    expected |= {"Age-Adjusted Rate": [8.2, np.nan, np.nan], "Standard Error": [0.7, np.nan, np.nan]}
    expected |= {"Count": [1100, np.nan, 0], "Population": [10**6, 10**6, 0]}
    expected |= {
        "Age-Adjusted Rate Censored Min": [8.2, 0, np.nan],
        "Age-Adjusted Rate Censored Max": [8.2, np.nan, np.nan],
    }
    expected |= {"Count Censored Min": [1100.0, 0, 0], "Count Censored Max": [1100, np.nan, 0]}
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected))
    assert "'2000-2002'" in notes
    assert "'Suppressed' are missing" in notes


@pytest.mark.parametrize(
    ("data", "dictionary", "message"),
    [
        (CODED.replace("0\t3", "0\t4"), DICTIONARY, "'4' in row 4, which the dictionary does not list"),
        (CODED, DICTIONARY.replace("Var6Name=Population", ""), "describes 5 columns, but the data have 6"),
        (CODED, "words\n", "not a SEER.Stat dictionary"),
        (CODED, None, "not a SEER.Stat export.*dictionary="),
    ],
)
def test_seerstat_with_a_wrong_dictionary(tmp_path, data, dictionary, message):
    (tmp_path / "rates.txt").write_text(data)
    if dictionary:
        (tmp_path / "rates.dic").write_text(dictionary)
    with pytest.raises(ek.DataError, match=message):
        ek.read_seerstat(tmp_path / "rates.txt")


def test_gbd_with_names_and_ids(tmp_path):
    path = tmp_path / "gbd.csv"
    path.write_text(
        "measure_id,measure_name,year,val,upper,lower\n1,Deaths,1990,10,13.919927969,6.080072031\n"
    )
    assert ek.read_gbd(path).se[0] == pytest.approx(2)
    path.write_text(path.read_text().replace("upper,lower", "lower,upper"))
    with pytest.raises(ek.DataError, match="below that row's lower limit"):
        ek.read_gbd(path)


@pytest.mark.parametrize(
    ("name", "rows", "deaths"),
    [("states", 44, 822 + 1057), ("us", 22, 932_364), ("us_provisional", 4, 339_317)],
)
def test_real_wonder_samples_sum_to_their_totals(reference_data, name, rows, deaths):
    path = reference_data / f"trend/files/wonder_{name}.txt"
    actual, _ = read_with_notes(ek.read_wonder, path, keep_partial=True)
    assert (len(actual), actual.Deaths.sum()) == (rows, deaths)
    expected = pd.read_csv(path, sep="\t", na_values="Unreliable").dropna(subset="Year")
    np.testing.assert_array_equal(actual.Year, expected["Year Code"])
    statistics = list(expected.loc[:, "Deaths":])
    printed = expected[statistics].notna().to_numpy()
    np.testing.assert_allclose(actual[statistics].where(printed), expected[statistics], rtol=1e-15)
    assert actual[statistics].notna().all(axis=None)


def test_real_wonder_rates_are_recovered_when_hidden(reference_data, tmp_path):
    path = reference_data / "trend/files/wonder_states.txt"
    table, rates = (
        pd.read_csv(path, sep="\t", dtype=str).dropna(subset="Year"),
        ["Crude Rate", "Age Adjusted Rate"],
    )
    hidden = (table.Deaths.astype(int) < 100) & (table[rates[0]] != "Unreliable")
    truth = table.loc[hidden, rates].astype(float)
    table.loc[hidden, rates] = "Unreliable"
    table.to_csv(tmp_path / "hidden.txt", sep="\t", index=False)
    assert len(truth) > 30
    np.testing.assert_allclose(
        read_with_notes(ek.read_wonder, tmp_path / "hidden.txt")[0][hidden.to_numpy()][rates],
        truth,
        rtol=2e-5,
    )


@pytest.mark.parametrize(("decimals", "widening", "error"), [(1, 1, 0.1), (3, 1, 0.001), (3, 1.02, None)])
def test_unreliable_adjusted_rates_come_from_their_limits(tmp_path, decimals, widening, error):
    events, rate = np.tile(np.arange(5, 45), 5), np.random.default_rng(0).uniform(1, 40, 200)
    table = pd.DataFrame({"Notes": "", "Year": 1800 + np.arange(200), "Year Code": 1800 + np.arange(200)})
    table["Age Adjusted Rate"] = np.where(events < 20, "Unreliable", rate.round(decimals).astype(str))
    limits = {"Lower": stats.gamma.ppf(0.025, events), "Upper": widening * stats.gamma.ppf(0.975, events + 1)}
    for side, count in limits.items():
        table[f"Age Adjusted Rate {side} 95% Confidence Interval"] = (rate * count / events).round(decimals)
    table.to_csv(tmp_path / "rates.csv", index=False)
    actual, notes = read_with_notes(ek.read_wonder, tmp_path / "rates.csv")
    if error:
        np.testing.assert_allclose(actual["Age Adjusted Rate"], rate, atol=error, rtol=0)
    else:
        np.testing.assert_array_equal(actual["Age Adjusted Rate"].isna(), events < 20)
        assert "too high on average" in notes


def test_unreliable_crude_rates_take_the_unit_of_the_export(tmp_path):
    header = "Notes,Year,Year Code,Deaths,Population,Crude Rate\n,2000,2000,12,4000,Unreliable\n"
    for rest in (",2001,2001,40,4000,10.0\n", '---\nQuery Parameters:\n"Calculate Rates Per: 1,000"\n'):
        (tmp_path / "rates.csv").write_text(header + rest)
        assert read_with_notes(ek.read_wonder, tmp_path / "rates.csv")[0]["Crude Rate"][0] == pytest.approx(3)


def test_real_seerstat_samples(reference_data):
    rates, survival = (reference_data / f"trend/files/seerstat_{name}.txt" for name in ("rates", "survival"))
    pd.testing.assert_frame_equal(ek.read_seerstat(rates), pd.read_csv(rates, sep="\t"))
    actual, codes = ek.read_seerstat(survival), pd.read_csv(survival, sep="\t", header=None)
    assert actual.iloc[0, :6].tolist() == [
        "Life Page",
        "Colon and Rectum",
        "Male",
        "All stages",
        1975,
        "<1 yr",
    ]
    np.testing.assert_array_equal(actual["Year of diagnosis (75-07 individual)"], codes[4] + 1975)
    np.testing.assert_array_equal(actual.loc[:, "Alive at Start":], codes.loc[:, 6:])


def test_real_gbd_sample(reference_data):
    path = reference_data / "trend/files/gbd_results.csv"
    expected = pd.read_csv(path)
    pd.testing.assert_frame_equal(
        ek.read_gbd(path), expected.assign(se=(expected.upper - expected.lower) / 3.919928)
    )
