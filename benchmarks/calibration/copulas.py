"""The copulas' logarithms and their derivatives against mpmath, up to |tau| = 0.98 and 1e-12 from 0 and 1.

Run as ``python -m benchmarks.calibration.copulas``. An error is relative where the true value exceeds 1,
and so is always a relative error of the probability or less.
"""

import itertools
from functools import cache

import mpmath as mp
import numpy as np
from scipy import special

from benchmarks.measure import print_table
from epiknot.distributions.copulas import get_copula
from epiknot.reference.selection import closed_form

ELLIPTICAL = ("gaussian", "student_t")
CLOSED = ("frank", "amh", "fgm", "plackett", "clayton", "joe", "gumbel", "galambos")
ODDS = (-27.64, 0.3, 27.64, -6.0)
# The side of U, and that of V or else None for the probability given V.
SIDES = [(u_above, v_above) for v_above in (None, False, True) for u_above in (False, True)]
PAIRS = [(i, j) for i in range(3) for j in range(i + 1)]


def get_predictor_values(name):
    copula = get_copula(name)
    if name in ("amh", "fgm"):
        return [-5.0, 0.1, 5.0]
    return copula.predictor([0.02, 0.5, 0.98] if copula.one_sided else [-0.98, -0.5, 0.02, 0.98]).tolist()


def expit(odds):
    return 1 / (1 + mp.exp(-odds))


def jets(logs, point):
    """Each logarithm with its gradient and packed Hessian, by central differences."""
    step, unit = mp.mpf(10) ** -12, np.eye(3, dtype=int)
    at = cache(lambda *moves: np.array(logs(*(x + step * int(k) for x, k in zip(point, moves, strict=True)))))
    gradient = [(at(*e) - at(*-e)) / (2 * step) for e in unit]
    hessian = [
        (at(*unit[i] + unit[j]) + at(*-unit[i] - unit[j]) - at(*unit[i] - unit[j]) - at(*unit[j] - unit[i]))
        / (2 * step) ** 2
        for i, j in PAIRS
    ]
    return np.array([at(0, 0, 0), *gradient, *hessian], dtype=float).T


def compute_closed_probabilities(name, a, b, s):
    theta = {"atanh": mp.tanh(s), "identity": s, "log": mp.exp(s)}.get(get_copula(name).link, 1 + mp.exp(s))
    u, v = expit(a), expit(b)
    nudge = v * (1 - v) * mp.mpf(10) ** -50
    joint = closed_form(name, u, v, theta, mp)
    h = (closed_form(name, u, v + nudge, theta, mp) - joint) / nudge
    return h, 1 - h, joint, v - joint, u - joint, 1 - u - v + joint


def exact_closed(name, point):
    """With as many digits as the plain formulas lose, and 120 more."""
    for digits in 200 * 2 ** np.arange(7):
        with mp.workdps(int(digits)):
            point = [mp.mpf(x) for x in point]
            probabilities = compute_closed_probabilities(name, *point)
            if all(
                mp.isfinite(p) and mp.im(p) == 0 and p > mp.mpf(10) ** (140 - int(digits))
                for p in probabilities
            ):
                return jets(lambda *at: [mp.log(p) for p in compute_closed_probabilities(name, *at)], point)
    raise ArithmeticError(point)


def margin_cdf(x, df):
    if df is None:
        return mp.ncdf(x)
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + x * x), regularized=True) / 2
    return tail if x < 0 else 1 - tail


@cache
def margin_quantile(odds, df):
    tail = expit(-abs(odds))
    guess = special.ndtri(float(tail)) if df is None else special.stdtrit(df, float(tail))
    return -mp.sign(odds) * mp.findroot(lambda x: mp.log(margin_cdf(x, df) / tail), (guess, guess * 1.0001))


def compute_conditional(x, y, s, df):
    """P(X <= x | Y = y)."""
    offset = x * mp.cosh(s) - y * mp.sinh(s)
    return (
        margin_cdf(offset, None)
        if df is None
        else margin_cdf(offset * mp.sqrt((df + 1) / (df + y * y)), df + 1)
    )


