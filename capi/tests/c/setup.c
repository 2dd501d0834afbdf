/* Settings, queries, and the structures of older releases. */
#include <stddef.h>

#include "harness.h"

/* What `call` prints to `stream`. */
#define PRINTED(call)                                                                              \
    ({                                                                                             \
        char *text;                                                                                \
        size_t length;                                                                             \
        FILE *stream = open_memstream(&text, &length);                                             \
        call;                                                                                      \
        fclose(stream);                                                                            \
        text;                                                                                      \
    })
/* A structure that ends before `field`, where touching more is a crash. */
#define BEFORE(field, type, ...) ((type *)cut_short(&(type){__VA_ARGS__}, offsetof(type, field)))

TEST(setup_version_is_at_least_that_of_the_headers) {
    unsigned major, minor, release;
    ucp_lib_attr_t attr = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    ucp_get_version(&major, &minor, &release);
    char text[32];
    snprintf(text, sizeof text, "%u.%u.%u", major, minor, release);
    CHECK(major == UCP_API_MAJOR && minor >= UCP_API_MINOR && !strcmp(ucp_get_version_string(), text));
    OK(ucp_lib_query(&attr));
    EQUAL(attr.max_thread_level, UCS_THREAD_MODE_MULTI);
}

TEST(setup_settings_come_from_a_prefix_or_a_call) {
    ucp_config_t *config;
    ucp_context_h context;
    setenv("MINE_UCX_TLS", "self", true);
    OK(ucp_config_read("MINE", NULL, &config));
    CHECK(strstr(PRINTED(ucp_config_print(config, stream, "title", UCS_CONFIG_PRINT_CONFIG)), "UCX_TLS=self\n"));
    OK(ucp_config_modify(config, "TLS", "tcp"));
    OK(ucp_config_modify(config, "MAX_RNDV_RAILS", "1"));
    EQUAL(ucp_config_modify(config, "RNDV_THRESH", "plenty"), UCS_ERR_INVALID_PARAM);
    OK(ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, config, &context));
    ucp_config_release(config);
    char *info = PRINTED(ucp_context_print_info(context, stream));
    CHECK(strstr(info, " tcp/") && !strstr(info, "/memory"));
}

/* What ucp_init logs for a program that was built with the headers of UCX 1.`minor`. */
static char *logged_for(unsigned minor) {
    FILE *log = tmpfile();
    char *text = calloc(1, 4096);
    int original = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    ucs_status_t status = ucp_init_version(1, minor, &(ucp_params_t){0}, NULL, &a.context);
    dup2(original, STDERR_FILENO);
    CHECK(status == UCS_OK && pread(fileno(log), text, 4095, 0) >= 0);
    return text;
}

RUCX_TEST(setup_only_a_program_for_a_later_release_gets_a_warning) {
    CHECK(!strstr(logged_for(23), "built for UCX"));
    CHECK(strstr(logged_for(24), "built for UCX 1.24"));
}

TEST(setup_settings_that_only_tune_ucx_are_read_back) {
    ucp_config_t *config;
    setenv("UCX_SEG_SIZE", "2M", true);
    setenv("UCX_SECRET", "sesame", true);
    OK(ucp_config_read(NULL, NULL, &config));
    CHECK(strstr(PRINTED(ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG)), "\nUCX_SEG_SIZE=2M\n"));
    OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
    OK(ucp_config_modify(config, "RNDV_SCHEME", "get_zcopy"));
    OK(ucp_config_modify(config, "ZCOPY_THRESH", "-1"));
    OK(ucp_config_modify(config, "BCOPY_THRESH", "auto"));
    EQUAL(ucp_config_modify(config, "SEG_SIZE", "plenty"), UCS_ERR_INVALID_PARAM);
    char *all = PRINTED(ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG));
    CHECK(strstr(all, "\nUCX_SEG_SIZE=3M\n") && strstr(all, "\nUCX_RNDV_SCHEME=get_zcopy\n"));
    CHECK(!strstr(all, "SEG_SIZE=2M") && !strstr(all, "sesame"));
}

TEST(setup_resources_are_printed_as_open_mpi_reads_them) {
    setenv("UCX_TLS", "posix,self", true);
    open_side(&a, NULL, NULL);
    char *info = PRINTED(ucp_context_print_info(a.context, stream)), transport[64], device[64];
    int found = 0;
    for (char *line = strtok(info, "\n"); line; line = strtok(NULL, "\n"))
        if (sscanf(line, "# resource %*d : md %*d dev %*d flags -- %63[^/ \n\r]/%63[^/ \n\r]", transport, device) == 2)
            found += (!strcmp(transport, "posix") || !strcmp(transport, "self")) && !strcmp(device, "memory");
    EQUAL(found, 2);
}

