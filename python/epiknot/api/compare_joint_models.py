"""Rank joint models of the same data by an information criterion."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from epiknot.api.joint_fit import JointFit
from epiknot.errors import DataError, OptionError, StatisticalWarning, warn
from epiknot.joint import pointwise
from epiknot.joint.data.ids import format_ids


def compare_joint_models(fits: Mapping[Any, JointFit]) -> pd.DataFrame:
    """Rank ``fits``, a mapping of names to fits of the same data: by marginal WAIC if Bayesian, and else by AIC.

    ``difference`` is the distance from the best, and ``difference_se`` its standard error over people.
    ``delta_waic`` or ``delta_aic`` repeats ``difference`` under the name that other comparisons use.
    """
    if (
        not isinstance(fits, Mapping)
        or not fits
        or not all(isinstance(fit, JointFit) for fit in fits.values())
    ):
        raise OptionError(
            "Give the fits by name, as in compare_joint_models({'value': first, 'slope': second})."
        )
    first = next(iter(fits.values()))
    deviances = {}
    rows = []
    for name, fit in fits.items():
        if fit.method != first.method:
            raise OptionError(f"{name!r} was fitted with method={fit.method!r}. Fit them all by one method.")
        for (description, values), first_values in zip(
            _get_sorted_outcomes(fit).items(), _get_sorted_outcomes(first).values(), strict=True
        ):
            if not np.array_equal(values, first_values):
                counts = (
                    f" ({len(values):,} for {len(first_values):,})"
                    if len(values) != len(first_values)
                    else ""
                )
                raise DataError(
                    f"{name!r} has other {description} than the first fit{counts}. "
                    f"Likelihoods compare only on the same "
                    "rows, in the same units and with the same response."
                )
        if not fit.converged:
            warn(f"{name!r} {fit.shortfall()}", StatisticalWarning)
        if fit.method == "bayes":
            deviances[name] = pointwise.get_pointwise_waic(fit.state)[0]
            rows.append({"model": name, **fit.waic()})
        else:
            deviances[name] = pointwise.compute_pointwise_deviance(fit.state)
            rows.append({"model": name, "aic": fit.aic, "bic": fit.bic, "loglik": fit.loglik, "edf": fit.edf})
    table = pd.DataFrame(rows)
    table = table.sort_values(table.columns[1], kind="stable", ignore_index=True)
    best = deviances[table["model"][0]]
    errors = [np.sqrt(len(best)) * (deviances[name] - best).std() for name in table["model"]]
    criterion = table.columns[1]
    difference = table[criterion] - table[criterion][0]
    return table.assign(difference=difference, difference_se=errors, **{f"delta_{criterion}": difference})


def _get_sorted_outcomes(fit: JointFit) -> dict[str, Any]:
    people = fit.state.posterior.cohort.people
    outcomes = {"people": format_ids(people.ids), "entry times": people.entry, "exit times": people.exit}
    outcomes |= {"events": people.cause, "measurements": fit.state.posterior.measurements.values}
    return {description: np.sort(np.asarray(values)) for description, values in outcomes.items()}
