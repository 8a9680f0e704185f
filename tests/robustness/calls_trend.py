"""The trend calls and their limits."""

from functools import cache

import numpy as np
import pandas as pd

import epiknot as ek
from tests.robustness.calls import Call, Limit


@cache
def deaths():
    """Synthetic deaths at eight sites over 16 years, with one knot."""
    rng = np.random.default_rng(5)
    site, step = np.divmod(np.arange(8 * 16), 16)
    data = pd.DataFrame({"year": 2000 + step, "site": [f"site {number}" for number in site]})
    data["sex"], data["income"] = np.where(site % 2, "male", "female"), rng.normal(size=len(data))
    data["pop"] = rng.uniform(2e4, 6e4, len(data))
    risk = 0.004 * np.exp(
        0.06 * step - 0.13 * np.maximum(step - 7.5, 0) + 0.1 * (site % 2) + 0.05 * data.income
    )
    data["deaths"] = rng.poisson(data["pop"] * risk * rng.gamma(200, 1 / 200, len(data)))
    data["trials"] = data["pop"].astype(int)
    data["rate"], data["se"] = 1e5 * data.deaths / data["pop"], 1e5 * np.sqrt(data.deaths) / data["pop"]
    return data


def columns(names, rows=None):
    return lambda: {"data": deaths()[names.split()].iloc[:rows]}


def tabulate_fit(fit):
    average = fit.aapc()
    return pd.concat([fit.tidy(), average.assign(estimate=average.get("slope", average.aapc))])


def joinpoint(n, data, **options):
    return ek.joinpoint(n.formula("{rate} ~ {year}"), data, resamples=39, permutations=99, **options)


def counts(method, family, n, data, **options):
    formula = n.formula("{deaths} ~ {year} + {sex} + {income}")
    return method(formula, data, family=family, exposure=n("pop"), resamples=39, **options)


def predict(n, data, new):
    predicted = counts(ek.segmented, "poisson", n, data, n_knots=1).predict(new)
    return predicted[["estimate", "lower", "upper"]].sort_values("estimate")


def compare_two(n, first, second):
    return ek.compare_trends(joinpoint(n, first), joinpoint(n, second), permutations=99).tests


COUNTS = "year deaths pop sex income"
CALLS = [
    Call(
        "joinpoint forecast",
        columns("year rate se", 16),
        lambda n, data: joinpoint(n, data, se=n("se")).forecast(2)[["estimate", "lower", "upper"]],
    ),
    Call(
        "joinpoint", columns("year rate se", 16), lambda n, data: tabulate_fit(joinpoint(n, data, se=n("se")))
    ),
    Call(
        "joinpoint permutation",
        columns("year rate", 16),
        lambda n, data: tabulate_fit(
            joinpoint(n, data, selection="permutation", rho="estimate", max_knots=2)
        ),
    ),
    Call(
        "joinpoint by",
        columns("year deaths pop site", 48),
        lambda n, data: tabulate_fit(
            ek.joinpoint(n.formula("{deaths} ~ {year}"), data, exposure=n("pop"), by=n("site"), resamples=39)
        ),
    ),
    Call(
        "segmented weighted",
        columns("year rate pop"),
        lambda n, data: tabulate_fit(
            ek.segmented(n.formula("log({rate}) ~ {year}"), data, weights=n("pop"), resamples=39)
        ),
    ),
    Call(
        "segmented groups",
        columns("year rate site"),
        lambda n, data: tabulate_fit(
            ek.segmented(n.formula("{rate} ~ {year}"), data, groups=n("site"), n_knots=1, resamples=39)
        ),
    ),
    Call(
        "segmented negative binomial",
        columns(COUNTS),
        lambda n, data: tabulate_fit(counts(ek.segmented, "negative_binomial", n, data, max_knots=2)),
    ),
    Call(
        "segmented binomial",
        columns("year deaths trials"),
        lambda n, data: tabulate_fit(
            ek.segmented(
                n.formula("{deaths} ~ {year}"), data, family="binomial", trials=n("trials"), resamples=39
            )
        ),
    ),
    Call(
        "okls",
        columns(COUNTS),
        lambda n, data: counts(ek.okls, "quasipoisson", n, data, permutations=39).tests,
    ),
    Call(
        "predict",
        lambda: columns(COUNTS)() | {"new": deaths()[["year", "sex", "income"]].iloc[10:20]},
        predict,
    ),
    Call(
        "compare_trends",
        lambda: {"first": deaths()[["year", "rate"]][:16], "second": deaths()[["year", "rate"]][16:32]},
        compare_two,
    ),
]


def line(rows):
    return pd.DataFrame({"x": np.arange(rows), "y": 2 + np.sin(np.arange(rows))})


def constant(rows):
    return pd.DataFrame(dict.fromkeys("xy", np.broadcast_to(1.0, rows)), copy=False)


LIMITS = [
    Limit("joinpoint points", lambda: ek.joinpoint("y ~ x", line(3001))),
    Limit("joinpoint grid", lambda: ek.joinpoint("y ~ x", line(100), grid_points=99)),
    Limit("knots", lambda: ek.joinpoint("y ~ x", line(500), n_knots=31), ek.OptionError),
    Limit("permutations", lambda: ek.okls("y ~ x", line(50), permutations=10**7 + 1), ek.OptionError),
    Limit("resamples", lambda: ek.segmented("y ~ x", line(50), resamples=10**6 + 1), ek.OptionError),
    Limit("segmented rows", lambda: ek.segmented("y ~ x", constant(100_000_001))),
    Limit("levels", lambda: ek.segmented("y ~ x + C(g)", line(10**6).assign(g=lambda d: d.x % 50_000))),
    Limit(
        "covariates",
        lambda: ek.segmented(
            "y ~ x + C(g):C(h)", line(10**6).assign(g=lambda d: d.x % 400, h=lambda d: d.x % 399)
        ),
    ),
    Limit("panels", lambda: ek.joinpoint("y ~ x", line(5000).assign(g=lambda d: d.x // 10), by="g").plot()),
]
