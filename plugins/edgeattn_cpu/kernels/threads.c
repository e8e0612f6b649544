// A decode step is hundreds of jobs of a few microseconds each, so threads spin between jobs.
//
// Each thread has an equal share of a job's tasks, and takes it in order: memory is fastest when read so.
// Then it steals from the ends of the others' shares, which evens out a phone's unequal cores. The caller
// waits only for tasks that are running, never for a thread to arrive, so a thread without a core is not
// missed. There is one pool for the process, and a caller that finds it busy does that job alone.
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "system.h"
#include "threads.h" // and not cpu.h, whose INT8 windows.h defines too

enum { MAX_THREADS = 256, PREFETCH_STEP = 512 };

// A wait spins, then offers its core to others, and at last sleeps. The gap between two tokens is shorter.
static const double SPIN_SECONDS = 50e-6, AWAKE_SECONDS = 2e-3;

// Member 0 is whoever posted the job.
typedef struct {
    thread_entry *entry;
    atomic_bool asleep;
    system_signal signal;
    _Alignas(128) _Atomic uint64_t share; // its tasks: from the low half up to the high half
} member;

static struct {
    atomic_bool busy;
    int64_t started; // members, counting 0. Only the holder of `busy` touches it
    system_lock lock;

    _Alignas(128) _Atomic int64_t threads;
    ea_work *work; // these three cannot change while a task is taken
    void *data;
    forecast next;

    _Alignas(128) _Atomic int64_t unfinished;
    member members[MAX_THREADS];
} pool;

static bool is_empty(uint64_t share) { return (uint32_t)share >= share >> 32; }

static bool take(member *from, bool first, size_t *task) {
    uint64_t share = atomic_load_explicit(&from->share, memory_order_relaxed);
    while (!is_empty(share))
        if (atomic_compare_exchange_weak(&from->share, &share, first ? share + 1 : share - (1ull << 32)))
            return *task = first ? (uint32_t)share : (share >> 32) - 1, true;
    return false;
}

static void wake(member *m) {
    if (atomic_load(&m->asleep) && atomic_exchange(&m->asleep, false)) wake_all(&pool.lock, &m->signal);
}

// Works until no task is left to take.
static void work_as(int64_t index, upcoming_reads *next) {
    const int64_t threads = atomic_load(&pool.threads);
    int64_t done = 0;
    size_t task;
    next->count = 0;
    for (int64_t i = 0; i < threads && index < threads; i++)
        for (; take(&pool.members[(index + i) % threads], i == 0, &task); done++) {
            if (!done && pool.next.predict) pool.next.predict(pool.next.context, index, next);
            pool.work(pool.data, task);
        }
    if (done && atomic_fetch_sub(&pool.unfinished, done) == done) wake(&pool.members[0]);
}

// Member 0 waits for the end of its job, and the others for a share of the next.
static bool must_wait(member *m) {
    return m == pool.members ? atomic_load(&pool.unfinished) != 0 : is_empty(atomic_load(&m->share));
}

static void sleep_until_woken(member *m) {
    acquire(&pool.lock);
    atomic_store(&m->asleep, true);
    if (must_wait(m)) sleep_on(&pool.lock, &m->signal);
    atomic_store(&m->asleep, false);
    release(&pool.lock);
}

// All arrays advance together. They may have been freed by now, which a prefetch does not mind.
static void prefetch_while_waiting(member *m, const upcoming_reads *next) {
    int64_t longest = 0, done[MOST_READS] = {0};
    for (int64_t i = 0; i < next->count; i++)
        if (next->arrays[i].bytes > longest) longest = next->arrays[i].bytes;
    for (int64_t at = PREFETCH_STEP; at < longest + PREFETCH_STEP && must_wait(m); at += PREFETCH_STEP)
        for (int64_t i = 0; i < next->count; i++)
            for (; done[i] * longest < at * next->arrays[i].bytes; done[i] += 64)
                __builtin_prefetch((const void *)((uintptr_t)next->arrays[i].start + done[i]), 0, 2);
}

// It may return early: a helper that wakes to find its share stolen should stay awake for the next job.
static void await(member *m) {
    double start = 0, waited = 0;
    for (unsigned turn = 1; must_wait(m); turn++) {
        if (waited > AWAKE_SECONDS) {
            sleep_until_woken(m);
            return;
        }
        waited > SPIN_SECONDS ? offer_core() : relax();
        if (turn % 64) continue;
        if (turn == 64) start = clock_seconds();
        waited = clock_seconds() - start;
    }
}

static void help_forever(void *self) {
    for (member *m = self;; await(m)) {
        upcoming_reads next;
        work_as(m - pool.members, &next);
        prefetch_while_waiting(m, &next);
    }
}

// Returns how many members there are, up to `wanted`.
static int64_t start_members(int64_t wanted) {
    if (!pool.started) pool.lock = (system_lock)LOCK_INIT;
    for (; pool.started < wanted && pool.started < MAX_THREADS; pool.started++) {
        member *m = &pool.members[pool.started];
        m->entry = help_forever, m->signal = (system_signal)SIGNAL_INIT;
        if (pool.started && !start_thread(&m->entry)) break;
    }
    return pool.started < wanted ? pool.started : wanted;
}

void run_tasks(int64_t threads, ea_work *work, void *data, int64_t tasks, forecast next) {
    if (threads < 2 || tasks < 2 || tasks > INT32_MAX || atomic_exchange(&pool.busy, true)) {
        for (int64_t task = 0; task < tasks; task++) work(data, (size_t)task);
        return;
    }
    threads = start_members(threads);
    pool.work = work, pool.data = data, pool.next = next;
    atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
    atomic_store_explicit(&pool.unfinished, tasks, memory_order_relaxed);
    // With fewer tasks than threads, the first threads get them, so that the others can stay asleep.
    const int64_t sharing = tasks < threads ? tasks : threads;
    for (int64_t index = sharing, end = tasks; index--;) {
        const int64_t first = (tasks * index + sharing - 1) / sharing;
        const uint64_t share = (uint64_t)end << 32 | (uint64_t)first;
        atomic_store_explicit(&pool.members[index].share, share, memory_order_release);
        end = first;
    }
    atomic_thread_fence(memory_order_seq_cst); // a sleeper sees its share, or we see that it sleeps
    for (int64_t index = 1; index < sharing; index++) wake(&pool.members[index]);
    upcoming_reads reads;
    work_as(0, &reads);
    prefetch_while_waiting(pool.members, &reads);
    while (must_wait(pool.members)) await(pool.members);
    atomic_store_explicit(&pool.busy, false, memory_order_release);
}

void run_on_own_threads(void *unused, ea_work *work, void *data, size_t workers) {
    (void)unused;
    run_tasks((int64_t)workers, work, data, (int64_t)workers, (forecast){0});
}

double seconds_now(void) { return clock_seconds(); }

// A forked child has none of the threads, and maybe a lock that one of them held.
EA_EXPORT void cpu_forget_threads(void) { memset(&pool, 0, sizeof pool); }
