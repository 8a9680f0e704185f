"""Models whose dense part spans several tiles of the factorisation: their values, and interrupting them."""

import signal
import sys

import numpy as np
import pandas as pd
import pytest

import epiknot as ek
from epiknot._core.additive import Posterior
from epiknot.additive.posterior import PrecisionMatrix
from epiknot.progress import Progress


def build_dense_precision(matrix):
    """The argument of ``Posterior`` for a matrix with no sparse part."""
    return PrecisionMatrix(np.arange(len(matrix)), np.zeros(0, dtype=np.int64), matrix.ravel())


def test_a_posterior_of_several_tiles_equals_dense_algebra():
    rng, size = np.random.default_rng(0), 2100
    root, diagonal = rng.normal(size=(size, 5)), rng.uniform(1, 2, size)
    scaled = root / diagonal[:, None]
    expected = np.diag(1 / diagonal) - scaled @ np.linalg.solve(np.eye(5) + root.T @ scaled, scaled.T)
    posterior = Posterior(build_dense_precision(np.diag(diagonal) + root @ root.T))
    rows, columns = rng.integers(0, size, (2, 5000))
    vector = rng.normal(size=size)

    np.testing.assert_allclose(posterior.get_covariances(rows, columns), expected[rows, columns], atol=1e-12)
    np.testing.assert_allclose(posterior.solve(vector), expected @ vector, atol=1e-10)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_stops_a_factorisation_and_leaves_the_library_usable(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    precision = build_dense_precision(np.eye(4000))
    # The progress bar is shown only while a kernel is being watched for signals.
    monkeypatch.setattr(Progress, "show", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        Posterior(precision)
    monkeypatch.undo()

    fit = ek.gamlss("y ~ 1", pd.DataFrame({"y": [1.0, 2.0, 6.0]}))
    assert fit.tidy().estimate.iloc[0] == pytest.approx(3)
