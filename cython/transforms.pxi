# Between an outcome x and its base variable z, in place and a block at a time.


cdef vectorised standardise(
    Transform transform, double* x, const double* centre, const double* scale, const double* power,
    Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t i
    if transform == LINEAR or transform == HYPERBOLIC:
        for i in range(count):
            x[i] = (x[i] - centre[i]) / scale[i]
        if transform == HYPERBOLIC:
            for i in range(count):
                x[i] = asinh(x[i])
        return 0
    if transform == LOGIT:
        for i in range(count):
            x[i] = x[i] / centre[i] * ((1 - centre[i]) / (1 - x[i]))
        core.log(x, count)
        return 0
    for i in range(count):
        x[i] /= centre[i]
    core.log(x, count)
    if transform == BOX_COX:
        for i in range(count):
            x[i] *= power[i]
        core.expm1(x, count)
        for i in range(count):
            x[i] /= power[i]
    for i in range(count):
        x[i] /= scale[i]


cdef vectorised unstandardise(
    Transform transform, double* z, const double* centre, const double* scale, const double* power,
    Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double excess[BLOCK]
    cdef double clipped
    if transform == LINEAR or transform == HYPERBOLIC:
        if transform == HYPERBOLIC:
            for i in range(count):
                excess[i] = fabs(z[i])
            core.expm1(excess, count)
            for i in range(count):
                clipped = min(excess[i], 1e20)
                z[i] = copysign(0.5 * (excess[i] + clipped / (1 + clipped)), z[i])
        for i in range(count):
            z[i] = centre[i] + scale[i] * z[i]
        return 0
    if transform == LOGIT:
        for i in range(count):
            z[i] = min(z[i], 700.0)
        core.exp(z, count)
        for i in range(count):
            z[i] = centre[i] * z[i] / (1 - centre[i] + centre[i] * z[i])
        return 0
    if transform == BOX_COX:
        for i in range(count):
            z[i] = max(z[i] * scale[i] * power[i], -1.0)
        core.log1p(z, count)
        for i in range(count):
            z[i] /= power[i]
    else:
        for i in range(count):
            z[i] *= scale[i]
    core.exp(z, count)
    for i in range(count):
        z[i] *= centre[i]
