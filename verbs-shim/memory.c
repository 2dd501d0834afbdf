// Registrations.

#include "shim.h"

#include <unistd.h>

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                                       unsigned access)
{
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
