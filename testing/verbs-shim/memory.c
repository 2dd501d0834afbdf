// Registrations, and their protection from a fork.

#include "shim.h"

#include <unistd.h>

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                                       unsigned access)
{
    if (profile->fabric == EFA && (access & ~IBV_ACCESS_OPTIONAL_RANGE & ~IBV_ACCESS_LOCAL_WRITE)) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    size_t page = getpagesize();
    size_t pinned = ((uintptr_t)start % page + length + page - 1) / page * page;
    if (!charge(pinned))
        return NULL;
    struct ibv_mr *region = REAL(ibv_reg_mr_iova2)(pd, start, length, iova, access);
    if (region) {
        counts.registrations++;
        counts.registered_bytes += length;
    }
    return settle(region, pinned);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *region)
{
    int code = REAL(ibv_dereg_mr)(region);
    if (!code) {
        counts.deregistrations++;
        refund(region);
    }
    return code;
}

// VERBS_SHIM_OLD_KERNEL stands for a kernel that does not copy pinned pages at a fork.
EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
    if (!getenv("VERBS_SHIM_OLD_KERNEL"))
        return REAL(ibv_is_fork_initialized)();
    return counts.fork_inits ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

EXPORT int ibv_fork_init(void)
{
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED && counts.registrations)
        return EINVAL;
    counts.fork_inits++;
    return getenv("VERBS_SHIM_OLD_KERNEL") ? 0 : REAL(ibv_fork_init)();
}
