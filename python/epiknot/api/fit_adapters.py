"""The protocol through which epiknot's own fits are pooled, and its implementation for each class of fit.

Classes are matched by name, so that pooling imports no model.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pandas as pd

from epiknot.distributions.families import get_family
from epiknot.frames import FloatArray
from epiknot.pooling.estimates import DEFAULT_LEVEL, PoolingInput
from epiknot.pooling.links import IDENTITY, LINKS, Link
from epiknot.pooling.registry import read_external_result
from epiknot.pooling.rules import get_critical_value
from epiknot.pooling.tables import get_row_names, get_table_limits, read_floats, transform_estimates
from epiknot.pooling.tidy_fits import read_terms
from epiknot.validation import validate_bool, validate_choice


class FitAdapter(Protocol):
    """The interface through which :class:`epiknot.Pooled` reads a class of fits."""

    def read_coefficients(self, fit: Any) -> PoolingInput:
        """Return the rows of ``fit.tidy()``."""

    def read_predictions(self, fit: Any, /, *arguments: Any, **options: Any) -> PoolingInput:
        """Return ``fit.predict(*arguments, **options)`` on the scale on which it is pooled."""


class _LimitCache:
    """A fit's own limits on a link scale, computed once for each level by ``build_table(level=level)``."""

    def __init__(
        self,
        build_table: Callable[..., pd.DataFrame],
        table: pd.DataFrame | None = None,
        link: Link = IDENTITY,
    ) -> None:
        self._build_table = build_table
        self._link = link
        self._tables = {} if table is None else {DEFAULT_LEVEL: table}

    def __call__(self, level: float) -> FloatArray:
        if level not in self._tables:
            self._tables[level] = self._build_table(level=level)
        return self._link.transform(get_table_limits(self._tables[level]))


def _read_rows(table: pd.DataFrame) -> PoolingInput:
    return PoolingInput(get_row_names(table), read_floats(table, "estimate"), read_floats(table, "se"))


class GamlssAdapter:
    """Fits of ``gamlss()``, whose intervals are Wald intervals on a link scale."""

    has_profile_intervals = False

    def get_settings(self, fit: Any) -> dict[str, Any]:
        """Return the settings that determine what the coefficients mean."""
        response = fit.formulas["mu"].split("~")[0].strip()
        return {"responses": response, "families": fit.family, "links": fit.links}

    def read_coefficients(self, fit: Any) -> PoolingInput:
        table = fit.tidy()
        return read_terms(
            table,
            df_complete=max(fit.df_residual, 1.0),
            get_limits=_LimitCache(fit.tidy, table) if self.has_profile_intervals else None,
            get_covariance=fit.vcov,
            settings=self.get_settings(fit),
            row_count=max(map(len, fit.state.rows.values())),
            omitted=fit.omitted,
        )

    def read_effect(self, fit: Any, term: str, /, **options: Any) -> PoolingInput:
        """Return ``fit.effect(term, **options)``, which is on the scale of its predictor."""
        return self._read_table(partial(fit.effect, term, **options))

    def read_predictions(
        self, fit: Any, /, data: Any = None, what: str = "mean", *, link: bool = False, **options: Any
    ) -> PoolingInput:
        family = get_family(fit.family)
        is_quantile = options.get("q") is not None
        if not validate_bool("link", link) and not is_quantile and isinstance(what, str):
            part = "mu" if what == "mean" and family.mean is None else what
            if (predictor := self.get_predictor(fit, part)) is not None:
                estimates = self._read_table(partial(fit.predict, data, predictor[0], link=True, **options))
                return replace(estimates, link=predictor[1])
        build_table = partial(fit.predict, data, what, link=link, **options)
        if link:
            return self._read_table(build_table)
        if family.discrete:
            # A count's quantile may be 0, and has limits but no standard error.
            table = build_table()
            return replace(_read_rows(table), get_limits=_LimitCache(build_table, table), bounds=(0, np.inf))
        low, high = family.support
        return self._read_table(
            build_table, LINKS["logit" if high == 1 else "log" if low == 0 else "identity"]
        )

    def get_predictor(self, fit: Any, what: str) -> tuple[str, Link] | None:
        """Return the part and link of which ``what`` is a monotone function, if there is one."""
        return (what, LINKS[fit.links[what]]) if what in fit.links else None

    def _read_table(self, build_table: Callable[..., pd.DataFrame], link: Link = IDENTITY) -> PoolingInput:
        table = build_table()
        estimates = _read_rows(table) if link is IDENTITY else transform_estimates(_read_rows(table), link)
        if self.has_profile_intervals:
            estimates.get_limits = _LimitCache(build_table, table, link)
        return estimates


