from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import epiknot as ek
from epiknot import age_standardise, standard_population

FIVES = [f"{age}-{age + 4}" for age in range(0, 85, 5)] + ["85+"]
# As published: the US standard million (Anderson and Rosenberg 1998), Ahmad et al. 2001, Segi, and Eurostat 2013.
PUBLISHED = {
    "us2000": (
        ["<1", "1-4", *(f"{age}-{age + 9}" for age in range(5, 85, 10)), "85+"],
        "13818 55317 145565 138646 135573 162613 134834 87247 66037 44842 15508",
    ),
    "who": (FIVES, "8860 8690 8600 8470 8220 7930 7610 7150 6590 6040 5370 4550 3720 2960 2210 1520 910 635"),
    "segi": (FIVES, "24 20 18 18 16 16 12 12 12 12 10 8 8 6 4 2 1 1"),
    "european2013": (FIVES, "10 11 11 11 12 12 13 14 14 14 14 13 12 11 10 8 5 5"),
}


def build_counts(labels, deaths=None, population=1000):
    deaths = np.arange(1, len(labels) + 1) if deaths is None else deaths
    return pd.DataFrame({"age": labels, "deaths": deaths, "pop": population})


def standardise_counts(data, standard="who", **options):
    return age_standardise(data, count="deaths", population="pop", age="age", standard=standard, **options)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_weights_are_the_published_ones(name):
    labels, weights = PUBLISHED[name][0], np.array(PUBLISHED[name][1].split(), dtype=float)
    one_death_each = [
        build_counts(labels, deaths, 1).assign(age_index=index)
        for index, deaths in enumerate(np.eye(len(labels)))
    ]
    actual = standardise_counts(pd.concat(one_death_each), name, by="age_index", per=1).rate
    # The standard million comes from populations rounded to thousands, each of which is 3.6e-6 of the total.
    np.testing.assert_allclose(
        actual, weights / weights.sum(), atol=3.6e-6 if name == "us2000" else 1e-12, rtol=0
    )


def test_the_us_standard_has_its_published_total():
    assert standard_population("us2000").sum() == 274_633_642


def test_rate_and_error_match_the_formula():
    row = standardise_counts(
        build_counts(["0-39", "40+"], [4, 90], [2000, 3000]), {"0-39": 3, "40+": 1}, per=1000
    ).iloc[0]
    assert row.rate == pytest.approx(0.75 * 2 + 0.25 * 30)
    assert row.se == pytest.approx(np.hypot(0.75 * 2 / 2, 0.25 * 30 / np.sqrt(90)))
    assert (row.ages, row["count"], row.population, row.crude_rate) == ("0+", 94, 5000, 18.8)


@pytest.mark.parametrize("deaths", [0, 1, 12, 500])
def test_one_age_group_has_the_exact_poisson_interval(deaths):
    row = standardise_counts(build_counts(["40-44"], [deaths]), per=1000, level=0.9).iloc[0]
    assert row.lower == pytest.approx(stats.chi2.ppf(0.05, 2 * deaths) / 2 if deaths else 0)
    assert row.upper == pytest.approx(stats.chi2.ppf(0.95, 2 * deaths + 2) / 2)


def test_errors_and_intervals_are_calibrated():
    population, risk = np.linspace(9000, 700, 18), 1e-4 * np.exp(np.arange(18) / 4)
    truth = standardise_counts(build_counts(FIVES, population * risk, population)).rate[0]
    deaths = np.random.default_rng(0).poisson(population * risk, (4000, 18))
    data = build_counts(FIVES * 4000, deaths.ravel(), np.tile(population, 4000)).assign(
        run=np.repeat(range(4000), 18)
    )
    actual = standardise_counts(data, by="run")
    assert np.sqrt((actual.se**2).mean()) == pytest.approx(actual.rate.std(), rel=0.04)
    assert 0.94 < ((actual.lower < truth) & (truth < actual.upper)).mean() < 0.98


