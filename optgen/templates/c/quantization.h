/* The 8-bit code, as in quantization.py. */
#pragma once

#include "prelude.h"

enum { BLOCK = 256 };

INLINE void dequantize(int64_t n, real *restrict tile, const int8_t *restrict codes, float scale,
                       const int is_signed) {
    const int16_t top = (int16_t)(bits_of(scale) >> 16 & 0x7FFF);
    const int16_t levels = is_signed ? 126 : 253, fine = is_signed ? 80 : 176;
    /* A value's lower 16 bits are zero, so the upper ones are found in twice as many lanes. */
    uint16_t upper[BLOCK];
    EACH(i) {
        const int16_t raw = codes[i], code = is_signed ? (raw < 0 ? -raw : raw) : raw & 255;
        const int16_t steps = levels - code, coarse = 4 * steps - 3 * fine;
        int16_t magnitude = top - (int16_t)((steps > coarse ? steps : coarse) * 8);
        magnitude = magnitude > 0 ? magnitude : 0;
        magnitude = code == 0 ? 0 : magnitude;
        magnitude = steps < 0 ? (int16_t)(0x7F40 - steps * 64) : magnitude;
        upper[i] = (uint16_t)magnitude | (is_signed ? raw & 0x8000 : 0);
    }
    EACH(i) tile[i] = float_of((uint32_t)upper[i] << 16);
    /* Under so low a top, a code may lie below float32's range. It still is not zero. */
    if (top <= 8 * (4 * levels - 3 * fine))
        EACH(i)
            if (codes[i] && !(upper[i] & 0x7FFF)) tile[i] = float_of((uint32_t)upper[i] << 16 | 1);
}

INLINE void encode_block(uint32_t n, const real *restrict tile, int8_t *restrict codes, int32_t top,
                         uint32_t counter, const int is_signed, const int finite) {
    const int32_t levels = is_signed ? 126 : 253, knee = (is_signed ? 80 : 176) << 19;
    for (uint32_t i = 0; i < n; i++) {
        const float x = (float)tile[i];
        const int32_t magnitude = (int32_t)(bits_of(x) & 0x7FFFFFFF);
        const int32_t depth = finite || top > magnitude ? top - magnitude : 0;
        const int32_t coarse = knee + ((depth - knee) >> 2);
        int32_t code = levels - ((LEAST(depth, coarse) + (int32_t)(noise(counter, i) >> 13)) >> 19);
        code = code > !is_signed ? code : !is_signed;
        code = magnitude == 0 ? 0 : code;
        if (!finite) code = magnitude == 0x7F800000 ? levels + 1 : code;
        if (is_signed) code = x < 0 ? -code : code;
        if (!finite) code = magnitude > 0x7F800000 ? levels + 2 : code;
        codes[i] = (int8_t)code;
    }
}

#if __AVX2__ && !__AVX512F__ && !DOUBLE
#include <immintrin.h>

/* `encode_block` for a whole block of finite values, in half the instructions that
   compilers find for it. With AVX-512 theirs is the quicker. */
INLINE void encode_finite(const float *restrict tile, int8_t *restrict codes, int32_t top, uint32_t counter,
                          const int is_signed) {
    typedef uint32_t Eight __attribute__((vector_size(32)));
    const uint32_t levels = is_signed ? 126 : 253, knee = (is_signed ? 80 : 176) << 19;
    Eight counters = counter + (Eight){0, 1, 2, 3, 4, 5, 6, 7} * STRIDE;
    for (int i = 0; i < BLOCK; i += 32) {
        __m256i parts[4];
        for (int k = 0; k < 4; k++, counters += 8 * STRIDE) {
            const __m256i bits = _mm256_loadu_si256((const __m256i *)(tile + i + 8 * k));
            const Eight magnitude = (Eight)bits & 0x7FFFFFFF, random = (counters ^ counters >> 15) * SCRAMBLE;
            const Eight depth = (uint32_t)top - magnitude, coarse = (depth + 3 * knee) >> 2;
            const Eight position = (Eight)_mm256_min_epu32((__m256i)depth, (__m256i)coarse);
            const __m256i code = (__m256i)(levels - ((position + (random >> 13)) >> 19));
            parts[k] =
                _mm256_sign_epi32(_mm256_max_epi32(code, _mm256_set1_epi32(!is_signed)), (__m256i)magnitude);
            if (is_signed) parts[k] = _mm256_sign_epi32(parts[k], bits);
        }
        const __m256i a = _mm256_packs_epi32(parts[0], parts[1]), b = _mm256_packs_epi32(parts[2], parts[3]);
        const __m256i bytes = is_signed ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b);
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_storeu_si256((__m256i *)(codes + i), _mm256_permutevar8x32_epi32(bytes, order));
    }
}
#else
#define encode_finite(tile, codes, top, counter, is_signed)                                                  \
    encode_block(BLOCK, tile, codes, top, counter, is_signed, 1)
#endif

static float quantize(int64_t n, const real *restrict tile, int8_t *restrict codes, uint32_t counter) {
    uint32_t largest = 0, highest = 0;
    EACH(i) {
        const uint32_t b = bits_of((float)tile[i]), magnitude = b & 0x7FFFFFFF;
        largest = magnitude > largest ? magnitude : largest;
        highest = b > highest ? b : highest;
    }
    int is_signed = highest > 0x80000000;
    const int finite = largest <= 0x7F600000;
    if (!finite) {
        largest = is_signed = 0;
        EACH(i) {
            const uint32_t magnitude = bits_of((float)tile[i]) & 0x7FFFFFFF;
            if (magnitude < 0x7F800000 && magnitude > largest) largest = magnitude;
            is_signed |= tile[i] < 0;
        }
    }
    int32_t top = (int32_t)((largest + 0x1FFFFF) & ~0x1FFFFFu);
    top = top < 0x00800000 ? 0x00800000 : LEAST(top, 0x7F600000);
    if (!finite || n < BLOCK) encode_block((uint32_t)n, tile, codes, top, counter, is_signed, 0);
    else if (is_signed) encode_finite(tile, codes, top, counter, 1);
    else encode_finite(tile, codes, top, counter, 0);
    return float_of((uint32_t)top | (uint32_t)is_signed << 31);
}

static void load_codes(int64_t n, real *restrict tile, const int8_t *codes, const float *scales,
                       int64_t start) {
    for (int64_t done = 0, count; done < n; done += count) {
        const int64_t at = start + done;
        count = LEAST(n - done, BLOCK - at % BLOCK);
        if (scales[at / BLOCK] < 0) dequantize(count, tile + done, codes + at, scales[at / BLOCK], 1);
        else dequantize(count, tile + done, codes + at, scales[at / BLOCK], 0);
    }
}

/* Only a stage with no reduction stores, so its tiles start at whole blocks. */
static void store_codes(int64_t n, const real *restrict tile, int8_t *codes, float *scales, int64_t start,
                        uint32_t counter) {
    for (int64_t done = 0; done < n; done += BLOCK)
        scales[(start + done) / BLOCK] = quantize(LEAST(n - done, BLOCK), tile + done, codes + start + done,
                                                  counter + (uint32_t)done * STRIDE);
}
