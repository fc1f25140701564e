/* The random numbers of draws.py. */
#pragma once

#include "functions.h"

INLINE real uniform(uint32_t index, real high, real low, real salt, uint32_t lane) {
    const uint32_t start = ((uint32_t)(int32_t)high << 16) + (uint32_t)(int32_t)low;
    const uint32_t bits = mix(mix(index + start) + (uint32_t)(int32_t)salt + (lane << 24));
    return ((real)(int32_t)(bits >> 9) + (real)0.5) * (real)0x1p-23;
}

#if DOUBLE
INLINE real log_of_uniform(real u) { return log(u); }
INLINE real cos_of_turns(real u) { return cos(6.283185307179586 * u); }
#else
/* libm's do not vectorise. These series reach float32's precision between 0 and 1. */
INLINE float log_of_uniform(float u) {
    const int32_t octaves = (int32_t)(0x3FB504F3 - bits_of(u)) >> 23; /* To within a root of 2 of 1. */
    const float near_one = float_of(bits_of(u) + ((uint32_t)octaves << 23));
    const float s = (near_one - 1) / (near_one + 1), z = s * s;
    const float series = 2 + z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    return s * series - (float)octaves * 0.6931471805599453f;
}
INLINE float cos_of_turns(float u) {
    const float x = 6.283185307179586f * (fabs(u - 0.5f) - 0.25f), z = x * x;
    const float late = 1.0f / 5040 - z * (1.0f / 362880 - z * (1.0f / 39916800));
    return x * (1 - z * (1.0f / 6 - z * (1.0f / 120 - z * late)));
}
#endif

INLINE real normal(uint32_t index, real high, real low, real salt) {
    const real radius = sqrt(-2 * log_of_uniform(uniform(index, high, low, salt, 0)));
    return radius * cos_of_turns(uniform(index, high, low, salt, 1));
}
