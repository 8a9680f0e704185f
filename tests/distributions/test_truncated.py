import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import epiknot as ek
from epiknot.distributions.families import FAMILIES, get_family
from epiknot.reference import truncated as reference

TYPICAL_PARAMETERS = {
    "normal": {"mu": 50.0, "sigma": 5.0},
    "lognormal": {"mu": 3.9, "sigma": 0.1},
    "logistic": {"mu": 50.0, "sigma": 3.0},
    "gumbel_min": {"mu": 51.0, "sigma": 3.9},
    "gumbel_max": {"mu": 48.0, "sigma": 3.9},
    "weibull": {"mu": 51.6, "sigma": 13.0},
    "gamma": {"mu": 50.0, "sigma": 0.3},
    "inverse_gaussian": {"mu": 50.0, "sigma": 0.03},
    "student_t": {"mu": 50.0, "sigma": 4.0, "nu": 4.5},
    "bccg": {"mu": 50.0, "sigma": 0.2, "nu": 2.0},
    "fisk": {"mu": 50.0, "sigma": 12.0},
    "dagum": {"mu": 50.0, "sigma": 12.0, "nu": 0.6},
    "singh_maddala": {"mu": 50.0, "sigma": 9.0, "nu": 2.5},
    "beta": {"mu": 0.3, "sigma": 0.25},
}
EXTREME_PARAMETERS = [
    ("gamma", {"mu": 2.0, "sigma": 4.0}),
    ("gamma", {"mu": 2.0, "sigma": 0.01}),
    ("gamma", {"mu": 2.0, "sigma": 0.002}),
    ("inverse_gaussian", {"mu": 2.0, "sigma": 30.0}),
    ("student_t", {"mu": 0.0, "sigma": 1.0, "nu": 0.3}),
    ("student_t", {"mu": 0.0, "sigma": 1.0, "nu": 1e9}),
    ("bccg", {"mu": 3.0, "sigma": 0.7, "nu": -1.5}),
    ("bccg", {"mu": 3.0, "sigma": 0.7, "nu": 0.0}),
    ("beta", {"mu": 0.3, "sigma": 0.7}),
    ("beta", {"mu": 0.3, "sigma": 0.001}),
    ("beta", {"mu": 1e-4, "sigma": 0.01}),
    ("singh_maddala", {"mu": 5.0, "sigma": 40.0, "nu": 0.02}),
]
CONTINUOUS = tuple(name for name, family in FAMILIES.items() if not family.discrete)
PROBABILITIES = np.array([0.001, 0.1, 0.5, 0.9, 0.999])


def test_every_continuous_family_is_covered():
    assert set(TYPICAL_PARAMETERS) == set(CONTINUOUS)


@pytest.mark.parametrize(("family", "parameters"), [*TYPICAL_PARAMETERS.items(), *EXTREME_PARAMETERS])
@pytest.mark.parametrize("count", [50, 9000], ids=["solved", "tabulated"])
def test_draws_equal_the_reference_on_the_same_uniforms(family, parameters, count):
    distribution = reference.distribution(family, **parameters)
    count = min(count, 3000) if family == "inverse_gaussian" else count  # its table starts sooner
    probabilities = np.sort(np.random.default_rng(0).uniform(0.01, 0.99, (2, count)), axis=0)
    lower, upper = distribution.ppf(probabilities)
    lower[::3], upper[1::3] = -np.inf, np.inf
    actual = ek.sample_truncated(family, **parameters, lower=lower, upper=upper, rng=np.random.default_rng(1))
    expected = reference.truncated_quantile(
        family, np.random.default_rng(1).random(count), lower, upper, **parameters
    )
    np.testing.assert_allclose(distribution.cdf(actual), distribution.cdf(expected), atol=2e-9, rtol=0)


