/* What ucp.h and ucp_def.h say of contexts, workers, listeners and endpoints. C UCX must pass these too. */
#include "listen.h"
#include <sys/epoll.h>

#define PORT(storage) ((struct sockaddr_in *)&(storage))->sin_port

static ucp_worker_h worker_with(ucp_worker_params_t params)
{
    ucp_worker_h made;
    OK(ucp_worker_create(context, &params, &made));
    return made;
}

static void every_feature_and_hint_is_accepted(void)
{
    ucp_params_t params = {.field_mask = (UCP_PARAM_FIELD_NODE_LOCAL_ID << 1) - 1,
                           .features = (UCP_FEATURE_DEVICE << 1) - 1,
                           .tag_sender_mask = 0xff,
                           .mt_workers_shared = 1,
                           .estimated_num_eps = 1000,
                           .estimated_num_ppn = 4,
                           .name = "a name that is longer than the room for one"};
    ucp_context_h second;
    OK(ucp_init(&params, NULL, &second));
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_THREAD_MODE};
    OK(ucp_context_query(second, &attr));
    EQUAL(strlen(attr.name), UCP_ENTITY_NAME_MAX - 1);
    EQUAL(attr.thread_mode, UCS_THREAD_MODE_MULTI);
    ucp_cleanup(second);
    ucp_worker_destroy(worker_with((ucp_worker_params_t){
        .field_mask = UCP_WORKER_PARAM_FIELD_CPU_MASK | UCP_WORKER_PARAM_FIELD_EVENTS | UCP_WORKER_PARAM_FIELD_FLAGS,
        .events = UCP_WAKEUP_RX,
        .flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK}));
}

static void default_names_are_unique(void)
{
    ucp_context_h second;
    OK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, NULL, &second));
    ucp_context_attr_t contexts[2] = {{.field_mask = UCP_ATTR_FIELD_NAME}, {.field_mask = UCP_ATTR_FIELD_NAME}};
    OK(ucp_context_query(context, &contexts[0]));
    OK(ucp_context_query(second, &contexts[1]));
    CHECK(strcmp(contexts[0].name, contexts[1].name));
    ucp_cleanup(second);

    ucp_worker_h other = worker_with((ucp_worker_params_t){0});
    ucp_worker_attr_t workers[2] = {{.field_mask = UCP_WORKER_ATTR_FIELD_NAME}, {.field_mask = UCP_WORKER_ATTR_FIELD_NAME}};
    OK(ucp_worker_query(worker, &workers[0]));
    OK(ucp_worker_query(other, &workers[1]));
    CHECK(strcmp(workers[0].name, workers[1].name));
    ucp_worker_destroy(other);

    ucp_ep_h ep = connect_to(peer_address);
    ucp_ep_attr_t eps[2] = {{.field_mask = UCP_EP_ATTR_FIELD_NAME}, {.field_mask = UCP_EP_ATTR_FIELD_NAME}};
    OK(ucp_ep_query(peer, &eps[0]));
    OK(ucp_ep_query(ep, &eps[1]));
    CHECK(strcmp(eps[0].name, eps[1].name));
    barrier();
    finish(ucp_ep_close_nbx(ep, &plain));
}

static void a_worker_in_an_event_set_reports_there(void)
{
    int set = epoll_create1(0), descriptor;
    ucp_worker_h other = worker_with((ucp_worker_params_t){
        .field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA, .event_fd = set, .user_data = &set});
    EQUAL(ucp_worker_get_efd(other, &descriptor), UCS_ERR_UNSUPPORTED);
    while (ucp_worker_arm(other) == UCS_ERR_BUSY)
        ucp_worker_progress(other);
    OK(ucp_worker_signal(other));
    struct epoll_event event;
    EQUAL(epoll_wait(set, &event, 1, 1000 * DEADLINE_SECONDS), 1);
    CHECK(event.data.ptr == &set);
    EQUAL(ucp_worker_arm(other), UCS_ERR_BUSY);
    ucp_worker_destroy(other);
}

static void missing_fields_are_refused(void)
{
    ucp_ep_h ep;
    ucp_listener_h listener;
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {.sockaddr = {(struct sockaddr *)&any_port, sizeof any_port},
                                    .accept_handler = {on_accept, NULL},
                                    .conn_handler = {on_request, NULL}};
    params.field_mask = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    EQUAL(ucp_listener_create(worker, &params, &listener), UCS_ERR_INVALID_PARAM);
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR;
    EQUAL(ucp_listener_create(worker, &params, &listener), UCS_ERR_INVALID_PARAM);
    params.field_mask |= UCP_LISTENER_PARAM_FIELD_CONN_HANDLER | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER;
    EQUAL(ucp_listener_create(worker, &params, &listener), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_ep_create(worker, &(ucp_ep_params_t){0}, &ep), UCS_ERR_INVALID_PARAM);
    ucp_ep_params_t client = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .address = (void *)peer_address};
    EQUAL(ucp_ep_create(worker, &client, &ep), UCS_ERR_INVALID_PARAM);
}

static void an_endpoint_from_an_address_has_no_sockets(void)
{
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR};
    EQUAL(ucp_ep_query(peer, &attr), UCS_ERR_NOT_CONNECTED);
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    EQUAL(ucp_ep_query(peer, &attr), UCS_ERR_NOT_CONNECTED);
    ucp_transport_entry_t entry = {.device_name = "untouched"};
    attr = (ucp_ep_attr_t){.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof(char *)}};
    OK(ucp_ep_query(peer, &attr));
    CHECK(attr.transports.num_entries == 1 && entry.transport_name && !strcmp(entry.device_name, "untouched"));
}

