/* out = keep * base + scale * (a @ b), for stacks of float32 matrices, after Goto and van de
   Geijn. A thread takes a patch of `out`. For each DEPTH terms of the sums, it packs that part
   of `b` into panels, and meets each panel with a few rows of `a` in a tile of registers.

   Every element adds its terms in one order, so the patches and threads change no bit. */

#include "pool.h"
#include "prelude.h"
#include "product_interface.h"

#if __AVX2__ && __FMA__
#include "blocks.h"

enum { ROWS = 6, VECTORS = VECTOR_LANES / 4, PANEL = VECTORS * VECTOR_LANES, DEPTH = 256 };
/* A patch is a whole number of these high and wide. The packed panels fit the second cache. */
enum { BAND = 96, NARROWEST = 64, WIDEST = 256 };
enum { A_PITCH = DEPTH + LINE, SCRATCH = DEPTH * WIDEST + BAND * A_PITCH };

typedef struct {
    int64_t start, stop;
} Range;

typedef struct {
    const Product *product;
    float *scratch;
    int64_t height, width, down, across, next_patch, next_thread;
} Grid;

INLINE int64_t length(Range x) { return x.stop - x.start; }
INLINE Range part_of(int64_t start, int64_t most, int64_t stop) {
    return (Range){start, LEAST(start + most, stop)};
}

INLINE Block member(Matrices x, int64_t index) {
    return (Block){x.data ? (float *)x.data + index * x.next : NULL, x.down, x.across};
}

/* A whole tile: `to` = keep * `from` + scale * the sum of `count` terms. */
static __attribute__((noinline)) void run_tile(int64_t count, const float *const *rows, const float *panel,
                                               Block to, Block from, float keep, float scale, int64_t ahead) {
    Vector sums[ROWS][VECTORS] = {0};
    const float *a[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) {
        a[i] = rows[i];
        UNROLLED for (int j = 0; j < PANEL; j += LINE) FETCH(to.at, i * to.down + j);
        if (from.at) UNROLLED for (int j = 0; j < PANEL; j += LINE) FETCH(from.at, i * from.down + j);
    }
    for (int64_t k = 0; k < count;) {
        UNROLLED for (int i = 0; i < ROWS; i++) FETCH(a[i], ahead + k);
        const int64_t stop = LEAST(k + LINE, count);
        _Pragma("GCC unroll 4") for (; k < stop; k++, panel += PANEL) {
            Vector b[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) b[v] = VECTOR(load)(panel + v * VECTOR_LANES);
            UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] =
                VECTOR(fmadd)(VECTOR(set1)(a[i][k]), b[v], sums[i][v]);
        }
    }
    UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        const int64_t j = v * VECTOR_LANES;
        Vector start = VECTOR(setzero)();
        if (from.at) start = VECTOR(mul)(VECTOR(set1)(keep), VECTOR(loadu)(from.at + i * from.down + j));
        VECTOR(storeu)(to.at + i * to.down + j, VECTOR(fmadd)(VECTOR(set1)(scale), sums[i][v], start));
    }
}

/* Of `terms`, those that a triangular operand does not make zero in this tile. */
INLINE Range nonzero_terms(const Product *p, Range terms, Range rows, Range columns) {
    if (p->a_triangle == UPPER && rows.start > terms.start) terms.start = rows.start;
    if (p->b_triangle == LOWER && columns.start > terms.start) terms.start = columns.start;
    if (p->a_triangle == LOWER) terms.stop = LEAST(terms.stop, rows.stop);
    if (p->b_triangle == UPPER) terms.stop = LEAST(terms.stop, columns.stop);
    return terms;
}

/* `a` and `panel` start at the tile's first row and column, and at the first of `terms`. */
INLINE void add_terms(const Product *p, Block out, Block base, Block a, const float *panel, Range terms,
                      Range rows, Range columns) {
    const Range wanted = nonzero_terms(p, terms, rows, columns);
    const int64_t count = length(wanted) > 0 ? length(wanted) : 0;
    if (!count && terms.start) return;
    const int64_t skipped = count ? wanted.start - terms.start : 0;
    /* A tile at the edge repeats its last row, and goes by way of a whole one. */
    const float *starts[ROWS];
    for (int i = 0; i < ROWS; i++) starts[i] = block_at(a, LEAST(i, length(rows) - 1), skipped).at;
    const Block to = block_at(out, rows.start, columns.start);
    const Block from = terms.start ? to : base.at ? block_at(base, rows.start, columns.start) : base;
    const float keep = terms.start ? 1 : (float)p->keep, scale = (float)p->scale;
    panel += skipped * PANEL;
    if (length(rows) == ROWS && length(columns) == PANEL) {
        run_tile(count, starts, panel, to, from, keep, scale, ROWS * a.down);
        return;
    }
    float values[ROWS * PANEL] = {0};
    const Block whole = {values, PANEL, 1};
    if (from.at) copy_block(values, PANEL, from, length(rows), length(columns));
    run_tile(count, starts, panel, whole, whole, keep, scale, ROWS * a.down);
    copy_block(to.at, to.down, whole, length(rows), length(columns));
}

static void add_base(Block to, Block from, Block base, float keep, int64_t rows, int64_t n) {
    for (int64_t row = 0; row < rows; row++) {
        float *result = block_at(to, row, 0).at;
        const float *values = block_at(from, row, 0).at, *start = block_at(base, row, 0).at;
        for (int64_t j = 0; j < n; j += LINE) FETCH(start, 4 * base.down + j), FETCH(result, 4 * to.down + j);
        EACH(j) result[j] = __builtin_fmaf(keep, start[j], values[j]);
    }
}

