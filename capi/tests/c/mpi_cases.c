/* What mpi4py's tests and NetPIPE leave out. Any number of ranks from two up. */
#include "check.h"
#include <mpi.h>
#include <pthread.h>
#include <sched.h>

#define WORLD MPI_COMM_WORLD

static const int counts[] = {0, 1, 6, 1002, 30000, 600000};
static int rank, ranks, next, previous;

/* Waits without holding a core that another rank needs. */
static void await(MPI_Request *request, MPI_Status *status)
{
    for (int done; MPI_Test(request, &done, status), !done;)
        sched_yield();
}

/* A type of `count` ints in one of four shapes, and where its element `i` lies. */
static int place(int shape, int i)
{
    return shape == 0 ? i : shape == 1 ? 2 * i : shape == 2 ? i / 3 * 4 + i % 3 : i / 3000 * 3001 + i % 3000;
}

static MPI_Datatype shaped(int shape, int count)
{
    MPI_Datatype type;
    int block = shape == 0 ? count + 1 : shape == 1 ? 1 : shape == 2 ? 3 : 3000;
    int blocks = (count + block - 1) / block;
    int *lengths = malloc(sizeof(int) * (blocks + 1)), *starts = malloc(sizeof(int) * (blocks + 1));
    for (int i = 0; i < blocks; i++) {
        lengths[i] = count - i * block < block ? count - i * block : block;
        starts[i] = place(shape, i * block);
    }
    MPI_Type_indexed(blocks, lengths, starts, MPI_INT, &type);
    MPI_Type_commit(&type);
    free(lengths);
    free(starts);
    return type;
}

static void datatypes_may_differ_between_the_sides(void)
{
    for (int pairing = 0; pairing < 16; pairing++)
        for (size_t c = 0; c < COUNT(counts) - (pairing % 5 != 1); c++) {
            int count = counts[c], from = pairing / 4, to = pairing % 4, received;
            int *out = calloc(2 * count + 1, sizeof(int)), *in = calloc(2 * count + 40, sizeof(int));
            for (int i = 0; i < count; i++)
                out[place(from, i)] = i + rank + 1;
            /* The receive has room to spare, and both types are freed while in use. */
            MPI_Datatype out_type = shaped(from, count), in_type = shaped(to, count + 9);
            MPI_Request send, receive;
            MPI_Status status;
            MPI_Isend(out, 1, out_type, next, 0, WORLD, &send);
            MPI_Irecv(in, 1, in_type, previous, 0, WORLD, &receive);
            MPI_Type_free(&out_type);
            MPI_Type_free(&in_type);
            await(&receive, &status);
            await(&send, MPI_STATUS_IGNORE);
            MPI_Get_count(&status, MPI_INT, &received);
            EQUAL(received, count);
            for (int i = 0; i < count; i++) {
                EQUAL(in[place(to, i)], i + previous + 1);
                in[place(to, i)] = 0;
            }
            for (int i = 0; i < 2 * count + 40; i++)
                EQUAL(in[i], 0);
            free(out);
            free(in);
        }
}

/* MPICH 5.0.2 calls an any-source receive cancelled after it has matched, on C UCX too. */
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 50000000
#define CAN_CANCEL_ANY_SOURCE 0
#else
#define CAN_CANCEL_ANY_SOURCE 1
#endif

