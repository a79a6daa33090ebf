/* The stand-in's libibverbs.so.1. It checks what one process can know, and passes the rest to the fabric. */
#include "protocol.h"
#include <dlfcn.h>
#include <endian.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#undef ibv_query_port
#undef ibv_reg_mr_iova
#undef ibv_get_device_list

struct context { const struct model *model; int children; struct verbs_context extended; };
struct region { struct ibv_mr verbs; size_t locked; void *attached; };
struct channel { struct ibv_comp_channel verbs; int writer; struct ibv_cq *cq; };
struct cq { struct ibv_cq verbs; struct ring *ring; size_t bytes; int unacknowledged; };
struct srq { struct ibv_srq verbs; size_t locked; };
struct qp {
    struct ibv_qp verbs;
    struct ibv_qp_cap cap;
    /* A request keeps its place in the send queue until its completion, or a later one, has been polled. */
    _Atomic uint32_t posted, retired;
    int was_connected, is_drained, unacknowledged;
    size_t locked;
};

static struct ibv_device devices[COUNT(models)];
static struct qp *pairs[OBJECTS];
/* Guards `pairs`, their events, and the readers of completion queues. */
static pthread_mutex_t pairs_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;
static _Atomic size_t locked;

static int send_command(struct ibv_context *context, struct command *command, size_t body, const int *fds, int count) {
    union { struct cmsghdr header; char bytes[CMSG_SPACE(2 * sizeof(int))]; } control = {
        {CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec bytes = {command, offsetof(struct command, text) + body};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
    if (count) {
        memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
        message.msg_control = &control, message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }
    return TEMP_FAILURE_RETRY(sendmsg(context->cmd_fd, &message, MSG_NOSIGNAL)) < 0 ? EIO : 0;
}

static int ask(struct ibv_context *context, struct command *command, const int *fds, int count) {
    int answer = -EIO;
    pthread_mutex_lock(&context->mutex);
    if (!send_command(context, command, sizeof command->text, fds, count))
        TEMP_FAILURE_RETRY(recv(context->cmd_fd, &answer, sizeof answer, 0));
    pthread_mutex_unlock(&context->mutex);
    if (answer < 0) errno = -answer;
    return answer;
}

static int destroy(struct ibv_context *context, uint32_t object) {
    return -ask(context, &(struct command){DESTROY, object}, NULL, 0);
}

/* Fails the whole run, since a caller may not look at the result. */
static int violation(struct ibv_context *context, const char *rule) {
    struct command command = {VIOLATION};
    snprintf(command.text, sizeof command.text, "%s", rule);
    send_command(context, &command, sizeof command.text, NULL, 0);
    return errno = EINVAL;
}

/* Adds a line to a file in the folder that SYSFS_PATH names, and waits while a test has that file locked. */
static void record(const char *name, const char *line) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", getenv("SYSFS_PATH"), name);
    int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file >= 0) dprintf(file, "%s\n", line), flock(file, LOCK_SH), close(file);
}

static void unlock_memory(size_t bytes) { locked -= bytes; }

/* STAND_IN_MEMLOCK limits locked memory: to so many bytes, or with "rlimit" as the kernel would. */
static int lock_memory(size_t bytes) {
    const char *setting = getenv("STAND_IN_MEMLOCK");
    struct rlimit limit = {setting ? strtoull(setting, NULL, 10) : RLIM_INFINITY};
    if (setting && !strcmp(setting, "rlimit")) getrlimit(RLIMIT_MEMLOCK, &limit);
    if ((locked += bytes) <= limit.rlim_cur) return 1;
    unlock_memory(bytes), errno = ENOMEM;
    return 0;
}

/* A queue takes a power of two of whole pages. */
static size_t queue_bytes(size_t entries, size_t entry) {
    size_t bytes = 4096;
    while (bytes < entries * entry) bytes *= 2;
    return bytes;
}

static struct context *own(struct ibv_context *context) { return (void *)((char *)context - offsetof(struct context, extended.context)); }

static const struct model *model_of(struct ibv_context *context) { return own(context)->model; }

