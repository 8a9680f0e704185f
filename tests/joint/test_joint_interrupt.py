import signal
from threading import Event

import numpy as np
import pytest

from epiknot.joint.interruptible import call_interruptibly, sort_indices


def test_ctrl_c_does_not_wait_for_a_large_array_operation():
    released, finished = Event(), Event()

    def block_until_released(array):
        signal.raise_signal(signal.SIGINT)
        released.wait(60)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        call_interruptibly(block_until_released, np.zeros(200_000))
    assert not finished.is_set()
    released.set()


def test_results_and_errors_come_back_from_the_thread():
    keys = np.random.default_rng(0).integers(50, size=(2, 200_000))
    np.testing.assert_array_equal(sort_indices(*keys), np.lexsort(keys))
    with pytest.raises(np.linalg.LinAlgError):
        call_interruptibly(np.linalg.qr, keys[0])
