/* The memory that an all-to-all among many processes takes, with every byte written and checked.
 * Usage: crowd [PROCESSES [BYTES [ROUNDS]]]
 * Prints: name, bytes, MiB. That is the proportional set sizes and page tables of all processes after the last round,
 * less the program's own buffers. */
#define _GNU_SOURCE
#include "../tests/c/pair.h"
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define MOST_PROCESSES 1024

static struct {
    atomic_long arrivals, kibibytes;
    char addresses[MOST_PROCESSES][1024];
} *board;
static size_t processes = 128, length = 16 << 10, rounds = 6;

static void meet(void)
{
    long last = (atomic_fetch_add(&board->arrivals, 1) / processes + 1) * processes;
    UNTIL(atomic_load(&board->arrivals) >= last);
}

static long kibibytes(const char *path, const char *format)
{
    char line[256];
    long value;
    FILE *file = fopen(path, "r");
    CHECK(file);
    do
        CHECK(fgets(line, sizeof line, file));
    while (sscanf(line, format, &value) != 1);
    fclose(file);
    return value;
}

static uint64_t word(size_t from, size_t to, size_t round, size_t index)
{
    return from << 52 ^ to << 40 ^ round << 28 ^ index;
}

static void all_to_all(ucp_ep_h *peers, uint64_t *out, uint64_t *in, size_t round)
{
    size_t words = length / 8;
    void *receives[MOST_PROCESSES], *sends[MOST_PROCESSES];
    for (size_t from = 0; from < processes; from++)
        if (peers[from])
            receives[from] = ucp_tag_recv_nbx(worker, in + from * words, length, from, ALL_BITS, &plain);
    for (size_t distance = 1; distance < processes; distance++) {
        size_t to = (rank + distance) % processes;
        for (size_t i = 0; i < words; i++)
            out[to * words + i] = word(rank, to, round, i);
        sends[to] = ucp_tag_send_nbx(peers[to], out + to * words, length, rank, &plain);
    }
    for (size_t other = 0; other < processes; other++) {
        if (!peers[other])
            continue;
        OK(finish(receives[other]));
        OK(finish(sends[other]));
        for (size_t i = 0; i < words; i++)
            EQUAL(in[other * words + i], word(other, rank, round, i));
    }
}

static void take_part(void)
{
    ucp_ep_h peers[MOST_PROCESSES] = {0};
    uint64_t *out = (uint64_t *)filled(processes * length, 0), *in = (uint64_t *)filled(processes * length, 0);
    ucp_address_t *address;
    size_t address_length;
    open_worker();
    OK(ucp_worker_get_address(worker, &address, &address_length));
    CHECK(address_length <= sizeof board->addresses[0]);
    memcpy(board->addresses[rank], address, address_length);
    meet();
    for (size_t other = 0; other < processes; other++)
        if (other != (size_t)rank)
            peers[other] = connect_to(board->addresses[other]);
    for (size_t round = 0; round < rounds; round++)
        all_to_all(peers, out, in, round);
    meet();
    long used = kibibytes("/proc/self/smaps_rollup", "Pss: %ld") + kibibytes("/proc/self/status", "VmPTE: %ld");
    atomic_fetch_add(&board->kibibytes, used - 2 * processes * length / 1024);
    meet();
    /* No process may end while another still makes progress: C UCX would report that as a failure. */
    atomic_fetch_add(&board->arrivals, 1);
    while (atomic_load(&board->arrivals) % processes)
        sched_yield();
}

int main(int argc, char **argv)
{
    size_t *const arguments[] = {&processes, &length, &rounds};
    CHECK(argc <= 4);
    for (int i = 1; i < argc; i++)
        *arguments[i - 1] = strtoul(argv[i], NULL, 10);
    CHECK(processes >= 2 && processes <= MOST_PROCESSES && length >= 8 && length % 8 == 0 && rounds);
    struct rlimit files;
    OK(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    OK(setrlimit(RLIMIT_NOFILE, &files));
    features = UCP_FEATURE_TAG;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    for (rank = 0; rank < (int)processes; rank++)
        if (!fork()) {
            alarm(DEADLINE_SECONDS);
            take_part();
            _exit(0);
        }
    for (int status; wait(&status) > 0;)
        EQUAL(status, 0);
    printf("ranks-%zu %zu %.1f\n", processes, length, atomic_load(&board->kibibytes) / 1024.0);
}
