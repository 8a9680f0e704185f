"""``epiknot trend`` and its report, on synthetic rates."""

import base64
import io
import json
import os
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import epiknot as ek
from epiknot.cli import main
from epiknot.rates.standardisation import age_standardise

BASE_COMMAND = "rates.csv --x year --y rate --by sex"
FAST_COMMAND = f"{BASE_COMMAND} --ci parametric --figures 0"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    year = np.tile(np.arange(2000, 2020), 2)
    deaths = np.random.default_rng(0).poisson(900 * np.exp(0.04 * np.abs(year - 2009)))
    frame = pd.DataFrame({"sex": np.repeat(["F", "M"], 20), "year": year, "deaths": deaths, "pop": 10**6})
    frame = frame.assign(rate=deaths / 10, se=np.sqrt(deaths).round() / 10)
    frame.to_csv("rates.csv", index=False)
    return frame


def run_trend(arguments, status=0):
    argv = shlex.split(arguments) if isinstance(arguments, str) else arguments
    result = CliRunner().invoke(main, ["trend", *argv], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def assert_csv_equal(text, expected):
    actual = pd.read_csv(io.BytesIO(text.encode()) if isinstance(text, str) else text, engine="pyarrow")
    pd.testing.assert_frame_equal(
        actual, expected.reset_index(drop=True), check_dtype=False, check_exact=True
    )


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.is_file() and path.read_bytes()
        for path in Path(directory).rglob("*")
    }


class ReportPage(HTMLParser):
    def __init__(self, path="out/report.html"):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.parametrize(
    ("arguments", "call", "words"),
    [
        (
            "--y rate --se se",
            lambda d: ek.joinpoint("rate ~ year", d, se="se", by="sex"),
            "5,001 posterior draws",
        ),
        (
            "--y deaths --population pop --selection permutation --permutations 199 --seed 3 --resamples 99",
            lambda d: ek.joinpoint(
                "deaths ~ year",
                d,
                exposure="pop",
                by="sex",
                selection="permutation",
                permutations=199,
                rng=3,
                resamples=99,
            ),
            "tests of 199 permutations",
        ),
        (
            "--y rate --linear --n-knots 1 --jump 2014.5 --rho 0.2 --start 2002 --end 2018",
            lambda d: ek.joinpoint(
                "rate ~ year",
                d.query("2002 <= year <= 2018"),
                log=False,
                by="sex",
                n_knots=1,
                jump=2014.5,
                rho=0.2,
            ),
            "shift at 2014.5",
        ),
        (
            "--y rate --se se --method segmented",
            lambda d: ek.segmented("log(rate) ~ year", d, se="se", by="sex"),
            "weighted normal model",
        ),
        (
            "--y deaths --exposure pop --method okls",
            lambda d: ek.okls("deaths ~ year", d, exposure="pop", family="quasipoisson", by="sex"),
            "quasi-Poisson model with the log of pop as an offset",
        ),
    ],
)
def test_the_tables_equal_the_library_results(data, arguments, call, words):
    fit = call(data)
    assert_csv_equal(
        run_trend(f"rates.csv --x year --by sex {arguments} --csv --out out --figures 0").stdout,
        fit.segments(),
    )
    tables = {"aapc": fit.aapc(), "knots": fit.knot_intervals(), "coefficients": fit.tidy()}
    for name, table in (tables | {"fitted": fit.predict().drop(columns="se")}).items():
        assert_csv_equal(Path(f"out/{name}.csv"), table)
    assert words in ReportPage().text


def test_the_printed_table(data):
    row = ek.joinpoint("rate ~ year", data.query("sex == 'M'")).segments(ci="parametric", level=0.9).iloc[0]
    printed = run_trend("rates.csv --x Year --y RATE --where sex=m --ci parametric --level 0.9").stdout
    expected = (
        f"From To APC, % 90% CI p 2000 {row.end:.0f} {row.apc:.2f} {row.lower:.2f} to {row.upper:.2f} <0.001"
    )
    assert expected in " ".join(printed.split())


def test_covariates_and_other_averages(data):
    run_trend(
        "rates.csv --x year --y rate --method segmented --factor sex --aapc-last 5 --aapc-range 2003 2012 --out out"
    )
    fit = ek.segmented("log(rate) ~ year + sex", data)
    assert_csv_equal(Path("out/aapc.csv"), pd.concat([fit.aapc(), fit.aapc(last=5), fit.aapc(2003, 2012)]))
    assert "Covariates" in ReportPage().text


