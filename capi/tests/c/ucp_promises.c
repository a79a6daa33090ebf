/* What rucx promises beyond the API. C UCX does not pass these. */
#include "pair.h"
#include "spread.h"

/* The operation, or else the next flush, must fail. */
static void refused(ucs_status_ptr_t request)
{
    ucs_status_t status = finish(request), flushed = ucp_ep_flush(peer);
    CHECK(status < 0 || flushed < 0);
}

static void access_outside_a_key_is_refused(void)
{
    static uint64_t heap[3 * 512];
    uint64_t word = ~0ull;
    ucp_request_param_t wide = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    for (int allocate = 0; allocate < 2; allocate++) {
        struct window w = open_window(allocate ? NULL : heap + 512, 4096);
        refused(ucp_put_nbx(peer, &word, 8, w.remote + 4089, w.key, &plain));
        refused(ucp_put_nbx(peer, &word, 8, w.remote - 1, w.key, &plain));
        refused(ucp_get_nbx(peer, &word, 8, ~0ull - 3, w.key, &plain));
        refused(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &word, 1, w.remote + 4, w.key, &wide));
        barrier();
        for (size_t i = 0; i < COUNT(heap); i++)
            EQUAL(heap[i], 0);
        OK(ucp_mem_unmap(context, w.memory));
        barrier();
        refused(ucp_put_nbx(peer, &word, 8, w.remote, w.key, &plain));
        /* Nobody waits for this one, so the flush must tell. */
        CHECK(ucp_get_nbi(peer, &word, 8, w.remote, w.key) < 0 || ucp_ep_flush(peer) < 0);
        barrier();
        EQUAL(heap[512], 0);
        ucp_rkey_destroy(w.key);
    }
}

static void a_read_only_region_refuses_writes(void)
{
    static uint64_t constant;
    uint64_t word = 1;
    ucp_request_param_t wide = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    remote_rights = UCP_MEM_MAP_PROT_REMOTE_READ;
    struct window w = open_window(&constant, 8);
    refused(ucp_put_nbx(peer, &word, 8, w.remote, w.key, &plain));
    refused(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &word, 1, w.remote, w.key, &wide));
    OK(finish(ucp_get_nbx(peer, &word, 8, w.remote, w.key, &plain)));
    EQUAL(word, 0);
    close_window(w);
}

static void foreign_addresses_and_keys_are_refused(void)
{
    uint8_t *noise = filled(64, 1);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)noise};
    ucp_ep_h ep;
    ucp_rkey_h key;
    CHECK(ucp_ep_create(worker, &params, &ep) < 0);
    CHECK(ucp_ep_rkey_unpack(peer, noise, &key) < 0);
    free(noise);
    peer_address[2]++; /* a later version */
    params.address = (void *)peer_address;
    EQUAL(ucp_ep_create(worker, &params, &ep), UCS_ERR_INVALID_ADDR);
}

static void what_cannot_apply_is_unsupported(void)
{
    char byte;
    ucp_mem_h memory;
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .address = &byte,
                                   .length = 1,
                                   .memory_type = UCS_MEMORY_TYPE_CUDA};
    EQUAL(ucp_mem_map(context, &params, &memory), UCS_ERR_UNSUPPORTED);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA};
    EQUAL(finish(ucp_tag_send_nbx(peer, &byte, 1, 0, &param)), UCS_ERR_UNSUPPORTED);
    param = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = UCP_DATATYPE_STRIDED};
    EQUAL(finish(ucp_tag_send_nbx(peer, &byte, 1, 0, &param)), UCS_ERR_UNSUPPORTED);
    param.datatype = ucp_dt_make_contig(16);
    EQUAL(finish(ucp_tag_send_nbx(peer, &byte, SIZE_MAX / 8, 0, &param)), UCS_ERR_INVALID_PARAM);
}

static void a_cancelled_generic_receive_finishes_once(void)
{
    char in[8];
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = spread_type()};
    void *receive = ucp_tag_recv_nbx(worker, in, 4, 2, ALL_BITS, &param);
    ucp_dt_destroy(param.datatype);
    ucp_request_cancel(worker, receive);
    EQUAL(finish(receive), UCS_ERR_CANCELED);
    EQUAL(finished, 1);
}

static void a_datatype_needs_only_the_callbacks_of_its_direction(void)
{
    char in[8] = "", out[] = "a.b.c.d.";
    ucp_generic_dt_ops_t sending = {.start_pack = start_pack, .packed_size = packed_size, .pack = pack};
    ucp_generic_dt_ops_t receiving = {NULL, start_unpack, packed_size, NULL, unpack, NULL};
    ucp_request_param_t from = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE}, to = from;
    OK(ucp_dt_create_generic(&sending, &started, &from.datatype));
    OK(ucp_dt_create_generic(&receiving, &started, &to.datatype));
    EQUAL(finish(ucp_tag_send_nbx(peer, out, 4, 0, &to)), UCS_ERR_INVALID_PARAM);
    EQUAL(finish(ucp_tag_recv_nbx(worker, in, 4, 0, 0, &from)), UCS_ERR_INVALID_PARAM);
    OK(finish(ucp_tag_send_nbx(peer, out, 4, 0, &from)));
    OK(finish(ucp_tag_recv_nbx(worker, in, 4, 0, 0, &to)));
    CHECK(!memcmp(in, "a\0b\0c\0d", 8));
}

