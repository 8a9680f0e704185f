import pickle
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
from benchmarks.joint_data import EVENT, MARKER, NAMES, TRUTH, trial
from epiknot.joint.inference.adaptation import _estimate_spikes
from epiknot.joint.inference.diagnostics import diagnose


def test_allowing_for_selection_before_entry_recovers_the_truth(fit_ml):
    data = trial(8000, 2, late=8)
    truth = pd.Series(TRUTH)
    errors = {}
    for truncation in ("marginal", "conditional"):
        table = fit_ml(*data, truncation=truncation).tidy().set_index(["part", "term"])
        errors[truncation] = ((table.estimate - truth) / table.se).abs().max()
    assert errors["marginal"] < 3.3 < 6 < errors["conditional"]


def test_ageing_cohort_has_its_stated_truth():
    cohort = ek.datasets.ageing_cohort(6000, rng=3)
    fit = ek.joint_model(visits=cohort.visits, subjects=cohort.subjects, method="ml", **cohort.model)
    table = cohort.truth.merge(fit.tidy())
    assert len(table) == len(fit.tidy()) == 17
    assert ((table.estimate - table.truth) / table.se).abs().max() < 3.5
    assert fit.held == {"first": 0}
    other, _ = ek.datasets.ageing_cohort(6000, delta=0, rng=3)
    assert other.score.equals(cohort.visits.score)
    assert not other.true_score.equals(cohort.visits.true_score)


def test_bayesian_fit_converges_and_agrees_with_maximum_likelihood(bayes, fit_ml, data):
    table = bayes.tidy(baseline=True)
    ml = fit_ml(*data)
    assert bayes.converged
    assert table.ess.min() >= 400
    assert table.rhat.max() <= 1.01
    assert list(bayes.tidy()) == ["part", "term", "estimate", "se", "lower", "upper", "ess", "rhat"]
    assert list(zip(bayes.tidy().part, bayes.tidy().term, strict=True)) == list(TRUTH)
    assert ((bayes.tidy().estimate - ml.tidy().estimate) / ml.tidy().se).abs().max() < 0.4
    assert bayes.waic().waic == pytest.approx(ml.aic, abs=3)
    assert ml.bic - ml.aic == pytest.approx(ml.edf * (np.log(200) - 2))
    np.testing.assert_allclose(np.sqrt(np.diag(bayes.vcov())), bayes.tidy().se)


def test_draws_do_not_depend_on_threads_row_order_or_pickling(bayes, data):
    visits, subjects = (table.sample(frac=1, random_state=1) for table in data)
    with ek.threads(5):
        again = pickle.loads(pickle.dumps(ek.joint_model(MARKER, EVENT, visits, subjects, **NAMES)))
    np.testing.assert_array_equal(again.coefficient_draws(), bayes.coefficient_draws())
    assert_frame_equal(again.random_effects().sort_index(), bayes.random_effects())


def test_large_fit_does_not_depend_on_threads(fit_ml):
    data = trial(2500, 1)
    tables = []
    for count in (1, 3):
        with ek.threads(count):
            tables.append(fit_ml(*data).tidy())
    assert_frame_equal(*tables, check_exact=True)


def test_sharded_quadrature_check_gives_the_same_result(fit_ml, monkeypatch):
    data = trial(2500, 1, late=3)
    whole = fit_ml(*data)
    monkeypatch.setattr("epiknot.joint.model.posterior._MAX_PEOPLE_UNSHARDED", 0)
    assert fit_ml(*data).quadrature_error == pytest.approx(whole.quadrature_error, rel=1e-3)


def test_short_chains_warn(data):
    with pytest.warns(ek.ConvergenceWarning, match="has not converged after 30 draws"):
        fit = ek.joint_model(MARKER, EVENT, *data, max_draws=30, **NAMES)
    assert not fit.converged
    assert "has not converged" in repr(fit)


def test_spiked_covariance_separates_signal_from_noise():
    draws, size = 200, 50
    points = np.random.default_rng(0).normal(size=(draws, size)) * np.r_[3, np.ones(size - 1)]
    trust, widths = _estimate_spikes(np.linalg.eigvalsh(np.cov(points.T)), size / draws)
    assert trust[:-1].max() < 0.3 < 0.9 < trust[-1]
    assert widths[-1] == pytest.approx(9, rel=0.25)


