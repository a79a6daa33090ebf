/* Scattered blocks to and from a peer's heap: a put or a get for each, and then a flush. The target makes no call,
 * unless BLOCKS_PAUSE_US says how long it sleeps between calls of progress.
 * Prints: name, bytes of a block, microseconds for them all. */
#define _GNU_SOURCE
#include "../tests/c/pair.h"
#include <time.h>

#define ROUNDS 3
/* A prime, so that every block has a slot of its own. The pool has twice as many slots as there are blocks. */
#define SCATTER 7919

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void move(struct window pool, uint8_t *blocks, size_t count, size_t length, int is_put)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t slot = pool.remote + i * SCATTER % count * 2 * length;
        void *request = is_put ? ucp_put_nbx(peer, blocks + i * length, length, slot, pool.key, &plain)
                               : ucp_get_nbx(peer, blocks + i * length, length, slot, pool.key, &plain);
        CHECK(!UCS_PTR_IS_ERR(request));
        if (request)
            ucp_request_free(request);
    }
    OK(finish(ucp_ep_flush_nbx(peer, &plain)));
}

static void initiate(struct window pool, size_t count, size_t length)
{
    uint8_t *out = filled(count * length, length), *in = malloc(count * length);
    for (int is_put = 1; is_put >= 0; is_put--) {
        move(pool, is_put ? out : in, count, length, is_put);
        memset(in, 0, count * length);
        double began = microseconds();
        for (int round = 0; round < ROUNDS; round++)
            move(pool, is_put ? out : in, count, length, is_put);
        printf("%s %zu %.1f\n", is_put ? "put" : "get", length, (microseconds() - began) / ROUNDS);
    }
    CHECK(holds(in, count * length, length));
    tell("", 1);
    free(out);
    free(in);
}

static void stand_by(void)
{
    const char *pause = getenv("BLOCKS_PAUSE_US");
    char done;
    while (recv(side_channel, &done, 1, pause ? MSG_DONTWAIT : 0) < 0 && pause) {
        usleep(atoi(pause));
        ucp_worker_progress(worker);
    }
}

static void measure(size_t count, size_t length)
{
    void *heap = malloc(2 * count * length);
    struct window pool = open_window(heap, 2 * count * length);
    /* Connecting may take calls on both sides. */
    OK(finish(ucp_ep_flush_nbx(peer, &plain)));
    barrier();
    if (rank)
        stand_by();
    else
        initiate(pool, count, length);
    close_window(pool);
    free(heap);
}

static void both_lengths(void)
{
    cpu_set_t core = {0};
    CPU_SET(rank, &core);
    OK(sched_setaffinity(0, sizeof core, &core));
    measure(1000, 32 << 10);
    measure(100000, 512);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(both_lengths)};
    features = UCP_FEATURE_RMA;
    return run_pairs(cases, COUNT(cases), argc, argv);
}