static void a_cancelled_receive_loses_no_message(void)
{
    MPI_Datatype gapped = shaped(1, 2);
    for (int i = 0; i < 60; i++) {
        int out[2] = {i, i}, in[3] = {-1}, cancelled, sent = i % 3;
        MPI_Request send, receive;
        MPI_Status status;
        int source = i % 5 || !CAN_CANCEL_ANY_SOURCE ? previous : MPI_ANY_SOURCE;
        MPI_Irecv(in, i % 2 ? 1 : 2, i % 2 ? gapped : MPI_INT, source, i, WORLD, &receive);
        if (sent)
            MPI_Isend(out, 2, MPI_INT, next, i, WORLD, &send);
        if (sent == 2)
            MPI_Barrier(WORLD);
        MPI_Cancel(&receive);
        await(&receive, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(sent || cancelled);
        if (cancelled)
            EQUAL(in[0], -1);
        if (sent && cancelled) {
            MPI_Irecv(in, 2, MPI_INT, previous, i, WORLD, &receive);
            await(&receive, &status);
        }
        if (sent) {
            EQUAL(in[0], i);
            await(&send, MPI_STATUS_IGNORE);
        }
    }
    MPI_Type_free(&gapped);
}

static void a_short_buffer_is_a_truncation_error(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (size_t c = 2; c < COUNT(counts); c++) {
        int *out = calloc(counts[c], sizeof(int)), *in = calloc(counts[c], sizeof(int)), class;
        MPI_Request send, receive;
        in[counts[c] - 1] = 77;
        MPI_Isend(out, counts[c], MPI_INT, next, 0, WORLD, &send);
        MPI_Irecv(in, counts[c] - 1, MPI_INT, previous, 0, WORLD, &receive);
        MPI_Error_class(MPI_Wait(&receive, MPI_STATUS_IGNORE), &class);
        EQUAL(class, MPI_ERR_TRUNCATE);
        EQUAL(in[counts[c] - 1], 77);
        await(&send, MPI_STATUS_IGNORE);
        free(out);
        free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

#define CELLS 200000

static void use_passive_window(MPI_Win window, long *cells, MPI_Aint base, MPI_Aint next_base)
{
    const int rounds = 10;
    long one = 1, value;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    memset(cells, 0, CELLS * sizeof(long));
    MPI_Win_unlock(rank, window);
    MPI_Barrier(WORLD);

    /* A read, then a write: only the lock keeps this count right. */
    for (int i = 0; i < rounds; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_LONG, 0, base, 1, MPI_LONG, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_LONG, 0, base, 1, MPI_LONG, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);

    long *out = malloc(CELLS * sizeof(long)), *in = calloc(CELLS, sizeof(long));
    for (int i = 0; i < CELLS; i++)
        out[i] = 3 * i + rank;
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < rounds; i++) {
        MPI_Fetch_and_op(&one, &value, MPI_LONG, 0, base + sizeof(long), MPI_SUM, window);
        MPI_Win_flush(0, window);
    }
    MPI_Request request = MPI_REQUEST_NULL;
    /* On a dynamic window, Open MPI 4.1's MPI_Rput unpacks a key from outside its table. */
    if (next_base)
        MPI_Put(out, CELLS - 2, MPI_LONG, next, next_base + 2 * sizeof(long), CELLS - 2, MPI_LONG, window);
    else
        MPI_Rput(out, CELLS - 2, MPI_LONG, next, 2 * sizeof(long), CELLS - 2, MPI_LONG, window, &request);
    await(&request, MPI_STATUS_IGNORE);
    MPI_Win_flush(next, window);
    MPI_Get(in, CELLS - 2, MPI_LONG, next, next_base + 2 * sizeof(long), CELLS - 2, MPI_LONG, window);
    MPI_Win_unlock_all(window);
    CHECK(!memcmp(in, out, (CELLS - 2) * sizeof(long)));
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    EQUAL(cells[0], rank ? 0 : rounds * ranks);
    EQUAL(cells[1], rank ? 0 : rounds * ranks);
    for (int i = 2; i < CELLS; i++)
        EQUAL(cells[i], 3 * (i - 2) + previous);
    MPI_Win_unlock(rank, window);
    MPI_Barrier(WORLD);
    free(out);
    free(in);
}

static void passive_windows_work_on_every_kind_of_memory(void)
{
    static long fixed[CELLS];
    long *cells;
    MPI_Win window;
    MPI_Win_allocate(sizeof fixed, 1, MPI_INFO_NULL, WORLD, &cells, &window);
    use_passive_window(window, cells, 0, 0);
    MPI_Win_free(&window);

    MPI_Win_create(fixed, sizeof fixed, 1, MPI_INFO_NULL, WORLD, &window);
    use_passive_window(window, fixed, 0, 0);
    MPI_Win_free(&window);

    MPI_Aint mine, bases[ranks];
    cells = malloc(sizeof fixed);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, cells, sizeof fixed);
    MPI_Get_address(cells, &mine);
    MPI_Allgather(&mine, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
    use_passive_window(window, cells, bases[0], bases[next]);
    MPI_Win_detach(window, cells);
    MPI_Win_free(&window);
    free(cells);
}

static void *converse(void *argument)
{
    int tag = (intptr_t)argument;
    for (int i = 0; i < 40; i++) {
        int length = counts[i % COUNT(counts)];
        uint8_t *out = filled(length, tag + i), *in = malloc(length + 1);
        MPI_Request send, receive;
        (i % 2 ? MPI_Issend : MPI_Isend)(out, length, MPI_BYTE, next, tag, WORLD, &send);
        MPI_Irecv(in, length, MPI_BYTE, previous, tag, WORLD, &receive);
        await(&receive, MPI_STATUS_IGNORE);
        await(&send, MPI_STATUS_IGNORE);
        CHECK(holds(in, length, tag + i));
        free(out);
        free(in);
    }
    return NULL;
}

static void threads_send_at_once(void)
{
    pthread_t threads[4];
    for (uintptr_t i = 0; i < COUNT(threads); i++)
        EQUAL(pthread_create(&threads[i], NULL, converse, (void *)i), 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        EQUAL(pthread_join(threads[i], NULL), 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(datatypes_may_differ_between_the_sides),
        CASE(a_cancelled_receive_loses_no_message),
        CASE(a_short_buffer_is_a_truncation_error),
        CASE(passive_windows_work_on_every_kind_of_memory),
        CASE(threads_send_at_once),
    };
    int level;
    alarm(DEADLINE_SECONDS);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    EQUAL(level, MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    for (size_t i = 0; i < COUNT(cases); i++)
        if (selected(cases[i].name, argc, argv)) {
            cases[i].run();
            MPI_Barrier(WORLD);
        }
    return MPI_Finalize();
}
