/* The loss of one row of logits, with its gradient. ../divergence.py holds the reference, and ../loss.py the terms. */
#pragma once
#include <math.h>

#include "vectors.h"

typedef struct {
    float kl, reverse_kl, tv, lk_log, lk_mix, ce, mix_rate, log_floor, min_overlap;
} Loss;

typedef struct {
    const float *logits, *offsets;
    int64_t size;
    float norm;
} Distribution;

/* Lanes past the end of the row are -infinity, so they have no probability. */
INLINE floats log_probabilities(const Distribution *of, int64_t at)
{
    floats some = load_some(of->logits + at, of->size - at) + load_some(of->offsets + at, of->size - at);
    for (int64_t lane = of->size - at; lane < LANES; lane++)
        some[lane] = -INFINITY;
    return some - of->norm;
}

static Distribution normalised(const float *logits, const float *offsets, int64_t size)
{
    Distribution of = {logits, offsets, size, 0};
    floats peaks = (floats){0} - INFINITY, total = {0};
    for (int64_t i = 0; i < size; i += LANES)
        peaks = larger(log_probabilities(&of, i), peaks);
    of.norm = largest_lane(peaks);
    for (int64_t i = 0; i < size; i += LANES)
        total += exp_negative(log_probabilities(&of, i));
    of.norm += logf(sum_lanes(total));
    return of;
}

typedef struct {
    floats q, p, kl, log_ratio;
    floats short_q; /* q where it is below the teacher's mass, so that raising it would raise the overlap */
} Tokens;

INLINE Tokens tokens_at(const Distribution *student, const Distribution *teacher, float coverage, float floor, int64_t i)
{
    const floats log_q = log_probabilities(student, i), log_p = log_probabilities(teacher, i), zero = {0};
    const floats q = exp_negative(log_q), p = exp_negative(log_p);
    return (Tokens){q, p, select_lanes((words)(p == 0), zero, p * (log_p - log_q)),
                    select_lanes((words)(q == 0), zero, log_q - larger(log_p, zero + floor)),
                    select_lanes((words)(q < coverage * p), q, zero)};
}

static float row_divergence(const Loss *loss, const Distribution student, const Distribution teacher, float coverage,
                            float weight, int64_t label, float *overlap_out, int64_t *rank, float *gradient)
{
    const int64_t size = student.size;
    floats kls = {0}, reverses = {0}, overlaps = {0}, shorts = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        const Tokens t = tokens_at(&student, &teacher, coverage, loss->log_floor, i);
        kls += t.kl, reverses += t.q * t.log_ratio, shorts += t.short_q;
        overlaps += select_lanes((words)(t.q < coverage * t.p), t.q, coverage * t.p);
    }
    const float overlap = *overlap_out = fmaxf(sum_lanes(overlaps), loss->min_overlap);
    const float reverse = sum_lanes(reverses), short_mass = sum_lanes(shorts), share = expf(-loss->mix_rate * overlap);
    const float of_kl = loss->kl + loss->lk_mix * share, of_tv = loss->tv + loss->lk_mix * (1 - share);
    const float of_overlap = of_tv + loss->lk_log / overlap;
    for (int64_t i = 0; i < size; i += LANES) {
        const Tokens t = tokens_at(&student, &teacher, coverage, loss->log_floor, i);
        floats slope = of_kl * (t.q - t.p) + (loss->ce + loss->reverse_kl * (t.log_ratio - reverse)) * t.q;
        slope = (slope - of_overlap * (t.short_q - short_mass * t.q)) * weight;
        /* A denormal would slow the matrix products that read this. */
        store_some(gradient + i, select_lanes((words)(larger(slope, -slope) < 1e-25f), (floats){0}, slope), size - i);
    }
    gradient[label] -= loss->ce * weight;
    int32_t not_above = 0;
    for (int64_t i = 0; i < size; i++)
        not_above += student.logits[i] <= student.logits[label];
    *rank = size - not_above;
    const float log_q = student.logits[label] + student.offsets[label] - student.norm;
    const float total = of_kl * sum_lanes(kls) + loss->reverse_kl * reverse + of_tv * (1 - overlap);
    return (total - loss->lk_log * logf(overlap) - loss->ce * log_q) * weight;
}
