/* Computes the loss of one row of logits, and its gradient.
 *
 * p is the teacher's (the target's) distribution, and q is the student's (the drafter's). ../divergence.py holds the
 * reference, which uses the same names, and ../loss.py defines the terms.
 */
#pragma once
#include <math.h>

#include "vectors.h"

typedef struct {
    float kl, reverse_kl, tv, lk_log, lk_mix, ce; /* the weight of each term */
    float mix_rate, log_floor, min_overlap;
} Loss;

/* The softmax of one row. A token's log-probability is its logit plus its offset, minus the normaliser. */
typedef struct {
    const float *logits, *offsets;
    int64_t vocab_size;
    float normaliser;
} Distribution;

/* Returns the log-probabilities of LANES tokens from `first`. Lanes beyond the vocabulary are -infinity. */
INLINE floats log_probabilities(const Distribution *row, int64_t first)
{
    floats logits = load_up_to(row->logits + first, row->vocab_size - first)
                    + load_up_to(row->offsets + first, row->vocab_size - first);
    for (int64_t lane = row->vocab_size - first; lane < LANES; lane++)
        logits[lane] = -INFINITY;
    return logits - row->normaliser;
}

/* Computes a row's normaliser in two passes: first its maximum, and then the sum of exponentials relative to that. */
static Distribution make_distribution(const float *logits, const float *offsets, int64_t vocab_size)
{
    Distribution row = {logits, offsets, vocab_size, 0};
    floats maxima = (floats){0} - INFINITY;
    floats sums = {0};

    for (int64_t i = 0; i < vocab_size; i += LANES)
        maxima = elementwise_max(log_probabilities(&row, i), maxima);
    row.normaliser = largest_lane(maxima);

    for (int64_t i = 0; i < vocab_size; i += LANES)
        sums += exp_negative(log_probabilities(&row, i));
    row.normaliser += logf(sum_lanes(sums));
    return row;
}

/* What LANES tokens contribute to the divergences. */
typedef struct {
    floats q, p;
    floats kl;        /* p log(p / q) */
    floats log_ratio; /* log(q / p) */
    floats q_below;   /* q where it is below the teacher's probability, so that raising it raises the overlap; else 0 */
} TokenTerms;

INLINE TokenTerms token_terms(const Distribution *student, const Distribution *teacher, float coverage, float log_floor,
                              int64_t first)
{
    const floats log_q = log_probabilities(student, first);
    const floats log_p = log_probabilities(teacher, first);
    const floats zero = {0};
    const floats q = exp_negative(log_q);
    const floats p = exp_negative(log_p);
    return (TokenTerms){
        .q = q,
        .p = p,
        .kl = select_lanes((words)(p == 0), zero, p * (log_p - log_q)),
        .log_ratio = select_lanes((words)(q == 0), zero, log_q - elementwise_max(log_p, zero + log_floor)),
        .q_below = select_lanes((words)(q < coverage * p), q, zero),
    };
}

/* Returns one row's weighted loss, and writes its overlap, its label's rank and its gradient. */
static float row_divergence(const Loss *loss, const Distribution student, const Distribution teacher, float coverage,
                            float weight, int64_t label, float *overlap_out, int64_t *rank, float *gradient)
{
    const int64_t vocab_size = student.vocab_size;

    /* The divergences. */
    floats kl_sums = {0}, reverse_kl_sums = {0}, overlap_sums = {0}, q_below_sums = {0};
    for (int64_t i = 0; i < vocab_size; i += LANES) {
        const TokenTerms t = token_terms(&student, &teacher, coverage, loss->log_floor, i);
        kl_sums += t.kl;
        reverse_kl_sums += t.q * t.log_ratio;
        q_below_sums += t.q_below;
        overlap_sums += select_lanes((words)(t.q < coverage * t.p), t.q, coverage * t.p);
    }
    const float overlap = fmaxf(sum_lanes(overlap_sums), loss->min_overlap);
    *overlap_out = overlap;
    const float reverse_kl = sum_lanes(reverse_kl_sums);
    const float q_below_sum = sum_lanes(q_below_sums);

    /* lk_mix adds to the weights of KL and of total variation. */
    const float kl_share = expf(-loss->mix_rate * overlap);
    const float kl_weight = loss->kl + loss->lk_mix * kl_share;
    const float tv_weight = loss->tv + loss->lk_mix * (1 - kl_share);
    const float overlap_weight = tv_weight + loss->lk_log / overlap;

    /* The gradient. */
    for (int64_t i = 0; i < vocab_size; i += LANES) {
        const TokenTerms t = token_terms(&student, &teacher, coverage, loss->log_floor, i);
        floats grad = kl_weight * (t.q - t.p) + (loss->ce + loss->reverse_kl * (t.log_ratio - reverse_kl)) * t.q;
        grad = (grad - overlap_weight * (t.q_below - q_below_sum * t.q)) * weight;
        /* Tiny values become 0, since denormals would slow the matrix products that read the gradient. */
        store_up_to(gradient + i, select_lanes((words)(elementwise_max(grad, -grad) < 1e-25f), (floats){0}, grad),
                    vocab_size - i);
    }
    gradient[label] -= loss->ce * weight;

    /* Counting the logits that are at most the label's ranks it last under NaN. */
    int32_t num_not_above = 0;
    for (int64_t i = 0; i < vocab_size; i++)
        num_not_above += student.logits[i] <= student.logits[label];
    *rank = vocab_size - num_not_above;

    const float label_log_q = student.logits[label] + student.offsets[label] - student.normaliser;
    const float total = kl_weight * sum_lanes(kl_sums) + loss->reverse_kl * reverse_kl + tv_weight * (1 - overlap);
    return (total - loss->lk_log * logf(overlap) - loss->ce * label_log_q) * weight;
}
