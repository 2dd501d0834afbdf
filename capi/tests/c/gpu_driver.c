/* How libucp shares the CUDA driver with its program: ordering, contexts and several GPUs. */
#include "gpu.h"

static const kind_t ON_GPU[] = {DEVICE, MANAGED, POOLED};

/* Calls that are synchronous by name, and may return before they have written anything. */
typedef enum { BY_MEMSET, FROM_HOST, FROM_DEVICE } writer_t;
static const writer_t WRITERS[] = {BY_MEMSET, FROM_HOST, FROM_DEVICE};

/* Fills `buffer` with `value`, and waits for nothing. The result must outlive the write. */
static buffer_t write_without_waiting(buffer_t buffer, writer_t writer, char value) {
    if (writer == BY_MEMSET) {
        OK(cuda.cuMemsetD8_v2(buffer.bytes, value, buffer.length));
        return (buffer_t){0};
    }
    buffer_t source = new_buffer(writer == FROM_HOST ? HOST : DEVICE, buffer.length, 0);
    if (writer == FROM_HOST)
        memset(source.bytes, value, source.length);
    else
        OK(cuda.cuMemsetD8_v2(source.bytes, value, source.length));
    OK(cuda.cuMemcpy(buffer.bytes, source.bytes, buffer.length));
    return source;
}

static bool is_filled(buffer_t buffer, char value) {
    char *bytes = read_buffer(buffer);
    bool is_filled = bytes[0] == value && !memcmp(bytes, bytes + 1, buffer.length - 1);
    free(bytes);
    return is_filled;
}

/* The first round is the first that libucp sees of the context, and each buffer is used again. */
GPU_PAIR_TEST(gpu_send_reads_what_a_synchronous_call_wrote) {
    use_gpu(0);
    EACH(kind, ON_GPU) EACH(size, FEW_SIZES) {
        buffer_t from = ON_A(new_buffer(*kind, *size, 0)), to = ON_B(new_buffer(DEVICE, *size, 0));
        EACH(writer, WRITERS) {
            char value = next_seed();
            buffer_t source = ON_A(write_without_waiting(from, *writer, value));
            transfer(from, to);
            if (has_b) CHECK(is_filled(to, value));
            free_buffer(source);
        }
        free_buffer(from), free_buffer(to);
    }
}

GPU_PAIR_TEST(gpu_receive_is_not_overwritten_by_an_earlier_synchronous_call) {
    use_gpu(0);
    EACH(kind, ON_GPU) EACH(size, FEW_SIZES) {
        int seed = next_seed();
        buffer_t from = ON_A(new_buffer(HOST, *size, seed)), to = ON_B(new_buffer(*kind, *size, 0));
        EACH(writer, WRITERS) {
            buffer_t source = ON_B(write_without_waiting(to, *writer, 0));
            transfer(from, to);
            if (has_b) CHECK(cuda.cuStreamSynchronize(NULL) == 0 && holds(to, seed));
            free_buffer(source);
        }
        free_buffer(from), free_buffer(to);
    }
}

/* The first write precedes the mapping, and libucp is not called between the others and the get. */
GPU_PAIR_TEST(gpu_get_reads_what_a_synchronous_call_wrote) {
    use_gpu(0);
    buffer_t got = ON_A(new_buffer(DEVICE, LARGE, 0)), window = ON_B(new_buffer(DEVICE, LARGE, 0));
    remote_t remote = {0};
    EACH(writer, WRITERS) {
        char value = next_seed();
        buffer_t source = ON_B(write_without_waiting(window, *writer, value));
        if (!remote.at) remote = expose(window);
        barrier();
        if (has_a) OK(finish(ucp_get_nbx(a.ep, got.bytes, LARGE, remote.at, remote.key, PLAIN)));
        if (has_a) CHECK(is_filled(got, value));
        barrier();
        free_buffer(source);
    }
    unmap_remote(remote);
}

/* So that a program can still fork workers that use CUDA. */
GPU_TEST(gpu_driver_stays_uninitialised_and_then_without_a_context_for_host_memory) {
    load_cuda();
    pair();
    EACH(size, FEW_SIZES) check_transfer(HOST, HOST, *size);
    unmap_remote(expose(new_buffer(HOST, LARGE, 0)));
    EQUAL(cuda.cuDeviceGetCount(&(int){0}), CUDA_ERROR_NOT_INITIALIZED);
    CHECK(count_gpus() > 0);
    EACH(size, FEW_SIZES) check_transfer(HOST, HOST, *size);
    check_contexts();
}

