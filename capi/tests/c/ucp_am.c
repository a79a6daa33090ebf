/* Both active-message interfaces. */
#include "pair.h"

static size_t handled, fetched;

static void set_handler(unsigned id, ucp_am_recv_callback_t callback, uint32_t flags)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = id,
        .flags = flags,
        .cb = callback,
        .arg = &handled};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static ucp_request_param_t flagged(uint32_t flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

static void on_sent(void *request, ucs_status_t status)
{
    (void)request;
    OK(status);
}

static ucs_status_t on_legacy(void *arg, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    (void)flags;
    CHECK(arg == &handled);
    CHECK(!reply);
    EQUAL(length, sizes[handled]);
    CHECK(holds(data, length, handled));
    handled++;
    return UCS_OK;
}

static void legacy_messages_arrive_whole(void)
{
    OK(ucp_worker_set_am_handler(worker, 0, on_legacy, &handled, UCP_AM_FLAG_WHOLE_MSG));
    barrier();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        uint8_t *out = filled(sizes[i], i);
        ucp_dt_iov_t iov[] = {{out, sizes[i]}, {NULL, 0}};
        OK(finish(ucp_am_send_nb(peer, 0, iov, 2, ucp_dt_make_iov(), on_sent, 0)));
        free(out);
    }
    UNTIL(handled == COUNT(sizes));
}

static void on_fetched(void *request, ucs_status_t status, size_t length, void *buffer)
{
    OK(status);
    CHECK(holds(buffer, length, length));
    fetched++;
    free(buffer);
    ucp_request_free(request);
}

static void fetch(void *descriptor, size_t length)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.recv_am = on_fetched,
                                 .user_data = malloc(length)};
    CHECK(UCS_PTR_IS_PTR(ucp_am_recv_data_nbx(worker, descriptor, param.user_data, length, &param)));
}

static ucs_status_t fetch_inside(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                 const ucp_am_recv_param_t *param)
{
    CHECK(arg == &handled);
    EQUAL(header_length, 100 * handled);
    CHECK(holds(header, header_length, 3));
    EQUAL(length, sizes[handled++]);
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        fetch(data, length);
    } else {
        CHECK(holds(data, length, length));
        fetched++;
    }
    return UCS_OK;
}

static void headers_and_data_arrive_by_either_protocol(void)
{
    uint8_t *header = filled(1000, 3);
    set_handler(7, fetch_inside, 0);
    barrier();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        uint8_t *out = filled(sizes[i], sizes[i]);
        OK(finish(ucp_am_send_nbx(peer, 7, header, 100 * i, out, sizes[i], &plain)));
        free(out);
    }
    UNTIL(fetched == COUNT(sizes));
    free(header);
}

static void *kept[3];
static uint64_t kept_attr;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length, (void)length;
    kept_attr = param->recv_attr;
    kept[handled++] = data;
    return handled == 3 ? UCS_OK : UCS_INPROGRESS;
}

