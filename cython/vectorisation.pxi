# Run-time choice of the vector width, and bit casts.

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
    #pragma GCC diagnostic ignored "-Wattributes"
    #define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
    #else
    #define VECTORISED
    #endif
    static inline uint64_t to_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }
    static inline double from_bits(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }
    """
    # A function that returns this is compiled for each vector width and chosen at run time, where GCC can do that.
    ctypedef int vectorised "VECTORISED int"
    uint64_t to_bits(double) noexcept nogil
    double from_bits(uint64_t) noexcept nogil