@pytest.mark.parametrize("family", TYPICAL_PARAMETERS)
def test_parameters_may_differ_in_every_cell(family):
    rng = np.random.default_rng(2)
    parameters = {
        name: value * rng.uniform(0.7, 1.3, (3, 200)) for name, value in TYPICAL_PARAMETERS[family].items()
    }
    lower, p = reference.distribution(family, **parameters).ppf(0.4), rng.random((3, 200))
    actual = ek.truncated_quantile(family, p, **parameters, lower=lower)
    np.testing.assert_allclose(
        actual, reference.truncated_quantile(family, p, lower, **parameters), rtol=1e-9
    )


def compute_exact_tail(family, x, upper, mu, sigma, nu=None):
    """The probability beyond x, up to a constant, in high precision."""
    x, mu, sigma = mp.mpf(float(x)), mp.mpf(mu), mp.mpf(sigma)
    sign, z = (-1 if upper else 1), (x - mu) / sigma

    def hazard(cumulative, mirrored=False):
        return mp.exp(-cumulative) if upper != mirrored else -mp.expm1(-cumulative)

    def gamma():
        a, y = sigma**-2, x / (mu * sigma**2)
        return mp.gammainc(a, y, mp.inf) if upper else mp.gammainc(a, 0, y)

    def wald():
        root = 1 / (sigma * mp.sqrt(x))
        extra = mp.exp(2 / (mu * sigma**2)) * mp.ncdf(-root * (x / mu + 1))
        return mp.ncdf(sign * root * (x / mu - 1)) + sign * extra

    def student():
        half = mp.betainc(nu / 2, 0.5, 0, nu / (nu + z * z), regularized=True) / 2
        return half if sign * z < 0 else 1 - half

    def beta():
        a, b = mu * (sigma**-2 - 1), (1 - mu) * (sigma**-2 - 1)
        return mp.betainc(b, a, 0, 1 - x) if upper else mp.betainc(a, b, 0, x)

    return {
        "normal": lambda: mp.ncdf(sign * z),
        "lognormal": lambda: mp.ncdf(sign * (mp.log(x) - mu) / sigma),
        "logistic": lambda: hazard(mp.log1p(mp.exp(z))),
        "gumbel_min": lambda: hazard(mp.exp(z)),
        "gumbel_max": lambda: hazard(mp.exp(-z), mirrored=True),
        "weibull": lambda: hazard((x / mu) ** sigma),
        "gamma": gamma,
        "inverse_gaussian": wald,
        "student_t": student,
        "bccg": lambda: (
            mp.ncdf(sign * ((x / mu) ** nu - 1) / (nu * sigma)) - (0 if upper else mp.ncdf(-1 / (nu * sigma)))
        ),
        "fisk": lambda: hazard(mp.log1p((x / mu) ** sigma)),
        "dagum": lambda: hazard(nu * mp.log1p((x / mu) ** -sigma), mirrored=True),
        "singh_maddala": lambda: hazard(nu * mp.log1p((x / mu) ** sigma)),
        "beta": beta,
    }[family]()


# Bounds with everything drawn above them, then bounds with everything drawn below.
FAR_BOUNDS = {
    "normal": ([100, 260, 1e4, 2e5], [-200, -2e5]),
    "lognormal": ([150, 1e4, 1e80], [1, 1e-80]),
    "logistic": ([200, 3e3, 1e7], [-3e3, -1e7]),
    "gumbel_min": ([69, 80, 100, 125], [-100, -5e3]),
    "gumbel_max": ([300, 5e3], [25, 10, -25]),
    "weibull": ([69, 80, 90, 150, 220], [1, 1e-40]),
    "gamma": ([300, 1e4, 1e9], [1, 1e-50]),
    "inverse_gaussian": ([300, 1e4, 1e7, 1e9], [5, 0.1, 1e-6]),
    "student_t": ([1e3, 1e30, 1e200], [-1e5, -1e200]),
    "bccg": ([120, 300, 5e3], [3, 1e-2, 1e-12]),
    "fisk": ([500, 1e60], [2, 1e-60]),
    "dagum": ([500, 1e60], [2, 1e-60]),
    "singh_maddala": ([500, 1e60], [2, 1e-60]),
    "beta": ([0.99, 1 - 1e-6], [1e-3, 1e-100]),
}
FAR_CASES = [
    (family, side, bound)
    for family, sides in FAR_BOUNDS.items()
    for side, bounds in zip(("lower", "upper"), sides, strict=True)
    for bound in bounds
]


