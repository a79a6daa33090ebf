/* What ucp.h says of ucp_request_param_t, and of each kind of message. C UCX must pass these too. */
#include "pair.h"

static const ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
static int messages;
static void *kept;

static void on_send(void *request, ucs_status_t status, void *user_data)
{
    (void)request;
    OK(status);
    ++*(int *)user_data;
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data, size_t length,
                               const ucp_am_recv_param_t *param)
{
    (void)length;
    CHECK(holds(header, header_length, 4));
    messages++;
    if (!arg)
        return UCS_OK;
    CHECK(param->recv_attr & (UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FLAG_RNDV));
    *(void **)arg = data;
    return UCS_INPROGRESS;
}

static void set_handler(unsigned id, ucp_am_recv_callback_t callback, void **keep)
{
    ucp_am_handler_param_t param = {15, id, UCP_AM_FLAG_PERSISTENT_DATA | UCP_AM_FLAG_WHOLE_MSG, callback, keep};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
    barrier();
}

static void denied_immediate_completion_gives_a_request_and_one_callback(void)
{
    int calls = 0, expected = 0;
    uint64_t word = 1;
    struct window window = open_window(NULL, 8);
    set_handler(1, on_message, NULL);
    exchange(peer, 8);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = on_send,
                                 .user_data = &calls};
#define CALLS_BACK(call)                \
    do {                                \
        void *request = call;           \
        CHECK(UCS_PTR_IS_PTR(request)); \
        OK(finish(request));            \
        EQUAL(calls, ++expected);       \
    } while (0)
    CALLS_BACK(ucp_tag_send_nbx(peer, &word, 8, 1, &param));
    CALLS_BACK(ucp_am_send_nbx(peer, 1, NULL, 0, &word, 8, &param));
    CALLS_BACK(ucp_stream_send_nbx(peer, &word, 8, &param));
    CALLS_BACK(ucp_put_nbx(peer, &word, 8, window.remote, window.key, &param));
    CALLS_BACK(ucp_get_nbx(peer, &word, 8, window.remote, window.key, &param));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = ucp_dt_make_contig(8);
    CALLS_BACK(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &word, 1, window.remote, window.key, &param));
    OK(finish(ucp_tag_recv_nbx(worker, &word, 8, 1, ALL_BITS, &plain)));
    close_window(window);
}

static void a_forced_receive_takes_what_has_arrived(void)
{
    char in[8] = "";
    size_t length = 0;
    ucp_tag_recv_info_t info;
    ucp_stream_poll_ep_t ready;
    EQUAL(returned(ucp_tag_recv_nbx(worker, in, 8, 1, ALL_BITS, &forced)), UCS_ERR_NO_RESOURCE);
    EQUAL(returned(ucp_stream_recv_nbx(peer, in, 8, &length, &forced)), UCS_ERR_NO_RESOURCE);
    barrier();
    OK(finish(ucp_tag_send_nbx(peer, "first", 6, 1, &plain)));
    OK(finish(ucp_tag_send_nbx(peer, "second", 7, 2, &plain)));
    OK(finish(ucp_stream_send_nbx(peer, "third", 6, &plain)));
    UNTIL(ucp_tag_probe_nb(worker, 2, ALL_BITS, 0, &info) && ucp_stream_worker_poll(worker, &ready, 1, 0));

    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.tag_info = &info};
    OK(returned(ucp_tag_recv_nbx(worker, in, 8, 1, ALL_BITS, &param)));
    CHECK(!strcmp(in, "first") && info.length == 6 && info.sender_tag == 1);
    OK(returned(ucp_tag_msg_recv_nbx(worker, in, 8, ucp_tag_probe_nb(worker, 2, ALL_BITS, 1, &info), &forced)));
    CHECK(!strcmp(in, "second"));
    OK(returned(ucp_stream_recv_nbx(peer, in, 8, &length, &forced)));
    CHECK(!strcmp(in, "third") && length == 6);
}

static void a_forced_send_is_done_or_not_begun(void)
{
    static char big[8 << 20];
    size_t length;
    set_handler(1, on_message, &kept);
    exchange(peer, 8);
    EQUAL(returned(ucp_tag_send_nbx(peer, big, sizeof big, 1, &forced)), UCS_ERR_NO_RESOURCE);
    EQUAL(returned(ucp_am_send_nbx(peer, 1, NULL, 0, big, sizeof big, &forced)), UCS_ERR_NO_RESOURCE);
    /* A socket need not be able to. */
    const ucp_request_param_t *mode = strstr(getenv("UCX_TLS"), "sm") ? &forced : &plain;
    OK(finish(ucp_tag_send_nbx(peer, "tag", 4, 1, mode)));
    OK(finish(ucp_am_send_nbx(peer, 1, NULL, 0, "am", 3, mode)));
    OK(finish(ucp_tag_recv_nbx(worker, big, sizeof big, 1, ALL_BITS, &plain)));
    CHECK(!strcmp(big, "tag"));
    UNTIL(messages);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.length = &length};
    OK(returned(ucp_am_recv_data_nbx(worker, kept, big, 8, &param)));
    CHECK(!strcmp(big, "am") && length == 3);
}

