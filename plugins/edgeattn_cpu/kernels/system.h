// Threads, locks, signals and a clock under one set of names. C11's are missing on macOS.

// A thread's first argument points to its function, which gets that same pointer.
typedef void thread_entry(void *);

#ifdef _WIN32
#include <windows.h>

typedef SRWLOCK system_lock;
typedef CONDITION_VARIABLE system_signal;
#define LOCK_INIT SRWLOCK_INIT
#define SIGNAL_INIT CONDITION_VARIABLE_INIT

static void acquire(system_lock *lock) { AcquireSRWLockExclusive(lock); }
static void release(system_lock *lock) { ReleaseSRWLockExclusive(lock); }
static void sleep_on(system_lock *lock, system_signal *s) { SleepConditionVariableSRW(s, lock, INFINITE, 0); }
static void broadcast(system_signal *s) { WakeAllConditionVariable(s); }
static void offer_core(void) { SwitchToThread(); }

static DWORD WINAPI enter_thread(void *entry) { return (*(thread_entry **)entry)(entry), 0; }

static bool start_thread(thread_entry **entry) {
    HANDLE thread = CreateThread(NULL, 0, enter_thread, entry, 0, NULL);
    return thread && CloseHandle(thread);
}

static double clock_seconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_mutex_t system_lock;
typedef pthread_cond_t system_signal;
#define LOCK_INIT PTHREAD_MUTEX_INITIALIZER
#define SIGNAL_INIT PTHREAD_COND_INITIALIZER

static void acquire(system_lock *lock) { pthread_mutex_lock(lock); }
static void release(system_lock *lock) { pthread_mutex_unlock(lock); }
static void sleep_on(system_lock *lock, system_signal *s) { pthread_cond_wait(s, lock); }
static void broadcast(system_signal *s) { pthread_cond_broadcast(s); }
static void offer_core(void) { sched_yield(); }

static void *enter_thread(void *entry) { return (*(thread_entry **)entry)(entry), NULL; }

static bool start_thread(thread_entry **entry) {
    pthread_t thread;
    pthread_attr_t options;
    if (pthread_attr_init(&options)) return false;
    pthread_attr_setstacksize(&options, 1 << 20); // kernels keep tiles there, and musl would give 128 KB
    const bool started = !pthread_create(&thread, &options, enter_thread, entry) && !pthread_detach(thread);
    pthread_attr_destroy(&options);
    return started;
}

static double clock_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}
#endif

static void wake_all(system_lock *lock, system_signal *s) {
    acquire(lock);
    broadcast(s);
    release(lock);
}

static void relax(void) {
#if defined __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("isb"); // `yield` takes no time at all on most cores
#endif
}
