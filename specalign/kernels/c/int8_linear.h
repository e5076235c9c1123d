/* Multiplies x by int8 weights in integers, which takes half the instructions of converting them to fp32.
 *
 * Each row of x is rounded to int16. The sums are exact, so a row's result does not depend on its batch.
 */
#pragma once
#include <math.h>

#include "intrinsics.h"
#include "panels.h"

/* If a row's magnitudes add up to less than 2^24, no 32-bit sum overflows. The margin is for their rounding. */
#define MAX_TOTAL_MAGNITUDE 15e6f

typedef struct {
    int16_t *values; /* [rows][padded width] */
    float *steps;    /* for each row, the value of one unit */
} IntegerRows;

/* A row is padded with zeros to whole stripes. */
INLINE int64_t padded_width(int64_t width) { return (width + STRIPE_LINES - 1) / STRIPE_LINES * STRIPE_LINES; }

/* Rounds one row, and returns its step. That is not finite if the row is not, and so neither are the outputs. */
static float round_row(const float *restrict x, int64_t width, int16_t *restrict values)
{
    floats maxima = {0};
    floats totals = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        const floats magnitudes = (floats)((words)load_up_to(x + i, width - i) & 0x7fffffffu);
        maxima = elementwise_max(magnitudes, maxima);
        totals += magnitudes;
    }
    const float step_for_largest = largest_lane(maxima) / INT16_MAX + 1e-30f;
    const float step_for_total = sum_lanes(totals) / MAX_TOTAL_MAGNITUDE;
    const float step = step_for_largest > step_for_total ? step_for_largest : step_for_total;

    const float inverse = 1 / step;
    for (int64_t i = 0; i < width; i++) {
        const float rounded = x[i] * inverse + 0x1.8p23f; /* adding this leaves the nearest integer in the low bits */
        uint32_t bits;
        memcpy(&bits, &rounded, sizeof bits);
        values[i] = (int16_t)bits;
    }
    memset(values + width, 0, (padded_width(width) - width) * sizeof *values);
    return step;
}

/* Does what `multiply_tile` does, for the rows of x from `first` on. */
INLINE void multiply_integer_tile(const int rows, const IntegerRows *x, int64_t first, const char *panel, int64_t width,
                                  int64_t slab_bytes, const char *prefetch, int64_t prefetch_step, floats out[][2])
{
    const int64_t row_stride = padded_width(width);
    const int16_t *inputs = x->values + first * row_stride;
    const int16_t *end = inputs + row_stride;
    integers sums[TILE_ROWS][2] = {0};

    for (; inputs < end; inputs += STRIPE_LINES, panel += RUN_LINES * PANEL_COLUMNS, prefetch += prefetch_step)
#pragma GCC unroll 4
        for (int slab = 0; slab < NUM_SLABS; slab++) {
            __builtin_prefetch(prefetch + slab * slab_bytes, 0, 2);
            const int16_pairs first_half = load_int8_pairs(panel + slab * slab_bytes);
            const int16_pairs second_half = load_int8_pairs(panel + slab * slab_bytes + RUN_LINES * LANES);
#pragma GCC unroll 12
            for (int r = 0; r < rows; r++) {
                const int16_pairs pair = broadcast_pair(inputs + r * row_stride + slab * RUN_LINES);
                sums[r][0] = add_pair_products(sums[r][0], first_half, pair);
                sums[r][1] = add_pair_products(sums[r][1], second_half, pair);
            }
        }

#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        out[r][0] = __builtin_convertvector(sums[r][0], floats) * x->steps[first + r];
        out[r][1] = __builtin_convertvector(sums[r][1], floats) * x->steps[first + r];
    }
}

/* Calls the copy of `multiply_integer_tile` that is specialised for this number of rows. */
static __attribute__((noinline)) void dispatch_integer_tile(int rows, const IntegerRows *x, int64_t first,
                                                            const char *panel, int64_t width, int64_t slab_bytes,
                                                            const char *prefetch, int64_t prefetch_step,
                                                            floats out[][2])
{
#define CASE(n)                                                                                      \
    case n:                                                                                          \
        multiply_integer_tile(n, x, first, panel, width, slab_bytes, prefetch, prefetch_step, out); \
        break;
    switch (rows) { FOR_EACH_TILE_SIZE(CASE) }
#undef CASE
}
