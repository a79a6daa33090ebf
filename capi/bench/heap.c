/* Tagged messages between heap buffers, each written whole before it is sent and checked whole on arrival.
 * Usage: heap [BYTES...]. With HEAP_HOSTS=1 the two ranks enter the namespaces of `two-hosts`.
 * Prints: name, bytes, microseconds for a message, and how far apart the ranks' cores were. */
#define _GNU_SOURCE
#include "../tests/c/pair.h"
#include "distance.h"
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/mount.h>

#define WINDOW 4
#define BYTES_PER_FIGURE (96 << 20)

/* Zero ends the list. */
static size_t lengths[32] = {3000,      8 << 10,   16 << 10, 32 << 10, 64 << 10, 128 << 10,
                             256 << 10, 512 << 10, 1 << 20,  4 << 20,  16 << 20};
static uint64_t *buffers[WINDOW];
static volatile long *shared_words;

/* Unlike `finish`, it never yields. */
static void await(ucs_status_ptr_t request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    OK(finish(request));
}

static void *write_and_send(uint64_t *words, size_t length, uint64_t number)
{
    for (size_t i = 0; i < length / 8; i++)
        words[i] = number + i;
    return ucp_tag_send_nbx(peer, words, length, 1, &plain);
}

static void *receive(uint64_t *words, size_t length)
{
    return ucp_tag_recv_nbx(worker, words, length, 1, ALL_BITS, &plain);
}

static void check(const uint64_t *words, size_t length, uint64_t number)
{
    uint64_t wrong = 0;
    for (size_t i = 0; i < length / 8; i++)
        wrong |= words[i] ^ (number + i);
    EQUAL(wrong, 0);
}

static void ping_pong(size_t length, size_t messages)
{
    for (size_t number = 0; number < messages; number++) {
        if (number % 2 == (size_t)rank) {
            await(write_and_send(buffers[0], length, number));
        } else {
            await(receive(buffers[1], length));
            check(buffers[1], length, number);
        }
    }
}

/* Rank 0 sends, with WINDOW messages outstanding, until rank 1 confirms the last. */
static void stream(size_t length, size_t messages)
{
    void *requests[WINDOW];
    for (size_t number = 0; number < messages + WINDOW; number++) {
        uint64_t *words = buffers[number % WINDOW];
        if (number >= WINDOW) {
            await(requests[number % WINDOW]);
            if (rank)
                check(words, length, number - WINDOW);
        }
        if (number < messages)
            requests[number % WINDOW] = rank ? receive(words, length) : write_and_send(words, length, number);
    }
    await(rank ? write_and_send(buffers[0], 8, 0) : receive(buffers[0], 8));
}

static int are_cores_far(void)
{
    barrier();
    return is_far(shared_words, rank);
}

static void measure(const char *name, void (*loop)(size_t, size_t), size_t length)
{
    size_t messages = BYTES_PER_FIGURE / (length + (32 << 10)) / 2 * 2 + 2 * WINDOW;
    int was_far = are_cores_far();
    loop(length, messages / 16 * 2 + WINDOW);
    double began = microseconds();
    loop(length, messages);
    double time = microseconds() - began;
    const char *cores = distance(was_far, are_cores_far());
    if (!rank)
        printf("%s %zu %.4f %s\n", name, length, time / messages, cores);
}

static void every_length(void)
{
    cpu_set_t core = {0};
    CPU_SET(rank, &core);
    OK(sched_setaffinity(0, sizeof core, &core));
    for (size_t i = 0; lengths[i]; i++) {
        for (int slot = 0; slot < WINDOW; slot++)
            buffers[slot] = malloc(lengths[i]);
        measure("ping-pong", ping_pong, lengths[i]);
        measure("stream", stream, lengths[i]);
        for (int slot = 0; slot < WINDOW; slot++)
            free(buffers[slot]);
    }
}

static void enter_host(void)
{
    OK(setns(open(rank ? "/run/netns/far" : "/run/netns/near", O_RDONLY | O_CLOEXEC), CLONE_NEWNET));
    /* Both libraries read of their devices in /sys, which shows the namespace that mounted it. */
    OK(unshare(CLONE_NEWNS));
    OK(mount("sysfs", "/sys", "sysfs", 0, NULL));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(every_length)};
    features = UCP_FEATURE_TAG;
    CHECK(argc <= (int)COUNT(lengths));
    for (int i = 1; i < argc; i++) {
        lengths[i - 1] = strtoul(argv[i], NULL, 10), lengths[i] = 0;
        CHECK(lengths[i - 1] >= 8);
    }
    shared_words = mmap(NULL, DISTANCE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared_words != MAP_FAILED);
    if (getenv("HEAP_HOSTS"))
        OK(pthread_atfork(NULL, NULL, enter_host));
    return run_pairs(cases, COUNT(cases), 1, argv);
}
