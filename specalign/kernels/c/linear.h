/* y = x W^T, at the speed of reading W once for a few rows of x, and at that of the arithmetic for many.
 *
 * W is stored as panels of 2 * LANES output columns, with a line for each input. bf16 weights sit two to a 32-bit
 * lane, so a shift and a mask widen them exactly. All arithmetic is fp32, and every output is summed in the same
 * order however many rows there are: a token's result does not depend on what it is batched with.
 * Drafts alone may have int8 weights, with a scale for each column; their sums have no such fixed order.
 *
 * Memory delivers more from several places at once, so a panel's lines are dealt out, a run at a time, to slabs
 * that lie far apart: [slab][panel][deal][run][line].
 *
 * Every thread of a parallel region calls `make_tiles` and `multiply`.
 */
#pragma once
#include "vectors.h"

#define TILE_ROWS (LANES == 16 ? 12 : 6) /* two accumulators a row must fit in the vector registers */
#define COLUMNS (2 * LANES)
#define BLOCK_BYTES (256 * 1024) /* this much of x stays in L2 while the panels pass */
#define PREFETCH_BYTES (128 * LANES) /* 32 lines of bf16 weights */
#define SLABS 4
#define RUN 2
#define DEAL (SLABS * RUN)

typedef struct {
    const char *panels;
    const float *bias, *scales; /* or null */
    int64_t depth, width, weight_bytes;
} Matrix;

typedef struct {
    int64_t line, panel, slab; /* bytes; a panel's are those in one slab */
} Strides;

INLINE Strides strides_of(const Matrix *matrix)
{
    const int64_t line = COLUMNS * matrix->weight_bytes, panel = (matrix->depth + DEAL - 1) / DEAL * RUN * line;
    return (Strides){line, panel, (matrix->width + COLUMNS - 1) / COLUMNS * panel};
}

INLINE int64_t line_offset(int64_t k, int64_t line_bytes, int64_t slab_bytes)
{
    return k / RUN % SLABS * slab_bytes + (k / DEAL * RUN + k % RUN) * line_bytes;
}