/* Posts more receives than the worker has spare requests. */
static void finish_and_post(void *state)
{
    static char never;
    for (int spare = live_slots, i = 0; i < spare; i++)
        CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, &never, 1, 99, ALL_BITS, &plain)));
    finish_spread(state);
}

static void a_datatypes_callback_can_post(void)
{
    char in[2];
    ucp_tag_recv_info_t info;
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_and_post};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    OK(ucp_dt_create_generic(&ops, &started, &param.datatype));
    OK(finish(ucp_tag_send_nbx(peer, "x", 1, 0, &plain)));
    UNTIL(ucp_tag_probe_nb(worker, 0, ALL_BITS, 0, &info));
    OK(finish(ucp_tag_recv_nbx(worker, in, 1, 0, ALL_BITS, &param)));
    EQUAL(finished, 1);
}

static void an_external_request_tells_of_a_refusal(void)
{
    _Alignas(16) char storage[256], byte;
    void *request = storage + sizeof storage;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .request = request,
                                 .memory_type = UCS_MEMORY_TYPE_CUDA};
    memset(storage, UCS_INPROGRESS, sizeof storage);
    ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &param);
    EQUAL(ucp_request_check_status(request), UCS_ERR_UNSUPPORTED);
    memset(storage, UCS_INPROGRESS, sizeof storage);
    ucp_tag_recv_nbr(worker, &byte, 1, UCP_DATATYPE_STRIDED, 0, 0, request);
    EQUAL(ucp_request_check_status(request), UCS_ERR_UNSUPPORTED);
}

static ucs_status_t keep_reply_ep(void *kept, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    (void)data, (void)length, (void)flags;
    *(ucp_ep_h *)kept = reply;
    return UCS_OK;
}

static void a_kept_reply_endpoint_outlives_a_close(void)
{
    char byte;
    ucp_ep_h kept = NULL, second = connect_to(peer_address);
    OK(ucp_worker_set_am_handler(worker, 0, keep_reply_ep, &kept, 0));
    barrier();
    OK(finish(ucp_am_send_nb(peer, 0, "", 1, ucp_dt_make_contig(1), NULL, UCP_AM_SEND_REPLY)));
    UNTIL(kept);
    OK(finish(ucp_ep_close_nbx(kept, &plain)));
    ucp_ep_h other = kept == peer ? second : peer;
    OK(finish(ucp_tag_send_nbx(kept, "x", 1, 0, &plain)));
    OK(finish(ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain)));
    barrier();
    OK(finish(ucp_ep_close_nbx(other, &plain)));
    peer = connect_to(peer_address); /* it would take the freed memory */
    CHECK(finish(ucp_tag_send_nbx(kept, "x", 1, 0, &plain)) < 0);
    CHECK(finish(ucp_ep_close_nbx(kept, &plain)) < 0);
}

static void a_second_release_is_harmless(void)
{
    char in[3];
    void *receive = ucp_tag_recv_nbx(worker, in, 1, 1, ALL_BITS, &plain);
    ucp_request_cancel(worker, receive);
    ucp_request_release(receive);
    ucp_request_release(receive);
    void *first = ucp_tag_recv_nbx(worker, in, 1, 1, ALL_BITS, &plain);
    void *second = ucp_tag_recv_nbx(worker, in, 1, 1, ALL_BITS, &plain);
    CHECK(first != second); /* both stay posted: teardown must cope */
}

static void a_killed_peer_ends_operations_without_being_asked_to(void)
{
    char byte, *big = calloc(8 << 20, 1);
    OK(finish(rank ? ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain) : ucp_tag_send_sync_nbx(peer, big, 1, 0, &plain)));
    if (rank) {
        hear(&byte, 1);
        raise(SIGKILL);
    }
    void *send = ucp_tag_send_sync_nbx(peer, big, 8 << 20, 1, &plain);
    tell("", 1);
    CHECK(finish(send) < 0);
    ucp_ep_destroy(peer);
    peer = NULL;
    free(big);
}

static void closing_an_idle_endpoint_needs_no_progress_by_the_peer(void)
{
    char byte;
    OK(finish(ucp_tag_send_nbx(peer, "x", 1, 0, &plain)));
    OK(finish(ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain)));
    barrier();
    if (rank)
        EQUAL(recv(side_channel, &byte, 1, 0), 1);
    OK(finish(ucp_disconnect_nb(peer)));
    if (!rank)
        tell("", 1);
    peer = NULL;
}

