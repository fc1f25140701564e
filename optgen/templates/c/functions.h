/* The functions that equations may call. */
#pragma once

#include "prelude.h"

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

/* By bits: of chained `?:`s, a compiler makes branches that it cannot vectorise. */
INLINE real where(int test, real a, real b) {
    union {
        real value;
        word bits;
    } x = {a}, y = {b};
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

INLINE real floor_divide(real a, real b) { return b == 0 ? a / b : MATH(rint)((a - modulo(a, b)) / b); }

#if !DOUBLE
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
#if !DOUBLE
        if (y == (real)(1.0 / 3)) return cube_root(x);
#endif
    }
    return MATH(pow)(x, y);
}
