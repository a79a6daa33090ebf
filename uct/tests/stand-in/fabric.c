/* The stand-in's devices, and the wires between them.
 *
 *   fabric COMMAND...           serves until the command ends, and fails if that did or if a rule was broken
 *   fabric --tell DEVICE WHAT   has a running fabric's device go `down`, come `up`, get a `new-lid`, or `die`
 */
#include "protocol.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

/* An open device. `memory` is its process's, and reads nothing once that has gone. */
struct client { int socket, memory, events, model; struct client *next; };

struct queued { struct request request; struct queued *next; int has_run; };

struct object {
    enum op kind;
    uint32_t number, users;
    struct client *owner;
    /* A region. */
    uint64_t start, length, iova, marks;
    int access;
    /* A completion queue, or a receive queue. */
    uint32_t capacity, first, count;
    struct ring *ring;
    int channel;
    struct receive *receives;
    /* A queue pair. It is stalled while its next request finds no receive buffer, or no peer until the deadline. */
    struct object *cq, *srq, *next_stalled;
    struct ibv_qp_attr attr;
    struct queued *head, *tail;
    int is_stalled;
    double deadline;
};

static struct object *objects[OBJECTS], *stalled;
static struct client *clients;
static struct { int state, lid, is_dead; } ports[COUNT(models)];
static uint32_t newest, highest, violations;
static int not_ready_log;
/* Microseconds between a doorbell and the device's first look at its requests. */
static int lag;
/* What `attempt` gives besides a completion's status. */
enum { NO_BUFFER = -1, NO_ANSWER = -2 };

