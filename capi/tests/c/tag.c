/* Tagged messages and datatypes. */
#include "harness.h"

static void *start_send(size_t length, ucp_tag_t tag) {
    return ucp_tag_send_nbx(a.ep, pattern(length, tag), length, tag, PLAIN);
}

static ucp_tag_message_h await_message(ucp_tag_t tag, int remove, ucp_tag_recv_info_t *info) {
    ucp_tag_message_h message;
    UNTIL((message = ucp_tag_probe_nb(b.worker, tag, EXACT, remove, info)));
    return message;
}

TEST(tag_messages_of_every_size_arrive_expected_or_not) {
    pair();
    for (int expected = 0; expected < 2; expected++) EACH(size, SIZES) {
        seen_t seen = {0};
        char *buffer = calloc(1, *size + 9);
        void *send = NULL;
        if (!expected) {
            send = start_send(*size, 0x1234);
            await_message(0x1234, false, &(ucp_tag_recv_info_t){0});
        }
        void *receive = ucp_tag_recv_nbx(b.worker, buffer, *size + 9, 0xff34, 0xff,
                                         WATCHED(UCP_OP_ATTR_FLAG_NO_IMM_CMPL, recv, saw_tag, &seen));
        if (expected) send = start_send(*size, 0x1234);
        OK(finish(receive));
        OK(finish(send));
        CHECK(seen.calls == 1 && seen.request == receive && seen.tag == 0x1234);
        EQUAL(seen.length, *size);
        CHECK(is_pattern(buffer, *size, 0x1234) && buffer[*size] == 0);
    }
}

TEST(tag_receive_of_a_waiting_message_completes_at_once_without_its_callback) {
    pair();
    char buffer[16];
    seen_t seen = {0};
    ucp_tag_recv_info_t info;
    OK(finish(start_send(8, 5)));
    await_message(5, false, &info);
    info = (ucp_tag_recv_info_t){0};
    OK(ucp_tag_recv_nbx(b.worker, buffer, 16, 0, 0,
                        WATCHED(WITH(RECV_INFO), recv, saw_tag, &seen, .recv_info.tag_info = &info)));
    CHECK(seen.calls == 0 && info.sender_tag == 5 && info.length == 8);
}

TEST(tag_truncation_fails_the_receive_alone_and_gives_the_true_length) {
    pair();
    const size_t sizes[] = {64, 20000, LARGE};
    EACH(size, sizes) {
        char buffer[32] = {0};
        ucp_tag_recv_info_t info;
        void *receive = ucp_tag_recv_nbx(b.worker, buffer, 16, 3, EXACT, PLAIN);
        void *send = start_send(*size, 3);
        UNTIL(ucp_tag_recv_request_test(receive, &info) != UCS_INPROGRESS);
        EQUAL(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
        CHECK(info.sender_tag == 3 && buffer[16] == 0);
        EQUAL(info.length, *size);
        OK(finish(send));
    }
    OK(finish(start_send(64, 3)));
    await_message(3, false, &(ucp_tag_recv_info_t){0});
    EQUAL(ucp_tag_recv_nbx(b.worker, (char[16]){0}, 16, 3, EXACT, PLAIN), UCS_ERR_MESSAGE_TRUNCATED);
}

TEST(tag_probe_with_removal_hides_the_message_from_other_receives) {
    pair();
    EACH(size, SIZES) {
        ucp_tag_recv_info_t info;
        void *send = start_send(*size, 9);
        ucp_tag_message_h message = await_message(9, true, &info);
        CHECK(info.sender_tag == 9 && info.length == *size);
        CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, false, &info));
        char *buffer = malloc(*size + 1);
        OK(finish(ucp_tag_msg_recv_nbx(b.worker, buffer, *size, message, PLAIN)));
        OK(finish(send));
        CHECK(is_pattern(buffer, *size, 9));
    }
}

TEST(tag_synchronous_send_waits_for_a_match) {
    pair();
    char buffer[8];
    void *send = ucp_tag_send_sync_nbx(a.ep, "1234567", 8, 1, PLAIN);
    settle();
    EQUAL(ucp_request_check_status(send), UCS_INPROGRESS);
    OK(finish(ucp_tag_recv_nbx(b.worker, buffer, 8, 1, EXACT, PLAIN)));
    OK(finish(send));
}