static void the_process_is_left_alone(void)
{
    for (int number = 1; number < SIGSYS; number++) {
        struct sigaction action;
        OK(sigaction(number, NULL, &action));
        CHECK(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
    }
}

/* C UCX loses this message. */
static void a_forced_receive_leaves_a_rendezvous_in_its_place(void)
{
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    ucp_tag_recv_info_t info;
    uint8_t *out = filled(1 << 20, 1), *in = malloc(1 << 20);
    void *send = ucp_tag_send_nbx(peer, out, 1 << 20, 3, &plain);
    OK(finish(ucp_tag_send_nbx(peer, "later", 6, 3, &plain)));
    OK(finish(ucp_tag_send_nbx(peer, "", 0, 4, &plain)));
    OK(finish(ucp_tag_recv_nbx(worker, in, 0, 4, ALL_BITS, &plain)));
    EQUAL(returned(ucp_tag_recv_nbx(worker, in, 1 << 20, 3, ALL_BITS, &forced)), UCS_ERR_NO_RESOURCE);
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, 3, ALL_BITS, 1, &info);
    EQUAL(returned(ucp_tag_msg_recv_nbx(worker, in, 1 << 20, message, &forced)), UCS_ERR_NO_RESOURCE);
    OK(finish(ucp_tag_msg_recv_nbx(worker, in, 1 << 20, message, &plain)));
    CHECK(holds(in, 1 << 20, 1));
    OK(returned(ucp_tag_recv_nbx(worker, in, 6, 3, ALL_BITS, &forced)));
    OK(finish(send));
}

static void only_its_own_worker_receives_a_probed_message(void)
{
    char in[2];
    ucp_tag_recv_info_t info;
    ucp_tag_message_h peeked;
    ucp_worker_h other;
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &other));
    OK(finish(ucp_tag_send_nbx(peer, "x", 2, 3, &plain)));
    UNTIL((peeked = ucp_tag_probe_nb(worker, 3, ALL_BITS, 0, &info)));
    CHECK(!UCS_PTR_IS_ERR(peeked));
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, 3, ALL_BITS, 1, &info);
    EQUAL(returned(ucp_tag_msg_recv_nbx(worker, in, 2, peeked, &plain)), UCS_ERR_INVALID_PARAM);
    EQUAL(returned(ucp_tag_msg_recv_nbx(other, in, 2, message, &plain)), UCS_ERR_INVALID_PARAM);
    OK(finish(ucp_tag_msg_recv_nbx(worker, in, 2, message, &plain)));
    CHECK(!strcmp(in, "x"));
    ucp_worker_destroy(other);
}

static void the_failover_mode_reaches_the_connection(void)
{
    stop();
    error_mode = UCP_ERR_HANDLING_MODE_FAILOVER;
    start();
    exchange(peer, 1 << 20);
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_ep_print_info(peer, stream);
    fclose(stream);
    EQUAL(!strstr(text, "with failover"), !strstr(text, "transport tcp"));
    free(text);
}

static ucp_ep_h itself;
static int links, last_link;
static void add_link(void);

static void on_link(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user)
{
    (void)info, (void)user;
    OK(status);
    ucp_request_free(request);
    if (++links < last_link)
        add_link();
}

static void add_link(void)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = on_link};
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, NULL, 0, 1, ALL_BITS, &param)));
    void *send = ucp_tag_send_nbx(itself, NULL, 0, 1, &plain);
    if (UCS_PTR_IS_PTR(send))
        ucp_request_free(send);
}

/* A send returns too, though it may run the callback of its receive. */
static void progress_returns_while_callbacks_send_to_their_own_worker(void)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    itself = connect_to(address);
    ucp_worker_release_address(worker, address);
    last_link = 1000;
    for (int chain = 0; chain < 2; chain++) {
        links = 0;
        add_link();
        CHECK(links < 100);
        while (links < last_link) {
            int before = links;
            step();
            CHECK(links - before < 100);
        }
    }
    OK(finish(ucp_ep_close_nbx(itself, &plain)));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(access_outside_a_key_is_refused),
        CASE(a_read_only_region_refuses_writes),
        CASE(foreign_addresses_and_keys_are_refused),
        CASE(what_cannot_apply_is_unsupported),
        CASE(a_cancelled_generic_receive_finishes_once),
        CASE(a_datatype_needs_only_the_callbacks_of_its_direction),
        CASE(a_datatypes_callback_can_post),
        CASE(an_external_request_tells_of_a_refusal),
        CASE(a_kept_reply_endpoint_outlives_a_close),
        CASE(a_second_release_is_harmless),
        CASE(a_killed_peer_ends_operations_without_being_asked_to),
        CASE(closing_an_idle_endpoint_needs_no_progress_by_the_peer),
        CASE(a_forced_receive_leaves_a_rendezvous_in_its_place),
        CASE(only_its_own_worker_receives_a_probed_message),
        CASE(the_failover_mode_reaches_the_connection),
        CASE(progress_returns_while_callbacks_send_to_their_own_worker),
        CASE(the_process_is_left_alone),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
