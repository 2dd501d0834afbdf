/* Mapping memory, keys, put, get and atomics. */
#include <pthread.h>
#include <sys/mman.h>
#include <ucp/api/device/ucp_host.h>

#include "harness.h"

#define FIELD(name) UCP_MEM_MAP_PARAM_FIELD_##name
#define RANGE (FIELD(ADDRESS) | FIELD(LENGTH) | FIELD(FLAGS))

/* Memory of `b` that `a` has the key to. */
typedef struct {
    ucp_mem_h handle;
    ucp_rkey_h key;
    char *bytes;
    uint64_t at;
    void *packed;
    size_t length;
} window_t;

static window_t map_window(ucp_mem_map_params_t params) {
    window_t window;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    void *packed;
    OK(ucp_mem_map(b.context, &params, &window.handle));
    OK(ucp_mem_query(window.handle, &attr));
    CHECK(attr.length >= params.length && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    OK(ucp_rkey_pack(b.context, window.handle, &packed, &window.length));
    window.packed = cut_short(packed, window.length);
    OK(ucp_ep_rkey_unpack(a.ep, window.packed, &window.key));
    ucp_rkey_buffer_release(packed);
    window.bytes = attr.address;
    window.at = (uintptr_t)attr.address;
    return window;
}

static window_t open_window(size_t length, bool allocate) {
    return map_window((ucp_mem_map_params_t){RANGE, allocate ? NULL : calloc(1, length), length,
                                             .flags = allocate ? UCP_MEM_MAP_ALLOCATE : 0});
}

static void flush(void) { OK(finish(ucp_worker_flush_nbx(a.worker, PLAIN))); }

TEST(rma_put_and_get_of_every_size) {
    pair();
    for (int allocate = 0; allocate < 2; allocate++) {
        window_t window = open_window(2 * LARGE, allocate);
        EACH(size, SIZES) {
            char *back = malloc(*size + 1);
            OK(finish(ucp_put_nbx(a.ep, pattern(*size, *size), *size, window.at + 5, window.key, PLAIN)));
            flush();
            CHECK(is_pattern(window.bytes + 5, *size, *size));
            OK(finish(ucp_get_nbx(a.ep, back, *size, window.at + 5, window.key, PLAIN)));
            CHECK(is_pattern(back, *size, *size));
        }
        ucp_rkey_destroy(window.key);
        OK(ucp_mem_unmap(b.context, window.handle));
    }
}

TEST(rma_implicit_operations_end_with_a_flush_and_a_fence_orders_them) {
    pair();
    window_t window = open_window(LARGE, false);
    char *back = malloc(LARGE);
    /* Over tcp, UCX's fence blocks until the target has made progress. */
    if (on_rucx || over_shm()) {
        CHECK(ucp_put_nbi(a.ep, pattern(LARGE, 1), LARGE, window.at, window.key) >= 0);
        OK(ucp_worker_fence(a.worker));
    }
    CHECK(ucp_put_nbi(a.ep, pattern(LARGE, 2), LARGE, window.at, window.key) >= 0);
    flush();
    CHECK(ucp_get_nbi(a.ep, back, LARGE, window.at, window.key) >= 0);
    OK(finish(ucp_ep_flush_nb(a.ep, 0, expect_success)));
    CHECK(is_pattern(back, LARGE, 2));
}

TEST(rma_fence_keeps_a_message_behind_a_put) {
    /* Over tcp, UCX's fence blocks until the target has made progress. */
    if (!on_rucx && !over_shm()) return;
    pair();
    for (int allocate = 0; allocate < 2; allocate++) {
        window_t window = open_window(4 * LARGE, allocate);
        void *put = ucp_put_nbx(a.ep, pattern(4 * LARGE, 1), 4 * LARGE, window.at, window.key, PLAIN);
        OK(ucp_worker_fence(a.worker));
        void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 0, PLAIN);
        OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, PLAIN)));
        CHECK(is_pattern(window.bytes, 4 * LARGE, 1));
        OK(finish(put));
        OK(finish(send));
    }
}