@pytest.mark.parametrize(("family", "side", "bound"), FAR_CASES)
def test_far_tails_are_exact_and_pass_a_distribution_test(family, side, bound):
    parameters, above = TYPICAL_PARAMETERS[family], side == "lower"

    @np.vectorize
    def truncated_cdf(x):
        with mp.workdps(60):
            beyond = float(
                compute_exact_tail(family, x, above, **parameters)
                / compute_exact_tail(family, bound, above, **parameters)
            )
        return 1 - beyond if above else beyond

    # The spacing of floats limits the accuracy when the tail's width is 1e-9 of the bound.
    quantiles = ek.truncated_quantile(family, PROBABILITIES, **parameters, **{side: bound})
    np.testing.assert_allclose(truncated_cdf(quantiles), PROBABILITIES, atol=1e-6, rtol=0)
    draws = ek.sample_truncated(family, **parameters, **{side: bound}, size=3000, rng=5)
    assert np.isfinite(draws).all()
    assert ((draws > bound) if above else (draws < bound)).all()
    assert len(np.unique(draws)) > 2980
    deciles = ek.truncated_quantile(family, np.arange(1, 10) / 10, **parameters, **{side: bound})
    expected = 3000 * np.diff([0, *truncated_cdf(deciles), 1])
    assert (
        stats.chisquare(np.bincount(np.searchsorted(deciles, draws), minlength=10), expected).pvalue > 0.001
    )


@pytest.mark.parametrize("family", TYPICAL_PARAMETERS)
@pytest.mark.parametrize("width", [1e-3, 1e-5, 1e-7, 1e-9])
def test_narrow_intervals_are_exact(family, width):
    parameters = TYPICAL_PARAMETERS[family]
    for lower in reference.distribution(family, **parameters).ppf([1e-4, 0.5, 1 - 1e-9]):
        upper = lower + abs(lower) * width
        quantiles = ek.truncated_quantile(family, PROBABILITIES, **parameters, lower=lower, upper=upper)
        with mp.workdps(50):
            first, *inner, last = (
                compute_exact_tail(family, x, True, **parameters) for x in (lower, *quantiles, upper)
            )
            probabilities = [float((first - tail) / (first - last)) for tail in inner]
        np.testing.assert_allclose(probabilities, PROBABILITIES, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("family", "mu", "mean"), [("normal", -1e9, 1e-9), ("gumbel_min", -40.0, np.exp(-40.0))]
)
def test_offsets_far_smaller_than_the_location_keep_their_digits(family, mu, mean):
    draws = ek.sample_truncated(family, mu=mu, sigma=1, lower=0, size=2000, rng=1)
    assert stats.kstest(draws / mean, "expon").pvalue > 0.001


@settings(max_examples=400)
@given(
    family=st.sampled_from(CONTINUOUS),
    powers=st.tuples(*[st.floats(-6, 6)] * 3),
    bounds=st.tuples(*[st.floats(-1e300, 1e300) | st.floats(0, 1) | st.floats(0, 100)] * 2),
)
def test_quantiles_are_finite_inside_the_bounds_and_in_order(family, powers, bounds):
    parameters = {name: 10**power for name, power in zip(TYPICAL_PARAMETERS[family], powers, strict=False)}
    if family == "beta":
        parameters = {name: value / (1 + value) for name, value in parameters.items()}
    if family == "lognormal":
        parameters["mu"] = powers[0]
    (lower, upper), (minimum, maximum) = sorted(bounds), get_family(family).support
    if lower >= maximum or upper <= minimum:
        with pytest.raises(ek.DataError, match="nothing to draw"):
            ek.sample_truncated(family, **parameters, lower=lower, upper=upper)
        return
    values = ek.truncated_quantile(family, PROBABILITIES, **parameters, lower=lower, upper=upper)
    assert np.isfinite(values).all()
    assert ((values >= lower) & (values <= upper)).all()
    assert (values[1:] >= values[:-1] - 1e-9 * np.abs(values[1:])).all()


