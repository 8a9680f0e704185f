"""Penalised terms give the right fit however large or small their variance is beside the residual variance."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import epiknot as ek
from benchmarks.calibration import variance_ratios as sweep


def simulate_groups(group_sizes, group_sd, seed):
    """``x`` varies within groups and ``z`` only between them."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(group_sizes)), group_sizes)
    z, effect = rng.normal(size=(2, len(group_sizes)))[:, group]
    data = pd.DataFrame({"group": group, "x": rng.uniform(0, 10, len(group)), "z": z})
    return data.assign(y=0.5 * data.x + z + group_sd * effect + rng.normal(size=len(group)))


def fit_mixed_model(y, design, covariance):
    """The REML estimates of sigma and the coefficients, where Var(y) = sigma^2 (I + ratio * covariance)."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    y, design = eigenvectors.T @ y, eigenvectors.T @ design
    residual_df = len(y) - design.shape[1]

    def evaluate(log_ratio):
        scales = np.sqrt(1 + np.exp(log_ratio) * np.maximum(eigenvalues, 0))
        whitened = design / scales[:, None]
        coefficients, (rss,), *_ = np.linalg.lstsq(whitened, y / scales)
        deviance = (
            residual_df * np.log(rss) + 2 * np.log(scales).sum() + np.linalg.slogdet(whitened.T @ whitened)[1]
        )
        return deviance, np.sqrt(rss / residual_df), coefficients

    best = optimize.minimize_scalar(lambda log_ratio: evaluate(log_ratio)[0], bounds=(-12, 20))
    return evaluate(best.x)[1:]


def assert_equals_mixed_model(fit, data, design, covariance):
    expected_sigma, expected_coefficients = fit_mixed_model(data.y.to_numpy(), design, covariance)
    table = fit.tidy().iloc[: design.shape[1]]
    # Unlike REML, the fit's sigma does not discount the degree of freedom of each covariate.
    assert fit.parameters().sigma.iloc[0] == pytest.approx(expected_sigma, rel=0.02)
    assert np.abs((table.estimate - expected_coefficients) / table.se).max() < 0.05


def test_sigma_is_the_within_group_sd_when_groups_differ_by_seven_sds():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(200), 5)
    data = pd.DataFrame({"group": group, "x": rng.uniform(0, 10, 1000)})
    data["y"] = 0.5 * data.x + 7 * rng.normal(size=200)[group] + rng.normal(size=1000)
    within = data[["x", "y"]] - data.groupby("group").transform("mean")
    slope = within.x @ within.y / (within.x @ within.x)
    expected_sigma = np.sqrt(((within.y - slope * within.x) ** 2).sum() / 799)

    fit = ek.gamlss("y ~ x + re(group)", data)

    assert fit.parameters().sigma.iloc[0] == pytest.approx(expected_sigma, rel=0.002)


@pytest.mark.parametrize("group_sd", [0.1, 1, 4, 10, 100, 1000])
@pytest.mark.parametrize(
    "group_sizes",
    [[5] * 60, [2] * 150, [12] * 10, [1] * 300 + [3] * 20],
    ids=["balanced", "pairs", "few groups", "mostly single rows"],
)
def test_random_intercepts_equal_the_mixed_model_with_a_group_level_covariate(group_sizes, group_sd):
    data = simulate_groups(group_sizes, group_sd, seed=1)
    fit = ek.gamlss("y ~ x + z + re(group)", data)
    group = data.group.to_numpy()
    assert_equals_mixed_model(
        fit, data, data.assign(one=1)[["one", "x", "z"]].to_numpy(), group[:, None] == group
    )


@pytest.mark.parametrize("group_sd", [1, 100])
def test_groups_nested_in_a_wide_factor_equal_the_mixed_model(group_sd):
    data = simulate_groups([4] * 120, group_sd, seed=2)
    data["region"] = pd.Categorical(data.group // 4)
    fit = ek.gamlss("y ~ region + re(group)", data)
    design = np.column_stack([np.ones(len(data)), np.eye(30)[data.group // 4][:, 1:]])
    group = data.group.to_numpy()
    assert_equals_mixed_model(fit, data, design, group[:, None] == group)


@pytest.mark.parametrize("seed", range(10))
def test_multiples_of_group_constant_shifts_do_not_change_sigma(seed):
    """Once groups differ greatly, only the variation within them determines sigma."""
    rng = np.random.default_rng(seed)
    data = simulate_groups(rng.integers(1, 7, rng.integers(15, 80)), 1, seed)
    shift = rng.normal(size=data.group.max() + 1)[data.group]
    first, second = (
        ek.gamlss("y ~ x + z + re(group)", data.assign(y=data.y + scale * shift)).parameters().sigma.iloc[0]
        for scale in 10 ** rng.uniform(1.5, 3.5, 2)
    )
    assert first == pytest.approx(second, rel=0.002)


CASES = [
    *(case for case in sweep.list_cases("gamlss") if case.family == "normal" or case.ratio == 10_000),
    *(
        case
        for case in sweep.list_cases("copula_selection")
        if (case.family, case.ratio) == ("normal", 10_000)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_penalised_terms_agree_with_r_and_the_truth(case):
    from_truth, from_peer = sweep.measure_distances(case)
    assert sweep.is_acceptable(from_truth, from_peer), (from_truth, from_peer)