/* As Open MPI waits for a word of its window to change. */
RUCX_TEST(rma_target_that_only_flushes_still_serves_its_peers) {
    pair();
    window_t window = open_window(2, false);
    for (int whole_worker = 0; whole_worker < 2; whole_worker++) {
        CHECK(ucp_put_nbi(a.ep, "x", 1, window.at + whole_worker, window.key) >= 0);
        while (!((volatile char *)window.bytes)[whole_worker]) {
            ucp_worker_progress(a.worker);
            OK(whole_worker ? ucp_worker_flush_nbx(b.worker, PLAIN) : ucp_ep_flush_nbx(b.ep, PLAIN));
        }
    }
}

/* UCX returns null here, against its header. */
RUCX_TEST(rma_of_nothing_gives_a_request_if_one_is_demanded) {
    pair();
    seen_t seen = {0};
    const ucp_request_param_t *param = WATCHED(UCP_OP_ATTR_FLAG_NO_IMM_CMPL, send, saw_send, &seen);
    OK(finish(ucp_put_nbx(a.ep, NULL, 0, 0, NULL, param)));
    OK(finish(ucp_get_nbx(a.ep, NULL, 0, 0, NULL, param)));
    EQUAL(seen.calls, 2);
}

TEST(rma_put_gathers_a_vector) {
    pair();
    window_t window = open_window(16, false);
    ucp_dt_iov_t pieces[] = {{"ab", 2}, {"cde", 4}};
    OK(finish(ucp_put_nbx(a.ep, pieces, 2, window.at, window.key,
                          PARAM(.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_iov()))));
    flush();
    CHECK(!strcmp(window.bytes, "abcde"));
}

/* UCX has a protocol for these only on some adapters. */
RUCX_TEST(rma_put_scatters_a_list_over_several_keys) {
    pair();
    window_t first = open_window(16, false), second = open_window(LARGE, true);
    size_t lengths[] = {2, LARGE};
    ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                (void *[]){"ab-cd-ef", pattern(LARGE, 2)}, lengths,
                                .counts = (size_t[]){3, 1}, .strides = (size_t[]){3, 0}};
    ucp_dt_remote_sgl_t remote = {7, (uint64_t[]){first.at, second.at}, lengths, (ucp_rkey_h[]){first.key, second.key}};
    ucp_request_param_t param = {
        .op_attr_mask = WITH(DATATYPE) | WITH(REMOTE_DATATYPE) | WITH(REMOTE) | WITH(REMOTE_COUNT),
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &remote, .remote_count = 2};
    OK(finish(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
    flush();
    CHECK(!strcmp(first.bytes, "ab") && is_pattern(second.bytes, LARGE, 2));

    local.field_mask |= UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES;
    OK(finish(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
    flush();
    CHECK(!strcmp(first.bytes, "abcdef"));
    EQUAL(ucp_put_nbx(a.ep, &local, 1, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param), UCS_ERR_INVALID_PARAM);
}

RUCX_TEST(rma_get_gathers_a_list_from_several_keys) {
    pair();
    window_t first = open_window(16, false), second = open_window(LARGE, true);
    strcpy(first.bytes, "abc");
    memcpy(second.bytes, pattern(LARGE, 2), LARGE);
    char small[4] = "", *large = malloc(LARGE);
    size_t lengths[] = {3, LARGE};
    ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS, (void *[]){small, large}, lengths};
    ucp_dt_remote_sgl_t remote = {7, (uint64_t[]){first.at + 1, second.at}, lengths, (ucp_rkey_h[]){first.key, second.key}};
    ucp_request_param_t param = {
        .op_attr_mask = WITH(DATATYPE) | WITH(REMOTE_DATATYPE) | WITH(REMOTE) | WITH(REMOTE_COUNT),
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &remote, .remote_count = 2};
    OK(finish(ucp_get_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
    CHECK(!strcmp(small, "bc") && is_pattern(large, LARGE, 2));

    OK(ucp_mem_unmap(b.context, first.handle));
    CHECK(finish(ucp_get_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)) != UCS_OK);
}

static uint64_t atomic(window_t window, size_t width, ucp_atomic_op_t op, uint64_t operand, uint64_t reply) {
    OK(finish(ucp_atomic_op_nbx(a.ep, op, &operand, 1, window.at, window.key,
                                PARAM(.op_attr_mask = WITH(DATATYPE) | WITH(REPLY_BUFFER),
                                      .datatype = ucp_dt_make_contig(width), .reply_buffer = &reply))));
    return reply;
}

TEST(atomic_compare_swap_compares_the_buffer_and_stores_the_reply_buffer) {
    pair();
    for (int allocate = 0; allocate < 2; allocate++) for (size_t width = 4; width <= 8; width += 4) {
        window_t window = open_window(8, allocate);
        *(uint64_t *)window.bytes = 10;
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_CSWAP, 11, 12), 10);
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_CSWAP, 10, 12), 10);
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_AND, 6, 0), 12);
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_OR, 1, 0), 4);
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_XOR, 3, 0), 5);
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_SWAP, UINT32_MAX, 0), 6);
        EQUAL(atomic(window, width, UCP_ATOMIC_OP_ADD, 1, 1ULL << 40), UINT32_MAX | (width == 4 ? 1ULL << 40 : 0));
        EQUAL(*(uint64_t *)window.bytes, width == 4 ? 0 : 1ULL << 32);
    }
}

