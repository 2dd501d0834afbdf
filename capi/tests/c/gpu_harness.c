/* The CUDA driver, buffers of each kind, and pairs of processes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "gpu.h"

/* A range is aligned for atomics, and no better. */
enum { GUARD = 24, GUARD_BYTE = 0xee, MAX_SHARED = 4096, CU_MEM_ATTACH_GLOBAL = 1 };

cuda_t cuda;
bool has_a = true, has_b = true;

static void *own_context;
static uint64_t used_gpus;
/* The socket to the other process, if there is one. */
static int channel = -1;
static volatile pid_t process_of_b;

void load_cuda(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) fprintf(stderr, "%s\n", dlerror());
    CHECK(library);
#define LOAD(name, ...) CHECK(cuda.name = dlsym(library, #name));
    CUDA_FUNCTIONS(LOAD)
    cuda.calls = dlsym(library, "rucx_stand_in_calls");
}

int count_gpus(void) {
    int count;
    load_cuda();
    OK(cuda.cuInit(0));
    OK(cuda.cuDeviceGetCount(&count));
    return count;
}

void use_gpu(int ordinal) {
    CHECK(ordinal < count_gpus());
    OK(cuda.cuDevicePrimaryCtxRetain(&own_context, ordinal));
    OK(cuda.cuCtxSetCurrent(own_context));
    used_gpus |= 1ULL << ordinal;
}

void use_own_context(int ordinal) {
    CHECK(ordinal < count_gpus());
    OK(cuda.cuCtxCreate_v2(&own_context, 0, ordinal));
    used_gpus |= 1ULL << ordinal;
}

void check_contexts(void) {
    void *current;
    int count = count_gpus(), has_context;
    OK(cuda.cuCtxGetCurrent(&current));
    CHECK(current == own_context);
    for (int gpu = 0; gpu < count; gpu++) {
        OK(cuda.cuDevicePrimaryCtxGetState(gpu, &(unsigned){0}, &has_context));
        CHECK(!has_context || used_gpus >> gpu & 1);
    }
}

static bool faults_on_cpu(kind_t kind) { return kind == DEVICE || kind == POOLED; }

buffer_t new_buffer(kind_t kind, size_t length, int seed) {
    size_t total = length + 2 * GUARD;
    char *start = NULL, *image = memset(malloc(total), GUARD_BYTE, total), *contents = pattern(length, seed);
    memcpy(image + GUARD, contents, length);
    free(contents);
    switch (kind) {
    case HOST: return (buffer_t){kind, image + GUARD, length};
    case PINNED: OK(cuda.cuMemHostAlloc(&start, total, 0)); break;
    case DEVICE: OK(cuda.cuMemAlloc_v2(&start, total)); break;
    case MANAGED: OK(cuda.cuMemAllocManaged(&start, total, CU_MEM_ATTACH_GLOBAL)); break;
    case POOLED: OK(cuda.cuMemAllocAsync(&start, total, NULL)); break;
    }
    OK(cuda.cuMemcpy(start, image, total));
    OK(cuda.cuStreamSynchronize(NULL));
    free(image);
    return (buffer_t){kind, start + GUARD, length};
}

char *read_buffer(buffer_t buffer) {
    size_t total = buffer.length + 2 * GUARD;
    unsigned char *image = malloc(total);
    if (faults_on_cpu(buffer.kind))
        OK(cuda.cuMemcpy(image, buffer.bytes - GUARD, total));
    else
        memcpy(image, buffer.bytes - GUARD, total);
    for (size_t i = 0; i < GUARD; i++) CHECK(image[i] == GUARD_BYTE && image[total - 1 - i] == GUARD_BYTE);
    return memmove(image, image + GUARD, buffer.length);
}

bool holds(buffer_t buffer, int seed) {
    char *bytes = read_buffer(buffer);
    bool matches = is_pattern(bytes, buffer.length, seed);
    if (!matches) fprintf(stderr, "%zu bytes of kind %d are wrong\n", buffer.length, buffer.kind);
    free(bytes);
    return matches;
}

void free_buffer(buffer_t buffer) {
    if (!buffer.bytes) return;
    if (buffer.kind == HOST)
        free(buffer.bytes - GUARD);
    else
        OK((buffer.kind == PINNED ? cuda.cuMemFreeHost : cuda.cuMemFree_v2)(buffer.bytes - GUARD));
}

int next_seed(void) {
    static int seed;
    return seed = seed % 255 + 1;
}

