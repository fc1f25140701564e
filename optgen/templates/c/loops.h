/* The loop of a stage over its elements, a short run at a time.
   The compiler defines MOST_OPERANDS, as gcc vectorises no loop with arrays of varying length. */
#pragma once

#include "float16.h"
#include "formats.h"

/* A stage's equations for one element: `x` has a value for each operand, in and out. */
typedef void Element(real *x, const real *scalars, uint32_t index);

/* No element of a stage depends on another. Loops over operands must vanish before the
   loop over elements is vectorised. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define OPERANDS(k) _Pragma("clang loop unroll(full)") for (int k = 0; k < count; k++)
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#define OPERANDS(k) _Pragma("GCC unroll 1024") for (int k = 0; k < count; k++)
#endif
#define STAGE                                                                                                \
    const Place *restrict at, const real *restrict scalars, Element *element, const Access *access,          \
        const int count

enum { RUN = 64, FETCH_AHEAD = 2048 };
typedef uint32_t Pair __attribute__((aligned(2), may_alias));

INLINE void each_element(int32_t first, int32_t n, STAGE) {
    INDEPENDENT for (int32_t i = first; i < n; i++) {
        real x[MOST_OPERANDS];
        OPERANDS(k) x[k] = load(at[k], i, access[k]);
        element(x, scalars, at[0].index + (uint32_t)i);
        OPERANDS(k) store(at[k], i, access[k], x[k]);
    }
}

/* Two bfloat16 values are one word, so that a vector loop needs no shuffle to widen them. */
INLINE void each_pair(int32_t pairs, STAGE) {
    INDEPENDENT for (int32_t i = 0; i < pairs; i++) {
        real even[MOST_OPERANDS], odd[MOST_OPERANDS];
        OPERANDS(k) {
            const int reads = access[k].format && access[k].mode & READ;
            const uint32_t data = reads ? ((const Pair *)at[k].data)[i] : 0;
            const uint32_t rest = reads && has_rest(access[k]) ? ((const Pair *)at[k].rest)[i] : 0;
            even[k] = from_bfloat16((Halves){data << 16, rest << 16}, access[k].rounding);
            odd[k] = from_bfloat16((Halves){data & 0xFFFF0000, rest & 0xFFFF0000}, access[k].rounding);
        }
        element(even, scalars, at[0].index + 2 * (uint32_t)i);
        element(odd, scalars, at[0].index + 2 * (uint32_t)i + 1);
        OPERANDS(k) if (access[k].format && access[k].mode & WRITE) {
            const int rounding = access[k].rounding;
            const Halves a = to_bfloat16((float)even[k], rounding, noise(at[k].counter, 2 * (uint32_t)i), 0);
            const Halves b =
                to_bfloat16((float)odd[k], rounding, noise(at[k].counter + STRIDE, 2 * (uint32_t)i), 0);
            ((Pair *)at[k].data)[i] = a.data >> 16 | (b.data & 0xFFFF0000);
            if (has_rest(access[k])) ((Pair *)at[k].rest)[i] = a.rest >> 16 | (b.rest & 0xFFFF0000);
        }
    }
}

INLINE int goes_in_pairs(const Access *access, const int count) {
    int in_pairs = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;
    OPERANDS(k)
    if (access[k].format && access[k].mode)
        in_pairs &= access[k].format == BFLOAT16 && access[k].rounding != MASTER;
    return in_pairs;
}

INLINE void each_in_run(int32_t n, STAGE) {
    if (NO_BFLOAT16 || !goes_in_pairs(access, count)) each_element(0, n, at, scalars, element, access, count);
    else {
        each_pair(n / 2, at, scalars, element, access, count);
        if (n % 2) each_element(n - 1, n, at, scalars, element, access, count);
    }
}

/* The CPU's own prefetcher stops at each page, and while a tile is converted or reduced.
   Runs are short, as a long burst of these would stall. */
INLINE void fetch_later_run(const void *run, int64_t element_bytes) {
    _Pragma("GCC unroll 32") for (int64_t b = 0; b < RUN * element_bytes; b += 64)
        FETCH((const char *)run, FETCH_AHEAD + b);
}

INLINE void run_stage(int64_t n, STAGE) {
#if !__AVX512F__
    /* With narrower vectors these are bound by their arithmetic, and runs only add to it. */
    if (!NO_BFLOAT16 && goes_in_pairs(access, count)) {
        each_in_run((int32_t)n, at, scalars, element, access, count);
        return;
    }
#endif
    float tiles[MOST_OPERANDS][2][RUN] __attribute__((aligned(64)));
    for (int32_t start = 0; start < n; start += RUN) {
        const int32_t length = LEAST((int32_t)n - start, RUN);
        Place here[MOST_OPERANDS];
        OPERANDS(k) {
            const int format = access[k].format, reads = format == FLOAT16 && access[k].mode & READ;
            here[k] = at[k];
            here[k].counter += (uint32_t)start * STRIDE;
            here[k].index += (uint32_t)start;
            if (format && access[k].mode) {
                here[k].data = (char *)at[k].data + start * size_of(format);
                if (has_rest(access[k])) here[k].rest = (uint16_t *)at[k].rest + start;
                if (format != INT8) fetch_later_run(here[k].data, size_of(format));
                if (has_rest(access[k])) fetch_later_run(here[k].rest, 2);
            }
            if (!NO_FLOAT16 && reads) widen_run(length, tiles[k][0], here[k].data);
            if (!NO_FLOAT16 && reads && has_rest(access[k])) widen_run(length, tiles[k][1], here[k].rest);
            if (!NO_FLOAT16 && format == FLOAT16) here[k].data = tiles[k][0], here[k].rest = tiles[k][1];
        }
        each_in_run(length, here, scalars, element, access, count);
        OPERANDS(k) if (!NO_FLOAT16 && access[k].format == FLOAT16 && access[k].mode & WRITE) {
            narrow_run(length, (uint16_t *)at[k].data + start, tiles[k][0]);
            if (has_rest(access[k])) narrow_run(length, (uint16_t *)at[k].rest + start, tiles[k][1]);
        }
    }
}
