// The hot paths of the UCP API, for callgrind to count. It works as `bench/src/paths` does.
#include "ucp_common.h"

enum { ROUNDS = 9, REPEATS = 256, TAG = 7, HANDLER = 1 };

static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static ucs_status_ptr_t receive;
static uint64_t source, destination;

__attribute__((noipa)) void count_instructions(void (*work)(void)) {
    work();
    // No tail call, or callgrind would see this function end early.
    __asm__ volatile("");
}

__attribute__((noipa)) void dump_instructions(const char *name) { printf("libucp/shm/%s %d\n", name, REPEATS); }

static void finish(ucs_status_ptr_t request) {
    while (!has_ended(&request)) {
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
    }
}

static void post(void) { receive = ucp_tag_recv_nbx(receiver, &destination, 8, TAG, -1, &PLAIN); }
static void send_tag(void) { finish(ucp_tag_send_nbx(endpoint, &source, 8, TAG, &PLAIN)); }
static void send_active(void) { finish(ucp_am_send_nbx(endpoint, HANDLER, NULL, 0, &source, 8, &PLAIN)); }
static void progress(void) { ucp_worker_progress(receiver); }
static void collect(void) { finish(receive); }

static ucs_status_t take(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    memcpy(&destination, data, 8);
    return UCS_OK;
}

// Each path's steps, with a letter for each: `c` if it is counted.
static const struct path {
    const char *name, *counted;
    void (*steps[4])(void);
} PATHS[] = {
    {"tag/8/send", "-c--", {post, send_tag, progress, collect}},
    {"tag/8/receive", "c-cc", {post, send_tag, progress, collect}},
    {"tag/8/unexpected", "-ccc", {send_tag, progress, post, collect}},
    {"am/8/send", "c-", {send_active, progress}},
    {"am/8/deliver", "-c", {send_active, progress}},
    {"idle/progress", "--c", {send_active, progress, progress}},
};

static void run_round(const struct path *path) {
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        source++;
        ucp_worker_progress(sender);
        for (int step = 0; path->counted[step]; step++)
            path->counted[step] == 'c' ? count_instructions(path->steps[step]) : path->steps[step]();
        while (destination != source) CHECK(ucp_worker_progress(sender) + ucp_worker_progress(receiver));
    }
    dump_instructions(path->name);
}

int main(void) {
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    sender = open_worker(UCP_FEATURE_TAG | UCP_FEATURE_AM, UCS_THREAD_MODE_SINGLE, &context);
    receiver = open_worker(UCP_FEATURE_TAG | UCP_FEATURE_AM, UCS_THREAD_MODE_SINGLE, &context);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = HANDLER, .cb = take};
    CHECK(ucp_worker_set_am_recv_handler(receiver, &handler) == UCS_OK);
    CHECK(ucp_worker_get_address(receiver, &address, &length) == UCS_OK);
    endpoint = connect_to(sender, address);
    post(), send_tag(), collect();
    for (size_t path = 0; path < sizeof PATHS / sizeof *PATHS; path++)
        for (int round = 0; round < ROUNDS; round++) run_round(&PATHS[path]);
    return 0;
}