def test_diagnostics_equal_arviz():
    from arviz_stats.base import array_stats

    draws = np.random.default_rng(0).normal(size=(4, 300, 3))
    draws[:, :, 1] = np.apply_along_axis(np.convolve, 1, draws[:, :, 1], np.ones(9), "same")
    draws[:, :, 2] = np.round(draws[:, :, 2] * np.array([[1], [1], [1], [2]]), 1)
    ess, rhat = diagnose(draws)
    np.testing.assert_allclose(ess, array_stats.ess(draws, chain_axis=0, draw_axis=1), rtol=0.01)
    np.testing.assert_allclose(rhat, array_stats.rhat(draws, chain_axis=0, draw_axis=1), rtol=1e-6)


def test_priors_can_be_changed(data, bayes):
    priors = ek.JointPriors(coefficients={("association", "value"): (0.2, 0.001)}, smoothing=10)
    fit = ek.joint_model(MARKER, EVENT, *data, priors=priors, **NAMES)
    row = fit.tidy().set_index("term").loc["value"]
    assert (row.estimate, row.se) == (pytest.approx(0.2, abs=0.002), pytest.approx(0.001, rel=0.15))
    ranked = ek.compare_joint_models({"wrong": fit, "right": bayes})
    assert list(ranked.model) == ["right", "wrong"]
    assert ranked.difference[1] > 3 * ranked.difference_se[1] > 0


def test_pointwise_likelihood_adds_up(bayes):
    groups = bayes.draws(log_likelihood=True)
    total = bayes.state.posterior.build_likelihood(bayes.state.estimate.orders).evaluate(
        bayes.state.parameter_draws[1, 7]
    )[0]
    assert groups["log_likelihood"]["person"][1, 7].sum() == pytest.approx(total)
    assert groups["posterior"]["association"].mean() == pytest.approx(bayes.tidy().estimate[4])


def test_export_to_arviz(bayes):
    import arviz

    exported = bayes.to_arviz(log_likelihood=True)
    assert list(exported.posterior["marker_term"].values) == ["Intercept", "t", "x"]
    loo = arviz.loo(exported)
    assert -2 * (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(
        bayes.waic().waic, abs=1
    )


@settings(max_examples=12)
@given(
    st.floats(-3, 4),
    st.floats(-1e4, 1e4),
    st.floats(-1, 2.6),
    st.sampled_from(["spline", "weibull", "piecewise"]),
)
def test_units_change_estimates_as_they_should(fit_ml, log_scale, shift, log_days, baseline):
    visits, subjects = trial(200, 1, late=3)
    scale = 10**log_scale
    days = 10**log_days
    event = f"{EVENT} + value():z + z"
    base_result = fit_ml(visits, subjects, event=event, baseline=baseline).tidy()
    visits = visits.assign(y=scale * (visits.y + shift), t=days * visits.t)
    subjects = subjects.assign(entry=days * subjects.entry, exit=days * subjects.exit)
    moved = fit_ml(visits, subjects, event=event, baseline=baseline).tidy()
    factors = np.array(
        [scale, scale / days, scale, 1, 1, 1 / scale, 1 / scale, scale, scale, scale / days, 1]
    )
    expected = base_result.estimate + shift * np.r_[1, 0, 0, 0, -base_result.estimate[6], np.zeros(6)]
    assert (np.abs(moved.estimate / factors - expected) / (moved.se / factors)).max() < 0.02
    np.testing.assert_allclose((moved.se / factors).drop(4), base_result.se.drop(4), rtol=0.01)


def test_other_types_and_names_give_the_same_fit(fit_ml, data):
    visits, subjects = data
    before = (visits.copy(), subjects.copy())
    expected = fit_ml(visits, subjects).tidy()
    text = [table.assign(id="p" + table.id.astype(str)).set_axis([0] * len(table)) for table in data]
    nullable = [table.convert_dtypes() for table in data]
    merged = [visits.merge(subjects[["id", "x"]]), subjects.assign(event=subjects.event == 1)]
    for tables in (
        text,
        nullable,
        merged,
        [merged[0], subjects.drop(columns="x")],
        map(pl.from_pandas, data),
    ):
        assert_frame_equal(fit_ml(*tables).tidy(), expected, atol=1e-5)
    odd = visits.rename(columns={"y": "my score", "t": "time (y)"})
    words = subjects.assign(
        x=subjects.x.map({0: "a", 1: "b"}), event=subjects.event.map({0: "alive", 1: "dead"})
    )
    renamed = fit_ml(odd, words, "`my score` ~ `time (y)` + x", time="time (y)").tidy()
    np.testing.assert_allclose(renamed.estimate, expected.estimate, atol=1e-5)
    assert_frame_equal(visits, before[0])
    assert_frame_equal(subjects, before[1])


def test_rows_that_cannot_be_used_are_counted(fit_ml, data):
    visits, subjects = data
    late = subjects[["id"]].iloc[:3].assign(t=subjects.exit + 1, y=1000.0)
    blank = subjects[["id"]].assign(t=subjects.entry + 0.5)
    with pytest.warns(ek.DataWarning, match="3 measurements came after"):
        fit = fit_ml(pd.concat([visits, late, blank]), subjects.assign(x=subjects.x.mask(subjects.id == 9)))
    person_rows = int((visits.id == 9).sum())
    assert fit.omitted == {
        "a person's x is missing": 1,
        "the visit's person is left out": person_rows,
        "the visit is after exit": 3,
    }
    assert_frame_equal(fit.tidy(), fit_ml(visits[visits.id != 9], subjects[subjects.id != 9]).tidy())


def test_columns_far_from_zero_give_the_centred_fit(fit_ml, data):
    visits, subjects = data
    event = f"{EVENT} + center(z)"
    base_result = fit_ml(visits, subjects, event=event)
    far = fit_ml(visits.assign(y=visits.y + 1e6), subjects.assign(z=subjects.z + 2e7), event=f"{EVENT} + z")
    assert far.loglik == pytest.approx(base_result.loglik, abs=0.01)
    np.testing.assert_allclose(
        far.tidy()[["estimate", "se"]][1:], base_result.tidy()[["estimate", "se"]][1:], atol=2e-3
    )


def rescale_times(subjects, factor=1, shift=0):
    return subjects.assign(entry=factor * subjects.entry + shift, exit=factor * subjects.exit + shift)


@pytest.mark.parametrize("late", [0, 3])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda v, s: (v.assign(t=12 * v.t), s), "after the person's exit"),
        (lambda v, s: (v.assign(t=365 * v.t), s), "after the person's exit"),
        (lambda v, s: (v.assign(t=v.t + 40 + v.id % 30), s), "after the person's exit"),
        (lambda v, s: (v, rescale_times(s, 12)), "very start of follow-up|before the person's entry"),
        (lambda v, s: (v, rescale_times(s, 365)), "very start of follow-up|before the person's entry"),
        (lambda v, s: (v, rescale_times(s, shift=40 + s.id % 30)), "before the person's entry"),
    ],
)
def test_mixed_time_scales_raise(fit_ml, late, edit, message):
    with pytest.raises(ek.DataError, match=message):
        fit_ml(*edit(*trial(200, 1, late=late)))


