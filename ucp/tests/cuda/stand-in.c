/* A stand-in for the CUDA driver, libcuda.so.1. It is for tests only, and is never part of the product.
 *
 * It is at least as strict as the real one. contract.c states what it takes that to be.
 *
 * - Device memory cannot be touched by the processor: the caller's address is PROT_NONE, and copies use a second mapping.
 * - A thread runs the streams' work late, in order within a stream and in a seeded order across them. A copy reads its
 *   source only then.
 * - The first device exports dmabufs, and sees what an adapter writes there only after a flush. The second exports none.
 * - What CUDA leaves undefined is an abort, which also leaves a line in $STAND_IN_DIR/violations.
 *
 * STAND_IN_DIR          a directory for the files behind cuMemAlloc, through which processes share them
 * STAND_IN_SEED         the seed of the order
 * STAND_IN_LENIENT      if set, memory may be freed while another process has it mapped, as real drivers allow in practice
 * CUDA_VISIBLE_DEVICES  which of the two devices this process sees, and in what order
 *
 * Tests call the functions at the end whose names begin with stand_in_, and so does the stand-in for libibverbs.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { DEVICES = 2, PAGE = 4096, GRANULE = 2 << 20, DEPTH = 32 };

struct CUctx_st {
    int ordinal, references;
    CUresult failure; /* sticky */
    CUstream legacy;
};

enum kind { ALLOCATED, POOLED, MANAGED, PINNED, OPENED, RESERVED, CHUNK };

/* Memory from cuMemCreate, or an import of it. */
struct chunk {
    int descriptor, references, ordinal;
    size_t len;
    CUmemAllocationHandleType kinds;
};

struct range {
    enum kind kind;
    uintptr_t start;
    size_t len;
    char *bytes; /* where copies reach it */
    CUcontext context;
    int ordinal, opens;
    bool synchronizes; /* CU_POINTER_ATTRIBUTE_SYNC_MEMOPS */
    unsigned readers; /* the devices that have access to a chunk */
    uint64_t id, name;
    struct chunk *chunk;
    struct range *next;
};

/* One recording of an event. */
struct mark {
    int references;
    bool has_ended;
};

struct work {
    enum { COPY, FILL, RECORD, AWAIT, AWAIT_VALUE, CALLBACK } kind;
    uintptr_t to, from;
    size_t len;
    unsigned value;
    char *snapshot;
    struct mark *mark;
    CUstreamCallback callback;
    void *argument;
    struct work *next;
};

struct CUstream_st {
    CUcontext context;
    struct work *first, *last;
    bool is_destroyed;
    CUstream next;
};

struct CUevent_st {
    CUcontext context;
    struct mark *mark;
};

struct ipc_handle {
    uint64_t name, process, len;
};

/* The contents of the file that stands for a dmabuf. */
struct dmabuf {
    uint64_t process, id, start, len;
};

/* An adapter's registration. Its view is of the memory itself, or else `is_buffered`: bytes that wait for a flush,
 * followed by as many marks that tell which have been written. */
