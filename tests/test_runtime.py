"""Threads, Ctrl-C, the progress bar and imports, as every kernel shares them."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import epiknot as ek
from epiknot import progress

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")


def simulate_series(n):
    return {"x": np.arange(n), "y": np.random.default_rng(0).uniform(1, 2, n)}


def run_long_fit():
    ek.joinpoint("y ~ x", simulate_series(100), selection="permutation", permutations=300_000)


@posix
def test_ctrl_c_stops_a_kernel_and_leaves_the_library_usable(request):
    # A process started in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    ek.joinpoint("y ~ x", simulate_series(12))
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run_long_fit()
    assert ek.joinpoint("y ~ x", simulate_series(12)).nobs == 12


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_shows_only_in_a_terminal(capsys, monkeypatch, terminal):
    show = progress.Progress.show

    def show_then_stop(self, done, total):
        show(self, done, total)
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress.Progress, "show", show_then_stop)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with pytest.raises(KeyboardInterrupt):
        run_long_fit()
    output = capsys.readouterr().err
    assert "Joinpoint:" in output if terminal else output == ""


def test_the_thread_count_has_an_order_of_precedence(monkeypatch):
    monkeypatch.setenv("EPIKNOT_NUM_THREADS", "5")
    assert ek.get_threads() == 5
    ek.set_threads(4)
    try:
        with ek.threads(3):
            assert ek.get_threads() == 3
        assert ek.get_threads() == 4
    finally:
        ek.set_threads(None)
    monkeypatch.setenv("EPIKNOT_NUM_THREADS", "many")
    with pytest.raises(ek.OptionError, match="EPIKNOT_NUM_THREADS='many'"):
        ek.get_threads()


def test_importing_the_package_loads_no_heavy_library():
    code = (
        "import sys, epiknot; epiknot.DataError; print({'numpy', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
    )


def test_every_public_name_exists_and_is_documented():
    assert [name for name in ek.__all__ if not getattr(ek, name).__doc__] == []