/* Gives the message's length. */
static size_t hear(void *bytes, size_t most) {
    UNTIL(poll(&(struct pollfd){channel, POLLIN}, 1, 0) == 1);
    ssize_t length = read(channel, bytes, most);
    CHECK(length > 0);
    return length;
}

void share(bool is_source, void *bytes, size_t length) {
    if (channel < 0) return;
    if (is_source)
        EQUAL(write(channel, bytes, length), length);
    else
        EQUAL(hear(bytes, length), length);
}

void barrier(void) {
    share(true, &(char){0}, 1);
    share(false, &(char){0}, 1);
}

/* A failure of the child ends the test at once, since its parent might wait for it for ever. */
static void watch_child(int signal, siginfo_t *child, void *context) {
    (void)signal, (void)context;
    static const char killed[] = "the process of b was ended by a signal\n";
    /* The driver may run programs of its own. */
    if (child->si_pid != process_of_b) return;
    if (child->si_code != CLD_EXITED && write(STDERR_FILENO, killed, sizeof killed - 1) < 0) _exit(1);
    if (child->si_status != 0) _exit(1);
}

/* The parent gets `a` and the child `b`. A child cannot use a driver that its parent has initialised. */
static pid_t pair_processes(void) {
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    struct sigaction watch = {.sa_sigaction = watch_child, .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    OK(sigaction(SIGCHLD, &watch, NULL));
    pid_t child = process_of_b = fork();
    CHECK(child >= 0);
    has_a = child != 0;
    has_b = !has_a;
    if (has_b) prctl(PR_SET_PDEATHSIG, SIGKILL);
    channel = sockets[has_a];
    close(sockets[has_b]);

    side_t *side = has_a ? &a : &b;
    ucp_address_t *own;
    size_t length;
    char other[MAX_SHARED];
    open_side(side, NULL, NULL);
    OK(ucp_worker_get_address(side->worker, &own, &length));
    share(true, own, length);
    ucp_worker_release_address(side->worker, own);
    hear(other, sizeof other);
    connect_by_address(side, other, UCP_ERR_HANDLING_MODE_NONE);
    OK(finish(ucp_ep_flush_nbx(side->ep, PLAIN)));
    return child;
}

void run_pair(void (*body)(void), bool between_processes) {
    pid_t child = 0;
    if (between_processes)
        child = pair_processes();
    else
        pair();
    body();
    barrier();
    check_contexts();
    if (has_a) close_side(&a);
    if (has_b) close_side(&b);
    int status = 0;
    if (child) EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

remote_t map_remote(ucp_mem_map_params_t params) {
    remote_t remote = {0};
    char key[MAX_SHARED] = {0};
    if (has_b) {
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
        void *packed;
        size_t length;
        OK(ucp_mem_map(b.context, &params, &remote.handle));
        OK(ucp_mem_query(remote.handle, &attr));
        remote.at = (uintptr_t)attr.address;
        OK(ucp_rkey_pack(b.context, remote.handle, &packed, &length));
        CHECK(length <= sizeof key);
        memcpy(key, packed, length);
        ucp_rkey_buffer_release(packed);
    }
    share(has_b, key, sizeof key);
    share(has_b, &remote.at, sizeof remote.at);
    if (has_a) OK(ucp_ep_rkey_unpack(a.ep, key, &remote.key));
    return remote;
}

remote_t expose(buffer_t buffer) {
    uint64_t fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    return map_remote((ucp_mem_map_params_t){fields, buffer.bytes, buffer.length});
}

void unmap_remote(remote_t remote) {
    if (has_a) ucp_rkey_destroy(remote.key);
    barrier();
    if (has_b) OK(ucp_mem_unmap(b.context, remote.handle));
}

void transfer(buffer_t from, buffer_t to) {
    void *receive = has_b ? ucp_tag_recv_nbx(b.worker, to.bytes, to.length, 0, 0, PLAIN) : NULL;
    if (has_a) OK(finish(ucp_tag_send_nbx(a.ep, from.bytes, from.length, 0, PLAIN)));
    OK(finish(receive));
}

void check_transfer(kind_t from_kind, kind_t to_kind, size_t length) {
    int seed = next_seed();
    buffer_t from = ON_A(new_buffer(from_kind, length, seed)), to = ON_B(new_buffer(to_kind, length, 0));
    transfer(from, to);
    if (has_b) CHECK(holds(to, seed));
    free_buffer(from);
    free_buffer(to);
}
