/* Endpoints that are made for every rank and seldom used, as MPICH makes them. */
#include <dirent.h>
#include <malloc.h>
#include <sys/select.h>

#include "harness.h"

#define NONE UCP_ERR_HANDLING_MODE_NONE

static int descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static size_t heap(void) {
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

static void open_both(void) {
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
}

RUCX_TEST(scale_unused_endpoints_take_no_descriptor_and_under_a_kibibyte) {
    enum { COUNT = 10000 };
    static ucp_ep_h eps[COUNT];
    open_both();
    int level = descriptors();
    size_t before = heap();
    for (int i = 0; i < COUNT; i++) {
        connect_to(&a, &b, NONE);
        eps[i] = a.ep;
    }
    OK(ucp_worker_fence(a.worker));
    OK(finish(ucp_worker_flush_nbx(a.worker, PLAIN)));
    settle();
    EQUAL(descriptors(), level);
    CHECK(heap() < before + COUNT * 1024);

    char buffer[3];
    OK(finish(ucp_tag_send_nbx(eps[COUNT / 2], "hi", 3, 0, PLAIN)));
    OK(finish(ucp_tag_recv_nbx(b.worker, buffer, 3, 0, 0, PLAIN)));
    for (int i = 0; i < COUNT; i++) OK(finish(ucp_disconnect_nb(eps[i])));
}

TEST(scale_an_unused_endpoint_names_its_transport) {
    open_both();
    connect_to(&a, &b, NONE);
    ucp_transport_entry_t entry = {0};
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof entry}};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(attr.transports.num_entries == 1 && entry.transport_name);
}

RUCX_TEST(scale_a_send_that_may_not_queue_gets_through_when_it_is_tried_again) {
    open_both();
    connect_to(&a, &b, NONE);
    UNTIL(!ucp_tag_send_nbx(a.ep, "hi", 3, 0, PARAM(.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)));
}

RUCX_TEST(scale_an_unused_endpoint_that_handles_errors_hears_of_its_peers_end) {
    open_both();
    connect_to(&a, &b, UCP_ERR_HANDLING_MODE_PEER);
    close_side(&b);
    UNTIL(a.errors);
}

static void count_error(void *count, ucp_ep_h ep, ucs_status_t status) {
    CHECK(ep == a.ep && status != UCS_OK);
    ++*(int *)count;
}

RUCX_TEST(scale_a_handler_that_is_added_to_an_unused_endpoint_hears_of_it_too) {
    int errors = 0;
    open_both();
    connect_to(&a, &b, NONE);
    close_side(&b);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER, .err_handler = {count_error, &errors}};
    OK(finish(ucp_ep_modify_nb(a.ep, &params)));
    UNTIL(errors);
}

RUCX_TEST(scale_the_workers_descriptor_is_fit_for_select) {
    int fd;
    open_side(&a, &(ucp_params_t){.features = UCP_FEATURE_WAKEUP}, NULL);
    OK(ucp_worker_get_efd(a.worker, &fd));
    CHECK(fd < FD_SETSIZE);
}
