// Times the UCP API as `rucx perftest` times rucx, and checks the payloads. It starts its own ranks.
//
//   ucp_peer -t tag_bw -c 0,1 -m 100 -s 8 -s 65536
//
// -t, -s, -c and -T mean what they mean there. -m is the milliseconds for each size, -r the number of
// ranks, and -a takes memory from the library instead of the heap. Each size gives a line of JSON.
//
// Unlike ucx_perftest, it runs for a given time, sweeps in one process pair and has the traffic tests.
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "ucp_common.h"

enum { MOST_RANKS = 16, MOST_THREADS = 4, MOST_SIZES = 64, ADDRESS_BYTES = 4096, PAGE = 4096 };
enum { WINDOW = 32, WINDOW_BYTES = 4 << 20, SAMPLES = 1 << 14, FEWEST_ITERATIONS = 4, HANDLER = 1 };
// Marks the messages by which ranks agree. A payload's tag is its sender's number.
static const ucp_tag_t CONTROL = 1ull << 32;
// As in ucx_perftest: it makes UCX choose its protocols for bandwidth.
static const ucp_request_param_t STREAMED = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};

static int rank, ranks = 2, threads = 1;
static bool is_allocated;
static enum { SPIN, YIELD, SLEEP } idle;
static ucp_context_h context;
static ucp_worker_h worker;
// Rank 0 has one for each other rank, and those have one for rank 0.
static ucp_ep_h peers[MOST_RANKS];
static int descriptor;
static size_t bytes;

// ---- Waiting and timing

static inline void progress(void) {
    if (ucp_worker_progress(worker) || idle == SPIN) return;
    if (idle == YIELD)
        sched_yield();
    else if (ucp_worker_arm(worker) == UCS_OK)
        poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, -1);
}

static inline void finish(ucs_status_ptr_t *request) {
    while (!has_ended(request)) progress();
}

static void wait_for(ucs_status_ptr_t request) { finish(&request); }

static void tell_all(const void *message, size_t length) {
    for (int peer = 0; peers[peer]; peer++) wait_for(ucp_tag_send_nbx(peers[peer], message, length, CONTROL, &PLAIN));
}

static void hear(void *message, size_t length) {
    wait_for(ucp_tag_recv_nbx(worker, message, length, CONTROL, -1, &PLAIN));
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static inline uint64_t ticks(void) {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    uint64_t now;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(now));
    return now;
#endif
}

static uint64_t samples[SAMPLES], iterations, last_tick;

static inline void tick(void) {
    uint64_t now = ticks();
    samples[iterations++ % SAMPLES] = now - last_tick;
    last_tick = now;
}

// ---- ucx_perftest's tests: one buffer for each direction, which nobody touches while they run

typedef struct {
    uint64_t *words;
    ucp_mem_h handle;
} memory_t;

static memory_t source, target;
static struct {
    uint64_t address;
    ucp_rkey_h key;
} remote;
static ucs_status_ptr_t sends[WINDOW], receives[WINDOW];
static uint64_t arrived, last_message, fetching;

static memory_t new_memory(bool is_mapped) {
    memory_t memory = {is_allocated ? NULL : aligned_alloc(PAGE, (bytes + PAGE - 1) / PAGE * PAGE), NULL};
    if (!is_allocated && !is_mapped) return memory;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory.words,
        .length = bytes,
        .flags = is_allocated ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    CHECK(ucp_mem_map(context, &params, &memory.handle) == UCS_OK);
    CHECK(ucp_mem_query(memory.handle, &attributes) == UCS_OK);
    memory.words = attributes.address;
    return memory;
}

static void free_memory(memory_t memory) {
    if (memory.handle) CHECK(ucp_mem_unmap(context, memory.handle) == UCS_OK);
    if (!is_allocated) free(memory.words);
}

