"""The joint model's calls and their limits."""

from functools import cache

import numpy as np
import pandas as pd

import epiknot as ek
from benchmarks.joint_data import EVENT, MARKER, NAMES, trial
from tests.robustness.calls import Call, Limit, Names

# Without their row of the subjects, a person's visits are an error, so there is nothing to compare with.
OF_PEOPLE = ("x", "z", "site", "entry", "exit", "event", "other", "stays")


@cache
def simulate_cohort():
    visits, subjects = trial(120, 5, late=2, dropout=True, competing=True)
    return visits[["id", "t", "y"]], subjects.assign(site=np.where(subjects.id % 2, "north", "south"))


def tables(columns="", blanks=False):
    def frames():
        visits, subjects = simulate_cohort()
        column_names = f"id x entry exit event {columns}".split()
        return {"visits": visits if blanks else visits.dropna(), "subjects": subjects[column_names]}

    return frames


def fit(n, visits, subjects, marker="{t} + {x}", hazard="{x} + value()", causes=("event",), **options):
    events = [n.formula(f"Surv({{entry}}, {{exit}}, {{{cause}}}) ~ {hazard}") for cause in causes]
    options = {"id": n("id"), "time": n("t"), "method": "ml"} | options
    return ek.joint_model(n.formula(f"{{y}} ~ {marker}"), events, visits, subjects, **options)


def fit_causes_and_strata(n, visits, subjects):
    hazard, causes = "{z} + value(lag=1) + strata({site})", ("event", "other")
    return fit(n, visits, subjects, "ns({t}, df=2) + {site}", hazard, causes, baseline="weibull").tidy()


def by_person(n, visits, subjects):
    model = fit(n, visits, subjects)
    parts = [model.residuals(kind).set_index("id") for kind in ("marker", "event")]
    return pd.concat([*parts, model.random_effects().set_axis(["a", "b"], axis=1)]).sort_values(
        ["residual", "martingale", "a"]
    )


@cache
def fitted(labels):
    """The clean fit, under these labels."""
    labels = dict(labels)
    frames = {key: frame.rename(columns=labels) for key, frame in tables()().items()}
    return fit(Names(labels), **frames)


def select_fitted_people(n):
    return fitted(
        tuple(({name: name for name in ["id", "t", "y", "x", "entry", "exit", "event"]} | n.labels).items())
    )


def build_new_people():
    visits, subjects = (table[table.id < 12] for table in simulate_cohort())
    return {"visits": visits.dropna(), "subjects": subjects[["id", "x"]]}


def predict(n, visits, subjects):
    table = select_fitted_people(n).predict(visits, subjects, landmark=3, times=[4, 6], draws=50)
    return table.sort_values(["id", "time"]).set_index("id")


def accuracy(n, visits, subjects):
    return select_fitted_people(n).accuracy(visits, subjects, landmark=3, horizon=2, draws=20)


def sensitivity(n, visits, subjects):
    deltas = {"late": lambda missed: -1.0 * (missed.last_seen > 3)}
    return ek.pattern_mixture(fit(n, visits, subjects), deltas, pattern=n("stays"), m=2).tidy()


def planned(n, visits, subjects):
    names = {
        "id": n("id"),
        "time": n("t"),
        "marker": n("y"),
        "start": str(n("entry")),
        "until": str(n("exit")),
    }
    table = ek.planned_visits(visits, subjects, schedule=range(6), **names).rename(columns=str)
    table = table[[str(n(name)) for name in ("id", "t", "y")]].set_axis(["id", "t", "y"], axis=1)
    return table.astype({"t": float}).sort_values(["id", "t"])[["t"]]


def schedule():
    visits, subjects = simulate_cohort()
    return {"visits": visits.dropna(), "subjects": subjects[["id", "entry", "exit"]]}


