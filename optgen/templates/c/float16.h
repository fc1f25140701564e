/* Converts runs of float16, with the CPU's own instructions where it has them. */
#pragma once

#include "prelude.h"

#if __F16C__
typedef short EightHalves __attribute__((vector_size(16), aligned(2), may_alias));
typedef float EightFloats __attribute__((vector_size(32), aligned(4), may_alias));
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

/* By builtins, as <immintrin.h> takes longer to read than all the rest takes to compile. */
static __attribute__((noinline, unused)) void widen_run(int32_t n, float *restrict to,
                                                        const uint16_t *restrict from) {
    int32_t i = 0;
#if __F16C__ && !__clang__
    for (; i + 8 <= n; i += 8)
        *(EightFloats *)(to + i) = __builtin_ia32_vcvtph2ps256(*(const EightHalves *)(from + i));
#elif __F16C__
    typedef __fp16 Eight __attribute__((vector_size(16), aligned(2), may_alias));
    for (; i + 8 <= n; i += 8)
        *(EightFloats *)(to + i) = __builtin_convertvector(*(const Eight *)(from + i), EightFloats);
#endif
    for (; i < n; i++) to[i] = widened(from[i]);
}

static __attribute__((noinline, unused)) void narrow_run(int32_t n, uint16_t *restrict to,
                                                         const float *restrict from) {
    int32_t i = 0;
#if __F16C__
    for (; i + 8 <= n; i += 8)
        *(EightHalves *)(to + i) = __builtin_ia32_vcvtps2ph256(*(const EightFloats *)(from + i), 0);
#endif
    for (; i < n; i++) to[i] = narrowed(from[i]);
}
