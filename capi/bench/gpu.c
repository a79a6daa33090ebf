/* What scripts/test-gpu needs beside the two perftests. Prints a name and a figure on each line:
 *   bare:   MB/s of cuMemcpyAsync from GPU to GPU within one process, for each size
 *   blocks: microseconds to get 10,000 scattered blocks of 4 KiB from a peer's GPU, with a call for each and one flush */
#include "../tests/c/gpu.h"
#include <time.h>

enum { BLOCKS = 10000, BLOCK = 4096, ROUNDS = 3, COPIES = 20 };

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void bare(void)
{
    for (size_t length = 16 << 20; !rank && length <= 256 << 20; length *= 4) {
        void *from = memory_with(1, length, 1), *to = memory_with(1, length, 2);
        double began = microseconds();
        for (int i = 0; i < COPIES; i++)
            CUDA(cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, length, NULL);
        CUDA(cuStreamSynchronize, NULL);
        /* The perftests' MB is 2^20 bytes. */
        printf("%zu %.1f\n", length, COPIES * (double)(length >> 20) * 1e6 / (microseconds() - began));
        release(1, from);
        release(1, to);
    }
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
