/* OpenSHMEM puts, gets, atomics and locks, on the symmetric heap and on globals. */
#include "check.h"
#include <shmem.h>

#define LENGTH 1000003
#define ROUNDS 20

struct symmetric {
    long lock, guarded, counter, winner, flag;
    int narrow;
    uint8_t bytes[LENGTH];
};

static void exercise(struct symmetric *s)
{
    int me = shmem_my_pe(), count = shmem_n_pes(), next = (me + 1) % count, previous = (me + count - 1) % count;
    memset(s, 0, sizeof *s);
    shmem_barrier_all();

    for (size_t length = 1, round = 1; length <= LENGTH; length = length * 31 + 2, round++) {
        uint8_t *out = filled(length, me + round), *in = calloc(length, 1);
        shmem_putmem_nbi(s->bytes, out, length, next);
        shmem_fence();
        shmem_long_p(&s->flag, round, next);
        shmem_long_wait_until(&s->flag, SHMEM_CMP_EQ, round);
        CHECK(holds(s->bytes, length, previous + round));
        shmem_quiet();
        shmem_getmem(in, s->bytes, length, next);
        CHECK(holds(in, length, me + round));
        shmem_barrier_all();
        free(out);
        free(in);
    }

    for (int i = 0; i < ROUNDS; i++) {
        CHECK(shmem_long_atomic_fetch_add(&s->counter, 2, 0) % 2 == 0);
        shmem_int_atomic_inc(&s->narrow, 0);
        shmem_set_lock(&s->lock);
        shmem_long_p(&s->guarded, shmem_long_g(&s->guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&s->lock);
    }
    long before = shmem_long_atomic_compare_swap(&s->winner, 0, me + 1, 0);
    shmem_barrier_all();
    EQUAL(shmem_long_g(&s->winner, 0), before ? before : me + 1);
    EQUAL(shmem_long_atomic_fetch(&s->counter, 0), 2 * ROUNDS * count);
    EQUAL(shmem_int_g(&s->narrow, 0), ROUNDS * count);
    EQUAL(shmem_long_g(&s->guarded, 0), ROUNDS * count);
    shmem_barrier_all();
}

int main(void)
{
    static struct symmetric global;
    alarm(DEADLINE_SECONDS);
    shmem_init();
    struct symmetric *heap = shmem_malloc(sizeof *heap);
    exercise(heap);
    exercise(&global);
    shmem_free(heap);
    shmem_finalize();
    return 0;
}