static void adopt(struct ibv_context *context, int change) {
    __atomic_add_fetch(&own(context)->children, change, __ATOMIC_SEQ_CST);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *out) {
    struct ring *ring = ((struct cq *)verbs)->ring;
    int count = 0;
    if (ring->head == ring->tail) return 0;
    pthread_mutex_lock(&pairs_lock);
    for (; count < most && ring->head != ring->tail; ring->tail++) {
        struct completion *entry = &ring->entries[ring->tail % verbs->cqe];
        struct qp *qp = pairs[entry->wc.qp_num];
        /* As with mlx5, the completions of a destroyed queue pair are lost. */
        if (!qp) continue;
        if (entry->serial) qp->retired = entry->serial;
        out[count++] = entry->wc;
    }
    pthread_mutex_unlock(&pairs_lock);
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    ((struct cq *)cq)->ring->is_armed = !solicited_only;
    return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct command command;
    command.op = POST_RECEIVE, command.object = srq->handle, command.count = 0;
    for (; (*bad = wr); wr = wr->next) {
        if (wr->num_sge != 1 || command.count == BURST) return violation(srq->context, "a receive is malformed");
        command.receives[command.count++] = (struct receive){wr->wr_id, *wr->sg_list};
    }
    return send_command(srq->context, &command, command.count * sizeof(struct receive), NULL, 0);
}

static const char *fault_of(struct qp *qp, struct ibv_send_wr *wr) {
    uint32_t length = wr->num_sge ? wr->sg_list->length : 0;
    int is_atomic = wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    if (qp->verbs.state != IBV_QPS_RTS && qp->verbs.state != IBV_QPS_ERR) return "a request is posted before RTS";
    if (qp->posted - qp->retired >= qp->cap.max_send_wr) return "a send queue overflows";
    if ((uint32_t)wr->num_sge > qp->cap.max_send_sge) return "a request has too many elements";
    if (wr->num_sge && !length) return "an element of length zero means 2 GiB";
    if (length > MAX_MESSAGE) return "a request is longer than max_msg_sz";
    if (is_atomic && (length != 8 || wr->wr.atomic.remote_addr % 8)) return "an atomic is not on an aligned word";
    if (!(wr->send_flags & IBV_SEND_INLINE)) return NULL;
    if (is_atomic || wr->opcode == IBV_WR_RDMA_READ) return "only sends and writes can be inline";
    return length > qp->cap.max_inline_data ? "inline data is longer than the queue pair allows" : NULL;
}

/* A list that holds the word "unpostable" inline is refused whole. */
static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct qp *qp = (struct qp *)verbs;
    struct command command;
    command.op = POST_SEND, command.object = verbs->handle, command.count = 0;
    for (struct ibv_send_wr *one = wr; one; one = one->next)
        if (one->num_sge && one->send_flags & IBV_SEND_INLINE && memmem((void *)one->sg_list->addr, one->sg_list->length, "unpostable", 10))
            return *bad = wr, EIO;
    for (; (*bad = wr); wr = wr->next) {
        const char *fault = command.count == BURST ? "a list is too long for the stand-in" : fault_of(qp, wr);
        if (fault) return violation(verbs->context, fault);
        struct request *request = &command.requests[command.count++];
        *request = (struct request){*wr, wr->num_sge ? *wr->sg_list : (struct ibv_sge){0}, ++qp->posted, ""};
        if (wr->send_flags & IBV_SEND_INLINE) memcpy(request->bytes, (void *)request->sge.addr, request->sge.length);
    }
    return send_command(verbs->context, &command, command.count * sizeof(struct request), NULL, 0);
}

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(COUNT(models) + 1, sizeof *list);
    *count = 0;
    for (size_t index = 0; index < COUNT(models); index++)
        if (is_present(&models[index]) && !models[index].has_no_provider) list[(*count)++] = &devices[index];
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *device) { return models[device - devices].name; }

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input, struct ibv_device_attr_ex *attr, size_t size) {
    struct ibv_device_attr_ex whole = {0};
    if (input || size < sizeof whole.orig_attr) return EINVAL;
    ibv_query_device(context, &whole.orig_attr);
    if (model_of(context)->pages_on_demand)
        whole.odp_caps = (struct ibv_odp_caps){IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT, {IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ}};
    memcpy(attr, &whole, size < sizeof whole ? size : sizeof whole);
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    int fd = connect_to_fabric(), events[2];
    if (fd < 0) return NULL;
    if (pipe2(events, O_CLOEXEC)) return close(fd), NULL;
    struct context *context = calloc(1, sizeof *context);
    context->model = &models[device - devices];
    record("opened", context->model->name);
    context->extended.sz = sizeof context->extended, context->extended.query_device_ex = query_device_ex;
    context->extended.context = (struct ibv_context){
        device, {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_srq_recv = post_srq_recv, .post_send = post_send},
        .cmd_fd = fd, .async_fd = events[0], .mutex = PTHREAD_MUTEX_INITIALIZER, .abi_compat = __VERBS_ABI_IS_EXTENDED};
    ask(&context->extended.context, &(struct command){OPEN, device - devices}, &events[1], 1);
    close(events[1]);
    return &context->extended.context;
}

