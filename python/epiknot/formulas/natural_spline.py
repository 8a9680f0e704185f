"""Natural cubic splines for formulas, with the basis of R's ``ns``."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from formulaic.utils.stateful_transforms import stateful_transform

from epiknot.errors import FormulaError
from epiknot.frames import FloatArray, IndexArray
from epiknot.validation import validate_int


@stateful_transform
def ns(
    x: Any,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    boundary: Sequence[float] | None = None,
    _state: Any = None,
) -> dict[int, FloatArray]:
    """``df`` columns with knots at quantiles of x, or one more column than the inner ``knots``.

    Complex x is carried through, so that a formula can be differentiated by a complex step.
    """
    values: Any = np.asarray(x, dtype=np.complex128 if np.iscomplexobj(x) else np.float64)
    if "knots" not in _state:
        _state["knots"] = _compute_knots(values, df, knots, boundary)
    basis = evaluate_natural_basis(values, _state["knots"])
    return {index + 1: basis[:, index] for index in range(basis.shape[1])}


def _compute_knots(
    x: FloatArray, df: int | None, inner: Sequence[float] | None, boundary: Sequence[float] | None
) -> FloatArray:
    boundary_knots = np.array(
        [np.nanmin(x), np.nanmax(x)] if boundary is None else boundary, dtype=np.float64
    )
    if boundary_knots.shape != (2,):
        raise FormulaError(f"boundary={boundary!r} in ns() must be two numbers.")
    boundary_knots.sort()
    if inner is None:
        probabilities = np.linspace(0, 1, validate_int("df", 1 if df is None else df, 1, 100) + 1)[1:-1]
        inside = x[(x >= boundary_knots[0]) & (x <= boundary_knots[1])]
        inner = np.quantile(inside if len(inside) else boundary_knots, probabilities).tolist()
    elif df is not None and df != np.size(inner) + 1:
        raise FormulaError(f"ns() has df={df!r}, but its knots give {np.size(inner) + 1}. Leave out df.")
    knots = np.concatenate([boundary_knots[:1], np.sort(np.atleast_1d(inner)), boundary_knots[1:]])
    if not (np.isfinite(knots).all() and (np.diff(knots) > 0).all()):
        raise FormulaError(
            f"ns() needs distinct knots inside its boundary, but has {knots.tolist()}. "
            "Lower df, or give knots=."
        )
    return knots


def evaluate_natural_basis(x: FloatArray, knots: FloatArray, *, slope: bool = False) -> FloatArray:
    """The basis at ``x``, or its derivative. It is straight beyond the first and last of ``knots``."""
    pieces = _pieces(tuple(knots))
    slopes = pieces[:, 1:] * np.arange(1, 4)[:, None]
    piece = np.searchsorted(knots, x.real, side="right")
    offset = x.real - np.append(knots[0], knots).take(piece)
    if not np.iscomplexobj(x):
        return _horner(slopes if slope else pieces, piece, offset).T
    basis = _horner(pieces, piece, offset).astype(np.complex128)
    basis.imag = x.imag * _horner(slopes, piece, offset)
    return basis.T  # type: ignore[return-value]


def _horner(pieces: FloatArray, piece: IndexArray, offset: FloatArray) -> FloatArray:
    values = pieces[:, -1].take(piece, axis=1, mode="clip")
    for power in range(pieces.shape[1] - 2, -1, -1):
        values *= offset
        values += pieces[:, power].take(piece, axis=1, mode="clip")
    return values


@lru_cache(maxsize=64)
def _pieces(knots: tuple[float, ...]) -> FloatArray:
    """Coefficients by column, power and piece, about each piece's left knot. The outer pieces are lines."""
    padded = np.pad(knots, 3, mode="edge")
    # The last piece is expanded a second time, about the last knot.
    pieces = np.minimum(np.arange(len(knots)), len(knots) - 2)
    splines = np.zeros((len(padded) - 1, 4, len(knots)))
    splines[pieces + 3, 0, np.arange(len(knots))] = 1
    for degree in (1, 2, 3):  # the recursion of Cox and de Boor, on polynomials
        widths = padded[degree:] - padded[:-degree]
        scaled = splines / np.where(widths > 0, widths, 1)[:, None, None]
        rising = scaled * (np.array(knots) - padded[:-degree, None, None]) + np.roll(scaled, 1, axis=1)
        splines = rising[:-1] + splines[1:] - rising[1:]
    straight_ends = np.linalg.qr(splines[1:, 2, [0, -1]], mode="complete")[0][:, 2:]
    natural = np.tensordot(straight_ends.T, splines[1:], axes=1)
    natural = np.concatenate([natural[:, :, :1], natural], axis=2)
    natural[:, 2:, [0, -1]] = 0
    return natural
