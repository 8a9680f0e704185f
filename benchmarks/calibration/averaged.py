"""The coverage and width of joinpoint's averaged intervals, their Monte Carlo error, and a backtest of forecasts."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import epiknot as ek

from ..measure import format_proportion, print_table
from ..trend_data import broken_line
from ..verdicts import MARK

FORECAST_STEPS = 5
MIN_TRAINING_ROWS = 10


def build_line(n, knots=(), slopes=(-0.015,)):
    return broken_line(np.arange(n, dtype=float), knots, slopes)


# Each design is a true log rate, and the options of `simulate_series` and `evaluate_design`.
TUNING_DESIGNS = {
    "line, n = 30": (build_line(30), {}),
    "line, rho 0.5": (build_line(30), {"rho": 0.5}),
    "line, rho 0.7": (build_line(30), {"rho": 0.7}),
    "weak joinpoint 6 years from the end": (build_line(25, [18], [-0.015, -0.007]), {"target": 0.82}),
    "clear joinpoint in the middle": (build_line(30, [15], [0.02, -0.01]), {}),
    "sine curve": (0.1 * np.sin(np.arange(30) / 5), {}),
    "smoothed estimates with their SEs": (np.zeros(32), {"errors": "smoothed", "noise": 0.08}),
    "spike; the window is the 5 years before it": (
        build_line(24) + np.r_[np.zeros(20), 0.15, 0.18, 0.07, 0],
        {"noise": 0.01, "window": (15, 19)},
    ),
}
VALIDATION_DESIGNS = {
    "line, n = 12": (build_line(12), {}),
    "line, n = 60, rho 0.6, SEs given": (build_line(60), {"rho": 0.6, "errors": "weighted"}),
    "2 joinpoints, n = 40, rho 0.3": (build_line(40, [12, 26], [0.02, -0.015, 0.01]), {"rho": 0.3}),
    "1 joinpoint, n = 25, t(3) errors": (build_line(25, [12], [0.02, -0.01]), {"errors": "t"}),
    "quadratic, n = 35": (3e-4 * (np.arange(35) - 10) ** 2, {}),
    "logistic rise, n = 30": (0.5 / (1 + np.exp((20 - np.arange(30)) / 2.5)), {}),
    "Poisson counts from 15 to 7, n = 25": (build_line(25, (), [-0.03]) + np.log(15), {"errors": "poisson"}),
    "jump and 1 joinpoint, n = 30": (build_line(30, [18], [0.01, -0.02]), {"jump": 9.5}),
}


def simulate_series(truth, series_count, rng, *, noise=0.03, rho=0.0, errors="normal", jump=None):
    """Return the data, and the arguments that `joinpoint` needs for it."""
    shape = (series_count, len(truth))
    year = np.arange(len(truth))
    data = pd.DataFrame(
        {"series": np.arange(series_count).repeat(len(year)), "year": np.tile(year, series_count)}
    )
    if errors == "poisson":
        return data.assign(y=rng.poisson(np.exp(truth), shape).ravel()), {"variance": "poisson"}
    values = rng.standard_t(3, shape) if errors == "t" else rng.standard_normal(shape)
    for index in year[1:]:
        values[:, index] = rho * values[:, index - 1] + np.sqrt(1 - rho**2) * values[:, index]
    sd = noise * (rng.uniform(0.5, 1.5, shape) if errors == "weighted" else np.ones(shape))
    values *= sd
    if errors == "smoothed":
        kernel = 1 + 0.04 * np.exp(-0.5 * ((year[:, None] - year) / 8) ** 2)
        smoother = kernel @ np.linalg.inv(kernel + noise**2 * np.eye(len(year)))
        values, sd = values @ smoother.T, sd * np.linalg.norm(smoother, axis=1)
    rate = np.exp(truth + values + (0 if jump is None else 0.1 * (year > jump)))
    options = {"se": "se" if errors in ("weighted", "smoothed") else None, "jump": jump}
    return data.assign(y=rate.ravel(), se=(rate * sd).ravel()), options


def format_hits(hits, target):
    return format_proportion(hits) + (f" {MARK}" if np.mean(hits) < target else "")


def evaluate_design(truth, series_count, rng, *, window=None, target=0.9, **simulation):
    data, options = simulate_series(truth, series_count, rng, **simulation)
    averaged = ek.joinpoint("y ~ year", data, by="series", **options)
    empirical = ek.joinpoint("y ~ year", data, by="series", resamples=399, **options)
    last = len(truth) - 1
    row = {}
    for name, (start, end), minimum in [
        ("whole", (0, last), 0.9),
        ("last 10", window or (last - 9, last), target),
    ]:
        expected = 100 * np.expm1((truth[end] - truth[start]) / (end - start))
        tables = averaged.aapc(start, end), empirical.aapc(start, end, ci="empirical")
        hits = [(table.lower <= expected) & (expected <= table.upper) for table in tables]
        widths = [(table.upper - table.lower).median() for table in tables]
        row[name] = format_hits(hits[0], minimum)
        row[f"{name}: empirical"] = f"{100 * hits[1].mean():.0f}"
        row[f"{name}: width ratio"] = f"{widths[0] / widths[1]:.2f}"
    return row


def read_real_series(directory):
    """Yield the bundled US mortality rates, and each annual `*/data.csv` (series, x, y, se) under `directory`."""
    rates = ek.datasets.us_mortality()
    yield (
        "us_mortality",
        pd.DataFrame({"series": rates.groupby(["age", "sex"]).ngroup(), "x": rates.year, "y": rates.rate}),
    )
    for path in sorted(directory.glob("*/data.csv")) if directory else ():
        if (data := pd.read_csv(path)).x.min() >= 1900:
            yield path.parent.name, data.dropna(axis=1, how="all")


def backtest_forecasts(data):
    """Return whether each value before 2020 is in its interval, for up to 3 origins that are 5 years apart."""
    data = data.query("x < 2020 and y > 0")
    groups = data.groupby("series").x
    rows_left, row_count = groups.rank(ascending=False), groups.transform("size")
    hits = []
    for held_out in FORECAST_STEPS * np.arange(1, 4):
        training = data[(rows_left > held_out) & (row_count >= held_out + MIN_TRAINING_ROWS)]
        if len(training):
            with warnings.catch_warnings(action="ignore", category=ek.DataWarning):
                fits = ek.joinpoint("y ~ x", training, by="series", se="se" if "se" in data else None)
            table = fits.forecast(FORECAST_STEPS).merge(data.astype({"x": float}), on=["series", "x"])
            hits.extend((table.lower <= table.y) & (table.y <= table.upper))
    return hits


def measure_monte_carlo_error(truth, rng, *, window=None, target=None, **simulation):
    """Return the SD between seeds of the last 10 years' limits, in percent of the interval's width."""
    data, options = simulate_series(truth, 5, rng, **simulation)
    tables = [
        ek.joinpoint("y ~ year", data, by="series", rng=seed, **options).aapc(last=10) for seed in range(8)
    ]
    limits = np.array([[table.lower, table.upper] for table in tables])
    return 100 * np.sqrt(np.mean(limits.var(axis=0, ddof=1) / np.diff(limits.mean(axis=0), axis=0) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--real-series", type=Path, help="A directory of further series to backtest.")
    options = parser.parse_known_args()[0]
    for group, designs in enumerate([TUNING_DESIGNS, VALIDATION_DESIGNS]):
        rows = []
        for index, (name, (truth, design)) in enumerate(designs.items()):
            rng = np.random.default_rng([group, index])
            rows.append({"coverage, %": name} | evaluate_design(truth, options.replicates, rng, **design))
            rows[-1]["Monte Carlo error, %"] = f"{measure_monte_carlo_error(truth, rng, **design):.1f}"
        print_table(rows)
    hits = {name: backtest_forecasts(data) for name, data in read_real_series(options.real_series)}
    rows = [
        {"data": name, "values": len(row), "held, %": f"{100 * np.mean(row):.1f}"}
        for name, row in hits.items()
    ]
    pooled = np.concatenate(list(hits.values()))
    print_table([*rows, {"data": "all", "values": len(pooled), "held, %": format_hits(pooled, 0.85)}])


if __name__ == "__main__":
    main()
