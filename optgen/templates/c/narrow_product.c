/* out = keep * base + scale * (a @ b), for stacks of bfloat16 matrices, on Intel's AMX. The
   threads first pack both operands into the tiles that it loads. They then sum squares of the
   result in float32, and round each once. */

#include "pool.h"
#include "prelude.h"
#include "product_interface.h"

#if (__AMX_BF16__ || __AMXBF16__) && __AVX512BF16__ && __linux__
#include <sys/syscall.h>
#include <unistd.h>

#include "blocks.h"

/* A tile has SIDE rows of SIDE words, and a word is a pair of terms. The left operand's tiles
   have a row for each row of the result, and the right one's a column for each column. */
enum { SIDE = 16, TERMS = 2 * SIDE, TILE_WORDS = SIDE * SIDE, SQUARE = 2 * SIDE, LARGEST_PATCH = 256 };

typedef struct {
    uint16_t *at;
    int64_t down, across;
} NarrowBlock;

/* The matrices of a stack that are multiplied at one time. */
typedef struct {
    const Product *product;
    float *packed;
    int64_t first, count;
    int64_t down, across, depth; /* The result's squares, and the tiles along a sum. */
    int64_t patch, next, next_thread;
} Round;

INLINE NarrowBlock narrow_at(Matrices x, int64_t index, int64_t row, int64_t column) {
    if (!x.data) return (NarrowBlock){0};
    return (NarrowBlock){(uint16_t *)x.data + index * x.next + row * x.down + column * x.across, x.down,
                         x.across};
}

INLINE __m512i sixteen_in_words(const uint16_t *from, __mmask16 within) {
    return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(within, from));
}

/* A line is a row of the left operand or a column of the right one, and `from.down` steps to the next. */
INLINE void pack_tile(float *tile, NarrowBlock from, int64_t lines, int64_t terms, int is_left) {
    uint16_t padded[SIDE][TERMS];
    if (lines < SIDE || terms < TERMS || (from.down != 1 && from.across != 1)) {
        for (int i = 0; i < SIDE; i++)
            for (int k = 0; k < TERMS; k++)
                padded[i][k] = i < lines && k < terms ? from.at[i * from.down + k * from.across] : 0;
        from = (NarrowBlock){padded[0], TERMS, 1};
    }
    float turned[TILE_WORDS], *to = (from.across == 1) == is_left ? tile : turned;
    for (int i = 0; i < SIDE; i++)
        if (from.across == 1) {
            const uint16_t *line = from.at + i * from.down;
            FETCH(line, 4 * TERMS);
            _mm512_storeu_si512(to + i * SIDE, _mm512_loadu_si512(line));
        } else {
            const uint16_t *even = from.at + 2 * i * from.across, *odd = even + from.across;
            FETCH(even, 4 * SIDE), FETCH(odd, 4 * SIDE);
            const __m512i upper = _mm512_slli_epi32(sixteen_in_words(odd, 0xFFFF), 16);
            _mm512_storeu_si512(to + i * SIDE, upper | sixteen_in_words(even, 0xFFFF));
        }
    if (to == turned) copy_block(tile, SIDE, (Block){turned, 1, SIDE}, SIDE, SIDE);
}

/* A square's lines are two tiles for each step of the sum. The right operand's follow the left's. */
INLINE float *tiles_of(const Round *round, int64_t member, int is_left, int64_t line) {
    const int64_t square =
        member * (round->down + round->across) + (is_left ? 0 : round->down) + line / SQUARE;
    return round->packed + (square * round->depth * 2 + line % SQUARE / SIDE) * TILE_WORDS;
}

static void pack_operands(void *data) {
    Round *round = data;
    const Product *p = round->product;
    const int64_t down = parts(p->rows, round->patch), strips = down + parts(p->columns, round->patch);
    for (int64_t n; (n = take_next(&round->next)) < round->count * strips;) {
        const int is_left = n % strips < down;
        const int64_t member = n / strips, top = (n % strips - (is_left ? 0 : down)) * round->patch;
        const Matrices x = is_left ? p->a : (Matrices){p->b.data, p->b.next, p->b.across, p->b.down};
        const int64_t lines = is_left ? p->rows : p->columns;
        const int64_t tiles = 2 * parts(LEAST(round->patch, lines - top), SQUARE);
        /* In the order of the operand's memory. */
        const int by_lines = x.across == 1;
        for (int64_t outer = 0; outer < (by_lines ? tiles : round->depth); outer++)
            for (int64_t inner = 0; inner < (by_lines ? round->depth : tiles); inner++) {
                const int64_t line = top + (by_lines ? outer : inner) * SIDE, step = by_lines ? inner : outer;
                pack_tile(tiles_of(round, member, is_left, line) + 2 * step * TILE_WORDS,
                          narrow_at(x, round->first + member, LEAST(line, lines - 1), step * TERMS),
                          lines - line, p->terms - step * TERMS, is_left);
            }
    }
}

/* gcc does not know that tiles are loaded from memory and stored to it. */
#define MEMORY_IS_USED __asm__ volatile("" ::: "memory")

