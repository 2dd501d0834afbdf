/* Active messages and streams. */
#include "harness.h"

enum { ID = 5 };
#define FLAGS(bits) PARAM(.op_attr_mask = WITH(FLAGS), .flags = (bits))

static struct {
    int calls;
    char header[64];
    size_t header_length, length;
    void *data;
    bool intact;
    ucp_am_recv_param_t param;
} got;
/* What the handler returns, and where it receives the data to, if anywhere. */
static ucs_status_t verdict = UCS_OK;
static char *receive_into;
static void *receive;

static ucs_status_t handler(void *arg, const void *header, size_t header_length, void *data, size_t length,
                            const ucp_am_recv_param_t *param) {
    CHECK(arg == &got);
    got.calls++;
    memcpy(got.header, header, got.header_length = header_length);
    got.data = data;
    got.length = length;
    got.param = *param;
    got.intact = !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && is_pattern(data, length, 1);
    if (receive_into) receive = ucp_am_recv_data_nbx(b.worker, data, receive_into, length, PLAIN);
    return verdict;
}

static void listen_with(uint32_t flags) {
    pair();
    OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){15, ID, flags, handler, &got}));
}

/* Sends, and waits for the handler. */
static void *deliver(size_t length, uint32_t flags) {
    got.calls = 0;
    void *send = ucp_am_send_nbx(a.ep, ID, "head", 5, pattern(length, 1), length, FLAGS(flags));
    UNTIL(got.calls);
    CHECK(got.calls == 1 && got.header_length == 5 && !strcmp(got.header, "head"));
    EQUAL(got.length, length);
    return send;
}

TEST(am_eager_data_comes_whole_with_a_reply_endpoint_on_request) {
    listen_with(UCP_AM_FLAG_WHOLE_MSG);
    EACH(size, SIZES) {
        OK(finish(deliver(*size, UCP_AM_SEND_FLAG_EAGER)));
        CHECK(got.intact && !(got.param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
    }
    OK(finish(deliver(8, UCP_AM_SEND_FLAG_REPLY)));
    CHECK(got.param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP && got.param.reply_ep == b.ep);
}

TEST(am_reply_endpoint_exists_though_the_receiver_never_connected) {
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    connect_to(&a, &b, UCP_ERR_HANDLING_MODE_NONE);
    OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){15, ID, 0, handler, &got}));
    OK(finish(deliver(8, UCP_AM_SEND_FLAG_REPLY)));
    char answer[4];
    OK(finish(ucp_tag_send_nbx(got.param.reply_ep, "yes", 4, 0, PLAIN)));
    OK(finish(ucp_tag_recv_nbx(a.worker, answer, 4, 0, 0, PLAIN)));
    CHECK(!strcmp(answer, "yes"));
}

RUCX_TEST(am_reply_endpoint_outlasts_its_peer_and_then_refuses) {
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    connect_to(&a, &b, UCP_ERR_HANDLING_MODE_NONE);
    OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){15, ID, 0, handler, &got}));
    OK(finish(deliver(8, UCP_AM_SEND_FLAG_REPLY)));
    close_side(&a);
    UNTIL(finish(ucp_tag_send_sync_nbx(got.param.reply_ep, "", 1, 0, PLAIN)) != UCS_OK);
    settle();
    EQUAL(ucp_tag_send_nbx(got.param.reply_ep, "", 1, 0, PLAIN), UCS_ERR_CONNECTION_RESET);
}

/* Does what could free or overwrite its message, and only then reads that. */
static ucs_status_t meddle(void *arg, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    (void)arg, (void)header_length, (void)param;
    if (got.calls++) return UCS_OK;
    char *other = pattern(length, 2);
    for (int round = 0; round < 1000; round++) {
        void *send = ucp_am_send_nbx(a.ep, ID, NULL, 0, other, length, PLAIN);
        if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
        progress();
    }
    OK(finish(ucp_ep_close_nbx(b.ep, FLAGS(UCP_EP_CLOSE_FLAG_FORCE))));
    close_side(&a);
    settle();
    got.intact = !strcmp(header, "head") && is_pattern(data, length, 1);
    return UCS_OK;
}

