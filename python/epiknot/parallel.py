"""How many threads the kernels use, and how independent tasks reach an executor."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar, copy_context
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from epiknot.errors import EpiknotWarning, OptionError, collected, warn
from epiknot.progress import Progress
from epiknot.validation import validate_int

if TYPE_CHECKING:
    from concurrent.futures import Executor

__all__ = ["chunks", "get_threads", "set_threads", "threads"]

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_MAX_THREADS = 1024
_POLL_SECONDS = 0.2
_setting: int | None = None
_override: ContextVar[int | None] = ContextVar("epiknot_threads", default=None)
_chunks: ContextVar[int] = ContextVar("epiknot_chunks", default=64)


def get_threads() -> int:
    """The number of threads that a fit will use. Results never depend on it.

    In order of precedence: :func:`threads`, :func:`set_threads`, the environment variable
    ``EPIKNOT_NUM_THREADS``, and the number of cores open to this process.
    """
    if count := _override.get() or _setting:
        return count
    if text := os.environ.get("EPIKNOT_NUM_THREADS", "").strip():
        return validate_int("EPIKNOT_NUM_THREADS", int(text) if text.isdecimal() else text, 1, _MAX_THREADS)
    return os.process_cpu_count() or 1


def set_threads(count: int | None) -> None:
    """Set the number of threads for the whole process; ``None`` restores the default."""
    global _setting
    _setting = None if count is None else validate_int("count", count, 1, _MAX_THREADS)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Use ``count`` threads inside a ``with`` block."""
    token = _override.set(validate_int("count", count, 1, _MAX_THREADS))
    try:
        yield
    finally:
        _override.reset(token)


@contextmanager
def chunks(count: int) -> Iterator[None]:
    """Inside a ``with`` block, split the work for an ``executor=`` into at most ``count`` tasks, not 64.

    Results never depend on it. Use a few times the number of workers.
    """
    token = _chunks.set(validate_int("count", count, 1))
    try:
        yield
    finally:
        _chunks.reset(token)


def count_chunks(tasks: int) -> int:
    """Return the number of chunks into which ``tasks`` tasks are split for an executor."""
    return min(tasks, _chunks.get())


def map_tasks[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Sequence[Task], label: str, worker_count: int = 1
) -> list[Outcome]:
    """Return ``function(task)`` for each task, in order, with a progress bar called ``label``.

    With several workers, each task runs on a thread, in a copy of the caller's context.
    """
    from concurrent.futures import ThreadPoolExecutor

    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        progress = stack.enter_context(closing(Progress(label)))
        pending: Iterator[Outcome] = map(function, tasks)
        if worker_count > 1 and len(tasks) > 1:
            pool = ThreadPoolExecutor(worker_count)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            futures = [pool.submit(copy_context().run, function, task) for task in tasks]
            pending = (future.result() for future in futures)
        for outcome in pending:
            outcomes.append(outcome)
            progress.show(len(outcomes), len(tasks))
    return outcomes


def map_chunks[Shared, Task, Outcome](
    work: Callable[[Shared, Sequence[Task]], Sequence[Outcome]],
    shared: Shared,
    tasks: Sequence[Task],
    executor: Executor | None,
) -> list[Outcome]:
    """One outcome per task, in order, from calls of ``work(shared, some_tasks)``.

    Without an executor that is one call, which may use every thread. With one, the tasks go out in
    chunks on one thread each, and a chunk may run twice, so each task must carry its own seed.
    """
    if executor is None:
        with limit_blas_threads():
            return list(work(shared, tasks))
    from concurrent.futures import Executor, wait

    if not isinstance(executor, Executor):
        raise OptionError(
            f"executor={executor!r} must be a concurrent.futures.Executor. For Dask, pass client.get_executor()."
        )
    job, count, futures = _LazyPickle((work, shared)), count_chunks(len(tasks)), []
    outcomes: list[Outcome] = []
    progress = Progress("Chunks")
    try:
        # Only the thread that set a BLAS limit can lift it, so this one holds it for an executor's threads.
        with limit_blas_threads():
            for number in range(count):
                chunk = tasks[number * len(tasks) // count : (number + 1) * len(tasks) // count]
                futures.append(executor.submit(_run_chunk, job, _LazyPickle(chunk)))
            for future in futures:
                while not (future.done() or wait([future], _POLL_SECONDS).done):
                    progress.show(sum(other.done() for other in futures), count)
                chunk_outcomes, warnings = future.result().get_value()
                outcomes += chunk_outcomes
                for message, category in warnings:
                    warn(message, category)
    finally:
        progress.close()
        for future in futures:
            future.cancel()
    return outcomes


class _BlasLimit:
    """Holds BLAS to one thread while any call needs that: the setting is one for the whole process.

    BLAS rounds differently on several threads, so the limit also keeps local and remote results identical.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        libraries = _find_threaded_libraries(len(sys.modules))
        with self._lock:
            if self._users == 0:
                self._limit = libraries.limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._limit.restore_original_limits()


@lru_cache(maxsize=1)
def _find_threaded_libraries(modules: int) -> Any:
    """Return the thread-pool controller. A scan takes milliseconds, so it repeats only after an import."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


limit_blas_threads = _BlasLimit()


class _LazyPickle:
    """A value that is pickled once, and only if it leaves the process.

    cloudpickle carries lambdas and a notebook's functions, which the standard executors cannot.
    """

    def __init__(self, value: Any, packed: bytes | None = None) -> None:
        self._value, self._packed = value, packed
        self._is_deserialised = packed is not None

    def get_value(self) -> Any:
        return pickle.loads(self._packed) if self._is_deserialised and self._packed else self._value

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packed is None:
            import cloudpickle

            try:
                self._packed = cloudpickle.dumps(self._value)
            except (TypeError, pickle.PicklingError) as error:
                raise OptionError(
                    f"The work cannot pass between processes: {error}. Open files and connections inside your "
                    "function and return plain results, or use a ThreadPoolExecutor."
                ) from error
        return _LazyPickle, (None, self._packed)


def _run_chunk(job: _LazyPickle, tasks: _LazyPickle) -> _LazyPickle:
    work, shared = job.get_value()
    warnings: list[tuple[str, type[EpiknotWarning]]] = []
    token = collected.set(warnings)
    try:
        with threads(1), limit_blas_threads():
            return _LazyPickle((list(work(shared, tasks.get_value())), warnings))
    finally:
        collected.reset(token)
