/* Configuration, queries and printed information. */
#include "pair.h"

static char *text;
static size_t text_length;

#define PRINTS(call, expected)                                \
    do {                                                      \
        FILE *stream = open_memstream(&text, &text_length);   \
        call;                                                 \
        fclose(stream);                                       \
        CHECK(strstr(text, expected));                        \
        free(text);                                           \
    } while (0)

static void settings_come_from_a_file_the_environment_and_calls(void)
{
    char path[] = "/tmp/ucp-settings-XXXXXX";
    const char lines[] = "# comment\n\nUCX_RNDV_THRESH=12345\nUCX_NET_DEVICES=overridden\n";
    int file = mkstemp(path);
    EQUAL(write(file, lines, sizeof lines - 1), sizeof lines - 1);
    close(file);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("APP_UCX_TLS", "self", 1);

    ucp_config_t *config;
    OK(ucp_config_read("APP", path, &config));
    unlink(path);
    PRINTS(ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG), "UCX_TLS=self\n");
    PRINTS(ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG), "UCX_NET_DEVICES=lo\n");
    PRINTS(ucp_config_print(config, stream, "A title", UCS_CONFIG_PRINT_HEADER), "A title");
    OK(ucp_config_modify(config, "TLS", "tcp"));
    OK(ucp_config_modify(config, "MAX_RMA_RAILS", "2"));
    OK(ucp_config_modify(config, "ADDRESS_VERSION", "v2"));
    EQUAL(ucp_config_modify(config, "RNDV_THRESH", "lots"), UCS_ERR_INVALID_PARAM);

    ucp_context_h second;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME,
                           .features = UCP_FEATURE_TAG,
                           .name = "second"};
    OK(ucp_init(&params, config, &second));
    ucp_config_release(config);
    PRINTS(ucp_context_print_info(second, stream), "-- tcp/lo");
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(second, &attr));
    CHECK(!strcmp(attr.name, "second"));
    CHECK(attr.memory_types & 1 << UCS_MEMORY_TYPE_HOST);
    ucp_cleanup(second);
}

static void queries_write_only_the_fields_asked_for(void)
{
    ucp_worker_attr_t attr, expected;
    memset(&attr, 0xa5, sizeof attr);
    attr.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
    memcpy(&expected, &attr, sizeof attr);
    expected.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    OK(ucp_worker_query(worker, &attr));
    CHECK(!memcmp(&attr, &expected, sizeof attr));

    ucp_lib_attr_t library = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    OK(ucp_lib_query(&library));
    EQUAL(library.max_thread_level, UCS_THREAD_MODE_MULTI);

    unsigned major, minor, release;
    char version[32];
    ucp_get_version(&major, &minor, &release);
    sprintf(version, "%u.%u.%u", major, minor, release);
    CHECK(!strcmp(version, ucp_get_version_string()));
    CHECK(strcmp(ucs_status_string(UCS_ERR_CANCELED), ucs_status_string(UCS_OK)));
}

static uint64_t worker_id(uint32_t flags)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                              .address_flags = flags};
    ucp_worker_address_attr_t address = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    OK(ucp_worker_query(worker, &attr));
    OK(ucp_worker_address_query(attr.address, &address));
    ucp_worker_release_address(worker, attr.address);
    return address.worker_uid;
}

static void an_address_names_its_worker(void)
{
    uint64_t mine = worker_id(0), theirs;
    EQUAL(worker_id(UCP_WORKER_ADDRESS_FLAG_NET_ONLY), mine);
    tell(&mine, sizeof mine);
    hear(&theirs, sizeof theirs);
    CHECK(mine != theirs);
}

static void an_endpoint_describes_itself(void)
{
    OK(ucp_ep_flush(peer));
    ucp_transport_entry_t entries[8];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {entries, 8, sizeof *entries}};
    OK(ucp_ep_query(peer, &attr));
    CHECK(attr.transports.num_entries >= 1);
    PRINTS(ucp_ep_print_info(peer, stream), entries[0].transport_name);
    PRINTS(ucp_worker_print_info(worker, stream), "worker");
    PRINTS(ucp_mem_print_info("1m", context, stream), "memory");

    ucp_ep_evaluate_perf_param_t size = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 8};
    ucp_ep_evaluate_perf_attr_t small = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, 0}, large = small;
    OK(ucp_ep_evaluate_perf(peer, &size, &small));
    size.message_size = 1 << 24;
    OK(ucp_ep_evaluate_perf(peer, &size, &large));
    CHECK(0 < small.estimated_time && small.estimated_time < large.estimated_time);
}

static void requests_keys_and_datatypes_can_be_asked_about(void)
{
    char byte;
    void *receive = ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain);
    ucp_request_attr_t request = {.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS};
    OK(ucp_request_query(receive, &request));
    EQUAL(request.status, UCS_INPROGRESS);
    ucp_request_cancel(worker, receive);
    ucp_request_free(receive);

#if UCP_API_MINOR >= 22
    ucp_dt_iov_t iov[] = {{&byte, 3}, {&byte, 4}};
    ucp_datatype_attr_t type = {.field_mask = 7, .buffer = iov, .count = 2};
    OK(ucp_dt_query(ucp_dt_make_iov(), &type));
    EQUAL(type.packed_size, 7);
    OK(ucp_dt_query(ucp_dt_make_contig(12), &type));
    EQUAL(type.packed_size, 24);

    struct window window = open_window(&byte, 1);
    int order = 1;
    OK(ucp_rkey_compare(worker, window.key, window.key, &(ucp_rkey_compare_params_t){0}, &order));
    EQUAL(order, 0);
    close_window(window);
#endif
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(settings_come_from_a_file_the_environment_and_calls),
        CASE(queries_write_only_the_fields_asked_for),
        CASE(an_address_names_its_worker),
        CASE(an_endpoint_describes_itself),
        CASE(requests_keys_and_datatypes_can_be_asked_about),
    };
    thread_mode = UCS_THREAD_MODE_SERIALIZED;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
