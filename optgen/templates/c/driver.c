/* Runs a stage over a table of tensors. Each thread takes chunks of elements, and works
   through them in tiles where an operand must be broadcast, reduced or quantised. */

#include "pool.h"
#include "prelude.h"
#if QUANTIZED
#include "quantization.h"
#endif

enum { TILE = 512, CHUNK = 32768, LANES = 32 };

typedef void Stage(int64_t n, const Place *places, const real *scalars);

typedef struct {
    int64_t tensor, start, stop;
} Chunk;

typedef struct {
    const Launch *launch;
    Chunk *chunks;
    double *partials;
    char *scratch;
    int64_t chunk_count, scratch_bytes, next_chunk, next_thread, direct;
} Work;

INLINE real combine(real a, real b, const int is_max) {
    return !is_max ? a + b : ((a > b) | (a != a)) ? a : b;
}

/* In lanes of a fixed number, so that the order is the same on every CPU. */
INLINE real fold(int64_t n, const real *restrict values, const int is_max) {
    real result = is_max ? -INFINITY : 0;
    int64_t done = 0;
    if (n >= LANES) {
        real lanes[LANES];
        for (int k = 0; k < LANES; k++) lanes[k] = values[k];
        for (done = LANES; done + LANES <= n; done += LANES)
            for (int k = 0; k < LANES; k++) lanes[k] = combine(lanes[k], values[done + k], is_max);
        for (int k = 0; k < LANES / 2; k++) lanes[k] = combine(lanes[k], lanes[k + LANES / 2], is_max);
        for (int k = 0; k < LANES / 4; k++) lanes[k] = combine(lanes[k], lanes[k + LANES / 4], is_max);
        for (int k = 0; k < LANES / 4; k++) result = combine(result, lanes[k], is_max);
    }
    for (; done < n; done++) result = combine(result, values[done], is_max);
    return result;
}

/* `meet` for runs as short as a 3 x 3 kernel's. Only the first few meet the window: the others
   are copies of those, or are folded into them. */
INLINE void meet_in_short_runs(real *restrict row, int64_t inner, int64_t slab, int64_t within, int64_t total,
                               real *tile, const int mode) {
    const int64_t period = 2 * LANES / inner * inner;
    for (int64_t length; total > 0; total -= length, tile += length, row += inner, within = 0) {
        length = LEAST(total, slab - within);
        for (int64_t done = period; mode != READ && done < length; done += period) {
            const int64_t n = LEAST(period, length - done);
            EACH(i) tile[i] = combine(tile[i], tile[done + i], mode == MAX);
        }
        for (int64_t i = 0, k = within % inner; i < LEAST(period, length); i++, k = k + 1 < inner ? k + 1 : 0)
            if (mode == READ) tile[i] = row[k];
            else row[k] = combine(row[k], tile[i], mode == MAX);
        for (int64_t done = period; mode == READ && done < length; done *= 2)
            memcpy(tile + done, tile, (size_t)LEAST(done, length - done) * sizeof(real));
    }
}

/* Fills a tile from a window (READ), or reduces it into one (SUM, MAX), run by run. Element i
   meets place i / (reduced * inner) * inner + i % inner of the window's row. */
INLINE void meet(const Operand *o, int64_t tensor, int64_t start, int64_t total, real *restrict tile,
                 const int mode) {
    const int64_t reduced = o->reduced, inner = o->inner;
    const int64_t length = inner == 1 && reduced > 1 ? reduced : reduced > 1 ? inner : start + total;
    int64_t offset = start % length, repeat = start / length % reduced;
    real *restrict row = (real *)o->data[tensor] + (reduced > 1 ? start / (reduced * inner) * inner : 0);
    if (reduced > 1 && inner > 1 && inner < LANES) {
        meet_in_short_runs(row, inner, reduced * inner, repeat * inner + offset, total, tile, mode);
        return;
    }
    for (int64_t n; total > 0; total -= n, tile += n, offset = 0) {
        n = LEAST(total, length - offset);
        if (inner == 1 && reduced > 1) {
            if (mode == READ)
                EACH(i) tile[i] = *row;
            else *row = combine(*row, fold(n, tile, mode == MAX), mode == MAX);
            row++;
        } else {
            if (mode == READ)
                EACH(i) tile[i] = row[offset + i];
            else
                EACH(i) row[offset + i] = combine(row[offset + i], tile[i], mode == MAX);
            if (++repeat == reduced) repeat = 0, row += inner;
        }
    }
}

INLINE int is_direct(const Operand *o) {
    return o->format != INT8 && o->reduced == 1 && !(o->mode & (SUM | MAX | ZERO));
}