@pytest.mark.parametrize(
    "labels",
    [
        ["< 1 year", "1-4 years", "5-84 years", "85+ years"],
        ["00 years", "01-04 years", "05-84 years", "85 years and over"],
        ["Under 1", "1 to 4", "5 \N{EN DASH} 84", "≥85"],
        ["Y_LT1", "Y1-4", "Y5-84", "Y_GE85"],
        ["0", "01_04", "age 5-84", "85 plus"],
        ["0-1", "1-5", "5-85", "85+"],
        ["<1", "1-5", "5-85", "85+"],
        ["<1 yr", "1-<5 yr", "5-<85 yr", ">84"],
        ["0 anos", "1 a 4 anos", "5 a 84 anos", "85 anos e mais"],
        pd.IntervalIndex.from_breaks([0, 1, 5, 85, np.inf], closed="left"),
        pd.IntervalIndex.from_breaks([-1, 0, 4, 84, np.inf]),
        ["(-0.001, 0.0]", "(0.0, 4.0]", "(4.0, 84.0]", "(84.0, inf]"],
        [0, 1, 5, 85],
        ["[0]", "[1-4]", "[5-84]", "[85+]"],
        ["Age00", "Age01_04", "Age05_84", "Age85_over"],
        ["AGELT1", "AGE1-4", "AGE5-84", "AGE85PLUS"],
        ["AGEGROUP_MONTHS0-11", "AGEGROUP_YEARS01-04", "YEARS05-84", "YEARS85PLUS"],
        ["Less than 1 year", "From 1 to 4 years", "From 5 to 84 years", "85 years or over"],
        ["Y_LT1:Less than 1 year", "Y1-4:From 1 to 4 years", "Y5-84", "Y_OPEN"],
        ["Y0", "Y1-4", "Y5-84", "Open-ended age class"],
        ["Aged under 1 year", "Aged 1 to 4 years", "Age 5 - 84", "Aged 85 years and over"],
        ["0-364 days", "12-59 months", "5 to 84", "85 plus"],
    ],
)
def test_label_formats(labels):
    pd.testing.assert_frame_equal(
        standardise_counts(build_counts(labels)),
        standardise_counts(build_counts(["0", "1-4", "5-84", "85+"])),
    )


@pytest.mark.parametrize(("first", "last", "covered"), [(0, 85, "0+"), (18, 100, "18+"), (40, 69, "40-69")])
def test_single_years_as_numbers(first, last, covered):
    actual = standardise_counts(build_counts(range(first, last + 1)), per=1000).iloc[0]
    weights = standard_population("who").to_numpy()[first : None if "+" in covered else last + 1]
    expected = np.average(np.minimum(np.arange(len(weights)), last - first) + 1, weights=weights)
    assert (actual.ages, actual.rate) == (covered, pytest.approx(expected))


def test_swapped_columns_warn():
    with pytest.warns(ek.DataWarning, match="swapped"):
        standardise_counts(build_counts(["0+"], [1000], 30))


def test_part_of_the_range_uses_that_part_of_the_standard():
    row = standardise_counts(build_counts(["35-44", "45-54", "55-64"]), "segi", per=1000).iloc[0]
    assert (row.ages, row.rate) == ("35-64", pytest.approx((12 * 1 + 11 * 2 + 8 * 3) / 31))


@pytest.mark.parametrize("oldest", [["85-89", "90+"], ["85-94", "95-104"]])
def test_groups_finer_than_the_standard_are_pooled(oldest):
    fine = build_counts(["80", "81-84", *oldest], [1, 2, 3, 4], [10, 20, 30, 90])
    assert standardise_counts(fine, "segi", per=1).rate[0] == pytest.approx((3 / 30 + 7 / 120) / 2)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0-17", "18-64", "65+"], "0-17, which split the standard's group 15-19"),
        (["18-19", "20+"], "18-19, which split"),
        (["80-84", "85-89"], "85-89, which split the standard's group 85\\+"),
        (["0-79", "80-89", "90+"], "80-89, which split the standard's group 85\\+"),
        (["0-4", "10-14"], "nothing for ages 5-9"),
        (["0-4", "5-9", "0-14"], "overlap"),
        (["0-4", "5-Sep"], "'5-Sep', which is not an age group"),
        (["<6 months", "1-4"], "nothing for ages 6 months to under 1,"),
        (["<1", "0", "1+"], "overlap"),
        (["9-5"], "holds no ages"),
        (list(range(1, 19)), "ages or the codes"),
        ([40, 45, 50], "where the last group ends"),
        ([70, 80, 85], "uneven steps"),
        (["0-4", "0-4"], "occurs twice"),
        (["All ages"], "no age groups"),
    ],
)
def test_groups_that_cannot_be_weighted_raise(labels, message):
    with pytest.raises(ek.DataError, match=message):
        standardise_counts(build_counts(labels), "segi")