// Rank 1 gives rank 0 the key to `memory`.
static void share(memory_t memory) {
    struct {
        uint64_t address;
        char key[ADDRESS_BYTES];
    } offer = {(uintptr_t)memory.words};
    if (rank == 0) {
        hear(&offer, sizeof offer);
        remote.address = offer.address;
        CHECK(ucp_ep_rkey_unpack(peers[0], offer.key, &remote.key) == UCS_OK);
        return;
    }
    void *key;
    size_t length;
    CHECK(ucp_rkey_pack(context, memory.handle, &key, &length) == UCS_OK && length <= sizeof offer.key);
    memcpy(offer.key, key, length);
    ucp_rkey_buffer_release(key);
    tell_all(&offer, sizeof offer);
}

static inline uint64_t pattern(size_t index) { return (bytes + index) * 0x9e3779b97f4a7c15 | 1; }

static void fetched(void *request, ucs_status_t status, size_t length, void *user_data) {
    CHECK(status == UCS_OK);
    ucp_request_free(request);
    fetching--;
}

// Data that came with its header stays where it is, except for that of a round's last message.
static ucs_status_t take_message(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                 const ucp_am_recv_param_t *param) {
    static const ucp_request_param_t FETCH = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv_am = fetched};
    arrived++;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucs_status_ptr_t request = ucp_am_recv_data_nbx(worker, data, target.words, bytes, &FETCH);
        CHECK(!UCS_PTR_IS_ERR(request));
        fetching += request != NULL;
        return UCS_INPROGRESS;
    }
    if (arrived >= last_message) memcpy(target.words, data, length);
    return UCS_OK;
}

static inline void await_messages(uint64_t count) {
    while (arrived < count || fetching) progress();
}

// Starts `operation` `count` times, with a window of them in flight.
#define STREAM(requests, count, operation)                        \
    for (uint64_t number = 0; number < (count); number++, tick()) \
        finish(&(requests)[number % WINDOW]), (requests)[number % WINDOW] = (operation)

static void tag_lat(uint64_t count) {
    for (; count; count--) {
        if (rank == 1) wait_for(ucp_tag_recv_nbx(worker, target.words, bytes, 0, -1, &PLAIN));
        finish(&sends[0]);
        sends[0] = ucp_tag_send_nbx(peers[0], source.words, bytes, 0, &PLAIN);
        tick();
        if (rank == 0) wait_for(ucp_tag_recv_nbx(worker, target.words, bytes, 0, -1, &PLAIN));
    }
}

static void tag_bw(uint64_t count) {
    if (rank == 0) STREAM(sends, count, ucp_tag_send_nbx(peers[0], source.words, bytes, 0, &STREAMED));
    if (rank == 1) STREAM(receives, count, ucp_tag_recv_nbx(worker, target.words, bytes, 0, -1, &STREAMED));
}

static void am_lat(uint64_t count) {
    for (uint64_t number = last_message - count + 1; number <= last_message; number++) {
        if (rank == 1) await_messages(number);
        finish(&sends[0]);
        sends[0] = ucp_am_send_nbx(peers[0], HANDLER, NULL, 0, source.words, bytes, &PLAIN);
        tick();
        if (rank == 0) await_messages(number);
    }
}

static void am_bw(uint64_t count) {
    if (rank == 0) STREAM(sends, count, ucp_am_send_nbx(peers[0], HANDLER, NULL, 0, source.words, bytes, &STREAMED));
    if (rank == 1) await_messages(last_message);
}

// The target makes progress until the origin has finished.
static void end_accesses(void) {
    if (rank == 1) return hear(NULL, 0);
    wait_for(ucp_ep_flush_nbx(peers[0], &PLAIN));
    tell_all(NULL, 0);
}

static void put_bw(uint64_t count) {
    if (rank == 0) STREAM(sends, count, ucp_put_nbx(peers[0], source.words, bytes, remote.address, remote.key, &STREAMED));
    end_accesses();
}

static void get_bw(uint64_t count) {
    if (rank == 0) STREAM(sends, count, ucp_get_nbx(peers[0], target.words, bytes, remote.address, remote.key, &STREAMED));
    for (int slot = 0; slot < WINDOW; slot++) finish(&sends[slot]);
    end_accesses();
}

