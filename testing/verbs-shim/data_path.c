// Posting and polling, which programs reach through the context's table and not through symbols.

#include "shim.h"

// All devices are taken to have one provider.
static struct ibv_context_ops real;

// One call of post_send in this many fails.
static uint64_t refusal_period;

static uint64_t length_of(const struct ibv_send_wr *request)
{
    uint64_t bytes = 0;
    for (int i = 0; i < request->num_sge; i++)
        bytes += request->sg_list[i].length;
    return bytes;
}

static void count_post(struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    counts.posts++;
    switch (request->opcode) {
    case IBV_WR_BIND_MW:
        counts.binds++;
        return;
    case IBV_WR_LOCAL_INV:
        counts.invalidations++;
        return;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        counts.writes++;
        break;
    case IBV_WR_RDMA_READ:
        counts.reads++;
        counts.last_read_address = request->wr.rdma.remote_addr;
        break;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        counts.atomics++;
        break;
    default:
        counts.sends++;
    }
    uint64_t bytes = length_of(request);
    counts.posted_bytes += bytes;
    count_device_bytes(qp->context->device->name, bytes);
    if (request->send_flags & IBV_SEND_INLINE)
        counts.inline_bytes += bytes;
}

static bool is_allowed(struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    unsigned flags = request->send_flags;
    if (flags & IBV_SEND_INLINE && profile->max_inline && length_of(request) > profile->max_inline)
        return false;
    if (profile->fabric == EFA)
        return (flags & IBV_SEND_SIGNALED || qp->qp_context == SIGNALS_ALL) &&
               !(flags & ~(IBV_SEND_SIGNALED | IBV_SEND_INLINE));
    return !profile->lacks_atomics || (request->opcode != IBV_WR_ATOMIC_CMP_AND_SWP &&
                                       request->opcode != IBV_WR_ATOMIC_FETCH_AND_ADD);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
    uint64_t call = ++counts.post_calls;
    if (refusal_period && call % refusal_period == 0) {
        *refused = first;
        return EINVAL;
    }
    for (struct ibv_send_wr *request = first; request; request = request->next) {
        if (!is_allowed(qp, request)) {
            *refused = first;
            return EINVAL;
        }
    }
    int code = real.post_send(qp, first, refused);
    for (; first && !(code && first == *refused); first = first->next)
        count_post(qp, first);
    return code;
}

static int count_receives(int code, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
    for (; first && !(code && first == *refused); first = first->next)
        counts.posted_receives++;
    return code;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
    return count_receives(real.post_recv(qp, first, refused), first, refused);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *first,
                         struct ibv_recv_wr **refused)
{
    return count_receives(real.post_srq_recv(srq, first, refused), first, refused);
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *entries)
{
    int count = real.poll_cq(cq, capacity, entries);
    for (int i = 0; i < count; i++) {
        counts.completions++;
        if (entries[i].status != IBV_WC_SUCCESS)
            continue;
        if (entries[i].opcode & IBV_WC_RECV)
            counts.receive_completions++;
        else
            counts.send_completions++;
    }
    // EFA completes sends in any order, and datagrams overtake each other.
    if (profile->fabric == EFA && count > 1) {
        struct ibv_wc oldest = entries[0];
        entries[0] = entries[count - 1];
        entries[count - 1] = oldest;
    }
    return count;
}

void hook_data_path(struct ibv_context *context)
{
    if (!real.post_send) {
        const char *period = getenv("VERBS_SHIM_REFUSE_EVERY");
        refusal_period = period ? atoi(period) : 0;
        real = context->ops;
    }
    if (real.post_send != context->ops.post_send)
        die("devices have different providers", context->device->name);
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.post_srq_recv = post_srq_recv;
    context->ops.poll_cq = poll_cq;
}
