"""GAMLSS, imputation and the selection model, and their results."""

from functools import cache, partial

import numpy as np

import epiknot as ek

from ..additive_data import RHS, cohort, paper_model, simulate
from . import drawn, job

FORMULA, SEED = f"menopause ~ {RHS}", 21
women = partial(job, 1000, 100_000)
fewer = partial(job, 1000, 10_000)


def build_fit_call(n, shape="paper", call=ek.gamlss, formula=FORMULA, **options):
    data, neighbours = cohort(n, shape, SEED)
    return partial(call, formula, data, neighbours=neighbours, **options)


@cache
def censored(n):
    return build_fit_call(n, family="gumbel_min", lower="sage")()


@cache
def selected(n):
    return paper_model(ek.datasets.screening_cohort(n, rng=SEED))


def build_uncached_call(fit, method, *arguments, **options):
    """A method's first call, before the fit has kept anything for later ones."""

    def call():
        for cached_name in ("_terms", "_profile"):
            vars(fit).pop(cached_name, None)
        return getattr(fit, method)(*arguments, **options)

    return call


def simulated(n, call=ek.copula_selection, selection="~ s(x) + z", **model):
    return partial(call, "y ~ s(x)", simulate(n, SEED, **model), selection=selection, **model)


screening_cohort = women()(lambda n: partial(ek.datasets.screening_cohort, n))
gamlss_normal = women()(build_fit_call)
gamlss_censored = women()(partial(build_fit_call, family="gumbel_min", lower="sage"))
gamlss_no_ties = women()(partial(build_fit_call, shape="no ties", family="weibull", lower="sage"))
gamlss_large_map = women()(partial(build_fit_call, shape="3,000 areas", family="gumbel_min", lower="sage"))
gamlss_binary = women()(partial(build_fit_call, formula=f"observed ~ {RHS}", family="binomial"))
gamlss_three_parameters = women()(partial(build_fit_call, family="bccg", sigma="~ s(birth)", lower="sage"))
compare_families = fewer()(partial(build_fit_call, call=ek.compare_families, lower="sage"))
impute = fewer()(partial(build_fit_call, call=ek.impute, lower="sage", rng=1))
impute_whole_years = fewer()(
    partial(build_fit_call, shape="whole years", call=ek.impute, lower="sage", rng=1)
)


@job(100, 10_000, "groups")
def gamlss_random_intercepts(groups):
    rng, member = np.random.default_rng(SEED), np.arange(4 * groups) // 4
    x = rng.uniform(size=len(member))
    y = rng.poisson(np.exp(np.sin(4 * x) + 0.5 * rng.normal(size=groups)[member]))
    return partial(ek.gamlss, "y ~ s(x) + re(id)", {"id": member, "x": x, "y": y}, family="poisson")


@fewer()
def impute_counts(n):
    rng = np.random.default_rng(SEED)
    x = rng.normal(size=n)
    y = rng.poisson(np.exp(0.5 + x / 2))
    return partial(ek.impute, "y ~ s(x)", {"x": x, "y": np.where(y < 5, y, np.nan)}, lower=5, rng=1)


gamlss_summary = women()(lambda n: build_uncached_call(censored(n), "summary"))
gamlss_vcov = women()(lambda n: censored(n).vcov)
gamlss_effect = women()(lambda n: partial(censored(n).effect, "s(birth)"))
gamlss_parameters = women()(lambda n: censored(n).parameters)
gamlss_predict_mean = women()(lambda n: censored(n).predict)
gamlss_predict_quantiles = women()(lambda n: partial(censored(n).predict, q=[0.1, 0.5, 0.9]))
gamlss_residuals = women()(lambda n: censored(n).residuals)
gamlss_plot = women()(lambda n: drawn(censored(n).plot))
gamlss_plot_residuals = women()(lambda n: drawn(censored(n).plot_residuals))
gamlss_impute = women()(lambda n: partial(censored(n).impute, rng=1))
gamlss_impute_bootstrap = fewer()(lambda n: partial(censored(n).impute, method="bootstrap", rng=1))

selection_paper_model = job(3000, 100_000)(
    lambda n: partial(paper_model, ek.datasets.screening_cohort(n, rng=SEED))
)
selection_heckman = fewer()(simulated)
selection_t_gamma = fewer()(partial(simulated, copula="student_t", family="gamma"))
selection_binary = fewer()(partial(simulated, family="binomial"))
selection_counts = fewer()(partial(simulated, copula="frank", family="poisson"))
selection_summary = job(3000, 100_000)(lambda n: build_uncached_call(selected(n), "summary"))
selection_predict = job(3000, 100_000)(lambda n: build_uncached_call(selected(n), "predict"))
selection_residuals = job(3000, 100_000)(lambda n: selected(n).residuals)
selection_impute_bounded = job(3000, 100_000)(
    lambda n: build_uncached_call(selected(n), "impute", lower="sage", rng=1)
)
selection_impute_gaussian = fewer()(lambda n: build_uncached_call(simulated(n)(), "impute", rng=1))
selection_impute_by_profile = fewer()(
    lambda n: build_uncached_call(simulated(n, selection="~ x")(), "impute", rng=1)
)
selection_impute_bootstrap = job(500, 2000)(
    lambda n: partial(simulated(n)().impute, method="bootstrap", rng=1)
)
selection_sensitivity = job(500, 5000)(
    lambda n: partial(simulated(n)().sensitivity, lambda frame: (frame.y.mean(), frame.y.sem()), rng=1)
)
compare_copulas = job(500, 5000)(partial(simulated, call=ek.compare_copulas))
