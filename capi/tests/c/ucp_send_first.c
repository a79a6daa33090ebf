/* Programs that send before they receive. These are rucx's promises, not the API's. */
#include "pair.h"

static void receive_all(size_t count, size_t length)
{
    uint8_t *in = calloc(length, 1);
    for (size_t i = 0; i < count; i++) {
        OK(finish(ucp_tag_recv_nbx(worker, in, length, 1, ALL_BITS, &plain)));
        CHECK(holds(in, length, 1));
    }
    free(in);
}

static void fast_completion_needs_no_receive(void)
{
    enum { LENGTH = 256 * 1024 - 1 };
    uint8_t *out = filled(LENGTH, 1);
    ucp_request_param_t fast = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
    OK(finish(ucp_tag_send_nbx(peer, out, LENGTH, 1, &fast)));

    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    uint8_t *room = calloc(attr.request_size + sizeof(struct slot), 1), *request = room + attr.request_size;
    ucs_status_t status = ucp_tag_send_nbr(peer, out, LENGTH, ucp_dt_make_contig(1), 1, request);
    if (status == UCS_INPROGRESS)
        UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    OK(status);
    barrier();
    receive_all(2, LENGTH);
    free(room);
    free(out);
}

static void a_stream_is_buffered_past_its_window(void)
{
    enum { LENGTH = 3 << 20 };
    uint8_t *out = filled(LENGTH, 1), *in = calloc(LENGTH, 1);
    size_t length;
    OK(finish(ucp_stream_send_nbx(peer, out, LENGTH, &plain)));
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    OK(finish(ucp_stream_recv_nbx(peer, in, LENGTH, &length, &all)));
    CHECK(holds(in, LENGTH, 1));
    free(out);
    free(in);
}

static int warnings_in(int log)
{
    static char text[1 << 16];
    text[pread(log, text, sizeof text - 1, 0)] = 0;
    int count = 0;
    for (char *at = text; (at = strstr(at, "RUCX_UNEXPECTED_BUDGET")); at++)
        count++;
    return count;
}

static void a_sender_that_the_budget_holds_warns_once(void)
{
    enum { LENGTH = 8000, SENDS = 1000 };
    if (!rank) {
        barrier();
        return receive_all(SENDS, LENGTH);
    }
    int log = fileno(tmpfile()), shown[] = {dup(1), dup(2)};
    CHECK(dup2(log, 1) == 1 && dup2(log, 2) == 2);
    uint8_t *out = filled(LENGTH, 1);
    static void *sends[SENDS];
    for (size_t i = 0; i < SENDS; i++)
        sends[i] = ucp_tag_send_nbx(peer, out, LENGTH, 1, &plain);
    UNTIL(warnings_in(log));
    barrier();
    for (size_t i = 0; i < SENDS; i++)
        OK(finish(sends[i]));
    CHECK(dup2(shown[0], 1) == 1 && dup2(shown[1], 2) == 2);
    EQUAL(warnings_in(log), 1);
    free(out);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(fast_completion_needs_no_receive),
        CASE(a_stream_is_buffered_past_its_window),
        CASE(a_sender_that_the_budget_holds_warns_once),
    };
    setenv("RUCX_UNEXPECTED_BUDGET", "4M", 1);
    return run_pairs(cases, COUNT(cases), argc, argv);
}