def test_age_as_the_time_scale_needs_an_entry(fit_ml, data):
    visits, subjects = data
    with pytest.raises(ek.DataError, match=r"write Surv\(entry, exit, event\)"):
        fit_ml(
            visits.assign(t=visits.t + 60), rescale_times(subjects, shift=60), event="Surv(exit, event) ~ x"
        )


def test_odd_times_that_are_right_can_be_fitted(fit_ml):
    visits, subjects = trial(200, 1)
    cut = subjects.assign(exit=subjects.exit.clip(upper=2.5), event=subjects.event * (subjects.exit <= 2.5))
    with pytest.raises(ek.DataError, match="check_times=False"):
        fit_ml(visits, cut)
    with pytest.warns(ek.DataWarning, match="came after"):
        assert_frame_equal(
            fit_ml(visits, cut, random="~ 1", check_times=False).tidy(),
            fit_ml(visits[visits.t < 3], cut, random="~ 1").tidy(),
        )
    # Measurements that go on after the event are common, and no sign of a mistake.
    after = subjects.query("event == 1").eval("t = exit + 1").assign(y=0)[["id", "t", "y"]]
    with pytest.warns(ek.DataWarning, match="came after"):
        assert_frame_equal(
            fit_ml(pd.concat([visits, after, after]), subjects).tidy(), fit_ml(visits, subjects).tidy()
        )


def test_outliers_and_duplicates_warn(fit_ml, data):
    visits, subjects = data
    with pytest.warns(ek.DataWarning, match=r"-99\.0 in row 3, which is far out"):
        fit_ml(change(visits, "y", -99), subjects, random="~ 1")
    with pytest.warns(ek.DataWarning, match=r"in row 0 \(and 4 more\), which repeats"):
        fit_ml(pd.concat([visits, visits[:5]]), subjects)