struct attachment {
    uintptr_t start;
    size_t len, view_len;
    char *view;
    bool is_buffered;
    CUcontext context;
    struct attachment *next;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_added = PTHREAD_COND_INITIALIZER, work_ended = PTHREAD_COND_INITIALIZER;
static bool is_started, is_forked, is_held, orders_rdma, flushes_rdma = true;
static struct attachment *attachments;
static int visible[DEVICES], visible_count;
static struct CUctx_st primaries[DEVICES];
static struct range *ranges, *freed;
static CUstream streams;
static uint64_t process, last_id;
static unsigned seed;
static long copied_on_device, opens, attached;
static char failing_call[64];
static CUresult failing_with;
static __thread CUcontext stack[DEPTH];
static __thread int depth;
static __thread bool is_in_callback;

static void path_of(char path[4096], uint64_t name)
{
    const char *directory = getenv("STAND_IN_DIR");
    snprintf(path, 4096, name ? "%s/%016lx" : "%s/violations", directory ? directory : "/nonexistent", name);
}

static void violation(const char *what)
{
    char path[4096];
    path_of(path, 0);
    dprintf(open(path, O_WRONLY | O_CREAT | O_APPEND, 0666), "%s\n", what);
    dprintf(2, "CUDA stand-in: %s\n", what);
    abort();
}

static uint64_t random_word(void)
{
    uint64_t word;
    if (getrandom(&word, sizeof word, 0) != sizeof word) abort();
    return word | 1;
}

static CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

static void unlock(bool *is_locked)
{
    if (*is_locked) pthread_mutex_unlock(&mutex);
}

static CUresult enter(const char *call, bool needs_context, bool *is_locked)
{
    if (is_in_callback) return CUDA_ERROR_NOT_PERMITTED;
    if (is_forked) return CUDA_ERROR_NOT_INITIALIZED;
    *is_locked = pthread_mutex_lock(&mutex) == 0;
    if (!is_started) return CUDA_ERROR_NOT_INITIALIZED;
    if (!strcmp(call, failing_call)) return failing_with;
    if (!needs_context) return CUDA_SUCCESS;
    return current() && current()->references ? current()->failure : CUDA_ERROR_INVALID_CONTEXT;
}

/* Holds the lock until the function returns. */
#define ENTER(needs_context)                                      \
    __attribute__((cleanup(unlock))) bool is_locked = false;      \
    CUresult entered = enter(__func__, needs_context, &is_locked); \
    if (entered != CUDA_SUCCESS) return entered
#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error

/* Memory. */

static struct range *find(uintptr_t address, bool is_reservation)
{
    for (struct range *range = ranges; range; range = range->next)
        if (address - range->start < range->len && (range->kind == RESERVED) == is_reservation) return range;
    return NULL;
}

static struct range *find_start(uintptr_t address, enum kind kind)
{
    struct range *range = find(address, kind == RESERVED);
    return range && range->start == address && range->kind == kind ? range : NULL;
}

static struct range *add(enum kind kind, void *start, size_t len, char *bytes)
{
    struct range *range = malloc(sizeof *range);
    *range = (struct range){kind, (uintptr_t)start, len, bytes, .id = ++last_id, .next = ranges};
    if (kind != POOLED && kind != CHUNK && kind != RESERVED) range->context = current();
    range->ordinal = current() ? current()->ordinal : 0;
    return ranges = range;
}

static void *map(size_t len, int descriptor)
{
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    return start == MAP_FAILED ? NULL : start;
}

/* An address that the processor cannot touch. One that was freed comes back if it has this length. */
static void *reserve(size_t len)
{
    for (struct range **link = &freed; *link; link = &(*link)->next)
        if ((*link)->len == len) {
            struct range *range = *link;
            void *start = (void *)range->start;
            *link = range->next;
            free(range);
            return start;
        }
    /* A gap follows it, so that a copy past its end is noticed. */
    char *start = mmap(NULL, len + GRANULE + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) abort();
    return start + -(uintptr_t)start % GRANULE;
}

static bool overlaps(uintptr_t start, size_t len, const struct range *range)
{
    return start < range->start + range->len && range->start < start + len;
}

static void take_out(struct range *range)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        for (struct work *work = stream->first; work; work = work->next)
            if (work->kind <= FILL && (overlaps(work->to, work->len, range) || overlaps(work->from, work->len, range)))
                violation("memory was freed or unmapped while a copy that uses it had not ended");
    for (struct attachment *attachment = attachments; attachment; attachment = attachment->next)
        if (overlaps(attachment->start, attachment->len, range)) violation("memory was freed or unmapped while an adapter had it registered");
    struct range **link = &ranges;
    while (*link != range) link = &(*link)->next;
    *link = range->next;
    if (range->bytes) munmap(range->bytes, range->len);
    if (range->kind == MANAGED || range->kind == PINNED || range->kind == CHUNK) return free(range);
    range->next = freed;
    freed = range;
}

/* Whether a range is all memory that the driver knows, or else -1 if it begins so and does not go on. */
static int is_known(uintptr_t start, size_t len)
{
    struct range *range = find(start, false);
    if (!range) return find(start, true) ? -1 : 0;
    if (range->kind == CHUNK && !range->readers) return -1;
    size_t left = range->start + range->len - start;
    if (len <= left) return 1;
    return range->kind == CHUNK && is_known(start + left, len - left) == 1 ? 1 : -1;
}

