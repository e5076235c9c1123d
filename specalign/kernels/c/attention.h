/* Computes one query's attention over the KV cache entries that it may attend to.
 *
 * The caller lists those entries, and they are read in order. So padding, and the other branches of a draft tree, take no
 * time and change no bit of the result.
 */
#pragma once
#include <math.h>

#include "intrinsics.h"

/* Writes the dot product of the query with the key in each entry, eight entries at a time. */
INLINE void score_keys(const float *query, const float *keys, const int32_t *entries, int64_t num_entries,
                       const int64_t head_size, float *scores)
{
    for (int64_t first = 0; first < num_entries; first += 8) {
        floats products[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            const float *key = keys + entries[min_int(first + i, num_entries - 1)] * head_size;
            floats sums = {0};
            for (int64_t d = 0; d < head_size; d += LANES)
                sums += load_up_to(query + d, head_size - d) * load_up_to(key + d, head_size - d);
            products[i] = sums;
        }
        store_eight_sums(products, scores + first);
    }
}

/* Replaces the scores with the numerators of their softmax, and returns its denominator. */
static float exponentiate(float *scores, int64_t num_entries, float scale)
{
    floats maxima = (floats){0} - INFINITY;
    floats sums = {0};
    *(floats *)(scores + num_entries) = maxima; /* pads the last vector with -infinity */

    for (int64_t i = 0; i < num_entries; i += LANES)
        maxima = elementwise_max(*(floats *)(scores + i), maxima);
    const float max_score = largest_lane(maxima);

    for (int64_t i = 0; i < num_entries; i += LANES)
        sums += *(floats *)(scores + i) = exp_negative((*(floats *)(scores + i) - max_score) * scale);
    return sum_lanes(sums);
}

/* Writes the weighted sum of the entries' values, divided by `denominator`. It keeps eight vectors of sums at a time. */
INLINE void average_values(const float *weights, float denominator, const float *values, const int32_t *entries,
                           int64_t num_entries, const int64_t head_size, float *out)
{
    for (int64_t start = 0; start < head_size; start += 8 * LANES) {
        floats sums[8] = {0};
        for (int64_t i = 0; i < num_entries; i++)
#pragma GCC unroll 8
            for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
                if (d < head_size)
                    sums[part] += weights[i] * load_up_to(values + entries[i] * head_size + d, head_size - d);
#pragma GCC unroll 8
        for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
            if (d < head_size)
                store_up_to(out + d, sums[part] / (num_entries ? denominator : 1), head_size - d);
    }
}

/* Computes one head's attention for one query. `scores` is scratch space for num_entries + 2 * LANES values.
 * A query with no entries, as a padding token may be, gets zeros. */
static void attend(const float *query, const float *keys, const float *values, const int32_t *entries, int64_t num_entries,
                   int64_t head_size, float scale, float *scores, float *out)
{
#define ATTEND(size)                                          \
    (score_keys(query, keys, entries, num_entries, size, scores), \
     average_values(scores, exponentiate(scores, num_entries, scale), values, entries, num_entries, size, out))
    /* With a constant head size the loops unroll, and the sums stay in registers. */
    if (head_size == 64)
        ATTEND(64);
    else if (head_size == 128)
        ATTEND(128);
    else
        ATTEND(head_size);
}
