/* Loads and stores of one element, in each format and rounding. */
#pragma once

#include "prelude.h"

/* The runtime says which formats no operand has. gcc would inline and unroll their code
   before it saw that it is dead, which is half of a build. */
#ifndef NO_FLOAT16
#define NO_FLOAT16 0
#define NO_BFLOAT16 0
#endif

/* How a stage uses an operand. These are constants, so each call leaves only its own lines. */
typedef struct {
    int mode, format, rounding;
} Access;

INLINE int has_rest(Access access) { return access.rounding == KAHAN || access.rounding == MASTER; }

/* A compensation beyond the weight's last place is that of a weight that has been replaced. */
INLINE float compensated(float x, float rest, const int format) {
    const float size = __builtin_fabsf(x), lost = __builtin_fabsf(rest);
    const int fits = format == BFLOAT16 ? lost <= size * 0x1p-7f
                                        : (lost <= size * 0x1p-10f) | ((lost <= size) & (lost <= 0x1p-24f));
    return x + float_of(bits_of(rest) & -(uint32_t)fits);
}

/* A bfloat16 value and its second tensor's, each in the upper half of a word. */
typedef struct {
    uint32_t data, rest;
} Halves;

INLINE float from_bfloat16(Halves x, const int rounding) {
    if (rounding == KAHAN) return compensated(float_of(x.data), float_of(x.rest), BFLOAT16);
    if (rounding != MASTER) return float_of(x.data);
    const uint32_t joined = x.data + (uint32_t)((int32_t)x.rest >> 16);
    const uint32_t is_stale = -(uint32_t)((float_of(x.data) == 0) | (float_of(joined) != float_of(joined)));
    return float_of(joined ^ ((joined ^ x.data) & is_stale));
}

/* Rounding would carry through a NaN whose lower half is not zero. Where all inputs are
   bfloat16 there is no such NaN, and `guard` is off. The results' lower halves are left over. */
INLINE Halves to_bfloat16(float x, const int rounding, uint32_t random, const int guard) {
    const uint32_t b = bits_of(x), is_number = guard && x != x ? 0 : ~0u;
    if (rounding == STOCHASTIC) return (Halves){b + (random >> 16 & is_number), 0};
    if (rounding == MASTER) return (Halves){b + (0x8000 & is_number), b << 16};
    const uint32_t nearest = b + ((0x7FFF + (b >> 16 & 1)) & is_number);
    const float kept = float_of(nearest & 0xFFFF0000), lost = __builtin_fabsf(kept) < INFINITY ? x - kept : 0;
    return (Halves){nearest, bits_of(lost) + (random >> 16)};
}

/* `x` rounded by the `random` bits, to a value that float16 holds exactly. Its subnormals
   have the spacing of its first normal octave, to which they are lifted. */
INLINE float dithered_half(float x, uint32_t random) {
    const float size = __builtin_fabsf(x), lift = size < 0x1p-14f ? 0x1p-14f : 0;
    const float rounded = float_of((bits_of(size + lift) + (x == x ? random >> 19 : 0)) & ~0x1FFFu) - lift;
    return __builtin_copysignf(rounded, x);
}

/* What rounding to the nearest float16 leaves out. Adding a number whose last place is
   float16's does that rounding. */
INLINE float lost_by_half(float x) {
    const uint32_t octave = bits_of(x) & 0x7F800000;
    const float large = float_of((octave > 0x38800000 ? octave : 0x38800000) + 0x06C00000);
    return __builtin_fabsf(x) < 65520 ? x - (x + large - large) : 0;
}

/* FLOAT16 and INT8 operands come as tiles, which are converted before and after the loop. */
INLINE real load(Place place, int32_t i, Access access) {
    if (access.format == ABSENT || !(access.mode & READ)) return 0;
    if (access.format == INT8) return ((const real *)place.data)[i];
    if (access.format == FLOAT64) return (real)((const double *)place.data)[i];
    if (access.format == BFLOAT16) {
        const uint32_t rest = has_rest(access) ? ((const uint16_t *)place.rest)[i] : 0;
        return from_bfloat16((Halves){(uint32_t)((const uint16_t *)place.data)[i] << 16, rest << 16},
                             access.rounding);
    }
    const float x = ((const float *)place.data)[i];
    return !NO_FLOAT16 && access.rounding == KAHAN ? compensated(x, ((const float *)place.rest)[i], FLOAT16)
                                                   : x;
}

INLINE void store(Place place, int32_t i, Access access, real value) {
    const uint32_t random = noise(place.counter, (uint32_t)i);
    if (access.format == ABSENT || !(access.mode & WRITE)) return;
    if (access.format == INT8) ((real *)place.data)[i] = value;
    else if (access.format == FLOAT64) ((double *)place.data)[i] = value;
    else if (access.format == BFLOAT16) {
        const Halves x = to_bfloat16((float)value, access.rounding, random, 1);
        ((uint16_t *)place.data)[i] = x.data >> 16;
        if (has_rest(access)) ((uint16_t *)place.rest)[i] = x.rest >> 16;
    } else {
        const float x = (float)value;
        ((float *)place.data)[i] =
            !NO_FLOAT16 && access.rounding == STOCHASTIC ? dithered_half(x, random) : x;
        if (!NO_FLOAT16 && access.rounding == KAHAN)
            ((float *)place.rest)[i] = dithered_half(lost_by_half(x), random);
    }
}
