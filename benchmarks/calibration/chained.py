"""Coverage of pooled coefficients and the level of a joint test, after chained equations with default methods.

Five correlated covariates (normal, lognormal, binary, nominal and ordered) each lose a quarter of their values,
at random given a complete covariate and the outcome. The ordered one has no effect, and is tested by D1.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import special

import epiknot as ek

from ..measure import print_table
from ..verdicts import format_coverage, format_level

TRUTH = pd.Series(
    {"complete": 0.3, "normal": 0.5, "lognormal": 0.4, "binary": 0.5, "nominal_1": 0.4, "nominal_2": -0.4}
    | {f"ordered_{level}": 0.0 for level in (1, 2, 3)}
)
INCOMPLETE = ["normal", "lognormal", "binary", "nominal", "ordered"]
DETECTION_LIMIT = 0.7
# Chained equations are only approximately compatible with logistic and Cox analyses.
MIN_COVERAGE = 0.93


def build_design(frame):
    indicators = [
        frame[name].array.codes == level
        for name, level_count in (("binary", 2), ("nominal", 3), ("ordered", 4))
        for level in range(1, level_count)
    ]
    return np.column_stack([frame.complete, frame.normal, np.log(frame.lognormal), *indicators])


def simulate_cohort(model, row_count, has_detection_limit, rng):
    latent = np.sqrt(0.3) * rng.normal(size=row_count) + np.sqrt(0.7) * rng.normal(size=(6, row_count))
    utilities = latent[4, :, None] * [-0.8, 0, 0.8] + rng.gumbel(size=(row_count, 3))
    frame = pd.DataFrame(
        {
            "complete": latent[0],
            "normal": latent[1],
            "lognormal": np.exp(0.8 * latent[2]),
            "binary": pd.Categorical.from_codes((latent[3] > 0.5).astype(int), ["no", "yes"]),
            "nominal": pd.Categorical.from_codes(utilities.argmax(axis=1), list("abc")),
            "ordered": pd.Categorical.from_codes(np.digitize(latent[5], [-0.7, 0, 0.7]), list("abcd"), True),
        }
    )
    predictor = build_design(frame) @ TRUTH.to_numpy()
    if model == "linear":
        frame["y"] = predictor + rng.normal(size=row_count)
    elif model == "logistic":
        frame["y"] = (rng.random(row_count) < special.expit(predictor - 0.5)).astype(int)
    else:
        event_times, censoring_times = rng.exponential(np.exp(-predictor)), rng.uniform(0, 2, row_count)
        frame["y"] = (event_times < censoring_times).astype(int)
        frame["time"] = np.minimum(event_times, censoring_times)
    probabilities = special.expit(
        -1.25 + 0.5 * frame.complete + 0.5 * (frame.y - frame.y.mean()) / frame.y.std()
    )
    for name in INCOMPLETE:
        is_censored = has_detection_limit and name == "lognormal"
        is_missing = frame[name] < DETECTION_LIMIT if is_censored else rng.random(row_count) < probabilities
        frame[name] = frame[name].mask(is_missing)
    return frame


def solve_score_equations(compute_derivatives, size):
    """Return Newton's estimates and their covariance matrix."""
    estimates = np.zeros(size)
    for _ in range(30):
        score, information = compute_derivatives(estimates)
        step = np.linalg.solve(information, score)
        estimates += step
        if step @ score < 1e-6:
            break
    return estimates, np.linalg.inv(information)


def fit_model(model, design, frame):
    """Return the slopes and their covariance matrix. In NumPy, since statsmodels would take most of the time."""
    y = frame.y.to_numpy()
    if model == "Cox":
        order = np.argsort(-frame.time.to_numpy())
        design, y = design[order], y[order]
    else:
        design = np.column_stack([design, np.ones(len(y))])

    def compute_logistic_derivatives(coefficients):
        fitted = special.expit(design @ coefficients)
        return (y - fitted) @ design, design.T * (fitted * (1 - fitted)) @ design

    def compute_cox_derivatives(coefficients):
        risks = np.exp(design @ coefficients)
        totals = np.cumsum(risks)
        means = np.cumsum(design * risks[:, None], axis=0) / totals[:, None]
        expected = risks * np.cumsum((y / totals)[::-1])[::-1]
        return (y - expected) @ design, design.T * expected @ design - means.T * y @ means

    if model == "linear":
        inverse = np.linalg.inv(design.T @ design)
        estimates = inverse @ design.T @ y
        covariance = inverse * np.sum((y - design @ estimates) ** 2) / (len(y) - len(estimates))
    else:
        compute_derivatives = compute_cox_derivatives if model == "Cox" else compute_logistic_derivatives
        estimates, covariance = solve_score_equations(compute_derivatives, design.shape[1])
    return pd.Series(estimates[: len(TRUTH)], TRUTH.index), covariance[: len(TRUTH), : len(TRUTH)]


def simulate_design(model, row_count, has_detection_limit, replicate_count, rng):
    options = {"survival": "Surv(time, y)"} if model == "Cox" else {}
    if has_detection_limit:
        options |= {"methods": {"lognormal": "lognormal"}, "upper": {"lognormal": DETECTION_LIMIT}}
    estimates, hits, rejections = [], [], []
    for _ in range(replicate_count):
        frame = simulate_cohort(model, row_count, has_detection_limit, rng)
        imputed = ek.impute_chained(frame, m=5, iterations=5, rng=rng, **options)
        designs = np.split(build_design(imputed.to_long()), imputed.m)
        pooled = ek.pool([fit_model(model, design, frame) for design in designs], df_complete=row_count - 10)
        table = pooled.tidy()
        estimates.append(table.estimate.to_numpy())
        hits.append((table.lower.to_numpy() < TRUTH.to_numpy()) & (TRUTH.to_numpy() < table.upper.to_numpy()))
        rejections.append(pooled.test(list(TRUTH.index[-3:])).p_value.item() < 0.05)
    hits = pd.DataFrame(hits, columns=TRUTH.index)
    biases = (np.mean(estimates, axis=0) - TRUTH) / np.std(estimates, axis=0)
    row = {"analysis": model + (", detection limit" if has_detection_limit else ""), "rows": row_count}
    row |= {name: format_coverage(hits[name], MIN_COVERAGE) for name in TRUTH.index[:6]}
    return row | {"largest bias in SDs": f"{max(biases, key=abs):.2f}", "D1 level": format_level(rejections)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chained-replicates", type=int, default=300)
    replicate_count, rng = parser.parse_known_args()[0].chained_replicates, np.random.default_rng(1)
    designs = [(model, 500, False) for model in ("linear", "logistic", "Cox")]
    designs += [("linear", 100, False), ("linear", 500, True)]
    print_table([simulate_design(*design, replicate_count, rng) for design in designs])


if __name__ == "__main__":
    main()
