/* How far apart the cores of two processes on one host are now. A virtual machine's may move at any time. */
#pragma once
#include <time.h>

/* Cores that share a cache swap two words in less than this time, and others in more. */
#define FAR_MICROSECONDS 0.14
#define CROSSINGS 300
/* Between the ranks' words, so that they share no cache line or pair of lines. */
#define APART 32
#define DISTANCE_BYTES (2 * APART * sizeof(long))

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Both ranks call it after a barrier. The words are DISTANCE_BYTES that they share, and that were zeros at first. */
static int is_far(volatile long *words, int rank)
{
    static long count;
    int was_near = 0;
    for (int round = 0; round < 4; round++) {
        double began = microseconds();
        for (int i = 0; i < CROSSINGS; i++) {
            words[rank * APART] = ++count;
            while (words[!rank * APART] < count)
                ;
        }
        was_near |= microseconds() - began < CROSSINGS * FAR_MICROSECONDS;
    }
    return !was_near;
}

static const char *distance(int was_far, int is_far)
{
    return is_far != was_far ? "both" : was_far ? "far" : "near";
}
