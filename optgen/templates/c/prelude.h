/* What the stages and the driver share. DOUBLE picks the arithmetic's type. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

#if DOUBLE
typedef double real;
typedef uint64_t word;
#define MATH(name) __builtin_##name
#define REAL FLOAT64
#else
typedef float real;
typedef uint32_t word;
#define MATH(name) __builtin_##name##f
#define REAL FLOAT32
#endif
#define INLINE static inline __attribute__((always_inline))
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

INLINE uint32_t bits_of(float x) {
    uint32_t b;
    memcpy(&b, &x, 4);
    return b;
}
INLINE float float_of(uint32_t b) {
    float x;
    memcpy(&x, &b, 4);
    return x;
}
#define EACH(i) for (int64_t i = 0; i < n; i++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

/* It may point past a tensor, so the address is no pointer until the last moment. */
#define FETCH(from, ahead)                                                                                   \
    __builtin_prefetch((const void *)((uintptr_t)(from) + (uintptr_t)(ahead) * sizeof *(from)))

/* Of the elements that a stage sees, which for INT8 are decoded ones. */
INLINE int64_t size_of(int64_t format) {
    return format == INT8 ? sizeof(real) : format == FLOAT64 ? 8 : format == FLOAT32 ? 4 : 2;
}

/* Where a run of one operand's elements starts. */
typedef struct {
    void *data, *rest;
    uint32_t counter, index; /* For stochastic rounding, and for a spec's random numbers. */
} Place;

/* The hash of hashing.py. */
INLINE uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    x = (x ^ (x >> 15)) * 0x735A2D97u;
    return x ^ (x >> 15);
}

/* Counters come multiplied by STRIDE, so that a stage's operands share `i * STRIDE`. */
#define STRIDE 0x61C88647u
#define SCRAMBLE 0x735A2D97u
INLINE uint32_t first_counter(int64_t key, int64_t operand, int64_t start) {
    return (mix((uint32_t)(key + operand)) + (uint32_t)((key >> 32) + start)) * STRIDE;
}
INLINE uint32_t noise(uint32_t counter, uint32_t i) {
    const uint32_t x = counter + i * STRIDE;
    return (x ^ (x >> 15)) * SCRAMBLE;
}
