"""One row or series never changes what is read for another. All data here are synthetic."""

import numpy as np
import pandas as pd
import pytest

import epiknot as ek
from epiknot.readers.loading import load_table
from tests.readers.test_exports import read_with_notes

pytestmark = pytest.mark.filterwarnings("ignore::epiknot.errors.DataWarning")
WONDER_HEADER = "Notes\tArea\tArea Code\tYear\tYear Code\tDeaths\tPopulation\tCrude Rate"
GBD = "measure,location,year,val,upper,lower\nDeaths,A,1990,10,13.919927969,6.080072031\n"


@pytest.fixture
def write_export(tmp_path):
    def write_export(*lines):
        (tmp_path / "export.txt").write_text("\n".join(lines))
        return tmp_path / "export.txt"

    return write_export


def format_series(area, deaths, population, decimals=1, factor=1):
    rates = [
        "Unreliable" if count < 20 else f"{factor * 1e5 * count / population:.{decimals}f}"
        for count in deaths
    ]
    return [
        f"\t{area}\t{area}\t{year}\t{year}\t{count}\t{population}\t{rate}"
        for year, count, rate in zip(range(2000, 2100), deaths, rates, strict=False)
    ]


def test_rounded_rates_are_restored_beside_an_unreliable_one(write_export):
    deaths = np.array([15, 40, 80, 120, 160, 200, 240, 280, 320, 330, 360])
    actual = ek.read_wonder(write_export(WONDER_HEADER, *format_series("A", deaths, 330_000_000), "---"))
    np.testing.assert_allclose(actual["Crude Rate"], deaths / 3300, rtol=1e-14)


def test_one_rate_with_another_denominator_affects_only_its_row(write_export):
    rows = format_series("A", [15, 40, 80, 120], 330_000_000)
    rows.append("\tA\tA\t2004\t2004\t10000\t330000000\t6.1")
    actual = ek.read_wonder(write_export(WONDER_HEADER, *rows, "---"))
    np.testing.assert_allclose(actual["Crude Rate"], [15 / 3300, 40 / 3300, 80 / 3300, 120 / 3300, 6.1])
    np.testing.assert_allclose(actual["Crude Rate Standard Error"], actual["Crude Rate"] / actual.Deaths**0.5)


@pytest.mark.parametrize("seed", range(8))
def test_each_wonder_series_is_read_as_it_is_alone(write_export, seed):
    rng = np.random.default_rng(seed)
    series = {
        area: format_series(
            area,
            rng.poisson(rng.choice([15, 22, 300]), 8),
            rng.choice([53_111, 330_000_001]),
            decimals=rng.choice([1, 4]),
            factor=rng.choice([1, 1, 2]),
        )
        for area in "ABCD"
    }
    notes = ["---", "Query Parameters:", "Calculate Rates Per: 100,000"]
    together = ek.read_wonder(write_export(WONDER_HEADER, *np.concatenate(list(series.values())), *notes))
    for area, rows in series.items():
        alone = ek.read_wonder(write_export(WONDER_HEADER, *rows, *notes))
        actual = together.loc[together.Area == area, alone.columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, alone, check_dtype=False, check_exact=True)


def test_a_row_without_a_year_leaves_the_other_years_numeric(write_export):
    rows = [*format_series("A", [30, 40], 100_000), "\tA\tA\tNot Stated\tNS\t30\t100000\t30.0"]
    actual, notes = read_with_notes(ek.read_wonder, write_export(WONDER_HEADER, *rows, "---"))
    assert actual.Year.tolist() == [2000, 2001]
    assert "row 4: 'Year' is not a date" in notes


def test_a_second_wonder_export_is_not_discarded_as_notes(write_export):
    export = [WONDER_HEADER, *format_series("A", [30, 40], 100_000), "---", "Dataset: Synthetic"]
    with pytest.raises(ek.DataError, match="Row 6 starts a second export"):
        ek.read_wonder(write_export(*export, *export))


def test_seerstat_rows_with_an_unknown_year_or_a_large_count(write_export):
    rows = ["2000\t1.5\t0.2\t20", "2001\t1.6\t0.2\t30", "2002\t1.7\t0.1\t1,234", "Unknown\t0.5\t0.1\t10"]
    header = "Year of diagnosis\tDelay-Adjusted Rate\tStandard Error\tCount\tPopulation"
    path = write_export(header, *(f"{row}\t1,000,000" for row in rows))
    actual, notes = read_with_notes(ek.read_seerstat, path)
    assert actual["Year of diagnosis"].tolist() == [2000, 2001, 2002]
    assert actual.Count.tolist() == [20, 30, 1234]
    assert "row 5: no calendar year, such as 'Unknown'" in notes
    assert load_table(path, []).roles.y == "Delay-Adjusted Rate"


def test_gbd_rows_with_an_empty_or_reversed_interval(write_export):
    actual, notes = read_with_notes(
        ek.read_gbd, write_export(GBD + "Deaths,B,1990,1,1,1", "Deaths,C,1990,1,0.9,1.1")
    )
    np.testing.assert_allclose(actual.se, [2, 0, np.nan])
    assert "first in row 4" in notes


def test_rows_that_are_not_selected_are_never_parsed(write_export):
    path = write_export(GBD + "Deaths,B,1990,1,unknown,1")
    table = load_table(path, [], select_rows=lambda table: table.filter_rows({("location", True): ["A"]}))
    np.testing.assert_allclose(table.parse_numbers(table.roles.se), [2])


def test_one_single_year_does_not_turn_seerstat_periods_into_totals(write_export):
    periods = ["2010-2014", "2015-2019", "2020"]
    path = write_export(
        "Year\tCrude Rate\tCount\tPopulation", *(f"{period}\t3.0\t30\t1000000" for period in periods)
    )
    assert ek.read_seerstat(path).Year.tolist() == periods
