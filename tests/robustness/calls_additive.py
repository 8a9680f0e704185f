"""The GAMLSS, imputation and selection calls, and their limits."""

from functools import cache

import numpy as np
import pandas as pd

import epiknot as ek
from tests.robustness.calls import Call, Limit

AREAS = {f"area {k}": [f"area {(k + 1) % 8}", f"area {(k - 1) % 8}"] for k in range(8)}


@cache
def simulate_people():
    """Synthetic people in eight areas. `y` is censored at `limit`, and `income` is missing not at random."""
    rng, n = np.random.default_rng(6), 240
    area, (age, distance, shared) = np.arange(n) % 8, rng.normal(size=(3, n))
    data = pd.DataFrame({"age": age, "distance": distance, "area": [f"area {k}" for k in area]})
    data["sex"], data["weight"] = rng.choice(["female", "male"], n), rng.integers(1, 4, n)
    data["full"] = 20 + np.sin(2 * age) + np.sin(area) + (data.sex == "male") + rng.normal(size=n)
    data["limit"] = rng.uniform(20, 24, n)
    data["y"], data["entry"] = data.full.where(data.full < data.limit), data.full - rng.exponential(2, n)
    data["trials"] = rng.integers(3, 9, n)
    data["cases"] = rng.binomial(data.trials, 1 / (1 + np.exp(-age)))
    data["smokes"] = np.where(age + rng.logistic(size=n) > 0, "yes", "no")
    data["income"] = (5 + data.age + shared).where(
        0.6 + distance + 0.5 * shared + 0.8 * rng.normal(size=n) > 0
    )
    return data


def columns(names, new=""):
    return lambda: (
        {"data": simulate_people()[names.split()]}
        | ({"new": simulate_people()[new.split()][:12]} if new else {})
    )


def tabulate_fit(fit):
    return pd.concat([fit.tidy(), fit.terms()[["edf"]].assign(estimate=0.0)])


def fit_censored(n, data):
    formula = n.formula("{y} ~ {sex} + s({age}, k=8) + mrf({area})")
    return ek.gamlss(formula, data, family="weibull", lower=str(n("limit")), neighbours=AREAS)


def fit_curve(n, data):
    return ek.gamlss(n.formula("{full} ~ {sex} + s({age}, k=8)"), data, sigma=n.formula("~ {age}"))


def sort_table(table):
    return table.dropna(how="all").set_axis(["estimate", *table.columns[1:]], axis=1).sort_values("estimate")


def after_the_fit(n, data, new):
    fit = fit_curve(n, data)
    effect = fit.effect(n.formula("{age}"), at=[-1, 1]).iloc[:, 1:]
    results = [
        fit.predict(new),
        fit.predict(new, q=0.9),
        fit.parameters(new),
        fit.residuals().to_frame(),
        effect,
    ]
    return pd.concat(map(sort_table, results))


def tabulate_imputations(imputed):
    """The draws follow the rows' order, so the model that made them stands for them."""
    assert np.isfinite(imputed.values).all()
    assert len(imputed[0]) >= imputed.values.shape[1]
    return imputed.model.tidy()


def selection(n, data, call=ek.copula_selection, **options):
    return call(n.formula("{income} ~ {age}"), data, selection=n.formula("~ {age} + {distance}"), **options)


def after_selection(n, data, new):
    fit = selection(n, data, copula="frank", link="logit")
    results = [
        fit.predict(new),
        fit.predict(new, "selection"),
        fit.parameters(new),
        fit.residuals().to_frame(),
    ]
    return pd.concat([*map(sort_table, results), fit.dependence()])


def tabulate_ranking(comparison):
    return comparison.tidy().drop(columns="delta_aic")


