/* Vectors of LANES values, which the build sets to the CPU's width, and the few functions on them that C lacks. */
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE floats select_lanes(words take_first, floats first, floats second)
{
    return (floats)(((words)first & take_first) | ((words)second & ~take_first));
}

/* The first `count` values, then zeros. The end of an array goes through the same arithmetic as the rest. */
INLINE floats load_some(const float *from, int64_t count)
{
    if (count >= LANES)
        return *(const floats *)from;
    floats some = {0};
    memcpy(&some, from, count * sizeof(float));
    return some;
}

INLINE void store_some(float *to, floats values, int64_t count)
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

INLINE floats larger(floats first, floats second) { return select_lanes((words)(first > second), first, second); }

INLINE float largest_lane(floats values)
{
    float largest = values[0];
    for (int lane = 1; lane < LANES; lane++)
        largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. It is 0 below -60, so no product of it is a slow denormal. */
INLINE floats exp_negative(floats x)
{
    const float rounder = 0x1.8p23f; /* adding this leaves the nearest integer in the low bits */
    const floats rounded = x * 1.442695041f + rounder, n = rounded - rounder;
    const floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, the first exact */
    floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1;
    const floats power = (floats)(((words)rounded + 127) << 23);
    return select_lanes((words)(x < -60), (floats){0}, (series * r + 1) * power);
}