static int violation(const char *rule) {
    fprintf(stderr, "verbs stand-in: a rule is broken: %s\n", rule);
    violations++;
    return -EINVAL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static struct object *find(uint32_t number, enum op kind) {
    return number < OBJECTS && objects[number] && objects[number]->kind == kind ? objects[number] : NULL;
}

static struct object *make(struct client *owner, enum op kind) {
    do newest = newest % (OBJECTS - 1) + 1; while (objects[newest]);
    if (newest > highest) highest = newest;
    struct object *object = objects[newest] = calloc(1, sizeof *object);
    object->kind = kind, object->number = newest, object->owner = owner;
    return object;
}

static void raise_event(struct client *client, enum ibv_event_type type, uint32_t qp) {
    if (write(client->events, &(struct event){type, qp}, sizeof(struct event)) < 0 && errno == EAGAIN) violation("events are not read");
}

static void complete(struct object *qp, struct ibv_wc wc, uint32_t serial) {
    struct ring *ring = qp->cq->ring;
    if (ring->head - ring->tail == qp->cq->capacity) return (void)violation("a completion queue overflows");
    wc.qp_num = qp->number;
    /* The other fields of a failed completion are not valid. */
    if (wc.status) wc.opcode = wc.byte_len = wc.imm_data = ~0u;
    ring->entries[ring->head % qp->cq->capacity] = (struct completion){wc, serial};
    ring->head++;
    if (atomic_exchange(&ring->is_armed, 0)) (void)!write(qp->cq->channel, "", 1);
}

static void retire(struct object *qp, enum ibv_wc_status status) {
    struct queued *done = qp->head;
    if (status || done->request.wr.send_flags & IBV_SEND_SIGNALED)
        complete(qp, (struct ibv_wc){.wr_id = done->request.wr.wr_id, .status = status}, done->request.serial);
    qp->head = done->next, qp->deadline = 0;
    free(done);
}

static void halt(struct object *qp) {
    while (qp->head) retire(qp, IBV_WC_WR_FLUSH_ERR);
    if (qp->attr.qp_state != IBV_QPS_ERR) raise_event(qp->owner, IBV_EVENT_QP_LAST_WQE_REACHED, qp->number);
    qp->attr.qp_state = IBV_QPS_ERR;
}

/* Where registered bytes lie in their process, or 0 if the key does not allow this. */
static uint64_t resolve(struct client *owner, uint32_t key, uint64_t address, uint64_t length, int access) {
    struct object *region = find(key, REGISTER);
    if (!region || region->owner != owner || (region->access & access) != access) return 0;
    uint64_t offset = address - region->iova;
    return offset <= region->length && length <= region->length - offset ? region->start + offset : 0;
}

static int is_aimed_at(struct object *qp, struct object *peer) {
    const struct model *from = &models[qp->owner->model], *to = &models[peer->owner->model];
    struct ibv_ah_attr *path = &qp->attr.ah_attr;
    union ibv_gid gid;
    gid_of(to, peer->attr.ah_attr.grh.sgid_index, &gid);
    if (qp->attr.dest_qp_num != peer->number || from->wire != to->wire || ports[to - models].state != IBV_PORT_ACTIVE) return 0;
    if (qp->attr.pkey_index != to->pkey_index || path->sl != to->sl || (to->needs_grh && !path->is_global)) return 0;
    if (path->is_global && (memcmp(&gid, &path->grh.dgid, sizeof gid) || path->grh.traffic_class != to->traffic_class)) return 0;
    return to->is_roce || path->dlid == ports[to - models].lid;
}

static int load(struct client *client, void *bytes, size_t length, uint64_t at) {
    return !length || pread(client->memory, bytes, length, at) == (ssize_t)length;
}

static int store(struct client *client, const void *bytes, size_t length, uint64_t at) {
    return !length || pwrite(client->memory, bytes, length, at) == (ssize_t)length;
}

static int deliver(struct object *peer, struct request *request, const char *bytes) {
    struct object *srq = peer->srq;
    if (!srq->count) return (void)!write(not_ready_log, ".", 1), NO_BUFFER;
    struct receive *receive = &srq->receives[srq->first];
    uint64_t to = resolve(peer->owner, receive->sge.lkey, receive->sge.addr, receive->sge.length, IBV_ACCESS_LOCAL_WRITE);
    if (!to || request->sge.length > receive->sge.length) return violation("a receive buffer is unregistered or short"), IBV_WC_REM_OP_ERR;
    if (!store(peer->owner, bytes, request->sge.length, to)) return NO_ANSWER;
    srq->first = (srq->first + 1) % srq->capacity, srq->count--;
    complete(peer, (struct ibv_wc){.wr_id = receive->id, .opcode = IBV_WC_RECV, .byte_len = request->sge.length,
                                   .imm_data = request->wr.imm_data, .wc_flags = IBV_WC_WITH_IMM}, 0);
    return IBV_WC_SUCCESS;
}

static int has_answer(struct request *request) {
    return request->wr.opcode != IBV_WR_SEND_WITH_IMM && request->wr.opcode != IBV_WR_RDMA_WRITE;
}

static int attempt(struct object *qp, struct request *request) {
    static char buffer[MAX_MESSAGE];
    struct object *peer = find(qp->attr.dest_qp_num, MAKE_QP);
    struct ibv_send_wr *wr = &request->wr;
    if (!peer || (peer->attr.qp_state != IBV_QPS_RTR && peer->attr.qp_state != IBV_QPS_RTS)) return NO_ANSWER;
    if (!is_aimed_at(qp, peer) || !is_aimed_at(peer, qp)) return NO_ANSWER;
    if (qp->attr.sq_psn != peer->attr.rq_psn || qp->attr.path_mtu != peer->attr.path_mtu || qp->attr.max_rd_atomic > peer->attr.max_dest_rd_atomic) {
        /* Neither side can know that an offer was changed on its way. */
        if (!getenv("STAND_IN_DAMAGED_OFFERS")) violation("two queue pairs disagree on packet numbers, the MTU or outstanding reads");
        return IBV_WC_REM_INV_REQ_ERR;
    }

    uint32_t length = request->sge.length;
    int is_inline = wr->send_flags & IBV_SEND_INLINE;
    char *bytes = is_inline ? request->bytes : buffer;
    uint64_t local = resolve(qp->owner, request->sge.lkey, request->sge.addr, length, has_answer(request) ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (length && !is_inline && !local) return IBV_WC_LOC_PROT_ERR;
    struct object *source = is_inline || has_answer(request) ? NULL : find(request->sge.lkey, REGISTER);
    if (source && source->access & IBV_ACCESS_ON_DEMAND && source->access & IBV_ACCESS_LOCAL_WRITE)
        return violation("a source's pages would be faulted in for writing"), IBV_WC_LOC_PROT_ERR;
    if (!is_inline && !has_answer(request) && !load(qp->owner, bytes, length, local)) return NO_ANSWER;
    if (wr->opcode == IBV_WR_SEND_WITH_IMM) return deliver(peer, request, bytes);

    int right = wr->opcode == IBV_WR_RDMA_WRITE ? IBV_ACCESS_REMOTE_WRITE : wr->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
    uint32_t key = right == IBV_ACCESS_REMOTE_ATOMIC ? wr->wr.atomic.rkey : wr->wr.rdma.rkey;
    uint64_t remote = resolve(peer->owner, key - OBJECTS, wr->wr.rdma.remote_addr, length, right);
    if ((length && !remote) || !(peer->attr.qp_access_flags & right)) {
        if (peer != qp) raise_event(peer->owner, IBV_EVENT_QP_ACCESS_ERR, peer->number), halt(peer);
        return IBV_WC_REM_ACCESS_ERR;
    }
    if (right == IBV_ACCESS_REMOTE_WRITE) return store(peer->owner, bytes, length, remote) ? IBV_WC_SUCCESS : NO_ANSWER;
    if (!load(peer->owner, bytes, length, remote)) return NO_ANSWER;
    if (right == IBV_ACCESS_REMOTE_ATOMIC) {
        /* Not atomic with the processor, as IBV_ATOMIC_HCA says. */
        uint64_t word;
        memcpy(&word, bytes, 8);
        int is_add = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        if (is_add || word == wr->wr.atomic.compare_add)
            store(peer->owner, &(uint64_t){is_add ? word + wr->wr.atomic.compare_add : wr->wr.atomic.swap}, 8, remote);
    }
    if (!store(qp->owner, bytes, length, local)) return NO_ANSWER;
    uint64_t marks = length ? find(request->sge.lkey, REGISTER)->marks : 0;
    return !marks || store(qp->owner, memset(bytes, 1, length), length, local + marks) ? IBV_WC_SUCCESS : NO_ANSWER;
}

static void run(struct object *qp) {
    if (qp->attr.qp_state == IBV_QPS_ERR) halt(qp);
    while (qp->head) {
        /* Without a fence, a write may take effect before the read or atomic that precedes it. Here it does. */
        struct queued *next = qp->head->next;
        if (has_answer(&qp->head->request) && next && !next->has_run && next->request.wr.opcode == IBV_WR_RDMA_WRITE &&
            !(next->request.wr.send_flags & IBV_SEND_FENCE))
            next->has_run = attempt(qp, &next->request) == IBV_WC_SUCCESS;
        int status = qp->head->has_run ? IBV_WC_SUCCESS : attempt(qp, &qp->head->request);
        if (status == NO_BUFFER && qp->attr.rnr_retry != 7) status = IBV_WC_RNR_RETRY_EXC_ERR;
        if (status == NO_ANSWER && !qp->deadline) qp->deadline = now() + 4.096e-6 * (1u << qp->attr.timeout) * (qp->attr.retry_cnt + 1);
        if (status == NO_ANSWER && now() > qp->deadline) status = IBV_WC_RETRY_EXC_ERR;
        if (status < 0) {
            if (!qp->is_stalled) qp->is_stalled = 1, qp->next_stalled = stalled, stalled = qp;
            return;
        }
        retire(qp, status);
        if (status) halt(qp);
    }
}

/* Tries the stalled queue pairs again: all, or those whose peer receives from `srq`, for as long as that has buffers. */
static void run_stalled(struct object *srq) {
    for (struct object **place = &stalled, *qp; (qp = *place) && (!srq || srq->count);) {
        struct object *peer = find(qp->attr.dest_qp_num, MAKE_QP);
        if (!srq || (peer && peer->srq == srq)) run(qp);
        if (qp->head) place = &qp->next_stalled;
        else *place = qp->next_stalled, qp->is_stalled = 0;
    }
}

static int modify(struct object *qp, struct ibv_qp_attr *attr, int mask) {
    /* The attributes that ibv_modify_qp(3) requires for each step of a reliable-connected queue pair. */
    static const int required[] = {
        [IBV_QPS_INIT] = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
    };
    const struct model *model = &models[qp->owner->model];
    struct ibv_qp_attr *own = &qp->attr;
    struct ibv_ah_attr *path = &attr->ah_attr;
    union ibv_gid gid;
    if (attr->qp_state == IBV_QPS_ERR && mask == IBV_QP_STATE) return halt(qp), 0;
    if (own->qp_state == IBV_QPS_ERR) return -EINVAL;
    if (attr->qp_state != own->qp_state + 1 || attr->qp_state > IBV_QPS_RTS || mask != required[attr->qp_state])
        return violation("a queue pair skips a state, or is given the wrong attributes");
    if (attr->qp_state == IBV_QPS_INIT) {
        if (attr->port_num != 1 || attr->pkey_index >= (model->is_roce ? 1 : COUNT(ib_pkeys))) return violation("no such port or partition key");
        own->pkey_index = attr->pkey_index, own->qp_access_flags = attr->qp_access_flags;
    } else if (attr->qp_state == IBV_QPS_RTR) {
        if ((model->is_roce || model->needs_grh) && !path->is_global) return violation("the port requires a global route header");
        if (path->is_global && (!gid_of(model, path->grh.sgid_index, &gid) || !path->grh.hop_limit)) return violation("a route has no source GID or no hops");
        if (path->port_num != 1 || path->sl > 15 || attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_1024 || attr->rq_psn >> 24 ||
            attr->max_dest_rd_atomic > READS || attr->min_rnr_timer > 31)
            return violation("an attribute for RTR is out of range");
        if (model->has_no_neighbours && memcmp(&gid, &path->grh.dgid, sizeof gid)) return -ETIMEDOUT;
        own->ah_attr = *path, own->path_mtu = attr->path_mtu, own->dest_qp_num = attr->dest_qp_num;
        own->rq_psn = attr->rq_psn, own->max_dest_rd_atomic = attr->max_dest_rd_atomic;
    } else {
        if (attr->sq_psn >> 24 || attr->max_rd_atomic > READS || attr->retry_cnt > 7 || attr->rnr_retry > 7 || attr->timeout > 31)
            return violation("an attribute for RTS is out of range");
        own->sq_psn = attr->sq_psn, own->max_rd_atomic = attr->max_rd_atomic;
        own->timeout = attr->timeout, own->retry_cnt = attr->retry_cnt, own->rnr_retry = attr->rnr_retry;
    }
    own->qp_state = attr->qp_state;
    return 0;
}

static size_t ring_bytes(uint32_t capacity) { return sizeof(struct ring) + capacity * sizeof(struct completion); }

static int destroy(struct object *object) {
    if (object->users) return violation("a queue is destroyed before its queue pairs");
    if (object->kind == MAKE_QP) object->cq->users--, object->srq->users--;
    if (object->kind == MAKE_CQ) munmap(object->ring, ring_bytes(object->capacity)), close(object->channel);
    for (struct queued *queued; (queued = object->head); free(queued)) object->head = queued->next;
    if (object->is_stalled) {
        struct object **place = &stalled;
        while (*place != object) place = &(*place)->next_stalled;
        *place = object->next_stalled;
    }
    objects[object->number] = NULL;
    free(object->receives), free(object);
    return 0;
}

static int tell(uint32_t model, const char *what) {
    enum ibv_event_type type;
    if (!strcmp(what, "down")) ports[model].state = IBV_PORT_DOWN, type = IBV_EVENT_PORT_ERR;
    else if (!strcmp(what, "up")) ports[model].state = IBV_PORT_ACTIVE, type = IBV_EVENT_PORT_ACTIVE;
    else if (!strcmp(what, "new-lid")) ports[model].lid += COUNT(models), type = IBV_EVENT_LID_CHANGE;
    else if (!strcmp(what, "die")) ports[model].state = IBV_PORT_DOWN, ports[model].is_dead = 1, type = IBV_EVENT_DEVICE_FATAL;
    else return -EINVAL;
    for (struct client *client = clients; client; client = client->next)
        if (client->model == (int)model) raise_event(client, type, 0);
    return 0;
}

static int obey(struct client *client, struct command *command, int *fds) {
    struct object *object = objects[command->object % OBJECTS];
    if ((command->op == REGISTER || command->op == MAKE_QP) && ports[client->model].is_dead) return -EIO;
    switch (command->op) {
    case OPEN:
        client->model = command->object, client->events = fds[0];
        fcntl(fds[0], F_SETFL, O_NONBLOCK), fcntl(fds[0], F_SETPIPE_SZ, 1 << 18);
        return 0;
    case QUERY_PORT: return ports[client->model].state << 16 | ports[client->model].lid;
    case REGISTER:
        object = make(client, REGISTER);
        object->start = command->region.start, object->length = command->region.length;
        object->iova = command->region.iova, object->access = command->region.access, object->marks = command->region.marks;
        return object->number;
    case MAKE_CQ:
        object = make(client, MAKE_CQ);
        object->capacity = command->count, object->channel = fds[1];
        object->ring = mmap(NULL, ring_bytes(command->count), PROT_READ | PROT_WRITE, MAP_SHARED, fds[0], 0);
        close(fds[0]), fcntl(fds[1], F_SETFL, O_NONBLOCK);
        return object->number;
    case MAKE_SRQ:
        object = make(client, MAKE_SRQ);
        object->capacity = command->count, object->receives = calloc(command->count, sizeof(struct receive));
        return object->number;
    case MAKE_QP:
        object = make(client, MAKE_QP);
        object->cq = find(command->qp.cq, MAKE_CQ), object->srq = find(command->qp.srq, MAKE_SRQ);
        object->cq->users++, object->srq->users++;
        return object->number;
    case MODIFY_QP: return modify(object, &command->modify.attr, command->modify.mask);
    case DESTROY: return destroy(object);
    case POST_SEND:
        if (lag) usleep(lag);
        for (uint32_t index = 0; index < command->count; index++) {
            struct queued *queued = malloc(sizeof *queued);
            *queued = (struct queued){command->requests[index], NULL, 0};
            object->tail = *(object->head ? &object->tail->next : &object->head) = queued;
        }
        return run(object), 0;
    case POST_RECEIVE:
        if (object->count + command->count > object->capacity) return violation("a receive queue overflows");
        for (uint32_t index = 0; index < command->count; index++)
            object->receives[(object->first + object->count++) % object->capacity] = command->receives[index];
        return run_stalled(object), 0;
    case VIOLATION: return violation(command->text);
    case TELL: return tell(command->object, command->text);
    }
    return -EINVAL;
}

static void forget(struct client *client) {
    /* The queues go when their queue pairs have. */
    for (int pass = 0; pass < 2; pass++)
        for (uint32_t number = 1; number <= highest; number++)
            if (objects[number] && objects[number]->owner == client && !objects[number]->users) destroy(objects[number]);
    struct client **place = &clients;
    while (*place != client) place = &(*place)->next;
    *place = client->next;
    close(client->socket), close(client->memory), close(client->events), free(client);
}

static void serve(struct client *client) {
    static struct command command;
    union { struct cmsghdr header; char bytes[CMSG_SPACE(2 * sizeof(int))]; } control = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){&command, sizeof command}, 1, &control, sizeof control, 0};
    if (recvmsg(client->socket, &message, 0) <= 0) return forget(client);
    int fds[2];
    memcpy(fds, CMSG_DATA(&control.header), sizeof fds);
    int answer = obey(client, &command, fds);
    if (command.op < POST_SEND || command.op == TELL) send(client->socket, &answer, sizeof answer, MSG_NOSIGNAL);
}