// ---- The traffic tests: each message has a buffer, all of which is written, and read and checked

typedef struct {
    uint64_t *words;
    ucs_status_ptr_t request;
    ucp_tag_recv_info_t info;
    bool is_busy;
} slot_t;

// The slots from `oldest` to `next` are in use.
typedef struct {
    slot_t slots[WINDOW];
    size_t oldest, next;
} window_t;

// One thread's messages. Each word of one holds the number of those that its sender has sent before.
static struct lane {
    _Alignas(128) window_t outbound;
    window_t inbound;
    uint64_t tag, count, sent, received[MOST_RANKS * MOST_THREADS];
} lanes[MOST_THREADS];
static size_t window_mask;

static void open_lanes(void) {
    size_t depth = WINDOW;
    while (depth > 2 && depth * bytes > WINDOW_BYTES) depth /= 2;
    window_mask = depth - 1;
    for (int thread = 0; thread < threads; thread++) {
        struct lane *lane = memset(&lanes[thread], 0, sizeof *lane);
        lane->tag = rank ? (rank - 1) * threads + thread : 0;
        for (size_t slot = 0; slot < 2 * depth; slot++)
            (slot < depth ? &lane->outbound : &lane->inbound)->slots[slot % depth].words = memset(malloc(bytes), 0xff, bytes);
    }
}

static void close_lanes(void) {
    for (struct lane *lane = lanes; lane < lanes + threads; lane++)
        for (int slot = 0; slot < WINDOW; slot++) free(lane->outbound.slots[slot].words), free(lane->inbound.slots[slot].words);
}

// Waits until at most `left` sends are under way. An empty window starts again at its first buffer.
static inline void finish_sends(struct lane *lane, size_t left) {
    window_t *window = &lane->outbound;
    while (window->next - window->oldest > left) finish(&window->slots[window->oldest++ & window_mask].request);
    if (!left) window->oldest = window->next = 0;
}

static inline void finish_receives(struct lane *lane, size_t left) {
    window_t *window = &lane->inbound;
    while (window->next - window->oldest > left) {
        slot_t *slot = &window->slots[window->oldest++ & window_mask];
        while (slot->is_busy) progress();
        CHECK(slot->info.length == bytes && slot->info.sender_tag < MOST_RANKS * MOST_THREADS);
        uint64_t number = lane->received[slot->info.sender_tag]++, differences = 0;
        for (size_t word = 0, words = bytes / 8; word < words; word++) differences |= slot->words[word] ^ number;
        CHECK(differences == 0);
    }
    if (!left) window->oldest = window->next = 0;
}

static inline void write_and_send(struct lane *lane, const ucp_request_param_t *param) {
    finish_sends(lane, window_mask);
    slot_t *slot = &lane->outbound.slots[lane->outbound.next++ & window_mask];
    uint64_t *restrict buffer = slot->words, number = lane->sent++;
    for (size_t word = 0, words = bytes / 8; word < words; word++) buffer[word] = number;
    slot->request = ucp_tag_send_nbx(peers[0], buffer, bytes, lane->tag, param);
}

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data) {
    slot_t *slot = user_data;
    CHECK(status == UCS_OK);
    slot->info = *info;
    slot->is_busy = false;
    ucp_request_free(request);
}

static inline void post_receive(struct lane *lane) {
    finish_receives(lane, window_mask);
    slot_t *slot = &lane->inbound.slots[lane->inbound.next++ & window_mask];
    ucp_request_param_t param;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    param.cb.recv = received;
    param.user_data = slot;
    slot->is_busy = true;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, slot->words, bytes, 0, CONTROL, &param)));
}

static void traffic_lat(uint64_t count) {
    for (; count; count--, tick()) {
        post_receive(lanes);
        if (rank == 0) write_and_send(lanes, &PLAIN);
        finish_receives(lanes, 0);
        if (rank == 1) write_and_send(lanes, &PLAIN);
    }
    finish_sends(lanes, 0);
}

