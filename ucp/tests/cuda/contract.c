/* What rucx and its stand-in assume of the CUDA driver. It runs unchanged on a real one.
 *
 *   contract [CASE]
 *
 * Each case gets a process of its own, and so does each peer, since a forked child cannot use CUDA. No case does what
 * CUDA leaves undefined, or relies on something that it only allows, such as a copy that lands late.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "contract.c:%d: %s\n", __LINE__, #condition), exit(1)))
#define GIVES(call, code)                                                                                  \
    do {                                                                                                   \
        CUresult result = (call);                                                                          \
        if (result != (code)) fprintf(stderr, "contract.c:%d: %s gave %d\n", __LINE__, #call, result), exit(1); \
    } while (0)
#define OK(call) GIVES(call, CUDA_SUCCESS)

enum { LEN = 4 << 20 };

static CUcontext context;
static CUstream stream;

static void start(void)
{
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxPushCurrent(context));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
}

/* As rucx asks: into a word of zeros. */
static uint64_t attribute(CUpointer_attribute name, CUdeviceptr address)
{
    uint64_t value = 0;
    OK(cuPointerGetAttributes(1, &name, (void *[]){&value}, address));
    return value;
}

static CUdeviceptr allocate(size_t len)
{
    CUdeviceptr address;
    OK(cuMemAlloc(&address, len));
    return address;
}

static uint32_t *pinned(void)
{
    void *start;
    OK(cuMemHostAlloc(&start, 4096, 0));
    return memset(start, 0, 4096);
}

static void fill(CUdeviceptr address, int value, size_t len)
{
    OK(cuMemsetD8Async(address, value, len, stream));
    OK(cuStreamSynchronize(stream));
}

static int byte_at(CUdeviceptr address)
{
    unsigned char byte;
    OK(cuMemcpyAsync((uintptr_t)&byte, address, 1, stream));
    OK(cuStreamSynchronize(stream));
    return byte;
}

/* Holds up a stream until the word that it gives is set. */
static uint32_t *hold_up(CUstream held)
{
    uint32_t *word = pinned();
    OK(cuStreamWaitValue32(held, (uintptr_t)word, 1, CU_STREAM_WAIT_VALUE_GEQ));
    return word;
}

static void let_go(uint32_t *word) { __atomic_store_n(word, 1, __ATOMIC_RELEASE); }

static CUevent record(CUstream recorded)
{
    CUevent event;
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    OK(cuEventRecord(event, recorded));
    return event;
}

static void await(CUevent event)
{
    while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) usleep(100);
    OK(cuEventQuery(event));
}

static size_t granule(void)
{
    size_t len;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    OK(cuMemGetAllocationGranularity(&len, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return len;
}

/* Maps two chunks side by side, and releases their handles. */
static CUdeviceptr map_pair(CUmemGenericAllocationHandle chunks[2])
{
    CUdeviceptr address;
    OK(cuMemAddressReserve(&address, 2 * granule(), 0, 0, 0));
    for (int i = 0; i < 2; i++) {
        OK(cuMemMap(address + i * granule(), granule(), 0, chunks[i], 0));
        OK(cuMemRelease(chunks[i]));
    }
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemSetAccess(address, 2 * granule(), &access, 1));
    return address;
}

static void unmap_pair(CUdeviceptr address)
{
    for (int i = 0; i < 2; i++) OK(cuMemUnmap(address + i * granule(), granule()));
    OK(cuMemAddressFree(address, 2 * granule()));
}

static CUdeviceptr create_pair(CUmemAllocationHandleType kinds)
{
    CUmemGenericAllocationHandle chunks[2];
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, kinds, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    for (int i = 0; i < 2; i++) OK(cuMemCreate(&chunks[i], granule(), &properties, 0));
    return map_pair(chunks);
}

/* Starts this program again as `role`, with a socket as its standard input, and gives the other end. */
static int spawn(const char *role)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    if (fork() == 0) {
        dup2(ends[1], 0);
        execl("/proc/self/exe", "contract", role, NULL);
        _exit(1);
    }
    close(ends[1]);
    return ends[0];
}

static int child_succeeds(void)
{
    int status;
    return wait(&status) > 0 && status == 0;
}

