/* The request model, and the thread modes. */
#include <pthread.h>
#include <sched.h>

#include "harness.h"

#define NO_IMMEDIATE UCP_OP_ATTR_FLAG_NO_IMM_CMPL
#define ONLY_IMMEDIATE PARAM(.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)

static char inbox[8];

static void send_word(void) { OK(finish(ucp_tag_send_nbx(a.ep, "1234567", 8, 1, PLAIN))); }

static void *receive_word(const ucp_request_param_t *param) {
    return ucp_tag_recv_nbx(b.worker, inbox, 8, 1, EXACT, param);
}

static void await_word(void) { UNTIL(ucp_tag_probe_nb(b.worker, 1, EXACT, false, &(ucp_tag_recv_info_t){0})); }

TEST(request_small_send_completes_at_once_unless_told_otherwise) {
    pair();
    send_word();
    settle();
    seen_t seen = {0};
    void *send = ucp_tag_send_nbx(a.ep, "", 1, 0, WATCHED(0, send, saw_send, &seen));
    EQUAL(seen.calls, 0);
    OK(finish(send));
    EQUAL(seen.calls, send != NULL);

    seen.calls = 0;
    send = ucp_tag_send_nbx(a.ep, "", 1, 0, WATCHED(NO_IMMEDIATE, send, saw_send, &seen));
    CHECK(UCS_PTR_IS_PTR(send));
    OK(finish(send));
    CHECK(seen.calls == 1 && seen.request == send);
}

TEST(request_that_may_not_complete_at_once_runs_its_callback_before_the_call_returns) {
    pair();
    seen_t seen = {0};
    send_word();
    await_word();
    void *receive = receive_word(WATCHED(NO_IMMEDIATE, recv, saw_tag, &seen));
    CHECK(seen.calls == 1 && seen.request == receive && ucp_request_is_completed(receive));
    ucp_request_free(receive);
}

TEST(request_that_must_complete_at_once_has_no_effect_if_it_cannot) {
    pair();
    EQUAL(receive_word(ONLY_IMMEDIATE), UCS_ERR_NO_RESOURCE);
    EQUAL(ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 1, ONLY_IMMEDIATE), UCS_ERR_NO_RESOURCE);
    settle();
    CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, false, &(ucp_tag_recv_info_t){0}));
    if (!on_rucx && !over_shm()) return;
    UNTIL(ucp_tag_send_nbx(a.ep, "abcdefg", 8, 1, ONLY_IMMEDIATE) == NULL);
    UNTIL(receive_word(ONLY_IMMEDIATE) == NULL);
    CHECK(!strcmp(inbox, "abcdefg"));

    size_t length;
    EQUAL(ucp_stream_recv_nbx(b.ep, inbox, 4, &length, ONLY_IMMEDIATE), UCS_ERR_NO_RESOURCE);
    OK(finish(ucp_stream_send_nbx(a.ep, "ABCD", 4, PLAIN)));
    UNTIL(ucp_stream_recv_nbx(b.ep, inbox, 4, &length, ONLY_IMMEDIATE) == NULL);
    CHECK(length == 4 && !strcmp(inbox, "ABCDefg"));
}

RUCX_TEST(request_that_must_complete_at_once_leaves_a_synchronous_message) {
    pair();
    void *send = ucp_tag_send_sync_nbx(a.ep, "1234567", 8, 1, PLAIN);
    await_word();
    EQUAL(receive_word(ONLY_IMMEDIATE), UCS_ERR_NO_RESOURCE);
    OK(finish(receive_word(PLAIN)));
    OK(finish(send));
}

static int initialised, cleaned;

static void init_request(void *request) {
    initialised++;
    memset(request, 7, 200);
}

static void clean_request(void *request) { cleaned += ((char *)request)[0] == 7; }

TEST(request_user_space_is_initialised_once_and_cleaned_with_the_worker) {
    open_side(&b,
              &(ucp_params_t){.field_mask = UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                                            UCP_PARAM_FIELD_REQUEST_CLEANUP,
                              .request_size = 200,
                              .request_init = init_request,
                              .request_cleanup = clean_request},
              NULL);
    char *first = receive_word(PLAIN);
    CHECK(first[0] == 7 && first[199] == 7 && (uintptr_t)first % 8 == 0);
    first[199] = 8;
    ucp_request_cancel(b.worker, first);
    ucp_request_free(first);
    char *second = receive_word(PLAIN);
    CHECK(second == first && second[199] == 8);
    ucp_request_cancel(b.worker, second);
    ucp_request_free(second);
    EQUAL(cleaned, 0);
    close_side(&b);
    CHECK(initialised > 0 && cleaned == initialised);
}

static void *own_request(side_t *side) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(side->context, &attr));
    return pattern(attr.request_size, 1) + attr.request_size;
}

TEST(request_of_the_caller_is_used_in_place) {
    pair();
    void *send = own_request(&a), *receive = own_request(&b);
    seen_t seen = {0};
    CHECK(receive_word(WATCHED(WITH(REQUEST), recv, saw_tag, &seen, .request = receive)) == receive);
    send_word();
    UNTIL(seen.calls);
    CHECK(seen.request == receive);

    char *buffer = malloc(LARGE);
    ucp_tag_recv_info_t info;
    EQUAL(ucp_tag_send_nbr(a.ep, pattern(LARGE, 2), LARGE, ucp_dt_make_contig(1), 2, send), UCS_INPROGRESS);
    OK(ucp_tag_recv_nbr(b.worker, buffer, LARGE, ucp_dt_make_contig(1), 0, 0, receive));
    UNTIL(ucp_request_test(receive, &info) == UCS_OK && ucp_request_check_status(send) == UCS_OK);
    CHECK(info.sender_tag == 2 && info.length == LARGE && is_pattern(buffer, LARGE, 2));
}

