"""Look up the adapter of a result by its class. Classes are matched by name, so no library is imported."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import pandas as pd

from epiknot.errors import DataError
from epiknot.frames import as_frame
from epiknot.pooling import lifelines_fitters, statsmodels_results, tables, tidy_fits
from epiknot.pooling.estimates import PoolingInput

_REMEDY = (
    "Return a fit of a supported class, a table with the columns estimate and se, or a pair (estimate, se) "
    "on a scale where the estimate is close to normal"
)
_EXAMPLES = {
    "scipy": ": for a correlation r of n rows, (arctanh(r), 1 / sqrt(n - 3)). A p-value is not a standard error",
    "epiknot": ", such as the result's tidy()",
}


def read_external_result(result: Any) -> PoolingInput:
    """Return the estimates of a result of another library, or of a table, mapping or pair."""
    result_class: type = type(result)
    return _find_reader(result_class)(result)


def check_distinct_fitters(results: Sequence[Any]) -> None:
    """Raise DataError if ``results`` repeats one lifelines fitter, which holds only its last fit."""
    first_indices: dict[int, int] = {}
    for index, result in enumerate(results):
        first_index = first_indices.setdefault(id(result), index)
        if first_index != index and any(
            name.startswith("lifelines.") for name in _get_base_names(type(result))
        ):
            name = type(result).__name__
            raise DataError(
                f"Fits {first_index} and {index} are the same {name} object, whose fit() overwrites its "
                f"estimates. Create a new fitter for each data set, as in {name}().fit(...)."
            )


def _get_base_names(result_class: type) -> list[str]:
    return [f"{base.__module__}.{base.__qualname__}" for base in result_class.__mro__]


@lru_cache(maxsize=128)
def _find_reader(result_class: type) -> Callable[[Any], PoolingInput]:
    base_names = _get_base_names(result_class)
    if "statsmodels.base.wrapper.ResultsWrapper" in base_names:
        return _read_wrapped_result
    # Only the exact class matches: a subclass, such as a penalised fit, can give params or bse another meaning.
    if base_names[0] in statsmodels_results.ADAPTERS:
        return statsmodels_results.ADAPTERS[base_names[0]]
    if "statsmodels.base.model.Model" in base_names:
        return partial(_raise_unsupported, "The {name} model has no estimates to pool yet. Call its fit().")
    for name in base_names:
        if name in lifelines_fitters.ADAPTERS:
            return lifelines_fitters.ADAPTERS[name]
    if issubclass(result_class, pd.DataFrame):
        return tables.read_table
    if issubclass(result_class, Mapping) and not base_names[0].startswith("scipy."):
        return tables.read_mapping
    return _read_other


def _read_wrapped_result(wrapper: Any) -> PoolingInput:
    return read_external_result(wrapper._results)  # noqa: SLF001 (statsmodels has no public accessor)


def _read_other(result: Any) -> PoolingInput:
    if tables.is_pair(result):
        return tables.read_pair(result)
    if isinstance(result, tidy_fits.SampledFit) and find_package(result) != "epiknot":
        return tidy_fits.read_sampled_fit(result)
    import narwhals as nw

    if isinstance(nw.from_native(result, pass_through=True), nw.DataFrame | nw.LazyFrame):
        return tables.read_table(as_frame(result, "The table"))
    example = _EXAMPLES.get(find_package(result), "")
    return _raise_unsupported(
        f"A value of type {{name}} has no estimates that can be pooled. {_REMEDY}{example}.", result
    )


def find_package(result: Any) -> str:
    """Return the top-level package that defines the class of ``result``."""
    return type(result).__module__.partition(".")[0]


def _raise_unsupported(message: str, result: Any) -> PoolingInput:
    raise DataError(message.format(name=type(result).__name__))
