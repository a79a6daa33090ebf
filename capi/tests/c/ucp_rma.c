/* Memory, keys, puts, gets and atomics, on heap memory and on memory that the library allocates. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include "pair.h"

#define LENGTH (4 << 20)

static void on_both_kinds(void (*body)(struct window))
{
    void *heap = malloc(LENGTH);
    for (int allocate = 0; allocate < 2; allocate++) {
        struct window window = open_window(allocate ? NULL : heap, LENGTH);
        body(window);
        close_window(window);
    }
    free(heap);
}

static void on_done(void *request, ucs_status_t status)
{
    (void)request;
    OK(status);
}

static void transfer(struct window w)
{
    for (size_t i = 0; i < 4 * COUNT(sizes); i++) {
        size_t length = sizes[i / 4];
        uint8_t *out = filled(length, i), *in = calloc(length + 1, 1);
        uint64_t at = w.remote + i;
        switch (i % 4) {
        case 0: OK(finish(ucp_put_nbx(peer, out, length, at, w.key, &plain))); break;
        case 1: OK(finish(ucp_put_nb(peer, out, length, at, w.key, on_done))); break;
        case 2: CHECK(ucp_put_nbi(peer, out, length, at, w.key) >= 0); break;
        case 3: OK(ucp_put(peer, out, length, at, w.key)); break;
        }
        OK(finish(i % 2 ? ucp_ep_flush_nbx(peer, &plain) : ucp_worker_flush_nb(worker, 0, on_done)));
        barrier();
        CHECK(holds(w.local + i, length, i));
        switch (i % 4) {
        case 0: OK(finish(ucp_get_nbx(peer, in, length, at, w.key, &plain))); break;
        case 1: OK(finish(ucp_get_nb(peer, in, length, at, w.key, on_done))); break;
        case 2:
            CHECK(ucp_get_nbi(peer, in, length, at, w.key) >= 0);
            OK(ucp_ep_flush(peer));
            break;
        case 3: OK(ucp_get(peer, in, length, at, w.key)); break;
        }
        CHECK(holds(in, length, i));
        barrier();
        free(out);
        free(in);
    }
}

static void puts_and_gets_move_every_size(void)
{
    on_both_kinds(transfer);
}

static uint64_t apply(struct window w, ucp_atomic_op_t op, size_t width, uint64_t operand, uint64_t reply, int fetch)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | (fetch ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0),
                                 .datatype = ucp_dt_make_contig(width),
                                 .reply_buffer = &reply};
    void *request = ucp_atomic_op_nbx(peer, op, &operand, 1, w.remote + 2 * width, w.key, &param);
    operand = ~0; /* the call has copied it */
    OK(finish(request));
    OK(ucp_ep_flush(peer));
    return reply;
}

static void atomics(struct window w)
{
    for (size_t width = 4; width <= 8; width += 4) {
        apply(w, UCP_ATOMIC_OP_ADD, width, 12, 0, 0);
        EQUAL(apply(w, UCP_ATOMIC_OP_ADD, width, 3, 0, 1), 12);
        EQUAL(apply(w, UCP_ATOMIC_OP_AND, width, 6, 0, 1), 15);
        EQUAL(apply(w, UCP_ATOMIC_OP_OR, width, 10, 0, 1), 6);
        EQUAL(apply(w, UCP_ATOMIC_OP_XOR, width, 7, 0, 1), 14);
        EQUAL(apply(w, UCP_ATOMIC_OP_CSWAP, width, 8, 50, 1), 9);
        EQUAL(apply(w, UCP_ATOMIC_OP_CSWAP, width, 9, 60, 1), 9);
        EQUAL(apply(w, UCP_ATOMIC_OP_SWAP, width, 12, 0, 1), 60);

        /* The legacy post numbers its operations differently. */
        const uint64_t operands[] = {3, 6, 10, 7}, results[] = {15, 6, 14, 9};
        for (int op = UCP_ATOMIC_POST_OP_ADD; op <= UCP_ATOMIC_POST_OP_XOR; op++) {
            uint64_t seen = 0;
            OK(ucp_atomic_post(peer, op, operands[op], width, w.remote + 2 * width, w.key));
            OK(ucp_worker_fence(worker));
            OK(finish(ucp_atomic_fetch_nb(peer, UCP_ATOMIC_FETCH_OP_FADD, 0, &seen, width, w.remote + 2 * width,
                                          w.key, on_done)));
            EQUAL(seen, results[op]);
        }
    }

    uint32_t narrow;
    uint64_t wide;
    OK(ucp_atomic_add32(peer, ~0u, w.remote + 64, w.key));
    OK(ucp_atomic_add64(peer, 1ull << 40, w.remote + 72, w.key));
    OK(ucp_ep_flush(peer));
    OK(ucp_atomic_fadd32(peer, 2, w.remote + 64, w.key, &narrow));
    EQUAL(narrow, ~0u);
    OK(ucp_atomic_swap32(peer, 5, w.remote + 64, w.key, &narrow));
    EQUAL(narrow, 1);
    OK(ucp_atomic_cswap32(peer, 5, 6, w.remote + 64, w.key, &narrow));
    EQUAL(narrow, 5);
    OK(ucp_atomic_fadd64(peer, 2, w.remote + 72, w.key, &wide));
    EQUAL(wide, 1ull << 40);
    OK(ucp_atomic_swap64(peer, 7, w.remote + 72, w.key, &wide));
    EQUAL(wide, (1ull << 40) + 2);
    OK(ucp_atomic_cswap64(peer, 7, 8, w.remote + 72, w.key, &wide));
    EQUAL(wide, 7);
    barrier();
    EQUAL(*(uint64_t *)(w.local + 64), 6);
    EQUAL(*(uint64_t *)(w.local + 72), 8);
}

