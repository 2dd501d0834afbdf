/* Mapping GPU memory, and put, get and atomics on it. */
#include "gpu.h"

#define FIELD(name) UCP_MEM_MAP_PARAM_FIELD_##name

enum { CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_IS_MANAGED = 8, CU_MEMORYTYPE_DEVICE = 2 };

static void flush(void) { OK(finish(ucp_ep_flush_nbx(a.ep, PLAIN))); }

static ucp_mem_attr_t query(ucp_mem_h handle) {
    ucp_mem_attr_t attr = {UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(handle, &attr));
    return attr;
}

/* Open MPI and NIXL ask before they use a GPU. */
GPU_TEST(gpu_memory_types_are_reported_before_the_driver_is_loaded) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    open_side(&a, NULL, NULL);
    OK(ucp_context_query(a.context, &attr));
    EQUAL(attr.memory_types, 1 << UCS_MEMORY_TYPE_HOST | 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED);
}

GPU_TEST(gpu_memory_map_finds_the_type_or_takes_it) {
    const ucs_memory_type_t types[] = {[HOST] = UCS_MEMORY_TYPE_HOST,
                                       [PINNED] = UCS_MEMORY_TYPE_HOST,
                                       [DEVICE] = UCS_MEMORY_TYPE_CUDA,
                                       [MANAGED] = UCS_MEMORY_TYPE_CUDA_MANAGED,
                                       [POOLED] = UCS_MEMORY_TYPE_CUDA};
    use_gpu(0);
    open_side(&a, NULL, NULL);
    EACH(kind, KINDS) {
        buffer_t buffer = new_buffer(*kind, 5000, 1);
        uint64_t range = FIELD(ADDRESS) | FIELD(LENGTH);
        ucp_mem_map_params_t ways[] = {
            {range, buffer.bytes, 5000},
            {range | FIELD(MEMORY_TYPE), buffer.bytes, 5000, .memory_type = UCS_MEMORY_TYPE_UNKNOWN},
            {range | FIELD(MEMORY_TYPE), buffer.bytes, 5000, .memory_type = types[*kind]},
        };
        EACH(params, ways) {
            ucp_mem_h handle;
            OK(ucp_mem_map(a.context, params, &handle));
            ucp_mem_attr_t attr = query(handle);
            EQUAL(attr.mem_type, types[*kind]);
            CHECK(attr.address == buffer.bytes && attr.length == 5000);
            OK(ucp_mem_unmap(a.context, handle));
        }
        CHECK(holds(buffer, 1));
        free_buffer(buffer);
    }
    close_side(&a);
}

static bool has_key(ucp_mem_h handle, const void *key, size_t length) {
    void *packed;
    size_t its_length;
    OK(ucp_rkey_pack(a.context, handle, &packed, &its_length));
    return its_length == length && !memcmp(packed, key, length);
}

/* A peer may still have the old allocation open. */
GPU_TEST(gpu_memory_has_one_key_for_as_long_as_it_is_one_allocation) {
    use_gpu(0);
    setenv("UCX_TLS", "sm,self", true);
    open_side(&a, NULL, NULL);
    buffer_t buffer = new_buffer(DEVICE, 5000, 1);
    ucp_mem_map_params_t params = {FIELD(ADDRESS) | FIELD(LENGTH), buffer.bytes, 5000};
    ucp_mem_h first, second;
    void *key;
    size_t length;
    OK(ucp_mem_map(a.context, &params, &first));
    OK(ucp_rkey_pack(a.context, first, &key, &length));
    OK(ucp_mem_map(a.context, &params, &second));
    CHECK(has_key(second, key, length));
    OK(ucp_mem_unmap(a.context, first));
    OK(ucp_mem_unmap(a.context, second));
    OK(ucp_mem_map(a.context, &params, &first));
    CHECK(has_key(first, key, length));
    OK(ucp_mem_unmap(a.context, first));

    free_buffer(buffer);
    params.address = new_buffer(DEVICE, 5000, 1).bytes;
    OK(ucp_mem_map(a.context, &params, &first));
    CHECK(!has_key(first, key, length));
}

