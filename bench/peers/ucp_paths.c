// The hot paths of the UCP API, for callgrind to count. It works as `bench/src/paths` does.
// It is built against UCX, and libucp is preloaded.
#include <stdbool.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "check.h"

enum { ROUNDS = 9, REPEATS = 256, TAG = 7, OTHER_TAG = 8, HANDLER = 1, MOST_PEERS = 8 };

static const ucp_request_param_t PLAIN = {0};

// The worker whose calls are counted, and those that it exchanges messages with, in rotation.
static ucp_worker_h counted;
static struct peer {
    ucp_worker_h worker;
    ucp_ep_h to, from;
} peers[MOST_PEERS];

// The two ends of the present message.
static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static ucs_status_ptr_t receive;
static uint64_t source, destination;

__attribute__((noipa)) void count_instructions(void (*work)(void)) {
    work();
    // No tail call, or callgrind would see this function end early.
    __asm__ volatile("");
}

__attribute__((noipa)) void dump_instructions(const char *name) { printf("%s %d\n", name, REPEATS); }

static void finish(ucs_status_ptr_t request) {
    if (!request) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
    }
    CHECK(status == UCS_OK);
    ucp_request_free(request);
}

static void post(void) { receive = ucp_tag_recv_nbx(receiver, &destination, 8, TAG, -1, &PLAIN); }
static void send_tag(void) { finish(ucp_tag_send_nbx(endpoint, &source, 8, TAG, &PLAIN)); }
static void send_active(void) { finish(ucp_am_send_nbx(endpoint, HANDLER, NULL, 0, &source, 8, &PLAIN)); }
static void progress(void) { ucp_worker_progress(receiver); }
static void collect(void) { finish(receive); }

// One call of progress need not poll every peer, so all that it takes are counted.
static void deliver(void) {
    do ucp_worker_progress(receiver);
    while (destination != source);
}

static ucs_status_t take(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    memcpy(&destination, data, 8);
    return UCS_OK;
}

// Each path's steps, with a letter for each: `c` if it is counted.
static const struct path {
    const char *name, *counted;
    bool is_outbound;
    void (*steps[4])(void);
} PATHS[] = {
    {"tag/8/send", "-c--", true, {post, send_tag, progress, collect}},
    {"tag/8/receive", "c-cc", false, {post, send_tag, progress, collect}},
    {"tag/8/unexpected", "-ccc", false, {send_tag, progress, post, collect}},
    {"am/8/send", "c-", true, {send_active, deliver}},
    {"am/8/deliver", "-c", false, {send_active, deliver}},
    {"idle/progress", "--c", false, {send_active, deliver, progress}},
};

// Each path is counted in each of these. The name follows the path's.
static const struct situation {
    const char *name;
    int peers;
    bool has_other_receive;
} SITUATIONS[] = {{"", 1, false}, {"+other_receive", 1, true}, {"+8_peers", MOST_PEERS, false}};

static void run_round(const struct path *path, int peer_count) {
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        const struct peer *peer = &peers[repeat % peer_count];
        sender = path->is_outbound ? counted : peer->worker;
        receiver = path->is_outbound ? peer->worker : counted;
        endpoint = path->is_outbound ? peer->to : peer->from;
        source++;
        ucp_worker_progress(sender);
        for (int step = 0; path->counted[step]; step++)
            path->counted[step] == 'c' ? count_instructions(path->steps[step]) : path->steps[step]();
        CHECK(destination == source);
    }
}

static ucp_worker_h open_worker(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_AM};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = HANDLER, .cb = take};
    ucp_context_h context;
    ucp_worker_h worker;
    CHECK(ucp_init(&params, NULL, &context) == UCS_OK && ucp_worker_create(context, &single, &worker) == UCS_OK);
    CHECK(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);
    return worker;
}

// An endpoint on which a message has arrived.
static ucp_ep_h connect_workers(ucp_worker_h from, ucp_worker_h to) {
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_worker_get_address(to, &address, &length) == UCS_OK);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    CHECK(ucp_ep_create(from, &params, &endpoint) == UCS_OK);
    sender = from, receiver = to;
    post(), send_tag(), collect();
    return endpoint;
}

static void set_up(const struct situation *situation) {
    static uint64_t never_written;
    counted = open_worker();
    for (struct peer *peer = peers; peer < peers + situation->peers; peer++) {
        peer->worker = open_worker();
        peer->to = connect_workers(counted, peer->worker), peer->from = connect_workers(peer->worker, counted);
    }
    if (situation->has_other_receive)
        CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(counted, &never_written, 8, OTHER_TAG, -1, &PLAIN)));
}

// Counts the paths whose names contain one of the arguments, or all if there is none.
int main(int argc, char **argv) {
    for (const struct situation *at = SITUATIONS; at < SITUATIONS + sizeof SITUATIONS / sizeof *at; at++) {
        set_up(at);
        for (const struct path *path = PATHS; path < PATHS + sizeof PATHS / sizeof *path; path++) {
            char name[64];
            snprintf(name, sizeof name, "libucp/shm/%s%s", path->name, at->name);
            bool is_chosen = argc == 1;
            for (int i = 1; i < argc; i++) is_chosen |= strstr(name, argv[i]) != NULL;
            for (int round = 0; is_chosen && round < ROUNDS; round++) run_round(path, at->peers), dump_instructions(name);
        }
    }
    return 0;
}
