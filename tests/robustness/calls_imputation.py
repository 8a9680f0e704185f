"""Truncated draws, completed data sets and pooling, and their limits."""

import numpy as np
import pandas as pd

import epiknot as ek
from epiknot.frames import as_frame, get_column, get_numbers
from tests.robustness.calls import Call, Limit


def estimates():
    rng = np.random.default_rng(8)
    terms = ["a", "b", "c", "d"]
    return {
        key: pd.DataFrame({"term": terms, "beta": rng.normal(size=4), "error": rng.uniform(1, 2, 4)})
        for key in ("first", "second")
    }


def pooled(method):
    def run(n, **frames):
        roles = {"term": "term", "estimate": "beta", "se": "error"}
        tables = [
            pd.DataFrame({role: get_column(as_frame(frame), n(name)) for role, name in roles.items()})
            for frame in frames.values()
        ]
        table = ek.pool(tables, method=method).tidy()
        return table.iloc[np.argsort(table.term.astype(str).to_numpy())]

    return run


def bounds():
    rng = np.random.default_rng(9)
    return {
        "data": pd.DataFrame({"mu": rng.uniform(45, 55, 30), "sigma": 0.25, "lower": rng.uniform(30, 90, 30)})
    }


def quantiles(family):
    def run(n, data):
        arguments = {name: get_column(as_frame(data), n(name)) for name in ("mu", "sigma", "lower")}
        return pd.DataFrame({"estimate": np.sort(ek.truncated_quantile(family, 0.3, **arguments))})

    return run


def incomplete():
    return {"data": pd.DataFrame({"age": np.where(np.arange(30) % 3, np.arange(30) + 30.5, np.nan)})}


def completed(n, data):
    rows = np.flatnonzero(get_column(as_frame(data), n("age")).isna())
    imputed = ek.Imputed(data, n("age"), rows, np.broadcast_to([[50.25], [52.5]], (2, len(rows))))
    assert len(imputed.to_long(name="number")) == 2 * len(as_frame(data))
    assert "Data sets" in repr(imputed)
    return imputed.analyse(lambda frame: (np.median(get_numbers(as_frame(frame), n("age"))), 1.0)).tidy()


def create_statistics():
    return {"data": pd.DataFrame({"chi2": np.random.default_rng(10).chisquare(3, 20)})}


def pool_statistics(n, data):
    table = ek.pool_chi2(get_numbers(as_frame(data), n("chi2")), 3)
    return pd.DataFrame({"estimate": table.statistic})


def cohort():
    rng = np.random.default_rng(10)
    age = rng.normal(50, 5, 60)
    data = pd.DataFrame(
        {"age": age, "weight": age + rng.normal(20, 3, 60), "sex": rng.choice(["f", "m"], 60)}
    )
    return {"data": data.mask(rng.random(data.shape) < 0.2)}


def chained(n, data):
    """The draws depend on the order of the rows, so this returns the proportions of complete values."""
    used = [n("age"), n("weight"), n("sex")]
    unused = [label for label in as_frame(data) if label not in used and label not in map(str, used)]
    imputed = ek.impute_chained(
        data, m=2, iterations=2, formulas={n("weight"): n.formula("~ {age}")}, exclude=unused, rng=1
    )
    assert "Iterations" in repr(imputed)
    frame = as_frame(imputed[1])
    return pd.DataFrame(
        {"estimate": [get_column(frame, n(name)).notna().mean() for name in ("age", "weight", "sex")]}
    )


CALLS = [
    Call("pool_chi2", create_statistics, pool_statistics),
    *(
        Call(f"pool {method}", estimates, pooled(method), may_be_infinite=("beta", "error"))
        for method in ("rubin", "mix")
    ),
    *(
        Call(f"truncated {family}", bounds, quantiles(family), may_be_infinite=("lower",), rtol=1e-10)
        for family in ("weibull", "gamma")
    ),
    Call("Imputed", incomplete, completed, retained_when_missing=("age",)),
    Call("impute_chained", cohort, chained, retained_when_missing=("age", "weight", "sex")),
]
LIMITS = [
    Limit(
        "chained predictors",
        lambda: ek.impute_chained({f"x{index}": [1.0, 2.0, 4.0, np.nan] for index in range(2001)}),
    ),
    Limit("chained deltas", lambda: ek.impute_chained({"y": [1.0, 2.0, np.nan]}, deltas={"y": range(1001)})),
    Limit("draws", lambda: ek.sample_truncated("normal", mu=0, sigma=1, size=2**31 + 1)),
    Limit(
        "draws of many rows",
        lambda: ek.sample_truncated("weibull", mu=50, sigma=np.broadcast_to(13.0, 2**31 + 1)),
    ),
    Limit(
        "quantiles", lambda: ek.truncated_quantile("normal", np.broadcast_to(0.5, 2**31 + 1), mu=0, sigma=1)
    ),
    Limit(
        "imputed values",
        lambda: ek.Imputed({"y": [np.nan] * 1000}, "y", range(1000), np.broadcast_to(1.0, (10**6 + 1, 1000))),
    ),
]
