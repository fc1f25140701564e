/* Runs one launch of the C kernels after another, on whatever platform it is built for.
   It says where its arena is. Each request is then three lines (the driver, the stages
   and an entry point), a size, and an image of the arena, which starts with the launch. */

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
__declspec(dllimport) void *LoadLibraryA(const char *path);
__declspec(dllimport) void *GetProcAddress(void *library, const char *name);
#define symbol(path, name) GetProcAddress(LoadLibraryA(path), name)
#else
#include <dlfcn.h>
#define symbol(path, name) dlsym(dlopen(path, RTLD_NOW), name)
#endif

enum { ARENA = 1 << 26, MOST_THREADS = 8, LINE = 4096 };

typedef struct {
    void (*work)(void *);
    void *data;
} Task;

static int64_t threads_started;

static void *start(void *task) {
    ((Task *)task)->work(((Task *)task)->data);
    return NULL;
}

/* Stands in for torch's pool. */
static void parallel(void (*work)(void *), void *data, unsigned count, unsigned flags) {
    Task task = {work, data};
    pthread_t threads[MOST_THREADS];
    for (unsigned i = 0; i < count; i++)
        if (i == MOST_THREADS || pthread_create(&threads[i], NULL, start, &task)) exit(3);
    for (unsigned i = 0; i < count; i++) pthread_join(threads[i], NULL);
    threads_started += count;
}

static int read_line(char *line) {
    if (!fgets(line, LINE, stdin)) return 0;
    line[strcspn(line, "\n")] = 0;
    return 1;
}

int main(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
    char *arena = malloc(ARENA), driver[LINE], stages[LINE], entry[LINE];
    fwrite(&arena, 8, 1, stdout);
    fflush(stdout);
    for (int64_t size; read_line(driver) && read_line(stages) && read_line(entry);) {
        if (!fread(&size, 8, 1, stdin) || size > ARENA || !fread(arena, size, 1, stdin)) return 1;
        Launch *launch = (Launch *)arena;
        int (*run)(const Launch *) = symbol(driver, "run");
        launch->stage = symbol(stages, entry);
        launch->parallel = parallel;
        if (!run || !launch->stage || run(launch)) return 2;
        fwrite(&threads_started, 8, 1, stdout);
        fwrite(arena, size, 1, stdout);
        fflush(stdout);
    }
    return 0;
}
