// Listing, opening and querying devices.

#include "shim.h"

static void lower(int *limit, int to)
{
    if (to && to < *limit)
        *limit = to;
}

EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = REAL(ibv_get_device_list)(count);
    for (struct ibv_device **device = list; device && *device; device++) {
        if (profile->fabric == EFA)
            (*device)->transport_type = IBV_TRANSPORT_UNSPECIFIED;
        if (profile->fabric == IWARP)
            (*device)->transport_type = IBV_TRANSPORT_IWARP;
    }
    return list;
}

static struct ibv_mw *refuse_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
    (void)pd, (void)type;
    errno = EOPNOTSUPP;
    return NULL;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context)
        return NULL;
    hook_data_path(context);
    if (profile->lacks_windows)
        context->ops.alloc_mw = refuse_window;
    return context;
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device)
{
    int code = REAL(ibv_query_device)(context, device);
    if (code || !profile->vendor)
        return code;
    device->vendor_id = profile->vendor;
    lower(&device->max_sge, profile->max_pieces);
    lower(&device->max_sge_rd, profile->max_pieces);
    lower(&device->max_qp_wr, profile->max_requests);
    lower(&device->max_qp_rd_atom, profile->max_reads);
    lower(&device->max_qp_init_rd_atom, profile->max_reads);
    if (profile->lacks_srq)
        device->max_srq = device->max_srq_wr = device->max_srq_sge = 0;
    if (profile->lacks_atomics)
        device->atomic_cap = IBV_ATOMIC_NONE;
    if (profile->lacks_windows) {
        device->max_mw = 0;
        device->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A |
                                      IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    }
    return 0;
}
