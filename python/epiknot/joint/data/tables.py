"""The columns of the caller's two tables that a model uses, and access to the others without storing them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import pandas as pd

from epiknot import formulas, frames
from epiknot.errors import DataError
from epiknot.joint.data.specification import JointSpec
from epiknot.schema import Schema

type TableName = Literal["visits", "subjects"]

KEEP_HINT = "A fit that was pickled has only the model's columns and those named in joint_model(keep=)."


def get_covariate_columns(spec: JointSpec, table_name: TableName) -> list[str]:
    """Return the columns, other than time, that terms and strata may read from one table."""
    expressions = [
        *spec.get_marker_expressions(),
        *(each for event in spec.events for each in event.get_covariates()),
    ]
    if table_name == "subjects":
        expressions += [each for event in spec.events for each in event.strata]
    return [name for name in formulas.get_column_names(expressions) if name != str(spec.time)]


def get_used_columns(spec: JointSpec, table_name: TableName, *, outcomes: bool = True) -> list[Any]:
    """Return the columns that a model may read from one table. A prediction needs no ``outcomes``."""
    if table_name == "visits":
        names = [spec.time, *formulas.get_column_names([spec.response])]
    else:
        # A hazard term that names the time column is ambiguous if the subjects have that column too.
        expressions = [
            each for event in spec.events for each in (event.entry, *event.strata, *event.get_covariates())
        ]
        if outcomes:
            expressions += [each for event in spec.events for each in (event.exit, event.status)]
        names = formulas.get_column_names(expressions)
    return [spec.id, *names, *get_covariate_columns(spec, table_name)]


def build_schemas(spec: JointSpec, visits: pd.DataFrame, subjects: pd.DataFrame) -> dict[TableName, Schema]:
    """Return the covariates' schema for each table. New rows may have a covariate in either table."""
    tables: dict[TableName, pd.DataFrame] = {"visits": visits, "subjects": subjects}
    columns = {}
    for table_name, table in tables.items():
        names = set(get_covariate_columns(spec, table_name)) - {str(spec.id)}
        schema = Schema.from_frame(table, [label for label in table.columns if str(label) in names])
        columns[table_name] = {str(column.name): column for column in schema.columns}
    shared = columns["visits"] | columns["subjects"]
    return {
        table_name: Schema(tuple((shared | table_columns).values()))
        for table_name, table_columns in columns.items()
    }


@dataclass(frozen=True, eq=False)
class SourceTables:
    """The caller's tables, unconverted, for later calls that name other columns. Pickling drops them."""

    visits: Any = None
    subjects: Any = None

    @classmethod
    def from_tables(cls, visits: Any, subjects: Any) -> Self:
        """Take shallow copies, so that later assignments to the caller's tables have no effect."""
        return cls(_copy_shallowly(visits), _copy_shallowly(subjects))

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceTables, ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def read_table(
        self, table_name: TableName, stored: pd.DataFrame, id: Any, columns: Iterable[Any] | None
    ) -> pd.DataFrame:
        """Return ``columns`` (or all) of one table, in the order of the ``stored`` rows; else ``stored`` itself."""
        if (source := getattr(self, table_name)) is None:
            return stored
        table = frames.as_frame(source, table_name, None if columns is None else [id, *columns])
        if not frames.get_column(frames.as_frame(table, table_name, [id]), id).equals(
            frames.get_column(stored, id)
        ):
            raise DataError(
                f"Column {id!r} of the {table_name} has changed since the fit. If they are a lazy frame, collect "
                "it before calling joint_model."
            )
        return table


def _copy_shallowly(table: Any) -> Any:
    if isinstance(table, pd.DataFrame):
        return table.copy(deep=False)
    if isinstance(table, Mapping):
        return dict(table)
    import narwhals as nw

    frame = nw.from_native(table)
    return frame.clone().to_native() if isinstance(frame, nw.DataFrame) else table
