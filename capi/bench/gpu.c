/* What scripts/test-gpu needs beside the two perftests. Prints a name and a figure on each line:
 *   bare:   MB/s of cuMemcpyAsync from GPU to GPU within one process, of $LENGTH bytes each, after as many to warm up
 *   blocks: microseconds to get 10,000 scattered blocks of 4 KiB from a peer's GPU, with a call for each and one flush */
#include "../tests/c/gpu.h"
#include <time.h>

enum { BLOCKS = 10000, BLOCK = 4096, ROUNDS = 3, COPIES = 500 };

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void bare(void)
{
    if (rank)
        return;
    CHECK(getenv("LENGTH"));
    size_t length = atol(getenv("LENGTH"));
    void *from = memory_with(1, length, 1), *to = memory_with(1, length, 2);
    __typeof__(&cuMemcpyAsync) queue_copy = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyAsync");
    double began = 0;
    for (int round = 0; round < 2; round++) {
        began = microseconds();
        for (int i = 0; i < COPIES; i++)
            EQUAL(queue_copy((uintptr_t)to, (uintptr_t)from, length, NULL), CUDA_SUCCESS);
        CUDA(cuStreamSynchronize, NULL);
    }
    /* The perftests' MB is 2^20 bytes. */
    printf("bare %.1f\n", COPIES * (double)(length >> 20) * 1e6 / (microseconds() - began));
    release(1, from);
    release(1, to);
}

static void blocks(void)
{
    uint8_t *memory = memory_with(1, BLOCKS * BLOCK, rank);
    struct window pool = expose(memory, BLOCKS * BLOCK);
    double best = 1e30;
    for (int round = 0; !rank && round < ROUNDS; round++) {
        double began = microseconds();
        for (size_t i = 0; i < BLOCKS; i++)
            CHECK(ucp_get_nbi(peer, memory + i * BLOCK, BLOCK, pool.remote + i * 7919 % BLOCKS * BLOCK, pool.key) >= 0);
        OK(finish(ucp_ep_flush_nbx(peer, &plain)));
        double taken = microseconds() - began;
        best = taken < best ? taken : best;
    }
    if (!rank)
        printf("blocks %.0f\n", best);
    barrier();
    close_window(pool);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(bare), CASE(blocks)};
    return run_pairs(cases, COUNT(cases), argc, argv);
}
