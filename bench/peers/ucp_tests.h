// The tests of `rucx-turns` on any library that has the UCP API. Several can be loaded side by side.
#pragma once

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "contender.h"

// The file that includes this one defines these, for its kind of memory.
static inline char *stamp(char *message, size_t size, uint64_t number);
static inline void check(const char *message, size_t size, uint64_t number);
static char *allocate(size_t size);

enum { DATA = 1, ACKNOWLEDGEMENT = 2, HANDLER = 0 };

#define CALLS(X)                                                                                               \
    X(ucp_init_version) X(ucp_worker_create) X(ucp_worker_get_address) X(ucp_ep_create) X(ucp_worker_progress) \
    X(ucp_request_check_status) X(ucp_request_free) X(ucp_tag_send_nbx) X(ucp_tag_recv_nbx) X(ucp_am_send_nbx) \
    X(ucp_am_recv_data_nbx) X(ucp_worker_set_am_recv_handler) X(ucp_mem_map) X(ucp_mem_query) X(ucp_rkey_pack) \
    X(ucp_ep_rkey_unpack) X(ucp_put_nbx) X(ucp_get_nbx) X(ucp_atomic_op_nbx) X(ucp_ep_flush_nbx)

struct library;
typedef void test(struct library *lib, struct work work, char *outbox, char *inbox);

struct library {
#define FIELD(name) __typeof__(&name) name;
    CALLS(FIELD)
    test *test;
    int is_origin;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    uint64_t remote;
    ucp_rkey_h key;
    // The active messages of the present window. Those that come by rendezvous go into the inbox.
    struct {
        size_t size, stride, count, fetched;
        uint64_t number;
        char *inbox;
        ucs_status_ptr_t fetching[WINDOW];
    } arrivals;
};

struct addresses {
    uint64_t exposed;
    char worker[8192], key[4096];
};
_Static_assert(sizeof(struct addresses) <= ADDRESSES_BYTES, "the driver has less room");

static const ucp_request_param_t PLAIN = {0};

static inline void finish(struct library *lib, ucs_status_ptr_t request) {
    if (!request) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    while ((status = lib->ucp_request_check_status(request)) == UCS_INPROGRESS) lib->ucp_worker_progress(lib->worker);
    CHECK(status == UCS_OK);
    lib->ucp_request_free(request);
}

// Starts `operation` for each slot of a window, at `offset`, and then waits for each.
#define IN_A_WINDOW(operation)                                                         \
    do {                                                                               \
        ucs_status_ptr_t requests[WINDOW];                                             \
        for (size_t i = 0, offset = 0; i < work.window; i++, offset += work.stride)    \
            requests[i] = operation;                                                   \
        for (size_t i = 0; i < work.window; i++) finish(lib, requests[i]);             \
    } while (0)

static inline void acknowledge(struct library *lib) {
    uint64_t word = 0;
    finish(lib, lib->is_origin ? lib->ucp_tag_recv_nbx(lib->worker, &word, 8, ACKNOWLEDGEMENT, -1, &PLAIN)
                               : lib->ucp_tag_send_nbx(lib->endpoint, &word, 8, ACKNOWLEDGEMENT, &PLAIN));
}

static inline ucs_status_ptr_t send_tagged(struct library *lib, char *message, size_t size, uint64_t number) {
    return lib->ucp_tag_send_nbx(lib->endpoint, stamp(message, size, number), size, DATA, &PLAIN);
}

static void tag_lat(struct library *lib, struct work work, char *outbox, char *inbox) {
    for EACH_NUMBER(work) {
        ucs_status_ptr_t receive = lib->ucp_tag_recv_nbx(lib->worker, inbox, work.size, DATA, -1, &PLAIN);
        if (lib->is_origin) finish(lib, send_tagged(lib, outbox, work.size, number));
        finish(lib, receive);
        check(inbox, work.size, number);
        if (!lib->is_origin) finish(lib, send_tagged(lib, outbox, work.size, number));
    }
}

static void tag_bw(struct library *lib, struct work work, char *outbox, char *inbox) {
    for EACH_NUMBER(work) {
        if (lib->is_origin) {
            IN_A_WINDOW(send_tagged(lib, outbox + offset, work.size, number));
        } else {
            IN_A_WINDOW(lib->ucp_tag_recv_nbx(lib->worker, inbox + offset, work.size, DATA, -1, &PLAIN));
            for (size_t i = 0; i < work.window; i++) check(inbox + i * work.stride, work.size, number);
        }
        acknowledge(lib);
    }
}

static ucs_status_t on_message(void *state, const void *header, size_t header_length, void *data, size_t length,
                               const ucp_am_recv_param_t *param) {
    struct library *lib = state;
    CHECK(length == lib->arrivals.size && lib->arrivals.count++ < WINDOW);
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        check(data, length, lib->arrivals.number);
        return UCS_OK;
    }
    size_t slot = lib->arrivals.fetched++;
    char *buffer = lib->arrivals.inbox + slot * lib->arrivals.stride;
    lib->arrivals.fetching[slot] = lib->ucp_am_recv_data_nbx(lib->worker, data, buffer, length, &PLAIN);
    return UCS_INPROGRESS;
}

// Waits for a window of active messages, with their data.
static inline void await_messages(struct library *lib, struct work work) {
    while (lib->arrivals.count < work.window) lib->ucp_worker_progress(lib->worker);
    for (size_t i = 0; i < lib->arrivals.fetched; i++) {
        finish(lib, lib->arrivals.fetching[i]);
        check(lib->arrivals.inbox + i * work.stride, work.size, lib->arrivals.number);
    }
    lib->arrivals.count = lib->arrivals.fetched = 0;
    lib->arrivals.number++;
}

