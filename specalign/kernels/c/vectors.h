/* Defines vectors of LANES 32-bit values, and the functions on them that C lacks. The build sets LANES for the CPU. */
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef int16_t int16_pairs __attribute__((vector_size(4 * LANES))); /* two values in each lane */

INLINE int64_t min_int(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t max_int(int64_t a, int64_t b) { return a > b ? a : b; }

/* Takes each lane from `if_set` where the mask's bits are set, and from `if_clear` elsewhere. */
INLINE floats select_lanes(words mask, floats if_set, floats if_clear)
{
    return (floats)(((words)if_set & mask) | ((words)if_clear & ~mask));
}

/* Loads up to `count` values, and pads with zeros. So the end of an array gets the same arithmetic as the rest. */
INLINE floats load_up_to(const float *from, int64_t count)
{
    if (count >= LANES)
        return *(const floats *)from;
    floats padded = {0};
    memcpy(&padded, from, count * sizeof(float));
    return padded;
}

INLINE void store_up_to(float *to, floats values, int64_t count)
{
    if (count >= LANES)
        *(floats *)to = values;
    else
        memcpy(to, &values, count * sizeof(float));
}

INLINE float sum_lanes(floats values)
{
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += values[lane];
    return sum;
}

INLINE floats elementwise_max(floats a, floats b) { return select_lanes((words)(a > b), a, b); }

INLINE float largest_lane(floats values)
{
    float largest = values[0];
    for (int lane = 1; lane < LANES; lane++)
        largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

/* Computes e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2.
 * Below -60 it returns 0, so that no product with the result is a denormal, which is slow. */
INLINE floats exp_negative(floats x)
{
    const float rounder = 0x1.8p23f; /* adding this leaves the nearest integer in the low bits */
    const floats rounded = x * 1.442695041f + rounder; /* the factor is log2(e) */
    const floats n = rounded - rounder;
    const floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, of which the first is exact */

    /* The Taylor series of (e^r - 1) / r, by Horner's rule. */
    floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1;
    const floats two_to_n = (floats)(((words)rounded + 127) << 23); /* writes n into the exponent's bits */
    return select_lanes((words)(x < -60), (floats){0}, (series * r + 1) * two_to_n);
}
