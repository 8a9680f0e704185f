"""A progress bar for long work in a terminal or notebook; silent anywhere else."""

import sys
import time
from typing import Any

_QUIET_SECONDS = 1.0


class Progress:
    """Appears once the work has lasted a second, and leaves no trace when closed."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._started = time.monotonic()
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        """Report ``done`` steps out of ``total``, which is 0 when unknown."""
        if self._bar is None:
            if time.monotonic() - self._started < _QUIET_SECONDS or not _is_interactive():
                return
            from tqdm import tqdm

            layout = (
                "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else "{desc}: {elapsed}"
            )
            self._bar = tqdm(
                desc=self._label, initial=done, total=total, leave=False, bar_format=layout, miniters=0
            )
        self._bar.total = max(total, done) if total else None
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_interactive() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
