"""Pointwise quantities of a joint model: random effects, residuals, the marginal likelihood and WAIC."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from epiknot.errors import OptionError, SizeError
from epiknot.frames import FloatArray
from epiknot.joint.data.ids import format_ids
from epiknot.joint.interruptible import sort_indices
from epiknot.joint.prediction import derive_person_seeds
from epiknot.joint.state import JointState, draw_parameters

MAX_POINTWISE_VALUES = 2 * 10**8
_VALUES_PER_CALL = 2**21
_MAX_WAIC_DRAWS = 2000
_STATISTICS = ("lp", "acceptance_rate", "diverging", "n_steps")
_waic_cache = WeakKeyDictionary[JointState, tuple[pd.Series, FloatArray]]()


def compute_random_effects(fit: JointState, simulated: bool = False) -> tuple[FloatArray, FloatArray]:
    """At the estimate, each person's cumulative hazard and the kernel's random effects: their means, or one draw."""
    density = fit.posterior.build_likelihood(fit.estimate.orders)
    ids = fit.posterior.cohort.people.ids
    fit.posterior.release()
    if simulated:
        draws = density.draw_effects(fit.parameters[None], derive_person_seeds(fit.seed, ids))
        return draws.cumulative_hazard[:, 0], draws.effects[:, :, 0]
    terms = density.evaluate_people(fit.parameters[None])
    return terms.cumulative_hazard[0], terms.effects[0]


def build_effects_table(fit: JointState) -> pd.DataFrame:
    """Return the mean random effects by id, in the order of the subjects table."""
    people = fit.posterior.cohort.people
    _, effects = compute_random_effects(fit)
    table = pd.DataFrame(effects @ fit.model.rotation.T, columns=list(fit.model.random.names))
    return table.set_axis(people.ids.rename(fit.model.spec.id)).iloc[np.argsort(people.rows)]


def compute_residuals(fit: JointState, kind: str, simulated: bool) -> pd.DataFrame:
    """The table of :meth:`JointFit.residuals`, under the labels and in the order of the caller's rows."""
    cohort = fit.posterior.cohort
    measurements = fit.posterior.measurements
    expected, effects = compute_random_effects(fit, simulated)
    people, visits = cohort.people, cohort.visits
    if kind == "event":
        events = (people.cause > 0).astype(int)
        columns = {
            "id": people.ids,
            "event": events,
            "cox_snell": expected,
            "martingale": events - expected,
        }
        return pd.DataFrame(columns).set_axis(people.table.index).iloc[np.argsort(people.rows)]
    mean = measurements.fixed @ fit.parameters[: measurements.fixed.shape[1]]
    fitted = mean + np.sum(measurements.random * effects[measurements.person], axis=1)
    columns = {
        "id": people.ids[measurements.person],
        "time": visits.time[measurements.indices],
        "marker": measurements.values,
    }
    columns |= {
        "fitted": fitted,
        "residual": measurements.values - fitted,
        "marginal_residual": measurements.values - mean,
    }
    table = pd.DataFrame(columns).set_axis(visits.covariates.index[measurements.indices])
    return table.iloc[sort_indices(visits.rows[measurements.indices])]


