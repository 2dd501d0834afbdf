// The adapters that the shim imitates. Their behaviour is that of their providers in rdma-core, and
// the limits that firmware reports are typical ones, or Soft-RoCE's where those are lower.

#include "shim.h"

static const struct profile profiles[] = {
    {.name = "soft-roce"},
    // providers/mlx5. The subnet manager has made the port a limited member of the default
    // partition, and a full member of one other.
    {.name = "connectx-ib", .fabric = INFINIBAND, .vendor = 0x02c9, .max_pieces = 30,
     .max_requests = 32768, .max_reads = 16, .partitions = {0x7fff, 0x8001, 0x0002}},
    {.name = "connectx-roce", .vendor = 0x02c9, .max_pieces = 30, .max_requests = 32768,
     .max_reads = 16},
    // providers/bnxt_re, with requests of a fixed size.
    {.name = "broadcom", .vendor = 0x14e4, .max_pieces = 6, .max_requests = 65407,
     .max_reads = 126, .max_inline = 96, .refuses_silently = true, .lacks_windows = true},
    // providers/irdma, on an Intel E810 in its two modes.
    {.name = "no-srq", .vendor = 0x8086, .max_pieces = 13, .max_requests = 4063, .max_reads = 32,
     .max_inline = 101, .lacks_srq = true, .lacks_atomics = true},
    {.name = "iwarp", .fabric = IWARP, .vendor = 0x8086, .lacks_srq = true, .lacks_atomics = true},
    // providers/efa, on an adapter that has completion events but no RDMA.
    {.name = "efa", .fabric = EFA, .vendor = 0x1d0f, .max_pieces = 2, .max_requests = 512,
     .max_inline = 32, .lacks_srq = true, .lacks_atomics = true, .lacks_windows = true,
     .partitions = {0xffff}},
};

const struct profile *profile = profiles;

__attribute__((constructor)) static void choose_profile(void)
{
    const char *name = getenv("VERBS_SHIM_PROFILE");
    while (name && strcmp(profile->name, name))
        if (++profile == profiles + sizeof profiles / sizeof *profiles)
            die("no such profile", name);
}
