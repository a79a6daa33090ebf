/* Listeners, streams, closing, and a peer that is killed. */
#include "listen.h"

static size_t read_stream(ucp_ep_h ep, void *buffer, size_t capacity, uint32_t flags)
{
    size_t length;
    ucs_status_t status;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    void *request = ucp_stream_recv_nbx(ep, buffer, capacity, &length, &param);
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request) {
        UNTIL((status = ucp_stream_recv_request_test(request, &length)) != UCS_INPROGRESS);
        OK(status);
        ucp_request_free(request);
    }
    return length;
}

static void exchange_streams(ucp_ep_h ep)
{
    size_t total = 0, done = 0;
    void *sends[COUNT(sizes)];
    uint8_t *out = filled(4 << 20, 2), *in = malloc(4 << 20);
    for (size_t i = 0; i < COUNT(sizes); total += sizes[i++])
        sends[i] = ucp_stream_send_nbx(ep, out + total, sizes[i], &plain);
    EQUAL(done = read_stream(ep, in, 100000, UCP_STREAM_RECV_FLAG_WAITALL), 100000);
    while (done < total)
        done += read_stream(ep, in + done, 77777, 0);
    EQUAL(done, total);
    CHECK(holds(in, total, 2));
    for (size_t i = 0; i < COUNT(sizes); i++)
        OK(finish(sends[i]));
    free(out);
    free(in);
}

static void streams_join_endpoints_made_from_addresses(void)
{
    exchange_streams(peer);
}

static void streams_flow_through_a_listener(void)
{
    ucp_ep_h ep = establish();
    exchange_streams(ep);
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    struct sockaddr_in theirs;
    OK(ucp_ep_query(ep, &attr));
    tell(&attr.local_sockaddr, sizeof theirs);
    hear(&theirs, sizeof theirs);
    EQUAL(theirs.sin_port, ((struct sockaddr_in *)&attr.remote_sockaddr)->sin_port);
    force_close(ep);
}

static void polling_names_the_endpoint_with_data(void)
{
    ucp_stream_poll_ep_t ready[2];
    EQUAL(ucp_stream_worker_poll(worker, ready, 2, 0), 0);
    barrier();
    OK(finish(ucp_stream_send_nbx(peer, "hello", 6, &plain)));
    UNTIL(ucp_stream_worker_poll(worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == peer);
    size_t length;
    char *data = ucp_stream_recv_data_nb(peer, &length);
    CHECK(UCS_PTR_IS_PTR(data));
    EQUAL(length, 6);
    CHECK(!strcmp(data, "hello"));
    ucp_stream_data_release(peer, data);
    CHECK(!ucp_stream_recv_data_nb(peer, &length));
}

static void a_stream_receive_takes_whole_elements(void)
{
    char in[16];
    size_t length = 0;
    ucp_stream_poll_ep_t ready;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(4)};
    OK(finish(ucp_stream_send_nbx(peer, "abcdef", 6, &plain)));
    UNTIL(ucp_stream_worker_poll(worker, &ready, 1, 0) == 1);
    void *request = ucp_stream_recv_nbx(peer, in, 4, &length, &param);
    barrier();
    OK(finish(ucp_stream_send_nbx(peer, "gh", 2, &plain)));
    if (request) {
        UNTIL(ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
        ucp_request_free(request);
    }
    CHECK(length == 4 || length == 8);
    if (length == 4)
        read_stream(peer, in + 4, 4, UCP_STREAM_RECV_FLAG_WAITALL);
    CHECK(!memcmp(in, "abcdefgh", 8));
}

static void the_legacy_handler_gets_an_endpoint(void)
{
    ucp_listener_h listener = rank ? NULL : listen_with(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    if (rank)
        accepted = dial();
    UNTIL(accepted);
    exchange_streams(accepted);
    barrier();
    if (listener) {
        finish(ucp_ep_close_nb(accepted, UCP_EP_CLOSE_MODE_FLUSH));
        ucp_listener_destroy(listener);
    }
    barrier();
    if (rank)
        force_close(accepted);
}

static void a_rejected_client_is_told(void)
{
    if (rank) {
        ucp_ep_h ep = dial();
        UNTIL(failures);
        EQUAL(failure, UCS_ERR_REJECTED);
        force_close(ep);
        barrier();
    } else {
        ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        UNTIL(incoming);
        OK(ucp_listener_reject(listener, incoming));
        barrier();
        ucp_listener_destroy(listener);
    }
}

static void a_close_delivers_what_was_sent_and_tells_the_peer(void)
{
    ucp_ep_h ep = establish();
    uint8_t *bytes = filled(1000, rank);
    barrier();
    if (rank) {
        for (int i = 0; i < 300; i++) {
            void *send = ucp_tag_send_nbx(ep, bytes, 1000, i, &plain);
            if (UCS_PTR_IS_PTR(send))
                ucp_request_free(send);
        }
        OK(finish(ucp_ep_close_nbx(ep, &plain)));
        EQUAL(failures, 0);
    } else {
        for (int i = 0; i < 300; i++)
            OK(finish(ucp_tag_recv_nbx(worker, bytes, 1000, i, ALL_BITS, &plain)));
        CHECK(holds(bytes, 1000, 1));
        UNTIL(failures);
        EQUAL(failure, UCS_ERR_CONNECTION_RESET);
        force_close(ep);
    }
    free(bytes);
}

static void a_killed_peer_ends_its_operations(void)
{
    ucp_ep_h ep = establish();
    exchange_streams(ep);
    char byte, *big = calloc(8 << 20, 1);
    size_t length;
    if (rank) {
        hear(&byte, 1);
        raise(SIGKILL);
    }
    void *send = ucp_tag_send_sync_nbx(ep, big, 8 << 20, 1, &plain);
    void *read = ucp_stream_recv_nbx(ep, &byte, 1, &length, &plain);
    void *receive = ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain);
    tell("", 1);
    CHECK(finish(send) < 0);
    UNTIL(failures);
    CHECK(failure == UCS_ERR_CONNECTION_RESET || failure == UCS_ERR_ENDPOINT_TIMEOUT);
    CHECK(finish(ucp_tag_send_nbx(ep, big, 8, 1, &plain)) < 0);
    force_close(ep);
    CHECK(finish(read) < 0);
    EQUAL(ucp_request_check_status(receive), UCS_INPROGRESS); /* it belongs to no peer */
    ucp_request_cancel(worker, receive);
    EQUAL(finish(receive), UCS_ERR_CANCELED);
    free(big);
    peer = NULL;
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(streams_join_endpoints_made_from_addresses),
        CASE(streams_flow_through_a_listener),
        CASE(polling_names_the_endpoint_with_data),
        CASE(a_stream_receive_takes_whole_elements),
        CASE(the_legacy_handler_gets_an_endpoint),
        CASE(a_rejected_client_is_told),
        CASE(a_close_delivers_what_was_sent_and_tells_the_peer),
        CASE(a_killed_peer_ends_its_operations),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
