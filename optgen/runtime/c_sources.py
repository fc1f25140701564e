"""The C that is the same for every optimizer."""

C_PRELUDE = r"""
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef DOUBLE
typedef double real;
#define MATH(name) __builtin_##name
#else
typedef float real;
#define MATH(name) __builtin_##name##f
#endif
#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float x) { uint32_t b; memcpy(&b, &x, 4); return b; }
INLINE float float_of(uint32_t b) { float x; memcpy(&x, &b, 4); return x; }
"""

C_MATH = r"""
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

/* No element of a stage depends on another. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* These follow torch, also in what they do with a NaN. */
INLINE real square(real x) { return x * x; }
INLINE real sign(real x) { return x > 0 ? (real)1 : x < 0 ? (real)-1 : (real)0; }
INLINE real maximum(real a, real b) { return (a > b) | (a != a) ? a : b; }
INLINE real minimum(real a, real b) { return (a < b) | (a != a) ? a : b; }

INLINE real modulo(real a, real b) {
    real rest = MATH(fmod)(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE real floor_divide(real a, real b) {
    return b == 0 ? a / b : MATH(rint)((a - modulo(a, b)) / b);
}

#ifndef DOUBLE
/* libm's does not vectorise. A guess at x^(-1/3) from the bits, then Newton's method. */
INLINE float cube_root(float x) {
    const int tiny = x < 0x1p-100f;
    const float y = tiny ? x * 0x1p96f : x;
    float r = float_of(0x54a21d2a - (uint32_t)(int32_t)((float)(int32_t)(bits_of(y) >> 1) * (2.0f / 3)));
    for (int round = 0; round < 2; round++) r = r * (4.0f / 3 - y * r * (r * r) * (1.0f / 3));
    float root = y * r * r;
    root -= (root * root * (root * r) - y * r) * (r * (1.0f / 3));
    root = tiny ? root * 0x1p-32f : root;
    return fabs(x) == INFINITY ? INFINITY : x < 0 ? NAN : x == 0 ? 0 : root;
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
#ifndef DOUBLE
        if (y == (real)(1.0 / 3)) return cube_root(x);
#endif
    }
    return MATH(pow)(x, y);
}
"""

