// Gives the imitation of the CUDA driver the launches that it lacks. The kernels, compiled as C, come
// before this text; they run in their stream's order, one thread after another.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { ARRAYS = 8, SIZES = 3, NOT_FOUND = 500 };
// The imitation sets this bit in a device's addresses, so that following one faults.
static const uint64_t DEVICE_BIT = 1ull << 55;

typedef PASS(Pass);
typedef struct {
    Pass *pass;
    int threads;
    void *arrays[ARRAYS];
    int sizes[SIZES];
} Launch;

int cuStreamAddCallback(void *stream, void (*callback)(void *, int, void *), void *data, unsigned flags);

int cuModuleLoadData(void **module, const void *image) {
    *module = (void *)1;
    return 0;
}

int cuModuleUnload(void *module) { return 0; }

int cuModuleGetFunction(Pass **pass, void *module, const char *name) {
#define FIND(kernel) if (!strcmp(name, #kernel)) return *pass = kernel, 0
    FIND(hidden_layer);
    FIND(output_layer);
    FIND(cross_entropy);
    FIND(back_to_hidden);
    FIND(sum_over_images);
    return NOT_FOUND;
}

static void run(void *stream, int status, void *data) {
    Launch *launch = data;
    void **a = launch->arrays;
    int *n = launch->sizes;
    for (thread = 0; thread < launch->threads; thread++)
        launch->pass(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], n[0], n[1], n[2]);
    free(launch);
}

int cuLaunchKernel(Pass *pass, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **arguments,
                   void **extra) {
    Launch *launch = malloc(sizeof *launch);
    launch->pass = pass;
    launch->threads = blocks * threads;
    for (int i = 0; i < ARRAYS; i++) launch->arrays[i] = (void *)(*(uint64_t *)arguments[i] ^ DEVICE_BIT);
    for (int i = 0; i < SIZES; i++) launch->sizes[i] = *(int *)arguments[ARRAYS + i];
    return cuStreamAddCallback(stream, run, launch, 0);
}
