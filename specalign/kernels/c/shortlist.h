/* Computes again, in full, the logits that an estimate puts among the best. ../shortlist.py explains the head. */
#pragma once
#include <math.h>

#include "intrinsics.h"

#define NUM_COMMON 1024 /* the first ids are always on the shortlist, since BPE numbers common tokens first */
#define NUM_GROUPS 1024 /* any later token i is in group i % NUM_GROUPS */
#define MAX_PENDING 64  /* tokens whose weights are prefetched together */

/* Returns the mean of the groups' best estimates, which needs no sort. About NUM_GROUPS / 2 estimates are above it. */
static float shortlist_threshold(const float *estimates, int64_t vocab_size)
{
    floats sums = {0};
    for (int64_t group = NUM_COMMON; group < NUM_COMMON + NUM_GROUPS; group += LANES) {
        floats best = *(const floats *)(estimates + group);
        for (int64_t i = group + NUM_GROUPS; i + LANES <= vocab_size; i += NUM_GROUPS)
            best = elementwise_max(*(const floats *)(estimates + i), best);
        sums += best;
    }
    return sum_lanes(sums) / NUM_GROUPS;
}

static float dot_int8(const char *weights, const float *x, int64_t width)
{
    floats sums[2] = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= width; i += 2 * LANES)
        for (int half = 0; half < 2; half++)
            sums[half] += load_int8(weights + i + half * LANES) * *(const floats *)(x + i + half * LANES);

    float sum = sum_lanes(sums[0] + sums[1]);
    for (; i < width; i++)
        sum += (int8_t)weights[i] * x[i];
    return sum;
}

/* Replaces one row's best estimates in `logits`. `weights` is int8 [vocab_size][width], with a scale for each token. */
static void rescore_row(const char *weights, const float *scales, const float *x, int64_t vocab_size, int64_t width,
                        float *logits)
{
    const float threshold = shortlist_threshold(logits, vocab_size);
    for (int64_t token = 0; token < vocab_size;) {
        int64_t pending[MAX_PENDING];
        int count = 0;
        for (; token < vocab_size && count < MAX_PENDING; token++)
            if (token < NUM_COMMON || logits[token] > threshold) {
                pending[count++] = token;
                for (int64_t byte = 0; byte < width; byte += 64)
                    __builtin_prefetch(weights + token * width + byte);
            }

        for (int i = 0; i < count; i++)
            logits[pending[i]] = scales[pending[i]] * dot_int8(weights + pending[i] * width, x, width);
    }
}