INLINE void sum_square(float *sums, const float *a, const float *b, int64_t depth) {
    MEMORY_IS_USED;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (; depth > 0; depth--, a += 2 * TILE_WORDS, b += 2 * TILE_WORDS) {
        _tile_loadd(4, a, 4 * SIDE);
        _tile_stream_loadd(6, b, 4 * SIDE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, b + TILE_WORDS, 4 * SIDE);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a + TILE_WORDS, 4 * SIDE);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, sums, 4 * SQUARE);
    _tile_stored(1, sums + SIDE, 4 * SQUARE);
    _tile_stored(2, sums + SIDE * SQUARE, 4 * SQUARE);
    _tile_stored(3, sums + SIDE * SQUARE + SIDE, 4 * SQUARE);
    MEMORY_IS_USED;
}

static void store_square(const Product *p, int64_t index, int64_t row, int64_t column, const float *sums) {
    const __mmask32 within = p->columns - column < SQUARE ? (1u << (p->columns - column)) - 1 : ~0u;
    const __m512 keep = _mm512_set1_ps((float)p->keep), scale = _mm512_set1_ps((float)p->scale);
    const NarrowBlock out = narrow_at(p->out, index, row, column),
                      base = narrow_at(p->base, index, row, column);
    const int64_t n = LEAST(SQUARE, p->rows - row);
    EACH(i) {
        __m512 halves[2];
        UNROLLED for (int h = 0; h < 2; h++) {
            __m512 start = _mm512_setzero_ps();
            if (base.at) {
                const __m512i words =
                    sixteen_in_words(base.at + i * base.down + h * SIDE, within >> h * SIDE);
                start = keep * (__m512)_mm512_slli_epi32(words, 16);
            }
            halves[h] = _mm512_fmadd_ps(scale, _mm512_loadu_ps(sums + i * SQUARE + h * SIDE), start);
        }
        _mm512_mask_storeu_epi16(out.at + i * out.down, within,
                                 (__m512i)_mm512_cvtne2ps_pbh(halves[1], halves[0]));
    }
}

INLINE void fetch_square(NarrowBlock x) {
    for (int i = 0; x.at && i < SQUARE; i++) FETCH(x.at, i * x.down);
}

static void sum_patches(void *data) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } tile_shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    Round *round = data;
    const Product *p = round->product;
    const int64_t patch = round->patch, down = parts(p->rows, patch), across = parts(p->columns, patch);
    float sums[SQUARE * SQUARE] __attribute__((aligned(64))),
        mirrored[SQUARE * SQUARE] __attribute__((aligned(64)));
    _tile_loadconfig(&tile_shapes);
    for (int64_t n; (n = take_next(&round->next)) < round->count * down * across;) {
        const int64_t member = n / down / across, index = round->first + member;
        const int64_t top = n % down * patch, left = n / down % across * patch;
        for (int64_t i = top; i < LEAST(top + patch, p->rows); i += SQUARE)
            for (int64_t j = p->symmetric && i > left ? i : left; j < LEAST(left + patch, p->columns);
                 j += SQUARE) {
                fetch_square(narrow_at(p->base, index, i, j)), fetch_square(narrow_at(p->out, index, i, j));
                sum_square(sums, tiles_of(round, member, 1, i), tiles_of(round, member, 0, j), round->depth);
                store_square(p, index, i, j, sums);
                if (!p->symmetric || i == j) continue;
                copy_block(mirrored, SQUARE, (Block){sums, 1, SQUARE}, SQUARE, SQUARE);
                store_square(p, index, j, i, mirrored);
            }
    }
    _tile_release();
}

/* Linux lets a process use the tiles only once it has asked. */
EXPORT int may_use_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

static void multiply_whole_matrices(void *data) {
    Round *all = data, own = {.product = all->product, .count = 1, .patch = LARGEST_PATCH};
    own.down = all->down, own.across = all->across, own.depth = all->depth;
    own.packed = tiles_of(all, take_next(&all->next_thread), 1, 0);
    while ((own.first = take_next(&all->next)) < all->product->count) {
        own.next = 0, pack_operands(&own);
        own.next = 0, sum_patches(&own);
    }
}

/* As `multiply`, but it passes over no zeros. */
EXPORT int multiply_narrow(const Product *p) {
    /* A thread that takes whole matrices finds their tiles in its own cache. */
    const int apart = p->count % p->threads == 0 || p->count > 4 * p->threads;
    Round round = {
        .product = p,
        .count = apart ? p->threads : p->count,
        .down = parts(p->rows, SQUARE),
        .across = parts(p->columns, SQUARE),
        .depth = parts(p->terms, TERMS),
        .patch = LARGEST_PATCH,
    };
    void *memory = allocate_scratch(round.count * (round.down + round.across) * round.depth * 2 * TILE_WORDS *
                                    sizeof(float));
    if (!memory) return 1;
    round.packed = scratch_in(memory);
    if (apart) run_in_pool(p->parallel, (unsigned)p->threads, multiply_whole_matrices, &round);
    else {
        while (round.patch > SQUARE &&
               round.count * parts(p->rows, round.patch) * parts(p->columns, round.patch) < 4 * p->threads)
            round.patch /= 2;
        run_in_pool(p->parallel, (unsigned)p->threads, pack_operands, &round);
        round.next = 0;
        run_in_pool(p->parallel, (unsigned)p->threads, sum_patches, &round);
    }
    free(memory);
    return 0;
}
#endif
