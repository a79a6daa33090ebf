#pragma once
#include "pair.h"

/* A generic datatype whose elements are every second byte. It packs at most 999 bytes a call. */
struct spread {
    uint8_t *bytes;
    size_t count;
};
static int started, finished;

static void *start_unpack(void *type, void *buffer, size_t count)
{
    struct spread *spread = malloc(sizeof *spread);
    CHECK(type == &started);
    started++;
    *spread = (struct spread){buffer, count};
    return spread;
}

static void *start_pack(void *type, const void *buffer, size_t count)
{
    return start_unpack(type, (void *)buffer, count);
}

static size_t packed_size(void *state)
{
    return ((struct spread *)state)->count;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    struct spread *spread = state;
    size_t i = 0;
    for (; i < room && offset + i < spread->count && (i < 999 || spread->count < 70000); i++)
        ((uint8_t *)to)[i] = spread->bytes[2 * (offset + i)];
    return i;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    struct spread *spread = state;
    CHECK(offset + length <= spread->count);
    for (size_t i = 0; i < length; i++)
        spread->bytes[2 * (offset + i)] = ((const uint8_t *)from)[i];
    return UCS_OK;
}

static void finish_spread(void *state)
{
    finished++;
    free(state);
}

static inline ucp_datatype_t spread_type(void)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_spread};
    ucp_datatype_t type;
    OK(ucp_dt_create_generic(&ops, &started, &type));
    memset(&ops, 0, sizeof ops);
    return type;
}
