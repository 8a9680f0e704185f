"""Results of the Global Burden of Disease study, which give a 95% interval in place of a standard error."""

from statistics import NormalDist

import numpy as np
import pyarrow as pa

from epiknot.readers.table import ColumnRoles, Table

KIND = "GBD"
_SMOOTHING_WARNING = (
    "GBD's values are a model's estimates, smoothed over time. Their errors are strongly autocorrelated, so the "
    "intervals and p-values of a trend in them understate its uncertainty."
)
_DIMENSIONS = ("population_group", "measure", "location", "sex", "age", "cause", "rei", "sequela", "metric")


def is_export(table: Table) -> bool:
    measure_name = table.find_column_name(
        "measure", "measure_name", "measure_id", "metric", "metric_name", "metric_id"
    )
    return measure_name is not None and all(map(table.has_column, ("val", "upper", "lower")))


def prepare_rows(table: Table) -> None:
    table.kind = KIND
    table.keep_data_rows()
    spellings = [(name, f"{name}_name", f"{name}_id") for name in _DIMENSIONS]
    groups = [name for names in spellings if (name := table.find_column_name(*names))]
    # Two locations, such as the country and the US state of Georgia, can share a name.
    for _, name, id_name in spellings:
        if (
            table.has_column(name)
            and table.has_column(id_name)
            and len(table[id_name].unique()) > len(table[name].unique())
        ):
            groups.append(table.resolve_name(id_name))
    table.roles = ColumnRoles(
        table.find_column_name("year", "year_id"), table.resolve_name("val"), groups=groups
    )


def derive_statistics(table: Table) -> None:
    """Add the standard errors of the selected rows."""
    if not table.has_column("se"):
        upper, lower = table.parse_numbers("upper"), table.parse_numbers("lower")
        is_reversed = upper < lower
        if not (upper > lower).any():
            problem = "is below that row's lower limit. Check the columns' names"
            table.get_column("upper").raise_if_any(is_reversed, problem)
        elif is_reversed.any():
            table.notes.append(
                f"'upper' is below 'lower' in {np.count_nonzero(is_reversed):,} rows, first in row "
                f"{table.body.rows[is_reversed.argmax()]}. Their 'se' is missing."
            )
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(is_reversed, np.nan, upper - lower) / (2 * NormalDist().inv_cdf(0.975))
        table["se"] = pa.array(errors, from_pandas=True)
        table.source["Standard errors"] = "the width of the 95% uncertainty interval, divided by 3.92"
    table.number_names = {table.resolve_name(name) for name in ("val", "upper", "lower", "se")}
    table.roles.se = table.resolve_name("se")


def list_warnings(table: Table) -> list[str]:
    """Return the warnings that apply to a trend analysis of these rows."""
    metric = table.find_column_name("metric", "metric_name")
    has_counts = metric is not None and table.get_column(metric).distinct.match_pattern("number").any()
    count_warning = (
        "Where the metric is 'Number', the trend is in counts, not rates, so it includes the "
        "population's change."
    )
    return [_SMOOTHING_WARNING, count_warning] if has_counts else [_SMOOTHING_WARNING]
