/* What every test program shares: assertions, a byte pattern, and named cases. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define DEADLINE_SECONDS 120

#define EQUAL(left, right)                                                                     \
    do {                                                                                       \
        long long left_ = (long long)(left), right_ = (long long)(right);                      \
        if (left_ != right_) {                                                                 \
            fprintf(stderr, "%s:%d: %s: %s is %lld, not %lld\n", __FILE__, __LINE__, __func__, \
                    #left, left_, right_);                                                     \
            _exit(1);                                                                          \
        }                                                                                      \
    } while (0)
#define CHECK(condition) EQUAL(!!(condition), 1)

static inline uint8_t pattern(size_t index, unsigned seed)
{
    return (uint8_t)(index * 7 + (index >> 8) * 13 + (index >> 16) + seed * 31 + 1);
}

static inline uint8_t *filled(size_t length, unsigned seed)
{
    uint8_t *bytes = malloc(length + 1);
    for (size_t i = 0; i < length; i++)
        bytes[i] = pattern(i, seed);
    return bytes;
}

static inline int holds(const void *bytes, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)bytes)[i] != pattern(i, seed))
            return 0;
    return 1;
}

struct test_case {
    const char *name;
    void (*run)(void);
};
#define CASE(function) {#function, function}

/* With no arguments every case runs; otherwise the named ones do. */
static inline int selected(const char *name, int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        if (!strcmp(argv[i], name))
            return 1;
    return argc == 1;
}
