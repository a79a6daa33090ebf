/* Tagged messages, request memory and datatypes. */
#include "pair.h"
#include "spread.h"

struct outcome {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

static void on_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user)
{
    struct outcome *outcome = user;
    (void)request;
    outcome->calls++;
    outcome->status = status;
    if (status != UCS_ERR_CANCELED)
        outcome->info = *info;
}

static ucp_request_param_t reporting_to(struct outcome *outcome)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.recv = on_receive,
                                 .user_data = outcome};
}

static void messages_match_in_order_across_sizes(void)
{
    void *requests[COUNT(sizes)];
    uint8_t *out[COUNT(sizes)];
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t length = sizes[i * 4 % COUNT(sizes)];
        requests[i] = ucp_tag_send_nbx(peer, out[i] = filled(length, i), length, 0x700 + i, &plain);
    }
    uint8_t *in = malloc(4 << 20);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct outcome outcome = {0};
        ucp_request_param_t param = reporting_to(&outcome);
        OK(finish(ucp_tag_recv_nbx(worker, in, 4 << 20, 0x700, 0xf00, &param)));
        EQUAL(outcome.calls, 1);
        EQUAL(outcome.info.sender_tag, 0x700 + i);
        EQUAL(outcome.info.length, sizes[i * 4 % COUNT(sizes)]);
        CHECK(holds(in, outcome.info.length, i));
    }
    for (size_t i = 0; i < COUNT(sizes); i++) {
        OK(finish(requests[i]));
        free(out[i]);
    }
    free(in);
}

static void truncation_spares_the_buffer_and_the_sender(void)
{
    for (size_t i = 2; i < COUNT(sizes); i++) {
        uint8_t *out = filled(sizes[i], 1), *in = calloc(sizes[i], 1);
        struct outcome outcome = {0};
        ucp_request_param_t param = reporting_to(&outcome);
        void *receive = ucp_tag_recv_nbx(worker, in, sizes[i] - 1, 0, 0, &param);
        OK(finish(ucp_tag_send_nbx(peer, out, sizes[i], 40 + i, &plain)));
        EQUAL(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
        EQUAL(outcome.info.sender_tag, 40 + i);
        EQUAL(in[sizes[i] - 1], 0);
        free(out);
        free(in);
    }
}

static void a_probe_can_take_a_message_out_of_matching(void)
{
    uint8_t *big = filled(500000, 1), *in = malloc(500000);
    void *first = ucp_tag_send_nbx(peer, big, 500000, 5, &plain);
    void *second = ucp_tag_send_nbx(peer, "abc", 3, 5, &plain);
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(worker, 5, ALL_BITS, 0, &info));
    EQUAL(info.length, 500000);
    CHECK(!ucp_tag_probe_nb(worker, 6, ALL_BITS, 1, &info));
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, 5, ALL_BITS, 1, &info);
    CHECK(message);
    OK(finish(ucp_tag_recv_nbx(worker, in, 3, 5, ALL_BITS, &plain)));
    CHECK(!memcmp(in, "abc", 3));
    OK(finish(ucp_tag_msg_recv_nbx(worker, in, 500000, message, &plain)));
    CHECK(holds(in, 500000, 1));
    OK(finish(first));
    OK(finish(second));
    free(big);
    free(in);
}

static void short_probed_messages_are_received_in_any_order_and_way(void)
{
    char in[4][5] = {"....", "....", "....", "...."};
    ucp_tag_message_h messages[4];
    ucp_tag_recv_info_t info;
    OK(finish(ucp_tag_send_nbx(peer, "abcd", 4, 0, &plain)));
    OK(finish(ucp_tag_send_nbx(peer, "efgh", 4, 1, &plain)));
    OK(finish(ucp_tag_send_nbx(peer, "ijkl", 4, 2, &plain)));
    void *synchronous = ucp_tag_send_sync_nbx(peer, "mnop", 4, 3, &plain);
    for (int tag = 0; tag < 4; tag++) {
        UNTIL(ucp_tag_probe_nb(worker, 0, 0, 0, &info));
        CHECK(messages[tag] = ucp_tag_probe_nb(worker, 0, 0, 1, &info));
        EQUAL(info.sender_tag, tag);
    }
    ucp_dt_iov_t parts[] = {{in[2] + 2, 2}, {in[2], 2}};
    ucp_request_param_t scattered = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    OK(finish(ucp_tag_msg_recv_nbx(worker, parts, 2, messages[2], &scattered)));
    OK(finish(ucp_tag_msg_recv_nbx(worker, in[0], 4, messages[0], &plain)));
    OK(finish(ucp_tag_msg_recv_nbx(worker, in[3], 4, messages[3], &plain)));
    EQUAL(finish(ucp_tag_msg_recv_nbx(worker, in[1], 2, messages[1], &plain)), UCS_ERR_MESSAGE_TRUNCATED);
    CHECK(!strcmp(in[0], "abcd") && !strcmp(in[1] + 2, "..") && !strcmp(in[2], "klij") && !strcmp(in[3], "mnop"));
    OK(finish(synchronous));
}