/* A symmetric product was computed without its base, down to the squares on the diagonal. */
static void mirror(const Product *p, Block out, Block base, Range rows, Range columns, float *scratch) {
    for (int64_t j = columns.start; j < columns.stop; j += NARROWEST) {
        const int64_t width = LEAST(NARROWEST, columns.stop - j);
        for (int64_t i = rows.start; i < LEAST(rows.stop, j + width); i += BAND) {
            const int64_t height = LEAST(BAND, LEAST(rows.stop, j + width) - i);
            const Block upper = block_at(out, i, j), turned = {scratch, BAND, 1};
            if (i < j) {
                const int64_t above = LEAST(height, j - i);
                const Block lower = block_at(out, j, i);
                copy_block(scratch, BAND, transposed(upper), width, above);
                if (base.at) add_base(lower, turned, block_at(base, j, i), (float)p->keep, width, above);
                else copy_block(lower.at, lower.down, turned, width, above);
            }
            if (base.at) add_base(upper, upper, block_at(base, i, j), (float)p->keep, height, width);
        }
    }
}

static void run_patch(const Product *p, int64_t index, Range rows, Range columns, float *scratch) {
    const Block out = member(p->out, index), a = member(p->a, index), b = member(p->b, index);
    const Block base = member(p->base, index), start = p->symmetric ? (Block){0} : base;
    float *panels = scratch, *packed_a = scratch + DEPTH * WIDEST;
    if (p->symmetric) rows.stop = LEAST(rows.stop, columns.stop);
    for (int64_t k = 0; k < p->terms && length(rows) > 0; k += DEPTH) {
        const Range terms = part_of(k, DEPTH, p->terms);
        if (k && length(nonzero_terms(p, terms, rows, columns)) <= 0) continue;
        for (int64_t j = columns.start; j < columns.stop; j += PANEL) {
            float *panel = panels + (j - columns.start) * DEPTH;
            if (columns.stop - j < PANEL) memset(panel, 0, DEPTH * PANEL * sizeof(float));
            copy_block(panel, PANEL, block_at(b, k, j), length(terms), LEAST(PANEL, columns.stop - j));
        }
        for (int64_t top = rows.start; top < rows.stop; top += BAND) {
            const Range band = part_of(top, BAND, rows.stop);
            if (k && length(nonzero_terms(p, terms, band, columns)) <= 0) continue;
            Block left = block_at(a, top, k);
            if (a.across != 1) {
                copy_block(packed_a, A_PITCH, left, length(band), length(terms));
                left = (Block){packed_a, A_PITCH, 1};
            }
            for (int64_t i = top; i < band.stop; i += ROWS)
                for (int64_t j = columns.start; j < columns.stop; j += PANEL) {
                    const int64_t end = p->symmetric ? (j / NARROWEST + 1) * NARROWEST : band.stop;
                    if (i < end)
                        add_terms(p, out, start, block_at(left, i - top, 0),
                                  panels + (j - columns.start) * DEPTH, terms,
                                  part_of(i, ROWS, LEAST(end, band.stop)), part_of(j, PANEL, columns.stop));
                }
        }
    }
    if (p->symmetric) mirror(p, out, base, rows, columns, scratch);
}

static void run_patches(void *data) {
    Grid *grid = data;
    const Product *p = grid->product;
    float *scratch = grid->scratch + take_next(&grid->next_thread) * SCRATCH;
    const int64_t patches = p->count * grid->down * grid->across;
    for (int64_t n; (n = take_next(&grid->next_patch)) < patches;) {
        /* The columns with the most work come first, so that the threads end together. */
        const int64_t turn = n / grid->down % grid->across;
        const int64_t column = p->b_triangle == LOWER ? turn : grid->across - 1 - turn;
        run_patch(p, n / grid->down / grid->across,
                  part_of(n % grid->down * grid->height, grid->height, p->rows),
                  part_of(column * grid->width, grid->width, p->columns), scratch);
    }
}

/* The largest patches that leave each thread several: each packs its own part of both operands. */
static Grid grid_for(const Product *p) {
    Grid grid = {.product = p, .height = parts(p->rows, BAND) * BAND, .width = WIDEST};
    for (;;) {
        grid.down = parts(p->rows, grid.height), grid.across = parts(p->columns, grid.width);
        if (p->threads == 1 || p->count * grid.down * grid.across >= 2 * p->threads) return grid;
        if (grid.height > 2 * grid.width) grid.height = parts(grid.height, 2 * BAND) * BAND;
        else if (grid.width > NARROWEST) grid.width /= 2;
        else if (grid.height > BAND) grid.height = parts(grid.height, 2 * BAND) * BAND;
        else return grid;
    }
}

/* No size is 0, and the rows of `out` and `base` are contiguous. Returns 1 if memory ran out. */
EXPORT int multiply(const Product *p) {
    Grid grid = grid_for(p);
    const int64_t threads = p->count * grid.down * grid.across > 1 ? p->threads : 1;
    void *memory = allocate_scratch(threads * SCRATCH * sizeof(float));
    if (!memory) return 1;
    grid.scratch = scratch_in(memory);
    run_in_pool(p->parallel, (unsigned)threads, run_patches, &grid);
    free(memory);
    return 0;
}
#endif