def test_dates(data):
    data = data.assign(year=pd.to_datetime(data.year.astype(str) + "-07-01"))
    data.to_excel("rates.xlsx", index=False)
    printed = run_trend(
        "rates.xlsx --x year --y rate --by sex --start 2001-01-01 --n-knots 0 --out out --figures 1"
    )
    assert "2001-07-01  2019-07-01" in printed.stdout
    assert pd.read_csv("out/segments.csv").start[0] == "2001-07-01"


@pytest.mark.parametrize("standard", ["who", "weights.csv"])
def test_age_standardisation(data, standard):
    data = pd.concat(
        [data.assign(age="0-49"), data.assign(age="50+", deaths=3 * data.deaths[::-1].to_numpy())]
    )
    data.to_csv("ages.csv", index=False)
    Path("weights.csv").write_text("age;weight\n0-49;0,7\n50+;0,3\n")
    run_trend(
        f"ages.csv --x year --y deaths --population pop --age age --by sex --standard {standard} --out o --figures 0"
    )
    weights = standard if standard == "who" else {"0-49": 0.7, "50+": 0.3}
    rates = age_standardise(
        data, count="deaths", population="pop", age="age", standard=weights, by=["sex", "year"]
    )
    assert_csv_equal(Path("o/rates.csv"), rates)
    assert_csv_equal(Path("o/segments.csv"), ek.joinpoint("rate ~ year", rates, se="se", by="sex").segments())
    assert "standardised directly" in ReportPage("o/report.html").text


def test_names_and_labels_stay_text(data):
    labels = ["=1+1 <script>a()</script>", '_$x^$ & "y" ../z']
    names = {"sex": "@who", "year": "print('a') + b", "rate": "<b>log(rate)</b> ~ $\N{DEGREE SIGN}$"}
    data.assign(sex=np.repeat(labels, 20)).rename(columns=names).to_csv("rates.csv", index=False)
    run_trend(["rates.csv", "--x", names["year"], "--y", names["rate"], "--by", "@who", "--out", "out"])
    page, segments = ReportPage(), pd.read_csv("out/segments.csv")
    assert not page.tags & {"script", "b", "link"}
    assert all(text in page.text for text in [*labels, *names.values()])
    assert set(segments["'@who"]) == {"'" + labels[0], labels[1]}
    np.testing.assert_array_equal(
        segments.apc.round(9), ek.joinpoint("rate ~ year", data, by="sex").segments().apc.round(9)
    )
    images = [link for link in page.links if not link.startswith("#")]
    for image, label in zip(images, labels, strict=True):
        drawn = "".join(ElementTree.fromstring(base64.b64decode(image.split(",")[1])).itertext())
        assert label in drawn
        assert names["rate"] in drawn
    assert len(list(Path("out/figures").glob("*.png"))) == 2


def test_the_record_repeats_the_run():
    run_trend(f"{FAST_COMMAND} --se se --max-knots 2 --out out")
    record, first = json.loads(Path("out/settings.json").read_text()), Path("out/segments.csv").read_bytes()
    assert record["epiknot"] == ek.__version__
    assert {"se": "se", "max_knots": 2, "selection": "wbic", "seed": 0}.items() <= record["settings"].items()
    run_trend(shlex.split(record["command"])[2:])
    assert Path("out/segments.csv").read_bytes() == first


