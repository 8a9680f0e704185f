import os
import signal
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

matplotlib.use("Agg")
# A process started in the background inherits an ignored SIGINT, which the tests of Ctrl-C need.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws literals from the project modules imported so far, so a seeded test's examples would depend on
# which tests a worker ran before it. There is no setting for that.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session")
def reference_data():
    """The directory of other people's data and the peers' results on them."""
    directory = os.environ.get("EPIKNOT_REFERENCE_DATA")
    if not directory:
        pytest.skip("needs data that may not be shipped: set EPIKNOT_REFERENCE_DATA to their directory")
    return Path(directory)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
