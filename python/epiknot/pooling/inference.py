"""The tables and notes of a pooled analysis."""

import math

import numpy as np
import pandas as pd

from epiknot.errors import OptionError
from epiknot.frames import FloatArray
from epiknot.pooling import rules
from epiknot.pooling.links import Link
from epiknot.pooling.state import PooledState, format_row_label


def build_tidy_table(state: PooledState, level: float, exponentiate: bool = False) -> pd.DataFrame:
    """Return the pooled estimates on their natural scale or exponentiated, with intervals at ``level``."""
    if exponentiate and state.link.name != "identity":
        raise OptionError(
            f"These estimates are already transformed back from the {state.link.name} scale. Leave out exponentiate=."
        )
    columns = _compute_columns(state, level) | {name: state.rubin[name] for name in ("fmi", "mc_error")}
    if state.bounds is not None:
        columns |= {side: np.clip(columns[side], *state.bounds) for side in ("lower", "upper")}
    if state.is_untested is not None and "p_value" in columns:
        columns["p_value"] = np.where(state.is_untested, np.nan, columns["p_value"])
    if state.link.name != "identity":
        columns |= _back_transform(columns, state.link)
    if exponentiate:
        with np.errstate(over="ignore", invalid="ignore"):
            columns |= {name: np.exp(columns[name]) for name in ("estimate", "lower", "upper")}
            columns |= {name: columns[name] * columns["estimate"] for name in ("se", "mc_error")}
    return pd.DataFrame(state.names | columns)


def build_variance_table(state: PooledState) -> pd.DataFrame:
    """Return the variance components of Rubin's rules, on the link scale."""
    components = ("within", "between", "total", "riv", "lambda")
    return pd.DataFrame(state.names | {name: state.rubin[name] for name in components})


def get_pooling_notes(state: PooledState, table: pd.DataFrame) -> list[str]:
    """Return the summary's notes on ``table``, which is from :func:`build_tidy_table`."""
    notes = state.row_counts.get_notes()
    if state.limit_getters:
        notes.append("Intervals are pooled from the fits' own, and may differ from what the se implies.")
    # The Monte Carlo error is then a tenth of the standard error (White, Royston and Wood 2011).
    required_m = math.ceil(100 * np.nan_to_num(state.rubin["lambda"]).max(initial=0))
    if required_m > len(state.estimates):
        notes.append(f"About {required_m} data sets would bring every mc_error under a tenth of its se.")
    if not state.rubin["between"].any():
        notes.append(
            "Every fit is the same. Check that the analysis reads the completed frame that it is given."
        )
    if (lacks_interval := table["lower"].isna().to_numpy()).any():
        label = format_row_label(state.names, int(lacks_interval.argmax()))
        notes.append(f"Rows such as {label} have no interval, as the fits give them no standard error.")
    return notes


def _compute_columns(state: PooledState, level: float) -> dict[str, FloatArray]:
    """Return the estimates, standard errors and limits by ``state.method``, on the link scale."""
    columns = {name: state.rubin[name] for name in ("estimate", "se")}
    if state.method == "adjusted_mix":
        columns |= rules.adjust_mixture(state.draws, state.estimates, state.errors, level, state.df_complete)
        return columns | dict(state.diagnostics)
    if state.method == "mix" and state.draws:
        return rules.mix_draws(state.draws, level) | dict(state.diagnostics)
    limits = np.array([get_limits(level)[:, order] for get_limits, order in state.limit_getters])
    if state.method == "mix":
        columns = rules.mix_normals(state.estimates, state.errors, level)
        return columns | rules.mix_limits(state.estimates, limits, level) if state.limit_getters else columns
    if state.limit_getters:
        columns |= rules.pool_limits(state.estimates, limits, level, state.df_complete)
    else:
        columns |= rules.compute_t_limits(state.rubin, level)
    return columns | {"df": state.rubin["df"]}


def _back_transform(columns: dict[str, FloatArray], link: Link) -> dict[str, FloatArray]:
    """Return the columns that change on the natural scale. Standard errors are by the delta method."""
    slope = link.get_slope(columns["estimate"])
    lower, upper = np.sort([link.inverse(columns[side]) for side in ("lower", "upper")], axis=0)
    return {
        "estimate": link.inverse(columns["estimate"]),
        "se": columns["se"] * slope,
        "mc_error": columns["mc_error"] * slope,
        "lower": lower,
        "upper": upper,
        # 0 on the link scale, such as a risk of one half, is not a null hypothesis.
        "p_value": np.full(len(slope), np.nan),
    }