RUCX_TEST(am_data_lasts_through_its_handler_whatever_that_does) {
    pair();
    OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){15, ID, 0, meddle, NULL}));
    /* Wire-up is over then, so no event is in the way of a delivery in place. */
    OK(finish(ucp_ep_flush_nbx(a.ep, PLAIN)));
    OK(finish(ucp_tag_send_nbx(a.ep, "", 1, 0, PLAIN)));
    settle();
    void *send = ucp_am_send_nbx(a.ep, ID, "head", 5, pattern(100, 1), 100, PLAIN);
    if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
    while (!got.calls) ucp_worker_progress(b.worker);
    CHECK(got.intact);
}

RUCX_TEST(am_receive_that_fails_still_takes_the_message) {
    listen_with(0);
    verdict = UCS_INPROGRESS;
    void *send = deliver(LARGE, UCP_AM_SEND_FLAG_RNDV);
    EQUAL(ucp_am_recv_data_nbx(b.worker, got.data, NULL, LARGE,
                               PARAM(.op_attr_mask = WITH(DATATYPE), .datatype = UCP_DATATYPE_STRIDED)),
          UCS_ERR_INVALID_PARAM);
    OK(finish(send));
}

TEST(am_data_can_be_kept_aligned_and_released_or_received) {
    open_side(&b, NULL, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 64});
    listen_with(UCP_AM_FLAG_PERSISTENT_DATA);
    verdict = UCS_INPROGRESS;
    OK(finish(deliver(100, UCP_AM_SEND_FLAG_EAGER)));
    void *first = got.data;
    CHECK(got.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA && (uintptr_t)first % 64 == 0);
    OK(finish(deliver(50000, UCP_AM_SEND_FLAG_EAGER)));
    CHECK(is_pattern(got.data, 50000, 1));
    ucp_am_data_release(b.worker, got.data);

    char copy[100];
    size_t length = 0;
    OK(ucp_am_recv_data_nbx(b.worker, first, copy, 100,
                            PARAM(.op_attr_mask = WITH(RECV_INFO), .recv_info.length = &length)));
    CHECK(length == 100 && is_pattern(copy, 100, 1));
}

