/* Listeners, closing, peer failure and waking up. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>

#include "harness.h"

#define PEER UCP_ERR_HANDLING_MODE_PEER
#define FORCE PARAM(.op_attr_mask = WITH(FLAGS), .flags = UCP_EP_CLOSE_FLAG_FORCE)

static ucp_listener_h listener;
static ucp_conn_request_h caller;
static struct sockaddr_in port;

static void keep_request(ucp_conn_request_h request, void *arg) { *(ucp_conn_request_h *)arg = request; }
static void keep_ep(ucp_ep_h ep, void *arg) { ((side_t *)arg)->ep = ep; }

static ucs_status_t listen_on_port(uint64_t handler, ucp_listener_h *made) {
    return ucp_listener_create(b.worker,
                               &(ucp_listener_params_t){UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler,
                                                        {(struct sockaddr *)&port, sizeof port},
                                                        {keep_ep, &b},
                                                        {keep_request, &caller}},
                               made);
}

static void open_listener(uint64_t handler) {
    open_side(&a, NULL, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 77});
    open_side(&b, NULL, NULL);
    port = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(listen_on_port(handler, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&port, &attr.sockaddr, sizeof port);
    CHECK(port.sin_port != 0);
}

static void dial(void) {
    OK(make_ep(&a,
               (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                 .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
                                 .sockaddr = {(struct sockaddr *)&port, sizeof port}},
               PEER));
}

static void accept_caller(void) {
    UNTIL(caller);
    OK(make_ep(&b, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller}, PEER));
}

static void say_hello(side_t *from, side_t *to) {
    char buffer[6];
    void *send = ucp_tag_send_nbx(from->ep, "hello", 6, 0, PLAIN);
    OK(finish(ucp_tag_recv_nbx(to->worker, buffer, 6, 0, 0, PLAIN)));
    OK(finish(send));
    CHECK(!strcmp(buffer, "hello"));
}

static void pair_through_listener(void) {
    open_listener(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    dial();
    accept_caller();
    say_hello(&a, &b);
    say_hello(&b, &a);
}

TEST(listener_shows_who_calls_and_both_ends_know_their_sockets) {
    open_listener(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    EQUAL(listen_on_port(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &(ucp_listener_h){0}), UCS_ERR_BUSY);
    dial();
    UNTIL(caller);
    ucp_conn_request_attr_t who = {.field_mask = 3};
    OK(ucp_conn_request_query(caller, &who));
    EQUAL(who.client_id, 77);
    accept_caller();
    say_hello(&a, &b);
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(!memcmp(&attr.remote_sockaddr, &port, 8) && !memcmp(&attr.local_sockaddr, &who.client_address, 8));
    OK(ucp_ep_query(b.ep, &attr));
    CHECK(!memcmp(&attr.local_sockaddr, &port, 8));
    ucp_listener_destroy(listener);
    say_hello(&b, &a);
}

RUCX_TEST(listener_is_called_from_the_address_that_the_client_chose) {
    open_listener(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    struct sockaddr_in local = {AF_INET, htons(23456), {htonl(INADDR_LOOPBACK + 1)}};
    OK(make_ep(&a,
               (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS |
                                               UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR,
                                 .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                 .sockaddr = {(struct sockaddr *)&port, sizeof port},
                                 .local_sockaddr = {(struct sockaddr *)&local, sizeof local}},
               PEER));
    UNTIL(caller);
    ucp_conn_request_attr_t who = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    OK(ucp_conn_request_query(caller, &who));
    CHECK(!memcmp(&who.client_address, &local, 8));
}

/* How many of this process's sockets are probed only once a minute. */
static int count_rarely_probed(void) {
    int count = 0;
    for (int fd = 0; fd < 2048; fd++) {
        int seconds = 0;
        getsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, &(socklen_t){sizeof seconds});
        count += seconds == 60;
    }
    return count;
}

