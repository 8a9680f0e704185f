"""The stacked data sets in the layouts that R's mice and Stata import."""

import numpy as np
import pandas as pd

from epiknot.dtypes import convert_pandas_column
from epiknot.errors import OptionError
from epiknot.imputation.completion import CompletionState, stack_frames
from epiknot.validation import validate_bool, validate_choice

# The names of the data set's number and of the row's. Stata reserves the names that start with _mi_.
_KEY_COLUMNS = {"mice": (".imp", ".id"), "stata": ("mi_m", "mi_id")}


def build_long_frame(
    state: CompletionState, original: bool | None, name: str | None, target: str | None
) -> pd.DataFrame:
    """Validate the arguments of ``Imputed.to_long``, whose ``format`` is ``target``, and stack the data sets."""
    default_name, id_name = "imputation", None
    if target is not None:
        default_name, id_name = _KEY_COLUMNS[validate_choice("format", target, _KEY_COLUMNS)]
    original = target is not None if original is None else validate_bool("original", original)
    if target is not None and not original:
        raise OptionError(
            f"format={target!r} needs the incomplete data as number 0. Leave out original=False."
        )
    name = default_name if name is None else name
    if not isinstance(name, str):
        raise OptionError(f"name={name!r} must be text, such as 'imputation'.")
    labels = list((state.data.frame if state.data.native is None else state.data.native).columns)
    if name in labels or name == id_name:
        raise OptionError(f"The data already have a column {name!r}. Choose another with name=.")
    if id_name is not None and id_name in labels:
        raise OptionError(
            f"format={target!r} adds a column {id_name!r}, which the data have. Rename or drop it."
        )
    stacked = stack_frames(state, name, include_original=original)
    if id_name is None:
        return stacked
    stacked = stacked.reset_index(drop=True)
    stacked.insert(1, id_name, np.tile(np.arange(1, len(state.data.frame) + 1), state.m + 1))
    if target == "stata":
        for column in state.columns:
            stacked[column.label] = _convert_to_stata_numeric(stacked[column.label])
    return stacked


def _convert_to_stata_numeric(series: pd.Series) -> pd.Series:
    """Return numbers, or a categorical, which ``to_stata`` writes as labelled codes. Stata imputes no strings."""
    converted = convert_pandas_column(series)
    return converted if converted.dtype.kind in "fiub" else converted.astype("category")
