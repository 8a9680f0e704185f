import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal

import epiknot as ek
from benchmarks.joint_data import EVENT, MARKER, NAMES, trial
from epiknot.reference import joint as reference

DELTAS = {"none": 0, "late": lambda v: -1.0 * (v.last_seen >= 3.5), "curved": lambda v: -((v.time / 5) ** 3)}


@pytest.fixture(scope="module")
def tables():
    """Shuffled, with gaps, blanks after exit, and someone never measured."""
    visits, subjects = trial(300, 1, late=2, dropout=True)
    visits.loc[(visits.groupby("id").cumcount() == 1) & (visits.id % 7 == 0) | (visits.id == 3), "y"] = np.nan
    after = subjects[["id"]].assign(t=subjects.exit + 0.5 * (subjects.id % 2))
    visits = pd.concat([visits, after[subjects.id < 60]], ignore_index=True).sample(frac=1, random_state=0)
    return visits, subjects


@pytest.fixture(scope="module")
def study(tables):
    fit = ek.joint_model(MARKER, EVENT, *tables, **NAMES, keep="stays")
    return ek.pattern_mixture(fit, DELTAS, pattern="stays", m=4)


def test_imputations_shift_by_delta_times_elapsed_time(study, tables):
    rows = tables[0].loc[study.imputed["none"].index]
    last = rows.id.map(tables[0].dropna(subset="y").groupby("id").t.max())
    for name, rate in (("late", -1.0 * (last >= 3.5)), ("curved", -((rows.t / 5) ** 3))):
        shift = study.imputed[name].values - study.imputed["none"].values
        np.testing.assert_allclose(shift, np.tile(rate * (rows.t - last), (4, 1)), atol=1e-12)
    np.testing.assert_array_equal(study.missed.last_seen, last)


def test_completed_data_equal_the_reference(study, tables):
    (visits, subjects), imputer, model = tables, study.state.imputer, study.imputation_model.state.model
    clipped = replace(imputer, floor=2, ceiling=9)
    values = clipped.impute(DELTAS["late"](imputer.rows).to_numpy())
    bounded = replace(
        study, state=replace(study.state, imputer=clipped, imputed_values={"a": values})
    ).imputed["a"]
    for number in (0, 3):
        beta = dict(zip(model.fixed.names, imputer.parameters[number], strict=False))
        sigma = np.exp(imputer.parameters[number, model.sigma_index])
        completed = bounded[number]
        for person in subjects.itertuples():
            person_rows = visits[visits.id == person.id]

            def draw(row, person_rows=person_rows, person=person, beta=beta, sigma=sigma, number=number):
                index = imputer.rows.index.get_loc(person_rows.index[row])
                t = person_rows.t.iloc[row]
                b0, b1 = model.rotation @ imputer.effects[index, :, number]
                mean = (
                    beta[f"pattern[{person.stays}]"]
                    + beta[f"pattern[{person.stays}]:t"] * t
                    + beta["x"] * person.x
                )
                return mean + b0 + b1 * t + sigma * imputer.errors[number, index]

            arguments = person_rows.t.to_numpy(), person_rows.y.to_numpy(), person.exit, person.event == 1
            expected = reference.impute(
                *arguments, draw, lambda time, last: -1.0 * (last >= 3.5), floor=2, ceiling=9
            )
            np.testing.assert_allclose(completed.y[person_rows.index], expected, atol=1e-10)
        assert_frame_equal(completed.drop(columns="y"), visits.drop(columns="y"))
    assert sum(study.omitted.values()) + len(study.missed) == visits.y.isna().sum()


def test_pooled_draws_converge_and_match_full_refits(study, tables):
    table = study.tidy()
    assert list(table.scenario.unique()) == ["observed", *DELTAS]
    assert study.converged
    assert table.ess.min() >= 400
    assert table.rhat.max() <= 1.01
    slow = (
        study.imputed["curved"].analyse(lambda d: ek.joint_model(MARKER, EVENT, d, tables[1], **NAMES)).tidy()
    )
    fast = table[table.scenario == "curved"].reset_index()
    assert ((fast.estimate - slow.estimate) / slow.se).abs().max() < 0.15
    np.testing.assert_allclose(fast.se, slow.se, rtol=0.12)


