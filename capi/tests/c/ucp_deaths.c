/* Peers that die, stop, restart or leave, and cancelling. These are rucx's promises, not the API's. */
#include "pair.h"
#include <sys/prctl.h>

#define LARGE (8 << 20)

/* Runs `body` in a third process, with a worker of its own and `peer` leading to the other rank. */
static pid_t spawn(void (*body)(void))
{
    pid_t child = fork();
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_worker();
    peer = connect_to(peer_address);
    body();
    _exit(0);
}

static void reap(pid_t child, int expected)
{
    int status;
    UNTIL(waitpid(child, &status, WNOHANG) == child);
    EQUAL(status, expected);
}

static ucp_tag_t flood_tag;

static void flood(void)
{
    uint8_t *out = filled(sizes[COUNT(sizes) - 1], 0);
    for (size_t i = 0;; i++)
        OK(finish(ucp_tag_send_sync_nbx(peer, out, sizes[i % COUNT(sizes)], flood_tag, &plain)));
}

/* Receives `count` of a flood's messages, and checks them. */
static void take(ucp_tag_t tag, int count)
{
    static uint8_t in[4 << 20];
    for (ucp_tag_recv_info_t info; count--;) {
        UNTIL(ucp_tag_probe_nb(worker, tag, ALL_BITS, 0, &info));
        OK(finish(ucp_tag_recv_nbx(worker, in, sizeof in, tag, ALL_BITS, &plain)));
        CHECK(holds(in, info.length, 0));
    }
}

static void a_stopped_or_dead_client_holds_up_nobody(void)
{
    pid_t clients[4];
    if (rank) {
        for (flood_tag = 0; flood_tag < 3; flood_tag++)
            clients[flood_tag] = spawn(flood);
        barrier();
        kill(clients[0], SIGSTOP);
        kill(clients[1], SIGKILL);
        clients[3] = spawn(flood);
        barrier();
        barrier();
        for (int i = 0; i < 4; i++) {
            kill(clients[i], SIGKILL);
            reap(clients[i], SIGKILL);
        }
        return;
    }
    for (int tag = 0; tag < 3; tag++)
        take(tag, 3 + tag);
    /* These two may be in mid-message when the signals come. */
    void *stopped = ucp_tag_recv_nbx(worker, malloc(LARGE), LARGE, 0, ALL_BITS, &plain);
    void *dead = ucp_tag_recv_nbx(worker, malloc(LARGE), LARGE, 1, ALL_BITS, &plain);
    barrier();
    barrier();
    take(2, 20);
    take(3, 20);
    barrier();
    for (int i = 0; i < 2; i++) {
        void *receive = i ? stopped : dead;
        if (UCS_PTR_IS_PTR(receive))
            ucp_request_cancel(worker, receive);
        finish(receive); /* any outcome will do, but there must be one */
    }
}

static void a_sender_killed_after_announcing_fails_that_receive_alone(void)
{
    char byte, *big = calloc(LARGE, 1);
    exchange(peer, 8);
    if (rank) {
        CHECK(UCS_PTR_IS_PTR(ucp_tag_send_nbx(peer, big, LARGE, 1, &plain)));
        hear(&byte, 1);
        raise(SIGKILL);
    }
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    void *other = ucp_tag_recv_nbx(worker, &byte, 1, 2, ALL_BITS, &plain);
    UNTIL((message = ucp_tag_probe_nb(worker, 1, ALL_BITS, 1, &info)));
    tell("", 1);
    UNTIL(failures);
    EQUAL(finish(ucp_tag_msg_recv_nbx(worker, big, LARGE, message, &plain)), UCS_ERR_CONNECTION_RESET);
    EQUAL(ucp_request_check_status(other), UCS_INPROGRESS);
    EQUAL(failures, 1);
    force_close(peer);
    peer = NULL;
}

static void old_handles_never_reach_a_restarted_peer(void)
{
    static uint64_t word;
    uint64_t ones = ~0ull;
    for (int life = 0; life < 10; life++) {
        struct window old = open_window(&word, 8);
        ucp_ep_h stale = peer;
        barrier();
        if (rank) {
            ucp_rkey_destroy(old.key);
            ucp_worker_destroy(worker);
            OK(ucp_mem_unmap(context, old.memory));
            ucp_cleanup(context);
            start();
        } else {
            OK(ucp_mem_unmap(context, old.memory));
            swap_addresses();
        }
        struct window fresh = open_window(&word, 8);
        if (!rank) {
            CHECK(finish(ucp_put_nbx(stale, &ones, 8, old.remote, old.key, &plain)) < 0 || ucp_ep_flush(stale) < 0);
            CHECK(finish(ucp_put_nbx(peer, &ones, 8, old.remote, old.key, &plain)) < 0 || ucp_ep_flush(peer) < 0);
            ucp_rkey_destroy(old.key);
            force_close(stale);
        }
        exchange(peer, 8);
        close_window(fresh);
        EQUAL(word, 0);
    }
}