CALLS = [
    Call("ml", tables(), lambda n, **data: fit(n, **data).tidy(baseline=True), OF_PEOPLE),
    Call(
        "bayes",
        tables(),
        lambda n, **data: fit(n, **data, method="bayes", chains=2, max_draws=20, random="~ 1").tidy(),
        OF_PEOPLE,
        examples=5,
    ),
    Call(
        "causes and strata",
        lambda: unused(tables("z site other")(), "x"),
        fit_causes_and_strata,
        OF_PEOPLE,
        examples=6,
    ),
    Call("residuals", tables(), by_person, OF_PEOPLE, examples=4),
    Call("predict", build_new_people, predict, OF_PEOPLE, may_be_empty=("visits",)),
    Call("accuracy", tables(), accuracy, OF_PEOPLE, may_be_empty=("visits",), examples=8),
    # Imputations are rounded to their column's type, which may be float32.
    Call(
        "pattern_mixture", tables("stays", blanks=True), sensitivity, (*OF_PEOPLE, "y"), rtol=1e-4, examples=5
    ),
    Call("planned_visits", schedule, planned, ("y", "t", *OF_PEOPLE), may_be_infinite=("y",)),
]


def unused(frames, column):
    return frames | {"subjects": frames["subjects"].drop(columns=column)}


def constant(rows, columns):
    return pd.DataFrame(dict.fromkeys(columns.split(), np.broadcast_to(1.0, rows)), copy=False)


def fit_small(visits=None, subjects=None, marker=MARKER, event=EVENT, **options):
    input_tables = (
        default if override is None else override
        for default, override in zip(simulate_cohort(), (visits, subjects), strict=True)
    )
    return ek.joint_model(marker, event, *input_tables, **NAMES, **({"method": "ml"} | options))


def fit_many_people(people):
    """Two visits each, and a site for every two people."""
    subjects = pd.DataFrame({"id": np.arange(people), "entry": 0, "exit": 2, "x": 0})
    visits = pd.DataFrame({"id": np.arange(2 * people) // 2, "t": np.arange(2 * people) % 2})
    return visits.assign(y=np.sin(visits.index)), subjects.assign(
        event=subjects.id % 2, site=subjects.id // 2
    )


def plan(subjects, count):
    return ek.planned_visits(simulate_cohort()[0], subjects, marker="y", schedule=range(count), **NAMES)


LIMITS = [
    Limit("people", lambda: fit_small(subjects=constant(2_000_001, "id x entry exit event"))),
    Limit("visits", lambda: fit_small(constant(30_000_001, "id t y"))),
    Limit("random effects", lambda: fit_small(random="~ ns(t, df=5)")),
    Limit(
        "random effects of a factor",
        lambda: fit_small(*fit_many_people(100_000), random="~ C(site)", marker="y ~ t"),
    ),
    Limit("causes", lambda: fit_small(event="Surv(entry, exit, id) ~ value()")),
    Limit("marker's levels", lambda: fit_small(*fit_many_people(100_000), marker="y ~ t + C(site)")),
    Limit(
        "hazard's levels",
        lambda: fit_small(*fit_many_people(100_000), "y ~ t", "Surv(exit, event) ~ C(site) + value()"),
    ),
    Limit(
        "strata",
        lambda: fit_small(*fit_many_people(100_000), "y ~ t", "Surv(exit, event) ~ value() + strata(site)"),
    ),
    Limit("knots", lambda: fit_small(knots=61), ek.OptionError),
    Limit(
        "stored draws",
        lambda: fit_small(method="bayes", ess=10**6, knots=60, event=f"{EVENT} + strata(site)"),
    ),
    Limit("times", lambda: fit_small().predict(times=np.arange(501))),
    Limit(
        "predictions",
        lambda: fit_small().predict(None, fit_many_people(100_001)[1], landmark=1, times=np.arange(500)),
    ),
    Limit("draws", lambda: fit_small().predict(draws=100_001), ek.OptionError),
    Limit("refits", lambda: ek.pattern_mixture(fit_small(), [0, 1, 2], m=7000)),
    Limit("planned visits", lambda: plan(fit_many_people(100_000)[1], 301)),
    Limit("synthetic people", lambda: ek.datasets.ageing_cohort(2_000_001)),
]
