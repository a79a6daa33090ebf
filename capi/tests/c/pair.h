/* Runs each case in two fresh processes, each with a worker and an endpoint to the other. */
#pragma once
#include "check.h"
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>

#define OK(call) EQUAL(call, UCS_OK)
#define ALL_BITS (~(ucp_tag_t)0)
#define ALL_FEATURES                                                                \
    (UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |    \
     UCP_FEATURE_STREAM | UCP_FEATURE_AM)
#define SLOT_MAGIC 0x5107

/* The client's part of a request. */
struct slot {
    int magic;
    int calls;
};

static const size_t sizes[] = {0, 1, 8, 57, 1000, 8192, 70000, 300000, 3000001};
static const ucp_request_param_t plain;

static int rank, side_channel, live_slots;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h peer;
static char address_room[4097], *const peer_address = address_room + 1; /* at an odd address on purpose */
static int failures;
static ucs_status_t failure;

/* A program sets these before `run_pairs`. */
static uint64_t features = ALL_FEATURES;
static ucs_thread_mode_t thread_mode = UCS_THREAD_MODE_SINGLE;
static ucp_err_handling_mode_t error_mode = UCP_ERR_HANDLING_MODE_NONE;
static unsigned remote_rights = UCP_MEM_MAP_PROT_REMOTE_READ | UCP_MEM_MAP_PROT_REMOTE_WRITE;

static inline void step(void)
{
    if (!ucp_worker_progress(worker))
        sched_yield();
}
#define UNTIL(condition) \
    while (!(condition)) \
    step()

/* UCS_PTR_STATUS, which would make a call twice. */
static inline ucs_status_t returned(ucs_status_ptr_t pointer)
{
    return UCS_PTR_STATUS(pointer);
}

static inline ucs_status_t finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

static inline void tell(const void *bytes, size_t length)
{
    EQUAL(send(side_channel, bytes, length, MSG_NOSIGNAL), length);
}

static inline size_t hear(void *bytes, size_t capacity)
{
    ssize_t length;
    UNTIL((length = recv(side_channel, bytes, capacity, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
    CHECK(length > 0);
    return length;
}

static inline void barrier(void)
{
    char byte = 0;
    tell(&byte, 1);
    hear(&byte, 1);
}

static inline void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    (void)ep;
    CHECK(arg == &failures);
    failures++;
    failure = status;
}

static inline void init_slot(void *request)
{
    *(struct slot *)request = (struct slot){SLOT_MAGIC, 0};
    live_slots++;
}

static inline void clean_slot(void *request)
{
    EQUAL(((struct slot *)request)->magic, SLOT_MAGIC);
    live_slots--;
}

static inline ucp_ep_h connect_to(const void *address)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .address = address,
        .err_mode = error_mode,
        .err_handler = {on_failure, &failures}};
    if (error_mode == UCP_ERR_HANDLING_MODE_PEER)
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER;
    ucp_ep_h ep;
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static inline void open_worker(void)
{
    /* Fields outside the mask hold rubbish, as they do in real clients. */
    ucp_params_t params;
    memset(&params, 0xa5, sizeof params);
    params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                        UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP;
    params.features = features;
    params.request_size = sizeof(struct slot);
    params.request_init = init_slot;
    params.request_cleanup = clean_slot;
    OK(ucp_init(&params, NULL, &context));

    ucp_worker_params_t worker_params;
    memset(&worker_params, 0xa5, sizeof worker_params);
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker_params.thread_mode = thread_mode;
    OK(ucp_worker_create(context, &worker_params, &worker));
}

static inline void swap_addresses(void)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    tell(address, length);
    ucp_worker_release_address(worker, address);
    hear(peer_address, sizeof address_room - 1);
    peer = connect_to(peer_address);
}

static inline void start(void)
{
    open_worker();
    swap_addresses();
}

static inline void stop(void)
{
    if (peer) {
        barrier();
        finish(ucp_ep_close_nbx(peer, &plain));
        barrier();
    }
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    EQUAL(live_slots, 0);
}

static inline void force_close(ucp_ep_h ep)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    finish(ucp_ep_close_nbx(ep, &param));
}

/* Both sides send `length` bytes on `ep`, and check what the other has sent. */
static inline void exchange(ucp_ep_h ep, size_t length)
{
    uint8_t *out = filled(length, length), *in = calloc(length + 1, 1);
    void *send = ucp_tag_send_nbx(ep, out, length, 1000, &plain);
    OK(finish(ucp_tag_recv_nbx(worker, in, length, 1000, ALL_BITS, &plain)));
    OK(finish(send));
    CHECK(holds(in, length, length));
    free(out);
    free(in);
}

/* Maps `length` bytes at `base` (or allocates them), and swaps keys with the peer. */
struct window {
    ucp_mem_h memory;
    uint8_t *local;
    uint64_t remote;
    ucp_rkey_h key;
};

static inline struct window open_window(void *base, size_t length)
{
    struct window window;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_PROT,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | remote_rights,
        .address = base,
        .length = length,
        .flags = base ? 0 : UCP_MEM_MAP_ALLOCATE};
    OK(ucp_mem_map(context, &params, &window.memory));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    OK(ucp_mem_query(window.memory, &attr));
    CHECK(attr.length >= length);
    window.local = base ? base : attr.address;
    if (length)
        memset(window.local, 0, length);

    void *packed;
    size_t packed_length;
    char theirs[1025];
    OK(ucp_rkey_pack(context, window.memory, &packed, &packed_length));
    tell(packed, packed_length);
    ucp_rkey_buffer_release(packed);
    hear(theirs + 1, sizeof theirs - 1);
    OK(ucp_ep_rkey_unpack(peer, theirs + 1, &window.key));
    tell(&window.local, sizeof window.local);
    hear(&window.remote, sizeof window.remote);
    return window;
}

static inline void close_window(struct window window)
{
    OK(ucp_worker_flush(worker));
    ucp_rkey_destroy(window.key);
    barrier();
    OK(ucp_mem_unmap(context, window.memory));
}

/* Rank 1 may end by SIGKILL in a case whose name says "killed". */
static inline int run_pairs(const struct test_case *cases, size_t count, int argc, char **argv)
{
    int failed = 0, ran = 0;
    /* The deadline, the waits and the cases about signals must not depend on what was inherited. */
    sigset_t none;
    sigemptyset(&none);
    OK(sigprocmask(SIG_SETMASK, &none, NULL));
    signal(SIGALRM, SIG_DFL);
    signal(SIGCHLD, SIG_DFL);
    for (size_t i = 0; i < count; i++) {
        if (!selected(cases[i].name, argc, argv))
            continue;
        int ends[2];
        pid_t children[2];
        OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
        for (rank = 0; rank < 2; rank++)
            if (!(children[rank] = fork())) {
                alarm(DEADLINE_SECONDS);
                side_channel = ends[rank];
                close(ends[!rank]);
                start();
                cases[i].run();
                stop();
                exit(0);
            }
        close(ends[0]);
        close(ends[1]);
        for (int left = 2; left; left--) {
            int status;
            int who = wait(&status) == children[1];
            if (!status || (who && status == SIGKILL && strstr(cases[i].name, "killed")))
                continue;
            fprintf(stderr, "FAILED %s: rank %d ended with status %#x\n", cases[i].name, who, status);
            if (left == 2)
                kill(children[!who], SIGKILL);
            failed = 1;
        }
        ran++;
    }
    return failed || !ran;
}
