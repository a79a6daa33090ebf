/* How far apart the cores of two MPI ranks on one host are now. A virtual machine's may move at any time. */
#pragma once
#include "../tests/c/check.h"
#include <fcntl.h>
#include <mpi.h>
#include <sys/mman.h>

/* Cores that share a cache swap two words in less than this time, and others in more. */
#define FAR_SECONDS 140e-9
#define CROSSINGS 300
/* Between the ranks' words, so that they share no cache line or pair of lines. */
#define APART 32

/* Memory of both ranks that the library under test has no part in. */
static volatile long *shared_words(int rank)
{
    char name[32];
    snprintf(name, sizeof name, "/rucx-distance-%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD);
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    EQUAL(ftruncate(file, 2 * APART * sizeof(long)), 0);
    void *words = mmap(NULL, 2 * APART * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(words != MAP_FAILED);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank)
        shm_unlink(name);
    close(file);
    return words;
}

/* Both ranks call it together. */
static int is_far(int rank)
{
    static volatile long *words;
    static long count;
    int was_near = 0;
    words = words ? words : shared_words(rank);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int round = 0; round < 4; round++) {
        double began = MPI_Wtime();
        for (int i = 0; i < CROSSINGS; i++) {
            words[rank * APART] = ++count;
            while (words[!rank * APART] < count)
                ;
        }
        was_near |= MPI_Wtime() - began < CROSSINGS * FAR_SECONDS;
    }
    return !was_near;
}
