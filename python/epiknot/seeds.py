"""What ``rng=`` means: fits default to a fixed seed, draws to fresh entropy that is recorded."""

import numpy as np

from epiknot.validation import validate_int

type Rng = int | np.random.Generator | np.random.SeedSequence | None

_FIT_SEED = 0


def resolve_fit_seed(rng: Rng) -> int:
    """The 64-bit seed of a fit. Passing it back as ``rng=`` repeats the fit."""
    return _FIT_SEED if rng is None else resolve_draw_seed(rng)


def resolve_draw_seed(rng: Rng) -> int:
    """The 64-bit seed of a set of draws. Passing it back as ``rng=`` repeats them."""
    if rng is None or isinstance(rng, np.random.Generator | np.random.SeedSequence):
        return int(np.random.default_rng(rng).integers(2**64, dtype=np.uint64))
    return validate_int("rng", rng, 0, 2**64 - 1)


def create_generator(seed: int, *path: int) -> np.random.Generator:
    """The generator of one data set, replicate or chain, named by its ``path`` below ``seed``."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=path))