TEST(atomic_without_a_reply_needs_no_request) {
    pair();
    window_t window = open_window(8, false);
    static const uint64_t two = 2;
    ucp_request_param_t param = {.op_attr_mask = WITH(DATATYPE), .datatype = ucp_dt_make_contig(8)};
    for (int i = 0; i < 1000; i++) OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &two, 1, window.at, window.key, &param)));
    flush();
    EQUAL(*(uint64_t *)window.bytes, 2000);
    param.datatype = ucp_dt_make_contig(2);
    EQUAL(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &two, 1, window.at, window.key, &param), UCS_ERR_INVALID_PARAM);
}

/* As in MPI_Win_lock and MPI_Win_unlock. These calls drive only `a`. */
RUCX_TEST(atomic_needs_no_progress_of_its_target) {
    /* On ud every message waits for its receiver's progress, so that run takes the adapter's rc. */
    if (!strcmp(getenv("UCX_TLS") ?: "", "ud,self")) setenv("UCX_TLS", "rc,self", 1);
    pair();
    window_t window = open_window(8, false);
    for (int round = 0; round < 40; round++) {
        uint64_t old;
        CHECK(ucp_atomic_fadd64(a.ep, 1, window.at, window.key, &old) == UCS_OK && old == 0);
        OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_ADD, -1, 8, window.at, window.key));
        OK(ucp_ep_flush(a.ep));
        EQUAL(*(volatile uint64_t *)window.bytes, 0);
    }
}

/* These calls drive only their own worker, so it is its own peer here. */
TEST(rma_old_blocking_calls) {
    open_side(&a, NULL, NULL);
    connect_to(&a, &a, UCP_ERR_HANDLING_MODE_NONE);
    b.context = a.context;
    window_t window = open_window(16, false);
    uint64_t wide = 5;
    uint32_t narrow;
    OK(ucp_put(a.ep, &wide, 8, window.at, window.key));
    OK(ucp_ep_flush(a.ep));
    OK(ucp_atomic_add64(a.ep, 1, window.at, window.key));
    OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_XOR, 3, 8, window.at, window.key));
    OK(ucp_atomic_add32(a.ep, 7, window.at + 8, window.key));
    OK(ucp_worker_flush(a.worker));
    CHECK(ucp_atomic_fadd64(a.ep, 2, window.at, window.key, &wide) == UCS_OK && wide == 5);
    CHECK(ucp_atomic_swap64(a.ep, 20, window.at, window.key, &wide) == UCS_OK && wide == 7);
    CHECK(ucp_atomic_cswap64(a.ep, 20, 30, window.at, window.key, &wide) == UCS_OK && wide == 20);
    CHECK(ucp_atomic_fadd32(a.ep, 2, window.at + 8, window.key, &narrow) == UCS_OK && narrow == 7);
    CHECK(ucp_atomic_swap32(a.ep, 40, window.at + 8, window.key, &narrow) == UCS_OK && narrow == 9);
    CHECK(ucp_atomic_cswap32(a.ep, 40, 50, window.at + 8, window.key, &narrow) == UCS_OK && narrow == 40);
    OK(finish(ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FOR, 1, &wide, 8, window.at, window.key, expect_success)));
    EQUAL(wide, 30);
    CHECK(ucp_get(a.ep, &wide, 8, window.at, window.key) == UCS_OK && wide == 31);
    OK(finish(ucp_put_nb(a.ep, "ab", 2, window.at + 12, window.key, expect_success)));
    OK(finish(ucp_worker_flush_nb(a.worker, 0, expect_success)));
    OK(finish(ucp_get_nb(a.ep, &wide, 8, window.at + 8, window.key, expect_success)));
    EQUAL(wide, 0x626100000032);
}

