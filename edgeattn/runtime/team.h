// onnxruntime's threads, kept for many short jobs in a row. A decode step has hundreds, of microseconds each.
#ifndef EDGEATTN_TEAM_H
#define EDGEATTN_TEAM_H

#include "native.h"

typedef struct team team;

// Runs `lead` on one of the session's threads, while the others wait for the jobs that it gives `on_team`.
void with_team(void *context, size_t threads, void (*lead)(void *data, team *), void *data);
// Each member takes adjacent tasks in order, from the start of its equal share.
ea_parallel on_team;

enum { MOST_READS = 4 };

// Arrays that a job reads from end to end, as its tasks go.
typedef struct {
    size_t count, longest;
    struct {
        const char *data;
        size_t bytes;
    } arrays[MOST_READS];
} team_reads;

void team_note(team_reads *, const char *data, size_t bytes);
// What the job after the next will read, or NULL. Members prefetch their share of it while they wait.
void team_expect(team *, const team_reads *);

#endif
