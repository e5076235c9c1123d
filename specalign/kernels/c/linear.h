/* y = x W^T, at the speed of reading W once for a few rows of x, and at that of the arithmetic for many.
 *
 * W is stored as panels of 2 * LANES output columns, in the order they are read. bf16 weights sit two to a
 * 32-bit lane, so a shift and a mask widen them exactly. All arithmetic is fp32, and every output is summed in
 * the same order however many rows there are: a token's result does not depend on what it is batched with.
 *
 * Every thread of a parallel region calls `make_tiles` and `multiply`.
 */
#pragma once
#include "vectors.h"

#define TILE_ROWS (LANES == 16 ? 12 : 6) /* two accumulators a row must fit in the vector registers */
#define COLUMNS (2 * LANES)
#define BLOCK_BYTES (256 * 1024) /* this much of x stays in L2 while the panels pass */
#define PREFETCH_BYTES 4096

typedef struct {
    const char *panels;
    const float *bias; /* or null */
    int64_t depth, width, is_bf16;
} Matrix;

/* x is [depth][rows]. `rows` and `bf16` are constants at each call site, so the loops over them unroll. */
INLINE void tile(const int rows, const int bf16, const float *x, const char *panel, int64_t depth, const char *ahead,
                 int64_t ahead_step, floats out[][2])
{
    floats left[TILE_ROWS], right[TILE_ROWS];
    for (int r = 0; r < rows; r++)
        left[r] = right[r] = (floats){0};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++, x += rows, panel += COLUMNS * (bf16 ? 2 : 4), ahead += ahead_step) {
        floats a, b;
        __builtin_prefetch(ahead, 0, 2);
        if (bf16) {
            words pair = *(const words *)panel;
            a = (floats)(pair << 16);
            b = (floats)(pair & 0xffff0000u);
        } else {
            if (LANES == 16)
                __builtin_prefetch(ahead + 64, 0, 2);
            a = ((const floats *)panel)[0];
            b = ((const floats *)panel)[1];
        }
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            left[r] += a * x[r];
            right[r] += b * x[r];
        }
    }
    for (int r = 0; r < rows; r++)
        out[r][0] = left[r], out[r][1] = right[r];
}

static __attribute__((noinline)) void any_tile(int rows, int bf16, const float *x, const char *panel, int64_t depth,
                                               const char *ahead, int64_t ahead_step, floats out[][2])
{
#define TILE(n, narrow) tile(n, narrow, x, panel, depth, ahead, ahead_step, out)
#define CASE(n) case n: if (bf16) TILE(n, 1); else TILE(n, 0); break;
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
    const int64_t depth = matrix->depth, width = matrix->width, line_bytes = COLUMNS * (matrix->is_bf16 ? 2 : 4);
    const int64_t num_tiles = count_tiles(num_rows), block_tiles = 3 + BLOCK_BYTES / (TILE_ROWS * depth * 4);
    for (int64_t block = 0; block < num_tiles; block += block_tiles) {
        const int64_t count = smaller(block_tiles, num_tiles - block), ahead_step = (line_bytes + count - 1) / count;
#pragma omp for schedule(static) nowait
        for (int64_t column = 0; column < width; column += COLUMNS) {
            const char *panel = matrix->panels + column / COLUMNS * depth * line_bytes;
            /* Several tiles each fetch a part of the next panel, so that memory works while they compute. */
            const char *ahead = panel + (count == 1 ? PREFETCH_BYTES : depth * line_bytes);
            for (int64_t t = block; t < block + count; t++, ahead += depth * ahead_step) {
                const int64_t first = first_row(t, num_rows), rows = first_row(t + 1, num_rows) - first;
                floats out[TILE_ROWS][2];
                any_tile(rows, matrix->is_bf16, tiles + first * depth, panel, depth, ahead, ahead_step, out);
                for (int64_t r = 0; r < rows; r++)
                    for (int64_t half = 0, c = column; half < 2 && c < width; half++, c += LANES) {
                        const int64_t at = (first + r) * width + c;
                        floats sums = out[r][half];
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