RUCX_TEST(rma_outside_the_key_or_its_rights_fails) {
    pair();
    char byte = 1;
    window_t window = open_window(64, false);
    EQUAL(finish(ucp_put_nbx(a.ep, &byte, 1, window.at - 1, window.key, PLAIN)), UCS_ERR_OUT_OF_RANGE);
    EQUAL(finish(ucp_get_nbx(a.ep, &byte, 1, window.at + 64, window.key, PLAIN)), UCS_ERR_OUT_OF_RANGE);

    window = map_window((ucp_mem_map_params_t){RANGE | FIELD(PROT), "constant", 8,
                                               .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ});
    EQUAL(finish(ucp_put_nbx(a.ep, &byte, 1, window.at, window.key, PLAIN)), UCS_ERR_REJECTED);
    CHECK(finish(ucp_get_nbx(a.ep, &byte, 1, window.at, window.key, PLAIN)) == UCS_OK && byte == 'c');

    /* Last, since an adapter's refusal ends the connection. */
    OK(ucp_mem_unmap(b.context, window.handle));
    EQUAL(finish(ucp_get_nbx(a.ep, &byte, 1, window.at, window.key, PLAIN)), UCS_ERR_INVALID_ADDR);
}

/* As NIXL posts a batch. */
RUCX_TEST(rma_flush_reports_the_refusal_of_a_get_whose_request_was_freed) {
    pair();
    char byte;
    window_t window = open_window(64, false);
    OK(ucp_mem_unmap(b.context, window.handle));
    void *request = ucp_get_nbx(a.ep, &byte, 1, window.at, window.key, PLAIN);
    CHECK(UCS_PTR_IS_PTR(request));
    ucp_request_free(request);
    CHECK(finish(ucp_ep_flush_nbx(a.ep, PLAIN)) != UCS_OK);
}

static bool is_on_adapter(void) {
    ucp_transport_entry_t entries[8];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {entries, 8, sizeof *entries}};
    OK(ucp_ep_query(a.ep, &attr));
    return strstr(entries[0].transport_name, "_verbs");
}

static bool have_one_key(window_t one, window_t other) {
    return one.length == other.length && !memcmp(one.packed, other.packed, one.length);
}

static char first_byte(window_t window) {
    char byte = 0;
    OK(finish(ucp_get_nbx(a.ep, &byte, 1, window.at, window.key, PLAIN)));
    return byte;
}

