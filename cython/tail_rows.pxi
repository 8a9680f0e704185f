# Inversion in logs, one draw at a time, for intervals too far in a tail or too narrow for plain probabilities.


cdef inline double log_add_exp(double first, double second) noexcept nogil:
    cdef double larger = max(first, second)
    return larger + log1p(exp(-fabs(first - second))) if fabs(first - second) < 746 else larger


cdef inline double log_subtract_exp(double larger, double smaller) noexcept nogil:
    return larger + log(-expm1(min(smaller - larger, 0.0)))


cdef void prepare_tail_row(const Block* block, Py_ssize_t row, TailRow* tail_row) noexcept nogil:
    cdef Evaluation* points = tail_row.points
    cdef int side
    core.build_shapes(block.base, &block.a[row], &block.b[row], &tail_row.shape, 1)
    tail_row.bounds[block.is_mirrored] = block.lower[row]
    tail_row.bounds[not block.is_mirrored] = block.upper[row]
    for side in range(2):
        tail_row.z_bounds[side] = tail_row.bounds[side]
        standardise(block.transform, &tail_row.z_bounds[side], &block.centre[row], &block.scale[row], &block.a[row], 1)
        points[side] = core.evaluate(&tail_row.shape, tail_row.z_bounds[side])
    # Measure from the bound nearer the median, unless that is an end of the support.
    side = points[1].log_below < points[0].log_above
    if isinf(tail_row.bounds[side]) or block.transform == BOX_COX and tail_row.bounds[side] == 0:
        side = not side
    tail_row.side = side
    if points[0].log_above < points[1].log_below:
        tail_row.log_mass = log_subtract_exp(points[0].log_above, points[1].log_above)
    else:
        tail_row.log_mass = log_subtract_exp(points[1].log_below, points[0].log_below)


cdef double invert_in_logs(Block* block, Py_ssize_t row, double p) noexcept nogil:
    cdef TailRow* tail_row = &block.tail_rows[row]
    cdef double q, z
    if block.min_value[row] == block.max_value[row]:
        return block.min_value[row]
    if not block.is_prepared[row]:
        block.is_prepared[row] = True
        prepare_tail_row(block, row, tail_row)
    cdef int side = tail_row.side
    p, q = p if p > 0 else MIN_PROBABILITY, 1 - p if p < 1 else MIN_PROBABILITY
    if block.is_mirrored:
        p, q = q, p
    z = invert_near_bound(
        block, row, &tail_row.points[side], tail_row.bounds[side], tail_row.bounds[not side],
        tail_row.z_bounds[side], tail_row.z_bounds[not side], side, q if side else p,
    )
    if z == z:
        return z
    z = log_add_exp(tail_row.points[0].log_below, log(p) + tail_row.log_mass)
    z -= log_add_exp(tail_row.points[1].log_above, log(q) + tail_row.log_mass)
    if not isfinite(z):
        return tail_row.bounds[side]
    z = core.compute_quantile(&tail_row.shape, z)
    unstandardise(block.transform, &z, &block.centre[row], &block.scale[row], &block.a[row], 1)
    return z


cdef double invert_near_bound(
    const Block* block, Py_ssize_t row, const Evaluation* point, double bound, double other, double z,
    double other_z, bint is_downward, double p,
) noexcept nogil:
    """Return the quantile as an offset from ``bound`` if the log density is linear to 1e-8, and otherwise NaN.

    The distribution is then a truncated exponential, and the offset keeps digits that z itself cannot hold.
    """
    cdef double scale = block.scale[row], width = other
    cdef double decay = point.density.slope if is_downward else -point.density.slope
    cdef double offset_scale, offset
    if isinf(z):
        return NAN
    if block.transform == BOX_COX:
        scale *= pow(block.centre[row] / bound, block.a[row])
    if block.transform == HYPERBOLIC:
        width = fabs(other_z - z)
        if width < 1:
            width = 2 * asinh((other - bound) / (2 * scale * cosh(0.5 * (z + other_z))))
    else:
        standardise(block.transform, &width, &bound, &scale, &block.a[row], 1)
    width = fabs(width)
    offset_scale = min(width, 1 / decay) if decay > 0 else width
    if offset_scale == 0:
        return bound
    if not (offset_scale < 1e-3 and point.density.curvature * offset_scale * offset_scale < 1e-8):
        return NAN
    offset = p * width if fabs(decay * width) < 1e-12 else -log1p(p * expm1(-decay * width)) / decay
    if is_downward:
        offset = -offset
    if block.transform == HYPERBOLIC:
        return bound + 2 * scale * cosh(z + offset / 2) * sinh(offset / 2)
    unstandardise(block.transform, &offset, &bound, &scale, &block.a[row], 1)
    return offset