TEST(am_rendezvous_is_received_in_the_handler_or_later) {
    listen_with(0);
    const size_t sizes[] = {8, LARGE};
    EACH(size, sizes) {
        verdict = UCS_OK;
        receive_into = calloc(1, *size);
        void *send = deliver(*size, UCP_AM_SEND_FLAG_RNDV);
        CHECK(got.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
        OK(finish(receive));
        OK(finish(send));
        CHECK(is_pattern(receive_into, *size, 1));

        seen_t seen = {0};
        char *buffer = calloc(1, *size);
        verdict = UCS_INPROGRESS;
        receive_into = NULL;
        send = deliver(*size, UCP_AM_SEND_FLAG_RNDV);
        settle();
        EQUAL(ucp_request_check_status(send), UCS_INPROGRESS);
        OK(finish(ucp_am_recv_data_nbx(b.worker, got.data, buffer, *size, WATCHED(0, recv_am, saw_length, &seen))));
        OK(finish(send));
        CHECK(seen.calls == 1 && seen.length == *size && is_pattern(buffer, *size, 1));
    }
}

TEST(am_dropped_rendezvous_completes_the_send_with_the_handlers_status) {
    listen_with(0);
    OK(finish(deliver(LARGE, UCP_AM_SEND_FLAG_RNDV)));
    verdict = UCS_ERR_REJECTED;
    EQUAL(finish(deliver(LARGE, UCP_AM_SEND_FLAG_RNDV)), UCS_ERR_REJECTED);
    verdict = UCS_INPROGRESS;
    void *send = deliver(LARGE, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(b.worker, got.data);
    OK(finish(send));
}

TEST(am_without_a_handler_is_dropped_and_a_long_header_refused) {
    listen_with(0);
    OK(finish(ucp_am_send_nbx(a.ep, ID + 100, NULL, 0, "x", 1, PLAIN)));
    EQUAL(finish(ucp_am_send_nbx(a.ep, ID + 100, NULL, 0, "x", 1, FLAGS(UCP_AM_SEND_FLAG_RNDV))), UCS_ERR_INVALID_PARAM);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(a.worker, &attr));
    size_t too_long = attr.max_am_header + 1;
    OK(finish(deliver(8, 0)));
    /* Release builds of UCX check no parameters. */
    if (!on_rucx) return;
    EQUAL(ucp_am_send_nbx(a.ep, ID, pattern(too_long, 0), too_long, NULL, 0, PLAIN), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_am_send_nbx(a.ep, 1 << 16, NULL, 0, NULL, 0, PLAIN), UCS_ERR_INVALID_PARAM);
}

static ucs_status_t old_handler(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags) {
    (void)flags;
    CHECK(is_pattern(data, length, 1) && reply_ep == b.ep);
    *(size_t *)arg = length;
    return UCS_OK;
}

TEST(am_old_calls_never_use_rendezvous) {
    pair();
    size_t length = 0;
    OK(ucp_worker_set_am_handler(b.worker, ID, old_handler, &length, UCP_AM_FLAG_WHOLE_MSG));
    OK(finish(ucp_am_send_nb(a.ep, ID, pattern(LARGE, 1), LARGE, ucp_dt_make_contig(1), expect_success, UCP_AM_SEND_REPLY)));
    UNTIL(length == LARGE);
}

static void write_stream(const void *bytes, size_t length) {
    OK(finish(ucp_stream_send_nbx(a.ep, bytes, length, PLAIN)));
}

TEST(stream_receive_takes_what_is_there_or_waits_for_all) {
    pair();
    char *from = pattern(LARGE, 3), *to = calloc(1, LARGE);
    size_t length = 0;
    void *some = ucp_stream_recv_nbx(b.ep, to, LARGE, &length, PLAIN);
    write_stream(from, 10);
    UNTIL(ucp_stream_recv_request_test(some, &length) != UCS_INPROGRESS);
    OK(finish(some));
    EQUAL(length, 10);

    seen_t seen = {0};
    void *all = ucp_stream_recv_nbx(b.ep, to + 10, LARGE - 10, &length,
                                    WATCHED(WITH(FLAGS), recv_stream, saw_length, &seen, .flags = UCP_STREAM_RECV_FLAG_WAITALL));
    write_stream(from + 10, 90);
    settle();
    EQUAL(seen.calls, 0);
    OK(finish(ucp_stream_send_nb(a.ep, from + 100, LARGE - 100, ucp_dt_make_contig(1), expect_success, 0)));
    OK(finish(all));
    CHECK(seen.length == LARGE - 10 && is_pattern(to, LARGE, 3));
}

static void await_stream(void) {
    ucp_stream_poll_ep_t ready[2];
    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == b.ep && ready[0].user_data == &b);
}

TEST(stream_receive_gives_whole_elements) {
    pair();
    char buffer[16];
    size_t length = 0;
    write_stream("12345678", 8);
    await_stream();
    OK(ucp_stream_recv_nb(b.ep, buffer, 4, ucp_dt_make_contig(4), NULL, &length, 0));
    EQUAL(length, 8);

    write_stream("ab", 2);
    await_stream();
    void *word = ucp_stream_recv_nbx(b.ep, buffer, 4, &length,
                                     PARAM(.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_contig(4)));
    CHECK(UCS_PTR_IS_PTR(word));
    write_stream("cd", 2);
    UNTIL(ucp_stream_recv_request_test(word, &length) != UCS_INPROGRESS);
    CHECK(length == 4 && !memcmp(buffer, "abcd", 4));
}

TEST(stream_pieces_are_lent_in_order) {
    pair();
    char *to = malloc(LARGE);
    size_t done = 3, length;
    CHECK(!ucp_stream_recv_data_nb(b.ep, &length));
    void *send = ucp_stream_send_nbx(a.ep, pattern(LARGE, 8), LARGE, PLAIN);
    await_stream();
    OK(ucp_stream_recv_nbx(b.ep, to, done, &length, PLAIN));
    for (void *piece; done < LARGE; done += length) {
        UNTIL((piece = ucp_stream_recv_data_nb(b.ep, &length)));
        CHECK(UCS_PTR_IS_PTR(piece));
        memcpy(to + done, piece, length);
        ucp_stream_data_release(b.ep, piece);
    }
    OK(finish(send));
    CHECK(is_pattern(to, LARGE, 8));
    EQUAL(ucp_stream_worker_poll(b.worker, (ucp_stream_poll_ep_t[1]){0}, 1, 0), 0);
}