TEST(setup_queries_describe_each_object) {
    open_side(&a, &(ucp_params_t){.field_mask = UCP_PARAM_FIELD_NAME, .name = "ours"},
              &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_NAME,
                                     .name = "a name that is longer than the thirty-one bytes"});
    pair();
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(a.context, &context));
    CHECK(!strcmp(context.name, "ours") && context.memory_types == UCS_BIT(UCS_MEMORY_TYPE_HOST));

    ucp_worker_attr_t worker = {.field_mask = UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(a.worker, &worker));
    EQUAL(strlen(worker.name), UCP_ENTITY_NAME_MAX - 1);
    ucp_worker_address_attr_t address = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    OK(ucp_worker_address_query(cut_short(worker.address, worker.address_length), &address));
    CHECK(address.worker_uid != 0);

    ucp_transport_entry_t entries[8];
    ucp_ep_attr_t ep = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS | UCP_EP_ATTR_FIELD_USER_DATA,
                        .transports = {entries, 8, sizeof *entries}};
    OK(ucp_ep_query(a.ep, &ep));
    CHECK(ep.user_data == &a && ep.transports.num_entries > 0 && strlen(entries[0].device_name) > 0);
    CHECK(strstr(PRINTED(ucp_ep_print_info(a.ep, stream)), entries[0].transport_name));
    CHECK(strstr(PRINTED(ucp_worker_print_info(a.worker, stream)), "# UCP worker '"));
    CHECK(strstr(PRINTED(ucp_mem_print_info("4k", a.context, stream)), "allocated 4K"));
    ep.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR;
    EQUAL(ucp_ep_query(a.ep, &ep), UCS_ERR_NOT_CONNECTED);

    ucp_ep_evaluate_perf_attr_t small = {.field_mask = 1}, large = small;
    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){1, 8}, &small));
    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){1, LARGE}, &large));
    CHECK(0 < small.estimated_time && small.estimated_time < large.estimated_time);
}

RUCX_TEST(setup_fields_outside_the_mask_are_never_touched) {
    OK(ucp_init_version(1, 13, BEFORE(request_size, ucp_params_t, .field_mask = UCP_PARAM_FIELD_FEATURES,
                                      .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA), NULL, &a.context));
    OK(ucp_context_query(a.context, BEFORE(thread_mode, ucp_context_attr_t, .field_mask = UCP_ATTR_FIELD_REQUEST_SIZE)));
    OK(ucp_worker_create(a.context, BEFORE(thread_mode, ucp_worker_params_t, 0), &a.worker));
    ucp_worker_attr_t *attr = BEFORE(max_am_header, ucp_worker_attr_t, .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS);
    OK(ucp_worker_query(a.worker, attr));
    OK(ucp_ep_create(a.worker, BEFORE(err_mode, ucp_ep_params_t, .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                      .address = attr->address), &a.ep));
    OK(ucp_ep_query(a.ep, BEFORE(local_sockaddr, ucp_ep_attr_t, .field_mask = UCP_EP_ATTR_FIELD_NAME)));
    char buffer[4];
    OK(ucp_mem_map(a.context, BEFORE(flags, ucp_mem_map_params_t, .field_mask = 3, .address = buffer, .length = 4),
                   &(ucp_mem_h){0}));
    ucp_request_param_t *param = BEFORE(request, ucp_request_param_t, 0);
    void *receive = ucp_tag_recv_nbx(a.worker, buffer, 4, 0, 0, param);
    OK(finish(ucp_tag_send_nbx(a.ep, "old", 4, 0, param)));
    OK(finish(receive));
    OK(finish(ucp_ep_close_nbx(a.ep, param)));
}

RUCX_TEST(setup_address_or_key_of_ucx_itself_is_refused) {
    pair();
    /* How UCX starts an address, and a key. */
    const char foreign[16] = {0x20, 1, 2, 3, 4, 5, 6, 7, 8};
    EQUAL(make_ep(&b, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)foreign}, 0),
          UCS_ERR_INVALID_ADDR);
    EQUAL(ucp_ep_rkey_unpack(a.ep, foreign, &(ucp_rkey_h){0}), UCS_ERR_INVALID_ADDR);
}