def test_a_series_that_fails_and_a_suppressed_value_are_reported(data):
    data = data.astype({"rate": object})
    data.loc[[3, 25], "rate"] = ["Suppressed", 0]
    data.to_csv("rates.csv", index=False)
    notes = run_trend(f"{FAST_COMMAND} --out out --allow-suppressed").stderr
    assert "'Suppressed' are missing" in notes
    assert "0.0 in row 27, which is not positive. Its log cannot be taken: use --linear" in notes
    assert pd.read_csv("out/not_fitted.csv").series.tolist() == ["M"]
    assert "'Suppressed' are missing" in ReportPage().text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("none.csv --x year --y rate", 2, "does not exist"),
        ("rates.csv", 2, "Give --x and --y. The file's columns are 'sex', 'year'"),
        ("rates.csv --x year --y rte", 1, "Did you mean 'rate'?"),
        ("rates.csv --x year --y rate", 1, "Split the series with --by,"),
        ("rates.csv --x year --y sex", 1, "'F' in row 2"),
        ("rates.csv --x year --y year", 2, "named by two options"),
        (f"{BASE_COMMAND} --family poisson", 2, "--family does not apply to --method joinpoint"),
        (f"{BASE_COMMAND} --method okls --rho 0.2", 2, "--rho does not apply"),
        (f"{BASE_COMMAND} --max-knots -1", 2, "--max-knots -1 must be a whole number"),
        (f"{BASE_COMMAND} --selection aic", 2, "--selection 'aic' is not known"),
        (f"{BASE_COMMAND} --level 95", 2, "--level 95.0 must be"),
        (f"{BASE_COMMAND} --jump soon", 2, "must be a number"),
        (f"{BASE_COMMAND} --age sex", 2, "--age needs --population and --standard"),
        (f"{BASE_COMMAND} --where sex=X", 2, "no value 'X'. It has 'F', 'M'"),
        (f"{BASE_COMMAND} --out ''", 2, "it is empty"),
        (f"{BASE_COMMAND} --where year>=2005", 2, "use --start"),
        (f"{BASE_COMMAND} --start 2015 --end 2005", 2, "Swap them"),
        (f"{BASE_COMMAND} --start 2050", 2, "--start 2050 leaves no rows, as 'year' runs from 2000 to 2019"),
        (f"{BASE_COMMAND} --encoding nonsense", 2, "--encoding 'nonsense' is not known"),
        (f"{BASE_COMMAND} --out rates.csv/out", 1, "Cannot write"),
    ],
)
def test_invalid_arguments_set_the_message_and_exit_status(arguments, status, message):
    assert message in run_trend(arguments, status).stderr


@pytest.mark.parametrize("first", [43_831, 202_001, 20_200_101])
def test_dates_coded_as_numbers_are_rejected(data, first):
    data.assign(year=data.year - 2000 + first).to_csv("rates.csv", index=False)
    assert "Write the dates like" in run_trend(BASE_COMMAND, 1).stderr


def test_an_export_is_split_by_its_cleaned_labels(data):
    locations = ["East\N{NO-BREAK SPACE}End", *["East End"] * 39]
    gbd = data.assign(
        measure="Deaths", location=locations, val=data.rate, upper=data.rate + 5, lower=data.rate - 5
    )
    gbd.drop(columns="se").to_csv("gbd.csv", index=False)
    expected = ek.joinpoint("val ~ year", gbd.assign(se=1), se="se", by="sex").segments(ci="parametric")
    actual = pd.read_csv(io.StringIO(run_trend("gbd.csv --csv --ci parametric").stdout))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_labels_written_only_once_are_named_as_the_cause(data):
    data.assign(sex=data.sex.where(data.year == 2000)).to_csv("rates.csv", index=False)
    assert "'sex' is blank in 38 rows, from row 3" in run_trend(BASE_COMMAND, 1).stderr