static void a_client_chooses_its_address_and_id(void)
{
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    struct sockaddr_in local;
    ucp_ep_h ep;
    if (rank) {
        struct sockaddr_in server;
        ucp_worker_h first = worker;
        hear(&server, sizeof server);
        close(hold_port(&local));
        tell(&local, sizeof local);
        worker = worker_with((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 1ull << 40});
        ep = create((ucp_ep_params_t){
            .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR,
            .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
            .sockaddr = {(struct sockaddr *)&server, sizeof server},
            .local_sockaddr = {(struct sockaddr *)&local, sizeof local}});
        exchange(ep, 100);
        OK(ucp_ep_query(ep, &attr));
        EQUAL(PORT(attr.local_sockaddr), local.sin_port);
        barrier();
        force_close(ep);
        ucp_worker_destroy(worker);
        worker = first;
        return;
    }
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    UNTIL(incoming);
    ucp_conn_request_attr_t request = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    OK(ucp_conn_request_query(incoming, &request));
    hear(&local, sizeof local);
    EQUAL(PORT(request.client_address), local.sin_port);
    EQUAL(request.client_id, 1ull << 40);
    ep = create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = incoming});
    OK(ucp_ep_query(ep, &attr));
    EQUAL(PORT(attr.remote_sockaddr), PORT(request.client_address));
    exchange(ep, 100);
    barrier();
    force_close(ep);
    ucp_listener_destroy(listener);
}

static void a_client_can_be_queried_before_it_is_accepted(void)
{
    ucp_ep_h ep;
    if (rank) {
        struct sockaddr_in server;
        hear(&server, sizeof server);
        ep = dial_to(&server, sizeof server);
        ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
        OK(ucp_ep_query(ep, &attr));
        EQUAL(PORT(attr.remote_sockaddr), server.sin_port);
        ucp_transport_entry_t entries[4];
        attr = (ucp_ep_attr_t){.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {entries, 4, sizeof *entries}};
        OK(ucp_ep_query(ep, &attr));
        barrier();
    } else {
        ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        barrier();
        UNTIL(incoming);
        ep = create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = incoming});
        OK(ucp_ep_flush(ep));
        ucp_listener_destroy(listener);
    }
    exchange(ep, 100);
    barrier();
    force_close(ep);
}

static void another_worker_can_accept(void)
{
    ucp_worker_h first = worker;
    ucp_listener_h listener = rank ? NULL : listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    if (listener) {
        UNTIL(incoming);
        worker = worker_with((ucp_worker_params_t){0});
    }
    ucp_ep_h ep = rank ? dial() : create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = incoming});
    exchange(ep, 70000);
    barrier();
    force_close(ep);
    if (listener) {
        ucp_worker_destroy(worker);
        ucp_listener_destroy(listener);
    }
    worker = first;
}

static void a_refused_client_is_told(void)
{
    /* C UCX gives the second in a few runs of a hundred. ucp_pressure.c holds rucx to the first. */
    ucs_status_t status = refusal();
    CHECK(status == UCS_ERR_NOT_CONNECTED || status == UCS_ERR_CONNECTION_RESET);
}

static void user_data_takes_the_place_of_the_handlers_argument(void)
{
    if (!rank) {
        ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        UNTIL(incoming);
        OK(ucp_listener_reject(listener, incoming));
        barrier();
        return ucp_listener_destroy(listener);
    }
    struct sockaddr_in server;
    hear(&server, sizeof server);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_USER_DATA |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .sockaddr = {(struct sockaddr *)&server, sizeof server},
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_failure, NULL},
                              .user_data = &failures};
    ucp_ep_h ep;
    OK(ucp_ep_create(worker, &params, &ep));
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_USER_DATA};
    OK(ucp_ep_query(ep, &attr));
    CHECK(attr.user_data == &failures);
    UNTIL(failures);
    force_close(ep);
    barrier();
}

static void failover_can_be_asked_for(void)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address = (void *)peer_address,
                              .err_mode = UCP_ERR_HANDLING_MODE_FAILOVER};
    ucp_ep_h ep;
    OK(ucp_ep_create(worker, &params, &ep));
    force_close(ep);
}

static void a_forced_close_cancels_what_is_outstanding(void)
{
    ucp_ep_h ep = establish();
    exchange(ep, 8);
    static char big[8 << 20];
    size_t length;
    if (rank) {
        void *send = ucp_tag_send_nbx(ep, big, sizeof big, 5, &plain), *read = ucp_stream_recv_nbx(ep, big, 1, &length, &plain);
        force_close(ep);
        EQUAL(finish(send), UCS_ERR_CANCELED);
        EQUAL(finish(read), UCS_ERR_CANCELED);
        EQUAL(failures, 0);
    } else {
        UNTIL(failures);
        EQUAL(failure, UCS_ERR_CONNECTION_RESET);
        force_close(ep);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(every_feature_and_hint_is_accepted),
        CASE(default_names_are_unique),
        CASE(a_worker_in_an_event_set_reports_there),
        CASE(missing_fields_are_refused),
        CASE(an_endpoint_from_an_address_has_no_sockets),
        CASE(a_client_chooses_its_address_and_id),
        CASE(a_client_can_be_queried_before_it_is_accepted),
        CASE(another_worker_can_accept),
        CASE(a_refused_client_is_told),
        CASE(user_data_takes_the_place_of_the_handlers_argument),
        CASE(failover_can_be_asked_for),
        CASE(a_forced_close_cancels_what_is_outstanding),
    };
    features |= UCP_FEATURE_WAKEUP;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
