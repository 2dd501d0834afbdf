/* A library that names only libucp, and reaches libucs through it, as UCXX's does. */
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

void report(void) {
    static ucs_log_component_config_t component = {UCS_LOG_LEVEL_WARN, "PLUGIN", "*"};
    ucs_log_dispatch("src/plugin.c", 7, __func__, UCS_LOG_LEVEL_WARN, &component, "UCX %.2s: %s, %d%% at %.1f",
                     ucp_get_version_string(), ucs_status_string(UCS_ERR_BUSY), 100, 0.5);
}
