/* Device pointers in the C library. It needs a GPU, or scripts/cuda-stand-in, which aborts if a peer still has memory
 * mapped when it is freed. */
#include "gpu.h"

/* Bit 0 is whether rank 0's memory is on the GPU, and bit 1 whether rank 1's is. */
#define EACH_MIX_AND_SIZE(is_on_gpu, length)                                                  \
    for (size_t mix = 1, index = 0, length, is_on_gpu;                                        \
         mix < 4 && (length = sizes[index], is_on_gpu = mix >> rank & 1, 1);                  \
         mix += !(index = (index + 1) % COUNT(sizes)))

static ucs_memory_type_t type_of(ucp_mem_h memory)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(memory, &attr));
    return attr.mem_type;
}

static uint64_t memory_types(ucp_context_h of)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(of, &attr));
    return attr.memory_types;
}

static void host_memory_loads_no_driver(void)
{
    exchange(peer, 8);
    exchange(peer, 1 << 20);
    close_window(open_window(NULL, 100));
    CHECK(memory_types(context) & 1 << UCS_MEMORY_TYPE_CUDA);
    CHECK(!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

/* Another library is loaded first, and the calls have settled on their shortcuts. */
static void driver_is_noticed_at_once(void)
{
    CHECK(dlopen("libutil.so.1", RTLD_NOW));
    for (int i = 0; i < 10; i++)
        exchange(peer, 8);
    void *memory = memory_with(1, 8, rank);
    OK(finish(rank ? ucp_tag_recv_nbx(worker, memory, 8, 1, ALL_BITS, &plain) : ucp_tag_send_nbx(peer, memory, 8, 1, &plain)));
    CHECK(holds_anywhere(memory, 8, 0));
}

static void tags(void)
{
    EACH_MIX_AND_SIZE(is_on_gpu, length) {
        ucp_request_param_t param = {.op_attr_mask = length % 2 ? UCP_OP_ATTR_FIELD_MEMORY_TYPE : 0,
                                     .memory_type = is_on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
        void *memory = memory_with(is_on_gpu, length, length + rank);
        OK(finish(rank ? ucp_tag_recv_nbx(worker, memory, length, 1, ALL_BITS, &param) : ucp_tag_send_nbx(peer, memory, length, 1, &param)));
        CHECK(holds_anywhere(memory, length, length));
        release(is_on_gpu, memory);
    }
}

static void streams(void)
{
    EACH_MIX_AND_SIZE(is_on_gpu, length) {
        ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
        void *memory = memory_with(is_on_gpu, length, length + rank);
        size_t count;
        OK(finish(rank ? ucp_stream_recv_nbx(peer, memory, length, &count, &all) : ucp_stream_send_nbx(peer, memory, length, &plain)));
        CHECK(holds_anywhere(memory, length, length));
        release(is_on_gpu, memory);
    }
}

static void *arrived;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length, (void)length, (void)param;
    arrived = data;
    return UCS_INPROGRESS;
}

static void active_messages(void)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 1, .cb = keep};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    EACH_MIX_AND_SIZE(is_on_gpu, length) {
        void *memory = memory_with(is_on_gpu, length, length + rank);
        arrived = NULL;
        barrier();
        UNTIL(!rank || arrived);
        OK(finish(rank ? ucp_am_recv_data_nbx(worker, arrived, memory, length, &plain) : ucp_am_send_nbx(peer, 1, NULL, 0, memory, length, &plain)));
        CHECK(holds_anywhere(memory, length, length));
        release(is_on_gpu, memory);
    }
}

static void vectors(void)
{
    enum { PART = 200 };
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = UCP_DATATYPE_IOV};
    ucp_dt_iov_t parts[3];
    for (int i = 0; i < 3; i++)
        parts[i] = (ucp_dt_iov_t){memory_with(i != rank, PART, i + 3 * rank), PART};
    OK(finish(rank ? ucp_tag_recv_nbx(worker, parts, 3, 1, ALL_BITS, &param) : ucp_tag_send_nbx(peer, parts, 3, 1, &param)));
    for (int i = 0; i < 3; i++)
        CHECK(holds_anywhere(parts[i].buffer, PART, i));
}

static void puts_and_gets(void)
{
    EACH_MIX_AND_SIZE(is_on_gpu, length) {
        if (!length)
            continue;
        void *memory = memory_with(is_on_gpu, length, length + rank), *back = memory_with(is_on_gpu, length, 0);
        struct window window = expose(memory, length);
        EQUAL(type_of(window.memory), is_on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST);
        if (!rank) {
            CHECK(ucp_put_nbi(peer, memory, length, window.remote, window.key) >= 0);
            OK(ucp_worker_fence(worker));
            CHECK(ucp_get_nbi(peer, back, length, window.remote, window.key) >= 0);
            OK(finish(ucp_ep_flush_nbx(peer, &plain)));
            CHECK(holds_anywhere(back, length, length));
        }
        barrier();
        CHECK(holds_anywhere(memory, length, length));
        close_window(window);
        release(is_on_gpu, memory);
        release(is_on_gpu, back);
    }
}