INLINE floats widen_bytes(const char *from)
{
    typedef int32_t integers __attribute__((vector_size(4 * LANES)));
#if LANES == 8
    const integers wide = (integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#elif defined(__AVX512F__)
    const integers wide = (integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    integers wide;
    for (int lane = 0; lane < LANES; lane++)
        wide[lane] = (int8_t)from[lane];
#endif
    return __builtin_convertvector(wide, floats);
}

/* `rows` and `bytes` are constants at each call site, so the loops over them unroll. */
INLINE void add_line(const int rows, const int bytes, const float *x, const char *line, floats sums[][2])
{
    floats a = bytes == 1 ? widen_bytes(line) : ((const floats *)line)[0];
    floats b = bytes == 1 ? widen_bytes(line + LANES) : ((const floats *)line)[bytes == 4];
    if (bytes == 2) {
        a = (floats)((words)a << 16);
        b = (floats)((words)b & 0xffff0000u);
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        sums[r][0] += a * x[r];
        sums[r][1] += b * x[r];
    }
}

/* x is [depth][rows]. Each deal prefetches at `ahead`, which then moves on by `ahead_step`. */
INLINE void tile(const int rows, const int bytes, const float *x, const char *panel, int64_t depth, int64_t slab_bytes,
                 const char *ahead, int64_t ahead_step, floats out[][2])
{
    /* Bytes arrive faster than one chain of additions can take them, so a lone row has two. */
    const int line_bytes = COLUMNS * bytes, is_split = bytes == 1 && rows == 1;
    floats sums[TILE_ROWS][2] = {0};
    for (; depth >= DEAL; depth -= DEAL, x += DEAL * rows, panel += RUN * line_bytes, ahead += ahead_step)
#pragma GCC unroll 8
        for (int k = 0; k < DEAL; k++) {
            for (int at = k % RUN * line_bytes % 64; at < line_bytes; at += 64) /* once a cache line */
                __builtin_prefetch(ahead + line_offset(k, line_bytes, slab_bytes) + at, 0, 2);
            add_line(rows, bytes, x + k * rows, panel + line_offset(k, line_bytes, slab_bytes), sums + k % 2 * is_split);
        }
    for (int64_t k = 0; k < depth; k++)
        add_line(rows, bytes, x + k * rows, panel + line_offset(k, line_bytes, slab_bytes), sums);
    if (is_split)
        sums[0][0] += sums[1][0], sums[0][1] += sums[1][1];
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++)
        out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

static __attribute__((noinline)) void any_tile(int rows, int bytes, const float *x, const char *panel, int64_t depth,
                                               int64_t slab_bytes, const char *ahead, int64_t ahead_step,
                                               floats out[][2])
{
#define TILE(n, size) tile(n, size, x, panel, depth, slab_bytes, ahead, ahead_step, out)
#define CASE(n) case n: if (bytes == 1) TILE(n, 1); else if (bytes == 2) TILE(n, 2); else TILE(n, 4); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if TILE_ROWS > 6
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
    }
}

INLINE int64_t count_tiles(int64_t num_rows) { return (num_rows + TILE_ROWS - 1) / TILE_ROWS; }

/* Tiles are as even as they can be: 8 rows make two of 4, not one of 6 and a slow one of 2. */
INLINE int64_t first_row(int64_t tile, int64_t num_rows) { return tile * num_rows / count_tiles(num_rows); }

static void make_tiles(const float *x, int64_t num_rows, int64_t depth, float *tiles)
{
#pragma omp for schedule(static)
    for (int64_t t = 0; t < count_tiles(num_rows); t++) {
        const int64_t first = first_row(t, num_rows), rows = first_row(t + 1, num_rows) - first;
        for (int64_t r = 0; r < rows; r++)
            for (int64_t k = 0; k < depth; k++)
                tiles[first * depth + k * rows + r] = x[(first + r) * depth + k];
    }
}

/* y = x W^T + bias + residual. Threads do not wait for each other at the end. */
static void multiply(const Matrix *matrix, const float *tiles, int64_t num_rows, const float *residual, float *y)
{
    const int64_t depth = matrix->depth, width = matrix->width;
    const Strides strides = strides_of(matrix);
    const int64_t num_tiles = count_tiles(num_rows), block_tiles = 3 + BLOCK_BYTES / (TILE_ROWS * depth * 4);
    for (int64_t block = 0; block < num_tiles; block += block_tiles) {
        const int64_t count = smaller(block_tiles, num_tiles - block), ahead_step = (RUN * strides.line - 1) / count + 1;
#pragma omp for schedule(static) nowait
        for (int64_t column = 0; column < width; column += COLUMNS) {
            const char *panel = matrix->panels + column / COLUMNS * strides.panel;
            /* Several tiles each fetch a part of the next panel, so that memory works while they compute. */
            const char *ahead = panel + (count == 1 ? PREFETCH_BYTES : strides.panel);
            for (int64_t t = block; t < block + count; t++, ahead += depth / DEAL * ahead_step) {
                const int64_t first = first_row(t, num_rows), rows = first_row(t + 1, num_rows) - first;
                floats out[TILE_ROWS][2];
                any_tile(rows, matrix->weight_bytes, tiles + first * depth, panel, depth, strides.slab, ahead, ahead_step,
                         out);
                for (int64_t r = 0; r < rows; r++)
                    for (int64_t half = 0, c = column; half < 2 && c < width; half++, c += LANES) {
                        const int64_t at = (first + r) * width + c;
                        floats sums = out[r][half];
                        if (matrix->scales)
                            sums *= load_some(matrix->scales + c, width - c);
                        if (matrix->bias)
                            sums += load_some(matrix->bias + c, width - c);
                        if (residual)
                            sums += load_some(residual + at, width - c);
                        store_some(y + at, sums, width - c);
                    }
            }
        }
    }
}
