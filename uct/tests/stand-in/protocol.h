/* A stand-in for libibverbs, for tests. library.c is what a program loads. It hands everything to one other process,
 * fabric.c, which plays all the devices: so a request runs after its call returns, and needs nothing of its target. */
#pragma once
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { OBJECTS = 1 << 20, BURST = 32, MAX_INLINE = 256, MAX_WR = 32767, MAX_CQE = 1 << 22, READS = 16, MAX_MESSAGE = 8 << 20 };

/* Each has one port. Packets pass only between devices on the same wire, and only with the values that both demand. */
static const struct model {
    const char *name;
    int is_roce, wire, state, needs_grh, pkey_index, sl, traffic_class;
    /* The IPv4 address in its GID table, if it has one. */
    const char *address;
    int has_no_gid, has_no_neighbours, has_no_provider, pages_on_demand, refuses_dmabufs, is_slow;
} models[] = {
    /* The first partition key is a limited member's, and two of those cannot talk. */
    {"ib", .state = IBV_PORT_ACTIVE, .pkey_index = 1},
    {"ib_slow", .state = IBV_PORT_ACTIVE, .pkey_index = 1, .is_slow = 1},
    {"ib_second", .state = IBV_PORT_ACTIVE, .pkey_index = 1},
    {"ib_grh", .state = IBV_PORT_ACTIVE, .pkey_index = 1, .needs_grh = 1},
    {"ib_tenant", .state = IBV_PORT_ACTIVE, .pkey_index = 2, .sl = 5},
    {"ib_far", .state = IBV_PORT_ACTIVE, .pkey_index = 1, .wire = 1},
    {"ib_flaky", .state = IBV_PORT_ACTIVE, .pkey_index = 1},
    {"ib_doomed", .state = IBV_PORT_ACTIVE, .pkey_index = 1},
    {"ib_brittle", .state = IBV_PORT_ACTIVE, .pkey_index = 1},
    {"ib_odp", .state = IBV_PORT_ACTIVE, .pkey_index = 1, .pages_on_demand = 1},
    {"ib_no_dmabuf", .state = IBV_PORT_ACTIVE, .pkey_index = 1, .refuses_dmabufs = 1},
    {"ib_down", .state = IBV_PORT_DOWN},
    {"ib_unmanaged", .state = IBV_PORT_INIT},
    {"ib_alien", .has_no_provider = 1},
    {"roce", 1, 2, IBV_PORT_ACTIVE, .traffic_class = 106, .address = "127.0.0.1"},
    {"roce_class", 1, 2, IBV_PORT_ACTIVE, .traffic_class = 32, .address = "127.0.0.2"},
    {"roce_mute", 1, 2, IBV_PORT_ACTIVE, .traffic_class = 106, .address = "127.0.0.3", .has_no_neighbours = 1},
    {"roce_unrouted", 1, 3, IBV_PORT_ACTIVE, .traffic_class = 106, .address = "192.0.2.1"},
    {"roce_bare", 1, 2, IBV_PORT_ACTIVE, .has_no_gid = 1},
};
static const uint16_t ib_pkeys[] = {0x7fff, 0x8001, 0x8002, 0};

/* A work request, with its inline bytes. */
struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
    uint32_t serial;
    char bytes[MAX_INLINE];
};

enum op { OPEN, QUERY_PORT, REGISTER, MAKE_CQ, MAKE_SRQ, MAKE_QP, MODIFY_QP, DESTROY, POST_SEND, POST_RECEIVE, VIOLATION, TELL };

/* Those before POST_SEND, and TELL, are answered with an int: an object's number, or a negative errno. */
struct command {
    enum op op;
    uint32_t object, count;
    union {
        /* Unless `marks` is zero, each byte that is written is also marked, that much further on. */
        struct { uint64_t start, length, iova; int access; uint64_t marks; } region;
        struct { uint32_t cq, srq; } qp;
        struct { struct ibv_qp_attr attr; int mask; } modify;
        struct receive { uint64_t id; struct ibv_sge sge; } receives[BURST];
        struct request requests[BURST];
        char text[200];
    };
};

/* A completion queue, in shared memory. The fabric releases `head` and the library `tail`, and each acquires the other's. */
struct ring {
    _Atomic uint64_t head, tail;
    _Atomic int is_armed;
    struct completion { struct ibv_wc wc; uint32_t serial; } entries[];
};

struct event { enum ibv_event_type type; uint32_t qp; };

static inline int is_present(const struct model *model) {
    char list[1024], name[64];
    snprintf(list, sizeof list, ",%s,", getenv("STAND_IN_DEVICES"));
    snprintf(name, sizeof name, ",%s,", model->name);
    return strstr(list, name) || strstr(list, ",all,");
}

static inline struct sockaddr_un fabric_address(void) {
    struct sockaddr_un address = {AF_UNIX, ""};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/fabric", getenv("SYSFS_PATH"));
    return address;
}

static inline int connect_to_fabric(void) {
    struct sockaddr_un address = fabric_address();
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
    close(fd);
    return -1;
}

/* As on Soft-RoCE, a link-local GID comes before the one with an IPv4 address. */
static inline int gid_of(const struct model *model, int index, union ibv_gid *gid) {
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = model - models + 1}};
    if (index != 1 || !model->address) return index == 0 && !model->has_no_gid;
    *gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff}};
    return sscanf(model->address, "%hhu.%hhu.%hhu.%hhu", gid->raw + 12, gid->raw + 13, gid->raw + 14, gid->raw + 15) == 4;
}