def test_validation_data_need_one_time_scale(bayes, data):
    visits, subjects = data
    with pytest.raises(ek.DataError, match="one unit"):
        bayes.accuracy(visits.assign(t=365 * visits.t), subjects, landmark=3, horizon=2)


def test_several_labels_may_mean_censored(fit_ml, data):
    visits, subjects = data
    words = np.select([subjects.event == 1, subjects.id % 2 == 1], ["dead", "lost"], "alive")
    fit = fit_ml(visits, subjects.assign(event=words), censored=["alive", "lost"])
    assert_frame_equal(fit.tidy(), fit_ml(visits, subjects).tidy())


def test_people_with_no_visit_still_count(fit_ml, data):
    visits, subjects = data
    fit = fit_ml(visits[visits.id >= 20], subjects)
    assert fit.omitted == {}
    assert len(fit.random_effects()) == 200
    assert fit.loglik < fit_ml(visits[visits.id >= 20], subjects[20:]).loglik - 10


def test_variance_near_zero(fit_ml):
    visits, subjects = trial(200, 1)
    person_rows = visits.groupby("id")
    # Noise with no trend within anyone leaves the slopes less variable than sampling error alone would.
    time = visits.t - person_rows.t.transform("mean")
    noise = pd.Series(np.random.default_rng(0).normal(size=len(visits)))
    trend = (noise * time).groupby(visits.id).transform("sum") / (time**2).groupby(visits.id).transform("sum")
    visits["y"] = person_rows.y.transform("first") + noise - trend.fillna(0) * time
    with pytest.warns(ek.StatisticalWarning, match="no variance of its own"):
        fit = fit_ml(visits, subjects)
    assert fit.loglik >= fit_ml(visits, subjects, random="~ 1").loglik - 0.01
    assert np.isfinite(fit.tidy()[["estimate", "se", "lower", "upper"]]).all(axis=None)
    assert ek.joint_model(MARKER, EVENT, visits, subjects, **NAMES).tidy().upper[7] < 0.1


def test_a_formula_for_each_cause_equals_one_column_of_causes(fit_ml):
    visits, subjects = trial(300, 4, late=2, competing=True)
    subjects["status"] = np.select([subjects.event == 1, subjects.other == 1], ["event", "other"], "left")
    both = fit_ml(visits, subjects, event=[EVENT, EVENT.replace("event", "other")])
    assert_frame_equal(
        both.tidy(), fit_ml(visits, subjects, event=EVENT.replace("event", "status"), censored="left").tidy()
    )
    apart = fit_ml(visits, subjects, event=[EVENT, "Surv(entry, exit, other) ~ z"]).tidy()
    shared = apart[apart.term != "other: z"]
    np.testing.assert_allclose(shared.estimate, fit_ml(visits, subjects).tidy().estimate, atol=2e-3)


def test_first_visit_indicator_stays_out_of_the_hazard(fit_ml, data):
    visits, subjects = data
    visits["first"] = (~visits.id.duplicated()).astype(int)
    model = {"marker": "y ~ t + first", "event": f"{EVENT} + slope()"}
    base_result = fit_ml(visits, subjects, **model).tidy()
    raised = fit_ml(visits.assign(y=visits.y + 50 * visits["first"]), subjects, **model).tidy()
    np.testing.assert_allclose(
        raised.estimate - 50 * (raised.term == "first"), base_result.estimate, atol=1e-4
    )
    assert fit_ml(visits, subjects, **model, hold={}).held == {}
    unseen = fit_ml(visits[visits.id > 5], subjects, **model, random="~ t | id")
    assert unseen.omitted == {}
    assert len(unseen.predict(None, subjects[:2], landmark=1, times=2)) == 2


