/* What the products share: vectors of float32 on x86, and copies of blocks that may transpose them. */
#pragma once

#include <immintrin.h>

#include "prelude.h"

#define UNROLLED _Pragma("GCC unroll 16")
#if __AVX512F__
typedef __m512 Vector;
#define VECTOR(name) _mm512_##name##_ps
#else
typedef __m256 Vector;
#define VECTOR(name) _mm256_##name##_ps
#endif
enum { VECTOR_LANES = sizeof(Vector) / sizeof(float), LINE = 16 };

/* The steps between rows and between columns count elements. */
typedef struct {
    float *at;
    int64_t down, across;
} Block;

INLINE Block block_at(Block x, int64_t row, int64_t column) {
    return (Block){x.at + row * x.down + column * x.across, x.down, x.across};
}
INLINE Block transposed(Block x) { return (Block){x.at, x.across, x.down}; }

INLINE void transpose_8_by_8(float *to, int64_t to_pitch, const float *from, int64_t pitch) {
    UNROLLED for (int half = 0; half < 2; half++, from += 4, to += 4 * to_pitch) {
        __m256 rows[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * pitch));
            rows[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * pitch), 1);
        }
        const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        const __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(to, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + to_pitch, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + 2 * to_pitch, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + 3 * to_pitch, _mm256_shuffle_ps(c, d, 0xEE));
    }
}

/* Into rows that lie `pitch` apart. */
static void copy_block(float *to, int64_t pitch, Block from, int64_t rows, int64_t columns) {
    int64_t rows_done = 0, columns_done = 0;
    if (from.across == 1) {
        columns_done = columns / VECTOR_LANES * VECTOR_LANES;
        for (; rows_done < rows; rows_done++)
            for (int64_t j = 0; j < columns_done; j += VECTOR_LANES) {
                const float *source = block_at(from, rows_done, j).at;
                FETCH(source, 8 * from.down);
                VECTOR(storeu)(to + rows_done * pitch + j, VECTOR(loadu)(source));
            }
    } else if (from.down == 1) {
        rows_done = rows / 8 * 8, columns_done = columns / 8 * 8;
        for (int64_t j = 0; j < columns_done; j += 8)
            for (int64_t i = 0; i < rows_done; i += 8) {
                const float *source = block_at(from, i, j).at;
                /* Two rounds share a line, so each fetches half of the next eight columns. */
                UNROLLED for (int k = 0; k < 4; k++) FETCH(source, (8 + k + (i & 8) / 2) * from.across);
                transpose_8_by_8(to + i * pitch + j, pitch, source, from.across);
            }
    }
    for (int64_t i = columns_done < columns ? 0 : rows_done; i < rows; i++)
        for (int64_t j = i < rows_done ? columns_done : 0; j < columns; j++)
            to[i * pitch + j] = *block_at(from, i, j).at;
}
