"""The default intervals of long series, of covariates between groups, and of predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import epiknot as ek
from benchmarks.trend_data import long_series

MODELS = {
    "normal": ("y ~ x", {}),
    "random intercept": ("repeated ~ x + z", {"groups": "site"}),
    "poisson": ("count ~ x + z + sex + sex:x", {"family": "poisson", "exposure": "pop"}),
    "clustered": ("count ~ x + z + sex", {"family": "poisson", "exposure": "pop", "groups": "site"}),
}


@pytest.mark.parametrize(("formula", "options"), MODELS.values(), ids=MODELS)
def test_resampled_sums_give_the_delta_intervals_when_knots_are_sharp(formula, options):
    fit = ek.segmented(formula, long_series(20_000), n_knots=3, resamples=1999, **options)
    drawn, delta = fit.segments(), fit.segments(ci="parametric")
    # A width from 1,999 resamples has a relative error of 2%, and the correction for bias only adds to it.
    np.testing.assert_allclose(drawn.upper - drawn.lower, delta.upper - delta.lower, rtol=0.12)


@pytest.mark.parametrize("rows", [40, 2000])
def test_a_weak_knot_is_covered_by_default(rows):
    rng, count = np.random.default_rng(1), 200
    x = np.tile(np.linspace(0, 1, rows), count)
    y = 40 / np.sqrt(rows) * np.maximum(x - 0.5, 0) + rng.normal(size=len(x))
    data = pd.DataFrame({"series": np.arange(len(x)) // rows, "x": x, "y": y})
    knots = ek.segmented("y ~ x", data, by="series", n_knots=1, resamples=399).tidy().query("part == 'knot'")
    assert ((knots.lower <= 0.5) & (knots.upper >= 0.5)).mean() > 0.95 - 3 * np.sqrt(0.05 * 0.95 / count)


def test_a_covariate_of_the_groups_gets_the_t_test_of_their_means():
    rng = np.random.default_rng(2)
    site, year = np.divmod(np.arange(8 * 12), 12)
    data = pd.DataFrame({"site": site, "year": year, "treated": site % 2})
    data["y"] = 0.1 * year + rng.normal(size=8)[site] + rng.normal(0, 0.2, len(data))
    row = ek.segmented("y ~ year + treated", data, groups="site", n_knots=0).tidy().iloc[-1]
    means = data.groupby("site").y.mean()
    test = stats.ttest_ind(means[1::2], means[::2])
    assert [row.lower, row.upper, row.p_value] == pytest.approx(
        [*test.confidence_interval(), test.pvalue], rel=1e-5
    )


def test_few_values_of_x_give_a_random_intercept_the_fit_of_many():
    data = long_series(4000).assign(x=lambda frame: frame.x.round())
    apart = data.assign(x=data.x + 1e-9 * np.random.default_rng(0).uniform(size=len(data)))
    tied, untied = (
        ek.segmented("repeated ~ x + z", rows, groups="site", n_knots=3) for rows in (data, apart)
    )
    assert tied.loglik == pytest.approx(untied.loglik, abs=1e-4)
    np.testing.assert_allclose(tied.knots, untied.knots, atol=1e-4)


def test_a_band_covers_a_weak_broken_line():
    rng, count, rows = np.random.default_rng(3), 2000, 30
    x = np.tile(np.arange(rows), count)
    truth = np.exp(0.035 * np.maximum(x - 15, 0))
    data = pd.DataFrame(
        {"series": np.arange(len(x)) // rows, "x": x, "y": truth * rng.lognormal(0, 0.1, len(x))}
    )
    band = ek.segmented("log(y) ~ x", data, by="series", n_knots=1).predict()
    assert 0.94 < ((band.lower <= truth) & (truth <= band.upper)).mean() < 0.97


@pytest.mark.parametrize(("noise", "noted"), [(0, False), (0.1, True)])
def test_a_summary_says_when_counts_are_overdispersed(noise, noted):
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"year": np.arange(40), "deaths": rng.poisson(2000 * rng.lognormal(0, noise, 40))})
    assert ("quasipoisson" in repr(ek.segmented("deaths ~ year", data, family="poisson"))) == noted
