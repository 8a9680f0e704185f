"""The default candidates for censored values, and integer ages with integer bounds."""

import numpy as np
import pandas as pd
import pytest

import epiknot as ek
from epiknot.imputation.rounding import estimate_overlaps


def simulate_ages(row_count, age_range, mean, sd):
    """Return synthetic ages at the last birthday, at the interview and at an onset that may not have occurred."""
    rng = np.random.default_rng(1)
    age, onset = rng.uniform(*age_range, row_count), rng.normal(mean, sd, row_count)
    return pd.DataFrame({"age": np.floor(age), "onset": np.where(onset <= age, np.floor(onset), np.nan)})


def compute_overlap(y, lower):
    y, lower = np.asarray(y), np.asarray(lower)
    return estimate_overlaps(y, (lower, np.full(len(y), np.inf)), np.ones(len(y), dtype=bool))[0].max()


def test_integer_ages_with_a_small_sd_have_no_false_trend():
    data = simulate_ages(20_000, (10, 20), 13, 1.3)
    imputed = ek.impute("onset ~ age", data, lower="age", family="normal", m=10, rng=1)
    assert np.mean([np.polyfit(data.age, frame.onset, 1)[0] for frame in imputed]) == pytest.approx(
        0, abs=0.015
    )


def test_overlap_is_continuous_in_the_count_of_values_above_their_bound():
    data = simulate_ages(10_000, (45, 65), 50, 4.5)
    tied_rows = data.index[data.onset == data.age]
    overlaps = [
        compute_overlap(data.onset, data.age - data.index.isin(tied_rows[:count])) for count in range(100)
    ]
    assert overlaps[0] == pytest.approx(0.5)
    assert np.abs(np.diff(overlaps)).max() < 0.01


def test_overlap_is_half_if_observed_rows_have_no_follow_up_time():
    data = simulate_ages(1000, (45, 65), 50, 4.5)
    for bound in (data.age.where(data.onset.isna()), data.onset.fillna(data.age)):
        assert compute_overlap(data.onset, bound) == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
def test_top_coded_lognormal_values_have_about_their_true_mean(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=400)
    full = rng.lognormal(0.6 * x, 0.9)
    imputed = ek.impute("y ~ x", {"x": x, "y": np.where(full < 4, full, np.nan)}, lower=4, rng=1)
    assert imputed.values.mean() == pytest.approx(full[full >= 4].mean(), rel=0.3)
    assert "fisk" not in set(imputed.model.comparison.family)


@pytest.mark.parametrize("decimals", [0, 2])
def test_zeros_do_not_determine_the_tail_above_a_top_code(decimals):
    rng = np.random.default_rng(0)
    full = (rng.lognormal(6, 0.7, 2000) * (rng.random(2000) < 0.5)).round(decimals)
    imputed = ek.impute("y ~ 1", {"y": np.where(full < 800, full, np.nan)}, lower=800, rng=1)
    assert imputed.values.mean() == pytest.approx(full[full >= 800].mean(), rel=0.15)
    assert imputed.model.omitted == {"y is zero": np.count_nonzero(full == 0)}
    assert imputed.model.impute(rng=1).model is imputed.model


@pytest.mark.parametrize("sd", [1e3, 9e3, 1e9])
def test_large_integers_are_imputed_as_integers(sd):
    full = np.rint(np.random.default_rng(0).normal(20 * sd, sd, 1000))
    data = {"y": np.where(full < 21 * sd, full, np.nan)}
    imputed = ek.impute("y ~ 1", data, lower=21 * sd, family=["normal", "gamma"], rng=1)
    assert (imputed.values % 1 == 0).all()
    assert imputed.values.mean() == pytest.approx(full[full >= 21 * sd].mean(), abs=0.15 * sd)
    assert imputed.model.comparison.aic.notna().all()


def test_a_gamlss_raises_for_a_categorical_column_of_numbers():
    data = pd.DataFrame({"y": pd.Categorical([10, 20, 30, 40, None] * 10)})
    with pytest.raises(ek.DataError, match="outside its categories"):
        ek.impute("y ~ 1", data, family="normal")
    with pytest.raises(ek.DataError, match="outside its categories"):
        ek.gamlss("y ~ 1", data).impute()


@pytest.mark.filterwarnings("ignore::epiknot.errors.StatisticalWarning")
def test_top_coded_bilirubin_has_about_its_true_mean(reference_data):
    data = pd.read_csv(reference_data / "real/pbc.csv")
    imputed = ek.impute("y ~ age + albumin", data.assign(y=data.bili.where(data.bili < 6)), lower=6, rng=1)
    assert imputed.values.mean() == pytest.approx(data.bili[data.bili >= 6].mean(), rel=0.2)