static void before_the_start_no_address_is_a_devices(void)
{
    uint64_t value = 0;
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    CUresult result = cuPointerGetAttributes(1, &name, (void *[]){&value}, (uintptr_t)&value);
    CHECK(result == CUDA_ERROR_NOT_INITIALIZED || (result == CUDA_SUCCESS && value == 0));
}

static void asking_about_the_host_makes_no_context(void)
{
    unsigned flags;
    int is_active;
    OK(cuInit(0));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)&flags) == 0);
    CHECK(attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, (uintptr_t)&flags) == 0);
    OK(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
    CHECK(!is_active);
}

static void a_relaxed_thread_asks_about_an_event_during_a_capture(void)
{
    CUstream captured;
    CUevent event;
    CUgraph graph;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    start();
    OK(cuStreamCreate(&captured, CU_STREAM_NON_BLOCKING));
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    OK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    CHECK(mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    OK(cuEventQuery(event));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    OK(cuStreamEndCapture(captured, &graph));
}

static void *without_a_context(void *address)
{
    CUdeviceptr other;
    CUcontext popped;
    GIVES(cuMemAlloc(&other, 1), CUDA_ERROR_INVALID_CONTEXT);
    CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)address) == CU_MEMORYTYPE_DEVICE);
    CHECK(attribute(CU_POINTER_ATTRIBUTE_CONTEXT, (uintptr_t)address) == (uintptr_t)context);
    OK(cuCtxPushCurrent(context));
    CHECK(byte_at((uintptr_t)address) == 7);
    OK(cuCtxPopCurrent(&popped));
    OK(cuCtxGetCurrent(&popped));
    return popped;
}

static void each_thread_has_a_stack_of_contexts(void)
{
    start();
    CUdeviceptr address = allocate(1);
    fill(address, 7, 1);
    pthread_t thread;
    void *left;
    CHECK(!pthread_create(&thread, NULL, without_a_context, (void *)address) && !pthread_join(thread, &left) && !left);
}

static void the_processor_cannot_touch_device_memory(void)
{
    start();
    int ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], (void *)allocate(1), 1) == -1 && errno == EFAULT);
}

static void each_kind_of_memory_says_what_it_is(void)
{
    start();
    CUdeviceptr plain = allocate(LEN), managed, pooled, base;
    size_t len;
    OK(cuMemAllocManaged(&managed, LEN, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAllocAsync(&pooled, LEN, stream));
    OK(cuStreamSynchronize(stream));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, plain + 5));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, plain) == 0);
    OK(cuMemGetAddressRange(&base, &len, plain + 5));
    CHECK(base == plain && len == LEN);
    CHECK(attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, managed));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pooled) == CU_MEMORYTYPE_DEVICE);
    CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)pinned()) == CU_MEMORYTYPE_HOST);
    CUdeviceptr unshared[] = {managed, pooled, create_pair(CU_MEM_HANDLE_TYPE_NONE)};
    for (int i = 0; i < 3; i++) {
        CHECK(!attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, unshared[i]));
        CHECK(!(attribute(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, unshared[i]) & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
        CHECK(cuIpcGetMemHandle(&(CUipcMemHandle){0}, unshared[i]) != CUDA_SUCCESS);
    }
}

