/* KL(teacher || student) for one row of logits, with its gradient. ../divergence.py holds the reference. */
#pragma once
#include <math.h>

#include "vectors.h"

/* Lanes past the end of the row are -infinity, so they have no probability. */
INLINE floats load_logits(const float *from, int64_t count)
{
    floats some = load_some(from, count);
    for (int64_t lane = count; lane < LANES; lane++)
        some[lane] = -INFINITY;
    return some;
}

static float log_sum_exp(const float *logits, int64_t size)
{
    floats peaks = (floats){0} - INFINITY, total = {0};
    for (int64_t i = 0; i < size; i += LANES)
        peaks = larger(load_logits(logits + i, size - i), peaks);
    const float peak = largest_lane(peaks);
    for (int64_t i = 0; i < size; i += LANES)
        total += exp_negative(load_logits(logits + i, size - i) - peak);
    return peak + logf(sum_lanes(total));
}

static float row_divergence(const float *student, const float *teacher, int64_t size, float weight, int64_t label,
                            float *gradient, int64_t *rank)
{
    const float student_norm = log_sum_exp(student, size), teacher_norm = log_sum_exp(teacher, size);
    floats total = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        const floats log_q = load_logits(student + i, size - i) - student_norm;
        const floats log_p = load_logits(teacher + i, size - i) - teacher_norm, p = exp_negative(log_p);
        total += select_lanes((words)(p == 0), p, p * (log_p - log_q));
        store_some(gradient + i, (exp_negative(log_q) - p) * weight, size - i);
    }
    int32_t not_above = 0;
    for (int64_t i = 0; i < size; i++)
        not_above += student[i] <= student[label];
    *rank = size - not_above;
    return sum_lanes(total) * weight;
}