static inline ucs_status_ptr_t send_active(struct library *lib, char *message, size_t size, uint64_t number) {
    return lib->ucp_am_send_nbx(lib->endpoint, HANDLER, NULL, 0, stamp(message, size, number), size, &PLAIN);
}

static void am_lat(struct library *lib, struct work work, char *outbox, char *inbox) {
    for EACH_NUMBER(work) {
        if (!lib->is_origin) await_messages(lib, work);
        finish(lib, send_active(lib, outbox, work.size, number));
        if (lib->is_origin) await_messages(lib, work);
    }
}

static void am_bw(struct library *lib, struct work work, char *outbox, char *inbox) {
    for EACH_NUMBER(work) {
        if (lib->is_origin) IN_A_WINDOW(send_active(lib, outbox + offset, work.size, number));
        else await_messages(lib, work);
        acknowledge(lib);
    }
}

static void put(struct library *lib, struct work work, char *outbox, char *inbox) {
    if (!lib->is_origin) return;
    for EACH_NUMBER(work) {
        IN_A_WINDOW(lib->ucp_put_nbx(lib->endpoint, stamp(outbox + offset, work.size, number), work.size,
                                     lib->remote + offset, lib->key, &PLAIN));
        finish(lib, lib->ucp_ep_flush_nbx(lib->endpoint, &PLAIN));
    }
}

static void get(struct library *lib, struct work work, char *outbox, char *inbox) {
    if (!lib->is_origin) return;
    for EACH_NUMBER(work)
        IN_A_WINDOW(lib->ucp_get_nbx(lib->endpoint, inbox + offset, work.size, lib->remote + offset, lib->key, &PLAIN));
}

static void fetch_add(struct library *lib, struct work work, char *outbox, char *inbox) {
    uint64_t one = 1, old;
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                       .datatype = ucp_dt_make_contig(8), .reply_buffer = &old};
    if (!lib->is_origin) return;
    for EACH_NUMBER(work) {
        finish(lib, lib->ucp_atomic_op_nbx(lib->endpoint, UCP_ATOMIC_OP_ADD, &one, 1, lib->remote, lib->key, &param));
        CHECK(old == number);
    }
}

// By the start of their names.
static const struct { const char *name; test *run; } TESTS[] = {
    {"tag_lat", tag_lat}, {"tag_bw", tag_bw}, {"am_lat", am_lat}, {"am_bw", am_bw},
    {"put_", put}, {"get_", get}, {"fadd_", fetch_add},
};

static char *expose(struct library *lib, ucp_context_h context, const struct setup *setup, struct addresses *ours) {
    int is_allocated = strstr(setup->test, "allocated") != NULL;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = is_allocated ? NULL : allocate(setup->exposed_bytes), .length = setup->exposed_bytes,
        .flags = is_allocated ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    void *key;
    size_t length;
    CHECK(lib->ucp_mem_map(context, &params, &memory) == UCS_OK && lib->ucp_mem_query(memory, &mapped) == UCS_OK);
    CHECK(lib->ucp_rkey_pack(context, memory, &key, &length) == UCS_OK && length <= sizeof ours->key);
    memcpy(ours->key, key, length);
    ours->exposed = (uintptr_t)mapped.address;
    return is_allocated ? memset(mapped.address, 1, setup->exposed_bytes) : mapped.address;
}

static void *open_library(const struct setup *setup, void *addresses, char **exposed) {
    struct library *lib = calloc(1, sizeof *lib);
    struct addresses *ours = addresses;
    void *handle = dlopen(setup->library, RTLD_NOW | RTLD_LOCAL);
    if (!handle) fprintf(stderr, "%s\n", dlerror());
    CHECK(lib && handle);
#define LOAD(name) CHECK(lib->name = dlsym(handle, #name));
    CALLS(LOAD)
    for (size_t i = 0; i < sizeof TESTS / sizeof *TESTS; i++)
        if (!strncmp(setup->test, TESTS[i].name, strlen(TESTS[i].name))) lib->test = TESTS[i].run;
    CHECK(lib->test);
    lib->is_origin = setup->rank == 0;

    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = HANDLER, .cb = on_message, .arg = lib};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    CHECK(lib->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &context) == UCS_OK);
    CHECK(lib->ucp_worker_create(context, &single, &lib->worker) == UCS_OK);
    CHECK(lib->ucp_worker_set_am_recv_handler(lib->worker, &handler) == UCS_OK);
    CHECK(lib->ucp_worker_get_address(lib->worker, &address, &length) == UCS_OK && length <= sizeof ours->worker);
    memcpy(ours->worker, address, length);
    *exposed = expose(lib, context, setup, ours);
    return lib;
}

static void connect_library(void *state, const void *addresses) {
    struct library *lib = state;
    const struct addresses *theirs = addresses;
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (const void *)theirs->worker};
    CHECK(lib->ucp_ep_create(lib->worker, &peer, &lib->endpoint) == UCS_OK);
    finish(lib, lib->ucp_ep_flush_nbx(lib->endpoint, &PLAIN));
    CHECK(lib->ucp_ep_rkey_unpack(lib->endpoint, theirs->key, &lib->key) == UCS_OK);
    lib->remote = theirs->exposed;
}

static void run(void *state, struct work work, char *outbox, char *inbox) {
    struct library *lib = state;
    lib->arrivals.size = work.size, lib->arrivals.stride = work.stride;
    lib->arrivals.number = work.first, lib->arrivals.inbox = inbox;
    lib->test(lib, work, outbox, inbox);
}

static void progress(void *state) {
    struct library *lib = state;
    lib->ucp_worker_progress(lib->worker);
}
