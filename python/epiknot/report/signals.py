"""Deferral of termination signals around a critical section."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


@contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver Ctrl-C and termination signals to their own handlers after the block.

    Only the main thread can set handlers, so in any other this does nothing.
    """
    received: set[int] = set()

    def raise_received() -> None:
        with ExitStack() as pending:
            for number in received:
                pending.callback(signal.raise_signal, number)

    with ExitStack() as stack:
        stack.callback(raise_received)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # None is a handler that was installed outside Python and cannot be restored.
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: received.add(number))
        yield
