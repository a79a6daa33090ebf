/* Refusals, closes, arming and the pairing of streams. C UCX passes these too. */
#include "pair.h"

static ucp_request_param_t flagged(uint32_t flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

static ucs_status_t refuse(void *arg, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header_length, (void)data, (void)length;
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    return *(const ucs_status_t *)header;
}

static void a_refused_send_ends_with_the_handlers_status(void)
{
    static const ucs_status_t statuses[] = {UCS_ERR_NO_MEMORY, UCS_OK, UCS_ERR_REJECTED, UCS_ERR_EXCEEDS_LIMIT};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 1, .cb = refuse};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    barrier();
    uint8_t *out = filled(300000, 1);
    ucp_request_param_t rendezvous = flagged(UCP_AM_SEND_FLAG_RNDV);
    for (size_t i = 0; i < COUNT(statuses); i++)
        EQUAL(finish(ucp_am_send_nbx(peer, 1, &statuses[i], sizeof *statuses, out, 300000, &rendezvous)), statuses[i]);
    EQUAL(finish(ucp_am_send_nbx(peer, 2, NULL, 0, out, 300000, &rendezvous)), UCS_ERR_INVALID_PARAM);
    free(out);
    exchange(peer, 8);
}

static void read_all(ucp_ep_h ep, const char *expected)
{
    char in[8] = "";
    size_t length;
    ucp_request_param_t all = flagged(UCP_STREAM_RECV_FLAG_WAITALL);
    OK(finish(ucp_stream_recv_nbx(ep, in, strlen(expected), &length, &all)));
    CHECK(!strcmp(in, expected));
}

static void write_all(ucp_ep_h ep, const char *text)
{
    OK(finish(ucp_stream_send_nbx(ep, text, strlen(text), &plain)));
}

static void each_pair_of_endpoints_has_its_own_stream(void)
{
    ucp_ep_h second = connect_to(peer_address), third = connect_to(peer_address);
    if (rank) {
        write_all(third, "third");
        write_all(second, "second");
        write_all(peer, "first");
    } else {
        read_all(peer, "first");
        read_all(third, "third");
        ucp_stream_poll_ep_t ready[3];
        ssize_t count;
        UNTIL((count = ucp_stream_worker_poll(worker, ready, COUNT(ready), 0)));
        CHECK(count == 1 && ready[0].ep == second);
        read_all(second, "second");
    }
    barrier();
    finish(ucp_ep_close_nbx(second, &plain));
    write_all(third, "again");
    read_all(third, "again");
    barrier();
    finish(ucp_ep_close_nbx(third, &plain));
}

static void endpoints_to_self_can_be_crossed(void)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS,
                              .address = address,
                              .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h ends[2];
    for (size_t i = 0; i < COUNT(ends); i++)
        OK(ucp_ep_create(worker, &params, &ends[i]));
    ucp_worker_release_address(worker, address);
    write_all(ends[0], "forth");
    write_all(ends[1], "back");
    read_all(ends[1], "forth");
    read_all(ends[0], "back");
    for (size_t i = 0; i < COUNT(ends); i++)
        finish(ucp_ep_close_nbx(ends[i], &plain));
}

static void a_close_does_not_wait_for_a_receive(void)
{
    uint8_t *out = filled(3000000, 1);
    exchange(peer, 8);
    if (rank) {
        void *send = ucp_tag_send_nbx(peer, out, 3000000, 5, &plain);
        OK(finish(ucp_ep_close_nbx(peer, &plain)));
        ucp_request_free(send);
    }
    barrier();
    /* C UCX never frees that send's request. */
    _exit(0);
}

static void a_call_after_arming_wakes_the_sleeper(void)
{
    uint8_t *bytes = rank ? filled(3000000, 1) : calloc(3000000, 1);
    if (!rank) {
        OK(finish(ucp_tag_recv_nbx(worker, bytes, 3000000, 5, ALL_BITS, &plain)));
        CHECK(holds(bytes, 3000000, 1));
        return free(bytes);
    }
    struct pollfd descriptor = {.events = POLLIN};
    OK(ucp_worker_get_efd(worker, &descriptor.fd));
    UNTIL(ucp_worker_arm(worker) == UCS_OK);
    void *send = ucp_tag_send_nbx(peer, bytes, 3000000, 5, &plain);
    while (ucp_request_check_status(send) == UCS_INPROGRESS) {
        EQUAL(poll(&descriptor, 1, -1), 1);
        while (ucp_worker_progress(worker) || ucp_worker_arm(worker) != UCS_OK) {
        }
    }
    OK(finish(send));
    free(bytes);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_refused_send_ends_with_the_handlers_status),
        CASE(each_pair_of_endpoints_has_its_own_stream),
        CASE(endpoints_to_self_can_be_crossed),
        CASE(a_close_does_not_wait_for_a_receive),
        CASE(a_call_after_arming_wakes_the_sleeper),
    };
    features |= UCP_FEATURE_WAKEUP;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