/* Where the device reaches an address, and cuts `len` to what lies side by side there. */
static char *reach(uintptr_t address, size_t *len)
{
    struct range *range = find(address, false);
    if (!range) return (char *)address;
    if (*len > range->start + range->len - address) *len = range->start + range->len - address;
    return range->bytes + (address - range->start);
}

static bool is_on_device(uintptr_t address)
{
    struct range *range = find(address, false);
    return range && range->kind != PINNED;
}

static CUresult allocate(CUdeviceptr *out, size_t len, enum kind kind)
{
    REQUIRE(len, INVALID_VALUE);
    REQUIRE(len < (size_t)1 << 36, OUT_OF_MEMORY);
    uint64_t name = kind == ALLOCATED ? random_word() : 0;
    int descriptor = -1;
    if (name) {
        char path[4096];
        path_of(path, name);
        descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        REQUIRE(descriptor >= 0 && ftruncate(descriptor, len) == 0, OUT_OF_MEMORY);
    }
    char *bytes = map(len, descriptor);
    if (name) close(descriptor);
    REQUIRE(bytes, OUT_OF_MEMORY);
    /* New memory is not zero. */
    memset(bytes, 0xDB, len < PAGE ? len : PAGE);
    struct range *range = add(kind, kind == MANAGED || kind == PINNED ? bytes : reserve(len), len, bytes);
    range->name = name;
    *out = range->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *out, size_t len)
{
    ENTER(true);
    return allocate(out, len, ALLOCATED);
}

CUresult cuMemAllocAsync(CUdeviceptr *out, size_t len, CUstream stream)
{
    ENTER(true);
    return allocate(out, len, POOLED);
}

CUresult cuMemAllocManaged(CUdeviceptr *out, size_t len, unsigned flags)
{
    ENTER(true);
    return allocate(out, len, MANAGED);
}

CUresult cuMemHostAlloc(void **out, size_t len, unsigned flags)
{
    ENTER(true);
    return allocate((CUdeviceptr *)out, len, PINNED);
}

CUresult cuMemFree(CUdeviceptr address)
{
    ENTER(true);
    struct range *range = find(address, false);
    REQUIRE(range && range->start == address && range->kind <= MANAGED, INVALID_VALUE);
    if (range->name) {
        char path[4096];
        path_of(path, range->name);
        /* Each importer holds a shared lock, until it closes the handle or dies. */
        int descriptor = open(path, O_RDONLY | O_CLOEXEC);
        if (descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0 && !getenv("STAND_IN_LENIENT"))
            violation("memory was freed while another process had its IPC handle open");
        unlink(path);
        close(descriptor);
    }
    take_out(range);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start)
{
    ENTER(true);
    struct range *range = find_start((uintptr_t)start, PINNED);
    REQUIRE(range, INVALID_VALUE);
    take_out(range);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *len, CUdeviceptr address)
{
    ENTER(true);
    struct range *range = find(address, false);
    REQUIRE(range, NOT_FOUND);
    *start = range->start;
    *len = range->len;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **places, CUdeviceptr address)
{
    ENTER(false);
    const struct range none = {.kind = RESERVED, .ordinal = CU_DEVICE_INVALID}, *range = find(address, false) ?: &none;
    for (unsigned i = 0; i < count; i++) switch (names[i]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)places[i] = range->context; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(unsigned *)places[i] = range == &none ? 0 : range->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
            break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)places[i] = range->id; break;
        case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(bool *)places[i] = range->synchronizes; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)places[i] = range->kind == MANAGED; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)places[i] = range->ordinal; break;
        case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *(bool *)places[i] = range->kind == ALLOCATED; break;
        case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: *(uint64_t *)places[i] = range->chunk ? range->chunk->kinds : 0; break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    return CUDA_SUCCESS;
}

