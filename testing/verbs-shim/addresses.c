// The addresses of InfiniBand and EFA ports, made from those of Soft-RoCE and turned back.
//
// A port's GID is fe80:: with its IPv4 address at the end, and its LID is that address's low half.

#include "shim.h"

#include <endian.h>

#define MAX_GIDS 64
#define PARTITIONS (int)(sizeof profile->partitions / sizeof *profile->partitions)

static const uint8_t IPV4_PREFIX[12] = {[10] = 0xff, 0xff};
static const uint8_t LINK_LOCAL_PREFIX[12] = {0xfe, 0x80};

static bool is_imitated(void)
{
    return profile->fabric == INFINIBAND || profile->fabric == EFA;
}

static bool find_ipv4_gid(struct ibv_context *context, struct ibv_gid_entry *found)
{
    struct ibv_gid_entry all[MAX_GIDS];
    ssize_t count = REAL(_ibv_query_gid_table)(context, all, MAX_GIDS, 0, sizeof *all);
    for (ssize_t i = 0; i < count; i++) {
        if (!memcmp(all[i].gid.raw, IPV4_PREFIX, sizeof IPV4_PREFIX)) {
            *found = all[i];
            return true;
        }
    }
    return false;
}

EXPORT int ibv_query_port(struct ibv_context *context, uint8_t number,
                          struct _compat_ibv_port_attr *attributes)
{
    int code = REAL(ibv_query_port)(context, number, attributes);
    if (code || !is_imitated())
        return code;
    struct ibv_port_attr *port = (struct ibv_port_attr *)attributes;
    struct ibv_gid_entry own;
    port->flags &= ~IBV_QPF_GRH_REQUIRED;
    port->gid_tbl_len = 1;
    if (profile->fabric == EFA) {
        port->link_layer = IBV_LINK_LAYER_UNSPECIFIED;
        port->pkey_tbl_len = 1;
        port->max_msg_sz = 128 << port->active_mtu;
    } else {
        port->link_layer = IBV_LINK_LAYER_INFINIBAND;
        port->pkey_tbl_len = PARTITIONS;
        port->lid = find_ipv4_gid(context, &own) ? own.gid.raw[14] << 8 | own.gid.raw[15] : 0;
    }
    return 0;
}

EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                                    size_t capacity, uint32_t flags, size_t entry_size)
{
    if (!is_imitated())
        return REAL(_ibv_query_gid_table)(context, entries, capacity, flags, entry_size);
    if (!capacity)
        return -EINVAL;
    if (!find_ipv4_gid(context, entries))
        return 0;
    memcpy(entries->gid.raw, LINK_LOCAL_PREFIX, sizeof LINK_LOCAL_PREFIX);
    entries->gid_index = entries->ndev_ifindex = 0;
    entries->gid_type = IBV_GID_TYPE_IB;
    return 1;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    if (!is_imitated())
        return REAL(ibv_query_pkey)(context, port, index, key);
    if (index >= PARTITIONS)
        return -1;
    *key = htobe16(profile->partitions[index]);
    return 0;
}

bool translate_address(struct ibv_context *context, struct ibv_ah_attr *address)
{
    counts.last_service_level = address->sl;
    counts.last_traffic_class = address->grh.traffic_class;
    if (!is_imitated())
        return true;
    struct ibv_gid_entry own;
    if (!find_ipv4_gid(context, &own))
        return false;
    if (profile->fabric == EFA) {
        if (!address->is_global || address->grh.sgid_index)
            return false;
        memcpy(address->grh.dgid.raw, IPV4_PREFIX, sizeof IPV4_PREFIX);
    } else {
        address->grh.dgid = own.gid;
        address->grh.dgid.raw[14] = address->dlid >> 8;
        address->grh.dgid.raw[15] = address->dlid;
    }
    address->is_global = 1;
    address->dlid = 0;
    address->grh.sgid_index = own.gid_index;
    address->grh.hop_limit = 64;
    return true;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *wanted)
{
    struct ibv_ah_attr address = *wanted;
    if (translate_address(pd->context, &address))
        return REAL(ibv_create_ah)(pd, &address);
    errno = EINVAL;
    return NULL;
}
