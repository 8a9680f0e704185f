# The functions of the Rust core. These declarations mirror rust/bindings/src/sampler_api.rs, in the same order.

from cpython.pycapsule cimport PyCapsule_GetPointer

from epiknot._core.distributions import SAMPLER_API

# rust/distributions/src/quantiles/base.rs defines each base distribution.
cdef enum Base:
    NORMAL
    EXTREME
    LOGISTIC
    BURR
    GAMMA
    INVERSE_GAUSSIAN
    STUDENT
    BETA

cdef enum Transform:
    LINEAR  # x = centre + scale z
    EXPONENTIAL  # x = centre exp(scale z)
    BOX_COX  # x = centre (1 + power scale z)^(1 / power)
    HYPERBOLIC  # x = centre + scale sinh z
    LOGIT  # logit x = logit centre + z

ctypedef struct Shape:
    Base base
    double a
    double b
    double log_constant

ctypedef struct LogDensity:
    double value
    double slope
    double curvature
    double third
    double fourth

ctypedef struct Evaluation:
    LogDensity density
    double log_below
    double log_above

ctypedef void (*BlockFunction)(double* values, size_t count) noexcept nogil

ctypedef struct SamplerApi:
    BlockFunction exp
    BlockFunction expm1
    BlockFunction log
    BlockFunction log1p
    bint (*get_representation)(size_t family_index, Base* base, Transform* transform) noexcept nogil
    void (*convert_parameters)(
        size_t family_index, double* centre, double* scale, double* a, double* b, size_t count
    ) noexcept nogil
    void (*build_shapes)(Base base, const double* a, const double* b, Shape* shapes, size_t count) noexcept nogil
    Evaluation (*evaluate)(const Shape* shape, double z) noexcept nogil
    double (*compute_quantile)(const Shape* shape, double log_odds) noexcept nogil
    void* (*build_table)(const Shape* shape) noexcept nogil
    void (*free_table)(void* table) noexcept nogil
    void (*compute_tails)(Base base, const Shape* shapes, double* below, double* above, size_t count) noexcept nogil
    void (*compute_quantiles)(
        Base base, const Shape* shapes, const void* table, double* values, size_t count
    ) noexcept nogil

cdef const SamplerApi* core = <const SamplerApi*> PyCapsule_GetPointer(SAMPLER_API, "epiknot.sampler_api.v1")


cdef inline bint has_closed_form(Base base) noexcept nogil:
    return base == EXTREME or base == LOGISTIC or base == BURR
