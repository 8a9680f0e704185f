"""Joint models under other units and origins, and with arguments of the wrong kind."""

import numpy as np
import pytest

import epiknot as ek
from benchmarks.joint_data import EVENT, MARKER, NAMES, trial
from tests.robustness.arguments import assert_takes_odd_values

SCALE, LEVEL, DAYS, START = 1e-3, 50.0, 365.25, 2000.0


def fit(visits, subjects, marker=MARKER, event=EVENT, **options):
    return ek.joint_model(marker, event, visits, subjects, **(NAMES | {"method": "ml"} | options))


def change_units(visits, subjects):
    """The marker in other units, and time in days from a far origin."""
    times = {name: DAYS * (subjects[name] + START) for name in ("entry", "exit")}
    return visits.assign(y=SCALE * (visits.y + LEVEL), t=DAYS * (visits.t + START)), subjects.assign(**times)


@pytest.fixture(scope="module")
def data():
    return trial(150, 7, late=2, dropout=True)


@pytest.fixture(scope="module")
def unscaled_fit(data):
    return fit(*data)


def test_the_posterior_follows_the_units(data):
    first, second = (fit(*tables, method="bayes").tidy().iloc[1:6] for tables in (data, change_units(*data)))
    factors, error = (
        np.array([SCALE / DAYS, SCALE, 1, 1 / SCALE, SCALE]),
        np.sqrt(1 / first.ess + 1 / second.ess),
    )
    for column in ("estimate", "se"):
        assert (np.abs(second[column] / factors - first[column]) < 4 * first.se * error).all()


def test_predictions_follow_the_units(data, unscaled_fit):
    other, times = fit(*change_units(*data)), np.array([4.0, 6.0])
    first = unscaled_fit.predict(landmark=3, times=times, se=True)
    second = other.predict(landmark=DAYS * (3 + START), times=DAYS * (times + START))
    assert (np.abs(second.marker / SCALE - LEVEL - first.marker) < 0.1 * first.marker_se).all()
    assert (np.abs(second.risk - first.risk) < 0.1 * first.risk_se).all()
    scores = [
        candidate_fit.accuracy(landmark=unit * (3 + start), horizon=2 * unit)[["at_risk", "auc", "brier"]]
        for candidate_fit, unit, start in ((unscaled_fit, 1, 0), (other, DAYS, START))
    ]
    np.testing.assert_allclose(*scores, atol=0.01)
    np.testing.assert_allclose(
        other.residuals().residual / SCALE, unscaled_fit.residuals().residual, atol=0.01
    )


def test_a_delta_is_in_units_of_the_marker_a_unit_of_time(data, unscaled_fit):
    shifts = []
    for candidate_fit, unit in ((unscaled_fit, 1), (fit(*change_units(*data)), SCALE / DAYS)):
        table = (
            ek.pattern_mixture(candidate_fit, {"a": 0, "b": -unit}, pattern="stays", m=4)
            .tidy()
            .query("term == 't'")
        )
        shifts.append(np.diff(table.estimate)[1] / unit)
    assert shifts[0] < -0.05
    assert shifts[1] == pytest.approx(shifts[0], rel=0.05)


def test_planned_visits_follow_the_units(data):
    tables = [
        ek.planned_visits(
            visits.dropna(), subjects, marker="y", schedule=unit * np.arange(6), until="exit", **NAMES
        )
        for (visits, subjects), unit in ((data, 1), (change_units(*data), DAYS))
    ]
    np.testing.assert_allclose(tables[1].t / DAYS - START, tables[0].t, atol=1e-9)


def test_odd_arguments_of_fits(data, unscaled_fit):
    tables = {"visits": data[0], "subjects": data[1]} | NAMES
    assert_takes_odd_values(ek.joint_model, marker=MARKER, event=EVENT, method="ml", **tables)
    assert_takes_odd_values(lambda knots: fit(*data, baseline="piecewise", knots=knots))
    assert_takes_odd_values(ek.JointPriors)
    assert_takes_odd_values(ek.compare_joint_models, fits={"a": unscaled_fit})
    assert_takes_odd_values(ek.planned_visits, marker="y", schedule=[0, 1], **tables)
    assert_takes_odd_values(ek.datasets.ageing_cohort, n=5)


def test_odd_arguments_of_results(data, unscaled_fit):
    for table in (
        unscaled_fit.tidy,
        unscaled_fit.summary,
        unscaled_fit.residuals,
        unscaled_fit.baseline_hazard,
    ):
        assert_takes_odd_values(table)
    assert_takes_odd_values(
        unscaled_fit.predict, visits=data[0][data[0].id < 2], subjects=data[1][:2], draws=20
    )
    assert_takes_odd_values(unscaled_fit.accuracy, landmark=3, horizon=2, draws=20)


def test_odd_arguments_of_studies(data):
    unscaled_fit = fit(*data, random="~ 1", baseline="piecewise", knots=0)
    assert_takes_odd_values(ek.pattern_mixture, fit=unscaled_fit, m=2)
    study = ek.pattern_mixture(unscaled_fit, m=2)
    # At this level the interval includes zero from the start, so a search is one refit.
    assert_takes_odd_values(study.tipping_point, term="x", part="hazard", between=(0, 1), level=1 - 1e-12)
    for table in (study.tidy, study.table, study.summary):
        assert_takes_odd_values(table)
