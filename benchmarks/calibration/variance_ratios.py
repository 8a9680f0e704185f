"""Every family and penalised term over variance ratios from 0.01 to 10,000, against R and the known truth.

python -m benchmarks.calibration.variance_ratios [--model gamlss|copula_selection] [--write-fixture]

The peers' results are read from a fixture. ``--write-fixture`` recreates it, and needs R with nlme, lme4 and mgcv.
"""

import argparse
import json
import warnings
import zlib
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import epiknot as ek
from benchmarks.measure import print_table, run_r
from benchmarks.verdicts import MARK
from epiknot.distributions.families import get_family
from epiknot.reference.gamlss import distribution

DATA_DIRECTORY = Path(__file__).parents[2] / "tests" / "additive" / "data"
FIXTURE_PATH = DATA_DIRECTORY / "variance_ratios.json"
RATIOS = (0.01, 1, 100, 10_000)
TERMS = {"re": "re(area)", "mrf": "mrf(area)", "s": "s(t)"}
AREA_COUNT, GRID_WIDTH, TRIALS = 40, 8, 10_000
EDGES = pd.DataFrame(
    [(area, area + 1) for area in range(AREA_COUNT) if (area + 1) % GRID_WIDTH]
    + [(area, area + GRID_WIDTH) for area in range(AREA_COUNT - GRID_WIDTH)],
    columns=["first", "second"],
)
# The fixture holds the peers' linear predictors in these rows.
COMPARED_ROWS = np.arange(0, 400, 51)
# Limits on the root mean square distance of a linear predictor, in its standard errors.
MAX_PEER_DISTANCE, MAX_TRUTH_DISTANCE = 0.5, 4.0

# Each family's intercepts on the link scale, and its residual SD on mu's link scale.
BASELINES = {
    "normal": ([0, 0], 1),
    "lognormal": ([0, -3.9], 0.02),
    "logistic": ([0, 0], 1.81),
    "gumbel_min": ([0, 0], 1.28),
    "gumbel_max": ([0, 0], 1.28),
    "weibull": ([0, 4.16], 0.02),
    "gamma": ([0, -3.9], 0.02),
    "inverse_gaussian": ([0, -4.6], 0.01),
    "student_t": ([0, 0, 1.6], 1.29),
    "bccg": ([1000, -6.9, 1], 1),
    "fisk": ([0, 4.5], 0.02),
    "dagum": ([0, 4.5, 0], 0.02),
    "singh_maddala": ([0, 4.5, 0], 0.02),
    "beta": ([0, -4.6], 0.02),
    "binomial": ([0], 0.02),
    "poisson": ([7.8], 0.02),
    "negative_binomial": ([9.2, -8.1], 0.02),
}


@dataclass(frozen=True)
class Case:
    """A synthetic data set with one penalised ``term`` in the predictor of ``part``.

    In mu, ``ratio`` is the term's variance over the residual variance. In sigma, the scale parameter's square is
    ``1 + ratio`` times as large one SD above the term's mean as one SD below it.
    """

    model: str
    family: str
    part: str
    term: str
    ratio: float

    def __str__(self):
        return f"{self.model}-{self.family}-{self.part}-{self.term}-{self.ratio:g}"


def list_cases(model):
    return [
        Case(model, family, part, term, ratio)
        for family, part, term, ratio in product(BASELINES, ("mu", "sigma"), TERMS, RATIOS)
        if part in get_family(family).parameters
    ]


def simulate_effect(term, data, rng):
    """The term's value in each row, with mean 0 and variance 1."""
    if term == "s":
        effect = np.sin(3 * np.pi * data.t.to_numpy())
    elif term == "re":
        effect = rng.normal(size=AREA_COUNT)[data.area]
    else:
        incidence = np.eye(AREA_COUNT)[EDGES["first"]] - np.eye(AREA_COUNT)[EDGES["second"]]
        effect = (np.linalg.pinv(incidence) @ rng.normal(size=len(EDGES)))[data.area]
    return (effect - effect.mean()) / effect.std()


def simulate_case(case):
    """The data, and the true linear predictors. ``x`` varies within areas and ``z`` only between them."""
    rng = np.random.default_rng(zlib.crc32(str(case).encode()))
    area = np.repeat(np.arange(AREA_COUNT), 10 if case.model == "gamlss" else 25)
    x, instrument, outcome_error, selection_error = rng.normal(size=(4, len(area)))
    data = pd.DataFrame(
        {"area": area, "x": x, "z": rng.normal(size=AREA_COUNT)[area], "t": rng.uniform(size=len(area))}
    )
    intercepts, residual_sd = BASELINES[case.family]
    eta = np.outer(intercepts, np.ones(len(area)))
    eta[0] += 0.5 * residual_sd * (data.x + data.z).to_numpy()
    effect = simulate_effect(case.term, data, rng)
    if case.part == "mu":
        eta[0] += residual_sd * np.sqrt(case.ratio) * effect
    else:
        # A positive intercept is that of a shape parameter, the reciprocal of a scale.
        eta[1] += (-1 if intercepts[1] > 0 else 1) * np.log1p(case.ratio) / 4 * effect
    trials = TRIALS if case.model == "gamlss" else 1
    data["y"] = distribution(get_family(case.family), eta, trials).ppf(special.ndtr(outcome_error))
    if case.model == "copula_selection":
        data["instrument"] = instrument
        is_observed = 0.6 + instrument + 0.5 * outcome_error + np.sqrt(0.75) * selection_error > 0
        data["y"] = data.y.where(is_observed)
    return data, eta


