// Threads, locks and signals under one set of names. C11's are missing on macOS.

typedef void thread_entry(void);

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

static DWORD WINAPI enter_thread(void *entry) { return (*(thread_entry *const *)entry)(), 0; }

static bool start_thread(thread_entry *const *entry) {
    HANDLE thread = CreateThread(NULL, 0, enter_thread, (void *)entry, 0, NULL);
    return thread && CloseHandle(thread);
}
#else
#include <pthread.h>

typedef pthread_mutex_t system_lock;
typedef pthread_cond_t system_signal;
#define LOCK_INIT PTHREAD_MUTEX_INITIALIZER
#define SIGNAL_INIT PTHREAD_COND_INITIALIZER

static void acquire(system_lock *lock) { pthread_mutex_lock(lock); }
static void release(system_lock *lock) { pthread_mutex_unlock(lock); }
static void sleep_on(system_lock *lock, system_signal *s) { pthread_cond_wait(s, lock); }
static void broadcast(system_signal *s) { pthread_cond_broadcast(s); }

static void *enter_thread(void *entry) { return (*(thread_entry *const *)entry)(), NULL; }

static bool start_thread(thread_entry *const *entry) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, enter_thread, (void *)entry) && !pthread_detach(thread);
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
