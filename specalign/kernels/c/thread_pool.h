/* A team of POSIX threads, for compilers and systems without OpenMP. threads.h describes the interface.
 *
 * A decoding round makes many short calls. So a worker spins for a while after each, and only then sleeps.
 */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>

#define MAX_TEAM_SIZE 256
#define SPINS_BEFORE_YIELDING 4000
#define SPINS_BEFORE_SLEEPING 6000

typedef struct {
    _Alignas(128) atomic_int has_work; /* aligned, so that no two workers spin on one cache line */
    pthread_mutex_t mutex;
    pthread_cond_t wake_up;
} Worker;

static struct {
    pthread_mutex_t in_use; /* Python threads may call the library at the same time, and then take turns */
    int64_t num_workers;    /* started so far; worker i is thread i + 1, and the caller is thread 0 */
    Worker workers[MAX_TEAM_SIZE - 1];

    void (*work)(void *);
    void *arguments;
    int64_t team_size;

    _Alignas(128) atomic_int num_arrived; /* at the current barrier */
    _Alignas(128) atomic_uint num_barriers_passed;
} pool = {.in_use = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local int64_t own_thread_index;

static inline int64_t thread_index(void) { return own_thread_index; }

static inline int64_t team_size(void) { return pool.team_size; }

/* Waits a moment. A thread that has waited long gives up its core, since the one it waits for may need it. */
static inline void spin(int64_t num_spins)
{
    if (num_spins >= SPINS_BEFORE_YIELDING)
        sched_yield();
#if defined(__aarch64__)
    __asm__ volatile("isb");
#else
    __builtin_ia32_pause();
#endif
}

static void barrier(void)
{
    /* Both are read before arriving: after the last barrier of a call, the next call may change them. */
    const int64_t size = team_size();
    const unsigned num_passed = atomic_load(&pool.num_barriers_passed);

    if (atomic_fetch_add(&pool.num_arrived, 1) + 1 == size) {
        atomic_store(&pool.num_arrived, 0);
        atomic_fetch_add(&pool.num_barriers_passed, 1);
        return;
    }
    for (int64_t num_spins = 0; atomic_load(&pool.num_barriers_passed) == num_passed; num_spins++)
        spin(num_spins);
}

static void wait_for_work(Worker *worker)
{
    for (int64_t num_spins = 0; num_spins < SPINS_BEFORE_SLEEPING; num_spins++) {
        if (atomic_load(&worker->has_work))
            return;
        spin(num_spins);
    }

    pthread_mutex_lock(&worker->mutex);
    while (!atomic_load(&worker->has_work))
        pthread_cond_wait(&worker->wake_up, &worker->mutex);
    pthread_mutex_unlock(&worker->mutex);
}

static void *run_worker(void *own)
{
    Worker *worker = own;
    own_thread_index = worker - pool.workers + 1;
    for (;;) {
        wait_for_work(worker);
        atomic_store(&worker->has_work, 0);
        pool.work(pool.arguments);
        barrier();
    }
    return NULL;
}

/* Starts workers until there are `count`, or until the system refuses one. */
static void start_workers(int64_t count)
{
    for (; pool.num_workers < count && pool.num_workers < MAX_TEAM_SIZE - 1; pool.num_workers++) {
        Worker *worker = pool.workers + pool.num_workers;
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->wake_up, NULL);

        pthread_t thread;
        if (pthread_create(&thread, NULL, run_worker, worker))
            return;
        pthread_detach(thread);
    }
}

static void run_on_team(void (*work)(void *), void *arguments, int64_t num_threads)
{
    pthread_mutex_lock(&pool.in_use);
    start_workers(num_threads - 1);
    pool.work = work;
    pool.arguments = arguments;
    pool.team_size = num_threads <= pool.num_workers ? num_threads : pool.num_workers + 1;

    for (Worker *worker = pool.workers; worker < pool.workers + pool.team_size - 1; worker++) {
        pthread_mutex_lock(&worker->mutex);
        atomic_store(&worker->has_work, 1);
        pthread_cond_signal(&worker->wake_up);
        pthread_mutex_unlock(&worker->mutex);
    }
    work(arguments);
    barrier();
    pthread_mutex_unlock(&pool.in_use);
}

/* A fork waits for any call to end. The child has none of the workers, and starts its own. */
static void before_fork(void) { pthread_mutex_lock(&pool.in_use); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&pool.in_use); }

static void after_fork_in_child(void)
{
    pool.num_workers = 0;
    pthread_mutex_unlock(&pool.in_use);
}

static __attribute__((constructor)) void register_fork_handlers(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