RUCX_TEST(tag_synchronous_send_has_a_request_even_if_it_matches_at_once) {
    open_side(&a, NULL, NULL);
    connect_to(&a, &a, UCP_ERR_HANDLING_MODE_NONE);
    void *receive = ucp_tag_recv_nbx(a.worker, (char[8]){0}, 8, 1, EXACT, PLAIN);
    void *send = ucp_tag_send_sync_nbx(a.ep, "1234567", 8, 1, PLAIN);
    CHECK(UCS_PTR_IS_PTR(send));
    OK(finish(send));
    OK(finish(receive));
}

TEST(tag_cancel_ends_a_receive_within_the_call_and_leaves_a_send_alone) {
    pair();
    seen_t seen = {0};
    char *buffer = malloc(LARGE);
    void *receive = ucp_tag_recv_nbx(b.worker, buffer, 8, 1, EXACT, WATCHED(0, recv, saw_tag, &seen));
    ucp_request_cancel(b.worker, receive);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(b.worker, receive);
    EQUAL(finish(receive), UCS_ERR_CANCELED);

    void *send = ucp_tag_send_sync_nbx(a.ep, pattern(LARGE, 1), LARGE, 1, PLAIN);
    ucp_request_cancel(a.worker, send);
    await_message(1, false, &(ucp_tag_recv_info_t){0});
    receive = ucp_tag_recv_nbx(b.worker, buffer, LARGE, 1, EXACT, PLAIN);
    /* Too late, now that it has matched. UCX crashes. */
    if (on_rucx && UCS_PTR_IS_PTR(receive)) ucp_request_cancel(b.worker, receive);
    OK(finish(receive));
    OK(finish(send));
    CHECK(seen.calls == 1 && is_pattern(buffer, LARGE, 1));
}

TEST(tag_messages_keep_their_order_through_a_full_queue) {
    enum { COUNT = 20000 };
    static long values[COUNT];
    static void *sends[COUNT];
    pair();
    for (long i = 0; i < COUNT; i++) {
        values[i] = i;
        sends[i] = ucp_tag_send_nbx(a.ep, &values[i], 1, i % 3,
                                    PARAM(.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_contig(8)));
    }
    for (long i = 0, value; i < COUNT; i++) {
        OK(finish(ucp_tag_recv_nbx(b.worker, &value, 8, 0, 0, PLAIN)));
        EQUAL(value, i);
    }
    EACH(send, sends) OK(finish(*send));
}

TEST(tag_worker_sends_to_itself) {
    open_side(&a, NULL, NULL);
    connect_to(&a, &a, UCP_ERR_HANDLING_MODE_NONE);
    EACH(size, SIZES) {
        char *buffer = malloc(*size + 1);
        void *send = start_send(*size, 2);
        OK(finish(ucp_tag_recv_nbx(a.worker, buffer, *size, 2, EXACT, PLAIN)));
        OK(finish(send));
        CHECK(is_pattern(buffer, *size, 2));
    }
}

TEST(datatype_vectors_are_cut_differently_on_each_side) {
    pair();
    ucp_request_param_t vectored = {.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_iov()};
    EACH(size, SIZES) {
        char *from = pattern(*size, 4), *to = malloc(*size + 1);
        size_t half = *size / 2, third = *size / 3;
        ucp_dt_iov_t out[] = {{from, half}, {NULL, 0}, {from + half, *size - half}};
        ucp_dt_iov_t in[] = {{to, third}, {to + third, *size - third}};
        void *send = ucp_tag_send_nbx(a.ep, out, 3, 0, &vectored);
        OK(finish(ucp_tag_recv_nbx(b.worker, in, 2, 0, 0, &vectored)));
        OK(finish(send));
        CHECK(is_pattern(to, *size, 4));
    }
}

/* A generic datatype of every other byte. */
typedef struct {
    char *bytes;
    size_t count;
} strided_t;
static int open_states;
static ucs_status_t unpack_status = UCS_OK;

static void *start_unpack(void *context, void *buffer, size_t count) {
    CHECK(context == &open_states);
    open_states++;
    return memcpy(malloc(sizeof(strided_t)), &(strided_t){buffer, count}, sizeof(strided_t));
}

static void *start_pack(void *context, const void *buffer, size_t count) {
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state) { return ((strided_t *)state)->count; }

