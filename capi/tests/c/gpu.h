/* GPU memory for the programs of pair.h. The driver is loaded on first use, and so after ucp_init, as CUDA's runtime does. */
#pragma once
#include "pair.h"
#include <cuda.h>
#include <dlfcn.h>

#define TEXT(name) #name
#define CUDA(name, ...) \
    EQUAL(((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), TEXT(name)))(__VA_ARGS__), CUDA_SUCCESS)

static inline void use_gpu(void)
{
    static CUcontext primary;
    if (primary)
        return;
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &primary, 0);
    CUDA(cuCtxPushCurrent, primary);
}

/* Between any two kinds of memory. The bytes have landed on return. */
static inline void copy(void *to, const void *from, size_t length)
{
    use_gpu();
    CUDA(cuMemcpy, (uintptr_t)to, (uintptr_t)from, length);
    CUDA(cuStreamSynchronize, NULL);
}

/* Memory that holds the pattern of `seed`. */
static inline void *memory_with(int is_on_gpu, size_t length, unsigned seed)
{
    uint8_t *bytes = filled(length, seed);
    CUdeviceptr address;
    if (!is_on_gpu)
        return bytes;
    use_gpu();
    CUDA(cuMemAlloc, &address, length + 1);
    copy((void *)address, bytes, length);
    free(bytes);
    return (void *)address;
}

static inline void release(int is_on_gpu, void *memory)
{
    if (is_on_gpu)
        CUDA(cuMemFree, (uintptr_t)memory);
    else
        free(memory);
}

static inline int holds_anywhere(const void *memory, size_t length, unsigned seed)
{
    uint8_t *bytes = malloc(length + 1);
    copy(bytes, memory, length);
    int is_right = holds(bytes, length, seed);
    free(bytes);
    return is_right;
}

/* open_window, for memory of any kind. It gives no type, as NIXL does. */
static inline struct window expose(void *base, size_t length)
{
    struct window window = {.local = base};
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = base, .length = length};
    OK(ucp_mem_map(context, &params, &window.memory));
    void *packed;
    size_t packed_length;
    char theirs[1024];
    OK(ucp_rkey_pack(context, window.memory, &packed, &packed_length));
    tell(packed, packed_length);
    ucp_rkey_buffer_release(packed);
    hear(theirs, sizeof theirs);
    OK(ucp_ep_rkey_unpack(peer, theirs, &window.key));
    tell(&window.local, sizeof window.local);
    hear(&window.remote, sizeof window.remote);
    return window;
}
