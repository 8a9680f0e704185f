"""Intervals and tests of a selection model, widened to follow theta's profile likelihood."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from epiknot.additive import coefficients, prediction
from epiknot.additive.selection.dependence import transform_estimates
from epiknot.additive.selection.profile import Profile
from epiknot.additive.selection.state import SelectionState
from epiknot.validation import validate_probability
from epiknot.wald import compute_wald_interval


def _iterate_region(
    state: SelectionState, profile: Profile | None, level: float
) -> Iterator[tuple[SelectionState, float, float]]:
    """Yield states that span the likelihood region, each with its root deviance and its conditional level."""
    df = state.interval_df
    critical_value = float(special.stdtrit(df, (1 + validate_probability("level", level)) / 2))
    for estimates, root_deviance in profile.iterate_region(critical_value) if profile else ():
        remainder = math.sqrt(max(critical_value**2 - root_deviance**2, 1e-12))
        yield replace(state, estimates=estimates), root_deviance, 2 * special.stdtr(df, remainder) - 1


def widen_intervals(
    state: SelectionState,
    profile: Profile | None,
    build_table: Callable[[SelectionState, float], pd.DataFrame],
    level: float,
) -> pd.DataFrame:
    """Return ``build_table(state, level)``, with intervals that also contain the profile likelihood's."""
    table = build_table(state, level)
    others = [
        build_table(conditional, conditional_level)
        for conditional, _, conditional_level in _iterate_region(state, profile, level)
    ]
    if others:
        for column, extremum in (("lower", np.fmin), ("upper", np.fmax)):
            table[column] = extremum.reduce([other[column].to_numpy() for other in (table, *others)])
    return table


def build_coefficient_table(state: SelectionState, profile: Profile | None, level: float) -> pd.DataFrame:
    """Return the linear coefficients, with the larger of the Wald and profile p-values."""
    table = widen_intervals(state, profile, coefficients.build_coefficient_table, level)
    if profile:
        conditional = [
            coefficients.compute_coefficients(replace(state, estimates=fit)) for fit in profile.fits
        ]
        statistics = profile.compute_test_statistics(*np.array(conditional).swapaxes(0, 1))
        table["p_value"] = np.fmax(
            table["p_value"].to_numpy(), coefficients.compute_p_value(state, statistics**2, 1)
        )
    return table


def build_term_table(state: SelectionState, profile: Profile | None) -> pd.DataFrame:
    """Return the term tests, each with its largest p-value over the 95% likelihood region."""
    table = coefficients.build_term_table(state)
    for conditional, root_deviance, _ in _iterate_region(state, profile, 0.95):
        conditional_table = coefficients.build_term_table(conditional)
        chi2 = conditional_table["chi2"].to_numpy() + root_deviance**2
        df = conditional_table["df"].to_numpy()
        tests = np.column_stack([chi2, df, coefficients.compute_p_value(state, chi2, df)])
        is_weaker = tests[:, 2] > table["p_value"].to_numpy()
        table.loc[is_weaker, ["chi2", "df", "p_value"]] = tests[is_weaker]
    return table


def build_dependence_table(state: SelectionState, profile: Profile | None, level: float) -> pd.DataFrame:
    """Return theta and Kendall's tau, with intervals at ``level``."""
    region: list[float] = []
    for conditional, _, conditional_level in _iterate_region(state, profile, level):
        s, se = (values[-1] for values in coefficients.compute_coefficients(conditional))
        region += map(float, compute_wald_interval(s, se, conditional_level, state.interval_df)[:2])
    return state.dependence.build_table(level, state.interval_df, region)


def compute_parameters(state: SelectionState, data: Any) -> pd.DataFrame:
    """Return each row's parameters, with theta and tau."""
    table = prediction.predict_parameters(state, data)
    if "theta" not in state.links:
        return table.assign(theta=state.theta, tau=state.tau)
    rows = prediction.build_prediction_rows(state, data, list(state.links))
    return table.assign(
        tau=rows.build_table({"tau": state.candidate.copula.tau(rows.eta[-1])})["tau"].to_numpy()
    )


def predict(
    state: SelectionState,
    profile: Profile | None,
    data: Any,
    what: str,
    q: Any,
    link: bool,
    exclude: Collection[str],
    level: float,
) -> pd.DataFrame:
    """Return predictions with widened intervals. ``what`` may also be ``"tau"``."""
    is_tau = what == "tau"

    def build_table(conditional: SelectionState, conditional_level: float) -> pd.DataFrame:
        return prediction.predict(
            conditional, data, "theta" if is_tau else what, q, link or is_tau, exclude, conditional_level
        )

    table = widen_intervals(state, profile, build_table, level)
    if link or not is_tau:
        return table
    s, se, *interval = table.to_numpy().T
    return table.assign(**transform_estimates(state.candidate.copula.tau, s, se, interval))
