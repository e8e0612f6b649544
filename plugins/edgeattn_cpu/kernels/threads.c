// The backend's own threads, for calls from outside a session. A session lends onnxruntime's instead.
//
// There is one crew for the process. A caller that finds it busy does its work alone, and so does one whose
// helpers are slow to wake: a worker number goes to whoever claims it first.
#include <stdatomic.h>
#include <stdbool.h>

#include "native.h" // and not cpu.h, whose INT8 windows.h defines too
#include "system.h"

enum { SPINS = 1 << 15 }; // about a millisecond: the last task of a call, and the gap until the next layer

static struct crew {
    atomic_flag busy;
    size_t helpers; // threads started; only the holder of `busy` touches it
    ea_work *work;
    void *data;
    atomic_long unclaimed, unfinished;
    system_lock lock;
    system_signal posted, finished;
} crew = {.busy = ATOMIC_FLAG_INIT, .lock = LOCK_INIT, .posted = SIGNAL_INIT, .finished = SIGNAL_INIT};

static void work_while_unclaimed(void) {
    for (long left = atomic_load(&crew.unclaimed); left > 0; left = atomic_load(&crew.unclaimed)) {
        if (!atomic_compare_exchange_weak(&crew.unclaimed, &left, left - 1)) continue;
        crew.work(crew.data, (size_t)(left - 1));
        if (atomic_fetch_sub(&crew.unfinished, 1) == 1) wake_all(&crew.lock, &crew.finished);
    }
}

// Spins, then sleeps, until `counter` is zero, or until it is not.
static void await(atomic_long *counter, bool zero, system_signal *signal) {
    for (int spin = 0; spin < SPINS; spin++) {
        if ((atomic_load(counter) == 0) == zero) return;
        relax();
    }
    acquire(&crew.lock);
    while ((atomic_load(counter) == 0) != zero) sleep_on(&crew.lock, signal);
    release(&crew.lock);
}

static void help_forever(void) {
    for (;;) {
        await(&crew.unclaimed, false, &crew.posted);
        work_while_unclaimed();
    }
}

// A forked child has none of the threads, and maybe a lock that one of them held.
EA_EXPORT void cpu_forget_threads(void) {
    crew = (struct crew){
        .busy = ATOMIC_FLAG_INIT, .lock = LOCK_INIT, .posted = SIGNAL_INIT, .finished = SIGNAL_INIT};
}

void run_on_own_threads(void *unused, ea_work *work, void *data, size_t workers) {
    (void)unused;
    if (atomic_flag_test_and_set(&crew.busy)) {
        for (size_t worker = 0; worker < workers; worker++) work(data, worker);
        return;
    }
    static thread_entry *const entry = help_forever;
    while (crew.helpers + 1 < workers && start_thread(&entry)) crew.helpers++;
    crew.work = work, crew.data = data;
    atomic_store(&crew.unfinished, (long)workers);
    atomic_store(&crew.unclaimed, (long)workers);
    wake_all(&crew.lock, &crew.posted);
    work_while_unclaimed();
    await(&crew.unfinished, true, &crew.finished);
    atomic_flag_clear(&crew.busy);
}
