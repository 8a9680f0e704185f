"""Joinpoint and segmented regression, OKLS, and their results."""

from functools import partial

import numpy as np

import epiknot as ek

from ..trend_data import long_series, rates
from . import drawn, job

MODELS = {
    "normal": ("y ~ x", {}),
    "groups": ("repeated ~ x + z", {"groups": "site"}),
    "poisson": ("count ~ x + z + sex", {"family": "poisson", "exposure": "pop"}),
    "negative_binomial": ("count ~ x + z + sex", {"family": "negative_binomial", "exposure": "pop"}),
    "binary": ("event ~ x", {"family": "binomial"}),
}
# An exact search weighs every pair of places as the ends of a segment, and its default most knots rises with n.
points = partial(job, 15, 50, "points", growth=100)
batch = partial(job, 10, 3000, "series")
rows = partial(job, 100, 10_000)


def series(n, seed=11):
    return rates(1, n, [0.3 * n, 0.7 * n], np.array([1, -0.5, 0.5]) / n, weighted=True, seed=seed)


def joinpoint(data, **options):
    return ek.joinpoint("rate ~ year", data, se="se", **options)


def counties(count):
    return rates(count, 25, [12], [0.02, -0.01], weighted=True, seed=12)


def build_fit_call(method, model, n, **options):
    formula, model_options = MODELS[model]
    return partial(method, formula, long_series(n, seed=13), **model_options, **options)


@points()
def joinpoint_wbic(n):
    return partial(joinpoint, series(n))


@points()
def joinpoint_permutation(n):
    return partial(joinpoint, series(n), selection="permutation", max_knots=min(5, n // 7), permutations=499)


@points()
def joinpoint_estimated_rho(n):
    return partial(joinpoint, series(n), rho="estimate")


@points()
def joinpoint_jump(n):
    return partial(joinpoint, series(n), jump=1970.5 + n // 2)


@points()
def joinpoint_empirical_intervals(n):
    data = series(n)
    return lambda: joinpoint(data, n_knots=2).segments(ci="empirical")


@points()
def joinpoint_averaged_tables(n):
    data = series(n)
    return lambda: [(fit := joinpoint(data)).segments(), fit.aapc()]


@points()
def joinpoint_forecast(n):
    data = series(n)
    return lambda: joinpoint(data).forecast(10)


@points()
def joinpoint_parametric_summary(n):
    return partial(joinpoint(series(n)).summary, ci="parametric")


@points()
def compare_trends(n):
    return partial(ek.compare_trends, joinpoint(series(n)), joinpoint(series(n, seed=14)))


@job(15, 50, "points")
def plot(n):
    return drawn(partial(joinpoint(series(n)).plot, band=True))


@batch()
def batch_joinpoint(count):
    return partial(joinpoint, counties(count), by="series")


@batch()
def batch_parametric_tables(count):
    fits = joinpoint(counties(count), by="series")
    return lambda: [
        table(ci="parametric") for table in (fits.segments, fits.aapc, fits.tidy, fits.knot_intervals)
    ]


@job(3, 50, "series")
def batch_empirical_tables(count):
    data = counties(count)
    return lambda: joinpoint(data, by="series").segments(ci="empirical")


@job(3, 200, "series")
def batch_predict(count):
    data = counties(count)
    return lambda: joinpoint(data, by="series").predict()


@batch()
def batch_segmented(count):
    return partial(ek.segmented, "log(rate) ~ year", counties(count), by="series")


@job(3, 50, "series")
def batch_okls(count):
    return partial(ek.okls, "log(rate) ~ year", counties(count), by="series")


@job(100, 100_000)
def segmented_three_knots(n):
    return build_fit_call(ek.segmented, "normal", n, n_knots=3)


for _model in MODELS:
    globals()[f"segmented_{_model}"] = rows()(partial(build_fit_call, ek.segmented, _model))
    globals()[f"okls_{_model}"] = rows()(partial(build_fit_call, ek.okls, _model))


@job(30, 200)
def segmented_empirical_intervals(n):
    fit = build_fit_call(ek.segmented, "poisson", n, n_knots=3)
    return lambda: fit().segments()


@rows()
def segmented_tests(n):
    fit = build_fit_call(ek.segmented, "poisson", n, n_knots=3)()
    return lambda: (fit.davies_test(), fit.score_test())


@rows()
def segmented_predict(n):
    return partial(build_fit_call(ek.segmented, "poisson", n, n_knots=3)().predict, long_series(n, seed=15))


@job(2, 20, "replicates")
def trend_study(replicates):
    return partial(ek.trend_study, [ek.TrendScenario(25, 3, 0.7)], replicates=replicates)
