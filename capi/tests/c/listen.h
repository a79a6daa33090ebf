/* Connections through a listener on loopback. Rank 0 listens. */
#pragma once
#include "pair.h"
#include <netinet/in.h>

static ucp_conn_request_h incoming;
static ucp_ep_h accepted;

static inline void on_request(ucp_conn_request_h request, void *arg)
{
    CHECK(arg == &incoming);
    incoming = request;
}

static inline void on_accept(ucp_ep_h ep, void *arg)
{
    CHECK(arg == &accepted);
    accepted = ep;
}

/* Listens on a free loopback port, and tells the peer which. */
static inline ucp_listener_h listen_with(uint64_t handler)
{
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler,
                                    .sockaddr = {(struct sockaddr *)&any_port, sizeof any_port},
                                    .accept_handler = {on_accept, &accepted},
                                    .conn_handler = {on_request, &incoming}};
    ucp_listener_h listener, second;
    OK(ucp_listener_create(worker, &params, &listener));
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_query(listener, &attr));
    params.sockaddr.addr = (struct sockaddr *)&attr.sockaddr;
    static int listeners;
    if (!listeners++)
        EQUAL(ucp_listener_create(worker, &params, &second), UCS_ERR_BUSY);
    tell(&attr.sockaddr, sizeof any_port);
    return listener;
}

static inline ucp_ep_h create(ucp_ep_params_t params)
{
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_failure, &failures};
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static inline ucp_ep_h dial_to(const void *server, socklen_t length)
{
    return create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                    .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                    .sockaddr = {server, length}});
}

static inline ucp_ep_h dial(void)
{
    struct sockaddr_in server;
    hear(&server, sizeof server);
    return dial_to(&server, sizeof server);
}

/* A port that is ours, and where nobody listens. */
static inline int hold_port(struct sockaddr_in *address)
{
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int holder = socket(AF_INET, SOCK_STREAM, 0);
    OK(bind(holder, (struct sockaddr *)address, sizeof *address));
    OK(getsockname(holder, (struct sockaddr *)address, &(socklen_t){sizeof *address}));
    return holder;
}

/* What the error handler gets when nobody listens. */
static inline ucs_status_t refusal(void)
{
    struct sockaddr_in nobody;
    int holder = hold_port(&nobody);
    ucp_ep_h ep = dial_to(&nobody, sizeof nobody);
    UNTIL(failures);
    force_close(ep);
    close(holder);
    EQUAL(failures, 1);
    return failure;
}

static inline ucp_ep_h establish(void)
{
    if (rank)
        return dial();
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    UNTIL(incoming);
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    OK(ucp_conn_request_query(incoming, &attr));
    EQUAL(((struct sockaddr_in *)&attr.client_address)->sin_addr.s_addr, htonl(INADDR_LOOPBACK));
    ucp_ep_h ep = create((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = incoming});
    OK(ucp_ep_flush(ep));
    ucp_listener_destroy(listener);
    return ep;
}
