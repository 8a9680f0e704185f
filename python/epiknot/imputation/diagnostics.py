"""Tables that describe missing values, and compare imputed values with observed ones."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from epiknot.frames import FloatArray
from epiknot.imputation.completion import CompletedColumn, encode_series

_STATISTICS = ["mean", "sd", "min", "25%", "50%", "75%", "max"]


def describe_values(samples: Mapping[str, FloatArray]) -> pd.DataFrame:
    """Return the mean, standard deviation and quartiles of each non-empty sample."""
    with np.errstate(over="ignore"):
        rows = [
            [name, values.mean(), values.std(), *np.quantile(values, [0, 0.25, 0.5, 0.75, 1])]
            for name, values in samples.items()
            if values.size
        ]
    return pd.DataFrame(rows, columns=["values", *_STATISTICS])


def split_samples(column: CompletedColumn) -> dict[str, FloatArray]:
    """Return the observed values of ``column`` and its imputed values of all data sets, as numbers or codes."""
    samples = {"observed": encode_series(column.series, column.levels), "imputed": column.values}
    return {name: values[~np.isnan(values)] for name, values in samples.items()}


def compare_columns(columns: Sequence[CompletedColumn]) -> pd.DataFrame:
    """Return a row for each statistic of a numeric column, and for the proportion of each level of the others."""
    rows = []
    for column in columns:
        samples = split_samples(column)
        if column.levels is None:
            table = describe_values(samples).set_index("values").reindex(list(samples))
            rows += [[column.label, name, *table[name]] for name in _STATISTICS]
        else:
            for code, level in enumerate(column.levels):
                proportions = [np.mean(codes == code) if codes.size else np.nan for codes in samples.values()]
                rows.append([column.label, f"proportion {level}", *proportions])
    return pd.DataFrame(rows, columns=["column", "statistic", "observed", "imputed"])


def count_patterns(columns: Sequence[CompletedColumn]) -> pd.DataFrame:
    """Return the distinct patterns of missing values, most frequent first, with their row counts last."""
    is_missing = np.column_stack([column.series.isna().to_numpy() for column in columns])
    packed = np.ascontiguousarray(np.packbits(is_missing, axis=1))
    _, first_rows, counts = np.unique(
        packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")
    labels = pd.Index([column.label for column in columns], tupleize_cols=False)
    table = pd.DataFrame(is_missing[first_rows[order]], columns=labels)
    table.insert(len(columns), "row_count", counts[order], allow_duplicates=True)
    return table