def change(table, column, value):
    return table.assign(
        **{
            column: table[column]
            .astype(object if isinstance(value, str) else float)
            .mask(table.index == 3, value)
        }
    )


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda v, s: (v, s[s.id != 5]), {}, "has 5 in row .* not in the subjects"),
        (lambda v, s: (v.assign(id="P" + v.id.astype(str)), s), {}, "'P0' in row 0.* not in the subjects"),
        (lambda v, s: (s.assign(t=0, y=1), v), {}, "is there twice"),
        (lambda v, s: (change(v, "id", np.nan), s), {}, "is no id"),
        (lambda v, s: (v, change(s, "exit", -1)), {}, "'exit' has -1.0 in row 3.* entry time"),
        (lambda v, s: (v, s.assign(event=0)), {}, "no events"),
        (lambda v, s: (v, s.assign(event=s.event + 1)), {}, "censored="),
        (lambda v, s: (v, change(s, "event", 0.5)), {}, "0.5 in row 3.* not a code"),
        (lambda v, s: (change(v, "y", np.inf), s), {}, "not finite"),
        (lambda v, s: (change(v, "y", "n/a"), s), {}, "'n/a' in row 3"),
        (lambda v, s: (change(v, "y", -1), s), {"marker": "log(y) ~ t"}, "log"),
        (lambda v, s: (change(v, "y", 9999), s), {}, "'y' has 9999.0 in row 3.* far from the rest"),
        (lambda v, s: (v, change(s, "exit", 9999)), {}, "'exit' has 9999.0 in row 3.* far from the rest"),
        (lambda v, s: (change(v, "t", -9999), s), {}, "'t' has -9999.0 in row 3.* far from the rest"),
        (lambda v, s: (v.assign(y=1e200 * v.y), s), {}, "y has values of the order .* Change its units"),
        (lambda v, s: (v, s.assign(x=1e-200 * s.x)), {}, "term x has values of the order of 1e-200"),
        (lambda v, s: (v.assign(m=12 * v.t), s), {"marker": "y ~ m"}, "'m' moves in step with 't'"),
        (lambda v, s: (v.assign(m=v.t**2), s), {"marker": "y ~ t + m"}, "'m' moves in step"),
        (
            lambda v, s: (v.assign(m=(v.t + v.id) * (v.id % 2)), s),
            {"marker": "y ~ t + m"},
            "'m' moves in step",
        ),
        (lambda v, s: (v, s.assign(event=s.event.where(s.event == 1))), {}, "Code no event as 0"),
        (
            lambda v, s: (v.assign(w=v.y.mask(v.id.duplicated()) ** 2), s),
            {"marker": "y ~ t + w"},
            "w is missing",
        ),
        (None, {"event": f"{EVENT} + y"}, r"Write value\(\) instead"),
        (lambda v, s: (v.assign(y=3.0), s), {}, "is constant"),
        (lambda v, s: (v.assign(y=np.nan), s), {}, "No value of y"),
        (lambda v, s: (v.drop_duplicates("id"), s), {}, "Nobody has two"),
        (lambda v, s: (v, s.assign(z=2 * s.x)), {"marker": "y ~ t + x + z"}, "marker's term z"),
        (lambda v, s: (v, s.assign(z=s.event)), {"event": f"{EVENT} + z"}, "no clear maximum.* z"),
        (lambda v, s: (v, s.assign(z=s.event)), {"event": f"{EVENT} + strata(z)"}, "no events .* z=0"),
        (None, {"event": f"{EVENT} + slope()", "random": "~ 1"}, "hazard's term slope"),
        (None, {"event": f"{EVENT} + value(lag=-1)"}, "positive number"),
        (None, {"event": f"{EVENT} + slope(y)"}, "marker is implied"),
        (None, {"event": f"{EVENT}:slope()"}, "two features"),
        (None, {"event": "exit ~ x"}, "must start with Surv"),
        (None, {"event": [EVENT, "Surv(exit, other) ~ x"]}, "same times"),
        (None, {"event": "Surv(entry, event, exit) ~ x"}, "Check the order"),
        (None, {"marker": "y ~ log(t)", "event": f"{EVENT} + slope(lag=2)"}, "no finite slope at t = 0"),
        (None, {"marker": "y ~ C(t)"}, "no value between visits"),
        (None, {"marker": "y ~ t + xx"}, "no column 'xx'"),
        (None, {"random": "~ ns(t, df=5)"}, "limit of 5"),
        (None, {"baseline": "piecewise", "knots": [99]}, "distinct times between"),
        (None, {"event": "Surv(exit, event) ~ value"}, r"write value\(\)"),
        (None, {"marker": "y ~ bs(t, df=4)"}, "wider bounds"),
        (None, {"marker": "y ~ t + (1|id)"}, r"Take \(1\|id\) out .* random='~ 1'"),
        (None, {"marker": "y ~ t + (ns(t, df=2) | id)"}, r"random='~ ns\(t, df=2\)'"),
        (None, {"random": "~ (t | id)"}, "random='~ t'"),
        (None, {"time": "id"}, "are both"),
        (lambda v, s: (v, s.assign(t=s.entry)), {"event": f"{EVENT} + t"}, "or the running time"),
        (lambda v, s: (v, s.assign(event=1, exit=20.0)), {}, "no clear maximum"),
        (None, {"marker": "y ~ I(t - t.mean())"}, "depends on the other rows"),
        (None, {"marker": "scale(y) ~ t"}, "depends on the other rows"),
        (None, {"event": f"{EVENT} + I(z > z.median())"}, "depends on the other rows"),
        (None, {"event": f"{EVENT} + strata(z > np.mean(z))"}, "depends on the other rows"),
        (None, {"event": f"{EVENT} + t"}, "time alone"),
        (None, {"event": f"{EVENT} + I(value()**2)"}, "only linearly"),
        (None, {"priors": ek.JointPriors(hazard=1)}, "only the priors' smoothing"),
        (None, {"origin": -5000}, "nobody would stay event-free"),
        (None, {"origin": 2}, "first entry"),
        (None, {"hold": {"q": 0}}, "hold= names 'q'"),
        (
            None,
            {"method": "bayes", "priors": ek.JointPriors(coefficients={("a", "b"): (0, 1)})},
            "not in the model",
        ),
    ],
)
def test_invalid_input_raises(fit_ml, data, edit, options, message):
    with pytest.raises(ek.EpiknotError, match=message):
        fit_ml(*(edit(*data) if edit else data), **options)


