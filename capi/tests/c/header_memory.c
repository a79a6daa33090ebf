/* What ucp.h says of mapping, keys, puts, gets and atomics. C UCX must pass these too. */
#include "pair.h"
#include <sys/mman.h>

#define WORD ((ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)})

static ucs_status_t map(void *address, size_t length, unsigned flags)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = flags};
    ucp_mem_h memory;
    ucs_status_t status = ucp_mem_map(context, &params, &memory);
    if (status == UCS_OK) {
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
        OK(ucp_mem_query(memory, &attr));
        CHECK(attr.length >= length && attr.mem_type == UCS_MEMORY_TYPE_HOST);
        CHECK(attr.address == address || (flags & (UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED)) == UCP_MEM_MAP_ALLOCATE);
        OK(ucp_mem_unmap(context, memory));
    }
    return status;
}

static void mapping_follows_the_matrix_of_flags(void)
{
    char *used = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *vacant = (char *)0x5000000000;
    for (unsigned hint = 0; hint <= UCP_MEM_MAP_NONBLOCK; hint++) {
        EQUAL(map(NULL, 4096, hint), UCS_ERR_INVALID_PARAM);
        OK(map(NULL, 0, hint));
        OK(map(NULL, 4096, hint | UCP_MEM_MAP_ALLOCATE));
        EQUAL(map(NULL, 4096, hint | UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM);
        OK(map(used + 1, 4096, hint));
        CHECK(map(NULL, 4096, hint | UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED) < 0);
        OK(map(used, 4096, hint | UCP_MEM_MAP_ALLOCATE));
        EQUAL(map(used, 4096, hint | UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM);
        OK(map(vacant, 4096, hint | UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED));
        EQUAL(map(vacant + 1, 4096, hint | UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM);
    }
    OK(map(used, 4096, UCP_MEM_MAP_LOCK | UCP_MEM_MAP_SYMMETRIC_RKEY));
    EQUAL(map(used, 4096, UCP_MEM_MAP_LOCK | UCP_MEM_MAP_NONBLOCK), UCS_ERR_INVALID_PARAM);
    ucp_mem_h memory;
    EQUAL(ucp_mem_map(context, &(ucp_mem_map_params_t){.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS, .address = used}, &memory),
          UCS_ERR_INVALID_PARAM);
}

static void advice_stays_inside_its_region(void)
{
    struct window window = open_window(NULL, 8192);
    ucp_mem_advise_params_t advice = {7, window.local + 100, 5000, UCP_MADV_WILLNEED};
    OK(ucp_mem_advise(context, window.memory, &advice));
    advice.length = 1 << 30;
    EQUAL(ucp_mem_advise(context, window.memory, &advice), UCS_ERR_INVALID_PARAM);
    advice = (ucp_mem_advise_params_t){3, window.local, 1, UCP_MADV_NORMAL};
    EQUAL(ucp_mem_advise(context, window.memory, &advice), UCS_ERR_INVALID_PARAM);
    close_window(window);
}

static void keys_compare_and_point(void)
{
    struct window one = open_window(NULL, 4096), other = open_window(NULL, 4096);
    ucp_rkey_compare_params_t params = {0};
    int forwards, backwards;
    OK(ucp_rkey_compare(worker, one.key, other.key, &params, &forwards));
    OK(ucp_rkey_compare(worker, other.key, one.key, &params, &backwards));
    EQUAL(forwards > 0, backwards < 0);
    EQUAL(ucp_rkey_compare(worker, one.key, other.key, &params, NULL), UCS_ERR_INVALID_PARAM);
    params.field_mask = 1;
    EQUAL(ucp_rkey_compare(worker, one.key, other.key, &params, &forwards), UCS_ERR_INVALID_PARAM);

    one.local[7] = 70 + rank;
    barrier();
    void *pointer;
    int is_shared = strstr(getenv("UCX_TLS"), "sm") != NULL;
    EQUAL(ucp_rkey_ptr(one.key, one.remote + 7, &pointer), is_shared ? UCS_OK : UCS_ERR_UNREACHABLE);
    CHECK(!is_shared || *(uint8_t *)pointer == 70 + !rank);
    close_window(one);
    close_window(other);
}

static void exporting_a_handle_needs_a_device_that_can(void)
{
    struct window window = open_window(NULL, 4096);
    void *packed;
    size_t length;
    ucp_memh_pack_params_t params = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    EQUAL(ucp_memh_pack(window.memory, &params, &packed, &length), UCS_ERR_UNSUPPORTED);
    close_window(window);
}

static void atomics_need_only_the_right_to_write(void)
{
    static uint64_t heap;
    remote_rights = UCP_MEM_MAP_PROT_REMOTE_WRITE;
    for (int allocated = 0; allocated < 2; allocated++) {
        struct window window = open_window(allocated ? NULL : &heap, 8);
        uint64_t operand = 5, old = 0;
        ucp_request_param_t param = WORD;
        OK(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &operand, 1, window.remote, window.key, &param)));
        OK(ucp_worker_fence(worker));
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.reply_buffer = &old;
        OK(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &operand, 1, window.remote, window.key, &param)));
        EQUAL(old, 5);
        barrier();
        EQUAL(*(uint64_t *)window.local, 10);
        close_window(window);
    }
}

static void an_atomic_takes_four_or_eight_bytes(void)
{
    struct window window = open_window(NULL, 16);
    uint64_t operand = 0;
    ucp_request_param_t param = WORD;
    param.datatype = ucp_dt_make_contig(2);
    EQUAL(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &operand, 1, window.remote, window.key, &param)), UCS_ERR_INVALID_PARAM);
    close_window(window);
}

static void a_put_gathers_an_iov(void)
{
    struct window window = open_window(NULL, 100000);
    uint8_t *bytes = filled(100000, 3);
    ucp_dt_iov_t iov[] = {{bytes, 10}, {NULL, 0}, {bytes + 10, 99990}};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    OK(finish(ucp_put_nbx(peer, iov, 3, window.remote, window.key, &param)));
    OK(ucp_ep_flush(peer));
    barrier();
    CHECK(holds(window.local, 100000, 3));
    close_window(window);
}

static void lists_of_blocks_need_a_device_that_can(void)
{
    struct window window = open_window(NULL, 100);
    void *buffer = window.local;
    size_t length = 100;
    ucp_dt_local_sgl_t local = {.field_mask = 7, .buffers = &buffer, .lengths = &length, .memhs = &window.memory};
    ucp_dt_remote_sgl_t remote = {.field_mask = 7, .remote_addrs = &window.remote, .lengths = &length, .rkeys = &window.key};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                                                 UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
                                 .datatype = ucp_dt_make_sgl(),
                                 .remote_datatype = ucp_dt_make_sgl(),
                                 .remote = &remote,
                                 .remote_count = 1};
    CHECK(finish(ucp_put_nbx(peer, &local, 1, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)) < 0);
    close_window(window);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(mapping_follows_the_matrix_of_flags),
        CASE(advice_stays_inside_its_region),
        CASE(keys_compare_and_point),
        CASE(exporting_a_handle_needs_a_device_that_can),
        CASE(atomics_need_only_the_right_to_write),
        CASE(an_atomic_takes_four_or_eight_bytes),
        CASE(a_put_gathers_an_iov),
        CASE(lists_of_blocks_need_a_device_that_can),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