def test_an_executor_changes_nothing(study):
    fit = pickle.loads(pickle.dumps(study)).fit
    with ThreadPoolExecutor(2) as executor:
        again = ek.pattern_mixture(fit, {"late": DELTAS["late"]}, pattern="stays", m=4, executor=executor)
    np.testing.assert_array_equal(
        again.pooled["late"].coefficient_draws(), study.pooled["late"].coefficient_draws()
    )


def test_the_true_delta_recovers_the_data_before_deletion(fit_ml):
    visits, subjects = trial(1500, 2, dropout=True, delta=-0.8)
    study = ek.pattern_mixture(fit_ml(visits, subjects), [-0.8, 0, -1.6], pattern="stays", m=40)
    full = fit_ml(visits.assign(y=visits.true_y), subjects).tidy()
    table = study.tidy()
    pooled = table[table.scenario == "delta = -0.8"].reset_index()
    assert ((pooled.estimate - full.estimate).abs() < 3.3 * pooled.se * np.sqrt(pooled.fmi)).all()
    slopes = table[table.term == "t"].set_index("scenario").estimate
    assert slopes["delta = -1.6"] + 0.05 < full.estimate[1] < slopes["delta = 0"] - 0.05
    values = study.imputed["delta = -0.8"].values
    truth = study.missed.true_y.to_numpy()
    # A further draw falls within the range of 40 with probability 39 / 41.
    assert np.mean((values.min(axis=0) < truth) & (truth < values.max(axis=0))) == pytest.approx(
        39 / 41, abs=0.025
    )


def test_pattern_entry_times_remove_immortal_time_bias(fit_ml):
    fit = fit_ml(*trial(4000, 3, dropout=True))
    # The latent patterns are fixed at entry, so they have no immortal time.
    latent, default, paper = (
        ek.pattern_mixture(fit, {"a": 0}, m=2, **options)
        for options in ({"pattern": "stays"}, {}, {"risk_from": "entry"})
    )
    slopes = [
        study.imputation_model.tidy().query("term.str.endswith(':t')").estimate.to_numpy()[:2]
        for study in (latent, default, paper)
    ]
    assert (np.abs(slopes[1] - slopes[0]) < slopes[2] - slopes[0]).all()
    assert default.imputed["a"].values.mean() < paper.imputed["a"].values.mean()
    people = default.imputation_model.state.posterior.cohort.people
    np.testing.assert_allclose(np.unique(people.entry), [0, 3, 4], atol=0.05)
    assert not paper.imputation_model.state.posterior.cohort.people.entry.any()


def test_dropout_at_random_with_merged_patterns_changes_nothing(fit_ml):
    visits, subjects = trial(8000, 4)
    gone = pd.Series(np.random.default_rng(0).random(len(visits)) < 0.2) & (visits.t > 0)
    study = ek.pattern_mixture(
        fit_ml(visits.assign(y=visits.y.mask(gone.groupby(visits.id).cummax())), subjects), m=2
    )
    assert study.patterns.pattern[0] == "after visit 1 + after visit 2"
    slopes = study.imputation_model.tidy().query("term.str.endswith(':t')")[:-1]
    assert (np.abs(slopes.estimate + 0.5) < 3 * slopes.se).all()


def test_a_schedule_in_another_unit_raises(tables):
    for unit in (12, 1 / 365):
        with pytest.raises(ek.DataError, match="Give them one unit"):
            ek.planned_visits(*tables, marker="y", schedule=unit * np.arange(6), **NAMES)


def test_noiseless_imputation_understates_sigma(fit_ml, tables):
    fit = fit_ml(*tables)
    sigmas = [
        ek.pattern_mixture(fit, m=3, noise=noise).tidy().query("term == 'sigma'").estimate
        for noise in (True, False)
    ]
    assert sigmas[0].iloc[1] == pytest.approx(fit.sigma, rel=0.04)
    assert sigmas[1].iloc[1] < 0.95 * fit.sigma


def test_basis_is_held_fixed(fit_ml, tables):
    fit = fit_ml(*tables, marker="y ~ ns(t, df=2) + x")
    study = ek.pattern_mixture(fit, -2, m=2, specific="~ 1")
    assert (
        study.pooled["delta = -2"].fits[0].state.model.fixed.get_knots() == fit.state.model.fixed.get_knots()
    )
    assert study.imputation_model.state.model.fixed.get_knots() == fit.state.model.fixed.get_knots()