static void traffic_duplex(uint64_t count) {
    for (; count; count--, tick()) post_receive(lanes), write_and_send(lanes, &STREAMED);
    finish_receives(lanes, 0);
    finish_sends(lanes, 0);
}

static void *send_all(void *argument) {
    struct lane *lane = argument;
    for (; lane->count; lane->count--) write_and_send(lane, &STREAMED);
    finish_sends(lane, 0);
    return NULL;
}

static void traffic_bw(uint64_t count) {
    pthread_t senders[MOST_THREADS];
    for (int thread = 0; thread < threads; thread++) lanes[thread].count = count;
    if (rank == 0) {
        for (count *= (ranks - 1) * threads; count; count--, tick()) post_receive(lanes);
        finish_receives(lanes, 0);
    } else if (threads == 1) {
        send_all(lanes);
    } else {
        for (int thread = 0; thread < threads; thread++) CHECK(!pthread_create(&senders[thread], NULL, send_all, &lanes[thread]));
        for (int thread = 0; thread < threads; thread++) pthread_join(senders[thread], NULL);
    }
}

// ---- Rounds, sizes and ranks

// `sources` and `targets` have a bit for each rank that has that buffer.
static const struct test {
    const char *name;
    void (*round)(uint64_t count);
    uint64_t features;
    int messages, sources, targets;
} TESTS[] = {
    {"tag_lat", tag_lat, 0, 2, 3, 3},
    {"tag_bw", tag_bw, 0, 1, 1, 2},
    {"ucp_am_lat", am_lat, UCP_FEATURE_AM, 2, 3, 3},
    {"ucp_am_bw", am_bw, UCP_FEATURE_AM, 1, 1, 2},
    {"ucp_put_bw", put_bw, UCP_FEATURE_RMA, 1, 1, 2},
    {"ucp_get", get_bw, UCP_FEATURE_RMA, 1, 2, 1},
    {"traffic_lat", traffic_lat, 0, 2},
    {"traffic_wakeup", traffic_lat, UCP_FEATURE_WAKEUP, 2},
    {"traffic_duplex", traffic_duplex, 0, 2},
    {"traffic_bw", traffic_bw, 0, 1},
    {0},
}, *test;

// What rank 0 tells the others: the length of a round, or one of these.
static const uint64_t CLEAR = -1, END = 0;

static void obey(uint64_t order) {
    if (order == END) {
        for (size_t word = 0; target.words && word < bytes / 8; word++) CHECK(target.words[word] == pattern(word));
    } else if (order == CLEAR) {
        if (target.words) memset(target.words, 0, bytes);
    } else {
        last_message += order;
        test->round(order);
        for (int slot = 0; slot < WINDOW; slot++) finish(&sends[slot]), finish(&receives[slot]);
    }
}

static void follow(void) {
    for (uint64_t order = CLEAR; order != END; tell_all(NULL, 0)) hear(&order, sizeof order), obey(order);
}

// Returns the seconds until every rank has obeyed.
static double command(uint64_t order) {
    double start = seconds();
    iterations = 0;
    last_tick = ticks();
    tell_all(&order, sizeof order);
    obey(order);
    for (int other = 1; other < ranks; other++) hear(NULL, 0);
    return seconds() - start;
}

