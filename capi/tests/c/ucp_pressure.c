/* Strangers, crowds, odd lengths and full queues. These are rucx's promises, not the API's. */
#include "listen.h"
#include <sys/resource.h>

static const size_t edges[] = {1, 56, 57, 1024, 8192, 8193, 65536, 65537, 300000, 1 << 20};

static void strangers_at_a_listener_do_no_harm(void)
{
    static const char *const greetings[] = {"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "\xff\xff\xff\xff\xff\xff\xff\xff", ""};
    if (!rank) {
        ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        exchange(peer, 70000);
        barrier();
        CHECK(!incoming);
        barrier();
        UNTIL(incoming);
        ucp_ep_h ep = create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = incoming});
        exchange(ep, 70000);
        barrier();
        ucp_listener_destroy(listener);
        return;
    }
    struct sockaddr_in server;
    int strangers[COUNT(greetings) + 1];
    uint8_t *noise = filled(5000, 9), byte;
    hear(&server, sizeof server);
    for (size_t i = 0; i < COUNT(strangers); i++) {
        OK(connect(strangers[i] = socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&server, sizeof server));
        if (i < COUNT(greetings))
            send(strangers[i], greetings[i], strlen(greetings[i]), MSG_NOSIGNAL);
        if (i != 2) /* that one stays silent */
            send(strangers[i], noise, 5000, MSG_NOSIGNAL);
    }
    exchange(peer, 70000);
    for (size_t i = 0; i < COUNT(strangers); i++)
        for (ssize_t got = 1; i != 2 && (got > 0 || (got < 0 && errno == EAGAIN)); step())
            got = recv(strangers[i], &byte, 1, MSG_DONTWAIT);
    barrier();
    barrier();
    exchange(dial_to(&server, sizeof server), 70000);
    barrier();
}

static void every_size_can_be_sent_straight_after_connecting(void)
{
    void *sends[COUNT(edges)];
    uint8_t *out = filled(1 << 20, 4), *in = malloc(1 << 20);
    ucp_ep_h ep = establish();
    for (size_t i = 0; i < COUNT(edges); i++)
        sends[i] = ucp_tag_send_nbx(ep, out, edges[i], i, &plain);
    for (size_t i = 0; i < COUNT(edges); i++) {
        ucp_tag_recv_info_t info;
        UNTIL(ucp_tag_probe_nb(worker, 0, 0, 0, &info));
        EQUAL(info.sender_tag, i);
        OK(finish(ucp_tag_recv_nbx(worker, in, edges[i], 0, 0, &plain)));
        CHECK(holds(in, edges[i], 4));
    }
    for (size_t i = 0; i < COUNT(edges); i++)
        OK(finish(sends[i]));
}

static int welcomed;

static void accept_every_second(ucp_conn_request_h request, void *listener)
{
    if (welcomed++ % 2)
        OK(ucp_listener_reject(*(ucp_listener_h *)listener, request));
    else
        create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
}

