"""Computed times against recorded ones, and the breakpoints of terms in time. The data are synthetic."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks.joint_data import NAMES, trial
from epiknot.joint.data.time_comparison import is_after, merge_ties
from epiknot.joint.dropout.tipping_point import find_tipping_point
from epiknot.joint.model.hazard_design import HazardDesignBuilder
from epiknot.joint.model.time_design import TimeDesign

EVENT = "Surv(exit, event) ~ value()"


def simulate_ticks():
    """Return visits and subjects whose times are whole numbers, with a dose that changes at each visit."""
    rng = np.random.default_rng(0)
    level = rng.normal(size=300)
    onset = np.ceil(rng.exponential(10 * np.exp(-0.5 * level)))
    subjects = pd.DataFrame({"id": range(300), "exit": np.minimum(onset, 15), "event": onset <= 15})
    visits = subjects[["id"]].merge(pd.DataFrame({"t": np.arange(12.0)}), how="cross")
    visits["dose"] = rng.normal(size=len(visits))
    visits["y"] = level[visits.id] + visits.dose + rng.normal(0, 0.4, len(visits))
    return visits[visits.t <= subjects.exit.to_numpy()[visits.id]], subjects


@pytest.fixture(scope="module", params=["float64", "float32"])
def fits(request, fit_ml):
    """One model in ticks, where arithmetic is exact, and in tenths, where it is not."""
    visits, subjects = simulate_ticks()
    options = {"random": "~ 1", "baseline": "piecewise"}
    in_ticks = fit_ml(
        visits, subjects, "y ~ I(t > 3) + dose", "Surv(exit, event) ~ value(lag=2)", knots=[3, 8], **options
    )
    in_tenths = fit_ml(
        visits.assign(t=visits.t / 10),
        subjects.assign(exit=(subjects.exit / 10).astype(request.param)),
        "y ~ I(t > 0.3) + dose",
        "Surv(exit, event) ~ value(lag=0.2)",
        knots=[0.1 * 3, 0.7 + 0.1],
        **options,
    )
    return in_ticks, in_tenths


def test_lags_steps_and_knots_do_not_depend_on_rounding(fits):
    expected, actual = (fit.tidy() for fit in fits)
    assert ((actual.estimate - expected.estimate) / expected.se).abs().max() < 1e-3


def test_accuracy_windows_do_not_depend_on_rounding(fits):
    expected = fits[0].accuracy(landmark=[3, 7, 8], horizon=[1, 7], draws=20)
    actual = fits[1].accuracy(landmark=[0.1 * 3, 0.7, 0.7 + 0.1], horizon=[0.1, 0.7], draws=20)
    assert_frame_equal(actual.iloc[:, 2:], expected.iloc[:, 2:], atol=2e-3)
    assert actual.events[2] == (simulate_ticks()[1].exit == 8).sum()


def test_predictions_do_not_depend_on_rounding(fits):
    expected = fits[0].predict(landmark=8, horizons=[0, 7], draws=20)
    actual = fits[1].predict(landmark=0.7 + 0.1, horizons=[0, 0.7], draws=20)
    assert_frame_equal(actual.drop(columns="time"), expected.drop(columns="time"), atol=2e-3)


@settings(max_examples=25)
@given(st.integers(0, 900), st.integers(1, 30), st.sampled_from([10, 12, 365.25]))
def test_planned_visits_do_not_depend_on_the_unit(start, step, unit):
    def plan_visits(divisor):
        visits = {"id": [1, 1], "t": np.array([start, start + 3 * step]) / divisor, "y": [1.0, 2.0]}
        subjects = {"id": [1], "exit": [(start + 6 * step) / divisor]}
        schedule = np.arange(0, 10, 2) * (step / divisor)
        tolerance = step / divisor
        return ek.planned_visits(
            visits, subjects, marker="y", schedule=schedule, until="exit", tolerance=tolerance, **NAMES
        )

    np.testing.assert_allclose(plan_visits(unit).t * unit, start + step * np.array([0, 3, 4, 6]))


def test_a_visit_planned_at_the_event_is_not_imputed(fit_ml):
    visits, subjects = simulate_ticks()
    visits = visits.assign(y=visits.y.mask((visits.t > 4) & (visits.id % 3 == 0)))
    expected, actual = (
        ek.pattern_mixture(
            fit_ml(
                visits.assign(t=visits.t * visit_unit),
                subjects.assign(exit=subjects.exit / divisor),
                "y ~ t + dose",
                EVENT,
                random="~ 1",
            ),
            m=2,
        )
        for visit_unit, divisor in ((1, 1), (1 / 12, 12))
    )
    assert actual.omitted == expected.omitted
    assert actual.missed.index.equals(expected.missed.index)


def test_times_that_differ_by_more_than_rounding_stay_distinct():
    assert is_after([2020 + 1 / 365, 1_700_000_128 + 60], [2020.0, 1_700_000_128]).all()
    assert merge_ties(np.array([0.8, 0.7 + 0.1, 0.80001])).tolist() == [0.7 + 0.1, 0.7 + 0.1, 0.80001]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(t / 10 > 8.5)", [85]),
        ("I(t > 6e1)", [60]),
        ("I(t + 5 <= 0)", [-5]),
        ("I(log(t + 11) > log(61))", [50]),
        ("I((t > 20) & (t < 20.01))", [20, 20.01]),
        ("I(np.maximum(2 * t - 120, 0) ** 3)", [60]),
        ("np.clip(t / 2, 10, 20)", [20, 40]),
        ("abs(t - 30)", [30]),
        ("np.floor(t / 40)", [0, 40, 80]),
        ("I(t % 45)", [0, 45, 90]),
        ("I(center(t) > 0)", [50]),
        ("np.interp(t, [10, 20], [0, 1])", [10, 20]),
        ("I(t * (x > 3))", []),
        ("ns(t, df=3)", []),
    ],
)
def test_breakpoints_are_at_jumps_and_kinks(term, expected):
    design = TimeDesign.from_data(
        ((term,),), pd.DataFrame({"x": np.arange(11.0)}), "t", np.linspace(0, 100, 11)
    )
    assert sorted(design.find_shared_breakpoints(-10.0, 99.0)) == expected


def test_a_step_in_scaled_units_gives_the_same_fit(fit_ml, data):
    expected, actual = (
        fit_ml(*data, event=f"Surv(entry, exit, event) ~ value() + x:{term}").tidy()
        for term in ("I(t > 4)", "I(t / 10 > 0.4)")
    )
    np.testing.assert_allclose(actual.estimate, expected.estimate, rtol=1e-8)


def test_each_person_is_integrated_up_to_an_individual_breakpoint(fit_ml):
    visits, subjects = trial(200, 1)
    subjects["age0"] = 60 + 2 * subjects.z
    fit = fit_ml(visits, subjects, event=f"{EVENT} + I(age0 + t > 63)")
    people = fit.state.posterior.cohort.people
    nodes = HazardDesignBuilder(fit.state.model, fit.state.posterior.cohort).build_nodes(
        np.arange(200), people.entry, people.exit, [0], 0
    )
    age0 = people.table.age0.to_numpy()
    exposure = np.bincount(nodes.interval, nodes.weight * (age0[nodes.interval] + nodes.time > 63))
    np.testing.assert_allclose(exposure, np.clip(age0 + people.exit - 63, 0, people.exit), atol=1e-9)


def test_the_tipping_point_is_bracketed_when_false_position_stalls():
    def evaluate(delta):
        lower = 1 - np.exp(min(40 * (delta - 0.5), 20))
        return pd.Series({"estimate": lower + 1, "se": 0.5, "lower": lower, "upper": lower + 2})

    assert find_tipping_point(evaluate, (0, 6), 0.01).delta == pytest.approx(0.5, abs=0.01)