int ibv_close_device(struct ibv_context *context) {
    if (own(context)->children) violation(context, "a device is closed before its objects are destroyed");
    close(context->cmd_fd), close(context->async_fd), free(own(context));
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){
        .max_qp = OBJECTS, .max_qp_wr = MAX_WR, .max_cqe = MAX_CQE, .max_qp_rd_atom = READS, .max_qp_init_rd_atom = READS,
        .atomic_cap = IBV_ATOMIC_HCA, .max_srq = 1024, .max_srq_wr = MAX_WR, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    const struct model *model = model_of(context);
    int answer = port == 1 ? ask(context, &(struct command){QUERY_PORT}, NULL, 0) : -EINVAL;
    if (answer < 0) return -answer;
    struct ibv_port_attr whole = {
        .state = answer >> 16, .lid = model->is_roce ? 0 : answer, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_1024,
        .gid_tbl_len = 4, .max_msg_sz = MAX_MESSAGE, .pkey_tbl_len = model->is_roce ? 1 : COUNT(ib_pkeys),
        .active_width = 2, .active_speed = model->is_slow ? 1 : 32, .flags = model->is_roce || model->needs_grh ? IBV_QPF_GRH_REQUIRED : 0,
        .link_layer = model->is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
    memcpy(attr, &whole, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    int is_roce = model_of(context)->is_roce;
    if (port != 1 || (size_t)index >= (is_roce ? 1 : COUNT(ib_pkeys))) return violation(context, "no such partition key"), -1;
    *pkey = htobe16(is_roce ? 0xffff : ib_pkeys[index]);
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t most, uint32_t flags, size_t size) {
    int is_roce = model_of(context)->is_roce;
    uint32_t count = 0;
    if (flags || size != sizeof *entries) return -EINVAL;
    for (union ibv_gid gid; gid_of(model_of(context), count, &gid); count++) {
        if (count == most) return -EINVAL;
        /* The network device is loopback. */
        entries[count] = (struct ibv_gid_entry){gid, count, 1, is_roce ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB, is_roce};
    }
    return count;
}

static int names_a_pair(enum ibv_event_type type) {
    return type == IBV_EVENT_QP_LAST_WQE_REACHED || type == IBV_EVENT_QP_ACCESS_ERR;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *out) {
    struct event event;
    while (read(context->async_fd, &event, sizeof event) == sizeof event) {
        *out = (struct ibv_async_event){.element.port_num = 1, .event_type = event.type};
        if (!names_a_pair(event.type)) return 0;
        pthread_mutex_lock(&pairs_lock);
        struct qp *qp = pairs[event.qp];
        if (qp) out->element.qp = &qp->verbs, qp->unacknowledged++, qp->is_drained |= event.type == IBV_EVENT_QP_LAST_WQE_REACHED;
        pthread_mutex_unlock(&pairs_lock);
        if (qp) return 0;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    if (!names_a_pair(event->event_type)) return;
    pthread_mutex_lock(&pairs_lock);
    ((struct qp *)event->element.qp)->unacknowledged--;
    pthread_cond_broadcast(&acknowledged);
    pthread_mutex_unlock(&pairs_lock);
}

const char *ibv_event_type_str(enum ibv_event_type type) {
    return type == IBV_EVENT_DEVICE_FATAL ? "device failure" : type == IBV_EVENT_PORT_ERR ? "port error" : "other event";
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : status == IBV_WC_RETRY_EXC_ERR ? "retries exceeded" : "other status";
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context, adopt(context, 1);
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    adopt(pd->context, -1), free(pd);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, int access) {
    size_t offset = (uintptr_t)start % 4096, pages = (offset + length + 4095) & ~(size_t)4095;
    int writes = access & IBV_ACCESS_LOCAL_WRITE;
    if (!length || iova % 4096 != offset) return violation(pd->context, "a region is empty, or its address is shifted in the page"), NULL;
    if (!writes && access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC))
        return violation(pd->context, "remote writes need local write access"), NULL;
    if (access & IBV_ACCESS_ON_DEMAND) {
        if (!model_of(pd->context)->pages_on_demand || start || length != SIZE_MAX) return violation(pd->context, "the device has no such paging"), NULL;
        if (access & ~(IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE)) return violation(pd->context, "peers could reach all memory"), NULL;
        pages = 0;
    }
    if (!lock_memory(pages)) return NULL;
    /* Pinning fails as this does, where the pages are missing or may not be written. */
    int is_pinned = !madvise((char *)start - offset, pages, writes ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
    int key = is_pinned ? ask(pd->context, &(struct command){REGISTER, .region = {(uintptr_t)start, length, iova, access}}, NULL, 0) : -EFAULT;
    if (key < 0) return unlock_memory(pages), errno = -key, NULL;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){{pd->context, pd, start, length, key, key, key + OBJECTS}, pages};
    adopt(pd->context, 1);
    return &region->verbs;
}

/* As in the kernel, a dmabuf's exporter says where its pages are. The only one is the stand-in for the CUDA driver. */
static void *exporter(const char *call) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? dlsym(driver, call) : NULL;
}

#ifndef WITHOUT_DMABUFS
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
    void *(*attach)(int, uint64_t, size_t, int, uint64_t *) = exporter("stand_in_attach");
    if (model_of(pd->context)->refuses_dmabufs) return errno = EOPNOTSUPP, NULL;
    if (!length || iova % 4096 != offset % 4096) return violation(pd->context, "a region is empty, or its address is shifted in the page"), NULL;
    if (access & ~(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ)) return violation(pd->context, "the stand-in has no such right to a dmabuf"), NULL;
    uint64_t marks = 0;
    void *start = attach ? attach(fd, offset, length, access & IBV_ACCESS_LOCAL_WRITE, &marks) : NULL;
    if (!start) return violation(pd->context, "a region is not within a dmabuf of live memory"), NULL;
    int key = ask(pd->context, &(struct command){REGISTER, .region = {(uintptr_t)start, length, iova, access, marks}}, NULL, 0);
    if (key < 0) return ((void (*)(void *))exporter("stand_in_detach"))(start), errno = -key, NULL;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){{pd->context, pd, (void *)offset, length, key, key, key + OBJECTS}, 0, start};
    adopt(pd->context, 1);
    return &region->verbs;
}
#endif

