"""The content of a report: a fit, its provenance, and the tables derived from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from epiknot.api.trend_batch import TrendBatch
from epiknot.api.trend_fit import TrendFit
from epiknot.trend.settings import TrendSettings
from epiknot.trend.tables import build_table

_NUISANCE_DESCRIPTIONS = {
    "rho": "the first-order autocorrelation of the errors",
    "sigma": "the negative binomial overdispersion",
    "group_sd": "the standard deviation of the random intercept",
    "dispersion": "the error variance at unit weight, or the factor on the family's variance",
}


@dataclass(frozen=True)
class ReportContent:
    """A fit, the options of its intervals, and the provenance of its data."""

    fit: TrendFit | TrendBatch
    ci: str
    level: float = 0.95
    ranges: Sequence[Mapping[str, Any]] = ()
    """Arguments of ``aapc`` for averages other than the overall one."""
    rates: pd.DataFrame | None = None
    standard: str | None = None
    """The description of the standard population of ``rates``."""
    per: float = 100_000
    kind: str = "table"
    """The kind of export that the data came from."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The file's column in each role."""
    subject: Mapping[str, str] = field(default_factory=dict)
    """The grouping values that are constant in an export, such as the cause of death."""
    source: Mapping[str, str] = field(default_factory=dict)
    command: str | None = None
    notes: Sequence[str] = ()
    method_notes: Sequence[str] = ()
    """Sentences for the methods paragraph on how the data were prepared."""
    format_message: Callable[[str], str] = str
    """Rewrites a library message for the reader, as the command does to name its options."""

    @property
    def settings(self) -> TrendSettings:
        return self.fit.state.settings

    @property
    def by(self) -> list[str]:
        """The columns that name the series, with which each table starts."""
        keys = self.fit.state.keys
        return [] if keys is None else list(map(str, keys.columns))

    @property
    def series_count(self) -> int:
        return len(self.fit.state)

    @property
    def subject_description(self) -> str:
        return "; ".join(f"{name}: {value}" for name, value in self.subject.items())

    @property
    def age_ranges(self) -> str:
        """The ages that the standardised rates cover."""
        assert self.rates is not None
        return " or ".join(self.rates["ages"].dropna().unique())

    @property
    def response(self) -> str:
        subject = {name.lower().removesuffix("_name"): value for name, value in self.subject.items()}
        if self.settings.response == "val" and self.rates is None and "measure" in subject:
            return subject["measure"] + (f" ({subject['metric'].lower()})" if "metric" in subject else "")
        return self.settings.response if self.rates is None else f"Age-standardised rate per {self.per:,.10g}"

    @property
    def nuisance_descriptions(self) -> dict[str, str]:
        """The meaning of each nuisance parameter that the fit estimated, by name."""
        settings = self.settings
        names = []
        if settings.nuisance_name and not isinstance(getattr(settings, "rho", None), float):
            names.append(settings.nuisance_name)
        if getattr(settings, "family", "normal") in ("normal", "quasipoisson"):
            names.append("dispersion")
        return {name: _NUISANCE_DESCRIPTIONS[name] for name in names}

    @cached_property
    def nuisance(self) -> pd.DataFrame:
        """Each series' estimated nuisance parameters."""
        state = self.fit.state
        columns = {
            name: state.dispersion if name == "dispersion" else state.nuisance
            for name in self.nuisance_descriptions
        }
        return build_table(self.fit.state, np.arange(self.series_count), columns)

    @property
    def _interval_options(self) -> dict[str, Any]:
        return {"ci": self.ci, "level": self.level}

    @cached_property
    def segments(self) -> pd.DataFrame:
        return self.fit.segments(**self._interval_options)

    @cached_property
    def averages(self) -> pd.DataFrame:
        """The overall average change of each series, followed by its others."""
        parts = [self.fit.aapc(**aapc_range, **self._interval_options) for aapc_range in ({}, *self.ranges)]
        return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table, by the name of its file."""
        fit = self.fit
        tables = {
            "segments": self.segments,
            "aapc": self.averages,
            "knots": fit.knot_intervals(**self._interval_options),
        }
        tables |= {
            "coefficients": fit.tidy(**self._interval_options),
            # The report format fixes the columns of fitted.csv.
            "fitted": fit.predict(level=self.level).drop(columns="se"),
        }
        models = fit.selection
        codes, distinct = pd.factorize(models["knots"])
        knot_labels = pd.Index([" ".join(map(str, knots)) for knots in distinct])
        tables["models"] = models.assign(knots=knot_labels[codes])
        if self.nuisance_descriptions:
            tables["nuisance"] = self.nuisance
        if len(fit.tests):
            tables["tests"] = fit.tests
        if getattr(self.settings, "jump", None) is not None:
            tables["jump"] = fit.comparability_ratio(**self._interval_options)
        if self.rates is not None:
            tables["rates"] = self.rates
        if failures := list(fit.failures.items() if isinstance(fit, TrendBatch) else ()):
            rows = [(format_series_name(key), self.format_message(reason)) for key, reason in failures]
            tables["not_fitted"] = pd.DataFrame(rows, columns=["series", "reason"])
        return tables


def format_series_name(key: Any) -> str:
    return ", ".join(map(str, key if isinstance(key, tuple) else [key]))
