/* Tests of the C API. They are linked with UCX and must pass on it; under LD_PRELOAD they test rucx. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

/* Defines a test, which runs in a process of its own. */
#define TEST(name) DEFINE_TEST(name, NEEDS_NOTHING)
/* A test of something that rucx promises and UCX does not. */
#define RUCX_TEST(name) DEFINE_TEST(name, NEEDS_RUCX)
/* A test of rucx on GPU memory. It runs if RUCX_TEST_DEVICE is `cuda`. */
#define GPU_TEST(name) DEFINE_TEST(name, NEEDS_GPU)
#define DEFINE_TEST(name, needs)                                                                   \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name, needs); }    \
    static void name(void)

#define EQUAL(actual, expected)                                                                    \
    check_equal((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), true)
#define OK(status) EQUAL(status, UCS_OK)
/* Drives every worker until the condition holds. An alarm ends a test that hangs. */
#define UNTIL(condition) while (!(condition)) progress()

#define PARAM(...) (&(ucp_request_param_t){__VA_ARGS__})
#define PLAIN PARAM(.op_attr_mask = 0)
#define WITH(field) UCP_OP_ATTR_FIELD_##field
#define EXACT UINT64_MAX
#define EACH(item, list) for (__typeof__(&list[0]) item = list; item < list + sizeof list / sizeof *list; item++)

typedef enum { NEEDS_NOTHING, NEEDS_RUCX, NEEDS_GPU } needs_t;

enum { LARGE = 1 << 20 };
/* One for each protocol, and around the edges. */
static const size_t SIZES[] = {0, 1, 8, 100, 5000, 70000, LARGE + 3};

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    /* What the endpoint's error handler was told, and how often. */
    ucs_status_t error;
    int errors;
} side_t;

/* What a completion callback saw. Its `user_data` points to one. */
typedef struct {
    int calls;
    void *request;
    ucs_status_t status;
    ucp_tag_t tag;
    size_t length;
} seen_t;

extern side_t a, b;
extern bool on_rucx;

void add_test(const char *name, void (*body)(void), needs_t needs);
/* Ends the test, which needs this hardware. */
void skip(const char *why, const char *hardware);
void check_equal(long long actual, long long expected, const char *what, const char *file, int line);

/* Makes a context with every feature, and a worker. Either argument may be NULL. */
void open_side(side_t *side, const ucp_params_t *context, const ucp_worker_params_t *worker);
/* Destroys them. */
void close_side(side_t *side);
/* Makes `side->ep` from `params`, with an error handler unless the mode is the default. */
ucs_status_t make_ep(side_t *side, ucp_ep_params_t params, ucp_err_handling_mode_t mode);
void connect_by_address(side_t *side, const void *address, ucp_err_handling_mode_t mode);
void connect_to(side_t *from, side_t *to, ucp_err_handling_mode_t mode);
/* Opens whichever of `a` and `b` is not open, and connects each to the other. */
void pair(void);
void pair_in_mode(ucp_err_handling_mode_t mode);
/* Connects `a` to a child process that only makes progress, and returns the child. */
pid_t pair_with_child(ucp_err_handling_mode_t mode);

bool over_shm(void);
void progress(void);
/* Long enough for whatever is on its way to arrive. */
void settle(void);
/* Waits for an operation, and frees its request. */
ucs_status_t finish(ucs_status_ptr_t request);

/* A callback for the old calls. */
void expect_success(void *request, ucs_status_t status);
void saw_send(void *request, ucs_status_t status, void *seen);
void saw_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *seen);
void saw_length(void *request, ucs_status_t status, size_t length, void *seen);
#define WATCHED(extra, member, callback, seen, ...)                                                \
    PARAM(.op_attr_mask = WITH(CALLBACK) | WITH(USER_DATA) | (extra), .cb.member = callback,       \
          .user_data = (seen), __VA_ARGS__)

/* New memory that holds the pattern `seed`. */
char *pattern(size_t length, int seed);
bool is_pattern(const void *bytes, size_t length, int seed);
/* A copy of the first `length` bytes of a structure, with an inaccessible page after it. */
void *cut_short(const void *structure, size_t length);
