/* A server whose clients come and go. These are rucx's promises, not the API's. */
#include "pair.h"
#include <malloc.h>

/* The library keeps this many endpoints for handlers that may still hold them. */
#define RETIRED 4096
#define MEASURED 1000

static ucp_ep_h last_reply_ep;
static int requests, replies;

static ucs_status_t answer(void *arg, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length, (void)data, (void)length;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) {
        void *send = ucp_am_send_nbx(last_reply_ep = param->reply_ep, 0, NULL, 0, NULL, 0, &plain);
        if (UCS_PTR_IS_PTR(send))
            ucp_request_free(send);
        requests++;
    } else {
        replies++;
    }
    return UCS_OK;
}

static void set_handler(void)
{
    ucp_am_handler_param_t param = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = answer};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

/* A new worker sends a request and leaves: with the answer, or without waiting for it. */
static void visit(int waits)
{
    ucp_worker_h first = worker;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    set_handler();
    ucp_ep_h ep = connect_to(peer_address);
    replies = 0;
    OK(finish(ucp_am_send_nbx(ep, 0, NULL, 0, NULL, 0, &param)));
    UNTIL(replies || !waits);
    OK(finish(ucp_ep_close_nbx(ep, &plain)));
    ucp_worker_destroy(worker);
    worker = first;
}

static size_t heap_after(int clients)
{
    for (int i = 0; rank && i < clients; i++)
        visit(i % 4 || i == clients - 1);
    UNTIL(rank || requests == clients);
    requests = 0;
    /* Until the last one's end has been seen. */
    UNTIL(rank || finish(ucp_am_send_nbx(last_reply_ep, 0, NULL, 0, NULL, 0, &plain)) < 0);
    struct mallinfo2 heap = mallinfo2();
    barrier();
    return heap.uordblks + heap.hblkhd;
}

static void departed_clients_cost_no_memory(void)
{
    set_handler();
    barrier();
    size_t before = heap_after(RETIRED + 100), after = heap_after(MEASURED);
    fprintf(stderr, "rank %d: the heap went from %zu to %zu bytes\n", rank, before, after);
    CHECK(after < before + 50 * MEASURED);
    if (!rank)
        OK(finish(ucp_ep_close_nbx(last_reply_ep, &plain)));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(departed_clients_cost_no_memory)};
    return run_pairs(cases, COUNT(cases), argc, argv);
}
