/* What MPI programs commonly do, between two ranks, with the results checked.
 * Prints: name, bytes, microseconds for an operation. */
#include "../tests/c/check.h"
#include <mpi.h>

#define WINDOW 64
#define LARGEST (1 << 20)
#define SECONDS_PER_FIGURE 0.04

static int rank;
static uint64_t *out, *in, *exposed, counted;
static MPI_Win window;

/* Rank 0 sends WINDOW messages at once, and rank 1 confirms them. */
static void messages(int words, uint64_t call)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        out[i * words] = call + i;
        if (rank)
            MPI_Irecv(in + i * words, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Isend(out + i * words, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, statuses);
    for (int i = 0; rank && i < WINDOW; i++)
        EQUAL(in[i * words], call + i);
    MPI_Bcast(in, 1, MPI_UINT64_T, 1, MPI_COMM_WORLD);
}

static void allreduce(int words, uint64_t call)
{
    out[words - 1] = call + rank;
    MPI_Allreduce(out, in, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    EQUAL(in[words - 1], 2 * call + 1);
}

/* In the one-sided loops rank 1 is a passive target, which waits in the next collective. */
static void put_and_get(int words, uint64_t call)
{
    if (rank)
        return;
    out[words - 1] = call;
    MPI_Put(out, words, MPI_UINT64_T, 1, 1, words, MPI_UINT64_T, window);
    MPI_Win_flush(1, window);
    MPI_Get(in, words, MPI_UINT64_T, 1, 1, words, MPI_UINT64_T, window);
    MPI_Win_flush(1, window);
    EQUAL(in[words - 1], call);
}

/* Unlike `put_and_get`, the data has to reach the target's core: it is written whole, and checked whole there. */
static void put_and_read(int words, uint64_t call)
{
    uint64_t wrong = 0;
    if (!rank) {
        for (int i = 0; i < words; i++)
            out[i] = call + i;
        MPI_Put(out, words, MPI_UINT64_T, 1, 1, words, MPI_UINT64_T, window);
        MPI_Win_flush(1, window);
    }
    MPI_Bcast(in, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    if (rank) {
        MPI_Win_sync(window);
        for (int i = 0; i < words; i++)
            wrong |= exposed[1 + i] ^ (call + i);
    }
    MPI_Bcast(&wrong, 1, MPI_UINT64_T, 1, MPI_COMM_WORLD);
    EQUAL(wrong, 0);
}

static void fetch_and_add(int words, uint64_t call)
{
    uint64_t one = 1, before;
    (void)words, (void)call;
    if (rank)
        return;
    MPI_Fetch_and_op(&one, &before, MPI_UINT64_T, 1, 0, MPI_SUM, window);
    MPI_Win_flush(1, window);
    EQUAL(before, counted++);
}

/* Doubles the calls until they last long enough, so the shorter rounds are the warm-up. */
static void measure(const char *name, void (*operation)(int, uint64_t), int bytes, int per_call)
{
    double time = 0;
    uint64_t calls = 2;
    while (time < SECONDS_PER_FIGURE) {
        calls *= 2;
        double began = MPI_Wtime();
        for (uint64_t call = 0; call < calls; call++)
            operation(bytes / 8, call);
        time = MPI_Wtime() - began;
        MPI_Bcast(&time, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    }
    if (!rank)
        printf("%s %d %.4f\n", name, bytes, time * 1e6 / calls / per_call);
}

int main(int argc, char **argv)
{
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EQUAL(size, 2);
    out = (uint64_t *)filled(LARGEST, 0), in = (uint64_t *)filled(LARGEST, 0), exposed = calloc(LARGEST + 8, 1);
    MPI_Win_create(exposed, LARGEST + 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int bytes = 8; bytes <= 4096; bytes *= 8)
        measure("window", messages, bytes, WINDOW);
    for (int bytes = 8; bytes <= LARGEST; bytes *= 32)
        measure("allreduce", allreduce, bytes, 1);
    MPI_Win_lock_all(0, window);
    for (int bytes = 8; bytes <= LARGEST; bytes *= 32)
        measure("put-get", put_and_get, bytes, 1);
    for (int bytes = 8192; bytes <= LARGEST; bytes *= 32)
        measure("put-read", put_and_read, bytes, 1);
    measure("fetch-add", fetch_and_add, 8, 1);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
