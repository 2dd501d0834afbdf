/* Tagged messages, active messages and streams on GPU memory. */
#include "gpu.h"

static void await_unexpected(void) { UNTIL(ucp_tag_probe_nb(b.worker, 0, 0, false, &(ucp_tag_recv_info_t){0})); }

/* Each allocation is new and most get the last one's address, so a stale IPC handle would show. */
GPU_PAIR_TEST(gpu_tag_of_every_size_and_mix) {
    use_gpu(0);
    EACH_MIX(from, to) EACH(size, SIZES) check_transfer(*from, *to, *size);
}

GPU_PAIR_TEST(gpu_tag_that_is_unexpected) {
    use_gpu(0);
    EACH_MIX(from_kind, to_kind) EACH(size, FEW_SIZES) {
        int seed = next_seed();
        buffer_t from = ON_A(new_buffer(*from_kind, *size, seed)), to = ON_B(new_buffer(*to_kind, *size, 0));
        void *send = has_a ? ucp_tag_send_nbx(a.ep, from.bytes, *size, seed, PLAIN) : NULL;
        if (has_b) {
            seen_t seen = {0};
            await_unexpected();
            OK(finish(ucp_tag_recv_nbx(b.worker, to.bytes, *size, 0, 0,
                                       WATCHED(UCP_OP_ATTR_FLAG_NO_IMM_CMPL, recv, saw_tag, &seen))));
            CHECK(seen.calls == 1 && seen.tag == (ucp_tag_t)seed && seen.length == *size && holds(to, seed));
        }
        OK(finish(send));
        free_buffer(from);
        free_buffer(to);
    }
}

GPU_PAIR_TEST(gpu_tag_truncation_fails_the_receive_alone) {
    use_gpu(0);
    const kind_t kinds[] = {HOST, DEVICE};
    EACH(from_kind, kinds) EACH(to_kind, kinds) EACH(size, FEW_SIZES) for (int expected = 0; expected < 2; expected++) {
        buffer_t from = ON_A(new_buffer(*from_kind, *size, 1)), to = ON_B(new_buffer(*to_kind, *size - 1, 0));
        void *receive = has_b && expected ? ucp_tag_recv_nbx(b.worker, to.bytes, to.length, 0, 0, PLAIN) : NULL;
        barrier();
        void *send = has_a ? ucp_tag_send_nbx(a.ep, from.bytes, *size, 0, PLAIN) : NULL;
        if (has_b && !expected) {
            await_unexpected();
            receive = ucp_tag_recv_nbx(b.worker, to.bytes, to.length, 0, 0, PLAIN);
        }
        if (has_b) EQUAL(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
        OK(finish(send));
        /* Nothing was written past its end. */
        if (has_b) free(read_buffer(to));
        free_buffer(from);
        free_buffer(to);
    }
    check_transfer(DEVICE, DEVICE, 8);
}

/* A host message must not overtake one that waits for a copy, and a finished send's buffer is free again. */
GPU_PAIR_TEST(gpu_tags_keep_their_order_and_let_go_of_their_buffers) {
    enum { COUNT = 30 };
    buffer_t from[COUNT], to[COUNT];
    void *sends[COUNT], *receives[COUNT];
    use_gpu(0);
    for (int i = 0; i < COUNT; i++) {
        from[i] = ON_A(new_buffer(i % 2 ? HOST : DEVICE, FEW_SIZES[i % 3], i + 1));
        to[i] = ON_B(new_buffer(KINDS[i % 5], FEW_SIZES[i % 3], 0));
    }
    for (int i = 0; i < COUNT; i++) {
        sends[i] = has_a ? ucp_tag_send_nbx(a.ep, from[i].bytes, from[i].length, 0, PLAIN) : NULL;
        receives[i] = has_b ? ucp_tag_recv_nbx(b.worker, to[i].bytes, to[i].length, 0, 0, PLAIN) : NULL;
    }
    for (int i = 0; i < COUNT && has_a; i++) {
        OK(finish(sends[i]));
        if (from[i].kind == DEVICE) OK(cuda.cuMemsetD8_v2(from[i].bytes, 0, from[i].length));
        OK(cuda.cuStreamSynchronize(NULL));
    }
    for (int i = 0; i < COUNT && has_b; i++) CHECK(finish(receives[i]) == UCS_OK && holds(to[i], i + 1));
    barrier();
    for (int i = 0; i < COUNT; i++) free_buffer(from[i]), free_buffer(to[i]);
}

/* Each round closes the endpoint a little later. What is written after a request's end must stay. */
GPU_TEST(gpu_forced_close_lets_go_of_the_buffers) {
    const ucp_request_param_t *forced = PARAM(.op_attr_mask = WITH(FLAGS), .flags = UCP_EP_CLOSE_FLAG_FORCE);
    use_gpu(0);
    char *fresh = pattern(4 * LARGE, 2);
    for (int rounds = 0; rounds < 8; rounds++) {
        pair_in_mode(UCP_ERR_HANDLING_MODE_PEER);
        buffer_t from = new_buffer(DEVICE, 4 * LARGE, 1), to = new_buffer(MANAGED, 4 * LARGE, 0);
        void *send = ucp_tag_send_nbx(a.ep, from.bytes, from.length, 0, PLAIN);
        await_unexpected();
        void *receive = ucp_tag_recv_nbx(b.worker, to.bytes, to.length, 0, 0, PLAIN);
        for (int round = 0; round < rounds; round++) progress();
        OK(finish(ucp_ep_close_nbx(b.ep, forced)));
        if (finish(receive) == UCS_OK) CHECK(holds(to, 1));
        memcpy(to.bytes, fresh, to.length);
        finish(send);
        OK(cuda.cuCtxSynchronize());
        CHECK(holds(to, 2));
        free_buffer(from), free_buffer(to);
        close_side(&a), close_side(&b);
    }
}

static ucp_dt_iov_t *cut(buffer_t buffer, size_t count) {
    ucp_dt_iov_t *pieces = calloc(count, sizeof *pieces);
    for (size_t i = 0; i < count && buffer.bytes; i++) {
        size_t start = buffer.length * i / count;
        pieces[i] = (ucp_dt_iov_t){buffer.bytes + start, buffer.length * (i + 1) / count - start};
    }
    return pieces;
}

GPU_PAIR_TEST(gpu_tag_vectors_are_cut_differently_on_each_side) {
    use_gpu(0);
    ucp_request_param_t vectored = {.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_iov()};
    EACH_MIX(from_kind, to_kind) EACH(size, FEW_SIZES) {
        int seed = next_seed();
        size_t out_count = seed % 2 ? 3 : 50, in_count = seed % 2 ? 41 : 2;
        buffer_t from = ON_A(new_buffer(*from_kind, *size, seed)), to = ON_B(new_buffer(*to_kind, *size, 0));
        ucp_dt_iov_t *out = cut(from, out_count), *in = cut(to, in_count);
        void *send = has_a ? ucp_tag_send_nbx(a.ep, out, out_count, 0, &vectored) : NULL;
        if (has_b) OK(finish(ucp_tag_recv_nbx(b.worker, in, in_count, 0, 0, &vectored)));
        if (has_b) CHECK(holds(to, seed));
        OK(finish(send));
        free(out), free(in);
        free_buffer(from), free_buffer(to);
    }
}

GPU_TEST(gpu_worker_sends_to_itself) {
    use_gpu(0);
    open_side(&a, NULL, NULL);
    connect_to(&a, &a, UCP_ERR_HANDLING_MODE_NONE);
    b.worker = a.worker;
    EACH_MIX(from, to) EACH(size, FEW_SIZES) check_transfer(*from, *to, *size);
    close_side(&a);
}

typedef struct {
    void *data;
    size_t length;
    bool is_rendezvous;
} message_t;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    CHECK(header_length == 5 && !strcmp(header, "head"));
    *(message_t *)arg = (message_t){data, length, param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV};
    return UCS_INPROGRESS;
}

