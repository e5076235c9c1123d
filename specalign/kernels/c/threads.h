/* Runs a function on a team of threads, and shares loops among them. It uses OpenMP if the build enables it.
 *
 * - `run_on_team(work, arguments, num_threads)` calls `work(arguments)` on every thread, and returns when all have.
 * - `FOR_SHARE(i, count)` loops over this thread's contiguous part of 0 .. count - 1, the same in every such loop.
 * - `FOR_BALANCED_SHARE(i, count)` is for iterations whose cost differs.
 * - `barrier()` waits for the whole team. Neither loop ends with one.
 */
#pragma once
#include <stdint.h>

#ifdef _OPENMP
#include <omp.h>

#define FOR_SHARE(i, count) _Pragma("omp for schedule(static) nowait") for (int64_t i = 0; i < (count); i++)
#define FOR_BALANCED_SHARE(i, count) _Pragma("omp for schedule(guided) nowait") for (int64_t i = 0; i < (count); i++)

static inline int64_t thread_index(void) { return omp_get_thread_num(); }

static inline int64_t team_size(void) { return omp_get_num_threads(); }

static inline void barrier(void)
{
#pragma omp barrier
}

static void run_on_team(void (*work)(void *), void *arguments, int64_t num_threads)
{
#pragma omp parallel num_threads(num_threads)
    work(arguments);
}

#else
#include "thread_pool.h"

#define SHARE_START(count, thread) ((count) * (thread) / team_size())
#define FOR_SHARE(i, count) \
    for (int64_t i = SHARE_START(count, thread_index()), end = SHARE_START(count, thread_index() + 1); i < end; i++)
#define FOR_BALANCED_SHARE(i, count) for (int64_t i = thread_index(); i < (count); i += team_size())

#endif
