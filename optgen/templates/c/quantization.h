/* The 8-bit code, as in quantization.py. */
#pragma once

#include "prelude.h"

enum { BLOCK = 256 };

INLINE void dequantize(int64_t n, real *restrict tile, const int8_t *restrict codes, float scale,
                       const int is_signed) {
    const int32_t top = (int32_t)(bits_of(scale) & 0x7FFFFFFF);
    const int32_t levels = is_signed ? 126 : 253, fine = is_signed ? 80 : 176;
    EACH(i) {
        const int32_t raw = codes[i], code = is_signed ? abs(raw) : raw & 255, steps = levels - code;
        const int32_t coarse = 4 * steps - 3 * fine;
        int32_t magnitude = (int32_t)((uint32_t)top - ((uint32_t)(steps > coarse ? steps : coarse) << 19));
        magnitude = magnitude > 1 ? magnitude : 1;
        magnitude = code == 0 ? 0 : magnitude;
        magnitude = steps < 0 ? (int32_t)(0x7F400000 - ((uint32_t)steps << 22)) : magnitude;
        tile[i] = float_of((uint32_t)magnitude | (is_signed ? (uint32_t)raw & 0x80000000 : 0));
    }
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
    if (!finite) encode_block((uint32_t)n, tile, codes, top, counter, is_signed, 0);
    else if (is_signed) encode_block((uint32_t)n, tile, codes, top, counter, 1, 1);
    else encode_block((uint32_t)n, tile, codes, top, counter, 0, 1);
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
