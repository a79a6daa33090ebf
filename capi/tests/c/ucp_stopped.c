/* No call that the header names non-blocking waits for a stopped peer, or runs another operation's callback. */
#include "listen.h"

/* Enough that a few seconds' wait for each would pass the deadline. */
#define KEYS 64
#define BIG (4 << 20)

static int callbacks;
static void *requests[4 * KEYS + 20 * COUNT(sizes)];
static size_t posted;

static ucs_status_t count_message(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length, (void)data, (void)length, (void)param;
    callbacks++;
    return UCS_OK;
}

static void keep(void *request)
{
    CHECK(!UCS_PTR_IS_ERR(request) && posted < COUNT(requests));
    requests[posted++] = request;
}

static int is_stopped(pid_t process)
{
    char path[32], state = 0;
    sprintf(path, "/proc/%d/stat", process);
    FILE *file = fopen(path, "r");
    EQUAL(fscanf(file, "%*d (%*[^)]) %c", &state), 1);
    fclose(file);
    return state == 'T';
}

struct offer {
    uint64_t address;
    char key[1024];
};

static void be_the_target(void)
{
    uint64_t *words[KEYS];
    for (int i = 0; i < KEYS; i++) {
        /* Allocated and registered memory by turns. */
        ucp_mem_map_params_t params = {.field_mask = 7, i % 2 ? calloc(BIG, 1) : NULL, i < 2 ? BIG : 64, i % 2 ? 0 : UCP_MEM_MAP_ALLOCATE};
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
        ucp_mem_h memory;
        void *packed;
        size_t length;
        OK(ucp_mem_map(context, &params, &memory));
        OK(ucp_mem_query(memory, &attr));
        OK(ucp_rkey_pack(context, memory, &packed, &length));
        struct offer offer = {.address = (uintptr_t)(words[i] = attr.address)};
        memcpy(offer.key, packed, length);
        tell(&offer, sizeof offer);
    }
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    pid_t own = getpid();
    tell(&own, sizeof own);
    raise(SIGSTOP);

    uint8_t *in = malloc(BIG);
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        OK(finish(ucp_tag_recv_nbx(worker, in, BIG, 1, ALL_BITS, &plain)));
        CHECK(holds(in, sizes[i / 2], 1));
    }
    size_t length;
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    OK(finish(ucp_stream_recv_nbx(peer, in, BIG, &length, &all)));
    CHECK(holds(in, BIG, 1));
    barrier();
    for (int i = 0; i < KEYS; i++)
        EQUAL(*words[i], 3000);
    EQUAL(callbacks, COUNT(sizes));
    ucp_listener_destroy(listener);
}

static void call_everything(void)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = count_message};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    if (rank)
        return be_the_target();
    static struct offer offers[KEYS];
    struct sockaddr_in server;
    pid_t target;
    for (int i = 0; i < KEYS; i++)
        hear(&offers[i], sizeof *offers);
    hear(&server, sizeof server);
    hear(&target, sizeof target);
    UNTIL(is_stopped(target));

    /* Its handler would run in any call that made progress. */
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    keep(ucp_am_send_nbx(connect_to(address), 0, NULL, 0, NULL, 0, &plain));

    ucp_rkey_h keys[KEYS];
    uint64_t one = 1, old[KEYS];
    uint8_t *out = filled(BIG, 1), *in = malloc(BIG);
    for (int i = 0; i < KEYS; i++) {
        void *pointer;
        OK(ucp_ep_rkey_unpack(peer, offers[i].key, &keys[i]));
        ucp_rkey_ptr(keys[i], offers[i].address, &pointer);
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
        keep(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, offers[i].address, keys[i], &param));
        keep(ucp_atomic_fetch_nb(peer, UCP_ATOMIC_FETCH_OP_FADD, 1, &old[i], 8, offers[i].address, keys[i], NULL));
        /* More than any ring or socket holds. */
        for (int left = 2998; left; left--)
            OK(ucp_atomic_post(peer, UCP_ATOMIC_POST_OP_ADD, 1, 8, offers[i].address, keys[i]));
    }
    for (size_t i = 0; i < COUNT(sizes); i++) {
        keep(ucp_tag_send_nbx(peer, out, sizes[i], 1, &plain));
        keep(ucp_tag_send_sync_nbx(peer, out, sizes[i], 1, &plain));
        keep(ucp_am_send_nbx(peer, 0, NULL, 0, out, sizes[i], &plain));
        for (int k = 0; k < 2; k++) {
            keep(ucp_put_nbx(peer, out, sizes[i], offers[k].address + 8, keys[k], &plain));
            keep(ucp_get_nbx(peer, in, sizes[i], offers[k].address + 8, keys[k], &plain));
            CHECK(ucp_put_nbi(peer, out, sizes[i], offers[k].address + 8, keys[k]) >= 0);
            CHECK(ucp_get_nbi(peer, in, sizes[i], offers[k].address + 8, keys[k]) >= 0);
        }
    }
    keep(ucp_stream_send_nbx(peer, out, BIG, &plain));
    CHECK(!ucp_stream_recv_data_nb(peer, &length));
    OK(ucp_worker_fence(worker));
    keep(ucp_ep_flush_nbx(peer, &plain));
    keep(ucp_worker_flush_nbx(worker, &plain));
    keep(ucp_ep_close_nbx(connect_to(peer_address), &plain));
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof entry}};
    OK(ucp_ep_query(peer, &attr));
    ucp_ep_h client = dial_to(&server, sizeof server);
    OK(ucp_ep_query(client, &attr));
    EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
    EQUAL(callbacks, 0);

    UNTIL(callbacks);
    for (int i = 0; i < 1000; i++)
        ucp_worker_progress(worker);
    force_close(client);
    CHECK(is_stopped(target));
    OK(kill(target, SIGCONT));
    for (size_t i = 0; i < posted; i++)
        OK(finish(requests[i]));
    barrier();
}

static void before_the_first_message(void)
{
    call_everything();
}

static void on_a_connection_in_use(void)
{
    exchange(peer, BIG);
    call_everything();
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(before_the_first_message), CASE(on_a_connection_in_use)};
    features |= UCP_FEATURE_WAKEUP;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
