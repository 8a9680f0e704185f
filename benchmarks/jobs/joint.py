"""Joint models: fits, prediction, model criteria and sensitivity to dropout."""

import copy
from functools import cache, partial

import epiknot as ek

from ..joint_data import EVENT, MARKER, NAMES, fit_ageing, trial
from . import drawn, job

SHAPES = {
    "lone_intercept": {"random": "~ 1"},
    "area": {"event": "Surv(entry, exit, event) ~ x + area()"},
    "competing": {"event": [EVENT, "Surv(entry, exit, other) ~ z + value()"]},
    "weibull": {"baseline": "weibull"},
    "piecewise": {"baseline": "piecewise"},
    "five_effects": {"marker": "y ~ ns(t, df=4) + x", "random": "~ ns(t, df=4)"},
}
cohorts = partial(job, 500, 4331, "people")
trials = partial(job, 200, 1000, "people")


@cache
def ageing(people):
    return ek.datasets.ageing_cohort(people, rng=11)


@cache
def ageing_fit(people):
    return fit_ageing(ageing(people), method="ml")


def trial_fitter(people, **options):
    visits, subjects = trial(people, 11, late=2, dropout=True, competing=True)
    return partial(
        ek.joint_model,
        visits=visits,
        subjects=subjects,
        **{"marker": MARKER, "event": EVENT} | NAMES | options,
    )


@cache
def trial_fit(people, method="bayes"):
    return trial_fitter(people, method=method)()


@cache
def study(people):
    return ek.pattern_mixture(trial_fit(people, "ml"), -1, m=5)


@cohorts()
def ageing_cohort(people):
    return partial(ek.datasets.ageing_cohort, people)


@cohorts()
def fit_bayes(people):
    return partial(fit_ageing, ageing(people))


@cohorts()
def fit_ml(people):
    return partial(fit_ageing, ageing(people), method="ml")


for _shape, _options in SHAPES.items():
    _sizes = job(100, 300, "people") if _shape == "five_effects" else trials()
    globals()[f"fit_{_shape}"] = _sizes(partial(trial_fitter, **_options))


@cohorts()
def predict(people):
    return partial(ageing_fit(people).predict, landmark=70, times=[75, 80])


@cohorts()
def accuracy(people):
    return partial(ageing_fit(people).accuracy, landmark=[70, 80], horizon=5)


@cohorts()
def residuals_and_effects(people):
    fit = ageing_fit(people)
    return lambda: (fit.residuals(), fit.residuals("event"), fit.random_effects())


@trials()
def summary_and_baseline(people):
    fit = trial_fit(people)
    return lambda: (copy.copy(fit).summary(), fit.baseline_hazard())


@trials()
def waic(people):
    fit = trial_fit(people)
    return lambda: ek.compare_joint_models({"only": copy.copy(fit)})


@trials()
def pointwise_draws(people):
    return partial(trial_fit(people).draws, log_likelihood=True)


@trials()
def plot_residuals(people):
    return drawn(partial(trial_fit(people).plot, "residuals"))


@cohorts()
def planned_visits(people):
    visits, subjects = ageing(people)
    names = {"id": "id", "time": "age", "marker": "score"}
    return partial(ek.planned_visits, visits.dropna(), subjects, schedule=range(0, 30, 5), **names)


@trials()
def pattern_mixture_bayes(people):
    return partial(ek.pattern_mixture, trial_fit(people), -1)


@trials()
def pattern_mixture_ml(people):
    return partial(ek.pattern_mixture, trial_fit(people, "ml"), -1)


@trials()
def tipping_point(people):
    return partial(study(people).tipping_point, "t", between=(0, 10))


@trials()
def study_predict(people):
    return partial(study(people).predict, landmark=3, times=[5, 7])


@trials()
def study_plot(people):
    return drawn(partial(study(people).plot, "imputations"))
