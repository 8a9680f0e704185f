# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Quantiles of truncated distributions, by inversion and without the interpreter lock.

Every family is a transform of a base distribution. The Rust core supplies that representation, the elementary
functions and the quantiles that need iteration. Most rows are inverted a block at a time in plain probabilities.
A row whose interval is too far in a tail or too narrow for those is inverted alone, in logs.
"""

from libc.float cimport DBL_EPSILON, DBL_MAX
from libc.math cimport INFINITY, NAN, asinh, copysign, cosh, exp, expm1, fabs, isfinite, isinf, log, log1p, pow, sinh
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

cdef enum:
    BLOCK = 480  # at 512, a block's arrays would all compete for the same sets of the cache
    MIN_TABLE_DRAWS = 8192  # the number of draws of one shape from which a quantile table is faster
    MIN_INVERSE_GAUSSIAN_TABLE_DRAWS = 2048

include "vectorisation.pxi"
include "core_api.pxi"
include "uniforms.pxi"
include "transforms.pxi"

# Replaces a probability of 0, which a generator can return: half its smallest step.
cdef double MIN_PROBABILITY = 2.0 ** -54
cdef double MIN_SUBNORMAL = 5e-324

# What the draws of a row share when they are inverted in logs. Each pair is in increasing order of z.
ctypedef struct TailRow:
    Shape shape
    Evaluation points[2]
    double bounds[2]
    double z_bounds[2]
    double log_mass
    int side  # the index of the bound nearer the median

ctypedef struct Block:
    double probabilities[BLOCK]  # to invert
    double centre[BLOCK]
    double scale[BLOCK]
    double a[BLOCK]
    double b[BLOCK]
    double lower[BLOCK]
    double upper[BLOCK]
    double min_value[BLOCK]  # the floats just inside the bounds
    double max_value[BLOCK]
    double below[BLOCK]  # the probabilities under, between and over the bounds
    double mass[BLOCK]
    double above[BLOCK]
    TailRow tail_rows[BLOCK]
    char is_prepared[BLOCK]  # whether a row's TailRow is filled
    Shape shapes[BLOCK]
    void* table  # the quantile table of the block's one shape, or NULL
    size_t family_index
    Base base
    Transform transform
    bint is_mirrored  # x falls as z rises; for the extreme and Burr distributions only
    Py_ssize_t count

include "tail_rows.pxi"


def invert(
    double[::1] values, Py_ssize_t start, Py_ssize_t stop, stream, size_t family_index,
    const double[:] mu, const double[:] sigma, const double[:] nu, const double[:] lower, const double[:] upper,
):
    """Overwrite probabilities with their quantiles, for the parameter rows from ``start`` to ``stop``.

    ``values`` cycles through the rows, and may end partway through them. If ``stream`` is a PCG64's state, its
    increment and the count of numbers to skip, the probabilities are generated here.
    """
    cdef Py_ssize_t row_count = mu.shape[0], value_count = values.shape[0], run_end = start, offset, count
    cdef Py_ssize_t repeat_count = (value_count + row_count - 1) // row_count
    cdef bint has_stream = stream is not None
    state, increment, skipped = stream or (0, 0, 0)
    cdef LcgJump step = build_single_step(increment), next_repeat = repeat_jump(step, row_count)
    cdef Uint128 origin = advance_state(convert_to_uint128(state), repeat_jump(step, skipped)), block_state
    cdef Base base = NORMAL
    cdef Transform transform = LINEAR
    cdef Shape shape
    if not core.get_representation(family_index, &base, &transform):
        raise ValueError(f"family_index={family_index} is not that of a continuous family.")
    cdef Py_ssize_t min_table_draws = MIN_TABLE_DRAWS
    if base == INVERSE_GAUSSIAN:
        min_table_draws = MIN_INVERSE_GAUSSIAN_TABLE_DRAWS
    cdef void* memory = calloc(1, sizeof(Block) + 63)
    if memory == NULL:
        raise MemoryError
    cdef Block* block = <Block*> ((<size_t> memory + 63) // 64 * 64)  # on a cache line
    block.family_index = family_index
    block.base = base
    block.transform = transform
    with nogil:
        while start < stop:
            if base != NORMAL and not has_closed_form(base) and start >= run_end:
                core.free_table(block.table)
                block.table = NULL
                run_end = find_run_end(block, mu, sigma, nu, start, stop)
                if (run_end - start) * repeat_count >= min_table_draws:
                    load_parameters(block, mu, sigma, nu, start, start + 1)
                    core.build_shapes(base, block.a, block.b, &shape, 1)
                    block.table = core.build_table(&shape)
            load_parameters(block, mu, sigma, nu, start, stop if block.table == NULL else run_end)
            block.is_mirrored = block.scale[0] < 0
            gather_column(block.lower, lower, start, block.count)
            gather_column(block.upper, upper, start, block.count)
            prepare_block(block)
            offset = start
            block_state = advance_state(origin, repeat_jump(step, start))
            while offset < value_count:
                count = min(block.count, value_count - offset)
                if has_stream:
                    fill_uniform(block.probabilities, count, block_state, step, &values[offset])
                    block_state = advance_state(block_state, next_repeat)
                else:
                    memcpy(block.probabilities, &values[offset], count * sizeof(double))
                invert_block(block, &values[offset], count)
                offset += row_count
            start += block.count
    core.free_table(block.table)
    free(memory)


cdef void load_parameters(
    Block* block, const double[:] mu, const double[:] sigma, const double[:] nu, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Fill the centre, scale and shapes of up to a block of rows."""
    block.count = min(<Py_ssize_t> BLOCK, stop - start)
    gather_column(block.centre, mu, start, block.count)
    gather_column(block.scale, sigma, start, block.count)
    gather_column(block.a, nu, start, block.count)
    core.convert_parameters(block.family_index, block.centre, block.scale, block.a, block.b, block.count)