@pytest.mark.parametrize(
    ("mu", "lower", "size"),
    [
        ((), (), None),
        ((), (), 700),
        ((7,), (), (101, 7)),
        ((4, 1), (300,), None),
        ((1, 3), (2, 1, 1), (5, 2, 4, 3)),
        ((), (), 300_001),
        ((0,), (), (3, 0)),
    ],
)
def test_arguments_broadcast_and_the_generator_moves_one_step_a_draw(mu, lower, size):
    rng, reference_rng = np.random.default_rng(3), np.random.default_rng(3)
    mu, lower = np.random.default_rng(4).uniform(0, 1, mu), np.random.default_rng(5).uniform(0, 1, lower)
    actual = ek.sample_truncated("logistic", mu=mu, sigma=2, lower=lower, size=size, rng=rng)
    p = reference_rng.random(np.broadcast_shapes(mu.shape, lower.shape) if size is None else size)
    assert actual.shape == p.shape
    np.testing.assert_allclose(
        actual, reference.truncated_quantile("logistic", p, lower, mu=mu, sigma=2), atol=1e-7
    )
    assert rng.random() == reference_rng.random()


@pytest.mark.parametrize("source", [np.random.PCG64, np.random.MT19937])
def test_many_draws_equal_quantiles_of_generator_random(source):
    rng, reference_rng = (np.random.Generator(source(6)) for _ in range(2))
    # Half of a 64-bit word is now buffered in the generator.
    assert rng.integers(9, dtype=np.uint32) == reference_rng.integers(9, dtype=np.uint32)
    actual = ek.sample_truncated("logistic", mu=0, sigma=1, size=2**20 + 3, rng=rng)
    np.testing.assert_array_equal(
        actual, ek.truncated_quantile("logistic", reference_rng.random(len(actual)), mu=0, sigma=1)
    )
    np.testing.assert_array_equal(
        *(generator.integers(2**32, size=3, dtype=np.uint32) for generator in (rng, reference_rng))
    )


@pytest.mark.parametrize(("family", "rows"), [("weibull", 220_000), ("beta", 20_000)])
def test_draws_do_not_depend_on_the_threads(family, rows):
    def draw(count):
        with ek.threads(count):
            return ek.sample_truncated(
                family, mu=np.linspace(0.2, 0.6, rows), sigma=0.5, size=(20, rows), rng=1
            )

    np.testing.assert_array_equal(draw(1), draw(3))


def test_equal_bounds_give_that_value():
    assert ek.sample_truncated("weibull", mu=50, sigma=13, lower=[40, 99], upper=[40, 99]).tolist() == [
        40,
        99,
    ]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lower": [1, 5], "upper": 3}, ek.DataError, "lower is 5 at position 1, which is above"),
        ({"lower": [1, np.nan]}, ek.DataError, "lower is nan at position 1, which is missing"),
        ({"upper": 0}, ek.DataError, "nothing to draw"),
        ({"sigma": [1, -2]}, ek.DataError, "sigma is -2 at position 1"),
        ({"mu": np.nan}, ek.DataError, "mu is nan"),
        ({"mu": "old"}, ek.DataError, "mu must be a number"),
        ({"mu": [1, 2], "lower": [1, 2, 3]}, ek.DataError, "shapes"),
        ({"mu": [1, 2], "size": (2, 3)}, ek.OptionError, "must end with"),
        ({"nu": 1}, ek.OptionError, "Leave out nu"),
        ({"family": "dagum"}, ek.OptionError, "needs nu"),
        ({"family": "poisson"}, ek.OptionError, "not continuous"),
        ({"mu": pd.Series([1, 2]), "lower": pd.Series([1, 2], [1, 0])}, ek.DataError, "index"),
        ({"lower": np.ma.array([1, 99], mask=[0, 1])}, ek.DataError, "position 1, which is missing"),
        ({"size": (10**6, 10**6)}, ek.SizeError, "limit"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ek.sample_truncated(**{"family": "weibull", "mu": 50, "sigma": 13} | changes)