CENSORED, SELECTED = "y limit sex age area", "income age distance"
# A missing response, or a bound that no row needs, does not take its row out.
censoring = {
    "retained_when_missing": ("y", "limit"),
    "may_be_infinite": ("limit",),
    "rtol": 1e-4,
    "examples": 6,
}
selecting = {"retained_when_missing": ("income",), "rtol": 1e-4, "examples": 4}
CALLS = [
    Call(
        "gamlss censored", columns(CENSORED), lambda n, data: tabulate_fit(fit_censored(n, data)), **censoring
    ),
    Call(
        "gamlss truncated",
        columns("full entry age area weight"),
        lambda n, data: tabulate_fit(
            ek.gamlss(
                n.formula("{full} ~ {age} + re({area})"),
                data,
                truncate_lower=str(n("entry")),
                weights=str(n("weight")),
            )
        ),
        may_be_infinite=("entry",),
        rtol=1e-4,
        examples=6,
    ),
    Call(
        "gamlss trials",
        columns("cases trials age sex"),
        lambda n, data: tabulate_fit(
            ek.gamlss(n.formula("{cases} ~ {age} * {sex}"), data, family="binomial", trials=str(n("trials")))
        ),
        examples=6,
    ),
    Call(
        "gamlss labels",
        columns("smokes age sex"),
        lambda n, data: ek.gamlss(n.formula("{smokes} ~ s({age}, by={sex}, k=5)"), data, family="BI").tidy(),
        rtol=1e-4,
        examples=6,
    ),
    Call(
        "gamlss methods",
        columns("full sex age", "sex age"),
        after_the_fit,
        retained_when_missing=("sex", "age"),
        rtol=1e-4,
        examples=6,
    ),
    Call(
        "gamlss impute",
        columns(CENSORED),
        lambda n, data: tabulate_imputations(
            fit_censored(n, data).impute(2, method="bootstrap", incomplete="skip", rng=1)
        ),
        **censoring,
    ),
    Call(
        "impute",
        columns("y limit age"),
        lambda n, data: tabulate_imputations(
            ek.impute(n.formula("{y} ~ {age}"), data, lower=str(n("limit")), m=2, rng=1)
        ),
        **censoring | {"examples": 4},
    ),
    Call(
        "compare_families",
        columns("full age"),
        lambda n, data: tabulate_ranking(
            ek.compare_families(n.formula("{full} ~ {age}"), data, ["NO", "GA", "BCCG"])
        ),
        examples=4,
    ),
    Call(
        "selection impute",
        columns(SELECTED + " weight"),
        lambda n, data: tabulate_imputations(selection(n, data, weights=str(n("weight"))).impute(2, rng=1)),
        **selecting,
    ),
    Call(
        "selection methods",
        columns(SELECTED, "age distance"),
        after_selection,
        **selecting | {"retained_when_missing": ("income", "distance")},
    ),
    Call(
        "sensitivity",
        columns(SELECTED),
        lambda n, data: (
            selection(n, data).sensitivity(lambda d: (len(d), 1.0), [0, 0.3], m=2, rng=1).profile()
        ),
        **selecting,
    ),
    Call(
        "compare_copulas",
        columns(SELECTED),
        lambda n, data: tabulate_ranking(
            selection(n, data, ek.compare_copulas, copulas=["student_t", "joe"])
        ),
        **selecting,
    ),
]


def build_grouped_frame(rows, *sizes):
    row_index = np.arange(rows)
    groups = {
        name: (row_index * step) // 7 % size for name, size, step in zip("gh", sizes, (7, 7919), strict=False)
    }
    return pd.DataFrame({"x": np.sin(row_index), "y": np.cos(3 * row_index)} | groups)


def build_constant_frame(rows):
    return pd.DataFrame(dict.fromkeys("xy", np.broadcast_to(1.0, rows)), copy=False)


def build_wide_frame(terms):
    names = [f"x{number}" for number in range(terms)]
    data = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (1000, terms)), columns=names)
    return ek.gamlss(f"y ~ {' + '.join(names)}", data.assign(y=np.sin(data.index)))


def fit_heckman():
    return ek.copula_selection("income ~ age", simulate_people(), selection="~ age + distance")


LIMITS = [
    Limit("gamlss rows", lambda: ek.gamlss("y ~ x", build_constant_frame(50_000_001))),
    Limit(
        "selection rows",
        lambda: ek.copula_selection("y ~ x", build_constant_frame(50_000_001), selection="~ x"),
    ),
    Limit("terms", lambda: build_wide_frame(301)),
    Limit("curves", lambda: ek.gamlss("y ~ s(x, by=C(g))", build_grouped_frame(20_000, 300))),
    Limit("basis size", lambda: ek.gamlss("y ~ s(x, k=501)", build_grouped_frame(1000)), ek.OptionError),
    Limit(
        "crossed groups", lambda: ek.gamlss("y ~ re(g) + re(h)", build_grouped_frame(400_000, 30_011, 30_013))
    ),
    Limit("interaction", lambda: ek.gamlss("y ~ C(g):C(h)", build_grouped_frame(400_000, 3001, 3011))),
    Limit("imputations", lambda: ek.impute("y ~ age", simulate_people(), m=10**8)),
    Limit("selection imputations", lambda: fit_heckman().impute(10**8)),
    Limit("taus", lambda: fit_heckman().sensitivity(len, np.linspace(0, 0.5, 201))),
]
