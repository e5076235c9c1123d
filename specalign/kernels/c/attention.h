/* One query's attention over the cache slots that it may see.
 *
 * The slots are listed first and then read in order, so padding, or the other branches of a tree, cost nothing and
 * change no bit of the result.
 */
#pragma once
#include <math.h>

#include "vectors.h"

INLINE __m256 eight_lanes(floats values)
{
    __m256 parts[LANES / 8];
    memcpy(parts, &values, sizeof values);
    for (int part = 1; part < LANES / 8; part++)
        parts[0] += parts[part];
    return parts[0];
}

/* Lane i of the result is the sum of parts[i]. */
INLINE __m256 sum_each(const __m256 parts[8])
{
    const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(parts[0], parts[1]), _mm256_hadd_ps(parts[2], parts[3]));
    const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(parts[4], parts[5]), _mm256_hadd_ps(parts[6], parts[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

INLINE void score(const float *query, const float *keys, const int32_t *slots, int64_t count, const int64_t size,
                  float *scores)
{
    for (int64_t first = 0; first < count; first += 8) {
        __m256 parts[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            const float *key = keys + slots[smaller(first + i, count - 1)] * size;
            floats sums = {0};
            for (int64_t d = 0; d < size; d += LANES)
                sums += load_some(query + d, size - d) * load_some(key + d, size - d);
            parts[i] = eight_lanes(sums);
        }
        _mm256_storeu_ps(scores + first, sum_each(parts));
    }
}

/* Turns scores into weights that have yet to be divided by their sum, and returns that sum. */
static float exponentiate(float *scores, int64_t count, float scale)
{
    floats peaks = (floats){0} - INFINITY, total = {0};
    *(floats *)(scores + count) = peaks;
    for (int64_t i = 0; i < count; i += LANES)
        peaks = larger(*(floats *)(scores + i), peaks);
    const float peak = largest_lane(peaks);
    for (int64_t i = 0; i < count; i += LANES)
        total += *(floats *)(scores + i) = exp_negative((*(floats *)(scores + i) - peak) * scale);
    return sum_lanes(total);
}

INLINE void mix(const float *weights, float total, const float *values, const int32_t *slots, int64_t count,
                const int64_t size, float *out)
{
    for (int64_t start = 0; start < size; start += 8 * LANES) {
        floats sums[8] = {0};
        for (int64_t i = 0; i < count; i++)
#pragma GCC unroll 8
            for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
                if (d < size)
                    sums[part] += weights[i] * load_some(values + slots[i] * size + d, size - d);
#pragma GCC unroll 8
        for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
            if (d < size)
                store_some(out + d, sums[part] / (count ? total : 1), size - d);
    }
}

/* `scores` has room for count + LANES values. A query that sees nothing, as padding may, gets zeros. */
static void attend(const float *query, const float *keys, const float *values, const int32_t *slots, int64_t count,
                   int64_t size, float scale, float *scores, float *out)
{
#define ATTEND(n) (score(query, keys, slots, count, n, scores), \
                   mix(scores, exponentiate(scores, count, scale), values, slots, count, n, out))
    /* With a constant size the loops unroll, and the sums stay in registers. */
    if (size == 64)
        ATTEND(64);
    else if (size == 128)
        ATTEND(128);
    else
        ATTEND(size);
}
