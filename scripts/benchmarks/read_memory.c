/* Reads memory as fast as the CPU can, for the limit that the benchmarks print. */
#include <stdint.h>

/* Each thread reads `num_streams` places at once. `size` is a multiple of 256 * num_streams. */
uint64_t read_memory(const uint64_t *words, int64_t size, int64_t num_streams, int64_t num_threads)
{
    const int64_t length = size / 8 / num_streams;
    uint64_t bits = 0;
#pragma omp parallel for schedule(static) reduction(| : bits) num_threads(num_threads)
    for (int64_t at = 0; at < length; at += 32)
        for (int64_t stream = 0; stream < num_streams; stream++)
            for (int line = 0; line < 32; line += 8) /* one word brings its whole cache line */
                bits |= words[stream * length + at + line];
    return bits;
}
