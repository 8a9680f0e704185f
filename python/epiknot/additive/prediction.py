"""Predictions of an additive fit's parameters, means and quantiles, with intervals by the delta method."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from epiknot import frames
from epiknot._core.additive import compute_quantile_gradient
from epiknot.additive.response import read_row_values
from epiknot.additive.state import AdditiveState
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis
from epiknot.distributions.conditional import Distribution
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray, IndexArray
from epiknot.validation import validate_bool, validate_choice, validate_probability

# Finite differences run over chunks of rows, so that their temporary arrays stay in the cache.
_CHUNK_ROWS = 1 << 15

type _Columns = Mapping[str, FloatArray | float]


@dataclass(frozen=True, eq=False)
class PredictionRows:
    """The linear predictors of some parts of a fit, on the rows of ``frame`` that have every covariate."""

    frame: pd.DataFrame
    indices: IndexArray
    """The positions in ``frame`` of the complete rows."""
    parts: Sequence[str]
    bases: Sequence[Basis]
    eta: Sequence[FloatArray]

    def get_label(self, index: int) -> Any:
        """Return the label in ``frame`` of the complete row ``index``."""
        return frames.to_python_scalar(self.frame.index[self.indices[index]])

    def build_table(self, columns: _Columns) -> pd.DataFrame:
        """Return ``columns``, which cover the complete rows, with NaN in the other rows of ``frame``."""
        values = np.empty((len(columns), len(self.frame)))
        is_complete = len(self.indices) == len(self.frame)
        if not is_complete:
            values.fill(np.nan)
        for target, column in zip(values, columns.values(), strict=True):
            target[slice(None) if is_complete else self.indices] = column
        return pd.DataFrame(values.T, index=self.frame.index, columns=list(columns), copy=False)


def build_prediction_rows(
    state: AdditiveState,
    data: Any,
    parts: Sequence[str],
    exclude: Collection[str] = (),
    *,
    required_parts: Sequence[str] = (),
) -> PredictionRows:
    """Evaluate the predictors of ``parts`` on ``data``, or on the fitted data if it is None.

    A complete row has the covariates of ``required_parts`` too, whose predictors are not evaluated.
    """
    formulas = [state.predictors[part].formula for part in (*parts, *required_parts)]
    names = design.find_used_columns(formulas, state.frame, exclude)
    trials_column = state.trials if isinstance(state.trials, str) else None
    frame = state.frame if data is None else state.schema.cast(data, [*names, trials_column])
    indices = np.flatnonzero(frames.find_complete_rows(frame, names)[0])
    if len(indices) == 0:
        raise DataError(f"Every row lacks one of {', '.join(names)}. Give rows that have them all.")
    complete_frame = frame if len(indices) == len(frame) else design.take_rows(frame, names, indices)
    bases = [state.predictors[part].build_basis(complete_frame, exclude) for part in parts]
    coefficients = [state.estimates.coefficients[state.spans[part]] for part in parts]
    eta = [basis.apply(values) for basis, values in zip(bases, coefficients, strict=True)]
    return PredictionRows(frame, indices, parts, bases, eta)


def predict_parameters(state: AdditiveState, data: Any) -> pd.DataFrame:
    """Return every parameter on its natural scale, without intervals."""
    rows = build_prediction_rows(state, data, list(state.links))
    return rows.build_table(
        {part: state.apply_inverse_link(part, eta) for part, eta in zip(rows.parts, rows.eta, strict=True)}
    )


def predict(
    state: AdditiveState, data: Any, what: str, q: Any, link: bool, exclude: Collection[str], level: float
) -> pd.DataFrame:
    """Validate the options of a fit's ``predict`` method, and call the function for ``what``."""
    what, q = _resolve_target(state, what, q, link)
    exclude = _validate_exclude(state, exclude)
    critical_value = float(special.stdtrit(state.interval_df, (1 + validate_probability("level", level)) / 2))
    if what in state.links:
        rows = build_prediction_rows(state, data, [what], exclude)
        return _predict_parameter(state, rows, critical_value, on_link_scale=link)
    parameters = state.family.parameters
    if what == "mean" and state.family.mean is None:
        # The mean is mu. A binomial mean is the probability of a success, which needs no number of trials.
        rows = build_prediction_rows(state, data, parameters[:1], exclude, required_parts=parameters[1:])
        return _predict_parameter(state, rows, critical_value)
    rows = build_prediction_rows(state, data, parameters, exclude)
    if what == "mean":
        return _predict_mean(state, rows, critical_value)
    return _predict_quantiles(state, rows, critical_value, q)