class SelectionAdapter(GamlssAdapter):
    """Fits of ``copula_selection()``, whose intervals follow the profile likelihood of the dependence."""

    has_profile_intervals = True

    def get_settings(self, fit: Any) -> dict[str, Any]:
        return super().get_settings(fit) | {"copulas": fit.copula}

    def get_predictor(self, fit: Any, what: str) -> tuple[str, Link] | None:
        if what in ("theta", "tau") and "theta" in fit.links:
            copula = fit.state.candidate.copula
            return "theta", Link("copula predictor", copula.theta if what == "theta" else copula.tau)
        return super().get_predictor(fit, what)


class TrendAdapter:
    """Trend fits and batches, whose default intervals are resampled."""

    def read_coefficients(self, fit: Any) -> PoolingInput:
        # The resampling waits until an interval is requested.
        table = fit.tidy(ci="parametric")
        state = fit.state
        return read_terms(
            table,
            df_complete=max(float(state.df.min()), 1.0),
            get_limits=_LimitCache(fit.tidy),
            get_covariance=getattr(fit, "vcov", None),
            is_untested=(table["part"] == "knot").to_numpy(),
            settings={"links": state.settings.link},
            row_count=len(state.rows.x),
            omitted=fit.omitted,
        )

    def read_predictions(self, fit: Any, /, data: Any = None) -> PoolingInput:
        build_table = partial(fit.predict, data)
        link = LINKS[fit.state.settings.link]
        table = build_table()
        get_limits = _LimitCache(build_table, table, link)
        lower, upper = get_limits(DEFAULT_LEVEL)
        return PoolingInput(
            get_row_names(
                table.drop(columns=["observed", "observed_min", "observed_max", "expected"], errors="ignore")
            ),
            link.transform(read_floats(table, "estimate")),
            # The band allows for estimated knots and ``se`` does not, so this is the error that its width implies.
            (upper - lower) / (2 * get_critical_value(DEFAULT_LEVEL, max(float(fit.state.df.min()), 1.0))),
            link=link,
            get_limits=get_limits,
        )


class JointAdapter:
    """Joint models, whose intervals are posterior quantiles or, for variances, asymmetric Wald intervals."""

    def read_coefficients(self, fit: Any) -> PoolingInput:
        table = fit.tidy()
        is_variance = (table["part"] == "variance").to_numpy()
        is_correlation = is_variance & np.array([term.startswith("corr(") for term in table["term"]])
        bounds = (
            np.select([is_correlation, is_variance], [-1, 0], -np.inf),
            np.where(is_correlation, 1, np.inf),
        )
        estimates = read_terms(
            table, df_complete=fit.df_residual, bounds=bounds, is_untested=is_variance, omitted=fit.omitted
        )
        estimates.get_covariance = fit.vcov
        if fit.method == "bayes":
            estimates.draws = fit.coefficient_draws()
            estimates.diagnostics = {name: read_floats(table, name) for name in ("ess", "rhat")}
        else:
            estimates.get_limits = _LimitCache(fit.tidy, table)
        return estimates

    def read_predictions(
        self, fit: Any, /, *arguments: Any, what: str = "risk", **options: Any
    ) -> PoolingInput:
        link = LINKS["cloglog"] if validate_choice("what", what, ("risk", "marker")) == "risk" else IDENTITY
        build_table = partial(_predict_joint, fit, what, *arguments, **options | {"se": True})
        table = build_table()
        estimates = transform_estimates(_read_rows(table), link)
        estimates.get_limits = _LimitCache(build_table, table, link)
        return estimates


def _predict_joint(fit: Any, what: str, /, *arguments: Any, **options: Any) -> pd.DataFrame:
    """Return a joint model's predictions of ``what``, under the column names of ``tidy()``."""
    table = fit.predict(*arguments, **options)
    columns = {what: "estimate"} | {f"{what}_{name}": name for name in ("se", "lower", "upper")}
    keys = [key for key in ("id", "time", "landmark", "cause") if key in table]
    return table[[*keys, *columns]].rename(columns=columns)


ADAPTERS: dict[str, FitAdapter] = {
    "GamlssFit": GamlssAdapter(),
    "SelectionFit": SelectionAdapter(),
    "TrendFit": TrendAdapter(),
    "TrendBatch": TrendAdapter(),
    "JointFit": JointAdapter(),
}
"""The adapter of each of epiknot's classes, by its public name."""


def find_fit_adapter(result_class: type) -> FitAdapter | None:
    """Return the adapter of one of epiknot's classes of fits, or None for any other class."""
    return ADAPTERS.get(result_class.__name__) if result_class.__module__.startswith("epiknot.") else None


def read_result(result: Any) -> PoolingInput:
    """Return the estimates of any result that :func:`epiknot.pool` accepts."""
    adapter = find_fit_adapter(type(result))
    return read_external_result(result) if adapter is None else adapter.read_coefficients(result)
