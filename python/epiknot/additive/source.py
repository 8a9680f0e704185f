"""The data of a fit: the used columns, and a reference to the caller's frame that pickling drops."""

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, DataWarning, SizeError, warn

_MAX_ROW_COUNT = 50_000_000


class SourceData:
    """A snapshot of the caller's data, of which only the columns ``names`` are read or pickled.

    The other columns are referenced so that completed data sets can include them.
    """

    def __init__(self, data: Any, names: Iterable[Any], *, has_dropped_columns: bool = False) -> None:
        self.frame = frames.as_frame(data, "data", names)
        if len(self.frame) > _MAX_ROW_COUNT:
            raise SizeError(
                f"{len(self.frame):,} rows are past the limit of {_MAX_ROW_COUNT:,}. Fit to a sample."
            )
        self.data = _copy_shallow(data, self.frame.columns)
        self.has_dropped_columns = has_dropped_columns

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It is immutable, and a copy through __reduce__ would drop the unused columns.

    def __reduce__(self) -> tuple[Any, ...]:
        has_dropped_columns = self.has_dropped_columns or self.has_unused_columns
        return _restore_source, (self._select_used_columns(), list(self.frame.columns), has_dropped_columns)

    @cached_property
    def has_unused_columns(self) -> bool:
        """Whether ``data`` has a column that the model does not read."""
        return len(_get_labels(self.data)) > self.frame.shape[1]

    def _select_used_columns(self) -> Any:
        """Return the used columns in the caller's dtypes, without the index, which may hold identifiers."""
        labels = _get_labels(self.data)
        indices = [index for index, label in enumerate(labels) if label in self.frame.columns]
        if isinstance(self.data, pd.DataFrame):
            selected = self.data.take(indices, axis=1).reset_index(drop=True)
            selected.attrs = {}
            return selected
        if isinstance(self.data, Mapping):
            return {labels[index]: _drop_index(self.data[labels[index]]) for index in indices}
        import narwhals as nw

        table = nw.from_native(self.data)
        # A lazy query may return other rows when it is run again.
        return self.frame if isinstance(table, nw.LazyFrame) else table[:, indices].to_native()

    def add_columns(self, names: Iterable[Any]) -> SourceData:
        """Return a source whose ``frame`` also has the columns ``names``."""
        added = [name for name in names if str(name) not in map(str, self.frame.columns)]
        if not added:
            return self
        if self.has_dropped_columns and (labels := [name for name in added if isinstance(name, str)]):
            raise DataError(
                f"The fit has no column {labels[0]!r}, since pickling keeps only the columns that the model uses. "
                "Pass the original frame as data=."
            )
        return SourceData(
            self.data, [*self.frame.columns, *added], has_dropped_columns=self.has_dropped_columns
        )

    def replace_data(self, data: Any) -> SourceData:
        """Return a source for ``data``, whose used columns must equal this one's; for ``None``, this one."""
        if data is None:
            return self
        source = SourceData(data, self.frame.columns)
        remedy = "Pass the frame that the model was fitted to, with its rows in the same order"
        if len(source.frame) != len(self.frame):
            raise DataError(
                f"data has {len(source.frame):,} rows, but the fit has {len(self.frame):,}. {remedy}."
            )
        for name in self.frame.columns:
            actual, expected = frames.get_column(source.frame, name), frames.get_column(self.frame, name)
            differs = np.not_equal(
                *(values.astype(object).to_numpy(na_value=None) for values in (actual, expected))
            )
            frames.raise_if_any(differs, actual, name, f"differs from the fit's value. {remedy}")
        return source

    def warn_if_columns_dropped(self) -> None:
        """Warn that completed data sets will lack the columns that pickling dropped."""
        if self.has_dropped_columns:
            warn(
                "This fit was pickled, which keeps only the columns that the model uses, so the completed data "
                "sets have only those. Pass the original frame as data= to include its other columns.",
                DataWarning,
            )


def _restore_source(data: Any, names: list[Any], has_dropped_columns: bool) -> SourceData:
    return SourceData(data, names, has_dropped_columns=has_dropped_columns)


def _drop_index(values: Any) -> Any:
    return values.reset_index(drop=True) if isinstance(values, pd.Series) else values


def _get_labels(data: Any) -> list[Any]:
    if isinstance(data, pd.DataFrame | Mapping):
        return list(data)
    import narwhals as nw

    return nw.from_native(data).collect_schema().names()


def _copy_shallow(data: Any, used_labels: pd.Index) -> Any:
    """Return a copy that later assignments to ``data`` do not reach, without copying unused values."""
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)
    if isinstance(data, Mapping):
        return {
            label: copy.copy(values) if label in used_labels else values for label, values in data.items()
        }
    import narwhals as nw

    table = nw.from_native(data)
    return data if isinstance(table, nw.LazyFrame) else table.clone().to_native()
