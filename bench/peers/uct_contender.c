// Short active messages on UCX's libuct, for `rucx-turns`: the tests `am_lat` and `am_stream`, at 8 B.
#include <stdlib.h>
#include <string.h>
#include <uct/api/uct.h>

#include "contender.h"

enum { HANDLER = 0 };

struct transport {
    int is_origin, is_round_trip;
    uct_worker_h worker;
    uct_iface_h interface;
    uct_ep_h endpoint;
    // How many messages have arrived, and the sum of their headers.
    uint64_t count, sum;
};

struct addresses {
    char device[1024], interface[1024];
};

static ucs_status_t on_message(void *state, void *data, size_t length, unsigned flags) {
    struct transport *uct = state;
    uint64_t header;
    memcpy(&header, data, 8);
    uct->count++, uct->sum += header;
    return UCS_OK;
}

// The memory domain of the component of this name, which has only one.
static uct_md_h open_domain(const char *name) {
    uct_component_h *components;
    unsigned count;
    CHECK(uct_query_components(&components, &count) == UCS_OK);
    for (unsigned i = 0;; i++) {
        uct_component_attr_t component = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        CHECK(i < count && uct_component_query(components[i], &component) == UCS_OK);
        if (strcmp(component.name, name)) continue;
        uct_md_config_t *config;
        uct_md_h domain;
        CHECK(uct_md_config_read(components[i], NULL, NULL, &config) == UCS_OK);
        CHECK(uct_md_open(components[i], name, config, &domain) == UCS_OK);
        return domain;
    }
}

static void *open_transport(const struct setup *setup, void *addresses, char **exposed) {
    struct transport *uct = calloc(1, sizeof *uct);
    struct addresses *ours = addresses;
    int is_tcp = !strcmp(setup->transport, "tcp");
    const char *name = is_tcp ? "tcp" : "posix";
    uct->is_origin = setup->rank == 0, uct->is_round_trip = !strcmp(setup->test, "am_lat");
    CHECK(uct->is_round_trip || !strcmp(setup->test, "am_stream"));

    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE, .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = name, .dev_name = is_tcp ? "lo" : "memory"}};
    uct_md_h domain = open_domain(name);
    ucs_async_context_t *async;
    uct_iface_config_t *config;
    uct_iface_attr_t attributes;
    CHECK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async) == UCS_OK);
    CHECK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &uct->worker) == UCS_OK);
    CHECK(uct_md_iface_config_read(domain, name, NULL, NULL, &config) == UCS_OK);
    CHECK(uct_iface_open(domain, uct->worker, &params, config, &uct->interface) == UCS_OK);
    CHECK(uct_iface_set_am_handler(uct->interface, HANDLER, on_message, uct, 0) == UCS_OK);
    uct_iface_progress_enable(uct->interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    CHECK(uct_iface_query(uct->interface, &attributes) == UCS_OK);
    CHECK(attributes.device_addr_len <= sizeof ours->device && attributes.iface_addr_len <= sizeof ours->interface);
    CHECK(uct_iface_get_device_address(uct->interface, (void *)ours->device) == UCS_OK);
    CHECK(uct_iface_get_address(uct->interface, (void *)ours->interface) == UCS_OK);
    return uct;
}

static void connect_transport(void *state, const void *addresses) {
    struct transport *uct = state;
    const struct addresses *theirs = addresses;
    uct_ep_params_t params = {
        .field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
        .iface = uct->interface, .dev_addr = (const void *)theirs->device, .iface_addr = (const void *)theirs->interface};
    CHECK(uct_ep_create(&params, &uct->endpoint) == UCS_OK);
}

static inline void send_short(struct transport *uct, uint64_t number) {
    ucs_status_t status;
    while ((status = uct_ep_am_short(uct->endpoint, HANDLER, number, NULL, 0)) == UCS_ERR_NO_RESOURCE)
        uct_worker_progress(uct->worker);
    CHECK(status == UCS_OK);
}

// Waits for `count` messages whose headers add up to `sum`.
static inline void receive(struct transport *uct, uint64_t count, uint64_t sum) {
    while (uct->count < count) uct_worker_progress(uct->worker);
    CHECK(uct->count == count && uct->sum == sum);
    uct->count = uct->sum = 0;
}

static void run(void *state, struct work work, char *outbox, char *inbox) {
    struct transport *uct = state;
    CHECK(work.size == 8);
    if (uct->is_round_trip) {
        for EACH_NUMBER(work) {
            if (!uct->is_origin) receive(uct, 1, number);
            send_short(uct, number);
            if (uct->is_origin) receive(uct, 1, number);
        }
    } else if (uct->is_origin) {
        for EACH_NUMBER(work)
            for (size_t i = 0; i < work.window; i++) send_short(uct, number);
    } else {
        receive(uct, work.windows * work.window, (2 * work.first + work.windows - 1) * work.windows / 2 * work.window);
    }
}

static void progress(void *state) { uct_worker_progress(((struct transport *)state)->worker); }

const struct contender uct_contender = {open_transport, connect_transport, run, progress};