static void a_synchronous_send_waits_for_the_match(void)
{
    char in[2];
    void *send = ucp_tag_send_sync_nbx(peer, "x", 2, 1, &plain);
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(worker, 1, ALL_BITS, 0, &info));
    barrier();
    EQUAL(ucp_request_check_status(send), UCS_INPROGRESS);
    barrier();
    OK(finish(ucp_tag_recv_nbx(worker, in, 2, 1, ALL_BITS, &plain)));
    OK(finish(send));
}

static void cancel_calls_back_before_it_returns(void)
{
    char in[2] = "";
    struct outcome outcome = {0};
    ucp_request_param_t param = reporting_to(&outcome);
    void *receive = ucp_tag_recv_nbx(worker, in, 2, 1, ALL_BITS, &param);
    ucp_request_cancel(worker, receive);
    EQUAL(outcome.calls, 1);
    EQUAL(outcome.status, UCS_ERR_CANCELED);
    ucp_request_cancel(worker, receive);
    EQUAL(finish(receive), UCS_ERR_CANCELED);
    EQUAL(outcome.calls, 1);

    barrier();
    void *send = ucp_tag_send_sync_nbx(peer, "y", 2, 1, &plain);
    ucp_request_cancel(worker, send);
    OK(finish(ucp_tag_recv_nbx(worker, in, 2, 1, ALL_BITS, &plain)));
    OK(finish(send));
    EQUAL(in[0], 'y');
}

static void free_drops_the_callback_and_release_keeps_it(void)
{
    /* Later rounds find their tables grown, and take a shorter path. */
    for (int round = 0; round < 4; round++) {
        char in[3] = "";
        struct outcome freed = {0}, released = {0};
        ucp_request_param_t param = reporting_to(&freed);
        ucp_request_free(ucp_tag_recv_nbx(worker, in, 1, 1, ALL_BITS, &param));
        param = reporting_to(&released);
        ucp_request_release(ucp_tag_recv_nbx(worker, in + 1, 1, 1, ALL_BITS, &param));
        barrier();
        OK(finish(ucp_tag_send_nbx(peer, "a", 1, 1, &plain)));
        OK(finish(ucp_tag_send_nbx(peer, "b", 1, 1, &plain)));
        UNTIL(released.calls);
        EQUAL(freed.calls, 0);
        CHECK(!strcmp(in, "ab"));
    }
}

static void on_legacy_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    struct slot *slot = request;
    OK(status);
    EQUAL(slot->magic, SLOT_MAGIC);
    slot->calls = info->length;
}

static void on_legacy_send(void *request, ucs_status_t status)
{
    (void)request;
    OK(status);
}

static void a_waiting_message_completes_at_once(void)
{
    uint32_t out[2] = {1, 2}, in[2];
    ucp_tag_recv_info_t info;
    for (int tag = 1; tag <= 3; tag++)
        OK(finish(ucp_tag_send_nb(peer, out, 2, ucp_dt_make_contig(4), tag, on_legacy_send)));
    UNTIL(ucp_tag_probe_nb(worker, 3, ALL_BITS, 0, &info));

    struct outcome outcome = {0};
    ucp_request_param_t param = reporting_to(&outcome);
    param.op_attr_mask ^= UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.tag_info = &info;
    CHECK(!ucp_tag_recv_nbx(worker, in, 8, 1, ALL_BITS, &param));
    EQUAL(info.sender_tag, 1);
    EQUAL(info.length, 8);
    EQUAL(outcome.calls, 0);

    struct slot *slot = ucp_tag_recv_nb(worker, in, 2, ucp_dt_make_contig(4), 2, ALL_BITS, on_legacy_receive);
    CHECK(UCS_PTR_IS_PTR(slot));
    EQUAL(slot->calls, 8);
    CHECK(ucp_request_is_completed(slot));
    OK(ucp_tag_recv_request_test(slot, &info));
    EQUAL(info.sender_tag, 2);
    ucp_request_free(slot);

    /* Storage of the caller's records the outcome even when the call returns it. */
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    char *storage = memset(malloc(attr.request_size), 0xa5, attr.request_size);
    param = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = storage + attr.request_size};
    ucp_tag_recv_nbx(worker, in, 8, 3, ALL_BITS, &param);
    OK(ucp_request_test(param.request, &info));
    EQUAL(info.sender_tag, 3);
    free(storage);
}