GPU_PAIR_TEST(gpu_memory_map_allocates_and_unmap_frees) {
    const ucs_memory_type_t types[] = {UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED};
    use_gpu(0);
    EACH(type, types) {
        int seed = next_seed();
        unsigned where = 0, is_managed = 0;
        char *host = pattern(LARGE, has_a ? seed : 0);
        remote_t remote = map_remote((ucp_mem_map_params_t){FIELD(LENGTH) | FIELD(FLAGS) | FIELD(MEMORY_TYPE), NULL, LARGE,
                                                            .flags = UCP_MEM_MAP_ALLOCATE, .memory_type = *type});
        void *start = (void *)remote.at;
        if (has_a) OK(finish(ucp_put_nbx(a.ep, host, LARGE, remote.at, remote.key, PLAIN)));
        if (has_a) flush();
        barrier();
        if (has_b) {
            CHECK(query(remote.handle).mem_type == *type && query(remote.handle).length >= LARGE);
            OK(cuda.cuPointerGetAttribute(&where, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start));
            OK(cuda.cuPointerGetAttribute(&is_managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, start));
            CHECK(where == CU_MEMORYTYPE_DEVICE && is_managed == (*type == UCS_MEMORY_TYPE_CUDA_MANAGED));
            OK(cuda.cuMemcpy(memset(host, 0, LARGE), start, LARGE));
            CHECK(is_pattern(host, LARGE, seed));
        }
        unmap_remote(remote);
        if (has_b) UNTIL(cuda.cuPointerGetAttribute(&where, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start) == CUDA_ERROR_INVALID_VALUE);
        free(host);
    }
}

GPU_PAIR_TEST(gpu_rma_put_and_get_in_every_mix) {
    use_gpu(0);
    EACH_MIX(local_kind, remote_kind) EACH(size, FEW_SIZES) {
        int before = next_seed(), after = next_seed();
        buffer_t got = ON_A(new_buffer(*local_kind, *size, 0)), from = ON_A(new_buffer(*local_kind, *size, after));
        buffer_t window = ON_B(new_buffer(*remote_kind, *size, before));
        remote_t remote = expose(window);
        if (has_a) {
            OK(finish(ucp_get_nbx(a.ep, got.bytes, 3, remote.at, remote.key, PLAIN)));
            OK(finish(ucp_get_nbx(a.ep, got.bytes + 3, *size - 3, remote.at + 3, remote.key, PLAIN)));
            CHECK(holds(got, before));
            CHECK(ucp_put_nbi(a.ep, from.bytes, 5, remote.at, remote.key) >= 0);
            OK(finish(ucp_put_nbx(a.ep, from.bytes + 5, *size - 5, remote.at + 5, remote.key, PLAIN)));
            flush();
        }
        barrier();
        if (has_b) CHECK(holds(window, after));
        unmap_remote(remote);
        free_buffer(got), free_buffer(from), free_buffer(window);
    }
}

/* An IPC handle opens the whole allocation, and outlives the mapping. */
GPU_PAIR_TEST(gpu_rma_ends_with_the_range_and_with_its_mapping) {
    use_gpu(0);
    buffer_t local = ON_A(new_buffer(DEVICE, LARGE, 2)), window = ON_B(new_buffer(DEVICE, LARGE, 1));
    remote_t remote = expose(window);
    if (has_a) {
        EQUAL(finish(ucp_put_nbx(a.ep, local.bytes, LARGE, remote.at + 1, remote.key, PLAIN)), UCS_ERR_OUT_OF_RANGE);
        OK(finish(ucp_get_nbx(a.ep, local.bytes, LARGE, remote.at, remote.key, PLAIN)));
        OK(cuda.cuMemsetD8_v2(local.bytes, 0, LARGE));
    }
    barrier();
    if (has_b) OK(ucp_mem_unmap(b.context, remote.handle));
    barrier();
    if (has_a) {
        ucs_status_t put = finish(ucp_put_nbx(a.ep, local.bytes, LARGE, remote.at, remote.key, PLAIN));
        CHECK(put != UCS_OK || finish(ucp_ep_flush_nbx(a.ep, PLAIN)) != UCS_OK);
    }
    barrier();
    if (has_b) CHECK(holds(window, 1));
}

