/* Divides work among the threads of torch's pool, and runs it there. */
#pragma once

#include <fenv.h>

#include "prelude.h"

INLINE int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }
INLINE int64_t take_next(int64_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

/* Scratch starts at a cache line. It is aligned here, as MinGW has no aligned_alloc. */
INLINE void *allocate_scratch(int64_t bytes) { return malloc((size_t)bytes + 63); }
INLINE void *scratch_in(void *allocated) { return (char *)allocated + (-(uintptr_t)allocated & 63); }

typedef void Parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    void (*run)(void *);
    void *work;
    fenv_t modes;
} Shift;

/* torch.set_flush_denormal reaches only the thread that calls it. Any thread may get any
   part of the work, so each runs in the caller's modes. */
static void run_shift(void *data) {
    Shift *shift = data;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&shift->modes);
    shift->run(shift->work);
    fesetenv(&own);
}

static void run_in_pool(void *parallel, unsigned threads, void (*run)(void *), void *work) {
    if (threads > 1) {
        Shift shift = {.run = run, .work = work};
        fegetenv(&shift.modes);
        ((Parallel *)parallel)(run_shift, &shift, threads, 0);
    } else run(work);
}
