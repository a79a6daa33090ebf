/* Sleeping, waking, and one worker shared by several threads. */
#include "pair.h"
#include <pthread.h>
#include <sys/epoll.h>

static int descriptor;

static void sleep_in_poll(void)
{
    ucs_status_t status = ucp_worker_arm(worker);
    if (status == UCS_ERR_BUSY)
        return;
    OK(status);
    EQUAL(poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, -1), 1);
}

static void sleep_in_wait(void)
{
    OK(ucp_worker_wait(worker));
}

static void finish_asleep(void *request, void (*nap)(void))
{
    CHECK(!UCS_PTR_IS_ERR(request));
    while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(worker) && ucp_request_check_status(request) == UCS_INPROGRESS)
            nap();
    OK(finish(request));
}

static void ping_pong(void (*nap)(void))
{
    for (size_t i = 0; i < 100; i++) {
        size_t length = sizes[i / 2 % (COUNT(sizes) - 1)];
        uint8_t *bytes = filled(length, (int)i % 2 == rank ? i : 0);
        finish_asleep((int)i % 2 == rank ? ucp_tag_send_nbx(peer, bytes, length, i, &plain)
                                         : ucp_tag_recv_nbx(worker, bytes, length, i, ALL_BITS, &plain),
                      nap);
        CHECK(holds(bytes, length, i));
        free(bytes);
    }
}

static void messages_wake_the_descriptor(void)
{
    OK(ucp_worker_get_efd(worker, &descriptor));
    ping_pong(sleep_in_poll);
}

static void messages_wake_a_wait(void)
{
    ping_pong(sleep_in_wait);
}

static int signalled;

static void *signal_later(void *unused)
{
    usleep(20000); /* so that the sleeper is likely to be asleep; either order must work */
    ucp_worker_progress(worker);
    __atomic_store_n(&signalled, 1, __ATOMIC_SEQ_CST);
    OK(ucp_worker_signal(worker));
    return unused;
}

static void another_thread_can_wake_a_wait(void)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, signal_later, NULL));
    while (!__atomic_load_n(&signalled, __ATOMIC_SEQ_CST))
        if (!ucp_worker_progress(worker))
            sleep_in_wait();
    OK(pthread_join(thread, NULL));
    OK(ucp_worker_signal(worker));
    EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
}

static void events_can_go_to_the_callers_epoll_set(void)
{
    ucp_worker_h second;
    struct epoll_event event;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                  .event_fd = epoll_create1(0),
                                  .user_data = &event};
    OK(ucp_worker_create(context, &params, &second));
    while (ucp_worker_arm(second) == UCS_ERR_BUSY)
        ucp_worker_progress(second);
    OK(ucp_worker_signal(second));
    EQUAL(epoll_wait(params.event_fd, &event, 1, -1), 1);
    CHECK(event.data.ptr == &event);
    ucp_worker_destroy(second);
    close(params.event_fd);
}

static void count_call(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *calls)
{
    (void)request, (void)info;
    OK(status);
    ++*(size_t *)calls;
}

static void *converse(void *tag)
{
    size_t calls = 0;
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = count_call,
        .user_data = &calls};
    for (size_t i = 0; i < 100; i++) {
        size_t length = sizes[i % (COUNT(sizes) - 2)];
        uint8_t *out = filled(length, i + (uintptr_t)tag), *in = malloc(length);
        void *send = ucp_tag_send_nbx(peer, out, length, (uintptr_t)tag, &plain);
        OK(finish(ucp_tag_recv_nbx(worker, in, length, (uintptr_t)tag, ALL_BITS, &param)));
        EQUAL(calls, i + 1);
        OK(finish(send));
        CHECK(holds(in, length, i + (uintptr_t)tag));
        free(out);
        free(in);
    }
    return NULL;
}

static void threads_share_a_worker(void)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    OK(ucp_worker_query(worker, &attr));
    EQUAL(attr.thread_mode, UCS_THREAD_MODE_MULTI);
    pthread_t threads[4];
    for (uintptr_t i = 0; i < COUNT(threads); i++)
        OK(pthread_create(&threads[i], NULL, converse, (void *)i));
    for (size_t i = 0; i < COUNT(threads); i++)
        OK(pthread_join(threads[i], NULL));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(messages_wake_the_descriptor),
        CASE(messages_wake_a_wait),
        CASE(another_thread_can_wake_a_wait),
        CASE(events_can_go_to_the_callers_epoll_set),
        CASE(threads_share_a_worker),
    };
    features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
    thread_mode = UCS_THREAD_MODE_MULTI;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