GPU_PAIR_TEST(gpu_rma_fence_keeps_a_message_behind_a_put) {
    use_gpu(0);
    EACH_MIX(from_kind, to_kind) {
        int seed = next_seed();
        buffer_t from = ON_A(new_buffer(*from_kind, LARGE, seed)), window = ON_B(new_buffer(*to_kind, LARGE, 0));
        remote_t remote = expose(window);
        void *put = has_a ? ucp_put_nbx(a.ep, from.bytes, LARGE, remote.at, remote.key, PLAIN) : NULL;
        if (has_a) OK(ucp_worker_fence(a.worker));
        void *send = has_a ? ucp_tag_send_nbx(a.ep, NULL, 0, 0, PLAIN) : NULL;
        if (has_b) OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, PLAIN)));
        if (has_b) CHECK(holds(window, seed));
        OK(finish(put));
        OK(finish(send));
        unmap_remote(remote);
        free_buffer(from), free_buffer(window);
    }
}

static uint64_t word_of(buffer_t buffer) {
    uint64_t word = 0;
    char *bytes = read_buffer(buffer);
    memcpy(&word, bytes, buffer.length);
    free(bytes);
    return word;
}

static buffer_t new_word(kind_t kind, size_t width, uint64_t word) {
    buffer_t buffer = new_buffer(kind, width, 0);
    OK(cuda.cuMemcpy(buffer.bytes, &word, width));
    return buffer;
}

/* The operand and the reply are in memory of this kind. */
static uint64_t atomic(remote_t remote, kind_t kind, size_t width, ucp_atomic_op_t op, uint64_t value, uint64_t swap) {
    buffer_t operand = new_word(kind, width, value), reply = new_word(kind, width, swap);
    OK(finish(ucp_atomic_op_nbx(a.ep, op, operand.bytes, 1, remote.at, remote.key,
                                PARAM(.op_attr_mask = WITH(DATATYPE) | WITH(REPLY_BUFFER),
                                      .datatype = ucp_dt_make_contig(width), .reply_buffer = reply.bytes))));
    uint64_t old = word_of(reply);
    free_buffer(operand), free_buffer(reply);
    return old;
}

GPU_PAIR_TEST(gpu_atomics_work_on_any_memory_with_any_operands) {
    const kind_t local_kinds[] = {HOST, DEVICE};
    use_gpu(0);
    EACH(kind, local_kinds) EACH(remote_kind, KINDS) for (size_t width = 4; width <= 8; width += 4) {
        buffer_t window = ON_B(new_word(*remote_kind, width, 10));
        remote_t remote = expose(window);
        if (has_a) {
            static const uint64_t two = 2;
            ucp_request_param_t param = {.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_contig(width)};
            EQUAL(atomic(remote, *kind, width, UCP_ATOMIC_OP_CSWAP, 11, 12), 10);
            EQUAL(atomic(remote, *kind, width, UCP_ATOMIC_OP_CSWAP, 10, 12), 10);
            EQUAL(atomic(remote, *kind, width, UCP_ATOMIC_OP_XOR, 5, 0), 12);
            EQUAL(atomic(remote, *kind, width, UCP_ATOMIC_OP_SWAP, 100, 0), 9);
            for (int i = 0; i < 20; i++) OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &two, 1, remote.at, remote.key, &param)));
            flush();
        }
        barrier();
        if (has_b) EQUAL(word_of(window), 140);
        unmap_remote(remote);
        free_buffer(window);
    }
}

GPU_PAIR_TEST(gpu_buffer_may_come_with_its_handle_or_its_type) {
    use_gpu(0);
    EACH(size, FEW_SIZES) {
        int seed = next_seed();
        buffer_t from = ON_A(new_buffer(DEVICE, *size, seed)), to = ON_B(new_buffer(DEVICE, *size, 0));
        remote_t mapped = expose(to);
        const ucp_request_param_t *typed = PARAM(.op_attr_mask = WITH(MEMORY_TYPE), .memory_type = UCS_MEMORY_TYPE_CUDA);
        const ucp_request_param_t *with_handle = PARAM(.op_attr_mask = WITH(MEMH), .memh = mapped.handle);
        void *send = has_a ? ucp_tag_send_nbx(a.ep, from.bytes, *size, 0, typed) : NULL;
        if (has_b) OK(finish(ucp_tag_recv_nbx(b.worker, to.bytes, *size, 0, 0, with_handle)));
        if (has_b) CHECK(holds(to, seed));
        OK(finish(send));
        unmap_remote(mapped);
        free_buffer(from), free_buffer(to);
    }
}