static void admit(int listener, int set) {
    struct client *client = malloc(sizeof *client);
    struct ucred peer;
    char path[64];
    int fd = accept(listener, NULL, NULL);
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    snprintf(path, sizeof path, "/proc/%d/mem", peer.pid);
    *client = (struct client){fd, open(path, O_RDWR), -1, -1, clients};
    clients = client;
    epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {client}});
}

/* Lists the devices as the kernel would, in the folder that SYSFS_PATH names. */
static void publish(void) {
    int root = open(getenv("SYSFS_PATH"), O_DIRECTORY | O_CLOEXEC);
    mkdirat(root, "class", 0755), mkdirat(root, "class/infiniband_verbs", 0755), mkdirat(root, "class/infiniband", 0755);
    not_ready_log = openat(root, "not-ready", O_CREAT | O_WRONLY | O_CLOEXEC, 0644);
    for (size_t index = 0; index < COUNT(models); index++) {
        char path[64];
        ports[index].state = models[index].state, ports[index].lid = index + 1;
        if (!is_present(&models[index])) continue;
        snprintf(path, sizeof path, "class/infiniband_verbs/uverbs%zu", index);
        mkdirat(root, path, 0755);
        int file = openat(root, strcat(path, "/ibdev"), O_CREAT | O_WRONLY, 0644);
        dprintf(file, "%s\n", models[index].name), close(file);
        snprintf(path, sizeof path, "class/infiniband/%s", models[index].name);
        mkdirat(root, path, 0755), mkdirat(root, strcat(path, "/ports"), 0755), mkdirat(root, strcat(path, "/1"), 0755);
    }
}

