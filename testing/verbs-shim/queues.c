// Making, changing and destroying queues.

#include "shim.h"

#include <unistd.h>

#define ENTRY_BYTES 64
#define PIECE_BYTES 16

static size_t power_of_two(size_t at_least)
{
    size_t power = 1;
    while (power < at_least)
        power *= 2;
    return power;
}

static size_t ring_bytes(size_t entries, size_t entry_bytes)
{
    size_t page = getpagesize();
    return entries ? (power_of_two(entries) * entry_bytes + page - 1) / page * page : 0;
}

static int destroyed(void *object, int code)
{
    if (!code)
        refund(object);
    return code;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                                    struct ibv_comp_channel *channel, int vector)
{
    size_t bytes = ring_bytes(entries + 1, ENTRY_BYTES);
    if (!charge(bytes))
        return NULL;
    struct ibv_cq *cq = REAL(ibv_create_cq)(context, entries, user, channel, vector);
    counts.completion_queues += !!cq;
    return settle(cq, bytes);
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
    return destroyed(cq, REAL(ibv_destroy_cq)(cq));
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted)
{
    if (profile->lacks_srq) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    size_t entry_bytes = power_of_two(PIECE_BYTES * (1 + wanted->attr.max_sge));
    size_t bytes = ring_bytes(wanted->attr.max_wr + 1, entry_bytes);
    if (!charge(bytes))
        return NULL;
    struct ibv_srq *srq = REAL(ibv_create_srq)(pd, wanted);
    counts.shared_receive_queues += !!srq;
    return settle(srq, bytes);
}

EXPORT int ibv_destroy_srq(struct ibv_srq *srq)
{
    return destroyed(srq, REAL(ibv_destroy_srq)(srq));
}

static bool exceeds(uint32_t wanted, uint32_t limit)
{
    return limit && wanted > limit;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    struct ibv_qp_cap cap = wanted->cap;
    if (profile->fabric == EFA && wanted->qp_type != IBV_QPT_UD) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    if (exceeds(cap.max_inline_data, profile->max_inline) ||
        exceeds(cap.max_send_sge, profile->max_pieces) ||
        exceeds(cap.max_recv_sge, profile->max_pieces) ||
        exceeds(cap.max_send_wr, profile->max_requests) ||
        exceeds(cap.max_recv_wr, profile->max_requests)) {
        if (!profile->refuses_silently)
            errno = EINVAL;
        return NULL;
    }
    size_t pieces = PIECE_BYTES * cap.max_send_sge;
    size_t request = ENTRY_BYTES + (pieces > cap.max_inline_data ? pieces : cap.max_inline_data);
    size_t blocks = (request + ENTRY_BYTES - 1) / ENTRY_BYTES;
    size_t bytes = ring_bytes(cap.max_send_wr * blocks, ENTRY_BYTES);
    if (!wanted->srq)
        bytes += ring_bytes(cap.max_recv_wr, power_of_two(PIECE_BYTES * cap.max_recv_sge));
    if (!charge(bytes))
        return NULL;
    struct ibv_qp *qp = REAL(ibv_create_qp)(pd, wanted);
    counts.queue_pairs += !!qp;
    if (exceeds(wanted->cap.max_inline_data, profile->max_inline))
        wanted->cap.max_inline_data = profile->max_inline;
    if (qp && profile->fabric == EFA && wanted->sq_sig_all)
        qp->qp_context = SIGNALS_ALL;
    return settle(qp, bytes);
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
    struct ibv_qp_attr change = *wanted;
    if (mask & IBV_QP_PKEY_INDEX && profile->fabric == INFINIBAND) {
        counts.last_partition_index = change.pkey_index;
        change.pkey_index = 0;
    }
    if (mask & IBV_QP_AV && !translate_address(qp->context, &change.ah_attr))
        return EINVAL;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC && exceeds(change.max_rd_atomic, profile->max_reads))
        return EINVAL;
    int code = REAL(ibv_modify_qp)(qp, &change, mask);
    // As on mlx5, a reset discards the pending completions. The shim cannot keep those of other
    // queue pairs, so the queue must not be shared.
    if (!code && profile->vendor && mask & IBV_QP_STATE && change.qp_state == IBV_QPS_RESET) {
        counts.resets++;
        for (struct ibv_wc entry; ibv_poll_cq(qp->recv_cq, 1, &entry) > 0;)
            if (entry.qp_num != qp->qp_num)
                die("a queue pair that shares its queues was reset", qp->context->device->name);
    }
    return code;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
    return destroyed(qp, REAL(ibv_destroy_qp)(qp));
}