static char *new_pages(void *at, size_t length, int flags) {
    char *pages = mmap(at, length, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

/* NIXL refuses a second key for a range unless it has the bytes of the first. */
RUCX_TEST(memory_that_is_mapped_twice_has_one_key_which_outlives_the_first_handle) {
    pair();
    ucp_mem_map_params_t same = {RANGE, strcpy(malloc(64), "k"), 64};
    window_t first = map_window(same), second = map_window(same);
    CHECK(have_one_key(first, second));
    OK(ucp_mem_unmap(b.context, first.handle));
    EQUAL(first_byte(first), 'k');
}

static pthread_barrier_t together;

static void *map_together(void *params) {
    ucp_mem_h handle;
    void *packed;
    size_t length;
    pthread_barrier_wait(&together);
    OK(ucp_mem_map(b.context, params, &handle));
    OK(ucp_rkey_pack(b.context, handle, &packed, &length));
    pthread_barrier_wait(&together);
    OK(ucp_mem_unmap(b.context, handle));
    return packed;
}

RUCX_TEST(memory_that_two_threads_map_at_once_has_its_usual_key) {
    pair();
    ucp_mem_map_params_t same = {RANGE, calloc(1, 64), 64};
    window_t usual = map_window(same);
    OK(ucp_mem_unmap(b.context, usual.handle));
    /* An adapter's part of a key is new for each round. */
    bool is_stable = !is_on_adapter();
    OK(pthread_barrier_init(&together, NULL, 2));
    for (int round = 0; round < (is_stable ? 200 : 20); round++) {
        pthread_t thread;
        window_t ours = usual, theirs = usual;
        OK(pthread_create(&thread, NULL, map_together, &same));
        ours.packed = map_together(&same);
        OK(pthread_join(thread, &theirs.packed));
        CHECK(have_one_key(ours, theirs) && (!is_stable || have_one_key(ours, usual)));
        ucp_rkey_buffer_release(ours.packed);
        ucp_rkey_buffer_release(theirs.packed);
    }
}

/* An adapter still holds the old pages. Those of shared memory can change with no report. */
RUCX_TEST(memory_that_is_mapped_over_a_forgotten_handle_has_its_own_pages) {
    pair();
    const int kinds[] = {MAP_PRIVATE, MAP_SHARED};
    EACH(kind, kinds) {
        ucp_mem_map_params_t same = {RANGE, strcpy(new_pages(NULL, 64, *kind), "old"), 64};
        EQUAL(first_byte(map_window(same)), 'o');
        strcpy(new_pages(same.address, 64, *kind | MAP_FIXED), "new");
        EQUAL(first_byte(map_window(same)), 'n');
    }
}

RUCX_TEST(memory_that_is_mapped_anew_has_its_old_key_which_works_only_while_it_is_mapped) {
    pair();
    if (is_on_adapter()) skip("an adapter gives each registration a new key", "a transport other than rc and ud");
    char byte = 0;
    ucp_mem_map_params_t same = {RANGE, strcpy(malloc(64), "k"), 64};
    window_t first = map_window(same), second = first;
    for (int was_refused = 0; was_refused < 2; was_refused++) {
        OK(ucp_mem_unmap(b.context, second.handle));
        if (was_refused) {
            map_window((ucp_mem_map_params_t){RANGE, first.bytes, 32});
            map_window((ucp_mem_map_params_t){RANGE | FIELD(PROT), first.bytes, 64, .prot = UCP_MEM_MAP_PROT_REMOTE_READ});
            OK(finish(ucp_put_nbx(a.ep, "x", 1, first.at, first.key, PLAIN)));
            EQUAL(finish(ucp_get_nbx(a.ep, &byte, 1, first.at, first.key, PLAIN)), UCS_ERR_INVALID_ADDR);
            EQUAL(finish(ucp_ep_flush_nbx(a.ep, PLAIN)), UCS_ERR_INVALID_ADDR);
        }
        second = map_window(same);
        CHECK(have_one_key(first, second));
        EQUAL(first_byte(first), 'k');
    }
    flush();
}

TEST(memory_of_a_peer_on_this_host_has_a_pointer_if_it_was_allocated) {
    pair();
    void *pointer;
    window_t window = open_window(100, true);
    if (!over_shm()) {
        EQUAL(ucp_rkey_ptr(window.key, window.at, &pointer), UCS_ERR_UNREACHABLE);
        return;
    }
    OK(ucp_rkey_ptr(window.key, window.at + 7, &pointer));
    *(char *)pointer = 42;
    EQUAL(window.bytes[7], 42);
}

TEST(memory_map_checks_its_flags_and_takes_nothing_or_a_fixed_address) {
    pair();
    ucp_mem_h handle;
    EQUAL(ucp_mem_map(b.context, &(ucp_mem_map_params_t){0}, &handle), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_mem_map(b.context, &(ucp_mem_map_params_t){RANGE, .length = 8}, &handle), UCS_ERR_INVALID_PARAM);
    window_t empty = map_window((ucp_mem_map_params_t){RANGE, .length = 0});
    OK(finish(ucp_put_nbx(a.ep, NULL, 0, 0, empty.key, PLAIN)));
    OK(ucp_mem_unmap(b.context, empty.handle));

    char *place = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucp_mem_map_params_t fixed = {RANGE, place + 1, LARGE, .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED};
    EQUAL(ucp_mem_map(b.context, &fixed, &handle), UCS_ERR_INVALID_PARAM);
    OK(munmap(fixed.address = place, LARGE));
    window_t window = map_window(fixed);
    OK(finish(ucp_put_nbx(a.ep, "here", 5, window.at, window.key, PLAIN)));
    flush();
    CHECK(window.bytes == place && !strcmp(place, "here"));

    OK(ucp_mem_advise(b.context, window.handle, &(ucp_mem_advise_params_t){7, place, 100, UCP_MADV_WILLNEED}));
    EQUAL(ucp_mem_advise(b.context, window.handle, &(ucp_mem_advise_params_t){7, place - 1, 9, UCP_MADV_NORMAL}),
          UCS_ERR_INVALID_PARAM);
}

TEST(memory_handle_may_accompany_a_buffer) {
    pair();
    window_t window = open_window(LARGE, true);
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE - 8, 1), LARGE - 8, 0, PLAIN);
    OK(finish(ucp_tag_recv_nbx(b.worker, window.bytes + 8, LARGE - 8, 0, 0,
                               PARAM(.op_attr_mask = WITH(MEMH), .memh = window.handle))));
    OK(finish(send));
    CHECK(is_pattern(window.bytes + 8, LARGE - 8, 1));
}