static void requests_can_live_in_the_callers_memory(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    char *storage = malloc(2 * attr.request_size);
    void *send = storage + attr.request_size, *receive = storage + 2 * attr.request_size;
    for (size_t i = 0; i < COUNT(sizes); i++) {
        uint8_t *out = filled(sizes[i], i), *in = malloc(sizes[i]);
        ucp_tag_recv_info_t info;
        ucs_status_t status;
        memset(storage, 0xa5, 2 * attr.request_size);
        CHECK(ucp_tag_recv_nbr(worker, in, sizes[i], ucp_dt_make_contig(1), i, ALL_BITS, receive) >= 0);
        status = ucp_tag_send_nbr(peer, out, sizes[i], ucp_dt_make_contig(1), i, send);
        if (status == UCS_INPROGRESS)
            UNTIL((status = ucp_request_check_status(send)) != UCS_INPROGRESS);
        OK(status);
        UNTIL((status = ucp_tag_recv_request_test(receive, &info)) != UCS_INPROGRESS);
        OK(status);
        EQUAL(info.length, sizes[i]);
        CHECK(holds(in, sizes[i], i));
        free(out);
        free(in);
    }
    free(storage);
}

static int hops, word;

static void on_hop(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user);

static void post_hop(void)
{
    ucp_request_param_t param = reporting_to(NULL);
    param.cb.recv = on_hop;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, &word, sizeof word, 9, ALL_BITS, &param)));
}

static void on_hop(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user)
{
    (void)info, (void)user;
    OK(status);
    EQUAL(word, hops++);
    ucp_request_free(request);
    if (hops < 200)
        post_hop();
}

static void a_callback_can_free_its_request_and_post_again(void)
{
    post_hop();
    for (int i = 0; i < 200; i++)
        OK(finish(ucp_tag_send_nbx(peer, &i, sizeof i, 9, &plain)));
    UNTIL(hops == 200);
}

/* `length` bytes laid out in one of the three datatype classes. */
struct layout {
    uint8_t *bytes;
    size_t stride, count;
    void *buffer;
    ucp_dt_iov_t iov[3];
    ucp_request_param_t param;
};

