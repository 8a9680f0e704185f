"""Multiple imputation of one column."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from epiknot.additive.gamlss.problem import GamlssSpec
from epiknot.api.gamlss import GamlssFit
from epiknot.api.imputed import Imputed, build_imputed
from epiknot.imputation.default_method import DefaultModel, draw_default_column, prepare_default_model
from epiknot.imputation.gamlss_draws import DrawOptions
from epiknot.imputation.univariate import impute_column
from epiknot.seeds import Rng


def impute(
    formula: str,
    data: Any,
    *,
    m: int = 20,
    lower: Any = None,
    upper: Any = None,
    family: str | Sequence[str] | None = None,
    sigma: str | Sequence[str] | None = None,
    nu: str = "~ 1",
    neighbours: Any = None,
    weights: Any = None,
    sampling_weights: Any = None,
    trials: Any = None,
    truncate_lower: Any = None,
    truncate_upper: Any = None,
    likelihood: str = "censored",
    method: str | None = None,
    incomplete: str = "error",
    rng: Rng = None,
    executor: Executor | None = None,
) -> Imputed:
    """Fill in the missing values of one column ``m`` times, and return an :class:`Imputed`.

    By default a number is its fitted mean plus the residual of a similar observed row, and a category is drawn from
    a logistic, multinomial or proportional-odds model; the result's ``model`` is an :class:`ImputationModel`.

    With bounds that censor, ``family``, ``sigma``, ``nu``, ``trials``, truncation or an offset, the draws come from
    the GAMLSS fits that do best by AIC. ``model`` is then the best fit, and ``model.comparison`` ranks them all.

    Parameters
    ----------
    formula
        The column to impute and its predictor, which should hold every variable of the later analysis.
    data, m
        The incomplete frame, and the number of completed data sets.
    lower, upper
        Inclusive bounds on the missing values, each a number or a column. The fit treats those rows as
        censored, and the draws stay within the bounds. A single number that holds every observed value
        too is the end of the variable's range.
    family
        The family or families to try. By default, those that could have given the observed values
        and have no heavy tail beyond the bounds.
    sigma
        The formula or formulas to try for sigma. By default a constant, and the linear terms and splines
        of ``formula``.
    nu, neighbours, weights, sampling_weights, trials, truncate_lower, truncate_upper, likelihood
        As in :func:`gamlss`.
    method
        How parameters are drawn: ``"posterior"`` or ``"bootstrap"``. By default the Bayesian bootstrap for residual
        draws, and the posterior otherwise.
    incomplete, rng, executor
        As in :meth:`GamlssFit.impute`.
    """
    spec = GamlssSpec.from_arguments(locals(), sigma="~ 1")
    options = DrawOptions.from_arguments(m, "posterior" if method is None else method, rng, executor)
    if family is None and sigma is None and (model := prepare_default_model(spec, data, incomplete, method)):
        return build_imputed(model.source.data, draw_default_column(model, options), ImputationModel(model))
    result = impute_column(spec, data, family, sigma, incomplete, options)
    return build_imputed(result.source.data, result.column, GamlssFit(result.state, result.comparison))


@dataclass(frozen=True, eq=False, repr=False)
class ImputationModel:
    """The ``model`` of an imputation by :func:`epiknot.impute` that used no GAMLSS.

    Attributes
    ----------
    method, formula
        ``"residual"``, ``"logistic"``, ``"multinomial"`` or ``"ordinal"``, and the formula of the call.
    """

    state: DefaultModel

    def __repr__(self) -> str:
        return f"ImputationModel(method={self.method!r}, formula={self.formula!r})"

    @property
    def method(self) -> str:
        return self.state.method

    @property
    def formula(self) -> str:
        return self.state.data.spec.formula

    def impute(
        self, m: int = 20, *, data: Any = None, rng: Rng = None, executor: Executor | None = None
    ) -> Imputed:
        """Draw ``m`` more data sets by the same method. The arguments are those of :meth:`GamlssFit.impute`."""
        source = self.state.source.replace_data(data)
        source.warn_if_columns_dropped()
        options = DrawOptions.from_arguments(m, self.state.parameter_method, rng, executor)
        return build_imputed(source.data, draw_default_column(self.state, options), self)
