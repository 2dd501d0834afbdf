/* Tests on GPU memory. They load the CUDA driver themselves, and name no memory type, as an MPI may not. */
#pragma once

#include "harness.h"

/* The driver's functions that the tests call, so that compiling them needs no CUDA toolkit. */
#define CUDA_FUNCTIONS(F)                                                                          \
    F(cuInit, unsigned)                                                                            \
    F(cuDeviceGetCount, int *)                                                                     \
    F(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    F(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                                          \
    F(cuDevicePrimaryCtxReset_v2, int)                                                             \
    F(cuCtxCreate_v2, void **, unsigned, int)                                                      \
    F(cuCtxSynchronize, void)                                                                      \
    F(cuCtxSetCurrent, void *)                                                                     \
    F(cuCtxGetCurrent, void **)                                                                    \
    F(cuPointerGetAttribute, void *, int, const void *)                                            \
    F(cuMemAlloc_v2, char **, size_t)                                                              \
    F(cuMemAllocManaged, char **, size_t, unsigned)                                                \
    F(cuMemAllocAsync, char **, size_t, void *)                                                    \
    F(cuMemHostAlloc, char **, size_t, unsigned)                                                   \
    F(cuMemFree_v2, void *)                                                                        \
    F(cuMemFreeHost, void *)                                                                       \
    F(cuMemcpy, void *, const void *, size_t)                                                      \
    F(cuMemsetD8_v2, void *, unsigned char, size_t)                                                \
    F(cuStreamSynchronize, void *)

typedef struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
    /* How often a function was called. Only the stand-in driver has this. */
    uint64_t (*calls)(const char *name);
} cuda_t;

extern cuda_t cuda;

enum { CUDA_ERROR_INVALID_VALUE = 1, CUDA_ERROR_NOT_INITIALIZED = 3 };

/* Fills `cuda`, without initialising the driver. */
void load_cuda(void);
/* Initialises the driver, and makes no context. */
int count_gpus(void);
/* Makes this GPU's primary context current. */
void use_gpu(int ordinal);
/* Makes a context that is not a primary one current. */
void use_own_context(int ordinal);
/* Checks that the thread has the context that the test gave it, and that no other GPU has one. */
void check_contexts(void);

/* `POOLED` is from cuMemAllocAsync, and cannot be exported. */
typedef enum { HOST, PINNED, DEVICE, MANAGED, POOLED } kind_t;
static const kind_t KINDS[] = {HOST, PINNED, DEVICE, MANAGED, POOLED};
/* Eager, in fragments and by rendezvous. */
static const size_t FEW_SIZES[] = {8, 70000, LARGE + 3};
#define EACH_MIX(from, to) EACH(from, KINDS) EACH(to, KINDS)

/* A range in the middle of an allocation of its own, with guard bytes around it. */
typedef struct {
    kind_t kind;
    char *bytes;
    size_t length;
} buffer_t;

/* It holds the pattern `seed`, and no copy to it is still running. */
buffer_t new_buffer(kind_t kind, size_t length, int seed);
/* A copy in host memory, for the caller to free. This checks the guard bytes too. */
char *read_buffer(buffer_t buffer);
bool holds(buffer_t buffer, int seed);
void free_buffer(buffer_t buffer);
/* A seed other than the last one and than 0. Both processes draw the same. */
int next_seed(void);

/* Defines two tests. In one a process has both `a` and `b`, and in the other each has its own process.
   The driver is loaded after ucp_init. */
#define GPU_PAIR_TEST(name)                                                                        \
    static void name(void);                                                                        \
    GPU_TEST(name##_in_one_process) { run_pair(name, false); }                                     \
    GPU_TEST(name##_between_processes) { run_pair(name, true); }                                   \
    static void name(void)

/* Which sides this process has. */
extern bool has_a, has_b;
/* A buffer that only the process of one side makes. */
#define ON_A(buffer) (has_a ? (buffer) : (buffer_t){0})
#define ON_B(buffer) (has_b ? (buffer) : (buffer_t){0})

/* Connects the sides, runs `body`, checks the contexts and closes the sides. */
void run_pair(void (*body)(void), bool between_processes);
/* Gives the other process these bytes of the one in which `is_source` holds. It makes progress meanwhile. */
void share(bool is_source, void *bytes, size_t length);
void barrier(void);

/* Memory of `b` that `a` has the key to. */
typedef struct {
    ucp_mem_h handle;
    ucp_rkey_h key;
    uint64_t at;
} remote_t;

/* Both sides call these. Only `b`'s parameters count. */
remote_t map_remote(ucp_mem_map_params_t params);
remote_t expose(buffer_t buffer);
void unmap_remote(remote_t remote);

/* Sends `from` of `a` to `to` of `b` with a tag. Each process gives only its own sides' buffers. */
void transfer(buffer_t from, buffer_t to);
/* The same with new buffers, and a check of the result. */
void check_transfer(kind_t from, kind_t to, size_t length);
