"""Suppressed counts are censored, not missing. All data here are synthetic."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

import epiknot as ek
from epiknot.cli import main
from epiknot.reference.censored_counts import fit_censored_line

pytestmark = pytest.mark.filterwarnings("ignore::epiknot.errors.DataWarning")
YEARS = np.arange(1999, 2021)
HEADER = "Notes\tState\tState Code\tYear\tYear Code\tDeaths\tPopulation\tCrude Rate\tAge Adjusted Rate"
BENT_MEANS = np.exp(np.interp(YEARS, [1999, 2010, 2020], np.log([5, 14, 120])))
FALLING_COUNTS = np.random.default_rng(1).poisson(np.geomspace(30, 5, 22))


def simulate_counts(means, seed=0, sigma=0.0):
    rng = np.random.default_rng(seed)
    population = np.linspace(0.9e5, 1.1e5, len(means))
    counts = rng.poisson(means * (rng.gamma(1 / sigma, sigma, len(means)) if sigma else 1))
    return pd.DataFrame({"year": YEARS, "deaths": np.where(counts < 10, np.nan, counts), "pop": population})


def fit_reference(data, knots=(), **options):
    columns = (data.year, data.deaths.fillna(0), data.deaths.fillna(9), data["pop"])
    return fit_censored_line(*(column.to_numpy(float) for column in columns), knots, **options)


def write_wonder(path, series, notes=("Show Suppressed: True", "Show Zero Values: True"), hides=False):
    lines = [HEADER]
    for state, counts in series.items():
        for year, count in zip(YEARS, counts, strict=True):
            population = round(1e5 * 1.01 ** (year - 1999))
            rate = f"{1e5 * count / population:.6f}"
            deaths, rate = (count, rate) if count >= 10 else ("Suppressed", "Suppressed")
            if count >= 10 or not hides:
                lines.append(f"\t{state}\t{state}\t{year}\t{year}\t{deaths}\t{population}\t{rate}\t{rate}")
    closing = ["---", "Dataset: Synthetic, 1999-2020", "Query Parameters:", *notes] if notes else []
    path.write_text("\n".join([*lines, *closing]))
    return path


@pytest.fixture
def export(tmp_path):
    return write_wonder(tmp_path / "wonder.txt", {"A": FALLING_COUNTS, "B": 10 * FALLING_COUNTS + 100})


@pytest.mark.parametrize("knots", [[], [2010]])
@pytest.mark.parametrize("family", [None, "poisson", "quasipoisson", "negative_binomial"])
def test_fit_maximises_the_censored_likelihood(family, knots):
    is_overdispersed = family == "negative_binomial"
    data = simulate_counts(BENT_MEANS, sigma=0.2 * is_overdispersed)
    options = {"exposure": "pop", "upper": 9} | ({"knots": knots} if knots else {"n_knots": 0})
    fit = (
        ek.segmented("deaths ~ year", data, family=family, **options)
        if family
        else ek.joinpoint("deaths ~ year", data, **options)
    )
    slopes, loglik = fit_reference(data, knots, overdispersed=is_overdispersed)
    # The reference's optimiser, and scoring with a nuisance parameter, stop at about this precision.
    np.testing.assert_allclose(fit.segments(ci="parametric").slope, slopes, atol=2e-5)
    if family != "quasipoisson":
        assert fit.state.loglik[0] == pytest.approx(loglik, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_the_joinpoint_of_maximum_likelihood(seed):
    data = simulate_counts(np.exp(np.interp(YEARS, [1999, 2010, 2020], np.log([90, 7, 40]))), seed)
    options = {"exposure": "pop", "upper": 9}
    logliks = [
        ek.joinpoint("deaths ~ year", data, knots=[year], **options).state.loglik[0] for year in YEARS[2:-2]
    ]
    fit = ek.joinpoint("deaths ~ year", data, **options)
    assert fit.state.knots.tolist() == [[YEARS[2 + np.argmax(logliks)]]]
    assert fit.state.loglik[0] == pytest.approx(max(logliks))


@pytest.mark.parametrize(
    "options", [{"log": False}, {"jump": 2015.5}, {"selection": "permutation", "permutations": 99}]
)
def test_an_uninformative_bound_leaves_the_score_equations_of_the_other_rows(options):
    data = simulate_counts(np.linspace(300, 900, 22))
    masked = data.assign(deaths=data.deaths.mask(data.index == 0), bound=1000)
    fit = ek.joinpoint("deaths ~ year", masked, exposure="pop", upper="bound", max_knots=1, **options)
    table = fit.predict()[1:]
    # A bound far above the mean says nothing, so the other rows' Poisson scores sum to zero.
    scores = (data.deaths[1:] - table.expected) / (1 if options.get("log", True) else table.estimate)
    np.testing.assert_allclose([scores.sum(), scores @ np.arange(21)], 0, atol=1e-3)


@pytest.mark.parametrize(
    ("fit_model", "options"),
    [
        (ek.joinpoint, {"variance": "poisson"}),
        (ek.segmented, {"family": "quasipoisson"}),
        (ek.okls, {"family": "poisson"}),
    ],
)
def test_aapc_is_unbiased_and_covers_with_half_the_counts_suppressed(fit_model, options):
    counts = np.random.default_rng(0).poisson(np.geomspace(22, 4, 22), (200, 22)).ravel()
    data = pd.DataFrame({"id": np.arange(200).repeat(22), "year": np.tile(YEARS, 200)})
    data["deaths"] = np.where(counts < 10, np.nan, counts)
    table = fit_model("deaths ~ year", data, by="id", upper=9, n_knots=0, **options).aapc(ci="parametric")
    truth = 100 * ((4 / 22) ** (1 / 21) - 1)
    assert table.aapc.mean() == pytest.approx(truth, abs=0.4)
    assert ((table.lower < truth) & (truth < table.upper)).mean() >= 0.92


def test_bounds_survive_row_operations_and_conversion(export):
    data = ek.read_wonder(export)
    is_suppressed = data.Deaths.isna()
    assert data.loc[is_suppressed, ["Deaths Censored Min", "Deaths Censored Max"]].eq([1, 9]).all(axis=None)
    assert len(data.dropna()) == np.count_nonzero(~is_suppressed)
    rows = data[data.State == "A"]
    expected = ek.joinpoint("Deaths ~ Year", rows, exposure="Population").state.slopes
    rows.to_csv(export, index=False)
    for frame in (pd.concat([rows[9:], rows[:9]]), pl.from_pandas(rows).lazy(), ek.read_table(export)):
        np.testing.assert_allclose(
            ek.joinpoint("Deaths ~ Year", frame, exposure="Population").state.slopes, expected
        )
    crude = ek.joinpoint("`Crude Rate` ~ Year", data, se="Crude Rate Standard Error", by="State")
    np.testing.assert_allclose(crude["A"].state.slopes, expected)
    alone = ek.joinpoint("`Crude Rate` ~ Year", data[data.State == "B"], se="Crude Rate Standard Error")
    np.testing.assert_array_equal(crude["B"].state.slopes, alone.state.slopes)


@pytest.mark.parametrize("notes", [(), ("Show Suppressed: False", "Show Zero Values: False")])
def test_hidden_rows_are_restored_with_bounds_and_populations(tmp_path, export, notes):
    series = {"A": FALLING_COUNTS, "B": 10 * FALLING_COUNTS + 100}
    actual = ek.read_wonder(write_wonder(tmp_path / "hidden.txt", series, notes, hides=True))
    actual = actual.sort_values(["State", "Year"], ignore_index=True)
    expected = ek.read_wonder(export)
    columns = ["State", "Year", "Year Code", "Deaths", "Deaths Censored Max"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])
    np.testing.assert_allclose(actual.Population, expected.Population, rtol=1e-4)
    assert (actual["Deaths Censored Min"][actual.Deaths.isna()] == 0).all()


def test_a_row_deleted_from_a_large_series_gets_no_bound(tmp_path):
    series = {"A": np.where(YEARS == 2010, 0, 5000)}
    assert len(ek.read_wonder(write_wonder(tmp_path / "a.txt", series, (), hides=True))) == 21
    data = ek.read_wonder(write_wonder(tmp_path / "a.txt", series, ["Show Suppressed: False"], hides=True))
    with pytest.raises(ek.DataError, match="suppressed at Year 2010, with no known bound"):
        ek.joinpoint("Deaths ~ Year", data, exposure="Population")


def test_notes_may_say_that_zeros_are_suppressed(tmp_path):
    notes = ["Show Suppressed: True", "---", "Counts of zero to nine (0-9) deaths are suppressed."]
    data = ek.read_wonder(write_wonder(tmp_path / "a.txt", {"A": FALLING_COUNTS}, notes))
    assert data["Deaths Censored Min"].min() == 0


@pytest.mark.parametrize(
    ("blank", "footnote", "bound"),
    [
        (" ", "", np.nan),
        (".", "", np.nan),
        ("^", "^ Statistic not displayed due to fewer than 16 cases.", 15),
    ],
)
def test_seerstat_blanks_are_suppressed(tmp_path, blank, footnote, bound):
    lines = ["Year of diagnosis\tAge-Adjusted Rate\tCount\tPopulation"]
    for year, count in zip(YEARS, FALLING_COUNTS, strict=True):
        lines.append(
            f"{year}\t{count / 10}\t{count}\t1000000" if count > 15 else f"{year}\t{blank}\t{blank}\t1000000"
        )
    (tmp_path / "a.txt").write_text("\n".join([*lines, footnote]))
    data = ek.read_seerstat(tmp_path / "a.txt")
    np.testing.assert_array_equal(
        data["Count Censored Max"], np.where(FALLING_COUNTS > 15, FALLING_COUNTS, bound)
    )
    with pytest.raises(ek.DataError, match="Model the counts behind it with exposure="):
        ek.joinpoint("`Age-Adjusted Rate` ~ `Year of diagnosis`", data)
    fit = ek.joinpoint("Count ~ `Year of diagnosis`", data, exposure="Population", upper=15)
    assert np.count_nonzero(fit.state.rows.is_censored) == np.count_nonzero(FALLING_COUNTS < 16)


@pytest.mark.parametrize(
    ("fit_model", "formula", "options", "message"),
    [
        (ek.joinpoint, "`Age Adjusted Rate` ~ Year", {}, "'Age Adjusted Rate' is suppressed at Year 20"),
        (ek.joinpoint, "I(Deaths / Population) ~ Year", {}, "would be biased"),
        (ek.joinpoint, "renamed ~ Year", {"variance": "poisson"}, "no known bound.*upper=9"),
        (ek.joinpoint, "Deaths ~ Year", {"variance": "poisson", "rho": 0.3}, "Leave out rho="),
        (ek.joinpoint, "Deaths ~ Year", {"exposure": "renamed"}, "'renamed' is missing too"),
        (ek.joinpoint, "Deaths ~ Year", {"upper": 9}, "needs a column of counts"),
        (ek.joinpoint, "Deaths ~ Year", {"variance": "poisson", "upper": -1}, "upper"),
        (
            ek.joinpoint,
            "Deaths ~ Year",
            {"variance": "poisson", "upper": "Population"},
            "not from 0 to 1,000",
        ),
        (ek.okls, "log(`Crude Rate`) ~ Year", {}, "family='poisson'"),
    ],
)
def test_a_series_without_a_censored_likelihood_is_refused(export, fit_model, formula, options, message):
    data = ek.read_wonder(export).query("State == 'A'").assign(renamed=lambda rows: rows.Deaths)
    with pytest.raises(ek.EpiknotError, match=message):
        fit_model(formula, data, **options)


def test_a_standardised_rate_with_a_suppressed_count_is_refused(export):
    data = ek.read_wonder(export).assign(age=lambda rows: rows.State.map({"A": "0-49", "B": "50+"}))
    rates = ek.age_standardise(
        data, count="Deaths", population="Population", age="age", standard="who", by="Year"
    )
    with pytest.raises(ek.DataError, match="'rate' is suppressed"):
        ek.joinpoint("rate ~ Year", rates, se="se")


def test_results_show_the_censored_rows(export):
    fits = ek.joinpoint("Deaths ~ Year", ek.read_wonder(export), exposure="Population", by="State")
    is_suppressed = FALLING_COUNTS < 10
    assert f"{is_suppressed.sum()} of 44 counts are suppressed" in str(fits.summary())
    table = fits["A"].predict()
    np.testing.assert_array_equal(table.observed_max.notna(), is_suppressed)
    np.testing.assert_array_equal(fits["A"].residuals().isna(), is_suppressed)
    markers = [line for line in fits["A"].plot().axes[0].lines if line.get_marker() == "v"]
    np.testing.assert_allclose(markers[0].get_ydata(), table.observed_max.dropna())


@pytest.mark.parametrize(
    "options", ["--population Population", "--population Population --upper 9", "--y 'Crude Rate'"]
)
def test_command_fits_censored_counts(export, tmp_path, options):
    result = CliRunner().invoke(
        main, f"trend {export} {options} --ci parametric --figures 0 --out {tmp_path}/out"
    )
    assert "counts are suppressed, and were fitted as censored" in result.stderr
    expected = ek.joinpoint("Deaths ~ Year", ek.read_wonder(export), exposure="Population", by="State")["A"]
    assert pd.read_csv(tmp_path / "out/segments.csv").slope[0] == pytest.approx(expected.state.slopes[0, 0])
    assert "interval-censored" in (tmp_path / "out/report.html").read_text()