static void a_rendezvous_can_be_fetched_released_or_dropped(void)
{
    uint8_t *out = filled(100000, 100000);
    ucp_request_param_t param = flagged(UCP_AM_SEND_FLAG_RNDV);
    void *sends[3];
    set_handler(1, keep, 0);
    barrier();
    for (int i = 0; i < 3; i++)
        sends[i] = ucp_am_send_nbx(peer, 1, NULL, 0, out, 100000, &param);
    UNTIL(handled == 3);
    CHECK(kept_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    ucp_am_data_release(worker, kept[1]);
    fetch(kept[0], 100000);
    for (int i = 0; i < 3; i++)
        OK(finish(sends[i]));
    UNTIL(fetched);
    free(out);
}

static void eager_data_can_outlive_its_handler(void)
{
    uint8_t *out = filled(500000, 500000);
    ucp_request_param_t param = flagged(UCP_AM_SEND_FLAG_EAGER);
    set_handler(1, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    barrier();
    for (int i = 0; i < 3; i++)
        OK(finish(ucp_am_send_nbx(peer, 1, "head", 4, out, i ? 500000 : 20, &param)));
    UNTIL(handled == 3);
    EQUAL(kept_attr & (UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FLAG_DATA), UCP_AM_RECV_ATTR_FLAG_DATA);
    CHECK(holds(kept[0], 20, 500000));
    ucp_am_data_release(worker, kept[0]);
    fetch(kept[1], 500000);
    UNTIL(fetched);
    free(out);
}

static ucs_status_t answer(void *arg, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length, (void)data, (void)length;
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    void *send = ucp_tag_send_nbx(param->reply_ep, "pong", 5, 1, &plain);
    CHECK(!UCS_PTR_IS_ERR(send));
    if (send)
        ucp_request_free(send);
    return UCS_OK;
}

static void a_handler_can_reply(void)
{
    char in[5];
    ucp_request_param_t param = flagged(UCP_AM_SEND_FLAG_REPLY);
    set_handler(300, answer, 0);
    barrier();
    for (int i = 0; i < 50; i++) {
        OK(finish(ucp_am_send_nbx(peer, 300, NULL, 0, "ping", 5, &param)));
        OK(finish(ucp_tag_recv_nbx(worker, in, 5, 1, ALL_BITS, &plain)));
        CHECK(!strcmp(in, "pong"));
    }
}

static ucs_status_t measure_header(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                   const ucp_am_recv_param_t *param)
{
    (void)arg, (void)data, (void)length, (void)param;
    CHECK(holds(header, header_length, 5));
    handled = header_length;
    return UCS_OK;
}

static void the_largest_header_arrives(void)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(worker, &attr));
    CHECK(attr.max_am_header >= 7000 && attr.max_am_header < 1 << 30);
    uint8_t *header = filled(attr.max_am_header, 5);
    set_handler(2, measure_header, 0);
    barrier();
    OK(finish(ucp_am_send_nbx(peer, 2, header, attr.max_am_header, "x", 1, &plain)));
    UNTIL(handled);
    EQUAL(handled, attr.max_am_header);
    free(header);
}

#define TURNS 300
static void *retained[TURNS];

static size_t length_in_turn(size_t turn)
{
    return turn % 7 == 6 ? 100 : 1 + turn % 48;
}

static ucs_status_t on_turn(void *arg, const void *header, size_t header_length, void *data, size_t length,
                            const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header;
    EQUAL(header_length, 0);
    EQUAL(length, length_in_turn(handled));
    CHECK(holds(data, length, handled));
    EQUAL(!!(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP), handled % 2);
    retained[handled] = handled % 5 ? NULL : data;
    return retained[handled++] ? UCS_INPROGRESS : UCS_OK;
}

/* Lone short messages take a path of their own. */
static void data_that_is_kept_outlives_a_dialogue(void)
{
    set_handler(1, on_turn, UCP_AM_FLAG_PERSISTENT_DATA);
    barrier();
    for (size_t turn = 0; turn < TURNS; turn++) {
        uint8_t *out = filled(length_in_turn(turn), turn);
        ucp_request_param_t param = flagged(turn % 2 ? UCP_AM_SEND_FLAG_REPLY : 0);
        UNTIL(handled >= turn + rank);
        OK(finish(ucp_am_send_nbx(peer, 1, NULL, 0, out, length_in_turn(turn), &param)));
        free(out);
    }
    UNTIL(handled == TURNS);
    for (size_t turn = 0; turn < TURNS; turn += 5) {
        CHECK(holds(retained[turn], length_in_turn(turn), turn));
        ucp_am_data_release(worker, retained[turn]);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(legacy_messages_arrive_whole),
        CASE(headers_and_data_arrive_by_either_protocol),
        CASE(a_rendezvous_can_be_fetched_released_or_dropped),
        CASE(eager_data_can_outlive_its_handler),
        CASE(a_handler_can_reply),
        CASE(data_that_is_kept_outlives_a_dialogue),
        CASE(the_largest_header_arrives),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
