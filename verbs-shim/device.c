// Opening devices.

#include "shim.h"

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context)
        hook_data_path(context);
    return context;
}