static void a_header_may_be_as_long_as_the_worker_says(void)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(worker, &attr));
    uint8_t *header = filled(attr.max_am_header, 4), *data = filled(1 << 20, 5);
    set_handler(UINT16_MAX, on_message, NULL);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_COPY_HEADER};
    OK(finish(ucp_am_send_nbx(peer, UINT16_MAX, header, attr.max_am_header, NULL, 0, &plain)));
    void *send = ucp_am_send_nbx(peer, UINT16_MAX, header, 100, data, 1 << 20, &param);
    memset(header, 0, 100);
    OK(finish(send));
    UNTIL(messages == 2);
    EQUAL(ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID}), UCS_ERR_INVALID_PARAM);
}

static void a_null_callback_clears_a_handler(void)
{
    set_handler(1, on_message, &kept);
    set_handler(1, NULL, NULL);
    set_handler(2, on_message, NULL);
    OK(finish(ucp_am_send_nbx(peer, 1, NULL, 0, "lost", 5, &plain)));
    OK(finish(ucp_am_send_nbx(peer, 2, NULL, 0, "seen", 5, &plain)));
    UNTIL(messages);
    CHECK(!kept);
}

static void a_released_rendezvous_completes_its_sender(void)
{
    set_handler(1, on_message, &kept);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV};
    void *send = ucp_am_send_nbx(peer, 1, NULL, 0, "data", 5, &param);
    UNTIL(kept);
    ucp_am_data_release(worker, kept);
    OK(finish(send));
}

static void a_stream_receive_reports_its_length_by_argument(void)
{
    char in[8];
    size_t length = 0, other = 77;
    ucp_stream_poll_ep_t ready;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.length = &other};
    OK(finish(ucp_stream_send_nbx(peer, "bytes", 6, &plain)));
    UNTIL(ucp_stream_worker_poll(worker, &ready, 1, 0));
    OK(returned(ucp_stream_recv_nbx(peer, in, 8, &length, &param)));
    CHECK(length == 6 && other == 77);
}

static void a_request_describes_itself(void)
{
    static char big[1 << 20];
    char text[16];
    memset(text, 'x', sizeof text);
    void *send = ucp_tag_send_sync_nbx(peer, big, sizeof big, 1, &plain);
    ucp_request_attr_t attr = {.field_mask = 15, .debug_string = text, .debug_string_size = 8};
    OK(ucp_request_query(send, &attr));
    CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST && strlen(text) < 8 && text[8] == 'x');
    attr.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING;
    EQUAL(ucp_request_query(send, &attr), UCS_ERR_INVALID_PARAM);
    barrier();
    OK(finish(ucp_tag_recv_nbx(worker, malloc(sizeof big), sizeof big, 1, ALL_BITS, &plain)));
    OK(finish(send));
}

static void hints_change_no_result(void)
{
    struct window window = open_window(NULL, 1 << 20);
    uint8_t *in = malloc(1 << 20);
    uint32_t hints[] = {UCP_OP_ATTR_FLAG_FAST_CMPL, UCP_OP_ATTR_FLAG_MULTI_SEND, UCP_OP_ATTR_FIELD_MEMH, UCP_OP_ATTR_FIELD_MEMORY_TYPE};
    for (size_t i = 0; i < COUNT(hints); i++) {
        ucp_request_param_t param = {.op_attr_mask = hints[i], .memh = window.memory, .memory_type = UCS_MEMORY_TYPE_UNKNOWN};
        memcpy(window.local, filled(1 << 20, i), 1 << 20);
        void *send = ucp_tag_send_nbx(peer, window.local, 1 << 20, 1, &param);
        OK(finish(ucp_tag_recv_nbx(worker, in, 1 << 20, 1, ALL_BITS, &plain)));
        OK(finish(send));
        CHECK(holds(in, 1 << 20, i));
    }
    close_window(window);
}

static void a_datatype_query_has_defaults(void)
{
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE};
    OK(ucp_dt_query(ucp_dt_make_contig(12), &attr));
    EQUAL(attr.packed_size, 12);
    EQUAL(ucp_dt_query(ucp_dt_make_iov(), &attr), UCS_ERR_INVALID_PARAM);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(denied_immediate_completion_gives_a_request_and_one_callback),
        CASE(a_forced_receive_takes_what_has_arrived),
        CASE(a_forced_send_is_done_or_not_begun),
        CASE(a_header_may_be_as_long_as_the_worker_says),
        CASE(a_null_callback_clears_a_handler),
        CASE(a_released_rendezvous_completes_its_sender),
        CASE(a_stream_receive_reports_its_length_by_argument),
        CASE(a_request_describes_itself),
        CASE(hints_change_no_result),
        CASE(a_datatype_query_has_defaults),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
