/* Loads and stores of one element, in each format and rounding. */
#pragma once

#include "prelude.h"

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

/* A compensation beyond the weight's last place is that of a weight that has been replaced. */
INLINE float compensated(float x, float rest, const int format) {
    const float size = __builtin_fabsf(x), lost = __builtin_fabsf(rest);
    const int fits = format == BFLOAT16 ? lost <= size * 0x1p-7f
                                        : (lost <= size * 0x1p-10f) | ((lost <= size) & (lost <= 0x1p-24f));
    return x + float_of(bits_of(rest) & -(uint32_t)fits);
}

/* `format` and `rounding` are constants, so each call leaves only its own lines. The driver
   decodes an INT8 operand into a tile of reals, and encodes it afterwards. */
INLINE real load(Place place, int32_t i, const int format, const int rounding) {
    if (format == ABSENT) return 0;
    if (format == INT8) return ((const real *)place.data)[i];
    if (format == FLOAT64) return (real)((const double *)place.data)[i];
    if (format == FLOAT32) return ((const float *)place.data)[i];
    const float x = widen(((const uint16_t *)place.data)[i], format);
    if (rounding == MASTER) return float_of(bits_of(x) + (x == 0 ? 0 : (uint32_t)(int16_t)place.rest[i]));
    return rounding == KAHAN ? compensated(x, widen(place.rest[i], format), format) : x;
}

INLINE void store_kahan(Place place, int32_t i, const int format, float value) {
    const uint32_t nearest = narrow(value, format, 0, 0), random = noise(place.counter, (uint32_t)i);
    const float kept = format == BFLOAT16 ? float_of(nearest & 0xFFFF0000) : widen(nearest >> 16, format);
    const float lost = __builtin_fabsf(kept) < INFINITY ? value - kept : 0;
    ((uint16_t *)place.data)[i] = nearest >> 16;
    place.rest[i] =
        (format == BFLOAT16 ? bits_of(lost) + (random >> 16) : narrow(lost, format, 1, random)) >> 16;
}

INLINE void store_master(Place place, int32_t i, float value) {
    ((uint16_t *)place.data)[i] = (bits_of(value) + (value == value ? 0x8000 : 0)) >> 16;
    place.rest[i] = (uint16_t)bits_of(value);
}

INLINE void store(Place place, int32_t i, const int format, const int rounding, real value) {
    if (format == ABSENT) return;
    if (format == INT8) ((real *)place.data)[i] = value;
    else if (format == FLOAT64) ((double *)place.data)[i] = value;
    else if (format == FLOAT32) ((float *)place.data)[i] = (float)value;
    else if (rounding == MASTER) store_master(place, i, (float)value);
    else if (rounding == KAHAN) store_kahan(place, i, format, (float)value);
    else
        ((uint16_t *)place.data)[i] =
            narrow((float)value, format, rounding == STOCHASTIC, noise(place.counter, (uint32_t)i)) >> 16;
}