static void a_crowd_is_accepted_or_told_why_not(void)
{
    enum { CLIENTS = 100 };
    char seen[CLIENTS] = "";
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (rank) {
        static int numbers[CLIENTS];
        void *sends[CLIENTS];
        int delivered = 0;
        hear(&server, sizeof server);
        for (int i = 0; i < CLIENTS; i++) {
            numbers[i] = i;
            sends[i] = ucp_tag_send_sync_nbx(dial_to(&server, sizeof server), &numbers[i], sizeof i, 0, &plain);
        }
        for (int i = 0; i < CLIENTS; i++) {
            ucs_status_t status = finish(sends[i]);
            CHECK(status == UCS_OK || status == UCS_ERR_REJECTED);
            delivered += status == UCS_OK;
        }
        EQUAL(delivered, CLIENTS / 2);
        barrier();
        return;
    }
    ucp_listener_h listener;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = {(struct sockaddr *)&server, sizeof server},
                                    .conn_handler = {accept_every_second, &listener}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_create(worker, &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    tell(&attr.sockaddr, sizeof server);
    for (int i = 0, number; i < CLIENTS / 2; i++) {
        OK(finish(ucp_tag_recv_nbx(worker, &number, sizeof number, 0, 0, &plain)));
        EQUAL(seen[number]++, 0);
    }
    barrier();
    ucp_listener_destroy(listener);
}

static void truncation_has_one_rule_at_every_size(void)
{
    uint8_t *out = filled(1 << 20, 5), *in = malloc((1 << 20) + 2);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    for (size_t i = 0; i < COUNT(edges); i++)
        for (int way = 0; way < 6; way++) {
            size_t length = edges[i], room = (size_t[]){0, length - 1, length + 1}[way % 3];
            ucp_tag_recv_info_t info;
            memset(in, 0, length + 2);
            void *receive = way < 3 ? ucp_tag_recv_nbx(worker, in, room, 0, 0, &param) : NULL;
            barrier();
            void *send = ucp_tag_send_nbx(peer, out, length, way, &plain);
            if (!receive) {
                UNTIL(ucp_tag_probe_nb(worker, 0, 0, 0, &info));
                receive = ucp_tag_recv_nbx(worker, in, room, 0, 0, &param);
            }
            UNTIL(ucp_tag_recv_request_test(receive, &info) != UCS_INPROGRESS);
            EQUAL(finish(receive), room < length ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
            EQUAL(info.sender_tag, way);
            EQUAL(info.length, length);
            EQUAL(in[room], 0);
            CHECK(holds(in, room < length ? room : length, 5));
            OK(finish(send));
        }
}

static ucs_status_t count_empty(void *count, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    (void)data, (void)reply, (void)flags;
    *(int *)count += !length;
    return UCS_OK;
}

static void every_operation_takes_a_length_of_zero(void)
{
    int handled = 0;
    char byte;
    size_t length = 1;
    OK(ucp_worker_set_am_handler(worker, 0, count_empty, &handled, 0));
    struct window w = open_window(NULL, 0);
    OK(finish(ucp_put_nbx(peer, NULL, 0, w.remote, w.key, &plain)));
    OK(finish(ucp_get_nbx(peer, NULL, 0, w.remote, w.key, &plain)));
    OK(finish(ucp_am_send_nbx(peer, 0, NULL, 0, NULL, 0, &plain)));
    OK(finish(ucp_stream_send_nbx(peer, NULL, 0, &plain)));
    OK(finish(ucp_stream_recv_nbx(peer, NULL, 0, &length, &plain)));
    void *empty = ucp_tag_send_sync_nbx(peer, NULL, 0, 0, &plain);
    OK(finish(ucp_tag_send_nbx(peer, "x", 1, 0, &plain)));
    OK(finish(ucp_tag_recv_nbx(worker, NULL, 0, 0, 0, &plain))); /* it would truncate the second */
    OK(finish(ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain)));
    OK(finish(empty));
    UNTIL(handled);
    close_window(w);
}

static long peak_kib(void)
{
    struct rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    return usage.ru_maxrss;
}

static void unexpected_messages_stay_within_the_budget(void)
{
    enum { MESSAGES = 20000, LENGTH = 4000 }; /* 80 MB, against a budget of 4 MiB */
    static void *sends[MESSAGES];
    uint8_t *bytes = filled(LENGTH, rank);
    long before = peak_kib();
    for (int i = 0; rank && i < MESSAGES; i++)
        sends[i] = ucp_tag_send_nbx(peer, bytes, LENGTH, i, &plain);
    for (int i = MESSAGES; i--;) {
        OK(finish(rank ? sends[i] : ucp_tag_recv_nbx(worker, bytes, LENGTH, i, ALL_BITS, &plain)));
        CHECK(i % 100 || holds(bytes, LENGTH, 1));
    }
    CHECK(rank || peak_kib() - before < 24 << 10);
}

enum { REPLIES = 3000 };

static ucs_status_t reply_and_close(void *done, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    static uint64_t numbers[REPLIES][100];
    (void)data, (void)length, (void)flags;
    for (int i = 0; i < REPLIES; i++) {
        numbers[i][0] = i;
        void *send = ucp_tag_send_nbx(reply, numbers[i], sizeof numbers[i], 0, &plain);
        if (UCS_PTR_IS_PTR(send))
            ucp_request_free(send);
    }
    *(void **)done = ucp_ep_close_nbx(reply, &plain);
    peer = NULL;
    return UCS_OK;
}

static void a_handler_can_overfill_the_queue_and_close(void)
{
    void *closing = NULL;
    OK(ucp_worker_set_am_handler(worker, 0, reply_and_close, &closing, 0));
    barrier();
    if (rank) {
        UNTIL(!peer);
        OK(finish(closing));
    } else {
        OK(finish(ucp_am_send_nb(peer, 0, "", 1, ucp_dt_make_contig(1), NULL, UCP_AM_SEND_REPLY)));
        for (uint64_t i = 0, in[100]; i < REPLIES; i++) {
            OK(finish(ucp_tag_recv_nbx(worker, in, sizeof in, 0, 0, &plain)));
            EQUAL(in[0], i);
        }
    }
    barrier();
    peer = connect_to(peer_address);
    exchange(peer, 8);
}

static void a_refused_connection_is_not_connected(void)
{
    EQUAL(refusal(), UCS_ERR_NOT_CONNECTED);
}

static void a_close_waits_for_a_server_that_accepts_late(void)
{
    enum { LENGTH = 3000000 };
    uint8_t *bytes = rank ? filled(LENGTH, 1) : calloc(LENGTH, 1);
    if (rank) {
        ucp_ep_h ep = dial();
        void *send = ucp_tag_send_nbx(ep, bytes, LENGTH, 5, &plain), *close = ucp_ep_close_nbx(ep, &plain);
        /* Longer than a close waits for a receive. */
        for (int i = 0; i < 300; i++, usleep(1000))
            step();
        barrier();
        OK(finish(close));
        OK(finish(send));
    } else {
        ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        void *receive = ucp_tag_recv_nbx(worker, bytes, LENGTH, 5, ALL_BITS, &plain);
        barrier();
        UNTIL(incoming);
        ucp_ep_h ep = create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = incoming});
        OK(finish(receive));
        CHECK(holds(bytes, LENGTH, 1));
        finish(ucp_ep_close_nbx(ep, &plain));
        ucp_listener_destroy(listener);
    }
    free(bytes);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_refused_connection_is_not_connected),
        CASE(strangers_at_a_listener_do_no_harm),
        CASE(every_size_can_be_sent_straight_after_connecting),
        CASE(a_crowd_is_accepted_or_told_why_not),
        CASE(a_close_waits_for_a_server_that_accepts_late),
        CASE(truncation_has_one_rule_at_every_size),
        CASE(every_operation_takes_a_length_of_zero),
        CASE(unexpected_messages_stay_within_the_budget),
        CASE(a_handler_can_overfill_the_queue_and_close),
    };
    setenv("RUCX_UNEXPECTED_BUDGET", "4M", 1);
    return run_pairs(cases, COUNT(cases), argc, argv);
}
