"""A synthetic breast-screening cohort whose true ages at menopause are known."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from epiknot.frames import FloatArray
from epiknot.seeds import Rng, resolve_fit_seed
from epiknot.validation import validate_bool, validate_float, validate_int

_EFFECTS = {"pregnancy": 0.3, "anov": 0.4, "breastf": 0.2, "menarche": 0.1, "ipccap": 0.01}
_CENTRES = {"birth": 1945, "menarche": 13, "ipccap": 80}
_INTERCEPT, _SIGMA, _YOUNGEST_MENOPAUSE = 51.0, 3.9, 20.0


class ScreeningCohort(NamedTuple):
    """The women, the pairs of adjacent municipalities, the true parameters, and each area's corners."""

    data: pd.DataFrame
    neighbours: pd.DataFrame
    truth: dict[str, Any]
    geometry: dict[int, FloatArray]


def screening_cohort(
    n: int = 278_282, *, areas: int = 78, trend: float = 0.05, whole_years: bool = False, rng: Rng = 1
) -> ScreeningCohort:
    """Synthetic women born from 1920 to 1965 and last screened between 1990 and 2010.

    The true age at menopause, ``menopause_true``, has a minimum-type Gumbel distribution whose location
    rises by ``trend`` a year of birth. ``menopause`` is missing where that age had not been reached at the
    last screening, at age ``sage``: about 23.6% of the women. The other columns are ``birth``,
    ``pregnancy``, ``anov`` (oral contraceptives), ``breastf``, ``menarche``, the municipality ``muni``,
    and its purchasing power ``ipccap``.

    Parameters
    ----------
    areas
        The number of municipalities. The map depends on this alone, and not on ``rng``.
    whole_years
        Record ages at the last birthday, as registries do. Screenings then fall between birthdays too.
    """
    n = validate_int("n", n, 1, 50_000_000)
    areas = validate_int("areas", areas, 4, 1_000_000)
    trend = validate_float("trend", trend, above=-0.5, below=0.5)
    neighbours, effect, ipccap, area_probabilities, geometry = _build_map(areas)
    generator = np.random.default_rng(resolve_fit_seed(rng))
    years = np.arange(1920, 1966)
    weight = np.interp(years, [1920, 1932, 1945, 1958, 1965], [0.1, 0.75, 1.0, 1.31, 1.31])
    birth = generator.choice(years, n, p=weight / weight.sum())
    oldest = np.minimum(69, 2010 - birth)
    youngest = np.minimum(oldest, np.maximum(45, 1990 - birth))
    dropped_out = generator.random(n) < 0.2
    dropout_age = generator.integers(youngest, oldest + 1)
    sage = np.where(dropped_out, dropout_age, np.maximum(youngest, oldest - generator.integers(0, 2, n)))
    centred_birth = birth - _CENTRES["birth"]
    muni = generator.choice(areas, n, p=area_probabilities)
    pregnancy = (generator.random(n) < 0.92).astype(np.int64)
    columns = {
        "birth": birth,
        "sage": sage,
        "pregnancy": pregnancy,
        "anov": (generator.random(n) < 1 / (1 + np.exp(0.1 - 0.08 * centred_birth))).astype(np.int64),
        "breastf": pregnancy * (generator.random(n) < 0.62),
        "menarche": np.clip(np.rint(generator.normal(13.2 - 0.02 * centred_birth, 1.7)), 8, 18).astype(
            np.int64
        ),
        "muni": muni + 1,
        "ipccap": ipccap[muni],
    }
    effects = {"birth": trend} | _EFFECTS
    mu = (
        _INTERCEPT
        + effect[muni]
        + sum(b * (columns[name] - _CENTRES.get(name, 0)) for name, b in effects.items())
    )
    age = mu + _SIGMA * np.log(generator.exponential(size=n))
    # About one age in 3,000 is drawn again, so that families of positive values apply.
    while (is_too_young := age < _YOUNGEST_MENOPAUSE).any():
        age[is_too_young] = mu[is_too_young] + _SIGMA * np.log(generator.exponential(size=is_too_young.sum()))
    if validate_bool("whole_years", whole_years):
        is_censored = age > sage + generator.random(n)
        age = np.floor(age)
    else:
        age = np.round(age, 3)
        is_censored = age > sage
    data = pd.DataFrame(columns | {"menopause": np.where(is_censored, np.nan, age), "menopause_true": age})
    truth = effects | {"intercept": _INTERCEPT, "centres": dict(_CENTRES), "sigma": _SIGMA}
    truth["muni"] = pd.Series(effect, index=pd.RangeIndex(1, areas + 1, name="muni"), name="effect")
    return ScreeningCohort(data, neighbours, truth, geometry)


def _build_map(areas: int) -> tuple[pd.DataFrame, FloatArray, FloatArray, FloatArray, dict[int, FloatArray]]:
    """Return the adjacency, effects, purchasing power, sampling probabilities and polygons of a grid of areas.

    Most grid cells also have one diagonal edge.
    """
    generator = np.random.default_rng(0)
    height = max(2, round((areas * 6 / 13) ** 0.5))
    width = -(-areas // height)
    area_ids = np.arange(1, height * width + 1).reshape(height, width)
    diagonal = generator.random((height - 1, width - 1))
    falling, rising = diagonal < 0.4, (diagonal >= 0.4) & (diagonal < 0.8)
    pairs = [
        (area_ids[:, :-1], area_ids[:, 1:]),
        (area_ids[:-1], area_ids[1:]),
        (area_ids[:-1, :-1][falling], area_ids[1:, 1:][falling]),
        (area_ids[:-1, 1:][rising], area_ids[1:, :-1][rising]),
    ]
    edges = np.concatenate([np.column_stack([a.ravel(), b.ravel()]) for a, b in pairs])
    neighbours = pd.DataFrame(np.unique(edges[edges[:, 1] <= areas], axis=0), columns=["a", "b"])
    row, column = np.divmod(np.arange(areas), width)
    effect = 0.25 * (column - column.mean()) / column.std() + 0.15 * np.sin(7.2 * row / height)
    eastward = (column - (width - 1) / 2) * 13 / width
    ipccap: FloatArray = np.exp(generator.normal(4.3 - 0.015 * eastward, 0.2)).round(1)
    area_probabilities = np.exp(generator.normal(0, 0.6, areas))
    squares = np.column_stack([column, -row])[:, None] + np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
    return (
        neighbours,
        effect - effect.mean(),
        ipccap,
        area_probabilities / area_probabilities.sum(),
        dict(enumerate(squares, start=1)),
    )