@pytest.mark.parametrize("defect", ["absent", "deaths", "pop", "zero_population"])
def test_a_missing_cell_is_never_zero(defect):
    data = pd.concat([build_counts(FIVES).assign(year=year) for year in (2000, 2001)], ignore_index=True)
    if defect == "absent":
        data = data.drop(20)
    elif defect == "zero_population":
        data.loc[20, ["deaths", "pop"]] = 0
    else:
        data[defect] = data[defect].mask(data.index == 20)
    with pytest.warns(ek.DataWarning, match="1 of 2 rates are missing.*year 2001, ages 10-14"):
        actual = standardise_counts(data, by="year")
    assert actual.rate[0] == standardise_counts(build_counts(FIVES)).rate[0]
    assert actual.loc[1, ["rate", "se", "lower", "upper"]].isna().all()


@pytest.mark.parametrize(
    "labels",
    [
        ["0-6 days", "7-27 days", "1-5 months", "6-11 months", "12-23 months", "2-4 years"],
        ["Early Neonatal", "Late Neonatal", "Post Neonatal", "1 to 4"],
        ["<28 days", "28-364 days", "1-4 years"],
        ["Neonatal", "28 days to 1 year", "01-04"],
        ["Under 1 week", "1-3 weeks", "4 weeks and under 1 year", "1-4"],
        ["DAYS0-27", "MONTHS1-11", "YEARS01-04"],
        ["D0", "D1-6", "D7-27", "M1-11", "Y1-4"],
        ["< 1 hour", "1-23 hours", "1-6 days", "7-27 days", "28-364 days", "1-4 years"],
        ["Aged 4 years and under"],
    ],
)
def test_infant_groups_are_pooled_into_the_standards_group(labels):
    data, standard = build_counts([*labels, "5+"]), {"0-4": 1, "5+": 3}
    expected = (data.deaths[:-1].mean() + 3 * data.deaths.iloc[-1]) / 4
    assert standardise_counts(data, standard, per=1000).rate[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "extra_labels",
    [
        ["All ages", "Age-standardized", "<5 years", "5-14 years", "70+ years", "<20 years"],
        ["TOTAL", "Y_LT15", "Y15-24", "Y_LT65", "Y_GE65"],
        ["[All]", "Age_all", "AGEGROUP_YEARSALL", "Total: All usual residents", "All categories: Age", "0+"],
    ],
)
def test_totals_and_aggregates_are_not_counted_twice(extra_labels):
    labels = ["<1", "1-4", *FIVES[1:]]
    pd.testing.assert_frame_equal(
        standardise_counts(build_counts([*labels, *extra_labels])), standardise_counts(build_counts(labels))
    )


@pytest.mark.parametrize("label", ["Unknown", "UNK", "[Unknown]", "Age_unknown", "Not Stated", "NS", None])
def test_events_of_unknown_age_scale_the_rate_and_its_error(label):
    labels, population = ["0-44", "45-64", "65+"], [6e5, 3e5, 1e5]
    known = build_counts(labels, [90, 360, 1350], population)
    with pytest.warns(ek.DataWarning, match="200 events of unknown age"):
        actual = standardise_counts(pd.concat([known, build_counts([label], [200], np.nan)])).iloc[0]
    complete = standardise_counts(build_counts(labels, [100, 400, 1500], population)).iloc[0]
    for name in ("rate", "count", "crude_rate"):
        assert actual[name] == pytest.approx(complete[name])
    for name in ("se", "lower", "upper"):
        assert actual[name] == pytest.approx(standardise_counts(known)[name][0] * 2000 / 1800)


def test_a_total_with_a_blank_label_is_not_an_unknown_age():
    data = build_counts(["0-44", "45+", None], [1, 2, 3], [100, 200, 300])
    pd.testing.assert_frame_equal(standardise_counts(data), standardise_counts(data[:2]))


def test_unknown_ages_that_cannot_be_distributed():
    with pytest.raises(ek.DataError, match="3 events of unknown age, but its groups cover only ages 35-64"):
        standardise_counts(build_counts(["35-44", "45-64", "Unknown"]))
    with pytest.warns(ek.DataWarning) as caught:
        assert standardise_counts(build_counts(["0+", "Unknown"], [0, 3])).rate.isna().all()
    assert "none of their events has a known age" in str(caught[-1].message)
    with pytest.warns(ek.DataWarning, match="1 rows of unknown age have no count"):
        assert standardise_counts(build_counts(["0+", "Unknown"], [2, np.nan]), per=1000).rate[0] == 2