static void what_was_sent_before_a_close_survives_the_exit(void)
{
    char byte;
    uint8_t *bytes = filled(40, rank);
    exchange(peer, 8);
    OK(finish(ucp_tag_send_nbx(peer, "never read", 10, 5000, &plain)));
    barrier();
    if (rank) {
        for (int i = 0; i < 1000; i++) {
            void *send = ucp_tag_send_nbx(peer, bytes, 40, i, &plain);
            if (UCS_PTR_IS_PTR(send))
                ucp_request_free(send);
        }
        OK(finish(ucp_ep_close_nbx(peer, &plain)));
        _exit(0);
    }
    /* It starts late: once the sender has gone, or has had time to fill every queue. */
    poll(&(struct pollfd){side_channel, POLLIN, 0}, 1, 200);
    for (int i = 0; i < 1000; i++) {
        OK(finish(ucp_tag_recv_nbx(worker, bytes, 40, i, ALL_BITS, &plain)));
        CHECK(holds(bytes, 40, 1));
    }
    UNTIL(recv(side_channel, &byte, 1, MSG_DONTWAIT) == 0);
    UNTIL(failures);
    force_close(peer);
    peer = NULL;
}

static void a_cancel_that_races_arrival_loses_no_message(void)
{
    enum { MESSAGES = 10000 };
    if (rank) {
        for (uint64_t i = 1; i <= MESSAGES; i++) {
            OK(finish(ucp_tag_send_nbx(peer, &i, 8, 0, &plain)));
            if (i % 100 == 0)
                barrier();
        }
        return;
    }
    int cancelled = 0;
    for (uint64_t next = 1, turn = 0; next <= MESSAGES; turn++) {
        static uint64_t words[2];
        uint64_t *in = &words[turn % 2], *before = &words[!(turn % 2)];
        void *receive = ucp_tag_recv_nbx(worker, in, 8, 0, ALL_BITS, &plain);
        if (turn % 3)
            step();
        if (UCS_PTR_IS_PTR(receive))
            ucp_request_cancel(worker, receive);
        ucs_status_t status = finish(receive);
        CHECK(status == UCS_OK || status == UCS_ERR_CANCELED);
        EQUAL(*in, status == UCS_OK ? next : 0);
        EQUAL(*before, 0); /* the last turn's buffer is ours again */
        *in = 0;
        cancelled += status == UCS_ERR_CANCELED;
        if (status == UCS_OK && next++ % 100 == 0)
            barrier();
    }
    CHECK(cancelled);
}

static void an_idle_endpoint_learns_that_its_peer_was_killed(void)
{
    barrier();
    if (rank)
        raise(SIGKILL);
    UNTIL(failures);
    CHECK(finish(ucp_ep_flush_nbx(peer, &plain)) != UCS_OK);
    force_close(peer);
    peer = NULL;
    while (ucp_worker_progress(worker)) {
    }
    EQUAL(failures, 1);
}

static void a_forced_close_spares_the_peers_endpoint_and_the_next(void)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        exchange(peer, sizes[i]);
        barrier();
        if (rank) {
            force_close(peer);
            peer = connect_to(peer_address);
        }
    }
    exchange(peer, 8);
    EQUAL(failures, 0);
}

static void a_closed_endpoints_stream_ends_though_others_follow(void)
{
    ucp_ep_h eps[4] = {peer};
    char byte = 0;
    size_t length;
    for (size_t i = 1; !rank && i < COUNT(eps); i++)
        eps[i] = connect_to(peer_address);
    for (size_t i = 0; rank && i < COUNT(eps); i++) {
        OK(finish(ucp_stream_send_nbx(peer, "x", 1, &plain)));
        if (i % 2)
            force_close(peer);
        else
            OK(finish(ucp_ep_close_nbx(peer, &plain)));
        peer = connect_to(peer_address);
    }
    barrier();
    for (size_t i = 0; !rank && i < COUNT(eps); i++) {
        OK(finish(ucp_stream_recv_nbx(eps[i], &byte, 1, &length, &plain)));
        EQUAL(finish(ucp_stream_recv_nbx(eps[i], &byte, 1, &length, &plain)), UCS_ERR_CONNECTION_RESET);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_stopped_or_dead_client_holds_up_nobody),
        CASE(a_sender_killed_after_announcing_fails_that_receive_alone),
        CASE(old_handles_never_reach_a_restarted_peer),
        CASE(what_was_sent_before_a_close_survives_the_exit),
        CASE(a_cancel_that_races_arrival_loses_no_message),
        CASE(a_closed_endpoints_stream_ends_though_others_follow),
        CASE(an_idle_endpoint_learns_that_its_peer_was_killed),
        CASE(a_forced_close_spares_the_peers_endpoint_and_the_next),
    };
    error_mode = UCP_ERR_HANDLING_MODE_PEER;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