RUCX_TEST(listener_endpoints_without_error_handling_outlast_outages) {
    setenv("UCX_TLS", "tcp", true);
    pair_through_listener();
    EQUAL(count_rarely_probed(), 0);
    caller = NULL;
    OK(make_ep(&a,
               (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                 .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                 .sockaddr = {(struct sockaddr *)&port, sizeof port}},
               UCP_ERR_HANDLING_MODE_NONE));
    UNTIL(caller);
    OK(make_ep(&b, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller},
               UCP_ERR_HANDLING_MODE_NONE));
    say_hello(&a, &b);
    say_hello(&b, &a);
    CHECK(count_rarely_probed() >= 2);
}

TEST(listener_with_an_accept_handler_makes_the_endpoint) {
    open_listener(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    dial();
    UNTIL(b.ep);
    say_hello(&b, &a);
}

TEST(listener_rejection_fails_the_caller_and_its_operations) {
    open_listener(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    dial();
    void *send = ucp_tag_send_nbx(a.ep, "", 1, 0, PLAIN);
    UNTIL(caller);
    OK(ucp_listener_reject(listener, caller));
    EQUAL(finish(send), UCS_ERR_REJECTED);
    UNTIL(a.errors);
    EQUAL(a.error, UCS_ERR_REJECTED);
    OK(finish(ucp_ep_close_nbx(a.ep, FORCE)));
}

TEST(listener_that_has_gone_is_unreachable) {
    open_listener(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    ucp_listener_destroy(listener);
    dial();
    UNTIL(a.errors);
    /* UCX says one of three things, depending on the transports. */
    CHECK(a.error == UCS_ERR_UNREACHABLE || (!on_rucx && a.error < 0));
}

TEST(close_of_a_dialled_endpoint_delivers_first_and_then_resets_the_other_side) {
    pair_through_listener();
    char buffer[4];
    size_t length;
    void *read = ucp_stream_recv_nbx(b.ep, buffer, 4, &length, PLAIN);
    void *send = ucp_tag_send_nbx(a.ep, "bye", 4, 0, PLAIN);
    void *close = ucp_ep_close_nbx(a.ep, PLAIN);
    UNTIL(b.errors);
    EQUAL(b.error, UCS_ERR_CONNECTION_RESET);
    EQUAL(finish(read), UCS_ERR_CONNECTION_RESET);
    OK(finish(ucp_ep_close_nbx(b.ep, FORCE)));
    OK(finish(send));
    OK(finish(close));
    OK(finish(ucp_tag_recv_nbx(b.worker, buffer, 4, 0, 0, PLAIN)));
    CHECK(a.errors == 0 && b.errors == 1 && !strcmp(buffer, "bye"));
}

TEST(close_by_force_cancels_what_is_pending) {
    pair_through_listener();
    seen_t seen = {0};
    void *send = ucp_tag_send_sync_nbx(a.ep, pattern(LARGE, 0), LARGE, 0, WATCHED(0, send, saw_send, &seen));
    settle();
    OK(finish(ucp_ep_close_nbx(a.ep, FORCE)));
    EQUAL(finish(send), UCS_ERR_CANCELED);
    UNTIL(b.errors);
    EQUAL(b.error, UCS_ERR_CONNECTION_RESET);
    CHECK(seen.calls == 1 && a.errors == 0);
}

RUCX_TEST(close_by_force_works_in_the_default_mode_too) {
    pair();
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 0, PLAIN);
    settle();
    OK(finish(ucp_ep_close_nbx(a.ep, FORCE)));
    EQUAL(finish(send), UCS_ERR_CANCELED);
}

/* As in `MPI_Finalize`, after a send whose request was freed. */
RUCX_TEST(close_waits_for_no_receive_and_the_message_outlives_its_sender) {
    pair();
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 3), LARGE, 0, PLAIN);
    OK(finish(ucp_ep_close_nbx(a.ep, PLAIN)));
    OK(finish(send));
    close_side(&a);
    char *buffer = pattern(LARGE, 0);
    OK(finish(ucp_tag_recv_nbx(b.worker, buffer, LARGE, 0, 0, PLAIN)));
    CHECK(is_pattern(buffer, LARGE, 3));
}

TEST(close_of_an_endpoint_made_by_address_leaves_the_other_direction) {
    pair();
    say_hello(&a, &b);
    OK(finish(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FLUSH)));
    settle();
    say_hello(&b, &a);
    connect_to(&a, &b, UCP_ERR_HANDLING_MODE_NONE);
    say_hello(&a, &b);
    OK(finish(ucp_disconnect_nb(b.ep)));
}

