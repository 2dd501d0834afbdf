// What a tagged message costs in verbs, as the shim of `testing/verbs-shim/` counts it for both ends together.
// Two workers in this process play ping-pong with the same buffers. The arguments are their ports.
// Without the shim, it marks the send and the receive of 8 bytes for callgrind instead.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "check.h"

enum { TAG = 7, LARGEST = 1 << 20, REPEATS = 128 };

static const char *const NAMES[] = {"registrations", "posts", "sends", "reads", "writes", "completions"};
enum { COUNTS = sizeof NAMES / sizeof *NAMES };

static const struct row {
    size_t len;
    int warm_up, messages;
} ROWS[] = {{8, 16, 256}, {4096, 256, 256}, {64 << 10, 4, 16}, {LARGEST, 2, 4}};

static const ucp_request_param_t PLAIN = {0};

static struct side {
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    char *buffer;
} sides[2];

static void finish(ucs_status_ptr_t request) {
    if (!request) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        if (!(ucp_worker_progress(sides[0].worker) + ucp_worker_progress(sides[1].worker))) usleep(100);
    CHECK(status == UCS_OK);
    ucp_request_free(request);
}

static void exchange(size_t len, int messages) {
    for (int index = 0; index < messages; index++) {
        struct side *from = &sides[index % 2], *to = &sides[1 - index % 2];
        from->buffer[len - 1]++;
        ucs_status_ptr_t receive = ucp_tag_recv_nbx(to->worker, to->buffer, len, TAG, -1, &PLAIN);
        finish(ucp_tag_send_nbx(from->endpoint, from->buffer, len, TAG, &PLAIN));
        finish(receive);
        CHECK(!memcmp(from->buffer, to->buffer, len));
    }
}

__attribute__((noipa)) void count_instructions(void (*work)(void)) {
    work();
    // No tail call, or callgrind would see this function end early.
    __asm__ volatile("");
}

__attribute__((noipa)) void dump_instructions(const char *name) { printf("%s %d\n", name, REPEATS); }

static struct side *sender, *receiver;
static ucs_status_ptr_t posted;

static void post(void) { posted = ucp_tag_recv_nbx(receiver->worker, receiver->buffer, 8, TAG, -1, &PLAIN); }
static void send_tag(void) { finish(ucp_tag_send_nbx(sender->endpoint, sender->buffer, 8, TAG, &PLAIN)); }
static void collect(void) { ucp_worker_progress(receiver->worker), finish(posted); }

static void mark(const char *name, int is_send) {
    for (int index = 0; index < REPEATS; index++) {
        sender = &sides[index % 2], receiver = &sides[1 - index % 2];
        is_send ? post() : count_instructions(post);
        is_send ? count_instructions(send_tag) : send_tag();
        // The message arrives meanwhile, so that no idle polling is counted.
        usleep(20000);
        is_send ? collect() : count_instructions(collect);
    }
    dump_instructions(name);
}

static void open_side(struct side *side, const char *port) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t plain = {0};
    ucp_config_t *config;
    ucp_context_h context;
    CHECK(ucp_config_read(NULL, NULL, &config) == UCS_OK && ucp_config_modify(config, "NET_DEVICES", port) == UCS_OK);
    CHECK(ucp_init(&params, config, &context) == UCS_OK && ucp_worker_create(context, &plain, &side->worker) == UCS_OK);
    CHECK((side->buffer = calloc(1, LARGEST)));
}

static void connect_side(struct side *from, const struct side *to) {
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_worker_get_address(to->worker, &address, &length) == UCS_OK);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    CHECK(ucp_ep_create(from->worker, &params, &from->endpoint) == UCS_OK);
}

int main(int argc, char **argv) {
    uint64_t (*count)(const char *) = dlsym(RTLD_DEFAULT, "verbs_shim_count");
    CHECK(argc == 3);
    open_side(&sides[0], argv[1]), open_side(&sides[1], argv[2]);
    connect_side(&sides[0], &sides[1]), connect_side(&sides[1], &sides[0]);
    if (!count) {
        exchange(8, 32);
        mark("send", 1), mark("receive", 0);
        return 0;
    }
    for (const struct row *row = ROWS; row < ROWS + sizeof ROWS / sizeof *row; row++) {
        uint64_t before[COUNTS];
        exchange(row->len, row->warm_up);
        for (int index = 0; index < COUNTS; index++) before[index] = count(NAMES[index]);
        exchange(row->len, row->messages);
        printf("bytes=%zu", row->len);
        for (int index = 0; index < COUNTS; index++)
            printf(" %s=%.2f", NAMES[index], (double)(count(NAMES[index]) - before[index]) / row->messages);
        printf("\n");
        fflush(stdout);
    }
}
