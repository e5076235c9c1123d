/* The operations that need an instruction set's own intrinsics. Each has a portable version too. */
#pragma once
#include "vectors.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

/* Loads LANES int8 values as floats. */
INLINE floats load_int8(const char *from)
{
#if defined(__aarch64__)
    int32_t four_bytes;
    memcpy(&four_bytes, from, sizeof four_bytes);
    const integers wide = (integers)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_bytes)))));
#elif LANES == 8
    const integers wide = (integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#elif LANES == 16 && defined(__AVX512F__)
    const integers wide = (integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    integers wide;
    for (int lane = 0; lane < LANES; lane++)
        wide[lane] = (int8_t)from[lane];
#endif
    return __builtin_convertvector(wide, floats);
}

/* Loads 2 * LANES int8 values as int16. */
INLINE int16_pairs load_int8_pairs(const char *from)
{
#if defined(__aarch64__)
    return (int16_pairs)vmovl_s8(vld1_s8((const int8_t *)from));
#elif LANES == 8
    return (int16_pairs)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 16 && defined(__AVX512BW__)
    return (int16_pairs)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#else
    int16_pairs wide;
    for (int i = 0; i < 2 * LANES; i++)
        wide[i] = (int8_t)from[i];
    return wide;
#endif
}

/* Puts the same two values into every lane. */
INLINE int16_pairs broadcast_pair(const int16_t *from)
{
    int32_t pair;
    memcpy(&pair, from, sizeof pair);
    return (int16_pairs)((integers){0} + pair);
}

/* Adds to each lane of `sums` the dot product of that lane's pairs in `a` and `b`. */
INLINE integers add_pair_products(integers sums, int16_pairs a, int16_pairs b)
{
#if defined(__aarch64__)
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sums + (integers)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#elif LANES == 8
    sums += (integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums)); /* or GCC reorders the additions, and runs out of registers */
    return sums;
#elif LANES == 16 && defined(__AVX512BW__)
    sums += (integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
    __asm__("" : "+v"(sums));
    return sums;
#else
    for (int lane = 0; lane < LANES; lane++)
        sums[lane] += a[2 * lane] * b[2 * lane] + a[2 * lane + 1] * b[2 * lane + 1];
    return sums;
#endif
}

/* Writes eight values, of which the i-th is the sum of the lanes of vectors[i]. */
INLINE void store_eight_sums(const floats vectors[8], float *sums)
{
#if defined(__aarch64__)
    float32x4_t parts[8];
    memcpy(parts, vectors, sizeof parts);
    vst1q_f32(sums, vpaddq_f32(vpaddq_f32(parts[0], parts[1]), vpaddq_f32(parts[2], parts[3])));
    vst1q_f32(sums + 4, vpaddq_f32(vpaddq_f32(parts[4], parts[5]), vpaddq_f32(parts[6], parts[7])));
#elif LANES >= 8
    /* A vector of sixteen lanes first becomes the sum of its halves. */
    __m256 parts[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        __m256 halves[LANES / 8];
        memcpy(halves, vectors + i, sizeof halves);
        parts[i] = halves[0];
        for (int half = 1; half < LANES / 8; half++)
            parts[i] += halves[half];
    }
    const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(parts[0], parts[1]), _mm256_hadd_ps(parts[2], parts[3]));
    const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(parts[4], parts[5]), _mm256_hadd_ps(parts[6], parts[7]));
    _mm256_storeu_ps(sums, _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31));
#else
    for (int i = 0; i < 8; i++)
        sums[i] = sum_lanes(vectors[i]);
#endif
}
