// The one thread pool, for attention and for programs.
#ifndef EDGEATTN_THREADS_H
#define EDGEATTN_THREADS_H

#include "native.h"

enum { MOST_READS = 16 };

// Arrays that one thread will read from front to back in a later job. It prefetches them while it waits.
typedef struct {
    int64_t count;
    struct {
        const char *start;
        int64_t bytes;
    } arrays[MOST_READS];
} upcoming_reads;

static inline void add_read(upcoming_reads *reads, const char *start, int64_t size) {
    if (reads->count == MOST_READS) return;
    reads->arrays[reads->count].start = start;
    reads->arrays[reads->count++].bytes = size;
}

typedef struct {
    void (*predict)(const void *context, int64_t thread, upcoming_reads *); // NULL for no prefetching
    const void *context;
} forecast;

// Calls work(data, task) for each task below `tasks`, on up to `threads` threads, of which the caller is one.
// Thread t starts at task t * tasks / threads, and goes on in order.
void run_tasks(int64_t threads, ea_work *work, void *data, int64_t tasks, forecast next);

double seconds_now(void);

#endif
