"""Sorts and factorisations of millions of visits, which NumPy runs for seconds without checking for Ctrl-C."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from threading import Thread
from typing import Any

import numpy as np

from epiknot.frames import IndexArray

_MAX_INLINE_SIZE = 100_000
_POLL_SECONDS = 0.05


def call_interruptibly[Value](function: Callable[..., Value], array: Any, **options: Any) -> Value:
    """Return ``function(array, **options)``, which must release the GIL and have no side effects.

    For a large ``array`` it runs in a daemon thread. After Ctrl-C that thread finishes and its result is discarded.
    """
    if np.size(array[0] if isinstance(array, tuple) else array) <= _MAX_INLINE_SIZE:
        return function(array, **options)
    future = Future[Value]()

    def set_result() -> None:
        try:
            future.set_result(function(array, **options))
        except Exception as error:
            future.set_exception(error)

    Thread(target=set_result, daemon=True, context=copy_context()).start()
    while not wait([future], _POLL_SECONDS).done:
        pass
    return future.result()


def sort_indices(*keys: Any) -> IndexArray:
    """Return the indices of a stable sort by ``keys``, the last of which is primary, as in ``numpy.lexsort``."""
    return call_interruptibly(np.lexsort, keys)
