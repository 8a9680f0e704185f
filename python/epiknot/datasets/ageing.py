"""A synthetic ageing cohort, shaped like the Betula study of memory and dementia."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from epiknot.errors import SizeError
from epiknot.formulas.natural_spline import evaluate_natural_basis
from epiknot.frames import FloatArray
from epiknot.seeds import Rng, resolve_fit_seed
from epiknot.validation import validate_float, validate_int

MAX_SUBJECTS = 2_000_000

_KNOTS = np.array([25.0, 55.0, 70.0, 100.0])
_CENTRE_AGE = 63.0
_LAG = 5.0
_SPLINE = "ns(age, knots=[55, 70], boundary=[25, 100])"
_TREND = np.array([-4.37, -20.17, -29.64])
_MARKER = {
    "Intercept": 31.93,
    **{f"{_SPLINE}[{index + 1}]": float(value) for index, value in enumerate(_TREND)},
}
_MARKER |= {"male": -2.9, "education": 0.83, "first": -3.92, "birth_cohort": 0.11, "first:age": 0.04}
_HAZARD = {"male": -0.48, "education": 0.04}
_VALUE_ASSOCIATION, _SLOPE_ASSOCIATION = -0.07, -2.57
_SIGMA, _SD_LEVEL, _SD_SLOPE, _CORRELATION = 4.6, 6.5, 0.15, 0.25
_DEATH_RATE_AT_80, _DEATH_GROWTH = 0.038, 0.11
_DELTA_FROM_AGE = 60.0
# Each sample's size in the study, first wave, planned visits, youngest and oldest entry, and logit of dropout.
_SAMPLES = np.array(
    [
        (999, 1, 6, 35, 80, -1.95),
        (975, 2, 2, 35, 80, -0.6),
        (950, 2, 5, 40, 85, -1.8),
        (547, 3, 1, 35, 90, 0),
        (557, 4, 1, 35, 95, 0),
        (356, 5, 2, 25, 80, 1.7),
    ]
)
_AGE_STEP = 0.1


@dataclass(frozen=True, repr=False)
class AgeingCohort:
    """Synthetic ``visits`` and ``subjects``, which it unpacks into.

    ``truth`` has the part, term and true value of each parameter of the model in ``model``, which holds the
    arguments of :func:`epiknot.joint_model`. Columns that start with ``true_`` would not be known in a study.
    """

    visits: pd.DataFrame
    subjects: pd.DataFrame
    truth: pd.DataFrame
    model: dict[str, Any]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.visits, self.subjects))

    def __repr__(self) -> str:
        return (
            f"Synthetic ageing cohort: {len(self.subjects):,} people, {self.visits['score'].count():,} scores, "
            f"{self.visits['score'].isna().sum():,} missed visits, {self.subjects['dementia'].sum():,} with dementia"
        )


def ageing_cohort(n: int = 4331, *, delta: float = -1.0, rng: Rng = None) -> AgeingCohort:
    """Simulate memory scores every five years, dropout, dementia and death, with age as the time scale.

    The hazard of dementia depends on the level and slope of memory five years before. People enter free of
    dementia. Dropout depends on age and the last score. For those last seen at 60 or later, the missed scores
    change by a further ``delta`` a year (MNAR), which alters no observed value. ``n`` is the number of people,
    and ``rng`` a seed or generator. The default seed is fixed.
    """
    n = validate_int("n", n, 1)
    delta = validate_float("delta", delta)
    if n > MAX_SUBJECTS:
        raise SizeError(f"n={n:,} is past the limit of {MAX_SUBJECTS:,} people. Simulate several cohorts.")
    generator = np.random.default_rng(resolve_fit_seed(rng))
    cumulative_sizes = np.cumsum(_SAMPLES[:, 0])
    pending_samples = np.searchsorted(cumulative_sizes, (np.arange(n) + 0.5) / n * cumulative_sizes[-1])
    accepted = []
    # Left truncation: a subject whose onset precedes entry is redrawn.
    while len(pending_samples):
        candidates = _simulate_candidates(pending_samples, generator)
        is_event_free = (candidates["onset"] > candidates["entry_age"]).to_numpy()
        accepted.append(candidates[is_event_free])
        pending_samples = pending_samples[~is_event_free]
    subjects = pd.concat(accepted).sort_values("sample", kind="stable", ignore_index=True)
    end = subjects[["onset", "death", "close"]].min(axis=1)
    subjects = subjects.assign(
        id=subjects.index + 1,
        exit_age=np.maximum(np.ceil(end * 1000) / 1000, subjects["entry_age"] + 0.003),
        dementia=(subjects["onset"] == end).astype(int),
        died=(subjects["death"] == end).astype(int),
    )
    visits, attended_counts = _simulate_visits(subjects, delta, generator)
    # As in the study, any visit short of the plan counts as dropout, even one lost to dementia or death.
    completer_pattern = np.where(subjects["planned"] > 2, "0.a", "0.b")
    subjects = subjects.assign(
        sample="S" + (subjects["sample"] + 1).astype(str),
        last_seen_age=subjects["entry_age"] + 5.0 * (attended_counts - 1),
        pattern=np.where(
            attended_counts == subjects["planned"],
            completer_pattern,
            np.maximum(attended_counts, 2).astype(str),
        ),
    )
    columns = (
        "id sample male education birth_cohort entry_age exit_age dementia died planned last_seen_age pattern"
    )
    return AgeingCohort(
        visits,
        subjects[[*columns.split(), "true_b0", "true_b1"]].round(4),
        _build_truth_table(),
        _build_model_arguments(),
    )


def _build_model_arguments() -> dict[str, Any]:
    return {
        "marker": f"score ~ {_SPLINE} + male + education + first + first:age + birth_cohort",
        "event": "Surv(entry_age, exit_age, dementia) ~ male + education + value(lag=5) + slope(lag=5)",
        "id": "id",
        "time": "age",
        "random": "~ I(age - 63)",
    }


def _build_truth_table() -> pd.DataFrame:
    variances = {"sigma": _SIGMA, "sd(Intercept)": _SD_LEVEL, "sd(I(age - 63))": _SD_SLOPE}
    parts = {
        "marker": _MARKER,
        "hazard": _HAZARD,
        "association": {"value": _VALUE_ASSOCIATION, "slope": _SLOPE_ASSOCIATION},
    }
    parts["variance"] = variances | {"corr(Intercept, I(age - 63))": _CORRELATION}
    rows = [(part, term, value) for part, terms in parts.items() for term, value in terms.items()]
    return pd.DataFrame(rows, columns=["part", "term", "truth"])


def _evaluate_age_trend(age: FloatArray, *, slope: bool = False) -> FloatArray:
    return (evaluate_natural_basis(age.ravel(), _KNOTS, slope=slope) @ _TREND).reshape(age.shape)


def _simulate_candidates(sample: Any, generator: np.random.Generator) -> pd.DataFrame:
    """Simulate subjects whose onset age is drawn from birth, so it may precede their entry age."""
    n = len(sample)
    _, wave, planned, youngest, oldest, _ = _SAMPLES[sample].T.astype(int)
    entry = np.round(5 * generator.integers(youngest // 5, oldest // 5 + 1) + generator.uniform(0, 0.9, n), 2)
    year = 1984 + 5 * wave
    birth_cohort = np.round(year - entry).astype(int) - 1937
    male = (generator.random(n) < 0.47).astype(int)
    education = np.round(2 * np.clip(10.4 + 0.12 * birth_cohort + generator.normal(0, 3.2, n), 4, 25)) / 2
    z0, z1 = generator.normal(size=(2, n))
    b0, b1 = _SD_LEVEL * z0, _SD_SLOPE * (_CORRELATION * z0 + np.sqrt(1 - _CORRELATION**2) * z1)
    level = _MARKER["Intercept"] + b0 + _MARKER["male"] * male + _MARKER["education"] * education
    level += _MARKER["birth_cohort"] * birth_cohort
    log_relative_hazard = _HAZARD["male"] * male + _HAZARD["education"] * education + _SLOPE_ASSOCIATION * b1
    log_relative_hazard += _VALUE_ASSOCIATION * (level - b1 * (_LAG + _CENTRE_AGE))
    onset = _invert_cumulative_hazard(
        generator.exponential(size=n) * np.exp(-log_relative_hazard), _VALUE_ASSOCIATION * b1
    )
    rate = _DEATH_RATE_AT_80 * np.exp(_DEATH_GROWTH * (entry - 80))
    death = entry + np.log1p(_DEATH_GROWTH * generator.exponential(size=n) / rate) / _DEATH_GROWTH
    design = {"sample": sample, "wave": wave, "planned": planned, "male": male, "education": education}
    times = {
        "entry_age": entry,
        "onset": onset,
        "death": death,
        "close": entry + generator.uniform(2014.1, 2019, n) - year,
    }
    return pd.DataFrame(
        design | times | {"birth_cohort": birth_cohort, "level": level, "true_b0": b0, "true_b1": b1}
    )


def _invert_cumulative_hazard(target: FloatArray, growth: FloatArray) -> FloatArray:
    """Return the age at which the integral of the baseline hazard times ``exp(growth * age)`` reaches ``target``."""
    ages = np.arange(_AGE_STEP / 2, 125, _AGE_STEP)
    log_baseline = (
        -3.8
        + 0.03 * (ages - 80)
        + _VALUE_ASSOCIATION * _evaluate_age_trend(ages - _LAG)
        + _SLOPE_ASSOCIATION * _evaluate_age_trend(ages - _LAG, slope=True)
    )
    onset = np.full(len(target), np.inf)
    remaining = target.copy()
    relative_hazard = np.exp(growth * ages[0])
    step_ratio = np.exp(growth * _AGE_STEP)
    for age, hazard in zip(ages, _AGE_STEP * np.exp(log_baseline), strict=True):
        remaining -= hazard * relative_hazard
        event_indices = np.flatnonzero(remaining <= 0)
        onset[event_indices] = age + _AGE_STEP * (
            0.5 + remaining[event_indices] / (hazard * relative_hazard[event_indices])
        )
        remaining[event_indices] = np.inf
        relative_hazard *= step_ratio
    return onset


def _simulate_visits(
    subjects: pd.DataFrame, delta: float, generator: np.random.Generator
) -> tuple[pd.DataFrame, Any]:
    """Return the scheduled visits before exit, and each subject's count of attended visits."""

    def get_column(name: str) -> Any:
        return subjects[name].to_numpy()[:, None]

    visit_index = np.arange(6)
    age = get_column("entry_age") + 5.0 * visit_index
    first = (visit_index == 0).astype(int)
    mean = get_column("level") + _evaluate_age_trend(age) + get_column("true_b1") * (age - _CENTRE_AGE)
    mean += first * (_MARKER["first"] + _MARKER["first:age"] * age)
    score = mean + generator.normal(0, _SIGMA, age.shape)
    is_scheduled = (visit_index < get_column("planned")) & (age < get_column("exit_age"))
    drops_out = generator.random(age.shape) < expit(
        _SAMPLES[get_column("sample"), 5] + 0.012 * (age - _CENTRE_AGE) - 0.03 * (score - 35)
    )
    is_observed = is_scheduled & (np.cumsum(drops_out, axis=1) == drops_out)
    last_observed_age = get_column("entry_age") + 5.0 * (is_observed.sum(axis=1, keepdims=True) - 1)
    shift = delta * np.maximum(age - last_observed_age, 0) * (last_observed_age >= _DELTA_FROM_AGE)
    subject, visit = np.nonzero(is_scheduled)
    columns = {
        "id": subject + 1,
        "wave": get_column("wave")[subject, 0] + visit,
        "age": age[is_scheduled],
        "first": first[visit],
    }
    scores = {
        "score": np.where(is_observed, score, np.nan),
        "true_score": score + shift,
        "true_mean": mean + shift,
    }
    visits = pd.DataFrame(columns | {name: values[is_scheduled] for name, values in scores.items()})
    return visits.round(2), is_observed.sum(axis=1)