static int ascending(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

// Rounds grow until the pace is known, and then one is timed. The first also connects.
static void lead(double budget) {
    uint64_t count = 1;
    double time = command(count);
    if (bytes < WINDOW_BYTES) time = command(count = 2);
    while (time < budget / 12) time = command(count *= 4);
    count = count * budget / time;
    command(CLEAR);
    uint64_t start = ticks();
    time = command(count < FEWEST_ITERATIONS ? FEWEST_ITERATIONS : count);
    double micros = time * 1e6 / test->messages, per_tick = micros / (ticks() - start), mean = micros / iterations;
    size_t kept = iterations < SAMPLES ? iterations : SAMPLES;
    qsort(samples, kept, sizeof *samples, ascending);
    double p99 = samples[kept * 99 / 100] * per_tick;
    command(END);
    printf("{\"bytes\": %zu, \"mean_us\": %g, \"p99_us\": %g, \"gb_per_s\": %g, \"million_per_s\": %g}\n", bytes, mean, p99,
           bytes / mean / 1e3, 1 / mean);
    fflush(stdout);
}

static void measure(double budget) {
    bool is_remote = test->features & UCP_FEATURE_RMA;
    source = test->sources >> rank & 1 ? new_memory(is_remote) : (memory_t){0};
    target = test->targets >> rank & 1 ? new_memory(is_remote) : (memory_t){0};
    for (size_t word = 0; source.words && word < bytes / 8; word++) source.words[word] = pattern(word);
    obey(CLEAR);
    if (!test->sources) open_lanes();
    if (is_remote) share(source.words ? source : target);
    rank ? follow() : lead(budget);
    if (is_remote && rank == 0) ucp_rkey_destroy(remote.key);
    if (!test->sources) close_lanes();
    free_memory(source);
    free_memory(target);
}

// A core for each rank where there are enough, and polite waiting where there are not.
static void take_cpus(const int cpus[2]) {
    bool has_room = (ranks - 1) * threads < 2;
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int index = 0; index < 2; index++)
        if (!has_room || index != rank) CPU_SET(cpus[index], &set);
    CHECK(!sched_setaffinity(0, sizeof set, &set));
    idle = test->features & UCP_FEATURE_WAKEUP ? SLEEP : has_room ? SPIN : YIELD;
}

// Memory that the ranks share, for what happens outside the library.
static struct meeting {
    _Atomic int opened, finished;
    char addresses[MOST_RANKS][ADDRESS_BYTES];
} *meeting;

static void await_all(_Atomic int *count) {
    for (++*count; *count < ranks; sched_yield()) ucp_worker_progress(worker);
}

static void connect_ranks(void) {
    ucs_thread_mode_t mode = rank && threads > 1 ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE;
    worker = open_worker(UCP_FEATURE_TAG | test->features, mode, &context);
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .id = HANDLER,
                                      .cb = take_message};
    if (test->features & UCP_FEATURE_AM) CHECK(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);
    if (idle == SLEEP) CHECK(ucp_worker_get_efd(worker, &descriptor) == UCS_OK);
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_worker_get_address(worker, &address, &length) == UCS_OK && length <= ADDRESS_BYTES);
    memcpy(meeting->addresses[rank], address, length);
    await_all(&meeting->opened);
    for (int peer = 0; peer < (rank ? 1 : ranks - 1); peer++)
        peers[peer] = connect_to(worker, meeting->addresses[rank ? 0 : peer + 1]);
}

int main(int argc, char **argv) {
    size_t sizes[MOST_SIZES], count = 0;
    int cpus[2] = {0, 1}, millis = 100, status;
    for (int flag; (flag = getopt(argc, argv, "t:s:c:m:r:T:a")) != -1;) {
        CHECK(flag != '?' && count < MOST_SIZES);
        if (flag == 't')
            for (test = TESTS; test->name && strcmp(test->name, optarg);) test++;
        if (flag == 's') sizes[count++] = atol(optarg), CHECK(atol(optarg) > 0 && atol(optarg) % 8 == 0);
        if (flag == 'c') CHECK(sscanf(optarg, "%d,%d", &cpus[0], &cpus[1]) == 2);
        if (flag == 'm') millis = atoi(optarg);
        if (flag == 'r') ranks = atoi(optarg);
        if (flag == 'T') threads = atoi(optarg);
        is_allocated |= flag == 'a';
    }
    CHECK(test && test->name && ranks >= 2 && ranks <= MOST_RANKS && threads >= 1 && threads <= MOST_THREADS);
    CHECK(test->round == traffic_bw || (ranks == 2 && threads == 1));
    meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        take_cpus(cpus);
        connect_ranks();
        for (size_t index = 0; index < count; index++) bytes = sizes[index], measure(millis / 1e3);
        await_all(&meeting->finished);
        _exit(0);
    }
    // The other ranks end with this process.
    while (wait(&status) > 0) CHECK(status == 0);
    return 0;
}
