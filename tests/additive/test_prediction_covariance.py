"""The prediction kernels against dense algebra and finite differences."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import epiknot as ek
from epiknot._core.additive import compute_quantile_gradient
from epiknot.additive.prediction import build_prediction_rows
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.families import FAMILIES

WIDE_NAMES = [f"z{index}" for index in range(9)]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 10)), columns=["x", *WIDE_NAMES])
    for name, level_count in {"sex": 2, "region": 12, "school": 60, "rater": 30}.items():
        frame[name] = [f"{name}{level}" for level in rng.integers(0, level_count, len(frame))]
    effects = sum(rng.normal(size=60)[pd.factorize(frame[name])[0]] for name in ("school", "rater"))
    return frame.assign(y=np.sin(frame.x) + effects + rng.normal(size=len(frame)), weight=1 + frame.x.abs())


@pytest.mark.parametrize(
    ("formula", "exclude", "options"),
    [
        ("y ~ s(x, by=sex) + region + sex:z0", [], {}),
        ("y ~ region + " + " + ".join(WIDE_NAMES), [], {"sampling_weights": "weight"}),
        ("y ~ x + region + re(school) + re(rater)", [], {}),
        ("y ~ s(x) + re(school) + re(rater)", ["re(school)", "s(x)"], {}),
    ],
)
def test_row_covariances_equal_dense_algebra(data, formula, exclude, options):
    state = ek.gamlss(formula, data, sigma="~ s(z1) + sex", **options).state
    # Shuffling one factor gives pairs of levels that the fit's sparse inverse does not store.
    new_data = data.assign(rater=data.rater.to_numpy()[::-1])
    rows = build_prediction_rows(state, new_data, ["mu", "sigma"], exclude)
    indices = np.arange(len(state.estimates.coefficients))
    covariance = state.estimates.get_covariance(indices, indices)
    spans = [state.spans[part] for part in rows.parts]
    matrices = [
        np.column_stack([basis.apply(unit) for unit in np.eye(span.stop - span.start)])
        for basis, span in zip(rows.bases, spans, strict=True)
    ]

    actual = state.estimates.compute_row_covariances(rows.bases, [span.start for span in spans])

    for i, j in np.ndindex(2, 2):
        expected = np.sum(matrices[i] @ covariance[spans[i], spans[j]] * matrices[j], axis=1)
        assert_allclose(actual[i, j], expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.discrete])
@pytest.mark.parametrize("probability", [0.001, 0.5, 0.99])
def test_quantile_gradient_equals_finite_differences(name, probability):
    family = FAMILIES[name]
    eta = np.array([[0.7, 1.2], [-1.0, -0.4], [0.9, 1.5]])[: len(family.parameters)]

    def compute_quantile(eta):
        return Distribution(family, list(eta)).quantile(probability)

    steps = 1e-5 * np.eye(len(eta))[:, :, None]
    expected = [(compute_quantile(eta + step) - compute_quantile(eta - step)) / 2e-5 for step in steps]

    actual = compute_quantile_gradient(family.kernel, compute_quantile(eta), list(eta))

    assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)
