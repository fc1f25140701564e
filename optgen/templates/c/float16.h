/* Converts runs of float16, with the CPU's own instructions where it has them. */
#pragma once

#include "prelude.h"

/* By builtins, as <immintrin.h> takes longer to read than all the rest takes to compile. */
#if __F16C__
#if __AVX512F__
enum { HALF_LANES = 16 };
#define NARROW(x) __builtin_ia32_vcvtps2ph512_mask(x, 0, (ManyHalves){0}, -1)
#define WIDEN(x) __builtin_ia32_vcvtph2ps512_mask(x, (ManyFloats){0}, -1, 4)
#else
enum { HALF_LANES = 8 };
#define NARROW(x) __builtin_ia32_vcvtps2ph256(x, 0)
#if __clang__
typedef __fp16 TypedHalves __attribute__((vector_size(16)));
#define WIDEN(x) __builtin_convertvector((TypedHalves)(x), ManyFloats)
#else
#define WIDEN(x) __builtin_ia32_vcvtph2ps256(x)
#endif
#endif
typedef short ManyHalves __attribute__((vector_size(2 * HALF_LANES), aligned(2), may_alias));
typedef float ManyFloats __attribute__((vector_size(4 * HALF_LANES), aligned(4), may_alias));
#endif

INLINE float widened(uint16_t h) {
    const uint32_t magnitude = (uint32_t)(h & 0x7FFF) << 13;
    const uint32_t normal = magnitude + (magnitude >= 0x0F800000 ? 0x70000000 : 0x38000000);
    const float x = magnitude < 0x00800000 ? float_of(magnitude + 0x38800000) - 0x1p-14f : float_of(normal);
    return float_of(bits_of(x) | (uint32_t)(h & 0x8000) << 16);
}

INLINE uint16_t narrowed(float x) {
    const uint32_t magnitude = bits_of(x) & 0x7FFFFFFF;
    const uint32_t normal = ((magnitude + 0xFFF + (magnitude >> 13 & 1)) >> 13) - 0x1C000;
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) & 0x7FF;
    const uint32_t h = magnitude < 0x38800000 ? subnormal : LEAST(normal, 0x7C00u);
    return x != x ? 0x7FFF : h | (bits_of(x) >> 16 & 0x8000);
}

static __attribute__((noinline, unused)) void widen_each(int32_t n, float *restrict to,
                                                         const uint16_t *restrict from) {
    EACH(i) to[i] = widened(from[i]);
}

static __attribute__((noinline, unused)) void narrow_each(int32_t n, uint16_t *restrict to,
                                                          const float *restrict from) {
    EACH(i) to[i] = narrowed(from[i]);
}

INLINE void widen_run(int32_t n, float *restrict to, const uint16_t *restrict from) {
    int32_t i = 0;
#if __F16C__
    for (; i + HALF_LANES <= n; i += HALF_LANES)
        *(ManyFloats *)(to + i) = WIDEN(*(const ManyHalves *)(from + i));
#endif
    if (i < n) widen_each(n - i, to + i, from + i);
}

INLINE void narrow_run(int32_t n, uint16_t *restrict to, const float *restrict from) {
    int32_t i = 0;
#if __F16C__
    for (; i + HALF_LANES <= n; i += HALF_LANES)
        *(ManyHalves *)(to + i) = NARROW(*(const ManyFloats *)(from + i));
#endif
    if (i < n) narrow_each(n - i, to + i, from + i);
}
