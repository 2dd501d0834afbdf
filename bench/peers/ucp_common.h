// What the programs on the UCP API share. They are built against UCX, and libucp is preloaded.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

static const ucp_request_param_t PLAIN = {0};

static inline ucp_worker_h open_worker(uint64_t features, ucs_thread_mode_t mode, ucp_context_h *context) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    ucp_worker_attr_t granted = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ucp_worker_h worker;
    CHECK(ucp_init(&params, NULL, context) == UCS_OK);
    CHECK(ucp_worker_create(*context, &worker_params, &worker) == UCS_OK);
    CHECK(ucp_worker_query(worker, &granted) == UCS_OK && granted.thread_mode >= mode);
    return worker;
}

static inline ucp_ep_h connect_to(ucp_worker_h worker, const void *address) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h endpoint;
    CHECK(ucp_ep_create(worker, &params, &endpoint) == UCS_OK);
    return endpoint;
}

// Whether an operation has ended, which it must do well. Its request is then freed, and forgotten.
static inline bool has_ended(ucs_status_ptr_t *request) {
    if (!*request) return true;
    CHECK(!UCS_PTR_IS_ERR(*request));
    ucs_status_t status = ucp_request_check_status(*request);
    if (status == UCS_INPROGRESS) return false;
    CHECK(status == UCS_OK);
    ucp_request_free(*request);
    *request = NULL;
    return true;
}
