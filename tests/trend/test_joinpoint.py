"""The public behaviour of joinpoint: options, edge cases and calibration."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks import trend_data


def test_it_finds_a_known_trend(rates):
    fit = ek.joinpoint("rate ~ year", rates, se="se")
    segments = fit.segments()
    assert fit.knots.tolist() == [2002]
    assert list(segments) == ["start", "end", "slope", "slope_se", "apc", "lower", "upper", "p_value"]
    assert list(fit.aapc()) == ["start", "end", "aapc", "lower", "upper", "p_value", "is_averaged"]
    assert list(fit.tidy()) == ["part", "term", "estimate", "se", "lower", "upper", "p_value"]
    np.testing.assert_allclose(segments.slope, [0.03, -0.02], atol=0.002)
    assert ((segments.lower < segments.apc) & (segments.apc < segments.upper)).all()


def test_the_average_change_is_that_of_the_fitted_line(rates):
    fit = ek.joinpoint("rate ~ year", rates)
    for table, start, end in [
        (fit.aapc(), 1990, 2014),
        (fit.aapc(1995.5, 2004), 1995.5, 2004),
        (fit.aapc(last=5), 2010, 2014),
    ]:
        first, last = fit.predict([start, end]).estimate
        assert (table.start[0], table.end[0]) == (start, end)
        assert table.aapc[0] == pytest.approx(100 * ((last / first) ** (1 / (end - start)) - 1))
    inside, segment = fit.aapc(last=5, ci="parametric").iloc[0], fit.segments(ci="parametric").iloc[1]
    assert (inside.lower, inside.p_value) == pytest.approx((segment.lower, segment.p_value))
    for outside in ({"start": 1980}, {"start": 2005, "end": 2000}, {"last": 26}):
        with pytest.raises(ek.OptionError, match="from 1990 to 2014"):
            fit.aapc(**outside)


def test_bare_values_to_predict_at_are_those_of_the_column(rates):
    shifted, plain = (ek.joinpoint(f"rate ~ {x}", rates).predict([2000]) for x in ("I(year - 1990)", "year"))
    assert shifted.estimate[0] == pytest.approx(plain.estimate[0])


def test_a_logged_response_is_not_logged_twice(rates):
    assert_frame_equal(
        ek.joinpoint("log(rate) ~ year", rates).tidy(), ek.joinpoint("rate ~ year", rates).tidy()
    )


@pytest.mark.parametrize("log", [True, False])
def test_poisson_variance_equals_giving_the_poisson_standard_error(rates, log):
    data = rates.assign(pop=np.linspace(1e6, 2e6, 25), deaths=lambda d: np.round(d.rate * d["pop"] / 1e5))
    data = data.assign(rate=data.deaths / data["pop"] * 1e5, se=np.sqrt(data.deaths) / data["pop"] * 1e5)
    counts = ek.joinpoint("deaths ~ year", data, exposure="pop", log=log)
    expected_fit = ek.joinpoint("rate ~ year", data, se="se", log=log)
    assert_frame_equal(counts.segments(ci="empirical"), expected_fit.segments(ci="empirical"))
    np.testing.assert_allclose(counts.predict().estimate, expected_fit.predict().estimate)
    np.testing.assert_allclose(
        counts.predict(data).expected, expected_fit.predict().estimate * data["pop"] / 1e5
    )


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("mean", [1, 3, 12])
def test_small_counts_do_not_bias_the_level(mean, log):
    deaths = np.random.default_rng(0).poisson(mean, 3000)
    fit = ek.joinpoint("n ~ x", {"x": np.arange(3000), "n": deaths}, variance="poisson", log=log, n_knots=0)
    # NCI's weights are out by a half, or off the log scale by up to one.
    assert fit.predict([1500]).estimate[0] == pytest.approx(deaths.mean(), abs=0.08)
    np.testing.assert_array_equal(fit.predict().observed, deaths)


def test_a_majority_of_zero_counts_raises():
    with pytest.raises(ek.DataError, match="too sparse for joinpoint"):
        ek.joinpoint("n ~ year", {"year": range(20), "n": [0] * 19 + [1]}, variance="poisson")


def test_a_row_with_zero_exposure_is_omitted():
    data = {"year": range(8), "n": [0, 30, 35, 33, 41, 44, 42, 50], "pop": [0] + [1000] * 7}
    assert ek.joinpoint("n ~ year", data, exposure="pop").omitted == {"pop is zero": 1}


def test_coarse_rounding_warns():
    with pytest.warns(ek.DataWarning, match="'rate' has 0.4 .* so rounded"):
        ek.joinpoint("rate ~ year", {"year": range(22), "rate": (0.37 * 1.02 ** np.arange(22)).round(1)})


def test_for_nci_zero_counts_become_a_half_with_a_warning():
    data = {"year": range(8), "deaths": [3, 0, 4, 2, 6, 5, 9, 8]}
    with pytest.warns(ek.DataWarning, match="1 zero counts"):
        fit = ek.joinpoint("deaths ~ year", data, variance="nci_poisson")
    halves = data | {"deaths": np.maximum(data["deaths"], 0.5), "se": np.maximum(data["deaths"], 0.5) ** 0.5}
    assert fit.deviance == pytest.approx(ek.joinpoint("deaths ~ year", halves, se="se").deviance)
    np.testing.assert_array_equal(fit.predict().observed, data["deaths"])


@pytest.mark.parametrize("at", [1996.5, 2001.5, 2002.5])
def test_a_jump_is_recovered_even_beside_a_joinpoint(rates, at):
    fit = ek.joinpoint(
        "rate ~ year", rates.assign(rate=rates.rate * np.where(rates.year > at, 1.3, 1)), jump=at, n_knots=1
    )
    assert fit.comparability_ratio().eval("lower < 1.3 < upper").all()
    assert fit.comparability_ratio(ci="parametric").notna().all(axis=None)
    assert (fit.segments(ci="parametric").slope_se < 0.002).all()
    np.testing.assert_allclose(fit.predict().estimate, fit.predict().observed, rtol=0.03)


def test_autocorrelation_is_estimated_without_much_bias():
    data = trend_data.rates(100, 80, [40], [0.02, -0.01], rho=0.5)
    fits = ek.joinpoint("rate ~ year", data, by="series", rho="estimate", max_knots=2)
    assert fits.overview().rho.mean() == pytest.approx(0.5, abs=0.04)


def test_the_permutation_test_has_nominal_size():
    fits = ek.joinpoint(
        "rate ~ year", trend_data.rates(1000, 15), by="series", selection="permutation", permutations=199
    )
    assert 0.01 < (fits.overview().n_knots > 0).mean() < 0.05 + 3 * 0.007


def test_empirical_intervals_cover():
    data = trend_data.rates(600, 25, [12], [0.02, -0.01])
    segments = ek.joinpoint("rate ~ year", data, by="series", n_knots=1, resamples=399).segments(
        ci="empirical"
    )
    truth = np.tile(100 * np.expm1([0.02, -0.01]), 600)
    assert ((segments.lower < truth) & (truth < segments.upper)).mean() == pytest.approx(0.95, abs=0.02)


def test_results_depend_on_the_seed_but_not_on_threads_or_row_order(rates):
    def tables(data, threads, **options):
        with ek.threads(threads):
            fit = ek.joinpoint(
                "rate ~ year", data, se="se", selection="permutation", permutations=299, **options
            )
            return pd.concat([fit.tests, fit.tidy()])

    assert_frame_equal(tables(rates, 1), tables(rates.sample(frac=1, random_state=0), 3), check_exact=True)
    assert not tables(rates, 1).equals(tables(rates, 1, rng=5))


@pytest.mark.parametrize(
    ("x_shift", "x_scale", "y_scale"), [(1e9, 1, 1), (0, 1e-20, 1e30), (-5e4, 1e12, 1e-30)]
)
@pytest.mark.parametrize("log", [True, False])
def test_units_change_only_what_they_should(rates, x_shift, x_scale, y_scale, log):
    scaled = rates.assign(
        year=(rates.year + x_shift) * x_scale, rate=rates.rate * y_scale, se=rates.se * y_scale
    )
    plain, fit = (ek.joinpoint("rate ~ year", data, se="se", log=log) for data in (rates, scaled))
    np.testing.assert_allclose(fit.knots, (plain.knots + x_shift) * x_scale)
    assert fit.deviance == pytest.approx(plain.deviance)
    columns, factor = ["slope", "slope_se"], (1 if log else y_scale) / x_scale
    np.testing.assert_allclose(fit.segments()[columns], plain.segments()[columns] * factor, rtol=1e-7)
    np.testing.assert_allclose(fit.segments().p_value, plain.segments().p_value)


@pytest.mark.parametrize(
    "convert",
    [
        lambda dates: dates,
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.to_period("M"),
        lambda dates: dates.dt.tz_localize("Europe/Rome"),
        lambda dates: dates.dt.strftime("%Y-%m-%d"),
        lambda dates: dates.astype("timestamp[ms][pyarrow]"),
    ],
)
def test_dates_give_annual_changes_and_dated_joinpoints(rates, convert):
    fit = ek.joinpoint(
        "rate ~ day", rates.assign(day=convert(pd.to_datetime(rates.year.astype(str), format="%Y")))
    )
    assert list(fit.knots) == [np.datetime64("2002-01-01")]
    np.testing.assert_allclose(
        fit.segments().apc, ek.joinpoint("rate ~ year", rates).segments().apc, rtol=1e-3
    )
    assert fit.aapc("2003-01-01").aapc[0] == pytest.approx(fit.segments().apc[1])
    assert "2002-01-01" in repr(fit)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda d: pl.from_pandas(d).lazy(),
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype({"year": "category"}),
        lambda d: d.astype(str),
        lambda d: d.to_dict("list"),
        lambda d: d.set_axis([0] * len(d)),
    ],
)
def test_other_frames_and_types_give_the_same_fit(rates, convert):
    expected = ek.joinpoint("rate ~ year", rates, se="se").tidy(ci="parametric")
    assert_frame_equal(ek.joinpoint("rate ~ year", convert(rates), se="se").tidy(ci="parametric"), expected)


def test_missing_rows_are_omitted_and_counted(rates):
    gappy = rates.assign(rate=rates.rate.mask(rates.index.isin([3, 7])), se=rates.se.mask(rates.index == 9))
    fit = ek.joinpoint("rate ~ year", gappy, se="se")
    assert fit.omitted == {"rate is missing": 2, "se is missing": 1}
    assert fit.deviance == ek.joinpoint("rate ~ year", gappy.dropna(), se="se").deviance
    assert fit.predict().index.equals(gappy.dropna().index)
    assert "2 where rate is missing" in repr(fit)


@pytest.mark.parametrize("selection", ["wbic", "permutation"])
@pytest.mark.parametrize("knots", [[], [2002], [1995, 2008]])
def test_a_perfect_fit_selects_the_minimum_knot_count(rates, knots, selection):
    slopes = [0.01, -0.02, 0.03][: len(knots) + 1]
    exact = rates.assign(rate=np.exp(trend_data.broken_line(rates.year.to_numpy(), knots, slopes)))
    fit = ek.joinpoint("rate ~ year", exact, selection=selection, rho="estimate")
    assert (fit.knots.tolist(), fit.deviance) == (knots, 0)
    expected = 100 * np.expm1([slopes, slopes]).T
    np.testing.assert_allclose(fit.segments(ci="empirical")[["lower", "upper"]], expected)
    # The prior allows a change of slope of at most a million error SDs.
    np.testing.assert_allclose(fit.segments()[["lower", "upper"]], expected, rtol=1e-6)
    assert "fits exactly" in repr(fit)


def test_a_constant_series_has_no_trend(rates):
    segments = ek.joinpoint("rate ~ year", rates.assign(rate=7.0)).segments()
    assert segments[["apc", "lower", "upper"]].to_numpy().tolist() == [[0, 0, 0]]


def replace_value(column, value):
    return lambda data: data.assign(**{column: data[column].astype(object).mask(data.index == 4, value)})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (replace_value("rate", 0), {}, "'rate' has 0.0 in row 4.*log=False"),
        (replace_value("rate", -1.5), {}, "'rate' has -1.5 in row 4"),
        (replace_value("rate", np.inf), {}, "'rate' has inf in row 4"),
        (replace_value("rate", "Suppressed"), {}, "'Suppressed' in row 4, which is not a number"),
        (replace_value("se", 0), {"se": "se"}, "'se' has 0.0 in row 4"),
        (replace_value("se", 1e-12), {"se": "se"}, "times as precise"),
        (replace_value("year", 1990), {}, "'year' has 1990 .* twice.*by="),
        (lambda d: d.assign(rate=d.rate * 1e-200), {"log": False}, "Rescale"),
        (lambda d: d.assign(rate=7.0), {"n_knots": 1}, "fit the series exactly"),
        (lambda d: d.head(2), {}, "needs 3 observations, but there are 2"),
        (lambda d: d.assign(rate=np.nan), {}, "25 were left out as rate is missing"),
        (lambda d: d.head(0), {}, "no rows"),
        (lambda d: d.head(7), {"n_knots": 2}, "room for 1 joinpoints"),
        (lambda d: d, {"se": "SE"}, "Did you mean 'se'"),
        (lambda d: d, {"variance": "poisson"}, "not a count"),
        (lambda d: d, {"se": "se", "exposure": "se"}, "Give se="),
        (lambda d: d, {"jump": 2000}, "between two observations"),
        (lambda d: d, {"jump": 1980.5}, "0 observations before"),
        (lambda d: d, {"rho": 1}, "rho=1"),
        (lambda d: d, {"selection": "aic"}, "'wbic'"),
        (lambda d: d, {"selection": "permutation", "permutations": 50}, "too few"),
        (lambda d: {"year": range(4000), "rate": np.arange(1, 4001)}, {}, "limit of 3,000"),
    ],
)
def test_invalid_input_is_named_in_the_error(rates, change, options, message):
    with pytest.raises(ek.EpiknotError, match=message):
        ek.joinpoint("rate ~ year", change(rates), **options)


def test_the_figure_shows_each_apc_and_keeps_labels_as_text(rates):
    fit = ek.joinpoint("`$ cost $` ~ year", rates.rename(columns={"rate": "$ cost $"}))
    axes = fit.plot(band=True, log_axis=True).axes[0]
    assert [text.get_text()[-6:] for text in axes.get_legend().texts] == [
        f"{apc:+.2f}%" for apc in fit.segments().apc
    ]
    assert axes.get_ylabel() == r"\$ cost \$"
