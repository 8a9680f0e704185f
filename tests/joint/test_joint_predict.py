import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks.joint_data import trial
from epiknot.joint.accuracy import compute_censoring_weights, compute_scores


def test_table_is_ordered_and_bounded(bayes, data):
    table = bayes.predict(*data, landmark=4, times=[3, 4, 5, 7])
    assert list(table) == [
        "id",
        "time",
        *(a + b for a in ("marker", "risk") for b in ("", "_lower", "_upper")),
    ]
    assert list(table.id) == list(np.repeat(data[1].id, 4))
    risk = table.risk.to_numpy().reshape(-1, 4)
    assert (risk[:, :2] == 0).all()
    assert ((risk[:, 2] > 0) & (risk[:, 2] < risk[:, 3]) & (risk[:, 3] < 1)).all()
    assert ((table.marker_lower < table.marker) & (table.marker < table.marker_upper)).all()
    assert_frame_equal(bayes.predict(*data, landmark=4, horizons=[-1, 0, 1, 3]), table)
    assert list(bayes.predict(landmark=4, times=5).id) == list(data[1].query("exit > 4 or event == 0").id)
    np.testing.assert_allclose(bayes.predict(horizons=0).landmark, data[0].groupby("id").t.max())


def test_nothing_after_the_landmark_is_used(fit_ml, data):
    visits, subjects = data
    visits["dose"] = np.random.default_rng(0).integers(3, size=len(visits))
    fit = fit_ml(visits, subjects, "y ~ t + dose")
    later = visits.t > 4
    changed = visits.assign(y=visits.y + 9 * later, dose=visits.dose + 5 * later)
    options = {"landmark": 4, "times": [6], "draws": 50}
    assert_frame_equal(
        fit.predict(changed, subjects[["id", "x"]], **options), fit.predict(visits, subjects, **options)
    )


def test_a_person_gets_the_same_prediction_alone(bayes, data):
    visits, subjects = data
    everyone = bayes.predict(*data, landmark=4, times=6).set_index("id")
    alone = bayes.predict(
        visits[visits.id == 17], subjects[subjects.id == 17], landmark=4, times=6
    ).set_index("id")
    assert_frame_equal(alone, everyone.loc[[17]], rtol=1e-9)


def test_someone_with_no_visit_gets_the_survivors_mean(bayes):
    table = bayes.predict(
        None, pd.DataFrame({"id": ["new"], "x": [0], "at": [0.1]}), landmark="at", horizons=0, se=True
    )
    assert table.marker[0] == pytest.approx(bayes.tidy().estimate[0], abs=0.25)
    assert table.marker_se[0] == pytest.approx(bayes.tidy().estimate[6], rel=0.1)


def test_an_extreme_marker_gives_an_answer(bayes):
    visits = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 1, 0, 1], "y": [-60, -70, 500, 600]})
    with pytest.warns(ek.DataWarning, match=r"has -60\.0 in row 0 .* far from the fit's"):
        table = bayes.predict(visits, pd.DataFrame({"id": [1, 2], "x": 0}), landmark=2, times=5)
    assert table.risk.to_numpy() == pytest.approx([1, 0], abs=0.01)


def test_risks_are_calibrated_in_new_people(fit_ml):
    fit = fit_ml(*trial(3000, 1, late=2))
    visits, subjects = trial(6000, 2, late=2)
    people = subjects[subjects.exit > 2]
    risk = fit.predict(
        visits[visits.id.isin(people.id)], people, landmark=2, times=4, draws=100
    ).risk.to_numpy()
    happened = ((people.exit <= 4) & (people.event == 1)).to_numpy()
    for part in np.array_split(np.argsort(risk), 4):
        assert happened[part].mean() == pytest.approx(risk[part].mean(), abs=0.035)
    row = fit.accuracy(visits, subjects, landmark=2, horizon=2, draws=100).iloc[0]
    assert (row.at_risk, row.events) == (len(people), happened.sum())
    assert row.brier == pytest.approx(np.mean((risk - happened) ** 2))
    assert row.auc == pytest.approx(np.mean(risk[happened, None] > risk[~happened]))


def test_censoring_weights_recover_the_uncensored_scores():
    random = np.random.default_rng(0)
    rate = random.lognormal(size=40_000)
    onset, other, lost = random.exponential([1 / rate, np.full(len(rate), 3), np.full(len(rate), 1.5)])
    exit = np.minimum.reduce([onset, other, lost])
    risk = 1 - np.exp(-rate)
    case = onset < np.minimum(other, 1)
    weighted = compute_scores(risk, case & (exit < lost), compute_censoring_weights(exit, exit < lost, 1))
    assert weighted == pytest.approx(compute_scores(risk, case, np.ones(len(rate))), abs=0.006)


def test_beyond_follow_up_warns(bayes):
    with pytest.warns(ek.StatisticalWarning, match="beyond the data"):
        bayes.predict(landmark=4, times=50, draws=20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [np.nan]}, "finite numbers"),
        ({"times": 5, "horizons": 1}, "not both"),
        ({"times": np.arange(1000)}, "past the limit"),
        ({"landmark": [1, 2]}, "takes one time"),
        ({"cause": "flu"}, "not in the model"),
        (
            {"subjects": pd.DataFrame({"id": [1, 2], "x": [np.nan, 0]}), "landmark": 1},
            "id 1: a person's x is missing",
        ),
        ({"subjects": pd.DataFrame({"id": [1], "x": [0]})}, "Give landmark="),
    ],
)
def test_invalid_arguments_raise(bayes, options, message):
    with pytest.raises(ek.EpiknotError, match=message):
        bayes.predict(**options)


def test_prediction_figure_has_a_column_a_person(bayes, data):
    visits, subjects = (table[table.id < 3] for table in data)
    assert len(bayes.plot_predictions(visits, subjects, landmark=4, times=8).axes) == 6


@pytest.mark.parametrize(("days", "x", "message"), [(365, 0, "'t' has 365"), (1, -9, "'x' has -9")])
def test_out_of_range_values_warn(bayes, days, x, message):
    visits = pd.DataFrame({"id": 1, "t": [0, days], "y": [10, 9]})
    with pytest.warns(ek.DataWarning, match=f"{message}.* far from the fit's"):
        bayes.predict(visits, pd.DataFrame({"id": [1], "x": x}), landmark=2, times=5)


@pytest.mark.parametrize("what", ["risk", "marker"])
def test_what_adds_the_standard_columns(bayes, data, what):
    table = bayes.predict(*data, landmark=4, horizon=2, what=what, se=True, draws=20)
    expected = bayes.predict(*data, landmark=4, horizons=[2], se=True, draws=20)
    assert_frame_equal(table[expected.columns], expected)
    columns = [what, f"{what}_se", f"{what}_lower", f"{what}_upper"]
    np.testing.assert_array_equal(table[["estimate", "se", "lower", "upper"]], expected[columns])


def test_horizons_is_an_alias_of_horizon(bayes):
    expected = bayes.accuracy(landmark=4, horizon=2, draws=20)
    assert_frame_equal(bayes.accuracy(landmark=4, horizons=2, draws=20), expected)
    with pytest.raises(ek.OptionError, match="alias"):
        bayes.predict(horizon=1, horizons=1)