def fit_case(case, data):
    term = TERMS[case.term]
    formula = f"y ~ x + z + {term}" if case.part == "mu" else "y ~ x + z"
    options = {"family": case.family, "neighbours": EDGES if case.term == "mrf" else None}
    if case.part == "sigma":
        options["sigma"] = f"~ {term}"
    if case.model == "copula_selection":
        options["outcome_link"] = "logit" if case.family == "binomial" else None
        return ek.copula_selection(formula, data, selection="~ instrument + x", **options)
    return ek.gamlss(formula, data, trials=TRIALS if case.family == "binomial" else None, **options)


@cache
def read_fixture():
    return json.loads(FIXTURE_PATH.read_text())["cases"]


def get_peer_predictors(case):
    """The peer's linear predictors by part, without a sigma that the peer estimates by another criterion.

    With a term in mu, the peers estimate sigma by REML, but mgcv's Gumbel family uses the joint mode. The fits here
    allow for the degrees of freedom of ``re()`` and ``mrf()`` as REML does, and use the joint mode with ``s()``.
    """
    peer = dict(read_fixture().get(str(case), {}))
    is_joint_mode_in_peer = case.family in ("gumbel_min", "gumbel_max", "weibull")
    if case.part == "mu" and is_joint_mode_in_peer != (case.term == "s"):
        peer.pop("sigma", None)
    return peer


def measure_distances(case):
    """The largest distance of the predictors from the truth and from the peer, or NaN where there is none.

    Each of mu and sigma is compared with the peer if that has it, and otherwise with the truth.
    """
    data, eta = simulate_case(case)
    with warnings.catch_warnings(action="ignore", category=ek.StatisticalWarning):
        fit = fit_case(case, data)
    peer, from_truth, from_peer = get_peer_predictors(case), [], []
    for part, expected in zip(get_family(case.family).parameters[:2], eta, strict=False):
        predicted = fit.predict(data, what=part, link=True)
        estimate, se = predicted.estimate.to_numpy(), predicted.se.to_numpy()
        if part in peer:
            from_peer.append(compute_distance(estimate[COMPARED_ROWS] - peer[part], se[COMPARED_ROWS]))
        else:
            from_truth.append(compute_distance(estimate - expected, se))
    return max(from_truth, default=np.nan), max(from_peer, default=np.nan)


def compute_distance(errors, se):
    """The root mean square of ``errors / se``, or infinity if that is undefined."""
    return np.nan_to_num(np.sqrt(np.mean((errors / se) ** 2)), nan=np.inf)


def is_acceptable(from_truth, from_peer):
    return not (from_truth > MAX_TRUTH_DISTANCE or from_peer > MAX_PEER_DISTANCE)


def write_fixture():
    frames = [
        simulate_case(case)[0].assign(case=str(case), family=case.family, part=case.part, term=case.term)
        for case in list_cases("gamlss")
    ]
    result = run_r(
        (DATA_DIRECTORY / "variance_ratios.R").read_text(),
        cases=pd.concat(frames),
        edges=EDGES,
        settings=pd.DataFrame({"row": COMPARED_ROWS + 1, "trials": TRIALS}),
    )
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(case_results)}" for name, case_results in result["cases"].items()
    )
    FIXTURE_PATH.write_text(f'{{"versions": {json.dumps(result["versions"])},\n"cases": {{\n{lines}\n}}}}\n')


def run_sweep(model):
    rows = []
    for case in list_cases(model):
        try:
            from_truth, from_peer = measure_distances(case)
        except ek.ConvergenceError:
            from_truth, from_peer = np.inf, np.nan
        has_failed = not is_acceptable(from_truth, from_peer)
        if has_failed:
            print(f"{case}: {from_truth:.2f} from the truth, {from_peer:.2f} from the peer {MARK}")
        rows.append((f"{case.term}() in {case.part}", from_truth, from_peer, has_failed))
    results = pd.DataFrame(rows, columns=["term", "from_truth", "from_peer", "has_failed"])
    print_table(
        [
            {
                model: term,
                "fits": len(case_results),
                "failures": case_results.has_failed.sum(),
                "largest distance from the truth": f"{case_results.from_truth.max():.2f}",
                "fits with a peer": case_results.from_peer.count(),
                "median distance from the peer": f"{case_results.from_peer.median():.3f}"
                if case_results.from_peer.count()
                else "",
                "largest": f"{case_results.from_peer.max():.2f}" if case_results.from_peer.count() else "",
            }
            for term, case_results in results.groupby("term", sort=False)
        ]
    )


def main():
    models = ["gamlss", "copula_selection"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models)
    parser.add_argument("--write-fixture", action="store_true")
    arguments, _ = parser.parse_known_args()
    if arguments.write_fixture:
        write_fixture()
        return
    for model in [arguments.model] if arguments.model else models:
        run_sweep(model)


if __name__ == "__main__":
    main()