static void a_copy_waits_for_its_stream_and_reads_its_source_then(void)
{
    start();
    CUdeviceptr address = allocate(4);
    uint32_t *words = pinned(), *held = hold_up(stream);
    OK(cuMemcpyAsync(address, (uintptr_t)&words[0], 4, stream));
    OK(cuMemcpyAsync((uintptr_t)&words[1], address, 4, stream));
    CUevent event = record(stream);
    GIVES(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    words[0] = 42;
    let_go(held);
    await(event);
    CHECK(words[1] == 42);
}

static void a_stream_that_is_held_up_holds_up_no_other(void)
{
    start();
    CUstream other;
    CUdeviceptr address = allocate(1);
    OK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    uint32_t *held = hold_up(other);
    fill(address, 9, 1);
    CHECK(byte_at(address) == 9);
    let_go(held);
}

static void a_wait_outlasts_its_event_and_its_stream(void)
{
    start();
    CUstream waiter;
    OK(cuStreamCreate(&waiter, CU_STREAM_NON_BLOCKING));
    uint32_t *held = hold_up(stream);
    CUevent first = record(stream);
    OK(cuStreamWaitEvent(waiter, first, 0));
    CUevent second = record(waiter);
    OK(cuEventDestroy(first));
    OK(cuStreamDestroy(waiter));
    GIVES(cuEventQuery(second), CUDA_ERROR_NOT_READY);
    let_go(held);
    await(second);
}

static void note_call(CUstream called, CUresult status, void *word) { __atomic_store_n((uint32_t *)word, 1 + status, __ATOMIC_RELEASE); }

static void a_callback_follows_the_events_before_it(void)
{
    start();
    uint32_t called = 0, *held = hold_up(stream);
    CUevent event = record(stream);
    OK(cuStreamAddCallback(stream, note_call, &called, 0));
    CHECK(!__atomic_load_n(&called, __ATOMIC_ACQUIRE));
    let_go(held);
    while (!__atomic_load_n(&called, __ATOMIC_ACQUIRE)) {}
    CHECK(called == 1);
    OK(cuEventQuery(event));
}

static void a_new_allocation_has_a_new_id_and_a_new_handle(void)
{
    start();
    CUipcMemHandle handles[2];
    uint64_t ids[2];
    for (int i = 0; i < 2; i++) {
        CUdeviceptr address = allocate(LEN);
        ids[i] = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
        CHECK(ids[i] == attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address + LEN - 1));
        OK(cuIpcGetMemHandle(&handles[i], address));
        OK(cuMemFree(address));
    }
    CHECK(ids[0] != ids[1] && memcmp(&handles[0], &handles[1], sizeof handles[0]));
}

static void handle_importer(void)
{
    start();
    CUipcMemHandle handle;
    CUdeviceptr mapped, again, own = allocate(1);
    CHECK(read(0, &handle, sizeof handle) == sizeof handle);
    OK(cuIpcOpenMemHandle(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    OK(cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    OK(cuIpcCloseMemHandle(again));
    OK(cuMemcpyAsync(own, mapped + LEN - 1, 1, stream));
    CHECK(again == mapped && byte_at(own) == 2 && byte_at(mapped) == 1);
    OK(cuIpcCloseMemHandle(mapped));
}

static void a_handle_maps_a_whole_allocation_in_another_process(void)
{
    int peer = spawn("handle_importer");
    start();
    CUipcMemHandle handle;
    CUdeviceptr address = allocate(LEN), own;
    fill(address, 1, LEN);
    fill(address + LEN - 1, 2, 1);
    OK(cuIpcGetMemHandle(&handle, address));
    CHECK(cuIpcOpenMemHandle(&own, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != CUDA_SUCCESS);
    CHECK(write(peer, &handle, sizeof handle) == sizeof handle && child_succeeds());
    OK(cuMemFree(address));
}

static void a_virtual_range_is_made_of_chunks(void)
{
    start();
    CUdeviceptr address = create_pair(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), second = address + granule(), base;
    size_t len;
    OK(cuMemGetAddressRange(&base, &len, second + 1));
    CHECK(base == second && len == granule());
    CHECK(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address) != attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, second));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, second) == CU_MEMORYTYPE_DEVICE);
    CHECK(attribute(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, second) & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CHECK(!attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, second));
    uint32_t *word = pinned();
    fill(second - 2, 5, 4);
    OK(cuMemcpyAsync((uintptr_t)word, second - 2, 4, stream));
    OK(cuStreamSynchronize(stream));
    CHECK(*word == 0x05050505);
}