C_DRIVER = r"""
/* Runs a stage over a table of tensors. Each thread takes chunks of elements, and works
   through them in tiles: it decodes a tile, calls the stage, and encodes or reduces. */
#include <stdlib.h>

enum { FLOAT64, FLOAT32, BFLOAT16, FLOAT16, INT8 };
enum { ABSENT = 0, READ = 1, WRITE = 2, SUM = 4, MAX = 8, DITHER = 16, KAHAN = 32, ZERO = 64 };
enum { BLOCK = 256, TILE = 512, CHUNK = 32768, LANES = 32 };
#define REAL_FORMAT (sizeof(real) == 8 ? FLOAT64 : FLOAT32)
#define EACH(i) for (int64_t i = 0; i < n; i++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

typedef void Stage(int64_t n, real *const *tensors, const real *scalars);
typedef void Parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);

/* Element i meets place i / (reduced * inner) * inner + i % inner; see `Window`. */
typedef struct {
    int64_t mode, format, stream, reduced, inner;
    char **data, **extra;
} Operand;

typedef struct {
    Stage *stage;
    Parallel *parallel;
    int64_t threads, tensors, operands, scalars, scalar_stride;
    const double *scalar_table;
    const int64_t *keys, *sizes;
    Operand operand[];
} Launch;

typedef struct { int64_t tensor, start, stop; } Chunk;

typedef struct {
    const Launch *launch;
    Chunk *chunks;
    double *partials;
    char *scratch;
    int64_t chunk_count, scratch_bytes, next_chunk, next_thread, direct;
} Work;

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    x = (x ^ (x >> 15)) * 0x735A2D97u;
    return x ^ (x >> 15);
}

/* ---- 16-bit floats ---- */

INLINE float widen(uint16_t h, const int half) {
    if (!half) return float_of((uint32_t)h << 16);
    uint32_t magnitude = (uint32_t)(h & 0x7FFF) << 13;
    uint32_t normal = magnitude + (magnitude >= 0x0F800000 ? 0x70000000 : 0x38000000);
    float x = magnitude < 0x00800000 ? float_of(magnitude + 0x38800000) - 0x1p-14f : float_of(normal);
    return float_of(bits_of(x) | (uint32_t)(h & 0x8000) << 16);
}

/* To the nearest, or with `dither` by the random `noise`. */
INLINE uint16_t narrow(float x, const int half, const int dither, uint32_t noise) {
    const int dropped = half ? 13 : 16;
    const uint32_t sign = bits_of(x) >> 16 & 0x8000, magnitude = bits_of(x) & 0x7FFFFFFF;
    uint32_t b = half ? magnitude : bits_of(x);
    /* float16's subnormals have the spacing of its first normal octave. */
    if (half) b = magnitude < 0x38800000 ? bits_of(float_of(magnitude) + 0x1p-14f) - 0x00800000 : b;
    b += dither ? noise >> (32 - dropped) : (1u << (dropped - 1)) - 1 + (b >> dropped & 1);
    b >>= dropped;
    if (half) b = sign | LEAST(b - 0x1C000, 0x7C00u);
    if (half && !dither && magnitude < 0x38800000) b = sign | (bits_of(float_of(magnitude) + 0.5f) & 0x7FF);
    return (uint16_t)(magnitude > 0x7F800000 ? 0x7FFF : b);
}

INLINE void load_narrow(int64_t n, real *restrict tile, const uint16_t *restrict data,
                        const uint16_t *restrict rest, const int half) {
    if (rest) EACH(i) tile[i] = widen(data[i], half) + widen(rest[i], half);
    else EACH(i) tile[i] = widen(data[i], half);
}

INLINE void store_narrow(int64_t n, const real *restrict tile, uint16_t *restrict data,
                         uint16_t *restrict rest, int64_t mode, uint32_t counter, const int half) {
    if (mode & KAHAN) {
        for (uint32_t i = 0; i < (uint32_t)n; i++) {
            const uint16_t nearest = data[i] = narrow((float)tile[i], half, 0, 0);
            const float kept = widen(nearest, half), lost = (float)tile[i] - kept;
            rest[i] = narrow(__builtin_fabsf(kept) < INFINITY ? lost : 0, half, 1, mix(counter + i));
        }
    } else if (mode & DITHER) {
        for (uint32_t i = 0; i < (uint32_t)n; i++) data[i] = narrow((float)tile[i], half, 1, mix(counter + i));
    } else {
        EACH(i) data[i] = narrow((float)tile[i], half, 0, 0);
    }
}

/* ---- The 8-bit code, as in quantization.py ---- */

INLINE void dequantize(int64_t n, real *restrict tile, const int8_t *restrict codes, float scale, const int is_signed) {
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
        int32_t code = levels - ((LEAST(depth, coarse) + (int32_t)(mix(counter + i) >> 13)) >> 19);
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

/* ---- Tiles ---- */

static void load(const Operand *o, int64_t tensor, int64_t start, int64_t n, real *restrict tile) {
    const void *data = o->data[tensor];
    const uint16_t *rest = o->mode & KAHAN ? (const uint16_t *)o->extra[tensor] + start : 0;
    switch (o->format) {
    case FLOAT64: EACH(i) tile[i] = (real)((const double *)data)[start + i]; break;
    case FLOAT32: EACH(i) tile[i] = ((const float *)data)[start + i]; break;
    case BFLOAT16: load_narrow(n, tile, (const uint16_t *)data + start, rest, 0); break;
    case FLOAT16: load_narrow(n, tile, (const uint16_t *)data + start, rest, 1); break;
    case INT8:
        for (int64_t done = 0, count; done < n; done += count) {
            const int64_t at = start + done;
            const float scale = ((const float *)o->extra[tensor])[at / BLOCK];
            count = LEAST(n - done, BLOCK - at % BLOCK);
            if (scale < 0) dequantize(count, tile + done, (const int8_t *)data + at, scale, 1);
            else dequantize(count, tile + done, (const int8_t *)data + at, scale, 0);
        }
    }
}

/* Only a stage with no reduction stores, so its tiles start at whole blocks. */
static void store(const Operand *o, int64_t tensor, int64_t start, int64_t n, const real *restrict tile, uint32_t key) {
    void *data = o->data[tensor];
    uint16_t *rest = o->mode & KAHAN ? (uint16_t *)o->extra[tensor] + start : 0;
    const uint32_t counter = mix(key + (uint32_t)o->stream) + (uint32_t)start;
    switch (o->format) {
    case FLOAT64: EACH(i) ((double *)data)[start + i] = tile[i]; break;
    case FLOAT32: EACH(i) ((float *)data)[start + i] = (float)tile[i]; break;
    case BFLOAT16: store_narrow(n, tile, (uint16_t *)data + start, rest, o->mode, counter, 0); break;
    case FLOAT16: store_narrow(n, tile, (uint16_t *)data + start, rest, o->mode, counter, 1); break;
    case INT8:
        for (int64_t done = 0; done < n; done += BLOCK)
            ((float *)o->extra[tensor])[(start + done) / BLOCK] = quantize(
                LEAST(n - done, BLOCK), tile + done, (int8_t *)data + start + done, counter + (uint32_t)done);
    }
}

INLINE real combine(real a, real b, const int is_max) {
    return !is_max ? a + b : (a > b) | (a != a) ? a : b;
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

/* Fills a tile from a window (READ), or reduces it into one (SUM, MAX), run by run. */
INLINE void meet(const Operand *o, int64_t tensor, int64_t start, int64_t total, real *restrict tile, const int mode) {
    const int64_t reduced = o->reduced, inner = o->inner;
    const int64_t length = inner == 1 && reduced > 1 ? reduced : reduced > 1 ? inner : start + total;
    int64_t offset = start % length, repeat = start / length % reduced;
    real *restrict row = (real *)o->data[tensor] + (reduced > 1 ? start / (reduced * inner) * inner : 0);
    for (int64_t n; total > 0; total -= n, tile += n, offset = 0) {
        n = LEAST(total, length - offset);
        if (inner == 1 && reduced > 1) {
            if (mode == READ) EACH(i) tile[i] = *row;
            else *row = combine(*row, fold(n, tile, mode == MAX), mode == MAX);
            row++;
        } else {
            if (mode == READ) EACH(i) tile[i] = row[offset + i];
            else EACH(i) row[offset + i] = combine(row[offset + i], tile[i], mode == MAX);
            if (++repeat == reduced) repeat = 0, row += inner;
        }
    }
}

INLINE int is_direct(const Operand *o) {
    return o->format == REAL_FORMAT && o->reduced == 1 && !(o->mode & (SUM | MAX | ZERO));
}

static void run_chunk(const Work *work, int64_t index, real **pointers, real *scalars, real *tiles) {
    const Launch *launch = work->launch;
    const Chunk chunk = work->chunks[index];
    const int64_t tensor = chunk.tensor, step = work->direct ? chunk.stop - chunk.start : TILE;
    double *partials = work->partials + index * launch->operands;
    for (int64_t k = 0; k < launch->scalars; k++)
        scalars[k] = (real)launch->scalar_table[tensor * launch->scalar_stride + k];
    for (int64_t start = chunk.start; start < chunk.stop; start += step) {
        const int64_t n = LEAST(step, chunk.stop - start);
        for (int64_t k = 0; k < launch->operands; k++) {
            const Operand *o = &launch->operand[k];
            pointers[k] = o->mode && is_direct(o) ? (real *)o->data[tensor] + start : tiles + k * TILE;
            if (o->mode & ZERO) memset(pointers[k], 0, TILE * sizeof(real));
            if (!(o->mode & READ) || is_direct(o)) continue;
            if (o->reduced == 1) load(o, tensor, start, n, pointers[k]);
            else meet(o, tensor, start, n, pointers[k], READ);
        }
        launch->stage(n, pointers, scalars);
        for (int64_t k = 0; k < launch->operands; k++) {
            const Operand *o = &launch->operand[k];
            if (o->mode & WRITE && !is_direct(o)) {
                store(o, tensor, start, n, pointers[k], o->mode & DITHER ? (uint32_t)launch->keys[tensor] : 0);
            } else if (o->mode & SUM) {
                if (o->reduced) meet(o, tensor, start, n, pointers[k], SUM);
                else partials[k] += fold(n, pointers[k], 0);
            } else if (o->mode & MAX) {
                if (o->reduced) meet(o, tensor, start, n, pointers[k], MAX);
                else partials[k] = combine(start == chunk.start ? -INFINITY : (real)partials[k], fold(n, pointers[k], 1), 1);
            }
        }
    }
}

static void run_thread(void *data) {
    Work *work = data;
    const int64_t thread = __atomic_fetch_add(&work->next_thread, 1, __ATOMIC_RELAXED);
    real *tiles = (real *)(work->scratch + thread * work->scratch_bytes);
    real **pointers = (real **)(tiles + work->launch->operands * TILE);
    real *scalars = (real *)(pointers + work->launch->operands);
    /* Long runs of chunks keep the prefetcher going; short ones at the end share the rest. */
    for (int64_t first = 0, last; first < work->chunk_count;) {
        const int64_t taken = 1 + (work->chunk_count - first) / (4 * work->launch->threads);
        if (!__atomic_compare_exchange_n(&work->next_chunk, &first, first + taken, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            continue;
        for (last = first + taken; first < last; first++) run_chunk(work, first, pointers, scalars, tiles);
    }
}

/* Returns 0, or 1 if memory ran out before anything was written. */
int run(const Launch *launch) {
    Work work = {.launch = launch, .direct = 1};
    /* Chunks do not depend on the threads, so results do not either. No two chunks
       reduce into one place of a window. */
    int64_t slab = 1, elements = 0;
    for (int64_t k = 0; k < launch->operands; k++) {
        const Operand *o = &launch->operand[k];
        if (o->mode & (SUM | MAX) && o->reduced * o->inner > slab) slab = o->reduced * o->inner;
        if (o->mode && !is_direct(o)) work.direct = 0;
    }
    const int64_t length = (CHUNK + slab - 1) / slab * slab;
    for (int64_t t = 0; t < launch->tensors; t++) {
        work.chunk_count += (launch->sizes[t] + length - 1) / length;
        elements += launch->sizes[t];
    }
    const int64_t threads = launch->parallel && elements > CHUNK && work.chunk_count > 1 ? launch->threads : 1;
    work.scratch_bytes = (launch->operands * (TILE * (int64_t)sizeof(real) + 8) + launch->scalars * 8 + 64) / 64 * 64;
    work.scratch = aligned_alloc(64, (size_t)(threads * work.scratch_bytes));
    work.chunks = malloc((size_t)(work.chunk_count + 1) * sizeof(Chunk));
    work.partials = calloc((size_t)(work.chunk_count * launch->operands + 1), sizeof(double));
    const int ready = work.scratch && work.chunks && work.partials;
    if (ready) {
        Chunk *next = work.chunks;
        for (int64_t t = 0; t < launch->tensors; t++)
            for (int64_t start = 0; start < launch->sizes[t]; start += length)
                *next++ = (Chunk){t, start, LEAST(start + length, launch->sizes[t])};
        if (threads > 1) launch->parallel(run_thread, &work, (unsigned)threads, 0);
        else run_thread(&work);
        for (int64_t k = 0; k < launch->operands; k++) {
            const Operand *o = &launch->operand[k];
            for (int64_t c = 0; o->mode & (SUM | MAX) && !o->reduced && c < work.chunk_count; c++) {
                double *total = (double *)o->data[work.chunks[c].tensor], part = work.partials[c * launch->operands + k];
                *total = o->mode & SUM ? *total + part : *total > part || *total != *total ? *total : part;
            }
        }
    }
    free(work.scratch);
    free(work.chunks);
    free(work.partials);
    return !ready;
}
"""
