"""The choice of each column's imputation method."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.additive.gamlss.candidates import rank_families
from epiknot.additive.gamlss.problem import GamlssSpec
from epiknot.distributions.families import get_family
from epiknot.errors import OptionError
from epiknot.formulas import quote
from epiknot.frames import FloatArray
from epiknot.imputation.chained.request import CATEGORICAL_METHODS, DONOR_METHODS
from epiknot.imputation.chained.variables import Variable
from epiknot.imputation.outcome import prepare_comparison

_CENSORED_FAMILIES = ("normal", "gumbel_min", "gumbel_max", "lognormal", "weibull", "gamma")


def select_method(variable: Variable, requested: str | None, default: str | None) -> str | None:
    """Return the ``requested`` method, or ``default`` if it suits the column, or else its type's method.

    The result is None for a numeric column that is left to the default, which depends on its bounds.
    """
    if requested is not None:
        if not _is_suitable(variable, requested):
            kind = "is numeric" if variable.levels is None else f"has {len(variable.levels):,} levels"
            raise OptionError(
                f"methods[{variable.name!r}]={requested!r} does not suit that column, which {kind}. "
                f"Use {_get_categorical_method(variable)!r} or 'pmm'."
            )
        method = requested
    elif variable.is_constant:
        method = "pmm"
    elif default is not None and _is_suitable(variable, default):
        method = default
    else:
        return None if variable.levels is None else _get_categorical_method(variable)
    if method not in (*DONOR_METHODS, *CATEGORICAL_METHODS):
        family = get_family(method)
        is_outside = ~np.isnan(variable.values) & ~family.is_in_support(variable.values)
        problem = (
            f"the {method} method cannot have: it needs {family.requirement}. Choose another in methods="
        )
        frames.raise_if_any(is_outside, variable.series, variable.series.name, problem)
    return method


def _get_categorical_method(variable: Variable) -> str:
    if len(variable.levels or ()) == 2:
        return "logistic"
    return "ordinal" if variable.is_ordered else "multinomial"


def _is_suitable(variable: Variable, method: str) -> bool:
    if method == "pmm":
        return True
    if variable.levels is None:
        return method not in CATEGORICAL_METHODS
    if method == "logistic":
        return len(variable.levels) == 2
    return method in CATEGORICAL_METHODS and len(variable.levels) >= 2


def select_censored_family(
    name: str, values: FloatArray, lower: FloatArray, upper: FloatArray, predictors: Sequence[FloatArray]
) -> str:
    """Return the family with the best AIC for the column ``name``, whose missing ``values`` are censored.

    ``predictors`` are complete design columns.
    """
    is_missing = np.isnan(values)
    is_positive = np.where(is_missing, upper, values).min() > 0
    families = [family for family in _CENSORED_FAMILIES if is_positive or get_family(family).support[0] < 0]
    design = {f"{name} predictor {number}": column for number, column in enumerate(predictors)}
    frame = pd.DataFrame({name: values, **design})
    formula = f"{quote(name)} ~ {' + '.join(map(quote, design)) or 1}"
    spec = GamlssSpec(
        formula=formula, lower=np.where(is_missing, lower, -np.inf), upper=np.where(is_missing, upper, np.inf)
    )
    data, candidates, sigmas, source = prepare_comparison(spec, frame, families, "~ 1", frozenset())
    return rank_families(data, candidates, sigmas, source, None).states[0].family.name