int main(int count, char **arguments) {
    if (count == 4 && !strcmp(arguments[1], "--tell")) {
        struct command command = {TELL};
        int fd = connect_to_fabric(), answer = -1;
        while (command.object < COUNT(models) && strcmp(models[command.object].name, arguments[2])) command.object++;
        snprintf(command.text, sizeof command.text, "%s", arguments[3]);
        if (command.object < COUNT(models) && send(fd, &command, sizeof command, 0) > 0) recv(fd, &answer, sizeof answer, 0);
        return answer != 0;
    }
    struct sockaddr_un address = fabric_address();
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), set = epoll_create1(EPOLL_CLOEXEC), status;
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || chmod(address.sun_path, 0777) || listen(listener, 4096))
        return perror("verbs stand-in"), 1;
    publish();
    lag = atoi(getenv("STAND_IN_LAG") ?: "0");
    pid_t child = fork();
    if (!child) execvp(arguments[1], arguments + 1), perror(arguments[1]), _exit(127);
    signal(SIGPIPE, SIG_IGN);
    epoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {&listener}});
    epoll_ctl(set, EPOLL_CTL_ADD, syscall(SYS_pidfd_open, child, 0), &(struct epoll_event){EPOLLIN, {&child}});
    for (double retried = now();;) {
        struct epoll_event events[64];
        int ready = epoll_wait(set, events, COUNT(events), stalled ? 50 : -1);
        /* The command's end comes last, so that no report of a broken rule is left unread. */
        if (ready == 1 && events->data.ptr == &child) break;
        for (int index = 0; index < ready; index++)
            if (events[index].data.ptr == &listener) admit(listener, set);
            else if (events[index].data.ptr != &child) serve(events[index].data.ptr);
        if (now() > retried + 0.05) run_stalled(NULL), retried = now();
    }
    waitpid(child, &status, 0);
    return violations || !WIFEXITED(status) ? 1 : WEXITSTATUS(status);
}