GPU_PAIR_TEST(gpu_am_data_is_host_memory_and_can_be_received_anywhere) {
    const uint32_t protocols[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    static message_t message;
    use_gpu(0);
    ucp_am_handler_param_t handler = {15, 1, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA, keep, &message};
    if (has_b) OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    EACH_MIX(from_kind, to_kind) EACH(size, FEW_SIZES) EACH(protocol, protocols) {
        int seed = next_seed();
        buffer_t from = ON_A(new_buffer(*from_kind, *size, seed)), to = ON_B(new_buffer(*to_kind, *size, 0));
        const ucp_request_param_t *param = PARAM(.op_attr_mask = WITH(FLAGS), .flags = *protocol);
        message.data = NULL;
        barrier();
        void *send = has_a ? ucp_am_send_nbx(a.ep, 1, "head", 5, from.bytes, *size, param) : NULL;
        if (has_b) {
            UNTIL(message.data);
            EQUAL(message.length, *size);
            if (*protocol) EQUAL(message.is_rendezvous, *protocol == UCP_AM_SEND_FLAG_RNDV);
            CHECK(message.is_rendezvous || is_pattern(message.data, *size, seed));
            OK(finish(ucp_am_recv_data_nbx(b.worker, message.data, to.bytes, *size, PLAIN)));
            CHECK(holds(to, seed));
        }
        OK(finish(send));
        free_buffer(from), free_buffer(to);
    }
}

static void *receive_all(char *bytes, size_t length) {
    static size_t received;
    const ucp_request_param_t *param = PARAM(.op_attr_mask = WITH(FLAGS), .flags = UCP_STREAM_RECV_FLAG_WAITALL);
    return ucp_stream_recv_nbx(b.ep, bytes, length, &received, param);
}

/* The first receive waits for its bytes, and the second finds some of its own waiting. */
GPU_PAIR_TEST(gpu_stream_is_cut_differently_on_each_side) {
    use_gpu(0);
    EACH_MIX(from_kind, to_kind) EACH(size, FEW_SIZES) {
        int seed = next_seed();
        size_t half = *size / 2, third = *size / 3;
        buffer_t from = ON_A(new_buffer(*from_kind, *size, seed)), to = ON_B(new_buffer(*to_kind, *size, 0));
        void *receive = has_b ? receive_all(to.bytes, third) : NULL;
        barrier();
        void *first = has_a ? ucp_stream_send_nbx(a.ep, from.bytes, half, PLAIN) : NULL;
        void *second = has_a ? ucp_stream_send_nbx(a.ep, from.bytes + half, *size - half, PLAIN) : NULL;
        OK(finish(receive));
        if (has_b) OK(finish(receive_all(to.bytes + third, *size - third)));
        if (has_b) CHECK(holds(to, seed));
        OK(finish(first));
        OK(finish(second));
        free_buffer(from), free_buffer(to);
    }
}