def _resolve_target(state: AdditiveState, what: str, q: Any, link: bool) -> tuple[str, Any]:
    """Return ``what`` as "mean", "quantile" or a parameter's name, with the probabilities of any quantiles."""
    validate_choice("what", what, ["mean", "median", "quantile", *state.links])
    if what == "median" and q is None:
        q = 0.5
    if q is not None and what in ("mean", "median"):
        what = "quantile"
    if (what == "quantile") != (q is not None):
        raise OptionError("Quantiles need what='quantile' and their probabilities, as in q=[0.1, 0.5, 0.9].")
    if validate_bool("link", link) and what not in state.links:
        raise OptionError(f"link=True needs what= to be one of {', '.join(map(repr, state.links))}.")
    return what, q


def _validate_exclude(state: AdditiveState, exclude: Any) -> list[str]:
    labels = list(exclude) if np.iterable(exclude) and not isinstance(exclude, str) else [exclude]
    valid_labels = [term.label for predictor in state.predictors.values() for term in predictor.smooths]
    for label in labels:
        validate_choice("exclude", label, valid_labels)
    return labels


def validate_positive_mu(state: AdditiveState, frame: pd.DataFrame, rows: IndexArray, mu: FloatArray) -> None:
    """Raise if a positive response's ``mu``, which an identity link leaves unconstrained, is not positive."""
    if state.family.needs_positive_predictor and (mu <= 0).any():
        row = rows[mu.argmin()]
        values = ", ".join(
            f"{name} is {frames.to_python_scalar(frames.get_column(frame, name).iloc[row])!r}"
            for name in design.find_used_columns([state.predictors["mu"].formula], frame)
        )
        raise DataError(
            f"The {state.family.name} model's mu must be positive, but is {mu.min():.4g} in row "
            f"{frames.to_python_scalar(frame.index[row])!r}, where {values}. Correct or leave out that row, or "
            "use a family with a log link, such as 'gamma'."
        )


def _compute_covariances(state: AdditiveState, rows: PredictionRows) -> FloatArray:
    """Return the covariance of predictors i and j in each row, at [i, j, row]."""
    first_coefficients = [state.spans[part].start for part in rows.parts]
    covariances = state.estimates.compute_row_covariances(rows.bases, first_coefficients)
    if not (is_finite := np.isfinite(covariances)).all():
        label = rows.get_label(int(is_finite.all(axis=(0, 1)).argmin()))
        raise DataError(
            f"Row {label!r} has covariates too far from the fit's to predict from. Check their units."
        )
    return covariances


def _predict_parameter(
    state: AdditiveState, rows: PredictionRows, critical_value: float, *, on_link_scale: bool = False
) -> pd.DataFrame:
    """Return the only part of ``rows``. Its interval is the inverse link of the predictor's interval."""
    (part,), (eta,) = rows.parts, rows.eta
    se = np.sqrt(_compute_covariances(state, rows)[0, 0])
    margin = critical_value * se
    if on_link_scale or (part != "theta" and state.links[part] == "identity"):
        return rows.build_table({"estimate": eta, "se": se, "lower": eta - margin, "upper": eta + margin})
    step = 1e-6 * np.maximum(1, np.abs(eta))
    estimate, before, after, first_limit, second_limit = (
        state.apply_inverse_link(part, values)
        for values in (eta, eta - step, eta + step, eta - margin, eta + margin)
    )
    with np.errstate(invalid="ignore"):
        slope = np.abs(after - before) / (2 * step)
    lower, upper = np.minimum(first_limit, second_limit), np.maximum(first_limit, second_limit)
    return rows.build_table({"estimate": estimate, "se": slope * se, "lower": lower, "upper": upper})


def _predict_mean(state: AdditiveState, rows: PredictionRows, critical_value: float) -> pd.DataFrame:
    family = state.family
    covariances = _compute_covariances(state, rows)
    validate_positive_mu(state, rows.frame, rows.indices, rows.eta[0])
    mean = Distribution(family, rows.eta).mean()
    if len(invalid := np.flatnonzero(~np.isfinite(mean))):
        raise DataError(
            f"The fitted {family.name} distribution has no finite mean in {len(invalid):,} rows, such as row "
            f"{rows.get_label(int(invalid[0]))!r}: its tail is too heavy there. Predict the median with q=0.5."
        )
    gradient = _approximate_gradient(lambda eta: Distribution(family, eta).mean(), rows.eta, covariances)
    return rows.build_table(_apply_delta_method(mean, gradient, covariances, critical_value, family.support))


