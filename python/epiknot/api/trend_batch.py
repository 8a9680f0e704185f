"""The result of a trend regression with ``by=``."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from epiknot.api.trend_fit import TrendFit
from epiknot.api.trend_tables import TrendTables
from epiknot.errors import DataError, DataWarning, OptionError, SizeError, warn
from epiknot.summary import Summary
from epiknot.trend import summaries, tables
from epiknot.trend.prediction import predict_trend
from epiknot.trend.series import SeriesValidator, list_keys
from epiknot.trend.state import TrendState, slice_state

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANELS = 64


@dataclass(frozen=True, repr=False, eq=False)
class TrendBatch(TrendTables, Mapping[Any, TrendFit]):
    """Maps each series' key to its :class:`TrendFit`, and stacks their tables."""

    failures: dict[Any, str]
    """The error message of each series that could not be fitted, by its key."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def _keys(self) -> pd.DataFrame:
        assert self.state.keys is not None
        return self.state.keys

    @cached_property
    def _index_by_key(self) -> dict[Hashable, int]:
        return {key: index for index, key in enumerate(list_keys(self._keys))}

    def __len__(self) -> int:
        return len(self.state)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._index_by_key)

    def __getitem__(self, key: Any) -> TrendFit:
        if isinstance(key, tuple) and len(key) == 1:
            key = key[0]
        if key in self.failures:
            raise KeyError(f"Series {key!r} could not be fitted. {self.failures[key]}")
        if (index := self._index_by_key.get(key)) is None:
            columns = ", ".join(map(str, self._keys.columns))
            raise KeyError(f"No series is called {key!r}. A key gives {columns}, as in {next(iter(self))!r}.")
        return TrendFit(slice_state(self.state, index, index + 1))

    @property
    def knots(self) -> pd.DataFrame:
        """One row per knot."""
        knots = self.state.settings.axis.restore_dtype(self.state.knots[self.state.has_knot])
        return tables.build_table(self.state, np.nonzero(self.state.has_knot)[0], {"knot": knots})

    @property
    def omitted(self) -> dict[str, int]:
        """How many rows were left out of the fitted series, or belong to none, by reason."""
        return summaries.count_omitted_rows(self.state)

    def overview(self) -> pd.DataFrame:
        """One row per series: its length, number of knots and deviance."""
        return tables.build_overview_table(self.state)

    def predict(self, data: Any = None, *, level: float = 0.95) -> pd.DataFrame:
        """As :meth:`TrendFit.predict`. Rows without the ``by`` columns are predicted for every series."""
        return predict_trend(self.state, data, level)

    def plot(
        self,
        keys: Sequence[Any] | None = None,
        *,
        overlay: Any = None,
        band: bool = False,
        log_axis: bool = False,
    ) -> Figure:
        """A panel for each series, or for those in ``keys``. Series that differ only in ``overlay`` share one."""
        from epiknot.plots.trend import plot_trends

        by = list(self._keys.columns)
        if overlay is not None and overlay not in by:
            raise OptionError(f"overlay={overlay!r} must be one of the by columns, {by!r}.")
        panels: dict[str, list[tuple[str, TrendState]]] = {}
        for key in self if keys is None else keys:
            parts = dict(zip(by, key if isinstance(key, tuple) else [key], strict=False))
            label = str(parts.pop(overlay, ""))
            title = ", ".join(f"{name}: {part}" for name, part in parts.items())
            panels.setdefault(title, []).append((label, self[key].state))
            if len(panels) > _MAX_PANELS:
                raise SizeError(
                    f"A figure holds at most {_MAX_PANELS} panels. Choose some series with keys=."
                )
        if not panels:
            raise OptionError("keys= names no series. Name at least one, or leave it out.")
        return plot_trends(list(panels.values()), list(panels), band=band, log_axis=log_axis)

    def summary(self) -> Summary:
        """The settings, one row per series, and the series that could not be fitted."""
        return summaries.summarise_batch(self.state, self.failures)


def build_result(state: TrendState, validator: SeriesValidator) -> TrendFit | TrendBatch:
    """Return the fit of one series, or with ``by`` the batch, after a warning of the series that failed."""
    if validator.keys is None:
        return TrendFit(state)
    failures = {}
    if indices := sorted(validator.failures):
        messages = [validator.failures[index] for index in indices]
        failures = dict(zip(list_keys(validator.keys.iloc[indices]), messages, strict=True))
        first_failure = f"The first is {next(iter(failures))!r}: {messages[0]}"
        if len(state) == 0:
            raise DataError(f"None of the {len(failures):,} series could be fitted. {first_failure}")
        warn(
            f"{len(failures):,} of {validator.series_count:,} series could not be fitted; see .failures. "
            f"{first_failure}",
            DataWarning,
        )
    return TrendBatch(state, failures)