cdef Py_ssize_t find_run_end(
    Block* block, const double[:] mu, const double[:] sigma, const double[:] nu, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Return the first row whose shapes differ from those of row ``start``, or ``stop``. Overwrites ``block``."""
    cdef Py_ssize_t i
    load_parameters(block, mu, sigma, nu, start, min(start + 2, stop))
    cdef double a = block.a[0], b = block.b[0]
    while True:
        for i in range(block.count):
            if block.a[i] != a or block.b[i] != b:
                return start + i
        start += block.count
        if start == stop:
            return stop
        load_parameters(block, mu, sigma, nu, start, stop)


cdef inline void gather_column(
    double* values, const double[:] column, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double first = column[start]
    if column.strides[0] == sizeof(double):
        memcpy(values, &column[start], count * sizeof(double))
    elif column.strides[0] == 0:
        for i in range(count):
            values[i] = first
    else:
        for i in range(count):
            values[i] = column[start + i]


cdef vectorised prepare_block(Block* block) noexcept nogil:
    """Compute each row's three probabilities. A mass of NaN marks a row that is inverted in logs."""
    cdef double over_lower[BLOCK]
    cdef double under_upper[BLOCK]
    cdef double side, mass, low, high
    cdef bint is_valid
    cdef Py_ssize_t i
    if block.base != NORMAL and not has_closed_form(block.base):
        core.build_shapes(block.base, block.a, block.b, block.shapes, block.count)
    split_probability(block, block.lower, block.below, over_lower)
    split_probability(block, block.upper, under_upper, block.above)
    for i in range(block.count):
        side = min(over_lower[i], under_upper[i])
        mass = side - (block.above[i] if over_lower[i] < under_upper[i] else block.below[i])
        is_valid = block.below[i] + block.above[i] <= 2
        block.mass[i] = mass if is_valid & (mass > max(1e-5 * side, 1e-250)) else NAN
    for i in range(block.count):
        low, high = max(block.lower[i], -DBL_MAX), min(block.upper[i], DBL_MAX)
        block.min_value[i] = low + max(fabs(low) * (0.51 * DBL_EPSILON), MIN_SUBNORMAL)
        block.max_value[i] = high - max(fabs(high) * (0.51 * DBL_EPSILON), MIN_SUBNORMAL)
    for i in range(block.count):
        if block.min_value[i] > block.max_value[i]:
            block.min_value[i] = block.max_value[i] = block.lower[i]
    memset(block.is_prepared, 0, block.count)


cdef vectorised split_probability(Block* block, const double* bound, double* under, double* over) noexcept nogil:
    """Compute the probabilities on either side of a bound, each to full relative precision."""
    cdef Py_ssize_t i, count = block.count
    cdef double edge = -INFINITY if block.transform == LINEAR or block.transform == HYPERBOLIC else 0
    cdef double z
    cdef bint open_below = block.transform != BOX_COX, open_above = open_below
    for i in range(count):
        open_below &= bound[i] == edge
        open_above &= bound[i] == INFINITY
    if open_below or open_above:
        for i in range(count):
            under[i], over[i] = open_above, open_below
        return 0
    if block.is_mirrored:
        under, over = over, under
    memcpy(over, bound, count * sizeof(double))
    standardise(block.transform, over, block.centre, block.scale, block.a, count)
    if has_closed_form(block.base):
        core.exp(over, count)
        if block.base == LOGISTIC:
            for i in range(count):
                z = 1 / (1 + over[i])
                under[i], over[i] = min(over[i] * z, 1.0) if z > 0 else 1, z
            return 0
        if block.base == BURR:
            core.log1p(over, count)
            for i in range(count):
                # e^z overflows long before a heavy tail z_bounds.
                over[i] = NAN if isinf(over[i]) and edge < bound[i] < INFINITY else over[i] * block.a[i]
        for i in range(count):
            under[i] = over[i] = -over[i]
        core.exp(over, count)
        core.expm1(under, count)
        for i in range(count):
            under[i] = -under[i]
    else:
        core.compute_tails(block.base, block.shapes, under, over, count)


cdef vectorised invert_block(Block* block, double* values, Py_ssize_t count) noexcept nogil:
    cdef double z[BLOCK]
    cdef double p, q, under, over
    cdef Py_ssize_t i, nonfinite_count = 0
    cdef double x[BLOCK]
    cdef double* rounding_error = x  # not needed once x is
    cdef bint is_mirrored = block.is_mirrored
    cdef double flip = is_mirrored, sign = 1 - 2 * flip
    cdef const double* probabilities = block.probabilities
    cdef const double* below = &block.above[0] if is_mirrored else &block.below[0]
    cdef const double* above = &block.below[0] if is_mirrored else &block.above[0]
    if block.base == EXTREME or block.base == BURR:
        for i in range(count):
            p, q = flip + sign * probabilities[i], (1 - flip) - sign * probabilities[i]
            under, over = below[i] + p * block.mass[i], above[i] + q * block.mass[i]
            z[i] = over
            rounding_error[i] = (1 - over) - under if over > 0.99 else 0
        core.log(z, count)
        for i in range(count):
            # The cumulative hazard. Near 0, `rounding_error` restores the digits that `over` has lost.
            z[i] = -(z[i] + rounding_error[i])
    else:
        for i in range(count):
            z[i] = (below[i] + probabilities[i] * block.mass[i]) / (above[i] + (1 - probabilities[i]) * block.mass[i])
    if block.base == BURR:
        for i in range(count):
            z[i] /= block.a[i]
        core.expm1(z, count)
    core.log(z, count)
    if not has_closed_form(block.base):
        core.compute_quantiles(block.base, block.shapes, block.table, z, count)
    for i in range(count):
        x[i] = z[i]
        nonfinite_count += not fabs(z[i]) <= DBL_MAX
    unstandardise(block.transform, x, block.centre, block.scale, block.a, count)
    if nonfinite_count:
        for i in range(count):
            if not isfinite(z[i]):
                x[i] = invert_in_logs(block, i, probabilities[i])
    for i in range(count):
        values[i] = min(max(x[i], block.min_value[i]), block.max_value[i])
