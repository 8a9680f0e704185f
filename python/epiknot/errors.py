"""The errors and warnings of epiknot."""

import os
import warnings
from contextvars import ContextVar

__all__ = [
    "ApproximationWarning",
    "ConvergenceError",
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "EpiknotError",
    "EpiknotWarning",
    "FormulaError",
    "OptionError",
    "SizeError",
    "StatisticalWarning",
]


class EpiknotError(Exception):
    """The base of every error that epiknot raises."""


class DataError(EpiknotError, ValueError):
    """The data cannot support the analysis."""


class SizeError(DataError):
    """The job is past a stated limit of size."""


class FormulaError(EpiknotError, ValueError):
    """A formula cannot be read or evaluated."""


class OptionError(EpiknotError, ValueError):
    """An argument has a value that is not allowed."""


class ConvergenceError(EpiknotError, RuntimeError):
    """A fit did not converge."""


class EpiknotWarning(UserWarning):
    """The base of every warning that epiknot gives."""


class DataWarning(EpiknotWarning):
    """Some rows or series were left out or changed."""


class ConvergenceWarning(EpiknotWarning):
    """An optimiser or sampler did not meet its convergence criterion."""


class ApproximationWarning(EpiknotWarning):
    """A numerical approximation may be too coarse."""


class StatisticalWarning(EpiknotWarning):
    """The result is computed correctly, but the data say little about part of it."""


collected: ContextVar[list[tuple[str, type[EpiknotWarning]]] | None] = ContextVar("collected", default=None)
"""The list in which a worker collects its warnings, so that the calling process can issue them."""


def warn(message: str, category: type[EpiknotWarning]) -> None:
    """Warn, pointing at the first caller outside epiknot."""
    if (pending_warnings := collected.get()) is not None:
        pending_warnings.append((message, category))
        return
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))
