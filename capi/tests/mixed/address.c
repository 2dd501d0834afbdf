/* Prints a worker's address in hexadecimal. Given one, it prints what connecting to that returns. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

static void connect_to(ucp_worker_h worker, const char *hex) {
    size_t length = strlen(hex) / 2;
    unsigned char *address = malloc(length);
    for (size_t i = 0; i < length; i++) sscanf(hex + 2 * i, "%2hhx", &address[i]);
    for (ucp_err_handling_mode_t mode = UCP_ERR_HANDLING_MODE_NONE; mode <= UCP_ERR_HANDLING_MODE_PEER; mode++) {
        ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                                  .address = (ucp_address_t *)address, .err_mode = mode};
        printf("status %d\n", ucp_ep_create(worker, &params, &(ucp_ep_h){0}));
    }
    free(address);
}

int main(int argc, char **argv) {
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t length;
    if (ucp_init(&params, NULL, &context) || ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) ||
        ucp_worker_get_address(worker, &address, &length))
        return 1;
    if (argc > 1)
        connect_to(worker, argv[1]);
    else
        for (size_t i = 0; i < length; i++) printf("%02x", ((unsigned char *)address)[i]);
    ucp_worker_release_address(worker, address);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return 0;
}
