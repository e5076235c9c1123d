/* Computes again, in full, the logits that an estimate puts among the best. ../shortlist.py explains the head. */
#pragma once
#include <math.h>

#include "intrinsics.h"
#include "threads.h"

#define NUM_COMMON 1024 /* the first ids are always on the shortlist, since BPE numbers common tokens first */
#define NUM_GROUPS 1024 /* any later token i is in group i % NUM_GROUPS */
#define BLOCK_TOKENS 512
#define PREFETCH_TOKENS 3 /* how far ahead on the shortlist to prefetch */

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
    floats sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES)
#pragma GCC unroll 4
        for (int part = 0; part < 4; part++)
            sums[part] += load_int8(weights + i + part * LANES) * *(const floats *)(x + i + part * LANES);

    float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; i < width; i++)
        sum += (int8_t)weights[i] * x[i];
    return sum;
}

/* A batch of inputs x [num_rows][width] and their estimated logits. `weights` is int8 [vocab_size][width]. */
typedef struct {
    const char *weights;
    const float *scales, *x; /* a scale for each token */
    float *logits;
    int64_t num_rows, vocab_size, width;
} Shortlist;

/* Replaces the best estimates in one block of a row's tokens. */
static void rescore_block(const Shortlist *head, int64_t row, int64_t block, float threshold)
{
    const int64_t width = head->width;
    float *logits = head->logits + row * head->vocab_size;
    const int64_t end = min_int((block + 1) * BLOCK_TOKENS, head->vocab_size);

    int32_t listed[BLOCK_TOKENS];
    int count = 0;
    for (int64_t token = block * BLOCK_TOKENS; token < end; token++) {
        listed[count] = token;
        count += (token < NUM_COMMON) | (logits[token] > threshold);
    }

    for (int i = -PREFETCH_TOKENS; i < count; i++) {
        for (int64_t byte = 0; i + PREFETCH_TOKENS < count && byte < width; byte += 64)
            __builtin_prefetch(head->weights + listed[i + PREFETCH_TOKENS] * width + byte);
        if (i >= 0)
            logits[listed[i]] =
                head->scales[listed[i]] * dot_int8(head->weights + listed[i] * width, head->x + row * width, width);
    }
}

/* Every thread of a team must call this. */
static void rescore(void *arguments)
{
    const Shortlist *head = arguments;
    for (int64_t row = 0; row < head->num_rows; row++) {
        const float threshold = shortlist_threshold(head->logits + row * head->vocab_size, head->vocab_size);
        barrier();
        /* The low ids have most of the work, so the blocks are dealt out in turn. */
        for (int64_t block = thread_index(); block * BLOCK_TOKENS < head->vocab_size; block += team_size())
            rescore_block(head, row, block, threshold);
    }
}