static void lay_out(struct layout *layout, ucp_datatype_t type, size_t length)
{
    uint8_t *bytes = calloc(2 * length + 1, 1);
    *layout = (struct layout){bytes, (type & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC ? 2 : 1, length, bytes,
                              {{bytes, length / 3}, {NULL, 0}, {bytes + length / 3, length - length / 3}},
                              {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = type}};
    if (type == ucp_dt_make_iov()) {
        layout->buffer = layout->iov;
        layout->count = 3;
    }
}

static void datatypes_may_differ_between_the_sides(void)
{
    ucp_datatype_t types[] = {ucp_dt_make_contig(1), ucp_dt_make_iov(), spread_type()};
    for (int pairing = 0; pairing < 9; pairing++)
        for (size_t i = 0; i < COUNT(sizes) - 1; i++) {
            struct layout out, in;
            lay_out(&out, types[pairing / 3], sizes[i]);
            lay_out(&in, types[pairing % 3], sizes[i]);
            for (size_t k = 0; k < sizes[i]; k++)
                out.bytes[k * out.stride] = pattern(k, pairing);
            void *send = ucp_tag_send_nbx(peer, out.buffer, out.count, 1, &out.param);
            OK(finish(ucp_tag_recv_nbx(worker, in.buffer, in.count, 1, ALL_BITS, &in.param)));
            OK(finish(send));
            for (size_t k = 0; k < sizes[i]; k++)
                EQUAL(in.bytes[k * in.stride], pattern(k, pairing));
            EQUAL(finished, started);
            free(out.bytes);
            free(in.bytes);
        }
    CHECK(started > 0);
    for (int i = 0; i < 3; i++)
        ucp_dt_destroy(types[i]);
}

/* The second message is staged where the first was, and the short ones are on either side of what is packed on the stack. */
static void a_generic_receive_gets_nothing_of_an_earlier_message(void)
{
    static const size_t lengths[] = {100000, 90000, 4097, 4096, 1};
    ucp_datatype_t type = spread_type();
    for (size_t i = 0; i < COUNT(lengths); i++) {
        struct layout out, in;
        lay_out(&out, type, lengths[i]);
        lay_out(&in, type, lengths[0]);
        for (size_t k = 0; k < lengths[i]; k++)
            out.bytes[2 * k] = pattern(k, i);
        void *receive = ucp_tag_recv_nbx(worker, in.buffer, in.count, 1, ALL_BITS, &in.param);
        OK(finish(ucp_tag_send_nbx(peer, out.buffer, out.count, 1, &out.param)));
        OK(finish(receive));
        for (size_t k = 0; k < lengths[0]; k++)
            EQUAL(in.bytes[2 * k], k < lengths[i] ? pattern(k, i) : 0);
        EQUAL(finished, started);
        free(out.bytes);
        free(in.bytes);
    }
    ucp_dt_destroy(type);
}

static void a_truncated_generic_receive_finishes_once(void)
{
    char in[8];
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = spread_type()};
    void *receive = ucp_tag_recv_nbx(worker, in, 4, 1, ALL_BITS, &param);
    EQUAL(started, 1);
    barrier();
    OK(finish(ucp_tag_send_nbx(peer, "12345", 5, 1, &plain)));
    EQUAL(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
    EQUAL(finished, 1);
    ucp_dt_destroy(param.datatype);
}

/* Posts, cancels, sends and polls in a seeded order. The nth receive of a tag has to get the nth message with it. */
static void post_and_send_at_random(ucp_ep_h to)
{
    enum { TAGS = 3, EACH = 400, ROOM = 20000 };
    static const size_t lengths[] = {8, 8, 8, 60, 200, ROOM};
    static ucp_dt_iov_t parts[TAGS][EACH][2];
    static struct outcome outcomes[TAGS][EACH];
    static void *receives[TAGS][EACH], *sends[TAGS][EACH];
    uint8_t(*in)[EACH][ROOM] = calloc(TAGS * EACH, ROOM), *out[EACH];
    unsigned posted[TAGS] = {0}, sent[TAGS] = {0}, seed = 1;
    for (unsigned nth = 0; nth < EACH; nth++)
        out[nth] = filled(ROOM, nth);
    for (int left = 2 * TAGS * EACH; left;) {
        unsigned tag = rand_r(&seed) % TAGS, choice = rand_r(&seed) % 16, nth = choice < 7 ? posted[tag] : sent[tag];
        if (choice < 7 && nth < EACH) {
            ucp_request_param_t param = reporting_to(&outcomes[tag][nth]);
            parts[tag][nth][0] = (ucp_dt_iov_t){in[tag][nth], 3};
            parts[tag][nth][1] = (ucp_dt_iov_t){in[tag][nth] + 3, ROOM - 3};
            param.op_attr_mask |= choice ? 0 : UCP_OP_ATTR_FIELD_DATATYPE;
            param.datatype = ucp_dt_make_iov();
            receives[tag][nth] = choice ? ucp_tag_recv_nbx(worker, in[tag][nth], ROOM, tag, ALL_BITS, &param)
                                        : ucp_tag_recv_nbx(worker, parts[tag][nth], 2, tag, ALL_BITS, &param);
            posted[tag]++, left--;
        } else if (choice < 14 && nth < EACH) {
            size_t length = lengths[(tag + nth) % COUNT(lengths)];
            sends[tag][nth] = (choice == 7 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(to, out[nth], length, tag, &plain);
            sent[tag]++, left--;
        } else if (choice == 14) {
            void *unwanted = ucp_tag_recv_nbx(worker, &seed, sizeof seed, TAGS, ALL_BITS, &plain);
            ucp_request_cancel(worker, unwanted);
            EQUAL(finish(unwanted), UCS_ERR_CANCELED);
        } else {
            for (int polls = rand_r(&seed) % 8; polls; polls--)
                step();
        }
    }
    for (unsigned nth = 0; nth < EACH; nth++) {
        for (unsigned tag = 0; tag < TAGS; tag++) {
            OK(finish(receives[tag][nth]));
            OK(finish(sends[tag][nth]));
            EQUAL(outcomes[tag][nth].calls, 1);
            EQUAL(outcomes[tag][nth].info.length, lengths[(tag + nth) % COUNT(lengths)]);
            CHECK(holds(in[tag][nth], outcomes[tag][nth].info.length, nth));
        }
        free(out[nth]);
    }
    free(in);
}

static void receives_of_any_kind_match_in_order(void)
{
    post_and_send_at_random(peer);
}

/* Receives that many messages pass over are kept apart, and still come first. */
static void a_receive_that_has_long_waited_is_not_overtaken(void)
{
    int old[4] = {0}, got = 0, sent = 1;
    void *waiting[COUNT(old)];
    for (size_t i = 0; i < COUNT(old); i++)
        waiting[i] = ucp_tag_recv_nbx(worker, &old[i], sizeof old[i], 2000, ALL_BITS, &plain);
    for (size_t i = 0; i < COUNT(old); i++) {
        for (int turn = 0; turn < 200; turn++)
            exchange(peer, 8);
        void *newer = ucp_tag_recv_nbx(worker, &got, sizeof got, 0, 0, &plain);
        barrier();
        OK(finish(ucp_tag_send_nbx(peer, &sent, sizeof sent, 2000, &plain)));
        UNTIL(old[i] || got);
        EQUAL(got, 0);
        OK(finish(waiting[i]));
        ucp_request_cancel(worker, newer);
        EQUAL(finish(newer), UCS_ERR_CANCELED);
        barrier();
    }
}

static ucp_ep_h connect_to_itself(void)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    ucp_ep_h itself = connect_to(address);
    ucp_worker_release_address(worker, address);
    return itself;
}

/* The sender runs a batch ahead, and rank 1 waits for each receive. Now and then a message is too long, or is received after
 * the next. */
static void a_stream_of_blocking_receives_keeps_its_order(void)
{
    enum { BATCHES = 30, BATCH = 100, LATER = 40, TOO_LONG = 61, ROOM = 200 };
    static uint8_t in[ROOM], *out[BATCH];
    void *sends[BATCH];
    for (size_t first = 0; first < BATCHES * BATCH; first += BATCH) {
        /* Rank 1 has made its last progress by then. */
        if (rank)
            tell(in, 1);
        else
            hear(in, 1);
        for (size_t i = 0; !rank && i < BATCH; i++) {
            size_t nth = first + i, length = nth % TOO_LONG ? nth % ROOM : ROOM + 1;
            sends[i] = ucp_tag_send_nbx(peer, out[i] = filled(length, nth), length, i == LATER, &plain);
        }
        /* Unlike `hear`, this makes no progress, and so leaves the messages in their ring. */
        EQUAL(rank ? recv(side_channel, in, 1, 0) : send(side_channel, in, 1, MSG_NOSIGNAL), 1);
        for (size_t turn = 0; turn < BATCH; turn++) {
            size_t i = turn / 2 == LATER / 2 ? turn ^ 1 : turn, nth = first + i;
            if (!rank) {
                OK(finish(sends[i]));
                free(out[i]);
                continue;
            }
            ucs_status_t status = finish(ucp_tag_recv_nbx(worker, in, nth % ROOM, i == LATER, ALL_BITS, &plain));
            EQUAL(status, nth % TOO_LONG ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED);
            CHECK(status != UCS_OK || holds(in, nth % ROOM, nth));
        }
    }
}

static void messages_to_itself_do_not_overtake_each_other(void)
{
    ucp_ep_h itself = connect_to_itself();
    post_and_send_at_random(itself);
    OK(finish(ucp_ep_close_nbx(itself, &plain)));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(messages_match_in_order_across_sizes),
        CASE(truncation_spares_the_buffer_and_the_sender),
        CASE(a_probe_can_take_a_message_out_of_matching),
        CASE(short_probed_messages_are_received_in_any_order_and_way),
        CASE(a_synchronous_send_waits_for_the_match),
        CASE(cancel_calls_back_before_it_returns),
        CASE(free_drops_the_callback_and_release_keeps_it),
        CASE(a_waiting_message_completes_at_once),
        CASE(requests_can_live_in_the_callers_memory),
        CASE(a_callback_can_free_its_request_and_post_again),
        CASE(datatypes_may_differ_between_the_sides),
        CASE(a_generic_receive_gets_nothing_of_an_earlier_message),
        CASE(a_truncated_generic_receive_finishes_once),
        CASE(receives_of_any_kind_match_in_order),
        CASE(a_receive_that_has_long_waited_is_not_overtaken),
        CASE(a_stream_of_blocking_receives_keeps_its_order),
        CASE(messages_to_itself_do_not_overtake_each_other),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
