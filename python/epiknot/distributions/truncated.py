"""Draws and quantiles of the continuous families between bounds."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from epiknot._core.distributions import FamilyDefinition, list_families
from epiknot.distributions._sampler import invert
from epiknot.distributions.families import get_family
from epiknot.errors import DataError, OptionError, SizeError
from epiknot.frames import FloatArray
from epiknot.parallel import get_threads
from epiknot.seeds import Rng, resolve_draw_seed
from epiknot.validation import validate_int

MAX_DRAWS = 2**31
_DRAWS_PER_TASK = 2**17
_BLOCK_ROWS = 480  # one block of the kernel
# The minimum number of draws for each thread: a few milliseconds of work.
_MIN_ITERATIVE_DRAWS = 2**17
_MIN_CLOSED_FORM_DRAWS = 2**20
_CONTINUOUS = {definition.name: definition for definition in list_families() if not definition.is_discrete}


def sample_truncated(
    family: str,
    *,
    mu: ArrayLike,
    sigma: ArrayLike,
    nu: ArrayLike | None = None,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    size: int | Sequence[int] | None = None,
    rng: Rng = None,
) -> FloatArray:
    """Draw from a continuous family, given that the value lies between ``lower`` and ``upper``.

    Each draw inverts one uniform number, so it is finite and inside its bounds however far in a tail they are.

    Parameters
    ----------
    family
        The name of a continuous family, such as ``"weibull"``.
    mu, sigma, nu
        Its parameters on their natural scales, as in :func:`epiknot.gamlss`.
    lower, upper
        The bounds. ``None`` or an infinity leaves that side open. Equal bounds give that value.
    size
        The shape of the result. The parameters and bounds are broadcast to it, so ``(20, n)`` gives 20
        draws for each of ``n`` rows. By default, one draw for each.
    rng
        A seed, or a ``numpy.random.Generator``, which is advanced by one ``random()`` a draw.
    """
    definition, columns = _validate_arguments(family, mu, sigma, nu, lower, upper)
    shape = _resolve_shape(columns, size)
    generator = rng if isinstance(rng, np.random.Generator) else np.random.default_rng(_resolve_seed(rng))
    if type(bit_generator := generator.bit_generator) is not np.random.PCG64:
        return _compute_quantiles(definition, columns, generator.random(shape))[()]
    stream = _reserve_stream(bit_generator, math.prod(shape))
    return _compute_quantiles(definition, columns, np.empty(shape), stream)[()]


def truncated_quantile(
    family: str,
    p: ArrayLike,
    *,
    mu: ArrayLike,
    sigma: ArrayLike,
    nu: ArrayLike | None = None,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
) -> FloatArray:
    """Return the ``p`` quantile of a continuous family truncated to ``lower`` and ``upper``.

    ``p`` is strictly between 0 and 1, and the other arguments are those of :func:`sample_truncated`. The result
    is always finite.
    """
    definition, columns = _validate_arguments(family, mu, sigma, nu, lower, upper)
    probabilities = _convert_to_floats("p", p)
    is_valid = (probabilities > 0) & (probabilities < 1)
    _raise_if_invalid("p", probabilities, ~is_valid, "is not strictly between 0 and 1. Correct it")
    shape = _resolve_shape([*columns, probabilities], None)
    return _compute_quantiles(definition, columns, np.broadcast_to(probabilities, shape).copy())[()]


def _reserve_stream(bit_generator: np.random.PCG64, count: int) -> tuple[int, int]:
    """Advance a PCG64 by ``count`` numbers, and return the state and increment from which the kernel generates them."""
    copy = np.random.PCG64(0)
    with bit_generator.lock:
        copy.state = state = bit_generator.state
        # Advance a copy, since advance() discards the buffered half of a 64-bit word.
        bit_generator.state = {**state, "state": copy.advance(count).state["state"]}
    return state["state"]["state"], state["state"]["inc"]


def _resolve_seed(rng: Rng) -> Any:
    return rng if isinstance(rng, np.random.SeedSequence) else resolve_draw_seed(rng)


def _validate_arguments(
    family: str, mu: Any, sigma: Any, nu: Any, lower: Any, upper: Any
) -> tuple[FamilyDefinition, list[FloatArray]]:
    """Return the family's definition and the kernel's columns: mu, sigma, nu, lower and upper."""
    resolved = get_family(family)
    if resolved.discrete:
        raise OptionError(
            f"The {resolved.name} family is not continuous. Use one of {', '.join(_CONTINUOUS)}."
        )
    definition = _CONTINUOUS[resolved.name]
    indexes = [
        argument.index for argument in (mu, sigma, nu, lower, upper) if isinstance(argument, pd.Series)
    ]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError("The Series among the arguments differ in their index. Align them, or pass arrays.")
    if (nu is None) == (len(definition.parameter_ranges) == 3):
        remedy = "needs nu=" if nu is None else "has only mu and sigma. Leave out nu="
        raise OptionError(f"The {family} family {remedy}.")
    parameters = []
    for name, argument, (minimum, maximum) in zip(
        ("mu", "sigma", "nu"), (mu, sigma, nu), definition.parameter_ranges, strict=False
    ):
        parameters.append(values := _convert_to_floats(name, argument))
        if values.size and not minimum < values.min() <= values.max() < maximum:
            problem = f"the {family} family does not allow. Give a number between {minimum:g} and {maximum:g}"
            _raise_if_invalid(name, values, ~((values > minimum) & (values < maximum)), problem)
    minimum, maximum = resolved.support
    low = _convert_to_floats("lower", minimum if lower is None else lower)
    high = _convert_to_floats("upper", maximum if upper is None else upper)
    _resolve_shape([*parameters, low, high], None)
    for name, values, is_empty in (("lower", low, low >= maximum), ("upper", high, high <= minimum)):
        _raise_if_invalid(
            name, values, np.isnan(values), "is missing. Give a number, or an infinity for no bound"
        )
        problem = (
            f"leaves nothing to draw: {family} values lie between {minimum:g} and {maximum:g}. Correct it"
        )
        _raise_if_invalid(name, values, is_empty, problem)
    _raise_if_invalid("lower", low, low > high, "is above its upper bound. Correct one of them")
    low = np.maximum(low, minimum) if low.min(initial=minimum) < minimum else low
    high = np.minimum(high, maximum) if high.max(initial=maximum) > maximum else high
    if nu is None:
        parameters.append(np.zeros(()))
    return definition, [*parameters, low, high]


def _convert_to_floats(name: str, argument: Any) -> FloatArray:
    try:
        if getattr(getattr(argument, "dtype", None), "kind", "") in ("m", "M", "c"):
            raise TypeError(f"its type is {argument.dtype}")
        if isinstance(argument, np.ma.MaskedArray):
            return np.where(np.ma.getmaskarray(argument), np.nan, np.asarray(argument, dtype=np.float64))
        if isinstance(argument, pd.Series) and not isinstance(argument.dtype, np.dtype):
            return argument.to_numpy(np.float64, na_value=np.nan)
        values = np.asarray(argument, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{name} must be a number or an array of numbers, but {error}.") from error
    _validate_count(values.size)
    return values


def _validate_count(count: int) -> None:
    if count > MAX_DRAWS:
        raise SizeError(f"{count:,} draws exceed the limit of {MAX_DRAWS:,}. Draw in batches.")


def _raise_if_invalid(name: str, values: FloatArray, is_invalid: Any, problem: str) -> None:
    if is_invalid.any():
        index = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
        where = f" at position {', '.join(map(str, index))}" if index else ""
        raise DataError(
            f"{name} is {np.broadcast_to(values, is_invalid.shape)[index]:g}{where}, which {problem}."
        )


def _resolve_shape(columns: Sequence[FloatArray], size: Any) -> tuple[int, ...]:
    shapes = list(dict.fromkeys(values.shape for values in columns if values.ndim))
    try:
        shape = broadcast_shape = np.broadcast_shapes(*shapes)
    except ValueError:
        shape_list = " and ".join(map(str, shapes))
        raise DataError(
            f"The arguments have shapes {shape_list}. Give each a scalar, or one value per row."
        ) from None
    if size is not None:
        shape = tuple(validate_int("size", n) for n in (size if np.iterable(size) else [size]))
        pairs = zip(broadcast_shape[::-1], shape[::-1], strict=False)
        if len(broadcast_shape) > len(shape) or any(
            length not in (1, requested) for length, requested in pairs
        ):
            raise OptionError(f"size={size!r} must end with the shape of the parameters, {broadcast_shape}.")
    _validate_count(math.prod(shape))
    return shape


def _compute_quantiles(
    definition: FamilyDefinition,
    columns: list[FloatArray],
    values: FloatArray,
    stream: tuple[int, int] | None = None,
) -> FloatArray:
    """Overwrite probabilities with their quantiles, or draw them from a ``stream``."""
    if values.size == 0:
        return values
    # Leading axes along which no parameter changes are repeats, which share each row's set-up.
    broadcast_shape = np.broadcast_shapes(*(column.shape for column in columns))
    varying_axes = next(
        (len(broadcast_shape) - axis for axis, length in enumerate(broadcast_shape) if length > 1), 0
    )
    row_shape = values.shape[values.ndim - varying_axes :]
    row_count = math.prod(row_shape)
    copies = min(-(-_BLOCK_ROWS // row_count), values.size // row_count)

    def flatten_column(column: FloatArray) -> FloatArray:
        if column.size == 1:
            return np.broadcast_to(column.reshape(()), row_count * copies)
        trailing = column.reshape(column.shape[max(column.ndim - varying_axes, 0) :])
        return np.broadcast_to(trailing, (copies, *row_shape)).reshape(-1)

    arguments: list[Any] = [definition.index, *map(flatten_column, columns)]
    row_count *= copies
    flat = values.reshape(-1)
    # Tasks are split by size alone, so that the result does not depend on the number of threads.
    span = row_count * (_DRAWS_PER_TASK // _BLOCK_ROWS)
    step = max(_BLOCK_ROWS, _DRAWS_PER_TASK * row_count // min(span, flat.size) // _BLOCK_ROWS * _BLOCK_ROWS)
    tasks = [
        (flat[first : first + span], start, min(start + step, row_count), stream and (*stream, first))
        for first in range(0, flat.size, span)
        for start in range(0, row_count, step)
    ]
    worker_count = min(
        get_threads(),
        flat.size // (_MIN_ITERATIVE_DRAWS if definition.has_iterative_quantile else _MIN_CLOSED_FORM_DRAWS),
    )
    if worker_count <= 1:
        for task in tasks:
            invert(*task, *arguments)
    else:
        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(lambda task: invert(*task, *arguments), tasks))
    return values