static void every_atomic_gives_the_old_value(void)
{
    on_both_kinds(atomics);
}

static void fenced(struct window data)
{
    static uint64_t word;
    struct window flag = open_window(&word, sizeof word);
    uint8_t *out = filled(LENGTH, 9);
    CHECK(ucp_put_nbi(peer, out, LENGTH, data.remote, data.key) >= 0);
    OK(ucp_worker_fence(worker));
    OK(ucp_atomic_post(peer, UCP_ATOMIC_POST_OP_ADD, 1, 8, flag.remote, flag.key));
    UNTIL(__atomic_load_n(&word, __ATOMIC_ACQUIRE));
    CHECK(holds(data.local, LENGTH, 9));
    close_window(flag);
    free(out);
}

static void a_fence_orders_across_regions(void)
{
    on_both_kinds(fenced);
}

static void empty_regions_have_keys(void)
{
    char byte;
    close_window(open_window(NULL, 0));
    close_window(open_window(&byte, 0));
}

static void memory_can_be_allocated_at_a_fixed_address(void)
{
    ucp_mem_h memory;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = (void *)0xff000000,
        .length = LENGTH,
        .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED};
    OK(ucp_mem_map(context, &params, &memory));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(memory, &attr));
    CHECK(attr.address == params.address);
    EQUAL(attr.mem_type, UCS_MEMORY_TYPE_HOST);
    memset(attr.address, 1, LENGTH);
    ucp_mem_advise_params_t advice = {7, attr.address, LENGTH, UCP_MADV_WILLNEED};
    OK(ucp_mem_advise(context, memory, &advice));
    advice.length = 64 * LENGTH;
    EQUAL(ucp_mem_advise(context, memory, &advice), UCS_ERR_INVALID_PARAM);
    OK(ucp_mem_unmap(context, memory));
}

static void a_key_to_shared_memory_gives_a_pointer(void)
{
    struct window w = open_window(NULL, 4096);
    void *pointer;
    const char *transports = getenv("UCX_TLS");
    if (transports && strstr(transports, "tcp")) {
        CHECK(ucp_rkey_ptr(w.key, w.remote + 9, &pointer) < 0);
    } else {
        OK(ucp_rkey_ptr(w.key, w.remote + 9, &pointer));
        *(char *)pointer = 42;
        barrier();
        EQUAL(w.local[9], 42);
    }
    close_window(w);
}

static ucs_status_t ignore_message(void *arg, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    (void)arg, (void)data, (void)length, (void)reply, (void)flags;
    return UCS_OK;
}

/* Hands the turn to the peer if `tells`, and waits for it with no progress. */
static void await_turn(int tells)
{
    char byte = 0;
    if (tells)
        tell(&byte, 1);
    EQUAL(recv(side_channel, &byte, 1, 0), 1);
}

/* The ring has room again when the flush is posted, so that very call may carry out all that waited. */
static void a_flush_covers_a_fetch_that_waited_for_room(void)
{
    struct window w = open_window(NULL, 8);
    OK(ucp_worker_set_am_handler(worker, 1, ignore_message, NULL, UCP_AM_FLAG_WHOLE_MSG));
    for (uint64_t waiting = 1; waiting <= 32; waiting++) {
        barrier();
        if (rank) {
            await_turn(1);
            for (int i = 0; i < 1000; i++)
                ucp_worker_progress(worker);
            tell("", 1);
            continue;
        }
        await_turn(0);
        for (uint64_t sent = 0, pending = 0; pending < waiting && sent < 1000; sent++) {
            void *send = ucp_am_send_nbx(peer, 1, NULL, 0, NULL, 0, &plain);
            if (UCS_PTR_IS_PTR(send))
                pending++, ucp_request_free(send);
        }
        uint64_t one = 1, before = ~0;
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                     .datatype = ucp_dt_make_contig(8),
                                     .reply_buffer = &before};
        void *fetch = ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, w.remote, w.key, &param);
        await_turn(1);
        OK(finish(ucp_ep_flush_nbx(peer, &plain)));
        EQUAL(before, waiting - 1);
        OK(finish(fetch));
    }
    barrier();
    close_window(w);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(puts_and_gets_move_every_size),
        CASE(every_atomic_gives_the_old_value),
        CASE(a_fence_orders_across_regions),
        CASE(a_flush_covers_a_fetch_that_waited_for_room),
        CASE(empty_regions_have_keys),
        CASE(memory_can_be_allocated_at_a_fixed_address),
        CASE(a_key_to_shared_memory_gives_a_pointer),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
