/* The library as a guest: system-call filters, limits, signals and forks. These are rucx's promises, not the API's. */
#include "listen.h"
#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

static void exchange_each_size(void)
{
    exchange(peer, 8);
    exchange(peer, 16 << 10);
    exchange(peer, 8 << 20);
}

static void messages_arrive_without_cross_memory_attach(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    exchange_each_size();
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &(struct sock_fprog){COUNT(rules), rules}));
    exchange_each_size();
    stop();
    start();
    exchange_each_size();
}

static int entries(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void descriptors_are_given_back_and_running_out_is_an_error(void)
{
    exchange(peer, 8);
    exchange(establish(), 8); /* the first listener opens the TCP interface */
    int before = entries("/proc/self/fd"), held[64], count = 0;
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    for (int cycle = 0; cycle < 3000; cycle++) {
        incoming = NULL;
        ucp_ep_h ep = establish();
        exchange(ep, 8);
        barrier();
        finish(ucp_ep_close_nbx(ep, &plain));
    }
    UNTIL(entries("/proc/self/fd") <= before);

    while ((held[count] = open("/dev/null", O_RDONLY)) >= 0)
        count++;
    ucp_worker_h second;
    EQUAL(ucp_worker_create(context, &(ucp_worker_params_t){0}, &second), UCS_ERR_NO_MEMORY);
    exchange_each_size();
    while (count)
        close(held[--count]);
}

static volatile sig_atomic_t ticks;

static void tick(int number)
{
    (void)number;
    ticks++;
}

static void traffic_survives_a_storm_of_signals(void)
{
    timer_t timer;
    sigset_t mask;
    FILE *output = tmpfile();
    dup2(fileno(output), STDOUT_FILENO);
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = tick}, NULL)); /* no SA_RESTART */
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, NULL));
    for (int round = 0; round < 3; round++) {
        stop();
        start();
        exchange_each_size();
    }
    CHECK(ticks);
    OK(sigprocmask(SIG_BLOCK, NULL, &mask));
    CHECK(!sigismember(&mask, SIGUSR1) && !sigismember(&mask, SIGPIPE));
    fflush(stdout);
    EQUAL(lseek(STDOUT_FILENO, 0, SEEK_END), 0);
}

static void sending_to_a_killed_peer_raises_no_sigpipe(void)
{
    char byte;
    signal(SIGPIPE, SIG_DFL);
    exchange(peer, 8);
    barrier();
    if (rank)
        raise(SIGKILL);
    EQUAL(recv(side_channel, &byte, 1, 0), 0);
    UNTIL(finish(ucp_tag_send_nbx(peer, "x", 1, 0, &plain)) < 0);
    force_close(peer);
    peer = NULL;
}

static void a_forked_child_harms_nothing_and_hides_no_killed_parent(void)
{
    int status;
    char byte;
    exchange(peer, 8);
    pid_t child = fork();
    if (!child) {
        ucp_worker_destroy(worker);
        ucp_cleanup(context);
        open_worker();
        OK(finish(ucp_tag_send_sync_nbx(connect_to(peer_address), "c", 1, 7, &plain)));
        _exit(0);
    }
    OK(finish(ucp_tag_recv_nbx(worker, &byte, 1, 7, ALL_BITS, &plain)));
    UNTIL(waitpid(child, &status, WNOHANG) == child);
    EQUAL(status, 0);
    exchange_each_size();
    barrier();
    if (rank) {
        /* The program that it starts lives until the other rank has ended. */
        if (!fork()) {
            dup2(side_channel, STDIN_FILENO);
            execlp("cat", "cat", NULL);
        }
        raise(SIGKILL);
    }
    CHECK(finish(ucp_tag_send_sync_nbx(peer, "x", 1, 0, &plain)) < 0);
    force_close(peer);
    peer = NULL;
}

static void settings_mean_the_obvious(void)
{
    static const char *const good[][2] = {{"TLS", " SM , tcp"},   {"TLS", "^tcp"},        {"TLS", ""},
                                          {"RNDV_THRESH", "64k"}, {"RNDV_THRESH", "64KB"}, {"RNDV_THRESH", "inf"}};
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    for (size_t i = 0; i < COUNT(good); i++)
        OK(ucp_config_modify(config, good[i][0], good[i][1]));
    EQUAL(ucp_config_modify(config, "RNDV_THRESH", "64q"), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_config_modify(config, "RUCX_STAT", "y"), UCS_ERR_NO_ELEM);
    ucp_config_release(config);
    setenv("UCX_TLS", "tpc", 1);
    EQUAL(ucp_config_read(NULL, NULL, &config), UCS_ERR_INVALID_PARAM);
}

static void temporary_buffers_stay_in_the_heap(void)
{
    void *volatile buffers[4];
    for (size_t i = 0; i < COUNT(buffers); i++)
        buffers[i] = malloc(500000);
    struct mallinfo2 before = mallinfo2();
    for (size_t i = 0; i < COUNT(buffers); i++)
        free(buffers[i]);
    EQUAL(mallinfo2().arena + mallinfo2().hblkhd, before.arena + before.hblkhd);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(messages_arrive_without_cross_memory_attach),
        CASE(descriptors_are_given_back_and_running_out_is_an_error),
        CASE(traffic_survives_a_storm_of_signals),
        CASE(sending_to_a_killed_peer_raises_no_sigpipe),
        CASE(a_forked_child_harms_nothing_and_hides_no_killed_parent),
        CASE(temporary_buffers_stay_in_the_heap),
        CASE(settings_mean_the_obvious),
    };
    return run_pairs(cases, COUNT(cases), argc, argv);
}
