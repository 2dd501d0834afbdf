// Times two libucps in turns, between two processes that share GPU 0:
//
//     ucp_gpu ORIGIN TARGET OURS THEIRS
//
// ORIGIN and TARGET say where each process has its buffers: `gpu`, `pool` (GPU memory with no IPC handle), `pinned`
// or `heap`. A line gives each library's median microseconds for one operation, and the median of their ratio.
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "ucp_tests.h"

enum { LIBRARIES = 2, ROUNDS = 11, IN_FLIGHT_BYTES = 32 << 20, TURN_US = 1000 };
static const size_t SIZES[] = {8, 4 << 10, 64 << 10, 1 << 20, IN_FLIGHT_BYTES};
static const struct { const char *name; test *run; } ROWS[] = {
    {"tag_lat", tag_lat}, {"tag_bw", tag_bw}, {"put", put}, {"get", get},
};

// The driver's functions, declared here so that building needs no CUDA toolkit.
#define DRIVER(X)                                                                                         \
    X(cuInit, unsigned) X(cuDevicePrimaryCtxRetain, void **, int) X(cuCtxSetCurrent, void *)              \
    X(cuCtxSynchronize, void) X(cuMemAlloc_v2, char **, size_t) X(cuMemHostAlloc, char **, size_t, unsigned) \
    X(cuMemAllocAsync, char **, size_t, void *) X(cuMemcpy, void *, const void *, size_t)
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER(DECLARE)

static struct {
    atomic_ulong barriers[2], windows;
    struct addresses addresses[2];
} *shared;
static int rank;
static const char *place;
static char *outbox, *inbox, *exposed[LIBRARIES];
static struct library *libraries[LIBRARIES];

// The CPU cannot touch a GPU's memory, so `verify` checks a run of its own.
static inline char *stamp(char *message, size_t size, uint64_t number) { return message; }
static inline void check(const char *message, size_t size, uint64_t number) {}

static int is_in(const char *name) { return !strcmp(place, name); }

static char *allocate(size_t size) {
    char *start = NULL;
    if (is_in("heap")) start = memset(malloc(size), 1, size);
    if (is_in("pinned")) CHECK(!cuMemHostAlloc(&start, size, 0));
    if (is_in("gpu")) CHECK(!cuMemAlloc_v2(&start, size));
    if (is_in("pool")) CHECK(!cuMemAllocAsync(&start, size, NULL) && !cuCtxSynchronize());
    CHECK(start);
    return start;
}

static void copy(void *to, const void *from, size_t size) {
    if (is_in("gpu") || is_in("pool")) CHECK(!cuMemcpy(to, from, size) && !cuCtxSynchronize());
    else memcpy(to, from, size);
}

// Waits for the other process, and meanwhile serves it through `lib` if there is one.
static void barrier(struct library *lib) {
    unsigned long reached = ++shared->barriers[rank];
    while (shared->barriers[!rank] < reached)
        if (lib) progress(lib);
}

static double time_us(struct library *lib, struct work work) {
    struct timespec start, end;
    barrier(NULL);
    clock_gettime(CLOCK_MONOTONIC, &start);
    run(lib, work, outbox, inbox);
    barrier(lib);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}

// Both ranks have the same bytes in `expected`, which no earlier run has used.
static void verify(int index, struct work work) {
    static uint64_t number = 1, expected[IN_FLIGHT_BYTES / 8], found[IN_FLIGHT_BYTES / 8];
    struct library *lib = libraries[index];
    size_t size = work.window * work.stride;
    int is_get = lib->test == get, is_round_trip = lib->test == tag_lat;
    for (size_t at = 0; at < size / 8; at++) expected[at] = number++ * 0x9e3779b97f4a7c15;
    if (rank == is_get || is_round_trip) copy(is_get ? exposed[index] : outbox, expected, size);
    time_us(lib, work);
    if (rank == is_get && !is_round_trip) return;
    copy(found, lib->test == put ? exposed[index] : inbox, size);
    for (size_t at = 0; at < size / 8; at += work.stride / 8) CHECK(!memcmp(found + at, expected + at, work.size));
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *values) {
    qsort(values, ROUNDS, sizeof *values, by_value);
    return values[ROUNDS / 2];
}

static void measure(const char *name, test *test, size_t size) {
    size_t stride = (size + 63) / 64 * 64, fit = IN_FLIGHT_BYTES / stride;
    struct work work = {.size = size, .stride = stride, .window = test == tag_lat ? 1 : fit < WINDOW ? fit : WINDOW, .windows = 1};
    double us[LIBRARIES][ROUNDS], ratios[ROUNDS];
    for (int index = 0; index < LIBRARIES; index++) libraries[index]->test = test, verify(index, work);
    for (int round = 0; round < ROUNDS; round++) {
        for (int turn = 0; turn < LIBRARIES; turn++) {
            int index = (turn + round) % LIBRARIES;
            // An untimed window sizes the turn, and has the GPU switch to the process that works.
            double window_us = time_us(libraries[index], work);
            if (rank == 0) shared->windows = 1 + TURN_US / window_us;
            barrier(NULL);
            struct work timed = work;
            timed.windows = shared->windows;
            us[index][round] = time_us(libraries[index], timed) / (timed.windows * work.window * (1 + (test == tag_lat)));
        }
        ratios[round] = us[1][round] / us[0][round];
    }
    if (rank == 0) printf("%-8s %9zu %10.2f %10.2f %7.2f\n", name, size, median(us[0]), median(us[1]), median(ratios));
    fflush(stdout);
}

static void start_cuda(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
#define LOAD_DRIVER(name, ...) CHECK(driver && (name = dlsym(driver, #name)));
    DRIVER(LOAD_DRIVER)
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
}

static int take_part(char **arguments) {
    CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    place = arguments[rank];
    start_cuda();
    for (int index = 0; index < LIBRARIES; index++) {
        struct setup setup = {.library = arguments[2 + index], .test = "tag_lat", .rank = rank, .exposed_bytes = IN_FLIGHT_BYTES};
        libraries[index] = open_library(&setup, &shared->addresses[rank], &exposed[index]);
        barrier(NULL);
        connect_library(libraries[index], &shared->addresses[!rank]);
        barrier(libraries[index]);
    }
    outbox = allocate(IN_FLIGHT_BYTES), inbox = allocate(IN_FLIGHT_BYTES);
    if (rank == 0) printf("%s to %s\n%-8s %9s %10s %10s %7s\n", arguments[0], arguments[1], "test", "bytes", "ours us", "theirs us", "ratio");
    for (size_t row = 0; row < sizeof ROWS / sizeof *ROWS; row++)
        for (size_t size = 0; size < sizeof SIZES / sizeof *SIZES; size++) measure(ROWS[row].name, ROWS[row].run, SIZES[size]);
    barrier(NULL);
    _exit(0);
}

// This process only waits, so that a failure of either rank ends the other.
int main(int count, char **arguments) {
    CHECK(count == 3 + LIBRARIES);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    for (rank = 0; rank < 2; rank++)
        if (fork() == 0) return take_part(arguments + 1);
    for (int status; wait(&status) > 0;) CHECK(status == 0);
}