def iter_log_likelihood(fit: JointState, draws: FloatArray) -> Iterator[FloatArray]:
    """Yield the marginal log-likelihood by draw and person, in batches of ``draws``."""
    posterior, measurements = fit.posterior, fit.posterior.measurements
    density = posterior.build_likelihood(fit.estimate.orders)
    people = len(posterior.cohort.people)
    posterior.release()
    counts = np.bincount(measurements.person, minlength=people)
    size = max(2, _VALUES_PER_CALL // len(measurements.values))
    for first in range(0, len(draws), size):
        batch = np.ascontiguousarray(draws[first : first + size])
        errors = measurements.values - batch[:, : measurements.fixed.shape[1]] @ measurements.fixed.T
        squares = np.array([np.bincount(measurements.person, row * row, people) for row in errors])
        variance = np.exp(2 * batch[:, [fit.model.sigma_index]])
        log_likelihood = density.evaluate_people(batch).log_likelihood
        yield log_likelihood - (squares / variance + counts * np.log(2 * np.pi * variance)) / 2


def get_pointwise_waic(fit: JointState) -> tuple[pd.Series, FloatArray]:
    """Return :func:`compute_pointwise_waic`, cached for the lifetime of ``fit``."""
    if fit not in _waic_cache:
        _waic_cache[fit] = compute_pointwise_waic(fit)
    return _waic_cache[fit]


def compute_pointwise_deviance(fit: JointState) -> pd.Series:
    """Return each person's marginal deviance at the estimate, by id."""
    return pd.Series(
        -2 * next(iter_log_likelihood(fit, fit.parameters[None]))[0],
        format_ids(fit.posterior.cohort.people.ids),
    )


def compute_pointwise_waic(fit: JointState) -> tuple[pd.Series, FloatArray]:
    """Return each person's WAIC by id, and their contribution to its penalty."""
    if fit.method == "ml":
        raise OptionError("WAIC needs posterior draws. Use aic or bic, or fit with method='bayes'.")
    count = min(len(fit.stacked_draws), _MAX_WAIC_DRAWS)
    centre = next(iter_log_likelihood(fit, fit.parameters[None]))[0]
    sums = np.zeros((3, len(fit.posterior.cohort.people)))
    for values in iter_log_likelihood(fit, draw_parameters(fit, count, fit.seed)):
        values -= centre
        sums += [np.exp(values).sum(axis=0), values.sum(axis=0), (values * values).sum(axis=0)]
    penalty = (sums[2] - sums[1] ** 2 / count) / (count - 1)
    return pd.Series(
        -2 * (centre + np.log(sums[0] / count) - penalty), format_ids(fit.posterior.cohort.people.ids)
    ), penalty


def summarise_waic(pointwise_waic: pd.Series, penalty: FloatArray) -> pd.Series:
    """The total, its standard error, and the effective number of parameters."""
    return pd.Series(
        {
            "waic": pointwise_waic.sum(),
            "se": np.sqrt(len(pointwise_waic)) * pointwise_waic.std(),
            "p_waic": penalty.sum(),
        }
    )


def build_arviz_groups(fit: JointState, log_likelihood: bool) -> dict[str, dict[str, FloatArray]]:
    """The groups of :meth:`JointFit.draws`."""
    reported = fit.reported_draws
    parts = fit.model.reported["part"]
    chains = fit.estimate.chains
    assert chains is not None
    assert chains.statistics is not None
    statistics: dict[str, Any] = dict(
        zip(_STATISTICS, np.moveaxis(chains.statistics.copy(), 2, 0), strict=True)
    )
    groups = {
        "posterior": {part: reported[:, :, (parts == part).to_numpy()] for part in parts.unique()},
        "sample_stats": statistics | {"diverging": statistics["diverging"] > 0},
    }
    if log_likelihood:
        people, draws = fit.posterior.cohort.people, fit.stacked_draws
        if len(draws) * len(people) > MAX_POINTWISE_VALUES:
            raise SizeError(
                f"{len(draws):,} draws for {len(people):,} people are past the limit of {MAX_POINTWISE_VALUES:,} "
                "values. Use waic(), which keeps none."
            )
        values = np.concatenate(
            [batch[:, np.argsort(people.rows)] for batch in iter_log_likelihood(fit, draws)]
        )
        groups["log_likelihood"] = {"person": values.reshape(*reported.shape[:2], -1)}
    return groups


def to_arviz(fit: JointState, groups: dict[str, dict[str, FloatArray]]) -> Any:
    """The groups as ArviZ's own object, with the terms and ids as coordinates."""
    table, people = fit.model.reported, fit.posterior.cohort.people
    coords = {f"{part}_term": list(rows["term"]) for part, rows in table.groupby("part")}
    dims = {part: [f"{part}_term"] for part in groups["posterior"]} | {"person": ["id"]}
    labels = {"coords": coords | {"id": people.ids[np.argsort(people.rows)].to_numpy()}, "dims": dims}
    try:
        arviz = import_module("arviz")
    except ImportError as error:
        raise ImportError(
            "to_arviz() needs ArviZ: pip install arviz. draws() gives the same arrays."
        ) from error
    return arviz.from_dict(groups, **labels)