def elliptical_corner(x, y, s, df):
    """ln P(X <= x, Y <= y), by integrating over Y with breaks wherever the integrand turns."""

    def integrand(t):
        density = (
            mp.npdf(t)
            if df is None
            else (1 + t * t / df) ** (-(df + 1) / 2) / mp.sqrt(df) / mp.beta(df / 2, 0.5)
        )
        return density * compute_conditional(x, t, s, df)

    centres = (y, x / mp.tanh(s), x * mp.tanh(s), 0)
    spacing = [side * 10 ** (power / 2) for power in range(-10, 5 if df is None else 19) for side in (-1, 1)]
    breaks = sorted(
        {y, *(centre + offset for centre in centres for offset in [0, *spacing] if centre + offset < y)}
    )
    nodes, weights = np.polynomial.legendre.leggauss(20)
    return mp.log(
        mp.fsum(
            (end - start) / 2 * weight * integrand((start + end) / 2 + (end - start) / 2 * node)
            for start, end in itertools.pairwise(breaks)
            for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True)
        )
    )


def evaluate_kernel(name, point, sides):
    kernel = get_copula(name).kernel()
    a, b, s = (np.array([float(x)]) for x in point)
    u_above, v_above = sides
    if v_above is None:
        jets = kernel.evaluate_conditional(a, b, s, u_above=u_above, derivatives=True)
    else:
        jets = kernel.evaluate_corner(a, b, s, u_above=u_above, v_above=v_above, derivatives=True)
    return np.vstack([jets.value, jets.gradient, jets.hessian])[:, 0]


def exact_elliptical(name, point):
    """The corner's derivatives are differences of its value, once that has been checked."""
    df = 3 if name == "student_t" else None

    def logs(a, b, s):
        x, y = margin_quantile(a, df), margin_quantile(b, df)
        return [mp.log(compute_conditional(x, y, s, df)), mp.log(compute_conditional(-x, -y, s, df))]

    with mp.workdps(70):
        a, b, s = (mp.mpf(x) for x in point)
        conditional, x, y = jets(logs, (a, b, s)), margin_quantile(a, df), margin_quantile(b, df)
    with mp.workdps(25):
        value = float(elliptical_corner(x, y, s, df))

    def slope(index, step=1e-4):
        at = [evaluate_kernel(name, point + k * step * np.eye(3)[index], SIDES[2]) for k in (-2, -1, 1, 2)]
        return (at[0] - 8 * at[1] + 8 * at[2] - at[3]) / (12 * step)

    slopes = [slope(index) for index in range(3)]
    return np.vstack(
        [conditional, [value, *(slope_row[0] for slope_row in slopes), *(slopes[i][1 + j] for i, j in PAIRS)]]
    )


def compute_errors(name, point):
    """The worst error of a value, of a first derivative and of a second derivative."""
    exact = (exact_elliptical if name in ELLIPTICAL else exact_closed)(name, point)
    results = np.array([evaluate_kernel(name, point, sides) for sides in SIDES[: len(exact)]])
    worst = np.max(np.abs(results - exact) / np.maximum(np.abs(exact), 1), axis=0)
    return worst[0], worst[1:4].max(), worst[4:].max()


def main():
    rows = []
    for name in (*CLOSED, *ELLIPTICAL):
        odds = ODDS[:3] if name in ELLIPTICAL else ODDS
        points = list(itertools.product(odds, odds, get_predictor_values(name)))
        worst = np.max([compute_errors(name, point) for point in points], axis=0)
        kinds = ("value", "gradient", "Hessian")
        rows.append(
            {"copula": name, "points": len(points)}
            | {k: f"{e:.0e}" for k, e in zip(kinds, worst, strict=True)}
        )
    print_table(rows)


if __name__ == "__main__":
    main()
