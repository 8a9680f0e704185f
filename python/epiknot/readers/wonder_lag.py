"""The causes of death that CDC WONDER's provisional database withholds for 24 weeks.

Until then such deaths are counted under "Data not shown due to 6 month lag", so all-cause totals are complete.
"""

import re

import numpy as np

from epiknot.frames import BoolArray
from epiknot.readers.table import Table

LAG = np.timedelta64(24 * 7, "D")
# Sudden deaths; and external causes (V01-Y89), which also underlie the injuries and poisonings of S00-T98.
_LAGGED_RANGES = (("R95", "R96"), ("S00", "T98"), ("V01", "Y89"))
_ICD_RANGE = re.compile(r"\b([A-Z]\d\d)(?:\.\d+)?(?: ?- ?\*?([A-Z]\d\d))?\b")
_CAUSE_FIELD = re.compile(r"(?i)\b(ucd|mcd|icd|causes?|injury|drug)\b")
_INJURY_FIELD = re.compile(r"(?i)\b(injury|drug)\b")
_UNAFFECTED_LABEL = re.compile(r"(?i)non-injury|all other (drug|alcohol)-induced|all causes|6 month lag")


def find_lagged_rows(table: Table, groups: list[str], parameters: dict[str, str]) -> BoolArray:
    """Return which rows count a withheld cause, by their own cause columns and by the query's filters."""
    # A row's cause narrows the query's filter, and its other causes, on the same axis: underlying or multiple.
    masks: dict[bool, list[BoolArray]] = {}
    for field in filter(_CAUSE_FIELD.search, groups):
        labels = table.get_column(field).distinct
        codes = table[f"{field} Code"]
        first_indices = np.unique(labels.codes, return_index=True)[1]
        is_lagged = [
            _is_lagged(field, f"{text} {code}")
            for text, code in zip(labels.texts, codes.take(first_indices).to_pylist(), strict=True)
        ]
        masks.setdefault(_is_multiple_cause(field), []).append(np.array(is_lagged)[labels.codes])
    is_filter_lagged = any(
        _is_lagged(field, cause)
        for field, causes in parameters.items()
        if _CAUSE_FIELD.search(field) and _is_multiple_cause(field) not in masks
        for cause in causes.split(";")
    )
    rows = np.full(len(table.body.rows), is_filter_lagged)
    for axis_masks in masks.values():
        rows |= np.logical_and.reduce(axis_masks)
    return rows


def _is_multiple_cause(field: str) -> bool:
    return field.casefold().startswith(("mcd", "multiple"))


def _is_lagged(field: str, cause: str) -> bool:
    """Decide by the ICD-10 codes in ``cause``. The injury and drug classifications have labels without codes."""
    if ranges := _ICD_RANGE.findall(cause):
        return any(
            first <= upper and (last or first) >= lower
            for first, last in ranges
            for lower, upper in _LAGGED_RANGES
        )
    return bool(_INJURY_FIELD.search(field)) and not _UNAFFECTED_LABEL.search(cause)
