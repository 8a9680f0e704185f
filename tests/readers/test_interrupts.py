"""A large read runs in a thread, so that Ctrl-C does not wait for a long library call."""

import signal
import threading

import pandas as pd
import pytest

import epiknot as ek
from epiknot.readers import loading, table
from tests.readers.test_tables import CLEAN, EXPECTED


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "LARGE_FILE_SIZE", 0)
    monkeypatch.setattr(table, "LARGE_CELL_COUNT", 0)
    (tmp_path / "table.csv").write_bytes(CLEAN.encode())
    return tmp_path / "table.csv"


def test_a_large_read_gives_its_result_or_error(path):
    pd.testing.assert_frame_equal(ek.read_table(path), EXPECTED)
    with pytest.raises(ek.DataError, match="no column 'absent'"):
        ek.read_table(path, numbers="absent")


def test_an_interrupt_returns_during_a_blocking_call_and_stops_the_read(path, monkeypatch):
    lock, threads, is_resumed = threading.Lock(), [], threading.Event()

    def block_and_interrupt(*arguments):
        threads.append(threading.current_thread())
        signal.raise_signal(signal.SIGINT)
        lock.acquire(timeout=30)
        is_resumed.set()

    monkeypatch.setattr(loading, "read_sheets", block_and_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with lock, pytest.raises(KeyboardInterrupt):
            ek.read_table(path)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    threads[0].join(30)
    assert not threads[0].is_alive()
    assert not is_resumed.is_set()