def test_tipping_point_is_where_the_limit_crosses_zero(fit_ml, tables):
    study = ek.pattern_mixture(fit_ml(*tables), 0, pattern="stays", m=3)
    point = study.tipping_point("t", between=(0, 6), tolerance=1e-3)
    there = (
        ek.pattern_mixture(study.fit, [point.delta], pattern="stays", m=3).tidy().query("term == 't'").iloc[1]
    )
    assert there.upper == pytest.approx(0, abs=1e-3)
    assert (point.tidy().query(f"delta < {point.delta - 0.01}").upper < 0).all()
    curve, _, vertical_line = point.plot().axes[0].lines
    np.testing.assert_array_equal(curve.get_xydata(), point.tidy()[["delta", "estimate"]])
    assert list(vertical_line.get_xdata()) == [point.delta] * 2
    never = study.tipping_point("t", between=(0, -1), shape=lambda v: v.x == 1)
    assert never.delta is None
    assert "excludes zero at every delta" in repr(never)
    assert study.tipping_point("t", between=(6, 0), tolerance=1e-3).delta == point.delta
    with pytest.raises(ek.OptionError, match="spans 0"):
        study.tipping_point("t", between=(-1, 1))
    with pytest.raises(ek.OptionError, match="0 for every missed visit"):
        study.tipping_point("t", between=(0, 1), shape=lambda v: v.x == "1")
    with pytest.raises(ek.OptionError, match="Add part="):
        study.tipping_point("x", between=(0, 1))


def test_sparse_derived_patterns_are_merged_or_raise(fit_ml):
    visits, subjects = trial(300, 1, dropout=True)
    visits.loc[(visits.id < 15) & (visits.t > 0), "y"] = np.nan
    fit = fit_ml(visits, subjects)
    study = ek.pattern_mixture(fit, m=2)
    assert list(study.patterns.pattern) == ["after visit 1 + after visit 3", "after visit 4", "stayed"]
    assert study.patterns[["people", "imputed"]].sum().tolist() == [300, visits.y.isna().sum()]
    assert "too few distinct visits" in repr(study)
    with pytest.raises(ek.DataError, match="'after visit 1' has too few distinct visits"):
        ek.pattern_mixture(fit, thin="refuse")
    with pytest.warns(ek.StatisticalWarning, match="'True' has 4 people"):
        ek.pattern_mixture(fit_ml(visits, subjects.assign(rare=subjects.id > 295)), pattern="rare", m=2)


def test_transformed_marker_polars_and_a_delta_for_one_row(fit_ml, tables):
    visits, subjects = tables
    base_result = ek.pattern_mixture(fit_ml(visits, subjects), {"a": DELTAS["late"]}, m=2)
    other = fit_ml(visits.assign(y=np.exp(visits.y)), subjects, marker="log(y) ~ t + x")
    other = ek.pattern_mixture(other, {"a": lambda v: -1 if v.last_seen >= 3.5 else 0}, m=2)
    np.testing.assert_allclose(other.imputed["a"][0]["log(y)"], base_result.imputed["a"][0].y, atol=1e-4)
    native = ek.pattern_mixture(
        fit_ml(pl.from_pandas(visits), pl.from_pandas(subjects)), {"a": DELTAS["late"]}, m=2
    )
    np.testing.assert_allclose(native.imputed["a"][1]["y"].to_numpy(), base_result.imputed["a"][1].y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deltas": {"a": "big"}}, "Give a number"),
        ({"deltas": {"a": lambda v: v.nothing}}, "have the columns"),
        ({"deltas": {"a": lambda v: v.y}}, "no finite number"),
        ({"deltas": {"observed": 0}}, "none of them"),
        ({"deltas": {"a": lambda v: -(v.x == 1)}}, "a minus means 'not'"),
        ({"pattern": "z"}, "300 patterns"),
        ({"m": 1}, "at least 2"),
        ({"m": 30_000}, "past the limit"),
        ({"floor": 100}, "leave out 100% of y"),
        ({"specific": "~ z"}, "terms of the marker's formula"),
        ({"pattern": "true_y"}, "only pattern"),
        ({"pattern": "stay"}, "Did you mean 'stays'"),
    ],
)
def test_invalid_arguments_raise(study, options, message):
    with pytest.raises(ek.EpiknotError, match=message):
        ek.pattern_mixture(study.fit, **options)