/* Its descriptors are inherited, and their owner has unmapped the chunks. */
static void descriptor_importer(void)
{
    start();
    int descriptors[2];
    CUmemGenericAllocationHandle chunks[2];
    CHECK(read(0, descriptors, sizeof descriptors) == sizeof descriptors);
    for (int i = 0; i < 2; i++) {
        OK(cuMemImportFromShareableHandle(&chunks[i], (void *)(intptr_t)descriptors[i], CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
        close(descriptors[i]);
    }
    CUdeviceptr address = map_pair(chunks);
    CHECK(byte_at(address) == 1 && byte_at(address + granule()) == 2);
    unmap_pair(address);
}

static void descriptors_map_chunks_in_another_process(void)
{
    start();
    CUdeviceptr address = create_pair(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    int descriptors[2];
    for (int i = 0; i < 2; i++) {
        CUmemGenericAllocationHandle chunk;
        fill(address + i * granule(), i + 1, granule());
        OK(cuMemRetainAllocationHandle(&chunk, (void *)(address + i * granule())));
        OK(cuMemExportToShareableHandle(&descriptors[i], chunk, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
        OK(cuMemRelease(chunk));
        CHECK(fcntl(descriptors[i], F_SETFD, 0) == 0);
    }
    unmap_pair(address);
    CHECK(write(spawn("descriptor_importer"), descriptors, sizeof descriptors) == sizeof descriptors && child_succeeds());
}

static int device_attribute(CUdevice_attribute name)
{
    int value;
    OK(cuDeviceGetAttribute(&value, name, 0));
    return value;
}

static void a_synchronous_copy_has_landed_if_its_memory_asks_for_that(void)
{
    start();
    CUdeviceptr address = allocate(LEN);
    OK(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address + 5));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address + LEN - 1));
    OK(cuMemcpy(address, (uintptr_t)&(char){3}, 1));
    CHECK(byte_at(address) == 3);
}

/* Also the last page of an allocation that does not fill it, and a range of two chunks. */
static void whole_pages_make_a_dmabuf(void)
{
    start();
    __typeof__(cuMemGetHandleForAddressRange) *export = dlsym(RTLD_DEFAULT, "cuMemGetHandleForAddressRange");
    if (!export || !device_attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)) return (void)puts("skipped, with no dmabufs here:");
    size_t page = getpagesize();
    int descriptor;
    OK(export(&descriptor, allocate(LEN + 1) + page, LEN, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    CHECK(close(descriptor) == 0);
    /* Virtual memory may be refused, and is then staged. */
    if (export(&descriptor, create_pair(0) + granule() - page, 2 * page, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS)
        CHECK(close(descriptor) == 0);
    fill(allocate(1), 1, 1);
}

static void rdma_writes_can_be_flushed_where_that_is_offered(void)
{
    start();
    int ordering = device_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
    CHECK(ordering == CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE || ordering >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
    if (!(device_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST))
        return (void)puts("skipped, with no flush here:");
    /* It does not wait for streams. */
    uint32_t *held = hold_up(stream);
    OK(cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
    let_go(held);
}

static void a_forked_child_cannot_use_the_driver(void)
{
    start();
    CUdeviceptr address;
    if (fork() == 0) _exit(cuMemAlloc(&address, 1) == CUDA_SUCCESS);
    CHECK(child_succeeds());
}

#define CASE(function) {#function, function}
static const struct {
    const char *name;
    void (*run)(void);
} roles[] = {
    CASE(handle_importer),
    CASE(descriptor_importer),
    /* The cases. */
    CASE(before_the_start_no_address_is_a_devices),
    CASE(asking_about_the_host_makes_no_context),
    CASE(each_thread_has_a_stack_of_contexts),
    CASE(the_processor_cannot_touch_device_memory),
    CASE(each_kind_of_memory_says_what_it_is),
    CASE(a_copy_waits_for_its_stream_and_reads_its_source_then),
    CASE(a_stream_that_is_held_up_holds_up_no_other),
    CASE(a_wait_outlasts_its_event_and_its_stream),
    CASE(a_callback_follows_the_events_before_it),
    CASE(a_relaxed_thread_asks_about_an_event_during_a_capture),
    CASE(a_new_allocation_has_a_new_id_and_a_new_handle),
    CASE(a_handle_maps_a_whole_allocation_in_another_process),
    CASE(a_virtual_range_is_made_of_chunks),
    CASE(descriptors_map_chunks_in_another_process),
    CASE(a_synchronous_copy_has_landed_if_its_memory_asks_for_that),
    CASE(whole_pages_make_a_dmabuf),
    CASE(rdma_writes_can_be_flushed_where_that_is_offered),
    CASE(a_forked_child_cannot_use_the_driver),
};
enum { FIRST_CASE = 2, ROLES = sizeof roles / sizeof *roles };

int main(int count, char **words)
{
    int failures = 0;
    for (int i = count > 1 ? 0 : FIRST_CASE; i < ROLES; i++) {
        if (count == 1) {
            close(spawn(roles[i].name));
            int passes = child_succeeds();
            failures += !passes;
            printf("%s %s\n", passes ? "ok    " : "FAILED", roles[i].name);
            fflush(stdout);
        } else if (!strcmp(words[1], roles[i].name)) {
            alarm(60);
            roles[i].run();
            return 0;
        }
    }
    if (count > 1) fprintf(stderr, "contract: there is no case %s\n", words[1]);
    return count > 1 || failures;
}
