"""The C that every stage is built with."""

C_PRELUDE = r"""
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef DOUBLE
typedef double real;
typedef uint64_t word;
#define MATH(name) __builtin_##name
#else
typedef float real;
typedef uint32_t word;
#define MATH(name) __builtin_##name##f
#endif
#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float x) { uint32_t b; memcpy(&b, &x, 4); return b; }
INLINE float float_of(uint32_t b) { float x; memcpy(&x, &b, 4); return x; }
#define EACH(i) for (int64_t i = 0; i < n; i++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

enum { FLOAT64, FLOAT32, BFLOAT16, FLOAT16, INT8 };
enum { READ = 1, WRITE = 2, SUM = 4, MAX = 8, DITHER = 16, KAHAN = 32, ZERO = 64 };

/* Where a run of one operand's elements starts. */
typedef struct {
    void *data;
    uint16_t *rest;
    uint32_t counter;
} Place;

/* The generator of noise.py. */
INLINE uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    x = (x ^ (x >> 15)) * 0x735A2D97u;
    return x ^ (x >> 15);
}

/* Counters come multiplied by STRIDE, so that a stage's operands share `i * STRIDE`. */
#define STRIDE 0x61C88647u
INLINE uint32_t noise(uint32_t counter, uint32_t i) {
    const uint32_t x = counter + i * STRIDE;
    return (x ^ (x >> 15)) * 0x735A2D97u;
}
"""

C_MATH = r"""
#define sqrt MATH(sqrt)
#define fabs MATH(fabs)
#define exp MATH(exp)
#define log MATH(log)
#define tanh MATH(tanh)
#define sin MATH(sin)
#define cos MATH(cos)
#define atan MATH(atan)
#define atan2 MATH(atan2)
#define erf MATH(erf)
#define floor MATH(floor)
#define ceil MATH(ceil)

/* No element of a stage depends on another. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* By bits: of chained `?:`s, a compiler makes branches that it cannot vectorise. */
INLINE real where(int test, real a, real b) {
    union { real value; word bits; } x = {a}, y = {b};
    x.bits = y.bits ^ ((x.bits ^ y.bits) & -(word)test);
    return x.value;
}

/* These follow torch, also in what they do with a NaN. */
INLINE real square(real x) { return x * x; }
INLINE real sign(real x) { return where(x > 0, 1, 0) - where(x < 0, 1, 0); }
INLINE real maximum(real a, real b) { return where((a > b) | (a != a), a, b); }
INLINE real minimum(real a, real b) { return where((a < b) | (a != a), a, b); }

INLINE real modulo(real a, real b) {
    real rest = MATH(fmod)(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE real floor_divide(real a, real b) {
    return b == 0 ? a / b : MATH(rint)((a - modulo(a, b)) / b);
}

#ifndef DOUBLE
/* libm's does not vectorise. A guess at x^(-1/3) from the bits, then Newton's method. */
INLINE float cube_root(float x) {
    const int tiny = x < 0x1p-100f;
    const float y = where(tiny, x * 0x1p96f, x);
    float r = float_of(0x54a21d2a - (uint32_t)(int32_t)((float)(int32_t)(bits_of(y) >> 1) * (2.0f / 3)));
    for (int round = 0; round < 2; round++) r = r * (4.0f / 3 - y * r * (r * r) * (1.0f / 3));
    float root = y * r * r;
    root -= (root * root * (root * r) - y * r) * (r * (1.0f / 3));
    root = where(tiny, root * 0x1p-32f, root);
    return where(fabs(x) == INFINITY, INFINITY, where(x < 0, NAN, root));
}
#endif

/* A constant exponent leaves one of these lines. */
INLINE real power(real x, real y) {
    if (__builtin_constant_p(y)) {
        if (y == 3) return x * x * x;
        if (y == 4) return square(square(x));
        if (y == -1) return 1 / x;
        if (y == -2) return 1 / square(x);
        if (y == (real)-0.5) return 1 / sqrt(x);
#ifndef DOUBLE
        if (y == (real)(1.0 / 3)) return cube_root(x);
#endif
    }
    return MATH(pow)(x, y);
}
"""

C_FORMATS = r"""
INLINE float widen(uint16_t h, const int format) {
    if (format == BFLOAT16) return float_of((uint32_t)h << 16);
    const uint32_t magnitude = (uint32_t)(h & 0x7FFF) << 13;
    const uint32_t normal = magnitude + (magnitude >= 0x0F800000 ? 0x70000000 : 0x38000000);
    const float x = magnitude < 0x00800000 ? float_of(magnitude + 0x38800000) - 0x1p-14f : float_of(normal);
    return float_of(bits_of(x) | (uint32_t)(h & 0x8000) << 16);
}

/* To the nearest, or with `dither` by the `random` bits. The result is in the top half. */
INLINE uint32_t narrow(float x, const int format, const int dither, uint32_t random) {
    if (format == BFLOAT16) {
        const uint32_t b = bits_of(x);
        return b + (x == x ? dither ? random >> 16 : 0x7FFF + (b >> 16 & 1) : 0);
    }
    const uint32_t magnitude = bits_of(x) & 0x7FFFFFFF;
    const int subnormal = magnitude < 0x38800000;
    /* float16's subnormals have the spacing of its first normal octave. */
    uint32_t b = dither && subnormal ? bits_of(float_of(magnitude) + 0x1p-14f) - 0x00800000 : magnitude;
    b = ((b + (dither ? random >> 19 : 0xFFF + (b >> 13 & 1))) >> 13) - 0x1C000;
    b = !dither && subnormal ? bits_of(float_of(magnitude) + 0.5f) & 0x7FF : LEAST(b, 0x7C00u);
    return x != x ? 0x7FFF0000 : b << 16 | (bits_of(x) & 0x80000000);
}

/* `format` and `mode` are constants, so each call leaves only its own lines. */
INLINE real load(Place place, int32_t i, const int format, const int mode) {
    if (format == FLOAT64) return (real)((const double *)place.data)[i];
    if (format == FLOAT32) return ((const float *)place.data)[i];
    const float x = widen(((const uint16_t *)place.data)[i], format);
    return mode & KAHAN ? x + widen(place.rest[i], format) : x;
}

INLINE void store(Place place, int32_t i, const int format, const int mode, real value) {
    if (format == FLOAT64) {
        ((double *)place.data)[i] = value;
    } else if (format == FLOAT32) {
        ((float *)place.data)[i] = (float)value;
    } else if (mode & KAHAN) {
        const uint32_t nearest = narrow((float)value, format, 0, 0);
        const float kept = format == BFLOAT16 ? float_of(nearest & 0xFFFF0000) : widen(nearest >> 16, format);
        const float lost = __builtin_fabsf(kept) < INFINITY ? (float)value - kept : 0;
        ((uint16_t *)place.data)[i] = nearest >> 16;
        const uint32_t random = noise(place.counter, (uint32_t)i);
        place.rest[i] = (format == BFLOAT16 ? bits_of(lost) + (random >> 16) : narrow(lost, format, 1, random)) >> 16;
    } else {
        ((uint16_t *)place.data)[i] = narrow((float)value, format, mode & DITHER, noise(place.counter, (uint32_t)i)) >> 16;
    }
}
"""