def test_simulated_residuals_have_their_nominal_spread(fit_ml):
    fit = fit_ml(*trial(3000, 6, late=2))
    marker = fit.residuals(simulated=True)
    event = fit.residuals("event")
    assert marker.residual.std() == pytest.approx(fit.sigma, rel=0.02)
    assert abs(marker.residual.corr(marker.fitted)) < 0.03
    assert abs(event.martingale.sum()) < 0.01 * event.event.sum()


def test_estimates_plot_shows_the_table(bayes):
    table = bayes.tidy(0.8)
    axes = bayes.plot("estimates", level=0.8).axes
    np.testing.assert_array_equal([ax.lines[0].get_xdata() for ax in axes], table[["lower", "upper"]])
    np.testing.assert_array_equal([ax.lines[1].get_xdata()[0] for ax in axes], table.estimate)
    ax = Figure().subplots()
    assert bayes.plot(ax=ax) is ax.figure
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), table.estimate)


def test_trace_plot_shows_the_chains(bayes):
    traces = [np.concatenate([line.get_ydata() for line in ax.lines]) for ax in bayes.plot("trace").axes]
    np.testing.assert_array_equal(np.transpose(traces), bayes.coefficient_draws())


def test_residuals_plot_shows_the_simulated_residuals(bayes):
    axes = Figure().subplots(2, 2)
    bayes.plot("residuals", ax=axes)
    marker, event = (bayes.residuals(kind, simulated=True) for kind in ("marker", "event"))
    np.testing.assert_array_equal(axes[0, 0].lines[0].get_xydata(), marker[["time", "residual"]])
    np.testing.assert_array_equal(axes[1, 1].lines[0].get_xdata(), np.sort(event.cox_snell))
    with pytest.raises(ek.OptionError, match="has 4 panels"):
        bayes.plot("residuals", ax=axes[0, 0])


def test_baseline_plot_is_the_baseline_without_covariates(fit_ml, data):
    fit = fit_ml(*data, event="Surv(entry, exit, event) ~ 1", baseline="weibull")
    curve = fit.plot("baseline").axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata(), fit.baseline_hazard()[["time", "hazard"]], rtol=1e-12)


def test_edf_uses_the_draws_if_the_mode_search_did_not_converge(bayes):
    estimate = bayes.state.estimate
    invalid_mode = replace(estimate.mode, factor=100 * estimate.mode.factor)
    estimate = replace(estimate, mode=invalid_mode, is_mode_converged=False)
    fit = ek.JointFit(replace(bayes.state, estimate=estimate))
    assert bayes.state.estimate.is_mode_converged
    assert fit.edf == pytest.approx(bayes.edf, abs=1)
    assert fit.aic == pytest.approx(bayes.aic, abs=2)


def test_comparison_has_the_delta_column(fit_ml, data):
    fits = {kind: fit_ml(*data, baseline=kind) for kind in ("weibull", "piecewise")}
    table = ek.compare_joint_models(fits)
    assert list(table.delta_aic) == pytest.approx([0, abs(fits["weibull"].aic - fits["piecewise"].aic)])