RUCX_TEST(close_succeeds_after_the_peer_has_left) {
    pair();
    say_hello(&a, &b);
    OK(finish(ucp_ep_close_nbx(b.ep, PLAIN)));
    close_side(&b);
    settle();
    OK(finish(ucp_worker_flush_nbx(a.worker, PLAIN)));
    OK(finish(ucp_ep_close_nbx(a.ep, PLAIN)));
    close_side(&a);
}

static void kill_peer_during_a_send(ucp_err_handling_mode_t mode) {
    pid_t child = pair_with_child(mode);
    void *send = ucp_tag_send_sync_nbx(a.ep, pattern(LARGE, 0), LARGE, 0, PLAIN);
    settle();
    OK(kill(child, SIGKILL));
    ucs_status_t status = finish(send);
    CHECK(status == UCS_ERR_CONNECTION_RESET || status == UCS_ERR_ENDPOINT_TIMEOUT);
}

TEST(failure_of_a_peer_reaches_the_error_handler_once) {
    /* UCX takes too long to notice over shared memory. */
    if (!on_rucx) setenv("UCX_TLS", "tcp", true);
    kill_peer_during_a_send(PEER);
    UNTIL(a.errors);
    CHECK(finish(ucp_tag_send_nbx(a.ep, "", 1, 0, PLAIN)) < 0);
    OK(finish(ucp_ep_close_nbx(a.ep, FORCE)));
    EQUAL(a.errors, 1);
}

RUCX_TEST(failure_of_a_peer_ends_operations_in_the_default_mode_too) {
    kill_peer_during_a_send(UCP_ERR_HANDLING_MODE_NONE);
}

static void open_for_waking(const ucp_worker_params_t *params) {
    ucp_params_t features = {.features = UCP_FEATURE_WAKEUP};
    open_side(&a, &features, NULL);
    open_side(&b, &features, params);
    pair();
    say_hello(&a, &b);
    settle();
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK);
}

/* Only `a` makes progress. Over ud, its send is not complete until `b` has made some too. */
static void send_until_readable(int fd) {
    CHECK(!UCS_PTR_IS_ERR(ucp_tag_send_nbx(a.ep, "", 1, 0, PLAIN)));
    while (poll(&(struct pollfd){fd, POLLIN}, 1, 1) == 0) ucp_worker_progress(a.worker);
}

TEST(wakeup_descriptor_is_readable_after_a_message_or_a_signal) {
    struct pollfd watch = {.events = POLLIN};
    open_for_waking(NULL);
    OK(ucp_worker_get_efd(b.worker, &watch.fd));
    /* A timer or a late acknowledgement may wake the worker once more. */
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK && poll(&watch, 1, 0) == 0);
    send_until_readable(watch.fd);
    settle();
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK);
    OK(ucp_worker_signal(b.worker));
    EQUAL(poll(&watch, 1, -1), 1);
    EQUAL(ucp_worker_arm(b.worker), UCS_ERR_BUSY);
}

TEST(wakeup_goes_to_the_callers_epoll_set) {
    struct epoll_event event;
    int set = epoll_create1(0);
    open_for_waking(&(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                           .user_data = &b, .event_fd = set});
    EQUAL(ucp_worker_get_efd(b.worker, &(int){0}), UCS_ERR_UNSUPPORTED);
    send_until_readable(set);
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.data.ptr == &b);
}

static void *signal_soon(void *worker) {
    usleep(20000);
    OK(ucp_worker_signal(worker));
    return NULL;
}

TEST(wakeup_wait_ends_on_a_signal_during_it_or_before) {
    pthread_t thread;
    open_for_waking(NULL);
    OK(pthread_create(&thread, NULL, signal_soon, b.worker));
    OK(ucp_worker_wait(b.worker));
    OK(pthread_join(thread, NULL));

    UNTIL(ucp_worker_arm(b.worker) == UCS_OK);
    OK(ucp_worker_signal(b.worker));
    settle();
    OK(ucp_worker_wait(b.worker));
}