@pytest.mark.parametrize(
    ("years", "status", "message"),
    [
        (np.arange(90, 110) % 100, 1, "jumps from 9 to 90"),
        ([*range(2000, 2019), 201], 1, "jumps from 201 to 2000"),
        ([2020 + month // 12 + (month % 12 + 1) / 100 for month in range(20)], 1, "month or week joined"),
        ([1950, *range(2000, 2019)], 0, "jumps from 1950 to 2000"),
        (2020 + (np.arange(20) + 0.5) / 12, 0, ""),
    ],
)
def test_years_that_are_not_on_one_scale(data, years, status, message):
    data.assign(year=np.tile(years, 2)).to_csv("rates.csv", index=False)
    notes = run_trend(f"{BASE_COMMAND} --ci parametric", status).stderr
    assert message in notes if message else not notes


def test_duplicate_x_values_warn():
    assert (
        "20 rows, from row 22, repeat" in run_trend("rates.csv --x year --y rate --method segmented").stderr
    )
    assert not run_trend("rates.csv --x year --y rate --method segmented --factor sex").stderr


def test_counts_and_populations_have_thousands_not_decimals(data):
    data = data.assign(pop=250_100)[["sex", "year", "deaths", "pop"]]
    data.assign(deaths=data.deaths.map("{:,}".format), pop="250,100").to_csv("rates.csv", index=False)
    actual = run_trend("rates.csv --x year --y deaths --population pop --by sex --csv --ci parametric").stdout
    assert_csv_equal(
        actual, ek.joinpoint("deaths ~ year", data, exposure="pop", by="sex").segments(ci="parametric")
    )


def test_an_edited_report_is_not_replaced():
    run_trend(f"{FAST_COMMAND} --out out")
    Path("out/report.html").write_text("my methods")
    assert "has been edited" in run_trend(f"{FAST_COMMAND} --out out", 1).stderr
    assert Path("out/report.html").read_text() == "my methods"


def test_two_spellings_of_one_series_are_rejected_but_two_series_are_not(data):
    data.assign(sex=data.sex.mask(data.index == 4, "f.")).to_csv("rates.csv", index=False)
    assert "'f.' in row 6, but 'F' in row 2" in run_trend(BASE_COMMAND, 1).stderr
    data.assign(sex=np.repeat(["AA", "Aa"], 20)).to_csv("rates.csv", index=False)
    assert "Aa" in run_trend(BASE_COMMAND).stdout


def test_a_new_report_replaces_the_last_and_nothing_else():
    run_trend(f"{BASE_COMMAND} --selection permutation --permutations 199 --figures 1 --out out")
    Path("out/mine.csv").write_text("kept")
    run_trend(f"{FAST_COMMAND} --out out")
    listed = json.loads(Path("out/settings.json").read_text())["files"]
    assert set(read_files("out")) == {*listed, "settings.json", "mine.csv"}
    assert "tests.csv" not in listed


def test_neither_the_input_nor_another_file_is_overwritten():
    run_trend(f"{FAST_COMMAND} --out out")
    Path("other").mkdir()
    Path("other/knots.csv").write_text("mine")
    before = read_files(".")
    assert "made from" in run_trend("out/fitted.csv --x year --y observed --by sex --out out", 1).stderr
    assert "no earlier report wrote" in run_trend(f"{FAST_COMMAND} --out other", 1).stderr
    assert read_files(".") == before


@pytest.mark.parametrize("directory", ["out", "new/deep"])
@pytest.mark.parametrize("exception", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_an_exception_while_writing_rolls_back(monkeypatch, directory, exception):
    run_trend(f"{FAST_COMMAND} --out out")
    before = read_files(".")
    replace = os.replace
    failed_sources = []

    def replace_or_raise(source, target):
        if Path(source).name == "new4" and not failed_sources:
            failed_sources.append(source)
            raise exception
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_raise)
    run_trend(f"{FAST_COMMAND} --n-knots 0 --out {directory}", 1)
    assert read_files(".") == before


def test_write_report_draws_no_figures_for_many_series(data):
    many = pd.concat(data.assign(copy=number) for number in range(31))
    fits = ek.joinpoint("rate ~ year", many, by=["copy", "sex"])
    assert "none is drawn" in ReportPage(ek.write_report(fits, "out", ci="parametric")).text
    assert_csv_equal(Path("out/segments.csv"), fits.segments(ci="parametric"))
    assert not Path("out/figures").exists()


def test_the_wonder_state_file_goes_to_a_report_in_one_command(reference_data):
    path = reference_data / "trend/files/wonder_states.txt"
    run_trend([str(path), "--out", "out"])
    with pytest.warns(ek.DataWarning):
        data = ek.read_wonder(path)
    fits = ek.joinpoint("`Age Adjusted Rate` ~ Year", data, se="Age Adjusted Rate Standard Error", by="State")
    assert_csv_equal(Path("out/segments.csv"), fits.segments())
    assert all(
        words in ReportPage().text for words in ("Unreliable", "Multiple Cause of Death", "South Dakota")
    )


def test_help_loads_no_heavy_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "epiknot", "trend", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--standard" in process.stdout
    assert "numpy" not in process.stderr


def test_a_series_with_suppressed_rates_is_not_fitted_unless_asked(data):
    words = data.rate.astype(object).mask(data.index.isin([0, 1]), "Suppressed")
    data.assign(rate=words).to_csv("rates.csv", index=False)
    result = run_trend(f"{FAST_COMMAND} --csv --out out")
    assert "The first is 'F': Column 'rate' is suppressed at year 2000 (and 1 more)" in result.stderr
    assert set(pd.read_csv("out/segments.csv").sex) == {"M"}
    assert pd.read_csv("out/not_fitted.csv").series.tolist() == ["F"]
    assert "would be biased" in run_trend("rates.csv --x year --y rate --where sex=F", status=1).stderr
    for remedy in ("--start 2002", "--allow-suppressed"):
        run_trend(f"{FAST_COMMAND} --out out {remedy}")
        assert set(pd.read_csv("out/segments.csv").sex) == {"F", "M"}


def test_rows_that_wonder_hid_count_as_suppressed(data):
    labels = {"Notes": "", "Sex": data.sex, "Sex Code": data.sex, "Year": data.year, "Year Code": data.year}
    table = pd.DataFrame(labels | {"Crude Rate": data.rate}).drop(index=[23, 24])
    Path("wonder.csv").write_text(table.to_csv(index=False) + "---\nShow Suppressed: False\n")
    assert (
        "'M': Column 'Crude Rate' is suppressed at Year 2003 (and 1 more)"
        in run_trend("wonder.csv --ci parametric").stderr
    )


def test_a_report_on_gbd_says_what_was_counted(data):
    shared = {"measure": "Deaths", "cause": "Synthetic fever", "metric": "Number"}
    figures = {
        "sex": data.sex,
        "year": data.year,
        "val": data.deaths,
        "upper": data.deaths + 60,
        "lower": data.deaths - 60,
    }
    pd.DataFrame(shared | figures).to_csv("gbd.csv", index=False)
    result = run_trend("gbd.csv --resamples 99 --figures 0 --out out")
    assert "cause: Synthetic fever" in result.stdout
    assert "counts, not rates" in result.stderr
    assert "<0.021" in result.stdout
    assert "Trends: Deaths (number)" in ReportPage().text


@pytest.mark.parametrize(
    ("variance", "sentence"),
    [("poisson", "the bias of weighting by counts was corrected"), ("nci_poisson", "zero were taken as 0.5")],
)
def test_the_methods_mention_small_counts(data, variance, sentence):
    data.assign(deaths=data.deaths.mask(data.index == 3, 0)).to_csv("rates.csv", index=False)
    run_trend(f"{FAST_COMMAND} --y deaths --population pop --variance {variance} --out out")
    assert sentence in ReportPage().text


def test_a_rate_is_not_divided_by_its_population_again():
    assert (
        "is a rate, not a count"
        in run_trend(f"{FAST_COMMAND} --out out --population pop --method segmented", status=1).stderr
    )


def test_the_commands_of_the_manual(data):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    commands = re.findall(r"^```sh\nepiknot trend (.*)\n```", page, flags=re.M)
    assert len(commands) == page.count("```sh")
    labels = {
        "Notes": "",
        "State": data.sex,
        "State Code": data.sex,
        "Year": data.year,
        "Year Code": data.year,
    }
    counts = {"Deaths": data.deaths, "Population": data["pop"], "Crude Rate": data.rate}
    Path("wonder_states.txt").write_text(
        pd.DataFrame(labels | counts).to_csv(sep="\t", index=False) + "---\n"
    )
    for command in commands:
        run_trend(command)
        assert pd.read_csv("results/knots.csv").knot.tolist() == [2009, 2009]


def write_wonder_export(columns):
    years = np.arange(1999, 2021)
    table = pd.DataFrame({"Notes": "", "Year": years, "Year Code": years, "Population": 3 * 10**8} | columns)
    Path("wonder.txt").write_text(table.to_csv(sep="\t", index=False) + '"---"\n"Dataset: Synthetic"')


@pytest.mark.parametrize("first", [120, 1100, 12_000])
def test_a_rounded_crude_rate_makes_no_joinpoints(first):
    deaths = np.random.default_rng(0).poisson(first * 1.02 ** np.arange(22))
    printed = {"Crude Rate": deaths / 3000, "Crude Rate Standard Error": deaths**0.5 / 3000}
    write_wonder_export({"Deaths": deaths} | {name: values.round(1) for name, values in printed.items()})
    actual = pd.read_csv(io.StringIO(run_trend("wonder.txt --csv --ci parametric").stdout))
    exact = ek.joinpoint("n ~ year", {"n": deaths, "year": np.arange(1999, 2021)}, variance="nci_poisson")
    np.testing.assert_allclose(actual.apc, exact.segments(ci="parametric").apc)


def test_an_export_without_usable_errors_or_rates_says_what_to_do():
    deaths = np.random.default_rng(0).poisson(40_000 * 1.02 ** np.arange(22))
    adjusted = {"Age Adjusted Rate": (deaths / 3300).round(1), "Age Adjusted Rate Standard Error": 0.0}
    write_wonder_export({"Deaths": deaths} | adjusted)
    assert "rounded to 0" in run_trend("wonder.txt --ci parametric").stderr
    write_wonder_export({"Deaths": deaths, "Crude Rate": "Not Applicable"})
    assert "--y Deaths --variance poisson" in run_trend("wonder.txt", status=2).stderr


def test_options_without_effect_are_rejected():
    assert (
        "--alpha needs --selection permutation" in run_trend(f"{BASE_COMMAND} --alpha 0.01", status=2).stderr
    )
    assert "--aapc-last needs --out" in run_trend(f"{BASE_COMMAND} --csv --aapc-last 5", status=2).stderr


def test_errors_that_are_not_rounded_poisson_ones_are_kept():
    write_wonder_export({"Deaths": 30_000, "Crude Rate": 10.0, "Crude Rate Standard Error": 0.25})
    assert (ek.read_wonder("wonder.txt")["Crude Rate Standard Error"] == 0.25).all()


def read_segments(arguments):
    words = shlex.split(arguments) if isinstance(arguments, str) else arguments
    return pd.read_csv(io.StringIO(run_trend([*words, "--csv", "--ci", "parametric"]).stdout))


@pytest.mark.parametrize("options", ["", "--linear", "--method segmented"])
def test_a_zero_width_interval_affects_only_its_series(data, options):
    width = np.linspace(40, 2, 40) * (data.index != 25)
    values = {"val": data.rate, "upper": data.rate + width, "lower": data.rate - width}
    gbd = pd.DataFrame({"measure": "Deaths", "sex": data.sex, "year": data.year} | values)
    gbd.to_csv("gbd.csv", index=False)
    batch = read_segments(f"gbd.csv {options}")
    for sex, rows in gbd.groupby("sex"):
        rows.to_csv("alone.csv", index=False)
        expected = read_segments(f"alone.csv {options}")
        pd.testing.assert_frame_equal(read_segments(f"gbd.csv --where sex={sex} {options}"), expected)
        pd.testing.assert_frame_equal(batch[batch.sex == sex].iloc[:, 1:].reset_index(drop=True), expected)


@pytest.mark.parametrize("condition", ["--where sex=F", "--where sex!=M"])
def test_invalid_rows_that_are_excluded_have_no_effect(data, condition):
    values = {"val": data.rate, "upper": data.rate + 5, "lower": (data.rate - 5).astype(object)}
    gbd = pd.DataFrame({"measure": "Deaths", "sex": data.sex, "year": data.year} | values)
    gbd[:20].to_csv("alone.csv", index=False)
    gbd.loc[[30, 31, 32], "lower"] = [1e6, "text", "1,5"]
    gbd.to_csv("gbd.csv", index=False)
    assert (
        run_trend(f"gbd.csv --ci parametric {condition}").output
        == run_trend("alone.csv --ci parametric").output
    )
    assert "No rows" in run_trend("gbd.csv --where sex=F --where sex!=F", 1).stderr


@pytest.mark.parametrize(
    ("notes", "options", "is_fitted"),
    [
        ("Dataset: Synthetic 2000-2019\n---", "", False),
        ("Dataset: Synthetic 2000-2019\n---", "--start 2003", True),
        ("Dataset: Synthetic 2000-2019\n---", "--start 2002 --where Year!=2002 --where Year!=2010", True),
        ("Dataset: Synthetic 1990-2019\nQuery Parameters:\nYear/Month: 2000; 2001; 2019", "", False),
        ("Dataset: Synthetic\n---", "", True),
    ],
)
def test_hidden_rows_are_counted_from_the_notes_not_from_other_series(data, notes, options, is_fitted):
    labels = {"Notes": "", "Sex": data.sex, "Sex Code": data.sex, "Year": data.year, "Year Code": data.year}
    table = pd.DataFrame(labels | {"Crude Rate": data.rate}).drop(index=[20, 21, 22])
    if "Query" in notes:
        notes = notes.replace("2001", "; ".join(map(str, range(2001, 2019))))
    Path("wonder.csv").write_text(f"{table.to_csv(index=False)}---\n{notes}\nShow Suppressed: False\n")
    assert ("M" in set(read_segments(f"wonder.csv {options}").Sex)) == is_fitted
    run_trend(f"wonder.csv --where Sex=M --ci parametric {options}", 0 if is_fitted else 1)


def test_each_series_is_standardised_over_its_age_range(data):
    rows = pd.concat([data.assign(age="50+"), data[:20].assign(age="0-49", deaths=data.deaths[:20] // 3)])
    rows.to_csv("ages.csv", index=False)
    command = "ages.csv --x year --y deaths --population pop --age age --standard who"
    batch = read_segments(f"{command} --by sex")
    for sex in "FM":
        np.testing.assert_allclose(
            batch.apc[batch.sex == sex], read_segments(f"{command} --where sex={sex}").apc
        )


@pytest.mark.parametrize(
    "names",
    [
        ["a`b", "c\\d", "e\\", "`", "k=v"],
        ["1", "0", "2020", "1.5", "-1"],
        [
            "\N{GREEK SMALL LETTER MU}g",
            "\N{MICRO SIGN}g/l",
            "ann\N{LATIN SMALL LETTER E WITH ACUTE}e",
            "a,b",
            "x>",
        ],
        ["estimate", "observed", "se", "lower", "apc"],
        ["rate", "ages", "count", "start", "dispersion"],
        ["log", "C", "Intercept", "term", "knots"],
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        "--x {0} --y {1} --population {2} --by {4} --where {3}!=none",
        "--x {0} --y {1} --population {2} --by {4} --age {3} --standard who",
        "--x {0} --y {1} --weights {2} --by {4} --factor {3} --method segmented",
    ],
)
def test_column_names_do_not_change_the_result(data, names, template):
    rows = pd.concat([data.assign(age="0-49"), data.assign(age="50+", deaths=2 * data.deaths)])
    if "--where" in template:
        rows["age"] = rows.age.replace("50+", "none")
    plain_names, results = ["year", "deaths", "pop", "age", "sex"], []
    for header in (plain_names, names):
        rows[plain_names].to_csv("named.csv", index=False, header=header)
        words = [word.format(*header) for word in template.split()]
        run_trend(["named.csv", *words, "--ci", "parametric", "--figures", "0", "--out", "out"])
        tables = [pd.read_csv(f"out/{name}.csv") for name in ("segments", "fitted", "nuisance", "knots")]
        results.append([table.iloc[:, 1:].to_numpy(float) for table in tables])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected)


def test_messages_name_options_in_the_report_too(data):
    data.assign(rate=data.rate.mask(data.index == 25, 0)).to_csv("rates.csv", index=False)
    run_trend(f"{FAST_COMMAND} --out out")
    assert "use --linear" in pd.read_csv("out/not_fitted.csv").reason[0]
    assert "log=False" not in ReportPage().text
    message = run_trend(f"{BASE_COMMAND} --grid-points 1 --min-between 1", 2).stderr
    assert "--min-from-end and --min-between must" in message


def test_the_preset_and_fixed_knots(data):
    data = data.assign(deaths=data.deaths // 100)
    data.to_csv("rates.csv", index=False)
    command = "rates.csv --x year --y deaths --population pop --by sex --csv --figures 0 --out out"
    fit = ek.joinpoint("deaths ~ year", data, exposure="pop", by="sex", preset="nci")
    assert_csv_equal(run_trend(f"{command} --preset nci").stdout, fit.segments())
    assert "National Cancer Institute" in ReportPage().text
    assert json.loads(Path("out/settings.json").read_text())["settings"]["variance"] == "nci_poisson"
    fit = ek.joinpoint("deaths ~ year", data, exposure="pop", by="sex", knots=[2005, 2009, 2014])
    assert_csv_equal(run_trend(f"{command} --knots 2005,2009 --knots 2014").stdout, fit.segments())
    assert "joinpoints were fixed in advance at 2005, 2009 and 2014" in ReportPage().text
    assert "exact search" not in ReportPage().text
    run_trend(f"{command} --knots 2009 --method segmented")
    assert "breakpoint was fixed in advance at 2009" in ReportPage().text
    assert "--max-knots does not apply" in run_trend(f"{command} --knots 2009 --max-knots 2", 2).stderr
