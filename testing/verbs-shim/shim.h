// A libibverbs.so.1 for tests. It forwards to the real library, counts calls, and imitates the
// limits of other adapters on Soft-RoCE. docs/testing.md says how to use it.

#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

// The header hides these symbols behind macros.
#undef ibv_query_port
#undef ibv_reg_mr

#define EXPORT __attribute__((visibility("default")))

// The real library's function of this name.
#define REAL(name)                               \
    ({                                           \
        static void *_Atomic address;            \
        if (!address)                            \
            address = real_symbol(#name);        \
        (__typeof__(&name))address;              \
    })

void *real_symbol(const char *name);
_Noreturn void die(const char *problem, const char *subject);

enum fabric { ROCE, INFINIBAND, EFA, IWARP };

// The ways in which an adapter differs from Soft-RoCE. A limit of zero is Soft-RoCE's.
struct profile {
    const char *name;
    enum fabric fabric;
    uint32_t vendor;
    int max_pieces, max_requests, max_reads;
    uint32_t max_inline;
    // Whether a queue pair beyond the limits is refused without setting errno.
    bool refuses_silently;
    bool lacks_srq, lacks_atomics, lacks_windows;
    uint16_t partitions[4];
};

// The one that VERBS_SHIM_PROFILE names.
extern const struct profile *profile;

// On EFA, the qp_context of a queue pair that signals every send. rucx has no use for the field.
#define SIGNALS_ALL ((void *)&profile)

// Turns an address on the imitated fabric into Soft-RoCE's. False if it leads nowhere.
bool translate_address(struct ibv_context *context, struct ibv_ah_attr *address);

// Totals since the process began, except where a comment says otherwise.
#define COUNTS(X)                                                                  \
    X(registrations) X(registered_bytes) X(deregistrations)                        \
    X(completion_queues) X(shared_receive_queues) X(queue_pairs)                   \
    X(post_calls) X(posts) X(posted_bytes) X(inline_bytes)                         \
    X(sends) X(writes) X(reads) X(atomics) X(binds) X(invalidations)               \
    X(posted_receives) X(completions) X(send_completions) X(receive_completions)   \
    X(locked_bytes) /* Now. */                                                     \
    X(last_read_address) /* In the peer's memory. */                               \
    X(last_partition_index) X(last_service_level) X(last_traffic_class)            \
    X(resets) X(fork_inits)

#define FIELD(name) _Atomic uint64_t name;
extern struct counts { COUNTS(FIELD) } counts;
#undef FIELD

// The bytes of the work requests that were posted on a device.
void count_device_bytes(const char *device, uint64_t bytes);

// Charges `bytes` to the locked-memory account. Over the limit, sets errno and returns false.
bool charge(size_t bytes);
// Ties a charge to the `object` that was made, or takes it back if that is null.
void *settle(void *object, size_t bytes);
// Takes back the charge of a destroyed object.
void refund(void *object);

// Sends the verbs that the header calls through the context's table to the shim.
void hook_data_path(struct ibv_context *context);
