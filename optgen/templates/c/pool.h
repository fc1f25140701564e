/* Runs work on each thread of torch's pool. */
#pragma once

#include <fenv.h>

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