/* IPC handles. */

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address)
{
    ENTER(true);
    struct range *range = find(address, false);
    REQUIRE(range && range->kind == ALLOCATED, INVALID_VALUE);
    memset(out, 0, sizeof *out);
    memcpy(out, &(struct ipc_handle){range->name, process, range->len}, sizeof(struct ipc_handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *out, CUipcMemHandle packed, unsigned flags)
{
    ENTER(true);
    struct ipc_handle handle;
    memcpy(&handle, &packed, sizeof handle);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && handle.name, INVALID_VALUE);
    REQUIRE(handle.process != process, INVALID_CONTEXT);
    struct range *range = ranges;
    while (range && !(range->kind == OPENED && range->name == handle.name && range->context == current())) range = range->next;
    if (!range) {
        char path[4096];
        path_of(path, handle.name);
        int descriptor = open(path, O_RDWR | O_CLOEXEC);
        REQUIRE(descriptor >= 0, INVALID_HANDLE);
        /* The mapping keeps the lock. */
        char *bytes = flock(descriptor, LOCK_SH) == 0 ? map(handle.len, descriptor) : NULL;
        close(descriptor);
        REQUIRE(bytes, MAP_FAILED);
        range = add(OPENED, reserve(handle.len), handle.len, bytes);
        range->name = handle.name;
    }
    range->opens++;
    opens++;
    *out = range->start;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    ENTER(true);
    struct range *range = find_start(address, OPENED);
    REQUIRE(range, INVALID_VALUE);
    if (--range->opens == 0) take_out(range);
    return CUDA_SUCCESS;
}

/* Virtual memory. */

static CUresult new_chunk(CUmemGenericAllocationHandle *out, struct chunk chunk)
{
    REQUIRE(chunk.descriptor >= 0, OUT_OF_MEMORY);
    *out = (uintptr_t)memcpy(malloc(sizeof chunk), &chunk, sizeof chunk);
    return CUDA_SUCCESS;
}

static void release(struct chunk *chunk)
{
    if (--chunk->references > 0) return;
    close(chunk->descriptor);
    free(chunk);
}

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags option)
{
    ENTER(false);
    *out = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t len, const CUmemAllocationProp *properties, unsigned long long flags)
{
    ENTER(false);
    REQUIRE(len && len % GRANULE == 0 && (unsigned)properties->location.id < (unsigned)visible_count, INVALID_VALUE);
    int descriptor = memfd_create("stand-in-chunk", MFD_CLOEXEC);
    REQUIRE(ftruncate(descriptor, len) == 0, OUT_OF_MEMORY);
    return new_chunk(out, (struct chunk){descriptor, 1, properties->location.id, len, properties->requestedHandleTypes});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(false);
    release((struct chunk *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address)
{
    ENTER(false);
    struct range *range = find((uintptr_t)address, false);
    REQUIRE(range && range->chunk, INVALID_VALUE);
    range->chunk->references++;
    *out = (uintptr_t)range->chunk;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType kind, unsigned long long flags)
{
    ENTER(false);
    struct chunk *chunk = (struct chunk *)handle;
    REQUIRE(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && chunk->kinds & kind, INVALID_VALUE);
    REQUIRE((*(int *)out = fcntl(chunk->descriptor, F_DUPFD_CLOEXEC, 0)) >= 0, OPERATING_SYSTEM);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *out, void *number, CUmemAllocationHandleType kind)
{
    ENTER(false);
    struct stat status;
    REQUIRE(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && fstat((intptr_t)number, &status) == 0, INVALID_VALUE);
    opens++;
    return new_chunk(out, (struct chunk){fcntl((intptr_t)number, F_DUPFD_CLOEXEC, 0), 1, 0, status.st_size, 0});
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t len, size_t alignment, CUdeviceptr hint, unsigned long long flags)
{
    ENTER(false);
    REQUIRE(len && len % GRANULE == 0 && len < (size_t)1 << 40, INVALID_VALUE);
    *out = add(RESERVED, reserve(len), len, NULL)->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t len)
{
    ENTER(false);
    struct range *reserved = find_start(start, RESERVED);
    REQUIRE(reserved && reserved->len == len, INVALID_VALUE);
    for (struct range *range = ranges; range; range = range->next)
        REQUIRE(range == reserved || !overlaps(start, len, range), INVALID_VALUE);
    take_out(reserved);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t len, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    ENTER(false);
    struct chunk *chunk = (struct chunk *)handle;
    struct range *reserved = find(start, true);
    REQUIRE(reserved && start + len <= reserved->start + reserved->len && !find(start, false), INVALID_VALUE);
    REQUIRE(offset == 0 && len == chunk->len, NOT_SUPPORTED);
    struct range *range = add(CHUNK, (void *)start, len, map(len, chunk->descriptor));
    range->ordinal = chunk->ordinal;
    range->chunk = chunk;
    chunk->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t len)
{
    ENTER(false);
    struct range *range = find_start(start, CHUNK);
    REQUIRE(range && range->len == len, INVALID_VALUE);
    struct chunk *chunk = range->chunk;
    take_out(range);
    release(chunk);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t len, const CUmemAccessDesc *access, size_t count)
{
    ENTER(false);
    REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    REQUIRE((unsigned)access->location.id < (unsigned)visible_count, INVALID_DEVICE);
    for (uintptr_t at = start; at < start + len;) {
        struct range *range = find_start(at, CHUNK);
        REQUIRE(range, INVALID_VALUE);
        range->readers |= 1 << access->location.id;
        at += range->len;
    }
    return CUDA_SUCCESS;
}

/* Streams and events. */

static void drop_mark(struct mark *mark)
{
    if (mark && --mark->references == 0) free(mark);
}

static bool may_run(CUstream stream)
{
    struct work *work = stream->first;
    if (!work || stream->context->failure) return work;
    switch (work->kind) {
    case AWAIT: return work->mark->has_ended;
    case AWAIT_VALUE: return (int32_t)(__atomic_load_n((uint32_t *)work->from, __ATOMIC_ACQUIRE) - work->value) >= 0;
    case COPY: return !is_held;
    default: return true;
    }
}

static void run(CUstream stream)
{
    struct work *work = stream->first;
    CUresult failure = stream->context->failure;
    if (work->kind == COPY && !failure && is_on_device(work->to) && is_on_device(work->from)) copied_on_device += work->len;
    for (size_t done = 0, len; work->kind <= FILL && !failure && (len = work->len - done); done += len) {
        char *to = reach(work->to + done, &len);
        if (work->kind == FILL) {
            memset(to, work->value, len);
        } else {
            char *from = work->snapshot ? work->snapshot + done : reach(work->from + done, &len);
            memmove(to, from, len);
        }
    }
    if (work->kind == RECORD) work->mark->has_ended = true;
    if (work->kind == CALLBACK) {
        pthread_mutex_unlock(&mutex);
        is_in_callback = true;
        work->callback(stream, failure, work->argument);
        is_in_callback = false;
        pthread_mutex_lock(&mutex);
    }
    stream->first = work->next;
    drop_mark(work->mark);
    free(work->snapshot);
    free(work);
    pthread_cond_broadcast(&work_ended);
}

static void *device(void *unused)
{
    pthread_mutex_lock(&mutex);
    for (;;) {
        CUstream chosen = NULL;
        int candidates = 0;
        bool has_work = false;
        for (CUstream *link = &streams, stream; (stream = *link);) {
            if (stream->is_destroyed && !stream->first) {
                *link = stream->next;
                free(stream);
                continue;
            }
            has_work |= stream->first != NULL;
            if (may_run(stream) && rand_r(&seed) % ++candidates == 0) chosen = stream;
            link = &stream->next;
        }
        if (chosen) run(chosen);
        if (!has_work) pthread_cond_wait(&work_added, &mutex);
        /* The pause lets callers in, and makes the work late. */
        if (!chosen || rand_r(&seed) % 16 == 0) {
            pthread_mutex_unlock(&mutex);
            nanosleep(&(struct timespec){0, has_work && !chosen ? 200000 : 1000}, NULL);
            pthread_mutex_lock(&mutex);
        }
    }
    return unused;
}

static CUstream new_stream(CUcontext context)
{
    CUstream stream = malloc(sizeof *stream);
    *stream = (struct CUstream_st){context, .next = streams};
    return streams = stream;
}

/* Null unless it is a live stream of the current context. */
static CUstream resolve(CUstream wanted)
{
    if ((uintptr_t)wanted <= (uintptr_t)CU_STREAM_PER_THREAD) return current()->legacy;
    CUstream stream = streams;
    while (stream && stream != wanted) stream = stream->next;
    return stream && !stream->is_destroyed && stream->context == current() ? stream : NULL;
}

static CUresult add_work(CUstream stream, struct work work)
{
    REQUIRE(stream = resolve(stream), INVALID_HANDLE);
    struct work *added = memcpy(malloc(sizeof work), &work, sizeof work);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    if (work.mark) work.mark->references++;
    pthread_cond_signal(&work_added);
    return CUDA_SUCCESS;
}

static CUresult synchronize(CUstream stream)
{
    struct mark mark = {1, false};
    CUresult result = add_work(stream, (struct work){RECORD, .mark = &mark});
    while (result == CUDA_SUCCESS && !mark.has_ended) pthread_cond_wait(&work_ended, &mutex);
    return result ?: current()->failure;
}

/* Pageable memory is read at once, so the copy may return before it has landed. It is written before the return. */
static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream, bool is_synchronous)
{
    int knows_to = is_known(to, len), knows_from = is_known(from, len);
    REQUIRE(knows_to >= 0 && knows_from >= 0, INVALID_VALUE);
    REQUIRE(resolve(stream), INVALID_HANDLE);
    char *snapshot = knows_from ? NULL : memcpy(malloc(len), (void *)from, len);
    add_work(stream, (struct work){COPY, to, snapshot ? 0 : from, len, .snapshot = snapshot});
    bool is_strict = (knows_to && find(to, false)->synchronizes) || (knows_from && find(from, false)->synchronizes);
    bool waits = !knows_to || (is_synchronous && (is_strict || (knows_from && !(is_on_device(to) && is_on_device(from)))));
    return waits ? synchronize(stream) : CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream)
{
    ENTER(true);
    return copy(to, from, len, stream, false);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t len)
{
    ENTER(true);
    return copy(to, from, len, NULL, true);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t len, CUstream stream)
{
    ENTER(true);
    REQUIRE(is_known(to, len) == 1, INVALID_VALUE);
    return add_work(stream, (struct work){FILL, to, 0, len, value});
}

CUresult cuStreamCreate(CUstream *out, unsigned flags)
{
    ENTER(true);
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
    *out = new_stream(current());
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
    ENTER(true);
    REQUIRE(resolve(stream) == stream, INVALID_HANDLE);
    stream->is_destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER(true);
    return synchronize(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    ENTER(true);
    return event->mark ? add_work(stream, (struct work){AWAIT, .mark = event->mark}) : CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    ENTER(true);
    struct range *range = find(address, false);
    REQUIRE(range && range->kind == PINNED && flags == CU_STREAM_WAIT_VALUE_GEQ, INVALID_VALUE);
    return add_work(stream, (struct work){AWAIT_VALUE, .from = address, .value = value});
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *argument, unsigned flags)
{
    ENTER(true);
    return add_work(stream, (struct work){CALLBACK, .callback = callback, .argument = argument});
}

CUresult cuEventCreate(CUevent *out, unsigned flags)
{
    ENTER(true);
    *out = calloc(1, sizeof **out);
    (*out)->context = current();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    ENTER(true);
    drop_mark(event->mark);
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    ENTER(true);
    REQUIRE(event->context == current() && resolve(stream), INVALID_HANDLE);
    drop_mark(event->mark);
    event->mark = calloc(1, sizeof *event->mark);
    event->mark->references = 1;
    return add_work(stream, (struct work){RECORD, .mark = event->mark});
}

/* Nothing is captured: these only forbid what a capture in the global mode forbids. */
static int captures;
static __thread CUstreamCaptureMode capture_mode;

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    ENTER(true);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_GLOBAL, NOT_SUPPORTED);
    captures++;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
    ENTER(true);
    captures--;
    *graph = NULL;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    ENTER(true);
    REQUIRE(!captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED);
    return !event->mark || event->mark->has_ended ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

/* RDMA. */

static bool has_dmabufs(int ordinal) { return visible[ordinal] == 0; }

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute name, CUdevice device)
{
    ENTER(false);
    REQUIRE((unsigned)device < (unsigned)visible_count, INVALID_DEVICE);
    switch (name) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *out = has_dmabufs(device); break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: *out = orders_rdma * CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: *out = flushes_rdma * CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address)
{
    ENTER(true);
    struct range *range = find(address, false);
    REQUIRE(range && name == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
    REQUIRE(range->kind != CHUNK, NOT_SUPPORTED);
    range->synchronizes = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

#ifndef WITHOUT_DMABUFS
CUresult cuMemGetHandleForAddressRange(void *out, CUdeviceptr start, size_t len, CUmemRangeHandleType kind, unsigned long long flags)
{
    ENTER(true);
    if (start % PAGE || len % PAGE) violation("the range of a dmabuf is not of whole pages");
    struct range *range = find(start, false);
    REQUIRE(range && len && kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags, INVALID_VALUE);
    REQUIRE(has_dmabufs(range->ordinal), NOT_SUPPORTED);
    /* An allocation has all of its last page. */
    REQUIRE((range->kind == ALLOCATED || range->kind == CHUNK) && is_known(start, len - PAGE + 1) == 1, INVALID_VALUE);
    struct dmabuf dmabuf = {process, range->id, start, len};
    int descriptor = *(int *)out = memfd_create("stand-in-dmabuf", MFD_CLOEXEC);
    REQUIRE(write(descriptor, &dmabuf, sizeof dmabuf) == sizeof dmabuf, OPERATING_SYSTEM);
    return CUDA_SUCCESS;
}
#endif

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope)
{
    ENTER(true);
    if (!flushes_rdma) violation("RDMA writes are flushed on a device that does not offer that");
    REQUIRE(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX && scope >= CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, INVALID_VALUE);
    for (struct attachment *it = attachments; it; it = it->next) {
        if (!it->is_buffered || it->context != current()) continue;
        char *marks = it->view + it->len, *end = marks + it->len;
        for (char *mark = marks; (mark = memchr(mark, 1, end - mark));) {
            size_t len = strnlen(mark, end - mark);
            char *to = reach(it->start + (mark - marks), &len);
            memcpy(to, mark - it->len, len);
            memset(mark, 0, len);
        }
    }
    return CUDA_SUCCESS;
}

/* Devices and contexts. */

static void in_child(void) { is_forked = true; }

CUresult cuInit(unsigned flags)
{
    REQUIRE(!is_forked, NOT_INITIALIZED);
    __attribute__((cleanup(unlock))) bool is_locked = pthread_mutex_lock(&mutex) == 0;
    if (is_started) return CUDA_SUCCESS;
    for (const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1"; *list; list++)
        if ((unsigned)(*list - '0') < DEVICES && visible_count < DEVICES) visible[visible_count++] = *list - '0';
    REQUIRE(visible_count, NO_DEVICE);
    process = random_word();
    seed = atoi(getenv("STAND_IN_SEED") ?: "1");
    pthread_atfork(NULL, NULL, in_child);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    is_started = pthread_create(&thread, NULL, device, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return is_started ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
#define NAME(error) \
    if (code == CUDA_ERROR_##error) return *name = "CUDA_ERROR_" #error, CUDA_SUCCESS;
    NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(NO_DEVICE) NAME(INVALID_DEVICE) NAME(INVALID_CONTEXT)
    NAME(INVALID_HANDLE) NAME(ILLEGAL_ADDRESS) NAME(PEER_ACCESS_UNSUPPORTED) NAME(NOT_SUPPORTED)
    *name = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(false);
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(false);
    REQUIRE((unsigned)ordinal < (unsigned)visible_count, INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device)
{
    ENTER(false);
    REQUIRE((unsigned)device < (unsigned)visible_count, INVALID_DEVICE);
    snprintf(name, room, "Stand-in %d", visible[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device)
{
    ENTER(false);
    REQUIRE((unsigned)device < (unsigned)visible_count, INVALID_DEVICE);
    CUcontext context = *out = &primaries[device];
    context->ordinal = device;
    context->references++;
    context->legacy = context->legacy ?: new_stream(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    ENTER(false);
    REQUIRE((unsigned)device < (unsigned)visible_count, INVALID_DEVICE);
    *flags = 0;
    *is_active = primaries[device].references > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    ENTER(false);
    REQUIRE(context >= primaries && context < primaries + DEVICES, INVALID_CONTEXT);
    if (depth == DEPTH) violation("contexts are pushed and not popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *out)
{
    ENTER(false);
    REQUIRE(depth, INVALID_CONTEXT);
    *out = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *out)
{
    ENTER(false);
    *out = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    ENTER(true);
    *device = current()->ordinal;
    return CUDA_SUCCESS;
}

/* What tests may ask of it. */

#define LOCK() __attribute__((cleanup(unlock))) bool is_locked = pthread_mutex_lock(&mutex) == 0

/* While it holds, no copy is made, so whoever waits for one hangs. */
void stand_in_hold(int holds)
{
    LOCK();
    is_held = holds;
}

/* Has every later call of this exported name fail with `code`. An empty name ends that. */
void stand_in_fail(const char *call, int code)
{
    LOCK();
    snprintf(failing_call, sizeof failing_call, "%s", call);
    failing_with = code;
}

/* Whether devices see an adapter's writes with no flush, and whether they offer one. */
void stand_in_order_rdma(int is_ordered, int flushes)
{
    LOCK();
    orders_rdma = is_ordered;
    flushes_rdma = flushes;
}

/* Where an adapter reaches some bytes of a dmabuf, or null if it has no such bytes. It marks its writes `marks` further on. */
void *stand_in_attach(int descriptor, uint64_t offset, size_t len, int is_written, uint64_t *marks)
{
    LOCK();
    struct dmabuf dmabuf;
    if (pread(descriptor, &dmabuf, sizeof dmabuf, 0) != sizeof dmabuf || dmabuf.process != process) return NULL;
    struct range *range = find(dmabuf.start, false);
    uintptr_t start = dmabuf.start + offset;
    if (!range || range->id != dmabuf.id || offset + len > dmabuf.len || is_known(start, len) != 1) return NULL;
    bool is_buffered = is_written && !orders_rdma;
    size_t view_len = is_buffered ? 2 * len : dmabuf.len;
    char *view = map(view_len, -1);
    /* With no old length, mremap makes a second mapping of shared pages. */
    for (size_t done = 0, part; !is_buffered && done < view_len; done += (part + PAGE - 1) / PAGE * PAGE) {
        part = view_len - done;
        char *bytes = reach(dmabuf.start + done, &part);
        if (mremap(bytes, 0, part, MREMAP_MAYMOVE | MREMAP_FIXED, view + done) == MAP_FAILED) abort();
    }
    struct attachment *attachment = malloc(sizeof *attachment);
    *attachment = (struct attachment){start, len, view_len, view, is_buffered, &primaries[range->ordinal], attachments};
    attachments = attachment;
    attached++;
    *marks = is_buffered ? len : 0;
    return is_buffered ? view : view + offset;
}

/* Writes that have not been flushed are lost. */
void stand_in_detach(char *reached)
{
    LOCK();
    struct attachment **link = &attachments;
    while ((uintptr_t)reached - (uintptr_t)(*link)->view >= (*link)->view_len) link = &(*link)->next;
    struct attachment *attachment = *link;
    *link = attachment->next;
    munmap(attachment->view, attachment->view_len);
    free(attachment);
}

/* As though a kernel had faulted: each context fails for good. */
void stand_in_fault(void)
{
    LOCK();
    for (int i = 0; i < DEVICES; i++) primaries[i].failure = CUDA_ERROR_ILLEGAL_ADDRESS;
}

/* 0: the bytes copied from device to device. 1: the imports so far. 2: those that are mapped now. 3: the bytes that are
 * pinned. 4: the allocations of cuMemAlloc. 5: the copies that have not been made. 6: the registrations by adapters so
 * far. 7: those that last. */
long stand_in_count(int what)
{
    LOCK();
    long counts[] = {copied_on_device, opens, 0, 0, 0, 0, attached, 0};
    for (struct attachment *attachment = attachments; attachment; attachment = attachment->next) counts[7]++;
    for (struct range *range = ranges; range; range = range->next) {
        counts[2] += range->kind == OPENED || (range->chunk && !range->context && !range->chunk->kinds);
        counts[3] += range->kind == PINNED ? range->len : 0;
        counts[4] += range->kind == ALLOCATED;
    }
    for (CUstream stream = streams; stream; stream = stream->next)
        for (struct work *work = stream->first; work; work = work->next) counts[5] += work->kind == COPY;
    return counts[what];
}
