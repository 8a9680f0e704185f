"""Simulates series from piecewise linear scenarios, and scores trend methods on them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot import seeds, validation
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.parallel import map_chunks
from epiknot.progress import Progress
from epiknot.trend.contrasts import evaluate_predictor
from epiknot.trend.methods import get_method
from epiknot.trend.state import TrendState

type Fitter = Callable[..., Any]
_BLOCK_SIZE = 50
_MAX_ROWS = 100_000_000
FORECAST_HORIZON = 5


def _validate_numbers(name: str, values: Any) -> FloatArray:
    return np.array(
        [validation.validate_float(name, value) for value in np.ravel(np.array(values, dtype=object))]
    )


@dataclass(frozen=True)
class TrendScenario:
    """Synthetic series at x = 1, ..., n: a broken line plus normal errors.

    ``knots`` is their locations, or a number of them to space evenly. ``slopes`` defaults to +1 and -1 in
    turn. ``r2`` is the fraction of the response's variance that the line explains.
    """

    n: int
    knots: int | Sequence[float]
    r2: float
    slopes: Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", validation.validate_int("n", self.n, 3, 3000))
        validation.validate_probability("r2", self.r2)
        if not (np.diff([1, *self.places, self.n]) > 0).all():
            raise OptionError(f"knots={self.knots!r} must increase, and lie between 1 and n={self.n}.")
        if self.slopes is not None and (
            len(slopes := _validate_numbers("slopes", self.slopes)) != len(self.places) + 1
            or not slopes.any()
        ):
            raise OptionError(
                f"slopes={self.slopes!r} must give {len(self.places) + 1} slopes, not all zero."
            )

    @property
    def places(self) -> FloatArray:
        """Where the knots lie."""
        if np.ndim(self.knots):
            return _validate_numbers("knots", self.knots)
        return np.linspace(1, self.n, validation.validate_int("knots", self.knots, 0, 30) + 2)[1:-1]

    @property
    def coefficients(self) -> FloatArray:
        """The intercept, the first slope, and each change of slope."""
        slopes = (-1.0) ** np.arange(len(self.places) + 1) if self.slopes is None else np.asarray(self.slopes)
        return np.concatenate([[0.0], np.diff(np.ravel(slopes), prepend=0)])

    def evaluate_line(self, x: FloatArray) -> FloatArray:
        """The true mean at each of ``x``. The last segment continues past n."""
        hinges = np.maximum(x[:, None] - self.places, 0)
        return np.column_stack([np.ones(len(x)), x, hinges]) @ self.coefficients

    def simulate(self, replicates: int, rng: seeds.Rng = None) -> pd.DataFrame:
        """Series with the columns ``replicate``, ``x`` and ``y``."""
        replicates = validation.validate_int("replicates", replicates, 1, _MAX_ROWS // self.n)
        x = np.arange(1.0, self.n + 1)
        line = self.evaluate_line(x)
        errors = seeds.create_generator(seeds.resolve_draw_seed(rng)).standard_normal((replicates, self.n))
        y = line + errors * line.std() * np.sqrt(1 / self.r2 - 1)
        return pd.DataFrame(
            {"replicate": np.arange(replicates).repeat(self.n), "x": np.tile(x, replicates), "y": y.ravel()}
        )


def run_study(
    scenarios: Sequence[TrendScenario],
    methods: dict[str, Fitter],
    replicates: int,
    seed: int,
    executor: Executor | None,
) -> pd.DataFrame:
    """Return one row for each scenario, method and replicate."""
    blocks = [
        (index, first, min(_BLOCK_SIZE, replicates - first))
        for index in range(len(scenarios))
        for first in range(0, replicates, _BLOCK_SIZE)
    ]
    return pd.concat(map_chunks(_run_blocks, (scenarios, methods, seed), blocks, executor), ignore_index=True)


def _run_blocks(
    shared: tuple[Sequence[TrendScenario], dict[str, Fitter], int], blocks: Sequence[tuple[int, int, int]]
) -> list[pd.DataFrame]:
    scenarios, methods, seed = shared
    progress = Progress("Trend study")
    tables = []
    try:
        for index, first, count in blocks:
            scenario = scenarios[index]
            rng = seeds.create_generator(seed, index, first)
            data = scenario.simulate(count, rng)
            fit_seed = seeds.resolve_draw_seed(rng)
            scenario_columns = {
                "scenario": index + 1,
                "n": scenario.n,
                "knots": len(scenario.places),
                "r2": scenario.r2,
            }
            runs = []
            for name, fitter in methods.items():
                try:
                    scores = _score_method(fitter, scenario, data, fit_seed)
                except DataError as error:
                    raise OptionError(
                        f"Method {name!r} cannot fit {scenario}. Leave out one of them."
                    ) from error
                runs.append(
                    pd.DataFrame(
                        scenario_columns | {"method": name, "replicate": first + np.arange(count)} | scores
                    )
                )
            tables.append(pd.concat(runs))
            progress.show(len(tables), len(blocks))
    finally:
        progress.close()
    return tables


def _score_method(fitter: Fitter, scenario: TrendScenario, data: pd.DataFrame, seed: int) -> dict[str, Any]:
    started = time.process_time()
    fits = fitter("y ~ x", data, by="replicate", rng=seed)
    seconds = (time.process_time() - started) / len(fits)
    count = len(scenario.places)
    tidy = fitter("y ~ x", data, by="replicate", n_knots=count, min_knots=0, max_knots=None).tidy(
        ci="parametric"
    )

    def compute_mse(terms: str, truth: FloatArray) -> Any:
        estimates = tidy.estimate[tidy.term.str.fullmatch(terms)].to_numpy().reshape(len(fits), len(truth))
        return ((estimates - truth) ** 2).mean(axis=1) if len(truth) else np.nan

    return {
        "chosen": fits.overview().n_knots.to_numpy(),
        "knot_mse": compute_mse(r"knot\d+", scenario.places),
        "coefficient_mse": compute_mse(r"Intercept|slope1|change\d+", scenario.coefficients),
        "forecast_mse": _compute_forecast_mse(fits.state, scenario),
        "seconds": seconds,
    }


def _compute_forecast_mse(state: TrendState, scenario: TrendScenario) -> FloatArray:
    """Return the mean squared error of each fitted line, extended over the next ``FORECAST_HORIZON`` values of x."""
    future_x = scenario.n + np.arange(1.0, FORECAST_HORIZON + 1)
    series = np.arange(len(state)).repeat(FORECAST_HORIZON)
    x = np.tile(future_x, len(state))
    covariates = get_method(state.settings).build_covariates(None, state, series, x)
    forecasts = evaluate_predictor(state, series, x, covariates).reshape(len(state), FORECAST_HORIZON)
    return np.asarray(((forecasts - scenario.evaluate_line(future_x)) ** 2).mean(axis=1))


def aggregate_replicates(replicates: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of each measure by scenario and method, with its Monte Carlo standard error."""
    surplus = replicates.chosen - replicates.knots
    runs = replicates.assign(right=surplus == 0, too_many=surplus > 0)
    groups = runs.groupby(["scenario", "n", "knots", "r2", "method"], sort=False)
    columns: dict[str, pd.Series] = {}
    for name in ("right", "too_many", "knot_mse", "coefficient_mse", "forecast_mse", "seconds"):
        mean, se = groups[name].mean(), groups[name].sem()
        if name.endswith("_mse"):
            name, mean, se = name.replace("_mse", "_rmse"), np.sqrt(mean), se / (2 * np.sqrt(mean))
        columns |= {name: mean, f"{name}_se": se}
    return pd.DataFrame(columns).drop(columns="seconds_se").reset_index()