@pytest.mark.filterwarnings("ignore::epiknot.DataWarning")
@given(
    st.lists(st.tuples(st.sets(st.integers(1, 100), max_size=5), st.integers(0, 9)), min_size=2, max_size=4)
)
def test_each_rate_is_the_same_alone_as_in_a_batch(specifications):
    parts = []
    for index, (cuts, unknown_count) in enumerate(specifications):
        starts = [0, *sorted(cuts)]
        labels = [f"{low}-{high - 1}" for low, high in pairwise(starts)] + [f"{starts[-1]}+", "UNK"]
        parts.append(build_counts(labels, [*range(1, len(labels)), unknown_count]).assign(site=index))
    expected = pd.concat([standardise_counts(part, by="site") for part in parts], ignore_index=True)
    pd.testing.assert_frame_equal(standardise_counts(pd.concat(parts), by="site"), expected)


def test_an_absent_oldest_group_does_not_make_a_truncated_rate():
    data = pd.concat([build_counts(FIVES).assign(year=2000), build_counts(FIVES[:-1]).assign(year=2001)])
    with pytest.warns(ek.DataWarning, match=r"year 2001, ages 85\+"):
        assert standardise_counts(data, by="year").rate.isna().tolist() == [False, True]


def test_by_columns_named_like_results_stay_distinct():
    actual = standardise_counts(build_counts(FIVES).assign(rate="a", by_rate="b"), by=["rate", "by_rate"])
    assert actual.iloc[0, :2].to_dict() == {"by_by_rate": "a", "by_rate": "b"}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (build_counts(["0+"], [-9]), {}, "-9 in row 0, which is negative"),
        (build_counts(["0+"], [1], 0), {}, "leaves no one"),
        (build_counts(["0+"], ["Suppressed"]), {}, "not a number"),
        (build_counts(["0+"]), {"standard": "world"}, "Use one of 'us2000'"),
        (build_counts(["0+"]), {"standard": {"0-64": 1}}, "covers only 0-64"),
        (build_counts(["0+"]), {"standard": {"0+": 0}}, "not a positive weight"),
        (build_counts(["0+"]), {"standard": {}}, "no age groups"),
        (build_counts(["0+"]), {"standard": [1, 2]}, "is a list. Give one of 'us2000'"),
        (build_counts(["0+"]), {"by": "age"}, "Leave it out"),
    ],
)
def test_invalid_input_raises(data, options, message):
    with pytest.raises(ek.EpiknotError, match=message):
        standardise_counts(data, **options)


@given(st.sets(st.integers(1, 100), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_any_grouping_in_any_order_matches_a_sum_over_single_years(cuts, random):
    starts = [0, *sorted(cuts)]
    labels = [f"{low}-{high - 1}" for low, high in pairwise(starts)] + [f"{starts[-1]}+"]
    data = build_counts(labels).iloc[random.sample(range(len(labels)), len(labels))]
    single = np.searchsorted(starts, np.arange(101), side="right")
    expected = np.average(single, weights=standard_population("us2000"))
    assert standardise_counts(data, "us2000", per=1000).rate[0] == pytest.approx(expected)


def test_joinpoint_accepts_the_rates():
    data = pd.concat(
        build_counts(FIVES, 1000 * np.arange(1, 19) * 1.03 ** abs(year - 2010), 1e6).assign(year=year)
        for year in range(2000, 2021)
    )
    weights = pd.DataFrame({"group": FIVES, "people": range(18, 0, -1)})
    fit = ek.joinpoint("rate ~ year", standardise_counts(pl.from_pandas(data), weights, by="year"), se="se")
    assert fit.knots.tolist() == [2010]
    assert fit.segments(ci="parametric").apc[1] == pytest.approx(3)


def test_the_codes_of_adult_age_groups_are_not_taken_for_ages():
    data = {"code": range(5, 19), "n": 10, "pop": 1000}
    with pytest.raises(ek.DataError, match="5 to 18, which may be ages or the codes"):
        ek.age_standardise(data, count="n", population="pop", age="code", standard="who")