static size_t pack(void *state, size_t offset, void *out, size_t most) {
    size_t done = 0;
    for (; done < most && offset + done < packed_size(state); done++)
        ((char *)out)[done] = ((strided_t *)state)->bytes[2 * (offset + done)];
    return done;
}

static ucs_status_t unpack(void *state, size_t offset, const void *in, size_t length) {
    CHECK(offset + length <= packed_size(state));
    for (size_t i = 0; i < length; i++) ((strided_t *)state)->bytes[2 * (offset + i)] = ((const char *)in)[i];
    return unpack_status;
}

static void finish_state(void *state) {
    open_states--;
    free(state);
}

static ucp_request_param_t strided(void) {
    ucp_request_param_t param = {.op_attr_mask = WITH(DATATYPE)};
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_state};
    OK(ucp_dt_create_generic(&ops, &open_states, &param.datatype));
    return param;
}

TEST(datatype_generic_packs_unpacks_and_finishes_each_state) {
    pair();
    ucp_request_param_t generic = strided();
    EACH(size, SIZES) {
        char *from = pattern(2 * *size, 6), *to = calloc(2, *size + 1);
        void *send = ucp_tag_send_nbx(a.ep, from, *size, 0, &generic);
        OK(finish(ucp_tag_recv_nbx(b.worker, to, *size, 0, 0, &generic)));
        OK(finish(send));
        for (size_t i = 0; i < 2 * *size; i++) EQUAL(to[i], i % 2 ? 0 : from[i]);
        EQUAL(open_states, 0);
    }
    ucp_dt_destroy(generic.datatype);
}

TEST(datatype_generic_error_is_the_status_of_the_receive) {
    pair();
    ucp_request_param_t generic = strided();
    unpack_status = UCS_ERR_OUT_OF_RANGE;
    void *receive = ucp_tag_recv_nbx(b.worker, (char[16]){0}, 8, 0, 0, &generic);
    OK(finish(start_send(8, 0)));
    EQUAL(finish(receive), UCS_ERR_OUT_OF_RANGE);
    EQUAL(open_states, 0);
}

TEST(datatype_query_gives_the_packed_size) {
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, .count = 2};
    OK(ucp_dt_query(ucp_dt_make_contig(12), &attr));
    EQUAL(attr.packed_size, 12);
    EQUAL(ucp_dt_query(ucp_dt_make_iov(), &attr), UCS_ERR_INVALID_PARAM);
    attr.field_mask |= UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT;
    attr.buffer = (ucp_dt_iov_t[]){{NULL, 3}, {NULL, 4}};
    OK(ucp_dt_query(ucp_dt_make_iov(), &attr));
    EQUAL(attr.packed_size, 7);
    OK(ucp_dt_query(strided().datatype, &attr));
    CHECK(attr.packed_size == 2 && open_states == 0);
}

/* A receive that a long search passes is hashed, and one whose message has fragments gets more state. */
TEST(tag_receives_match_and_cancel_in_any_order_at_any_depth) {
    enum { COUNT = 42, STEP = 25, KINDS = sizeof SIZES / sizeof *SIZES };
    pair();
    for (int round = 0; round < 2; round++) {
        void *receives[COUNT];
        char *buffers[COUNT];
        for (int tag = 0; tag < COUNT; tag++) {
            size_t size = SIZES[tag % KINDS];
            receives[tag] = ucp_tag_recv_nbx(b.worker, buffers[tag] = malloc(size + 1), size, tag, EXACT, PLAIN);
        }
        /* The first round begins with a cancel, and the second with a message. */
        for (int turn = 1; turn <= COUNT; turn++) {
            int tag = turn * STEP % COUNT;
            size_t size = SIZES[tag % KINDS];
            EQUAL(ucp_request_check_status(receives[tag]), UCS_INPROGRESS);
            if (turn % 3 == 1 + round) {
                ucp_request_cancel(b.worker, receives[tag]);
                EQUAL(finish(receives[tag]), UCS_ERR_CANCELED);
            } else {
                char *message = pattern(size, tag);
                OK(finish(ucp_tag_send_nbx(a.ep, message, size, tag, PLAIN)));
                OK(finish(receives[tag]));
                CHECK(is_pattern(buffers[tag], size, tag));
                free(message);
            }
            free(buffers[tag]);
        }
    }
}
