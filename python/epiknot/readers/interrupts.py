"""Ctrl-C during a large read, where one call into Arrow, NumPy or calamine can take many seconds."""

import atexit
import contextvars
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

LARGE_FILE_SIZE = 1 << 22
LARGE_CELL_COUNT = 1 << 20
# A wait without a timeout cannot be interrupted on Windows.
_POLL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 3


def run_interruptibly(function: Callable[[], Any], *, is_large: bool) -> Any:
    """Return ``function()``. If ``is_large``, run it in a thread while the main thread waits for signals.

    After an interrupt that thread stops as soon as its current library call returns.
    """
    if not is_large or threading.current_thread() is not threading.main_thread():
        return function()
    future = Future[Any]()
    is_finished = threading.Event()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        finally:
            is_finished.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run_function], daemon=True)
    try:
        thread.start()
        while not is_finished.wait(_POLL_SECONDS):
            pass
    except BaseException:
        if thread.ident is not None and not is_finished.is_set():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
            )
            # Arrow crashes if the process exits during one of its calls. Only calamine's can outlast the timeout.
            atexit.register(thread.join, _EXIT_TIMEOUT_SECONDS)
        raise
    return future.result()