/* Messages in both directions, a put and a get. `a` has memory of one kind, and `b` of another. */
static void exchange_everything(kind_t a_kind, kind_t b_kind, void (*enter_a)(void), void (*enter_b)(void)) {
    EACH(size, FEW_SIZES) {
        int seed = next_seed(), reply_seed = next_seed();
        if (has_a) enter_a();
        buffer_t first = ON_A(new_buffer(a_kind, *size, seed)), second = ON_A(new_buffer(a_kind, *size, 0));
        if (has_b) enter_b();
        buffer_t window = ON_B(new_buffer(b_kind, *size, 0)), reply = ON_B(new_buffer(b_kind, *size, reply_seed));
        transfer(first, window);
        if (has_b) CHECK(holds(window, seed));

        void *send = has_b ? ucp_tag_send_nbx(b.ep, reply.bytes, *size, 0, PLAIN) : NULL;
        if (has_a) OK(finish(ucp_tag_recv_nbx(a.worker, first.bytes, *size, 0, 0, PLAIN)));
        OK(finish(send));

        remote_t remote = expose(window);
        if (has_a) {
            OK(finish(ucp_get_nbx(a.ep, second.bytes, *size, remote.at, remote.key, PLAIN)));
            CHECK(holds(second, seed) && holds(first, reply_seed));
            OK(finish(ucp_put_nbx(a.ep, first.bytes, *size, remote.at, remote.key, PLAIN)));
            OK(finish(ucp_ep_flush_nbx(a.ep, PLAIN)));
        }
        unmap_remote(remote);
        if (has_b) CHECK(holds(window, reply_seed));
        free_buffer(first), free_buffer(second), free_buffer(window), free_buffer(reply);
    }
}

static void no_gpu(void) {}
static void first_gpu(void) { use_gpu(0); }
static void second_gpu(void) { use_gpu(1); }
static void initialise_only(void) { count_gpus(); }

static void host_with_gpu(void) {
    exchange_everything(HOST, DEVICE, no_gpu, first_gpu);
    exchange_everything(HOST, DEVICE, initialise_only, first_gpu);
}

static void gpu_with_host(void) {
    exchange_everything(DEVICE, HOST, first_gpu, no_gpu);
    exchange_everything(DEVICE, HOST, first_gpu, initialise_only);
}

GPU_TEST(gpu_initiator_with_only_host_memory_gets_no_context) { run_pair(host_with_gpu, true); }
GPU_TEST(gpu_target_with_only_host_memory_gets_no_context) { run_pair(gpu_with_host, true); }

static void require_two_gpus(void) {
    int count = count_gpus();
    barrier();
    if (count < 2) skip("there is one GPU", "two NVIDIA GPUs");
}

/* `run_pair` checks that a process has no context on a GPU that only its peer uses. */
GPU_PAIR_TEST(gpu_sides_on_different_gpus) {
    require_two_gpus();
    EACH(kind, ON_GPU) exchange_everything(*kind, *kind, first_gpu, second_gpu);
}

GPU_PAIR_TEST(gpu_sides_on_the_second_gpu_leave_the_first_alone) {
    require_two_gpus();
    EACH(kind, KINDS) exchange_everything(*kind, DEVICE, second_gpu, second_gpu);
}

GPU_PAIR_TEST(gpu_memory_of_a_context_that_is_not_primary) {
    use_own_context(0);
    exchange_everything(DEVICE, DEVICE, no_gpu, no_gpu);
}

/* As in a progress thread that has never called CUDA. */
GPU_PAIR_TEST(gpu_calls_need_no_current_context_and_leave_none) {
    EACH(kind, ON_GPU) EACH(size, FEW_SIZES) {
        int seed = next_seed();
        void *current;
        use_gpu(0);
        buffer_t from = ON_A(new_buffer(*kind, *size, seed)), to = ON_B(new_buffer(*kind, *size, 0));
        OK(cuda.cuCtxSetCurrent(NULL));
        transfer(from, to);
        CHECK(cuda.cuCtxGetCurrent(&current) == 0 && !current);
        use_gpu(0);
        if (has_b) CHECK(holds(to, seed));
        free_buffer(from), free_buffer(to);
    }
}

static void use_and_reset(void) {
    use_gpu(0);
    exchange_everything(DEVICE, DEVICE, no_gpu, no_gpu);
    exchange_everything(HOST, DEVICE, no_gpu, no_gpu);
    barrier();
    OK(cuda.cuDevicePrimaryCtxReset_v2(0));
}

/* As a program that calls cudaDeviceReset before MPI_Finalize. */
GPU_PAIR_TEST(gpu_reset_may_precede_the_cleanup) { use_and_reset(); }

/* A worker that has used the GPU may only be destroyed after a reset. */
GPU_TEST(gpu_reset_leaves_libucp_usable_with_new_workers) {
    for (int phase = 0; phase < 2; phase++) run_pair(use_and_reset, false);
}

/* Only the stand-in can count, and on a GPU this checks the data alone. */
static void send_one_buffer_often(void) {
    use_gpu(0);
    buffer_t from = ON_A(new_buffer(DEVICE, 4 * LARGE, 1)), to = ON_B(new_buffer(DEVICE, 4 * LARGE, 0));
    for (int round = 0; round < 5; round++) transfer(from, to);
    if (has_b) CHECK(holds(to, 1));
    if (!cuda.calls) return;
    uint64_t own = cuda.calls("cuIpcOpenMemHandle_v2"), other = own;
    share(has_b, &other, sizeof other);
    if (has_a) EQUAL(own + other, over_shm());
}

GPU_TEST(gpu_ipc_handle_is_opened_once_and_only_over_shm) { run_pair(send_one_buffer_often, true); }