def _predict_quantiles(
    state: AdditiveState, rows: PredictionRows, critical_value: float, q: Any
) -> pd.DataFrame:
    """Return one table for each probability in ``q``, stacked. If ``q`` is a sequence it is also a column."""
    probabilities = [
        validate_probability("q", frames.to_python_scalar(value))
        for value in np.ravel(np.asarray(q, dtype=object))
    ]
    if not probabilities:
        raise OptionError("q is empty. Give one or more probabilities.")
    covariances = _compute_covariances(state, rows)
    validate_positive_mu(state, rows.frame, rows.indices, rows.eta[0])
    trials = (
        None if state.trials is None else read_row_values(rows.frame, state.trials, "trials")[rows.indices]
    )
    distribution = Distribution(state.family, rows.eta, trials)
    compute_columns = _compute_discrete_quantile if state.family.discrete else _compute_continuous_quantile
    tables = []
    for probability in probabilities:
        columns = compute_columns(distribution, probability, covariances, critical_value)
        tables.append(rows.build_table(columns))
        if np.ndim(q):
            tables[-1].insert(0, "q", probability)
    return pd.concat(tables)


def _compute_discrete_quantile(
    distribution: Distribution, probability: float, covariances: FloatArray, critical_value: float
) -> _Columns:
    """A count's quantile is a step function, so its limits are the quantiles at the limits of mu's predictor."""
    family, trials = distribution.family, distribution.trials
    mu, *shapes = distribution.eta
    margin = critical_value * np.sqrt(covariances[0, 0])
    estimate, lower, upper = (
        Distribution(family, [eta, *shapes], trials).quantile(probability)
        for eta in (mu, mu - margin, mu + margin)
    )
    return {"estimate": estimate, "se": np.nan, "lower": lower, "upper": upper}


def _compute_continuous_quantile(
    distribution: Distribution, probability: float, covariances: FloatArray, critical_value: float
) -> _Columns:
    family = distribution.family
    estimate = distribution.quantile(probability)
    gradient = compute_quantile_gradient(family.kernel, estimate, distribution.eta)
    # The exact gradient needs F(estimate) = probability, which fails where the quantile is rounded or clipped.
    low, high = family.support
    is_interior = (estimate > max(low + 1e-300, -1e300)) & (estimate < min(high - 1e-9, 1e300))
    if len(indices := np.flatnonzero(~(is_interior & np.isfinite(gradient).all(axis=0)))):
        gradient[:, indices] = _approximate_gradient(
            lambda eta: Distribution(family, eta).quantile(probability),
            [eta[indices] for eta in distribution.eta],
            covariances[..., indices],
        )
    return _apply_delta_method(estimate, gradient, covariances, critical_value, family.support)


@np.errstate(all="ignore")
def _approximate_gradient(
    function: Callable[[Sequence[FloatArray]], FloatArray], eta: Sequence[FloatArray], covariances: FloatArray
) -> FloatArray:
    """Return central differences of ``function``, indexed by predictor and row."""
    gradient = np.empty(covariances.shape[1:])
    for start in range(0, len(eta[0]), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        chunk = [values[rows] for values in eta]
        for index, values in enumerate(chunk):
            step = 1e-4 * np.sqrt(covariances[index, index, rows]).clip(1e-300, np.maximum(np.abs(values), 1))
            after, before = (
                function([*chunk[:index], shifted, *chunk[index + 1 :]])
                for shifted in (values + step, values - step)
            )
            gradient[index, rows] = (after - before) / (2 * step)
    return gradient


@np.errstate(all="ignore")
def _apply_delta_method(
    estimate: FloatArray,
    gradient: FloatArray,
    covariances: FloatArray,
    critical_value: float,
    support: tuple[float, float],
) -> _Columns:
    """Return the table's columns. The interval is symmetric on a scale that keeps it within ``support``."""
    se = np.sqrt(np.einsum("ir,ijr,jr->r", gradient, covariances, gradient))
    margins = np.array([[-critical_value], [critical_value]]) * se
    low, high = support
    if high == 1:
        lower, upper = special.expit(special.logit(estimate) + margins / (estimate * (1 - estimate)))
    elif low == 0:
        lower, upper = estimate * np.exp(margins / estimate)
    else:
        lower, upper = estimate + margins
    return {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