TEST(request_of_the_caller_can_be_tested_after_a_receive_that_completed_at_once) {
    pair();
    for (size_t room = 8; room >= 4; room -= 4) {
        ucp_tag_recv_info_t info;
        void *request = own_request(&b);
        ucs_status_t expected = room == 8 ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED;
        send_word();
        await_word();
        EQUAL(ucp_tag_recv_nbx(b.worker, inbox, room, 0, 0, PARAM(.op_attr_mask = WITH(REQUEST), .request = request)),
              expected);
        EQUAL(ucp_request_test(request, &info), expected);
        CHECK(info.sender_tag == 1 && info.length == 8);
    }
}

TEST(request_free_silences_the_callback_and_release_does_not) {
    pair();
    seen_t freed = {0}, released = {0};
    ucp_request_free(receive_word(WATCHED(0, recv, saw_tag, &freed)));
    ucp_request_release(ucp_tag_recv_nbx(b.worker, (char[8]){0}, 8, 1, EXACT, WATCHED(0, recv, saw_tag, &released)));
    send_word();
    send_word();
    UNTIL(released.calls);
    CHECK(freed.calls == 0 && !strcmp(inbox, "1234567"));
}

RUCX_TEST(request_that_is_released_twice_is_not_handed_out_twice) {
    pair();
    void *request = receive_word(PLAIN);
    ucp_request_cancel(b.worker, request);
    ucp_request_release(request);
    ucp_request_release(request);
    CHECK(receive_word(PLAIN) != receive_word(PLAIN));
}

static int rounds;

static void free_and_repost(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg) {
    OK(status);
    OK(ucp_request_check_status(request));
    CHECK(info->length == 8 && arg == NULL);
    ucp_request_free(request);
    if (++rounds == 100) return;
    void *next = receive_word(PARAM(.op_attr_mask = WITH(CALLBACK), .cb.recv = free_and_repost));
    CHECK(UCS_PTR_IS_PTR(next));
    void *send = ucp_tag_send_nbx(a.ep, "1234567", 8, 1, PLAIN);
    if (send) ucp_request_free(send);
}

TEST(request_callback_frees_its_request_and_posts_more) {
    open_side(&b, NULL, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                               .thread_mode = UCS_THREAD_MODE_MULTI});
    pair();
    receive_word(PARAM(.op_attr_mask = WITH(CALLBACK), .cb.recv = free_and_repost));
    send_word();
    UNTIL(rounds == 100);
}

static seen_t old;
static void old_send(void *request, ucs_status_t status) { saw_send(request, status, &old); }
static void old_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    saw_tag(request, status, info, &old);
}

TEST(request_old_calls_have_callbacks_too) {
    pair();
    ucp_datatype_t pairs = ucp_dt_make_contig(2);
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_sync_nb(a.ep, "1234567", 4, pairs, 1, old_send);
    await_word();
    void *receive = ucp_tag_recv_nb(b.worker, inbox, 4, pairs, 1, EXACT, old_receive);
    CHECK(UCS_PTR_IS_PTR(receive));
    OK(finish(receive));
    OK(finish(send));
    CHECK(old.calls == 2 && old.length == 8);

    OK(finish(ucp_tag_send_nb(a.ep, "abcde", 3, pairs, 1, old_send)));
    await_word();
    ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 1, EXACT, true, &info);
    OK(finish(ucp_tag_msg_recv_nb(b.worker, inbox, 4, pairs, message, old_receive)));
    CHECK(old.length == 6 && !strcmp(inbox, "abcde"));
}

TEST(request_query_describes_it) {
    pair();
    char text[300] = "";
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING, .debug_string = text};
    void *receive = receive_word(PLAIN);
    EQUAL(ucp_request_query(receive, &attr), UCS_ERR_INVALID_PARAM);
    attr.field_mask |= UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE | UCP_REQUEST_ATTR_FIELD_STATUS |
                       UCP_REQUEST_ATTR_FIELD_MEM_TYPE;
    attr.debug_string_size = 10;
    OK(ucp_request_query(receive, &attr));
    CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    CHECK(text[0] != 0 && strlen(text) < 10);
}

enum { THREADS = 4, ROUNDS = 200 };
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static bool take_turns;

static void *exchange(void *arg) {
    ucp_tag_t tag = (uintptr_t)arg;
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = round % 20 ? 64 : 100000;
        char *from = pattern(size, round + tag), *to = malloc(size);
        if (take_turns) pthread_mutex_lock(&turn);
        void *receive = ucp_tag_recv_nbx(b.worker, to, size, tag, EXACT, PLAIN);
        OK(finish(ucp_tag_send_nbx(a.ep, from, size, tag, PLAIN)));
        OK(finish(receive));
        if (take_turns) pthread_mutex_unlock(&turn);
        CHECK(is_pattern(to, size, round + tag));
        free(from);
        free(to);
    }
    return NULL;
}

static void exchange_on_threads(ucs_thread_mode_t mode) {
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    pthread_t threads[THREADS];
    open_side(&a, NULL, &params);
    open_side(&b, NULL, &params);
    OK(ucp_worker_query(a.worker, &attr));
    EQUAL(attr.thread_mode, mode);
    pair();
    take_turns = mode == UCS_THREAD_MODE_SERIALIZED;
    EACH(thread, threads) OK(pthread_create(thread, NULL, exchange, (void *)(thread - threads)));
    EACH(thread, threads) OK(pthread_join(*thread, NULL));
}

TEST(threads_share_a_worker) { exchange_on_threads(UCS_THREAD_MODE_MULTI); }
TEST(threads_take_turns_with_a_worker) { exchange_on_threads(UCS_THREAD_MODE_SERIALIZED); }
