// Nobody waits for a member to arrive, only for a task that is running. So any number of them may come late
// or never, as onnxruntime allows.
#include "team.h"

#include <stdatomic.h>

#include "ops.h"

#ifdef _WIN32
#include <windows.h>
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

enum {
    MOST_MEMBERS = 64,
    SPINS = 1 << 12,         // before offering the core to others, about 0.1 ms
    AHEAD_BYTES = 256 << 10, // of one array; a member's second cache must hold them all
    AHEAD_STRIDE = 512,      // between two looks at what it waits for
};

// A member's tasks, from the low half up to the high half. It takes the first, and others take the last.
typedef struct {
    _Alignas(128) _Atomic uint64_t tasks;
} share;

struct team {
    size_t members;
    void (*lead)(void *, team *);
    void *lead_data;
    atomic_size_t arrived;
    atomic_bool dismissed;
    const team_reads *expected;

    _Alignas(128) ea_work *work; // the job, which cannot change while a task of it is taken
    void *data;
    _Atomic(const team_reads *) upcoming;
    _Alignas(128) atomic_size_t unfinished;
    share shares[MOST_MEMBERS];
};

static bool is_empty(uint64_t tasks) { return (uint32_t)tasks >= tasks >> 32; }

static bool take(share *from, bool first, size_t *task) {
    uint64_t tasks = atomic_load_explicit(&from->tasks, memory_order_relaxed);
    while (!is_empty(tasks))
        if (atomic_compare_exchange_weak(&from->tasks, &tasks, first ? tasks + 1 : tasks - (1ull << 32)))
            return *task = first ? (uint32_t)tasks : (tasks >> 32) - 1, true;
    return false;
}

// Returns what the member should prefetch next.
static const team_reads *work(team *t, size_t member) {
    size_t done = 0, task;
    for (size_t i = 0; i < t->members; i++)
        for (; take(&t->shares[(member + i) % t->members], i == 0, &task); done++) t->work(t->data, task);
    const team_reads *upcoming = atomic_load_explicit(&t->upcoming, memory_order_relaxed);
    if (done) atomic_fetch_sub(&t->unfinished, done);
    return upcoming;
}

// One turn of a wait: the next lines of each array, at a pace that takes the member through all alike.
static void idle(const team *t, size_t member, const team_reads *reads, size_t turn) {
    const size_t from = turn * AHEAD_STRIDE;
    if (reads && from < AHEAD_BYTES && from < reads->longest / t->members) {
        for (size_t i = 0; i < reads->count; i++) {
            const size_t bytes = reads->arrays[i].bytes, pace = bytes * AHEAD_STRIDE / reads->longest;
            const char *start = reads->arrays[i].data + bytes / t->members * member + turn * pace;
            for (size_t at = 0; at < pace; at += 64) __builtin_prefetch(start + at, 0, 2);
        }
    } else if (turn > SPINS) {
        sched_yield();
    } else {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

void on_team(void *context, ea_work *job, void *data, size_t tasks) {
    team *t = context;
    if (tasks < 2 || tasks > INT32_MAX) {
        for (size_t task = 0; task < tasks; task++) job(data, task);
        return;
    }
    t->work = job, t->data = data;
    atomic_store_explicit(&t->upcoming, t->expected, memory_order_relaxed);
    atomic_store_explicit(&t->unfinished, tasks, memory_order_relaxed);
    for (uint64_t member = t->members, end = tasks; member--;) {
        const uint64_t first = (tasks * member + t->members - 1) / t->members;
        atomic_store_explicit(&t->shares[member].tasks, end << 32 | first, memory_order_release);
        end = first;
    }
    const team_reads *upcoming = work(t, 0);
    for (size_t turn = 0; atomic_load(&t->unfinished); turn++) idle(t, 0, upcoming, turn);
}

static void follow(team *t, size_t member) {
    for (const team_reads *upcoming = NULL;; upcoming = work(t, member))
        for (size_t turn = 0; is_empty(atomic_load(&t->shares[member].tasks)); turn++) {
            if (atomic_load(&t->dismissed)) return;
            idle(t, member, upcoming, turn);
        }
}

// The first to arrive leads.
static void join(void *data, size_t unused) {
    (void)unused;
    team *t = data;
    const size_t member = atomic_fetch_add(&t->arrived, 1);
    if (member) {
        follow(t, member);
    } else {
        t->lead(t->lead_data, t);
        atomic_store(&t->dismissed, true);
    }
}

void with_team(void *context, size_t threads, void (*lead)(void *, team *), void *data) {
    team t = {.members = threads < MOST_MEMBERS ? threads : MOST_MEMBERS, .lead = lead, .lead_data = data};
    on_session_threads(context, join, &t, t.members);
}

void team_note(team_reads *reads, const char *data, size_t bytes) {
    if (!bytes || reads->count == MOST_READS) return;
    reads->arrays[reads->count].data = data, reads->arrays[reads->count++].bytes = bytes;
    if (bytes > reads->longest) reads->longest = bytes;
}

void team_expect(team *t, const team_reads *reads) { t->expected = reads; }
