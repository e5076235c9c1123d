/* Computes y = x W^T. For a few rows of x it is bound by reading W once, and for many by the arithmetic.
 *
 * All arithmetic is fp32, and every output is summed in the same order however many rows there are. So a token's result
 * does not depend on what it is batched with. int8 weights, which only drafters have, use integers (int8_linear.h).
 *
 * Every thread of a team must call `make_tiles` (tiles.h), and then `multiply`.
 */
#pragma once
#include "int8_linear.h"
#include "panels.h"
#include "threads.h"
#include "tiles.h"

#define BLOCK_BYTES (256 * 1024) /* this much of x stays in the L2 cache while every panel is multiplied with it */

/* Multiplies one line of weights by each row's input, and adds the products to that row's sums.
 * `rows` and `weight_bytes` are constants at each call site, so the loop unrolls and the branches disappear. */
INLINE void accumulate_line(const int rows, const int weight_bytes, const float *x, const char *line, floats sums[][2])
{
    floats first_half = ((const floats *)line)[0];
    floats second_half = ((const floats *)line)[weight_bytes == 4];
    if (weight_bytes == 2) {
        first_half = (floats)((words)first_half << 16);
        second_half = (floats)((words)second_half & 0xffff0000u);
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        sums[r][0] += first_half * x[r];
        sums[r][1] += second_half * x[r];
    }
}

/* Multiplies one tile, x [num_lines][rows], by one panel.
 * For each stripe it prefetches the stripe at `prefetch`, which then advances by `prefetch_step`. */
INLINE void multiply_tile(const int rows, const int weight_bytes, const float *x, const char *panel, int64_t num_lines,
                          int64_t slab_bytes, const char *prefetch, int64_t prefetch_step, floats out[][2])
{
    const int line_bytes = PANEL_COLUMNS * weight_bytes;
    floats sums[TILE_ROWS][2] = {0};

    for (; num_lines >= STRIPE_LINES; num_lines -= STRIPE_LINES, x += STRIPE_LINES * rows,
                                      panel += RUN_LINES * line_bytes, prefetch += prefetch_step)
#pragma GCC unroll 8
        for (int k = 0; k < STRIPE_LINES; k++) {
            /* Prefetch once for each 64-byte cache line. */
            for (int byte = k % RUN_LINES * line_bytes % 64; byte < line_bytes; byte += 64)
                __builtin_prefetch(prefetch + line_offset(k, line_bytes, slab_bytes) + byte, 0, 2);
            accumulate_line(rows, weight_bytes, x + k * rows, panel + line_offset(k, line_bytes, slab_bytes), sums);
        }

    /* The lines of the last, incomplete stripe. */
    for (int64_t k = 0; k < num_lines; k++)
        accumulate_line(rows, weight_bytes, x + k * rows, panel + line_offset(k, line_bytes, slab_bytes), sums);

#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        out[r][0] = sums[r][0];
        out[r][1] = sums[r][1];
    }
}

/* Calls the copy of `multiply_tile` that is specialised for this number of rows and this weight size. */
static __attribute__((noinline)) void dispatch_tile(int rows, int weight_bytes, const float *x, const char *panel,
                                                    int64_t num_lines, int64_t slab_bytes, const char *prefetch,
                                                    int64_t prefetch_step, floats out[][2])
{
#define TILE(n, bytes) multiply_tile(n, bytes, x, panel, num_lines, slab_bytes, prefetch, prefetch_step, out)
#define CASE(n)                \
    case n:                    \
        if (weight_bytes == 2) \
            TILE(n, 2);        \
        else                   \
            TILE(n, 4);        \
        break;
    switch (rows) { FOR_EACH_TILE_SIZE(CASE) }
#undef CASE
#undef TILE
}

/* Computes y = x W^T + bias + residual from the tiles of x. `residual` may be null.
 * The threads share out the panels, and there is no barrier at the end. */
static void multiply(const Matrix *matrix, const Tiles *tiles, int64_t num_rows, const float *residual, float *y)
{
    const int64_t in_features = matrix->in_features;
    const int64_t out_features = matrix->out_features;
    const Strides strides = strides_of(matrix);
    const int64_t num_tiles = count_tiles(num_rows);
    const int64_t tiles_per_block = 3 + BLOCK_BYTES / (TILE_ROWS * in_features * 4);

    for (int64_t block_start = 0; block_start < num_tiles; block_start += tiles_per_block) {
        const int64_t block_size = min_int(tiles_per_block, num_tiles - block_start);
        const int64_t prefetch_step = (RUN_LINES * strides.line - 1) / block_size + 1;
        FOR_SHARE(panel_index, count_panels(matrix)) {
            const int64_t column = panel_index * PANEL_COLUMNS;
            const char *panel = matrix->panels + panel_index * strides.panel;
            /* A single tile prefetches a little ahead in this panel. Several tiles each prefetch a part of the next
             * panel, so that memory is read while they compute. */
            const char *prefetch = panel + (block_size == 1 ? PREFETCH_BYTES : strides.panel);

            for (int64_t tile = block_start; tile < block_start + block_size;
                 tile++, prefetch += in_features / STRIPE_LINES * prefetch_step) {
                const int64_t first = first_row(tile, num_rows);
                const int64_t rows = first_row(tile + 1, num_rows) - first;
                floats out[TILE_ROWS][2];
                if (matrix->weight_bytes == 1)
                    dispatch_integer_tile(rows, &tiles->integers, first, panel, in_features, strides.slab, prefetch,
                                          prefetch_step, out);
                else
                    dispatch_tile(rows, matrix->weight_bytes, tiles->transposed + first * in_features, panel,
                                  in_features, strides.slab, prefetch, prefetch_step, out);

                for (int64_t r = 0; r < rows; r++)
                    for (int64_t half = 0, c = column; half < 2 && c < out_features; half++, c += LANES) {
                        const int64_t offset = (first + r) * out_features + c;
                        floats sums = out[r][half];
                        if (matrix->scales)
                            sums *= load_up_to(matrix->scales + c, out_features - c);
                        if (matrix->bias)
                            sums += load_up_to(matrix->bias + c, out_features - c);
                        if (residual)
                            sums += load_up_to(residual + offset, out_features - c);
                        store_up_to(y + offset, sums, out_features - c);
                    }
            }
        }
    }
}
