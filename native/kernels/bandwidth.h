// A loop that only reads, to measure the limit that decode is held against.
#pragma once
#include "vector.h"

enum { READ_STREAMS = 4, READ_BYTES = 1 << 16 };  // several streams at once are faster than one

typedef struct { const uint8_t *data; size_t apart; } read_job;

static void read_item(const void *job, int item) {
    const read_job *j = job;
    const size_t start = (size_t)item * READ_BYTES;
    const size_t stop = start + READ_BYTES < j->apart ? start + READ_BYTES : j->apart;
    ints mixed = {0};
    for (size_t at = start; at < stop; at += 64)
        EACH(stream, READ_STREAMS) EACH(v, 64 / VECTOR_BYTES)
            mixed ^= load_ints(j->data + stream * j->apart + at + v * VECTOR_BYTES);
    volatile ints kept = mixed;
    (void)kept;
}

static void read_through(nx_pool *pool, const uint8_t *data, size_t size) {
    read_job job = {data, size / READ_STREAMS / 64 * 64};
    for_each_item(pool, read_item, &job, (job.apart + READ_BYTES - 1) / READ_BYTES);
}