/* UCX packs only handles that it exports. */
RUCX_TEST(memory_handle_packs_into_a_key_but_is_not_exported) {
    pair();
    window_t window = open_window(8, false);
    void *packed;
    size_t length;
    ucp_memh_pack_params_t params = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    EQUAL(ucp_memh_pack(window.handle, &params, &packed, &length), UCS_ERR_UNSUPPORTED);
    OK(ucp_memh_pack(window.handle, &(ucp_memh_pack_params_t){0}, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &window.key));
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
    EQUAL(atomic(window, 8, UCP_ATOMIC_OP_ADD, 3, 1), 0);
}

RUCX_TEST(memory_keys_are_ordered) {
    pair();
    ucp_rkey_h first = open_window(8, false).key, second = open_window(8, false).key;
    int same, forward, backward;
    OK(ucp_rkey_compare(a.worker, first, first, &(ucp_rkey_compare_params_t){0}, &same));
    OK(ucp_rkey_compare(a.worker, first, second, &(ucp_rkey_compare_params_t){0}, &forward));
    OK(ucp_rkey_compare(a.worker, second, first, &(ucp_rkey_compare_params_t){0}, &backward));
    CHECK(same == 0 && forward != 0 && backward == -forward);
}

RUCX_TEST(memory_of_other_vendors_gpus_is_refused_and_counters_in_host_memory_work) {
    pair();
    ucp_mem_h handle;
    ucp_device_local_mem_list_h list;
    uint64_t counter = 9;
    EQUAL(ucp_mem_map(b.context, &(ucp_mem_map_params_t){RANGE | FIELD(MEMORY_TYPE), &counter, 8,
                                                         .memory_type = UCS_MEMORY_TYPE_ROCM}, &handle), UCS_ERR_UNSUPPORTED);
    EQUAL(ucp_tag_send_nbx(a.ep, (void *)8, 8, 0, PARAM(.op_attr_mask = WITH(MEMORY_TYPE), .memory_type = UCS_MEMORY_TYPE_ROCM)),
          UCS_ERR_UNSUPPORTED);
    EQUAL(ucp_device_local_mem_list_create(&(ucp_device_mem_list_params_t){0}, &list), UCS_ERR_UNSUPPORTED);
    EQUAL(ucp_device_counter_read(a.worker, &(ucp_device_counter_params_t){0}, &counter), 9);
    OK(ucp_device_counter_init(a.worker, &(ucp_device_counter_params_t){0}, &counter));
    EQUAL(counter, 0);
}
