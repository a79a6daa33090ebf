/* What MPI programs commonly do, between two ranks, with the results checked.
 * Prints: name, bytes, microseconds for an operation, and how far apart the ranks' cores were.
 * If ROWS is set, it runs only the patterns whose whole name that extended regular expression matches. */
#include "../tests/c/check.h"
#include "distance.h"
#include <fcntl.h>
#include <mpi.h>
#include <regex.h>
#include <sys/mman.h>

#define WINDOW 64
#define SHORT_WINDOW 16
#define LONG_WINDOW 1024
#define NEIGHBOURS 4
#define BLOCK 16
#define LARGEST (1 << 20)
#define LARGEST_EXCHANGE (16 << 20)
#define SECONDS_PER_FIGURE 0.04
/* Places in the window, in words; the first is a counter. On AMD processors the kernel copies many times slower to a place
 * that lies 1 to 31 bytes further into its page than the source. */
#define DATA_AT 8
#define END_AT (DATA_AT + LARGEST / 8)

static int rank, measured;
static uint64_t *out, *in, *exposed, counted;
static MPI_Win window;
static MPI_Datatype block;

typedef int (*start_call)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

/* Rank 0 sends `count` messages at once, and rank 1 confirms them. */
static inline void send_at_once(int words, uint64_t call, int count, start_call start)
{
    MPI_Request requests[LONG_WINDOW];
    MPI_Status statuses[LONG_WINDOW];
    for (int i = 0; i < count; i++) {
        out[i * words] = call + i;
        if (rank)
            MPI_Irecv(in + i * words, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, &requests[i]);
        else
            start(out + i * words, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(count, requests, statuses);
    for (int i = 0; rank && i < count; i++)
        EQUAL(in[i * words], call + i);
    MPI_Bcast(in, 1, MPI_UINT64_T, 1, MPI_COMM_WORLD);
}

static void messages(int words, uint64_t call) { send_at_once(words, call, WINDOW, MPI_Isend); }
static void few_messages(int words, uint64_t call) { send_at_once(words, call, SHORT_WINDOW, MPI_Isend); }
static void many_messages(int words, uint64_t call) { send_at_once(words, call, LONG_WINDOW, MPI_Isend); }
static void synchronous_messages(int words, uint64_t call) { send_at_once(words, call, WINDOW, MPI_Issend); }

/* Short messages with different tags arrive, a barrier passes over them, and they are then received in order. */
static inline void send_early(int words, uint64_t call, start_call start)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (int i = 0; !rank && i < WINDOW; i++) {
        out[i * words] = call + i;
        start(out + i * words, words, MPI_UINT64_T, 1, i, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; rank && i < WINDOW; i++) {
        MPI_Recv(in, words, MPI_UINT64_T, 0, i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        EQUAL(in[0], call + i);
    }
    if (!rank)
        MPI_Waitall(WINDOW, requests, statuses);
    MPI_Bcast(in, 1, MPI_UINT64_T, 1, MPI_COMM_WORLD);
}

static void early_messages(int words, uint64_t call) { send_early(words, call, MPI_Isend); }
static void early_synchronous_messages(int words, uint64_t call) { send_early(words, call, MPI_Issend); }

/* The receives are posted first, and their messages come in the opposite order. */
static void reversed_messages(int words, uint64_t call)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (int i = 0; rank && i < WINDOW; i++)
        MPI_Irecv(in + i * words, words, MPI_UINT64_T, 0, i, MPI_COMM_WORLD, &requests[i]);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = WINDOW - 1; !rank && i >= 0; i--) {
        out[i * words] = call + i;
        MPI_Isend(out + i * words, words, MPI_UINT64_T, 1, i, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, statuses);
    for (int i = 0; rank && i < WINDOW; i++)
        EQUAL(in[i * words], call + i);
}

static void write_words(uint64_t *to, int words, uint64_t call)
{
    for (int i = 0; i < words; i++)
        to[i] = call + i;
}

static void write_whole(int words, uint64_t call) { write_words(out, words, call); }

static uint64_t wrong_bits(const uint64_t *found, int words, uint64_t call)
{
    uint64_t wrong = 0;
    for (int i = 0; i < words; i++)
        wrong |= found[i] ^ (call + i);
    return wrong;
}

typedef int (*send_call)(const void *, int, MPI_Datatype, int, int, MPI_Comm);

static void there_and_back(int words, uint64_t call, send_call send, int probes)
{
    for (int sender = 0; sender < 2; sender++) {
        if (rank == sender) {
            write_whole(words, call);
            send(out, words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD);
        } else {
            if (probes)
                MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Recv(in, words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            EQUAL(wrong_bits(in, words, call), 0);
        }
    }
}

static void round_trip(int words, uint64_t call) { there_and_back(words, call, MPI_Send, 0); }
static void synchronous_round_trip(int words, uint64_t call) { there_and_back(words, call, MPI_Ssend, 0); }
static void probed_round_trip(int words, uint64_t call) { there_and_back(words, call, MPI_Send, 1); }

/* Rank 0 sends one message after another, and may get ahead of rank 1's receives. */
static void stream(int words, uint64_t call)
{
    if (!rank) {
        write_whole(words, call);
        MPI_Send(out, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(in, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        EQUAL(wrong_bits(in, words, call), 0);
    }
}

/* Both ranks send a few messages at once, as to the neighbours in a grid. They come in the opposite order. */
static void halo(int words, uint64_t call)
{
    MPI_Request requests[2 * NEIGHBOURS];
    MPI_Status statuses[2 * NEIGHBOURS];
    for (int i = NEIGHBOURS - 1; i >= 0; i--)
        MPI_Irecv(in + i * words, words, MPI_UINT64_T, !rank, i, MPI_COMM_WORLD, &requests[i]);
    write_whole(NEIGHBOURS * words, call + rank);
    for (int i = 0; i < NEIGHBOURS; i++)
        MPI_Isend(out + i * words, words, MPI_UINT64_T, !rank, i, MPI_COMM_WORLD, &requests[NEIGHBOURS + i]);
    MPI_Waitall(2 * NEIGHBOURS, requests, statuses);
    EQUAL(wrong_bits(in, NEIGHBOURS * words, call + !rank), 0);
}

/* An exchange in which nobody knows what will come: each rank probes until all have had their synchronous sends matched. */
static void sparse_exchange(int words, uint64_t call)
{
    MPI_Request sends[NEIGHBOURS], barrier;
    MPI_Status statuses[NEIGHBOURS];
    int tag = call % 2, received = 0, is_found, are_matched = 0, is_over = 0;
    write_whole(NEIGHBOURS * words, call);
    for (int i = 0; i < NEIGHBOURS; i++)
        MPI_Issend(out + i * words, words, MPI_UINT64_T, !rank, tag, MPI_COMM_WORLD, &sends[i]);
    while (!is_over) {
        MPI_Iprobe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &is_found, MPI_STATUS_IGNORE);
        if (is_found)
            MPI_Recv(in + received++ * words, words, MPI_UINT64_T, !rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (are_matched) {
            MPI_Test(&barrier, &is_over, MPI_STATUS_IGNORE);
            continue;
        }
        MPI_Testall(NEIGHBOURS, sends, &are_matched, statuses);
        if (are_matched)
            MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    }
    EQUAL(wrong_bits(in, NEIGHBOURS * words, call), 0);
}

/* The sender computes, for about as long as one copy takes, before it waits for its send. */
static void busy_sender(int words, uint64_t call)
{
    MPI_Request request;
    if (!rank) {
        write_whole(words, call);
        MPI_Isend(out, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, &request);
        for (double end = MPI_Wtime() + words * 1e-9; MPI_Wtime() < end;)
            ;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(in, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        EQUAL(wrong_bits(in, words, call), 0);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

/* A round trip of a derived datatype: blocks of BLOCK words, with as many between them. */
static void strided_round_trip(int words, uint64_t call)
{
    for (int sender = 0; sender < 2; sender++) {
        uint64_t wrong = 0;
        if (rank == sender) {
            write_whole(2 * words, call);
            MPI_Send(out, words / BLOCK, block, !rank, 0, MPI_COMM_WORLD);
            continue;
        }
        MPI_Recv(in, words / BLOCK, block, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int at = 0; at < 2 * words; at += 2 * BLOCK)
            wrong |= wrong_bits(in + at, BLOCK, call + at);
        EQUAL(wrong, 0);
    }
}

static void probe_in_vain(int words, uint64_t call)
{
    int found;
    (void)words, (void)call;
    MPI_Iprobe(!rank, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    EQUAL(found, 0);
}

static void to_itself(int words, uint64_t call)
{
    write_whole(words, call);
    MPI_Sendrecv(out, words, MPI_UINT64_T, rank, 0, in, words, MPI_UINT64_T, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EQUAL(wrong_bits(in, words, call), 0);
}

/* Rank 0 writes and sends one message after another. Rank 1 is the quicker, so it takes each as it comes. */
static void broadcast(int words, uint64_t call)
{
    if (!rank)
        write_whole(words, call);
    MPI_Bcast(out, words, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    if (rank)
        EQUAL(wrong_bits(out, words, call), 0);
}

/* The same, but rank 1 takes each out of matching before it receives it, and so is the slower. */
static void probed_stream(int words, uint64_t call)
{
    MPI_Message message;
    if (!rank) {
        write_whole(words, call);
        MPI_Send(out, words, MPI_UINT64_T, 1, call % WINDOW, MPI_COMM_WORLD);
        return;
    }
    MPI_Mprobe(0, MPI_ANY_TAG, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, words, MPI_UINT64_T, &message, MPI_STATUS_IGNORE);
    EQUAL(wrong_bits(in, words, call), 0);
}

static void synchronous_stream(int words, uint64_t call)
{
    if (!rank) {
        write_whole(words, call);
        MPI_Ssend(out, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
        return;
    }
    MPI_Recv(in, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EQUAL(wrong_bits(in, words, call), 0);
}

/* Both ranks send at once, so neither core is free to help the other. */
static void exchange(int words, uint64_t call)
{
    write_whole(words, call + rank);
    MPI_Sendrecv(out, words, MPI_UINT64_T, !rank, 0, in, words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EQUAL(wrong_bits(in, words, call + !rank), 0);
}

/* Both ranks send, and learn the other's length by a probe. */
static void probed_exchange(int words, uint64_t call)
{
    MPI_Request request;
    MPI_Status status;
    int count;
    write_whole(words, call + rank);
    MPI_Isend(out, words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, &request);
    MPI_Probe(!rank, 0, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_UINT64_T, &count);
    MPI_Recv(in, count, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(wrong_bits(in, words, call + !rank), 0);
}

/* Rank 0 asks with one word, and rank 1 replies. */
static void reply(int words, uint64_t call)
{
    if (rank) {
        MPI_Recv(in, 1, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        write_whole(words, in[0]);
        MPI_Send(out, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD);
        return;
    }
    MPI_Send(&call, 1, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EQUAL(wrong_bits(in, words, call), 0);
}

static void allreduce(int words, uint64_t call)
{
    out[words - 1] = call + rank;
    MPI_Allreduce(out, in, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    EQUAL(in[words - 1], 2 * call + 1);
}

static void nonblocking_allreduce(int words, uint64_t call)
{
    MPI_Request request;
    out[words - 1] = call + rank;
    MPI_Iallreduce(out, in, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(in[words - 1], 2 * call + 1);
}

/* Each rank puts to the other between two fences. */
static void fenced_puts(int words, uint64_t call)
{
    write_whole(words, call + rank);
    MPI_Win_fence(0, window);
    MPI_Put(out, words, MPI_UINT64_T, !rank, DATA_AT, words, MPI_UINT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EQUAL(wrong_bits(exposed + DATA_AT, words, call + !rank), 0);
}

/* Each rank gets, between two fences, data of which the other has changed only the last word. */
static void fenced_gets(int words, uint64_t call)
{
    exposed[DATA_AT + words - 1] = call + rank;
    MPI_Win_fence(0, window);
    MPI_Get(in, words, MPI_UINT64_T, !rank, DATA_AT, words, MPI_UINT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EQUAL(in[words - 1], call + !rank);
}

/* The same, with data that the other has written whole. */
static void fenced_gets_of_new_data(int words, uint64_t call)
{
    write_words(exposed + DATA_AT, words, call + rank);
    MPI_Win_fence(0, window);
    MPI_Get(in, words, MPI_UINT64_T, !rank, DATA_AT, words, MPI_UINT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EQUAL(wrong_bits(in, words, call + !rank), 0);
}

/* In the other one-sided loops rank 1 is a passive target, which waits in the next collective. This one's data is mostly
 * unchanged, and the target does not read it. */
static void put_and_flush(int words, uint64_t call)
{
    if (rank)
        return;
    out[words - 1] = call;
    MPI_Put(out, words, MPI_UINT64_T, 1, DATA_AT, words, MPI_UINT64_T, window);
    MPI_Win_flush(1, window);
}

static void put_and_get(int words, uint64_t call)
{
    if (rank)
        return;
    put_and_flush(words, call);
    MPI_Get(in, words, MPI_UINT64_T, 1, DATA_AT, words, MPI_UINT64_T, window);
    MPI_Win_flush(1, window);
    EQUAL(in[words - 1], call);
}

/* Unlike `put_and_get`, the data has to reach the target's core: it is written whole, and checked whole there. */
static void put_and_read(int words, uint64_t call)
{
    uint64_t wrong = 0;
    if (!rank) {
        write_whole(words, call);
        MPI_Put(out, words, MPI_UINT64_T, 1, DATA_AT, words, MPI_UINT64_T, window);
        MPI_Win_flush(1, window);
    }
    MPI_Bcast(in, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    if (rank) {
        MPI_Win_sync(window);
        wrong = wrong_bits(exposed + DATA_AT, words, call);
    }
    MPI_Bcast(&wrong, 1, MPI_UINT64_T, 1, MPI_COMM_WORLD);
    EQUAL(wrong, 0);
}

/* `put_and_get`, while the target computes, and makes a call once in `period` seconds or never. It stops at a put to its last
 * word. */
static void beside_work(int words, uint64_t call, double period)
{
    static uint64_t ended;
    int found;
    ended++;
    for (uint64_t i = 0; i < WINDOW; i++)
        put_and_get(words, call + i);
    if (!rank) {
        MPI_Put(&ended, 1, MPI_UINT64_T, 1, END_AT, 1, MPI_UINT64_T, window);
        MPI_Win_flush(1, window);
    }
    for (double last = MPI_Wtime(); rank && ((volatile uint64_t *)exposed)[END_AT] < ended;)
        if (period && MPI_Wtime() > last + period) {
            MPI_Iprobe(0, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
            last = MPI_Wtime();
        }
}

static void put_and_get_beside_work(int words, uint64_t call) { beside_work(words, call, 0); }
static void put_and_get_beside_rare_calls(int words, uint64_t call) { beside_work(words, call, 9e-6); }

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

/* Memory of both ranks that the library under test has no part in. */
static volatile long *shared_words(void)
{
    char name[32];
    snprintf(name, sizeof name, "/rucx-distance-%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD);
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    EQUAL(ftruncate(file, DISTANCE_BYTES), 0);
    void *words = mmap(NULL, DISTANCE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(words != MAP_FAILED);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank)
        shm_unlink(name);
    close(file);
    return words;
}

static int are_cores_far(void)
{
    static volatile long *words;
    words = words ? words : shared_words();
    MPI_Barrier(MPI_COMM_WORLD);
    return is_far(words, rank);
}

static int is_chosen(const char *name)
{
    const char *rows = getenv("ROWS");
    regex_t expression;
    regmatch_t match;
    if (!rows || !*rows)
        return 1;
    if (regcomp(&expression, rows, REG_EXTENDED)) {
        fprintf(stderr, "ROWS is no regular expression: %s\n", rows);
        exit(2);
    }
    int is_match = !regexec(&expression, name, 1, &match, 0) && match.rm_so == 0 && !name[match.rm_eo];
    regfree(&expression);
    return is_match;
}

/* Doubles the calls until they last long enough, so the shorter rounds are the warm-up. */
static void measure(const char *name, void (*operation)(int, uint64_t), int bytes, int per_call)
{
    double time = 0;
    uint64_t calls = 2;
    if (!is_chosen(name))
        return;
    measured++;
    int was_far = are_cores_far();
    while (time < SECONDS_PER_FIGURE) {
        calls *= 2;
        MPI_Barrier(MPI_COMM_WORLD);
        double began = MPI_Wtime();
        for (uint64_t call = 0; call < calls; call++)
            operation(bytes / 8, call);
        time = MPI_Wtime() - began;
        MPI_Bcast(&time, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    }
    const char *cores = distance(was_far, are_cores_far());
    if (!rank)
        printf("%s %d %.4f %s\n", name, bytes, time * 1e6 / calls / per_call, cores);
}

int main(int argc, char **argv)
{
    int size;
    MPI_Datatype words;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EQUAL(size, 2);
    out = (uint64_t *)filled(LARGEST_EXCHANGE, 0), in = (uint64_t *)filled(LARGEST_EXCHANGE, 0);
    exposed = calloc(END_AT + 1, 8);
    MPI_Win_create(exposed, (END_AT + 1) * 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Type_contiguous(BLOCK, MPI_UINT64_T, &words);
    MPI_Type_create_resized(words, 0, 2 * BLOCK * 8, &block);
    MPI_Type_commit(&block);
    for (int bytes = 8; bytes <= 4096; bytes *= 8)
        measure("window", messages, bytes, WINDOW);
    measure("window", messages, 128, WINDOW);
    measure("window", messages, 1200, WINDOW);
    for (int bytes = 8; bytes <= 64; bytes *= 8)
        measure("short-window", few_messages, bytes, SHORT_WINDOW);
    measure("long-window", many_messages, 8, LONG_WINDOW);
    measure("sync-window", synchronous_messages, 8, WINDOW);
    measure("stream", stream, 8, 1);
    measure("stream", stream, 65536, 1);
    measure("broadcast", broadcast, 360, 1);
    for (int bytes = 8; bytes <= 2400; bytes *= 300)
        measure("probed-stream", probed_stream, bytes, 1);
    measure("sync-stream", synchronous_stream, 4000, 1);
    for (int bytes = 8; bytes <= 512; bytes *= 8)
        measure("early", early_messages, bytes, WINDOW);
    measure("early", early_messages, 65536, WINDOW);
    measure("early-sync", early_synchronous_messages, 8, WINDOW);
    measure("reversed", reversed_messages, 8, WINDOW);
    for (int bytes = 8; bytes <= 32768; bytes *= 8)
        measure("round-trip", round_trip, bytes, 1);
    measure("synchronous", synchronous_round_trip, 8, 1);
    measure("probed", probed_round_trip, 8, 1);
    measure("reply", reply, 7200, 1);
    measure("probed-both", probed_exchange, 16, 1);
    measure("idle-probe", probe_in_vain, 0, 1);
    for (int bytes = 8; bytes <= 8192; bytes *= 32)
        measure("halo", halo, bytes, 1);
    measure("sparse", sparse_exchange, 8, 1);
    measure("busy-sender", busy_sender, LARGEST, 1);
    for (int bytes = 4096; bytes <= LARGEST; bytes *= 256)
        measure("strided", strided_round_trip, bytes, 1);
    measure("self", to_itself, 8, 1);
    measure("self", to_itself, LARGEST, 1);
    measure("exchange", exchange, 1024, 1);
    for (int bytes = 1 << 20; bytes <= LARGEST_EXCHANGE; bytes *= 4)
        measure("exchange", exchange, bytes, 1);
    for (int bytes = 8; bytes <= LARGEST; bytes *= 32)
        measure("allreduce", allreduce, bytes, 1);
    measure("iallreduce", nonblocking_allreduce, 8, 1);
    for (int bytes = 8; bytes <= LARGEST; bytes *= 32)
        measure("fenced", fenced_puts, bytes, 1);
    measure("fenced-get", fenced_gets, 256 << 10, 1);
    measure("fenced-new", fenced_gets_of_new_data, 256 << 10, 1);
    MPI_Win_lock_all(0, window);
    for (int bytes = 8; bytes <= LARGEST; bytes *= 32)
        measure("put-get", put_and_get, bytes, 1);
    for (int bytes = 8192; bytes <= LARGEST; bytes *= 32)
        measure("put-read", put_and_read, bytes, 1);
    for (int bytes = 16384; bytes <= 65536; bytes *= 4)
        measure("put-flush", put_and_flush, bytes, 1);
    for (int bytes = 8; bytes <= 32768; bytes *= 4096)
        measure("put-get-rare", put_and_get_beside_rare_calls, bytes, WINDOW);
    /* Over a network a put needs its target's progress. */
    static const int beside_work_sizes[] = {8, 256, 4096, 8192, 256 << 10};
    for (int i = 0; !strncmp(getenv("UCX_TLS"), "sm", 2) && i < 5; i++)
        measure("put-get-busy", put_and_get_beside_work, beside_work_sizes[i], WINDOW);
    measure("fetch-add", fetch_and_add, 8, 1);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Type_free(&block);
    MPI_Type_free(&words);
    if (!measured && !rank)
        fprintf(stderr, "ROWS matches no pattern's name\n");
    return MPI_Finalize() || !measured;
}