def test_no_missed_visits_points_to_the_helper(bayes):
    with pytest.raises(ek.DataError, match="planned_visits"):
        ek.pattern_mixture(bayes)


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_planned_visits_restores_the_blank_rows(seed):
    visits, subjects = ek.datasets.ageing_cohort(80, rng=seed)
    visits = visits[["id", "age", "first", "score"]].merge(subjects[["id", "male"]])
    options = {"schedule": range(0, 30, 5), "count": "planned", "until": "exit_age"}
    rebuilt = ek.planned_visits(
        visits.dropna()[::-1], subjects, id="id", time="age", marker="score", **options
    )
    assert_frame_equal(rebuilt, visits, check_dtype=False)


def test_planned_visits_allows_for_late_and_early_visits():
    visits = pd.DataFrame({"id": ["a", "a", "a"], "t": [0.1, 0.8, 3.4], "y": [1, 2, 3]})
    options = {"id": "id", "time": "t", "marker": "y", "schedule": [0, 1, 2, 3, 4], "start": 0}
    assert list(ek.planned_visits(visits, {"id": ["a"]}, **options).t) == [0.1, 0.8, 2, 3.4, 4]
    assert list(ek.planned_visits(visits, {"id": ["a"]}, tolerance=0.25, **options).t) == [
        0.1,
        0.8,
        2,
        3,
        3.4,
        4,
    ]


def test_predictions_tables_and_figures(study, tables):
    visits, subjects = (table[table.id.isin([1, 2])] for table in tables)
    table = study.predict(visits, subjects, landmark=3, times=8).set_index(["scenario", "id"])
    assert (table.marker["curved"] < table.marker["none"]).all()
    assert list(study.table()) == ["part", "term", "observed", *DELTAS]
    assert [len(study.plot(kind).axes) for kind in ("forest", "patterns", "imputations")] == [2, 1, 3]
    assert len(study.plot_predictions(visits, subjects, landmark=3, times=8).axes) == 4


def test_a_refit_far_from_its_start_finds_the_same_maximum():
    cohort = ek.datasets.ageing_cohort(500)
    model = cohort.model | {"event": "Surv(entry_age, exit_age, dementia) ~ value(lag=5)", "method": "ml"}
    fit = ek.joint_model(visits=cohort.visits, subjects=cohort.subjects, **model)
    with pytest.warns(ek.StatisticalWarning, match="One pattern is left"):
        study = ek.pattern_mixture(fit, {"far": 4}, m=2)
    cold = ek.joint_model(visits=study.imputed["far"][1], subjects=cohort.subjects, **model)
    assert study.pooled["far"].fits[1].loglik == pytest.approx(cold.loglik, abs=0.02)


def test_a_missed_visit_needs_its_time(fit_ml, tables):
    visits, subjects = tables
    with pytest.raises(ek.DataError, match="missed visit with no time"):
        ek.pattern_mixture(
            fit_ml(visits.assign(t=visits.t.mask(visits.y.isna() & (visits.id < 99))), subjects)
        )


def test_a_floor_above_observed_values_raises(fit_ml, tables):
    with pytest.raises(ek.DataError, match="leave out 20% of y"):
        ek.pattern_mixture(fit_ml(*tables), floor=tables[0].y.quantile(0.2))


def test_lower_and_upper_are_aliases_of_floor_and_ceiling(fit_ml, tables):
    fit = fit_ml(*tables)
    lower, upper = tables[0].y.quantile([0.005, 0.995])
    study = ek.pattern_mixture(fit, {"down": -3, "up": 3}, pattern="stays", m=2, lower=lower, upper=upper)
    assert study.imputed["down"].values.min() == lower
    assert study.imputed["up"].values.max() == upper
    with pytest.raises(ek.OptionError, match="lower= is an alias of floor="):
        ek.pattern_mixture(fit, lower=lower, floor=lower)


def test_study_plots_draw_on_existing_axes(study):
    figure = Figure()
    axes = figure.subplots(2)
    assert study.plot("forest", ax=axes) is figure
    expected = study.tidy().query("part == 'association'").estimate
    np.testing.assert_array_equal(axes[1].collections[1].get_offsets()[:, 0], expected)