int ibv_dereg_mr(struct ibv_mr *mr) {
    int error = destroy(mr->context, mr->handle);
    if (((struct region *)mr)->attached) ((void (*)(void *))exporter("stand_in_detach"))(((struct region *)mr)->attached);
    unlock_memory(((struct region *)mr)->locked), adopt(mr->context, -1), free(mr);
    return error;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int fds[2];
    if (pipe2(fds, O_CLOEXEC)) return NULL;
    struct channel *channel = malloc(sizeof *channel);
    *channel = (struct channel){{context, fds[0], 0}, fds[1], NULL};
    adopt(context, 1);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    if (channel->refcnt) return violation(channel->context, "a channel is destroyed before its completion queue");
    close(channel->fd), close(((struct channel *)channel)->writer), adopt(channel->context, -1), free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *verbs, int vector) {
    struct channel *channel = (struct channel *)verbs;
    if (entries < 1 || entries > MAX_CQE || vector) return violation(context, "a completion queue's size or vector is out of range"), NULL;
    size_t bytes = sizeof(struct ring) + entries * sizeof(struct completion);
    int fds[2] = {memfd_create("stand-in-cq", MFD_CLOEXEC), channel->writer};
    if (fds[0] < 0) return NULL;
    struct ring *ring = ftruncate(fds[0], bytes) ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fds[0], 0);
    if (ring == MAP_FAILED) return close(fds[0]), NULL;
    if (!lock_memory(queue_bytes(entries + 1, 64))) return munmap(ring, bytes), close(fds[0]), NULL;
    struct cq *cq = malloc(sizeof *cq);
    *cq = (struct cq){{context, verbs, user, ask(context, &(struct command){MAKE_CQ, 0, entries}, fds, 2), entries}, ring, bytes, 0};
    close(fds[0]), verbs->refcnt++, channel->cq = &cq->verbs, adopt(context, 1);
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs) {
    struct cq *cq = (struct cq *)verbs;
    if (cq->unacknowledged) return violation(verbs->context, "a completion queue is destroyed with events unacknowledged");
    int error = destroy(verbs->context, verbs->handle);
    unlock_memory(queue_bytes(verbs->cqe + 1, 64)), verbs->channel->refcnt--;
    adopt(verbs->context, -1), munmap(cq->ring, cq->bytes), free(cq);
    return error;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    if (read(channel->fd, &(char){0}, 1) != 1) return -1;
    *cq = ((struct channel *)channel)->cq, *user = (*cq)->cq_context;
    ((struct cq *)*cq)->unacknowledged++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { ((struct cq *)cq)->unacknowledged -= count; }

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
    if (init->attr.max_wr > MAX_WR) return violation(pd->context, "a receive queue is too long"), NULL;
    size_t bytes = queue_bytes(init->attr.max_wr + 1, 32);
    if (!lock_memory(bytes)) return NULL;
    struct srq *srq = malloc(sizeof *srq);
    *srq = (struct srq){{pd->context, init->srq_context, pd, ask(pd->context, &(struct command){MAKE_SRQ, 0, init->attr.max_wr}, NULL, 0)}, bytes};
    adopt(pd->context, 1);
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    int error = destroy(srq->context, srq->handle);
    unlock_memory(((struct srq *)srq)->locked), adopt(srq->context, -1), free(srq);
    return error;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    if (init->qp_type != IBV_QPT_RC || !init->srq || init->send_cq != init->recv_cq || init->sq_sig_all || init->cap.max_send_sge > 1)
        return violation(pd->context, "the stand-in has no such queue pair"), NULL;
    if (init->cap.max_inline_data > MAX_INLINE || init->cap.max_send_wr > MAX_WR) return errno = EINVAL, NULL;
    /* As on mlx5, an entry has 36 bytes of headers and takes whole blocks of 64. */
    size_t bytes = queue_bytes(init->cap.max_send_wr, (36 + init->cap.max_inline_data + 63) / 64 * 64);
    if (!lock_memory(bytes)) return NULL;
    int number = ask(pd->context, &(struct command){MAKE_QP, .qp = {init->send_cq->handle, init->srq->handle}}, NULL, 0);
    if (number < 0) return unlock_memory(bytes), NULL;
    struct qp *qp = malloc(sizeof *qp);
    *qp = (struct qp){
        {pd->context, init->qp_context, pd, init->send_cq, init->recv_cq, init->srq, number, number, IBV_QPS_RESET, IBV_QPT_RC},
        init->cap, .locked = bytes};
    pthread_mutex_lock(&pairs_lock);
    pairs[number] = qp;
    pthread_mutex_unlock(&pairs_lock);
    adopt(pd->context, 1);
    return &qp->verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    int answer = ask(qp->context, &(struct command){MODIFY_QP, qp->handle, .modify = {*attr, mask}}, NULL, 0);
    if (answer == -ETIMEDOUT) record("neighbours-sought", model_of(qp->context)->name);
    if (answer < 0) return -answer;
    qp->state = attr->qp_state;
    ((struct qp *)qp)->was_connected |= qp->state == IBV_QPS_RTR;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    struct qp *qp = (struct qp *)verbs;
    pthread_mutex_lock(&pairs_lock);
    while (qp->unacknowledged) pthread_cond_wait(&acknowledged, &pairs_lock);
    pairs[verbs->qp_num] = NULL;
    pthread_mutex_unlock(&pairs_lock);
    if (qp->was_connected && !qp->is_drained) violation(verbs->context, "a queue pair is destroyed before LAST_WQE_REACHED");
    int error = destroy(verbs->context, verbs->handle);
    unlock_memory(qp->locked), adopt(verbs->context, -1), free(qp);
    return error;
}
