"""Parameters and bounds for truncated draws."""

import numpy as np

ROWS, DRAWS = 65_765, 20
PARAMETERS = {
    "normal": (50.0, 5.0),
    "lognormal": (3.9, 0.1),
    "logistic": (50.0, 2.8),
    "gumbel_min": (51.6, 3.9),
    "gumbel_max": (48.0, 3.9),
    "weibull": (51.6, 13.0),
    "gamma": (50.0, 0.1),
    "inverse_gaussian": (50.0, 0.015),
    "student_t": (50.0, 4.0, 6.5),
    "bccg": (50.0, 0.1, 2.7),
    "fisk": (50.0, 17.0),
    "dagum": (53.0, 28.0, 0.4),
    "singh_maddala": (55.0, 14.0, 3.0),
    "beta": (0.5, 0.1),
}


def cohort(family, rows=ROWS, shape_varies=False, seed=0):
    """Parameters and lower bounds like those of women who have not reached menopause."""
    rng = np.random.default_rng(seed)
    arguments = dict(zip(("mu", "sigma", "nu"), PARAMETERS[family], strict=False))
    arguments["mu"] *= rng.uniform(0.99, 1.01, rows)
    if shape_varies:
        arguments["nu" if "nu" in arguments else "sigma"] *= rng.uniform(0.8, 1.2, rows)
    return arguments | {"lower": rng.integers(45, 58, rows) / (100 if family == "beta" else 1)}