static void run_chunk(const Work *work, int64_t index, Place *places, real *scalars, real *tiles) {
    const Launch *launch = work->launch;
    const Chunk chunk = work->chunks[index];
    const int64_t tensor = chunk.tensor, step = work->direct ? CHUNK : TILE;
    double *partials = work->partials + index * launch->operands;
    for (int64_t k = 0; k < launch->scalars; k++)
        scalars[k] = (real)launch->scalar_table[tensor * launch->scalar_stride + k];
    for (int64_t start = chunk.start; start < chunk.stop; start += step) {
        const int64_t n = LEAST(step, chunk.stop - start);
        for (int64_t k = 0; k < launch->operands; k++) {
            const Operand *o = &launch->operand[k];
            real *tile = places[k].data = tiles + k * TILE;
            if (o->mode & WRITE && (o->rounding == STOCHASTIC || o->rounding == KAHAN))
                places[k].counter = first_counter(launch->keys[tensor], k, start);
            if (o->rounding == KAHAN || o->rounding == MASTER)
                places[k].rest = (uint16_t *)o->extra[tensor] + start;
            if (o->mode && is_direct(o)) places[k].data = o->data[tensor] + start * size_of(o->format);
            else if (o->mode & ZERO) memset(tile, 0, TILE * sizeof(real));
#if QUANTIZED
            else if (o->mode & READ && o->format == INT8)
                load_codes(n, tile, (int8_t *)o->data[tensor], (float *)o->extra[tensor], start);
#endif
#if WINDOWS
            else if (o->mode & READ) meet(o, tensor, start, n, tile, READ);
#endif
        }
        places[0].index = (uint32_t)start;
        ((Stage *)launch->stage)(n, places, scalars);
        for (int64_t k = 0; k < launch->operands; k++) {
            const Operand *o = &launch->operand[k];
            real *tile = tiles + k * TILE;
            if (o->mode & SUM && !o->reduced) partials[k] += fold(n, tile, 0);
            else if (o->mode & MAX && !o->reduced)
                partials[k] =
                    combine(start == chunk.start ? -INFINITY : (real)partials[k], fold(n, tile, 1), 1);
#if QUANTIZED
            else if (o->mode & WRITE && o->format == INT8)
                store_codes(n, tile, (int8_t *)o->data[tensor], (float *)o->extra[tensor], start,
                            places[k].counter);
#endif
#if WINDOWS
            else if (o->mode & SUM) meet(o, tensor, start, n, tile, SUM);
            else if (o->mode & MAX) meet(o, tensor, start, n, tile, MAX);
#endif
        }
    }
}

static void run_thread(void *data) {
    Work *work = data;
    const int64_t thread = take_next(&work->next_thread);
    real *tiles = (real *)(work->scratch + thread * work->scratch_bytes);
    Place *places = (Place *)(tiles + work->launch->operands * TILE);
    real *scalars = (real *)(places + work->launch->operands);
    /* Long runs of chunks keep the prefetcher going; short ones at the end share the rest. */
    for (int64_t first = 0, last; first < work->chunk_count;) {
        const int64_t taken = 1 + (work->chunk_count - first) / (4 * work->launch->threads);
        if (!__atomic_compare_exchange_n(&work->next_chunk, &first, first + taken, 0, __ATOMIC_RELAXED,
                                         __ATOMIC_RELAXED))
            continue;
        for (last = first + taken; first < last; first++) run_chunk(work, first, places, scalars, tiles);
    }
}

/* Returns 0, or 1 if memory ran out before anything was written. */
EXPORT int run(const Launch *launch) {
    Work work = {.launch = launch, .direct = 1};
    /* Chunks do not depend on the threads, so results do not either. No two chunks
       reduce into one place of a window. */
    int64_t slab = 1, elements = 0;
    for (int64_t k = 0; k < launch->operands; k++) {
        const Operand *o = &launch->operand[k];
        if (o->mode & (SUM | MAX) && o->reduced * o->inner > slab) slab = o->reduced * o->inner;
        if (o->mode && !is_direct(o)) work.direct = 0;
    }
    const int64_t length = parts(CHUNK, slab) * slab;
    for (int64_t t = 0; t < launch->tensors; t++) {
        work.chunk_count += parts(launch->sizes[t], length);
        elements += launch->sizes[t];
    }
    const int64_t threads =
        launch->parallel && elements > CHUNK && work.chunk_count > 1 ? launch->threads : 1;
    work.scratch_bytes =
        (launch->operands * (int64_t)(TILE * sizeof(real) + sizeof(Place)) + launch->scalars * 8 + 64) / 64 *
        64;
    void *scratch = allocate_scratch(threads * work.scratch_bytes);
    work.chunks = malloc((size_t)(work.chunk_count + 1) * sizeof(Chunk));
    work.partials = calloc((size_t)(work.chunk_count * launch->operands + 1), sizeof(double));
    const int ready = scratch && work.chunks && work.partials;
    if (ready) {
        work.scratch = scratch_in(scratch);
        Chunk *next = work.chunks;
        for (int64_t t = 0; t < launch->tensors; t++)
            for (int64_t start = 0; start < launch->sizes[t]; start += length)
                *next++ = (Chunk){t, start, LEAST(start + length, launch->sizes[t])};
        run_in_pool(launch->parallel, (unsigned)threads, run_thread, &work);
        for (int64_t k = 0; k < launch->operands; k++) {
            const Operand *o = &launch->operand[k];
            for (int64_t c = 0; o->mode & (SUM | MAX) && !o->reduced && c < work.chunk_count; c++) {
                double *total = (double *)o->data[work.chunks[c].tensor],
                       part = work.partials[c * launch->operands + k];
                *total = o->mode & SUM ? *total + part : *total > part || *total != *total ? *total : part;
            }
        }
    }
    free(scratch);
    free(work.chunks);
    free(work.partials);
    return !ready;
}
