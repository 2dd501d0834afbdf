/* Runs the tests whose names contain the argument, and reports as Rust's harness does. */
#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

enum { MAX_TESTS = 256, TIME_LIMIT_S = 120, GUEST_TIME_LIMIT_S = 360, SETTLE_MS = 50 };

static struct {
    const char *name;
    void (*body)(void);
    needs_t needs;
} tests[MAX_TESTS];
static int test_count;
static const char *running;

side_t a, b;
bool on_rucx;

void add_test(const char *name, void (*body)(void), needs_t needs) {
    CHECK(test_count < MAX_TESTS);
    tests[test_count++] = (__typeof__(tests[0])){name, body, needs};
}

void skip(const char *why, const char *hardware) {
    fprintf(stderr, "SKIPPED %s: %s; needs hardware: %s\n", running, why, hardware);
    _exit(0);
}

void check_equal(long long actual, long long expected, const char *what, const char *file, int line) {
    if (actual == expected) return;
    fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, actual, expected);
    _exit(1);
}

void open_side(side_t *side, const ucp_params_t *context, const ucp_worker_params_t *worker) {
    ucp_params_t params = context ? *context : (ucp_params_t){0};
    params.field_mask |= UCP_PARAM_FIELD_FEATURES;
    params.features |= UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                       UCP_FEATURE_STREAM | UCP_FEATURE_AM;
    OK(ucp_init(&params, NULL, &side->context));
    OK(ucp_worker_create(side->context, worker ? worker : &(ucp_worker_params_t){0}, &side->worker));
}

void close_side(side_t *side) {
    ucp_worker_destroy(side->worker);
    ucp_cleanup(side->context);
    *side = (side_t){0};
}

static void saw_error(void *arg, ucp_ep_h ep, ucs_status_t status) {
    side_t *side = arg;
    CHECK(ep == side->ep);
    side->error = status;
    side->errors++;
}

ucs_status_t make_ep(side_t *side, ucp_ep_params_t params, ucp_err_handling_mode_t mode) {
    if (mode != UCP_ERR_HANDLING_MODE_NONE) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = mode;
        params.err_handler = (ucp_err_handler_t){saw_error, side};
        /* The endpoint's user data takes the place of the handler's argument. */
        if (params.field_mask & UCP_EP_PARAM_FIELD_USER_DATA) params.err_handler.arg = NULL;
    }
    return ucp_ep_create(side->worker, &params, &side->ep);
}

void connect_by_address(side_t *side, const void *address, ucp_err_handling_mode_t mode) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_USER_DATA,
                              .address = address,
                              .user_data = side};
    OK(make_ep(side, params, mode));
}

void connect_to(side_t *from, side_t *to, ucp_err_handling_mode_t mode) {
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(to->worker, &address, &length));
    connect_by_address(from, address, mode);
    ucp_worker_release_address(to->worker, address);
}

void pair_in_mode(ucp_err_handling_mode_t mode) {
    if (!a.worker) open_side(&a, NULL, NULL);
    if (!b.worker) open_side(&b, NULL, NULL);
    connect_to(&a, &b, mode);
    connect_to(&b, &a, mode);
    OK(finish(ucp_ep_flush_nbx(a.ep, PLAIN)));
    OK(finish(ucp_ep_flush_nbx(b.ep, PLAIN)));
}

void pair(void) { pair_in_mode(UCP_ERR_HANDLING_MODE_NONE); }

pid_t pair_with_child(ucp_err_handling_mode_t mode) {
    int channel[2];
    OK(pipe(channel));
    pid_t child = fork();
    CHECK(child >= 0);
    open_side(&a, NULL, NULL);
    if (child == 0) {
        ucp_address_t *address;
        size_t length;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        OK(ucp_worker_get_address(a.worker, &address, &length));
        EQUAL(write(channel[1], address, length), length);
        UNTIL(false);
    }
    char address[4096];
    CHECK(read(channel[0], address, sizeof address) > 0);
    connect_by_address(&a, address, mode);
    OK(finish(ucp_ep_flush_nbx(a.ep, PLAIN)));
    return child;
}

bool over_shm(void) { return strstr(getenv("UCX_TLS") ?: "sm", "sm"); }

void progress(void) {
    unsigned work = a.worker ? ucp_worker_progress(a.worker) : 0;
    if (b.worker) work += ucp_worker_progress(b.worker);
    if (!work) sched_yield();
}

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void settle(void) {
    long end = now_ms() + SETTLE_MS;
    for (int rounds = 0; rounds < 20 || now_ms() < end; rounds++) progress();
}

ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

void expect_success(void *request, ucs_status_t status) { CHECK(request && status == UCS_OK); }

void saw_send(void *request, ucs_status_t status, void *arg) {
    seen_t *seen = arg;
    seen->calls++;
    seen->request = request;
    seen->status = status;
}

void saw_length(void *request, ucs_status_t status, size_t length, void *seen) {
    saw_send(request, status, seen);
    ((seen_t *)seen)->length = length;
}

void saw_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *seen) {
    saw_length(request, status, info->length, seen);
    ((seen_t *)seen)->tag = info->sender_tag;
}

static char pattern_byte(size_t index, int seed) { return index + index / 251 + seed * 37; }

char *pattern(size_t length, int seed) {
    char *bytes = malloc(length + 1);
    for (size_t i = 0; i < length; i++) bytes[i] = pattern_byte(i, seed);
    return bytes;
}

bool is_pattern(const void *bytes, size_t length, int seed) {
    for (size_t i = 0; i < length; i++)
        if (((const char *)bytes)[i] != pattern_byte(i, seed)) return false;
    return true;
}

void *cut_short(const void *structure, size_t length) {
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(mprotect(pages + page, page, PROT_NONE));
    return memcpy(pages + page - length, structure, length);
}

static bool passes(void (*body)(void)) {
    pid_t child = fork();
    if (child == 0) {
        alarm(getenv("SOFTROCE_GUEST") ? GUEST_TIME_LIMIT_S : TIME_LIMIT_S);
        body();
        _exit(0);
    }
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    if (WIFSIGNALED(status)) fprintf(stderr, "%s\n", strsignal(WTERMSIG(status)));
    return status == 0;
}

int main(int argc, char **argv) {
    int passed = 0, failed = 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    on_rucx = dlsym(RTLD_DEFAULT, "rucx_version") != NULL;
    /* The loader only warns about a preload that fails. */
    CHECK(on_rucx || !getenv("LD_PRELOAD"));
    bool on_gpu = !strcmp(getenv("RUCX_TEST_DEVICE") ?: "", "cuda");
    needs_t available = !on_rucx ? NEEDS_NOTHING : on_gpu ? NEEDS_GPU : NEEDS_RUCX;
    for (int i = 0; i < test_count; i++) {
        if ((argc > 1 && !strstr(tests[i].name, argv[1])) || tests[i].needs > available) continue;
        running = tests[i].name;
        bool ok = passes(tests[i].body);
        printf("test %s ... %s\n", tests[i].name, ok ? "ok" : "FAILED");
        *(ok ? &passed : &failed) += 1;
    }
    printf("test result: %s. %d passed; %d failed\n", failed ? "FAILED" : "ok", passed, failed);
    return failed != 0;
}
