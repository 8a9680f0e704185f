"""Synthetic files, and counts by age."""

import contextlib
import io

import numpy as np
import pandas as pd

from epiknot.cli import main

from .trend_data import rates

COLUMNS = ["--x", "year", "--y", "rate", "--se", "se", "--by", "series"]
AGES = [f"{age}-{age + 4}" for age in range(0, 85, 5)] + ["85+"]
BY_AGE = {"count": "deaths", "population": "pop", "age": "age", "by": ["area", "year"]}


def counties(series, seed=0):
    """Rates for 25 years, named and rounded as an export would be."""
    data = rates(series, 25, knots=[12], slopes=[-0.02, 0.015], weighted=True, seed=seed).round(6)
    return data.assign(series="County " + data.series.astype(str), year=data.year.astype(int))


def as_wonder(data, path):
    year, county, deaths = data.year.astype(str), data.series, (data.rate / 2).round().astype(int)
    labels = {"Notes": "", "County": county, "County Code": county.str[7:], "Year": year, "Year Code": year}
    rate = (deaths * 2.0).astype(object).mask(deaths < deaths.quantile(0.1), "Unreliable")
    counts = {
        "Deaths": deaths,
        "Population": 50_000,
        "Crude Rate": rate,
        "Crude Rate Standard Error": data.se,
    }
    path.write_text(
        pd.DataFrame(labels | counts).to_csv(sep="\t", index=False) + '"---"\n"Dataset: Synthetic"\n'
    )


def as_seerstat(data, path):
    names = {
        "series": "County",
        "year": "Year of diagnosis",
        "rate": "Age-Adjusted Rate",
        "se": "Standard Error",
    }
    table = data.assign(Count=(data.rate * 30).map("{:,.0f}".format), Population="3,000,000").rename(
        columns=names
    )
    table.to_csv(path, sep="\t", index=False)


def as_gbd(data, path):
    limits = {"val": data.rate, "upper": data.rate + 1.96 * data.se, "lower": data.rate - 1.96 * data.se}
    labels = {
        "measure": "Deaths",
        "location": data.series,
        "sex": "Both",
        "metric": "Rate",
        "year": data.year,
    }
    pd.DataFrame(labels | limits).to_csv(path, index=False)


WRITERS = {
    "clean.csv": lambda data, path: data.to_csv(path, index=False),
    "european.csv": lambda data, path: data.to_csv(path, index=False, sep=";", decimal=","),
    "wonder.txt": as_wonder,
    "seerstat.txt": as_seerstat,
    "gbd.csv": as_gbd,
    "table.parquet": lambda data, path: data.to_parquet(path),
    "table.xlsx": lambda data, path: data.to_excel(path, index=False),
}


def run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        main(["trend", *map(str, arguments)], standalone_mode=False)


def deaths_by_age(count, seed=0):
    """The rows of `count` rates."""
    rate, age = np.divmod(np.arange(len(AGES) * count), len(AGES))
    rng = np.random.default_rng(seed)
    people = rng.integers(2000, 9000, len(age))
    keys = {"area": rate // 25, "year": 2000 + rate % 25, "age": pd.Series(AGES).array.take(age)}
    return pd.DataFrame(keys | {"deaths": rng.poisson(people * 2e-4 * (1 + age)), "pop": people})
