/* Computes the attention of a few queries of one head, each over the KV cache entries that it may attend to.
 *
 * The caller lists those entries, and they are read in order. So padding, and the other branches of a draft tree, take
 * no time and change no bit of the result.
 */
#pragma once
#include <math.h>

#include "intrinsics.h"

#define MAX_QUERIES 8     /* that take turns on the same keys and values */
#define CHUNK_FLOATS 4096 /* of keys or values, which stay in the L1 cache while the queries take their turns */

typedef struct {
    const float *vector;
    const int32_t *entries;
    int64_t num_entries;
    float *scores; /* scratch space for num_entries + 2 * LANES values */
    float *out;
} Query;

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

/* Adds the weighted sum of the entries' values to `out`. It keeps eight vectors of sums at a time. */
INLINE void add_values(const float *weights, const float *values, const int32_t *entries, int64_t num_entries,
                       const int64_t head_size, float *out)
{
    for (int64_t start = 0; start < head_size; start += 8 * LANES) {
        floats sums[8] = {0};
#pragma GCC unroll 8
        for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
            if (d < head_size)
                sums[part] = load_up_to(out + d, head_size - d);
        for (int64_t i = 0; i < num_entries; i++)
#pragma GCC unroll 8
            for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
                if (d < head_size)
                    sums[part] += weights[i] * load_up_to(values + entries[i] * head_size + d, head_size - d);
#pragma GCC unroll 8
        for (int64_t part = 0, d = start; part < 8; part++, d += LANES)
            if (d < head_size)
                store_up_to(out + d, sums[part], head_size - d);
    }
}

INLINE void attend_in_chunks(const Query *queries, int count, const float *keys, const float *values,
                             const int64_t head_size, float scale)
{
    const int64_t chunk = 8 * (CHUNK_FLOATS / (8 * head_size) + (8 * head_size > CHUNK_FLOATS));
    const Query *end = queries + count;
    int64_t most_entries = 0;
    for (const Query *query = queries; query < end; query++)
        most_entries = query->num_entries > most_entries ? query->num_entries : most_entries;

    for (int64_t first = 0; first < most_entries; first += chunk)
        for (const Query *query = queries; query < end; query++)
            score_keys(query->vector, keys, query->entries + first, min_int(chunk, query->num_entries - first),
                       head_size, query->scores + first);

    float denominators[MAX_QUERIES];
    for (int i = 0; i < count; i++) {
        denominators[i] = queries[i].num_entries ? exponentiate(queries[i].scores, queries[i].num_entries, scale) : 1;
        memset(queries[i].out, 0, head_size * sizeof(float));
    }

    for (int64_t first = 0; first < most_entries; first += chunk)
        for (const Query *query = queries; query < end; query++)
            add_values(query->scores + first, values, query->entries + first,
                       min_int(chunk, query->num_entries - first), head_size, query->out);

    for (int i = 0; i < count; i++)
        for (int64_t d = 0; d < head_size; d++)
            queries[i].out[d] /= denominators[i];
}

/* Takes up to MAX_QUERIES queries. One with no entries, as a padding token may be, gets zeros. */
static void attend(const Query *queries, int count, const float *keys, const float *values, int64_t head_size,
                   float scale)
{
    /* With a constant head size the loops unroll, and the sums stay in registers. */
    if (head_size == 64)
        attend_in_chunks(queries, count, keys, values, 64, scale);
    else if (head_size == 128)
        attend_in_chunks(queries, count, keys, values, 128, scale);
    else
        attend_in_chunks(queries, count, keys, values, head_size, scale);
}
