"""Multiply imputed data: the caller's frame once, and the imputed values alone m times."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from epiknot.additive.terms.cache import TermCache
from epiknot.api.fit_adapters import read_result
from epiknot.api.pooled import Pooled
from epiknot.errors import OptionError
from epiknot.frames import FloatArray, IndexArray, as_frame, get_column, get_label
from epiknot.imputation import completion, diagnostics
from epiknot.imputation.completion import CompletedColumn, CompletionState
from epiknot.imputation.long_format import build_long_frame
from epiknot.parallel import map_chunks, map_tasks
from epiknot.pooling.estimates import PoolingInput
from epiknot.pooling.registry import check_distinct_fitters
from epiknot.pooling.row_counts import RowCounts
from epiknot.pooling.rules import check_pooling
from epiknot.pooling.state import build_pooled_state
from epiknot.summary import Result, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from epiknot.imputation.imputed_column import ImputedColumn


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Imputed(Result):
    """``m`` completed data sets. ``imputed[0]`` builds the first; iterating builds each in turn.

    The constructor takes the values of one column. :func:`impute_chained` returns several columns; there,
    ``column``, ``rows``, ``index``, ``values``, ``levels`` and ``observed()`` need :meth:`select` first.

    Parameters
    ----------
    data
        The incomplete frame. Completed frames keep its library, index, order and types.
    name
        The column that was imputed.
    rows
        The positions of the imputed rows, which must be missing in ``data``.
    values
        An array of ``m`` by ``len(rows)``.
    lower, upper
        The bounds of those rows, which are kept when values are rounded to the column's type.
    levels
        What the given values 0 and 1 stand for. If those are numbers, the attribute ``values`` holds them instead.
    seed, facts, notes, omitted, model
        What the summary reports, and the fit that made the draws.

    Attributes
    ----------
    column, rows
        The label of the imputed column, and the positions of the imputed rows.
    values
        The imputed values, as a read-only array with a row for each data set.
    seed, model, omitted
        The seed of the draws, the fit that made them, and how many rows were left missing for each reason.
    """

    state: CompletionState
    seed: int | None
    model: Any
    _summary_fields: Mapping[str, Any]
    _notes: tuple[str, ...]
    _omitted: Mapping[str, int]

    def __init__(
        self,
        data: Any,
        name: Any,
        rows: ArrayLike,
        values: ArrayLike,
        *,
        lower: ArrayLike = -np.inf,
        upper: ArrayLike = np.inf,
        levels: Sequence[Any] | None = None,
        seed: int | None = None,
        facts: Mapping[str, Any] | None = None,
        notes: Sequence[str] = (),
        omitted: Mapping[str, int] | None = None,
        model: Any = None,
    ) -> None:
        incomplete = completion.IncompleteData.from_data(data, [name])
        positions = completion.read_row_positions(rows)
        if levels is not None and not pd.api.types.is_list_like(levels):
            raise OptionError(f"levels={levels!r} must be a list of labels.")
        try:
            attributes = {
                "_summary_fields": dict(facts or {}),
                "_notes": tuple(notes),
                "_omitted": dict(omitted or {}),
            }
            lower, upper = (
                np.broadcast_to(np.asarray(bound, np.float64), positions.shape) for bound in (lower, upper)
            )
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"lower= and upper= take a number or one for each row, facts= and omitted= mappings, and notes= a "
                f"list, but {error}."
            ) from error
        labels = None if levels is None else tuple(levels)
        column = completion.build_column(incomplete, name, positions, values, lower, upper, labels)
        vars(self).update(attributes, state=CompletionState(incomplete, (column,)), seed=seed, model=model)

    def _get_only_column(self) -> CompletedColumn:
        if len(self.state.columns) > 1:
            raise OptionError(
                f"{len(self.columns)} columns were imputed. Choose one first, as in select({self.columns[0]!r})."
            )
        return self.state.columns[0]

    @property
    def columns(self) -> list[Any]:
        """The labels of all imputed columns."""
        return [column.label for column in self.state.columns]

    @property
    def column(self) -> Any:
        """The label of the imputed column."""
        return self._get_only_column().label

    @property
    def rows(self) -> IndexArray:
        """The positions of the imputed rows."""
        return self._get_only_column().rows

    @property
    def values(self) -> FloatArray:
        """The imputed values, with a row for each data set."""
        return self._get_only_column().values

    @property
    def levels(self) -> tuple[Any, ...] | None:
        """The labels that ``values`` index, or None if the column is numeric."""
        return self._get_only_column().levels

    @property
    def facts(self) -> dict[str, Any]:
        """The summary's fields that describe the imputation model."""
        return dict(self._summary_fields)

    @property
    def notes(self) -> list[str]:
        """The summary's notes on the imputation model and the values."""
        return [
            *self._notes,
            *(note for column in self.state.columns for note in completion.get_rounding_notes(column)),
        ]

    @property
    def omitted(self) -> dict[str, int]:
        """The number of rows left missing, by reason."""
        return dict(self._omitted)

    @property
    def m(self) -> int:
        """The number of completed data sets."""
        return self.state.m

    @property
    def index(self) -> pd.Index:
        """The labels of the imputed rows, in the order of the columns of ``values``."""
        return self.state.data.frame.index[self.rows]

    def __len__(self) -> int:
        return self.m

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(self.m))

    def __getitem__(self, number: int) -> Any:
        if not hasattr(number, "__index__"):
            raise OptionError(f"Choose a data set by its number, from 0 to {self.m - 1}, not by {number!r}.")
        if not -self.m <= operator.index(number) < self.m:
            raise IndexError(f"There are {self.m} data sets, numbered from 0; {number} is not one of them.")
        return completion.complete_frame(self.state, number)

    def select(self, *names: Any) -> Imputed:
        """The same data sets with only the columns ``names`` imputed. The others keep their missing values."""
        labels = dict.fromkeys(get_label(self.state.data.frame, name) for name in names)
        columns = dict(zip(self.columns, self.state.columns, strict=True))
        if not labels or not labels.keys() <= columns.keys():
            raise OptionError(
                f"select() was given {list(names)!r}. Choose among the imputed columns {self.columns!r}."
            )
        selected = object.__new__(Imputed)
        state = CompletionState(self.state.data, tuple(columns[label] for label in labels))
        vars(selected).update(
            {field.name: getattr(self, field.name) for field in fields(Imputed)}, state=state
        )
        return selected

    def pattern(self) -> pd.DataFrame:
        """The patterns of missing values in the imputed columns, most frequent first.

        Each column is True where it is missing, and ``row_count`` counts the rows with that pattern.
        """
        return diagnostics.count_patterns(self.state.columns)

    def compare(self) -> pd.DataFrame:
        """The observed values beside the imputed ones: ``column statistic observed imputed``.

        Numbers get their mean, SD and quartiles, and labels their proportions.
        """
        return diagnostics.compare_columns(self.state.columns)

    def to_long(
        self, *, original: bool | None = None, name: str | None = None, format: str | None = None
    ) -> pd.DataFrame:
        """All data sets stacked in pandas, numbered from 1 in a new first column, ``name`` or else ``imputation``.

        With ``original=True`` the incomplete data come first, as number 0. ``format="mice"`` gives the layout of R's
        ``mice::as.mids``: the incomplete data, and the columns ``.imp`` and ``.id``. ``format="stata"`` gives that of
        Stata's ``mi import flong``, with ``mi_m`` and ``mi_id``.
        """
        return build_long_frame(self.state, original, name, format)

    def analyse(
        self,
        analysis: Callable[[Any], Any],
        *,
        method: str | None = None,
        df_complete: float | None = None,
        executor: Executor | None = None,
    ) -> Pooled:
        """Call ``analysis`` on each completed frame, and pool what it returns as :func:`pool` does.

        ``method`` and ``df_complete`` are those of :func:`pool`. ``executor`` spreads the analyses over its workers.
        """
        if not callable(analysis):
            raise OptionError(f"analysis={analysis!r} must be a function that takes a completed frame.")
        check_pooling(self.m, method, df_complete)
        results = map_chunks(_analyse_chunk, (self.state, analysis), range(self.m), executor)
        fits, inputs = zip(*results, strict=True)
        if isinstance(executor, ThreadPoolExecutor):
            # Another thread can refit a shared fitter before its estimates are read.
            check_distinct_fitters(fits)
        row_counts = RowCounts.from_inputs(inputs, len(self.state.data.frame))
        return Pooled(fits, build_pooled_state(inputs, method, df_complete, row_counts))

    def plot(self, *, against: Any = None, truth: Any = None, ax: Axes | None = None) -> Figure:
        """The observed values beside the imputed ones.

        By default, their distributions, with a line for each data set. With ``against=``, a column, their
        means along it. ``truth=`` names a column of the true values, where those are known. ``ax`` is the axes to
        draw on. Several imputed columns get a panel each.
        """
        from epiknot.plots.imputation import plot_imputed_values

        frame = as_frame(self.state.data.to_native(), columns=[against, truth])
        true_values = None
        if truth is not None:
            true_values = completion.encode_series(get_column(frame, truth), self.levels)[self.rows]
        covariate = None if against is None else get_column(frame, against)
        return plot_imputed_values(self.state.columns, covariate, true_values, ax)

    def plot_pattern(self, *, ax: Axes | None = None) -> Figure:
        """The most frequent rows of :meth:`pattern`, as a grid. ``ax`` is the axes to draw on."""
        from epiknot.plots.imputation import plot_missing_patterns

        return plot_missing_patterns(self.pattern(), ax)

    def observed(self) -> FloatArray:
        """The column as numbers, with NaN where it is missing."""
        return completion.encode_series(self._get_only_column().series, self.levels)

    def summary(self) -> Summary:
        """How many values were imputed and how, and their distribution beside that of the observed values."""
        summary_fields: dict[str, Any] = {"Data sets": self.m, "Rows": f"{len(self.state.data.frame):,}"}
        summary_fields["Imputed"] = f"{sum(len(column.rows) for column in self.state.columns):,}"
        if missing_count := sum(
            column.series.isna().sum() - len(column.rows) for column in self.state.columns
        ):
            summary_fields["Still missing"] = f"{missing_count:,}"
        if len(self.columns) == 1 and self.levels is not None:
            summary_fields["Coded"] = ", ".join(
                f"{code} for {level!r}" for code, level in enumerate(self.levels)
            )
        summary_fields |= self._summary_fields
        if self.seed is not None:
            summary_fields["Seed"] = self.seed
        reasons = [f"Not imputed: {count:,} where {reason}." for reason, count in self.omitted.items()]
        subject = self.column if len(self.columns) == 1 else f"{len(self.columns)} columns"
        return Summary(
            f"Multiple imputation of {subject}", summary_fields, self._build_tables(), self.notes + reasons
        )

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        if len(self.columns) > 1:
            return {"Values": self.compare()}
        return {"Values": diagnostics.describe_values(diagnostics.split_samples(self._get_only_column()))}


def build_imputed(data: Any, column: ImputedColumn, model: Any = None) -> Imputed:
    """Return the data sets that complete ``data`` with ``column``, which ``model`` drew."""
    return Imputed(
        data,
        column.name,
        column.rows,
        column.values,
        lower=column.lower,
        upper=column.upper,
        levels=column.levels,
        seed=column.seed,
        facts=column.summary_fields,
        notes=column.notes,
        omitted=column.omitted,
        model=model,
    )


def _analyse_chunk(
    shared: tuple[CompletionState, Callable[[Any], Any]], indices: Sequence[int]
) -> list[tuple[Any, PoolingInput]]:
    state, analysis = shared
    term_cache = TermCache()

    def analyse_data_set(index: int) -> tuple[Any, PoolingInput]:
        try:
            with term_cache.activate():
                fit = analysis(completion.complete_frame(state, index))
        except Exception as error:
            error.add_note(f"This came from the analysis of imputed[{index}].")
            raise
        # Read the estimates now: the next call may refit the same object, as lifelines' fit() does.
        return fit, read_result(fit)

    return map_tasks(analyse_data_set, indices, "Analysing")