static void allocation_and_managed_memory(void)
{
    use_gpu();
    ucp_mem_h memory;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length = 100, .flags = UCP_MEM_MAP_ALLOCATE, .memory_type = UCS_MEMORY_TYPE_CUDA};
    OK(ucp_mem_map(context, &params, &memory));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    OK(ucp_mem_query(memory, &attr));
    CUdeviceptr start, managed;
    size_t length;
    CUDA(cuMemGetAddressRange, &start, &length, (uintptr_t)attr.address);
    CHECK(type_of(memory) == UCS_MEMORY_TYPE_CUDA && attr.length == 100 && length >= 100);
    OK(ucp_mem_unmap(context, memory));

    CUDA(cuMemAllocManaged, &managed, 100, CU_MEM_ATTACH_GLOBAL);
    struct window window = expose((void *)managed, 100);
    EQUAL(type_of(window.memory), UCS_MEMORY_TYPE_CUDA_MANAGED);
    close_window(window);
}

static void refusals(void)
{
    uint64_t word = 1, *on_gpu = memory_with(1, 8, 0);
    struct window gpu = expose(on_gpu, 8), host = expose(&word, 8);
    ucp_request_param_t add = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)}, fetch = add;
    fetch.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    fetch.reply_buffer = on_gpu;
    EQUAL(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &word, 1, gpu.remote, gpu.key, &add)), UCS_ERR_UNSUPPORTED);
    EQUAL(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, on_gpu, 1, host.remote, host.key, &add)), UCS_ERR_UNSUPPORTED);
    EQUAL(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &word, 1, host.remote, host.key, &fetch)), UCS_ERR_UNSUPPORTED);
    void *mapped;
    EQUAL(ucp_rkey_ptr(gpu.key, gpu.remote, &mapped), UCS_ERR_UNREACHABLE);
    ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    EQUAL(returned(ucp_tag_send_nbx(peer, on_gpu, 8, 1, &at_once)), UCS_ERR_NO_RESOURCE);
    ucp_request_param_t rocm = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_ROCM};
    EQUAL(returned(ucp_tag_send_nbx(peer, on_gpu, 8, 1, &rocm)), UCS_ERR_UNSUPPORTED);

    void *receive = ucp_tag_recv_nbx(worker, on_gpu, 8, 1, ALL_BITS, &plain);
    ucp_request_cancel(worker, receive);
    EQUAL(ucp_request_check_status(receive), UCS_ERR_CANCELED);
    ucp_request_free(receive);
    close_window(gpu);
    close_window(host);
}

static void turned_off(void)
{
    ucp_config_t *config;
    ucp_context_h off;
    ucp_mem_h memory;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", "^cuda"));
    OK(ucp_init(&params, config, &off));
    ucp_config_release(config);
    EQUAL(memory_types(off), 1 << UCS_MEMORY_TYPE_HOST);
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = memory_with(1, 8, 0), .length = 8, .memory_type = UCS_MEMORY_TYPE_CUDA};
    EQUAL(ucp_mem_map(off, &map, &memory), UCS_ERR_UNSUPPORTED);
    ucp_cleanup(off);
}

/* On the stand-in, over shm: how often the receiver maps a buffer that is sent thrice, and then one at the same address. */
static void stand_in_mappings(void)
{
    enum { LENGTH = 1 << 20 };
    for (unsigned seed = 0; seed < 2; seed++) {
        void *memory = memory_with(1, LENGTH, seed + 2 * rank);
        for (int i = 0; i < 3; i++)
            OK(finish(rank ? ucp_tag_recv_nbx(worker, memory, LENGTH, 1, ALL_BITS, &plain) : ucp_tag_send_nbx(peer, memory, LENGTH, 1, &plain)));
        CHECK(holds_anywhere(memory, LENGTH, seed));
        release(1, memory);
    }
    long (*count)(int) = (long (*)(int))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_count");
    EQUAL(count(1), !rank ? 0 : getenv("UCX_CUDA_IPC_CACHE") ? 2 : 6);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(host_memory_loads_no_driver), CASE(driver_is_noticed_at_once), CASE(tags), CASE(streams), CASE(active_messages),
        CASE(vectors), CASE(puts_and_gets), CASE(allocation_and_managed_memory), CASE(refusals), CASE(turned_off),
        CASE(stand_in_mappings)};
    /* The last runs only if it is named. */
    return run_pairs(cases, COUNT(cases) - (argc == 1), argc, argv);
}
